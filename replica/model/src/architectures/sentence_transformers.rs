//! How an embedding model pools, from the sentence-transformers files beside its `config.json`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::config::{EncoderConfig, EncoderTask, ModelKind, Pooling, read_json};

/// Sets an embedding model's pooling from `modules.json`, and refuses a decoder that has a pooling.
pub fn apply_modules(folder: &Path, kind: &mut ModelKind) -> Result<()> {
    match kind {
        ModelKind::Decoder(_) => ensure!(
            !read_modules(folder)?.iter().any(|(class, _)| class == "Pooling"),
            "modules.json makes this a decoder that embeds, which is not supported; \
             embedding models must be BERTs"
        ),
        ModelKind::Encoder(EncoderConfig {
            task: EncoderTask::Embed { pooling, normalize },
            ..
        }) => {
            let modules = read_modules(folder)?;
            *normalize = modules.is_empty();
            for (class, folder) in modules {
                match class.as_str() {
                    "Transformer" => {}
                    "Normalize" => *normalize = true,
                    "Pooling" => *pooling = read_pooling(&folder.join("config.json"))?,
                    other => bail!("modules.json has the module {other}, which is not supported"),
                }
            }
        }
        ModelKind::Encoder(_) => {}
    }
    Ok(())
}

/// Each module's class and folder. Empty if the model has no `modules.json`.
fn read_modules(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let path = folder.join("modules.json");
    if !path.exists() {
        return Ok(Vec::new());
    }
    let json = read_json(&path)?;
    let listed = json.as_array().with_context(|| format!("{} must hold a list", path.display()))?;
    let modules = listed.iter().map(|module| {
        let class = module["type"].as_str().and_then(|path| path.rsplit('.').next());
        let folder = folder.join(module["path"].as_str().unwrap_or(""));
        (class.unwrap_or("without a type").to_owned(), folder)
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
