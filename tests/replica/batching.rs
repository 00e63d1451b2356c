//! Batching, preemption and the prefix cache change when tokens come, never which.

use futures::future::join_all;
use serde_json::{Value, json};

use crate::replica::{ENDLESS, TestReplica, answer, completion};

fn request(case: usize) -> Value {
    let prompt: Vec<_> = (0..20 + case * 9).map(|at| (at * 7 + case) % 256).collect();
    json!({"prompt": prompt, "max_tokens": 80, "seed": case, "echo": case == 2, "logprobs": 0})
}

#[tokio::test]
async fn a_loaded_replica_answers_as_an_idle_one() {
    let large_cache = TestReplica::start(&["--no-prefix-cache"]).await;
    let small_cache =
        TestReplica::start(&["--kv-cache-tokens", "256", "--max-step-tokens", "24"]).await;
    // One request with many choices is sure to arrive at once, and so to overfill the cache.
    let many = json!({"prompt": [5, 6], "max_tokens": 80, "seed": 1, "n": 8, "logprobs": 0});
    let requests: Vec<_> = (0..8).map(request).chain([many]).collect();
    let loaded = join_all(requests.iter().map(|body| answer(small_cache.complete(body)))).await;
    for (body, loaded) in requests.iter().zip(loaded) {
        let alone = answer(large_cache.complete(body)).await;
        for (index, choice) in alone["choices"].as_array().unwrap().iter().enumerate() {
            assert_eq!(
                loaded["choices"][index]["logprobs"]["tokens"],
                choice["logprobs"]["tokens"]
            );
        }
    }
    small_cache.wait_until_idle().await;
    assert!(small_cache.metric("preemptions_total").await > 0.0);
    assert_eq!(large_cache.metric("cached_tokens_total").await, 0.0);
}

#[tokio::test]
async fn a_follow_up_finds_the_prompt_and_the_answer_cached() {
    let replica = TestReplica::start(&[]).await;
    let mut tokens = vec![json!(9); 20];
    let body = json!({"prompt": tokens, "max_tokens": 30, "return_token_ids": true});
    let first = answer(replica.complete(&body)).await;
    assert_eq!(first["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    tokens.extend(first["choices"][0]["token_ids"].as_array().unwrap().clone());
    let second = answer(replica.complete(&json!({"prompt": tokens, "n": 2}))).await;
    let usage = json!({
        "prompt_tokens": 50,
        "completion_tokens": 32,
        "total_tokens": 82,
        "prompt_tokens_details": {"cached_tokens": 48},
    });
    assert_eq!(second["usage"], usage);
}

#[tokio::test]
async fn a_small_request_finishes_while_one_with_many_choices_or_a_long_prompt_runs() {
    let replica = TestReplica::start(&[]).await;
    let alone = answer(replica.complete(&completion(8, false))).await;
    let many_choices = json!({"prompt": [1], "max_tokens": ENDLESS, "n": 128});
    let long_prompt = json!({"prompt": vec![1; ENDLESS], "max_tokens": 1});
    for (large, running) in [(many_choices, 64), (long_prompt, 1)] {
        let open = replica.send_unread(&large).await;
        replica.wait_for("running", running).await;
        let beside = answer(replica.complete(&completion(8, false))).await;
        assert_eq!(beside["choices"], alone["choices"]);
        replica.wait_for("server_load", 1).await;
        drop(open);
        replica.wait_until_idle().await;
    }
}
