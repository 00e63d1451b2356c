use plimsoll_routing::*;

use crate::harness::*;

fn two_models(settings: RouterSettings, fleet: Vec<UpstreamSpec>) -> Rig {
    let mut rig = Rig::ready_with(settings, fleet);
    rig.serves(A, &["x"]);
    rig.serves(B, &["y"]);
    rig
}

#[test]
fn requests_go_to_replicas_that_serve_their_model_or_whose_list_is_unknown() {
    let mut rig = two_models(RouterSettings::default(), specs(3));
    for (model, count) in [("x", 4), ("new", 1)] {
        for _ in 0..count {
            rig.admit(for_model(model));
        }
    }
    assert_eq!(rig.counts(), [2, 0, 3]);
    rig.hold(4);
    assert_eq!(rig.counts(), [3, 3, 3], "one that names none goes anywhere");
}

#[test]
fn an_unknown_model_is_refused_with_the_known_ones_until_it_is_loaded() {
    let mut rig = two_models(RouterSettings::default(), specs(2));
    let request = rig.admit(for_model("adapter"));
    assert_eq!(
        rig.refusal(request),
        Some(&Refusal::UnknownModel { known: vec!["x".into(), "y".into()] })
    );
    rig.serves(B, &["y", "adapter"]);
    let request = rig.admit(for_model("adapter"));
    assert_eq!(rig.on(request), Some(B));
    rig.serves(B, &["y"]);
    let request = rig.admit(for_model("adapter"));
    assert!(rig.refusal(request).is_some());
}

#[test]
fn one_models_backlog_never_blocks_another() {
    let mut rig =
        two_models(RouterSettings { max_queued: 4, ..RouterSettings::default() }, capped(2, 1));
    for _ in 0..10 {
        rig.admit(for_model("x"));
    }
    let (first, second) = (rig.admit(for_model("y")), rig.admit(for_model("y")));
    assert_eq!(rig.on(first), Some(B));
    rig.end(first, Outcome::Success);
    assert_eq!(rig.on(second), Some(B));
}

#[test]
fn a_model_whose_replicas_are_being_replaced_queues() {
    let mut rig = two_models(RouterSettings::default(), specs(2));
    rig.set_fleet(specs(1));
    let request = rig.admit(for_model("y"));
    rig.pass(10.0);
    rig.set_fleet(specs(2));
    rig.serves(B, &["y"]);
    rig.probe(B, ProbeResult::Ready);
    assert_eq!(rig.on(request), Some(B));
}

#[test]
fn a_request_queued_at_a_cold_start_learns_that_its_model_is_unknown() {
    let mut rig = Rig::unprobed(RouterSettings::default(), specs(1));
    let request = rig.admit(for_model("typo"));
    rig.serves(A, &["x"]);
    rig.probe(A, ProbeResult::Ready);
    rig.pass(0.1);
    assert!(matches!(rig.refusal(request), Some(Refusal::UnknownModel { .. })));
}

#[test]
fn a_replica_that_is_put_back_gets_nothing_until_its_models_are_known_again() {
    let mut rig = two_models(RouterSettings::default(), capped(2, 2));
    rig.admit(for_model("y"));
    rig.set_fleet(capped(1, 2));
    let waiting = [(); 3].map(|()| rig.admit(for_model("x")))[2];
    rig.set_fleet(capped(2, 2));
    assert!(rig.is_queued(waiting));
}

/// Where each of six requests for `model` goes, or nothing if they are refused.
fn takers(rig: &mut Rig, model: &str) -> Vec<usize> {
    let requests = [(); 6].map(|()| rig.admit(for_model(model)));
    let mut takers: Vec<_> = requests.iter().filter_map(|&request| rig.on(request)).collect();
    requests.into_iter().for_each(|request| rig.end(request, Outcome::Cancelled));
    takers.sort_unstable();
    takers.dedup();
    takers
}

#[test]
fn a_wildcard_takes_the_names_that_nobody_lists() {
    let mut rig = two_models(RouterSettings::default(), specs(2));
    rig.serves(B, &["y", ANY_MODEL]);
    assert_eq!(["x", "y", "other"].map(|model| takers(&mut rig, model)), [[A], [B], [B]]);
    assert_eq!(["x", "other"].map(|model| rig.router.takes_by_default(model)), [false, true]);
    rig.set_fleet(specs(2).split_off(1));
    let request = rig.admit(for_model("x"));
    assert!(rig.is_queued(request), "its own replica may come back");
}

#[test]
fn replicas_that_ignore_the_name_take_unknown_ones_unless_that_is_a_guess() {
    let mut rig = two_models(RouterSettings::default(), specs(3));
    rig.router.set_ignores_name(rig.ids[B], true, 0.0);
    assert_eq!(takers(&mut rig, "other"), [C], "it may be in the list that is not known yet");
    rig.serves(C, &["y"]);
    rig.router.set_ignores_name(rig.ids[C], true, 0.0);
    assert_eq!(takers(&mut rig, "other"), [B, C]);
    assert_eq!(takers(&mut rig, "x"), [A]);

    rig.serves(C, &["z"]);
    let request = rig.admit(for_model("other"));
    assert!(matches!(rig.refusal(request), Some(Refusal::UnknownModel { .. })));
    rig.set_fleet(specs(2));
    assert_eq!(takers(&mut rig, "other"), [B]);
    rig.serves(A, &["x", ANY_MODEL]);
    assert_eq!(takers(&mut rig, "other"), [A]);
}
