//! vLLM's sampled streams, continued by token ids.

mod engine;
pub mod view;

use serde_json::{Value, json};

use crate::aliases::ALIAS;
use crate::helpers::*;
use crate::support::{Mock, Proxy};
use engine::Engine;
use view::{client_view, merged};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

/// It has a split character, a special token, and both a false and a true start of ` END`.
const TEXT: &[&[u8]] = &[
    b"A",
    b" \xF0",
    b"\x9F\xA6",
    b"\x80",
    b"<|note|>",
    b" caf\xC3\xA9",
    b" ENx",
    b" E",
    b"N",
    b"Ds",
    b" more",
    b"</s>",
];
const THOUGHT: &[&[u8]] = &[
    b"<think>",
    b"If",
    b" a <",
    b"b",
    b" \xE4",
    b"\xB8\x96",
    b" so.\n",
    b"</think>",
    b"\nIt",
    b" is.\n",
    b"\n",
    b"Yes",
    b"</s>",
];
const CALL: &[&[u8]] =
    &[b"Hm", b"</think>", b"Wait", b"<tool_call>", b"{\"a\"", b":", b"1}", b"</s>"];

struct Fleet {
    proxy: Proxy,
    mocks: [Mock; 2],
    engine: Engine,
}

impl Fleet {
    async fn start(engine: Engine) -> Self {
        let mocks = mocks::<2>().await;
        mocks.iter().for_each(|mock| engine.serve(mock));
        let proxy = proxy_preferring(ALIAS, &mocks[0], &mocks[1]).await;
        Self { proxy, mocks, engine }
    }

    async fn ask(&self, path: &str, options: &Value, cuts: &[usize]) -> String {
        *self.engine.cuts.lock().unwrap() = cuts.iter().copied().collect();
        fetch(self.proxy.post(path).json(&request(path, options))).await.1
    }

    /// Cuts the stream at every event, once and then a second time. Gives the undisturbed view.
    async fn cut_everywhere(&self, path: &str, options: Value) -> Value {
        let undisturbed = self.ask(path, &options, &[]).await;
        let view = |stream: &str| {
            let details =
                events(stream).pop().unwrap()["usage"]["completion_tokens_details"].take();
            merged(client_view(stream), json!({"details": details}))
        };
        for first in 1..self.engine.script.len() + 3 {
            for cuts in [&[first][..], &[first, 2], &[first, 3]] {
                let before = posts(&self.mocks);
                let stream = self.ask(path, &options, cuts).await;
                assert_eq!(view(&stream), view(&undisturbed), "{options} {cuts:?}\n{stream}");
                // That was a plain retry. A request that breaks twice before any output is refused.
                if posts(&self.mocks) <= before + 2 {
                    break;
                }
            }
        }
        view(&undisturbed)
    }

    async fn error(&self, options: Value, cut: usize) -> String {
        let stream = self.ask(CHAT, &options, &[cut]).await;
        assert_broken(&stream);
        events(&stream).pop().unwrap()["error"]["message"].as_str().unwrap().to_owned()
    }
}

fn request(path: &str, options: &Value) -> Value {
    let prompt = match path {
        CHAT => json!({"messages": [{"role": "user", "content": "Hi"}]}),
        _ => json!({"prompt": "user: Hi\n"}),
    };
    let stream =
        json!({"model": "mock", "stream": true, "stream_options": {"include_usage": true}});
    merged(merged(prompt, stream), options.clone())
}

fn writing(script: &'static [&'static [u8]]) -> Engine {
    Engine { script, has_parser: script != TEXT, ..Engine::default() }
}

#[tokio::test]
async fn a_stream_under_a_public_name_is_continued_under_the_upstreams() {
    let fleet = Fleet::start(writing(THOUGHT)).await;
    let view = fleet.cut_everywhere(CHAT, json!({"model": "chat"})).await;
    assert_eq!(view, fleet.cut_everywhere(CHAT, json!({})).await);
    let mut posts = fleet.mocks.iter().flat_map(Mock::posts);
    assert!(posts.all(|post| post.json()["model"] == "mock"));
}

