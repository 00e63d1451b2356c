//! Random arrivals, cancellations, failures and reloads: no count leaks, no cap is exceeded, and
//! nothing waits forever or beside a replica that could take it.

use std::time::Duration;

use plimsoll_routing::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::harness::*;

const REPLICAS: usize = 4;
const MAX_QUEUED: usize = 6;
const MODELS: [&str; 3] = ["x", "y", "z"];
const FAULTS: [Fault; 8] = [
    Fault::Connect,
    Fault::Disconnected,
    Fault::Timeout,
    Fault::Error,
    Fault::Invalid,
    Fault::Unsupported,
    Fault::Busy,
    Fault::Frozen,
];
const POLICIES: [PolicyKind; 3] =
    [PolicyKind::LeastLoaded, PolicyKind::LeastDelay, PolicyKind::RoundRobin];

fn settings(policy: usize) -> RouterSettings {
    let (queue_timeout, frozen_after) = (Duration::from_secs(3), Duration::from_secs(2));
    RouterSettings {
        policy: POLICIES[policy % 3],
        max_queued: MAX_QUEUED,
        queue_timeout,
        frozen_after,
        max_attempts: 3,
    }
}

/// Replica `index` has a cap of `index + 1`, but for the last.
fn cap(index: usize) -> Option<u32> {
    (index + 1 < REPLICAS).then_some(index as u32 + 1)
}

fn fleet(members: usize) -> Vec<UpstreamSpec> {
    let present = (0..REPLICAS).filter(|index| members >> index & 1 == 1);
    present
        .map(|index| UpstreamSpec {
            max_in_flight: cap(index),
            ..UpstreamSpec::new(index.to_string())
        })
        .collect()
}

struct Live {
    id: RequestId,
    counted: bool,
    retried: bool,
    /// It names no model, and has no prompt to be held for.
    is_plain: bool,
    pin: Option<UpstreamId>,
    on: Option<UpstreamId>,
    waiting_since: Seconds,
}

struct World {
    rig: Rig,
    live: Vec<Live>,
    /// Gives each request that names no model a route and a key of its own, which no replica excludes.
    arrivals: u64,
    caps: Vec<(UpstreamId, Option<u32>)>,
}

impl World {
    fn reload(&mut self, members: usize) {
        let fleet = fleet(members);
        self.rig.set_fleet(fleet.clone());
        self.caps
            .extend(self.rig.ids.iter().copied().zip(fleet.iter().map(|spec| spec.max_in_flight)));
    }

    fn arrive(&mut self, bits: usize) {
        self.arrivals += 1;
        let text = format!(
            "\"{}{}\"",
            "shared ".repeat(bits % 7 * 300),
            bits.to_string().repeat(bits % 5 * 500)
        );
        let request = RoutingRequest {
            model: MODELS.get(bits % 5).map(|&name| name.into()),
            key: if bits % 5 < MODELS.len() { bits as u64 % 3 } else { 2 + self.arrivals },
            prompt: (!bits.is_multiple_of(4)).then(|| Fingerprint::new(0, &[text.as_bytes()])),
            pin: self.rig.ids.get(bits % 23).copied(),
            streamed: !bits.is_multiple_of(17),
            counted: !bits.is_multiple_of(11),
            max_tokens: bits.is_multiple_of(2).then_some(bits as u32),
            route: if bits % 5 < MODELS.len() { bits as u64 % 2 } else { self.arrivals },
            body_bytes: bits as u64,
        };
        let (counted, pin) = (request.counted, request.pin);
        let is_plain = request.model.is_none() && request.prompt.is_none();
        self.live.push(Live {
            id: self.rig.admit(request),
            counted,
            retried: false,
            is_plain,
            pin,
            on: None,
            waiting_since: self.rig.now,
        });
    }

