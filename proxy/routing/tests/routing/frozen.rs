use plimsoll_routing::*;

use crate::harness::*;

fn watch(rig: &mut Rig, seconds: u32, mut each_second: impl FnMut(&mut Rig, u32)) {
    for second in 0..seconds {
        each_second(rig, second);
        rig.pass(1.0);
    }
}

#[test]
fn a_frozen_replica_is_ejected_and_its_requests_move() {
    for mid_stream in [false, true] {
        let mut rig = Rig::ready(2);
        let request = rig.send_to(A);
        if mid_stream {
            rig.first_token(request);
        }
        watch(&mut rig, 23, |rig, _| rig.gauge(A, u32::from(mid_stream), 500.0));
        assert_eq!(rig.decided[&request], Decision::Move);
        assert!(rig.status(A).reason.contains("frozen"));
        rig.fail(request, Fault::Frozen);
        assert_eq!(rig.on(request), Some(B));
    }
}

#[test]
fn a_stopped_process_is_frozen_too() {
    let mut rig = Rig::ready(2);
    let request = rig.send_to(A);
    rig.stall(A);
    rig.pass(21.0);
    assert_eq!(rig.decided[&request], Decision::Move);
}

#[test]
fn slow_is_not_frozen() {
    let signs: [fn(&mut Rig, u32); 3] = [
        |_, _| {},
        |rig, second| rig.gauge(A, 1, f64::from(second / 10)),
        |rig, _| {
            rig.gauge(A, 1, 0.0);
            rig.router.progressed(rig.ids[A]);
        },
    ];
    for sign in signs {
        let mut rig = Rig::ready(2);
        let request = rig.send_to(A);
        watch(&mut rig, 1200, sign);
        assert_eq!((rig.on(request), rig.status(A).state), (Some(A), UpstreamState::Ready));
    }
}

#[test]
fn a_client_that_reads_slowly_does_not_make_an_idle_replica_frozen() {
    let mut rig = Rig::ready(2);
    let request = rig.send_to(A);
    rig.first_token(request);
    watch(&mut rig, 60, |rig, _| rig.gauge(A, 0, 500.0));
    assert_eq!((rig.on(request), rig.status(A).state), (Some(A), UpstreamState::Ready));
}

#[test]
fn the_only_replica_is_unready_while_frozen_and_its_requests_fail_a_period_later() {
    let signs: [fn(&mut Rig, u32); 2] = [|rig, _| rig.gauge(A, 1, 500.0), |rig, _| rig.stall(A)];
    for sign in signs {
        let mut rig = Rig::ready(1);
        rig.router.set_engine(rig.ids[A], Some(1));
        let request = rig.send();
        watch(&mut rig, 25, sign);
        assert_eq!((rig.on(request), rig.router.is_ready(rig.now)), (Some(A), false));
        watch(&mut rig, 20, sign);
        assert_eq!(rig.decided[&request], Decision::Move);
        rig.fail(request, Fault::Frozen);
        assert_eq!(rig.refusal(request), Some(&Refusal::RetriesExhausted));
        rig.end(request, Outcome::Cancelled);
        watch(&mut rig, 100, sign);
        assert!(!rig.router.is_ready(rig.now));
        rig.probe(A, ProbeResult::Ready);
        rig.gauge(A, 0, 501.0);
        assert!(rig.router.is_ready(rig.now));
    }
}

#[test]
fn the_only_replica_is_not_frozen_if_it_has_answered_while_its_probes_stall() {
    let mut rig = Rig::ready(1);
    rig.router.set_engine(rig.ids[A], Some(1));
    rig.stall(A);
    rig.spread(1);
    let request = rig.send();
    watch(&mut rig, 200, |rig, _| rig.stall(A));
    assert_eq!((rig.on(request), rig.router.is_ready(rig.now)), (Some(A), true));
}

