//! A pretrained transformer of texts or images as a backbone.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::backbone::{Backbone, Blueprint, Network, Tuning};
use super::head::Head;
use super::input::{Input, table_preparation};
use crate::data::{self, DataKind, Dataset, PicturePreparation, Preparation, TextEncoder};
use crate::error::require;
use crate::io::{self, Config};
use crate::models::{Encoder, Outputs, Repo, Tokenizer};
use crate::nn::{Layer, Lora, Module, StateDict, Weights};
use crate::setting::{DATA, FREEZE, LORA, MODEL, QUANTIZE, TEXT};
use crate::train::jobs::adapters::checksum;
use crate::train::jobs::subject::{EncoderSpec, NetworkSpec};
use crate::train::{Keep, LrSchedule, OptimizerKind, Settings};
use crate::{DType, Device, Param, Result};

/// How an encoder's inputs are made.
#[derive(Clone)]
pub enum Preprocessor {
    Texts(Arc<TextEncoder>),
    /// Its `preprocessor_config.json`.
    Pictures(Config),
}

impl Preprocessor {
    /// Fetches it, once the model is known to run.
    pub fn fetch(repo: &mut Repo, outputs: Outputs) -> Result<Self> {
        let config = Config::load(repo.file(Config::FILE)?)?;
        if config.entries.contains_key("pretrained_cfg") {
            return Err(config.error("timm's models only start a run of `train`, whose folder then predicts"));
        }
        let context = Encoder::check(&config, outputs)?;
        if Encoder::reads_images(&config)? {
            return Ok(Self::Pictures(Config::load(repo.file(PicturePreparation::FILE)?)?));
        }
        let tokenizer = Tokenizer::load(repo.tokenizer()?)?;
        let max_length = context.min(tokenizer.max_length());
        Ok(Self::Texts(Arc::new(TextEncoder { tokenizer, max_length, vocab_size: Encoder::vocab_size(&config)? })))
    }
}

pub struct EncoderBackbone {
    pub name: String,
    pub preprocessor: Preprocessor,
}

impl EncoderBackbone {
    pub fn defaults(tuning: &Tuning) -> Settings {
        let lr = match (tuning.freeze, tuning.lora.rank) {
            (true, _) => 2e-3,
            (false, Some(_)) => 5e-4,
            (false, None) => 5e-5,
        };
        Settings {
            epochs: Some(3),
            batch: 16,
            lr,
            optimizer: OptimizerKind::AdamW,
            schedule: LrSchedule::Cosine,
            clip: 1.0,
            keep: Keep::Best,
            ..Settings::default()
        }
    }
}

struct EncoderNetwork {
    model: Encoder,
    /// A resumed run loads the other weights again.
    trained: BTreeMap<String, Param>,
    spec: EncoderSpec,
    head: Head,
    /// As the run has changed it.
    preprocessor: Preprocessor,
}

impl Backbone for EncoderBackbone {
    fn check(&self, kind: DataKind, tuning: &Tuning) -> Result<()> {
        match self.preprocessor {
            Preprocessor::Texts(_) => {
                require!(kind == DataKind::Table, "this {MODEL} reads texts; give a table in {DATA}, with {TEXT}");
            }
            Preprocessor::Pictures(_) => {
                require!(kind == DataKind::Pictures, "this pretrained {MODEL} is for a folder of images in {DATA}");
            }
        }
        let has_lora = tuning.lora.rank.is_some();
        require!(!tuning.freeze || !has_lora, "give {FREEZE} or {LORA}, not both");
        require!(
            tuning.quantize.is_none() || tuning.freeze || has_lora,
            "{QUANTIZE} is for {FREEZE} or {LORA}: only frozen weights can be quantised"
        );
        Ok(())
    }

    fn read(&self, input: &Input, saved: Option<Preparation>) -> Result<Dataset> {
        let source = input.required_source()?;
        match &self.preprocessor {
            Preprocessor::Texts(texts) => {
                data::load_texts(source, input.table, table_preparation(saved).as_ref(), texts)
            }
            Preprocessor::Pictures(config) => input.read(saved, Some(PicturePreparation::of_processor(config, &[])?)),
        }
    }

    fn pretrained(&self) -> Option<&str> {
        Some(&self.name)
    }

