//! The built-in models could be a user's. Here they are compiled as this crate's own, against what tilegrad exports.

#![allow(dead_code, unused_imports, reason = "most of it is here only to be compiled")]

#[path = "../src/models/encoder/mod.rs"]
mod encoder;
#[path = "../src/models/families/mod.rs"]
mod families;
#[path = "../src/models/resnet.rs"]
mod resnet;

use tilegrad::models::{LanguageModel, built_in_decoder};
use tilegrad::nn::Layer;
use tilegrad::*;

#[test]
fn a_copy_of_each_family_gives_the_logits_of_the_built_in_one() -> Result<()> {
    let device = Device::cpu();
    for family in families::FAMILIES {
        let config = serde_json::json!({
            "model_type": family.model_type, "vocab_size": 11, "hidden_size": 16, "intermediate_size": 8,
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size_per_layer_input": 11,
        });
        let logits = |architecture| {
            device.set_seed(1);
            let model = LanguageModel::new_as(architecture, &config.to_string(), DType::F32, &device)?;
            model.forward(&Tensor::new([[3, 1, 4]], &device)?)?.to_vec::<f32>()
        };
        assert_eq!(logits(family.build)?, logits(built_in_decoder)?, "{}", family.model_type);
    }
    Ok(())
}
