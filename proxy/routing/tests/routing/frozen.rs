//! Telling a frozen upstream from a slow one, and moving its requests.

use plimsoll_routing::*;

use crate::harness::*;

fn watch(
    harness: &mut RouterHarness,
    seconds: u32,
    mut each_second: impl FnMut(&mut RouterHarness, u32),
) {
    for second in 0..seconds {
        each_second(harness, second);
        harness.pass(1.0);
    }
}

#[test]
fn a_frozen_upstream_is_ejected_and_its_requests_move() {
    for mid_stream in [false, true] {
        let mut harness = RouterHarness::ready(2);
        let request = harness.send_to(A);
        if mid_stream {
            harness.first_token(request);
        }
        watch(&mut harness, 23, |harness, _| harness.gauge(A, u32::from(mid_stream), 500.0));
        assert_eq!(harness.decided[&request], Decision::Evict);
        assert!(harness.status(A).reason.contains("frozen"));
        harness.fail(request, Fault::Frozen);
        assert_eq!(harness.on(request), Some(B));
    }
}

#[test]
fn a_stopped_process_is_frozen_too() {
    let mut harness = RouterHarness::ready(2);
    let request = harness.send_to(A);
    harness.stall(A);
    harness.pass(21.0);
    assert_eq!(harness.decided[&request], Decision::Evict);
}

#[test]
fn slow_is_not_frozen() {
    let signs: [fn(&mut RouterHarness, u32); 3] = [
        |_, _| {},
        |harness, second| harness.gauge(A, 1, f64::from(second / 10)),
        |harness, _| {
            harness.gauge(A, 1, 0.0);
            harness.router.progressed(harness.ids[A]);
        },
    ];
    for sign in signs {
        let mut harness = RouterHarness::ready(2);
        let request = harness.send_to(A);
        watch(&mut harness, 1200, sign);
        assert_eq!((harness.on(request), harness.status(A).state), (Some(A), UpstreamState::Ready));
    }
}

#[test]
fn a_client_that_reads_slowly_does_not_make_an_idle_upstream_frozen() {
    let mut harness = RouterHarness::ready(2);
    let request = harness.send_to(A);
    harness.first_token(request);
    watch(&mut harness, 60, |harness, _| harness.gauge(A, 0, 500.0));
    assert_eq!((harness.on(request), harness.status(A).state), (Some(A), UpstreamState::Ready));
}

#[test]
fn the_only_upstream_is_unready_while_frozen_and_its_requests_fail_a_period_later() {
    let signs: [fn(&mut RouterHarness, u32); 2] =
        [|harness, _| harness.gauge(A, 1, 500.0), |harness, _| harness.stall(A)];
    for sign in signs {
        let mut harness = RouterHarness::ready(1);
        harness.router.set_engine(harness.ids[A], Some(1));
        let request = harness.send();
        watch(&mut harness, 25, sign);
        assert_eq!((harness.on(request), harness.router.is_ready(harness.now)), (Some(A), false));
        watch(&mut harness, 20, sign);
        assert_eq!(harness.decided[&request], Decision::Evict);
        harness.fail(request, Fault::Frozen);
        assert_eq!(harness.refusal(request), Some(&Refusal::RetriesExhausted));
        harness.end(request, Outcome::Cancelled);
        watch(&mut harness, 100, sign);
        assert!(!harness.router.is_ready(harness.now));
        harness.probe(A, ProbeResult::Ready);
        harness.gauge(A, 0, 501.0);
        assert!(harness.router.is_ready(harness.now));
    }
}

#[test]
fn the_only_upstream_is_not_frozen_if_it_has_answered_while_its_probes_stall() {
    let mut harness = RouterHarness::ready(1);
    harness.router.set_engine(harness.ids[A], Some(1));
    harness.stall(A);
    harness.spread(1);
    let request = harness.send();
    watch(&mut harness, 200, |harness, _| harness.stall(A));
    assert_eq!((harness.on(request), harness.router.is_ready(harness.now)), (Some(A), true));
}

