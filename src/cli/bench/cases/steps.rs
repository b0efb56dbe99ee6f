//! The cases that time a whole training step. Each is checked against PyTorch's loss from the same weights.

use anyhow::Result;

use super::{Setup, compare, noise};
use crate::models::LanguageModel;
use crate::nn::{Conv2d, Layer, Linear, Module, Sequential};
use crate::optim::{Adam, AdamW, Optimizer};
use crate::{ConvOptions, DType, Device, Tensor};

const LEARNING_RATE: f64 = 1e-3;

#[derive(Clone, Copy, Debug)]
pub enum Model {
    Mlp,
    Cnn,
    Gpt,
}

impl Model {
    /// The loss of the last warm-up step in PyTorch with f64, from the same weights and batch.
    fn reference_loss(self) -> f64 {
        match self {
            Self::Mlp => 1.62994,
            Self::Cnn => 2.18370,
            Self::Gpt => 4.70372,
        }
    }

    pub(super) fn set_up(self, device: &Device) -> Result<Setup> {
        let (model, (inputs, labels)): (Box<dyn Layer>, _) = match self {
            Self::Mlp => (Box::new(mlp(device)?), images(128, device)?),
            Self::Cnn => (Box::new(cnn(device)?), images(64, device)?),
            Self::Gpt => (Box::new(gpt(device)?), tokens(8, 64, device)?),
        };
        initialise(&*model, device)?;
        let mut optimizer: Box<dyn Optimizer> = match self {
            Self::Mlp | Self::Cnn => Box::new(Adam::new(model.parameters(), LEARNING_RATE)),
            Self::Gpt => Box::new(AdamW::new(model.parameters(), LEARNING_RATE)),
        };
        let step = move || {
            let loss = model.forward(&inputs)?.cross_entropy(&labels)?;
            optimizer.step(&loss.backward()?)?;
            Ok(loss)
        };
        let check = move |loss: &[f32]| compare(loss.iter().copied(), &[self.reference_loss()], 5e-4);
        Ok(Setup { record: Box::new(step), check: Box::new(check), work: None })
    }
}

fn mlp(device: &Device) -> Result<Sequential> {
    let flat = Sequential::new().with(|x: &Tensor| x.flatten(1));
    Ok(flat.with(Linear::new(784, 256, device)?).with(Tensor::relu).with(Linear::new(256, 10, device)?))
}

fn cnn(device: &Device) -> Result<Sequential> {
    let mut model = Sequential::new();
    for (inputs, outputs) in [(1, 16), (16, 32)] {
        let convolution = Conv2d::new(inputs, outputs, 3, ConvOptions::new().padding(1), device)?;
        model = model.with(convolution).with(|x: &Tensor| x.relu()?.max_pool2d(2));
    }
    Ok(model.with(|x: &Tensor| x.flatten(1)).with(Linear::new(1568, 10, device)?))
}

fn gpt(device: &Device) -> Result<LanguageModel> {
    let config = r#"{"model_type": "gpt2", "vocab_size": 256, "n_positions": 64, "n_embd": 128, "n_layer": 4,
        "n_head": 4, "embd_pdrop": 0, "resid_pdrop": 0, "attn_pdrop": 0}"#;
    Ok(LanguageModel::new(config, DType::F32, device)?)
}

fn images(batch: usize, device: &Device) -> Result<(Tensor, Tensor)> {
    let shape = [batch, 1, 28, 28];
    let labels = (0..10).cycle().take(batch).collect::<Vec<i32>>();
    Ok((Tensor::from_slice(&noise(1, &shape)?, shape, device)?, Tensor::new(labels, device)?))
}

fn tokens(batch: usize, length: usize, device: &Device) -> Result<(Tensor, Tensor)> {
    let text: Vec<i32> = noise(1, &[batch * length + 1])?.into_iter().map(|x| ((x + 1.0) * 128.0) as i32).collect();
    let rows = |tokens| Tensor::from_slice(tokens, [batch, length], device);
    Ok((rows(&text[..batch * length])?, rows(&text[1..])?))
}

/// Sets weights that another library can reproduce. Layer norms keep their ones and zeros.
fn initialise(model: &dyn Layer, device: &Device) -> Result<()> {
    let drawn = model.named_parameters().into_iter().filter(|(name, _)| !name.contains("ln_"));
    for (seed, (_, param)) in (10..).zip(drawn) {
        let shape = param.shape();
        let scale = if shape.len() == 1 { 0.1 } else { (shape[1..].iter().product::<usize>() as f32).sqrt().recip() };
        let values: Vec<f32> = noise(seed, shape)?.into_iter().map(|x| x * scale).collect();
        param.set(&Tensor::from_slice(&values, shape, device)?)?;
    }
    Ok(())
}
