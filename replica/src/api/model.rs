//! The model as clients see it: its names, its text side and the engine that runs it.

mod files;

use std::sync::{Arc, OnceLock};

use plimsoll_protocol::ApiError;
use serde_json::{Value, json};

pub use files::TextFiles;

use super::fields::brief;
use super::sampling::Defaults;
use super::workers::Workers;
use super::{Reply, unix_seconds};
use crate::engine::{Engine, Generator, Work};
use crate::settings::Settings;
use crate::text::{ChatTemplate, Grammars, THINK_CLOSE, THINK_OPEN, Tokenizer, Vocabulary};

pub struct Model {
    /// Never empty. Responses carry the first.
    pub(super) names: Vec<String>,
    pub(super) engine: Engine,
    pub(super) vocabulary: Arc<Vocabulary>,
    pub(super) defaults: Defaults,
    pub(super) eos_tokens: Vec<u32>,
    /// Texts to embed are put in lower case first.
    pub(super) lower_case: bool,
    pub(super) text_workers: Workers,
    /// Apart from the others, so that slow schemas cannot hold up long prompts.
    pub(super) grammar_workers: Workers,
    root: String,
    created: u64,
    tokenizer: Option<Tokenizer>,
    template: Option<ChatTemplate>,
    /// Built on first use: it costs time and memory that many replicas never need.
    grammars: OnceLock<anyhow::Result<Grammars>>,
}

impl Model {
    pub fn new(settings: &Settings, mut files: TextFiles, mut engine: Engine) -> Self {
        let (tokenizer, vocabulary) = files.tokenizer.unzip();
        if tokenizer.is_none() {
            tracing::warn!("the model has no tokenizer.json, so prompts must be token ids");
        }
        if let (Work::Embed(_), None) = (&engine.work, settings.model_options.max_model_len) {
            let trained_for = files.sentences.max_seq_length.unwrap_or(usize::MAX);
            engine.max_tokens = engine.max_tokens.min(trained_for);
        }
        files.eos_tokens.retain(|&id| (id as usize) < engine.vocabulary_size);
        Self {
            names: settings.served_names.clone(),
            vocabulary: vocabulary
                .unwrap_or_else(|| Vocabulary::numeric(engine.vocabulary_size))
                .into(),
            engine,
            defaults: files.defaults,
            eos_tokens: files.eos_tokens,
            lower_case: files.sentences.do_lower_case,
            text_workers: Workers::new(),
            grammar_workers: Workers::new(),
            root: settings.model.clone(),
            created: unix_seconds(),
            tokenizer,
            template: files.template,
            grammars: OnceLock::new(),
        }
    }

    pub fn max_tokens(&self) -> usize {
        self.engine.max_tokens
    }

    /// The answer to `GET /v1/models`.
    pub fn listing(&self) -> Reply {
        let cards: Vec<_> = self.names.iter().map(|name| self.card(name)).collect();
        Reply::json(&json!({"object": "list", "data": cards}))
    }

    /// The answer to `GET /v1/models/ID`.
    pub fn retrieve(&self, id: &str) -> Result<Reply, ApiError> {
        self.check_name(Some(id.to_owned()))?;
        Ok(Reply::json(&self.card(id)))
    }

    fn card(&self, name: &str) -> Value {
        json!({
            "id": name,
            "object": "model",
            "created": self.created,
            "owned_by": "plimsoll",
            "root": self.root,
            "parent": null,
            "max_model_len": self.engine.max_tokens,
        })
    }

    pub(super) fn check_name(&self, name: Option<String>) -> Result<(), ApiError> {
        let Some(name) = name.filter(|name| !name.is_empty() && !self.names.contains(name)) else {
            return Ok(());
        };
        let served = self.names.join("`, `");
        let message = format!("The model `{}` does not exist. This is `{served}`.", brief(name));
        Err(ApiError::new(404, message).with_param("model").with_code("model_not_found"))
    }

    pub(super) fn tokenizer(&self) -> Result<&Tokenizer, ApiError> {
        let message = "This model has no tokenizer.json. Send token ids to /v1/completions.";
        self.tokenizer.as_ref().ok_or_else(|| ApiError::new(400, message))
    }

    pub(super) fn template(&self) -> Result<&ChatTemplate, ApiError> {
        let message = "This model has no chat template. Use /v1/completions, or start the \
                       replica with --chat-template FILE.";
        self.template.as_ref().ok_or_else(|| ApiError::invalid("messages", message))
    }

    pub(super) fn generator(&self) -> Result<&Generator, ApiError> {
        match &self.engine.work {
            Work::Generate(generator) => Ok(generator),
            _ => Err(self.wrong_route()),
        }
    }

    pub(super) fn wrong_route(&self) -> ApiError {
        let routes = match self.engine.work {
            Work::Generate(_) => "/v1/chat/completions and /v1/completions",
            Work::Embed(_) => "/v1/embeddings",
            Work::Rerank(_) => "/v1/rerank",
        };
        ApiError::invalid("model", format!("The model `{}` serves only {routes}.", self.names[0]))
    }

    /// The tokens around the model's reasoning, if it reasons and has a token for each end.
    pub(super) fn think_tokens(&self) -> Option<[u32; 2]> {
        let tokenizer = self.tokenizer.as_ref()?;
        self.template.as_ref().filter(|template| template.reasons)?;
        Some([tokenizer.id(THINK_OPEN)?, tokenizer.id(THINK_CLOSE)?])
    }

    pub(super) fn grammars(&self) -> Result<&Grammars, ApiError> {
        self.tokenizer()?;
        let built = self.grammars.get_or_init(|| {
            let size = self.engine.vocabulary_size;
            Grammars::new(&self.vocabulary, size, &self.eos_tokens, self.think_tokens())
        });
        built.as_ref().map_err(|error| {
            ApiError::new(400, format!("This model's output cannot be constrained: {error}."))
        })
    }
}
