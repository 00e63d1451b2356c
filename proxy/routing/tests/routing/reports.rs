use plimsoll_protocol::LoadReport;
use plimsoll_routing::*;

use crate::harness::*;

fn load(server_load: i64) -> LoadReport {
    LoadReport { server_load, ..LoadReport::default() }
}

#[test]
fn others_work_is_added_and_ours_is_never_counted_twice() {
    let mut rig = Rig::ready(2);
    rig.report(A, 20);
    rig.report(B, 0);
    rig.hold(20);
    assert_eq!(rig.counts(), [0, 20]);
    rig.report(B, 20);
    rig.hold(10);
    assert_eq!(rig.counts(), [5, 25]);
}

#[test]
fn every_request_that_overlapped_the_poll_is_ours() {
    let mut rig = Rig::ready(1);
    let before = rig.hold(3);
    let poll = rig.router.begin_poll(rig.ids[A]);
    let during = rig.hold(2);
    before.into_iter().chain(during).for_each(|request| rig.end(request, Outcome::Success));
    rig.router.load_polled(poll, Ok(load(6)), 0.0);
    assert_eq!((rig.status(A).others, rig.status(A).reported_load), (1.0, Some(6)));
}

#[test]
fn a_pushed_report_names_our_share() {
    let mut rig = Rig::ready(1);
    rig.hold(5);
    rig.router.load_pushed(rig.ids[A], LoadReport { own_load: Some(2), ..load(9) }, 0.0);
    assert_eq!(rig.status(A).others, 7.0);
}

#[test]
fn a_replica_with_no_usable_report_carries_the_mean() {
    for report in [Ok(load(-3)), Err("/load answered 404".to_owned())] {
        let mut rig = Rig::ready(3);
        rig.router.load_polled(rig.router.begin_poll(rig.ids[A]), report, 0.0);
        rig.report(B, 10);
        rig.report(C, 30);
        rig.hold(60);
        assert_eq!(rig.counts(), [20, 30, 10]);
        assert_eq!(rig.status(A).reported_load, None);
        assert!(rig.status(A).report_note.unwrap().contains("--enable-server-load-tracking"));
    }
}

#[test]
fn a_stale_report_expires() {
    let mut rig = Rig::ready(2);
    rig.report(A, 20);
    rig.pass(4.0);
    rig.report(B, 0);
    assert_eq!(rig.spread(10), [5, 5]);
    assert!(rig.status(A).report_note.unwrap().contains("too old"));
}

#[test]
fn a_report_that_keeps_falling_below_our_count_is_unused_until_it_mends() {
    // Always 0, and one of four API processes.
    for divisor in [i64::MAX, 4] {
        let mut rig = Rig::ready(2);
        let held = rig.hold(16);
        rig.report(B, 20 + 8);
        (0..3).for_each(|_| rig.report(A, 8 / divisor));
        held.into_iter().for_each(|request| rig.end(request, Outcome::Success));
        (0..10).for_each(|_| rig.report(A, 0));
        assert!(rig.status(A).report_note.unwrap().contains("--enable-server-load-tracking"));
        rig.hold(20);
        assert_eq!(rig.counts(), [10, 10]);
        (0..3).for_each(|_| rig.report(A, 10));
        assert_eq!(rig.status(A).reported_load, Some(10));
    }
}

#[test]
fn the_engines_gauges_replace_a_leaked_count() {
    let mut rig = Rig::ready(2);
    rig.report(A, 400);
    rig.report(B, 0);
    assert_eq!(rig.spread(10), [0, 10]);
    (0..3).for_each(|_| rig.gauge(A, 0, 0.0));
    assert_eq!(rig.spread(100), [50, 50]);
    assert!(rig.status(A).report_note.unwrap().contains("leaked"));
    rig.gauge(A, 7, 1.0);
    assert_eq!(rig.status(A).others, 7.0);
}

#[test]
fn a_small_leak_is_found_under_load_too() {
    let mut rig = Rig::ready(1);
    rig.hold(100);
    for _ in 0..12 {
        rig.report(A, 110);
        rig.gauge(A, 100, 0.0);
    }
    assert_eq!(rig.status(A).others, 0.0);
}

