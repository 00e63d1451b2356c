//! Moving requests off an upstream that is still alive.

use plimsoll_routing::*;

use crate::harness::*;
use crate::prompts::*;

impl RouterHarness {
    fn drain(&mut self, upstream: usize, drain: Option<DrainMode>) {
        self.router.set_drain(self.ids[upstream], drain, self.now);
        self.collect();
    }

    /// The requests that have been told to move since the last call.
    fn told(&mut self) -> Vec<RequestId> {
        self.collect();
        std::mem::take(&mut self.told_to_move)
    }

    fn stream_to(&mut self, upstream: usize) -> RequestId {
        let pin = Some(self.ids[upstream]);
        self.admit(RoutingRequest { pin, streamed: true, ..RoutingRequest::default() })
    }

    fn try_move(&mut self, request: RequestId) -> Option<RequestId> {
        let moved = self.router.try_move(request, Some(resume_after(1)), self.now);
        self.collect();
        moved
    }

    fn abandon(&mut self, request: RequestId, moved: RequestId, fault: Fault) {
        let failure = Failure::new(fault, "injected");
        let outcome = self.router.move_failed(request, moved, failure, self.now);
        self.end(moved, outcome);
    }
}

/// One stream on A, which is being emptied and has told it so.
fn emptying(fleet: Vec<UpstreamSpec>) -> (RouterHarness, RequestId) {
    let mut harness = RouterHarness::ready_with(RouterSettings::default(), fleet);
    let stream = harness.send_to(A);
    harness.first_token(stream);
    harness.drain(A, Some(DrainMode::Move));
    assert_eq!(harness.told(), [stream]);
    (harness, stream)
}

#[test]
fn hundreds_of_moves_spread_over_the_others_and_blame_nobody() {
    for &policy in PolicyKind::ALL {
        let mut harness = RouterHarness::ready_with(
            RouterSettings { policy, ..RouterSettings::default() },
            specs(4),
        );
        train(&mut harness, |_| 1.0);
        (1..4).for_each(|other| harness.drain(other, Some(DrainMode::Finish)));
        for id in 0..300 {
            let stream = harness.admit(prompt(&[(0, 4000), (id, 400)]));
            harness.pass(0.2);
            harness.first_token(stream);
        }
        (1..4).for_each(|other| harness.drain(other, None));
        harness.drain(A, Some(DrainMode::Move));
        for stream in harness.told() {
            harness.try_move(stream).unwrap();
            harness.end(stream, Outcome::Moved);
        }
        let counts = harness.counts();
        assert!(
            counts[A] == 0 && counts[1..].iter().all(|it| (90..=110).contains(it)),
            "{policy:?}: {counts:?}"
        );
        assert_eq!(harness.status(A).failures, 0);
    }
}

#[test]
fn with_nowhere_to_go_a_request_stays_and_is_told_when_there_is_room() {
    let (mut harness, stream) = emptying(capped(3, 1));
    let on_b = harness.send_to(B);
    harness.stall(C);
    assert_eq!(harness.try_move(stream), None);
    harness.pass(5.0);
    assert_eq!((harness.told(), harness.counts()), (vec![], vec![1, 1, 0]));

    harness.end(on_b, Outcome::Success);
    harness.pass(5.0);
    assert_eq!(harness.told(), [stream]);
    harness.try_move(stream).unwrap();
    assert_eq!(harness.counts(), [1, 1, 0]);
}

#[test]
fn resuming_the_upstream_ends_the_moves() {
    let (mut harness, stream) = emptying(specs(2));
    harness.drain(B, Some(DrainMode::Finish));
    assert_eq!(harness.try_move(stream), None);
    [A, B].into_iter().for_each(|upstream| harness.drain(upstream, None));
    harness.pass(1.0);
    assert_eq!((harness.told(), harness.try_move(stream)), (vec![], None));
}

