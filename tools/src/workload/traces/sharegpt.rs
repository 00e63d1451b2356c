//! Reads a ShareGPT file: a JSON array of conversations, with text and no times.

use anyhow::{Context, bail};
use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_64;

use crate::workload::{MAX_TOKENS, Speaker, TokenRun, Turn};

/// The file has no token counts, so they are estimated from the text.
const BYTES_PER_TOKEN: usize = 4;

pub(super) fn parse(text: &str) -> anyhow::Result<Vec<Vec<Turn>>> {
    #[derive(Deserialize)]
    struct ShareGptEntry {
        conversations: Vec<ShareGptMessage>,
    }
    #[derive(Deserialize)]
    struct ShareGptMessage {
        from: String,
        value: String,
    }

    let records: Vec<ShareGptEntry> = serde_json::from_str(text)
        .context("not a ShareGPT file (a Mooncake trace has no array around its lines)")?;
    let turns_of = |record: ShareGptEntry| {
        let (mut turns, mut input) = (Vec::new(), Vec::<TokenRun>::new());
        for ShareGptMessage { from, value } in record.conversations {
            let role = match from.trim().to_lowercase().as_str() {
                "system" => Speaker::System,
                "human" | "user" | "observation" | "tool" => Speaker::User,
                "gpt" | "chatgpt" | "bard" | "bing" | "assistant" | "function_call" => {
                    Speaker::Assistant
                }
                _ => bail!("a message is from {from:?}; expected system, human or gpt"),
            };
            let tokens = value.len().div_ceil(BYTES_PER_TOKEN).clamp(1, MAX_TOKENS as usize) as u32;
            let segment =
                TokenRun { role, id: xxh3_64(value.as_bytes()), tokens, text: Some(value.into()) };
            // An assistant message with no user message before it, as at the start of a split
            // conversation, is left out.
            if role != Speaker::Assistant {
                input.push(segment);
            } else if input.iter().any(|segment| segment.role == Speaker::User) {
                turns.push(Turn { pause: 0.0, input: std::mem::take(&mut input), answer: segment });
            }
        }
        Ok(turns)
    };
    records
        .into_iter()
        .map(turns_of)
        .filter(|turns| !turns.as_ref().is_ok_and(Vec::is_empty))
        .collect()
}
