//! A pretrained encoder that learns to classify texts or pictures, or to give a quantity.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::checkpoint::Checkpoint;
use super::classifier::{Classifier, Network};
use super::record::checksum;
use super::{Fit, Setup, Subject, Task};
use crate::data::{self, Dataset, PictureOptions, PicturePreparation, Preparation, TableOptions};
use crate::error::require;
use crate::io::{self, Config};
use crate::models::{Encoder, Outputs, Tokenizer};
use crate::nn::{Layer, Lora, LoraOptions, Module, Weights};
use crate::{DType, Param, Result, Tensor};

/// How a model's inputs are made.
pub enum Front {
    /// With the most tokens that are read.
    Words(Box<Tokenizer>, usize),
    /// Its `preprocessor_config.json`.
    Pictures(Config),
}

impl Front {
    /// Fetches it, once the model is known to run.
    pub fn fetch(repo: &mut crate::models::Repo, outputs: Outputs) -> Result<Self> {
        let config = Config::load(repo.file("config.json")?)?;
        if config.entries.contains_key("pretrained_cfg") {
            return Err(config.error("timm's models only start a run of `tilegrad train`, whose --out then predicts"));
        }
        let most = Encoder::check(&config, outputs)?;
        if Encoder::reads_pictures(&config)? {
            return Ok(Self::Pictures(Config::load(repo.file(PicturePreparation::FILE)?)?));
        }
        let tokenizer = Box::new(Tokenizer::load(repo.tokenizer()?)?);
        let most = most.min(tokenizer.most_tokens());
        Ok(Self::Words(tokenizer, most))
    }
}

/// What an output of 0 stands for, and a difference of 1. A head learns a standardised quantity, and is exported in its own units.
fn scale_of(preparation: &Preparation) -> [f64; 2] {
    let quantity = |output| if let Preparation::Table(table) = preparation { table.quantity(output) } else { None };
    quantity(0.0).zip(quantity(1.0)).map_or([0.0, 1.0], |(zero, one)| [zero, one - zero])
}

/// Whether `model` has the head that `checkpoint` keeps. A run that was stopped may have an older model beside it.
pub fn is_export_of(model: &Encoder, checkpoint: &Checkpoint) -> Result<bool> {
    let kept = checkpoint.kept();
    let [_, unit] = scale_of(&checkpoint.record.preparation);
    let output = model.head().last().map(|layer| layer.weight.id());
    let own = model.named_parameters().into_iter().find(|(_, param)| Some(param.id()) == output);
    let Some((own, kept)) = own.and_then(|(name, param)| Some((param.value(), kept.get(&name)?))) else {
        return Ok(false);
    };
    let is_same = |(own, kept): (f32, f32)| (own - kept).abs() <= 1e-6 * own.abs();
    Ok(own.shape() == kept.shape() && own.to_vec()?.into_iter().zip(kept.mul(unit)?.to_vec()?).all(is_same))
}

pub struct Tuned {
    model: Encoder,
    /// What a checkpoint holds. A resumed run loads the rest again.
    trained: BTreeMap<String, Param>,
    classifier: Classifier,
    front: Front,
    source: PathBuf,
    data: Dataset,
    fit: Fit,
}

