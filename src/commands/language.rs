//! The settings that load a language model, and those of its replies.

use serde_json::{Map, Value};

use super::device::DeviceArgs;
use super::frontend::{Frontend, downloads};
use super::values::{Count, FloatType, ModelName, Quantize, Variables};
use crate::Result;
use crate::models::{Answer, Reply, ReplyOptions, Session};
use crate::train::{Inference, Work};

declare! {
    pub struct LoadArgs {
        /// A Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct or OWNER/NAME:Q4_K_M, a GGUF file, or a folder
        /// such as the --out of `finetune` [default: the base model that --adapter names]
        #[arg(long, value_name = "NAME[@REVISION]|FILE|DIR", required_unless_present = "adapter")]
        model: Option<ModelName>,
        /// LoRA adapters to apply, such as the --out of `finetune` with --lora
        #[arg(long, value_name = "NAME|DIR")]
        adapter: Option<ModelName>,
        /// Apply the adapters even if they were trained on other weights
        #[arg(long, requires = "adapter")]
        allow_other_base: bool,
        /// The type that the weights compute in, and that of the activations [default: f32]
        #[arg(long, ignore_case = true)]
        dtype: Option<FloatType>,
        /// Quantise the weights as they load
        #[arg(long, ignore_case = true)]
        quantize: Option<Quantize>,
        /// A chat template to use in place of the model's: a Jinja file, chatml, one of the model's own, or another model's
        #[arg(long, value_name = "NAME|FILE")]
        chat_template: Option<ModelName>,
        #[command(flatten)]
        device: DeviceArgs,
    }
}

impl LoadArgs {
    /// Opens the device, and loads the model with room for `work`. Its draws start from seed 0.
    pub fn load(&self, work: Work, frontend: &dyn Frontend) -> Result<Session> {
        let device = self.device.open()?;
        let session = self.inference().load(work, &device, downloads(frontend))?;
        device.set_seed(0);
        Ok(session)
    }

    pub(super) fn inference(&self) -> Inference {
        Inference {
            model: self.model.as_ref().map(ModelName::get).unwrap_or_default(),
            architecture: None,
            adapter: self.adapter.as_ref().map(ModelName::get),
            allow_other_base: self.allow_other_base,
            dtype: self.dtype.map(FloatType::get),
            quantize: self.quantize.map(Quantize::get),
            chat_template: self.chat_template.as_ref().map(ModelName::get),
        }
    }
}

declare! {
    pub struct TemplateArgs {
        /// Variables for the model's chat template, such as {"enable_thinking": false}
        #[arg(long, value_name = "JSON")]
        chat_template_kwargs: Option<Variables>,
    }
}

impl TemplateArgs {
    /// The variables, of which there may be none.
    pub fn variables(&self) -> Map<String, Value> {
        self.chat_template_kwargs.as_ref().map(Variables::get).unwrap_or_default()
    }
}

declare! {
    #[command(next_help_heading = "Sampling")]
    pub struct ReplyArgs {
        /// The most new tokens; the model may stop sooner [default: 1024, but 50 in `tilegrad generate`]
        #[arg(long, value_name = "N")]
        tokens: Option<Count>,
        /// Higher is more random; 0 is greedy decoding, with no penalty unless one is given [default: the model's, or 0.8]
        #[arg(long, value_name = "X", allow_negative_numbers = true)]
        temperature: Option<f64>,
        /// Sample among this many of the likeliest tokens [default: the model's, or 40]
        #[arg(long, value_name = "N")]
        top_k: Option<Count>,
        /// Nucleus sampling: among the fewest tokens that hold this share of the probability [default: the model's, or 1]
        #[arg(long, value_name = "X", allow_negative_numbers = true)]
        top_p: Option<f64>,
        /// Above 1, make the tokens that the text already has less likely [default: the model's, or 1]
        #[arg(long, value_name = "X", allow_negative_numbers = true)]
        repetition_penalty: Option<f64>,
        /// Seeds the sampling [default: 0 for a model's first reply; later ones continue its draws]
        #[arg(long, value_name = "N")]
        seed: Option<u64>,
    }
}

impl ReplyArgs {
    /// These settings, with `defaults` for the length.
    pub fn over(&self, defaults: ReplyOptions) -> ReplyOptions {
        ReplyOptions {
            tokens: self.tokens.map_or(defaults.tokens, Count::get),
            temperature: self.temperature,
            top_k: self.top_k.map(Count::get),
            top_p: self.top_p,
            repetition_penalty: self.repetition_penalty,
            seed: self.seed,
        }
    }
}

/// Tells of what a finished reply had no room for.
pub fn note_dropped(reply: &Reply, frontend: &dyn Frontend) {
    note_counts(reply.dropped_messages, reply.dropped_tokens, frontend);
}

/// Likewise for an answer.
pub fn note_dropped_from(answer: &Answer, frontend: &dyn Frontend) {
    note_counts(answer.dropped_messages, answer.dropped_tokens, frontend);
}

fn note_counts(dropped_messages: usize, dropped_tokens: usize, frontend: &dyn Frontend) {
    if dropped_messages > 0 {
        frontend.note(&format!(
            "the context window is full, so the oldest {dropped_messages} messages were dropped; any system prompt was kept"
        ));
    }
    if dropped_tokens > 0 {
        frontend.note(&format!(
            "the context window filled, so {dropped_tokens} older tokens were dropped; any BOS token and system prompt were kept"
        ));
    }
}
