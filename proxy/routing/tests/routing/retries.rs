//! When a failed request gets another attempt.

use plimsoll_routing::*;

use crate::harness::*;

#[test]
fn all_of_a_failed_upstreams_requests_move_whatever_the_budget() {
    for fault in [Fault::Disconnected, Fault::Connect, Fault::Error] {
        let mut harness = RouterHarness::ready(2);
        let held = harness.send_many(1000);
        for &request in &held {
            if harness.on(request) == Some(A) {
                harness.fail(request, fault);
            }
        }
        harness.pass(0.3);
        assert_eq!(harness.counts(), [0, 1000], "{fault:?}");
    }
}

#[test]
fn when_every_upstream_fails_attempts_are_few_and_on_different_upstreams() {
    let mut harness = RouterHarness::ready(5);
    let mut attempts = 0;
    for _ in 0..1000 {
        let request = harness.send();
        let mut tried = Vec::new();
        while let Some(upstream) = harness.on(request) {
            assert!(!tried.contains(&upstream) && tried.len() < 3);
            tried.push(upstream);
            harness.fail(request, Fault::Error);
        }
        assert_eq!(harness.refusal(request), Some(&Refusal::RetriesExhausted));
        harness.end(request, Outcome::Cancelled);
        attempts += tried.len();
        harness.pass(0.01);
    }
    assert!((1100..1300).contains(&attempts), "{attempts}");
}

#[test]
fn a_request_whose_only_upstream_died_waits_for_the_restart() {
    let mut harness = RouterHarness::ready(1);
    let request = harness.send();
    harness.fail(request, Fault::Disconnected);
    harness.probe(A, ProbeResult::Unreachable("refused".into()));
    harness.pass(10.0);
    assert!(harness.is_queued(request));
    harness.probe(A, ProbeResult::Ready);
    assert_eq!(harness.on(request), Some(A));
}

#[test]
fn a_broken_connection_to_the_only_upstream_is_reported_once_that_proves_alive() {
    let mut harness = RouterHarness::ready(1);
    let request = harness.send();
    harness.fail(request, Fault::Disconnected);
    harness.probe(A, ProbeResult::Ready);
    harness.pass(0.1);
    assert_eq!(harness.refusal(request), Some(&Refusal::RetriesExhausted));
}

#[test]
fn an_interrupted_request_waits_for_room_as_long_as_the_queue_allows() {
    let mut harness = RouterHarness::ready(2);
    let request = harness.send_to(A);
    harness.pass(10.0);
    harness.probe(A, ProbeResult::Unreachable("refused".into()));
    harness.fail(request, Fault::Disconnected);
    let mut attempts = 0;
    while harness.refusal(request).is_none() {
        if harness.on(request) == Some(B) {
            attempts += 1;
            harness.fail(request, Fault::Busy);
        }
        harness.pass(0.05);
    }
    assert!((70.0..73.0).contains(&harness.now) && (25..40).contains(&attempts), "{}", harness.now);
}

#[test]
fn a_follow_up_that_its_upstream_refuses_is_not_sent_where_it_is_unknown() {
    for fault in [Fault::Busy, Fault::Error, Fault::Timeout] {
        let mut harness = RouterHarness::ready(2);
        let follow_up = harness.send_to(A);
        harness.fail(follow_up, fault);
        assert_eq!(harness.refusal(follow_up), Some(&Refusal::RetriesExhausted), "{fault:?}");
    }
}

#[test]
fn every_follow_up_moves_on_from_an_upstream_that_keeps_disconnecting() {
    let mut harness = RouterHarness::ready(2);
    for _ in 0..2 {
        let follow_up = harness.send_to(A);
        assert_eq!(harness.on(follow_up), Some(A));
        harness.fail(follow_up, Fault::Disconnected);
        harness.pass(0.5);
        assert_eq!(harness.on(follow_up), Some(B));
    }
}

#[test]
fn a_restart_during_which_probes_stall_is_still_a_restart() {
    let mut harness = RouterHarness::ready(1);
    let request = harness.send();
    harness.fail(request, Fault::Disconnected);
    for probe in [
        ProbeResult::Unreachable("refused".into()),
        ProbeResult::Stalled("502".into()),
        ProbeResult::Ready,
    ] {
        harness.probe(A, probe);
        harness.pass(1.0);
    }
    assert_eq!(harness.on(request), Some(A));
}
