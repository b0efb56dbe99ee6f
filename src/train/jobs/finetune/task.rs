//! A fine-tune by any method, as the trainer sees it.

use std::path::{Path, PathBuf};

use super::objective::{Objective, Term, TermBatch, Terms};
use super::policy::Policy;
use crate::Result;
use crate::data::{FinetuneMethod, TextExample};
use crate::models::{GENERATION_FILE, Tokenizer};
use crate::nn::{Lora, MemoryPlan, Module, RowLengths, Workload};
use crate::train::jobs::dataset::TaskData;
use crate::train::jobs::subject::{self, AdapterSpec, BaseSpec, ObjectiveSpec, Subject};
use crate::train::{
    BatchLimit, BatchRequest, CardInfo, Fact, Keep, Loss, Precision, Record, Split, StepRequest, StepShare, Task,
    TaskInfo,
};

/// With fewer validation examples, which evaluation is the best is mostly chance.
const ENOUGH_TO_CHOOSE_BY: usize = 20;

/// The task of [`Finetune`](super::Finetune).
pub struct FinetuneTask {
    pub(super) policy: Policy,
    pub(super) adapters: Option<TrainedAdapters>,
    pub(super) objective: Box<dyn Objective>,
    pub(super) spec: ObjectiveSpec,
    /// Those of the step that has begun. The trainer's indices are places among them.
    pub(super) terms: Vec<Term>,
    /// Those of the model without its adapters.
    pub(super) base_stop_tokens: Vec<i32>,
    pub(super) data: TaskData,
    /// See [`Workload::rows`].
    pub(super) row_lengths: Option<RowLengths>,
    /// A dry run has none, and nor has the tiny model.
    pub(super) base: Option<BaseSpec>,
    /// A dry run has none.
    pub(super) output: Option<Output>,
}

pub struct TrainedAdapters {
    pub lora: Lora,
    pub spec: AdapterSpec,
}

/// What is written at the end.
pub struct Output {
    /// The model as the user named it.
    pub name: String,
    pub source: Option<PathBuf>,
    pub tokenizer: Tokenizer,
    pub merge: bool,
    /// Whether the tokenizer is not the base model's, and so must go with the adapters.
    pub has_own_tokenizer: bool,
    /// Likewise for the generation settings, or whether they have a new stop token.
    pub has_own_generation: bool,
}

impl FinetuneTask {
    /// The adapters, if it is they that are exported and not a whole model.
    fn exported_adapters(&self, output: &Output) -> Option<&Lora> {
        self.adapters.as_ref().filter(|_| !output.merge).map(|adapters| &adapters.lora)
    }

    fn files(&self, output: &Output) -> Vec<String> {
        let files: Vec<&str> = match self.exported_adapters(output) {
            Some(_) => {
                let generation = output.has_own_generation.then_some(GENERATION_FILE);
                let tokenizer = output.tokenizer.files().filter(|_| output.has_own_tokenizer);
                Lora::FILES.into_iter().chain(generation).chain(tokenizer).collect()
            }
            None => self.policy.model.files().chain(output.tokenizer.files()).collect(),
        };
        files.into_iter().map(Into::into).collect()
    }

    fn examples_at(&self, places: &[usize]) -> Vec<&TextExample> {
        places.iter().map(|&place| &*self.terms[place].example).collect()
    }

    /// `trl`'s rate is for whole models.
    fn default_lr(&self) -> Option<f64> {
        let is_pretrained = self.policy.model.source_weights().is_some();
        let lr = if self.adapters.is_some() { 5e-5 } else { 1e-6 };
        (is_pretrained && self.spec != ObjectiveSpec::Sft).then_some(lr)
    }

    fn card(&self, subject: &Subject, output: &Output) -> CardInfo {
        let mut card = subject.card(Some(output.name.clone()).filter(|name| !name.is_empty()));
        card.library = Some(if self.exported_adapters(output).is_some() { "peft" } else { "transformers" });
        card.settings.insert("context".into(), self.data.info.preparation["text"]["context"].clone());
        card
    }
}

impl Task for FinetuneTask {
    type Batch = TermBatch;

    fn model(&self) -> &dyn Module {
        &self.policy.model
    }

    fn training_examples(&self) -> usize {
        self.data.dataset.train.len()
    }

    fn validation_examples(&self) -> usize {
        self.data.dataset.test.len()
    }

