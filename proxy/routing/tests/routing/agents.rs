//! What `least_delay` takes to be cached when an agent sends its next turn.

use plimsoll_routing::{Fingerprint, RoutingRequest};

use crate::prompts::*;

fn request(parts: &[&str]) -> RoutingRequest {
    let parts: Vec<_> = parts.iter().map(|part| part.as_bytes()).collect();
    let prompt = Some(Fingerprint::new(0, &parts));
    RoutingRequest { prompt, streamed: true, ..RoutingRequest::default() }
}

/// Checks that the second turn follows the first, and that nearly all of it counts as cached.
fn assert_follows(first: &[&str], second: &[&str]) {
    let mut harness = untrained(4, 10);
    train(&mut harness, |_| 1.0);
    let upstream = serve(&mut harness, request(first), 8000, |_| 1.0, None);
    let share = cached_share(&mut harness, request(second));
    assert!(share > 0.98, "{share}");
    assert_eq!(serve(&mut harness, request(second), 100, |_| 1.0, None), upstream);
}

fn long(word: &str) -> String {
    format!("{word:<4000}")
}

#[test]
fn claude_codes_next_turn_follows_its_conversation() {
    let marker = r#""cache_control":{"type":"ephemeral"}"#;
    let (rules, task, notes, plan) = (long("rules"), long("task"), long("notes"), long("plan"));
    let system = |hash: &str| {
        let billing = format!("x-anthropic-billing-header: cc_version=2.1.358.{hash};");
        format!(
            r#"[{{"type":"text","text":"{billing}"}},{{"type":"text","text":"{rules}",{marker}}}]"#
        )
    };
    let read = r#"{"name":"Read","input_schema":{"type":"object"}}"#;
    let found = r#"{"name":"WebFetch","input_schema":{"type":"object"},"defer_loading":true}"#;
    let user = format!(r#"{{"role":"user","content":[{{"type":"text","text":"{task}"}}]}}"#);
    let first = format!(
        r#"[{user},{{"role":"system","content":[{{"type":"text","text":"{notes}",{marker}}}]}}]"#
    );
    let second = format!(
        r#"[{user},{{"role":"system","content":"{notes}"}},
        {{"role":"assistant","content":[{{"type":"thinking","thinking":"{plan}","signature":"s"}},
            {{"type":"tool_use","id":"a","name":"Read","input":{{"file_path":"note.txt"}}}}]}},
        {{"role":"user","content":[{{"tool_use_id":"a","type":"tool_result","content":"1",{marker}}}]}}]"#
    );
    assert_follows(
        &[&format!("[{read}]"), &system("c21"), &first],
        &[&format!("[{found},{read}]"), &system("9f0"), &second],
    );
}

#[test]
fn all_the_items_of_a_responses_answer_count_as_cached() {
    let (task, plan, patch) = (long("task"), long("plan"), long("patch"));
    let second = format!(
        r#"[{{"role":"user","content":[{{"type":"input_text","text":"{task}"}}]}},
        {{"type":"reasoning","summary":[],"content":[{{"type":"reasoning_text","text":"{plan}"}}]}},
        {{"type":"message","role":"assistant","content":[{{"type":"output_text","text":"{plan}"}}]}},
        {{"call_id":"a","name":"f","arguments":"{patch}","type":"function_call"}},
        {{"type":"custom_tool_call","call_id":"b","name":"apply_patch","input":"{patch}"}},
        {{"type":"function_call_output","call_id":"a","output":"1"}},
        {{"type":"custom_tool_call_output","call_id":"b","output":"2"}}]"#
    );
    assert_follows(&[&format!(r#""{task}""#)], &[&second]);
}

#[test]
fn a_system_prompt_that_only_starts_with_the_billing_header_counts() {
    let text = format!(r#""x-anthropic-billing-header: a\n{}""#, long("rules"));
    assert!(Fingerprint::new(0, &[text.as_bytes()]).length() > 4000);
}
