//! A hosted API as an upstream. The mocks' routes, lists and headers follow the providers' SDKs.

use serde_json::json;

use crate::common::*;
use crate::support::{Mock, Proxy};

/// It has no route outside its base path, and lists a hundred models.
async fn hosted_api(base: &str) -> Mock {
    let mock = Mock::start().await;
    for path in ["/health", "/load", "/v1/models"] {
        mock.set(path, 404, "");
    }
    let cards = (0..100).map(|n| json!({"id": format!("gpt-{n}"), "owned_by": "system"}));
    mock.set(&format!("{base}/models"), 200, json!({"data": cards.collect::<Vec<_>>()}));
    mock
}

fn table(mock: &Mock, base: &str, rest: &str) -> String {
    format!("[[upstream]]\nurl = '{}{base}'\napi_key = 'ours'\n{rest}\n", mock.url())
}

#[tokio::test]
async fn it_learns_nothing_of_the_proxy_or_its_clients_nor_they_of_the_account() {
    for base in ["/v1", "/openai/v1", "/v1beta/openai", "/v1/openai"] {
        let api = hosted_api(base).await;
        api.on_post(async |_, mut reply| {
            let account =
                "openai-organization: acme\r\nset-cookie: a=b\r\nx-ratelimit-limit-tokens: 9";
            let body = r#"{"model":"gpt-7-2027-01-01"}"#;
            let kind = format!("content-type: application/json\r\ncontent-length: {}", body.len());
            reply.raw(format!("HTTP/1.1 200 OK\r\n{account}\r\n{kind}\r\n\r\n{body}")).await;
            None
        });
        let sections = "[[key]]\nname = 'a'\nsecret = 'theirs'\npriority = 'high'\n\
                        [[model]]\nname = 'chat'\nto = 'gpt-7'\n";
        let proxy = Proxy::with_config(&(table(&api, base, "models = ['gpt-7']") + sections)).await;
        let mut request = ask(&proxy, "chat").bearer_auth("theirs");
        for name in ["x-api-key", "api-key", "cookie", "openai-project", "x-forwarded-for"] {
            request = request.header(name, "theirs");
        }
        let response = request.send().await.unwrap();
        let headers = format!("{:?}", response.headers());
        assert!(
            ["acme", "cookie", "ratelimit"].iter().all(|it| !headers.contains(it)),
            "{headers}"
        );
        assert_eq!(response.text().await.unwrap(), r#"{"model":"chat"}"#);

        let sent = &api.posts()[0];
        assert_eq!(sent.path, format!("{base}/chat/completions"));
        let mut names: Vec<_> = sent.headers.iter().map(|(name, _)| name).collect();
        names.sort();
        assert_eq!(names, ["accept", "authorization", "content-length", "content-type", "host"]);
        assert_eq!(sent.header("authorization"), Some("Bearer ours"));
        let list = proxy.get("/v1/models").bearer_auth("theirs").send().await.unwrap();
        assert_eq!(list.text().await.unwrap().matches(r#""id""#).count(), 2);
    }
}

#[tokio::test]
async fn it_is_not_polled_as_a_replica_is_and_gets_no_request_that_names_no_model() {
    let (api, replica) = (hosted_api("/v1").await, Mock::start().await);
    api.on("/ready", async |_, reply| reply.send(200, "text/html", "<!DOCTYPE html>").await);
    let proxy = Proxy::with_config(&(table(&api, "", "") + &replica.table())).await;
    proxy.wait_for_upstreams(2).await;
    assert_eq!(ask(&proxy, "misspelt").send().await.unwrap().status(), 404);
    for _ in 0..4 {
        proxy.post("/v1/completions").json(&json!({})).send().await.unwrap();
    }
    wait_for_polls(&replica, 8).await;
    let paths: Vec<_> = api.requests().into_iter().map(|request| request.path).collect();
    assert_eq!(paths, ["/ready", "/health", "/v1/models", "/v1/models"]);
    wait_for_mention(&proxy, r#""a hosted API reports no load""#).await;
    assert!(api.requests().iter().all(|request| request.header("x-plimsoll-proxy").is_none()));
}

#[tokio::test]
async fn anthropics_gets_its_own_headers_and_its_list_is_read_past_the_first_page() {
    let api = hosted_api("/v1").await;
    api.on("/v1/models", async |request, reply| {
        if request.header("anthropic-version").is_none() {
            return reply.json(400, json!({"type": "error"})).await;
        }
        let count = if request.path.ends_with("?limit=1000") { 30 } else { 20 };
        let cards: Vec<_> = (0..count).map(|n| json!({"id": format!("claude-{n}")})).collect();
        reply.json(200, json!({"data": cards, "has_more": count < 30})).await
    });
    let proxy = Proxy::with_config(&table(&api, "", "")).await;
    proxy.wait_for_upstreams(1).await;
    let request = proxy.post("/v1/messages").header("x-api-key", "theirs");
    let body = json!({"model": "claude-25", "stream": true});
    request.header("anthropic-beta", "b").json(&body).send().await.unwrap();
    let sent = &api.posts()[0];
    let headers = ["x-api-key", "anthropic-version", "anthropic-beta"].map(|it| sent.header(it));
    assert_eq!(headers, [Some("ours"), Some("2023-06-01"), Some("b")]);
    assert_eq!(sent.json(), body);
}

#[tokio::test]
async fn a_list_that_is_missing_closed_or_huge_does_not_matter_once_models_are_set() {
    for (status, list) in [(404, String::new()), (403, String::new()), (200, " ".repeat(9 << 20))] {
        let api = hosted_api("/v1").await;
        api.set("/v1/models", status, list);
        let proxy = Proxy::with_config(&table(&api, "", "models = 'gpt-7'")).await;
        proxy.wait_for_upstreams(1).await;
        assert_eq!(ask(&proxy, "gpt-7").send().await.unwrap().status(), 200);
        assert_eq!(api.posts()[0].header("x-request-id"), None);
    }
    for (status, advice) in [(404, "set its `models`"), (401, "`api_key`")] {
        let api = hosted_api("/v1").await;
        api.set("/v1/models", status, "");
        wait_for_mention(&Proxy::with_config(&table(&api, "", "")).await, advice).await;
    }
}

#[tokio::test]
async fn it_is_back_soon_after_it_has_refused_a_connection() {
    let mut api = hosted_api("/v1").await;
    let config = "[queue]\ntimeout = '15s'\n".to_owned() + &table(&api, "", "");
    let proxy = Proxy::with_config(&config).await;
    proxy.wait_for_upstreams(1).await;
    api.kill().await;
    let waiting = tokio::spawn(ask(&proxy, "gpt-7").send());
    wait_for_column(&proxy, "state", json!(["down"])).await;
    api.restart();
    assert_eq!(waiting.await.unwrap().unwrap().status(), 200);
}
