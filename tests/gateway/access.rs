//! Routes, keys and TLS.

use std::path::Path;

use nix::sys::signal::Signal;
use reqwest::Version;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::{CertificateDer, pem::PemObject};

use crate::helpers::*;
use crate::support::{Mock, Proxy, eventually};

pub const KEYS: &str = r#"api_keys = ["sk-alice-secret", "sk-bob-secret"]"#;

const UNLISTED: [&str; 9] = [
    "POST /sleep",
    "POST /reset_prefix_cache",
    "POST /v1/load_lora_adapter",
    "POST /v1/../sleep",
    "POST /v1/completions/../../sleep",
    "POST /v1/responses/..%2f..%2fsleep/cancel",
    "POST //v1/completions",
    "GET /health/../metrics",
    "POST /health",
];

async fn status_of(proxy: &Proxy, line: &str) -> u16 {
    RawClient::send(proxy, format!("{line} HTTP/1.1\r\nhost: proxy\r\n\r\n")).await.status().await
}

#[tokio::test]
async fn only_inference_routes_pass() {
    let mock = Mock::start().await;
    let proxy = Proxy::start("", &[&mock]).await;
    for line in UNLISTED {
        assert_eq!(status_of(&proxy, line).await, 404, "{line}");
    }
    assert!(fetch(proxy.post("/chat/completions")).await.1.contains("/v1/chat/completions?"));
    assert!(mock.posts().is_empty());
}

#[tokio::test]
async fn the_proxys_errors_on_the_messages_routes_have_anthropics_shape() {
    let mock = Mock::start().await;
    let proxy = Proxy::start(KEYS, &[&mock]).await;
    let too_deep = "[".repeat(200);
    for (path, key, kind) in [
        ("/v1/messages?beta=true", "wrong", "authentication_error"),
        ("/v1/messages/count_tokens", "sk-bob-secret", "invalid_request_error"),
        ("/v1/messages/batches", "sk-bob-secret", "not_found_error"),
    ] {
        let request = proxy.post(path).header("x-api-key", key).body(too_deep.clone());
        let refused = request.send().await.unwrap();
        assert_eq!(refused.headers()["request-id"], refused.headers()["x-request-id"]);
        let body: serde_json::Value = refused.json().await.unwrap();
        assert_eq!([&body["type"], &body["error"]["type"]], ["error", kind]);
    }
}

#[tokio::test]
async fn without_a_key_only_the_probes_are_answered() {
    let mock = Mock::start().await;
    let proxy = Proxy::start(KEYS, &[&mock]).await;
    let served =
        ["GET /v1/models", "POST /tokenize", "POST /v1/completions?/health", "GET /v1/responses/r"];
    for line in UNLISTED.into_iter().chain(served) {
        assert_eq!(status_of(&proxy, line).await, 401, "{line}");
    }
    for line in ["GET /health", "GET /ready", "GET /load"] {
        assert_eq!(status_of(&proxy, line).await, 200, "{line}");
    }
    let (status, error) = fetch(proxy.chat(false).bearer_auth("sk-alice-secre")).await;
    assert!(status == 401 && mock.posts().is_empty());

    assert_eq!(fetch(proxy.chat(false).bearer_auth("sk-bob-secret")).await.0, 200);
    let malformed = chat_head("authorization: Bearer sk-bob-secret\r\nno colon\r\n");
    let malformed = RawClient::send(&proxy, malformed).await.read_through("}}").await;
    eventually("it is logged", async || proxy.process.log().contains("not valid HTTP")).await;
    let everything =
        [error, malformed, proxy.process.log(), proxy.admin_text("/metrics").await].concat();
    assert!(!everything.contains("-secre"), "{everything}");
}

#[tokio::test]
async fn a_checked_key_is_replaced_by_a_tenant() {
    let mock = Mock::start().await;
    let proxy = Proxy::start(KEYS, &[&mock]).await;
    let chat = || proxy.chat(false).header("x-plimsoll-tenant", "forged");
    for request in [
        chat().bearer_auth("sk-alice-secret"),
        chat().header("x-api-key", "sk-alice-secret"),
        chat().bearer_auth("sk-bob-secret"),
        // A proxy in front of this one would send the same key with a tenant for its own client.
        proxy.chat(false).bearer_auth("sk-bob-secret").header("x-plimsoll-tenant", "other"),
    ] {
        assert_eq!(fetch(request).await.0, 200);
    }
    let seen = mock.posts();
    let headers = format!("{seen:?}");
    assert!(!headers.contains("secret") && !headers.contains("forged"), "{headers}");
    let tenant = |at: usize| seen[at].header("x-plimsoll-tenant").unwrap();
    assert!(tenant(0) == tenant(1) && tenant(1) != tenant(2) && tenant(2) != tenant(3));
}

