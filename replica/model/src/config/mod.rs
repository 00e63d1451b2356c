//! A model's shape, read from the `config.json` of transformers 4 or 5.
//!
//! Anything that would change the model's output and that we do not implement is refused by name.

mod encoder;
mod rope;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use encoder::{EncoderConfig, Pooling, Task};
pub use rope::Rope;

#[derive(Debug, Clone)]
pub struct ModelConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub max_positions: usize,
    pub norm_epsilon: f32,
    pub family: Family,
}

#[derive(Debug, Clone)]
pub enum Family {
    Decoder(DecoderConfig),
    Encoder(EncoderConfig),
}

#[derive(Debug, Clone)]
pub struct DecoderConfig {
    pub rope: Rope,
    /// In every layer, a token attends to this many positions, its own included.
    pub sliding_window: Option<usize>,
    pub tied_embeddings: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub head_norms: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Architecture {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Bert,
    BertClassifier,
}

const ARCHITECTURES: [(&str, Architecture); 7] = [
    ("LlamaForCausalLM", Architecture::Llama),
    ("MistralForCausalLM", Architecture::Mistral),
    ("Qwen2ForCausalLM", Architecture::Qwen2),
    ("Qwen3ForCausalLM", Architecture::Qwen3),
    ("BertModel", Architecture::Bert),
    ("BertForMaskedLM", Architecture::Bert),
    ("BertForSequenceClassification", Architecture::BertClassifier),
];

/// No real dimension comes near this, and products of two stay far from overflow.
const MAX_DIMENSION: usize = 1 << 24;

/// A JSON object in which `null` means absent and errors name the key.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a Value);

impl Fields<'_> {
    fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        Option::<T>::deserialize(&self.0[key]).with_context(|| format!("`{key}` is not valid"))
    }

    fn require<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("`{key}` is missing"))
    }

    fn flag(self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    fn size(self, key: &str, default: Option<usize>) -> Result<usize> {
        let size = self.get(key)?.or(default).with_context(|| format!("`{key}` is missing"))?;
        ensure!(
            (1..=MAX_DIMENSION).contains(&size),
            "`{key}` is {size}; it must be from 1 to {MAX_DIMENSION}"
        );
        Ok(size)
    }

    /// Refuses a setting that is present with any value but the ones that we implement.
    fn only(self, key: &str, supported: &[Value]) -> Result<()> {
        let value = &self.0[key];
        ensure!(value.is_null() || supported.contains(value), "`{key}` = {value} is not supported");
        Ok(())
    }
}

/// Reads a JSON file, with or without the byte-order mark that some editors add.
pub(crate) fn read_json(path: &Path) -> Result<Value> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| format!("{} is not valid JSON", path.display()))
}

