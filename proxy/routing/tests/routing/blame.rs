use plimsoll_routing::*;

use crate::harness::*;

fn states(rig: &Rig) -> Vec<UpstreamState> {
    (0..rig.ids.len()).map(|replica| rig.status(replica).state).collect()
}

/// Sends a request that fails with `fault` wherever `fails` says. Returns the replicas tried, and
/// whether it was answered.
fn run(
    rig: &mut Rig,
    request: RoutingRequest,
    fault: Fault,
    fails: impl Fn(usize) -> bool,
) -> (usize, bool) {
    let request = rig.admit(request);
    for attempts in 1.. {
        rig.pass(0.3);
        match rig.on(request) {
            Some(replica) if fails(replica) => {
                rig.fail(request, fault);
                rig.probe(replica, ProbeResult::Ready);
            }
            Some(_) => {
                rig.end(request, Outcome::Success);
                return (attempts, true);
            }
            None => {
                rig.end(request, Outcome::Cancelled);
                return (attempts - 1, false);
            }
        }
    }
    unreachable!()
}

#[test]
fn requests_that_fail_everywhere_eject_nobody() {
    for fault in [Fault::Error, Fault::Timeout, Fault::Disconnected] {
        for replicas in [1, 2, 5] {
            let mut rig = Rig::ready(replicas);
            for _ in 0..100 {
                run(&mut rig, RoutingRequest::default(), fault, |_| true);
                assert_eq!(states(&rig), vec![UpstreamState::Ready; replicas], "{fault:?}");
            }
        }
    }
}

#[test]
fn a_failing_replica_loses_its_traffic_before_any_retry_has_been_answered() {
    let mut rig = Rig::ready(2);
    let mut attempts = 0;
    for _ in 0..100 {
        let request = rig.send();
        if rig.on(request) == Some(A) {
            attempts += 1;
            rig.fail(request, Fault::Error);
        }
    }
    assert_eq!(
        (attempts, rig.counts(), rig.status(A).state),
        (3, vec![0, 100], UpstreamState::Suspect)
    );
    for request in rig.placed.clone() {
        rig.first_token(request);
    }
    assert_eq!(rig.status(A).state, UpstreamState::Ejected);
}

#[test]
fn several_failing_replicas_do_not_use_up_a_requests_attempts() {
    let mut rig = Rig::ready(6);
    rig.spread(6);
    // The sound ones are loaded, so the failing ones look best.
    for replica in 4..6 {
        rig.send_to(replica);
    }
    let answered =
        (0..100).filter(|_| run(&mut rig, RoutingRequest::default(), Fault::Error, |it| it < 4).1);
    assert!(answered.count() >= 99);
    assert!((0..4).all(|replica| rig.status(replica).failures < 12));
}

/// Streams that break after their first token, either at once or when no continuation is found.
fn break_stream(rig: &mut Rig, request: RequestId, seeks_continuation: bool) {
    rig.first_token(request);
    let failure = Failure::new(Fault::Disconnected, "reset");
    if seeks_continuation {
        rig.router.retry(request, failure, true, rig.now);
        rig.end(request, Outcome::Cancelled);
    } else {
        rig.end(request, Outcome::Failed(failure));
    }
}

#[test]
fn a_replica_that_alone_breaks_streams_loses_them_although_none_can_be_retried() {
    for (keys, state) in [(1, UpstreamState::Ready), (2, UpstreamState::Ejected)] {
        for seeks_continuation in [false, true] {
            let mut rig = Rig::ready(2);
            let unlucky = rig.send_to(B);
            break_stream(&mut rig, unlucky, seeks_continuation);
            let mut broken = 0;
            for number in 0..100 {
                let request = rig.admit(for_key(number / 2 % keys));
                if rig.on(request) == Some(A) {
                    broken += 1;
                    break_stream(&mut rig, request, seeks_continuation);
                } else {
                    rig.end(request, Outcome::Success);
                }
            }
            assert_eq!((broken, rig.status(A).state), (5, state));
            assert!(rig.status(A).reason.contains("keep failing"));
        }
    }
}

