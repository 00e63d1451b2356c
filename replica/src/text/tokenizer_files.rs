//! Puts a tokenizer's definition together from a checkpoint's files, as `transformers` does.

use std::collections::HashMap;

use anyhow::{Context, ensure};
use serde_json::{Map, Value, json};

const FLAGS: [&str; 5] = ["single_word", "lstrip", "rstrip", "normalized", "special"];

/// A token in a config is its text, or an object that has the text and flags.
pub fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// The definition of BERT's tokenizer for the lines of a `vocab.txt`.
pub fn word_piece(lines: &str, config: &Value) -> anyhow::Result<Value> {
    let class = config["tokenizer_class"].as_str().unwrap_or("BertTokenizer");
    ensure!(
        matches!(class, "BertTokenizer" | "BertTokenizerFast"),
        "{class} is not supported without a tokenizer.json"
    );
    let vocabulary: Map<_, _> =
        lines.lines().zip(0u32..).map(|(token, id)| (token.to_owned(), id.into())).collect();
    let special = |role: &str| {
        let named = content(&config[format!("{role}_token")]);
        named.map_or_else(|| format!("[{}]", role.to_uppercase()), str::to_owned)
    };
    let with_id = |token: String| {
        let id = vocabulary.get(&token).with_context(|| format!("it has no {token}"))?;
        anyhow::Ok(json!([token, id]))
    };
    let (cls, sep) = (with_id(special("cls"))?, with_id(special("sep"))?);
    let added =
        ["unk", "sep", "pad", "cls", "mask"].map(|role| added_token(&special(role).into(), true));
    Ok(json!({
        "added_tokens": added,
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": config["tokenize_chinese_chars"] != false,
            "strip_accents": config["strip_accents"],
            "lowercase": config["do_lower_case"] != false,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": cls, "sep": sep},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {
            "type": "WordPiece",
            "unk_token": special("unk"),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }))
}

/// Adds the tokens that only `tokenizer_config.json` or the older `added_tokens.json` lists.
/// Where both the config and the definition list a token, the config's flags count.
pub fn add_listed_tokens(definition: &mut Value, config: &Value, legacy: &Value) {
    let mut numbered: Vec<_> = match config["added_tokens_decoder"].as_object() {
        Some(listed) => listed.iter().map(|(id, token)| (id.parse().ok(), token.clone())).collect(),
        None => entries(legacy).map(|(token, id)| (id.as_u64(), token.as_str().into())).collect(),
    };
    numbered.sort_by_key(|&(id, _)| id);
    let named = entries(config).flat_map(|(name, value)| match value {
        _ if name.ends_with("_token") => vec![value],
        Value::Array(all) if name.ends_with("_special_tokens") => all.iter().collect(),
        Value::Object(all) if name.ends_with("_special_tokens") => all.values().collect(),
        _ => Vec::new(),
    });
    let named: Vec<_> = named.filter(|token| content(token).is_some()).collect();
    let is_named = |token: &Value| named.iter().any(|other| content(other) == content(token));

    let mut added = definition["added_tokens"].as_array().cloned().unwrap_or_default();
    let text = |token: &Value| content(token).unwrap_or_default().to_owned();
    let mut positions: HashMap<_, _> = added.iter().map(text).zip(0..).collect();
    let numbered = numbered.iter().map(|(_, token)| (token, token.is_object()));
    for (token, overrides) in numbered.chain(named.iter().map(|&token| (token, false))) {
        let position = *positions.entry(text(token)).or_insert(added.len());
        if position == added.len() {
            added.push(added_token(token, is_named(token)));
        } else if overrides {
            added[position] = added_token(token, is_named(token));
        }
    }
    definition["added_tokens"] = added.into();
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// An entry of `added_tokens`. Its id is a placeholder:
/// a token has its id in the vocabulary, or else the next free one.
fn added_token(token: &Value, special: bool) -> Value {
    let special = special || token["special"] == true;
    let mut added_token = json!({"id": 0, "content": content(token).unwrap_or_default()});
    for flag in FLAGS {
        added_token[flag] =
            token[flag].as_bool().unwrap_or(flag == "normalized" && !special).into();
    }
    added_token["special"] = special.into();
    added_token
}
