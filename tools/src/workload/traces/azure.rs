//! Reads an Azure LLM inference trace: CSV, as published or as a spreadsheet saves it.

use anyhow::{Context, anyhow};
use rand::RngExt;
use rand::rngs::StdRng;

use super::request::{single_turn, token_count};
use crate::workload::{ScriptedConversation, Speaker, TokenRun};

const AZURE_COLUMNS: [&str; 3] = ["TIMESTAMP", "ContextTokens", "GeneratedTokens"];

pub(super) fn parse(text: &str, random: &mut StdRng) -> anyhow::Result<Vec<ScriptedConversation>> {
    let unknown = || {
        anyhow!(
            "expected a Mooncake trace, a ShareGPT array, or CSV with columns {}",
            AZURE_COLUMNS.join(", ")
        )
    };
    let (mut rows, columns) = b",;\t"
        .iter()
        .find_map(|&delimiter| below_azure_header(text, delimiter))
        .ok_or_else(unknown)?;
    let mut conversations = Vec::new();
    for row in rows.records() {
        let row = row?;
        if row.iter().all(str::is_empty) {
            continue;
        }
        let field = |column: usize| row.get(columns[column]).unwrap_or_default();
        let count = |column: usize| {
            let (name, value) = (AZURE_COLUMNS[column], field(column));
            // "1.000" is a thousand in much of the world.
            let is_ambiguous =
                value.rsplit_once('.').is_some_and(|(_, decimals)| decimals.len() == 3);
            let number = value.parse().ok().filter(|_| !is_ambiguous);
            token_count(
                name,
                number.with_context(|| format!("{name} is {value:?}; write it in digits only"))?,
            )
        };
        let mut convert = || {
            let input = vec![TokenRun::new(Speaker::User, random.random(), count(1)?)];
            anyhow::Ok(single_turn(seconds(field(0))?, input, count(2)?, random))
        };
        // The reader's own line number is one short after a CRLF or a blank line.
        let line = || {
            let after = &text[row.position().map_or(0, csv::Position::byte) as usize..];
            let start = text.len() - after.trim_start_matches(['\r', '\n']).len();
            format!("line {}", text[..start].matches('\n').count() + 1)
        };
        conversations.push(convert().with_context(line)?);
    }
    Ok(conversations)
}

/// Returns a reader just past the header row, which may follow a title, and the index of each
/// column.
fn below_azure_header(text: &str, delimiter: u8) -> Option<(csv::Reader<&[u8]>, [usize; 3])> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
    let mut rows = builder.from_reader(text.as_bytes());
    let columns = rows.records().take(20).flatten().find_map(|row| {
        let [time, input, output] =
            AZURE_COLUMNS.map(|name| row.iter().position(|cell| cell.eq_ignore_ascii_case(name)));
        Some([time?, input?, output?])
    })?;
    Some((rows, columns))
}

fn seconds(text: &str) -> anyhow::Result<f64> {
    let in_utc = |_| {
        text.parse::<jiff::civil::DateTime>()
            .and_then(|time| jiff::tz::Offset::UTC.to_timestamp(time))
    };
    let time = text.parse::<jiff::Timestamp>().or_else(in_utc);
    let time =
        time.map_err(|_| anyhow!("TIMESTAMP is {text:?}; write it like 2023-11-16 18:15:46.68"))?;
    Ok(time.as_duration().as_secs_f64())
}
