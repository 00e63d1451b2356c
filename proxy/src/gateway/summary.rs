//! What the proxy needs to know about a request body, found in one pass.

use std::ops::Range;

use bytes::Bytes;
use futures::FutureExt;
use plimsoll_protocol::skip::{MAX_DEPTH, ScanError};
use plimsoll_protocol::{ApiError, Route};

use super::json;

#[derive(Debug, Default)]
pub struct Summary {
    pub model: Option<String>,
    /// The body may name a model in a way that only the replica can read.
    pub is_model_unreadable: bool,
    pub streamed: bool,
    pub wants_usage: bool,
    /// How many choices the answer will have, or 0 if that cannot be read.
    pub choices: usize,
    pub max_tokens: Option<u32>,
    pub previous_response_id: Option<String>,
    /// It is a response that the replica may store.
    pub may_be_stored: bool,
    /// The id that the client chose for that response; empty if it is no string.
    pub chosen_id: Option<String>,
    /// Where the prompt's parts lie in the body, in the order in which an engine reads them.
    pub prompt: [Range<usize>; 5],
    /// Whether the answer could go on from its text alone, on another replica.
    pub continuable: bool,
}

impl Summary {
    /// A body that cannot be read is left for the replica to judge, wherever that is safe.
    pub fn of(route: Route, content_type: &str, body: &Bytes) -> Result<Self, ApiError> {
        let continuable = matches!(route, Route::Chat | Route::Completions);
        let may_be_stored = route == Route::Responses;
        let mut summary = Self { continuable, may_be_stored, choices: 1, ..Self::default() };
        let place = |value: &[u8]| {
            let start = value.as_ptr().addr() - body.as_ptr().addr();
            start..start + value.len()
        };
        let scanned = json::members(body, |key, value| match key {
            b"model" => {
                (summary.model, summary.prompt[0]) = (json::parse(value), place(value));
                summary.is_model_unreadable = summary.model.is_none() && json::is_set(value);
            }
            b"cache_salt" => summary.prompt[1] = place(value),
            b"tools" => summary.prompt[2] = place(value),
            b"system" | b"instructions" => summary.prompt[3] = place(value),
            b"messages" | b"prompt" | b"input" => summary.prompt[4] = place(value),
            b"stream" => summary.streamed = json::parse(value) == Some(true),
            b"stream_options" => {
                summary.wants_usage =
                    json::member(value, "include_usage").and_then(json::parse) == Some(true);
            }
            b"n" if json::is_set(value) => {
                summary.choices = json::parse(value).unwrap_or(0);
            }
            b"store" if route == Route::Responses => {
                summary.may_be_stored = json::parse(value) != Some(false);
            }
            b"request_id" if route == Route::Responses => {
                summary.chosen_id =
                    (value != b"null").then(|| json::parse(value).unwrap_or_default());
            }
            b"max_tokens" | b"max_completion_tokens" | b"max_output_tokens" => {
                let limit = json::parse::<Option<u32>>(value);
                summary.continuable &= limit.is_some();
                summary.max_tokens = limit.flatten().or(summary.max_tokens);
            }
            b"previous_response_id" if route == Route::Responses => {
                summary.previous_response_id = json::parse(value);
            }
            _ => summary.continuable &= !breaks_on_restart(key, value),
        });
        summary.model.take_if(|model| model.is_empty());
        if route == Route::Completions && summary.streamed {
            let prompts = prompt_count(&body[summary.prompt[4].clone()]);
            summary.choices = summary.choices.saturating_mul(prompts);
        }
        summary.continuable &= summary.choices == 1;
        match scanned {
            Ok(()) => Ok(summary),
            Err(ScanError::TooDeep) => {
                let message = format!("The JSON body is nested more than {MAX_DEPTH} deep.");
                Err(ApiError::new(400, message).with_code("nesting_too_deep"))
            }
            // Python would read UTF-16, and a response id hidden in it would go unchecked.
            Err(ScanError::Malformed) if route == Route::Responses => {
                Err(ApiError::new(400, "The body is not a JSON object in UTF-8."))
            }
            Err(ScanError::Malformed) => {
                let model = form_model(content_type, body);
                let is_model_unreadable = model.is_err() && !body.is_empty();
                let model = model.unwrap_or_default().filter(|model| !model.is_empty());
                Ok(Self { model, is_model_unreadable, ..Self::default() })
            }
        }
    }
}

