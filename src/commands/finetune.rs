//! `finetune`.

use serde_json::{Map, Value, json};

use super::device::{DryRun, either};
use super::frontend::Frontend;
use super::language::TemplateArgs;
use super::report::Report;
use super::rewards::RewardArgs;
use super::training::{Finished, LoraArgs, TrainingArgs};
use super::values::{Count, Data, GivenData, ModelName, NotNegative, Positive, Quantize};
use crate::data::{Columns, FinetuneMethod, Validation};
use crate::distributed::World;
use crate::error::require;
use crate::setting::{DRY_RUN, MERGE, OFFLOAD, OUT, RECOMPUTE, RESUME};
use crate::train::{Finetune, MemoryOptions, PlanReport, Reward};
use crate::{Device, Result};

const METHODS: &str = "Methods";
const MEMORY: &str = "Fitting in VRAM, by default with the fastest plan that fits";

declare! {
    /// Train a language model, or LoRA adapters for one, on a text, on examples, on preferences or on rewards
    ///
    /// A text is split into examples of --context tokens. An example has `text`, `prompt` and `completion`, `instruction`
    /// and `output`, `messages` or `conversations`, and the loss is on its answers only. With `chosen` and `rejected` the method is DPO,
    /// with a `label` of true or false it is KTO, and with a reward it is GRPO. The defaults are AdamW, clipping at 1, batches of 4
    /// and a cosine schedule after a warm-up: 1 epoch at 1e-4, or at 5e-4 for LoRA, and 300 steps at 3e-3 for tiny. DPO, KTO and
    /// GRPO have 1e-6, or 5e-5 for LoRA. --out gets what `generate` loads, and so does Hugging Face's transformers or peft.
    #[command(mut_arg("out", |out| out.required_unless_present("dry_run")))]
    pub struct FinetuneArgs {
        /// A Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct or OWNER/NAME:Q4_K_M, a GGUF file, a folder, or
        /// `tiny` for a new byte-level model [default: the base model that --adapter names]
        #[arg(long, value_name = "NAME[@REVISION]|FILE|DIR|tiny", required_unless_present = "adapter")]
        model: Option<ModelName>,
        /// Files of text, JSON, CSV, Parquet or Arrow, a folder of them, or OWNER/NAME on the hub. The last two may end in :SPLIT
        #[arg(long, value_name = "PATH|NAME", num_args = 1.., required_unless_present = "dry_run")]
        data: Vec<Data>,
        /// Which columns hold which fields, as in prompt=question,completion=answer
        #[arg(long, value_name = "FIELD=COLUMN,...")]
        columns: Option<Columns>,
        /// Tokens in an example, or in a prompt of GRPO [default: 128 of a text, up to 1024 of an example, and no more than the model
        /// reads]
        #[arg(long, value_name = "N")]
        context: Option<Count>,
        /// The validation set: how many examples to draw for it, which may be 0, a share below 1, or other data [default: a tenth, up
        /// to 256]
        #[arg(long, value_name = "N|SHARE|PATH")]
        validation: Option<Validation>,
        /// A chat template to train with, and to save: a Jinja file, chatml, one of the model's own, or another model's
        #[arg(long, value_name = "NAME|FILE")]
        chat_template: Option<ModelName>,
        #[command(flatten)]
        template: TemplateArgs,
        /// Texts that each become one token, such as <tool>,</tool>. With adapters, this implies --train-embeddings
        #[arg(long, value_name = "TOKENS", value_delimiter = ',', num_args = 1..)]
        new_tokens: Vec<String>,

        /// Supervised fine-tuning, preference pairs, labelled answers, or rewards [default: as the data's fields suggest]
        #[arg(long, ignore_case = true, help_heading = METHODS)]
        method: Option<FinetuneMethod>,
        /// For DPO and KTO: how closely the model is held to what it was at the start [default: 0.1]
        #[arg(long, value_name = "X", allow_negative_numbers = true, help_heading = METHODS)]
        beta: Option<Positive>,
        /// For GRPO: the samples of each prompt [default: 8]
        #[arg(long, value_name = "N", help_heading = METHODS)]
        samples: Option<Count>,
        /// For GRPO: the most tokens in a sample [default: 512]
        #[arg(long, value_name = "N", help_heading = METHODS)]
        tokens: Option<Count>,
        /// For GRPO: the temperature of sampling [default: 1]
        #[arg(long, value_name = "X", allow_negative_numbers = true, help_heading = METHODS)]
        temperature: Option<Positive>,
        #[command(flatten)]
        rewards: RewardArgs,

        /// Train nothing: plan a step of the full --context for a class of GPU, such as nvidia, or for the gpu that is here.
        /// With --data and --steps, also count the work of those real steps
        #[arg(long, value_name = "CLASS|gpu", conflicts_with = "resume", help_heading = MEMORY)]
        dry_run: Option<DryRun>,
        /// Examples that go through the model at once; their gradients are accumulated
        #[arg(long, value_name = "N", help_heading = MEMORY)]
        micro_batch: Option<Count>,
        /// Gradient checkpointing: recompute each block's activations in the backward pass, for less memory and more time
        #[arg(long, help_heading = MEMORY)]
        recompute: bool,
        /// Keep all activations, with no gradient checkpointing, even if the job then does not fit
        #[arg(long, conflicts_with = "recompute", help_heading = MEMORY)]
        no_recompute: bool,
        /// Activation offloading: keep each block's input in host RAM until the backward pass
        #[arg(long, help_heading = MEMORY)]
        offload: bool,
        /// Keep each block's input in VRAM, even if that needs layer streaming
        #[arg(long, conflicts_with = "offload", help_heading = MEMORY)]
        no_offload: bool,
        /// Layer streaming: keep this many frozen layers in host RAM, and upload each as it is used
        #[arg(long, value_name = "N", help_heading = MEMORY)]
        stream_layers: Option<usize>,

        #[command(flatten)]
        lora: LoraArgs,
        /// Give the routed experts of a mixture adapters too, of this rank
        #[arg(long, value_name = "RANK")]
        expert_lora: Option<Count>,
        /// Also train the embedding and the LM head, and save them with the adapters
        #[arg(long, help_heading = "LoRA")]
        train_embeddings: bool,
        /// Continue training these LoRA adapters, in place of new ones
        #[arg(long, value_name = "NAME|DIR", conflicts_with = "lora", help_heading = "LoRA")]
        adapter: Option<ModelName>,
        /// Continue the adapters, or resume the run, even on a base model other than its own
        #[arg(long, help_heading = "LoRA")]
        allow_other_base: bool,
        /// Write a whole model with the adapters merged in, in place of the adapters
        #[arg(long, help_heading = "LoRA")]
        merge: bool,
        /// Resume a run that merged, and write its adapters in place of its model
        #[arg(long, conflicts_with = "merge", help_heading = "LoRA")]
        no_merge: bool,

        #[command(flatten)]
        training: TrainingArgs,
    }
}

