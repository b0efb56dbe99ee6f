//! Building what a fine-tune trains, on a real device or on a dry-run one.

use serde_json::json;

use super::base::other_weights;
use super::objective::{Dpo, Grpo, Kto, NextToken, Objective, RewardSource, Simulation};
use super::policy::{Policy, Reference};
use super::task::{FinetuneTask, TrainedAdapters};
use crate::data::{Dataset, FinetuneMethod};
use crate::models::{Architecture, LanguageModel, LoadOptions, NewToken, Packer, Storage};
use crate::nn::{Lora, MemoryPlan, Merged, Module, RowLengths};
use crate::train::PlanReport;
use crate::train::jobs::adapters::checksum;
use crate::train::jobs::dataset::TaskData;
use crate::train::jobs::files::ModelFiles;
use crate::train::jobs::sequences::{Batcher, row_lengths_of_samples, within_a_step};
use crate::train::jobs::subject::{AdapterSpec, ObjectiveSpec};
use crate::train::planner::Planner;
use crate::{DType, Device, DeviceOptions, Error, Param, Result};

/// All that it takes to build the model.
#[derive(Clone)]
pub struct Recipe {
    /// With the adapters that it continues. Without files, the model is the tiny one.
    pub files: Option<ModelFiles>,
    pub architecture: Architecture,
    pub adapters: Option<AdapterSpec>,
    pub new_tokens: Vec<NewToken>,
    pub objective: ObjectiveSpec,
    pub allow_other_base: bool,
    /// The type that the weights under the adapters compute in.
    pub frozen_dtype: DType,
    /// The most tokens in an example.
    pub context: usize,
    /// The examples in one rank's share of a step.
    pub batch: usize,
    /// Then they are padded, and not packed.
    pub is_plain_text: bool,
    /// Those that suit such a share, if the examples are known.
    pub row_lengths: Option<RowLengths>,
}

impl Recipe {
    /// The model with no weights, for its sizes.
    pub fn dry_model(&self) -> Result<LanguageModel> {
        let dry = Device::cpu_with(&DeviceOptions::new().dry_run_on_adapter());
        let mut model = self.model(&MemoryPlan::default(), &dry)?;
        if let Some(files) = &self.files {
            // They may bring more tokens.
            files.attach_adapters(&mut model, self.allow_other_base)?;
        }
        Ok(model)
    }

    fn model(&self, plan: &MemoryPlan, device: &Device) -> Result<LanguageModel> {
        let Some(files) = &self.files else {
            return LanguageModel::new(
                &tiny_config(self.longest_sequence(), self.new_tokens.len()),
                DType::F32,
                device,
            );
        };
        let mut options = LoadOptions {
            architecture: self.architecture,
            dtype: DType::F32,
            storage: Storage::Tensors,
            memory_plan: *plan,
        };
        // Frozen weights need no copy in f32.
        if let Some(adapters) = &self.adapters {
            options.dtype = self.frozen_dtype;
            options.storage = adapters.quantize.map_or(Storage::Compact, Storage::QuantizedTo);
        }
        LanguageModel::load_with(&files.model, options, device)
    }

    /// The most tokens that the model reads of one sequence, unless its own context is shorter.
    fn longest_sequence(&self) -> usize {
        self.context.saturating_add(self.objective.grpo().map_or(0, |spec| spec.tokens))
    }

    /// How many sequences of the full context the longest example may have.
    pub fn sides(&self) -> usize {
        if self.objective.method() == FinetuneMethod::Dpo { 2 } else { 1 }
    }

    /// Only supervised fine-tuning has dropout.
    pub fn packer(&self, model: &LanguageModel) -> Option<Packer> {
        if self.objective == ObjectiveSpec::Sft { model.packer() } else { model.packer_without_dropout() }
    }

    /// The task on `dataset`, which exports nothing yet, and has no rewards.
    pub fn task(&self, dataset: Dataset, plan: &MemoryPlan, device: &Device) -> Result<FinetuneTask> {
        let mut model = self.model(plan, device)?;
        let base_stop_tokens = model.stop_tokens().to_vec();
        let adapters = self.adapters.as_ref().map(|spec| self.attach(&mut model, spec)).transpose()?;
        if adapters.is_none() && self.files.is_some() {
            model.add_tokens(&self.new_tokens)?;
        }
        let context = self.longest_sequence().min(model.context_length());
        let mut longest = dataset.longest();
        let mut row_lengths = within_a_step(self.row_lengths, self.batch, longest);
        if let Some(spec) = self.objective.grpo() {
            let tokens = spec.tokens.min(context - longest);
            row_lengths = row_lengths_of_samples(self.batch, longest, spec.samples, tokens);
            longest += tokens;
        }
        let packer = self.packer(&model);
        let reference = self.reference(&model, adapters.as_ref());
        Ok(FinetuneTask {
            policy: Policy {
                model,
                reference,
                batcher: Batcher::new(packer, self.is_plain_text, context, usize::MAX),
                context,
            },
            objective: self.objective(RewardSource::DryRun(self.simulation(true))),
            spec: self.objective.clone(),
            terms: Vec::new(),
            row_lengths: packer.filter(|_| !self.is_plain_text).map(|_| row_lengths),
            adapters,
            base: None,
            base_stop_tokens,
            data: TaskData::new(dataset, longest)?,
            output: None,
        })
    }

