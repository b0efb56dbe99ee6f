//! The job of `tilegrad finetune`.

mod recipe;
mod remedies;
mod task;

use std::path::{Path, PathBuf};

use recipe::Recipe;
use task::{NextToken, Output};

use super::adapters::LoraSettings;
use super::dataset::context_within;
use super::subject::{AdapterSpec, Subject, preparation_of};
use crate::data::{Corpus, DataSource, Preparation, Records, TextPreparation, Validation};
use crate::error::require;
use crate::models::{Architecture, Tokenization, Tokenizer, built_in_decoder};
use crate::setting::{ADAPTER, CONTEXT, DATA, LORA, MERGE, MODEL, OUT, QUANTIZE, STREAM_LAYERS, VALIDATION};
use crate::train::{Job, Keep, LrSchedule, OptimizerKind, PlanReport, Precision, Settings, Setup, Trainer};
use crate::{Device, Error, Format, Result};

/// The tokens in an example, for a plan with no data.
const USUAL_CONTEXT: usize = 1024;

/// Trains a language model, or LoRA adapters for one, on a text or on examples in JSON or CSV. Give a [`Trainer`] a
/// reference to it.
///
/// It plans its step before it fetches any weight, and fits it to the memory that the device has free.
#[derive(Clone, Debug, Default)]
pub struct Finetune {
    /// A name on the hub, a folder, a GGUF file, or [`TINY`](Self::TINY).
    pub model: String,
    /// What builds it, if it is not of a family that is built in.
    pub architecture: Option<Architecture>,
    /// The file that [`Corpus::read`] reads.
    pub data: PathBuf,
    /// Examples from memory, in place of `data`.
    pub records: Option<Records>,
    /// The most tokens in an example: by default 128 of a text or 1,024 of an example, and no more than the model reads.
    pub context: Option<usize>,
    /// The validation set: by default a tenth of the examples, up to 256, drawn by the seed.
    pub validation: Option<Validation>,
    /// Quantise the frozen weights to this as they load, for QLoRA: Q8_0 or Q4_K.
    pub quantize: Option<Format>,
    /// Train new LoRA adapters of this rank, and leave the model's weights frozen.
    pub lora: Option<usize>,
    /// The adapters are scaled by this over their rank. By default it is twice the rank.
    pub lora_alpha: Option<f64>,
    /// The layers to adapt: by default the blocks' linear layers.
    pub lora_targets: Vec<String>,
    /// Continue training the adapters of this name or folder, in place of new ones.
    pub adapter: Option<String>,
    /// Write a whole model with the adapters merged in, in place of the adapters.
    pub merge: bool,
}

impl Finetune {
    /// The name of a new GPT-2 whose tokens are bytes, of 4 layers and width 128.
    pub const TINY: &str = "tiny";

    /// Plans the run that `trainer` would make, for examples of the full context. The trainer's device must be a dry
    /// run. It needs only the model's config and tokenizer, and the data only to tell its kind.
    pub fn plan(&self, trainer: Trainer) -> Result<PlanReport> {
        trainer.without_running(&self, |setup| {
            require!(setup.device.is_dry_run(), "a plan needs a device that is a dry run");
            let corpus = self.corpus(Tokenization::default())?;
            let usual_context = corpus.map_or(USUAL_CONTEXT, |corpus| corpus.default_context());
            let recipe = self.recipe(setup, self.context, usual_context)?;
            let fitted = remedies::search(&recipe, &setup.planner, recipe.context, setup.device.free_bytes())?;
            if fitted.shortage.is_some() {
                return Ok(fitted);
            }
            setup.planner.with_whole_step(fitted, recipe.on_blank_tokens(recipe.context))
        })
    }

    fn corpus(&self, tokenization: Tokenization) -> Result<Option<Corpus>> {
        let file = (!self.data.as_os_str().is_empty()).then_some(DataSource::Path(&self.data));
        let source = self.records.as_ref().map(DataSource::Records).or(file);
        source.map(|source| Corpus::open_with(source, tokenization)).transpose()
    }

    /// The adapters that are asked for, with the resumed run's choices where none is given.
    fn adapters(&self, setup: &Setup) -> Result<Option<AdapterSpec>> {
        require!(self.lora.is_none() || self.adapter.is_none(), "give {LORA} or {ADAPTER}, not both");
        let saved = match setup.resumed.and_then(Subject::of) {
            Some(Subject::LanguageModel(_, saved)) => saved,
            _ => None,
        };
        let given = LoraSettings { rank: self.lora, alpha: self.lora_alpha, targets: self.lora_targets.clone() };
        let LoraSettings { rank, alpha, targets } =
            given.over(saved.as_ref().map(AdapterSpec::lora).unwrap_or_default())?;
        if saved.is_none() && !self.has_adapters() {
            require!(!self.merge, "{MERGE} is for {LORA}");
            require!(self.quantize.is_none(), "{QUANTIZE} is for {LORA}: only frozen weights can be quantised");
            require!(
                !setup.planner.options.streams(),
                "{STREAM_LAYERS} is for {LORA}: only frozen weights can be streamed"
            );
            return Ok(None);
        }
        require!(saved.is_some() || setup.resumed.is_none(), "cannot resume: the run trains no adapters");
        require!(self.model != Self::TINY, "adapters are for a trained model, and tiny is a new one");
        let saved = saved.unwrap_or_default();
        let start = self.adapter.clone().or(saved.start);
        let out = setup.out.and_then(|out| out.canonicalize().ok());
        let is_out = |name: &String| out.is_some() && Path::new(name).canonicalize().ok() == out;
        require!(
            !start.iter().chain([&self.model]).any(is_out),
            "{OUT} cannot be the folder of {MODEL} or {ADAPTER}, which a resumed run loads again"
        );
        Ok(Some(AdapterSpec { rank, alpha, targets, start, quantize: self.quantize.or(saved.quantize), base: 0 }))
    }

