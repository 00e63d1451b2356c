//! Prompts and fleets for testing `least_delay`.

use plimsoll_routing::*;

use crate::harness::*;

/// Each `(id, bytes)` is a message; equal ids are equal text.
pub fn prompt(messages: &[(usize, usize)]) -> RoutingRequest {
    let messages: Vec<_> = messages
        .iter()
        .map(|(id, bytes)| format!("\"{id:08}{}\"", " ".repeat(bytes - 8)))
        .collect();
    let json = format!("[{}]", messages.join(","));
    RoutingRequest {
        prompt: Some(Fingerprint::new(0, &[json.as_bytes()])),
        streamed: true,
        ..RoutingRequest::default()
    }
}

pub fn unlearned(replicas: usize, max_queued: usize) -> Rig {
    Rig::ready_with(
        RouterSettings { policy: PolicyKind::LeastDelay, max_queued, ..RouterSettings::default() },
        specs(replicas),
    )
}

/// One request alone, on a replica that prefills 40,000 bytes and decodes 100 tokens a second if
/// `slowness` is 1. Returns where it went.
pub fn serve(
    rig: &mut Rig,
    request: RoutingRequest,
    uncached: usize,
    slowness: impl Fn(usize) -> f64,
    usage: Option<TokenUsage>,
) -> usize {
    let streamed = request.streamed;
    let id = rig.admit(request);
    let replica = rig.on(id).unwrap();
    rig.pass(slowness(replica) * (0.015 + uncached as f64 / 40_000.0));
    if streamed {
        rig.first_token(id);
    }
    rig.pass(slowness(replica) * 0.99);
    rig.router.measured(id, 100, usage, rig.now);
    rig.end(id, Outcome::Success);
    replica
}

pub fn teach(rig: &mut Rig, slowness: impl Fn(usize) -> f64) {
    for id in 1000..1030 {
        serve(rig, prompt(&[(id, 4000)]), 4000, &slowness, None);
    }
    rig.placed.clear();
}

/// One replica, with a second of prefill under way.
pub fn busy(max_queued: usize) -> (Rig, RequestId) {
    let mut rig = unlearned(1, max_queued);
    teach(&mut rig, |_| 1.0);
    let first = rig.admit(prompt(&[(0, 40_000)]));
    (rig, first)
}

/// The share of a prompt that its replica is taken to have cached. The request is then cancelled.
pub fn cached_share(rig: &mut Rig, request: RoutingRequest) -> f32 {
    let request = rig.admit(request);
    let Decision::Place(
        _,
        Placement { basis: PlacementReason::LeastDelay { cached_share, .. }, .. },
    ) = rig.decided[&request]
    else {
        panic!("not placed by delay")
    };
    rig.end(request, Outcome::Cancelled);
    cached_share
}

/// A chat of this many turns, whose text depends on `id`.
pub fn conversation(id: usize, turns: usize) -> RoutingRequest {
    let message = |turn: usize| {
        format!(r#"{{"role":"{}","content":"{id:<4000}"}}"#, ["user", "assistant"][turn % 2])
    };
    let json = format!("[{}]", (0..2 * turns - 1).map(message).collect::<Vec<_>>().join(","));
    RoutingRequest {
        prompt: Some(Fingerprint::new(0, &[json.as_bytes()])),
        streamed: true,
        ..RoutingRequest::default()
    }
}
