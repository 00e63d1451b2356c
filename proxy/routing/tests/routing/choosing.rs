use std::collections::VecDeque;

use plimsoll_routing::*;

use crate::harness::*;

fn with_policy(policy: PolicyKind, weights: &[f64]) -> Rig {
    let fleet = specs(weights.len())
        .into_iter()
        .zip(weights)
        .map(|(spec, &weight)| UpstreamSpec { weight, ..spec });
    Rig::ready_with(RouterSettings { policy, ..RouterSettings::default() }, fleet.collect())
}

#[test]
fn ties_spread_evenly_under_every_policy() {
    for policy in [PolicyKind::LeastLoaded, PolicyKind::RoundRobin, PolicyKind::LeastDelay] {
        let mut rig = with_policy(policy, &[1.0; 4]);
        assert_eq!(rig.spread(300), [75; 4], "{policy:?}");
        rig.hold(64);
        assert_eq!(rig.counts(), [16; 4], "{policy:?}");
    }
}

#[test]
fn load_is_divided_by_weight() {
    for policy in [PolicyKind::LeastLoaded, PolicyKind::RoundRobin, PolicyKind::LeastDelay] {
        let mut rig = with_policy(policy, &[3.0, 1.0, 0.5]);
        rig.hold(90);
        assert_eq!(rig.counts(), [60, 20, 10], "{policy:?}");
    }
}

#[test]
fn a_few_requests_at_a_time_keep_to_the_weights() {
    for policy in [PolicyKind::LeastLoaded, PolicyKind::RoundRobin, PolicyKind::LeastDelay] {
        assert_eq!(with_policy(policy, &[9.0, 1.0]).spread(40), [36, 4], "{policy:?}");
        assert_eq!(with_policy(policy, &[3.0, 1.0, 0.5]).spread(90), [60, 20, 10], "{policy:?}");
        for at_once in 2..=30 {
            let (mut rig, mut open) = (with_policy(policy, &[9.0, 1.0]), VecDeque::new());
            for _ in 0..1000 {
                open.push_back(rig.send());
                if open.len() == at_once {
                    rig.end(open.pop_front().unwrap(), Outcome::Success);
                }
            }
            let light = rig.status(B).requests;
            assert!((90..=110).contains(&light), "{policy:?}, {at_once} at once: {light}");
        }
    }
}

#[test]
fn a_very_light_replica_does_not_blur_the_load_of_the_others() {
    let mut rig = with_policy(PolicyKind::LeastLoaded, &[1.0, 1.0, 0.001]);
    rig.spread(3);
    rig.send_to(A);
    assert_eq!(rig.spread(100), [0, 100, 0]);
}

#[test]
fn a_request_counts_until_it_ends_and_not_until_its_first_token() {
    let mut rig = Rig::ready(2);
    let stream = rig.send_to(A);
    rig.first_token(stream);
    assert_eq!(rig.spread(10), [0, 10]);
    rig.end(stream, Outcome::Success);
    assert_eq!(rig.counts(), [0, 0]);
}

#[test]
fn round_robin_ignores_load_and_saves_no_turns_for_an_absent_replica() {
    let mut rig = with_policy(PolicyKind::RoundRobin, &[1.0, 1.0]);
    rig.report(A, 50);
    assert_eq!(rig.spread(10), [5, 5]);
    rig.router.set_draining(rig.ids[B], true, 0.0);
    assert_eq!(rig.spread(100), [100, 0]);
    rig.router.set_draining(rig.ids[B], false, 0.0);
    assert!(rig.spread(20).iter().all(|share| (9..=11).contains(share)));
}

#[test]
fn requests_that_are_not_load_are_not_counted_and_ignore_the_cap() {
    let mut rig = Rig::ready_with(RouterSettings::default(), capped(1, 1));
    rig.send();
    let tokenize = rig.admit(RoutingRequest { counted: false, ..RoutingRequest::default() });
    assert_eq!((rig.on(tokenize), rig.router.in_flight()), (Some(A), 1));
    rig.end(tokenize, Outcome::Success);
    assert_eq!(rig.counts(), [1]);
}

