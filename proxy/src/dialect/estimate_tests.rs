//! The estimate of a request's tokens.

use plimsoll_protocol::Route;
use serde_json::{Value, json};

use super::TokenEstimate;

fn of(route: Route, body: Value) -> TokenEstimate {
    TokenEstimate::of(route, body.to_string().as_bytes())
}

fn of_content(content: Value) -> TokenEstimate {
    of(Route::Chat, json!({"messages": [{"role": "user", "content": content}]}))
}

#[test]
fn a_prompt_lies_between_its_two_estimates_in_any_script() {
    // Each text has a token for each word, or else for each character.
    for (text, tokens) in [
        (" The quick brown fox jumps over the lazy dog.", 10),
        (" a b c d", 4),
        ("今天的天气很好，我们去公园散步吧。", 17),
        ("314159265358", 12),
    ] {
        let estimate = of_content(text.repeat(100).into());
        assert!(estimate.least_prompt <= tokens * 100, "{text}: {estimate:?}");
        assert!((tokens * 100..tokens * 200).contains(&estimate.prompt), "{text}: {estimate:?}");
    }
}

#[test]
fn escapes_weigh_what_their_characters_do() {
    let estimate = |body: &str| TokenEstimate::of(Route::Embeddings, body.as_bytes());
    let (plain, escaped) = ("天é".repeat(50), r"\u5929\u00e9".repeat(50));
    let body = |text| format!(r#"{{"input":"{text}"}}"#);
    assert_eq!(estimate(&body(plain)), estimate(&body(escaped)));
    assert_eq!(estimate(r#"{"input":"\"#).sequences, 0);
}

#[test]
fn token_ids_are_counted_and_media_is_not_weighed_as_text() {
    let ids = of(Route::Completions, json!({"prompt": vec![151_643; 1000]}));
    assert_eq!((ids.least_prompt, ids.prompt, ids.sequences), (1000, 1024, 1));
    let data = "iVBO".repeat(100_000);
    for part in [
        json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{data}")}}),
        json!({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}),
        json!({"type": "image", "image": format!("data:image/png;base64,{data}")}),
        json!({"type": "image", "source": {"type": "base64", "data": data}}),
    ] {
        let estimate = of_content(json!([part]));
        assert!(estimate.least_prompt < 10 && (1500..1600).contains(&estimate.prompt));
    }
}

#[test]
fn the_output_is_limited_only_by_the_routes_own_field() {
    let output = |route, body: &str| {
        let estimate = TokenEstimate::of(route, body.as_bytes());
        (estimate.sequences, estimate.max_tokens.map(|(_, limit)| limit))
    };
    let both = r#"{"max_completion_tokens":900,"max_tokens":1,"n":"3"}"#;
    assert_eq!(output(Route::Chat, both), (3, Some(900)));
    assert_eq!(output(Route::Responses, both).1, None);
    assert_eq!(output(Route::Embeddings, both), (0, None));
    assert_eq!(output(Route::Chat, r#"{"max_tokens":1,"max_t\u006fkens":1e3}"#), (1, Some(1000)));
    assert_eq!(output(Route::Chat, r#"{"max_tokens":1,"max_tokens":-1}"#), (1, None));
    assert_eq!(output(Route::Completions, r#"{"prompt":["a",[1]],"n":2}"#), (4, None));
}
