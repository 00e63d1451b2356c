//! `/load`: what counts, for how long, and how it is pushed.

use std::io::Write;
use std::process::{Command, Stdio};

use futures::future::join_all;
use plimsoll_protocol::{header, sse};
use serde_json::{Value, json};

use crate::replica::{ENDLESS, TestReplica, answer, completion, head, refusal};
use crate::support::TIMEOUT;

#[tokio::test]
async fn running_and_waiting_requests_count_until_their_clients_leave() {
    let replica = TestReplica::start(&["--max-running", "4"]).await;
    let streams = join_all((0..4).map(|_| replica.open_endless_stream())).await;
    let bodies: Vec<_> = (0..20).map(|index| completion(ENDLESS, index % 2 == 0)).collect();
    let queued = join_all(bodies.iter().map(|body| replica.send_unread(body))).await;
    replica.wait_for("waiting", 20).await;
    let load = replica.load().await;
    assert_eq!(
        [&load["server_load"], &load["running"], &load["prefill_tokens_waiting"]],
        [24, 4, 60]
    );
    assert!(
        (1..load["kv_tokens_total"].as_u64().unwrap())
            .contains(&load["kv_tokens_used"].as_u64().unwrap())
    );

    drop(streams);
    replica.wait_for("server_load", 20).await;
    drop(queued);
    replica.wait_until_idle().await;
}

#[tokio::test]
async fn load_returns_to_zero_after_answers_errors_and_broken_uploads() {
    let replica = TestReplica::start(&[]).await;
    let uploading = replica.send_raw(head(100) + "{").await;
    let tokenizing = replica.send_raw(head(100).replace("/v1/completions", "/tokenize")).await;
    let requests = (0..60).map(async |index| match index % 3 {
        0 => drop(refusal(replica.complete(&completion(0, false)), 400).await),
        kind => {
            let response = replica.complete(&completion(3, kind == 1)).send().await.unwrap();
            assert!(response.text().await.unwrap().contains(r#""finish_reason":"length""#));
        }
    });
    join_all(requests).await;
    replica.wait_for("server_load", 1).await;
    drop(uploading);
    replica.wait_until_idle().await;
    drop(tokenizing);
}

#[tokio::test]
async fn a_request_with_many_choices_counts_once_and_its_other_sequences_apart() {
    let replica = TestReplica::start(&[]).await;
    let body = json!({"prompt": [[1], [2]], "n": 3, "max_tokens": ENDLESS});
    let open = replica.send_unread(&body).await;
    replica.wait_for("running", 6).await;
    let load = replica.load().await;
    assert_eq!([&load["server_load"], &load["extra_sequences"]], [1, 5]);
    drop(open);
    replica.wait_until_idle().await;
}

#[tokio::test]
async fn without_tracking_load_says_so_and_requests_still_work() {
    let replica = TestReplica::start(&["--no-load-tracking"]).await;
    assert!(refusal(replica.get("/load"), 503).await.contains("--no-load-tracking"));
    answer(replica.complete(&completion(2, false))).await;
}

#[tokio::test]
async fn a_proxy_is_pushed_the_total_and_its_own_share() {
    let replica = TestReplica::start(&[]).await;
    let subscribe = replica.get("/load").header("accept", sse::CONTENT_TYPE);
    let mut reports = subscribe.header(header::PROXY, "a").send().await.unwrap();
    let mut framer = sse::Framer::default();
    let mut expect = async |total: u64, own: u64| {
        let seen = async {
            loop {
                let chunk = reports.chunk().await.unwrap().unwrap();
                let whole = framer.push(&chunk);
                let Some(data) = sse::events(&whole).last().and_then(sse::data) else { continue };
                let report: Value = serde_json::from_slice(&data).unwrap();
                if report["server_load"] == total && report["own_load"] == own {
                    break;
                }
            }
        };
        tokio::time::timeout(TIMEOUT, seen).await.unwrap();
    };
    // Nothing changes between these two reports, so the second is a heartbeat.
    expect(0, 0).await;
    expect(0, 0).await;
    let from = |proxy| replica.complete(&completion(ENDLESS, true)).header(header::PROXY, proxy);
    let ours = join_all([from("a").send(), from("a").send()]).await;
    let others = (from("b").send().await, replica.open_endless_stream().await);
    expect(4, 2).await;
    drop(ours);
    expect(2, 0).await;
    drop(others);
    expect(0, 0).await;
}

#[tokio::test]
async fn metrics_count_the_work_and_pass_promtool() {
    let replica = TestReplica::start(&[]).await;
    for _ in 0..2 {
        answer(replica.complete(&json!({"prompt": vec![7; 40], "max_tokens": 5}))).await;
    }
    replica.wait_until_idle().await;
    for (name, value) in [
        ("prompt_tokens_total", 48.0),
        ("cached_tokens_total", 32.0),
        ("generation_tokens_total", 10.0),
        ("queue_seconds_count", 2.0),
        ("time_to_first_token_seconds_count", 2.0),
        ("inter_token_seconds_count", 8.0),
        ("load", 0.0),
    ] {
        assert_eq!(replica.metric(name).await, value, "{name}");
    }
    if !crate::support::tools::installed(&["promtool"]) {
        return;
    }
    let text = replica.get("/metrics").send().await.unwrap().bytes().await.unwrap();
    let promtool =
        Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::piped()).spawn();
    let mut promtool = promtool.expect("./run test installs promtool");
    promtool.stdin.take().unwrap().write_all(&text).unwrap();
    assert!(promtool.wait().unwrap().success());
}
