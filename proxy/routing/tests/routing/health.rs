use plimsoll_routing::*;

use crate::harness::*;

/// Ten requests a second, with A failing each it gets while `broken`. Returns A's attempts.
fn traffic(rig: &mut Rig, seconds: usize, broken: bool) -> usize {
    let mut attempts = 0;
    for _ in 0..seconds * 10 {
        let request = rig.send();
        if rig.on(request) == Some(A) {
            attempts += 1;
            if broken {
                rig.fail(request, Fault::Error);
                assert_eq!(rig.on(request), Some(B));
            }
        }
        rig.end(request, Outcome::Success);
        rig.probe(A, ProbeResult::Ready);
        rig.pass(0.1);
    }
    attempts
}

#[test]
fn a_replica_that_fails_every_request_is_ejected_and_let_back_gradually() {
    let mut rig = Rig::ready(2);
    assert!(traffic(&mut rig, 20, true) < 10);
    assert_eq!(rig.status(A).state, UpstreamState::Ejected);
    assert!(rig.status(A).reason.contains("requests keep failing: Error"));

    rig.pass(30.0);
    let held = rig.hold(40);
    assert_eq!(rig.counts(), [1, 39], "one trial");
    held.into_iter().for_each(|request| rig.end(request, Outcome::Success));
    let held = rig.hold(40);
    assert_eq!(rig.counts(), [4, 36], "then a warm-up");
    held.into_iter().for_each(|request| rig.end(request, Outcome::Success));
    assert!(traffic(&mut rig, 31, false) > 150);
    assert_eq!(rig.status(A).state, UpstreamState::Ready);
}

#[test]
fn a_long_request_from_before_an_ejection_does_not_put_off_the_trial() {
    let mut rig = Rig::ready(2);
    rig.send_to(A);
    for _ in 0..3 {
        let request = rig.send_to(A);
        rig.end(request, Outcome::Failed(Failure::new(Fault::Invalid, "401")));
    }
    rig.pass(1.1);
    rig.hold(10);
    assert_eq!(rig.counts(), [2, 9]);
}

#[test]
fn a_replica_that_passes_probes_but_takes_no_connections_is_ejected() {
    let mut rig = Rig::ready(2);
    for _ in 0..3 {
        let request = rig.send_to(A);
        rig.fail(request, Fault::Connect);
        rig.probe(A, ProbeResult::Ready);
    }
    assert_eq!(rig.status(A).state, UpstreamState::Ejected);
}

#[test]
fn client_errors_neither_eject_nor_clear_a_streak() {
    let mut rig = Rig::ready(2);
    for _ in 0..3 {
        assert_eq!(rig.status(A).state, UpstreamState::Ready);
        for _ in 0..50 {
            let request = rig.send_to(A);
            rig.end(request, Outcome::Rejected);
        }
        let request = rig.send_to(A);
        rig.first_token(request);
        rig.end(request, Outcome::Failed(Failure::new(Fault::Invalid, "no finish reason")));
    }
    assert_eq!(rig.status(A).state, UpstreamState::Ejected);
}

#[test]
fn a_busy_replica_is_never_ejected_and_comes_back_at_once() {
    let mut rig = Rig::ready(2);
    for request in rig.hold(400) {
        if rig.on(request) == Some(A) {
            rig.fail(request, Fault::Busy);
        }
        assert_eq!(rig.on(request), Some(B));
        rig.end(request, Outcome::Success);
    }
    assert_eq!(rig.status(A).state, UpstreamState::Busy);
    rig.pass(0.2);
    rig.hold(40);
    assert_eq!(rig.counts(), [20, 20]);
}

#[test]
fn probes_alone_never_empty_the_pool() {
    let mut rig = Rig::ready(2);
    rig.probe(A, ProbeResult::Stalled("/health timed out".into()));
    assert_eq!(rig.spread(10), [5, 5], "one lost probe changes nothing");
    rig.stall(A);
    assert_eq!(rig.spread(10), [0, 10]);
    rig.stall(B);
    assert_eq!(rig.spread(10), [5, 5]);
    let held = rig.hold(2);
    rig.pass(1200.0);
    assert!(held.iter().all(|&request| rig.on(request).is_some()));
}

#[test]
fn a_replica_that_says_it_is_not_ready_is_believed_once_a_request_confirms_it() {
    let mut rig = Rig::ready(1);
    rig.probe(A, ProbeResult::NotReady("503".into()));
    let request = rig.send();
    rig.fail(request, Fault::Busy);
    let next = rig.send();
    rig.pass(5.0);
    assert_eq!(rig.router.queued(), 2);
    rig.probe(A, ProbeResult::Ready);
    assert_eq!((rig.on(request), rig.on(next)), (Some(A), Some(A)));
}

#[test]
fn a_warming_replica_takes_four_then_more_with_each_answer_and_any_that_others_cannot() {
    let mut rig = Rig::unprobed(RouterSettings::default(), capped(2, 50));
    rig.probe(A, ProbeResult::Ready);
    rig.spread(1);
    rig.hold(30);
    rig.probe(B, ProbeResult::Ready);
    let held = rig.hold(10);
    assert_eq!((rig.counts(), rig.status(B).state), (vec![36, 4], UpstreamState::Warming));
    held[..4].iter().for_each(|&request| rig.first_token(request));
    rig.hold(10);
    assert_eq!(rig.counts(), [42, 8]);
    rig.hold(30);
    assert_eq!(rig.counts(), [50, 30]);
}
