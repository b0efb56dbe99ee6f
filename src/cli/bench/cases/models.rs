//! Whole models at sizes that fill a GPU.

use std::cell::OnceCell;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use super::Setup;
use super::large::{VOCABULARY, labels, normal};
use crate::models::{LanguageModel, ResNet, ResNetConfig};
use crate::nn::{Layer, Module};
use crate::optim::{AdamW, LossScaler, Optimizer, Sgd};
use crate::{DType, Device, Tensor};

fn gpt2(dtype: DType, device: &Device) -> Result<LanguageModel> {
    let config = r#"{"model_type": "gpt2", "embd_pdrop": 0, "resid_pdrop": 0, "attn_pdrop": 0, "eos_token_id": null}"#;
    Ok(LanguageModel::new(config, DType::F32, device)?.with_activations(dtype)?)
}

/// GPT-2 124M on 8 × 1,024 tokens, with AdamW.
pub fn gpt2_step(dtype: DType, device: &Device) -> Result<Setup> {
    let model = gpt2(dtype, device)?;
    let text = labels(&[2, 8, 1024], VOCABULARY, device)?;
    let optimizer = AdamW::new(model.parameters(), 1e-4);
    training(model, optimizer, text.select(0, 0)?, text.select(0, 1)?, dtype)
}

/// ResNet-18 on 64 images of 224 × 224, with SGD and momentum.
pub fn resnet18_step(dtype: DType, device: &Device) -> Result<Setup> {
    let model = ResNet::new(&ResNetConfig::new("resnet18", 1000), device)?;
    let optimizer = Sgd::new(model.parameters(), 1e-2).momentum(0.9);
    training(model, optimizer, normal(&[64, 3, 224, 224], dtype, device)?, labels(&[64], 1000, device)?, dtype)
}

/// Steps on one batch, whose loss has to fall. In f16 the loss is scaled and the gradients are clipped.
pub fn training(
    model: impl Layer + 'static,
    mut optimizer: impl Optimizer + 'static,
    inputs: Tensor,
    targets: Tensor,
    dtype: DType,
) -> Result<Setup> {
    let scaler = (dtype == DType::F16).then(|| LossScaler::new(inputs.device())).transpose()?;
    let first_loss = Rc::new(OnceCell::new());
    let first_loss_for_step = first_loss.clone();
    let step = move || {
        let loss = model.forward(&inputs)?.cross_entropy(&targets)?;
        first_loss_for_step.get_or_init(|| loss.detach());
        match &scaler {
            Some(scaler) => {
                let mut gradients = scaler.backward(&loss)?;
                gradients.clip_norm(1.0)?;
                scaler.step(&mut optimizer, gradients)?;
            }
            None => optimizer.step(&loss.backward()?)?,
        }
        Ok(loss)
    };
    let check = move |loss: &[f32]| {
        let first = first_loss.get().context("no step has run")?.item::<f32>()?;
        ensure!(loss[0] < first, "the loss went from {first} to {}", loss[0]);
        Ok(())
    };
    Ok(Setup { record: Box::new(step), check: Box::new(check), work: None })
}
