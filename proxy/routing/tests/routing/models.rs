//! Which upstreams take which model names.

use plimsoll_routing::*;

use crate::harness::*;

fn two_models(settings: RouterSettings, fleet: Vec<UpstreamSpec>) -> RouterHarness {
    let mut harness = RouterHarness::ready_with(settings, fleet);
    harness.serves(A, &["x"]);
    harness.serves(B, &["y"]);
    harness
}

#[test]
fn requests_go_to_upstreams_that_serve_their_model_or_whose_list_is_unknown() {
    let mut harness = two_models(RouterSettings::default(), specs(3));
    for (model, count) in [("x", 4), ("new", 1)] {
        for _ in 0..count {
            harness.admit(for_model(model));
        }
    }
    assert_eq!(harness.counts(), [2, 0, 3]);
    harness.send_many(4);
    assert_eq!(harness.counts(), [3, 3, 3], "one that names none goes anywhere");
}

#[test]
fn an_unknown_model_is_refused_with_the_known_ones_until_it_is_loaded() {
    let mut harness = two_models(RouterSettings::default(), specs(2));
    let request = harness.admit(for_model("adapter"));
    assert_eq!(
        harness.refusal(request),
        Some(&Refusal::UnknownModel { known: vec!["x".into(), "y".into()] })
    );
    harness.serves(B, &["y", "adapter"]);
    let request = harness.admit(for_model("adapter"));
    assert_eq!(harness.on(request), Some(B));
    harness.serves(B, &["y"]);
    let request = harness.admit(for_model("adapter"));
    assert!(harness.refusal(request).is_some());
}

#[test]
fn one_models_backlog_never_blocks_another() {
    let mut harness =
        two_models(RouterSettings { max_queued: 4, ..RouterSettings::default() }, capped(2, 1));
    for _ in 0..10 {
        harness.admit(for_model("x"));
    }
    let (first, second) = (harness.admit(for_model("y")), harness.admit(for_model("y")));
    assert_eq!(harness.on(first), Some(B));
    harness.end(first, Outcome::Success);
    assert_eq!(harness.on(second), Some(B));
}

#[test]
fn a_model_whose_upstreams_are_being_replaced_queues() {
    let mut harness = two_models(RouterSettings::default(), specs(2));
    harness.set_fleet(specs(1));
    let request = harness.admit(for_model("y"));
    harness.pass(10.0);
    harness.set_fleet(specs(2));
    harness.serves(B, &["y"]);
    harness.probe(B, ProbeResult::Ready);
    assert_eq!(harness.on(request), Some(B));
}

#[test]
fn a_request_queued_at_a_cold_start_learns_that_its_model_is_unknown() {
    let mut harness = RouterHarness::unprobed(RouterSettings::default(), specs(1));
    let request = harness.admit(for_model("typo"));
    harness.serves(A, &["x"]);
    harness.probe(A, ProbeResult::Ready);
    harness.pass(0.1);
    assert!(matches!(harness.refusal(request), Some(Refusal::UnknownModel { .. })));
}

#[test]
fn an_upstream_that_is_put_back_gets_nothing_until_its_models_are_known_again() {
    let mut harness = two_models(RouterSettings::default(), capped(2, 2));
    harness.admit(for_model("y"));
    harness.set_fleet(capped(1, 2));
    let waiting = [(); 3].map(|()| harness.admit(for_model("x")))[2];
    harness.set_fleet(capped(2, 2));
    assert!(harness.is_queued(waiting));
}

/// Where each of six requests for `model` goes, or nothing if they are refused.
fn serving_upstreams(harness: &mut RouterHarness, model: &str) -> Vec<usize> {
    let requests = [(); 6].map(|()| harness.admit(for_model(model)));
    let mut serving_upstreams: Vec<_> =
        requests.iter().filter_map(|&request| harness.on(request)).collect();
    requests.into_iter().for_each(|request| harness.end(request, Outcome::Cancelled));
    serving_upstreams.sort_unstable();
    serving_upstreams.dedup();
    serving_upstreams
}

#[test]
fn a_wildcard_takes_the_names_that_nobody_lists() {
    let mut harness = two_models(RouterSettings::default(), specs(2));
    harness.serves(B, &["y", ANY_MODEL]);
    assert_eq!(
        ["x", "y", "other"].map(|model| serving_upstreams(&mut harness, model)),
        [[A], [B], [B]]
    );
    assert_eq!(["x", "other"].map(|model| harness.router.takes_by_default(model)), [false, true]);
    harness.set_fleet(specs(2).split_off(1));
    let request = harness.admit(for_model("x"));
    assert!(harness.is_queued(request), "its own replica may come back");
}

#[test]
fn upstreams_that_ignore_the_name_take_unknown_ones_unless_that_is_a_guess() {
    let mut harness = two_models(RouterSettings::default(), specs(3));
    harness.router.set_ignores_name(harness.ids[B], true, 0.0);
    assert_eq!(
        serving_upstreams(&mut harness, "other"),
        [C],
        "it may be in the list that is not known yet"
    );
    harness.serves(C, &["y"]);
    harness.router.set_ignores_name(harness.ids[C], true, 0.0);
    assert_eq!(serving_upstreams(&mut harness, "other"), [B, C]);
    assert_eq!(serving_upstreams(&mut harness, "x"), [A]);

    harness.serves(C, &["z"]);
    let request = harness.admit(for_model("other"));
    assert!(matches!(harness.refusal(request), Some(Refusal::UnknownModel { .. })));
    harness.set_fleet(specs(2));
    assert_eq!(serving_upstreams(&mut harness, "other"), [B]);
    harness.serves(A, &["x", ANY_MODEL]);
    assert_eq!(serving_upstreams(&mut harness, "other"), [A]);
}
