//! Renames the model in the events of a stream, in any API.
//!
//! A chat's events all start alike, up to and including the model, so only the first is parsed. In
//! the other APIs few events name the model, and the rest are only searched.

use std::borrow::Cow;
use std::sync::LazyLock;

use memchr::memmem::Finder;
use plimsoll_protocol::{json, sse};

use super::{ModelNaming, write_renamed};
use crate::dialect::Interruption;
use crate::dialect::edit::JsonEdits;

/// Each open stream keeps the start of one event, of up to this size.
const MAX_START_BYTES: usize = 512;

static MODEL_KEY: LazyLock<Finder> = LazyLock::new(|| Finder::new("\"model\""));

pub struct EventRenamer {
    naming: ModelNaming,
    /// An earlier event up to the end of its model. Empty if there is none.
    start: Vec<u8>,
    /// Where the model begins in `start`.
    model_at: usize,
}

impl EventRenamer {
    pub fn new(naming: ModelNaming) -> Self {
        Self { naming, start: Vec::new(), model_at: 0 }
    }

    /// The client's version of whole `events`.
    pub fn rename(&mut self, events: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(events.len() + self.naming.asked.json.len());
        for event in sse::events(events) {
            if !self.start.is_empty() && event.starts_with(&self.start) {
                write_renamed(event, self.model_at..self.start.len(), &self.naming.asked, &mut out);
            } else {
                self.rename_by_parsing(event, &mut out);
            }
        }
        out
    }

    /// As [`Self::rename`], for events among which is an error.
    pub fn rename_with_error(&mut self, events: &[u8]) -> Vec<u8> {
        let renamed = self.rename(events);
        let in_event = |event: &[u8]| match Interruption::of_event(event) {
            Some(_) => self.naming.in_error(event),
            None => event.to_vec(),
        };
        sse::events(&renamed).flat_map(in_event).collect()
    }

    fn rename_by_parsing(&mut self, event: &[u8], out: &mut Vec<u8>) {
        let data = MODEL_KEY.find(event).and_then(|_| sse::data(event));
        let (Some(data), asked) = (data, &self.naming.asked) else {
            return out.extend_from_slice(event);
        };
        match (&data, model_of(&data)) {
            (_, None) => out.extend_from_slice(event),
            (Cow::Borrowed(_), Some(model)) => {
                let place = json::place(event, model);
                if place.end <= MAX_START_BYTES {
                    event[..place.end].clone_into(&mut self.start);
                    self.model_at = place.start;
                }
                write_renamed(event, place, asked, out);
            }
            (Cow::Owned(lines), Some(model)) => {
                let mut edits = JsonEdits::new(lines);
                edits.replace(model, &asked.json[..]);
                edits.write(event, out);
            }
        }
    }
}

/// The model of an event, or of the response or the message that it holds.
fn model_of(data: &[u8]) -> Option<&[u8]> {
    let mut model = None;
    let _ = json::members(data, |key, value| match key {
        b"model" => model = Some(value),
        b"response" | b"message" => model = model.or_else(|| json::member(value, "model")),
        _ => {}
    });
    model.filter(|model| model.starts_with(b"\""))
}
