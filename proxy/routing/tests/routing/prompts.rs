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

pub fn untrained(upstreams: usize, max_queued: usize) -> RouterHarness {
    RouterHarness::ready_with(
        RouterSettings { policy: PolicyKind::LeastDelay, max_queued, ..RouterSettings::default() },
        specs(upstreams),
    )
}

/// One request alone, on an upstream that prefills 40,000 bytes and decodes 100 tokens a second if
/// `slowness` is 1. Returns where it went.
pub fn serve(
    harness: &mut RouterHarness,
    request: RoutingRequest,
    uncached: usize,
    slowness: impl Fn(usize) -> f64,
    usage: Option<TokenUsage>,
) -> usize {
    let streamed = request.streamed;
    let id = harness.admit(request);
    let upstream = harness.on(id).unwrap();
    harness.pass(slowness(upstream) * (0.015 + uncached as f64 / 40_000.0));
    if streamed {
        harness.first_token(id);
    }
    harness.pass(slowness(upstream) * 0.99);
    harness.router.measured(id, 100, usage, harness.now);
    harness.end(id, Outcome::Success);
    upstream
}

pub fn train(harness: &mut RouterHarness, slowness: impl Fn(usize) -> f64) {
    for id in 1000..1030 {
        serve(harness, prompt(&[(id, 4000)]), 4000, &slowness, None);
    }
    harness.placed.clear();
}

/// One upstream, with a second of prefill under way.
pub fn busy(max_queued: usize) -> (RouterHarness, RequestId) {
    let mut harness = untrained(1, max_queued);
    train(&mut harness, |_| 1.0);
    let first = harness.admit(prompt(&[(0, 40_000)]));
    (harness, first)
}

/// The share of a prompt that its upstream is taken to have cached. The request is then cancelled.
pub fn cached_share(harness: &mut RouterHarness, request: RoutingRequest) -> f32 {
    let request = harness.admit(request);
    let Decision::Place(
        _,
        Placement { reason: PlacementReason::LeastDelay { cached_share, .. }, .. },
    ) = harness.decided[&request]
    else {
        panic!("not placed by delay")
    };
    harness.end(request, Outcome::Cancelled);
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
