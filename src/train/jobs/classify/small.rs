//! The small networks that are trained from scratch.

use std::path::Path;

use super::backbone::{Backbone, Blueprint, Network, Tuning};
use super::input::Input;
use crate::data::{DataKind, Dataset, Preparation};
use crate::error::require;
use crate::nn::{Conv2d, Layer, Linear, Module, Sequential, Weights};
use crate::setting::{FREEZE, MODEL};
use crate::train::jobs::subject::NetworkSpec;
use crate::train::{Keep, Settings};
use crate::{ConvOptions, Device, Error, Result, Tensor};

const HIDDEN_UNITS: usize = 256;

/// Their layers are numbered as in the same `torch.nn.Sequential`, so that the weights load there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Small {
    /// One hidden layer of ReLUs.
    Mlp,
    /// Two 3×3 convolutions of 16 and 32 channels, each with a ReLU and a 2×2 max pool.
    Cnn,
}

struct SmallNetwork {
    kind: Small,
    layers: Sequential,
}

impl Small {
    /// That which is `named`, or else the usual one for the data. `None` if the name is a pretrained model's.
    pub fn choose(named: Option<&str>, kind: DataKind) -> Option<Self> {
        match named {
            Some("mlp") => Some(Self::Mlp),
            Some("cnn") => Some(Self::Cnn),
            Some(_) => None,
            None => Some(if kind == DataKind::Pictures { Self::Cnn } else { Self::Mlp }),
        }
    }

    pub fn defaults(self, input: &Input, kind: DataKind) -> Settings {
        let usual = Settings::default();
        let epochs_of_arrays = Some(if input.source.is_some() { 3 } else { 30 });
        match (kind, self) {
            (DataKind::Pictures, _) => Settings { epochs: Some(10), batch: 32, lr: 1e-3, keep: Keep::Best, ..usual },
            (DataKind::Table, _) => Settings { epochs: Some(30), batch: 32, lr: 2e-3, keep: Keep::Best, ..usual },
            (DataKind::Arrays, Self::Cnn) => Settings { epochs: epochs_of_arrays, batch: 64, lr: 2e-3, ..usual },
            (DataKind::Arrays, Self::Mlp) => Settings { epochs: epochs_of_arrays, batch: 128, lr: 1e-3, ..usual },
        }
    }
}

impl Backbone for Small {
    fn check(&self, _: DataKind, tuning: &Tuning) -> Result<()> {
        require!(!tuning.freeze, "{FREEZE} is for a pretrained {MODEL}");
        tuning.refuse_lora_and_quantize()
    }

    fn read(&self, input: &Input, saved: Option<Preparation>) -> Result<Dataset> {
        input.read(saved, None)
    }

    fn pretrained(&self) -> Option<&str> {
        None
    }

    fn build(&self, blueprint: &Blueprint, device: &Device) -> Result<Box<dyn Network>> {
        let Features { layers, width } = match self {
            Self::Mlp => mlp(blueprint.shape, device)?,
            Self::Cnn => cnn(blueprint.shape, device)?,
        };
        let layers = layers.with(Linear::new(width, blueprint.head.outputs(), device)?);
        Ok(Box::new(SmallNetwork { kind: *self, layers }))
    }
}

/// The layers before the head, and the width of their output.
struct Features {
    layers: Sequential,
    width: usize,
}

fn flatten(x: &Tensor) -> Result<Tensor> {
    x.flatten(1)
}

fn mlp(shape: &[usize], device: &Device) -> Result<Features> {
    let hidden = Linear::new(shape.iter().product(), HIDDEN_UNITS, device)?;
    Ok(Features { layers: Sequential::new().with(flatten).with(hidden).with(Tensor::relu), width: HIDDEN_UNITS })
}

fn cnn(shape: &[usize], device: &Device) -> Result<Features> {
    let &[channels, height @ (4..), width @ (4..)] = shape else {
        let cnn = MODEL.set_to("cnn");
        let cause = format_args!("{cnn} needs images of at least 4×4 pixels, but the examples have shape {shape:?}");
        return Err(Error::job(cause));
    };
    let conv = |inputs, outputs| Conv2d::new(inputs, outputs, 3, ConvOptions::new().padding(1), device);
    let pool = |x: &Tensor| x.max_pool2d(2);
    let layers = Sequential::new()
        .with(conv(channels, 16)?)
        .with(Tensor::relu)
        .with(pool)
        .with(conv(16, 32)?)
        .with(Tensor::relu)
        .with(pool)
        .with(flatten);
    Ok(Features { layers, width: 32 * (height / 4) * (width / 4) })
}

impl Network for SmallNetwork {
    fn spec(&self) -> NetworkSpec {
        match self.kind {
            Small::Mlp => NetworkSpec::Mlp,
            Small::Cnn => NetworkSpec::Cnn,
        }
    }

    fn layers(&self) -> &dyn Layer {
        &self.layers
    }

    fn files(&self) -> Vec<&str> {
        vec![Weights::FILE]
    }

    fn export(&self, folder: &Path) -> Result<()> {
        Weights::save(folder, Weights::FILE, &self.layers.state_dict())
    }
}
