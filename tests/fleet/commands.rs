//! `plimsoll status`, `drain` and `resume`.

use serde_json::{Value, json};

use crate::common::*;
use crate::support::{Mock, Process, Proxy, eventually};

#[tokio::test]
async fn drain_waits_for_open_streams_and_resume_for_a_passing_probe() {
    let [mut a, b] = [Mock::start().await, Mock::start().await];
    [&a, &b].into_iter().for_each(Mock::hold);
    let proxy = Proxy::start("", &[&a, &b]).await;
    let mut streams = open_streams(&proxy, 2).await;

    let as_typed = format!("{}/v1/", a.address);
    let mut drain = Process::spawn(&mut admin_command(&proxy, &["drain", &as_typed, "--wait"]));
    drain.word_after("no new requests").await;
    streams.extend(open_streams(&proxy, 3).await);
    assert_eq!(proxy.column("in_flight").await, [1, 4]);
    b.set_other_load(6);
    wait_for_column(&proxy, "others", json!([0.0, 6.0])).await;
    assert!(drain.is_running());
    [&a, &b].into_iter().for_each(Mock::release);
    assert_whole(streams).await;
    assert!(drain.exit_status().await.success());

    // The proxy has had no time to notice, and must not take the replica for ready.
    a.kill().await;
    let mut resume = Process::spawn(&mut admin_command(&proxy, &["resume", &a.url(), "--wait"]));
    wait_for_column(&proxy, "state", json!(["down", "ready"])).await;
    wait_for_polls(&b, 2).await;
    assert!(resume.is_running());
    a.restart();
    assert!(resume.exit_status().await.success());
}

#[tokio::test]
async fn drain_moves_what_it_can_off_an_upstream_that_is_drained_or_removed() {
    for is_removed in [false, true] {
        let [a, b] = [Mock::start().await, Mock::start().await];
        let (proxy, stream, unstreamed) = hold_requests_on(&a, &b).await;
        match is_removed {
            true => reload(&proxy, &named("b", &b)).await.unwrap(),
            false => run_admin_command(&proxy, &["drain", "a"]).await.unwrap(),
        };
        let mut drain =
            Process::spawn(&mut admin_command(&proxy, &["drain", "a", "--move", "--wait"]));
        assert_eq!(responding_upstream(&unstreamed.await.unwrap()), "b");
        drain.word_after("a: 1 still in flight").await;
        wait_for_mention(&proxy, "1 left to move or finish").await;
        assert!(drain.is_running());
        a.release();
        assert_whole(stream).await;
        assert!(drain.exit_status().await.success());

        let metrics = proxy.admin_text("/metrics").await;
        assert!(
            metrics.contains("plimsoll_moves_total 1\n")
                && metrics.contains("plimsoll_retries_total 0\n")
        );
        let log = proxy.process.log();
        let line = log.lines().find(|line| line.contains(r#""moves":1"#)).unwrap();
        assert!(line.contains("INFO") && line.contains(r#""attempts":1"#), "{line}");
    }
}

#[tokio::test]
async fn status_shows_counts_and_reasons_and_keeps_names_as_text() {
    let [a, mut b] = [Mock::start().await, Mock::start().await];
    serve_models(&a, "vllm", &["\u{1b}[2Jevil"]);
    a.set_other_load(5);
    b.kill().await;
    let proxy = Proxy::with_config(&(named("a", &a) + &named("b", &b))).await;
    wait_for_column(&proxy, "reported_load", json!([5, null])).await;
    wait_for_mention(&proxy, "refused").await;

    let table = run_admin_command(&proxy, &["status"]).await.unwrap();
    let row = table.lines().find(|line| line.starts_with("a ")).unwrap();
    let cells: Vec<_> = row.split_whitespace().collect();
    assert_eq!(cells, ["a", &a.url(), "ready", "0", "5", "0", "0", "\u{fffd}[2Jevil"]);
    assert!(table.starts_with("1 of 2 upstreams can serve; 0 in flight, 0 queued"), "{table}");
    assert!(table.contains("b: connection refused"), "{table}");

    let watch = Process::spawn(&mut admin_command(&proxy, &["status", "--json", "--watch"]));
    eventually("it prints twice", async || watch.log().lines().count() >= 2).await;
    let status: Value = serde_json::from_str(watch.log().lines().next().unwrap()).unwrap();
    assert_eq!(status["upstreams"][0]["reported_load"], 5);
}

#[tokio::test]
async fn slips_get_a_message_that_names_the_cause() {
    let mut mock = Mock::start().await;
    let proxy = Proxy::with_config(&named("gpu-one", &mock)).await;
    let unknown = run_admin_command(&proxy, &["drain", "gpu-on"]).await.unwrap_err();
    assert!(unknown.contains("did you mean gpu-one?"), "{unknown}");

    mock.kill().await;
    for (admin, says) in
        [(proxy.url.clone(), "not a Plimsoll admin"), (mock.url(), "no proxy answers")]
    {
        let report = run(Process::command().args(["status", "--admin", &admin])).await.unwrap_err();
        assert!(report.contains(says), "{report}");
    }
}

#[tokio::test]
async fn status_warns_when_a_model_or_the_fleet_has_no_healthy_replica() {
    let [mut a, b] = [Mock::start().await, Mock::start().await];
    serve_models(&a, "vllm", &["mock", "m1", "m2", "m3", "m4", "m5"]);
    let proxy = Proxy::start("", &[&a, &b]).await;
    assert_eq!(proxy.load().await["problems"], json!([]));

    a.kill().await;
    wait_for_mention(&proxy, "no replica of m1 can serve: 1 down").await;
    assert_eq!(proxy.load().await["problems"][3], "more models with no healthy replica: 2");

    b.on("/health", async |_, _| std::future::pending().await);
    let warning = "no replica is healthy, so requests may hang or fail: 1 suspect, 1 down";
    wait_for_mention(&proxy, warning).await;
    assert!(run_admin_command(&proxy, &["status"]).await.unwrap().contains(warning));
}
