//! API keys, and what clients with different keys can learn of each other.

use plimsoll_protocol::header;
use serde_json::{Value, json};

use crate::replica::{TestReplica, answer, command, completion, model_folder, refusal};

const KEY: &str = "sk-right-key";

#[tokio::test]
async fn only_health_ready_and_load_are_open_without_the_key() {
    let folder = model_folder();
    let mut command = command(folder.path());
    command.env("PLIMSOLL_API_KEY", KEY).env("RUST_LOG", "debug");
    let replica = TestReplica::spawn(&mut command, folder).await.ready().await;
    for path in ["/health", "/ready", "/load"] {
        assert_eq!(replica.status(path).await, 200, "{path}");
    }
    for path in [
        "/v1/models",
        "/v1/models/tiny",
        "/metrics",
        "//v1/models",
        "/v1/%6dodels",
        "/health/",
        "/nothing",
    ] {
        refusal(replica.get(path), 401).await;
    }
    refusal(replica.post("/tokenize"), 401).await;
    let request = || replica.complete(&completion(1, false));
    assert!(!refusal(request().bearer_auth("sk-wrong-key"), 401).await.contains("sk-"));
    answer(request().bearer_auth(KEY)).await;
    answer(request().header("x-api-key", KEY)).await;
    answer(request().header("x-api-key", KEY).bearer_auth("other")).await;
    let refused = replica.post("/v1/messages").header("x-api-key", "sk-wrong-key").send().await;
    let body: Value = refused.unwrap().json().await.unwrap();
    assert_eq!([&body["type"], &body["error"]["type"]], ["error", "authentication_error"]);
    assert!(!replica.process.log().contains("sk-"));
}

#[tokio::test]
async fn cached_prefixes_are_not_shared_between_keys_tenants_or_salts() {
    let replica = TestReplica::start(&[]).await;
    let request = |salt: Option<&str>| {
        replica.complete(&json!({"prompt": vec![3; 40], "max_tokens": 1, "cache_salt": salt}))
    };
    for cached in [0, 32] {
        for request in [
            request(None),
            request(None).bearer_auth("a"),
            request(None).bearer_auth("b"),
            request(None).bearer_auth("b").header(header::TENANT, "a"),
            request(None).header(header::TENANT, "a"),
            request(None).header("x-api-key", "c"),
            request(None).header("x-api-key", "d"),
            request(None).header("x-api-key", "c").bearer_auth("b"),
            request(Some("a")),
            request(Some("a")).bearer_auth("a"),
        ] {
            let usage = &answer(request).await["usage"];
            assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], cached);
        }
    }
}
