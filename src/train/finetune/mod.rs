//! The job of `tilegrad finetune`.

mod planner;
mod recipe;
mod task;

use std::path::{Path, PathBuf};

use super::{Adapters, Decay, Event, FitChoices, Job, Keep, Method, Plan, Precision, Settings, Setup, Subject, Task};
use crate::data::{Corpus, Preparation, Validation};
use crate::error::require;
use crate::models::{Architecture, Tokenizer, built_in_decoder};
use crate::{Device, Error, Format, Result};
use recipe::Recipe;
use task::NextToken;

/// The tokens in an example, for a plan with no data.
const USUAL_CONTEXT: usize = 1024;

/// Trains a language model, or LoRA adapters for one, on a text or on examples in JSON or CSV.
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
    /// The most tokens in an example: by default 128 of a text or 1,024 of an example, and no more than the model reads.
    pub context: Option<usize>,
    /// The examples to hold out: by default a tenth, up to 256, drawn by the seed.
    pub validation: Option<Validation>,
    /// What is not left to the planner.
    pub fit: FitChoices,
    /// Round the frozen weights to this as they are loaded: Q8_0 or Q4_K.
    pub quantize: Option<Format>,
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
                require!(self.quantize.is_none(), "--quantize is for --lora: only frozen weights can be quantised");
                let streams = self.fit.streamed_layers.is_some_and(|count| count > 0);
                require!(!streams, "--stream-layers is for --lora: only frozen weights can be streamed");
                return Ok(None);
            }
        };
        require!(self.model != Self::TINY, "adapters are for a trained model, and tiny is a new one");
        let named = if self.lora_targets.is_empty() { &saved.targets } else { &self.lora_targets };
        let mut targets: Vec<String> =
            named.iter().flat_map(|names| names.split_whitespace()).map(Into::into).collect();
        targets.retain(|name| name != "all-linear");
        targets.sort_unstable();
        let rank = self.lora.or(saved.rank);
        let start = self.adapter.clone().or(saved.start);
        let out = setup.out.and_then(|out| out.canonicalize().ok());
        let is_out = |name: &String| out.is_some() && Path::new(name).canonicalize().ok() == out;
        require!(
            !start.iter().chain([&self.model]).any(is_out),
            "--out cannot be the folder of --model or --adapter, which a resumed run loads again"
        );
        let alpha = rank.map(|rank| self.lora_alpha.or(saved.alpha).unwrap_or(2.0 * rank as f64));
        Ok(Some(Adapters { rank, alpha, targets, start, quantize: self.quantize.or(saved.quantize), base: 0 }))
    }

    /// Plans a run with these `settings` on a `device` that computes nothing, for examples of the full context. It needs
    /// only the model's config and tokenizer, and the data only to tell its kind.
    pub fn plan(
        &self,
        device: &Device,
        settings: &Settings,
        mut report: impl FnMut(Event) -> Result<()>,
    ) -> Result<Plan> {
        require!(device.is_dry_run(), "a plan needs a device that is a dry run");
        settings.check()?;
        let corpus = (!self.data.as_os_str().is_empty()).then(|| Corpus::read(&self.data)).transpose()?;
        let mut setup = Setup { device, settings, resumed: None, out: None, ranks: 1, report: &mut report };
        let recipe =
            self.recipe(&mut setup, self.context, corpus.map_or(USUAL_CONTEXT, |corpus| corpus.default_context()))?;
        let found = planner::search(&recipe, recipe.context, &setup, device.free_bytes())?;
        if found.refusal.is_some() { Ok(found) } else { planner::whole_step(&recipe, &found, &setup) }
    }

    /// Fetches all but the model's weights.
    fn recipe(&self, setup: &mut Setup, context: Option<usize>, usual_context: usize) -> Result<Recipe> {
        let needs_recompute = self.fit.offload == Some(true) || self.fit.streamed_layers.is_some_and(|count| count > 0);
        require!(
            !needs_recompute || self.fit.recompute != Some(false),
            "--offload and --stream-layers need --recompute"
        );
        require!(
            self.fit.micro_batch != Some(0) && context != Some(0),
            "--micro-batch and --context must be 1 or more"
        );
        let adapters = self.adapters(setup)?;
        let architecture = self.architecture.unwrap_or(built_in_decoder);
        let source =
            (self.model != Self::TINY).then(|| setup.open(&self.model)?.without_weights(architecture)).transpose()?;
        let start = adapters.as_ref().and_then(|adapters| adapters.start.as_deref());
        let start = start.map(|name| setup.open(name)?.adapters()).transpose()?;
        let dtype = setup.settings.precision.dtype();
        let choices = self.fit;
        let context_asked = context.unwrap_or(usual_context);
        let mut recipe =
            Recipe { source, architecture, adapters, start, dtype, choices, context: context_asked, layers: 0 };
        let most;
        (most, recipe.layers) = recipe.outline()?;
        require!(
            context.is_none_or(|context| context <= most),
            "--context {context_asked} is past the model's context length, {most}"
        );
        Ok(Recipe { context: context_asked.min(most), ..recipe })
    }
}

