//! GPT-2's `config.json`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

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
    /// The dropout on what each block adds. The attention weights have none.
    pub resid_pdrop: f64,
    /// The token that ends a text.
    pub eos_token_id: Option<i32>,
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
            eos_token_id: Some(50256),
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
            others: Map::from_iter([("attn_pdrop".into(), json!(0.0)), ("bos_token_id".into(), Value::Null)]),
            ..Self::default()
        }
    }

    pub(super) fn from_json(text: &str) -> Result<Self, String> {
        let entries: Map<String, Value> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| format!("this is damaged or cut short: {error}"))?;
        match entries.get("model_type") {
            Some(kind) if kind == "gpt2" => {}
            Some(kind) => return Err(format!("the architecture is {kind}, and only \"gpt2\" is supported")),
            None => return Err("this names no architecture: model_type is missing".into()),
        }
        let config: Self =
            serde_json::from_value(entries.into()).map_err(|error| format!("a setting is wrong: {error}"))?;
        config.check().map(|()| config)
    }

    pub(super) fn to_json(&self) -> String {
        let mut entries = json!(self);
        entries["model_type"] = json!("gpt2");
        entries["architectures"] = json!(["GPT2LMHeadModel"]);
        for name in ["dtype", "torch_dtype"] {
            entries.get_mut(name).into_iter().for_each(|dtype| *dtype = json!("float32"));
        }
        format!("{entries:#}")
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let Self { vocab_size, n_positions, n_embd, n_layer, n_head, .. } = *self;
        if [vocab_size, n_positions, n_embd, n_layer, n_head].contains(&0) {
            return Err("vocab_size, n_positions, n_embd, n_layer and n_head must all be positive".into());
        }
        if n_embd % n_head != 0 {
            return Err(format!("width {n_embd} does not divide into {n_head} heads"));
        }
        // Each of these would load without complaint, and give other logits.
        let supported = [
            ("activation_function", vec![json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")]),
            ("scale_attn_weights", vec![json!(true)]),
            ("scale_attn_by_inverse_layer_idx", vec![json!(false)]),
            ("add_cross_attention", vec![json!(false)]),
            ("tie_word_embeddings", vec![json!(true)]),
        ];
        for (name, values) in supported {
            if let Some(value) = self.others.get(name).filter(|value| !values.contains(value)) {
                return Err(format!("{name} is {value}, and only {} is supported", values[0]));
            }
        }
        Ok(())
    }
}
