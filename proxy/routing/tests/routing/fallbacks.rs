//! When a request is sent to another model.

use plimsoll_routing::*;

use crate::harness::*;

const BECAUSE_DOWN: Refusal = Refusal::Fallback { index: 0, may_return: true };
const FOR_GOOD: Refusal = Refusal::Fallback { index: 0, may_return: false };

fn big() -> RoutingRequest {
    RoutingRequest { fallbacks: vec![ModelKey::of("small")], ..for_model("big") }
}

/// A serves `big` and has not been probed. B serves `small`. Each has room for one request.
fn starting(policy: PolicyKind) -> RouterHarness {
    let settings = RouterSettings { policy, max_queued: 2, ..RouterSettings::default() };
    let mut fleet = RouterHarness::unprobed(settings, capped(2, 1));
    fleet.serves(A, &["big"]);
    fleet.serves(B, &["small"]);
    fleet.probe(B, ProbeResult::Ready);
    fleet
}

fn ready(policy: PolicyKind) -> RouterHarness {
    let mut fleet = starting(policy);
    fleet.probe(A, ProbeResult::Ready);
    fleet
}

fn down() -> ProbeResult {
    ProbeResult::Unreachable("refused".into())
}

#[test]
fn a_model_is_not_down_until_a_probe_says_so() {
    for &policy in PolicyKind::ALL.iter() {
        let mut fleet = starting(policy);
        let waiting = fleet.admit(big());
        fleet.pass(1.0);
        assert!(fleet.is_queued(waiting));
        fleet.probe(A, down());
        let new = fleet.admit(big());
        assert_eq!(fleet.refusal(new), Some(&BECAUSE_DOWN));
        fleet.pass(0.1);
        assert_eq!(fleet.refusal(waiting), Some(&BECAUSE_DOWN));
    }
}

#[test]
fn a_healthy_fallback_goes_before_a_last_resort_and_one_that_is_down_does_not() {
    let mut fleet = ready(PolicyKind::LeastLoaded);
    fleet.stall(A);
    let first = fleet.admit(big());
    assert_eq!(fleet.refusal(first), Some(&BECAUSE_DOWN));
    fleet.probe(B, down());
    let second = fleet.admit(big());
    assert_eq!(fleet.on(second), Some(A));
}

#[test]
fn a_queue_that_one_model_fills_sends_its_overflow_to_the_fallback_and_has_room_for_that() {
    for &policy in PolicyKind::ALL.iter() {
        let mut fleet = ready(policy);
        let [_, _, newest, overflow] = [(); 4].map(|()| fleet.admit(big()));
        assert_eq!(fleet.refusal(overflow), Some(&FOR_GOOD));
        let [placed, queued] = [(); 2].map(|()| fleet.admit(for_model("small")));
        assert!(fleet.on(placed) == Some(B) && fleet.is_queued(queued));
        assert_eq!(fleet.refusal(newest), Some(&FOR_GOOD));
    }
}

#[test]
fn a_request_whose_attempts_have_failed_falls_back_unless_it_must_keep_its_model() {
    for fault in [Fault::Busy, Fault::Error, Fault::Connect, Fault::Disconnected] {
        let mut fleet = ready(PolicyKind::LeastLoaded);
        let request = fleet.admit(big());
        fleet.fail(request, fault);
        if fault == Fault::Disconnected {
            // The request may have crashed its upstream, so it is held back for a moment.
            fleet.pass(0.4);
        }
        assert!(matches!(fleet.refusal(request), Some(Refusal::Fallback { .. })), "{fault:?}");

        let mut fleet = ready(PolicyKind::LeastLoaded);
        let request = fleet.admit(big());
        fleet.router.forgo_fallbacks(request);
        fleet.fail(request, fault);
        fleet.pass(120.0);
        assert!(!matches!(fleet.refusal(request).unwrap(), Refusal::Fallback { .. }), "{fault:?}");
    }
}

#[test]
fn a_hosted_api_gets_only_the_names_that_it_lists() {
    let mut fleet = RouterHarness::ready(2);
    fleet.router.set_hosted(fleet.ids[B], true, 0.0);
    assert_eq!(fleet.spread(4), [4, 0]);
    fleet.serves(A, &["big"]);
    let unknown = fleet.admit(for_model("other"));
    assert!(matches!(fleet.refusal(unknown), Some(Refusal::UnknownModel { .. })));
    fleet.serves(B, &["other"]);
    let listed = fleet.admit(for_model("other"));
    assert_eq!(fleet.on(listed), Some(B));
}

#[test]
fn a_request_leaves_a_frozen_replica_for_its_fallback_but_stays_on_a_silent_hosted_api() {
    for is_hosted in [false, true] {
        let mut fleet = ready(PolicyKind::LeastLoaded);
        fleet.router.set_hosted(fleet.ids[A], is_hosted, 0.0);
        let request = fleet.admit(big());
        fleet.stall(A);
        fleet.pass(30.0);
        assert_eq!(fleet.decided[&request] == Decision::Evict, !is_hosted);
    }
}
