//! Whose fault a failure is taken to be, and what that does to an upstream.

use plimsoll_routing::*;

use crate::harness::*;

fn states(harness: &RouterHarness) -> Vec<UpstreamState> {
    (0..harness.ids.len()).map(|upstream| harness.status(upstream).state).collect()
}

/// Sends a request that fails with `fault` wherever `fails` says. Returns the upstreams tried, and
/// whether it was served.
fn run(
    harness: &mut RouterHarness,
    request: RoutingRequest,
    fault: Fault,
    fails: impl Fn(usize) -> bool,
) -> (usize, bool) {
    let request = harness.admit(request);
    for attempts in 1.. {
        harness.pass(0.3);
        match harness.on(request) {
            Some(upstream) if fails(upstream) => {
                harness.fail(request, fault);
                harness.probe(upstream, ProbeResult::Ready);
            }
            Some(_) => {
                harness.end(request, Outcome::Success);
                return (attempts, true);
            }
            None => {
                harness.end(request, Outcome::Cancelled);
                return (attempts - 1, false);
            }
        }
    }
    unreachable!()
}

#[test]
fn requests_that_fail_everywhere_eject_nobody() {
    for fault in [Fault::Error, Fault::Timeout, Fault::Disconnected] {
        for upstreams in [1, 2, 5] {
            let mut harness = RouterHarness::ready(upstreams);
            for _ in 0..100 {
                run(&mut harness, RoutingRequest::default(), fault, |_| true);
                assert_eq!(states(&harness), vec![UpstreamState::Ready; upstreams], "{fault:?}");
            }
        }
    }
}

#[test]
fn a_failing_upstream_loses_its_traffic_before_any_retry_has_been_answered() {
    let mut harness = RouterHarness::ready(2);
    let mut attempts = 0;
    for _ in 0..100 {
        let request = harness.send();
        if harness.on(request) == Some(A) {
            attempts += 1;
            harness.fail(request, Fault::Error);
        }
    }
    assert_eq!(
        (attempts, harness.counts(), harness.status(A).state),
        (3, vec![0, 100], UpstreamState::Suspect)
    );
    for request in harness.placed.clone() {
        harness.first_token(request);
    }
    assert_eq!(harness.status(A).state, UpstreamState::Ejected);
}

#[test]
fn several_failing_upstreams_do_not_use_up_a_requests_attempts() {
    let mut harness = RouterHarness::ready(6);
    harness.spread(6);
    // The sound ones are loaded, so the failing ones look best.
    for upstream in 4..6 {
        harness.send_to(upstream);
    }
    let answered = (0..100)
        .filter(|_| run(&mut harness, RoutingRequest::default(), Fault::Error, |it| it < 4).1);
    assert!(answered.count() >= 99);
    assert!((0..4).all(|upstream| harness.status(upstream).failures < 12));
}

/// Streams that break after their first token, either at once or when no continuation is found.
fn break_stream(harness: &mut RouterHarness, request: RequestId, seeks_continuation: bool) {
    harness.first_token(request);
    let failure = Failure::new(Fault::Disconnected, "reset");
    if seeks_continuation {
        harness.router.retry(request, failure, Some(resume_after(1)), harness.now);
        harness.end(request, Outcome::Cancelled);
    } else {
        harness.end(request, Outcome::Failed(failure));
    }
}

#[test]
fn an_upstream_that_alone_breaks_streams_loses_them_although_none_can_be_retried() {
    for (keys, state) in [(1, UpstreamState::Ready), (2, UpstreamState::Ejected)] {
        for seeks_continuation in [false, true] {
            let mut harness = RouterHarness::ready(2);
            let unlucky = harness.send_to(B);
            break_stream(&mut harness, unlucky, seeks_continuation);
            let mut broken = 0;
            for number in 0..100 {
                let request = harness.admit(for_key(number / 2 % keys));
                if harness.on(request) == Some(A) {
                    broken += 1;
                    break_stream(&mut harness, request, seeks_continuation);
                } else {
                    harness.end(request, Outcome::Success);
                }
            }
            assert_eq!((broken, harness.status(A).state), (5, state));
            assert!(harness.status(A).reason.contains("keep failing"));
        }
    }
}

