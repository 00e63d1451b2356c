//! Killing a real replica in the middle of a real model's answer.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::helpers::*;
use crate::support::{Process, Proxy, eventually};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// The first run on a machine downloads the model.
const LOAD_TIMEOUT: Duration = Duration::from_secs(600);

/// The text, the finish reason and the counts of tokens.
fn text_and_usage(stream: &str) -> (String, Value) {
    let events = events(stream);
    let [.., ending, last] = &events[..] else { panic!("{stream}") };
    assert!(events.iter().all(|event| event["id"] == last["id"]), "{stream}");
    let (reason, usage) = (&ending["choices"][0]["finish_reason"], &last["usage"]);
    (text_of(stream), json!([reason, usage["prompt_tokens"], usage["completion_tokens"]]))
}

#[tokio::test]
async fn kill_9_mid_answer_leaves_the_text_of_an_undisturbed_run() {
    let mut replicas = Vec::new();
    let mut config = String::new();
    for name in 0..3 {
        let flags = "replica --listen 0 --device cpu --threads 1 --max-model-len 512 --model";
        let replica = Process::spawn(Process::command().args(flags.split(' ')).arg(MODEL));
        let url = replica.word_after("listening on ").await;
        config += &format!("[[upstream]]\nurl = {url:?}\nname = \"{name}\"\n");
        replicas.push(replica);
    }
    let proxy = Proxy::with_config(&config).await;
    let deadline = Instant::now() + LOAD_TIMEOUT;
    while proxy.column("state").await.iter().any(|state| state == "starting") {
        assert!(Instant::now() < deadline && replicas.iter_mut().all(Process::is_running));
        tokio::time::sleep(Duration::from_millis(100)).await;
    }

    let question =
        json!([{"role": "user", "content": "List the planets, with a fact about each."}]);
    for (path, field, value) in [
        ("/v1/chat/completions", "messages", question),
        ("/v1/completions", "prompt", json!("The first twenty prime numbers are 2, 3, 5,")),
    ] {
        let body = json!({
            "model": MODEL, field: value, "temperature": 0, "max_tokens": 64,
            "stream": true, "stream_options": {"include_usage": true},
        });
        let undisturbed = text_and_usage(&fetch(proxy.post(path).json(&body)).await.1);
        assert_eq!(undisturbed.1[2], 64);

        let mut response = proxy.post(path).json(&body).send().await.unwrap();
        let name = response.headers()["x-plimsoll-upstream"].to_str().unwrap();
        let mut victim = Some(&replicas[name.parse::<usize>().unwrap()]);
        let mut stream = String::new();
        while let Some(chunk) = response.chunk().await.unwrap() {
            stream += str::from_utf8(&chunk).unwrap();
            if let Some(victim) = victim.take_if(|_| stream.matches("data: ").count() > 8) {
                victim.signal(Signal::SIGKILL);
            }
        }
        assert_eq!(text_and_usage(&stream), undisturbed);
    }
    // A request is recorded only after its last byte has been sent.
    eventually("both continuations are counted", async || {
        proxy.admin_text("/metrics").await.contains("plimsoll_continuations_total 2")
    })
    .await;
    proxy.wait_for_load(0).await;
}