#[tokio::test]
async fn an_undisturbed_stream_is_what_vllm_would_have_sent() {
    let fleet = Fleet::start(writing(THOUGHT)).await;
    for path in [CHAT, COMPLETIONS] {
        let url = format!("{}{path}", fleet.mocks[0].url());
        let direct = crate::support::client().post(url).json(&request(path, &json!({})));
        let after_heads = |stream: &str| -> Vec<_> {
            stream.lines().map(|line| line.rsplit("choices").next().unwrap().to_owned()).collect()
        };
        let relayed = fleet.ask(path, &json!({}), &[]).await;
        assert_eq!(after_heads(&relayed), after_heads(&fetch(direct).await.1));
    }
}

#[tokio::test]
async fn text_is_the_same_wherever_it_is_cut() {
    let fleet = Fleet::start(writing(TEXT)).await;
    for path in [CHAT, COMPLETIONS] {
        assert_eq!(fleet.cut_everywhere(path, json!({})).await["text"], "A 🦀 café ENx ENDs more");
    }
    let ids: Vec<_> = "user: Hi\n".bytes().collect();
    fleet.cut_everywhere(COMPLETIONS, json!({"prompt": ids, "repetition_penalty": 1.1})).await;
}

#[tokio::test]
async fn a_stop_string_is_found_across_the_cut() {
    let fleet = Fleet::start(writing(TEXT)).await;
    for (path, options, text) in [
        (CHAT, json!({"stop": " END"}), "A 🦀 café ENx"),
        (
            COMPLETIONS,
            json!({"stop": " END", "include_stop_str_in_output": true}),
            "A 🦀 café ENx END",
        ),
        (CHAT, json!({"stop": " END", "min_tokens": 10}), "A 🦀 café ENx ENDs more"),
        (CHAT, json!({"stop": " END", "max_tokens": 9}), "A 🦀 café ENx EN"),
        (CHAT, json!({"stop": "more!"}), "A 🦀 café ENx ENDs more"),
    ] {
        assert_eq!(fleet.cut_everywhere(path, options).await["text"], text);
    }
}

#[tokio::test]
async fn reasoning_is_the_same_wherever_it_is_cut() {
    let fleet = Fleet::start(writing(THOUGHT)).await;
    for (options, text) in [(json!({}), "\nIt is.\n\nYes"), (json!({"stop": "\n\n"}), "\nIt is.")] {
        let view = fleet.cut_everywhere(CHAT, options).await;
        assert_eq!([&view["reasoning"], &view["text"]], ["If a <b 世 so.\n", text]);
    }
}

#[tokio::test]
async fn log_probabilities_and_ids_are_neither_repeated_nor_missing() {
    let fleet = Fleet::start(writing(TEXT)).await;
    for (path, options) in [
        (CHAT, json!({"logprobs": true})),
        (COMPLETIONS, json!({"logprobs": 0})),
        (CHAT, json!({"return_token_ids": true})),
    ] {
        fleet.cut_everywhere(path, options).await;
    }
    let plain = Engine { script: &TEXT[5..], ..Engine::default() };
    Fleet::start(plain).await.cut_everywhere(CHAT, json!({"logprobs": true, "stop": " END"})).await;
    Fleet::start(writing(THOUGHT)).await.cut_everywhere(CHAT, json!({"logprobs": true})).await;
}

#[tokio::test]
async fn a_limit_that_only_the_server_knows_does_not_start_afresh() {
    let fleet = Fleet::start(Engine { default_limit: Some(7), ..writing(TEXT) }).await;
    assert_eq!(fleet.cut_everywhere(CHAT, json!({})).await["usage"][1], json!([7]));
}

