//! Builds the body of each request that `bench` sends.

use serde_json::{Value, json};

use crate::workload::{ScriptedConversation, Speaker, TokenRun};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum PromptFormat {
    /// /v1/chat/completions
    Chat,
    /// /v1/completions with a text prompt
    Completions,
    /// /v1/completions with token ids below 256: exact lengths, and no tokenizer needed
    TokenIds,
}

impl PromptFormat {
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions | Self::TokenIds => "/v1/completions",
        }
    }
}

#[derive(Debug, Clone, clap::Args)]
pub struct RequestOptions {
    /// How prompts are sent
    #[arg(long, value_enum, default_value_t = PromptFormat::Chat)]
    pub api: PromptFormat,
    /// Ask for whole answers, which show no time to first token
    #[arg(long)]
    pub no_stream: bool,
    /// A JSON object of fields to set in each request; null removes one, such as ignore_eos
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = |text: &str| serde_json::from_str::<JsonFields>(text))]
    pub extra_body: JsonFields,
}

type JsonFields = serde_json::Map<String, Value>;

impl RequestOptions {
    pub fn body(&self, model: &str, conversation: &ScriptedConversation, turn: usize) -> Vec<u8> {
        let segments = conversation.prompt(turn);
        let (field, prompt) = match self.api {
            PromptFormat::Chat => ("messages", messages(segments)),
            PromptFormat::Completions => {
                let mut text = String::new();
                segments.for_each(|segment| segment.write_text(&mut text));
                ("prompt", text.into())
            }
            PromptFormat::TokenIds => ("prompt", segments.flat_map(TokenRun::token_ids).collect()),
        };
        let fields = [
            ("model", model.into()),
            (field, prompt),
            ("max_tokens", conversation.turns[turn].answer.tokens.into()),
            ("temperature", 0.into()),
            ("ignore_eos", true.into()),
            ("stream", (!self.no_stream).into()),
            (
                "stream_options",
                if self.no_stream { Value::Null } else { json!({"include_usage": true}) },
            ),
        ];
        let mut body: JsonFields =
            fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        body.extend(self.extra_body.clone());
        body.retain(|_, value| !value.is_null());
        serde_json::to_vec(&body).expect("a JSON value can be written")
    }
}

/// Adjacent runs of one speaker become one message, since many templates insist that roles
/// alternate.
fn messages<'a>(segments: impl Iterator<Item = &'a TokenRun>) -> Value {
    let segments: Vec<_> = segments.collect();
    let message = |run: &[&TokenRun]| {
        let mut content = String::new();
        run.iter().for_each(|segment| segment.write_text(&mut content));
        let role = match run[0].role {
            Speaker::System => "system",
            Speaker::User => "user",
            Speaker::Assistant => "assistant",
        };
        Value::from_iter([("role", role.to_owned()), ("content", content)])
    };
    segments.chunk_by(|a, b| a.role == b.role).map(message).collect()
}