#[test]
fn refused_moves_are_few_and_leave_the_request_where_it_is() {
    for (upstreams, fault, tries) in [
        (6, Fault::Unfit, 5),
        (6, Fault::Disconnected, 3),
        (2, Fault::Timeout, 3),
        (2, Fault::Busy, 7),
    ] {
        let (mut harness, stream) = emptying(specs(upstreams));
        let (mut refused, mut is_told) = (0, true);
        while harness.now < 60.0 {
            if is_told && let Some(moved) = harness.try_move(stream) {
                harness.abandon(stream, moved, fault);
                refused += 1;
            }
            harness.pass(0.05);
            is_told = !harness.told().is_empty();
        }
        assert_eq!(
            (refused, harness.router.in_flight(), harness.on(stream)),
            (tries, 1, Some(A)),
            "{fault:?}"
        );
        assert!((0..upstreams).all(|upstream| harness.status(upstream).failures == 0));
    }
}

#[test]
fn slow_failures_end_the_tries_until_the_next_drain() {
    let (mut harness, stream) = emptying(specs(4));
    let moved = harness.try_move(stream).unwrap();
    harness.pass(15.0);
    harness.abandon(stream, moved, Fault::Timeout);
    harness.pass(5.0);
    assert_eq!((harness.told(), harness.try_move(stream)), (vec![], None));
    [None, Some(DrainMode::Move)].into_iter().for_each(|drain| harness.drain(A, drain));
    assert!(harness.try_move(stream).is_some());
}

#[test]
fn a_stream_that_would_take_long_to_replay_stays() {
    for (age, is_replay, moves) in [(10.0, true, true), (60.0, true, false), (60.0, false, true)] {
        let (mut harness, stream) = emptying(specs(2));
        let spec = ContinuationSpec { is_replay, ..resume_after(100) };
        assert_eq!(harness.router.try_move(stream, Some(spec), age).is_some(), moves);
    }
}

#[test]
fn a_follow_up_goes_to_its_emptied_holder_and_moves_only_as_a_stream() {
    let (mut harness, _) = emptying(specs(2));
    let follow_up = harness.send_to(A);
    assert_eq!((harness.on(follow_up), harness.told()), (Some(A), vec![follow_up]));
    assert_eq!(harness.router.try_move(follow_up, None, harness.now), None);
    harness.pass(1.0);
    assert_eq!(harness.told(), []);
    harness.first_token(follow_up);
    harness.pass(0.1);
    assert_eq!(harness.told(), [follow_up]);
    assert!(harness.try_move(follow_up).is_some());
}

#[test]
fn one_streams_news_of_a_shutdown_moves_every_stream_and_stops_new_requests() {
    for is_removed in [false, true] {
        let mut harness = RouterHarness::ready(2);
        let requests = [A, A, B].map(|upstream| harness.stream_to(upstream));
        harness.send_to(A);
        if is_removed {
            harness.set_fleet(specs(2).split_off(1));
        }
        requests[..2].iter().for_each(|&it| harness.router.stopping_under(it, 0.0));
        assert_eq!(harness.told(), requests[..2]);
        assert_eq!(harness.spread(10).last(), Some(&10));
        assert!(harness.try_move(requests[1]).is_some());
    }
}

#[test]
fn late_news_of_a_shutdown_leaves_the_next_process_alone() {
    let mut harness = RouterHarness::ready(2);
    let old = harness.stream_to(A);
    harness.probe(A, ProbeResult::Unreachable("refused".into()));
    harness.probe(A, ProbeResult::Ready);
    harness.stream_to(A);
    harness.router.stopping_under(old, 0.0);
    assert_eq!((harness.told(), harness.status(A).state), (vec![old], UpstreamState::Ready));
}

#[test]
fn a_moved_request_is_retried_from_its_new_upstream_with_every_attempt() {
    let mut harness = RouterHarness::ready(5);
    let request = harness.send();
    harness.drain(harness.on(request).unwrap(), Some(DrainMode::Move));
    let moved = harness.router.try_move(request, None, 0.0).unwrap();
    harness.end(request, Outcome::Moved);
    for _ in 0..3 {
        assert!(harness.on(moved).is_some());
        harness.fail(moved, Fault::Error);
    }
    assert_eq!(harness.refusal(moved), Some(&Refusal::RetriesExhausted));
}
