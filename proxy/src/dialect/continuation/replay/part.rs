//! An event, taken apart into what two answers to one request have in common and what they do not.
//!
//! Output is divided into channels, such as one choice's reasoning or one call's arguments. However
//! an engine groups tokens into events, each channel's content comes out the same.

use plimsoll_protocol::json;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Names a channel or an id by its place in the answer.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(u64);

impl Key {
    pub fn of(name: &[u8]) -> Self {
        Self::default().child(name)
    }

    pub fn child(self, name: &[u8]) -> Self {
        Self(xxh3_64_with_seed(name, self.0))
    }
}

/// Each slice is a JSON value within the event.
#[derive(Clone, Copy)]
pub enum Part<'e> {
    Output(Output<'e>),
    /// Holds output, and has no purpose once that is removed.
    Container(&'e [u8]),
    /// A value that the engine chose at random, and that later events may refer to.
    Id(Key, &'e [u8]),
    /// An id that an earlier event gave.
    Reference(&'e [u8]),
    /// A value that is the same for the whole answer, such as its time of creation.
    Constant(Key, &'e [u8]),
    SequenceNumber(&'e [u8]),
    /// The answer ends with this event.
    End,
}

impl<'e> Part<'e> {
    pub fn output(&self) -> Option<Output<'e>> {
        if let Self::Output(output) = self { Some(*output) } else { None }
    }
}

/// A piece of one channel.
#[derive(Clone, Copy)]
pub struct Output<'e> {
    /// Choices are written side by side, so there is an order only within each.
    pub choice: Key,
    pub channel: Key,
    pub stage: Stage,
    pub content: Content,
    pub value: &'e [u8],
}

/// The order in which a model writes the pieces that one event may hold.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Opening,
    Reasoning,
    Text,
    Call,
    Other,
    Finish,
    /// Goes with the text, but may come ahead of it or after it, as log-probabilities do.
    Parallel,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    /// A string that continues the channel's text, and may be split.
    Text { is_required: bool },
    /// One indivisible value, with a hash of as much of it as must match.
    Unit(u64),
    /// As `Unit`, but some engines repeat it in each event, so only the first counts.
    Label(u64),
}

/// Where a reader of events puts the parts of one choice.
pub struct ChoiceParts<'v, 'e> {
    pub choice: Key,
    pub visit: &'v mut dyn FnMut(Part<'e>),
}

impl<'e> ChoiceParts<'_, 'e> {
    pub fn push(&mut self, channel: Key, stage: Stage, content: Content, value: &'e [u8]) {
        (self.visit)(Part::Output(Output { choice: self.choice, channel, stage, content, value }));
    }

    /// A value that is not understood must match as it is written, and is never split.
    pub fn exact(&mut self, channel: Key, stage: Stage, value: &'e [u8]) {
        self.push(channel, stage, Content::Unit(hash(value)), value);
    }

    pub fn text(&mut self, channel: Key, stage: Stage, is_required: bool, value: &'e [u8]) {
        match value {
            [b'"', ..] => self.push(channel, stage, Content::Text { is_required }, value),
            _ => self.exact(channel.child(b"other"), stage, value),
        }
    }

    /// A list with an entry for each token. Only `identity` of an entry must match, because the
    /// last digits of a log-probability depend on what else was in the batch.
    pub fn per_token(&mut self, channel: Key, list: &'e [u8], identity: fn(&[u8]) -> &[u8]) {
        if !list.starts_with(b"[") {
            return self.exact(channel, Stage::Other, list);
        }
        for entry in json::elements(list) {
            self.push(channel, Stage::Parallel, Content::Unit(hash(identity(entry))), entry);
        }
    }
}

/// The token in an entry of log-probabilities.
pub fn token_of(entry: &[u8]) -> &[u8] {
    let mut cursor = json::Cursor::new(entry);
    if cursor.enter(b'{') {
        // This stops short of the alternatives, which are most of the entry.
        while !cursor.leave() {
            if let (b"token", token) = (cursor.value(), cursor.value()) {
                return token;
            }
        }
    }
    b""
}

/// A hash of a JSON value. A string has the same one however it is escaped.
pub fn hash(value: &[u8]) -> u64 {
    let text = json::text(value);
    xxh3_64_with_seed(text.as_deref().unwrap_or(value), text.is_some().into())
}
