//! The cards and the list of requests.

use futures::future::pending;

use crate::browser::Browser;
use crate::common::*;
use crate::support::{Mock, Proxy, eventually};

const LOAD: &str = "#charts figure:nth-child(1)";
const FIRST_TOKEN: &str = "#charts figure:nth-child(3)";

pub async fn see_streams_wait_for_a_frozen_replica(browser: &Browser) {
    let mock = Mock::start().await;
    let proxy = Proxy::with_config(&(named("a", &mock) + "max_in_flight = 2")).await;
    assert_whole(open_streams(&proxy, 1).await).await;
    mock.on_post(async |_, _| pending().await);
    let clients: Vec<_> = (0..3).map(|_| tokio::spawn(proxy.chat(true).send())).collect();

    browser.open(&proxy.admin_url).await;
    browser
        .wait_for(&format!("{LOAD} :is(strong, .detail)"), &["3", "2 in flight, 1 queued"])
        .await;
    assert_eq!(proxy.load().await["server_load"], 3);
    browser.wait_for(&format!("{FIRST_TOKEN}[data-tone=warn] .aside"), &["so far"]).await;
    let card = browser.texts(&format!("{FIRST_TOKEN} :is(strong, .detail)")).await;
    assert!(card[0].ends_with(" s"), "{card:?}");
    assert_eq!(card[1], format!("3 waiting, up to {}", card[0]));

    browser.click("#views [data-key=running]").await;
    browser.wait_for("#requests .first-token", &["not yet"; 3]).await;
    clients.iter().for_each(|client| client.abort());
    browser.click("#views [data-key=latest]").await;
    browser.wait_for("#requests .first-token:not(:nth-child(n+4) > *)", &["none"; 3]).await;
    for row in 1..=3 {
        assert_drawn_as_waiting(browser, row).await;
    }

    let config = format!("[timeouts]\nfirst_byte = '300ms'\n{}", named("a", &mock));
    reload(&proxy, &config).await.unwrap();
    assert_eq!(proxy.chat(true).send().await.unwrap().status(), 504);
    browser.wait_for_start("#requests tr:first-child .state", "failed 504").await;
    assert_drawn_as_waiting(browser, 1).await;
}

async fn assert_drawn_as_waiting(browser: &Browser, row: usize) {
    let width =
        async |phase| browser.rect(&format!("#requests tr:nth-child({row}) i.{phase}")).await.width;
    assert_eq!(width("answer").await, 0.0);
    assert!(width("wait").await + width("queue").await > width("upload").await);
}

pub async fn find_running_requests_and_those_a_dead_replica_broke(browser: &Browser) {
    let [mut a, b] = [Mock::start().await, Mock::start().await];
    [&a, &b].into_iter().for_each(Mock::hold);
    let proxy = Proxy::with_config(&(named("gpu-a", &a) + &named("gpu-b", &b))).await;
    proxy.wait_for_upstreams(2).await;
    let mut clients = Vec::new();
    let mut id_on_a = "";
    for (sent, id) in [(1, "req-1"), (2, "req-2")] {
        clients.push(tokio::spawn(proxy.chat(false).header("x-request-id", id).send()));
        eventually("it arrives", async || a.in_flight() + b.in_flight() == sent).await;
        if id_on_a.is_empty() && a.in_flight() == 1 {
            id_on_a = id;
        }
    }

    browser.open(&proxy.admin_url).await;
    browser.wait_for("#views [data-key=running]", &["2 running"]).await;
    browser.click("#views [data-key=troubled]").await;
    browser.type_into("#request-filter", "req-2").await;
    browser.wait_for("#requests :is(.id, .state)", &["req-2", "waiting"]).await;

    a.kill().await;
    b.release();
    for client in clients {
        assert_eq!(responding_upstream(&client.await.unwrap().unwrap()), "gpu-b");
    }
    browser.type_into("#request-filter", &format!("{}GPU-A", "\u{e003}".repeat(5))).await;
    let row = [id_on_a, "gpu-a → gpu-b", "ok after 2 attempts"];
    browser.wait_for("#requests :is(.id, .upstream, .state)", &row).await;
    assert!(browser.texts("#requests .error").await[0].starts_with("gpu-a: "));
}