impl Tuned {
    pub fn new(
        mut network: Network,
        path: &Path,
        (table, pictures): (&TableOptions, &PictureOptions),
        setup: &mut Setup,
    ) -> Result<Self> {
        let Network::Encoder { model: name, frozen, lora, quantize, base } = &mut network else {
            return Err(crate::Error::job("this is no encoder"));
        };
        require!(!*frozen || lora.is_none(), "give --freeze or --lora, not both");
        require!(
            quantize.is_none() || *frozen || lora.is_some(),
            "--quantize is for --freeze or --lora: only frozen weights can be quantised"
        );
        let device = setup.device;
        let dtype = setup.settings.precision.dtype();
        let batch = setup.settings.batch;
        let saved = setup.resumed.map(|record| &record.preparation);
        let name = name.clone();
        let mut repo = setup.open(&name)?;
        let front = Front::fetch(&mut repo, Outputs::None)?;
        let data = match (&front, saved) {
            (Front::Pictures(_), Some(Preparation::Pictures(saved))) => {
                data::load_pictures(path, pictures, Some(saved.clone()))?
            }
            (Front::Pictures(own), _) => {
                data::load_pictures(path, pictures, Some(PicturePreparation::of_processor(own, &[])?))?
            }
            (Front::Words(tokenizer, most), _) => data::load_texts(
                path,
                table,
                if let Some(Preparation::Table(saved)) = saved { Some(saved) } else { None },
                (tokenizer, *most),
            )?,
        };
        let classes = Vec::from_iter((0..data.classes()).map(|class| data.preparation.class_name(class)));
        let source = repo.weights()?;
        let model = Encoder::load_rounded(&source, Outputs::New(&classes), *quantize, device)?.with_activations(dtype);
        match lora {
            Some(rank) => drop(Lora::attach(&model, LoraOptions::new(*rank).targets(model.block_layers()))?),
            None if *frozen => model.freeze(),
            None => {}
        }
        model.head().for_each(Module::unfreeze);
        // A frozen model's features are better without dropout.
        model.set_training(!*frozen);
        *base = checksum(model.parameters().iter().filter(|param| !param.is_trainable()))?;
        let length = data.train.longest().max(data.test.longest());
        let trained = model.named_parameters().into_iter().filter(|(_, x)| x.is_trainable()).collect();
        let fit = Fit {
            micro_batch: batch,
            length,
            recompute: false,
            small_chunks: false,
            offload: false,
            streamed_layers: 0,
            layers: 0,
        };
        let classifier = Classifier { shape: data.train.shape().to_vec(), outputs: classes.len().max(1), network };
        Ok(Self { model, trained, classifier, front, source, data, fit })
    }
}

impl Task for Tuned {
    fn subject(&self) -> Subject {
        Subject::Classifier(self.classifier.clone())
    }

    fn data(&self) -> &Dataset {
        &self.data
    }

    /// The rest of a frozen model stays in evaluation.
    fn model(&self) -> &dyn Module {
        if let Network::Encoder { frozen: true, .. } = self.classifier.network { &self.trained } else { &self.model }
    }

    fn saved(&self) -> &dyn Module {
        &self.trained
    }

    fn source(&self) -> Option<&Path> {
        Some(&self.source)
    }

    /// The model was given the run's dtype when it was built.
    fn outputs(&self, inputs: &Tensor, _: DType) -> Result<Tensor> {
        self.model.forward(inputs)
    }

    fn fit(&self) -> Option<Fit> {
        Some(self.fit)
    }

    fn save_memory(&mut self, _: u64) -> Result<bool> {
        let before = self.fit.micro_batch;
        self.fit.micro_batch = before.div_ceil(2);
        Ok(before > 1)
    }

    fn files(&self) -> Vec<&str> {
        let own: Vec<&str> = if let Front::Words(tokenizer, _) = &self.front {
            tokenizer.files().collect()
        } else {
            vec![PicturePreparation::FILE]
        };
        [vec![Weights::FILE, "config.json"], own].concat()
    }

    fn export(&self, folder: &Path) -> Result<()> {
        if let Some(output) = self.model.head().last() {
            let [zero, unit] = scale_of(&self.data.preparation);
            output.weight.set(&output.weight.value().mul(unit)?)?;
            output.bias.iter().try_for_each(|bias| bias.set(&bias.value().mul(unit)?.add(zero)?))?;
        }
        self.model.save(folder)?;
        match (&self.front, &self.data.preparation) {
            (Front::Pictures(config), Preparation::Pictures(own)) => {
                let mut config = config.clone();
                own.describe_in(&mut config);
                config.save(io::path_to_write(folder, PicturePreparation::FILE)?)
            }
            (Front::Words(tokenizer, _), _) => tokenizer.save(folder),
            _ => Ok(()),
        }
    }
}
