//! Readers for Mooncake and Azure traces and ShareGPT files, told apart by their first character.

use anyhow::{Context, anyhow, bail, ensure};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::Deserialize;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Conversation, MAX_TOKENS, Role, Segment, Turn, Workload, generated};

const MOONCAKE_BLOCK_TOKENS: u32 = 512;
const AZURE_COLUMNS: [&str; 3] = ["TIMESTAMP", "ContextTokens", "GeneratedTokens"];
/// ShareGPT has text and no counts.
const BYTES_PER_TOKEN: usize = 4;
const MAX_TRACE_SECONDS: f64 = 366.0 * 86_400.0;

pub(super) fn parse(bytes: &[u8], seed: u64) -> anyhow::Result<Workload> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let mut random = StdRng::seed_from_u64(seed);
    let workload = match text.trim_start().chars().next() {
        None => bail!("the file is empty"),
        Some('[') => generated::start_at_random(sharegpt(&text)?, &mut random),
        Some('{') => timed(mooncake(&text, &mut random)?)?,
        Some(_) => timed(azure(&text, &mut random)?)?,
    };
    ensure!(workload.requests() > 0, "the file holds no requests");
    Ok(workload)
}

fn timed(mut conversations: Vec<Conversation>) -> anyhow::Result<Workload> {
    conversations.sort_by(|a, b| a.start.total_cmp(&b.start));
    let first = conversations.first().map_or(0.0, |conversation| conversation.start);
    for conversation in &mut conversations {
        conversation.start -= first;
        ensure!(conversation.start <= MAX_TRACE_SECONDS, "the timestamps span more than a year");
    }
    Ok(Workload { conversations, is_timed: true })
}

fn single_turn(
    start: f64,
    input: Vec<Segment>,
    output_tokens: u32,
    random: &mut StdRng,
) -> Conversation {
    let answer = Segment::new(Role::Assistant, random.random(), output_tokens);
    Conversation { start, turns: vec![Turn { pause: 0.0, input, answer }] }
}

/// Real traces hold a few zeros, which no server accepts; they count as 1.
fn token_count(name: &str, value: f64) -> anyhow::Result<u32> {
    let is_valid = value.fract() == 0.0 && (0.0..=MAX_TOKENS.into()).contains(&value);
    ensure!(is_valid, "{name} is {value}, and must be a whole number from 0 to {MAX_TOKENS}");
    Ok((value as u32).max(1))
}

fn mooncake(text: &str, random: &mut StdRng) -> anyhow::Result<Vec<Conversation>> {
    #[derive(Deserialize)]
    struct Record {
        timestamp: f64,
        input_length: f64,
        output_length: f64,
        hash_ids: Vec<u64>,
    }

    let id_seed = random.random();
    let records = serde_json::Deserializer::from_str(text).into_iter::<Record>();
    let mut convert = |record: Record| {
        let mut left = token_count("input_length", record.input_length)?;
        let mut ids =
            record.hash_ids.iter().map(|id| xxh3_64_with_seed(&id.to_le_bytes(), id_seed));
        let mut input = Vec::new();
        while left > 0 {
            let tokens = left.min(MOONCAKE_BLOCK_TOKENS);
            input.push(Segment::new(
                Role::User,
                ids.next().unwrap_or_else(|| random.random()),
                tokens,
            ));
            left -= tokens;
        }
        ensure!(
            ids.len() <= 1,
            "it has more hash_ids than one for each {MOONCAKE_BLOCK_TOKENS} tokens"
        );
        let output_tokens = token_count("output_length", record.output_length)?;
        Ok(single_turn(record.timestamp / 1000.0, input, output_tokens, random))
    };
    let conversations = records.zip(1..).map(|(record, number)| {
        convert(record.context("not a Mooncake trace")?).with_context(|| format!("record {number}"))
    });
    conversations.collect()
}