#[tokio::test]
async fn a_tool_call_that_has_begun_is_continued_only_if_greedy() {
    let fleet = Fleet::start(writing(CALL)).await;
    let tools = json!({"tools": [{"type": "function", "function": {"name": "f"}}]});
    let greedy = merged(tools.clone(), json!({"temperature": 0}));
    assert_eq!(fleet.cut_everywhere(CHAT, greedy).await["arguments"], r#"{"a":1}"#);
    assert_eq!(client_view(&fleet.ask(CHAT, &tools, &[5]).await)["arguments"], r#"{"a":1}"#);
    assert!(fleet.error(tools, 6).await.contains("tool call"));
}

#[tokio::test]
async fn a_stream_that_breaks_after_a_finished_call_has_its_usage() {
    let fleet = Fleet::start(writing(CALL)).await;
    let view = async |cuts| client_view(&fleet.ask(CHAT, &json!({}), cuts).await);
    assert_eq!(view(&[CALL.len() + 1]).await, view(&[]).await);
}

#[tokio::test]
async fn a_penalty_that_only_the_server_knows_does_not_start_afresh() {
    let fleet = Fleet::start(Engine { default_penalty: 1.5, ..writing(TEXT) }).await;
    assert!(fleet.error(json!({}), 3).await.contains("`presence_penalty`, which the server sets"));
    for options in [json!({"presence_penalty": 0}), json!({"temperature": 0})] {
        client_view(&fleet.ask(CHAT, &options, &[3]).await);
    }
}

#[tokio::test]
async fn an_option_whose_state_would_start_afresh_is_named() {
    let fleet = Fleet::start(writing(TEXT)).await;
    for (options, reason) in [
        (json!({"presence_penalty": 0.5}), "`presence_penalty`"),
        (json!({"response_format": {"type": "json_object"}}), "schema"),
        (json!({"bad_words": ["a b"]}), "`bad_words`"),
        (json!({"include_reasoning": false}), "`include_reasoning: false`"),
        (json!({"n": 2}), "several choices"),
    ] {
        let message = fleet.error(options, 3).await;
        assert!(message.contains(reason), "{message}");
    }
    let neutral = json!({"presence_penalty": 0, "response_format": {"type": "text"}, "seed": null});
    client_view(&fleet.ask(CHAT, &neutral, &[3]).await);
}

#[tokio::test]
async fn a_replica_that_would_not_go_on_in_the_same_way_is_refused() {
    let same = writing(THOUGHT);
    for (next, reason) in [
        (Engine { system_prompt: "Be brief.", ..same.clone() }, "another prompt"),
        (Engine { script: TEXT, ..same.clone() }, "tokenizer"),
        (Engine { ignores_ids: true, ..same.clone() }, "older version"),
        (Engine { parser_ignores_prompt: true, ..same.clone() }, "parser"),
    ] {
        let fleet = Fleet::start(Engine { after_cut: Some(Box::new(next)), ..same.clone() }).await;
        let message = fleet.error(json!({}), 10).await;
        assert!(message.contains(reason), "{message}");
    }
}

#[tokio::test]
async fn a_greedy_stream_is_replayed_where_ids_are_not_taken() {
    let fleet = Fleet::start(Engine { ignores_ids: true, ..writing(TEXT) }).await;
    fleet.cut_everywhere(CHAT, json!({"temperature": 0})).await;
}

#[tokio::test]
async fn a_continued_stream_is_charged_once_and_gets_no_usage_that_it_did_not_ask_for() {
    let fleet = Fleet::start(writing(TEXT)).await;
    let (asked, whole) = fleet.proxy.charge_for(fleet.ask(CHAT, &json!({}), &[])).await;
    assert_eq!(events(&asked).pop().unwrap()["usage"]["completion_tokens"], whole.output);
    let unasked = json!({"stream_options": null});
    for cut in 2..events(&asked).len() {
        let (seen, charge) = fleet.proxy.charge_for(fleet.ask(CHAT, &unasked, &[cut])).await;
        assert!(text_of(&seen) == text_of(&asked) && !seen.contains("usage"), "{cut}: {seen}");
        assert_eq!((charge.prompt, charge.output), (whole.prompt, whole.output), "{cut}");
    }
}
