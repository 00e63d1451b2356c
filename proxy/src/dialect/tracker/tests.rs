use rand::prelude::*;

use super::*;
use crate::dialect::chat::CHAT;
use crate::engine::EngineKind;

fn new_tracker() -> StreamTracker {
    StreamTracker::new(&CHAT, &RequestSummary::default(), EngineKind::UNKNOWN.profile())
}

fn after(events: &[&str]) -> StreamState {
    let mut tracker = new_tracker();
    for data in events {
        tracker.follow(&sse::encode(data.as_bytes())).unwrap();
    }
    tracker.state
}

const ROLE: &str = r#"{"choices":[{"index":0,"delta":{"role":"assistant","content":""}}]}"#;

#[test]
fn an_announcement_is_not_output() {
    for event in [ROLE, r#"{"type":"response.created","response":{"id":"resp_1"}}"#] {
        let stream = after(&[event]);
        assert!(stream.outputs == 0 && stream.expects_more(), "{event}");
    }
}

#[test]
fn deltas_of_every_api_are_not_parsed_after_the_first() {
    for shape in [
        r#"{"choices":[{"delta":{"content":@}}]}"#,
        r#"{"choices":[{"delta":{"reasoning":@,"content":""}}]}"#,
        r#"{"type":"response.output_text.delta","sequence_number":#,"delta":@,"logprobs":[]}"#,
        r#"{"delta":@,"sequence_number":#,"type":"response.function_call_arguments.delta"}"#,
        r#"{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":@}}"#,
    ] {
        let event =
            |number, text| sse::encode(shape.replace('#', number).replace('@', text).as_bytes());
        let mut tracker = new_tracker();
        assert_eq!(tracker.follow(&event("9", r#""a""#)), Ok(None));
        assert_eq!(
            tracker.follow(&event("10", r#""b\"c""#)),
            Ok(Some(&br#""b\"c""#[..])),
            "{shape}"
        );
    }
}

#[test]
fn an_event_like_the_last_is_read_as_it_would_be_afresh() {
    let shapes = [
        r#"{"choices":[{"delta":{"content":@},"finish_reason":null}]}"#,
        r#"{"choices":[{"delta":{"content":@,"reasoning":"hm"}}]}"#,
        r#"{"choices":[{"text":@},{"index":1,"text":""}]}"#,
        r#"{"choices":[{"text":@,"finish_reason":"stop"}],"usage":{"prompt_tokens":3}}"#,
        r#"{"type":"response.output_text.delta","sequence_number":#,"delta":@}"#,
        r#"{"type":"response.output_text.delta","delta":@,"sequence_number":#}"#,
        r#"{"type":"content_block_delta","delta":{"thinking":@}}"#,
    ];
    let texts = [
        r#""a""#,
        r#""""#,
        "null",
        r#""\"\\""#,
        r#""a","tool_calls":"b""#,
        "\"a\nb\"",
        "\"a\rb\"",
        r#""a\""#,
    ];
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..2000 {
        let (mut quick, mut afresh) = (new_tracker(), new_tracker());
        let usual = shapes.choose(&mut rng).unwrap();
        for _ in 0..5 {
            let shape = if rng.random_bool(0.8) { usual } else { shapes.choose(&mut rng).unwrap() };
            let number = ["9", "10", "", r#"1,"usage":{"prompt_tokens":4}"#].choose(&mut rng);
            let shape = shape.replace('#', number.unwrap());
            let event = sse::encode(shape.replace('@', texts.choose(&mut rng).unwrap()).as_bytes());
            afresh.template = EventTemplate::default();
            let [quick, afresh] = [&mut quick, &mut afresh].map(|seen| {
                seen.follow(&event).unwrap();
                let seen = &seen.state;
                (seen.outputs, seen.choices.clone(), seen.counts.reported())
            });
            assert_eq!(quick, afresh, "{event:?}");
        }
    }
}

#[test]
fn a_custom_routes_stream_is_followed_in_any_format() {
    let chunk = r#"{"choices":[{"text":"a"}]}"#;
    let dialect = crate::dialect::of_route(plimsoll_protocol::Route::Custom);
    let ends_early = |data: &str| {
        let engine = EngineKind::UNKNOWN.profile();
        let mut tracker = StreamTracker::new(dialect, &RequestSummary::default(), engine);
        for data in [data, r#"{"token":"a"}"#] {
            tracker.follow(&sse::encode(data.as_bytes())).unwrap();
        }
        tracker.check_early_end(b"").is_err()
    };
    for opening in [chunk, r#"{"type":"response.created"}"#, r#"{"type":"message_start"}"#] {
        assert!(ends_early(opening), "{opening}");
    }
    assert!(!ends_early(r#"{"type":"unheard_of"}"#));
}

#[test]
fn a_stream_expects_more_until_every_choice_has_finished() {
    let open = r#"{"choices":[{"index":0,"text":"a"},{"index":1,"text":"b"}]}"#;
    let first = r#"{"choices":[{"index":0,"finish_reason":"stop"}]}"#;
    let second = r#"{"choices":[{"index":1,"finish_reason":"length"}]}"#;
    assert!(after(&[open, first]).expects_more());
    assert!(!after(&[open, first, second]).expects_more());
    let repeated = r#"{"choices":[{"index":0,"finish_reason":null}],"usage":{}}"#;
    assert!(!after(&[open, first, second, repeated]).expects_more());
}
