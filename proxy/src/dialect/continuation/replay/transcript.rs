//! What a stream has said so far, in little memory: a length and a hash for each channel, and the ids.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use plimsoll_protocol::json::{self, ScanError};
use plimsoll_protocol::{Route, sse};

use super::chunk;
use super::part::{Content, Key, Output, Part, Stage};
use super::typed::TypedReader;
use crate::dialect::continuation::way::{OUT_OF_MEMORY, Obstacle};

const MAX_CHANNELS: usize = 4096;
const MAX_IDS: usize = 2048;
const MAX_ID_BYTES: usize = 256;
const TOO_MANY: Obstacle = "It has too many choices, blocks or calls to be replayed.";
const UNREADABLE: Obstacle = "It has an event that the proxy cannot compare with another answer's.";

/// Takes apart the events of one answer, in order.
#[derive(Clone)]
pub enum EventReader {
    Chunks,
    Typed(TypedReader),
}

impl EventReader {
    pub fn new(route: Route) -> Self {
        match route {
            Route::Responses | Route::Messages => Self::Typed(TypedReader::default()),
            _ => Self::Chunks,
        }
    }

    pub fn read<'e>(
        &mut self,
        data: &'e [u8],
        visit: &mut dyn FnMut(Part<'e>),
    ) -> Result<(), ScanError> {
        match self {
            Self::Chunks => chunk::read(data, visit),
            Self::Typed(reader) => reader.read(data, visit),
        }
    }
}

/// The content of a channel so far, whatever pieces it came in.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Prefix {
    /// In bytes of text, or in units.
    pub length: usize,
    hash: u64,
}

impl Prefix {
    pub fn push_text(&mut self, text: &[u8]) {
        text.iter().for_each(|&byte| self.push_unit(byte.into()));
    }

    pub fn push_unit(&mut self, unit: u64) {
        self.length += 1;
        self.hash = (self.hash.rotate_left(23) ^ unit).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }
}

#[derive(Clone)]
pub struct Channel {
    key: Key,
    pub choice: Key,
    pub stage: Stage,
    pub content: Prefix,
}

#[derive(Clone)]
pub struct Transcript {
    reader: EventReader,
    /// Sorted by key, as `ids` is.
    channels: Vec<Channel>,
    ids: Vec<(Key, Box<[u8]>)>,
    id_bytes: usize,
    pub last_sequence_number: Option<u64>,
    /// The channel of the last event that was parsed, if one text was all of its output.
    text_channel: Option<usize>,
    pub obstacle: Option<Obstacle>,
}

impl Transcript {
    pub fn new(route: Route) -> Self {
        Self {
            reader: EventReader::new(route),
            channels: Vec::new(),
            ids: Vec::new(),
            id_bytes: 0,
            last_sequence_number: None,
            text_channel: None,
            obstacle: None,
        }
    }

    pub fn kept_bytes(&self) -> usize {
        size_of_val(&*self.channels) + size_of_val(&*self.ids) + self.id_bytes
    }

    /// The ids stay, since a second answer's events may still need them.
    pub fn forget(&mut self) {
        self.channels = Vec::new();
        self.obstacle = Some(OUT_OF_MEMORY);
    }

    pub fn channels(&self) -> &[Channel] {
        &self.channels
    }

    /// The channel's place in [`Self::channels`], or where it would go.
    pub fn find(&self, key: Key) -> Result<usize, usize> {
        self.channels.binary_search_by_key(&key, |channel| channel.key)
    }

    pub fn id(&self, key: Key) -> Option<&[u8]> {
        let at = self.ids.binary_search_by_key(&key, |id| id.0).ok()?;
        Some(&self.ids[at].1)
    }

    /// `text` is as in [`Way::record`](super::Way::record).
    pub fn record(&mut self, event: &[u8], text: Option<&[u8]>) {
        if self.obstacle.is_some() {
            return;
        }
        let recorded = match self.text_channel.zip(text) {
            Some((at, text)) => {
                if let Some(number) = &mut self.last_sequence_number {
                    *number = sequence_number(event).unwrap_or(*number);
                }
                self.push_text(at, text)
            }
            None => self.record_parts(event, text.is_none()),
        };
        self.obstacle = recorded.err();
    }

    /// Later events may be compared with this one only if it `is_template`.
    fn record_parts(&mut self, event: &[u8], is_template: bool) -> Result<(), Obstacle> {
        self.text_channel = None;
        let Some(data) = sse::data(event) else { return Ok(()) };
        let (mut reader, mut result, mut outputs) = (self.reader.clone(), Ok(()), 0);
        let scanned = reader.read(&data, &mut |part| {
            result = result.and_then(|()| match part {
                Part::Output(output) => {
                    self.push(output).map(|counts| outputs += u32::from(counts))
                }
                Part::Id(key, id) => match self.first_id(key, id)? == id {
                    true => Ok(()),
                    // Two calls have the same index, so their channels cannot be told apart.
                    false => Err(UNREADABLE),
                },
                Part::Constant(key, value) => self.first_id(key, value).map(drop),
                Part::SequenceNumber(number) => {
                    self.last_sequence_number = json::parse(number);
                    Ok(())
                }
                Part::Container(_) | Part::Reference(_) | Part::End => Ok(()),
            });
        });
        self.reader = reader;
        self.text_channel.take_if(|_| outputs != 1 || !is_template);
        scanned.map_err(|_| UNREADABLE).and(result)
    }

    /// Returns whether the same piece would count again in the next event.
    fn push(&mut self, output: Output) -> Result<bool, Obstacle> {
        let at = match self.find(output.channel) {
            Ok(at) => at,
            Err(_) if self.channels.len() == MAX_CHANNELS => return Err(TOO_MANY),
            Err(at) => {
                let Output { channel: key, choice, stage, .. } = output;
                self.channels
                    .insert(at, Channel { key, choice, stage, content: Prefix::default() });
                self.text_channel = self.text_channel.map(|text| text + usize::from(text >= at));
                at
            }
        };
        let content = &mut self.channels[at].content;
        match output.content {
            Content::Text { .. } => {
                self.text_channel = Some(at);
                self.push_text(at, output.value)?;
            }
            Content::Unit(hash) => content.push_unit(hash),
            Content::Label(hash) if content.length == 0 => content.push_unit(hash),
            Content::Label(_) => {}
        }
        Ok(!matches!(output.content, Content::Label(_)))
    }

    fn push_text(&mut self, at: usize, value: &[u8]) -> Result<(), Obstacle> {
        self.channels[at].content.push_text(&json::text(value).ok_or(UNREADABLE)?);
        Ok(())
    }

    /// The value that `key` first had, which is `id` if it has had none.
    fn first_id(&mut self, key: Key, id: &[u8]) -> Result<&[u8], Obstacle> {
        let at = match self.ids.binary_search_by_key(&key, |id| id.0) {
            Ok(at) => at,
            Err(_) if self.ids.len() == MAX_IDS => return Err(TOO_MANY),
            Err(_) if id.len() > MAX_ID_BYTES => return Err(UNREADABLE),
            Err(at) => {
                self.id_bytes += id.len();
                self.ids.insert(at, (key, id.into()));
                at
            }
        };
        Ok(&self.ids[at].1)
    }
}

/// Finds the number without parsing the event. Within a string, these quotes would be escaped.
fn sequence_number(event: &[u8]) -> Option<u64> {
    static NAME: LazyLock<Finder> = LazyLock::new(|| Finder::new(b"\"sequence_number\""));
    let after = &event[NAME.find(event)? + NAME.needle().len()..];
    str::from_utf8(json::Cursor::new(after).value()).ok()?.parse().ok()
}
