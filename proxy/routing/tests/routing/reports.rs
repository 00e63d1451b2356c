//! Estimating others' load from reports and gauges.

use plimsoll_protocol::LoadReport;
use plimsoll_routing::*;

use crate::harness::*;

fn load(server_load: i64) -> LoadReport {
    LoadReport { server_load, ..LoadReport::default() }
}

#[test]
fn others_work_is_added_and_ours_is_never_counted_twice() {
    let mut harness = RouterHarness::ready(2);
    harness.report(A, 20);
    harness.report(B, 0);
    harness.send_many(20);
    assert_eq!(harness.counts(), [0, 20]);
    harness.report(B, 20);
    harness.send_many(10);
    assert_eq!(harness.counts(), [5, 25]);
}

#[test]
fn every_request_that_overlapped_the_poll_is_ours() {
    let mut harness = RouterHarness::ready(1);
    let before = harness.send_many(3);
    let poll = harness.router.begin_poll(harness.ids[A]);
    let during = harness.send_many(2);
    before.into_iter().chain(during).for_each(|request| harness.end(request, Outcome::Success));
    harness.router.load_polled(poll, Ok(load(6)), 0.0);
    assert_eq!((harness.status(A).others, harness.status(A).reported_load), (1.0, Some(6)));
}

#[test]
fn a_pushed_report_names_our_share() {
    let mut harness = RouterHarness::ready(1);
    harness.send_many(5);
    harness.router.load_pushed(harness.ids[A], LoadReport { own_load: Some(2), ..load(9) }, 0.0);
    assert_eq!(harness.status(A).others, 7.0);
}

#[test]
fn an_upstream_with_no_usable_report_carries_the_mean() {
    for report in [Ok(load(-3)), Err("/load answered 404".to_owned())] {
        let mut harness = RouterHarness::ready(3);
        harness.router.load_polled(harness.router.begin_poll(harness.ids[A]), report, 0.0);
        harness.report(B, 10);
        harness.report(C, 30);
        harness.send_many(60);
        assert_eq!(harness.counts(), [20, 30, 10]);
        assert_eq!(harness.status(A).reported_load, None);
        assert!(harness.status(A).report_note.unwrap().contains("--enable-server-load-tracking"));
    }
}

#[test]
fn a_stale_report_expires() {
    let mut harness = RouterHarness::ready(2);
    harness.report(A, 20);
    harness.pass(4.0);
    harness.report(B, 0);
    assert_eq!(harness.spread(10), [5, 5]);
    assert!(harness.status(A).report_note.unwrap().contains("too old"));
}

#[test]
fn a_report_that_keeps_falling_below_our_count_is_unused_until_it_mends() {
    // The two cases are a report that is always 0, and one from one of four API processes.
    for divisor in [i64::MAX, 4] {
        let mut harness = RouterHarness::ready(2);
        let held = harness.send_many(16);
        harness.report(B, 20 + 8);
        (0..3).for_each(|_| harness.report(A, 8 / divisor));
        held.into_iter().for_each(|request| harness.end(request, Outcome::Success));
        (0..10).for_each(|_| harness.report(A, 0));
        assert!(harness.status(A).report_note.unwrap().contains("--enable-server-load-tracking"));
        harness.send_many(20);
        assert_eq!(harness.counts(), [10, 10]);
        (0..3).for_each(|_| harness.report(A, 10));
        assert_eq!(harness.status(A).reported_load, Some(10));
    }
}

#[test]
fn the_engines_gauges_replace_a_leaked_count() {
    let mut harness = RouterHarness::ready(2);
    harness.report(A, 400);
    harness.report(B, 0);
    assert_eq!(harness.spread(10), [0, 10]);
    (0..3).for_each(|_| harness.gauge(A, 0, 0.0));
    assert_eq!(harness.spread(100), [50, 50]);
    assert!(harness.status(A).report_note.unwrap().contains("leaked"));
    harness.gauge(A, 7, 1.0);
    assert_eq!(harness.status(A).others, 7.0);
}

#[test]
fn a_small_leak_is_found_under_load_too() {
    let mut harness = RouterHarness::ready(1);
    harness.send_many(100);
    for _ in 0..12 {
        harness.report(A, 110);
        harness.gauge(A, 100, 0.0);
    }
    assert_eq!(harness.status(A).others, 0.0);
}

