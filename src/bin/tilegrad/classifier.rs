//! The networks of `train` and `predict`.

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use tilegrad::nn::{Conv2d, Linear, Sequential};
use tilegrad::{ConvOptions, Device, Tensor};

use crate::training::Identity;

const HIDDEN_UNITS: usize = 256;

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// One hidden layer of 256 ReLUs
    Mlp,
    /// Two 3×3 convolutions of 16 and 32 channels, each with a ReLU and a 2×2 max pool, then a linear layer
    Cnn,
}

/// All that it takes to build a network again.
pub struct Classifier {
    pub kind: Kind,
    /// Of one example.
    pub shape: Vec<usize>,
    pub classes: usize,
}

impl Classifier {
    /// The layers are numbered as in the same `torch.nn.Sequential`, so that the weights load there.
    pub fn build(&self, device: &Device) -> Result<Sequential> {
        let flatten = |x: &Tensor| x.flatten(1);
        let pool = |x: &Tensor| x.max_pool2d(2);
        let conv = |inputs, outputs| Conv2d::new(inputs, outputs, 3, ConvOptions::new().padding(1), device);
        Ok(match (self.kind, &self.shape[..]) {
            (Kind::Mlp, shape) => Sequential::new()
                .with(flatten)
                .with(Linear::new(shape.iter().product(), HIDDEN_UNITS, device)?)
                .with(Tensor::relu)
                .with(Linear::new(HIDDEN_UNITS, self.classes, device)?),
            (Kind::Cnn, &[channels, height @ (4..), width @ (4..)]) => Sequential::new()
                .with(conv(channels, 16)?)
                .with(Tensor::relu)
                .with(pool)
                .with(conv(16, 32)?)
                .with(Tensor::relu)
                .with(pool)
                .with(flatten)
                .with(Linear::new(32 * (height / 4) * (width / 4), self.classes, device)?),
            (Kind::Cnn, shape) => {
                bail!("--model cnn needs images of at least 4×4 pixels, but the examples have shape {shape:?}")
            }
        })
    }

    pub fn identity(&self) -> Identity {
        let kind = format!("{:?}", self.kind).to_lowercase();
        [("model", kind), ("shape", format!("{:?}", self.shape)), ("classes", self.classes.to_string())]
            .map(|(key, value)| (key.to_owned(), value))
            .into()
    }

    pub fn from_identity(identity: &Identity) -> Result<Self> {
        let read = || {
            let kind = Kind::from_str(identity.get("model")?, false).ok()?;
            let shape = serde_json::from_str(identity.get("shape")?).ok()?;
            Some(Self { kind, shape, classes: identity.get("classes")?.parse().ok()? })
        };
        read().context("the checkpoint is not from `tilegrad train`")
    }
}
