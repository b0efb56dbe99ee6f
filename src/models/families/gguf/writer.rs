//! From a model's config to the metadata of a GGUF file. What llama.cpp could not be told is an error.

use serde_json::{Map, Value};

use super::super::parts::{
    Activation, BlockConfig, ExpertKind, ExpertsConfig, RopeConfig, RopeScaling, TransformerConfig,
};
use crate::io::Config;
use crate::{Error, Result};

pub struct MetadataWriter<'a> {
    /// The model's `config.json`.
    pub config: &'a Config,
    architecture: &'static str,
    pub metadata: Map<String, Value>,
    /// Settings that the file holds as tensors.
    pub tensors: Vec<(&'static str, Vec<f64>)>,
}

impl<'a> MetadataWriter<'a> {
    pub fn new(config: &'a Config, architecture: &'static str) -> Self {
        Self { config, architecture, metadata: Map::new(), tensors: Vec::new() }
    }

    /// Sets one of the architecture's keys. A null leaves it out.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        let value = value.into();
        if !value.is_null() {
            self.metadata.insert(format!("{}.{name}", self.architecture), value);
        }
    }

    pub fn refusal(&self, what: &str) -> Error {
        self.config.error(format_args!("llama.cpp cannot run a {} with {what}", self.architecture))
    }

    /// The keys of Llama, with the sizes of the first layers. It gives the RoPE whose scaling is still to be written.
    pub fn all_but_rope_scaling<'m>(
        &mut self,
        model: &'m TransformerConfig,
        usual: Activation,
    ) -> Result<&'m RopeConfig> {
        let is_unusual = |block: &BlockConfig| {
            let experts = block.mixture().map(|mixture| mixture.experts.kind);
            block.mlp().is_some_and(|mlp| mlp.activation != usual)
                || matches!(experts, Some(ExpertKind::Gated(own)) if own != usual)
        };
        if model.blocks.iter().any(is_unusual) {
            return Err(self.refusal("another activation than the usual one"));
        }
        let layers = model.attention_layers();
        let full_ones_first = layers.clone().filter(|layer| layer.window.is_none()).chain(layers);
        let rope = full_ones_first.filter_map(|layer| layer.rope.as_ref()).next();
        let rope = rope.ok_or_else(|| self.refusal("no rotary positions"))?;
        let common = &model.common;
        self.set("context_length", model.context());
        self.set("embedding_length", common.hidden_size);
        self.set("block_count", common.num_hidden_layers);
        self.set("feed_forward_length", common.intermediate_size);
        self.set("attention.head_count", common.heads.queries);
        self.set("attention.head_count_kv", common.heads.kv);
        self.set("attention.layer_norm_rms_epsilon", common.norm.epsilon);
        self.set("attention.key_length", common.heads.dim);
        self.set("attention.value_length", common.heads.dim);
        self.set("rope.dimension_count", rope.rotary_dim());
        self.set("rope.freq_base", rope.theta);
        Ok(rope)
    }

    /// All the keys of an architecture that has nothing beyond Llama's: no biases, sliding window or scaling of its own.
    pub fn plain_llama(&mut self, model: &TransformerConfig) -> Result<()> {
        let rope = self.all_but_rope_scaling(model, Activation::Silu)?;
        self.refuse_biases(model)?;
        self.limit_context_to_window(model);
        self.rope_scaling(rope)
    }

    pub fn experts(&mut self, experts: &ExpertsConfig) {
        self.set("expert_count", experts.count);
        self.set("expert_used_count", experts.top_k);
        self.set("expert_feed_forward_length", experts.intermediate_size);
    }

    /// The keys of a model whose every layer is a mixture, as llama.cpp has it.
    pub fn mixtures(&mut self, model: &TransformerConfig) -> Result<()> {
        for block in &model.blocks {
            let mixture = block.mixture().ok_or_else(|| self.refusal("dense layers among its mixtures"))?;
            if !mixture.renormalises {
                return Err(self.refusal("experts' weights that do not sum to 1"));
            }
            self.experts(&mixture.experts);
            self.set("expert_shared_feed_forward_length", mixture.shared_expert.map(|mlp| mlp.intermediate_size));
        }
        Ok(())
    }

    /// The scalings that every architecture has.
    pub fn rope_scaling(&mut self, rope: &RopeConfig) -> Result<()> {
        match rope.scaling {
            RopeScaling::Default => {}
            RopeScaling::Linear => {
                self.set("rope.scaling.type", "linear");
                self.set("rope.scaling.factor", rope.factors[0]);
            }
            RopeScaling::Yarn { factor, is_standard: true, betas, .. } => self.yarn(rope, factor, betas),
            _ => return Err(self.refusal("these rotary positions")),
        }
        Ok(())
    }

    pub fn yarn(&mut self, rope: &RopeConfig, factor: f64, [beta_fast, beta_slow]: [f64; 2]) {
        self.set("rope.scaling.type", "yarn");
        self.set("rope.scaling.factor", factor);
        self.set("rope.scaling.original_context_length", rope.original_context);
        self.set("rope.scaling.yarn_beta_fast", beta_fast);
        self.set("rope.scaling.yarn_beta_slow", beta_slow);
    }

    /// For an architecture that loads no biases where the config asks for them.
    pub fn refuse_biases(&self, model: &TransformerConfig) -> Result<()> {
        if model.attention_layers().any(|layer| layer.has_output_bias) {
            return Err(self.refusal("attention_bias"));
        }
        if model.blocks.iter().any(|block| block.mlp().is_some_and(|mlp| mlp.has_bias)) {
            return Err(self.refusal("mlp_bias"));
        }
        Ok(())
    }

    /// For an architecture with no sliding window: within one window's length, it needs none.
    pub fn limit_context_to_window(&mut self, model: &TransformerConfig) {
        let window = model.attention_layers().find_map(|layer| layer.window);
        if let Some(window) = window.filter(|&window| window < model.context()) {
            let name = self.architecture;
            log::warn!(
                "llama.cpp gives a {name} no sliding window, so it is right for {window} tokens, and a whole model's file has that context"
            );
            self.set("context_length", window);
        }
    }

    /// The theta of the sliding layers, which llama.cpp never scales.
    pub fn sliding_rope(&mut self, model: &TransformerConfig) -> Result<()> {
        let sliding = model.attention_layers().find(|layer| layer.window.is_some());
        let Some(rope) = sliding.and_then(|layer| layer.rope.as_ref()) else { return Ok(()) };
        if rope.scaling != RopeScaling::Default {
            return Err(self.refusal("these rotary positions"));
        }
        self.set("rope.freq_base_swa", rope.theta);
        Ok(())
    }

    /// How many layers apart those with full attention are, for an architecture that can be told only that.
    pub fn full_attention_interval(&self, model: &TransformerConfig) -> Result<usize> {
        let is_full = |block: &BlockConfig| block.attention().is_some_and(|layer| layer.window.is_none());
        let interval = model.blocks.iter().position(is_full).unwrap_or(model.blocks.len()) + 1;
        let mut numbered = model.blocks.iter().zip(1_usize..);
        if numbered.any(|(block, number)| is_full(block) != number.is_multiple_of(interval)) {
            return Err(self.refusal("layer_types that follow no pattern"));
        }
        Ok(interval)
    }
}