    pub fn objective(&self, rewards: RewardSource) -> Box<dyn Objective> {
        match &self.objective {
            ObjectiveSpec::Sft => Box::new(NextToken),
            &ObjectiveSpec::Dpo { beta } => Box::new(Dpo { beta }),
            &ObjectiveSpec::Kto { beta } => Box::new(Kto::new(beta)),
            ObjectiveSpec::Grpo(spec) => Box::new(Grpo::new(spec.clone(), rewards)),
        }
    }

    fn simulation(&self, is_whole: bool) -> Simulation {
        let samples = self.objective.grpo().map_or(1, |spec| spec.samples);
        Simulation { is_whole, samples_in_step: self.batch.saturating_mul(samples) }
    }

    /// A resumed run builds it before it loads its checkpoint.
    fn reference(&self, model: &LanguageModel, adapters: Option<&TrainedAdapters>) -> Reference {
        if self.objective.beta().is_none() {
            return Reference::default();
        }
        let new_adapters = adapters.filter(|adapters| adapters.spec.start.is_none());
        let trained = match new_adapters {
            Some(adapters) => adapters.lora.whole_weights().cloned().collect(),
            None => model.parameters(),
        };
        let snapshot = Param::snapshot(trained.iter().filter(|param| param.is_trainable()));
        Reference { snapshot, has_new_adapters: new_adapters.is_some() }
    }

    fn attach(&self, model: &mut LanguageModel, spec: &AdapterSpec) -> Result<TrainedAdapters> {
        if let Some(saved) = spec.base.filter(|_| !model.device().is_dry_run())
            && saved != checksum(Merged::all(model)?.iter().map(|weight| &weight.param))?
        {
            return Err(other_weights());
        }
        let continued = self.files.as_ref().map(|files| files.attach_adapters(model, self.allow_other_base));
        let continued = continued.transpose()?.flatten();
        model.add_tokens(&self.new_tokens)?;
        let mut lora = match (continued, spec.lora().options()) {
            (Some(lora), _) => lora,
            (None, Some(options)) => match spec.expert_rank {
                Some(rank) => Lora::attach(model, options.expert_rank(rank))?,
                None => Lora::attach(model, options)?,
            },
            (None, None) => return Err(Error::job("cannot resume: the run's record of its adapters is damaged")),
        };
        if spec.trains_embeddings {
            model.train_embeddings(&mut lora)?;
        }
        Ok(TrainedAdapters { lora, spec: spec.clone() })
    }

    /// Builds the task that takes the most memory, on an example of `length` tokens that are all scored.
    fn worst_case(&self, length: usize, plan: &MemoryPlan, device: &Device) -> Result<FinetuneTask> {
        let mut task = self.task(Dataset::of_blank_tokens(length, self.objective.method()), plan, device)?;
        task.policy.batcher.packer = task.policy.batcher.packer.map(Packer::without_sharing);
        task.policy.batcher.fills_rows = true;
        task.objective = self.objective(RewardSource::DryRun(self.simulation(false)));
        Ok(task)
    }

    /// Builds the task whose step a dry run counts, on an example of `length` tokens. A prompt's samples always share it.
    pub fn on_blank_tokens(&self, length: usize) -> impl Fn(&Device, &MemoryPlan) -> Result<FinetuneTask> {
        move |device, plan| match self.objective.method() {
            method @ FinetuneMethod::Grpo => self.task(Dataset::of_blank_tokens(length, method), plan, device),
            _ => self.worst_case(length, plan, device),
        }
    }

    pub fn search(&self, planner: &Planner, length: usize, limit: Option<u64>) -> Result<PlanReport> {
        planner.search(|device, plan| self.worst_case(length, plan, device), limit)
    }
}

fn tiny_config(context: usize, new_tokens: usize) -> String {
    let config = json!({
        "model_type": "gpt2", "vocab_size": 256 + new_tokens, "n_positions": context, "n_embd": 128, "n_layer": 4, "n_head": 4,
        "embd_pdrop": 0.0, "resid_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": null, "eos_token_id": null,
    });
    config.to_string()
}
