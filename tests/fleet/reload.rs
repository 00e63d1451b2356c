//! Reloading the configuration of a running proxy.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::common::*;
use crate::support::{Mock, Proxy, eventually};

#[tokio::test]
async fn streams_and_counts_survive_and_a_new_replica_fills_first() {
    let [a, b, c] = [Mock::start().await, Mock::start().await, Mock::start().await];
    [&a, &b, &c].into_iter().for_each(Mock::hold);
    let proxy = Proxy::start("", &[&a, &b]).await;
    let mut streams = open_streams(&proxy, 6).await;

    std::fs::write(&proxy.config_path, c.table() + &b.table() + &a.table()).unwrap();
    proxy.process.signal(Signal::SIGHUP);
    proxy.wait_for_upstreams(3).await;
    assert_eq!(proxy.column("in_flight").await, [0, 3, 3]);
    streams.extend(open_streams(&proxy, 3).await);
    assert_eq!(c.in_flight(), 3);

    [&a, &b, &c].into_iter().for_each(Mock::release);
    assert_whole(streams).await;
    proxy.wait_for_load(0).await;
}

#[tokio::test]
async fn a_removed_replica_finishes_its_streams_and_gets_no_more_probes() {
    let [a, b] = [Mock::start().await, Mock::start().await];
    [&a, &b].into_iter().for_each(Mock::hold);
    let proxy = Proxy::with_config(&(named("gone", &a) + &b.table())).await;
    proxy.wait_for_upstreams(2).await;
    let streams = open_streams(&proxy, 2).await;

    reload(&proxy, &b.table()).await.unwrap();
    assert_eq!(proxy.column("state").await, ["ready", "draining"]);
    wait_for_polls(&b, 2).await;
    let probes = a.requests().len();
    wait_for_polls(&b, 6).await;
    assert_eq!(a.requests().len(), probes);

    [&a, &b].into_iter().for_each(Mock::release);
    assert_whole(streams).await;
    wait_for_column(&proxy, "url", json!([b.url()])).await;
    assert!(!proxy.admin_text("/metrics").await.contains("gone"));
}

#[tokio::test]
async fn a_broken_file_leaves_the_last_good_configuration() {
    let mock = Mock::start().await;
    let proxy = Proxy::start("", &[&mock]).await;
    for (file, says) in [
        (format!("api_keys = 'k'\n{}wieght = 2", mock.table()), "plimsoll.toml:4: unknown key"),
        (String::new(), "one is required"),
        (format!("threads = 1000\n{}", mock.table()), "threads needs a restart"),
    ] {
        let report = reload(&proxy, &file).await.unwrap_err();
        assert!(report.contains(says), "{report}");
        assert!(run_admin_command(&proxy, &["status"]).await.unwrap().contains(says));
        assert_eq!(proxy.chat(false).send().await.unwrap().status(), 200);
    }
    assert!(proxy.admin_text("/metrics").await.contains("\nplimsoll_reload_failed 1\n"));
    reload(&proxy, &mock.table()).await.unwrap();
    assert_eq!(proxy.load().await["problems"], json!([]));
}

#[tokio::test]
async fn keys_caps_and_the_policy_change_in_place_and_a_drain_stays() {
    let [a, b] = [Mock::start().await, Mock::start().await];
    let proxy = Proxy::start("", &[&a, &b]).await;
    run_admin_command(&proxy, &["drain", &b.url(), "--move"]).await.unwrap();
    let (a_table, b_table) = (a.table(), b.table());
    let file = format!(
        "policy = 'round_robin'\napi_keys = 'client'\n\
         {a_table}api_key = 'replica'\nmax_in_flight = 7\n{b_table}weight = 3\n"
    );
    reload(&proxy, &file).await.unwrap();

    assert_eq!(proxy.load().await["policy"], "round_robin");
    assert_eq!(proxy.column("max_in_flight").await, [json!(7), json!(null)]);
    assert_eq!(proxy.column("state").await, ["ready", "draining"]);
    assert_eq!(proxy.column("moving").await, [false, true]);
    assert_eq!(proxy.chat(false).send().await.unwrap().status(), 401);
    assert_eq!(proxy.chat(false).bearer_auth("client").send().await.unwrap().status(), 200);
    assert_eq!(a.posts()[0].header("authorization"), Some("Bearer replica"));
    eventually("probes carry the new key", async || {
        let last = a.requests().pop().unwrap();
        last.method == "GET" && last.header("authorization") == Some("Bearer replica")
    })
    .await;
}
