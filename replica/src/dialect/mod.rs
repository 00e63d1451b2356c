//! The APIs. Each is a codec: it decodes a JSON body to one of the requests of `inference`, and
//! encodes what comes back. No other module knows an API's field names or shapes.
//!
//! A generating API is a `decode` function and a `ResponseEncoder`, which `generate` joins.

mod anthropic;
mod context;
mod fields;
mod generate;
mod identity;
mod openai;
mod resume;
mod stream_writer;

use std::sync::Arc;

use bytes::Bytes;
use futures::stream::BoxStream;
use plimsoll_protocol::{ApiError, Route};
use serde::Serialize;

pub use openai::models::{list_models, retrieve_model};
pub use openai::responses::serve_stored;

use crate::inference::{Caller, GenerationUsage, ServedModel};
use fields::BodyFields;
use generate::generate;
use openai::{chat, completions, embeddings, rerank, responses, tokenize};

/// A body up to this size is decoded where it arrives: another thread would only add a delay.
const SMALL_BODY_BYTES: usize = 8 << 10;

/// A route whose JSON body one of the codecs reads.
#[derive(Clone, Copy)]
pub enum ApiRoute {
    Chat,
    Completions,
    Messages,
    CountTokens,
    Responses,
    Embeddings,
    Rerank,
    Tokenize,
    Detokenize,
}

impl ApiRoute {
    pub fn of(route: Route, path: &str) -> Option<Self> {
        Some(match (route, path) {
            (Route::Chat, _) => Self::Chat,
            (Route::Completions, _) => Self::Completions,
            (Route::Messages, _) => Self::Messages,
            (Route::Tokenize, "/v1/messages/count_tokens") => Self::CountTokens,
            (Route::Responses, _) => Self::Responses,
            (Route::Embeddings, _) => Self::Embeddings,
            (Route::Rerank, _) => Self::Rerank,
            (Route::Tokenize, "/tokenize") => Self::Tokenize,
            (Route::Tokenize, "/detokenize") => Self::Detokenize,
            _ => return None,
        })
    }

    pub async fn respond(
        self,
        model: &Arc<ServedModel>,
        body: impl BodyBytes,
        caller: Caller,
    ) -> Result<Payload, ApiError> {
        match self {
            Self::Chat => generate(model, body, caller, chat::decode).await,
            Self::Completions => generate(model, body, caller, completions::decode).await,
            Self::Messages => generate(model, body, caller, anthropic::decode).await,
            Self::CountTokens => read_body(model, body, anthropic::count_tokens).await,
            Self::Responses => generate(model, body, caller, responses::decode).await,
            Self::Embeddings => embeddings::respond(model, body).await,
            Self::Rerank => rerank::respond(model, body).await,
            Self::Tokenize => read_body(model, body, tokenize::tokenize).await,
            Self::Detokenize => read_body(model, body, tokenize::detokenize).await,
        }
    }
}

/// A request's whole body. Dropping it returns its memory to the server's budget.
pub trait BodyBytes: AsRef<[u8]> + Send + 'static {}

impl<T: AsRef<[u8]> + Send + 'static> BodyBytes for T {}

/// Server-sent events. An error breaks the connection, so that a cut answer never looks whole.
pub type SseStream = BoxStream<'static, Result<Bytes, ApiError>>;

/// The body of a response with status 200.
pub enum Payload {
    Json(Bytes),
    /// With the usage as the first event leaves it, if the head is to give that.
    Events(SseStream, Option<GenerationUsage>),
    Metrics(String),
}

impl Payload {
    pub fn json(value: &impl Serialize) -> Self {
        Self::Json(serde_json::to_vec(value).expect("responses have only string keys").into())
    }
}

/// Gives the body's fields to `read`, on a worker thread if the body is large.
async fn read_body<T: Send + 'static>(
    model: &Arc<ServedModel>,
    body: impl BodyBytes,
    read: impl FnOnce(&ServedModel, &BodyFields) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let (shared, is_large) = (model.clone(), body.as_ref().len() > SMALL_BODY_BYTES);
    let reading = move || read(&shared, &parse_body(&shared, body.as_ref())?);
    model.text_workers.run_if(is_large, reading).await
}

/// Every API names its model in `model`, which is checked here.
fn parse_body<'a>(model: &ServedModel, body: &'a [u8]) -> Result<BodyFields<'a>, ApiError> {
    let fields = BodyFields::parse(body)?;
    model.check_name(fields.get("model")?.unwrap_or_default())?;
    Ok(fields)
}
