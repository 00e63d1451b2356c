use plimsoll_routing::*;

use crate::harness::*;
use crate::taught::*;

#[test]
fn held_requests_go_least_work_first_as_the_replica_comes_free() {
    let (mut rig, first) = busy(100);
    let (large, small) = (rig.admit(prompt(&[(1, 80_000)])), rig.admit(prompt(&[(2, 8000)])));
    assert_eq!(rig.router.queued(), 2);
    rig.pass(1.15);
    assert_eq!(
        rig.placed,
        [first, small],
        "sent just before the first token, so that no step runs empty"
    );
    rig.first_token(first);
    rig.pass(0.2);
    rig.first_token(small);
    assert_eq!(rig.placed, [first, small, large]);
}

#[test]
fn requests_are_reordered_only_within_their_keys_share() {
    let (mut rig, first) = busy(100);
    let small: Vec<_> =
        (1..5).map(|id| rig.admit(RoutingRequest { key: 1, ..prompt(&[(id, 8000)]) })).collect();
    let large = rig.admit(RoutingRequest { key: 2, ..prompt(&[(9, 80_000)]) });
    for request in [first, small[0]] {
        rig.first_token(request);
    }
    assert_eq!(rig.placed, [first, small[0], large]);
}

#[test]
fn nothing_is_held_while_a_replica_is_idle() {
    let mut rig = unlearned(2, 100);
    teach(&mut rig, |replica| [1.0, 20.0][replica]);
    for id in 0..10 {
        rig.admit(prompt(&[(id, 40_000)]));
        assert!(rig.router.queued() == 0 || !rig.counts().contains(&0));
    }
}

#[test]
fn at_the_queues_size_limit_held_requests_are_sent_on() {
    let (mut rig, _) = busy(3);
    for id in 1..=10 {
        rig.admit(prompt(&[(id, 40_000)]));
    }
    assert_eq!((rig.router.in_flight(), rig.router.queued()), (8, 3));
}

#[test]
fn a_large_request_behind_endless_small_ones_is_sent_on_by_the_deadline() {
    let (mut rig, first) = busy(1000);
    let (large, mut prefilling) = (rig.admit(prompt(&[(1, 400_000)])), first);
    for id in 2..303 {
        let next = rig.admit(prompt(&[(id, 8000)]));
        rig.pass(0.2);
        rig.end(std::mem::replace(&mut prefilling, next), Outcome::Cancelled);
    }
    assert_eq!(rig.on(large), Some(A));
}

/// A decodes the request that is returned, and 80% of its 12,500 tokens of cache are in use.
fn with_cache_mostly_full() -> (Rig, RequestId) {
    let (mut rig, first) = busy(100);
    rig.pass(1.2);
    rig.first_token(first);
    let gauges = EngineGauges {
        kv_usage: Some(0.8),
        kv_tokens_total: Some(12_500),
        ..EngineGauges::default()
    };
    rig.router.gauges_polled(rig.router.begin_poll(rig.ids[A]), gauges, rig.now);
    (rig, first)
}

#[test]
fn a_request_waits_for_room_in_the_kv_cache() {
    let (mut rig, first) = with_cache_mostly_full();
    let (too_big, fits) = (rig.admit(prompt(&[(1, 20_000)])), rig.admit(prompt(&[(2, 2000)])));
    assert_eq!((rig.on(too_big), rig.on(fits)), (None, Some(A)));
    rig.first_token(fits);
    rig.end(first, Outcome::Success);
    assert_eq!(rig.on(too_big), Some(A));
}

#[test]
fn an_engines_limit_on_running_requests_is_found_and_dropped_if_false() {
    let mut rig = unlearned(1, 100);
    teach(&mut rig, |_| 1.0);
    for id in 0..4 {
        let request = rig.admit(prompt(&[(id, 400)]));
        rig.first_token(request);
    }
    let fifth = rig.admit(prompt(&[(5, 400)]));
    rig.pass(0.5);
    assert_eq!(rig.status(A).learned.unwrap().max_running, Some(4));
    rig.first_token(fifth);
    rig.pass(0.1);
    assert_eq!(rig.status(A).learned.unwrap().max_running, None);
}

#[test]
fn a_request_placed_past_an_overfull_queue_is_not_also_refused() {
    let mut rig = unlearned(2, 1);
    rig.serves(A, &["x"]);
    rig.serves(B, &["y"]);
    let stranded: Vec<_> = (0..3).map(|_| rig.admit(for_model("x"))).collect();
    rig.probe(A, ProbeResult::Unreachable("refused".into()));
    stranded.iter().for_each(|&request| rig.fail(request, Fault::Connect));
    let request = rig.admit(RoutingRequest { model: Some("y".into()), ..prompt(&[(1, 400)]) });
    assert_eq!((rig.on(request), rig.router.queued()), (Some(B), 3));
    rig.end(request, Outcome::Success);
    assert_eq!(rig.counts(), [0, 0]);
}

#[test]
fn a_large_request_is_not_overtaken_until_it_is_refused_where_a_cap_binds() {
    let (mut rig, mut running) = busy(100);
    rig.set_fleet(capped(1, 1));
    let large = rig.admit(prompt(&[(1, 40_000)]));
    for id in 2..302 {
        let next = rig.admit(prompt(&[(id, 400)]));
        rig.pass(0.2);
        rig.end(std::mem::replace(&mut running, next), Outcome::Cancelled);
        if !rig.is_queued(large) {
            break;
        }
    }
    assert_eq!(rig.on(large), Some(A));
}

#[test]
fn a_full_queue_turns_away_the_newest_and_not_the_largest() {
    let (mut rig, _) = busy(1);
    rig.set_fleet(capped(1, 1));
    let (large, small) = (rig.admit(prompt(&[(1, 40_000)])), rig.admit(prompt(&[(2, 400)])));
    assert!(rig.is_queued(large) && rig.refusal(small).is_some());
}

#[test]
fn a_prompt_larger_than_the_whole_cache_does_not_wait_for_room() {
    let (mut rig, _) = with_cache_mostly_full();
    let request = rig.admit(prompt(&[(1, 200_000)]));
    assert_eq!(rig.on(request), Some(A));
}

#[test]
fn others_who_keep_an_engine_full_do_not_shut_us_out() {
    let mut rig = unlearned(1, 100);
    teach(&mut rig, |_| 1.0);
    for _ in 0..3 {
        rig.report(A, 37);
        let gauges =
            EngineGauges { running: Some(32), waiting: Some(5), ..EngineGauges::default() };
        rig.router.gauges_polled(rig.router.begin_poll(rig.ids[A]), gauges, rig.now);
        rig.pass(0.25);
    }
    assert_eq!(rig.status(A).learned.unwrap().max_running, Some(32));
    for id in 0..20 {
        rig.admit(prompt(&[(id, 40)]));
    }
    assert_eq!(rig.counts(), [5], "as many of ours wait in the engine as of theirs");
}