#[tokio::test]
async fn an_unchecked_key_is_passed_on_unless_the_upstream_has_its_own() {
    let mock = Mock::start().await;
    for (setting, expected) in
        [("", "Bearer client"), ("api_key = \"upstream\"", "Bearer upstream")]
    {
        let proxy = Proxy::with_config(&(mock.table() + setting)).await;
        assert_eq!(fetch(proxy.chat(false).bearer_auth("client")).await.0, 200);
        let seen = mock.posts().pop().unwrap();
        let sent = seen.headers.iter().filter(|(name, _)| name == "authorization");
        assert_eq!(sent.map(|(_, value)| value).collect::<Vec<_>>(), [expected]);
        assert_eq!(seen.header("x-plimsoll-tenant").is_some(), !setting.is_empty());
    }
}

/// Writes a new self-signed certificate for `name`, and gives its PEM.
fn issue_certificate(folder: &Path, name: &str) -> String {
    let issued = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    std::fs::write(folder.join("key.pem"), issued.signing_key.serialize_pem()).unwrap();
    std::fs::write(folder.join("cert.pem"), issued.cert.pem()).unwrap();
    issued.cert.pem()
}

async fn tls_proxy(folder: &Path, mock: &Mock) -> Proxy {
    let (cert, key) = (folder.join("cert.pem"), folder.join("key.pem"));
    Proxy::start(&format!("[tls]\ncert = {cert:?}\nkey = {key:?}"), &[mock]).await
}

fn client_trusting(pem: &str) -> reqwest::Client {
    let root = reqwest::Certificate::from_pem(pem.as_bytes()).unwrap();
    reqwest::Client::builder().no_proxy().tls_certs_only([root]).build().unwrap()
}

#[tokio::test]
async fn the_listener_speaks_tls_and_a_reload_renews_its_certificate() {
    let (folder, mock) = (tempfile::tempdir().unwrap(), Mock::start().await);
    let first = issue_certificate(folder.path(), "127.0.0.1");
    let mut proxy = tls_proxy(folder.path(), &mock).await;
    proxy.client = client_trusting(&first);
    assert_whole(open_streams(&proxy, 2).await).await;
    let response = proxy.post("/v1/completions").body(vec![b' '; 1 << 20]).send().await.unwrap();
    assert_eq!((response.status().as_u16(), response.version()), (200, Version::HTTP_2));

    proxy.client = client_trusting(&issue_certificate(folder.path(), "127.0.0.1"));
    assert!(proxy.chat(false).send().await.is_err());
    proxy.process.signal(Signal::SIGHUP);
    eventually("the new one is served", async || proxy.chat(false).send().await.is_ok()).await;
}

#[tokio::test]
async fn the_listener_agrees_to_a_post_quantum_key_exchange() {
    let (folder, mock) = (tempfile::tempdir().unwrap(), Mock::start().await);
    let pem = issue_certificate(folder.path(), "127.0.0.1");
    let mut proxy = tls_proxy(folder.path(), &mock).await;
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()).unwrap();
    let mut provider = aws_lc_rs::default_provider();
    provider.kx_groups = vec![aws_lc_rs::kx_group::X25519MLKEM768];
    let config = rustls::ClientConfig::builder_with_provider(provider.into());
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let client = reqwest::Client::builder().no_proxy();
    proxy.client = client.tls_backend_preconfigured(config.with_no_client_auth()).build().unwrap();
    assert_whole(open_streams(&proxy, 1).await).await;
}

#[tokio::test]
async fn an_upstreams_certificate_is_verified() {
    for (name, trusted, status) in
        [("127.0.0.1", true, 200), ("127.0.0.1", false, 503), ("other.test", true, 503)]
    {
        let (folder, mock) = (tempfile::tempdir().unwrap(), Mock::start().await);
        issue_certificate(folder.path(), name);
        let inner = tls_proxy(folder.path(), &mock).await;
        let authority = format!("ca_file = {:?}", folder.path().join("cert.pem"));
        let upstream = format!(
            "[[upstream]]\nurl = {:?}\n{}",
            inner.url,
            if trusted { &authority } else { "" }
        );
        let outer = Proxy::with_config(&format!("[queue]\ntimeout = \"200ms\"\n{upstream}")).await;
        eventually("it has been probed", async || {
            outer.column("state").await == ["ready"]
                || outer.admin_text("/status").await.contains("certificate")
        })
        .await;
        assert_eq!(fetch(outer.chat(true)).await.0, status, "{name}, trusted: {trusted}");
        assert_eq!(mock.posts().len(), usize::from(status == 200));
    }
}
