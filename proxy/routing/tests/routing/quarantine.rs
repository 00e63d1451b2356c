//! Requests that kill replicas, and their bystanders.

use plimsoll_routing::*;
use rand::prelude::*;

use crate::harness::*;

/// Unstreamed requests that take 0.5 to 4 s each, on replicas that may be killed.
struct Traffic {
    rig: Rig,
    random: StdRng,
    /// With how long each has run in its present attempt, and how long it needs.
    open: Vec<(RequestId, Seconds, Seconds)>,
    /// The request that kills its replica, and how long it takes to.
    killer: Option<(RequestId, Seconds)>,
    dead: Vec<usize>,
    refused: Vec<(bool, Refusal)>,
}

const STEP: Seconds = 0.02;

impl Traffic {
    fn new(replicas: usize, seed: u64) -> Self {
        let (rig, random) = (Rig::ready(replicas), StdRng::seed_from_u64(seed));
        Self { rig, random, open: vec![], killer: None, dead: vec![], refused: vec![] }
    }

    fn kill(&mut self, replica: usize) {
        self.dead.push(replica);
        self.rig.probe(replica, ProbeResult::Unreachable("refused".into()));
        for (request, ran, _) in &mut self.open {
            if self.rig.on(*request) == Some(replica) {
                *ran = 0.0;
                self.rig.fail(*request, Fault::Disconnected);
            }
        }
    }

    fn run(&mut self, seconds: Seconds, per_second: f64) {
        for _ in 0..(seconds / STEP) as usize {
            if self.random.random_bool(per_second * STEP) {
                self.open.push((self.rig.send(), 0.0, self.random.random_range(0.5..4.0)));
            }
            self.rig.pass(STEP);
            let mut victim = None;
            self.open.retain_mut(|(request, ran, needs)| {
                let kills = self.killer.filter(|killer| killer.0 == *request);
                if let Some(refusal) = self.rig.refusal(*request) {
                    self.refused.push((kills.is_some(), refusal.clone()));
                    self.killer.take_if(|_| kills.is_some());
                    self.rig.end(*request, Outcome::Cancelled);
                    return false;
                }
                let Some(replica) = self.rig.on(*request) else { return true };
                *ran += STEP;
                if kills.is_some_and(|(_, delay)| *ran >= delay) {
                    victim = Some(replica);
                } else if ran >= needs {
                    self.rig.end(*request, Outcome::Success);
                    return false;
                }
                true
            });
            victim.into_iter().for_each(|replica| self.kill(replica));
        }
    }

    fn send_killer(&mut self, delay: Seconds) {
        let request = self.rig.send();
        self.open.push((request, 0.0, Seconds::INFINITY));
        self.killer = Some((request, delay));
    }
}

#[test]
fn no_bystander_is_refused_when_replicas_are_killed_two_seconds_apart_or_at_once() {
    for seed in 0..20 {
        for (replicas, kills, gap) in [(3, 2, 2.0), (4, 3, 2.0), (8, 7, 2.0), (4, 2, 0.04)] {
            let mut traffic = Traffic::new(replicas, seed);
            traffic.run(5.0, 40.0);
            for replica in 0..kills {
                traffic.kill(replica);
                traffic.run(gap, 40.0);
            }
            traffic.run(30.0, 0.0);
            assert_eq!(
                (traffic.refused, traffic.open.len()),
                (vec![], 0),
                "{seed} {replicas} {gap}"
            );
        }
    }
}

#[test]
fn a_lone_bystander_of_two_deaths_gets_the_last_replica() {
    let mut traffic = Traffic::new(3, 0);
    let request = traffic.rig.send();
    traffic.open.push((request, 0.0, 4.0));
    for wait in [1.2, 2.0] {
        traffic.run(wait, 0.0);
        traffic.kill(traffic.rig.on(request).unwrap());
    }
    traffic.run(10.0, 0.0);
    assert_eq!((traffic.refused, traffic.open.len()), (vec![], 0));
}

#[test]
fn a_killer_alone_is_refused_and_leaves_a_replica() {
    for (replicas, delay, deaths) in [(3, 0.02, 2), (8, 0.3, 2), (3, 2.0, 2), (8, 2.0, 3)] {
        let mut traffic = Traffic::new(replicas, 0);
        traffic.send_killer(delay);
        traffic.run(70.0, 0.0);
        assert_eq!(
            (traffic.refused, traffic.dead.len()),
            (vec![(true, Refusal::PoisonRequest)], deaths)
        );
    }
}

#[test]
fn a_killer_among_bystanders_is_the_only_one_refused() {
    for seed in 0..20 {
        for delay in [0.02, 0.3, 2.0] {
            let mut traffic = Traffic::new(6, seed);
            traffic.run(5.0, 20.0);
            traffic.send_killer(delay);
            traffic.run(40.0, 20.0);
            assert_eq!(traffic.refused, [(true, Refusal::PoisonRequest)], "{seed} {delay}");
            assert!(traffic.dead.len() <= 3, "{seed} {delay} {:?}", traffic.dead);
        }
    }
}
