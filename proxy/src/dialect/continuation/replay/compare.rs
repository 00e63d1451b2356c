//! Checks that a second answer starts with what the client has had, and removes that from its events.

use std::collections::HashMap;
use std::ops::Range;

use plimsoll_protocol::json;

use super::part::{Content, Key, Output, Part, Stage};
use super::transcript::{Prefix, Transcript};
use crate::dialect::edit::JsonEdits;

/// How the second answer is not the first, as a sentence for the client.
pub type Divergence = &'static str;

pub const DIFFERS: Divergence = "Asked again, a replica wrote an answer that starts differently.";
const ENDS_EARLY: Divergence =
    "Asked again, a replica ended its answer before the point of the break.";
const HAS_MORE: Divergence =
    "Asked again, a replica wrote output that the first answer did not have before the break.";

/// How far the second answer has come through the channels of the first.
pub struct Comparison {
    /// In the order of [`Transcript::channels`].
    repeated: Vec<Prefix>,
    channels_behind: usize,
    /// By choice, how many channels are behind, not counting parallel ones.
    ordered_behind: HashMap<Key, usize>,
}

/// How much of a piece of output the client lacks.
enum Novelty {
    Old,
    New,
    /// The end of a text, as a JSON string.
    Partly(Vec<u8>),
    /// A label that has come before, and is no reason to keep or to drop its event.
    Repeated,
}

impl Comparison {
    pub fn new(sent: &Transcript) -> Self {
        let channels = sent.channels();
        let mut ordered_behind = HashMap::new();
        for channel in channels.iter().filter(|channel| channel.stage != Stage::Parallel) {
            *ordered_behind.entry(channel.choice).or_default() += 1;
        }
        let repeated = vec![Prefix::default(); channels.len()];
        Self { repeated, channels_behind: channels.len(), ordered_behind }
    }

    pub fn has_caught_up(&self) -> bool {
        self.channels_behind == 0
    }

    /// Removes from one event what is in `sent`. Returns whether any output is left.
    pub fn trim(
        &mut self,
        sent: &Transcript,
        parts: &[Part],
        edits: &mut JsonEdits,
    ) -> Result<bool, Divergence> {
        let mut outputs: Vec<_> = parts.iter().filter_map(Part::output).collect();
        outputs.sort_by_key(|output| output.stage);
        let ends = parts.iter().any(|part| matches!(part, Part::End));
        let mut new_starts = Vec::new();
        for output in outputs {
            let novelty = self.compare(sent, output)?;
            if matches!(novelty, Novelty::New | Novelty::Partly(_)) {
                let is_behind = self.ordered_behind.get(&output.choice).is_some_and(|n| *n > 0);
                if is_behind && output.stage != Stage::Parallel {
                    let is_ending = ends || output.stage == Stage::Finish;
                    return Err(if is_ending { ENDS_EARLY } else { HAS_MORE });
                }
                new_starts.push(edits.range(output.value).start);
            }
            match (novelty, output.content) {
                (Novelty::Old, Content::Text { is_required: true }) => {
                    edits.replace(output.value, b"\"\"");
                }
                (Novelty::Old, _) => edits.remove(output.value),
                (Novelty::Partly(rest), _) => edits.replace(output.value, rest),
                (Novelty::New | Novelty::Repeated, _) => {}
            }
        }
        if ends && !self.has_caught_up() {
            return Err(ENDS_EARLY);
        }
        new_starts.sort_unstable();
        for part in parts {
            if let Part::Container(value) = part
                && !has_any_within(&new_starts, edits.range(value))
            {
                edits.remove(value);
            }
        }
        Ok(!new_starts.is_empty())
    }

    fn compare(&mut self, sent: &Transcript, output: Output) -> Result<Novelty, Divergence> {
        let Ok(at) = sent.find(output.channel) else { return Ok(Novelty::New) };
        let (channel, repeated) = (&sent.channels()[at], &mut self.repeated[at]);
        let missing = channel.content.length - repeated.length;
        let mut novelty = Novelty::Old;
        match output.content {
            Content::Label(_) if missing == 0 => return Ok(Novelty::Repeated),
            _ if missing == 0 => return Ok(Novelty::New),
            Content::Unit(hash) | Content::Label(hash) => repeated.push_unit(hash),
            Content::Text { .. } => {
                let text = json::text(output.value).ok_or(DIFFERS)?;
                let (old, rest) = text.split_at(missing.min(text.len()));
                repeated.push_text(old);
                if !rest.is_empty() {
                    let rest = str::from_utf8(rest).map_err(|_| DIFFERS)?;
                    novelty = Novelty::Partly(serde_json::Value::from(rest).to_string().into());
                }
            }
        }
        if repeated.length == channel.content.length {
            if *repeated != channel.content {
                return Err(DIFFERS);
            }
            self.channels_behind -= 1;
            if channel.stage != Stage::Parallel {
                self.ordered_behind.entry(channel.choice).and_modify(|count| *count -= 1);
            }
        }
        Ok(novelty)
    }
}

fn has_any_within(sorted: &[usize], range: Range<usize>) -> bool {
    sorted.get(sorted.partition_point(|&at| at < range.start)).is_some_and(|at| range.contains(at))
}