#[test]
fn a_pinned_request_waits_for_its_replica_unless_that_is_down() {
    let mut rig = Rig::ready_with(RouterSettings::default(), capped(2, 1));
    rig.router.set_draining(rig.ids[A], true, 0.0);
    let (first, second) = (rig.send_to(A), rig.send_to(A));
    assert_eq!((rig.on(first), rig.on(second)), (Some(A), None));
    assert_eq!(rig.spread(2), [0, 2], "it blocks nobody else");
    rig.end(first, Outcome::Success);
    assert_eq!(rig.on(second), Some(A));
    rig.probe(A, ProbeResult::Unreachable("refused".into()));
    let third = rig.send_to(A);
    assert_eq!(rig.on(third), Some(B));
}

#[test]
fn a_reload_keeps_counts_and_the_new_replica_fills_first() {
    let mut rig = Rig::ready(2);
    rig.spread(2);
    rig.hold(20);
    rig.set_fleet(specs(3));
    rig.probe(C, ProbeResult::Ready);
    rig.hold(4);
    assert_eq!(rig.counts(), [10, 10, 4]);
}

#[test]
fn a_removed_replica_drains_and_is_then_forgotten() {
    let mut rig = Rig::ready(2);
    let (removed, stream) = (rig.ids[B], rig.send_to(B));
    rig.set_fleet(specs(1));
    let status = |rig: &Rig| {
        rig.router.status(removed, ().into(), 0.0).map(|status| (status.state, status.in_flight))
    };
    assert_eq!(status(&rig), Some((UpstreamState::Draining, 1)));
    rig.set_fleet(specs(2));
    assert_eq!((rig.ids[B], rig.counts()), (removed, vec![0, 1]), "put back, it keeps its count");
    rig.set_fleet(specs(1));
    rig.end(stream, Outcome::Success);
    assert_eq!(status(&rig), None);
    rig.set_fleet(specs(2));
    rig.router.probed(removed, ProbeResult::Ready, 0.0);
    assert_eq!(
        rig.status(B).state,
        UpstreamState::Starting,
        "a late probe is not taken for the newcomer's"
    );
}

#[test]
fn a_placement_explains_itself() {
    let mut rig = Rig::ready_with(RouterSettings::default(), capped(1, 2));
    let held = rig.hold(3);
    rig.pass(1.5);
    rig.end(held[0], Outcome::Success);
    let Decision::Place(_, placement) = &rig.decided[&held[2]] else { panic!("not placed") };
    assert_eq!(placement.to_string(), "least loaded (load 1), after 1.50 s in the queue");
}

#[test]
fn round_robin_keeps_to_the_weights_beside_a_busier_model() {
    let mut rig = with_policy(PolicyKind::RoundRobin, &[3.0, 1.0, 1.0]);
    [(A, "x"), (B, "x"), (C, "y")]
        .iter()
        .for_each(|&(replica, model)| rig.serves(replica, &[model]));
    for model in ["x", "y", "y", "y"].repeat(40) {
        rig.admit(for_model(model));
    }
    assert_eq!(rig.counts(), [30, 10, 120]);
}

#[test]
fn requests_that_are_not_load_are_spread_too() {
    for policy in [PolicyKind::LeastLoaded, PolicyKind::RoundRobin, PolicyKind::LeastDelay] {
        let (mut rig, mut spread) = (with_policy(policy, &[1.0; 3]), [0; 3]);
        for _ in 0..30 {
            let tokenize =
                rig.admit(RoutingRequest { counted: false, ..RoutingRequest::default() });
            spread[rig.on(tokenize).unwrap()] += 1;
        }
        assert_eq!(spread, [10; 3], "{policy:?}");
    }
}
