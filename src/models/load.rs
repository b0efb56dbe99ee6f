//! From a folder or a GGUF file to a [`LanguageModel`].

use std::path::Path;

use super::bitsandbytes::SkippedModules;
use super::decoder::{Architecture, Outline, Start};
use super::expert_files::{GATE_AND_UP, is_a_stack, name_in_model, stack_experts};
use super::language::Source;
use super::multimodal::text_name;
use super::{GENERATION_FILE, LanguageModel, LoadOptions, Storage, fused, generation_config, gguf};
use crate::io::{Config, Gguf};
use crate::nn::{Lora, MemoryPlan, Module, Placement, Visitor, Weights, Workload};
use crate::{DType, Device, Error, Format, Param, Result};

const HEAD: &str = "lm_head.weight";

impl LanguageModel {
    /// Reads a GGUF file, or a folder that `transformers` or [`save`](Self::save) wrote, in evaluation mode.
    ///
    /// The weights and the activations are `dtype`, but for the norms' few weights, which are f32. Quantised weights stay
    /// so. Those and weights in f16 are for generating and for [`Lora`](crate::nn::Lora); to train them all, load f32.
    pub fn load(path: impl AsRef<Path>, dtype: DType, device: &Device) -> Result<Self> {
        Self::load_with(path, LoadOptions { dtype, ..LoadOptions::default() }, device)
    }

    /// [`load`](Self::load), with more choices. For a dry run, a folder needs only its config.
    pub fn load_with(path: impl AsRef<Path>, options: LoadOptions, device: &Device) -> Result<Self> {
        let path = path.as_ref();
        let start = Start::unloaded(options.dtype, device);
        let is_gguf = Gguf::is_gguf(path);
        let mut gguf_file_type = None;
        let absolute = std::path::absolute(path).unwrap_or_default();
        let mut name =
            if is_gguf { absolute.file_stem() } else { absolute.file_name() }.map(|x| x.display().to_string());
        let (mut model, weights) = if is_gguf {
            let file = Gguf::open(path)?;
            gguf_file_type = file.metadata.get("general.file_type").ok().flatten();
            name = file.metadata.get("general.name").ok().flatten().filter(|own: &String| !own.is_empty()).or(name);
            Self::of_gguf(file, options.architecture, start)?
        } else {
            let mut model = Self::build(options.architecture, Config::load(path.join(Config::FILE))?, start)?;
            if path.join(GENERATION_FILE).exists() {
                model.set_generation(Config::load(path.join(GENERATION_FILE))?)?;
            }
            let weights = if device.is_dry_run() && !Weights::are_in(path) {
                model.assumed_weights()
            } else {
                Weights::open(path)
            };
            (model, weights?)
        };
        let place = |name: &str, param: &Param, given| model.placement(name, param, given, options);
        let weights = model.renamed_as_own(weights)?;
        weights.load_placed(&WithTiedHead(&model), place)?;
        model.source = Some(Source { weights, options, is_gguf, gguf_file_type });
        model.memory_plan = options.memory_plan;
        if let Some(name) = name {
            model.name = name;
        }
        model.set_training(false);
        Ok(model)
    }

    /// Loads it again with `vocab_size` tokens. The embedding and the LM head are left for the caller to load.
    pub(super) fn resize_vocabulary(&mut self, vocab_size: usize) -> Result<()> {
        let mut config = self.config.clone();
        config.set("vocab_size", vocab_size);
        let Some(source) = self.source.take() else {
            return Err(Error::invalid("load_adapters", "only a model that was loaded from files can get more tokens"));
        };
        let options = LoadOptions { memory_plan: self.memory_plan, ..source.options };
        let resized = Self::build(options.architecture, config, Start::unloaded(options.dtype, self.device()))?;
        // The old weights go before the new ones come.
        self.decoder = resized.decoder;
        self.lm_head = resized.lm_head;
        self.config = resized.config;

        let table = self.embedding_name();
        let is_kept = |name: &str| name != table && !name.starts_with("lm_head.");
        let weights = source.weights.renamed(|name| is_kept(name).then(|| name.to_owned()))?;
        let kept = Listed(self.named_parameters().into_iter().filter(|(name, _)| is_kept(name)).collect());
        weights.load_placed(&kept, |name, param, given| self.placement(name, param, given, options))?;
        self.source = Some(Source { weights, ..source });
        self.set_training(false);
        Ok(())
    }

