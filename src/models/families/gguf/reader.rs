//! From a GGUF file's metadata to a `config.json`. A key that nothing has read is refused, since it may change the model.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{ROPE_FACTORS, ROPE_LONG_FACTORS, ROPE_SHORT_FACTORS, is_of_another_modality};
use crate::Result;
use crate::io::{Config, Gguf};
use crate::nn::Rotary;

/// The settings of a RoPE scaling, each with its key in `rope_scaling`. The last two are Ollama's spellings.
const SCALING_KEYS: [(&str, &str); 7] = [
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_truncate", "truncate"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.beta_fast", "beta_fast"),
    ("rope.scaling.beta_slow", "beta_slow"),
];

pub struct MetadataReader<'a> {
    pub file: &'a Gguf,
    architecture: &'static str,
    /// The architecture's keys, without its name before them.
    own: Config,
    read: BTreeSet<&'static str>,
    /// The `config.json` so far.
    pub config: Config,
}

impl<'a> MetadataReader<'a> {
    pub fn new(file: &'a Gguf, architecture: &'static str, model_type: &str) -> Self {
        let own = file.metadata.after_prefix(&format!("{architecture}."));
        let mut config = Config::from_entries(own.path(), Map::new());
        config.set("model_type", model_type);
        // With no count of KV heads, there are as many as query heads, whatever the class would assume.
        config.set("num_key_value_heads", Value::Null);
        // These say nothing more than the tensors' shapes and the other keys do.
        let read = ["vocab_size", "attention.causal", "rope.scaling.finetuned"].into();
        Self { file, architecture, own, read, config }
    }

