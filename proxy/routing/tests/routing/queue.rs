use plimsoll_routing::*;

use crate::harness::*;

fn rig(cap: u32, max_queued: usize) -> Rig {
    Rig::ready_with(RouterSettings { max_queued, ..RouterSettings::default() }, capped(1, cap))
}

fn is_turned_away(rig: &Rig, request: RequestId) -> bool {
    matches!(rig.refusal(request), Some(Refusal::QueueFull { .. }))
}

/// Finishes requests in the order they were placed, until none is left.
fn finish_all(rig: &mut Rig) {
    let mut next = 0;
    while let Some(&request) = rig.placed.get(next) {
        rig.end(request, Outcome::Success);
        next += 1;
    }
}

#[test]
fn two_run_three_wait_and_five_are_refused() {
    let mut rig = rig(2, 3);
    let sent = rig.hold(10);
    assert_eq!((rig.router.in_flight(), rig.router.queued()), (2, 3));
    assert!(sent[5..].iter().all(|&request| is_turned_away(&rig, request)));
    finish_all(&mut rig);
    assert_eq!(rig.placed, sent[..5]);
}

#[test]
fn keys_take_turns() {
    let mut rig = rig(1, 100);
    let hog: Vec<_> = (0..5).map(|_| rig.admit(for_key(1))).collect();
    let other: Vec<_> = (0..2).map(|_| rig.admit(for_key(2))).collect();
    finish_all(&mut rig);
    assert_eq!(rig.placed, [hog[0], hog[1], other[0], hog[2], other[1], hog[3], hog[4]]);
}

#[test]
fn one_key_cannot_keep_another_out_of_a_full_queue() {
    let mut rig = rig(1, 4);
    let hog: Vec<_> = (0..5).map(|_| rig.admit(for_key(1))).collect();
    let other: Vec<_> = (0..3).map(|_| rig.admit(for_key(2))).collect();
    let waiting: Vec<_> =
        hog.iter().chain(&other).copied().filter(|&request| rig.is_queued(request)).collect();
    assert_eq!(waiting, [hog[1], hog[2], other[0], other[1]]);
    assert!([hog[3], hog[4], other[2]].iter().all(|&request| is_turned_away(&rig, request)));
}

#[test]
fn with_no_replica_ready_requests_wait_until_the_deadline() {
    let mut rig = Rig::unprobed(RouterSettings::default(), specs(1));
    rig.probe(A, ProbeResult::NotReady("loading".into()));
    let early = rig.send();
    rig.pass(30.0);
    let late = rig.send();
    rig.pass(31.0);
    assert_eq!(
        rig.refusal(early),
        Some(&Refusal::Deadline { cause: "no replica is ready".into() })
    );
    rig.probe(A, ProbeResult::Ready);
    assert_eq!(rig.on(late), Some(A));
}

#[test]
fn a_client_that_leaves_the_queue_frees_its_place() {
    let mut rig = rig(1, 1);
    let sent = rig.hold(2);
    rig.end(sent[1], Outcome::Cancelled);
    let next = rig.send();
    rig.end(sent[0], Outcome::Success);
    assert_eq!((rig.on(next), rig.router.queued()), (Some(A), 0));
}

#[test]
fn a_moved_request_goes_first_even_in_a_full_queue() {
    let mut rig = Rig::ready_with(
        RouterSettings { max_queued: 1, ..RouterSettings::default() },
        capped(2, 1),
    );
    let (moved, other) = (rig.send_to(A), rig.send_to(B));
    rig.pass(0.1);
    let waiting = rig.send();
    rig.fail(moved, Fault::Connect);
    rig.end(other, Outcome::Success);
    assert_eq!(rig.on(moved), Some(B));
    assert!(rig.is_queued(waiting));
}

#[test]
fn raising_the_cap_releases_the_queue() {
    let mut rig = rig(1, 10);
    rig.hold(5);
    rig.set_fleet(capped(1, 4));
    assert_eq!((rig.router.in_flight(), rig.router.queued()), (4, 1));
}

#[test]
fn requests_that_could_go_are_not_stuck_behind_one_that_cannot() {
    let mut rig = Rig::ready_with(RouterSettings::default(), capped(2, 1));
    let first = rig.send_to(A);
    rig.router.set_draining(rig.ids[A], true, 0.0);
    rig.hold(2);
    let follow_up = rig.send_to(A);
    rig.end(first, Outcome::Success);
    assert_eq!(rig.on(follow_up), Some(A));

    let mut rig = Rig::unprobed(RouterSettings::default(), capped(1, 1));
    rig.hold(2);
    let tokenize = rig.admit(RoutingRequest { counted: false, ..RoutingRequest::default() });
    rig.probe(A, ProbeResult::Ready);
    assert_eq!(rig.on(tokenize), Some(A));
}
