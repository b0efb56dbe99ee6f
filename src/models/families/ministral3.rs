//! Ministral 3: Mistral with YaRN, whose queries grow with their position as Llama 4's do.

use serde_json::json;

use super::descriptor::Family;
use super::gguf::{GgufFamily, Layout, MetadataReader, MetadataWriter};
use super::mistral;
use super::parts::{Activation, BlockConfig, CommonConfig, Defaults, LayerType, Names, RopeScaling, TransformerConfig};
use crate::Result;
use crate::io::Config;

pub const FAMILY: Family = Family {
    model_type: "ministral3",
    build: |config, start| Ministral3Config::read(config)?.model()?.build(start),
    multimodal: mistral::FAMILY.multimodal,
    gguf: GgufFamily {
        read: read_gguf,
        layout: |tensor, config| {
            Ok(Layout::with_interleaved_rope(tensor, CommonConfig::read(config, &DEFAULTS)?.heads))
        },
        was_multimodal: |_| Ok(true),
        ..GgufFamily::plain("mistral3", write_gguf)
    },
};

const NAMES: Names = Names { family: "Ministral 3", class: "Ministral3ForCausalLM", usual_eos: Some(2) };

const DEFAULTS: Defaults = Defaults {
    vocab_size: 131_072,
    num_hidden_layers: 34,
    head_dim: Some(128),
    max_position_embeddings: 262_144,
    rms_norm_eps: 1e-5,
    pad_token_id: Some(11),
    ..mistral::DEFAULTS
};

const USUAL_ROPE: &str = r#"{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384,
    "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}"#;

struct Ministral3Config {
    common: CommonConfig,
    hidden_act: Activation,
    sliding_window: Option<usize>,
}

impl Ministral3Config {
    fn read(config: &Config) -> Result<Self> {
        let mut common = CommonConfig::read(config, &DEFAULTS)?;
        common.rope.has_query_growth = true;
        if ["rope_parameters", "rope_scaling"].iter().all(|key| config.entries.get(*key).is_none_or(|x| x.is_null())) {
            common.rope.rope_parameters = common.rope.rope_parameters.with_defaults(USUAL_ROPE)?;
        }
        let sliding_window = config.optional_size("sliding_window")?;
        let layer_type = if sliding_window.is_some() { LayerType::Sliding } else { LayerType::Full };
        layer_type.require_of_all(config, common.num_hidden_layers)?;
        Ok(Self { common, hidden_act: Activation::read(config, "hidden_act", Activation::Silu)?, sliding_window })
    }

    fn model(&self) -> Result<TransformerConfig> {
        let block = BlockConfig::new(self.common.attention(self.sliding_window)?, self.common.mlp(self.hidden_act));
        Ok(TransformerConfig::new(NAMES, &self.common, vec![block; self.common.num_hidden_layers]))
    }
}

fn read_gguf(reader: &mut MetadataReader) -> Result<()> {
    reader.llama()?;
    let mut scaling = reader.config.get("rope_scaling")?.unwrap_or(json!({ "rope_type": "default" }));
    scaling["llama_4_scaling_beta"] = json!(reader.get("attention.temperature_scale")?.unwrap_or(0.0));
    if let Some(all_dim) = reader.get::<f64>("rope.scaling.yarn_log_multiplier")? {
        scaling["mscale"] = json!(1.0);
        scaling["mscale_all_dim"] = json!(all_dim);
    }
    reader.config.set("rope_scaling", scaling);
    Ok(())
}

fn write_gguf(writer: &mut MetadataWriter) -> Result<()> {
    let model = Ministral3Config::read(writer.config)?.model()?;
    let rope = writer.all_but_rope_scaling(&model, Activation::Silu)?;
    writer.limit_context_to_window(&model);
    if rope.query_growth != 0.0 {
        writer.set("attention.temperature_scale", rope.query_growth);
        writer.set("rope.scaling.original_context_length", rope.original_context);
    }
    match rope.scaling {
        RopeScaling::Yarn { factor, betas, truncates: true, .. } if rope.attention_factor == 1.0 => {
            writer.yarn(rope, factor, betas);
            writer.set("rope.scaling.yarn_log_multiplier", 1.0);
            Ok(())
        }
        _ => writer.rope_scaling(rope),
    }
}
