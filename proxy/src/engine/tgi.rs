//! Hugging Face's Text Generation Inference and Text Embeddings Inference. Neither can be
//! recognised from a model list.

use super::error::{ErrorCause, ErrorFields};
use super::profile::{EngineProfile, NativeRoute};

pub const PROFILE: EngineProfile = EngineProfile {
    routes: &[
        NativeRoute::inference("/generate").without_model(),
        NativeRoute::inference("/generate_stream").without_model(),
        NativeRoute::inference("/embed").without_model(),
        NativeRoute::inference("/embed_all").without_model(),
        NativeRoute::inference("/embed_sparse").without_model(),
        NativeRoute::inference("/similarity").without_model(),
        NativeRoute::tokenizer("/decode").without_model(),
    ],
    error_cause,
    ..EngineProfile::UNKNOWN
};

fn error_cause(error: &ErrorFields) -> ErrorCause {
    match error.message.as_str() {
        "Model is overloaded" => ErrorCause::Busy,
        message => ErrorCause::Request.when(message.starts_with("Input validation error")),
    }
}