#[test]
fn a_large_prompt_explains_a_silence_unless_the_replica_has_shown_itself_fast() {
    let prompt = |rig: &mut Rig, body_bytes| {
        rig.admit(RoutingRequest { pin: Some(rig.ids[A]), body_bytes, ..RoutingRequest::default() })
    };
    // What it answered before, in bytes and seconds, and when it is then taken for frozen.
    for (before, frozen_at) in [(None, 150), (Some((200, 2)), 150), (Some((6000, 1)), 20)] {
        let mut rig = Rig::ready(2);
        if let Some((bytes, seconds)) = before {
            let request = prompt(&mut rig, bytes);
            watch(&mut rig, seconds, |rig, _| rig.gauge(A, 1, 500.0));
            rig.end(request, Outcome::Success);
        }
        let request = prompt(&mut rig, 6000);
        watch(&mut rig, frozen_at - 1, |rig, _| rig.gauge(A, 1, 500.0));
        assert_eq!((rig.on(request), rig.status(A).state), (Some(A), UpstreamState::Ready));
        watch(&mut rig, 4, |rig, _| rig.gauge(A, 1, 500.0));
        assert_eq!(rig.decided[&request], Decision::Move);
    }
}

#[test]
fn a_paused_client_neither_freezes_nor_ejects_its_replica() {
    let mut rig = Rig::ready(2);
    let paused: Vec<_> = (0..5).map(|_| rig.send_to(A)).collect();
    for &request in &paused {
        rig.first_token(request);
        rig.router.set_paused(request, true);
    }
    watch(&mut rig, 58, |rig, _| rig.gauge(A, 5, 500.0));
    for request in paused {
        assert_eq!(rig.on(request), Some(A));
        rig.router.set_paused(request, false);
        rig.fail(request, Fault::Disconnected);
        rig.end(request, Outcome::Success);
    }
    assert_eq!(rig.status(A).state, UpstreamState::Ready);
}

#[test]
fn silent_requests_leave_a_replica_that_has_closed_its_port() {
    for (probe, moves_whole_answers) in [
        (ProbeResult::Unreachable("refused".into()), true),
        (ProbeResult::Withheld("leaving".into()), false),
    ] {
        let mut rig = Rig::ready(2);
        let [stream, whole] = [(); 2].map(|()| rig.send_to(A));
        rig.first_token(stream);
        rig.probe(A, probe);
        watch(&mut rig, 60, |rig, _| rig.router.progressed(rig.ids[A]));
        assert_eq!([rig.on(stream), rig.on(whole)], [Some(A); 2], "it is still finishing them");
        rig.pass(20.0);
        assert_eq!(rig.decided[&stream], Decision::Move);
        assert_eq!(rig.decided[&whole] == Decision::Move, moves_whole_answers);
    }
}

#[test]
fn an_answer_left_on_the_only_replica_moves_when_that_restarts() {
    let mut rig = Rig::ready(1);
    let (request, stream) =
        (rig.send(), rig.admit(RoutingRequest { streamed: true, ..RoutingRequest::default() }));
    rig.probe(A, ProbeResult::Unreachable("refused".into()));
    rig.pass(100.0);
    assert_eq!(rig.decided[&stream], Decision::Move);
    assert_eq!(rig.on(request), Some(A));
    rig.probe(A, ProbeResult::Ready);
    rig.pass(0.1);
    assert_eq!(rig.decided[&request], Decision::Move);
    rig.fail(request, Fault::Frozen);
    assert_eq!(rig.on(request), Some(A));
}

#[test]
fn a_replica_that_only_answers_client_errors_is_not_frozen() {
    for at_once in [1, 3] {
        let mut rig = Rig::ready(2);
        let mut open: Vec<_> = (0..at_once).map(|_| rig.send_to(A)).collect();
        for _ in 0..600 {
            rig.gauge(A, 0, 500.0);
            rig.pass(0.1);
            rig.end(open.remove(0), Outcome::Rejected);
            open.push(rig.send_to(A));
            assert_eq!(rig.status(A).state, UpstreamState::Ready);
        }
    }
}

#[test]
fn a_few_client_errors_do_not_hide_a_frozen_engine() {
    let mut rig = Rig::ready(2);
    let stuck = rig.send_to(A);
    watch(&mut rig, 23, |rig, _| {
        rig.gauge(A, 1, 500.0);
        let invalid = rig.send_to(A);
        rig.pass(0.01);
        rig.end(invalid, Outcome::Rejected);
    });
    assert_eq!(rig.decided[&stuck], Decision::Move);
}
