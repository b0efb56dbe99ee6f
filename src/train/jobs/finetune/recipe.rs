//! Building what a fine-tune trains, on a real device or on a dry-run one.

use serde_json::json;

use super::base::other_weights;
use super::task::{NextToken, TrainedAdapters};
use crate::data::Dataset;
use crate::models::{Architecture, LanguageModel, LoadOptions, Packer, Storage};
use crate::nn::{Lora, MemoryPlan, Merged, RowLengths};
use crate::train::PlanReport;
use crate::train::jobs::adapters::checksum;
use crate::train::jobs::dataset::TaskData;
use crate::train::jobs::files::ModelFiles;
use crate::train::jobs::sequences::{Batcher, within_a_step};
use crate::train::jobs::subject::AdapterSpec;
use crate::train::planner::Planner;
use crate::{DType, Device, DeviceOptions, Error, Result};

/// All that it takes to build the model.
#[derive(Clone)]
pub struct Recipe {
    /// With the adapters that it continues. Without files, the model is the tiny one.
    pub files: Option<ModelFiles>,
    pub architecture: Architecture,
    pub adapters: Option<AdapterSpec>,
    pub allow_other_base: bool,
    /// The type that the weights under the adapters compute in.
    pub frozen_dtype: DType,
    /// The most tokens in an example.
    pub context: usize,
    /// How the examples are packed, unless they are padded.
    pub rows: Option<Rows>,
}

#[derive(Clone, Copy)]
pub struct Rows {
    /// The examples in one rank's share of a step.
    pub batch: usize,
    /// Those that suit such a share, if the examples are known.
    pub lengths: Option<RowLengths>,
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
            return LanguageModel::new(&tiny_config(self.context), DType::F32, device);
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

    /// The task on `dataset`, which exports nothing yet.
    pub fn task(&self, dataset: Dataset, plan: &MemoryPlan, device: &Device) -> Result<NextToken> {
        let mut model = self.model(plan, device)?;
        let base_stop_tokens = model.stop_tokens().to_vec();
        let adapters = self.adapters.as_ref().map(|spec| self.attach(&mut model, spec)).transpose()?;
        let longest = dataset.longest();
        let packer = model.packer();
        let row_lengths = packer.and(self.rows).map(|rows| within_a_step(rows.lengths, rows.batch, longest));
        Ok(NextToken {
            batcher: Batcher::new(packer, self.rows.is_none(), usize::MAX),
            row_lengths,
            is_worst_case: false,
            model,
            adapters,
            base: None,
            base_stop_tokens,
            data: TaskData::new(dataset, longest)?,
            output: None,
        })
    }

    fn attach(&self, model: &mut LanguageModel, spec: &AdapterSpec) -> Result<TrainedAdapters> {
        if let Some(saved) = spec.base.filter(|_| !model.device().is_dry_run())
            && saved != checksum(Merged::all(model)?.iter().map(|weight| &weight.param))?
        {
            return Err(other_weights());
        }
        let continued = self.files.as_ref().map(|files| files.attach_adapters(model, self.allow_other_base));
        let lora = match (continued.transpose()?.flatten(), spec.lora().options()) {
            (Some(lora), _) => lora,
            (None, Some(options)) => Lora::attach(model, options)?,
            (None, None) => return Err(Error::job("cannot resume: the run's record of its adapters is damaged")),
        };
        Ok(TrainedAdapters { lora, spec: spec.clone() })
    }

    /// Builds the task for a dry run, on an example of `length` tokens that are all scored.
    pub fn on_blank_tokens(&self, length: usize) -> impl Fn(&Device, &MemoryPlan) -> Result<NextToken> {
        move |device, plan| {
            let mut task = self.task(Dataset::of_blank_tokens(length), plan, device)?;
            task.batcher.packer = task.batcher.packer.map(Packer::without_sharing);
            task.is_worst_case = true;
            Ok(task)
        }
    }

    pub fn search(&self, planner: &Planner, length: usize, limit: Option<u64>) -> Result<PlanReport> {
        planner.search(self.on_blank_tokens(length), limit)
    }
}

fn tiny_config(context: usize) -> String {
    let config = json!({
        "model_type": "gpt2", "vocab_size": 256, "n_positions": context, "n_embd": 128, "n_layer": 4, "n_head": 4,
        "embd_pdrop": 0.0, "resid_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": null, "eos_token_id": null,
    });
    config.to_string()
}
