//! Passing requests and answers through.

use serde_json::json;

use crate::helpers::*;
use crate::support::{Mock, Proxy};

#[tokio::test]
async fn bodies_arrive_unchanged_and_the_verdict_comes_back() {
    let mock = Mock::start().await;
    mock.on_post(|_, reply| reply.send(422, "text/plain", "the replica's verdict"));
    let proxy = Proxy::start("", &[&mock]).await;
    let odd_json =
        r#"{ "z":1.0, "model":"mock","schema":{"b":1,"a":2}, "n":123456789012345678901234567890 }"#;
    let form =
        b"--x\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n\xff\x00{[\r\n--x--\r\n";
    for (path, body) in [
        ("/v1/chat/completions?api-version=1", odd_json.as_bytes()),
        ("/v1/completions", b"{\"model\": not json"),
        ("/v1/embeddings", b""),
        ("/v1/audio/transcriptions", form),
    ] {
        let answer = fetch(proxy.post(path).body(body)).await;
        assert_eq!(answer, (422, "the replica's verdict".into()));
        let seen = mock.posts().pop().unwrap();
        assert_eq!((seen.path.as_str(), &seen.body[..]), (path, body));
    }
}

#[tokio::test]
async fn large_bodies_are_intact_on_a_retry() {
    for size in [65 << 10, 10 << 20] {
        let body = format!(r#"{{"prompt":"{}"}}"#, "0123456789abcde\\\"".repeat(size / 17));
        let chunks = body
            .as_bytes()
            .chunks(50_001)
            .map(|piece| [format!("{:x}\r\n", piece.len()).as_bytes(), piece, b"\r\n"].concat());
        let chunked = chunks.chain([b"0\r\n\r\n".to_vec()]).collect::<Vec<_>>().concat();
        let sized = format!("content-length: {}\r\n", body.len());
        for (framing, bytes) in
            [(&*sized, body.as_bytes()), ("transfer-encoding: chunked\r\n", &chunked)]
        {
            let [failing, working] = mocks().await;
            failing.on_post(|_, _| async { None });
            let proxy = proxy_preferring("", &failing, &working).await;

            let head = chat_head(&format!("{framing}expect: 100-continue\r\n"));
            let mut client = RawClient::send(&proxy, head).await;
            assert_eq!(client.status().await, 100);
            client.write(bytes).await;
            assert_eq!(client.status().await, 200);
            for seen in [&failing.posts()[0], &working.posts()[0]] {
                assert!(seen.body == body, "{size} bytes, {framing}");
                assert_eq!(seen.header("expect"), None);
            }
        }
    }
}

#[tokio::test]
async fn headers_cross_unless_they_describe_a_connection() {
    let mock = Mock::start().await;
    let headers = "connection: x-inner\r\nx-inner: 1\r\nx-kept: 2\r\nx-plimsoll-upstream: 10.0.0.1";
    answer_raw(&mock, format!("HTTP/1.1 200 OK\r\n{headers}\r\ncontent-length: 2\r\n\r\n{{}}"));
    let proxy = Proxy::start("", &[&mock]).await;
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let request = proxy.chat(false).header("traceparent", trace).header("x-request-id", "mine");
    let request = request.header("connection", "x-hop").header("x-hop", "1");
    let response = request.header("accept-encoding", "gzip").send().await.unwrap();

    let seen = &mock.posts()[0];
    assert_eq!(seen.header("traceparent"), Some(trace));
    assert_eq!(seen.header("x-request-id"), Some("mine"));
    assert_eq!(seen.header("host"), Some(&*mock.address.to_string()));
    assert!(seen.header("x-plimsoll-proxy").is_some());
    for name in ["connection", "x-hop", "accept-encoding"] {
        assert_eq!(seen.header(name), None, "{name}");
    }
    let headers = response.headers();
    assert_eq!([&headers["x-request-id"], &headers["x-kept"]], ["mine", "2"]);
    assert!(!headers.contains_key("x-inner"));
    let name = headers["x-plimsoll-upstream"].to_str().unwrap();
    assert!(!name.is_empty() && !name.contains("0.0.1"), "{name}");

    let unfit = proxy.chat(false).header("x-request-id", "a b").send().await.unwrap();
    assert_eq!(unfit.headers()["x-request-id"].len(), 32);
    assert_eq!(unfit.headers()["x-request-id"], mock.posts()[1].header("x-request-id").unwrap());
}

#[tokio::test]
async fn long_answers_arrive_whole_in_any_framing() {
    let mock = Mock::start().await;
    let proxy = Proxy::start("", &[&mock]).await;
    for size in [8, 100_000, 9 << 20] {
        let body = format!(r#"{{"a":"{}"}}"#, "x".repeat(size - 8));
        let chunk = format!("{size:x}\r\n{body}\r\n");
        for rest in [
            format!("content-length: {size}\r\n\r\n{body}"),
            format!("transfer-encoding: chunked\r\n\r\n{chunk}0\r\n\r\n"),
            format!("connection: close\r\n\r\n{body}"),
        ] {
            answer_raw(
                &mock,
                format!("HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n{rest}"),
            );
            assert!(fetch(proxy.chat(false)).await == (200, body.clone()), "{size}");
        }
    }
}

#[tokio::test]
async fn pipelined_and_old_clients_are_served() {
    let mock = Mock::start().await;
    let proxy = Proxy::start("", &[&mock]).await;
    let chunked = chat_head("transfer-encoding: chunked\r\n") + "2\r\n{}\r\n0\r\n\r\n";
    let padded = chat_bytes(&format!("{{}}{}", " ".repeat(9000)));
    let head_only = "HEAD /health HTTP/1.1\r\nhost: proxy\r\n\r\n";
    let old = "POST /v1/completions HTTP/1.0\r\ncontent-length: 15\r\n\r\n{\"stream\":true}";
    let mut client =
        RawClient::send(&proxy, format!("{padded}{chunked}\r\n{head_only}{old}")).await;
    for _ in 0..2 {
        assert_eq!(client.status().await, 200);
        client.read_through("\"total_tokens\":6}}").await;
    }
    assert_eq!([client.status().await, client.status().await], [200, 200]);
    let stream = client.read_through("the end of the connection").await;
    assert!(stream.starts_with("data: {") && stream.ends_with("[DONE]\n\n"), "{stream}");
}

#[tokio::test]
async fn requests_go_where_their_model_is() {
    let [first, second] = mocks().await;
    let list = |id: &str| json!({"data": [{"id": id, "owned_by": "vllm"}]});
    second.set("/v1/models", 200, list("other"));
    let proxy = Proxy::start("", &[&first, &second]).await;
    let ask = |model: &str| proxy.post("/v1/completions").json(&json!({"model": model}));
    for _ in 0..4 {
        assert_eq!(fetch(ask("other")).await.0, 200);
    }
    assert_eq!([first.posts().len(), second.posts().len()], [0, 4]);

    assert_eq!(refusal(ask("adapter")).await, (404, "model_not_found".into()));
    assert!(fetch(ask("adapter")).await.1.contains("mock, other"));
    first.set("/v1/models", 200, list("adapter"));
    assert_eq!(fetch(ask("adapter")).await.0, 200);
}
