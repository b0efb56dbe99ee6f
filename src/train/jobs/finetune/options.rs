//! A fine-tune's options, and what they come to beside those of the run that it resumes.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Map, Value};

use crate::Format;
use crate::data::{Columns, FinetuneMethod, Records, TextPreparation, Validation};
use crate::error::require;
use crate::models::Architecture;
use crate::setting::{
    ADAPTER, BETA, EXPERT_LORA, LORA, LORA_DROPOUT, MERGE, METHOD, QUANTIZE, REWARD, REWARD_COMMAND, SAMPLES,
    STREAM_LAYERS, TEMPERATURE, TOKENS, TRAIN_EMBEDDINGS, VALIDATION,
};
use crate::train::Setup;
use crate::train::jobs::Reward;
use crate::train::jobs::adapters::LoraSettings;
use crate::train::jobs::subject::{AdapterSpec, GrpoSpec, ObjectiveSpec, Subject};
use crate::{Error, Result};

const USUAL_BETA: f64 = 0.1;
const USUAL_SAMPLES: usize = 8;
const USUAL_TOKENS: usize = 512;
/// A step holds all its samples.
const MAX_SAMPLES: usize = 1 << 12;

/// Trains a language model, or LoRA adapters for one, on a text, on examples, on preferences or on rewards. Give a
/// [`Trainer`](crate::train::Trainer) a reference to it.
///
/// It plans its step before it fetches any weight, and fits it to the memory that the device has free.
#[derive(Clone, Debug, Default)]
pub struct Finetune {
    /// A name on the hub, a folder, a GGUF file, or [`TINY`](Self::TINY). If it is empty, it is the base model that the
    /// `adapter` names.
    pub model: String,
    /// What builds it, if it is not of a family that is built in.
    pub architecture: Option<Architecture>,
    /// A file, a folder or a data set on the hub, as [`DataFiles::find`](crate::data::DataFiles::find) takes it.
    pub data: PathBuf,
    /// More of those.
    pub more_data: Vec<PathBuf>,
    /// Examples from memory, in place of `data`.
    pub records: Option<Records>,
    /// Which columns hold which fields, if they are named otherwise.
    pub columns: Columns,
    /// By default it is GRPO if there are `rewards`, and else [follows from the data](crate::data::Corpus::with_implied_method).
    pub method: Option<FinetuneMethod>,
    /// For DPO and KTO, how closely the model is held to the reference: by default 0.1.
    pub beta: Option<f64>,
    /// For GRPO, what scores a sample. They are added up.
    pub rewards: Vec<Reward>,
    /// See [`Rewards::start`](crate::train::Rewards::start).
    pub reward_timeout: Option<Duration>,
    /// For GRPO, the samples of each prompt: by default 8.
    pub samples: Option<usize>,
    /// For GRPO, the most tokens in a sample: by default 512.
    pub tokens: Option<usize>,
    /// For GRPO, the temperature of sampling: by default 1.
    pub temperature: Option<f64>,
    /// The most tokens in an example, or in a prompt of GRPO: by default 128 of a text or 1,024 of an example, and no more than the model reads.
    pub context: Option<usize>,
    /// The validation set: by default a tenth of the examples, up to 256, drawn by the seed.
    pub validation: Option<Validation>,
    /// [A chat template](crate::models::find_chat_templates) to use in place of the model's, and to save with the result.
    pub chat_template: Option<String>,
    /// Texts that each become one token. With adapters, this implies `train_embeddings`.
    pub new_tokens: Vec<String>,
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
    /// The dropout on the adapters' inputs: by default none.
    pub lora_dropout: Option<f64>,
    /// Give the routed experts of a mixture adapters too, of this rank.
    pub expert_lora: Option<usize>,
    /// Train the embedding and the LM head beside the adapters.
    pub train_embeddings: bool,
    /// Continue training the adapters of this name or folder, in place of new ones.
    pub adapter: Option<String>,
    /// Continue the adapters, or resume the run, even on a base model other than its own.
    pub allow_other_base: bool,
    /// Write a whole model with the adapters merged in, in place of the adapters: by default, if the resumed run did.
    pub merge: Option<bool>,
}

impl Finetune {
    /// The name of a new GPT-2 whose tokens are bytes, of 4 layers and width 128.
    pub const TINY: &str = "tiny";

