//! Loading a language model to run it, within the memory that its device has free.

use std::path::{Path, PathBuf};

use super::files::ModelFiles;
use super::{Evaluation, Finetune};
use crate::error::require;
use crate::io::Gguf;
use crate::models::{
    Architecture, LanguageModel, LoadOptions, Progress, Session, Storage, Tokenizer, built_in_decoder,
    find_chat_templates,
};
use crate::nn::{KvCache, Lora, MemoryPlan, Module, Workload};
use crate::setting::OUT;
use crate::train::memory::{Trial, search};
use crate::train::{MemoryOptions, StepUsage};
use crate::{DType, Device, Format, Result, Tensor};

/// The most tokens that are planned for. A longer text is not worth streaming every layer for before it is there.
const MAX_TOKENS: usize = 1 << 13;
/// For what a chat template adds to a prompt.
const TEMPLATE_TOKENS: usize = 128;
/// A conversation of a usual length.
const CHAT_TOKENS: usize = 2048;

/// What a model is loaded with room for.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the fields are described with their work")]
pub enum Work<'a> {
    /// A conversation of 2,048 tokens.
    Chat,
    /// Generating as many `tokens` after `prompt`.
    Generate { prompt: &'a str, tokens: usize },
    /// An [`Evaluation`] with this `context`.
    Evaluate { context: Option<usize> },
}

/// Loads a language model and its LoRA adapters for generating or evaluating. If the device cannot hold it, as few
/// layers as need be are [streamed](MemoryPlan::stream_layers) from host RAM.
#[derive(Clone, Debug, Default)]
pub struct Inference {
    /// A name on the hub, a folder or a GGUF file. If it is empty, it is the base model that the adapters name.
    pub model: String,
    /// What builds it, if it is not of a family that is built in.
    pub architecture: Option<Architecture>,
    /// The name or folder of the adapters to apply.
    pub adapter: Option<String>,
    /// Apply the adapters even if they were trained on other weights.
    pub allow_other_base: bool,
    /// The type that the weights compute in, and that of the activations: by default f32.
    pub dtype: Option<DType>,
    /// Quantise the weights to this as they load: Q8_0 or Q4_K.
    pub quantize: Option<Format>,
    /// [A chat template](crate::models::find_chat_templates) to use in place of the model's.
    pub chat_template: Option<String>,
}

impl Inference {
    /// Fetches it if need be, and loads it with its tokenizer.
    pub fn load(&self, work: Work, device: &Device, mut on_download: impl FnMut(Progress)) -> Result<Session> {
        let files = self.fetch(&mut on_download)?;
        // A fault of the model says more than one of its tokenizer, so that waits.
        let tokenizer = self.tokenizer(&files, on_download);
        self.session(&files, tokenizer, work, device)
    }

    /// Loads the model without its adapters, to compare them with. It gets their chat template, and so the same prompts.
    pub fn load_base(&self, work: Work, device: &Device, mut on_download: impl FnMut(Progress)) -> Result<Session> {
        let adapted = self.fetch(&mut on_download)?;
        let templates = self.tokenizer(&adapted, on_download)?.chat_templates();
        let files = ModelFiles { adapter: None, ..adapted };
        self.session(&files, files.tokenizer().map(|tokenizer| tokenizer.with_chat_templates(templates)), work, device)
    }

    fn fetch(&self, on_download: impl FnMut(Progress)) -> Result<ModelFiles> {
        require!(
            self.model != Finetune::TINY || Path::new(Finetune::TINY).is_dir(),
            "the tiny model has no weights until it is trained; run `finetune` on it, and give its {OUT} here"
        );
        let architecture = self.architecture.unwrap_or(built_in_decoder);
        ModelFiles::fetch(&self.model, self.adapter.as_deref(), architecture, on_download)
    }

    fn tokenizer(&self, files: &ModelFiles, on_download: impl FnMut(Progress)) -> Result<Tokenizer> {
        let tokenizer = files.tokenizer()?;
        let Some(name) = &self.chat_template else { return Ok(tokenizer) };
        let templates = find_chat_templates(name, &tokenizer, on_download)?;
        Ok(tokenizer.with_chat_templates(templates))
    }

