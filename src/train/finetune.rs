//! The job of `tilegrad finetune`.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::{Adapters, Decay, Job, Keep, Method, Settings, Setup, Subject, Task};
use crate::data::{Corpus, Dataset, Preparation, Validation};
use crate::error::require;
use crate::models::{Architecture, LanguageModel, Tokenizer, built_in_decoder};
use crate::nn::{Layer, Lora, LoraOptions, Module};
use crate::{DType, Result, Tensor};

/// Trains a language model, or LoRA adapters for one, on a text or on examples in JSON or CSV.
#[derive(Clone, Debug, Default)]
pub struct Finetune {
    /// A name on the hub, a folder, or [`TINY`](Self::TINY).
    pub model: String,
    /// What builds it, if it is not of a family that is built in.
    pub architecture: Option<Architecture>,
    /// The file that [`Corpus::read`] reads.
    pub data: PathBuf,
    /// The most tokens in an example: by default 128 of a text or 1,024 of an example, and no more than the model reads.
    pub context: Option<usize>,
    /// The examples to hold out: by default a tenth, up to 256, drawn by the seed.
    pub validation: Option<Validation>,
    /// Work each block's activations out again in the backward pass.
    pub recompute: bool,
    /// Train new adapters of this rank, and leave the model's weights frozen.
    pub lora: Option<usize>,
    /// They are scaled by this over their rank. By default it is twice the rank.
    pub lora_alpha: Option<f64>,
    /// The layers to adapt: by default every linear layer but the output's.
    pub lora_targets: Vec<String>,
    /// Train the adapters of this name or folder further, in place of new ones.
    pub adapter: Option<String>,
    /// Write a whole model with the adapters merged in, in place of the adapters.
    pub merge: bool,
}

struct NextToken<'a> {
    job: &'a Finetune,
    model: LanguageModel,
    adapters: Option<(Lora, Adapters)>,
    source: Option<PathBuf>,
    tokenizer: Tokenizer,
    /// Whether the model has had to be told to stop at the end of a turn.
    has_new_stop: bool,
    data: Dataset,
}

impl Finetune {
    /// The name of a new GPT-2 whose tokens are bytes, of 4 layers and width 128.
    pub const TINY: &str = "tiny";

    /// Those that are asked for, with the resumed run's choices where none is given.
    fn adapters(&self, setup: &Setup) -> Result<Option<Adapters>> {
        let is_wanted = self.lora.is_some() || self.adapter.is_some();
        require!(self.lora.is_none() || self.adapter.is_none(), "give --lora or --adapter, not both");
        require!(
            self.lora.is_some() || (self.lora_alpha.is_none() && self.lora_targets.is_empty()),
            "--lora-alpha and --lora-targets are for --lora"
        );
        let saved = match setup.resumed.map(|record| &record.subject) {
            Some(Subject::LanguageModel(_, Some(saved))) => saved.clone(),
            None if is_wanted => Adapters::default(),
            _ => {
                require!(!is_wanted, "cannot resume: the run trains no adapters");
                require!(!self.merge, "--merge is for --lora");
                return Ok(None);
            }
        };
        require!(self.model != Self::TINY, "adapters are for a trained model, and tiny is a new one");
        let named = if self.lora_targets.is_empty() { &saved.targets } else { &self.lora_targets };
        let mut targets: Vec<String> =
            named.iter().flat_map(|names| names.split_whitespace()).map(Into::into).collect();
        targets.retain(|name| name != "all-linear");
        targets.sort_unstable();
        let (rank, start) = (self.lora.or(saved.rank), self.adapter.clone().or(saved.start));
        let out = setup.out.and_then(|out| out.canonicalize().ok());
        let is_out = |name: &String| out.is_some() && Path::new(name).canonicalize().ok() == out;
        require!(
            !start.iter().chain([&self.model]).any(is_out),
            "--out cannot be the folder of --model or --adapter, which a resumed run loads again"
        );
        let alpha = rank.map(|rank| self.lora_alpha.or(saved.alpha).unwrap_or(2.0 * rank as f64));
        Ok(Some(Adapters { rank, alpha, targets, start, base: 0 }))
    }
}

impl Job for Finetune {
    fn defaults(&self) -> Result<Settings> {
        let shared = Settings {
            optimizer: Method::AdamW,
            schedule: Decay::Cosine,
            clip: 1.0,
            batch: 4,
            keep: Keep::Best,
            ..Settings::default()
        };
        let lr = if self.lora.is_some() || self.adapter.is_some() { 5e-4 } else { 1e-4 };
        Ok(match &*self.model {
            Self::TINY => Settings { epochs: None, steps: Some(300), lr: 3e-3, warmup: 20, ..shared },
            _ => Settings { epochs: Some(1), lr, warmup: 5, ..shared },
        })
    }

