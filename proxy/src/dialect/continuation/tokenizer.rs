//! Asks the next upstream how it reads a prompt, through its `/tokenize` and `/detokenize`.

use plimsoll_protocol::json;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Declined;

/// How many tokens that two prompts share are decoded with the parts that differ, so that both
/// parts are decoded in the same context.
const CONTEXT_TOKENS: usize = 4;

/// The way to the upstream that is to continue a stream.
pub trait TokenizerRoutes: Send {
    type Error: From<Declined> + Send;

    /// Posts `body` to `path`, and gives the response's status and body.
    fn post(
        &mut self,
        path: &str,
        body: &[u8],
    ) -> impl Future<Output = Result<(u16, Vec<u8>), Self::Error>> + Send;
}

pub(super) struct RemoteTokenizer<R> {
    pub routes: R,
    pub model: Option<Value>,
}

impl<R: TokenizerRoutes> RemoteTokenizer<R> {
    /// The tokens of the prompt of the request in `body`.
    pub async fn tokenize_request(&mut self, body: &[u8]) -> Result<Vec<u32>, R::Error> {
        self.ask("/tokenize", body, "tokens").await
    }

    /// The tokens of `text` alone.
    pub async fn tokenize_text(&mut self, text: &str) -> Result<Vec<u32>, R::Error> {
        let body = json!({"model": self.model, "prompt": text, "add_special_tokens": false});
        self.tokenize_request(body.to_string().as_bytes()).await
    }

    /// Whether the prompt `new` decodes to the prompt `old` and then `text`.
    pub async fn is_extension(
        &mut self,
        new: &[u32],
        old: &[u32],
        text: &str,
    ) -> Result<bool, R::Error> {
        let shared = new.iter().zip(old).take_while(|(new, old)| new == old).count();
        let from = shared.saturating_sub(CONTEXT_TOKENS);
        let old = self.detokenize(&old[from..]).await?;
        let new = self.detokenize(&new[from..]).await?;
        Ok(new.strip_prefix(&old) == Some(text))
    }

    async fn detokenize(&mut self, ids: &[u32]) -> Result<String, R::Error> {
        let body = json!({"model": self.model, "tokens": ids});
        self.ask("/detokenize", body.to_string().as_bytes(), "prompt").await
    }

    async fn ask<T: DeserializeOwned>(
        &mut self,
        path: &str,
        body: &[u8],
        field: &str,
    ) -> Result<T, R::Error> {
        let (status, body) = self.routes.post(path, body).await?;
        json::member(&body, field).and_then(json::parse).ok_or_else(|| {
            let why = format!("The next replica's {path} answered {status}, without `{field}`.");
            Declined(why).into()
        })
    }
}