#[test]
fn a_true_report_survives_the_gauges() {
    let mut rig = Rig::ready(1);
    for step in 0..100 {
        rig.report(A, 20);
        rig.gauge(A, 19 + step % 3, 0.0);
        assert_eq!(rig.status(A).reported_load, Some(20));
    }
}

#[test]
fn a_replica_whose_report_misses_others_work_is_not_taken_for_idle() {
    let mut rig = Rig::ready(2);
    rig.report(A, 0);
    rig.report(B, 5);
    (0..3).for_each(|_| rig.gauge(A, 20, 0.0));
    assert_eq!(rig.spread(10), [0, 10]);
}

#[test]
fn proxies_that_fill_the_same_replicas_are_allowed_for() {
    let burst_after = |others_per_request: i64| {
        let mut rig = Rig::ready(2);
        for _ in 0..10 {
            (A..=B).for_each(|replica| rig.report(replica, 0));
            let held = rig.hold(20);
            (A..=B).for_each(|replica| rig.report(replica, 10 + 10 * others_per_request));
            held.into_iter().for_each(|request| rig.end(request, Outcome::Success));
        }
        rig.report(A, 40);
        rig.report(B, 0);
        rig.hold(30);
        rig.counts()[B]
    };
    assert_eq!(burst_after(0), 30);
    assert!((19..=21).contains(&burst_after(3)), "each of four makes up a quarter of the gap");
}

#[test]
fn an_absurd_report_overflows_nothing() {
    let mut rig = Rig::ready(2);
    rig.report(A, i64::MAX);
    rig.report(B, 0);
    assert_eq!(rig.spread(4), [0, 4]);
}

#[test]
fn the_sequences_that_a_replica_reports_count_as_load_but_not_as_others_work() {
    let mut rig = Rig::ready(2);
    let push = |rig: &mut Rig, requests, extra| {
        let own_load = Some(requests as u64);
        let report = LoadReport { own_load, extra_sequences: Some(extra), ..load(requests) };
        rig.router.load_pushed(rig.ids[A], report, rig.now);
    };
    push(&mut rig, 0, 0);
    let large = rig.send_to(A);
    push(&mut rig, 1, 127);
    (0..3).for_each(|_| rig.gauge(A, 128, 0.0));
    rig.hold(10);
    assert_eq!(rig.counts(), [1, 10]);
    assert_eq!((rig.status(A).others, rig.status(A).report_note), (0.0, None));
    rig.end(large, Outcome::Success);
    push(&mut rig, 0, 0);
    rig.hold(10);
    assert_eq!(rig.counts(), [10, 10]);
}

#[test]
fn sequences_that_only_the_gauges_show_count_until_their_request_ends() {
    let mut rig = Rig::ready(2);
    rig.report(A, 0);
    let large = rig.send_to(A);
    for _ in 0..5 {
        rig.report(A, 1);
        rig.gauge(A, 128, 0.0);
        rig.report(A, 1);
        let small = rig.hold(10);
        assert_eq!(rig.counts(), [1, 10]);
        assert_eq!((rig.status(A).others, rig.status(A).report_note), (0.0, None));
        small.into_iter().for_each(|request| rig.end(request, Outcome::Success));
    }
    rig.end(large, Outcome::Success);
    assert_eq!(rig.spread(10), [5, 5]);
}

#[test]
fn requests_that_arrive_between_a_report_and_the_gauges_are_not_taken_for_sequences() {
    let mut rig = Rig::ready(2);
    rig.report(B, 0);
    rig.report(A, 2);
    rig.gauge(A, 20, 0.0);
    rig.report(A, 20);
    rig.hold(40);
    assert_eq!(rig.counts(), [10, 30]);
}

#[test]
fn a_burst_of_equal_batches_is_spread_before_any_is_reported() {
    let mut rig = Rig::ready(2);
    let push = |rig: &mut Rig, batches: u64| {
        let (own_load, extra_sequences) = (Some(batches), Some(99 * batches));
        let report = LoadReport { own_load, extra_sequences, ..load(batches as i64) };
        rig.router.load_pushed(rig.ids[A], report, rig.now);
    };
    for _ in 0..100 {
        let batch = rig.send_to(A);
        push(&mut rig, 1);
        rig.end(batch, Outcome::Success);
        push(&mut rig, 0);
    }
    rig.send_to(A);
    push(&mut rig, 1);
    rig.hold(16);
    assert_eq!(rig.counts(), [8, 9]);
}
