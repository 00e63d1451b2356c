//! What `up` prints when the fleet is ready: where it is, and a request to try for each model.

use plimsoll_model::config::{EncoderTask, ModelKind};
use plimsoll_replica::API_KEY_VARIABLE;
use serde_json::{Value, json};

const QUESTION: &str = "What is the capital of France?";
/// Holds a key from the file. The proxy would refuse to start with one in [`API_KEY_VARIABLE`].
const FILE_KEY_VARIABLE: &str = "KEY";

pub struct Greeting {
    pub url: String,
    pub admin_url: String,
    pub replicas: usize,
    pub needs_key: bool,
    /// The proxy accepts the key in [`API_KEY_VARIABLE`].
    pub has_key: bool,
}

impl Greeting {
    /// Each model is given with the name under which it is served.
    pub fn text(&self, models: &[(Option<Value>, &ModelKind)]) -> String {
        let Self { url, admin_url, replicas, needs_key, has_key } = self;
        let variable = if *has_key { API_KEY_VARIABLE } else { FILE_KEY_VARIABLE };
        let key = format!(" -H \"Authorization: Bearer ${variable}\"");
        let key = if *needs_key { &key } else { "" };
        let curl = |(name, kind): &(Option<Value>, &ModelKind)| {
            let (route, mut body) = example(kind);
            body["model"] = json!(name);
            let body = body.to_string().replace('\'', r"\u0027");
            format!(
                "  curl {url}/v1/{route} -H 'Content-Type: application/json'{key} -d '{body}'\n"
            )
        };
        let hint = format!(", with one of your keys in {variable}");
        format!(
            "\nPlimsoll is ready at {url}/v1 with {replicas} replica{}, and its dashboard is at {admin_url}\nTry{}:\n\n{}",
            if *replicas == 1 { "" } else { "s" },
            if *needs_key && !has_key { &hint } else { "" },
            models.iter().map(curl).collect::<String>(),
        )
    }
}

fn example(kind: &ModelKind) -> (&'static str, Value) {
    match kind {
        ModelKind::Encoder(encoder) if matches!(encoder.task, EncoderTask::Score { .. }) => {
            ("rerank", json!({"model": null, "query": QUESTION, "documents": ["Paris", "Rome"]}))
        }
        ModelKind::Encoder(_) => ("embeddings", json!({"model": null, "input": QUESTION})),
        ModelKind::Decoder(_) => {
            let messages = json!([{"role": "user", "content": QUESTION}]);
            let body =
                json!({"model": null, "messages": messages, "temperature": 0, "max_tokens": 64});
            ("chat/completions", body)
        }
    }
}
