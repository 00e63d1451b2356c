//! Which upstream each policy chooses, with weights, pins and reloads.

use std::collections::VecDeque;

use plimsoll_routing::*;

use crate::harness::*;

fn with_policy(policy: PolicyKind, weights: &[f64]) -> RouterHarness {
    let fleet = specs(weights.len())
        .into_iter()
        .zip(weights)
        .map(|(spec, &weight)| UpstreamSpec { weight, ..spec });
    RouterHarness::ready_with(
        RouterSettings { policy, ..RouterSettings::default() },
        fleet.collect(),
    )
}

#[test]
fn ties_spread_evenly_under_every_policy() {
    for &policy in PolicyKind::ALL {
        let mut harness = with_policy(policy, &[1.0; 4]);
        assert_eq!(harness.spread(300), [75; 4], "{policy:?}");
        harness.send_many(64);
        assert_eq!(harness.counts(), [16; 4], "{policy:?}");
    }
}

#[test]
fn load_is_divided_by_weight() {
    for &policy in PolicyKind::ALL {
        let mut harness = with_policy(policy, &[3.0, 1.0, 0.5]);
        harness.send_many(90);
        assert_eq!(harness.counts(), [60, 20, 10], "{policy:?}");
    }
}

#[test]
fn a_few_requests_at_a_time_keep_to_the_weights() {
    for &policy in PolicyKind::ALL {
        assert_eq!(with_policy(policy, &[9.0, 1.0]).spread(40), [36, 4], "{policy:?}");
        assert_eq!(with_policy(policy, &[3.0, 1.0, 0.5]).spread(90), [60, 20, 10], "{policy:?}");
        for at_once in 2..=30 {
            let (mut harness, mut open) = (with_policy(policy, &[9.0, 1.0]), VecDeque::new());
            for _ in 0..1000 {
                open.push_back(harness.send());
                if open.len() == at_once {
                    harness.end(open.pop_front().unwrap(), Outcome::Success);
                }
            }
            let light = harness.status(B).requests;
            assert!((90..=110).contains(&light), "{policy:?}, {at_once} at once: {light}");
        }
    }
}

#[test]
fn a_very_light_upstream_does_not_blur_the_load_of_the_others() {
    let mut harness = with_policy(PolicyKind::LeastLoaded, &[1.0, 1.0, 0.001]);
    harness.spread(3);
    harness.send_to(A);
    assert_eq!(harness.spread(100), [0, 100, 0]);
}

#[test]
fn a_request_counts_until_it_ends_and_not_until_its_first_token() {
    let mut harness = RouterHarness::ready(2);
    let stream = harness.send_to(A);
    harness.first_token(stream);
    assert_eq!(harness.spread(10), [0, 10]);
    harness.end(stream, Outcome::Success);
    assert_eq!(harness.counts(), [0, 0]);
}

#[test]
fn round_robin_ignores_load_and_saves_no_turns_for_an_absent_upstream() {
    let mut harness = with_policy(PolicyKind::RoundRobin, &[1.0, 1.0]);
    harness.report(A, 50);
    assert_eq!(harness.spread(10), [5, 5]);
    harness.router.set_drain(harness.ids[B], Some(DrainMode::Finish), 0.0);
    assert_eq!(harness.spread(100), [100, 0]);
    harness.router.set_drain(harness.ids[B], None, 0.0);
    assert!(harness.spread(20).iter().all(|share| (9..=11).contains(share)));
}

#[test]
fn requests_that_are_not_load_are_not_counted_and_ignore_the_cap() {
    let mut harness = RouterHarness::ready_with(RouterSettings::default(), capped(1, 1));
    harness.send();
    let tokenize = harness.admit(RoutingRequest { counted: false, ..RoutingRequest::default() });
    assert_eq!((harness.on(tokenize), harness.router.in_flight()), (Some(A), 1));
    harness.end(tokenize, Outcome::Success);
    assert_eq!(harness.counts(), [1]);
}

#[test]
fn a_pinned_request_waits_for_its_upstream_unless_that_is_down() {
    let mut harness = RouterHarness::ready_with(RouterSettings::default(), capped(2, 1));
    harness.router.set_drain(harness.ids[A], Some(DrainMode::Finish), 0.0);
    let (first, second) = (harness.send_to(A), harness.send_to(A));
    assert_eq!((harness.on(first), harness.on(second)), (Some(A), None));
    assert_eq!(harness.spread(2), [0, 2], "it blocks nobody else");
    harness.end(first, Outcome::Success);
    assert_eq!(harness.on(second), Some(A));
    harness.probe(A, ProbeResult::Unreachable("refused".into()));
    let third = harness.send_to(A);
    assert_eq!(harness.on(third), Some(B));
}

#[test]
fn a_reload_keeps_counts_and_the_new_upstream_fills_first() {
    let mut harness = RouterHarness::ready(2);
    harness.spread(2);
    harness.send_many(20);
    harness.set_fleet(specs(3));
    harness.probe(C, ProbeResult::Ready);
    harness.send_many(4);
    assert_eq!(harness.counts(), [10, 10, 4]);
}

#[test]
fn a_removed_upstream_drains_and_is_then_forgotten() {
    let mut harness = RouterHarness::ready(2);
    let (removed, stream) = (harness.ids[B], harness.send_to(B));
    harness.set_fleet(specs(1));
    let status = |harness: &RouterHarness| {
        harness
            .router
            .status(removed, ().into(), 0.0)
            .map(|status| (status.state, status.in_flight))
    };
    assert_eq!(status(&harness), Some((UpstreamState::Draining, 1)));
    harness.set_fleet(specs(2));
    assert_eq!(
        (harness.ids[B], harness.counts()),
        (removed, vec![0, 1]),
        "put back, it keeps its count"
    );
    harness.set_fleet(specs(1));
    harness.end(stream, Outcome::Success);
    assert_eq!(status(&harness), None);
    harness.set_fleet(specs(2));
    harness.router.probed(removed, ProbeResult::Ready, 0.0);
    assert_eq!(
        harness.status(B).state,
        UpstreamState::Starting,
        "a late probe is not taken for the newcomer's"
    );
}

#[test]
fn a_placement_explains_itself() {
    let mut harness = RouterHarness::ready_with(RouterSettings::default(), capped(1, 2));
    let held = harness.send_many(3);
    harness.pass(1.5);
    harness.end(held[0], Outcome::Success);
    let Decision::Place(_, placement) = &harness.decided[&held[2]] else { panic!("not placed") };
    assert_eq!(placement.to_string(), "least loaded (load 1), after 1.50 s in the queue");
}

#[test]
fn round_robin_keeps_to_the_weights_beside_a_busier_model() {
    let mut harness = with_policy(PolicyKind::RoundRobin, &[3.0, 1.0, 1.0]);
    [(A, "x"), (B, "x"), (C, "y")]
        .iter()
        .for_each(|&(upstream, model)| harness.serves(upstream, &[model]));
    for model in ["x", "y", "y", "y"].repeat(40) {
        harness.admit(for_model(model));
    }
    assert_eq!(harness.counts(), [30, 10, 120]);
}

#[test]
fn requests_that_are_not_load_are_spread_too() {
    for &policy in PolicyKind::ALL {
        let (mut harness, mut spread) = (with_policy(policy, &[1.0; 3]), [0; 3]);
        for _ in 0..30 {
            let tokenize =
                harness.admit(RoutingRequest { counted: false, ..RoutingRequest::default() });
            spread[harness.on(tokenize).unwrap()] += 1;
        }
        assert_eq!(spread, [10; 3], "{policy:?}");
    }
}
