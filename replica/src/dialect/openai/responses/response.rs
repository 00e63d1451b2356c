//! Encodes the response object, the events that open and close its stream, and stores it.

use std::sync::Arc;

use bytes::Bytes;
use plimsoll_protocol::ApiError;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::conversation::Conversation;
use super::echo::RequestEcho;
use super::events::{EventSink, Member};
use super::item_json::{ItemJson, Status};
use super::output::OutputBuilder;
use crate::dialect::Payload;
use crate::dialect::generate::{MAX_INLINE_LOGPROBS, ResponseEncoder};
use crate::inference::{GenerationEvent, GenerationUsage};
use crate::store::{ResponseKey, ResponseStore};

pub struct ResponsesEncoder {
    echo: RequestEcho,
    output: OutputBuilder,
    /// `None` if the response is not to be stored.
    pending: Option<PendingTurn>,
    sequence_number: u64,
}

/// All that is needed to store a response, but the response.
pub struct PendingTurn {
    pub store: Arc<ResponseStore>,
    pub key: ResponseKey,
    pub conversation: Conversation,
}

#[derive(Serialize)]
struct ResponseJson<'a> {
    #[serde(flatten)]
    echo: &'a RequestEcho,
    status: Status,
    incomplete_details: Option<Member<&'static str>>,
    store: bool,
    output: Vec<ItemJson<'a>>,
    usage: Option<Value>,
}

impl ResponsesEncoder {
    pub(super) fn new(
        echo: RequestEcho,
        output: OutputBuilder,
        pending: Option<PendingTurn>,
    ) -> Self {
        Self { echo, output, pending, sequence_number: 0 }
    }

    fn response(&self, usage: Option<GenerationUsage>) -> Box<RawValue> {
        let status = self.output.status;
        let response = ResponseJson {
            echo: &self.echo,
            status,
            incomplete_details: (status == Status::Incomplete)
                .then_some(Member("reason", "max_output_tokens")),
            store: self.pending.is_some(),
            output: self.output.json(),
            usage: usage.map(|usage| {
                json!({
                    "input_tokens": usage.prompt,
                    "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                    "output_tokens": usage.output,
                    "output_tokens_details": {"reasoning_tokens": self.output.reasoning_tokens},
                    "total_tokens": usage.prompt + usage.output,
                })
            }),
        };
        to_raw_value(&response).expect("responses have only string keys")
    }

    /// The final response. It is stored first, so that a client can build on it as soon as it has it.
    /// If the store cannot take it, it says `store: false`.
    fn finish(&mut self, usage: GenerationUsage) -> Box<RawValue> {
        let response = self.response(Some(usage));
        let Some(PendingTurn { store, key, conversation }) = self.pending.take() else {
            return response;
        };
        let (json, output) = (Bytes::from(response.get().to_owned()), self.output.to_items());
        let is_stored = store.insert(key, json, conversation.previous, conversation.input, output);
        if is_stored { response } else { self.response(Some(usage)) }
    }

    fn repeats_many_logprobs(&self, usage: GenerationUsage) -> bool {
        self.output.has_logprobs() && usage.output > MAX_INLINE_LOGPROBS
    }

    fn sink<'a>(&'a mut self, out: &'a mut Vec<u8>) -> EventSink<'a> {
        EventSink::Stream { out, sequence_number: &mut self.sequence_number }
    }
}

/// Before slow `work`, moves the thread's other tasks away.
fn run<T>(is_slow: bool, work: impl FnOnce() -> T) -> T {
    if is_slow { tokio::task::block_in_place(work) } else { work() }
}

impl ResponseEncoder for ResponsesEncoder {
    const READS_STORE: bool = true;

    fn write_event(&mut self, event: GenerationEvent, out: &mut Vec<u8>) {
        if event.start.is_some() {
            let opening = Member("response", self.response(None));
            self.sink(out).write("response.created", &opening);
            self.sink(out).write("response.in_progress", &opening);
        }
        let is_slow = event.end.is_some() && self.repeats_many_logprobs(event.usage);
        let sequence_number = &mut self.sequence_number;
        run(is_slow, || self.output.push(event, &mut EventSink::Stream { out, sequence_number }));
    }

    fn write_end(&mut self, usage: GenerationUsage, out: &mut Vec<u8>) {
        let is_cut = self.output.status == Status::Incomplete;
        let kind = if is_cut { "response.incomplete" } else { "response.completed" };
        let response = run(self.repeats_many_logprobs(usage), || self.finish(usage));
        let closing = Member("response", response);
        self.sink(out).write(kind, &closing);
    }

    /// OpenAI's types have the error's members in the event itself, and its clients raise only an
    /// event that has them under `error`.
    fn write_error(&mut self, error: &ApiError, out: &mut Vec<u8>) {
        let mut members: Value = serde_json::from_slice(&error.body()).expect("it is JSON");
        for name in ["code", "message", "param"] {
            members[name] = members["error"][name].clone();
        }
        self.sink(out).write("error", &members);
    }

    fn accumulate(&mut self, event: GenerationEvent) {
        self.output.push(event, &mut EventSink::Nowhere);
    }

    fn into_whole(mut self, usage: GenerationUsage) -> Payload {
        Payload::Json(String::from(Box::<str>::from(self.finish(usage))).into())
    }
}
