//! Greedy and seeded streams that are replayed on another upstream, of any engine.

mod client;
mod engine;
mod fleet;
mod stored;

use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::engine_samples::{MESSAGE_ABORT, MESSAGE_STOP, RESPONSE_ABORT, typed_events};
use crate::helpers::{events, posts};
use client::assemble;
use engine::{ANSWER, FORMATS, Format, Section, Token};
use fleet::ScriptedFleet;

fn whole(format: Format, answer: &[Token], attempt: u32) -> String {
    format.write(answer, attempt, None).concat()
}

/// The first attempt at the usual answer, up to the first event that holds `text`.
fn cut_after(format: Format, text: &str) -> String {
    let events = format.write(&ANSWER, 1, None);
    events[..=events.iter().position(|event| event.contains(text)).unwrap()].concat()
}

fn assert_whole(format: Format, stream: &str) {
    assert_eq!(assemble(stream), assemble(&whole(format, &ANSWER, 1)), "{stream}");
}

/// Checks that the client got the first attempt's events, and then only an error that gives `reason`.
fn assert_refused(stream: &str, first: &str, reason: &str) {
    let mut got = events(stream);
    let error = got.pop().unwrap().to_string();
    assert!(error.contains(reason) && got == events(first), "{reason}: {stream}");
}

#[tokio::test]
async fn a_stream_cut_at_or_in_any_event_is_whole() {
    let mut random = StdRng::seed_from_u64(1);
    for format in FORMATS {
        let (fleet, first) = (ScriptedFleet::start("other").await, format.write(&ANSWER, 1, None));
        let mut cases = Vec::new();
        for cut in 1..first.len() {
            let half = &first[cut][..first[cut].floor_char_boundary(first[cut].len() / 2)];
            let merged = format.write(&ANSWER, 2, Some(&mut random)).concat();
            cases.push([first[..cut].concat(), merged]);
            cases.push([first[..cut].concat() + half, whole(format, &ANSWER, 2)]);
        }
        let streams = join_all(cases.iter().map(|case| fleet.stream(format, case))).await;
        streams.iter().for_each(|stream| assert_whole(format, stream));
    }
}

#[tokio::test]
async fn any_chunkings_with_any_two_cuts_make_the_same_answer() {
    let mut random = StdRng::seed_from_u64(2);
    for format in FORMATS {
        let fleet = ScriptedFleet::start("other").await;
        let mut attempt = |number| {
            let events = format.write(&ANSWER, number, Some(&mut random));
            let cut = if number < 3 { random.random_range(5..events.len()) } else { events.len() };
            events[..cut].concat()
        };
        let cases: Vec<_> = (0..60).map(|_| [1, 2, 3].map(&mut attempt)).collect();
        let streams = join_all(cases.iter().map(|case| fleet.stream(format, case))).await;
        streams.iter().for_each(|stream| assert_whole(format, stream));
    }
}

#[tokio::test]
async fn another_answer_is_an_error_and_none_of_it_reaches_the_client() {
    let changed = |at: usize, token| [&ANSWER[..at], &[token], &ANSWER[at + 1..]].concat();
    let renamed = ANSWER.map(|(it, text)| match it {
        Section::Call("find") => (Section::Call("fine"), text),
        _ => (it, text),
    });
    let fleet = ScriptedFleet::start("other").await;
    let check = async |(format, answer, reason): (Format, Vec<Token>, &str)| {
        let attempts = [cut_after(format, ": 1"), whole(format, &answer, 2)];
        assert_refused(&fleet.stream(format, &attempts).await, &attempts[0], reason);
    };
    let cases = FORMATS.into_iter().flat_map(|format| {
        let is_sectioned = format != Format::Completions;
        let cases = [
            Some((changed(0, (Section::Reasoning, "Lot")), "starts differently")),
            Some((changed(6, (Section::Call("find"), ": 2")), "starts differently")),
            Some((ANSWER[..3].to_vec(), "Asked again")),
            is_sectioned.then(|| (renamed.to_vec(), "starts differently")),
            is_sectioned.then(|| (changed(1, (Section::Reasoning, " me\n!")), "did not have")),
        ];
        cases.into_iter().flatten().map(move |(answer, reason)| (format, answer, reason))
    });
    join_all(cases.map(check)).await;
}

