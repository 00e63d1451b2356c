//! The merged model list, and routing by model.

use serde_json::{Value, json};

use crate::common::*;
use crate::support::{Mock, Proxy};

async fn two_models() -> (Mock, Mock, Proxy) {
    let [a, b] = [Mock::start().await, Mock::start().await];
    serve_models(&a, "vllm", &["small", "shared"]);
    serve_models(&b, "sglang", &["large", "shared"]);
    let config = format!("{}max_in_flight = 1\n{}", named("a", &a), named("b", &b));
    let proxy = Proxy::with_config(&config).await;
    proxy.wait_for_upstreams(2).await;
    (a, b, proxy)
}

async fn listed(proxy: &Proxy) -> Vec<Value> {
    let list: Value = proxy.get("/v1/models").send().await.unwrap().json().await.unwrap();
    list["data"].as_array().unwrap().iter().map(|card| card["id"].clone()).collect()
}

#[tokio::test]
async fn requests_go_by_model_and_the_lists_are_merged() {
    let (_a, _b, proxy) = two_models().await;
    assert_eq!(listed(&proxy).await, ["large", "shared", "small"]);
    for (model, upstream) in [("small", "a"), ("large", "b")].repeat(3) {
        assert_eq!(responding_upstream(&ask(&proxy, model).send().await.unwrap()), upstream);
    }
    let unnamed = proxy.post("/v1/completions").json(&json!({"prompt": "Hello"}));
    assert_eq!(unnamed.send().await.unwrap().status(), 200);
}

#[tokio::test]
async fn an_unknown_model_is_404_after_a_fresh_look() {
    let (a, _b, proxy) = two_models().await;
    let refusal = ask(&proxy, "adapter").send().await.unwrap();
    assert_eq!(refusal.status(), 404);
    let text = refusal.text().await.unwrap();
    assert!(["large", "shared", "small"].iter().all(|name| text.contains(name)), "{text}");

    serve_models(&a, "vllm", &["small", "adapter"]);
    assert_eq!(responding_upstream(&ask(&proxy, "adapter").send().await.unwrap()), "a");
}

#[tokio::test]
async fn a_restarting_model_queues_and_blocks_no_other() {
    let (mut a, _b, proxy) = two_models().await;
    a.kill().await;
    wait_for_column(&proxy, "state", json!(["down", "ready"])).await;
    let waiting: Vec<_> = (0..3).map(|_| tokio::spawn(ask(&proxy, "small").send())).collect();
    proxy.wait_for_load(3).await;
    assert_eq!(responding_upstream(&ask(&proxy, "large").send().await.unwrap()), "b");
    assert_eq!(listed(&proxy).await, ["large", "shared", "small"]);

    a.restart();
    for request in waiting {
        assert_eq!(responding_upstream(&request.await.unwrap().unwrap()), "a");
    }
}

#[tokio::test]
async fn an_unreadable_list_takes_any_model_and_a_configured_one_replaces_it() {
    let [closed, pinned] = [Mock::start().await, Mock::start().await];
    closed.set("/v1/models", 401, "{}");
    let config =
        format!("{}{}models = ['alias']", named("closed", &closed), named("pinned", &pinned));
    let proxy = Proxy::with_config(&config).await;
    proxy.wait_for_upstreams(2).await;
    assert_eq!(listed(&proxy).await, ["alias"]);
    for model in ["anything", "mock"].repeat(3) {
        assert_eq!(responding_upstream(&ask(&proxy, model).send().await.unwrap()), "closed");
    }
    run_admin_command(&proxy, &["drain", "closed"]).await.unwrap();
    assert_eq!(responding_upstream(&ask(&proxy, "alias").send().await.unwrap()), "pinned");
}

#[tokio::test]
async fn an_engines_other_names_for_a_model_go_to_it_and_a_wildcard_takes_the_rest() {
    let [ollama, sglang, any] = [Mock::start().await, Mock::start().await, Mock::start().await];
    serve_models(&ollama, "library", &["llama3.2:latest"]);
    let card = |id, parent: Option<&str>| json!({"id": id, "owned_by": "sglang", "parent": parent});
    sglang.set("/v1/models", 200, json!({"data": [card("base", None), card("sql", Some("base"))]}));
    let tables = named("ollama", &ollama) + &named("sglang", &sglang) + &named("any", &any);
    let proxy = Proxy::with_config(&(tables + "models = ['*']")).await;
    proxy.wait_for_upstreams(3).await;
    assert_eq!(listed(&proxy).await, ["base", "llama3.2:latest", "mock", "sql"]);
    let cases = [("llama3.2", "ollama"), ("base:sql", "sglang"), ("mock", "any"), ("new", "any")];
    for (model, upstream) in cases.repeat(3) {
        assert_eq!(responding_upstream(&ask(&proxy, model).send().await.unwrap()), upstream);
    }
}

#[tokio::test]
async fn a_model_is_retrieved_by_any_name_that_an_upstream_is_known_to_serve() {
    let [ollama, pinned] = [Mock::start().await, Mock::start().await];
    serve_models(&ollama, "team", &["team/tiny:latest"]);
    let config = format!("{}{}models = ['alias', '*']", ollama.table(), pinned.table());
    let proxy = Proxy::with_config(&config).await;
    proxy.wait_for_upstreams(2).await;
    let retrieve = async |id: &str| proxy.get(&format!("/v1/models/{id}")).send().await.unwrap();
    for (id, owner) in [("team/tiny:latest", "team"), ("team/tiny", "team"), ("alias", "unknown")] {
        let card: Value = retrieve(&id.replace('/', "%2F")).await.json().await.unwrap();
        assert_eq!([&card["id"], &card["owned_by"]], [id, owner]);
    }
    for id in ["mock", "*", "team"] {
        assert_eq!(retrieve(id).await.status(), 404, "{id}");
    }
}
