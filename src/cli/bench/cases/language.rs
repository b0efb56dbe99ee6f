//! Language models at published sizes, with random weights.

use std::rc::Rc;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::large::labels;
use super::models::training;
use super::{Setup, compare};
use crate::models::{LanguageModel, Sampling};
use crate::nn::{Layer, Lora, LoraOptions, Module};
use crate::optim::AdamW;
use crate::{DType, Device, Tensor};

const VOCABULARY: usize = 49_152;

/// SmolLM2-135M.
fn llama() -> Value {
    json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true,
        "eos_token_id": null,
    })
}

/// LoRA adapters of rank 8 on every linear layer of frozen weights of `dtype`, on 4 × 512 tokens, with AdamW.
pub fn llama_step(dtype: DType, device: &Device) -> Result<Setup> {
    let model = LanguageModel::new(&llama().to_string(), dtype, device)?;
    let optimizer = AdamW::new(Lora::attach(&model, LoraOptions::new(8))?.parameters(), 1e-4);
    let text = labels(&[2, 4, 512], VOCABULARY, device)?;
    training(model, optimizer, text.select(0, 0)?, text.select(0, 1)?, dtype)
}

pub fn llama_decode(dtype: DType, device: &Device) -> Result<Setup> {
    decode(&llama(), dtype, device)
}

/// GPT-2 124M.
pub fn gpt2_decode(dtype: DType, device: &Device) -> Result<Setup> {
    decode(&json!({ "model_type": "gpt2", "eos_token_id": null }), dtype, device)
}

/// Greedy decoding of 64 tokens after a prompt of 32, on weights of `dtype`. Each token must also be the likeliest in
/// one forward pass over the whole text.
fn decode(config: &Value, dtype: DType, device: &Device) -> Result<Setup> {
    const PROMPT: [i32; 32] = [1; 32];
    const NEW_TOKENS: usize = 64;
    let model = Rc::new(LanguageModel::new(&config.to_string(), dtype, device)?);
    model.set_training(false);
    model.freeze();
    let reference = model.clone();
    let device = device.clone();
    let check = move |tokens: &[f32]| {
        ensure!(tokens.len() == NEW_TOKENS, "there are {} tokens, not {NEW_TOKENS}", tokens.len());
        let text: Vec<i32> = PROMPT.into_iter().chain(tokens.iter().map(|&token| token as i32)).collect();
        let text = Tensor::from_slice(&text, [1, text.len()], &device)?;
        let logits = reference.forward(&text)?.slice(1, -1 - NEW_TOKENS as isize..-1)?;
        let generated = text.slice(1, -(NEW_TOKENS as isize)..)?;
        let chosen = logits.take_along_axis(2, &generated.unsqueeze(2)?)?.squeeze(2)?;
        let tolerance = if dtype == DType::F16 { 2e-2 } else { 1e-3 };
        compare(logits.max(2)?.sub(chosen)?.to_vec::<f32>()?, &[0.0; NEW_TOKENS], tolerance)
    };
    let record = move || {
        let tokens = model.generate(&PROMPT, NEW_TOKENS, Sampling::greedy())?.collect::<crate::Result<Vec<i32>>>()?;
        Tensor::new(tokens, &Device::cpu())
    };
    Ok(Setup { record: Box::new(record), check: Box::new(check), work: None })
}