fn azure(text: &str, random: &mut StdRng) -> anyhow::Result<Vec<Conversation>> {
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
            let input = vec![Segment::new(Role::User, random.random(), count(1)?)];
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

/// A reader just past the header row, which may follow a title, and where each column is.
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

fn sharegpt(text: &str) -> anyhow::Result<Vec<Vec<Turn>>> {
    #[derive(Deserialize)]
    struct Record {
        conversations: Vec<Message>,
    }
    #[derive(Deserialize)]
    struct Message {
        from: String,
        value: String,
    }

    let records: Vec<Record> = serde_json::from_str(text)
        .context("not a ShareGPT file (a Mooncake trace has no array around its lines)")?;
    let turns_of = |record: Record| {
        let (mut turns, mut input) = (Vec::new(), Vec::<Segment>::new());
        for Message { from, value } in record.conversations {
            let role = match from.trim().to_lowercase().as_str() {
                "system" => Role::System,
                "human" | "user" | "observation" | "tool" => Role::User,
                "gpt" | "chatgpt" | "bard" | "bing" | "assistant" | "function_call" => {
                    Role::Assistant
                }
                _ => bail!("a message is from {from:?}; expected system, human or gpt"),
            };
            let tokens = value.len().div_ceil(BYTES_PER_TOKEN).clamp(1, MAX_TOKENS as usize) as u32;
            let segment =
                Segment { role, id: xxh3_64(value.as_bytes()), tokens, text: Some(value.into()) };
            // An answer to nothing, as at the start of a split conversation, is left out.
            if role != Role::Assistant {
                input.push(segment);
            } else if input.iter().any(|segment| segment.role == Role::User) {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(text: &str) -> Vec<(f64, usize, u32)> {
        let conversations = parse(text.as_bytes(), 0).unwrap().conversations;
        conversations
            .iter()
            .map(|one| (one.start, one.prompt_tokens(0), one.turns[0].answer.tokens))
            .collect()
    }

    fn error(text: &str) -> String {
        format!("{:#}", parse(text.as_bytes(), 0).unwrap_err())
    }

    #[test]
    fn an_azure_trace_reads_the_same_however_it_was_saved() {
        for text in [
            "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5,374,44\n2023-11-16 18:15:48,9,2\n",
            "\u{feff}Title\r\n\r\ngeneratedtokens; Timestamp;ContextTokens\r\n\
             2;2023-11-16T19:15:48+01:00;9.0\r\n;;\r\n44;2023-11-16T18:15:46.5Z;\"374\"",
        ] {
            assert_eq!(sizes(text), [(0.0, 374, 44), (1.5, 9, 2)]);
        }
    }

    #[test]
    fn equal_mooncake_ids_are_a_shared_prefix() {
        let text = r#"{"timestamp": 500, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]}

            {"timestamp": 2500, "input_length": 1030, "output_length": 0, "hash_ids": [0, 3, 4]}"#;
        assert_eq!(sizes(text), [(0.0, 1100, 5), (2.0, 1030, 1)]);
        let conversations = parse(text.as_bytes(), 0).unwrap().conversations;
        let [first, second] = [0, 1].map(|at| conversations[at].block_hashes(0, 256));
        assert_eq!(first[..2], second[..2]);
        assert_ne!(first[2], second[2]);
    }

    #[test]
    fn sharegpt_messages_pair_into_turns() {
        let text = r#"[{"conversations": [{"from": "gpt", "value": "stray"}, {"from": "human", "value": "12345678"},
            {"from": "gpt", "value": "123456789"}, {"from": "human", "value": "unanswered"}]}, {"conversations": []}]"#;
        assert_eq!(sizes(text), [(0.0, 2, 3)]);
    }

    #[test]
    fn a_bad_file_is_refused_with_the_cause() {
        let azure = |row: &str| error(&format!("TIMESTAMP,ContextTokens,GeneratedTokens\n{row}"));
        assert_eq!(
            azure("2023-11-16 18:15:46,1.000,4"),
            "line 2: ContextTokens is \"1.000\"; write it in digits only"
        );
        assert!(azure("01/02/2024,1,4").starts_with("line 2: TIMESTAMP is \"01/02/2024\""));
        assert!(azure("2023-11-16 18:15:46,1,-4").contains("GeneratedTokens is -4"));
        assert!(azure("\r\n2023-11-16 18:15:46,1,4\r\nTotal,1,4").starts_with("line 4:"));
        assert!(
            error(r#"[{"conversations": [{"from": "humna", "value": ""}]}]"#).contains("humna")
        );
        assert_eq!(azure(""), "the file holds no requests");
        assert!(error("{\"timestamp\": 0}").contains("missing field `input_length` at line 1"));
    }
}
