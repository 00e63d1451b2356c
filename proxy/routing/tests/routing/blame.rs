use plimsoll_routing::*;

use crate::harness::*;

fn states(rig: &Rig) -> Vec<State> {
    (0..rig.ids.len()).map(|replica| rig.status(replica).state).collect()
}

/// Sends a request that fails with `fault` wherever `fails` says. Returns the replicas tried, and
/// whether it was answered.
fn run(
    rig: &mut Rig,
    request: Request,
    fault: Fault,
    fails: impl Fn(usize) -> bool,
) -> (usize, bool) {
    let request = rig.admit(request);
    for attempts in 1.. {
        rig.pass(0.3);
        match rig.on(request) {
            Some(replica) if fails(replica) => {
                rig.fail(request, fault);
                rig.probe(replica, Probe::Ready);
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
    for fault in [Fault::Error, Fault::Timeout, Fault::Died] {
        for replicas in [1, 2, 5] {
            let mut rig = Rig::ready(replicas);
            for _ in 0..100 {
                run(&mut rig, Request::default(), fault, |_| true);
                assert_eq!(states(&rig), vec![State::Ready; replicas], "{fault:?}");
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
    assert_eq!((attempts, rig.counts(), rig.status(A).state), (3, vec![0, 100], State::Suspect));
    for request in rig.placed.clone() {
        rig.first_token(request);
    }
    assert_eq!(rig.status(A).state, State::Ejected);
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
        (0..100).filter(|_| run(&mut rig, Request::default(), Fault::Error, |it| it < 4).1);
    assert!(answered.count() >= 99);
    assert!((0..4).all(|replica| rig.status(replica).failures < 12));
}

#[test]
fn errors_after_output_eject_only_a_replica_that_is_alone_in_them() {
    for everywhere in [false, true] {
        let mut rig = Rig::ready(3);
        for _ in 0..15 {
            let request = rig.send();
            rig.first_token(request);
            let failure = Outcome::Failed(Failure::new(Fault::Error, "an error event"));
            let fails = everywhere || rig.on(request) == Some(A);
            rig.end(request, if fails { failure } else { Outcome::Success });
        }
        let first = if everywhere { State::Ready } else { State::Ejected };
        assert_eq!(states(&rig), [first, State::Ready, State::Ready]);
    }
}

#[test]
fn a_route_goes_to_the_replicas_that_serve_it_and_others_go_anywhere() {
    let mut rig = Rig::ready(12);
    (0..12).for_each(|it| rig.router.set_engine(rig.ids[it], Some(u8::from(it == 11))));
    let messages = || Request { route: 1, ..Request::default() };
    let runs: Vec<_> =
        (0..20).map(|_| run(&mut rig, messages(), Fault::Unserved, |it| it < 11)).collect();
    assert!(runs.iter().all(|&(attempts, answered)| answered && attempts <= 4), "{runs:?}");
    assert_eq!(runs[19].0, 1);
    assert_eq!(rig.spread(24), [2; 12]);
    assert!(rig.status(A).reason.contains("Unserved"));
}

#[test]
fn a_route_that_nobody_serves_changes_nothing() {
    let mut rig = Rig::ready(8);
    (0..8).for_each(|replica| rig.router.set_engine(rig.ids[replica], Some(0)));
    for _ in 0..10 {
        assert_eq!(run(&mut rig, Request::default(), Fault::Unserved, |_| true), (3, false));
    }
    assert_eq!(rig.spread(16), [2; 8]);
}

#[test]
fn a_request_that_waits_for_its_route_blocks_no_other() {
    let mut rig = Rig::ready_with(Settings::default(), capped(2, 1));
    let messages = || Request { route: 1, ..Request::default() };
    for _ in 0..2 {
        run(&mut rig, messages(), Fault::Unserved, |replica| replica == A);
    }
    let [on_a, _on_b] = [A, B].map(|replica| rig.send_to(replica));
    let (waiting, chat) = (rig.admit(messages()), rig.send());
    rig.end(on_a, Outcome::Success);
    assert_eq!((rig.is_queued(waiting), rig.on(chat)), (true, Some(A)));
}
