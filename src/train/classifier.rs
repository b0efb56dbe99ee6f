//! The networks that classify, or give a quantity.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::data::Preparation;
use crate::models::{Encoder, ResNet, ResNetConfig};
use crate::nn::{Conv2d, Layer, Linear, Module, Sequential};
use crate::{ConvOptions, Device, Error, Format, Result, Tensor};

const HIDDEN_UNITS: usize = 256;

/// A kind of network.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Network {
    /// One hidden layer of ReLUs.
    Mlp,
    /// Two 3×3 convolutions of 16 and 32 channels, each with a ReLU and a 2×2 max pool, then a linear layer.
    Cnn,
    /// One of `timm`'s.
    ResNet {
        /// Such as `resnet18`.
        architecture: String,
        /// Whether only its head is trained.
        frozen: bool,
    },
    /// A pretrained [`Encoder`] of texts or pictures.
    Encoder {
        /// Its name on the hub, or its folder.
        model: String,
        /// Whether only its head is trained.
        frozen: bool,
        /// The rank of its adapters, if only they and the head are.
        lora: Option<usize>,
        /// What its frozen matrices were rounded to.
        quantize: Option<Format>,
        /// A checksum of its frozen weights, which the checkpoint leaves out.
        base: u32,
    },
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mlp => f.write_str("mlp"),
            Self::Cnn => f.write_str("cnn"),
            Self::ResNet { architecture, frozen } => {
                write!(f, "{architecture}{}", if *frozen { " with --freeze" } else { "" })
            }
            Self::Encoder { frozen, lora, quantize, base, .. } => {
                write!(
                    f,
                    "an encoder whose frozen weights have checksum {base:08x}{}",
                    if *frozen { " with --freeze" } else { "" }
                )?;
                lora.iter().try_for_each(|rank| write!(f, " with --lora {rank}"))?;
                quantize.iter().try_for_each(|format| write!(f, " in {format}"))
            }
        }
    }
}

/// All that it takes to build a network again.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Classifier {
    /// Its kind.
    pub network: Network,
    /// The shape of one example.
    pub shape: Vec<usize>,
    /// The number of classes, or 1 for a quantity.
    pub outputs: usize,
}

pub enum Layers {
    Small(Sequential),
    ResNet(Box<ResNet>),
    #[cfg_attr(not(feature = "hub"), expect(dead_code, reason = "it is loaded from the hub"))]
    Encoder(Box<Encoder>),
}

impl Layers {
    pub fn all(&self) -> &dyn Layer {
        match self {
            Self::Small(layers) => layers,
            Self::ResNet(model) => &**model,
            Self::Encoder(model) => &**model,
        }
    }
}

impl Classifier {
    /// A network that is ready to train, from `pretrained` if that is given.
    ///
    /// A small one's layers are numbered as in the same `torch.nn.Sequential`, so that the weights load there.
    pub(super) fn build(
        &self,
        preparation: &Preparation,
        pretrained: Option<ResNet>,
        device: &Device,
    ) -> Result<Layers> {
        let flatten = |x: &Tensor| x.flatten(1);
        let pool = |x: &Tensor| x.max_pool2d(2);
        let conv = |inputs, outputs| Conv2d::new(inputs, outputs, 3, ConvOptions::new().padding(1), device);
        Ok(match (&self.network, &self.shape[..]) {
            (Network::Mlp, shape) => Layers::Small(
                Sequential::new()
                    .with(flatten)
                    .with(Linear::new(shape.iter().product(), HIDDEN_UNITS, device)?)
                    .with(Tensor::relu)
                    .with(Linear::new(HIDDEN_UNITS, self.outputs, device)?),
            ),
            (Network::Cnn, &[channels, height @ (4..), width @ (4..)]) => Layers::Small(
                Sequential::new()
                    .with(conv(channels, 16)?)
                    .with(Tensor::relu)
                    .with(pool)
                    .with(conv(16, 32)?)
                    .with(Tensor::relu)
                    .with(pool)
                    .with(flatten)
                    .with(Linear::new(32 * (height / 4) * (width / 4), self.outputs, device)?),
            ),
            (Network::Cnn, shape) => {
                return Err(Error::job(format_args!(
                    "--model cnn needs images of at least 4×4 pixels, but the examples have shape {shape:?}"
                )));
            }
            (Network::Encoder { .. }, _) => return Err(Error::job("an encoder needs tilegrad's `hub` feature")),
            (Network::ResNet { architecture, frozen }, _) => {
                let mut config = ResNetConfig::new(architecture, self.outputs);
                if let Preparation::Pictures(pictures) = preparation {
                    pictures.describe(&mut config);
                }
                let model = match pretrained {
                    Some(model) => model.with_new_head(&config)?,
                    None => ResNet::new(&config, device)?,
                };
                model.set_training(!frozen);
                if *frozen {
                    model.freeze();
                    model.head().unfreeze();
                }
                Layers::ResNet(Box::new(model))
            }
        })
    }
}