impl Job for Finetune {
    fn defaults(&self, device: &Device) -> Result<Settings> {
        let has_adapters = self.lora.is_some() || self.adapter.is_some();
        let shared = Settings {
            optimizer: Method::AdamW,
            schedule: Decay::Cosine,
            clip: 1.0,
            batch: 4,
            keep: Keep::Best,
            precision: if has_adapters && device.has_tensor_cores() { Precision::Mixed } else { Precision::F32 },
            ..Settings::default()
        };
        let lr = if has_adapters { 5e-4 } else { 1e-4 };
        Ok(match &*self.model {
            Self::TINY => Settings { epochs: None, steps: Some(300), lr: 3e-3, warmup: 20, ..shared },
            _ => Settings { epochs: Some(1), lr, warmup: 5, ..shared },
        })
    }

    fn task(&self, mut setup: Setup) -> Result<Box<dyn Task + '_>> {
        let corpus = Corpus::read(&self.data)?;
        let saved = match setup.resumed.map(|record| &record.preparation) {
            Some(Preparation::Text(saved)) => Some(saved),
            _ => None,
        };
        let recipe =
            self.recipe(&mut setup, self.context.or(saved.map(|saved| saved.context)), corpus.default_context())?;
        let tokenizer = recipe.source.as_ref().map_or_else(Tokenizer::bytes, Tokenizer::load)?;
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
        let mut data = corpus.dataset(&tokenizer, recipe.context, validation, setup.settings.seed)?;
        let length = data.train.longest().max(data.test.longest());
        let device = setup.device;
        let mut limit = device.free_bytes();
        let held_before = device.counters().live_bytes;
        let mut learnt = loop {
            let plan = planner::search(&recipe, length, &setup, limit)?;
            plan.refusal.iter().try_for_each(|refusal| Err(Error::job(refusal)))?;
            (setup.report)(Event::Planned(&plan))?;
            if recipe.source.as_ref().is_some_and(|source| source.is_dir()) {
                setup.open(&self.model)?.weights()?;
            }
            device.backend().aim_for(held_before + plan.peak_bytes());
            device.set_seed(setup.settings.seed);
            match recipe.build(plan.fit, device) {
                // Something else has taken memory since it was counted.
                Err(Error::OutOfMemory { live, .. }) => {
                    limit = Some(live.saturating_sub(held_before).min(plan.peak_bytes() / 8 * 7))
                }
                built => break built?,
            }
        };
        let end_of_turn = corpus.has_chats(&tokenizer).then(|| tokenizer.end_of_turn().ok()).flatten().flatten();
        let new_stop = end_of_turn.filter(|token| !learnt.model.stop_tokens().contains(token));
        new_stop.into_iter().for_each(|token| learnt.model.add_stop_token(token));
        if let Some((lora, _)) = &learnt.adapters {
            data.account.notes.extend(lora.other_base(&self.model));
            if self.merge {
                lora.check_can_merge()?;
            }
        }
        let name = self.model.clone();
        let merge = self.merge;
        let has_new_stop = new_stop.is_some();
        Ok(Box::new(NextToken {
            learnt,
            data,
            output: Some(task::Output { name, merge, has_new_stop, tokenizer, source: recipe.source }),
        }))
    }
}
