//! `/activity`: which requests are kept, and what finds them.

use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::common::*;
use crate::support::{Mock, Proxy, eventually};

async fn activity(proxy: &Proxy, query: &str) -> Value {
    serde_json::from_str(&proxy.admin_text(&format!("/activity?{query}")).await).unwrap()
}

async fn found(proxy: &Proxy, query: &str, field: &str) -> Vec<Value> {
    let activity = activity(proxy, query).await;
    activity["requests"].as_array().unwrap().iter().map(|request| request[field].clone()).collect()
}

async fn wait_until_found(proxy: &Proxy, query: &str, field: &str, values: &[&str]) {
    let what = format!("{query} finds {values:?}");
    eventually(&what, async || found(proxy, query, field).await == values).await;
}

#[tokio::test]
async fn a_request_is_seen_at_each_step_and_its_first_token_counts_at_once() {
    let mock = Mock::start().await;
    mock.hold();
    let proxy = Proxy::with_config(&(mock.table() + "max_in_flight = 1")).await;
    let streaming = open_streams(&proxy, 1).await;
    let queued = tokio::spawn(proxy.chat(true).send());
    wait_until_found(&proxy, "view=running", "outcome", &["streaming", "queued"]).await;
    let metrics = proxy.admin_text("/metrics").await;
    for series in
        ["time_to_first_token_seconds_count{model=\"mock\"} 1", "streams_awaiting_first_token 1"]
    {
        assert!(metrics.contains(&format!("\nplimsoll_{series}\n")), "{series} in {metrics}");
    }

    mock.on_post(async |_, _| std::future::pending().await);
    drop(streaming);
    wait_until_found(&proxy, "view=running", "outcome", &["waiting"]).await;
    queued.abort();
    wait_until_found(&proxy, "view=all", "outcome", &["cancelled", "cancelled"]).await;
    let after = activity(&proxy, "").await;
    assert_eq!([&after["running"], &after["waiting"]], [0, 0]);
}

#[tokio::test]
async fn floods_of_answers_and_refusals_push_out_no_slow_or_broken_request() {
    let [mut a, b] = [Mock::start().await, Mock::start().await];
    [&a, &b].into_iter().for_each(Mock::hold);
    let config = format!("[queue]\nmax_requests = 0\n{}{}", named("gpu-a", &a), named("gpu-b", &b));
    let proxy = Proxy::with_config(&config).await;
    proxy.wait_for_upstreams(2).await;
    run_admin_command(&proxy, &["drain", "gpu-b"]).await.unwrap();
    let send = |id: &str| proxy.chat(false).header("x-request-id", id).send();
    let broken = tokio::spawn(send("broken"));
    eventually("it is on gpu-a", async || a.in_flight() == 1).await;
    run_admin_command(&proxy, &["resume", "gpu-b"]).await.unwrap();
    let slow = tokio::spawn(send("slow"));
    eventually("the other is on gpu-b", async || b.in_flight() == 1).await;
    a.kill().await;
    eventually("gpu-a is down", async || proxy.column("state").await[0] == "down").await;
    wait_for_polls(&b, 4).await;
    b.release();
    for request in [broken, slow] {
        assert_eq!(responding_upstream(&request.await.unwrap().unwrap()), "gpu-b");
    }

    let flood = async |count, is_success| {
        let one = async |_| {
            let response = send("flood").await.unwrap();
            assert_eq!(response.status().is_success(), is_success);
            response.bytes().await.unwrap();
        };
        stream::iter(0..count).for_each_concurrent(4, one).await;
    };
    flood(1100, true).await;
    run_admin_command(&proxy, &["drain", "gpu-b"]).await.unwrap();
    flood(2100, false).await;

    assert_eq!(found(&proxy, "view=all&find=SLOW", "id").await, ["slow"]);
    let earlier = found(&proxy, "view=all&find=gpu-a", "earlier").await;
    assert_eq!((earlier.len(), &earlier[0][0]["upstream"]), (1, &json!("gpu-a")));
    assert!(proxy.process.log().contains(r#""tried_before":"gpu-a""#));
    let page = activity(&proxy, "limit=7").await;
    assert_eq!((page["requests"].as_array().unwrap().len(), &page["more"]), (7, &json!(true)));
    let mistake = activity(&proxy, "view=fastest").await;
    assert!(mistake["error"]["message"].as_str().unwrap().contains("slowest"), "{mistake}");
}