#[test]
fn a_true_report_survives_the_gauges() {
    let mut harness = RouterHarness::ready(1);
    for step in 0..100 {
        harness.report(A, 20);
        harness.gauge(A, 19 + step % 3, 0.0);
        assert_eq!(harness.status(A).reported_load, Some(20));
    }
}

#[test]
fn an_upstream_whose_report_misses_others_work_is_not_taken_for_idle() {
    let mut harness = RouterHarness::ready(2);
    harness.report(A, 0);
    harness.report(B, 5);
    (0..3).for_each(|_| harness.gauge(A, 20, 0.0));
    assert_eq!(harness.spread(10), [0, 10]);
}

#[test]
fn proxies_that_fill_the_same_upstreams_are_allowed_for() {
    let burst_after = |others_per_request: i64| {
        let mut harness = RouterHarness::ready(2);
        for _ in 0..10 {
            (A..=B).for_each(|upstream| harness.report(upstream, 0));
            let held = harness.send_many(20);
            (A..=B).for_each(|upstream| harness.report(upstream, 10 + 10 * others_per_request));
            held.into_iter().for_each(|request| harness.end(request, Outcome::Success));
        }
        harness.report(A, 40);
        harness.report(B, 0);
        harness.send_many(30);
        harness.counts()[B]
    };
    assert_eq!(burst_after(0), 30);
    assert!((19..=21).contains(&burst_after(3)), "each of four makes up a quarter of the gap");
}

#[test]
fn an_absurd_report_overflows_nothing() {
    let mut harness = RouterHarness::ready(2);
    harness.report(A, i64::MAX);
    harness.report(B, 0);
    assert_eq!(harness.spread(4), [0, 4]);
}

#[test]
fn the_sequences_that_an_upstream_reports_count_as_load_but_not_as_others_work() {
    let mut harness = RouterHarness::ready(2);
    let push = |harness: &mut RouterHarness, requests, extra| {
        let own_load = Some(requests as u64);
        let report = LoadReport { own_load, extra_sequences: Some(extra), ..load(requests) };
        harness.router.load_pushed(harness.ids[A], report, harness.now);
    };
    push(&mut harness, 0, 0);
    let large = harness.send_to(A);
    push(&mut harness, 1, 127);
    (0..3).for_each(|_| harness.gauge(A, 128, 0.0));
    harness.send_many(10);
    assert_eq!(harness.counts(), [1, 10]);
    assert_eq!((harness.status(A).others, harness.status(A).report_note), (0.0, None));
    harness.end(large, Outcome::Success);
    push(&mut harness, 0, 0);
    harness.send_many(10);
    assert_eq!(harness.counts(), [10, 10]);
}

#[test]
fn sequences_that_only_the_gauges_show_count_until_their_request_ends() {
    let mut harness = RouterHarness::ready(2);
    harness.report(A, 0);
    let large = harness.send_to(A);
    for _ in 0..5 {
        harness.report(A, 1);
        harness.gauge(A, 128, 0.0);
        harness.report(A, 1);
        let small = harness.send_many(10);
        assert_eq!(harness.counts(), [1, 10]);
        assert_eq!((harness.status(A).others, harness.status(A).report_note), (0.0, None));
        small.into_iter().for_each(|request| harness.end(request, Outcome::Success));
    }
    harness.end(large, Outcome::Success);
    assert_eq!(harness.spread(10), [5, 5]);
}

#[test]
fn requests_that_arrive_between_a_report_and_the_gauges_are_not_taken_for_sequences() {
    let mut harness = RouterHarness::ready(2);
    harness.report(B, 0);
    harness.report(A, 2);
    harness.gauge(A, 20, 0.0);
    harness.report(A, 20);
    harness.send_many(40);
    assert_eq!(harness.counts(), [10, 30]);
}

#[test]
fn a_burst_of_equal_batches_is_spread_before_any_is_reported() {
    let mut harness = RouterHarness::ready(2);
    let push = |harness: &mut RouterHarness, batches: u64| {
        let (own_load, extra_sequences) = (Some(batches), Some(99 * batches));
        let report = LoadReport { own_load, extra_sequences, ..load(batches as i64) };
        harness.router.load_pushed(harness.ids[A], report, harness.now);
    };
    for _ in 0..100 {
        let batch = harness.send_to(A);
        push(&mut harness, 1);
        harness.end(batch, Outcome::Success);
        push(&mut harness, 0);
    }
    harness.send_to(A);
    push(&mut harness, 1);
    harness.send_many(16);
    assert_eq!(harness.counts(), [8, 9]);
}
