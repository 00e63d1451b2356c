//! What a key is charged is what the replica itself counts.

use serde_json::{Value, json};

use super::{checkpoint, kinds};
use crate::helpers::{events, fetch};
use crate::support::{Charge, Process, Proxy, client};

/// The replica's own counts of computed prompt, cached and output tokens so far.
async fn counted_by(url: &str) -> [u64; 3] {
    let metrics = fetch(client().get(format!("{url}/metrics"))).await.1;
    ["prompt_tokens_total", "cached_tokens_total", "generation_tokens_total"].map(|name| {
        let start = format!("plimsoll_replica_{name} ");
        metrics.lines().find_map(|line| line.strip_prefix(&start)).expect(name).parse().unwrap()
    })
}

#[tokio::test]
async fn every_api_is_charged_what_the_replica_counts() {
    let folder = checkpoint::write(&checkpoint::tokenizer(), checkpoint::TEMPLATE);
    let replica = Process::spawn(&mut checkpoint::command(&folder));
    let url = replica.word_after("listening on ").await;
    let proxy = Proxy::with_config(&format!("[[upstream]]\nurl = {url:?}")).await;
    let kinds = [kinds::chat, kinds::completion, kinds::message, kinds::response];
    for (kind, stream) in kinds.into_iter().flat_map(|kind| [(kind, true), (kind, false)]) {
        let mut kind = kind(json!({}), "");
        kind.body.as_object_mut().unwrap().remove("stream_options");
        // Long enough to be found in the cache the second time.
        if let Some(prompt) = kind.body.get_mut("prompt") {
            *prompt = "The sea is wide. ".repeat(4).into();
        }
        kind.body["stream"] = stream.into();
        proxy.wait_for_upstreams(1).await;
        let before = counted_by(&url).await;
        let ((status, seen), charge) =
            proxy.charge_for(fetch(proxy.post(kind.path).json(&kind.body))).await;
        assert!(status == 200 && !seen.contains(r#""choices":[]"#), "{seen}");
        let after = counted_by(&url).await;
        let [computed, cached, output] = [0, 1, 2].map(|at| after[at] - before[at]);
        assert_eq!(
            charge,
            Charge::exact(computed + cached, cached, output),
            "{} {stream}",
            kind.path
        );
        assert!(stream || cached > 0, "{}", kind.path);
    }

    // The head of a stream tells its prompt, so a cancelled one is charged that exactly.
    let mut body = kinds::chat(json!({"stream": false, "stream_options": null}), "").body;
    let request = |body: &Value| proxy.post("/v1/chat/completions").json(body);
    let finished = proxy.charge_for(fetch(request(&body))).await.1;
    (body["stream"], body["max_tokens"]) = (true.into(), 100_000.into());
    let (seen, charge) = proxy
        .charge_for(async {
            let (mut response, mut seen) = (request(&body).send().await.unwrap(), Vec::new());
            assert!(!response.headers().contains_key(plimsoll_protocol::header::PROMPT_TOKENS));
            while seen.len() < 10_000 {
                seen.extend(response.chunk().await.unwrap().unwrap());
            }
            events(String::from_utf8_lossy(&seen).rsplit_once("\n\n").unwrap().0).len() as u64
        })
        .await;
    assert_eq!(charge, Charge { output: charge.output, is_estimate: true, ..finished });
    assert!(charge.output > seen / 2, "{charge:?} for {seen} events");
}
