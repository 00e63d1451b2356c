//! A real kube-apiserver and etcd on loopback. There is no kubelet, so no pod ever runs.

use std::path::PathBuf;
use std::process::Command;

use reqwest::{Certificate, Method};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::{free_port, run, write_certificate};
use crate::support::{Process, TIMEOUT};

pub const NAMESPACE: &str = "inference";
pub const ADMIN: &str = "admin-token";

pub struct Cluster {
    api_server: Option<Process>,
    _etcd: Process,
    url: String,
    client: reqwest::Client,
    folder: TempDir,
}

impl Cluster {
    pub async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        write_certificate(folder.path(), "api");
        std::fs::write(folder.path().join("tokens"), format!("{ADMIN},admin,1,system:masters"))
            .unwrap();
        let (store, peers) = (loopback_url(), loopback_url());
        let mut etcd = Command::new("etcd");
        etcd.args(["--listen-client-urls", &store, "--advertise-client-urls", &store]);
        etcd.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
        etcd.args([&format!("--initial-cluster=default={peers}"), "--unsafe-no-fsync"]);

        let port = free_port();
        let mut api_server = Command::new("kube-apiserver");
        api_server.args([format!("--etcd-servers={store}"), format!("--secure-port={port}")]).args(
            [
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                "--service-cluster-ip-range=198.51.100.0/24",
                "--tls-cert-file=api.pem",
                "--tls-private-key-file=api-key.pem",
                "--token-auth-file=tokens",
                "--authorization-mode=RBAC",
                "--service-account-issuer=test",
                "--service-account-key-file=api.pem",
                "--service-account-signing-key-file=api-key.pem",
            ],
        );
        let root = Certificate::from_pem(&std::fs::read(folder.path().join("api.pem")).unwrap());
        let client = reqwest::Client::builder().no_proxy().timeout(TIMEOUT);
        let cluster = Self {
            _etcd: Process::spawn(etcd.current_dir(&folder)),
            api_server: Some(Process::spawn(api_server.current_dir(&folder))),
            url: format!("https://127.0.0.1:{port}"),
            client: client.tls_certs_only(root).build().unwrap(),
            folder,
        };
        cluster.wait_until_ready().await;
        let labels = json!({"pod-security.kubernetes.io/warn": "restricted"});
        let namespace = json!({"metadata": {"name": NAMESPACE, "labels": labels}});
        cluster.call(Method::POST, "/api/v1/namespaces", namespace).await;
        cluster
    }

    /// The API server takes many seconds of CPU to start, so this waits far longer than other tests
    /// do.
    async fn wait_until_ready(&self) {
        let is_ready = async || {
            let request = self.client.get(format!("{}/readyz", self.url)).bearer_auth(ADMIN);
            request.send().await.is_ok_and(|answer| answer.status() == 200)
        };
        let waiting = async {
            while !is_ready().await {
                tokio::time::sleep(std::time::Duration::from_millis(250)).await;
            }
        };
        tokio::time::timeout(TIMEOUT * 6, waiting).await.expect("the API server starts");
    }

    pub fn stop_api_server(&mut self) {
        self.api_server = None;
    }

    /// Calls the API server. `NS` in `path` stands for the namespace's part of the path. A warning
    /// fails the test.
    pub async fn call(&self, method: Method, path: &str, body: Value) -> Value {
        let path = path.replace("/NS/", &format!("/namespaces/{NAMESPACE}/"));
        let request = self.client.request(method, format!("{}{path}", self.url)).bearer_auth(ADMIN);
        let request = if body.is_null() { request } else { request.json(&body) };
        let response = request.send().await.unwrap();
        assert_eq!(response.headers().get("warning"), None, "{path}");
        let (status, answer): (_, Value) = (response.status(), response.json().await.unwrap());
        assert!(status.is_success(), "{path}: {answer}");
        answer
    }

    pub async fn get(&self, path: &str) -> Value {
        self.call(Method::GET, path, Value::Null).await
    }

    pub async fn status_as(&self, token: &str, path: &str) -> u16 {
        let request = self.client.get(format!("{}{path}", self.url)).bearer_auth(token);
        request.send().await.unwrap().status().as_u16()
    }

    /// The API server, as `127.0.0.1:PORT`.
    pub fn address(&self) -> &str {
        &self.url["https://".len()..]
    }

    pub fn kubeconfig(&self, token: &str) -> PathBuf {
        self.kubeconfig_at("127.0.0.1", token)
    }

    /// `host` must lead to loopback.
    pub fn kubeconfig_at(&self, host: &str, token: &str) -> PathBuf {
        let server = self.url.replace("127.0.0.1", host);
        let authority = self.folder.path().join("api.pem");
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}],
            "clusters": [{"name": "test", "cluster": {"server": server, "tls-server-name": "127.0.0.1", "certificate-authority": authority}}],
            "users": [{"name": "test", "user": {"token": token}}],
        });
        let (_, path) = tempfile::NamedTempFile::new_in(&self.folder).unwrap().keep().unwrap();
        std::fs::write(&path, config.to_string()).unwrap();
        path
    }

    pub async fn helm(&self, words: &[&str]) {
        let mut helm = Command::new("helm");
        helm.args(words).env("KUBECONFIG", self.kubeconfig(ADMIN)).env("HOME", self.folder.path());
        run(&mut helm).await.unwrap();
    }
}

fn loopback_url() -> String {
    format!("http://127.0.0.1:{}", free_port())
}
