//! The queue's limits, and its fairness between keys.

use plimsoll_routing::*;

use crate::harness::*;

fn harness(cap: u32, max_queued: usize) -> RouterHarness {
    RouterHarness::ready_with(
        RouterSettings { max_queued, ..RouterSettings::default() },
        capped(1, cap),
    )
}

fn is_turned_away(harness: &RouterHarness, request: RequestId) -> bool {
    matches!(harness.refusal(request), Some(Refusal::QueueFull { .. }))
}

/// Finishes requests in the order they were placed, until none is left.
fn finish_all(harness: &mut RouterHarness) {
    let mut next = 0;
    while let Some(&request) = harness.placed.get(next) {
        harness.end(request, Outcome::Success);
        next += 1;
    }
}

#[test]
fn two_run_three_wait_and_five_are_refused() {
    let mut harness = harness(2, 3);
    let sent = harness.send_many(10);
    assert_eq!((harness.router.in_flight(), harness.router.queued()), (2, 3));
    assert!(sent[5..].iter().all(|&request| is_turned_away(&harness, request)));
    finish_all(&mut harness);
    assert_eq!(harness.placed, sent[..5]);
}

#[test]
fn keys_take_turns() {
    let mut harness = harness(1, 100);
    let hog: Vec<_> = (0..5).map(|_| harness.admit(for_key(1))).collect();
    let other: Vec<_> = (0..2).map(|_| harness.admit(for_key(2))).collect();
    finish_all(&mut harness);
    assert_eq!(harness.placed, [hog[0], hog[1], other[0], hog[2], other[1], hog[3], hog[4]]);
}

#[test]
fn one_key_cannot_keep_another_out_of_a_full_queue() {
    let mut harness = harness(1, 4);
    let hog: Vec<_> = (0..5).map(|_| harness.admit(for_key(1))).collect();
    let other: Vec<_> = (0..3).map(|_| harness.admit(for_key(2))).collect();
    let waiting: Vec<_> =
        hog.iter().chain(&other).copied().filter(|&request| harness.is_queued(request)).collect();
    assert_eq!(waiting, [hog[1], hog[2], other[0], other[1]]);
    assert!([hog[3], hog[4], other[2]].iter().all(|&request| is_turned_away(&harness, request)));
}

#[test]
fn with_no_upstream_ready_requests_wait_until_the_deadline() {
    let mut harness = RouterHarness::unprobed(RouterSettings::default(), specs(1));
    harness.probe(A, ProbeResult::NotReady("loading".into()));
    let early = harness.send();
    harness.pass(30.0);
    let late = harness.send();
    harness.pass(31.0);
    assert_eq!(
        harness.refusal(early),
        Some(&Refusal::Deadline { cause: "no replica is ready".into() })
    );
    harness.probe(A, ProbeResult::Ready);
    assert_eq!(harness.on(late), Some(A));
}

#[test]
fn a_client_that_leaves_the_queue_frees_its_place() {
    let mut harness = harness(1, 1);
    let sent = harness.send_many(2);
    harness.end(sent[1], Outcome::Cancelled);
    let next = harness.send();
    harness.end(sent[0], Outcome::Success);
    assert_eq!((harness.on(next), harness.router.queued()), (Some(A), 0));
}

#[test]
fn a_moved_request_goes_first_even_in_a_full_queue() {
    let mut harness = RouterHarness::ready_with(
        RouterSettings { max_queued: 1, ..RouterSettings::default() },
        capped(2, 1),
    );
    let (moved, other) = (harness.send_to(A), harness.send_to(B));
    harness.pass(0.1);
    let waiting = harness.send();
    harness.fail(moved, Fault::Connect);
    harness.end(other, Outcome::Success);
    assert_eq!(harness.on(moved), Some(B));
    assert!(harness.is_queued(waiting));
}

#[test]
fn raising_the_cap_releases_the_queue() {
    let mut harness = harness(1, 10);
    harness.send_many(5);
    harness.set_fleet(capped(1, 4));
    assert_eq!((harness.router.in_flight(), harness.router.queued()), (4, 1));
}

#[test]
fn requests_that_could_go_are_not_stuck_behind_one_that_cannot() {
    let mut harness = RouterHarness::ready_with(RouterSettings::default(), capped(2, 1));
    let first = harness.send_to(A);
    harness.router.set_drain(harness.ids[A], Some(DrainMode::Finish), 0.0);
    harness.send_many(2);
    let follow_up = harness.send_to(A);
    harness.end(first, Outcome::Success);
    assert_eq!(harness.on(follow_up), Some(A));

    let mut harness = RouterHarness::unprobed(RouterSettings::default(), capped(1, 1));
    harness.send_many(2);
    let tokenize = harness.admit(RoutingRequest { counted: false, ..RoutingRequest::default() });
    harness.probe(A, ProbeResult::Ready);
    assert_eq!(harness.on(tokenize), Some(A));
}
