//! Takes out of a chat or completion stream what `include_usage` adds to it, for a client that did
//! not ask.
//!
//! Every engine adds an event with the usage. OpenAI also adds `"usage":null` to each other event,
//! and vLLM moves `system_fingerprint` from the event that ends a choice to the added one.

use std::borrow::Cow;

use plimsoll_protocol::{json, sse};

use crate::dialect::FieldEdits;
use crate::dialect::choices::summarise_choices;
use crate::dialect::stream::EventFields;
use crate::dialect::tracker::StreamTracker;
use crate::engine::StreamUsage;

const FINGERPRINT: &str = "system_fingerprint";

#[derive(Default)]
pub struct UsageFilter {
    has_finish: bool,
    /// The engine is set to send its usage unasked, so the client would have had it anyway.
    is_forced: bool,
    /// Events that end a choice, and wait for their fingerprint.
    held: Vec<u8>,
}

impl UsageFilter {
    /// What the client gets for whole `events`, which `tracker` has followed.
    #[inline]
    pub fn apply<'e>(
        &mut self,
        events: &'e [u8],
        tracker: &StreamTracker,
        engine: StreamUsage,
    ) -> Cow<'e, [u8]> {
        let may_differ = match engine {
            StreamUsage::Always => false,
            StreamUsage::Unknown => memchr::memmem::find(events, b"\"usage\"").is_some(),
            _ => tracker.usage().is_some(),
        };
        if self.is_forced || !(may_differ || tracker.has_finished_choice()) {
            return events.into();
        }
        let mut out = Vec::with_capacity(self.held.len() + events.len());
        sse::events(events).for_each(|event| self.filter(event, engine, &mut out));
        if tracker.expects_more() {
            out.append(&mut self.held);
        }
        out.into()
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// The events that are held, when what they wait for has not come.
    pub fn release(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }

    fn filter(&mut self, event: &[u8], engine: StreamUsage, out: &mut Vec<u8>) {
        let data = sse::data(event).unwrap_or_default();
        let fields = EventFields::read(&data);
        let (has_output, has_finish) = summarise_choices(fields.choices.unwrap_or_default());
        self.has_finish |= has_finish;
        let has_usage = fields.counts.usage.is_some() && fields.error().is_none();
        self.is_forced |= has_usage && !self.has_finish && engine != StreamUsage::Unknown;
        let is_added = has_usage && self.has_finish && !has_output && !has_finish;
        if is_added && !self.is_forced {
            let mut edits = FieldEdits::default();
            if let Some(fingerprint) = json::member(&data, FINGERPRINT) {
                edits.set(FINGERPRINT, fingerprint.to_vec());
            }
            return sse::events(&self.release()).for_each(|held| write_edited(held, &edits, out));
        }
        if has_finish && !has_usage && engine == StreamUsage::OnRequestWithFingerprint {
            return self.held.extend_from_slice(event);
        }
        out.append(&mut self.held);
        if engine == StreamUsage::Unknown && fields.field("usage") == b"null" {
            write_edited(event, FieldEdits::default().remove("usage"), out);
        } else {
            out.extend_from_slice(event);
        }
    }
}

/// Data that comes in several lines is left as it is.
fn write_edited(event: &[u8], edits: &FieldEdits, out: &mut Vec<u8>) {
    if let Some(Cow::Borrowed(data)) = sse::data(event)
        && let Some(edited) = edits.apply(data)
    {
        let place = json::place(event, data);
        out.extend([&event[..place.start], &edited, &event[place.end..]].concat());
    } else {
        out.extend_from_slice(event);
    }
}
