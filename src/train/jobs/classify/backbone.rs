//! What a kind of network gives, to be trained under any [`Head`].

use std::path::Path;

use super::head::Head;
use super::input::Input;
use crate::data::{DataKind, Dataset, Preparation};
use crate::error::require;
use crate::nn::{Layer, Linear, Module};
use crate::setting::{LORA, MODEL, QUANTIZE};
use crate::train::jobs::adapters::LoraSettings;
use crate::train::jobs::subject::NetworkSpec;
use crate::{DType, Device, Format, Result};

/// A network before its weights are there.
pub trait Backbone {
    /// Fails unless it can learn from that kind of data, and be tuned so.
    fn check(&self, kind: DataKind, tuning: &Tuning) -> Result<()>;

    /// Reads the examples as it takes them, or as the resumed run has `saved`.
    fn read(&self, input: &Input, saved: Option<Preparation>) -> Result<Dataset>;

    /// The name or folder of its pretrained weights.
    fn pretrained(&self) -> Option<&str>;

    /// Whether its memory is planned before the first step. The others are small, or have batch norm, which micro-batches change.
    fn plans_memory(&self) -> bool {
        false
    }

    fn build(&self, blueprint: &Blueprint, device: &Device) -> Result<Box<dyn Network>>;
}

/// All that decides a [`Network`], apart from its backbone.
pub struct Blueprint<'a> {
    pub head: &'a Head,
    /// The shape of one example.
    pub shape: &'a [usize],
    pub preparation: &'a Preparation,
    pub tuning: &'a Tuning,
    /// The folder of the [pretrained](Backbone::pretrained) weights.
    pub weights: Option<&'a Path>,
}

/// A backbone with its head.
pub trait Network {
    fn spec(&self) -> NetworkSpec;

    fn layers(&self) -> &dyn Layer;

    /// For a network whose activations do not take the type of its inputs.
    fn set_activations(&mut self, _dtype: DType) {}

    /// The head, which is all that is trained if the backbone is frozen.
    fn trained_when_frozen(&self) -> &dyn Module {
        self.layers()
    }

    /// What a checkpoint holds.
    fn saved(&self) -> &dyn Module {
        self.layers()
    }

    /// The names of the files that it exports.
    fn files(&self) -> Vec<&str>;

    fn export(&self, folder: &Path) -> Result<()>;
}

/// Which of a pretrained backbone's weights are trained. The default is all of them.
#[derive(Clone, Debug, Default)]
pub struct Tuning {
    /// None: only the head is trained.
    pub freeze: bool,
    /// Only new adapters.
    pub lora: LoraSettings,
    /// The format of those that are frozen.
    pub quantize: Option<Format>,
}

impl Tuning {
    /// For a backbone that is no transformer.
    pub fn refuse_lora_and_quantize(&self) -> Result<()> {
        require!(
            self.lora.rank.is_none() && self.quantize.is_none(),
            "{LORA} and {QUANTIZE} are for a pretrained transformer in {MODEL}"
        );
        Ok(())
    }

    /// Freezes the rest of `model` if only its `head` is trained. The head is trained in any case.
    pub fn apply<'a>(&self, model: &dyn Layer, head: impl IntoIterator<Item = &'a Linear>) {
        if self.freeze {
            model.freeze();
        }
        head.into_iter().for_each(Module::unfreeze);
        // A frozen backbone keeps its batch norms' statistics, and its features are better without dropout.
        model.set_training(!self.freeze);
    }
}
