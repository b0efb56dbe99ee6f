//! One of `timm`'s ResNets as a backbone.

use std::path::Path;

use super::backbone::{Backbone, Blueprint, Network, Tuning};
use super::input::Input;
use crate::data::{DataKind, Dataset, Preparation};
use crate::error::require;
use crate::io::Config;
use crate::models::{ResNet, ResNetConfig};
use crate::nn::{Layer, Module, Weights};
use crate::setting::{DATA, FREEZE, IMAGE_SIZE, MODEL};
use crate::train::jobs::subject::NetworkSpec;
use crate::train::{Keep, Settings};
use crate::{Device, Result};

/// A ResNet halves an image five times. Below this size, one image leaves batch norm a single value.
const MIN_TRAINED_SIZE: usize = 33;

pub struct ResNetBackbone {
    /// `None` if the weights are to come from a checkpoint.
    pub name: Option<String>,
    pub config: ResNetConfig,
}

impl ResNetBackbone {
    pub fn defaults(tuning: &Tuning) -> Settings {
        let lr = if tuning.freeze { 3e-3 } else { 3e-4 };
        Settings { epochs: Some(3), batch: 32, lr, keep: Keep::Best, ..Settings::default() }
    }

    /// That of a checkpoint, which holds all its weights.
    pub fn saved(architecture: &str) -> Self {
        Self { name: None, config: ResNetConfig::new(architecture, 1) }
    }
}

struct ResNetNetwork {
    model: ResNet,
    frozen: bool,
}

impl Backbone for ResNetBackbone {
    fn check(&self, kind: DataKind, tuning: &Tuning) -> Result<()> {
        require!(kind == DataKind::Pictures, "this pretrained {MODEL} is for a folder of images in {DATA}");
        tuning.refuse_lora_and_quantize()
    }

    fn read(&self, input: &Input, saved: Option<Preparation>) -> Result<Dataset> {
        input.read(saved, Some((&self.config).into()))
    }

    fn pretrained(&self) -> Option<&str> {
        self.name.as_deref()
    }

    fn build(&self, blueprint: &Blueprint, device: &Device) -> Result<Box<dyn Network>> {
        let frozen = blueprint.tuning.freeze;
        require!(
            frozen || blueprint.shape.last().is_some_and(|&side| side >= MIN_TRAINED_SIZE),
            "without {FREEZE}, a ResNet needs images and an {IMAGE_SIZE} of {MIN_TRAINED_SIZE} or more"
        );
        let mut config = ResNetConfig::new(&self.config.architecture, blueprint.head.outputs());
        if let Preparation::Pictures(pictures) = blueprint.preparation {
            pictures.describe(&mut config);
        }
        let model = match blueprint.weights {
            Some(folder) => ResNet::load(folder, device)?.with_new_head(&config)?,
            None => ResNet::new(&config, device)?,
        };
        blueprint.tuning.apply(&model, [model.head()]);
        Ok(Box::new(ResNetNetwork { model, frozen }))
    }
}

impl Network for ResNetNetwork {
    fn spec(&self) -> NetworkSpec {
        NetworkSpec::ResNet { architecture: self.model.config().architecture.clone(), frozen: self.frozen }
    }

    fn layers(&self) -> &dyn Layer {
        &self.model
    }

    fn trained_when_frozen(&self) -> &dyn Module {
        self.model.head()
    }

    fn files(&self) -> Vec<&str> {
        vec![Weights::FILE, Config::FILE]
    }

    fn export(&self, folder: &Path) -> Result<()> {
        self.model.save(folder)
    }
}
