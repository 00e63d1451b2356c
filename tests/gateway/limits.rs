//! Limits on size, nesting, time and memory.

use std::time::Duration;

use futures::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use crate::helpers::*;
use crate::support::{Mock, Proxy, eventually};

const MIB: usize = 1 << 20;

fn head_announcing(bytes: usize) -> String {
    chat_head(&format!("content-length: {bytes}\r\nexpect: 100-continue\r\n"))
}

#[tokio::test]
async fn one_byte_over_the_default_limit_is_refused_before_it_is_sent() {
    let mock = Mock::start().await;
    let proxy = Proxy::start("", &[&mock]).await;
    assert_eq!(RawClient::send(&proxy, head_announcing(64 * MIB)).await.status().await, 100);
    assert_eq!(RawClient::send(&proxy, head_announcing(64 * MIB + 1)).await.status().await, 413);
}

#[tokio::test]
async fn a_client_that_is_still_sending_gets_its_refusal() {
    let mock = Mock::start().await;
    let proxy = Proxy::start("[limits]\nmax_body_bytes = 4096", &[&mock]).await;
    let post = |bytes| proxy.post("/v1/completions").body(vec![b' '; bytes]);
    assert_eq!(fetch(post(4096)).await.0, 200);
    for bytes in [4097, 8 * MIB] {
        assert_eq!(refusal(post(bytes)).await, (413, "request_too_large".into()));
    }
    let chunked = chat_head("transfer-encoding: chunked\r\n") + "1001\r\n" + &" ".repeat(4097);
    assert_eq!(RawClient::send(&proxy, chunked).await.status().await, 413);
    assert_eq!(mock.posts().len(), 1);
}