    fn has_adapters(&self) -> bool {
        self.lora.is_some() || self.adapter.is_some()
    }

    /// Fetches all but the model's weights.
    fn recipe(&self, setup: &mut Setup, context: Option<usize>, usual_context: usize) -> Result<Recipe> {
        require!(context != Some(0), "{CONTEXT} must be 1 or more");
        let adapters = self.adapters(setup)?;
        let architecture = self.architecture.unwrap_or(built_in_decoder);
        let source = match &*self.model {
            Self::TINY => None,
            name => Some(setup.open(name)?.without_weights(architecture)?),
        };
        let start = match adapters.as_ref().and_then(|adapters| adapters.start.as_deref()) {
            Some(name) => Some(setup.open(name)?.adapters()?),
            None => None,
        };
        let activations = setup.settings.precision.dtype();
        let recipe =
            Recipe { source, architecture, adapters, start, activations, context: context.unwrap_or(usual_context) };
        let model_context = recipe.dry_model()?.context_length();
        Ok(Recipe { context: context_within(context, usual_context, model_context)?, ..recipe })
    }

    /// The validation set that is asked for, or else the resumed run's.
    fn validation(&self, saved: Option<&TextPreparation>) -> Result<Option<Validation>> {
        Ok(match (self.validation.clone(), saved.map(|saved| saved.validation.clone())) {
            // A run of checkpoint format 1 took its count from the end of the file.
            (Some(Validation::Drawn(count)), Some(Validation::Last(saved))) if count == saved => {
                Some(Validation::Last(count))
            }
            (None, Some(Validation::Records(_))) => {
                return Err(Error::job(format_args!("cannot resume: give the run's {VALIDATION} examples again")));
            }
            (given, saved) => given.or(saved),
        })
    }
}

impl Job for &Finetune {
    type Task = NextToken;

    fn defaults(&self, device: &Device) -> Result<Settings> {
        let shared = Settings {
            optimizer: OptimizerKind::AdamW,
            schedule: LrSchedule::Cosine,
            clip: 1.0,
            batch: 4,
            keep: Keep::Best,
            precision: if self.has_adapters() && device.has_tensor_cores() { Precision::Mixed } else { Precision::F32 },
            ..Settings::default()
        };
        let lr = if self.has_adapters() { 5e-4 } else { 1e-4 };
        Ok(match &*self.model {
            Finetune::TINY => Settings { epochs: None, steps: Some(300), lr: 3e-3, warmup: 20, ..shared },
            _ => Settings { epochs: Some(1), lr, warmup: 5, ..shared },
        })
    }

    fn task(self, setup: &mut Setup) -> Result<NextToken> {
        let saved = match setup.resumed.and_then(preparation_of) {
            Some(Preparation::Text(saved)) => Some(saved),
            _ => None,
        };
        let tokenization = saved.as_ref().map_or_else(Tokenization::default, |saved| saved.tokenization);
        let corpus = self.corpus(tokenization)?.ok_or_else(|| Error::job(format_args!("give {DATA} to train on")))?;
        let context = self.context.or(saved.as_ref().map(|saved| saved.context));
        let recipe = self.recipe(setup, context, corpus.default_context())?;
        let mut tokenizer = recipe.source.as_ref().map_or_else(Tokenizer::bytes, Tokenizer::load)?;
        // A template that writes today's date must give the same tokens when the run is resumed.
        if let Some(date) = saved.as_ref().and_then(|saved| saved.date.clone()).or(tokenizer.template_date()) {
            tokenizer = tokenizer.on_date(&date)?;
        }
        let corpus = corpus.for_vocab_size(recipe.dry_model()?.vocab_size());
        let dataset =
            corpus.dataset(&tokenizer, recipe.context, self.validation(saved.as_ref())?, setup.settings.seed)?;

        let mut task = setup.fit_with(
            |planner, limit| remedies::search(&recipe, planner, dataset.longest(), limit),
            |setup, fitted| {
                if recipe.source.as_ref().is_some_and(|source| source.is_dir()) {
                    setup.open(&self.model)?.weights()?;
                }
                // Batches of many lengths would fill the pool, and the run would hold more than its plan has said.
                setup.device.set_memory_target(setup.device.counters().live_bytes + fitted.usage.peak_bytes());
                recipe.task(dataset.clone(), &fitted.plan, setup.device)
            },
        )?;
        let end_of_turn = if corpus.has_chats(&tokenizer) { tokenizer.end_of_turn().ok().flatten() } else { None };
        let new_stop_token = end_of_turn.filter(|token| !task.model.stop_tokens().contains(token));
        if let Some(token) = new_stop_token {
            task.model.add_stop_token(token);
        }
        if let Some(adapters) = &task.adapters {
            adapters.lora.warn_of_other_base(&self.model);
            if self.merge {
                adapters.lora.check_can_merge()?;
            }
        }
        task.output = Some(Output {
            name: self.model.clone(),
            source: recipe.source,
            tokenizer,
            merge: self.merge,
            has_new_stop_token: new_stop_token.is_some(),
        });
        Ok(task)
    }
}
