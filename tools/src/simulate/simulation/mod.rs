//! A discrete-event simulation of proxies and modelled replicas. The network takes no time.

mod reports;

use plimsoll_routing::{Seconds, TokenUsage};
use plimsoll_scheduler::SequenceSpec;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use slab::Slab;

use super::Rule;
use super::events::{EventQueue, SimulationEvent};
use super::proxy::SimulatedProxy;
use super::replica::{BLOCK_TOKENS, SimulatedReplica};
use super::scenario::{ReportMode, ResponseMode, RunFigures, Scenario};
use crate::stats::Summary;
use crate::workload::Workload;

struct OpenRequest {
    conversation: usize,
    turn: usize,
    proxy: usize,
    arrived_at: Seconds,
}

struct Simulation<'a> {
    workload: &'a Workload,
    scenario: &'a Scenario,
    now: Seconds,
    events: EventQueue,
    proxies: Vec<SimulatedProxy>,
    replicas: Vec<SimulatedReplica>,
    requests: Slab<OpenRequest>,
    random: Xoshiro256PlusPlus,
    ttfts: Vec<f64>,
    end_to_ends: Vec<f64>,
    dropped: usize,
    busiest_sum: usize,
}

/// Every request of the workload must fit in a replica's KV cache. `None` if none completes.
pub fn simulate(workload: &Workload, scenario: &Scenario, rule: Rule) -> Option<RunFigures> {
    let mut simulation = Simulation {
        workload,
        scenario,
        now: 0.0,
        events: EventQueue::default(),
        proxies: (0..scenario.proxies)
            .map(|index| SimulatedProxy::new(rule, scenario, index as u64))
            .collect(),
        replicas: (0..scenario.replicas)
            .map(|index| SimulatedReplica::new(scenario, index))
            .collect(),
        requests: Slab::new(),
        random: Xoshiro256PlusPlus::seed_from_u64(1),
        ttfts: Vec::new(),
        end_to_ends: Vec::new(),
        dropped: 0,
        busiest_sum: 0,
    };
    simulation.run(rule.is_ours() && scenario.reports != ReportMode::None);
    let totals = simulation.replicas.iter().map(|replica| replica.engine.scheduler.stats());
    let (cached, prompt) = totals.fold((0, 0), |sum, stats| {
        (sum.0 + stats.cached_tokens_total, sum.1 + stats.prompt_tokens_total)
    });
    Some(RunFigures {
        completed: simulation.end_to_ends.len(),
        dropped: simulation.dropped,
        cached_share: cached as f64 / prompt as f64,
        busiest_replica: simulation.busiest_sum as f64 / simulation.ttfts.len() as f64,
        ttft_s: Summary::of(simulation.ttfts)?,
        end_to_end_s: Summary::of(simulation.end_to_ends)?,
    })
}

