//! Building what a fine-tuning run trains, on a real device or on a dry one.

use std::path::PathBuf;

use serde_json::json;

use crate::models::{Architecture, LanguageModel, LoadOptions, Storage, Thrift};
use crate::nn::{Lora, LoraOptions, Merged, Module};
use crate::train::record::checksum;
use crate::train::{Adapters, Fit, FitChoices};
use crate::{DType, Device, DeviceOptions, Result};

#[derive(Clone)]
pub struct Recipe {
    /// A folder or a GGUF file. Without one, the model is the tiny one.
    pub source: Option<PathBuf>,
    pub architecture: Architecture,
    pub adapters: Option<Adapters>,
    /// The folder of the adapters that it starts from.
    pub start: Option<PathBuf>,
    /// That of the activations.
    pub dtype: DType,
    pub choices: FitChoices,
    pub context: usize,
    pub layers: usize,
}

/// A model that is being trained, and how it fits its device.
pub struct Learnt {
    pub model: LanguageModel,
    pub adapters: Option<(Lora, Adapters)>,
    pub fit: Fit,
    choices: FitChoices,
}

impl Recipe {
    /// The model's context length, and its number of blocks.
    pub fn outline(&self) -> Result<(usize, usize)> {
        let model = self.model(0, &Device::cpu_with(&DeviceOptions::new().dry_run_on_adapter()))?;
        Ok((model.context_length(), model.outline().layers))
    }

    fn model(&self, streamed_layers: usize, device: &Device) -> Result<LanguageModel> {
        let Some(source) = &self.source else {
            return LanguageModel::new(&tiny_config(self.context), DType::F32, device);
        };
        // Frozen weights need no copy in f32.
        let (dtype, storage) = match &self.adapters {
            Some(adapters) => (self.dtype, adapters.quantize.map_or(Storage::Compact, Storage::Rounded)),
            None => (DType::F32, Storage::Tensors),
        };
        LanguageModel::load_with(
            source,
            LoadOptions { architecture: self.architecture, dtype, storage, streamed_layers },
            device,
        )
    }

    pub fn build(&self, fit: Fit, device: &Device) -> Result<Learnt> {
        let mut model = self.model(fit.streamed_layers, device)?.with_activations(self.dtype)?;
        let adapters = self.adapters.clone().map(|adapters| self.attach(&mut model, adapters)).transpose()?;
        model.set_training(true);
        let mut choices = self.choices;
        if device.adapter().is_none() {
            // The CPU's memory is the host's.
            choices.offload = choices.offload.or(Some(false));
        }
        if device.adapter().is_none() || adapters.is_none() {
            choices.streamed_layers = choices.streamed_layers.or(Some(0));
        }
        let mut learnt = Learnt { model, adapters, fit, choices };
        learnt.follow(fit)?;
        Ok(learnt)
    }

    fn attach(&self, model: &mut LanguageModel, adapters: Adapters) -> Result<(Lora, Adapters)> {
        let base = checksum(Merged::all(model)?.iter().map(|weight| &weight.param))?;
        let lora = match adapters.rank.zip(adapters.alpha) {
            Some((rank, alpha)) => Lora::attach(model, LoraOptions::new(rank).alpha(alpha).targets(&adapters.targets))?,
            None => model.load_adapters(self.start.clone().unwrap_or_default())?,
        };
        Ok((lora, Adapters { base, ..adapters }))
    }
}

impl Learnt {
    fn follow(&mut self, fit: Fit) -> Result<()> {
        let Fit { recompute, offload, small_chunks, streamed_layers, .. } = fit;
        let logit_bytes = Thrift::default().logit_bytes / if small_chunks { 4 } else { 1 };
        self.model.set_thrift(Thrift { recompute, offload, staged: true, logit_bytes });
        self.fit = fit;
        self.model.stream_layers(streamed_layers)
    }

    /// See [`Task::save_memory`](crate::train::Task::save_memory).
    pub fn save_memory(&mut self, bytes: u64) -> Result<bool> {
        let ends = [Some(&self.model.outline().embedding.weight), self.model.outline().head.map(|head| &head.weight)];
        let ends = ends.map(|end| end.map(crate::Param::id));
        let inner = self.model.parameters().into_iter().filter(|x| !x.is_trainable() && !ends.contains(&Some(x.id())));
        let all: usize =
            inner.map(|x| x.format().unwrap_or(crate::Format::of(x.dtype())).bytes(x.shape().iter().product())).sum();
        let layers = bytes.div_ceil((all / self.fit.layers).max(1) as u64).min(self.fit.layers as u64);
        self.choices.after(self.fit, layers as usize).map_or(Ok(false), |fit| self.follow(fit).map(|()| true))
    }
}

fn tiny_config(context: usize) -> String {
    let config = json!({
        "model_type": "gpt2", "vocab_size": 256, "n_positions": context, "n_embd": 128, "n_layer": 4, "n_head": 4,
        "embd_pdrop": 0.0, "resid_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": null, "eos_token_id": null,
    });
    config.to_string()
}
