//! Keys' priorities: the order of service, and what upstreams are told.

use futures::future::join_all;
use plimsoll_protocol::header;
use serde_json::json;

use crate::helpers::*;
use crate::support::{Mock, Proxy};

const CLAIMS: [&str; 3] = [header::PRIORITY, "x-vllm-priority", "x-override-priority"];

fn keys() -> String {
    let key = |name| {
        format!("[[key]]\nname = '{name}'\nsecret = 'sk-{name}-secret'\npriority = '{name}'\n")
    };
    ["high", "normal", "low"].map(key).concat()
}

fn post(proxy: &Proxy, key: &str, body: impl Into<reqwest::Body>) -> reqwest::RequestBuilder {
    proxy.post("/v1/completions").bearer_auth(format!("sk-{key}-secret")).body(body)
}

#[tokio::test]
async fn a_job_waits_in_the_proxy_and_a_high_key_goes_past_its_full_queue() {
    let mock = Mock::start().await;
    mock.hold();
    let config = format!("{}[queue]\nmax_requests = 2\n{}", keys(), mock.table());
    let proxy = Proxy::with_config(&config).await;
    // The first prompt would keep an engine busy for so long that no other is sent behind it.
    let prompt = "a".repeat(400_000);
    let mut sent = Vec::new();
    for (user, load) in [("low 1", 1), ("low 2", 2), ("low 3", 3), ("normal 1", 3), ("high 1", 4)] {
        let body = json!({"user": user, "prompt": prompt}).to_string();
        sent.push(tokio::spawn(fetch(post(&proxy, &user[..user.len() - 2], body))));
        if user == "normal 1" {
            assert_eq!(sent.remove(2).await.unwrap().0, 429);
        }
        proxy.wait_for_load(load).await;
    }
    crate::support::eventually("two are open", async || mock.in_flight() == 2).await;
    mock.release();
    assert!(join_all(sent).await.into_iter().all(|answer| answer.unwrap().0 == 200));
    let order: Vec<_> = mock.posts().iter().map(|seen| seen.json()["user"].clone()).collect();
    assert_eq!(order, ["low 1", "high 1", "normal 1", "low 2"]);
}

#[tokio::test]
async fn only_the_key_sets_the_priority_where_there_are_keys() {
    let mock = Mock::start().await;
    let body = r#"{"priority":-5, "n" : 1,"priorit\u0079":9,"user":{"priority":1}}"#;
    let send = async |proxy: &Proxy, key| {
        let request =
            CLAIMS.iter().fold(post(proxy, key, body), |it, name| it.header(*name, "high"));
        assert_eq!(fetch(request).await.0, 200);
        mock.posts().pop().unwrap()
    };
    let proxy = Proxy::with_config(&(keys() + &mock.table())).await;
    for (key, told) in [("low", &["low"][..]), ("normal", &[]), ("high", &["high"])] {
        let seen = send(&proxy, key).await;
        let claims = seen.headers.iter().filter(|(name, _)| CLAIMS.contains(&name.as_str()));
        assert_eq!(claims.map(|(_, value)| value).collect::<Vec<_>>(), told);
        assert_eq!(seen.json(), json!({"n": 1, "user": {"priority": 1}}));
    }
    // Python reads both of these, and would find the priority.
    let utf16: Vec<_> = body.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for unreadable in [utf16, br#"{"\ud800":0,"priority":-5}"#.to_vec()] {
        assert_eq!(fetch(post(&proxy, "low", unreadable)).await.0, 400);
    }

    for settings in ["", "api_keys = ['sk-low-secret']"] {
        let seen = send(&Proxy::start(settings, &[&mock]).await, "low").await;
        assert!(CLAIMS.iter().all(|name| seen.header(name) == Some("high")));
        assert_eq!(seen.json()["priority"], 9);
    }
}