#[tokio::test]
async fn an_answer_that_lacks_a_choice_or_stops_short_has_ended_early() {
    let (fleet, format) = (ScriptedFleet::start("other").await, Format::Chat);
    let first = cut_after(format, ": 1");
    let second = format.write(&ANSWER, 2, None);
    let one_choice = second.into_iter().filter(|it| !it.contains(r#""index":1,"delta""#)).collect();
    for second in [one_choice, whole(format, &ANSWER[..3], 2)] {
        assert_refused(&fleet.stream(format, &[first.clone(), second]).await, &first, "ended its");
    }
}

#[tokio::test]
async fn an_upstream_that_writes_another_answer_is_passed_over_and_not_blamed() {
    let (fleet, format) = (ScriptedFleet::start("other").await, Format::Messages);
    let attempts =
        [cut_after(format, "Voilà"), whole(format, &ANSWER[1..], 2), whole(format, &ANSWER, 3)];
    assert_whole(format, &fleet.stream(format, &attempts).await);
    let failures = fleet.proxy.column("failures").await;
    assert_eq!(failures.iter().filter(|count| **count != 0).count(), 1);
}

#[tokio::test]
async fn a_stream_that_breaks_at_the_same_place_each_time_runs_out_of_attempts() {
    let (fleet, first) = (ScriptedFleet::start("other").await, cut_after(Format::Chat, ": 1"));
    let stream =
        fleet.stream(Format::Chat, &[first.clone(), cut_after(Format::Chat, "Voilà")]).await;
    assert_refused(&stream, &first, "No replica could continue it");
    assert!(posts(&fleet.upstreams) == 3 && !stream.contains("just after receiving"), "{stream}");
}

#[tokio::test]
async fn output_that_is_not_understood_must_match_too() {
    let fleet = ScriptedFleet::start("other").await;
    let event = typed_events(&[r#"{"type":"novel","value":"VALUE"}"#]);
    let delta = r#""delta":{"reasoning":"Let""#;
    let places = [
        (Format::Chat, delta, format!(r#"{delta},"audio":{{"data":"VALUE"}}"#)),
        (Format::Chat, delta, format!(r#""novel":"VALUE",{delta}"#)),
        (Format::Completions, r#""text":"Let""#, r#""novel":"VALUE","text":"Let""#.into()),
        (Format::Messages, r#""input":{}"#, r#""input":{"id":"VALUE"}"#.into()),
        (Format::Messages, "event: content_block_start", event + "event: content_block_start"),
        (Format::Responses, r#""delta":"Let""#, r#""delta":"Let","novel":"VALUE""#.into()),
    ];
    let check = async |(format, place, marked): (Format, &str, String)| {
        let with = |stream: String, value| stream.replace(place, &marked.replace("VALUE", value));
        let (first, second) = (with(cut_after(format, ": 1"), "a"), whole(format, &ANSWER, 2));
        let stream = fleet.stream(format, &[first.clone(), with(second.clone(), "a")]).await;
        assert_eq!(assemble(&stream), assemble(&with(second.clone(), "a")), "{marked}");
        let unlike = [
            [first.clone(), with(second.clone(), "b")],
            [first, second.clone()],
            [cut_after(format, ": 1"), with(second, "a")],
        ];
        let streams = join_all(unlike.iter().map(|attempts| fleet.stream(format, attempts))).await;
        for (stream, [first, _]) in streams.iter().zip(&unlike) {
            assert_refused(stream, first, "Asked again");
        }
    };
    join_all(places.map(check)).await;
}

#[tokio::test]
async fn what_an_aborting_engine_closes_stays_open_for_the_client() {
    let fleet = ScriptedFleet::start("other").await;
    for (format, ending, abort) in [
        (Format::Messages, 2, typed_events(&[MESSAGE_ABORT, MESSAGE_STOP])),
        (Format::Responses, 1, typed_events(&[RESPONSE_ABORT])),
    ] {
        let aborted = |tokens: usize, attempt| {
            let events = format.write(&ANSWER[..tokens], attempt, None);
            events[..events.len() - ending].concat() + &abort
        };
        for [first, second] in [[1, 3], [6, 1]] {
            let attempts = [aborted(first, 1), aborted(second, 2), whole(format, &ANSWER, 3)];
            assert_whole(format, &fleet.stream(format, &attempts).await);
        }
    }
}

#[tokio::test]
async fn only_a_request_that_is_repeatable_and_safe_to_repeat_is_asked_again() {
    use Format::{Chat, Messages, Responses};
    let tool = |kind: &str| json!({"temperature": 0, "tools": [{"name": "f"}, {"type": kind}]});
    let cases = [
        (Chat, json!({"temperature": "0.0"}), None),
        (Chat, json!({"temperature": 1, "top_k": 1}), None),
        (Chat, json!({"seed": 0}), None),
        (Responses, json!({"seed": -2, "background": false}), None),
        (Responses, tool("custom"), None),
        (Messages, tool("bash_20250124"), None),
        (Chat, json!({"temperature": 0.1, "seed": null}), Some("neither greedy nor seeded")),
        (Chat, json!({"seed": -1}), Some("neither greedy nor seeded")),
        (Chat, json!({"seed": u32::MAX}), Some("neither greedy nor seeded")),
        (Messages, json!({"seed": 1}), Some("not greedy")),
        (Chat, json!({"seed": 1, "web_search_options": {}}), Some("the server runs")),
        (Responses, tool("mcp"), Some("the server runs")),
        (Messages, tool("bash_code_execution"), Some("the server runs")),
        (Messages, tool("web_search_20250305"), Some("the server runs")),
        (Responses, json!({"seed": 1, "background": true}), Some("background")),
        (Responses, json!({"seed": 1, "conversation": "conv_1"}), Some("state")),
    ];
    let fleet = ScriptedFleet::start("other").await;
    for (format, body, reason) in cases {
        let attempts = [cut_after(format, "Voilà"), whole(format, &ANSWER, 2)];
        let before = posts(&fleet.upstreams);
        let stream = fleet.stream_with(format, body.clone(), &attempts).await;
        match reason {
            Some(reason) => assert_refused(&stream, &attempts[0], reason),
            None => assert_whole(format, &stream),
        }
        assert_eq!(posts(&fleet.upstreams) - before, 1 + usize::from(reason.is_none()), "{body}");
    }
}

#[tokio::test]
async fn a_stream_with_too_many_channels_is_not_replayed() {
    let block = |index| json!({"type": "content_block_start", "index": index}).to_string();
    let blocks: String = (1..5000).map(|index| typed_events(&[&block(index)])).collect();
    let first = cut_after(Format::Messages, "Let") + &blocks;
    let fleet = ScriptedFleet::start("other").await;
    let stream = fleet.stream(Format::Messages, std::slice::from_ref(&first)).await;
    assert_refused(&stream, &first, "too many");
}