/// A list of texts or of lists is several prompts, and a list of ids is one.
fn prompt_count(prompt: &[u8]) -> usize {
    let is_prompt = |element: &&[u8]| matches!(element, [b'"' | b'[', ..]);
    json::elements(prompt).take_while(is_prompt).count().max(1)
}

/// Whether an option depends on state that the text sent so far does not carry.
fn breaks_on_restart(key: &[u8], value: &[u8]) -> bool {
    let differs_from = |neutral: f64| json::is_set(value) && json::parse(value) != Some(neutral);
    match key {
        b"best_of" => differs_from(1.0),
        b"presence_penalty" | b"frequency_penalty" | b"top_logprobs" => differs_from(0.0),
        b"response_format" => {
            json::is_set(value) && json::member(value, "type") != Some(b"\"text\"")
        }
        b"tool_choice" | b"function_call" => !matches!(value, b"null" | b"\"auto\"" | b"\"none\""),
        // Reasoning may then have passed unseen.
        b"include_reasoning" => json::parse(value) != Some(true),
        b"echo"
        | b"logprobs"
        | b"prompt_logprobs"
        | b"seed"
        | b"suffix"
        | b"use_beam_search"
        | b"structured_outputs"
        | b"structural_tag"
        | b"grammar"
        | b"json_schema"
        | b"regex"
        | b"ebnf"
        | b"bad_words"
        | b"truncate_prompt_tokens"
        | b"return_token_ids"
        | b"prompt_embeds"
        | b"logits_processors"
        | b"kv_transfer_params" => json::is_set(value),
        _ => key.starts_with(b"guided_") && json::is_set(value),
    }
}

/// The `model` field of a multipart form. Of several the last counts, as in Python's servers.
fn form_model(content_type: &str, body: &Bytes) -> multer::Result<Option<String>> {
    let boundary = multer::parse_boundary(content_type)?;
    let whole = futures::stream::iter([Ok::<_, multer::Error>(body.clone())]);
    let mut form = multer::Multipart::new(whole, boundary);
    let reading = async {
        let mut model = None;
        while let Some(field) = form.next_field().await? {
            if field.name() == Some("model") {
                model = Some(field.text().await?);
            }
        }
        Ok(model)
    };
    reading.now_or_never().unwrap_or(Err(multer::Error::IncompleteStream))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn continuable(fields: &str) -> bool {
        Summary::of(Route::Chat, "", &format!("{{{fields}}}").into()).unwrap().continuable
    }

    #[test]
    fn options_at_their_neutral_values_allow_continuation() {
        assert!(continuable(
            r#""n":1,"seed":null,"logprobs":false,"presence_penalty":0.0,"tools":[{}],
               "tool_choice":"auto","response_format":{"type":"text"},"repetition_penalty":1.1"#
        ));
    }

    #[test]
    fn options_that_a_restart_would_break_forbid_it() {
        for field in [
            r#""n":2"#,
            r#""max_tokens":"1_000""#,
            r#""seed":0"#,
            r#""logprobs":0"#,
            r#""echo":true"#,
            r#""include_reasoning":false"#,
            r#""frequency_penalty":0.1"#,
            r#""response_format":{"type":"json_object"}"#,
            r#""tool_choice":"required""#,
            r#""guided_regex":"a+""#,
        ] {
            assert!(!continuable(field), "{field}");
        }
    }

    #[test]
    fn a_form_names_its_model_as_any_client_spells_it() {
        let decoy =
            "Content-Disposition: form-data; name=file\r\n\r\nform-data; name=\"model\"\r\n\r\nno";
        for headers in [
            "Content-Disposition: form-data; name=\"model\"",
            "Content-Type: text/plain; charset=utf-8\r\nContent-Disposition: form-data; name=model",
            "content-disposition: form-data;name=\"model\"\r\nContent-Length: 7",
        ] {
            let form = format!("--x\r\n{decoy}\r\n--x\r\n{headers}\r\n\r\nwhisper\r\n--x--\r\n");
            let summary =
                Summary::of(Route::Audio, "multipart/form-data; boundary=\"x\"", &form.into());
            assert_eq!(summary.unwrap().model.as_deref(), Some("whisper"), "{headers}");
        }
    }
}
