//! GPT-2's `config.json`.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::models::config::{architecture, only, stop_tokens};
use crate::models::{CONFIG_FILE, Json, read_json};
use crate::{Error, Result};

/// What `transformers` also calls the sizes.
const SECOND_NAMES: [(&str, &str); 4] = [
    ("hidden_size", "n_embd"),
    ("max_position_embeddings", "n_positions"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
];

/// The sizes and settings of a [`Gpt2`](super::Gpt2), under their names in `config.json`.
/// The default is the smallest of the original models.
///
/// ```
/// # use tilegrad::{Device, models::{Gpt2, Gpt2Config}};
/// # let device = Device::cpu();
/// let mut config = Gpt2Config::tiny();
/// config.n_layer = 2;
/// assert_eq!(Gpt2::new(&config, &device)?.config().n_layer, 2);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpt2Config {
    /// The number of different tokens.
    pub vocab_size: usize,
    /// The context length.
    pub n_positions: usize,
    /// The width.
    pub n_embd: usize,
    /// The number of blocks.
    pub n_layer: usize,
    /// The number of attention heads, which must divide the width.
    pub n_head: usize,
    /// The width inside each block's MLP, if it is not four times `n_embd`.
    pub n_inner: Option<usize>,
    /// The epsilon of the layer norms.
    pub layer_norm_epsilon: f64,
    /// The dropout after the embeddings.
    pub embd_pdrop: f64,
    /// The dropout on what each block adds.
    pub resid_pdrop: f64,
    /// The dropout on the attention weights. It is 0 by default, and 0.1 in a file that leaves it out.
    pub attn_pdrop: f64,
    /// The token that ends a text, or the first of the file's list of them.
    pub eos_token_id: Option<i32>,
    #[serde(skip)]
    other_ends: Vec<i32>,
    /// The file's other entries, which are saved as they came.
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Default for Gpt2Config {
    fn default() -> Self {
        Self {
            vocab_size: 50257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            layer_norm_epsilon: 1e-5,
            embd_pdrop: 0.1,
            resid_pdrop: 0.1,
            attn_pdrop: 0.0,
            eos_token_id: Some(50256),
            other_ends: Vec::new(),
            others: Map::new(),
        }
    }
}

impl Gpt2Config {
    /// A model whose tokens are bytes: 4 layers, width 128, 4 heads, a context of 128 and no dropout.
    pub fn tiny() -> Self {
        Self {
            vocab_size: 256,
            n_positions: 128,
            n_embd: 128,
            n_layer: 4,
            n_head: 4,
            embd_pdrop: 0.0,
            resid_pdrop: 0.0,
            eos_token_id: None,
            others: Map::from_iter([("bos_token_id".into(), Value::Null)]),
            ..Self::default()
        }
    }

    /// Reads `config.json` in `folder`. Another architecture is an error.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(CONFIG_FILE);
        Self::parse(read_json(&path)?).map_err(|message| Error::file(&path, message))
    }

    pub(crate) fn parse(mut entries: Json) -> Result<Self, String> {
        architecture(&entries, &["gpt2"])?;
        for (second, first) in SECOND_NAMES {
            if let Some(value) = entries.remove(second)
                && let Some(other) = entries.insert(first.into(), value.clone()).filter(|other| *other != value)
            {
                return Err(format!("{first} is {other} and {second} is {value}, but they are the same size"));
            }
        }
        let ends = stop_tokens(&entries)?;
        if let Some(ends) = &ends {
            entries.insert("eos_token_id".into(), json!(ends.first()));
        }
        entries.entry("attn_pdrop").or_insert(json!(0.1));
        let mut config: Self =
            serde_json::from_value(entries.into()).map_err(|error| format!("a setting is wrong: {error}"))?;
        config.other_ends = ends.into_iter().flatten().skip(1).collect();
        config.check().map(|()| config)
    }

    pub(super) fn entries(&self) -> Json {
        let mut entries: Json = serde_json::from_value(json!(self)).unwrap_or_default();
        entries.insert("model_type".into(), json!("gpt2"));
        entries.insert("architectures".into(), json!(["GPT2LMHeadModel"]));
        if self.stop_tokens().len() > 1 {
            entries.insert("eos_token_id".into(), json!(self.stop_tokens()));
        }
        entries
    }

    pub(crate) fn stop_tokens(&self) -> Vec<i32> {
        self.eos_token_id.map_or(Vec::new(), |first| [&[first], &self.other_ends[..]].concat())
    }

    pub(super) fn is_untied(&self) -> bool {
        self.others.get("tie_word_embeddings") == Some(&json!(false))
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let Self { vocab_size, n_positions, n_embd, n_layer, n_head, .. } = *self;
        if [vocab_size, n_positions, n_embd, n_layer, n_head].contains(&0) {
            return Err("vocab_size, n_positions, n_embd, n_layer and n_head must all be positive".into());
        }
        if n_embd % n_head != 0 {
            return Err(format!("width {n_embd} does not divide into {n_head} heads"));
        }
        only(
            &self.others,
            "activation_function",
            &[json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")],
        )?;
        only(&self.others, "scale_attn_weights", &[json!(true)])?;
        only(&self.others, "scale_attn_by_inverse_layer_idx", &[json!(false)])?;
        only(&self.others, "add_cross_attention", &[json!(false)])
    }
}
