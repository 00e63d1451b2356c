//! A higher priority is admitted first, gets a step's prefill, and is preempted last.

use plimsoll_scheduler::{SchedulerConfig, SequenceId};

use crate::ROOMY;
use crate::harness::Harness;

/// Adds a request of its own group, with a prompt that no other has.
fn add(harness: &mut Harness, priority: i64, prompt: usize, answer: usize) -> SequenceId {
    (harness.group, harness.priority) = (harness.group + 1, priority);
    harness.add("", vec![harness.group as u32; prompt], answer).unwrap()
}

fn step(harness: &mut Harness) -> Vec<(SequenceId, usize)> {
    harness.step(0).iter().map(|chunk| (chunk.id, chunk.len)).collect()
}

#[test]
fn requests_start_by_priority_and_then_by_arrival() {
    let mut harness = Harness::new(SchedulerConfig { max_running: 1, ..ROOMY });
    let ids = [5, 0, i64::MAX, i64::MIN, 0].map(|priority| add(&mut harness, priority, 3, 1));
    for index in [3, 1, 4, 0, 2] {
        assert_eq!(step(&mut harness), [(ids[index], 3)]);
    }
}

#[test]
fn a_full_batch_gives_up_its_newest_sequence_of_the_lowest_priority() {
    let mut harness = Harness::new(SchedulerConfig { max_running: 3, ..ROOMY });
    let [older, _newer] = [1, 1].map(|priority| add(&mut harness, priority, 3, 20));
    harness.step(0);
    let normal = add(&mut harness, 0, 3, 20);
    harness.step(0);
    let high = add(&mut harness, -1, 3, 20);
    assert_eq!(step(&mut harness), [(older, 1), (normal, 1), (high, 3)]);
    add(&mut harness, 1, 3, 20);
    assert_eq!(step(&mut harness), [(older, 1), (normal, 1), (high, 1)]);
    harness.drain(0);
    assert_eq!(harness.scheduler.stats().preemptions_total, 1);
}

#[test]
fn a_full_cache_gives_up_as_much_of_a_lower_priority_as_is_needed() {
    let mut harness = Harness::new(SchedulerConfig { blocks: 9, max_step_tokens: 64, ..ROOMY });
    let [oldest, ..] = [1, 1, 1].map(|priority| add(&mut harness, priority, 9, 3));
    harness.step(0);
    let high = add(&mut harness, 0, 20, 2);
    assert_eq!(step(&mut harness), [(oldest, 1), (high, 20)]);
    harness.drain(0);
}

#[test]
fn nothing_is_preempted_in_vain_and_no_lower_priority_takes_the_room() {
    let mut harness = Harness::new(SchedulerConfig { blocks: 10, max_step_tokens: 64, ..ROOMY });
    let [first, low] = [(0, 21), (1, 5)].map(|(it, prompt)| add(&mut harness, it, prompt, 3));
    (0..2).for_each(|_| drop(harness.step(0)));
    add(&mut harness, 0, 24, 2);
    add(&mut harness, 1, 2, 2);
    assert_eq!(step(&mut harness), [(first, 1), (low, 1)]);
    harness.drain(0);
}

#[test]
fn growing_outputs_preempt_a_lower_priority_although_it_is_older() {
    let mut harness = Harness::new(SchedulerConfig { blocks: 4, ..ROOMY });
    add(&mut harness, 1, 7, 8);
    harness.step(0);
    let high = add(&mut harness, 0, 7, 8);
    for _ in 0..8 {
        assert!(step(&mut harness).iter().any(|&(id, _)| id == high));
    }
    harness.drain(0);
}

#[test]
fn a_long_prompt_gets_whole_steps_beside_a_lower_priority() {
    let mut harness = Harness::new(ROOMY);
    let stream = add(&mut harness, 1, 3, 20);
    harness.step(0);
    let short = add(&mut harness, 1, 4, 1);
    let high = add(&mut harness, 0, 35, 1);
    for expected in [(high, 15), (high, 15), (high, 5), (short, 4)] {
        assert_eq!(step(&mut harness), [(stream, 1), expected]);
    }
}
