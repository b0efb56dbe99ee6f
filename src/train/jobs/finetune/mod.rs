//! The job of `tilegrad finetune`.

mod base;
mod recipe;
mod remedies;
mod task;

use std::path::{Path, PathBuf};

use recipe::{Recipe, Rows};
use serde_json::{Map, Value};
use task::{NextToken, Output};

use super::adapters::LoraSettings;
use super::dataset::context_within;
use super::files::{ModelFiles, model_name};
use super::sequences::{SequenceBatch, row_lengths};
use super::subject::{AdapterSpec, BaseSpec, Subject, preparation_of};
use crate::data::{Corpus, DataSource, Dataset, Preparation, Records, TextPreparation, Validation};
use crate::error::require;
use crate::models::{Architecture, GENERATION_FILE, Tokenization, Tokenizer, built_in_decoder};
use crate::nn::{AdapterInfo, Weights};
use crate::setting::{ADAPTER, CONTEXT, DATA, LORA, MERGE, MODEL, OUT, QUANTIZE, STREAM_LAYERS, VALIDATION};
use crate::train::{Job, Keep, LrSchedule, OptimizerKind, PlanReport, Precision, Settings, Setup, Trainer};
use crate::{DType, Device, Error, Format, Result};

/// The tokens in an example, for a plan with no data.
const USUAL_CONTEXT: usize = 1024;

/// Trains a language model, or LoRA adapters for one, on a text or on examples in JSON or CSV. Give a [`Trainer`] a
/// reference to it.
///
/// It plans its step before it fetches any weight, and fits it to the memory that the device has free.
#[derive(Clone, Debug, Default)]
pub struct Finetune {
    /// A name on the hub, a folder, a GGUF file, or [`TINY`](Self::TINY). If it is empty, it is the base model that the
    /// `adapter` names.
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
    /// Variables of the chat template, such as `enable_thinking`, for the chats that do not set them and for the result.
    pub chat_template_kwargs: Map<String, Value>,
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
    /// Continue the adapters, or resume the run, even on a base model other than its own.
    pub allow_other_base: bool,
    /// Write a whole model with the adapters merged in, in place of the adapters: by default, if the resumed run did.
    pub merge: Option<bool>,
}

/// A run's examples, and what made them.
struct Prepared {
    recipe: Recipe,
    corpus: Corpus,
    tokenizer: Tokenizer,
    has_template_defaults: bool,
    dataset: Dataset,
}

impl Finetune {
    /// The name of a new GPT-2 whose tokens are bytes, of 4 layers and width 128.
    pub const TINY: &str = "tiny";

    /// Plans the run that `trainer` would make, whose device must be a dry run. It needs no weights.
    ///
    /// With data and a number of steps, it plans for those examples, and walks the [steps](PlanReport::steps). Otherwise it plans
    /// for examples of the full context, and needs the data only to tell its kind.
    pub fn plan(&self, trainer: Trainer) -> Result<PlanReport> {
        trainer.without_running(&self, |setup| {
            require!(setup.device.is_dry_run(), "a plan needs a device that is a dry run");
            let corpus = self.corpus(Tokenization::default())?;
            let (recipe, dataset) = match corpus {
                Some(corpus) if setup.settings.steps.is_some() => {
                    let Prepared { recipe, dataset, .. } = self.prepare(corpus, None, setup)?;
                    (recipe, Some(dataset))
                }
                corpus => (self.recipe(setup, self.context, corpus.as_ref())?, None),
            };
            let length = dataset.as_ref().map_or(recipe.context, Dataset::longest);
            let fitted = remedies::search(&recipe, &setup.planner, length, setup.device.free_bytes())?;
            if fitted.shortage.is_some() {
                return Ok(fitted);
            }
            let mut fitted = setup.planner.with_whole_step(fitted, recipe.on_blank_tokens(length))?;
            if let Some(dataset) = dataset {
                setup.device.trim();
                let task = recipe.task(dataset, &fitted.plan, setup.device)?;
                fitted.steps = setup.planner.walk(task, &fitted, SequenceBatch::token_counts)?;
            }
            Ok(fitted)
        })
    }