#[tokio::test]
async fn deep_nesting_and_bad_http_are_refused() {
    let mock = Mock::start().await;
    let proxy = Proxy::start("", &[&mock]).await;
    for body in ["[".repeat(100_000), r#"{"a":"#.repeat(100_000)] {
        let request = proxy.post("/v1/chat/completions").body(body);
        assert_eq!(refusal(request).await, (400, "nesting_too_deep".into()));
    }
    for (request, status) in [
        ("hello\r\n\r\n".to_owned(), 400),
        (chat_head("content-length: -1\r\n"), 400),
        (chat_head("content-length: 1\r\ncontent-length: 2\r\n"), 400),
        (chat_head("transfer-encoding: gzip\r\n"), 400),
        (chat_head("transfer-encoding: chunked\r\n") + "zz\r\n", 400),
        (chat_head(&format!("cookie: {}\r\n", "a".repeat(64 << 10))), 431),
    ] {
        let mut client = RawClient::send(&proxy, &request).await;
        assert_eq!(client.status().await, status, "{request:.80}");
        assert!(client.read_through("}}").await.starts_with(r#"{"error":{"message":"#));
    }
    assert!(mock.posts().is_empty());
    chat_in_turn(&proxy, 1).await;
}

#[tokio::test]
async fn announced_bodies_take_none_of_the_budget() {
    let mock = Mock::start().await;
    let proxy = Proxy::start("", &[&mock]).await;
    let sizes = [64 * MIB; 40].into_iter().chain([MIB; 128]);
    let mut uploads =
        join_all(sizes.map(|size| RawClient::send(&proxy, head_announcing(size)))).await;
    assert_eq!(join_all(uploads.iter_mut().map(RawClient::status)).await, [100; 168]);
    chat_in_turn(&proxy, 1).await;
    assert_eq!(fetch(proxy.post("/v1/embeddings").body(" ".repeat(10 * MIB))).await.0, 200);
}

#[tokio::test]
async fn uploads_together_stay_within_the_budget_and_leave_room_for_small_requests() {
    let mock = Mock::start().await;
    let limits = "[limits]\nmax_body_bytes = '4MiB'\nmax_buffered_bytes = '16MiB'";
    let proxy = Proxy::start(limits, &[&mock]).await;
    let mut uploads =
        join_all((0..20).map(|_| RawClient::send(&proxy, head_announcing(MIB)))).await;
    for upload in &mut uploads {
        assert_eq!(upload.status().await, 100);
    }
    for upload in &mut uploads {
        upload.write(vec![b' '; MIB - 1]).await;
    }
    let is_full =
        async || RawClient::send(&proxy, head_announcing(MIB)).await.status().await == 429;
    eventually("the budget is used up", is_full).await;
    chat_in_turn(&proxy, 1).await;

    drop(uploads);
    eventually("the budget is free again", async || !is_full().await).await;
}

#[tokio::test]
async fn trickled_headers_run_into_the_default_timeout() {
    let mock = Mock::start().await;
    let proxy = Proxy::start("", &[&mock]).await;
    let mut client = RawClient::send(&proxy, "POST /v1/completions HTTP/1.1\r\nx-slow: ").await;
    let (reader, mut writer) = client.0.split();
    let trickle = async {
        for _ in 0..100 {
            sleep(Duration::from_millis(300)).await;
            let _ = writer.write_all(b"a").await;
        }
    };
    tokio::select! {
        () = trickle => panic!("the proxy is still waiting"),
        _ = reader.readable() => assert_eq!(client.status().await, 408),
    }
}

#[tokio::test]
async fn a_stalled_upload_and_an_idle_connection_are_closed() {
    let mock = Mock::start().await;
    let proxy =
        Proxy::start("[timeouts]\nclient_body = \"200ms\"\nkeep_alive = \"2s\"", &[&mock]).await;
    let mut idle = RawClient::send(&proxy, "").await;
    let mut stalled = RawClient::send(&proxy, chat_head("content-length: 100\r\n") + "{").await;
    assert_eq!(stalled.status().await, 408);
    assert_eq!(idle.read_through("the end of the connection").await, "");
}

#[tokio::test]
async fn a_client_that_stops_reading_costs_little_and_is_dropped() {
    let mock = Mock::start().await;
    mock.on_post(|_, mut reply| async move {
        reply.start_events().await;
        let event = format!("data: {}\n\n", "a".repeat(64 << 10));
        for _ in 0..8192 {
            reply.chunk(&event).await;
        }
        std::future::pending().await
    });
    let proxy = Proxy::start("[timeouts]\nclient_write = \"2s\"", &[&mock]).await;
    let before = proxy.process.peak_memory_bytes();
    let mut client = RawClient::send(&proxy, chat_bytes(r#"{"stream":true}"#)).await;
    assert_eq!(client.status().await, 200);
    proxy.wait_for_load(0).await;
    eventually("the replica is let go", async || mock.in_flight() == 0).await;
    assert!(proxy.process.peak_memory_bytes() - before < 32 * MIB);
}

#[tokio::test]
async fn clients_cannot_use_up_the_files_that_probes_need() {
    let mock = Mock::start().await;
    let proxy = Proxy::start("", &[&mock]).await;
    let limit = ["--nofile=200", "--pid", &proxy.process.pid().to_string()];
    assert!(std::process::Command::new("prlimit").args(limit).status().unwrap().success());
    let mut served = Vec::new();
    for _ in 0..50 {
        let mut client = RawClient::send(&proxy, chat_bytes("{}")).await;
        assert_eq!(client.status().await, 200);
        served.push(client);
    }
    assert_eq!(refusal(proxy.chat(false)).await, (429, "too_many_connections".into()));
    assert_eq!(fetch(proxy.get("/health")).await.0, 200);

    let flood = join_all((0..300).map(|_| RawClient::send(&proxy, ""))).await;
    served[0].write(chat_bytes("{}")).await;
    served[0].read_through("HTTP/1.1 ").await;
    assert_eq!(served[0].read_through(" ").await, "200 ");
    drop((served, flood));
    eventually("new clients are served", async || {
        proxy.chat(false).send().await.is_ok_and(|answer| answer.status() == 200)
    })
    .await;
}
