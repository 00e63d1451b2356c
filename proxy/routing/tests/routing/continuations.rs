//! Where a broken stream goes on, how soon, and how often.

use plimsoll_routing::*;

use crate::harness::*;
use crate::prompts::*;

fn replay_after(output_tokens: u32) -> ContinuationSpec {
    ContinuationSpec { is_replay: true, ..resume_after(output_tokens) }
}

/// The request's upstream dies after a first token, and is back at once.
fn crash(harness: &mut RouterHarness, request: RequestId, spec: ContinuationSpec) {
    let upstream = harness.on(request).unwrap();
    harness.first_token(request);
    harness.probe(upstream, ProbeResult::Unreachable("refused".into()));
    harness.continue_stream(request, Fault::Disconnected, spec);
    harness.probe(upstream, ProbeResult::Ready);
}

#[test]
fn a_stream_continues_only_on_the_engine_that_it_names() {
    let mut harness = RouterHarness::ready(6);
    (0..5).for_each(|upstream| harness.router.set_engine(harness.ids[upstream], Some(1)));
    harness.router.set_engine(harness.ids[5], Some(2));
    let request = harness.send_to(A);
    let mut visited = Vec::new();
    while let Some(upstream) = harness.on(request) {
        visited.push(upstream);
        harness.first_token(request);
        harness.probe(upstream, ProbeResult::Unreachable("refused".into()));
        let spec = ContinuationSpec { engine: Some(1), ..resume_after(visited.len() as u32) };
        harness.continue_stream(request, Fault::Disconnected, spec);
    }
    visited.sort_unstable();
    assert_eq!(visited, [0, 1, 2, 3, 4]);
    harness.pass(30.0);
    harness.probe(C, ProbeResult::Ready);
    assert_eq!(harness.on(request), Some(C), "it waits for a restart");
}

#[test]
fn a_stream_that_grows_is_continued_at_once_any_number_of_times() {
    let mut harness = RouterHarness::ready(2);
    let request = harness.send();
    (1..200).for_each(|tokens| crash(&mut harness, request, resume_after(tokens)));
    assert!(harness.on(request).is_some());
}

#[test]
fn a_replay_is_given_up_sooner_if_each_upstream_dies_at_the_same_token() {
    for (written, deaths) in [(500, 3), (470, 3), (300, 7)] {
        let mut harness = RouterHarness::ready(10);
        let request = harness.send();
        for _ in 0..deaths {
            harness.router.broke_after(request, written);
            crash(&mut harness, request, replay_after(500));
        }
        assert_eq!(harness.refusal(request), Some(&Refusal::RetriesExhausted));
    }
}

#[test]
fn an_unfit_upstream_is_passed_over_without_blame() {
    for (spec, tries) in [(resume_after(1), 9), (replay_after(1), 4)] {
        let mut harness = RouterHarness::ready(10);
        for _ in 0..5 {
            let request = harness.send_to(A);
            harness.first_token(request);
            harness.continue_stream(request, Fault::Timeout, spec);
            let mut tried = Vec::new();
            while let Some(upstream) = harness.on(request) {
                assert!(!tried.contains(&upstream));
                tried.push(upstream);
                harness.continue_stream(request, Fault::Unfit, spec);
            }
            assert_eq!(tried.len(), tries);
            harness.end(request, Outcome::Cancelled);
        }
        for status in (1..10).map(|upstream| harness.status(upstream)) {
            assert_eq!((status.reason.as_str(), status.failures), ("serving", 0));
        }
    }
}

#[test]
fn a_continuation_goes_before_every_keys_new_requests() {
    for &policy in PolicyKind::ALL {
        let settings = RouterSettings { policy, ..RouterSettings::default() };
        let mut harness = RouterHarness::ready_with(settings, capped(2, 1));
        let [stream, other] = [1, 2].map(|id| harness.admit(prompt(&[(id, 800)])));
        for key in 1..5 {
            harness.admit(RoutingRequest { key, ..prompt(&[(3, 80)]) });
        }
        harness.first_token(stream);
        harness.probe(harness.on(stream).unwrap(), ProbeResult::Unreachable("refused".into()));
        harness.continue_stream(stream, Fault::Disconnected, resume_after(1));
        harness.end(other, Outcome::Success);
        assert_eq!(harness.placed, [stream, other, stream], "{policy:?}");
    }
}

#[test]
fn least_delay_books_the_output_that_a_continuation_prefills() {
    let expected_wait = |spec| {
        let mut harness = untrained(2, 100);
        train(&mut harness, |_| 1.0);
        let stream = harness.admit(prompt(&[(1, 400)]));
        let broken = harness.on(stream).unwrap();
        harness.first_token(stream);
        harness.probe(broken, ProbeResult::Unreachable("refused".into()));
        harness.continue_stream(stream, Fault::Disconnected, spec);
        let Decision::Place(_, Placement { reason, .. }) = harness.decided[&stream] else {
            panic!()
        };
        let PlacementReason::LeastDelay { first_token_in, .. } = reason else { panic!() };
        let next = harness.admit(prompt(&[(2, 40_000)]));
        (first_token_in.round(), harness.is_queued(next))
    };
    assert_eq!(expected_wait(resume_after(10_000)), (1.0, true));
    assert_eq!(expected_wait(replay_after(10_000)), (0.0, false));
}