    fn session(
        &self,
        files: &ModelFiles,
        tokenizer: Result<Tokenizer>,
        work: Work,
        device: &Device,
    ) -> Result<Session> {
        let plan = self.plan(files, work, tokenizer.as_ref().ok(), device)?;
        let (mut model, lora) = self.load_files(files, plan, device)?;
        if plan.stream_layers > 0 {
            let layers = model.outline().layers;
            let streamed = plan.stream_layers.min(layers);
            let remedy = match (model.has_experts(), plan.stream_layers > layers) {
                (true, false) => format!("the experts of {streamed} of {layers} layers run on the CPU"),
                (true, true) => "its experts run on the CPU, and the rest is streamed from the host".into(),
                (false, _) => format!("{streamed} of {layers} layers are streamed from the host"),
            };
            log::warn!("the model does not fit the device, so {remedy}");
        }
        if let Some(lora) = lora {
            lora.warn_of_other_base(&files.name);
            // Merging is faster, but would dequantise the weights.
            if lora.check_can_merge().is_ok() && model.parameters().iter().all(|param| param.format().is_none()) {
                lora.merge()?;
            }
        }
        let tokenizer = tokenizer?;
        match work {
            Work::Chat => tokenizer.check_embedding_for_chats(model.vocab_size())?,
            _ => tokenizer.check_embedding(model.vocab_size(), &[])?,
        }
        files.add_stop_tokens(&mut model, &tokenizer);
        Ok(Session::new(model, tokenizer))
    }

    fn load_files(
        &self,
        files: &ModelFiles,
        plan: MemoryPlan,
        device: &Device,
    ) -> Result<(LanguageModel, Option<Lora>)> {
        let options = LoadOptions {
            architecture: self.architecture.unwrap_or(built_in_decoder),
            dtype: self.dtype.unwrap_or(DType::F32),
            storage: self.quantize.map_or(Storage::Compact, Storage::QuantizedTo),
            memory_plan: plan,
        };
        let mut model = LanguageModel::load_with(&files.model, options, device)?;
        let lora = files.attach_adapters(&mut model, self.allow_other_base)?;
        Ok((model, lora))
    }

    fn plan(
        &self,
        files: &ModelFiles,
        work: Work,
        tokenizer: Option<&Tokenizer>,
        device: &Device,
    ) -> Result<MemoryPlan> {
        let fastest =
            MemoryPlan { micro_batch: 1, staged: matches!(work, Work::Evaluate { .. }), ..MemoryPlan::default() };
        // On the CPU nothing is saved by streaming, and nor is it where the weights are a small part of the memory.
        let free = device.adapter().and(device.free_bytes());
        let Some(free) = free.filter(|free| bytes_on_disk(&files.model) > free / 4) else { return Ok(fastest) };
        let dry = device.dry_run_twin()?;
        let (model, _) = self.load_files(files, fastest, &dry)?;
        if dry.counters().live_bytes <= free / 4 {
            return Ok(fastest);
        }
        model.freeze();
        let mut trial = ForwardTrial { model, work, tokens: work.tokens(tokenizer).min(MAX_TOKENS) };
        Ok(search(&mut trial, &MemoryOptions::default(), fastest, Some(free))?.plan)
    }
}

/// The weights take no more than this on a device, since they keep their format unless that makes them smaller.
fn bytes_on_disk(model: &Path) -> u64 {
    let files: Vec<PathBuf> = match model.read_dir() {
        Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
        Err(_) => Gguf::part_names(&model.to_string_lossy()).into_iter().map(PathBuf::from).collect(),
    };
    files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
}

impl Work<'_> {
    fn tokens(self, tokenizer: Option<&Tokenizer>) -> usize {
        match self {
            Self::Chat => CHAT_TOKENS,
            Self::Generate { prompt, tokens } => {
                let prompt = tokenizer.and_then(|tokenizer| tokenizer.encode(prompt).ok()).unwrap_or_default();
                tokens.saturating_add(prompt.len() + TEMPLATE_TOKENS)
            }
            Self::Evaluate { context } => context.unwrap_or(0).max(Evaluation::BATCH_TOKENS),
        }
    }
}

/// A forward pass of a model on a dry-run device.
struct ForwardTrial<'a> {
    model: LanguageModel,
    work: Work<'a>,
    tokens: usize,
}

impl ForwardTrial<'_> {
    fn forward(&self) -> Result<()> {
        let time = self.tokens.min(self.model.context_length());
        let blank = |rows: usize| Tensor::from_slice(&vec![0; rows * time], [rows, time], self.model.device());
        if let Work::Evaluate { .. } = self.work {
            // Short examples go through together.
            let rows = self.tokens / time;
            self.model.score(&blank(rows)?, &vec![0; rows * time])?;
        } else {
            drop(self.model.next_logits(&blank(1)?, &mut KvCache::new(time))?);
        }
        Ok(())
    }
}

impl Trial for ForwardTrial<'_> {
    fn workload(&self) -> Workload {
        Workload { can_split_batches: false, can_checkpoint: false, ..self.model.workload() }
    }

    fn run(&mut self, plan: &MemoryPlan) -> Result<StepUsage> {
        self.model.set_memory_plan(plan)?;
        let device = self.model.device();
        device.reset_peak_bytes();
        let before = device.counters();
        // If so many tokens cannot run at all, fewer still may, and the weights must fit for those.
        let _ = self.forward();
        Ok(StepUsage::between(&before, &device.counters(), 0))
    }
}