impl FinetuneArgs {
    /// Trains, as one rank of `world`. `reward` is one more for GRPO.
    pub fn run(&self, reward: Option<Reward>, world: &World, frontend: &dyn Frontend) -> Result<Finished> {
        require!(self.training.out.is_some(), "give {OUT}, the folder for the result");
        self.training.run(&self.job(reward)?, self.memory()?, world, frontend)
    }

    /// Plans the run on a device that stands in for `target`, and gives that device too.
    pub fn plan(
        &self,
        target: DryRun,
        reward: Option<Reward>,
        frontend: &dyn Frontend,
    ) -> Result<(PlanReport, Device)> {
        require!(!self.training.resume, "{DRY_RUN} cannot go with {RESUME}");
        let device = self.training.device.open_dry(target)?;
        let mut report = Report::new(frontend, self.training.json, &device, 1);
        let trainer = self.training.trainer(&device).memory(self.memory()?).on_event(|event| Ok(report.show(event)?));
        Ok((self.job(reward)?.plan(trainer)?, device))
    }

    fn job(&self, reward: Option<Reward>) -> Result<Finetune> {
        let GivenData { first_path, more_paths, records } = GivenData::of(&self.data)?;
        Ok(Finetune {
            model: self.model.as_ref().map(ModelName::get).unwrap_or_default(),
            architecture: None,
            data: first_path.unwrap_or_default(),
            more_data: more_paths,
            records,
            columns: self.columns.clone().unwrap_or_default(),
            method: self.method,
            beta: self.beta.map(Positive::get),
            rewards: self.rewards.rewards(reward),
            reward_timeout: self.rewards.timeout(),
            samples: self.samples.map(Count::get),
            tokens: self.tokens.map(Count::get),
            temperature: self.temperature.map(Positive::get),
            chat_template: self.chat_template.as_ref().map(ModelName::get),
            new_tokens: self.new_tokens.clone(),
            train_embeddings: self.train_embeddings,
            lora_dropout: self.lora.lora_dropout.map(NotNegative::get),
            context: self.context.map(Count::get),
            validation: self.validation.clone(),
            chat_template_kwargs: self.template.variables(),
            quantize: self.lora.quantize.map(Quantize::get),
            lora: self.lora.lora.map(Count::get),
            lora_alpha: self.lora.lora_alpha,
            expert_lora: self.expert_lora.map(Count::get),
            lora_targets: self.lora.lora_targets.clone(),
            adapter: self.adapter.as_ref().map(ModelName::get),
            allow_other_base: self.allow_other_base,
            merge: either(MERGE, self.merge, self.no_merge)?,
        })
    }

    fn memory(&self) -> Result<MemoryOptions> {
        Ok(MemoryOptions {
            micro_batch: self.micro_batch.map(Count::get),
            recompute: either(RECOMPUTE, self.recompute, self.no_recompute)?,
            offload: either(OFFLOAD, self.offload, self.no_offload)?,
            stream_layers: self.stream_layers,
        })
    }
}

/// The result of a dry run on `device`, as JSON.
pub fn describe_plan(fitted: &PlanReport, device: &Device) -> Value {
    let PlanReport { plan, usage, .. } = fitted;
    json!({
        "adapter": device.to_string(),
        "fits": fitted.check_fits().is_ok(),
        "limit_bytes": fitted.limit,
        "precision": fitted.precision,
        "context": fitted.workload.tokens,
        "micro_batch": plan.examples_at_once(&fitted.workload),
        "micro_batch_tokens": plan.tokens_at_once(&fitted.workload),
        "recompute": plan.recompute,
        "selective_blocks": plan.selective_blocks,
        "kept_blocks": plan.kept_blocks,
        "offload": plan.offload,
        "streamed_layers": plan.stream_layers,
        "batch_to_match_uploads": fitted.batch_to_match_uploads,
        "parts": Map::from_iter(usage.parts().map(|(name, bytes)| (name.into(), bytes.into()))),
        "peak_bytes": usage.peak_bytes(),
        "host_bytes": usage.host_bytes,
        "uploaded_bytes": usage.uploaded_bytes,
        "dispatches": usage.dispatches,
        "flops": usage.flops,
        "tensor_core_flops": usage.tensor_core_flops,
        "steps": fitted.steps,
    })
}
