//! Discovery by DNS.

use serde_json::json;

use crate::common::*;
use crate::network::Network;
use crate::support::{Mock, eventually};

fn table(name: &str, mock: &Mock) -> String {
    format!("[[upstream]]\nurl = \"{name}:{}\"\n", mock.address.port())
}

#[tokio::test]
async fn a_name_stands_for_all_its_addresses_and_follows_them() {
    let (network, [a, b, c]) = (Network::new().await, Network::machines().await);
    [&a, &b, &c].into_iter().for_each(Mock::hold);
    network.point("pool.test", &[&b, &a]);
    let proxy = network.proxy(&table("pool.test", &a)).await;
    proxy.wait_for_upstreams(2).await;
    let mut streams = open_streams(&proxy, 4).await;
    assert_eq!([a.in_flight(), b.in_flight()], [2, 2]);
    let host = format!("pool.test:{}", a.address.port());
    assert_eq!(b.posts()[0].header("host"), Some(host.as_str()));

    network.point("pool.test", &[&b, &c]);
    wait_for_column(&proxy, "state", json!(["draining", "ready", "ready"])).await;
    streams.extend(open_streams(&proxy, 2).await);
    assert_eq!(proxy.column("in_flight").await, [2, 2, 2]);
    [&a, &b, &c].into_iter().for_each(Mock::release);
    assert_whole(streams).await;
    wait_for_column(&proxy, "url", json!([b.url(), c.url()])).await;
}

#[tokio::test]
async fn the_rest_serve_while_a_name_does_not_resolve_and_its_last_address_is_kept() {
    let (network, [late]) = (Network::new().await, Network::machines().await);
    let other = Mock::start().await;
    let proxy = network.proxy(&(table("late.test", &late) + &named("other", &other))).await;
    wait_for_mention(&proxy, "late.test does not resolve").await;
    assert_eq!(responding_upstream(&proxy.chat(false).send().await.unwrap()), "other");

    network.point("late.test", &[&late]);
    proxy.wait_for_upstreams(2).await;
    assert_eq!(proxy.load().await["problems"], json!([]));

    network.point("late.test", &[]);
    wait_for_mention(&proxy, "late.test does not resolve").await;
    run_admin_command(&proxy, &["drain", "other"]).await.unwrap();
    assert_ne!(responding_upstream(&proxy.chat(false).send().await.unwrap()), "other");
}

#[tokio::test]
async fn a_name_that_moves_keeps_its_name_and_its_drain() {
    let (network, [old, new]) = (Network::new().await, Network::machines().await);
    network.point("gpu.test", &[&old]);
    let proxy = network.proxy(&table("gpu.test", &old)).await;
    let name = responding_upstream(&proxy.chat(false).send().await.unwrap());
    assert!(!name.contains("gpu") && !name.contains("127."), "{name}");
    run_admin_command(&proxy, &["drain", &name]).await.unwrap();

    network.point("gpu.test", &[&new]);
    eventually("the new address is probed", async || !new.requests().is_empty()).await;
    assert_eq!(proxy.column("state").await, ["draining"]);
    run_admin_command(&proxy, &["resume", &name]).await.unwrap();
    assert_eq!(responding_upstream(&proxy.chat(false).send().await.unwrap()), name);
    assert_eq!([old.posts().len(), new.posts().len()], [1, 1]);
}

#[tokio::test]
async fn a_whole_name_is_drained_and_one_address_resumed() {
    let (network, [a, b]) = (Network::new().await, Network::machines().await);
    network.point("pool.test", &[&a, &b]);
    let proxy = network.proxy(&(table("pool.test", &a) + "name = 'pool'")).await;
    proxy.wait_for_upstreams(2).await;
    run_admin_command(&proxy, &["drain", "pool"]).await.unwrap();
    assert_eq!(proxy.column("state").await, ["draining", "draining"]);
    run_admin_command(&proxy, &["resume", &b.url()]).await.unwrap();
    assert_eq!(proxy.column("state").await, ["draining", "ready"]);
}