    fn act(&mut self, action: u8, pick: usize, bits: usize) {
        let now = self.rig.now;
        let replica = pick.checked_rem(self.rig.ids.len());
        let request = pick.checked_rem(self.live.len());
        let placed = request.filter(|&index| self.live[index].on.is_some());
        match (action, replica, request, placed) {
            (0..8, ..) => self.arrive(bits),
            (8..11, .., Some(index)) => self.rig.first_token(self.live[index].id),
            (11..14, .., Some(index)) => {
                let id = self.live.swap_remove(index).id;
                let usage = TokenUsage {
                    prompt_tokens: bits as u64 % 3000,
                    cached_tokens: Some(pick as u64 % 3000),
                    completion_tokens: bits as u64 % 9,
                };
                self.rig.router.measured(
                    id,
                    bits as u32 % 50,
                    bits.is_multiple_of(2).then_some(usage),
                    now,
                );
                self.rig.end(id, Outcome::Success);
            }
            (14, _, Some(index), _) => {
                self.rig.end(self.live.swap_remove(index).id, Outcome::Cancelled)
            }
            (15..17, .., Some(index)) => {
                let live = &mut self.live[index];
                (live.on, live.retried, live.waiting_since) = (None, true, now);
                self.rig.decided.remove(&live.id);
                self.rig.router.retry(
                    live.id,
                    Failure::new(FAULTS[bits % FAULTS.len()], "injected"),
                    bits.is_multiple_of(7),
                    now,
                );
            }
            (17..20, Some(replica), ..) => {
                let faults = [
                    ProbeResult::NotReady,
                    ProbeResult::Unreachable,
                    ProbeResult::Withheld,
                    ProbeResult::Stalled,
                ];
                self.rig.probe(
                    replica,
                    faults
                        .get(bits % 9)
                        .map_or(ProbeResult::Ready, |probe| probe("injected".into())),
                );
            }
            (20, Some(replica), ..) => self.rig.report(replica, bits as i64 % 20 - 2),
            (21, Some(replica), ..) => self.rig.gauge(replica, bits as u32 % 4, (bits % 2) as f64),
            (22, Some(replica), ..) => self.rig.serves(replica, &MODELS[bits % 2..=bits % 3]),
            (23, Some(replica), ..) => {
                self.rig.router.set_draining(self.rig.ids[replica], bits.is_multiple_of(3), now);
                self.rig.router.set_continues(self.rig.ids[replica], bits.is_multiple_of(2), now);
            }
            (24, ..) if pick.is_multiple_of(2) => self.reload(bits | pick),
            (24, ..) => self.rig.router.configure(settings(bits), now),
            (25, .., Some(index)) => {
                self.rig.router.set_paused(self.live[index].id, !bits.is_multiple_of(3))
            }
            _ => self.rig.pass((bits % 100) as f64 / 100.0),
        }
    }

    fn check(&mut self) {
        self.rig.collect();
        for mut live in std::mem::take(&mut self.live) {
            match self.rig.decided.get(&live.id) {
                Some(Decision::Refuse(_)) => {
                    self.rig.end(live.id, Outcome::Cancelled);
                    continue;
                }
                Some(Decision::Place(id, _)) => live.on = Some(*id),
                Some(Decision::Move) | None => {}
            }
            self.live.push(live);
        }
        let router = &self.rig.router;
        for &(id, cap) in &self.caps {
            let ours =
                self.live.iter().filter(|live| live.counted && live.on == Some(id)).count() as u32;
            assert_eq!(
                router.status(id, ().into(), self.rig.now).map_or(0, |status| status.in_flight),
                ours
            );
            assert!(ours <= cap.unwrap_or(u32::MAX));
        }
        assert_eq!(
            router.in_flight(),
            self.live.iter().filter(|live| live.counted && live.on.is_some()).count()
        );
        let waiting: Vec<_> = self.live.iter().filter(|live| live.on.is_none()).collect();
        assert_eq!(router.queued(), waiting.len());
        assert!(waiting.iter().filter(|live| !live.retried).count() <= MAX_QUEUED);
        assert!(waiting.iter().all(|live| self.rig.now - live.waiting_since < 3.1));
        for &id in &self.rig.ids {
            let state = router.status(id, ().into(), self.rig.now).map(|status| status.state);
            let could_go =
                |live: &&Live| !live.retried && live.pin.map_or(live.is_plain, |pin| pin == id);
            assert!(state != Some(UpstreamState::Ready) || !waiting.iter().any(could_go));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn counts_are_exact_caps_hold_and_nothing_waits_forever(policy in 0..3usize, actions in prop::collection::vec((0..29u8, 0..10_000usize, 0..10_000usize), 0..400)) {
        let mut world = World { rig: Rig::ready_with(settings(policy), fleet(usize::MAX)), live: Vec::new(), arrivals: 1, caps: Vec::new() };
        world.reload(usize::MAX);
        for (action, pick, bits) in actions {
            world.act(action, pick, bits);
            world.check();
        }
        while let Some(live) = world.live.pop() {
            world.rig.end(live.id, Outcome::Cancelled);
            world.check();
        }
        prop_assert_eq!((world.rig.router.in_flight(), world.rig.router.queued()), (0, 0));
    }
}