    /// The adapters that are asked for, with the resumed run's choices where none is given.
    pub(super) fn adapters(&self, setup: &Setup) -> Result<Option<AdapterSpec>> {
        require!(self.lora.is_none() || self.adapter.is_none(), "give {LORA} or {ADAPTER}, not both");
        require!(self.expert_lora.is_none() || self.lora.is_some(), "{EXPERT_LORA} is for {LORA}");
        let saved = match setup.resumed.and_then(Subject::of) {
            Some(Subject::LanguageModel(_, saved, ..)) => saved,
            _ => None,
        };
        let given = LoraSettings {
            rank: self.lora,
            alpha: self.lora_alpha,
            targets: self.lora_targets.clone(),
            dropout: self.lora_dropout,
        };
        let LoraSettings { rank, alpha, targets, dropout } =
            given.over(saved.as_ref().map(AdapterSpec::lora).unwrap_or_default())?;
        if saved.is_none() && !self.has_adapters() {
            require!(self.merge != Some(true), "{MERGE} is for {LORA}");
            require!(!self.train_embeddings, "{TRAIN_EMBEDDINGS} is for {LORA}: without it, every weight is trained");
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
        let trains_embeddings = self.train_embeddings || !self.new_tokens.is_empty() || saved.trains_embeddings;
        let quantize = self.quantize.or(saved.quantize);
        let expert_rank = self.expert_lora.or(saved.expert_rank);
        Ok(Some(AdapterSpec { rank, alpha, targets, dropout, expert_rank, trains_embeddings, start, quantize, base }))
    }

    pub(super) fn has_adapters(&self) -> bool {
        self.lora.is_some() || self.adapter.is_some()
    }

    /// The method, unless it is left to the data.
    pub(super) fn chosen_method(&self, setup: &Setup) -> Option<FinetuneMethod> {
        let by_rewards = (!self.rewards.is_empty()).then_some(FinetuneMethod::Grpo);
        self.method.or(saved_objective(setup).map(|saved| saved.method())).or(by_rewards)
    }

    pub(super) fn objective(&self, method: FinetuneMethod, setup: &Setup) -> Result<ObjectiveSpec> {
        let saved = saved_objective(setup).unwrap_or_default();
        let has_reference = [FinetuneMethod::Dpo, FinetuneMethod::Kto].contains(&method);
        let this_is = format!("and this is {}", METHOD.set_to(method));
        require!(has_reference || self.beta.is_none(), "{BETA} is for DPO and KTO, {this_is}");
        require!(
            method == FinetuneMethod::Grpo
                || (self.rewards.is_empty() && self.samples.or(self.tokens).is_none() && self.temperature.is_none()),
            "{REWARD}, {SAMPLES}, {TOKENS} and {TEMPERATURE} are for GRPO, {this_is}"
        );
        require!(
            method == FinetuneMethod::Sft || self.lora_dropout.is_none_or(|dropout| dropout == 0.0),
            "{LORA_DROPOUT} is for supervised fine-tuning, {this_is}, which compares passes that must not differ by chance"
        );
        let beta = self.beta.or(saved.beta()).unwrap_or(USUAL_BETA);
        require!(beta > 0.0 && beta.is_finite(), "{BETA} must be above 0");
        Ok(match method {
            FinetuneMethod::Sft => ObjectiveSpec::Sft,
            FinetuneMethod::Dpo => ObjectiveSpec::Dpo { beta },
            FinetuneMethod::Kto => ObjectiveSpec::Kto { beta },
            FinetuneMethod::Grpo => ObjectiveSpec::Grpo(self.grpo(saved.grpo())?),
        })
    }

    fn grpo(&self, saved: Option<&GrpoSpec>) -> Result<GrpoSpec> {
        let samples = self.samples.or(saved.map(|saved| saved.samples)).unwrap_or(USUAL_SAMPLES);
        let tokens = self.tokens.or(saved.map(|saved| saved.tokens)).unwrap_or(USUAL_TOKENS);
        let temperature = self.temperature.or(saved.map(|saved| saved.temperature)).unwrap_or(1.0);
        require!(
            (2..=MAX_SAMPLES).contains(&samples),
            "{SAMPLES} must be from 2 to {MAX_SAMPLES}, since each is compared with the others"
        );
        require!(tokens > 0, "{TOKENS} must be 1 or more");
        require!(
            temperature > 0.0 && temperature.is_finite(),
            "{TEMPERATURE} must be above 0, or a prompt's samples would all be the same"
        );
        let mut rewards: Vec<String> = match saved {
            Some(saved) if self.rewards.is_empty() => saved.rewards.clone(),
            _ => self.rewards.iter().map(|reward| reward.name().into()).collect(),
        };
        rewards.sort();
        Ok(GrpoSpec { samples, tokens, temperature, rewards })
    }

    /// The rewards that are given, or else the resumed run's.
    pub(super) fn chosen_rewards(&self, spec: &GrpoSpec) -> Result<Vec<Reward>> {
        if !self.rewards.is_empty() {
            return Ok(self.rewards.clone());
        }
        require!(!spec.rewards.is_empty(), "GRPO needs a {REWARD} or a {REWARD_COMMAND}");
        let missing = |name| {
            Error::job(format_args!("cannot resume: the run's reward was a {name}; give it again, with any others"))
        };
        spec.rewards.iter().map(|name| Reward::named(name).ok_or_else(|| missing(name))).collect()
    }

    /// The validation set that is asked for, or else the resumed run's.
    pub(super) fn validation(&self, saved: Option<&TextPreparation>) -> Result<Option<Validation>> {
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

fn saved_objective(setup: &Setup) -> Option<ObjectiveSpec> {
    if let Subject::LanguageModel(.., objective) = Subject::of(setup.resumed?)? { Some(objective) } else { None }
}