    /// The model of a GGUF file, and the weights that it has yet to load.
    fn of_gguf(mut file: Gguf, architecture: Architecture, start: Start) -> Result<(Self, Weights)> {
        let config = gguf::config(&file)?;
        let mut model = Self::build(architecture, config.clone(), start)?;
        model.set_generation(generation_config::from_gguf(&file.metadata)?)?;
        model.is_nested = gguf::is_nested(&file, &config)?;
        model.has_fused_experts = file.shape(&format!("blk.0.{GATE_AND_UP}.weight")).is_some();
        let names = &gguf::family(&file)?.gguf.names;
        model.fused = fused::split(&mut file, names, &*model.decoder)?;
        Ok((model, gguf::weights(&file, &config)?))
    }

    /// Fails as loading would, for any cause that is in the header.
    pub(super) fn check_gguf(file: Gguf, architecture: Architecture) -> Result<()> {
        let (model, weights) = Self::of_gguf(file, architecture, Start::unloaded(DType::F16, &Device::cpu()))?;
        model.renamed_as_own(weights)?.check_shapes(&WithTiedHead(&model))
    }

    /// Follows `plan` from now on. Layers that it streams move to host RAM for good, and are frozen. What is trained beside
    /// LoRA adapters stays.
    pub fn set_memory_plan(&mut self, plan: &MemoryPlan) -> Result<()> {
        self.memory_plan = *plan;
        let is_adapted = Lora::is_attached_to(self);
        for (name, param) in
            self.named_parameters().into_iter().filter(|(_, param)| !(is_adapted && param.is_trainable()))
        {
            let can_move = param.format().is_some() || param.shape().last().is_some_and(|&row| Format::F16.suits(row));
            if can_move && self.is_streamed(&name, &param, plan) {
                param.keep_on_host()?;
            }
        }
        Ok(())
    }

    /// The memory savings that the model allows in training. Its layers can be streamed if they are all frozen.
    pub fn workload(&self) -> Workload {
        let layers = self.outline().layers;
        let mut frozen_bytes = 0;
        let mut trains_a_matrix = false;
        for (name, param) in self.named_parameters() {
            if param.is_trainable() {
                trains_a_matrix |= self.layer_of(&name, &param).is_some_and(|layer| layer < layers);
            } else if self.layer_of(&name, &param) != Some(layers) && (is_a_stack(&param) || !self.has_experts()) {
                let format = param.format().unwrap_or(Format::of(param.dtype()));
                frozen_bytes += format.bytes(param.shape().iter().product());
            }
        }
        Workload {
            can_split_batches: true,
            can_checkpoint: true,
            can_chunk_logits: true,
            layers,
            streamable_layer_bytes: (!trains_a_matrix).then_some((frozen_bytes / layers.max(1)) as u64),
            has_experts: self.has_experts(),
            can_keep_blocks: true,
            tokens: None,
            rows: None,
            can_share_uploads: false,
            samples: None,
        }
    }

    /// The block that a large matrix belongs to. The embedding and the LM head come after the last.
    fn layer_of(&self, name: &str, param: &Param) -> Option<usize> {
        let Outline { layers, embedding, head, .. } = self.outline();
        let is_an_end = param.id() == embedding.weight.id()
            || head.is_some_and(|head| head.weight.id() == param.id())
            || name.contains("embed_tokens");
        let is_large = (param.shape().len() == 2 || is_a_stack(param))
            && !name.contains(".lora_")
            && !self.decoder.is_never_quantized(name)
            && !self.decoder.stays_in_its_file(name);
        name.split('.').find_map(|part| part.parse().ok()).or(is_an_end.then_some(layers)).filter(|_| is_large)
    }

    /// Whether a large matrix is a table that no matmul reads: an embedding, unless the LM head is tied to it.
    fn is_only_looked_up(&self, name: &str, param: &Param) -> bool {
        let Outline { embedding, head, .. } = self.outline();
        let is_lm_head = param.id() == head.map_or(&embedding.weight, |head| &head.weight).id();
        !is_lm_head && (param.id() == embedding.weight.id() || name.contains("embed_tokens"))
    }

    /// Whether `plan` keeps a parameter in host RAM. A table that is only looked up goes first, since only its rows are sent.
    fn is_streamed(&self, name: &str, param: &Param, plan: &MemoryPlan) -> bool {
        let Some(layer) = self.layer_of(name, param) else { return false };
        if self.is_only_looked_up(name, param) {
            return plan.stream_embeddings || plan.stream_layers > 0;
        }
        // Every token needs the rest of a mixture's layers, which are small, so those go last.
        plan.stream_layers > if self.has_experts() && !is_a_stack(param) { self.outline().layers } else { layer }
    }

