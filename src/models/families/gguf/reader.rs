//! From a GGUF file's metadata to a `config.json`. A key that nothing has read is refused, since it may change the model.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{ROPE_FACTORS, ROPE_LONG_FACTORS, ROPE_SHORT_FACTORS, is_of_another_modality};
use crate::Result;
use crate::io::{Config, Gguf};
use crate::nn::Rotary;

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
        let read = ["vocab_size", "attention.causal"].into();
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

    pub fn has_tensor(&self, name: &str) -> bool {
        self.file.shape(name).is_some()
    }

    pub fn finish(self) -> Result<Config> {
        let is_off = |value: &Value| [json!(0), json!(0.0), json!(false)].contains(value);
        let is_known =
            |name: &str| self.read.contains(name) || name.starts_with("rope.scal") || is_of_another_modality(name);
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
        self.copy("attention.head_count_kv", "num_key_value_heads")?;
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

    fn head_dim(&self) -> Result<usize> {
        match self.config.optional_size("head_dim")? {
            Some(dim) => Ok(dim),
            None => Ok(self.config.size("hidden_size")? / self.config.size("num_attention_heads")?),
        }
    }

    fn rope_scaling(&self) -> Result<Option<Value>> {
        let own = &self.own;
        if self.has_tensor(ROPE_SHORT_FACTORS) {
            let short = self.file.values(ROPE_SHORT_FACTORS)?;
            let long = self.file.values(ROPE_LONG_FACTORS)?;
            return Ok(Some(longrope(&short, &long, own.get("rope.scaling.attn_factor")?.unwrap_or(1.0))));
        }
        own.only("rope.scaling.attn_factor", &[json!(1.0)])?;
        let rope_type = own.get::<String>("rope.scaling.type")?.unwrap_or("linear".into());
        let factor = own.get::<f64>("rope.scaling.factor")?.or(own.get("rope.scale_linear")?);
        if let Some(factor) = factor.filter(|&factor| factor != 0.0 && factor != 1.0 && rope_type != "none") {
            let mut scaling = json!({ "rope_type": rope_type, "factor": factor });
            for (name, key) in [
                ("rope.scaling.original_context_length", "original_max_position_embeddings"),
                ("rope.scaling.yarn_beta_fast", "beta_fast"),
                ("rope.scaling.yarn_beta_slow", "beta_slow"),
            ] {
                if let Some(value) = own.get(name)? {
                    scaling[key] = value;
                }
            }
            return Ok(Some(scaling));
        }
        if !self.has_tensor(ROPE_FACTORS) {
            return Ok(None);
        }
        let factors = self.file.values(ROPE_FACTORS)?;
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
