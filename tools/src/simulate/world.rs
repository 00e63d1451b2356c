//! Proxies and modelled replicas on a virtual clock. The network takes no time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use plimsoll_routing::{Seconds, TokenUsage};
use plimsoll_scheduler::{Limits, Request};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use slab::Slab;

use super::Rule;
use super::proxy::Proxy;
use super::scenario::{Answers, Figures, Reports, Scenario};
use crate::modelled::{ModelledReplica, limits};
use crate::stats::Summary;
use crate::workload::Workload;

pub(super) const BLOCK_TOKENS: usize = 64;
const LOAD_POLL: Seconds = 0.25;
const GAUGE_POLL: Seconds = 2.0;
/// From a change to the report that tells of it, and of all other changes meanwhile.
const PUSH_DELAY: Seconds = 0.005;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Arrival { conversation: u32, turn: u32 },
    StepEnd { replica: u32 },
    Push { replica: u32 },
    PollLoad { proxy: u32, replica: u32 },
    PollGauges { proxy: u32, replica: u32 },
}

struct Flight {
    conversation: usize,
    turn: usize,
    proxy: usize,
    arrived_at: Seconds,
}

struct Replica {
    engine: ModelledReplica<usize>,
    is_stepping: bool,
    push_is_due: bool,
    load: usize,
    load_by_proxy: Vec<u32>,
}

struct World<'a> {
    workload: &'a Workload,
    scenario: &'a Scenario,
    now: Seconds,
    /// Times are never negative, so their bits sort as they do.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    /// Looked up once each time the fleet falls empty.
    next_arrival: Option<Seconds>,
    proxies: Vec<Proxy>,
    replicas: Vec<Replica>,
    flights: Slab<Flight>,
    random: Xoshiro256PlusPlus,
    ttfts: Vec<f64>,
    end_to_ends: Vec<f64>,
    dropped: usize,
    busiest_sum: usize,
}

/// Every request of the workload must fit in a replica's KV cache. `None` if none completes.
pub fn simulate(workload: &Workload, scenario: &Scenario, rule: Rule) -> Option<Figures> {
    let replica = |index: usize| {
        let limits = Limits {
            max_running: scenario.max_running,
            ..limits(scenario.kv_tokens, BLOCK_TOKENS)
        };
        let engine = ModelledReplica::new(
            limits,
            scenario.cost.slowed(if index % 2 == 1 { scenario.slow_half } else { 1.0 }),
        );
        Replica {
            engine,
            is_stepping: false,
            push_is_due: false,
            load: 0,
            load_by_proxy: vec![0; scenario.proxies],
        }
    };
    let mut world = World {
        workload,
        scenario,
        now: 0.0,
        events: BinaryHeap::new(),
        next_arrival: None,
        proxies: (0..scenario.proxies)
            .map(|index| Proxy::new(rule, scenario, index as u64))
            .collect(),
        replicas: (0..scenario.replicas).map(replica).collect(),
        flights: Slab::new(),
        random: Xoshiro256PlusPlus::seed_from_u64(1),
        ttfts: Vec::new(),
        end_to_ends: Vec::new(),
        dropped: 0,
        busiest_sum: 0,
    };
    world.run(rule.policy().is_some() && scenario.reports != Reports::None);
    let totals = world.replicas.iter().map(|replica| replica.engine.scheduler.stats());
    let (cached, prompt) = totals.fold((0, 0), |sum, stats| {
        (sum.0 + stats.cached_tokens_total, sum.1 + stats.prompt_tokens_total)
    });
    Some(Figures {
        completed: world.end_to_ends.len(),
        dropped: world.dropped,
        cached_share: cached as f64 / prompt as f64,
        busiest_replica: world.busiest_sum as f64 / world.ttfts.len() as f64,
        ttft_s: Summary::of(world.ttfts)?,
        end_to_end_s: Summary::of(world.end_to_ends)?,
    })
}

