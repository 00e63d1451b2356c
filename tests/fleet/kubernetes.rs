//! The Helm chart and discovery. The test plays the kubelet and the EndpointSlice controller.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use crate::cluster::{Cluster, NAMESPACE};
use crate::common::*;
use crate::network::Network;
use crate::support::{Mock, Process, Proxy};

const SLICES: &str = "/apis/discovery.k8s.io/v1/NS/endpointslices";

/// Kubernetes has one test, since starting the API server takes most of its time.
#[tokio::test]
async fn the_chart_installs_and_its_proxy_follows_the_pods() {
    if !installed(&["kube-apiserver", "etcd", "helm"]) {
        return;
    }
    let mut cluster = Cluster::start().await;
    let mounted = install_chart(&cluster).await;
    let token = least_privileged_token(&cluster).await;

    let (network, [a, b]) = (Network::new().await, Network::machines().await);
    let mut environment = network.environment();
    environment.push(("KUBECONFIG", cluster.kubeconfig(&token).into()));
    let file = std::fs::read_to_string(mounted.path().join("plimsoll.toml")).unwrap();
    let upstream = file[file.find("[[upstream]]").unwrap()..]
        .replace("file = \"", &format!("file = \"{}/", mounted.path().display()));
    let proxy = Proxy::with_environment(&upstream, &environment).await;
    roll_pods(&cluster, &proxy, &a, &b).await;
    let key = std::fs::read_to_string(mounted.path().join("replica-key")).unwrap();
    assert_eq!(a.posts()[0].header("authorization"), Some(format!("Bearer {key}").as_str()));

    let elsewhere = "[[upstream]]\nurl = 'vllm.default:8000'\ndiscovery = 'kubernetes'";
    wait_for_mention(&Proxy::with_environment(elsewhere, &environment).await, "forbidden").await;

    discover_with_https_proxy(&cluster, &network, &upstream, &token).await;

    cluster.stop_api_server();
    wait_for_mention(&proxy, "cannot watch the Service llm-replica").await;
    assert_eq!(responding_upstream(&proxy.chat(false).send().await.unwrap()), "pod-2");
}

/// Installs the chart, and returns the folder that the proxy's pod would mount.
async fn install_chart(cluster: &Cluster) -> TempDir {
    let chart = repository("configs/helm");
    let chart = chart.to_str().unwrap();
    cluster.helm(&["install", "llm", chart]).await;
    let secret = cluster.get("/api/v1/NS/secrets/llm-keys").await["data"].take();
    let changes = "--set=replica.autoscaling.enabled=true,proxy.timeouts.idle=5m,drainSeconds=60";
    let keys = "--set=proxy.keysSecret=teams,proxy.keys.search.tokens_per_minute=2000000";
    cluster.helm(&["upgrade", "llm", chart, changes, keys]).await;
    assert_eq!(cluster.get("/api/v1/NS/secrets/llm-keys").await["data"], secret);

    let scaler = cluster.get("/apis/autoscaling/v2/NS/horizontalpodautoscalers/llm-replica").await;
    assert_eq!(scaler["spec"]["metrics"][0]["external"]["metric"]["name"], "plimsoll_load");
    for (name, gpus) in [("llm-proxy", json!(null)), ("llm-replica", json!("1"))] {
        let mut pod =
            cluster.get(&format!("/apis/apps/v1/NS/deployments/{name}")).await["spec"]["template"]
                .take();
        assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 75);
        let container = &pod["spec"]["containers"][0];
        assert_eq!(container["resources"]["limits"]["nvidia.com/gpu"], gpus);
        let args = container["args"].as_array().unwrap().iter().map(|arg| arg.as_str().unwrap());
        assert!(name == "llm-proxy" || args.clone().any(|arg| arg == "--listen=[::]:8000"));
        run(Process::command().args(args).arg("--help")).await.unwrap();
        // Admission checks a pod against the restricted security standard.
        pod["metadata"]["name"] = json!(name);
        // No controller runs here to make the default account.
        pod["spec"]["serviceAccountName"] = json!("llm-proxy");
        cluster.call(Method::POST, "/api/v1/NS/pods?dryRun=All", pod).await;
    }

    let service = cluster.get("/api/v1/NS/services/llm-proxy").await;
    assert_eq!(service["spec"]["ipFamilyPolicy"], "PreferDualStack");

    let folder = tempfile::tempdir().unwrap();
    for (name, value) in secret.as_object().unwrap() {
        let bytes = BASE64_STANDARD.decode(value.as_str().unwrap()).unwrap();
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    std::fs::create_dir(folder.path().join("keys")).unwrap();
    std::fs::write(folder.path().join("keys/search"), "sk-search").unwrap();
    let map = cluster.get("/api/v1/NS/configmaps/llm-proxy").await;
    let file = folder.path().join("plimsoll.toml");
    let settings = map["data"]["plimsoll.toml"].as_str().unwrap();
    assert_eq!(settings.matches("listen = \"[::]:").count(), 2);
    assert!(settings.contains("\ntokens_per_minute = 2000000\n"), "{settings}");
    std::fs::write(&file, settings).unwrap();
    run(Process::command().args(["check", "--config"]).arg(file)).await.unwrap();
    folder
}

