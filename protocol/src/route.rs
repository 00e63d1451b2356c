//! The public routes, and which of them count as load.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

const INPUT_ITEMS: &str = "/input_items";

/// A route that clients may call. Paths match exactly: no other spelling reaches a replica.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Chat,
    Completions,
    Responses,
    /// Reads, cancels or deletes a response that one replica holds.
    StoredResponse,
    Messages,
    Embeddings,
    Pooling,
    Score,
    Rerank,
    Audio,
    Tokenize,
    /// An engine's own API. Only the proxy knows these paths, so [`Route::of`] never returns it.
    Native,
    /// A route from the proxy's `routes` setting. [`Route::of`] never returns it.
    Custom,
    Models,
    /// One entry of the model list.
    Model,
    Health,
    Ready,
    Load,
}

impl Route {
    /// The route of a request, whose `path` has no query string.
    pub fn of(method: &str, path: &str) -> Option<Self> {
        Some(match (method, path) {
            ("POST", "/v1/chat/completions") => Self::Chat,
            ("POST", "/v1/completions") => Self::Completions,
            ("POST", "/v1/responses") => Self::Responses,
            ("POST", "/v1/messages") => Self::Messages,
            ("POST", "/v1/embeddings") => Self::Embeddings,
            ("POST", "/pooling" | "/classify") => Self::Pooling,
            ("POST", "/score" | "/v1/score") => Self::Score,
            ("POST", "/rerank" | "/v1/rerank" | "/v2/rerank") => Self::Rerank,
            (
                "POST",
                "/v1/audio/transcriptions" | "/v1/audio/translations" | "/v1/audio/speech",
            ) => Self::Audio,
            ("POST", "/tokenize" | "/detokenize" | "/v1/messages/count_tokens") => Self::Tokenize,
            ("GET", "/v1/models") => Self::Models,
            ("GET", _) if Self::model_id(path).is_some() => Self::Model,
            ("GET" | "HEAD", "/health") => Self::Health,
            ("GET" | "HEAD", "/ready") => Self::Ready,
            ("GET" | "HEAD", "/load") => Self::Load,
            _ => return Self::stored_response_id(method, path).map(|_| Self::StoredResponse),
        })
    }

    /// The id in the path of a [`Route::Model`]. Clients may or may not escape its slashes.
    pub fn model_id(path: &str) -> Option<Cow<'_, str>> {
        let id = path.strip_prefix("/v1/models/").filter(|id| !id.is_empty())?;
        Some(percent_decode_str(id).decode_utf8_lossy())
    }

    /// The id in the path of a [`Route::StoredResponse`].
    pub fn stored_response_id<'a>(method: &str, path: &'a str) -> Option<&'a str> {
        let rest = path.strip_prefix("/v1/responses/")?;
        let id = match method {
            "GET" => rest.strip_suffix(INPUT_ITEMS).unwrap_or(rest),
            "DELETE" => rest,
            "POST" => rest.strip_suffix("/cancel")?,
            _ => return None,
        };
        Self::is_response_id(id).then_some(id)
    }

    /// Whether `id` can stand in the path of a [`Route::StoredResponse`].
    pub fn is_response_id(id: &str) -> bool {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
        !id.is_empty() && id.bytes().all(is_plain)
    }

    /// Whether the path of a [`Route::StoredResponse`] asks for the response's input.
    pub fn lists_input_items(path: &str) -> bool {
        path.ends_with(INPUT_ITEMS)
    }

    /// Whether a request on the route runs the model.
    pub fn counts_as_load(self) -> bool {
        !matches!(self, Self::StoredResponse | Self::Tokenize | Self::Models | Self::Model)
            && self.needs_key()
    }

    #[inline]
    pub fn generates_text(self) -> bool {
        matches!(self, Self::Chat | Self::Completions | Self::Responses | Self::Messages)
    }

    /// Whether the route is refused without a key, where keys are set.
    pub fn needs_key(self) -> bool {
        !matches!(self, Self::Health | Self::Ready | Self::Load)
    }

    /// A label for metrics and logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Chat => "chat",
            Self::Completions => "completions",
            Self::Responses => "responses",
            Self::StoredResponse => "stored_response",
            Self::Messages => "messages",
            Self::Embeddings => "embeddings",
            Self::Pooling => "pooling",
            Self::Score => "score",
            Self::Rerank => "rerank",
            Self::Audio => "audio",
            Self::Tokenize => "tokenize",
            Self::Native => "native",
            Self::Custom => "custom",
            Self::Models | Self::Model => "models",
            Self::Health => "health",
            Self::Ready => "ready",
            Self::Load => "load",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_routes_and_other_spellings_are_not_public() {
        for path in [
            "/sleep",
            "/v1/load_lora_adapter",
            "/v1/../sleep",
            "//v1/completions",
            "/v1/responses/../../sleep/cancel",
            "/v1/responses/%2e%2e/cancel",
            "/v1/responses//cancel",
        ] {
            assert_eq!(Route::of("POST", path), None, "{path}");
            assert_eq!(Route::of("GET", path), None, "{path}");
        }
    }

    #[test]
    fn a_model_id_may_hold_slashes() {
        for path in ["/v1/models/org/name", "/v1/models/org%2Fname"] {
            assert_eq!(Route::of("GET", path), Some(Route::Model));
            assert_eq!(Route::model_id(path).unwrap(), "org/name");
            assert_eq!(Route::of("DELETE", path), None);
        }
    }

    #[test]
    fn only_inference_counts_as_load() {
        let counts = |method, path| Route::of(method, path).unwrap().counts_as_load();
        assert!(counts("POST", "/v1/chat/completions"));
        assert!(counts("POST", "/v1/audio/transcriptions"));
        assert!(!counts("POST", "/tokenize"));
        assert!(!counts("POST", "/v1/responses/resp_1/cancel"));
        assert!(!counts("GET", "/v1/models"));
        assert!(!counts("GET", "/load"));
    }
}