impl World<'_> {
    fn schedule(&mut self, delay: Seconds, event: Event) {
        self.events.push(Reverse(((self.now + delay).to_bits(), event)));
    }

    fn schedule_start(&mut self, conversation: usize) {
        if let Some(next) = self.workload.conversations.get(conversation) {
            let event = Event::Arrival { conversation: conversation as u32, turn: 0 };
            self.events.push(Reverse(((next.start / self.scenario.speedup).to_bits(), event)));
        }
    }

    fn run(&mut self, polls: bool) {
        self.schedule_start(0);
        for proxy in 0..if polls { self.proxies.len() as u32 } else { 0 } {
            for replica in 0..self.replicas.len() as u32 {
                self.schedule(0.0, Event::PollLoad { proxy, replica });
                self.schedule(0.0, Event::PollGauges { proxy, replica });
            }
        }
        let requests = self.workload.requests();
        while self.end_to_ends.len() + self.dropped < requests {
            let due =
                self.events.peek().map_or(Seconds::INFINITY, |event| f64::from_bits(event.0.0));
            if !self.tick_before(due) {
                let Some(Reverse((_, event))) = self.events.pop() else { return };
                self.now = due;
                self.handle(event);
            }
        }
    }

    /// Runs the earliest router's tick, if that comes before `due`.
    fn tick_before(&mut self, due: Seconds) -> bool {
        let routers =
            self.proxies.iter_mut().enumerate().filter_map(|(index, proxy)| match proxy {
                Proxy::Ours(ours) => Some((index, &mut ours.router)),
                Proxy::Peer { .. } => None,
            });
        let earliest = routers.min_by(|a, b| a.1.next_tick().total_cmp(&b.1.next_tick()));
        let Some((proxy, router)) =
            earliest.filter(|(_, router)| router.next_tick() < due && !self.flights.is_empty())
        else {
            return false;
        };
        self.now = self.now.max(router.next_tick());
        router.tick(self.now);
        self.send_placed(proxy);
        true
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Arrival { conversation, turn } => {
                self.arrive(conversation as usize, turn as usize)
            }
            Event::StepEnd { replica } => self.end_step(replica as usize),
            Event::Push { replica } => {
                self.replicas[replica as usize].push_is_due = false;
                (0..self.proxies.len()).for_each(|proxy| self.tell(proxy, replica as usize, false));
            }
            Event::PollLoad { proxy, replica } | Event::PollGauges { proxy, replica } => {
                let gauges = matches!(event, Event::PollGauges { .. });
                self.tell(proxy as usize, replica as usize, gauges);
                let mut delay = self.random.random_range(0.75..1.25)
                    * if gauges { GAUGE_POLL } else { LOAD_POLL };
                // Nothing changes while the fleet is empty, however long the trace pauses.
                if self.flights.is_empty() {
                    delay = delay.max(self.next_arrival() - self.now - delay);
                }
                self.schedule(delay, event);
            }
        }
    }

    fn next_arrival(&mut self) -> Seconds {
        *self.next_arrival.get_or_insert_with(|| {
            let arrivals =
                self.events.iter().filter(|event| matches!(event.0.1, Event::Arrival { .. }));
            arrivals.map(|event| f64::from_bits(event.0.0)).fold(Seconds::INFINITY, f64::min)
        })
    }

    fn tell(&mut self, proxy: usize, replica: usize, gauges: bool) {
        let Proxy::Ours(ours) = &mut self.proxies[proxy] else { return };
        let Replica { engine, load_by_proxy, .. } = &self.replicas[replica];
        let stats = engine.scheduler.stats();
        if gauges {
            ours.gauges(replica, &stats, self.now);
        } else {
            ours.report(replica, &stats, load_by_proxy[proxy], self.scenario.reports, self.now);
        }
        self.send_placed(proxy);
    }

    fn arrive(&mut self, conversation: usize, turn: usize) {
        self.next_arrival = None;
        if turn == 0 {
            self.schedule_start(conversation + 1);
        }
        let proxy = self.random.random_range(..self.proxies.len());
        let number =
            self.flights.insert(Flight { conversation, turn, proxy, arrived_at: self.now });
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
        while let Some((number, verdict)) = self.proxies[proxy].next_verdict(self.now) {
            let Some(index) = verdict else {
                self.dropped += 1;
                self.land(number);
                continue;
            };
            let Flight { conversation, turn, .. } = self.flights[number];
            let conversation = &self.workload.conversations[conversation];
            let request = Request {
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
            self.changed(index);
        }
    }

    fn changed(&mut self, replica: usize) {
        let pushes =
            self.scenario.reports == Reports::Pushed && matches!(self.proxies[0], Proxy::Ours(_));
        if pushes && !std::mem::replace(&mut self.replicas[replica].push_is_due, true) {
            self.schedule(PUSH_DELAY, Event::Push { replica: replica as u32 });
        }
    }

    fn start_step(&mut self, replica: usize) {
        let seconds = self.replicas[replica].engine.start_step();
        self.replicas[replica].is_stepping = seconds.is_some();
        if let Some(seconds) = seconds {
            self.schedule(seconds, Event::StepEnd { replica: replica as u32 });
        }
    }

    fn end_step(&mut self, replica: usize) {
        let mut news = Vec::new();
        self.replicas[replica].engine.finish_step(|sequence| {
            let (is_first, is_last) = (sequence.data.produced == 1, sequence.data.is_finished());
            if is_first || is_last {
                news.push((
                    sequence.data.data,
                    is_first,
                    is_last.then(|| sequence.cached_tokens()),
                ));
            }
        });
        // An engine starts its next step before any proxy can react to the last.
        self.start_step(replica);
        for (number, is_first, cached_if_last) in news {
            let Flight { conversation, turn, proxy, arrived_at } = self.flights[number];
            if is_first {
                self.ttfts.push(self.now - arrived_at);
            }
            if if self.scenario.answers == Answers::Whole {
                cached_if_last.is_some()
            } else {
                is_first
            } {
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
                self.land(number);
            }
            self.send_placed(proxy);
            self.changed(replica);
        }
    }

    /// Its conversation goes on after a pause.
    fn land(&mut self, number: usize) {
        let Flight { conversation, turn, .. } = self.flights.remove(number);
        if let Some(next) = self.workload.conversations[conversation].turns.get(turn + 1) {
            self.schedule(
                next.pause,
                Event::Arrival { conversation: conversation as u32, turn: turn as u32 + 1 },
            );
        }
    }
}