#[test]
fn a_large_prompt_explains_a_silence_unless_the_upstream_has_shown_itself_fast() {
    let prompt = |harness: &mut RouterHarness, body_bytes| {
        harness.admit(RoutingRequest {
            pin: Some(harness.ids[A]),
            body_bytes,
            ..RoutingRequest::default()
        })
    };
    // Each case gives the upstream's earlier request, in bytes and seconds, and when it is then
    // taken for frozen.
    for (before, frozen_at) in [(None, 150), (Some((200, 2)), 150), (Some((6000, 1)), 20)] {
        let mut harness = RouterHarness::ready(2);
        if let Some((bytes, seconds)) = before {
            let request = prompt(&mut harness, bytes);
            watch(&mut harness, seconds, |harness, _| harness.gauge(A, 1, 500.0));
            harness.end(request, Outcome::Success);
        }
        let request = prompt(&mut harness, 6000);
        watch(&mut harness, frozen_at - 1, |harness, _| harness.gauge(A, 1, 500.0));
        assert_eq!((harness.on(request), harness.status(A).state), (Some(A), UpstreamState::Ready));
        watch(&mut harness, 4, |harness, _| harness.gauge(A, 1, 500.0));
        assert_eq!(harness.decided[&request], Decision::Evict);
    }
}

#[test]
fn a_paused_client_neither_freezes_nor_ejects_its_upstream() {
    let mut harness = RouterHarness::ready(2);
    let paused: Vec<_> = (0..5).map(|_| harness.send_to(A)).collect();
    for &request in &paused {
        harness.first_token(request);
        harness.router.set_paused(request, true);
    }
    watch(&mut harness, 58, |harness, _| harness.gauge(A, 5, 500.0));
    for request in paused {
        assert_eq!(harness.on(request), Some(A));
        harness.router.set_paused(request, false);
        harness.fail(request, Fault::Disconnected);
        harness.end(request, Outcome::Success);
    }
    assert_eq!(harness.status(A).state, UpstreamState::Ready);
}

#[test]
fn silent_requests_leave_an_upstream_that_has_closed_its_port() {
    for (probe, moves_whole_answers) in [
        (ProbeResult::Unreachable("refused".into()), true),
        (ProbeResult::Withheld("leaving".into()), false),
    ] {
        let mut harness = RouterHarness::ready(2);
        let [stream, whole] = [(); 2].map(|()| harness.send_to(A));
        harness.first_token(stream);
        harness.probe(A, probe);
        watch(&mut harness, 60, |harness, _| harness.router.progressed(harness.ids[A]));
        assert_eq!(
            [harness.on(stream), harness.on(whole)],
            [Some(A); 2],
            "it is still finishing them"
        );
        harness.pass(20.0);
        assert_eq!(harness.decided[&stream], Decision::Evict);
        assert_eq!(harness.decided[&whole] == Decision::Evict, moves_whole_answers);
    }
}

#[test]
fn a_response_left_on_the_only_upstream_moves_when_that_restarts() {
    let mut harness = RouterHarness::ready(1);
    let (request, stream) = (
        harness.send(),
        harness.admit(RoutingRequest { streamed: true, ..RoutingRequest::default() }),
    );
    harness.probe(A, ProbeResult::Unreachable("refused".into()));
    harness.pass(100.0);
    assert_eq!(harness.decided[&stream], Decision::Evict);
    assert_eq!(harness.on(request), Some(A));
    harness.probe(A, ProbeResult::Ready);
    harness.pass(0.1);
    assert_eq!(harness.decided[&request], Decision::Evict);
    harness.fail(request, Fault::Frozen);
    assert_eq!(harness.on(request), Some(A));
}

#[test]
fn an_upstream_that_only_answers_client_errors_is_not_frozen() {
    for at_once in [1, 3] {
        let mut harness = RouterHarness::ready(2);
        let mut open: Vec<_> = (0..at_once).map(|_| harness.send_to(A)).collect();
        for _ in 0..600 {
            harness.gauge(A, 0, 500.0);
            harness.pass(0.1);
            harness.end(open.remove(0), Outcome::Rejected);
            open.push(harness.send_to(A));
            assert_eq!(harness.status(A).state, UpstreamState::Ready);
        }
    }
}

#[test]
fn a_few_client_errors_do_not_hide_a_frozen_engine() {
    let mut harness = RouterHarness::ready(2);
    let stuck = harness.send_to(A);
    watch(&mut harness, 23, |harness, _| {
        harness.gauge(A, 1, 500.0);
        let invalid = harness.send_to(A);
        harness.pass(0.01);
        harness.end(invalid, Outcome::Rejected);
    });
    assert_eq!(harness.decided[&stuck], Decision::Evict);
}