    fn begin_step(&mut self, step: &StepRequest) -> Result<StepShare> {
        let Terms { terms, share } = self.objective.begin_step(&mut self.policy, &self.data, step)?;
        self.terms = terms;
        Ok(StepShare { indices: (0..self.terms.len()).collect(), ..share })
    }

    fn micro_batches(&self, _: Split, places: &[usize], limit: BatchLimit) -> Vec<Vec<usize>> {
        let samples = self.spec.grpo().map_or(1, |spec| spec.samples);
        let groups = self.policy.batcher.groups(&self.examples_at(places), limit.examples.saturating_mul(samples));
        groups.into_iter().map(|group| group.into_iter().map(|place| places[place]).collect()).collect()
    }

    fn weight(&self, _: Split, place: usize) -> f64 {
        self.terms[place].weight
    }

    fn batch(&self, request: &BatchRequest) -> Result<TermBatch> {
        let terms = request.indices.iter().map(|&place| &self.terms[place]);
        Ok(TermBatch {
            sequences: self.policy.batcher.batch(&self.examples_at(request.indices), request.device)?,
            weights: terms.clone().map(|term| term.weight as f32).collect(),
            factors: terms.map(|term| term.factor).collect(),
        })
    }

    fn loss(&self, batch: &TermBatch) -> Result<Loss> {
        self.objective.loss(&self.policy, batch)
    }

    fn validate(&self, batch: &TermBatch) -> Result<Loss> {
        self.objective.validate(&self.policy, batch)
    }

    fn info(&self) -> TaskInfo {
        let adapters = self.adapters.as_ref().map(|adapters| adapters.spec.clone());
        let subject =
            Subject::LanguageModel(self.policy.model.to_string(), adapters, self.base.clone(), self.spec.clone());
        let method = self.spec.method();
        TaskInfo {
            metrics: self.objective.metrics(),
            validates_first: true,
            has_validation_loss: method != FinetuneMethod::Grpo,
            begins_steps_with_model: [FinetuneMethod::Kto, FinetuneMethod::Grpo].contains(&method),
            default_lr: self.default_lr(),
            default_keep: (self.validation_examples() < ENOUGH_TO_CHOOSE_BY).then_some(Keep::Last),
            card: self.output.as_ref().map(|output| self.card(&subject, output)),
            subject: subject.to_json(),
            files: self.output.as_ref().map_or(Vec::new(), |output| self.files(output)),
            source: self.output.as_ref().and_then(|output| output.source.clone()),
            ..self.data.info.clone()
        }
    }

    fn facts(&self, record: &Record) -> Option<Vec<Fact>> {
        subject::facts(record)
    }

    fn saved(&self) -> &dyn Module {
        match &self.adapters {
            Some(adapters) => &adapters.lora,
            None => &self.policy.model,
        }
    }

    fn export(&self, folder: &Path) -> Result<()> {
        let Some(output) = &self.output else { return Ok(()) };
        let Some(lora) = self.exported_adapters(output) else {
            output.tokenizer.save(folder)?;
            return self.policy.model.save_merged(folder);
        };
        self.policy.model.save_adapters(lora, folder, &output.name)?;
        if output.has_own_tokenizer {
            output.tokenizer.save(folder)?;
        }
        if output.has_own_generation {
            self.policy.model.save_generation_settings(folder)?;
        }
        Ok(())
    }

    fn workload(&self) -> Workload {
        Workload {
            tokens: Some(self.data.longest),
            rows: self.row_lengths,
            can_share_uploads: self.policy.batcher.packer.is_some(),
            samples: self.spec.grpo().map(|spec| spec.samples),
            ..self.policy.model.workload()
        }
    }

    fn set_memory_plan(&mut self, plan: &MemoryPlan) -> Result<()> {
        let workload = self.workload();
        self.policy.batcher.max_tokens = plan.tokens_at_once(&workload).unwrap_or(usize::MAX);
        self.policy.batcher.max_examples = workload.sequences_in(plan.micro_batch);
        self.policy.batcher.tokens_per_upload = (plan.stream_layers > 0).then_some(plan.tokens_per_upload);
        self.policy.batcher.splits_most_steps = workload.rows.is_some_and(|lengths| plan.row_tokens < lengths.mean);
        self.policy.model.set_memory_plan(plan)
    }

    fn set_precision(&mut self, precision: Precision) -> Result<()> {
        self.policy.model.set_activations(precision.dtype())
    }
}