    fn placement(&self, name: &str, param: &Param, given: Option<Format>, options: LoadOptions) -> Placement {
        if self.decoder.stays_in_its_file(name) {
            return Placement { in_file: true, ..Placement::default() };
        }
        if self.layer_of(name, param).is_none() {
            return Placement::default();
        }
        let Outline { embedding, head, .. } = self.outline();
        let len = param.shape().iter().product();
        let is_output = param.id() == head.map_or(&embedding.weight, |head| &head.weight).id();
        let given = given.unwrap_or(Format::F32);
        let as_tensor = Format::of(param.dtype());
        let is_smaller = |a: Format, b: Format| a.bytes(1 << 10) < b.bytes(1 << 10);
        let smallest = if is_smaller(given, as_tensor) { given } else { as_tensor };
        let format = match options.storage {
            Storage::Tensors => None,
            Storage::QuantizedTo(format) => {
                let format = if is_output && is_smaller(format, Format::Q8_0) { Format::Q8_0 } else { format };
                Some(if is_smaller(format, smallest) { format } else { smallest })
            }
            _ if given.is_quantized() || !param.device().holds(len, param.dtype()) => Some(smallest),
            Storage::Compact if smallest != as_tensor || is_a_stack(param) => Some(smallest),
            _ => None,
        };
        // Per-layer embeddings can be half of a model, so frozen ones never take VRAM.
        let is_extra_table = self.is_only_looked_up(name, param) && param.id() != embedding.weight.id();
        let on_host = self.is_streamed(name, param, &options.memory_plan) || (is_extra_table && format.is_some());
        Placement { format, on_host, in_file: false }
    }

    /// The weights that the config implies, for a dry run.
    fn assumed_weights(&self) -> Result<Weights> {
        let named: Option<String> = self.config.get("dtype")?.or(self.config.get("torch_dtype")?);
        let [plain, four_bits] = match named.as_deref() {
            Some("bfloat16") => [Format::BF16, Format::NF4_BF16],
            Some("float16") => [Format::F16, Format::NF4_F16],
            _ => [Format::F32, Format::NF4],
        };
        if self.config.section("quantization_config")?.get::<String>("quant_method")?.as_deref() == Some("mxfp4") {
            return Ok(Weights::assumed(self, |_, param| if is_a_stack(param) { Format::MXFP4 } else { plain }));
        }
        let skipped = SkippedModules::read(&self.config)?;
        let has_four_bits = |name: &str, param: &Param| {
            let is_table = param.id() == self.outline().embedding.weight.id() || self.is_only_looked_up(name, param);
            let is_linear = self.layer_of(name, param).is_some() && !is_table && !is_a_stack(param);
            is_linear && skipped.as_ref().is_some_and(|skipped| !skipped.contains(name))
        };
        Ok(Weights::assumed(self, |name, param| if has_four_bits(name, param) { four_bits } else { plain }))
    }

    fn renamed_as_own(&self, weights: Weights) -> Result<Weights> {
        // Some files hold buffers that follow from the config: causal masks and rotary frequencies.
        const DERIVED: [&str; 3] = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"];
        let table = self.embedding_name();
        // A file of the model without its head lacks the first part of each name.
        let prefix = table.split_inclusive('.').next().filter(|_| table.matches('.').count() > 1).unwrap_or_default();
        let mut weights = weights.renamed(|name| {
            let name = match text_name(&name_in_model(name))? {
                name if name.starts_with("lm_head.") => name,
                name => format!("{prefix}{}", name.trim_start_matches(prefix)),
            };
            Some(name)
                .filter(|name| !DERIVED.iter().any(|ending| name.ends_with(ending)) && !self.decoder.ignores(name))
        })?;
        for (name, values) in self.decoder.constants() {
            weights.remove_constant(&name, &values)?;
        }
        weights.join_shards()?;
        stack_experts(&mut weights).map(|()| weights)
    }
}

/// A model whose embedding also goes by the LM head's name, if they are tied. A file may have either or both.
struct WithTiedHead<'a>(&'a LanguageModel);

impl Module for WithTiedHead<'_> {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
        if let Outline { head: None, embedding, .. } = self.0.outline() {
            visitor.child(HEAD, &embedding.weight);
        }
    }
}

/// Some of a model's parameters, by name.
struct Listed(Vec<(String, Param)>);

impl Module for Listed {
    fn visit(&self, visitor: &mut Visitor) {
        for (name, param) in &self.0 {
            visitor.child(name, param);
        }
    }
}
