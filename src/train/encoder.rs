//! A pretrained encoder that learns to classify texts or pictures, or to give a quantity.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::classifier::{Classifier, Network};
use super::{Fit, Setup, Subject, Task};
use crate::data::{self, Dataset, PictureOptions, PicturePreparation, Preparation, TableOptions};
use crate::error::require;
use crate::io::{self, Config};
use crate::models::{Encoder, Outputs, Tokenizer};
use crate::nn::{Layer, Lora, LoraOptions, Module, Weights};
use crate::{DType, Param, Result, Tensor};

/// How a model's inputs are made.
pub enum Front {
    Words(Box<Tokenizer>),
    /// Its `preprocessor_config.json`.
    Pictures(Config),
}

impl Front {
    /// Fetches it, once the model is known to run.
    pub fn fetch(repo: &mut crate::models::Repo) -> Result<Self> {
        Ok(match Encoder::reads_pictures(&Config::load(repo.file("config.json")?)?)? {
            true => Self::Pictures(Config::load(repo.file(PicturePreparation::FILE)?)?),
            false => Self::Words(Box::new(Tokenizer::load(repo.tokenizer()?)?)),
        })
    }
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
        network: Network,
        path: &Path,
        (table, pictures): (&TableOptions, &PictureOptions),
        setup: &mut Setup,
    ) -> Result<Self> {
        let Network::Encoder { model: name, frozen, lora, quantize } = &network else {
            return Err(crate::Error::job("this is no encoder"));
        };
        require!(!frozen || lora.is_none(), "give --freeze or --lora, not both");
        require!(
            quantize.is_none() || *frozen || lora.is_some(),
            "--quantize is for --freeze or --lora: only frozen weights can be quantised"
        );
        let (device, dtype, batch, saved) = (
            setup.device,
            setup.settings.precision.dtype(),
            setup.settings.batch,
            setup.resumed.map(|record| &record.preparation),
        );
        let mut repo = setup.open(name)?;
        let (front, folder) = (Front::fetch(&mut repo)?, repo.file("config.json")?.with_file_name(""));
        let data = match (&front, saved) {
            (Front::Pictures(_), Some(Preparation::Pictures(saved))) => {
                data::load_pictures(path, pictures, Some(saved.clone()))?
            }
            (Front::Pictures(own), _) => {
                data::load_pictures(path, pictures, Some(PicturePreparation::of_processor(own, &[])?))?
            }
            (Front::Words(tokenizer), _) => {
                let most = Encoder::context_length_in(&Config::load(folder.join("config.json"))?)?
                    .min(tokenizer.most_tokens());
                data::load_texts(
                    path,
                    table,
                    if let Some(Preparation::Table(saved)) = saved { Some(saved) } else { None },
                    (tokenizer, most),
                )?
            }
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
        model.set_training(!frozen);
        let (length, trained) = (
            data.train.longest().max(data.test.longest()),
            model.named_parameters().into_iter().filter(|(_, x)| x.is_trainable()).collect(),
        );
        let fit = Fit {
            micro_batch: batch,
            length,
            recompute: false,
            small_chunks: false,
            offload: false,
            streamed_layers: 0,
            layers: 0,
        };
        let classifier =
            Classifier { shape: data.train.shape().to_vec(), outputs: classes.len().max(1), network: network.clone() };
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
        let own: Vec<&str> = if let Front::Words(tokenizer) = &self.front {
            tokenizer.files().collect()
        } else {
            vec![PicturePreparation::FILE]
        };
        [vec![Weights::FILE, "config.json"], own].concat()
    }

    fn export(&self, folder: &Path) -> Result<()> {
        // The head has learnt a standardised quantity, and other programs expect its own units.
        if let (Preparation::Table(table), Some(output)) = (&self.data.preparation, self.model.head().last())
            && let Some((zero, one)) = table.quantity(0.0).zip(table.quantity(1.0))
        {
            output.weight.set(&output.weight.value().mul(one - zero)?)?;
            output.bias.iter().try_for_each(|bias| bias.set(&bias.value().mul(one - zero)?.add(zero)?))?;
        }
        self.model.save(folder)?;
        match (&self.front, &self.data.preparation) {
            (Front::Pictures(config), Preparation::Pictures(own)) => {
                let mut config = config.clone();
                own.describe_in(&mut config);
                config.save(io::path_to_write(folder, PicturePreparation::FILE)?)
            }
            (Front::Words(tokenizer), _) => tokenizer.save(folder),
            _ => Ok(()),
        }
    }
}
