//! What a token and a step cost on a card, by the counters of a dry run.

use serde_json::json;
use tilegrad::models::{LanguageModel, Sampling};
use tilegrad::nn::{Lora, LoraOptions, MemoryPlan, Module};
use tilegrad::optim::{AdamW, Optimizer};
use tilegrad::{AdapterClass, DType, Device, Result, Tensor};

use super::loss;
use crate::devices::{dry_run, growth};

fn model(family: &str, layers: usize, dtype: DType, device: &Device) -> Result<LanguageModel> {
    let config = json!({
        "model_type": family, "vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1536, "head_dim": 64,
        "num_hidden_layers": layers, "num_attention_heads": 8, "num_key_value_heads": 2, "eos_token_id": null,
    });
    LanguageModel::new(&config.to_string(), dtype, device)
}

#[test]
fn a_token_takes_few_dispatches_for_each_layer() -> Result<()> {
    let device = dry_run(AdapterClass::Nvidia);
    let dispatches = |family, layers, count| -> Result<u64> {
        let model = model(family, layers, DType::F16, &device)?;
        model.set_training(false);
        let mut tokens = model.generate(&[1; 32], count, Sampling::greedy())?.map(Result::unwrap);
        tokens.nth(1);
        Ok(growth(&device, |counters| counters.dispatches, || assert!(tokens.next().is_some())))
    };
    let mut each = Vec::new();
    // A long cache takes one more.
    for (family, count, most) in [("gpt2", 64, 8), ("llama", 2000, 8), ("qwen2", 2000, 8), ("qwen3", 2000, 8)] {
        each.push((family, dispatches(family, 3, count)? - dispatches(family, 2, count)?, most));
    }
    assert!(each.iter().all(|(_, count, most)| count <= most), "{each:?}");
    Ok(())
}

#[test]
fn a_step_of_adapters_holds_less_on_f16_weights_and_less_again_if_it_recomputes() -> Result<()> {
    let peak = |dtype, recompute| -> Result<f64> {
        let device = dry_run(AdapterClass::Nvidia);
        let mut model = model("llama", 4, dtype, &device)?;
        model.set_memory_plan(&MemoryPlan { recompute, ..MemoryPlan::default() })?;
        let mut optimizer = AdamW::new(Lora::attach(&model, LoraOptions::new(8))?.parameters(), 1e-4);
        let tokens = Tensor::from_slice(&[1; 2 * 257], [2, 257], &device)?;
        optimizer.step(&loss(&model, &tokens)?.backward()?)?;
        Ok(device.counters().peak_bytes as f64)
    };
    let [full, half, least] = [peak(DType::F32, false)?, peak(DType::F16, false)?, peak(DType::F16, true)?];
    assert!(half <= 0.65 * full && least < 0.9 * half, "{full} {half} {least}");
    Ok(())
}
