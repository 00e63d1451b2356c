//! The routes that pass beyond the common ones: engines' own, and those that the operator adds.

use plimsoll_protocol::Route;

use crate::config::Config;
use crate::fleet::Engine::{self, LlamaCpp, Sglang, Unknown};

/// Whether a path's body names its model, or else the engines that have the path. TEI and TGI are
/// among the unknown ones.
enum Takes {
    Model,
    NoModel(&'static [Engine]),
}

/// Only inference: nothing here changes an engine's state. Each is a `POST`.
fn native(path: &str) -> Option<(Route, Takes)> {
    let inference = |takes| Some((Route::Native, takes));
    match path {
        // vLLM
        "/v1/chat/completions/batch"
        | "/v2/embed"
        | "/cohere/v2/chat"
        | "/generative_scoring"
        | "/inference/v1/generate"
        // SGLang and llama.cpp
        | "/v1/classify"
        | "/v1/reranking"
        // Ollama
        | "/api/chat"
        | "/api/generate"
        | "/api/embed"
        | "/api/embeddings" => inference(Takes::Model),
        "/generate" | "/encode" => inference(Takes::NoModel(&[Sglang, Unknown])),
        "/infill" | "/completion" | "/embedding" => inference(Takes::NoModel(&[LlamaCpp, Unknown])),
        "/embed" | "/embed_all" | "/embed_sparse" | "/similarity" | "/generate_stream" => {
            inference(Takes::NoModel(&[Unknown]))
        }
        "/v1/tokenize" | "/v1/detokenize" => Some((Route::Tokenize, Takes::Model)),
        "/apply-template" => Some((Route::Tokenize, Takes::NoModel(&[LlamaCpp, Unknown]))),
        "/decode" => Some((Route::Tokenize, Takes::NoModel(&[Unknown]))),
        _ => None,
    }
}

pub fn resolve(method: &str, path: &str, config: &Config) -> Option<Route> {
    let is_added = || config.routes.iter().any(|it| it.method == method && it.path == path);
    Route::of(method, path)
        .or_else(|| native(path).filter(|_| method == "POST").map(|(route, _)| route))
        .or_else(|| is_added().then_some(Route::Custom))
}

/// The engines that have `path`, if their clients name no model in it.
pub fn engines_without_model(path: &str) -> Option<&'static [Engine]> {
    match native(path)? {
        (_, Takes::NoModel(engines)) => Some(engines),
        (_, Takes::Model) => None,
    }
}
