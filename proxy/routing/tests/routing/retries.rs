use plimsoll_routing::*;

use crate::harness::*;

#[test]
fn all_of_a_failed_replicas_requests_move_whatever_the_budget() {
    for fault in [Fault::Disconnected, Fault::Connect, Fault::Error] {
        let mut rig = Rig::ready(2);
        let held = rig.hold(1000);
        for &request in &held {
            if rig.on(request) == Some(A) {
                rig.fail(request, fault);
            }
        }
        rig.pass(0.3);
        assert_eq!(rig.counts(), [0, 1000], "{fault:?}");
    }
}

#[test]
fn when_every_replica_fails_attempts_are_few_and_on_different_replicas() {
    let mut rig = Rig::ready(5);
    let mut attempts = 0;
    for _ in 0..1000 {
        let request = rig.send();
        let mut tried = Vec::new();
        while let Some(replica) = rig.on(request) {
            assert!(!tried.contains(&replica) && tried.len() < 3);
            tried.push(replica);
            rig.fail(request, Fault::Error);
        }
        assert_eq!(rig.refusal(request), Some(&Refusal::RetriesExhausted));
        rig.end(request, Outcome::Cancelled);
        attempts += tried.len();
        rig.pass(0.01);
    }
    assert!((1100..1300).contains(&attempts), "{attempts}");
}

#[test]
fn a_request_whose_only_replica_died_waits_for_the_restart() {
    let mut rig = Rig::ready(1);
    let request = rig.send();
    rig.fail(request, Fault::Disconnected);
    rig.probe(A, ProbeResult::Unreachable("refused".into()));
    rig.pass(10.0);
    assert!(rig.is_queued(request));
    rig.probe(A, ProbeResult::Ready);
    assert_eq!(rig.on(request), Some(A));
}

#[test]
fn a_broken_connection_to_the_only_replica_is_reported_once_that_proves_alive() {
    let mut rig = Rig::ready(1);
    let request = rig.send();
    rig.fail(request, Fault::Disconnected);
    rig.probe(A, ProbeResult::Ready);
    rig.pass(0.1);
    assert_eq!(rig.refusal(request), Some(&Refusal::RetriesExhausted));
}

#[test]
fn a_stream_continues_only_on_engines_that_can_and_outlives_many() {
    let mut rig = Rig::ready(6);
    (0..5).for_each(|replica| rig.router.set_continues(rig.ids[replica], true, 0.0));
    let request = rig.send_to(A);
    let mut visited = Vec::new();
    while let Some(replica) = rig.on(request) {
        visited.push(replica);
        rig.first_token(request);
        rig.probe(replica, ProbeResult::Unreachable("refused".into()));
        rig.decided.remove(&request);
        rig.router.retry(request, Failure::new(Fault::Disconnected, "reset"), true, 0.0);
        rig.collect();
    }
    visited.sort_unstable();
    assert_eq!(visited, [0, 1, 2, 3, 4]);
    rig.pass(30.0);
    rig.probe(C, ProbeResult::Ready);
    assert_eq!(rig.on(request), Some(C), "it waits for a restart");
}

#[test]
fn an_interrupted_request_waits_for_room_as_long_as_the_queue_allows() {
    let mut rig = Rig::ready(2);
    let request = rig.send_to(A);
    rig.pass(10.0);
    rig.probe(A, ProbeResult::Unreachable("refused".into()));
    rig.fail(request, Fault::Disconnected);
    let mut attempts = 0;
    while rig.refusal(request).is_none() {
        if rig.on(request) == Some(B) {
            attempts += 1;
            rig.fail(request, Fault::Busy);
        }
        rig.pass(0.05);
    }
    assert!((70.0..73.0).contains(&rig.now) && (25..40).contains(&attempts), "{}", rig.now);
}

#[test]
fn a_follow_up_that_its_replica_turns_away_is_not_sent_where_it_is_unknown() {
    for fault in [Fault::Busy, Fault::Error, Fault::Timeout] {
        let mut rig = Rig::ready(2);
        let follow_up = rig.send_to(A);
        rig.fail(follow_up, fault);
        assert_eq!(rig.refusal(follow_up), Some(&Refusal::RetriesExhausted), "{fault:?}");
    }
}

#[test]
fn a_restart_during_which_probes_stall_is_still_a_restart() {
    let mut rig = Rig::ready(1);
    let request = rig.send();
    rig.fail(request, Fault::Disconnected);
    for probe in [
        ProbeResult::Unreachable("refused".into()),
        ProbeResult::Stalled("502".into()),
        ProbeResult::Ready,
    ] {
        rig.probe(A, probe);
        rig.pass(1.0);
    }
    assert_eq!(rig.on(request), Some(A));
}
