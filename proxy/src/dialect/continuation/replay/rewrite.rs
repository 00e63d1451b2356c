//! Turns the events of a second answer into the rest of the client's stream.

use std::collections::HashMap;

use plimsoll_protocol::{Route, sse};

use super::compare::{Comparison, DIFFERS, Divergence};
use super::part::Part;
use super::renamed::RenamedIds;
use super::transcript::{EventReader, Transcript};
use crate::dialect::edit::JsonEdits;

const MAX_HELD_BYTES: usize = 16 << 20;
const TOO_FAR_AHEAD: Divergence =
    "Asked again, a replica wrote 16 MiB of new output before it had repeated the old.";

pub struct Rewriter {
    reader: EventReader,
    /// `None` once the second answer has caught up.
    comparison: Option<Comparison>,
    /// New output that came before that, as when one choice is ahead of another.
    held: Vec<u8>,
    /// From the second answer's ids to those that the client knows.
    client_ids: HashMap<Box<[u8]>, Box<[u8]>>,
    last_sequence_number: Option<u64>,
}

impl Rewriter {
    pub fn new(route: Route, sent: &Transcript) -> Self {
        Self {
            reader: EventReader::new(route),
            comparison: Some(Comparison::new(sent)).filter(|it| !it.has_caught_up()),
            held: Vec::new(),
            client_ids: HashMap::new(),
            last_sequence_number: sent.last_sequence_number,
        }
    }

    pub fn has_caught_up(&self) -> bool {
        self.comparison.is_none()
    }

    pub fn renamed_ids(&self) -> RenamedIds {
        RenamedIds::new(self.client_ids.iter().map(|(own, client)| (&**client, &**own)))
    }

    /// `sent` must not change until the answer has caught up.
    pub fn rewrite(
        &mut self,
        sent: &Transcript,
        event: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<(), Divergence> {
        let (data, mut parts) = (sse::data(event).unwrap_or_default(), Vec::new());
        if self.reader.read(&data, &mut |part| parts.push(part)).is_err() {
            return match self.comparison {
                Some(_) => Err(DIFFERS),
                None => {
                    out.extend_from_slice(event);
                    Ok(())
                }
            };
        }
        let mut edits = JsonEdits::new(&data);
        let Some(comparison) = &mut self.comparison else {
            self.restore_ids(sent, &parts, &mut edits);
            edits.write(event, out);
            return Ok(());
        };
        let has_output = comparison.trim(sent, &parts, &mut edits)?;
        let has_caught_up = comparison.has_caught_up();
        self.learn_ids(sent, &parts);
        if has_output {
            self.restore_ids(sent, &parts, &mut edits);
            edits.write(event, &mut self.held);
        }
        if has_caught_up {
            self.comparison = None;
            out.extend(std::mem::take(&mut self.held));
        }
        if self.held.len() > MAX_HELD_BYTES { Err(TOO_FAR_AHEAD) } else { Ok(()) }
    }

    fn learn_ids(&mut self, sent: &Transcript, parts: &[Part]) {
        for part in parts {
            if let Part::Id(key, id) | Part::Constant(key, id @ [b'"', ..]) = *part
                && let Some(known) = sent.id(key)
                && self.client_ids.values().all(|taken| **taken != *known)
            {
                self.client_ids.insert(id.into(), known.into());
            }
        }
    }

    fn restore_ids(&mut self, sent: &Transcript, parts: &[Part], edits: &mut JsonEdits) {
        for part in parts {
            let (value, known) = match *part {
                Part::Constant(key, value) => (value, sent.id(key).map(Vec::from)),
                Part::Id(_, id) | Part::Reference(id) => {
                    (id, self.client_ids.get(id).map(|known| known.to_vec()))
                }
                Part::SequenceNumber(number) => {
                    let next = self.last_sequence_number.map(|last| last.saturating_add(1));
                    self.last_sequence_number = next;
                    (number, next.map(|next| next.to_string().into()))
                }
                Part::Output(_) | Part::Container(_) | Part::End => continue,
            };
            if let Some(known) = known.filter(|known| known != value) {
                edits.replace(value, known);
            }
        }
    }
}
