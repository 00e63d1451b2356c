//! A replica's steps, and the first tokens and answers that they give.

use plimsoll_routing::TokenUsage;

use super::{OpenRequest, Simulation};
use crate::simulate::events::SimulationEvent;
use crate::simulate::scenario::ResponseMode;

impl Simulation<'_> {
    pub(super) fn start_step(&mut self, replica: usize) {
        let seconds = self.replicas[replica].engine.start_step();
        self.replicas[replica].is_stepping = seconds.is_some();
        if let Some(seconds) = seconds {
            self.schedule(seconds, SimulationEvent::StepEnd { replica: replica as u32 });
        }
    }

    pub(super) fn end_step(&mut self, replica: usize) {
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
            let OpenRequest { index, sender, proxy, arrived_at, .. } = self.requests[number];
            if is_first && index.is_some() {
                self.tally.ttfts.push(self.now - arrived_at);
            }
            let is_whole = sender.answers == ResponseMode::Whole;
            let is_first_byte = if is_whole { cached_if_last.is_some() } else { is_first };
            if is_first_byte {
                self.proxies[proxy].first_byte(number, self.now);
            }
            if let Some(cached) = cached_if_last {
                self.finish(number, cached as u32);
                self.replicas[replica].load -= 1;
                self.replicas[replica].load_by_proxy[proxy] -= 1;
                self.close_request(number);
            }
            self.send_placed(proxy);
            self.load_changed(replica);
        }
    }

    fn finish(&mut self, number: usize, cached: u32) {
        let OpenRequest { ref conversation, index, turn, sender, proxy, arrived_at } =
            self.requests[number];
        let (prompt, answer) = conversation.lengths(turn);
        let usage = TokenUsage {
            prompt_tokens: prompt.into(),
            cached_tokens: Some(cached.into()),
            completion_tokens: answer.into(),
        };
        self.proxies[proxy].finish(number, usage, sender.answers, self.now);
        let (tally, work) = (&mut self.tally, self.scenario.work(prompt, cached, answer));
        let during_job = if self.job.is_some_and(|job| self.now < job.until) { work } else { 0.0 };
        if index.is_none() {
            tally.work.of_job += during_job;
            return;
        }
        tally.end_to_ends.push(self.now - arrived_at);
        tally.prompt_tokens += u64::from(prompt);
        tally.cached_tokens += u64::from(cached);
        tally.work.of_workload += work;
        tally.work.of_workload_during_job += during_job;
    }
}
