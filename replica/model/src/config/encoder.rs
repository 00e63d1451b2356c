//! What an encoder is for, from its config and its sentence-transformers files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{Fields, read_json};

#[derive(Debug, Clone, Copy)]
pub struct EncoderConfig {
    pub token_types: usize,
    pub task: Task,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Task {
    Embed {
        pooling: Pooling,
        normalize: bool,
    },
    /// A cross-encoder. `sigmoid` says whether the checkpoint wants one applied to its logit.
    Score {
        sigmoid: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pooling {
    /// The first token, `[CLS]`.
    First,
    Mean,
}

impl EncoderConfig {
    pub(super) fn new(fields: Fields, is_classifier: bool) -> Result<Self> {
        fields.only("hidden_act", &["gelu".into()])?;
        fields.only("position_embedding_type", &["absolute".into()])?;
        fields.only("is_decoder", &[false.into()])?;
        fields.only("add_cross_attention", &[false.into()])?;
        let task = if is_classifier {
            let listed = fields.0["id2label"].as_object().map(|labels| labels.len());
            let labels = listed.or(fields.get("num_labels")?).unwrap_or(2);
            ensure!(
                labels == 1,
                "a classifier with {labels} labels is not supported; a reranker has one"
            );
            let activation = fields.0["sentence_transformers"]["activation_fn"]
                .as_str()
                .or(fields.0["sbert_ce_default_activation_function"].as_str());
            match activation.and_then(|path| path.rsplit('.').next()).unwrap_or("Sigmoid") {
                "Sigmoid" => Task::Score { sigmoid: true },
                "Identity" => Task::Score { sigmoid: false },
                other => bail!("the score activation {other} is not supported"),
            }
        } else {
            // vLLM's choice for a BERT that has no sentence-transformers files.
            Task::Embed { pooling: Pooling::First, normalize: true }
        };
        Ok(Self { token_types: fields.size("type_vocab_size", Some(2))?, task })
    }

    pub(super) fn read_modules(&mut self, folder: &Path) -> Result<()> {
        let Task::Embed { pooling, normalize } = &mut self.task else { return Ok(()) };
        let modules = modules(folder)?;
        *normalize = modules.is_empty();
        for Module { kind, folder } in modules {
            match kind.as_str() {
                "Transformer" => {}
                "Normalize" => *normalize = true,
                "Pooling" => *pooling = read_pooling(&folder.join("config.json"))?,
                other => bail!("modules.json has the module {other}, which is not supported"),
            }
        }
        Ok(())
    }
}

/// One stage of a sentence-transformers model.
pub(super) struct Module {
    pub kind: String,
    folder: PathBuf,
}

/// Empty if the model has no `modules.json`.
pub(super) fn modules(folder: &Path) -> Result<Vec<Module>> {
    let path = folder.join("modules.json");
    if !path.exists() {
        return Ok(Vec::new());
    }
    let json = read_json(&path)?;
    let listed = json.as_array().with_context(|| format!("{} must hold a list", path.display()))?;
    let modules = listed.iter().map(|module| {
        let kind = module["type"].as_str().and_then(|kind| kind.rsplit('.').next());
        Module {
            kind: kind.unwrap_or("without a type").to_owned(),
            folder: folder.join(module["path"].as_str().unwrap_or("")),
        }
    });
    Ok(modules.collect())
}

fn read_pooling(path: &Path) -> Result<Pooling> {
    let json = read_json(path)?;
    let flags = json.as_object().into_iter().flatten().filter(|(_, value)| **value == true);
    let mut modes: Vec<&str> =
        flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")).collect();
    modes.extend(json["pooling_mode"].as_str());
    match modes[..] {
        ["cls_token" | "cls"] => Ok(Pooling::First),
        ["mean_tokens" | "mean"] => Ok(Pooling::Mean),
        _ => bail!("{}: pooling by {modes:?} is not supported; cls and mean are", path.display()),
    }
}