async fn least_privileged_token(cluster: &Cluster) -> String {
    let path = "/api/v1/NS/serviceaccounts/llm-proxy/token";
    let granted = cluster.call(Method::POST, path, json!({"spec": {}})).await;
    let token = granted["status"]["token"].as_str().unwrap();
    for resource in ["pods", "secrets"] {
        let path = format!("/api/v1/namespaces/{NAMESPACE}/{resource}");
        assert_eq!(cluster.status_as(token, &path).await, 403);
    }
    token.to_owned()
}

async fn roll_pods(cluster: &Cluster, proxy: &Proxy, a: &Mock, b: &Mock) {
    let slice = |number: u8, conditions: Value| {
        let pod = json!({"kind": "Pod", "name": format!("pod-{number}")});
        json!({
            "metadata": {"name": format!("slice-{number}"), "labels": {"kubernetes.io/service-name": "llm-replica"}},
            "addressType": "IPv4",
            "ports": [{"port": a.address.port()}],
            "endpoints": [{"addresses": [format!("192.0.2.{number}")], "conditions": conditions, "targetRef": pod}],
        })
    };
    wait_for_mention(proxy, "the Service has no pods").await;
    a.hold();
    let queued = tokio::spawn(proxy.chat(true).send());
    proxy.wait_for_load(1).await;

    cluster.call(Method::POST, SLICES, slice(2, json!({"ready": false}))).await;
    wait_for_column(proxy, "reason", json!(["the pod is not ready"])).await;
    cluster.call(Method::POST, SLICES, slice(1, json!({"ready": true}))).await;
    let stream = queued.await.unwrap().unwrap();
    assert_eq!(responding_upstream(&stream), "pod-1");
    assert!(b.requests().is_empty());

    let terminating = json!({"ready": false, "serving": true, "terminating": true});
    cluster.call(Method::PUT, &format!("{SLICES}/slice-1"), slice(1, terminating)).await;
    wait_for_mention(proxy, "the pod is terminating").await;
    let queued = tokio::spawn(proxy.chat(false).send());
    proxy.wait_for_load(2).await;
    cluster.call(Method::PUT, &format!("{SLICES}/slice-2"), slice(2, json!({"ready": true}))).await;
    assert_eq!(responding_upstream(&queued.await.unwrap().unwrap()), "pod-2");

    a.release();
    assert_whole(vec![stream]).await;
    cluster.call(Method::DELETE, &format!("{SLICES}/slice-1"), Value::Null).await;
    wait_for_column(proxy, "name", json!(["pod-2"])).await;
}

async fn discover_with_https_proxy(
    cluster: &Cluster,
    network: &Network,
    config: &str,
    token: &str,
) {
    let (https_proxy, tunnels) = tunnel_to(cluster.address().to_owned()).await;
    for (host, no_proxy, is_tunnelled) in
        [("192.0.2.1", "", true), ("192.0.2.1", "192.0.2.0/24", false), ("127.0.0.1", "", false)]
    {
        let mut environment = network.environment();
        environment.extend([
            ("KUBECONFIG", cluster.kubeconfig_at(host, token).into()),
            ("HTTPS_PROXY", (&https_proxy).into()),
            ("NO_PROXY", no_proxy.into()),
            ("no_proxy", no_proxy.into()),
        ]);
        let proxy = Proxy::with_environment(config, &environment).await;
        wait_for_column(&proxy, "name", json!(["pod-2"])).await;
        drop(proxy);
        assert_eq!(tunnels.swap(0, Relaxed) > 0, is_tunnelled, "{host}, NO_PROXY={no_proxy}");
    }
}

/// Starts an HTTP proxy that tunnels every `CONNECT` to `target`. Returns its URL and a count of
/// the tunnels.
async fn tunnel_to(target: String) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let tunnels = Arc::<AtomicUsize>::default();
    let opened = tunnels.clone();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            opened.fetch_add(1, Relaxed);
            let mut server = TcpStream::connect(&target).await.unwrap();
            tokio::spawn(async move {
                let (mut client, mut head) = (BufReader::new(client), String::new());
                while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    (url, tunnels)
}