    fn plans_memory(&self) -> bool {
        true
    }

    fn build(&self, blueprint: &Blueprint, device: &Device) -> Result<Box<dyn Network>> {
        let Blueprint { head, tuning, .. } = *blueprint;
        let folder = blueprint.weights.unwrap_or(self.name.as_ref());
        let model = Encoder::load_quantized(folder, Outputs::New(head.classes()), tuning.quantize, device)?;
        if let Some(options) = tuning.lora.options() {
            let has_targets = !tuning.lora.targets.is_empty();
            Lora::attach(&model, if has_targets { options } else { options.targets(model.block_layers()) })?;
        }
        tuning.apply(&model, model.head());

        let mut preprocessor = self.preprocessor.clone();
        if let (Preprocessor::Pictures(config), Preparation::Pictures(own)) = (&mut preprocessor, blueprint.preparation)
        {
            own.describe_in(config);
        }
        // The run may be resumed from another working directory.
        let absolute = Path::new(&self.name).canonicalize().map(|path| path.to_string_lossy().into_owned());
        let spec = EncoderSpec {
            model: absolute.unwrap_or(self.name.clone()),
            frozen: tuning.freeze,
            lora: tuning.lora.rank,
            lora_alpha: tuning.lora.alpha,
            lora_targets: tuning.lora.targets.clone(),
            lora_dropout: tuning.lora.dropout,
            quantize: tuning.quantize,
            base: checksum(model.parameters().iter().filter(|param| !param.is_trainable()))?,
        };
        let trained = model.named_parameters().into_iter().filter(|(_, param)| param.is_trainable()).collect();
        Ok(Box::new(EncoderNetwork { model, trained, spec, head: head.clone(), preprocessor }))
    }
}

impl Network for EncoderNetwork {
    fn spec(&self) -> NetworkSpec {
        NetworkSpec::Encoder(self.spec.clone())
    }

    fn layers(&self) -> &dyn Layer {
        &self.model
    }

    fn set_activations(&mut self, dtype: DType) {
        self.model.set_activations(dtype);
    }

    fn trained_when_frozen(&self) -> &dyn Module {
        &self.trained
    }

    fn saved(&self) -> &dyn Module {
        &self.trained
    }

    fn files(&self) -> Vec<&str> {
        let mut files = vec![Weights::FILE, Config::FILE];
        match &self.preprocessor {
            Preprocessor::Texts(texts) => files.extend(texts.tokenizer.files()),
            Preprocessor::Pictures(_) => files.push(PicturePreparation::FILE),
        }
        files
    }

    fn export(&self, folder: &Path) -> Result<()> {
        // The head has learnt a standardised quantity, and other programs expect the quantity's own units.
        if let (Head::Quantity(scale), Some(output)) = (&self.head, self.model.head().last()) {
            output.weight.set(&output.weight.value().mul(scale.deviation)?)?;
            if let Some(bias) = &output.bias {
                bias.set(&bias.value().mul(scale.deviation)?.add(scale.mean)?)?;
            }
        }
        self.model.save(folder)?;
        match &self.preprocessor {
            Preprocessor::Texts(texts) => texts.tokenizer.save(folder),
            Preprocessor::Pictures(config) => config.save(io::path_to_write(folder, PicturePreparation::FILE)?),
        }
    }
}

/// Whether `model` was exported from the `kept` weights of a run with this `head`. A run that was stopped may have an
/// older model beside it.
pub fn is_export_of(model: &Encoder, kept: &StateDict, head: &Head) -> Result<bool> {
    let unit = if let Head::Quantity(scale) = head { scale.deviation } else { 1.0 };
    let output = model.head().last().map(|layer| layer.weight.id());
    let own = model.named_parameters().into_iter().find(|(_, param)| Some(param.id()) == output);
    let Some((own, kept)) = own.and_then(|(name, param)| Some((param.value(), kept.get(&name)?))) else {
        return Ok(false);
    };
    let is_same = |(own, kept): (f32, f32)| (own - kept).abs() <= 1e-6 * own.abs();
    Ok(own.shape() == kept.shape() && own.to_vec()?.into_iter().zip(kept.mul(unit)?.to_vec()?).all(is_same))
}
