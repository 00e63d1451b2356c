use plimsoll_routing::TokenUsage;

use super::*;
use crate::dialect::ResponseFields;

fn counts(usage: Option<TokenUsage>) -> Option<(u64, Option<u64>, u64)> {
    usage.map(|it| (it.prompt_tokens, it.cached_tokens, it.completion_tokens))
}

#[test]
fn every_api_counts_alike_wherever_a_long_response_has_its_counts() {
    for (fields, cached) in [
        (
            r#""usage":{"prompt_tokens":36,"completion_tokens":12,"prompt_tokens_details":{"cached_tokens":30}}"#,
            Some(30),
        ),
        (
            r#""usage": {"input_tokens":36,"input_tokens_details":{"cached_tokens":30},"output_tokens":12,"total_tokens":48}"#,
            Some(30),
        ),
        (
            r#""usage":{"input_tokens":4,"cache_read_input_tokens":30,"cache_creation_input_tokens":2,"output_tokens":12}"#,
            Some(30),
        ),
        (
            r#""usage":{"prompt_tokens":36,"completion_tokens":12,"total_tokens":48,"cache_read_input_tokens":30}"#,
            Some(30),
        ),
        (r#""meta_info":{"prompt_tokens":36,"completion_tokens":12,"cached_tokens":30}"#, Some(30)),
        (r#""timings":{"cache_n":30,"prompt_n":6,"prompt_ms":0.3,"predicted_n":12}"#, Some(30)),
        (r#""prompt_eval_count":36,"prompt_eval_duration":9,"eval_count":12"#, None),
    ] {
        // Some of these lengths put the fields across two windows.
        for before in (32_600..32_780).step_by(3).chain([0]) {
            let decoy = r#"\"usage\":{\"prompt_tokens\":1}"#;
            let body =
                format!(r#"{{"a":"{}",{fields},"z":"{decoy}{:40000}"}}"#, "x".repeat(before), "");
            let mut scanner = UsageScanner::default();
            body.as_bytes().chunks(1024).for_each(|piece| scanner.push(piece));
            for found in [scanner.usage(), ResponseFields::read(body.as_bytes()).usage()] {
                assert_eq!(counts(found), Some((36, cached, 12)), "{fields} after {before}");
            }
        }
    }
}

#[test]
fn a_later_event_keeps_the_counts_that_it_leaves_out() {
    let mut stream = StreamCounts::default();
    stream
        .note_usage(Some(br#"{"input_tokens":6,"cache_read_input_tokens":30,"output_tokens":1}"#));
    stream.note_usage(Some(
        br#"{"input_tokens":6,"cache_read_input_tokens":null,"output_tokens":9}"#,
    ));
    assert_eq!(counts(stream.reported()), Some((36, Some(30), 9)));
}

#[test]
fn asking_for_usage_keeps_the_clients_other_options() {
    for (options, expected) in [
        ("null", Some(r#"{"include_usage":true}"#)),
        (r#"{"include_usage":false, "x":1.0}"#, Some(r#"{"include_usage":true, "x":1.0}"#)),
        (r#"{"include_usage":true}"#, None),
        (r#"{"include_usage":[]}"#, None),
        (r#"{"continuous_usage_stats":true}"#, None),
        ("7", None),
    ] {
        assert_eq!(asking_for_usage(options.as_bytes()).as_deref(), expected.map(str::as_bytes));
    }
}