impl ModelConfig {
    /// Reads `config.json`, and an embedding model's sentence-transformers files beside it.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let mut config = Self::from_json(&read_json(&path)?)
            .with_context(|| format!("cannot serve the model in {}", path.display()))?;
        match &mut config.family {
            Family::Encoder(encoder) => encoder.read_modules(folder)?,
            Family::Decoder(_) => ensure!(
                !encoder::modules(folder)?.iter().any(|module| module.kind == "Pooling"),
                "modules.json makes this a decoder that embeds, which is not supported; \
                 embedding models must be BERTs"
            ),
        }
        Ok(config)
    }

    pub fn from_json(json: &Value) -> Result<Self> {
        let fields = Fields(json);
        let architecture = architecture(fields)?;
        for key in ["quantization_config", "compression_config", "quantization"] {
            if !json[key].is_null() {
                let method = json[key]["quant_method"].as_str().unwrap_or(key);
                bail!(
                    "quantised weights ({method}) are not supported; use a bf16, f16 or f32 checkpoint"
                );
            }
        }
        let hidden_size = fields.size("hidden_size", None)?;
        let heads = fields.size("num_attention_heads", None)?;
        // Absent keys take the defaults of the architecture's own class in transformers.
        let (default_kv_heads, default_positions) = match architecture {
            Architecture::Llama => (heads, 2048),
            Architecture::Mistral => (8, 131_072),
            Architecture::Qwen2 | Architecture::Qwen3 => (32, 32_768),
            Architecture::Bert | Architecture::BertClassifier => (heads, 512),
        };
        let default_kv_heads =
            if json.get("num_key_value_heads").is_some() { heads } else { default_kv_heads };
        let kv_heads = fields.size("num_key_value_heads", Some(default_kv_heads))?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "{heads} attention heads cannot share {kv_heads} key-value heads"
        );
        let default_head_size =
            if architecture == Architecture::Qwen3 { 128 } else { hidden_size / heads };
        let head_size = fields.size("head_dim", Some(default_head_size))?;
        ensure!(
            head_size.is_multiple_of(2) && head_size <= 256,
            "a head size of {head_size} is not supported; it must be even and at most 256"
        );
        let mut max_positions = fields.size("max_position_embeddings", Some(default_positions))?;
        let (family, norm_epsilon) = match architecture {
            Architecture::Bert | Architecture::BertClassifier => {
                ensure!(
                    heads * head_size == hidden_size && kv_heads == heads,
                    "`hidden_size` does not divide into {heads} equal heads"
                );
                let encoder =
                    EncoderConfig::new(fields, architecture == Architecture::BertClassifier)?;
                (Family::Encoder(encoder), fields.get("layer_norm_eps")?.unwrap_or(1e-12))
            }
            _ => {
                let rope = Rope::new(fields, head_size, &mut max_positions)?;
                (
                    Family::Decoder(DecoderConfig::new(fields, architecture, rope)?),
                    fields.get("rms_norm_eps")?.unwrap_or(1e-6),
                )
            }
        };
        Ok(Self {
            vocab_size: fields.size("vocab_size", None)?,
            hidden_size,
            intermediate_size: fields.size("intermediate_size", None)?,
            layers: fields.size("num_hidden_layers", None)?,
            heads,
            kv_heads,
            head_size,
            max_positions,
            norm_epsilon,
            family,
        })
    }

    /// The width of the fused query, key and value projection.
    pub fn qkv_width(&self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.head_size
    }

    /// How many weights the matrices have, which is nearly all of the model.
    pub fn parameters(&self) -> u64 {
        let (mlp_matrices, tables) =
            self.decoder().map_or((2, 1), |decoder| (3, 2 - usize::from(decoder.tied_embeddings)));
        let layer =
            self.qkv_width() + self.heads * self.head_size + mlp_matrices * self.intermediate_size;
        ((self.layers * layer + tables * self.vocab_size) as u64)
            .saturating_mul(self.hidden_size as u64)
            .min(u64::MAX / 8)
    }

    pub fn decoder(&self) -> Option<&DecoderConfig> {
        match &self.family {
            Family::Decoder(decoder) => Some(decoder),
            Family::Encoder(_) => None,
        }
    }
}

fn architecture(fields: Fields) -> Result<Architecture> {
    let listed =
        fields.get::<Vec<String>>("architectures")?.and_then(|names| names.into_iter().next());
    let name = match listed {
        Some(name) => name,
        None => match fields.require::<String>("model_type")?.as_str() {
            "bert" => "BertModel".to_owned(),
            kind @ ("llama" | "mistral" | "qwen2" | "qwen3") => format!("{kind}ForCausalLM"),
            other => other.to_owned(),
        },
    };
    let known = ARCHITECTURES.iter().find(|(known, _)| known.eq_ignore_ascii_case(&name));
    known.map(|&(_, architecture)| architecture).with_context(|| {
        let supported = ARCHITECTURES.map(|(name, _)| name).join(", ");
        format!("the architecture {name} is not supported; these are: {supported}")
    })
}

impl DecoderConfig {
    fn new(fields: Fields, architecture: Architecture, rope: Rope) -> Result<Self> {
        fields.only("hidden_act", &["silu".into(), "swish".into()])?;
        fields.only("rope_interleaved", &[false.into()])?;
        fields.only("is_causal", &[true.into()])?;
        fields.only(
            "use_sliding_window",
            &[false.into(), (architecture == Architecture::Mistral).into()],
        )?;
        fields.only("dual_chunk_attention_config", &[])?;
        let layer_types: Vec<String> = fields.get("layer_types")?.unwrap_or_default();
        let sliding_window = match fields.0.get("sliding_window") {
            _ if architecture != Architecture::Mistral => None,
            Some(Value::Null) => None,
            _ => Some(fields.size("sliding_window", Some(4096))?),
        };
        let expected =
            if sliding_window.is_some() { "sliding_attention" } else { "full_attention" };
        if let Some(other) = layer_types.iter().find(|&kind| kind != expected) {
            bail!("`layer_types` with {other} is not supported");
        }
        let attention_bias = matches!(architecture, Architecture::Llama | Architecture::Qwen3)
            && fields.flag("attention_bias")?;
        Ok(Self {
            rope,
            sliding_window,
            tied_embeddings: fields.flag("tie_word_embeddings")?,
            qkv_bias: attention_bias || architecture == Architecture::Qwen2,
            output_bias: attention_bias,
            mlp_bias: architecture == Architecture::Llama && fields.flag("mlp_bias")?,
            head_norms: architecture == Architecture::Qwen3,
        })
    }
}

pub(crate) use ModelConfig as Config; // RENAME
