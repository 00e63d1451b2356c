//! Gathers a generation's events into output items, and writes the events that tell of each item.
//!
//! One item is open at a time. It closes when output of another kind comes, or at the end.

use plimsoll_protocol::stored;
use serde::Serialize;

use super::custom_input::InputDecoder;
use super::events::{ContentEvent, ContentEventNames, EventSink, ItemEvent, Member};
use super::item_json::{ItemJson, PartJson, Status, id_prefix};
use super::text_logprobs::{LogprobList, TextLogprobs};
use super::tools::ToolNames;
use crate::dialect::identity::ResponseIdentity;
use crate::dialect::openai::envelope::merge_field;
use crate::dialect::openai::logprobs::ChatLogprobs;
use crate::inference::{FinishReason, GenerationEvent};
use crate::output::OutputPart;
use crate::store::{Item, ItemKind, Role, ToolKind, ToolName};

const ANSWER: ItemKind = ItemKind::Message(Role::Assistant);

pub struct OutputBuilder {
    response_id: String,
    identity: ResponseIdentity,
    tools: ToolNames,
    logprobs: Option<TextLogprobs>,
    encodes_reasoning: bool,
    items: Vec<OutputItem>,
    /// Set while a custom tool's call is open.
    custom_input: Option<InputDecoder>,
    pub status: Status,
    /// The output's tokens up to the last that added to the reasoning.
    pub reasoning_tokens: usize,
}

struct OutputItem {
    item: Item,
    index: usize,
    status: Status,
    logprobs: Option<ChatLogprobs>,
}

impl OutputBuilder {
    pub fn new(
        response_id: String,
        identity: ResponseIdentity,
        tools: ToolNames,
        logprobs: Option<TextLogprobs>,
        encodes_reasoning: bool,
    ) -> Self {
        Self {
            response_id,
            identity,
            tools,
            logprobs,
            encodes_reasoning,
            items: Vec::new(),
            custom_input: None,
            status: Status::InProgress,
            reasoning_tokens: 0,
        }
    }

    pub fn json(&self) -> Vec<ItemJson<'_>> {
        self.items.iter().map(|item| item.json(self.encodes_reasoning)).collect()
    }

    pub fn has_logprobs(&self) -> bool {
        self.logprobs.is_some()
    }

    pub fn to_items(&self) -> Vec<Item> {
        self.items.iter().map(|output| output.item.clone()).collect()
    }

    pub fn push(&mut self, event: GenerationEvent, sink: &mut EventSink) {
        if let Some((held, (token, scores))) =
            self.logprobs.as_mut().zip(event.token.zip(event.logprobs))
        {
            held.push(token, scores);
        }
        for part in event.parts {
            if let Some(held) = &mut self.logprobs
                && !matches!(part, OutputPart::Text(_))
            {
                held.skip();
            }
            self.push_part(part, event.usage.output, sink);
        }
        match event.end.map(|end| end.reason) {
            None => return,
            Some(FinishReason::Length) => self.status = Status::Incomplete,
            Some(_) => {
                self.status = Status::Completed;
                // Agents look for a message or a call, and ask again if there is neither.
                if matches!(self.open_kind(), None | Some(ItemKind::Reasoning)) {
                    self.open(ANSWER, sink);
                }
            }
        }
        self.close(self.status, sink);
    }

    fn push_part(&mut self, part: OutputPart, output_tokens: usize, sink: &mut EventSink) {
        match part {
            OutputPart::Reasoning(text) => {
                if !matches!(self.open_kind(), Some(ItemKind::Reasoning)) {
                    self.open(ItemKind::Reasoning, sink);
                }
                self.reasoning_tokens = output_tokens;
                self.append(&text, None, sink);
            }
            OutputPart::Text(text) => {
                let is_first = !matches!(self.open_kind(), Some(ItemKind::Message(_)));
                if is_first {
                    self.open(ANSWER, sink);
                }
                let logprobs = self.logprobs.as_mut().and_then(|held| held.take(&text, is_first));
                self.append(&text, logprobs, sink);
            }
            OutputPart::CallStart { index, name } => {
                // A model may make a name up. The client is the one to tell it so.
                let (kind, tool) = (self.tools.get(&name).cloned())
                    .unwrap_or((ToolKind::Function, ToolName { namespace: None, name }));
                let call_id = self.identity.call_id(0, index);
                self.open(ItemKind::Call { call_id, kind, tool }, sink);
                self.custom_input = (kind == ToolKind::Custom).then(InputDecoder::default);
            }
            OutputPart::CallArguments { json, .. } => {
                let input = self.custom_input.as_mut().map(|decoder| decoder.push(&json));
                self.append(&input.unwrap_or(json), None, sink);
            }
        }
    }

    fn open_kind(&self) -> Option<&ItemKind> {
        self.items.last().map(|open| &open.item.kind)
    }

    fn open(&mut self, kind: ItemKind, sink: &mut EventSink) {
        self.close(Status::Completed, sink);
        let index = self.items.len();
        let id = stored::item_id(id_prefix(&kind), &self.response_id, index);
        let item = Item { id, kind, text: String::new() };
        let open = OutputItem { item, index, status: Status::InProgress, logprobs: None };
        let item = open.json(false);
        sink.write("response.output_item.added", &ItemEvent { output_index: index, item });
        if open.has_part() {
            sink.write("response.content_part.added", &open.event("part", PartJson(item), None));
        }
        self.items.push(open);
    }

    fn append(&mut self, text: &str, logprobs: Option<ChatLogprobs>, sink: &mut EventSink) {
        let Some(open) = self.items.last_mut().filter(|_| !text.is_empty()) else { return };
        let list = open.listed(logprobs.as_ref());
        sink.write(open.event_names().delta, &open.event("delta", text, list));
        open.item.text.push_str(text);
        merge_field(&mut open.logprobs, logprobs, ChatLogprobs::extend);
    }

    fn close(&mut self, status: Status, sink: &mut EventSink) {
        let Some(open) = self.items.last_mut() else { return };
        open.status = status;
        let (names, list) = (open.event_names(), open.listed(open.logprobs.as_ref()));
        sink.write(names.done, &open.event(names.whole_key, &open.item.text, list));
        let item = open.json(self.encodes_reasoning);
        if open.has_part() {
            sink.write("response.content_part.done", &open.event("part", PartJson(item), None));
        }
        sink.write("response.output_item.done", &ItemEvent { output_index: open.index, item });
    }
}

impl OutputItem {
    fn json(&self, encodes_reasoning: bool) -> ItemJson<'_> {
        let logprobs = LogprobList(self.logprobs.as_ref());
        ItemJson { item: &self.item, status: self.status, logprobs, encodes_reasoning }
    }

    fn has_part(&self) -> bool {
        !matches!(self.item.kind, ItemKind::Call { .. })
    }

    /// The events of a message's text list log-probabilities, even if there are none.
    fn listed<'a>(&self, logprobs: Option<&'a ChatLogprobs>) -> Option<LogprobList<'a>> {
        matches!(self.item.kind, ItemKind::Message(_)).then_some(LogprobList(logprobs))
    }

    fn event_names(&self) -> &'static ContentEventNames {
        ContentEventNames::of(&self.item.kind)
    }

    fn event<'a, T: Serialize>(
        &'a self,
        key: &'static str,
        value: T,
        logprobs: Option<LogprobList<'a>>,
    ) -> ContentEvent<'a, T> {
        ContentEvent {
            item_id: &self.item.id,
            output_index: self.index,
            content_index: self.has_part().then_some(0),
            content: Member(key, value),
            logprobs,
        }
    }
}