#[test]
fn one_clients_broken_streams_move_no_other_clients_requests() {
    let mut harness = RouterHarness::ready(2);
    let long = harness.send_to(A);
    for _ in 0..20 {
        let request = harness.admit(for_key(7));
        break_stream(&mut harness, request, false);
    }
    harness.end(long, Outcome::Success);
    assert_eq!((states(&harness), harness.spread(10)), (vec![UpstreamState::Ready; 2], vec![5, 5]));
}

#[test]
fn failures_that_wait_for_a_full_upstream_keep_no_request_off_one_with_room() {
    let mut harness = RouterHarness::ready_with(RouterSettings::default(), capped(2, 1));
    harness.send_to(B);
    for _ in 0..3 {
        let bad = harness.send();
        harness.fail(bad, Fault::Error);
    }
    let good = harness.send();
    assert_eq!(harness.on(good), Some(A));
}

#[test]
fn a_request_is_no_suspect_for_upstreams_that_were_dead_when_it_came() {
    let mut harness = RouterHarness::ready(3);
    for dead in [A, B] {
        let earlier = harness.send_to(dead);
        harness
            .end(earlier, Outcome::Failed(Failure::new(Fault::Disconnected, "its engine stopped")));
    }
    harness.send_to(C);
    harness.pass(0.1);
    for _ in 0..6 {
        let request = harness.send();
        while let Some(A | B) = harness.on(request) {
            harness.fail(request, Fault::Disconnected);
        }
        assert_eq!(harness.on(request), Some(C));
    }
}

#[test]
fn one_odd_request_keeps_no_route_off_an_upstream() {
    let mut harness = RouterHarness::ready(2);
    for _ in 0..5 {
        for _ in 0..2 {
            run(&mut harness, RoutingRequest::default(), Fault::Unsupported, |upstream| {
                upstream == A
            });
        }
        assert_eq!(harness.spread(10), [5, 5]);
    }
}

#[test]
fn a_route_goes_to_the_upstreams_that_serve_it_and_others_go_anywhere() {
    let mut harness = RouterHarness::ready(12);
    (0..12).for_each(|it| harness.router.set_engine(harness.ids[it], Some(u8::from(it == 11))));
    let messages = || RoutingRequest { route: 1, ..RoutingRequest::default() };
    let runs: Vec<_> =
        (0..30).map(|_| run(&mut harness, messages(), Fault::Unsupported, |it| it < 11)).collect();
    assert!(runs.iter().all(|&(attempts, answered)| answered && attempts <= 4), "{runs:?}");
    assert_eq!(runs[29].0, 1);
    assert_eq!(harness.spread(24), [2; 12]);
    assert!(harness.status(A).reason.contains("Unsupported"));
}

#[test]
fn a_route_that_nobody_serves_changes_nothing() {
    let mut harness = RouterHarness::ready(8);
    (0..8).for_each(|upstream| harness.router.set_engine(harness.ids[upstream], Some(0)));
    for _ in 0..10 {
        assert_eq!(
            run(&mut harness, RoutingRequest::default(), Fault::Unsupported, |_| true),
            (3, false)
        );
    }
    assert_eq!(harness.spread(16), [2; 8]);
}

#[test]
fn a_request_that_waits_for_its_route_blocks_no_other() {
    let mut harness = RouterHarness::ready_with(RouterSettings::default(), capped(2, 1));
    let messages = || RoutingRequest { route: 1, ..RoutingRequest::default() };
    for _ in 0..6 {
        run(&mut harness, messages(), Fault::Unsupported, |upstream| upstream == A);
    }
    let [on_a, _on_b] = [A, B].map(|upstream| harness.send_to(upstream));
    let (waiting, chat) = (harness.admit(messages()), harness.send());
    harness.end(on_a, Outcome::Success);
    assert_eq!((harness.is_queued(waiting), harness.on(chat)), (true, Some(A)));
}
