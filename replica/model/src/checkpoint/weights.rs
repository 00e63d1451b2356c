//! The tensors of a checkpoint by name, from one safetensors file or from shards.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::tensor::{Precision, Shard, Source, Tensor};
use crate::backend::{Activation, Backend};
use crate::config::read_json;
use crate::sampling::mix32;

pub(super) const SINGLE_FILE: &str = "model.safetensors";
pub(super) const INDEX_FILE: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

struct Entry {
    file: Arc<Shard>,
    data_start: u64,
    info: TensorInfo,
}

pub struct TensorStore {
    /// `None` for random weights.
    entries: Option<HashMap<String, Entry>>,
}

/// Each tensor's file, according to an index.
fn weight_map(index: &Path) -> Result<HashMap<String, String>> {
    let map: HashMap<String, String> =
        serde_json::from_value(read_json(index)?["weight_map"].take())
            .with_context(|| format!("{} has no valid `weight_map`", index.display()))?;
    for shard in map.values() {
        let is_inside =
            Path::new(shard).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(
            is_inside,
            "{} names {shard}, which is outside the model's folder",
            index.display()
        );
    }
    Ok(map)
}

pub(super) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    Ok(weight_map(index)?.into_values().collect())
}

fn read_header(path: &Path) -> Result<Vec<(String, Entry)>> {
    let mut file = File::open(path)?;
    let (size, modified) = (file.metadata()?.len(), file.metadata()?.modified()?);
    let mut length = [0; 8];
    file.read_exact(&mut length).context("the file is empty or cut short")?;
    ensure!(&length != b"version ", "this is a Git LFS pointer; run `git lfs pull` in its folder");
    let length = u64::from_le_bytes(length);
    ensure!(
        length <= MAX_HEADER_BYTES.min(size - 8),
        "this is not a safetensors file, or it is cut short"
    );
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header).context("its header is not valid")?;
    let data_start = 8 + length;
    let expected = data_start.saturating_add(metadata.data_len() as u64);
    ensure!(size >= expected, "it has {size} of its {expected} bytes; download it again");
    let file = Arc::new(Shard { file, modified });
    Ok(metadata
        .tensors()
        .into_iter()
        .map(|(name, info)| (name, Entry { file: file.clone(), data_start, info: info.clone() }))
        .collect())
}

impl TensorStore {
    /// Repeatable made-up weights of any name and shape, which keep activations near 1.
    pub fn random() -> Self {
        Self { entries: None }
    }

    pub(super) fn open(folder: &Path) -> Result<Self> {
        let header = |name: &str| {
            let path = folder.join(name);
            read_header(&path).with_context(|| format!("cannot load {}", path.display()))
        };
        let mut entries = HashMap::new();
        if folder.join(SINGLE_FILE).exists() {
            entries.extend(header(SINGLE_FILE)?);
        } else if folder.join(INDEX_FILE).exists() {
            // Only the index says which copy of a tensor counts: folders also hold stale shards
            // and consolidated copies.
            let map = weight_map(&folder.join(INDEX_FILE))?;
            for shard in map.values().collect::<BTreeSet<_>>() {
                entries.extend(
                    header(shard)?.into_iter().filter(|(name, _)| map.get(name) == Some(shard)),
                );
            }
        } else {
            bail!(
                "{} has neither {SINGLE_FILE} nor {INDEX_FILE}; PyTorch and GGUF weights are not supported",
                folder.display()
            );
        }
        Ok(Self { entries: Some(entries) })
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.entries.as_ref().is_some_and(|entries| entries.contains_key(name))
    }

    /// `shape` is what the config implies, with one or two dimensions.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let columns = shape[shape.len() - 1];
        let rows = shape.iter().product::<usize>() / columns;
        let Some(entries) = &self.entries else {
            let seed = name.bytes().fold(0, |seed, byte| mix32(seed ^ u32::from(byte)));
            let (centre, spread) = match shape {
                [_] if name.ends_with("weight") => (1.0, 0.25),
                [_] => (0.0, 0.25),
                _ => (0.0, (3.0 / columns as f32).sqrt()),
            };
            return Ok(Tensor { rows, columns, source: Source::Random { seed, centre, spread } });
        };
        // The first BERT checkpoints call a LayerNorm's weights by their Greek letters.
        let old_name = || {
            name.replace("LayerNorm.weight", "LayerNorm.gamma")
                .replace("LayerNorm.bias", "LayerNorm.beta")
        };
        let Entry { file, data_start, info } = entries
            .get(name)
            .or_else(|| entries.get(&old_name()))
            .with_context(|| format!("the checkpoint has no tensor {name}"))?;
        let precision = match info.dtype {
            Dtype::BF16 => Precision::Bf16,
            Dtype::F16 => Precision::F16,
            Dtype::F32 => Precision::F32,
            other => bail!("the tensor {name} is {other}; only BF16, F16 and F32 are supported"),
        };
        ensure!(
            info.shape == shape,
            "the tensor {name} has shape {:?}, but config.json implies {shape:?}",
            info.shape
        );
        let offset = data_start + info.data_offsets.0 as u64;
        Ok(Tensor { rows, columns, source: Source::File { file: file.clone(), offset, precision } })
    }

    pub(crate) fn scope(&self, prefix: String) -> Scope<'_> {
        Scope { weights: self, prefix }
    }
}

/// Loads the tensors under one prefix on a back end.
pub(crate) struct Scope<'a> {
    weights: &'a TensorStore,
    prefix: String,
}

impl Scope<'_> {
    pub(crate) fn vector<B: Backend>(
        &self,
        backend: &mut B,
        name: &str,
        length: usize,
    ) -> Result<B::Vector> {
        backend
            .vector(&self.weights.tensor(&format!("{}{name}", self.prefix), &[length])?.to_f32()?)
    }

    pub(crate) fn table<B: Backend>(
        &self,
        backend: &mut B,
        name: &str,
        rows: usize,
        columns: usize,
    ) -> Result<B::Matrix> {
        self.matrix(backend, &[(name, rows)], columns, false, Activation::None)
    }

    /// Stacks the modules in `parts`, each given with its number of rows.
    pub(crate) fn matrix<B: Backend>(
        &self,
        backend: &mut B,
        parts: &[(&str, usize)],
        columns: usize,
        has_bias: bool,
        activation: Activation,
    ) -> Result<B::Matrix> {
        let mut tensors = Vec::new();
        let mut bias = Vec::new();
        for &(name, rows) in parts {
            tensors.push(
                self.weights.tensor(&format!("{}{name}.weight", self.prefix), &[rows, columns])?,
            );
            let bias_name = format!("{}{name}.bias", self.prefix);
            if has_bias {
                bias.extend(self.weights.tensor(&bias_name, &[rows])?.to_f32()?);
            } else {
                ensure!(
                    !self.weights.contains(&bias_name),
                    "the checkpoint has {bias_name}, but config.json describes a model without it"
                );
            }
        }
        backend.matrix(&tensors, has_bias.then_some(&bias), activation)
    }
}