    fn task(&self, mut setup: Setup) -> Result<Box<dyn Task + '_>> {
        let (corpus, adapters) = (Corpus::read(&self.data)?, self.adapters(&setup)?);
        let (architecture, dtype) = (self.architecture.unwrap_or(built_in_decoder), setup.settings.precision.dtype());
        let source =
            (self.model != Self::TINY).then(|| setup.open(&self.model)?.language_model_as(architecture)).transpose()?;
        let saved = match setup.resumed.map(|record| &record.preparation) {
            Some(Preparation::Text(saved)) => Some(saved),
            _ => None,
        };
        let context = self.context.or(saved.map(|saved| saved.context));
        let (model, tokenizer) = match &source {
            Some(folder) => {
                // Frozen weights need no copy in f32.
                let weights = if adapters.is_some() { dtype } else { DType::F32 };
                (LanguageModel::load_as(architecture, folder, weights, setup.device)?, Tokenizer::load(folder)?)
            }
            None => {
                let config = tiny_config(context.unwrap_or(corpus.default_context()));
                (LanguageModel::new(&config, DType::F32, setup.device)?, Tokenizer::bytes()?)
            }
        };
        let (most, mut model) = (model.context_length(), model.recomputing(self.recompute).with_activations(dtype)?);
        let context = context.unwrap_or(corpus.default_context().min(most));
        require!(context <= most, "--context {context} is past the model's context length, {most}");
        let tokenizer = match saved.and_then(|saved| saved.date.clone()).or(tokenizer.template_date()) {
            Some(date) => tokenizer.on_date(&date)?,
            None => tokenizer,
        };
        let validation = match (self.validation.clone(), saved.map(|saved| saved.validation.clone())) {
            (Some(Validation::Drawn(count)), Some(Validation::Last(saved))) if count == saved => {
                Some(Validation::Last(count))
            }
            (given, saved) => given.or(saved),
        };
        let mut data = corpus.dataset(&tokenizer, context, validation, setup.settings.seed)?;
        let end_of_turn = corpus.has_chats(&tokenizer).then(|| tokenizer.end_of_turn().ok()).flatten().flatten();
        let new_stop = end_of_turn.filter(|token| !model.stop_tokens().contains(token));
        new_stop.into_iter().for_each(|token| model.add_stop_token(token));
        let adapters = adapters.map(|adapters| attach(&model, adapters, &mut setup)).transpose()?;
        if let Some((lora, _)) = &adapters {
            data.account.notes.extend(lora.other_base(&self.model));
            if self.merge {
                lora.check_can_merge()?;
            }
        }
        model.set_training(true);
        Ok(Box::new(NextToken {
            job: self,
            model,
            adapters,
            source,
            tokenizer,
            has_new_stop: new_stop.is_some(),
            data,
        }))
    }
}

fn tiny_config(context: usize) -> String {
    let config = json!({
        "model_type": "gpt2", "vocab_size": 256, "n_positions": context, "n_embd": 128, "n_layer": 4, "n_head": 4,
        "embd_pdrop": 0.0, "resid_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": null, "eos_token_id": null,
    });
    config.to_string()
}

fn attach(model: &LanguageModel, adapters: Adapters, setup: &mut Setup) -> Result<(Lora, Adapters)> {
    // The first row of each weight stands for it.
    let mut checksum = flate2::Crc::new();
    for weight in model.state_dict().values() {
        let row = if weight.rank() > 1 { weight.select(0, 0)? } else { weight.clone() };
        checksum.update(bytemuck::cast_slice(&row.to_vec::<f32>()?));
    }
    let lora = match adapters.rank.zip(adapters.alpha) {
        Some((rank, alpha)) => Lora::attach(model, LoraOptions::new(rank).alpha(alpha).targets(&adapters.targets))?,
        None => Lora::load(model, setup.open(adapters.start.as_deref().unwrap_or_default())?.adapters()?)?,
    };
    Ok((lora, Adapters { base: checksum.sum(), ..adapters }))
}

impl Task for NextToken<'_> {
    fn subject(&self) -> Subject {
        Subject::LanguageModel(self.model.to_string(), self.adapters.as_ref().map(|(_, adapters)| adapters.clone()))
    }

    fn data(&self) -> &Dataset {
        &self.data
    }

    fn model(&self) -> &dyn Module {
        &self.model
    }

    fn saved(&self) -> &dyn Module {
        self.adapters.as_ref().map_or(self.model(), |(lora, _)| lora)
    }

    fn source(&self) -> Option<&Path> {
        self.source.as_deref()
    }

    /// The model was given the run's dtype when it was built.
    fn outputs(&self, inputs: &Tensor, _: DType) -> Result<Tensor> {
        self.model.forward(inputs)
    }

    fn files(&self) -> Vec<&str> {
        match self.adapters.is_some() && !self.job.merge {
            true => Lora::FILES.into_iter().chain(self.has_new_stop.then_some("generation_config.json")).collect(),
            false => self.model.files().chain(self.tokenizer.files()).collect(),
        }
    }

    fn export(&self, folder: &Path) -> Result<()> {
        match &self.adapters {
            Some((lora, _)) if !self.job.merge => {
                lora.save(folder, Some(&self.job.model))?;
                return if self.has_new_stop { self.model.save_generation_settings(folder) } else { Ok(()) };
            }
            Some((lora, _)) => lora.merge()?,
            None => {}
        }
        self.tokenizer.save(folder)?;
        self.model.save(folder)
    }
}