impl Simulation<'_> {
    fn schedule(&mut self, delay: Seconds, event: SimulationEvent) {
        self.events.push(self.now + delay, event);
    }

    fn schedule_start(&mut self, conversation: usize) {
        if let Some(next) = self.workload.conversations.get(conversation) {
            let event = SimulationEvent::Arrival { conversation: conversation as u32, turn: 0 };
            self.events.push(next.start / self.scenario.speedup, event);
        }
    }

    fn run(&mut self, polls: bool) {
        self.schedule_start(0);
        for proxy in 0..if polls { self.proxies.len() as u32 } else { 0 } {
            for replica in 0..self.replicas.len() as u32 {
                self.schedule(0.0, SimulationEvent::PollLoad { proxy, replica });
                self.schedule(0.0, SimulationEvent::PollGauges { proxy, replica });
            }
        }
        let requests = self.workload.requests();
        while self.end_to_ends.len() + self.dropped < requests {
            let due = self.events.next_time();
            if !self.tick_before(due) {
                let Some(event) = self.events.pop() else { return };
                self.now = due;
                self.handle(event);
            }
        }
    }

    /// Runs the earliest router's tick, if that comes before `due`.
    fn tick_before(&mut self, due: Seconds) -> bool {
        let routers =
            self.proxies.iter_mut().enumerate().filter_map(|(index, proxy)| match proxy {
                SimulatedProxy::Ours(ours) => Some((index, &mut ours.router)),
                SimulatedProxy::Peer { .. } => None,
            });
        let earliest = routers.min_by(|a, b| a.1.next_tick().total_cmp(&b.1.next_tick()));
        let Some((proxy, router)) =
            earliest.filter(|(_, router)| router.next_tick() < due && !self.requests.is_empty())
        else {
            return false;
        };
        self.now = self.now.max(router.next_tick());
        router.tick(self.now);
        self.send_placed(proxy);
        true
    }

    fn handle(&mut self, event: SimulationEvent) {
        match event {
            SimulationEvent::Arrival { conversation, turn } => {
                self.arrive(conversation as usize, turn as usize)
            }
            SimulationEvent::StepEnd { replica } => self.end_step(replica as usize),
            SimulationEvent::Push { replica } => self.push(replica as usize),
            SimulationEvent::PollLoad { proxy, replica }
            | SimulationEvent::PollGauges { proxy, replica } => {
                self.poll(event, proxy as usize, replica as usize)
            }
        }
    }

    fn arrive(&mut self, conversation: usize, turn: usize) {
        if turn == 0 {
            self.schedule_start(conversation + 1);
        }
        let proxy = self.random.random_range(..self.proxies.len());
        let number =
            self.requests.insert(OpenRequest { conversation, turn, proxy, arrived_at: self.now });
        let stats = |replica: usize| self.replicas[replica].engine.scheduler.stats();
        self.proxies[proxy].arrive(
            number,
            &self.workload.conversations[conversation],
            turn,
            stats,
            self.now,
        );
        self.send_placed(proxy);
    }

    fn send_placed(&mut self, proxy: usize) {
        while let Some((number, placement)) = self.proxies[proxy].next_placement(self.now) {
            let Some(index) = placement else {
                self.dropped += 1;
                self.close_request(number);
                continue;
            };
            let OpenRequest { conversation, turn, .. } = self.requests[number];
            let conversation = &self.workload.conversations[conversation];
            let request = SequenceSpec {
                prompt_tokens: conversation.prompt_tokens(turn),
                max_new_tokens: conversation.turns[turn].answer.tokens as usize,
                block_hashes: conversation.block_hashes(turn, BLOCK_TOKENS),
                reads_cache: true,
            };
            let replica = &mut self.replicas[index];
            replica.engine.add(request, number).expect("every request fits in the cache");
            replica.load += 1;
            replica.load_by_proxy[proxy] += 1;
            if !replica.is_stepping {
                self.start_step(index);
            }
            self.busiest_sum += self.replicas.iter().map(|replica| replica.load).max().unwrap_or(0);
            self.load_changed(index);
        }
    }

    fn start_step(&mut self, replica: usize) {
        let seconds = self.replicas[replica].engine.start_step();
        self.replicas[replica].is_stepping = seconds.is_some();
        if let Some(seconds) = seconds {
            self.schedule(seconds, SimulationEvent::StepEnd { replica: replica as u32 });
        }
    }

    fn end_step(&mut self, replica: usize) {
        let mut progress = Vec::new();
        self.replicas[replica].engine.finish_step(|sequence| {
            let (is_first, is_last) = (sequence.data.produced == 1, sequence.data.is_finished());
            if is_first || is_last {
                progress.push((
                    sequence.data.data,
                    is_first,
                    is_last.then(|| sequence.cached_tokens()),
                ));
            }
        });
        // An engine starts its next step before any proxy can react to the last.
        self.start_step(replica);
        for (number, is_first, cached_if_last) in progress {
            let OpenRequest { conversation, turn, proxy, arrived_at } = self.requests[number];
            if is_first {
                self.ttfts.push(self.now - arrived_at);
            }
            let is_whole = self.scenario.answers == ResponseMode::Whole;
            let is_first_byte = if is_whole { cached_if_last.is_some() } else { is_first };
            if is_first_byte {
                self.proxies[proxy].first_byte(number, self.now);
            }
            if let Some(cached) = cached_if_last {
                let conversation = &self.workload.conversations[conversation];
                let (prompt_tokens, completion_tokens) = (
                    conversation.prompt_tokens(turn) as u64,
                    conversation.turns[turn].answer.tokens.into(),
                );
                self.proxies[proxy].finish(
                    number,
                    TokenUsage {
                        prompt_tokens,
                        cached_tokens: Some(cached as u64),
                        completion_tokens,
                    },
                    self.now,
                );
                self.end_to_ends.push(self.now - arrived_at);
                self.replicas[replica].load -= 1;
                self.replicas[replica].load_by_proxy[proxy] -= 1;
                self.close_request(number);
            }
            self.send_placed(proxy);
            self.load_changed(replica);
        }
    }

    /// Forgets a request that has ended, and schedules its conversation's next turn.
    fn close_request(&mut self, number: usize) {
        let OpenRequest { conversation, turn, .. } = self.requests.remove(number);
        if let Some(next) = self.workload.conversations[conversation].turns.get(turn + 1) {
            self.schedule(
                next.pause,
                SimulationEvent::Arrival {
                    conversation: conversation as u32,
                    turn: turn as u32 + 1,
                },
            );
        }
    }
}