#[test]
fn one_clients_broken_streams_move_no_other_clients_requests() {
    let mut rig = Rig::ready(2);
    let long = rig.send_to(A);
    for _ in 0..20 {
        let request = rig.admit(for_key(7));
        break_stream(&mut rig, request, false);
    }
    rig.end(long, Outcome::Success);
    assert_eq!((states(&rig), rig.spread(10)), (vec![UpstreamState::Ready; 2], vec![5, 5]));
}

#[test]
fn failures_that_wait_for_a_full_replica_keep_no_request_off_one_with_room() {
    let mut rig = Rig::ready_with(RouterSettings::default(), capped(2, 1));
    rig.send_to(B);
    for _ in 0..3 {
        let bad = rig.send();
        rig.fail(bad, Fault::Error);
    }
    let good = rig.send();
    assert_eq!(rig.on(good), Some(A));
}

#[test]
fn a_request_is_no_suspect_for_replicas_that_were_dead_when_it_came() {
    let mut rig = Rig::ready(3);
    for dead in [A, B] {
        let earlier = rig.send_to(dead);
        rig.end(earlier, Outcome::Failed(Failure::new(Fault::Disconnected, "its engine stopped")));
    }
    rig.send_to(C);
    rig.pass(0.1);
    for _ in 0..6 {
        let request = rig.send();
        while let Some(A | B) = rig.on(request) {
            rig.fail(request, Fault::Disconnected);
        }
        assert_eq!(rig.on(request), Some(C));
    }
}

#[test]
fn one_odd_request_keeps_no_route_off_a_replica() {
    let mut rig = Rig::ready(2);
    for _ in 0..5 {
        for _ in 0..2 {
            run(&mut rig, RoutingRequest::default(), Fault::Unsupported, |replica| replica == A);
        }
        assert_eq!(rig.spread(10), [5, 5]);
    }
}

#[test]
fn a_route_goes_to_the_replicas_that_serve_it_and_others_go_anywhere() {
    let mut rig = Rig::ready(12);
    (0..12).for_each(|it| rig.router.set_engine(rig.ids[it], Some(u8::from(it == 11))));
    let messages = || RoutingRequest { route: 1, ..RoutingRequest::default() };
    let runs: Vec<_> =
        (0..30).map(|_| run(&mut rig, messages(), Fault::Unsupported, |it| it < 11)).collect();
    assert!(runs.iter().all(|&(attempts, answered)| answered && attempts <= 4), "{runs:?}");
    assert_eq!(runs[29].0, 1);
    assert_eq!(rig.spread(24), [2; 12]);
    assert!(rig.status(A).reason.contains("Unserved"));
}

#[test]
fn a_route_that_nobody_serves_changes_nothing() {
    let mut rig = Rig::ready(8);
    (0..8).for_each(|replica| rig.router.set_engine(rig.ids[replica], Some(0)));
    for _ in 0..10 {
        assert_eq!(
            run(&mut rig, RoutingRequest::default(), Fault::Unsupported, |_| true),
            (3, false)
        );
    }
    assert_eq!(rig.spread(16), [2; 8]);
}

#[test]
fn a_request_that_waits_for_its_route_blocks_no_other() {
    let mut rig = Rig::ready_with(RouterSettings::default(), capped(2, 1));
    let messages = || RoutingRequest { route: 1, ..RoutingRequest::default() };
    for _ in 0..6 {
        run(&mut rig, messages(), Fault::Unsupported, |replica| replica == A);
    }
    let [on_a, _on_b] = [A, B].map(|replica| rig.send_to(replica));
    let (waiting, chat) = (rig.admit(messages()), rig.send());
    rig.end(on_a, Outcome::Success);
    assert_eq!((rig.is_queued(waiting), rig.on(chat)), (true, Some(A)));
}
