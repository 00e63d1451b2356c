//! Ejection, trials and warm-up.

use plimsoll_routing::*;

use crate::harness::*;

/// Ten requests a second, with A failing each it gets while `broken`. Returns A's attempts.
fn traffic(harness: &mut RouterHarness, seconds: usize, broken: bool) -> usize {
    let mut attempts = 0;
    for _ in 0..seconds * 10 {
        let request = harness.send();
        if harness.on(request) == Some(A) {
            attempts += 1;
            if broken {
                harness.fail(request, Fault::Error);
                assert_eq!(harness.on(request), Some(B));
            }
        }
        harness.end(request, Outcome::Success);
        harness.probe(A, ProbeResult::Ready);
        harness.pass(0.1);
    }
    attempts
}

#[test]
fn an_upstream_that_fails_every_request_is_ejected_and_let_back_gradually() {
    let mut harness = RouterHarness::ready(2);
    assert!(traffic(&mut harness, 20, true) < 10);
    assert_eq!(harness.status(A).state, UpstreamState::Ejected);
    assert!(harness.status(A).reason.contains("requests keep failing: Error"));

    harness.pass(30.0);
    let held = harness.send_many(40);
    assert_eq!(harness.counts(), [1, 39], "one trial");
    held.into_iter().for_each(|request| harness.end(request, Outcome::Success));
    let held = harness.send_many(40);
    assert_eq!(harness.counts(), [4, 36], "then a warm-up");
    held.into_iter().for_each(|request| harness.end(request, Outcome::Success));
    assert!(traffic(&mut harness, 31, false) > 150);
    assert_eq!(harness.status(A).state, UpstreamState::Ready);
}

#[test]
fn a_long_request_from_before_an_ejection_does_not_put_off_the_trial() {
    let mut harness = RouterHarness::ready(2);
    harness.send_to(A);
    for _ in 0..3 {
        let request = harness.send_to(A);
        harness.end(request, Outcome::Failed(Failure::new(Fault::Invalid, "401")));
    }
    harness.pass(1.1);
    harness.send_many(10);
    assert_eq!(harness.counts(), [2, 9]);
}

#[test]
fn an_upstream_that_passes_probes_but_takes_no_connections_is_ejected() {
    let mut harness = RouterHarness::ready(2);
    for _ in 0..3 {
        let request = harness.send_to(A);
        harness.fail(request, Fault::Connect);
        harness.probe(A, ProbeResult::Ready);
    }
    assert_eq!(harness.status(A).state, UpstreamState::Ejected);
}

#[test]
fn client_errors_neither_eject_nor_clear_a_streak() {
    let mut harness = RouterHarness::ready(2);
    for _ in 0..3 {
        assert_eq!(harness.status(A).state, UpstreamState::Ready);
        for _ in 0..50 {
            let request = harness.send_to(A);
            harness.end(request, Outcome::Rejected);
        }
        let request = harness.send_to(A);
        harness.first_token(request);
        harness.end(request, Outcome::Failed(Failure::new(Fault::Invalid, "no finish reason")));
    }
    assert_eq!(harness.status(A).state, UpstreamState::Ejected);
}

#[test]
fn a_busy_upstream_is_never_ejected_and_comes_back_at_once() {
    let mut harness = RouterHarness::ready(2);
    for request in harness.send_many(400) {
        if harness.on(request) == Some(A) {
            harness.fail(request, Fault::Busy);
        }
        assert_eq!(harness.on(request), Some(B));
        harness.end(request, Outcome::Success);
    }
    assert_eq!(harness.status(A).state, UpstreamState::Busy);
    harness.pass(0.2);
    harness.send_many(40);
    assert_eq!(harness.counts(), [20, 20]);
}

#[test]
fn probes_alone_never_empty_the_pool() {
    let mut harness = RouterHarness::ready(2);
    harness.probe(A, ProbeResult::Stalled("/health timed out".into()));
    assert_eq!(harness.spread(10), [5, 5], "one lost probe changes nothing");
    harness.stall(A);
    assert_eq!(harness.spread(10), [0, 10]);
    harness.stall(B);
    assert_eq!(harness.spread(10), [5, 5]);
    let held = harness.send_many(2);
    harness.pass(1200.0);
    assert!(held.iter().all(|&request| harness.on(request).is_some()));
}

#[test]
fn an_upstream_that_says_it_is_not_ready_is_believed_once_a_request_confirms_it() {
    let mut harness = RouterHarness::ready(1);
    harness.probe(A, ProbeResult::NotReady("503".into()));
    let request = harness.send();
    harness.fail(request, Fault::Busy);
    let next = harness.send();
    harness.pass(5.0);
    assert_eq!(harness.router.queued(), 2);
    harness.probe(A, ProbeResult::Ready);
    assert_eq!((harness.on(request), harness.on(next)), (Some(A), Some(A)));
}

#[test]
fn a_warming_upstream_takes_four_then_more_with_each_answer_and_any_that_others_cannot() {
    let mut harness = RouterHarness::unprobed(RouterSettings::default(), capped(2, 50));
    harness.probe(A, ProbeResult::Ready);
    harness.spread(1);
    harness.send_many(30);
    harness.probe(B, ProbeResult::Ready);
    let held = harness.send_many(10);
    assert_eq!((harness.counts(), harness.status(B).state), (vec![36, 4], UpstreamState::Warming));
    held[..4].iter().for_each(|&request| harness.first_token(request));
    harness.send_many(10);
    assert_eq!(harness.counts(), [42, 8]);
    harness.send_many(30);
    assert_eq!(harness.counts(), [50, 30]);
}