    pub fn get<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.read.insert(name);
        self.own.get(name)
    }

    /// Accepts a key that changes nothing.
    pub fn ignore(&mut self, name: &'static str) {
        self.read.insert(name);
    }

    pub fn need<T: DeserializeOwned>(&mut self, name: &'static str) -> Result<T> {
        self.read.insert(name);
        self.own.need(name)
    }

    /// Gives the config's `key` the value of `name`, if the file has that. Several names for one key must agree.
    pub fn copy(&mut self, name: &'static str, key: &str) -> Result<()> {
        let Some(value) = self.get::<Value>(name)? else { return Ok(()) };
        if let Some(earlier) = self.config.get::<Value>(key)?.filter(|earlier| *earlier != value) {
            let cause = format!("{name} is {value:.40} where {key} is {earlier:.40}, which is not supported");
            return Err(self.own.error(cause));
        }
        self.config.set(key, value);
        Ok(())
    }

    /// Whether the file has a key that begins so.
    pub fn has_any(&self, prefix: &str) -> bool {
        self.own.entries.keys().any(|name| name.starts_with(prefix))
    }

    /// A list with a flag for each layer, which converters write as booleans or as numbers.
    pub fn layer_flags(&mut self, name: &'static str) -> Result<Option<Vec<bool>>> {
        let is_set = |flag: &Value| *flag == true || *flag == 1;
        Ok(self.get::<Vec<Value>>(name)?.map(|flags| flags.iter().map(is_set).collect()))
    }

    /// A tensor of RoPE factors. Where only a header is being checked, ones stand for them.
    pub fn rope_factors(&self, name: &str) -> Result<Vec<f32>> {
        match self.file.shape(name) {
            Some(&[len @ ..=65_536]) if !self.file.has_data() => Ok(vec![1.0; len]),
            _ => self.file.values(name),
        }
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.file.shape(name).is_some()
    }

    pub fn finish(self) -> Result<Config> {
        let is_off = |value: &Value| [json!(0), json!(0.0), json!(false)].contains(value);
        let is_known = |name: &str| self.read.contains(name) || is_of_another_modality(name);
        self.own.only("attention.causal", &[json!(true)])?;
        if let Some((name, value)) = self.own.entries.iter().find(|(name, value)| !is_known(name) && !is_off(value)) {
            let cause = format!("{}.{name} is {value:.40}, which is not supported", self.architecture);
            return Err(self.own.error(cause));
        }
        Ok(self.config)
    }

    /// The keys that every descendant of Llama has.
    pub fn common(&mut self) -> Result<()> {
        self.copy("context_length", "max_position_embeddings")?;
        self.copy("embedding_length", "hidden_size")?;
        self.copy("block_count", "num_hidden_layers")?;
        self.copy("attention.head_count", "num_attention_heads")?;
        self.copy("attention.layer_norm_rms_epsilon", "rms_norm_eps")?;
        self.config.set("attention_bias", self.has_tensor("blk.0.attn_output.bias"));
        self.config.set("mlp_bias", self.has_tensor("blk.0.ffn_up.bias"));
        Ok(())
    }

    /// [`common`](Self::common), and the sizes and RoPE of layers that are all alike.
    pub fn llama(&mut self) -> Result<()> {
        self.common()?;
        self.copy("feed_forward_length", "intermediate_size")?;
        self.kv_heads()?;
        self.copy("attention.key_length", "head_dim")?;
        self.copy("attention.value_length", "head_dim")?;
        self.copy("rope.freq_base", "rope_theta")?;
        if let Some(rotary_dim) = self.get::<f64>("rope.dimension_count")? {
            self.config.set("partial_rotary_factor", rotary_dim / self.head_dim()? as f64);
        }
        if let Some(scaling) = self.rope_scaling()? {
            self.config.set("rope_scaling", scaling);
        }
        Ok(())
    }

    /// The number of experts, how many a token goes to, and their width, under these keys of the config.
    pub fn experts(&mut self, [count, top_k, width]: [&str; 3]) -> Result<()> {
        self.copy("expert_count", count)?;
        self.copy("expert_used_count", top_k)?;
        self.copy("expert_feed_forward_length", width)
    }

    /// Ollama lists them for each layer, with 0 for one that has no attention.
    fn kv_heads(&mut self) -> Result<()> {
        const NAME: &str = "attention.head_count_kv";
        let Some(Value::Array(mut counts)) = self.get(NAME)? else { return self.copy(NAME, "num_key_value_heads") };
        counts.retain(|count| *count != 0);
        counts.dedup();
        if counts.len() > 1 {
            return Err(self.own.error(format_args!("{NAME} differs from layer to layer, which is not supported")));
        }
        self.config.set("num_key_value_heads", counts.pop());
        Ok(())
    }

    fn head_dim(&self) -> Result<usize> {
        match self.config.optional_size("head_dim")? {
            Some(dim) => Ok(dim),
            None => Ok(self.config.size("hidden_size")? / self.config.size("num_attention_heads")?),
        }
    }

    fn rope_scaling(&mut self) -> Result<Option<Value>> {
        let rope_type = self.get::<String>("rope.scaling.type")?.unwrap_or("linear".into());
        let factor = self.get::<f64>("rope.scaling.factor")?.or(self.get("rope.scale_linear")?);
        let attention_factor = self.get("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let mut scaling = json!({ "rope_type": rope_type, "factor": factor });
        for (name, key) in SCALING_KEYS {
            if let Some(value) = self.get(name)? {
                scaling[key] = value;
            }
        }
        for name in ["rope.scaling.yarn_ext_factor", "rope.scaling.extrapolation_factor"] {
            self.ignore(name);
            self.own.only(name, &[json!(1.0), json!(-1.0)])?;
        }
        if self.has_tensor(ROPE_SHORT_FACTORS) {
            let short = self.rope_factors(ROPE_SHORT_FACTORS)?;
            let long = self.rope_factors(ROPE_LONG_FACTORS)?;
            return Ok(Some(longrope(&short, &long, attention_factor)));
        }
        self.own.only("rope.scaling.attn_factor", &[json!(1.0)])?;
        if factor.is_some_and(|factor| factor != 0.0 && factor != 1.0) && rope_type != "none" {
            return Ok(Some(scaling));
        }
        if !self.has_tensor(ROPE_FACTORS) {
            return Ok(None);
        }
        let factors = self.rope_factors(ROPE_FACTORS)?;
        let theta = self.config.get("rope_theta")?.unwrap_or(10_000.0);
        Ok(Some(as_llama3(&factors, theta).unwrap_or_else(|| longrope(&factors, &factors, 1.0))))
    }
}

fn longrope(short: &[f32], long: &[f32], attention_factor: f64) -> Value {
    json!({ "rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": attention_factor })
}

/// The file keeps only the result of Llama 3's rule, so its usual settings are tried against that.
fn as_llama3(factors: &[f32], theta: f64) -> Option<Value> {
    let largest = f64::from(factors.iter().fold(1.0_f32, |largest, &factor| largest.max(factor)));
    let plain = Rotary::frequencies(2 * factors.len(), theta);
    let gives_them = |&context: &usize| {
        let own = plain.iter().map(|&x| x / Rotary::llama3_scaled(x, largest, [1.0, 4.0], context));
        own.zip(factors).all(|(own, &given)| (own / f64::from(given) - 1.0).abs() < 1e-4)
    };
    let context = (0..20).map(|power| 1 << power).find(gives_them)?;
    Some(json!({
        "rope_type": "llama3", "factor": largest, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": context,
    }))
}
