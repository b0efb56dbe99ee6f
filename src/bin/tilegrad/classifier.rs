//! The networks of `train` and `predict`.

use anyhow::{Context, Result, bail};
use tilegrad::models::{ResNet, ResNetConfig};
use tilegrad::nn::{Conv2d, Layer, Linear, Module, Sequential};
use tilegrad::{ConvOptions, Device, Tensor};

use crate::inputs::Recipe;
use crate::training::Identity;

const HIDDEN_UNITS: usize = 256;
const FROZEN: &str = " with --freeze";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// One hidden layer of ReLUs.
    Mlp,
    /// Two 3×3 convolutions of 16 and 32 channels, each with a ReLU and a 2×2 max pool, then a linear layer.
    Cnn,
    /// If it is `frozen`, only its head is trained.
    ResNet { architecture: String, frozen: bool },
}

/// All that it takes to build a network again.
pub struct Classifier {
    pub kind: Kind,
    /// Of one example.
    pub shape: Vec<usize>,
    /// The number of outputs, which is 1 for a quantity.
    pub classes: usize,
}

pub enum Network {
    Small(Sequential),
    ResNet(Box<ResNet>),
}

impl Network {
    pub fn layer(&self) -> &dyn Layer {
        match self {
            Self::Small(layers) => layers,
            Self::ResNet(model) => &**model,
        }
    }
}

impl Classifier {
    /// A network that is ready to train, from `pretrained` if that is given.
    ///
    /// A small one's layers are numbered as in the same `torch.nn.Sequential`, so that the weights load there.
    pub fn build(&self, recipe: Option<&Recipe>, pretrained: Option<ResNet>, device: &Device) -> Result<Network> {
        let flatten = |x: &Tensor| x.flatten(1);
        let pool = |x: &Tensor| x.max_pool2d(2);
        let conv = |inputs, outputs| Conv2d::new(inputs, outputs, 3, ConvOptions::new().padding(1), device);
        Ok(match (&self.kind, &self.shape[..]) {
            (Kind::Mlp, shape) => Network::Small(
                Sequential::new()
                    .with(flatten)
                    .with(Linear::new(shape.iter().product(), HIDDEN_UNITS, device)?)
                    .with(Tensor::relu)
                    .with(Linear::new(HIDDEN_UNITS, self.classes, device)?),
            ),
            (Kind::Cnn, &[channels, height @ (4..), width @ (4..)]) => Network::Small(
                Sequential::new()
                    .with(conv(channels, 16)?)
                    .with(Tensor::relu)
                    .with(pool)
                    .with(conv(16, 32)?)
                    .with(Tensor::relu)
                    .with(pool)
                    .with(flatten)
                    .with(Linear::new(32 * (height / 4) * (width / 4), self.classes, device)?),
            ),
            (Kind::Cnn, shape) => {
                bail!("--model cnn needs images of at least 4×4 pixels, but the examples have shape {shape:?}")
            }
            (Kind::ResNet { architecture, frozen }, _) => {
                let mut config = ResNetConfig::new(architecture, self.classes);
                if let Some(Recipe::Pictures(recipe)) = recipe {
                    recipe.describe(&mut config);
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
                Network::ResNet(Box::new(model))
            }
        })
    }

    pub fn identity(&self) -> Identity {
        let kind = match &self.kind {
            Kind::Mlp => "mlp".to_owned(),
            Kind::Cnn => "cnn".to_owned(),
            Kind::ResNet { architecture, frozen } => format!("{architecture}{}", if *frozen { FROZEN } else { "" }),
        };
        [("model", kind), ("shape", format!("{:?}", self.shape)), ("classes", self.classes.to_string())]
            .map(|(key, value)| (key.to_owned(), value))
            .into()
    }

    pub fn from_identity(identity: &Identity) -> Result<Self> {
        let read = || {
            let kind = match identity.get("model")?.as_str() {
                "mlp" => Kind::Mlp,
                "cnn" => Kind::Cnn,
                name => Kind::ResNet { architecture: name.replace(FROZEN, ""), frozen: name.ends_with(FROZEN) },
            };
            let shape = serde_json::from_str(identity.get("shape")?).ok()?;
            Some(Self { kind, shape, classes: identity.get("classes")?.parse().ok()? })
        };
        read().context("the checkpoint is not from `tilegrad train`")
    }
}
