//! How requests are counted as load, and how that load decides where the next one goes.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use crate::helpers::*;
use crate::support::{Mock, Process, Proxy, eventually};

#[tokio::test]
async fn a_client_that_leaves_at_any_stage_is_forgotten() {
    let mock = Mock::start().await;
    mock.hold();
    let proxy = Proxy::with_config(&format!("{}max_in_flight = 2", mock.table())).await;

    let uploading = RawClient::send(&proxy, chat_head("content-length: 100\r\n") + "{").await;
    let before_head = RawClient::send(&proxy, chat_bytes("{}")).await;
    let mut mid_stream = RawClient::send(&proxy, chat_bytes(r#"{"stream":true}"#)).await;
    assert_eq!(mid_stream.status().await, 200);
    eventually("both are placed", async || mock.in_flight() == 2).await;
    let queued = RawClient::send(&proxy, chat_bytes("{}")).await;
    proxy.wait_for_load(3).await;

    drop((uploading, queued));
    proxy.wait_for_load(2).await;
    drop((before_head, mid_stream));
    proxy.wait_for_load(0).await;
    eventually("the replica sees both leave", async || mock.in_flight() == 0).await;
    assert_eq!(mock.posts().len(), 2);
    assert_eq!(proxy.column("in_flight").await, [0]);
    eventually("all four are recorded", async || recorded(&proxy, "cancelled").await == 4).await;
}

#[tokio::test]
async fn a_client_that_leaves_during_a_later_request_on_its_connection_is_forgotten() {
    let mock = Mock::start().await;
    let proxy = Proxy::start("", &[&mock]).await;
    let mut client = RawClient::send(&proxy, chat_bytes(r#"{"stream":true}"#)).await;
    client.read_through("\r\n0\r\n\r\n").await;
    proxy.wait_for_load(0).await;
    mock.hold();
    client.write(chat_bytes("{}")).await;
    eventually("the second is placed", async || mock.posts().len() == 2).await;
    drop(client);
    proxy.wait_for_load(0).await;
}

#[tokio::test]
async fn a_stream_counts_until_its_last_byte_and_tokenizing_never() {
    let mock = Mock::start().await;
    mock.hold();
    let proxy = Proxy::start("", &[&mock]).await;
    let streams = open_streams(&proxy, 1).await;
    let _tokenizing = tokio::spawn(proxy.post("/tokenize").body("{}").send());
    eventually("both arrive", async || mock.in_flight() == 2).await;
    sleep(Duration::from_secs(1)).await;
    assert_eq!(fetch(proxy.get("/load")).await, (200, r#"{"server_load":1}"#.into()));
    mock.release();
    assert_whole(streams).await;
    proxy.wait_for_load(0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_on_many_threads_is_split_exactly() {
    let fleet = mocks::<4>().await;
    fleet.iter().for_each(Mock::hold);
    let proxy = Proxy::start("threads = 8", &fleet.each_ref()).await;
    let _streams = open_streams(&proxy, 64).await;
    assert_eq!(fleet.each_ref().map(Mock::in_flight), [16; 4]);
}

#[tokio::test]
async fn load_is_divided_by_weight() {
    let [light, heavy] = mocks().await;
    [&light, &heavy].into_iter().for_each(Mock::hold);
    let proxy = Proxy::with_config(&format!("{}{}weight = 3", light.table(), heavy.table())).await;
    proxy.wait_for_upstreams(2).await;
    let _streams = open_streams(&proxy, 40).await;
    assert_eq!([light.in_flight(), heavy.in_flight()], [10, 30]);
}

#[tokio::test]
async fn idle_replicas_take_turns() {
    let fleet = mocks::<3>().await;
    let proxy = Proxy::start("", &fleet.each_ref()).await;
    chat_in_turn(&proxy, 300).await;
    for mock in &fleet {
        assert!((70..=130).contains(&mock.posts().len()), "{}", mock.posts().len());
    }
}

/// Holds requests on `odd` and a healthy replica, and checks that further ones split evenly.
async fn assert_even_share(odd: &Mock) -> Proxy {
    let healthy = Mock::start().await;
    [odd, &healthy].into_iter().for_each(Mock::hold);
    let proxy = Proxy::start("", &[odd, &healthy]).await;
    let _first = open_streams(&proxy, 16).await;
    eventually("the report is set aside", async || {
        proxy.column("reported_load").await == [Value::Null, json!(healthy.in_flight())]
    })
    .await;
    let _second = open_streams(&proxy, 24).await;
    assert!((19..=21).contains(&odd.in_flight()), "{}", odd.in_flight());
    proxy
}

#[tokio::test]
async fn a_useless_load_report_gives_an_even_share() {
    let answers = [(200, r#"{"server_load":-7}"#), (200, "<html>"), (404, "{}")];
    futures::future::join_all(answers.map(async |(status, body)| {
        let odd = Mock::start().await;
        odd.set("/load", status, body);
        assert_even_share(&odd).await;
    }))
    .await;
}

#[tokio::test]
async fn a_hanging_load_report_gives_an_even_share() {
    let odd = Mock::start().await;
    hang(&odd, "/load");
    assert_even_share(&odd).await;
}

#[tokio::test]
async fn a_report_stuck_at_zero_is_unused_and_status_names_the_flag() {
    let odd = Mock::start().await;
    odd.set("/load", 200, json!({"server_load": 0}));
    let proxy = assert_even_share(&odd).await;
    let mut status =
        Process::spawn(Process::command().args(["status", "--admin", &proxy.admin_url]));
    status.word_after("--enable-server-load-tracking").await;
    assert!(status.exit_status().await.success());
}

#[tokio::test]
async fn a_replica_that_reports_one_process_of_several_is_not_taken_for_idle() {
    let odd = Mock::start().await;
    odd.set("/load", 200, json!({"server_load": 2}));
    assert_even_share(&odd).await;
}

#[tokio::test]
async fn a_leaked_count_gives_way_to_the_engines_gauges() {
    let [leaky, healthy] = mocks().await;
    leaky.set_other_load(400);
    leaky.set("/metrics", 200, "vllm:num_requests_running 0.0\nvllm:num_requests_waiting 0.0\n");
    let proxy = Proxy::start("", &[&leaky, &healthy]).await;
    proxy.wait_for_report(0, 400).await;
    eventually("it gets half again", async || {
        let before = leaky.posts().len();
        chat_in_turn(&proxy, 10).await;
        sleep(Duration::from_millis(200)).await;
        leaky.posts().len() - before >= 4
    })
    .await;
}

#[tokio::test]
async fn work_from_others_counts_and_our_own_counts_once() {
    let [shared, free] = mocks().await;
    [&shared, &free].into_iter().for_each(Mock::hold);
    shared.set_other_load(20);
    let proxy = Proxy::start("", &[&shared, &free]).await;
    let reports = async |loads: [u32; 2]| {
        eventually("both report", async || proxy.column("reported_load").await == loads).await;
    };
    reports([20, 0]).await;
    let _first = open_streams(&proxy, 10).await;
    assert_eq!([shared.in_flight(), free.in_flight()], [0, 10]);
    // If these ten requests were counted twice, the two replicas would look equally loaded.
    reports([20, 10]).await;
    let _second = open_streams(&proxy, 9).await;
    assert_eq!([shared.in_flight(), free.in_flight()], [0, 19]);
}