    /// Tokenises `corpus`, as the run that `saved` its preparation did, if this resumes one.
    fn prepare(&self, corpus: Corpus, saved: Option<&TextPreparation>, setup: &mut Setup) -> Result<Prepared> {
        let tokenization = saved.map_or_else(Tokenization::default, |saved| saved.tokenization);
        let mut recipe = self.recipe(setup, self.context.or(saved.map(|saved| saved.context)), Some(&corpus))?;
        let tokenizer = recipe.files.as_ref().map_or_else(Tokenizer::bytes, |files| files.tokenizer_with(tokenization));
        let kwargs = match saved {
            Some(saved) if self.chat_template_kwargs.is_empty() => &saved.chat_template_kwargs,
            _ => &self.chat_template_kwargs,
        };
        let mut tokenizer = tokenizer?.with_template_defaults(kwargs)?;
        // A template that writes today's date must give the same tokens when the run is resumed.
        if let Some(date) = saved.and_then(|saved| saved.date.clone()).or(tokenizer.template_date()) {
            tokenizer = tokenizer.on_date(&date)?;
        }
        let model = recipe.dry_model()?;
        let corpus = corpus.for_vocab_size(model.vocab_size()).packed_by(model.packer());
        let mut dataset = corpus.dataset(&tokenizer, recipe.context, self.validation(saved)?, setup.settings.seed)?;
        if let Preparation::Text(preparation) = &mut dataset.preparation {
            preparation.chat_template_kwargs = kwargs.clone();
        }
        if let Some((rows, packer)) = recipe.rows.as_mut().zip(model.packer()) {
            rows.lengths = Some(row_lengths(&dataset.train, &packer, rows.batch, dataset.longest()));
        }
        Ok(Prepared { recipe, corpus, tokenizer, has_template_defaults: !kwargs.is_empty(), dataset })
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
            Some(Subject::LanguageModel(_, saved, _)) => saved,
            _ => None,
        };
        let given = LoraSettings { rank: self.lora, alpha: self.lora_alpha, targets: self.lora_targets.clone() };
        let LoraSettings { rank, alpha, targets } =
            given.over(saved.as_ref().map(AdapterSpec::lora).unwrap_or_default())?;
        if saved.is_none() && !self.has_adapters() {
            require!(self.merge != Some(true), "{MERGE} is for {LORA}");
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
        // That checksum is of the weights as they were rounded for the run's precision.
        let has_same_precision = setup.resumed.is_some_and(|run| run.settings.precision == setup.settings.precision);
        let base = saved.base.filter(|_| has_same_precision && !self.allow_other_base);
        Ok(Some(AdapterSpec { rank, alpha, targets, start, quantize: self.quantize.or(saved.quantize), base }))
    }

    fn has_adapters(&self) -> bool {
        self.lora.is_some() || self.adapter.is_some()
    }

    /// Fetches all but the model's weights.
    fn recipe(&self, setup: &mut Setup, context: Option<usize>, corpus: Option<&Corpus>) -> Result<Recipe> {
        let usual_context = corpus.map_or(USUAL_CONTEXT, Corpus::default_context);
        let batch = setup.settings.batch.div_ceil(setup.planner.ranks);
        require!(context != Some(0), "{CONTEXT} must be 1 or more");
        let adapters = self.adapters(setup)?;
        let architecture = self.architecture.unwrap_or(built_in_decoder);
        let start = adapters.as_ref().and_then(|adapters| adapters.start.as_deref());
        let adapter = start.map(|name| setup.open(name)?.adapters()).transpose()?;
        let name = model_name(&self.model, adapter.as_deref())?;
        let out = setup.out.and_then(|out| out.canonicalize().ok());
        let is_out = |name: &str| out.is_some() && Path::new(name).canonicalize().ok() == out;
        require!(
            adapters.is_none() || !start.into_iter().chain([&*name]).any(is_out),
            "{OUT} cannot be the folder of {MODEL} or {ADAPTER}, which a resumed run loads again"
        );
        // Weights that are trained must be f32.
        let info = adapter.as_ref().map(AdapterInfo::read).transpose()?.unwrap_or_default();
        let frozen_dtype = if info.modules_to_save.is_empty() { setup.settings.precision.dtype() } else { DType::F32 };
        let files = match &*name {
            Self::TINY => None,
            _ => Some(ModelFiles { model: setup.open(&name)?.without_weights(architecture)?, name, adapter }),
        };
        let recipe = Recipe {
            files,
            architecture,
            adapters,
            // A resumed run has a stricter check of its own.
            allow_other_base: self.allow_other_base || setup.resumed.is_some(),
            frozen_dtype,
            context: context.unwrap_or(usual_context),
            rows: (!corpus.is_some_and(Corpus::is_plain_text)).then_some(Rows { batch, lengths: None }),
        };
        let model_context = recipe.dry_model()?.context_length();
        Ok(Recipe { context: context_within(context, usual_context, model_context)?, ..recipe })
    }

