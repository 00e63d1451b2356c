//! Each engine's way of reporting its load, recognised without configuration.

use serde_json::json;

use crate::common::*;
use crate::replica::{ENDLESS, TestReplica, completion};
use crate::support::{Mock, Proxy, eventually};

#[tokio::test]
async fn sglangs_loads_are_read() {
    let [sglang, vllm] = [Mock::start().await, Mock::start().await];
    serve_models(&sglang, "sglang", &["mock"]);
    sglang.set("/load", 404, "");
    sglang.set(
        "/v1/loads",
        200,
        json!({"loads": [{"num_running_reqs": 7, "num_waiting_reqs": 2}]}),
    );
    let proxy = Proxy::start("", &[&sglang, &vllm]).await;
    wait_for_column(&proxy, "reported_load", json!([9, 0])).await;
    assert_eq!(proxy.column("engine").await, ["sglang", "vllm"]);
    vllm.hold();
    let _streams = open_streams(&proxy, 5).await;
    assert_eq!(proxy.column("in_flight").await, [0, 5]);
}

#[tokio::test]
async fn our_replica_pushes_each_proxy_the_others_share() {
    let replica = TestReplica::start(&[]).await;
    let config = format!("[[upstream]]\nurl = '{}'", replica.url);
    let [first, second] = [Proxy::with_config(&config).await, Proxy::with_config(&config).await];
    let mut streams = Vec::new();
    for proxy in [&first, &first, &second] {
        let request = proxy.post("/v1/completions").json(&completion(ENDLESS, true));
        streams.push(request.send().await.unwrap().error_for_status().unwrap());
    }
    for (proxy, others) in [(&first, 1.0), (&second, 2.0)] {
        wait_for_column(proxy, "reported_load", json!([3])).await;
        assert_eq!(proxy.column("others").await, [others]);
    }
    drop(streams);
    wait_for_column(&first, "reported_load", json!([0])).await;
}

#[tokio::test]
async fn a_stream_of_reports_replaces_polling_until_it_ends() {
    let mock = Mock::start().await;
    let (stop, stopped) = tokio::sync::watch::channel(false);
    mock.on("/load", move |request, mut reply| {
        let stopped = stopped.clone();
        async move {
            assert!(request.header("x-plimsoll-proxy").is_some());
            reply.start_events().await;
            while !*stopped.borrow() {
                reply.event(json!({"server_load": 9, "own_load": 2})).await;
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
            None
        }
    });
    let proxy = Proxy::start("", &[&mock]).await;
    wait_for_column(&proxy, "others", json!([7.0])).await;
    eventually("a second has passed", async || count_requests(&mock, "/health") >= 2).await;
    assert_eq!(count_requests(&mock, "/load"), 1);

    mock.set("/load", 200, json!({"server_load": 1}));
    stop.send_replace(true);
    wait_for_column(&proxy, "reported_load", json!([1])).await;
}

#[tokio::test]
async fn requests_avoid_our_replica_while_one_request_has_many_sequences_there() {
    let replicas = [TestReplica::start(&[]).await, TestReplica::start(&[]).await];
    let tables = replicas.each_ref().map(|one| format!("[[upstream]]\nurl = '{}'\n", one.url));
    let proxy = Proxy::with_config(&tables.concat()).await;
    wait_for_column(&proxy, "reported_load", json!([0, 0])).await;
    let send = async |n: usize| {
        let mut body = completion(ENDLESS, true);
        body["n"] = json!(n);
        proxy.post("/v1/completions").json(&body).send().await.unwrap()
    };
    let large = send(128).await;
    eventually("its sequences are reported", async || {
        let small = [send(1).await, send(1).await, send(1).await, send(1).await];
        small.iter().all(|small| responding_upstream(small) != responding_upstream(&large))
    })
    .await;
}
