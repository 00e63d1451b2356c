//! Health probes, and the states that they lead to.

use serde_json::json;

use crate::common::*;
use crate::support::{Mock, Proxy};

#[tokio::test]
async fn the_first_health_route_that_an_upstream_has_decides() {
    let [leaving, loading, bare] = [Mock::start().await, Mock::start().await, Mock::start().await];
    leaving.set("/ready", 503, "");
    loading.set("/health", 503, json!({"error": {"message": "Loading model"}}));
    bare.set("/health", 404, "");
    let proxy = Proxy::with_config(&(leaving.table() + &loading.table() + &bare.table())).await;
    let reasons = json!(["/ready answers 503", "/health answers 503: Loading model", "serving"]);
    wait_for_column(&proxy, "reason", reasons).await;

    leaving.set("/ready", 200, "");
    loading.set("/health", 200, "");
    proxy.wait_for_upstreams(3).await;
}

#[tokio::test]
async fn a_path_prefix_and_the_upstreams_key_go_with_every_probe() {
    let mock = Mock::start().await;
    mock.set("/team/health", 200, "");
    mock.set("/team/load", 200, json!({"server_load": 4}));
    let proxy =
        Proxy::with_config(&format!("[[upstream]]\nurl = '{}/team/v1'\napi_key = 'k'", mock.url()))
            .await;
    wait_for_column(&proxy, "reported_load", json!([4])).await;
    assert_eq!(proxy.chat(false).send().await.unwrap().status(), 200);
    for request in mock.requests() {
        assert!(request.path.starts_with("/team/"), "{}", request.path);
        assert_eq!(request.header("authorization"), Some("Bearer k"));
    }
}

#[tokio::test]
async fn probes_verify_tls_and_read_a_stacked_proxys_load() {
    let folder = tempfile::tempdir().unwrap();
    write_certificate(folder.path(), "real");
    write_certificate(folder.path(), "other");
    let (mock, at) = (Mock::start().await, folder.path().display());
    let tls = format!("[tls]\ncert = '{at}/real.pem'\nkey = '{at}/real-key.pem'");
    let inner = Proxy::start(&tls, &[&mock]).await;

    let trusting = |ca| {
        format!("[[upstream]]\nurl = 'https://{}'\nca_file = '{at}/{ca}.pem'", inner.address())
    };
    let outer = Proxy::with_config(&trusting("other")).await;
    wait_for_mention(&outer, "invalid peer certificate").await;
    reload(&outer, &trusting("real")).await.unwrap();
    wait_for_column(&outer, "reported_load", json!([0])).await;
    assert_eq!(outer.column("models").await, [json!(["mock"])]);
    assert_eq!(outer.chat(false).send().await.unwrap().status(), 200);
}

#[tokio::test]
async fn an_endless_answer_is_cut_off() {
    let mock = Mock::start().await;
    mock.on("/load", async |_, mut reply| {
        reply.raw("HTTP/1.1 200 OK\r\n\r\n").await;
        loop {
            reply.raw(vec![b' '; 1 << 20]).await;
            tokio::task::yield_now().await;
        }
    });
    let proxy = Proxy::start("", &[&mock]).await;
    wait_for_mention(&proxy, "/load answers over 8 MiB").await;
    assert_eq!(proxy.chat(false).send().await.unwrap().status(), 200);
}

#[tokio::test]
async fn pushed_load_is_read_from_a_stream_with_the_identity_encoding() {
    let mock = Mock::start().await;
    mock.on("/load", async |_, mut reply| {
        let headers = "content-type: text/event-stream\r\ncontent-encoding: identity";
        reply.raw(format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n")).await;
        reply.raw("data: {\"server_load\": 4}\n\n").await;
        std::future::pending().await
    });
    let proxy = Proxy::start("", &[&mock]).await;
    wait_for_column(&proxy, "reported_load", json!([4])).await;
}

#[tokio::test]
async fn a_probe_reads_past_an_informational_response() {
    let mock = Mock::start().await;
    mock.on("/ready", async |_, mut reply| {
        reply.raw("HTTP/1.1 103 Early Hints\r\n\r\n").await;
        reply.raw("HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\n\r\n").await;
        None
    });
    let proxy = Proxy::with_config(&mock.table()).await;
    wait_for_column(&proxy, "reason", json!(["/ready answers 503"])).await;
}