    /// The fingerprint of the task's base model, which must be the resumed run's.
    fn checked_base(&self, task: &NextToken, setup: &Setup) -> Result<BaseSpec> {
        let base = BaseSpec::of(&task.model, task.adapters.is_some())?;
        if let Some(Subject::LanguageModel(_, _, Some(saved))) = setup.resumed.and_then(Subject::of)
            && !self.allow_other_base
        {
            base.check_continues(&saved)?;
        }
        Ok(base)
    }

    fn output(
        &self,
        task: &mut NextToken,
        files: Option<ModelFiles>,
        tokenizer: Tokenizer,
        setup: &Setup,
    ) -> Result<Output> {
        let has_merged = setup.resumed.is_some_and(|run| run.files.iter().any(|file| file == Weights::FILE));
        let merge = self.merge.unwrap_or(has_merged);
        if let (Some(files), Some(adapters)) = (&files, &task.adapters) {
            files.add_stop_tokens(&mut task.model, &tokenizer);
            adapters.lora.warn_of_other_base(&files.name);
            if merge {
                adapters.lora.check_can_merge()?;
            }
        }
        let start = files.as_ref().and_then(|files| files.adapter.as_ref());
        Ok(Output {
            has_own_generation: task.model.stop_tokens() != task.base_stop_tokens
                || start.is_some_and(|folder| folder.join(GENERATION_FILE).exists()),
            has_own_tokenizer: files.as_ref().is_some_and(ModelFiles::adapter_has_tokenizer),
            name: files.as_ref().map_or(String::new(), |files| files.name.clone()),
            source: files.map(|files| files.model),
            tokenizer,
            merge,
        })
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
        let Prepared { recipe, corpus, tokenizer, has_template_defaults, dataset } =
            self.prepare(corpus, saved.as_ref(), setup)?;

        let mut task = setup.fit_with(
            |planner, limit| remedies::search(&recipe, planner, dataset.longest(), limit),
            |setup, fitted| {
                if let Some(files) = recipe.files.as_ref().filter(|files| files.model.is_dir()) {
                    setup.open(&files.name)?.weights()?;
                }
                // Batches of many lengths would fill the pool, and the run would hold more than its plan has said.
                setup.device.set_memory_target(setup.device.counters().live_bytes + fitted.usage.peak_bytes());
                recipe.task(dataset.clone(), &fitted.plan, setup.device)
            },
        )?;
        if recipe.files.is_some() {
            task.base = Some(self.checked_base(&task, setup)?);
        }
        for token in corpus.end_tokens(&tokenizer) {
            task.model.add_stop_token(token);
        }
        // An earlier release's run may be writing over the model that it will load again, whose template must stay.
        let may_fit = tokenization.fits_template_to_chats || task.adapters.is_some();
        let fitted = corpus.fitted(&tokenizer).filter(|_| may_fit);
        // The same model in another kind of file may not add the BOS token.
        let is_new = |fitted: &Tokenizer| !fitted.prompts_as(&tokenizer) || fitted.adds_bos_to_chats();
        let has_new_template = fitted.as_ref().is_some_and(is_new) || has_template_defaults;
        let mut output = self.output(&mut task, recipe.files, fitted.unwrap_or(tokenizer), setup)?;
        output.has_own_tokenizer |= has_new_template;
        task.output = Some(output);
        Ok(task)
    }
}
