//! Supervised fine-tuning, as the trainer sees it.

use std::path::{Path, PathBuf};

use crate::Result;
use crate::models::{Example, GENERATION_FILE, LanguageModel, Packer, Tokenizer};
use crate::nn::{Lora, MemoryPlan, Module, RowLengths, Workload};
use crate::train::jobs::dataset::TaskData;
use crate::train::jobs::sequences::{Batcher, SequenceBatch};
use crate::train::jobs::subject::{self, AdapterSpec, BaseSpec, Subject};
use crate::train::{BatchLimit, BatchRequest, Fact, Loss, Metric, Precision, Record, Split, Task, TaskInfo};

/// The share of the scored tokens that are the model's likeliest.
const ACCURACY: &str = "accuracy";

/// The task of [`Finetune`](super::Finetune): predicting the next token.
pub struct NextToken {
    pub(super) model: LanguageModel,
    pub(super) adapters: Option<TrainedAdapters>,
    /// Those of the model without its adapters.
    pub(super) base_stop_tokens: Vec<i32>,
    pub(super) data: TaskData,
    pub(super) batcher: Batcher,
    /// See [`Workload::rows`].
    pub(super) row_lengths: Option<RowLengths>,
    /// Whether its example is a blank one, for planning.
    pub(super) is_worst_case: bool,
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

impl NextToken {
    /// Rows of copies of the blank example that share nothing. Where no other would fit, a part of one fills the row.
    fn worst_rows(&self, request: &BatchRequest, packer: &Packer) -> Result<SequenceBatch> {
        let longest = self.data.longest;
        let max_tokens = self.batcher.max_tokens;
        let row_of = |indices: &[usize]| {
            let mut lengths = vec![longest; indices.len()];
            lengths.extend(max_tokens.checked_sub(longest * lengths.len()).filter(|&rest| rest < longest));
            Vec::from_iter(lengths.into_iter().map(|length| Example::new(vec![0; length + 1], 0)))
        };
        let rows = Vec::from_iter(request.indices.chunks((max_tokens / longest).max(1)).map(row_of));
        SequenceBatch::packed(&Vec::from_iter(rows.iter().map(Vec::from_iter)), packer, max_tokens, request.device)
    }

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
            None => self.model.files().chain(output.tokenizer.files()).collect(),
        };
        files.into_iter().map(Into::into).collect()
    }
}

impl Task for NextToken {
    type Batch = SequenceBatch;

    fn model(&self) -> &dyn Module {
        &self.model
    }

    fn training_examples(&self) -> usize {
        self.data.dataset.train.len()
    }

    fn validation_examples(&self) -> usize {
        self.data.dataset.test.len()
    }

    fn batch(&self, request: &BatchRequest) -> Result<SequenceBatch> {
        match self.batcher.packer_in_use() {
            Some(packer) if self.is_worst_case => self.worst_rows(request, packer),
            _ => self.batcher.batch(self.data.examples(request.split), request.indices, request.device),
        }
    }

    fn loss(&self, batch: &SequenceBatch) -> Result<Loss> {
        batch.loss(&self.model).map(Loss::new)
    }

    fn validate(&self, batch: &SequenceBatch) -> Result<Loss> {
        let score = batch.score(&self.model)?;
        Ok(Loss::new(score.loss).with_metric_sum(ACCURACY, score.correct))
    }

    fn weight(&self, split: Split, index: usize) -> f64 {
        self.data.examples(split).weight(index) as f64
    }

    fn info(&self) -> TaskInfo {
        let adapters = self.adapters.as_ref().map(|adapters| adapters.spec.clone());
        TaskInfo {
            metrics: vec![Metric::mean(ACCURACY).validation_only()],
            validates_first: true,
            subject: Subject::LanguageModel(self.model.to_string(), adapters, self.base.clone()).to_json(),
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
            None => &self.model,
        }
    }

    fn export(&self, folder: &Path) -> Result<()> {
        let Some(output) = &self.output else { return Ok(()) };
        let Some(lora) = self.exported_adapters(output) else {
            output.tokenizer.save(folder)?;
            return self.model.save_merged(folder);
        };
        self.model.save_adapters(lora, folder, &output.name)?;
        if output.has_own_tokenizer {
            output.tokenizer.save(folder)?;
        }
        if output.has_own_generation {
            self.model.save_generation_settings(folder)?;
        }
        Ok(())
    }

    fn workload(&self) -> Workload {
        Workload {
            tokens: Some(self.data.longest),
            rows: self.row_lengths,
            can_share_uploads: self.batcher.packer.is_some(),
            ..self.model.workload()
        }
    }

    fn set_memory_plan(&mut self, plan: &MemoryPlan) -> Result<()> {
        self.batcher.max_tokens = plan.tokens_at_once(&self.workload()).unwrap_or(usize::MAX);
        self.batcher.max_examples = plan.micro_batch;
        self.batcher.tokens_per_upload = (plan.stream_layers > 0).then_some(plan.tokens_per_upload);
        self.model.set_memory_plan(plan)
    }

    fn set_precision(&mut self, precision: Precision) -> Result<()> {
        self.model.set_activations(precision.dtype())
    }

    fn micro_batches(&self, split: Split, indices: &[usize], limit: BatchLimit) -> Vec<Vec<usize>> {
        self.batcher.groups(self.data.examples(split), indices, limit.examples)
    }
}
