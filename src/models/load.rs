//! From a folder or a GGUF file to a [`LanguageModel`].

use std::path::Path;

use super::decoder::{Architecture, Outline, Start};
use super::multimodal::text_name;
use super::{GENERATION_FILE, LanguageModel, built_in_decoder, gguf};
use crate::io::{Config, Gguf};
use crate::nn::{Module, Placement, Visitor, Weights};
use crate::{DType, Device, Format, Param, Result};

const HEAD: &str = "lm_head.weight";

/// How a model's large matrices are stored. One that is stored in a [`Format`] is frozen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// As tensors, which can be trained.
    Tensors,
    /// As the file has them if they are quantised, or too large for one tensor. Others are tensors.
    Quantized,
    /// As the file has them, wherever that is smaller than a tensor. The values are the same.
    Compact,
    /// Those that the file has in more bits are rounded to this. The output layer's gets Q8_0.
    Rounded(Format),
}

/// The settings of [`LanguageModel::load_with`].
#[derive(Clone, Copy, Debug)]
pub struct LoadOptions {
    /// What builds the model from its config.
    pub architecture: Architecture,
    /// The type that the weights compute in, and that of the activations.
    pub dtype: DType,
    /// How the large matrices are stored.
    pub storage: Storage,
    /// See [`LanguageModel::stream_layers`]. These never take the device's memory, even while they load.
    pub streamed_layers: usize,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self { architecture: built_in_decoder, dtype: DType::F32, storage: Storage::Quantized, streamed_layers: 0 }
    }
}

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
        let (model, weights) = if Gguf::is_one(path) {
            let file = Gguf::open(path)?;
            let config = gguf::config(&file)?;
            let mut model = Self::build(options.architecture, config.clone(), start)?;
            model.set_generation(gguf::generation(&file.metadata)?)?;
            model.is_nested = gguf::is_nested(&file, &config)?;
            (model, gguf::weights(&file, &config)?)
        } else {
            let mut model = Self::build(options.architecture, Config::load(path.join(Config::FILE))?, start)?;
            if path.join(GENERATION_FILE).exists() {
                model.set_generation(Config::load(path.join(GENERATION_FILE))?)?;
            }
            let weights =
                if device.is_dry_run() && !Weights::are_in(path) { model.assumed() } else { Weights::open(path) };
            (model, weights?)
        };
        let place = |name: &str, param: &Param, given| model.placement(name, param, given, options);
        model.with_its_names(weights)?.load_placed(&WithTiedHead(&model), place)?;
        model.set_training(false);
        Ok(model)
    }

    /// Keeps the matrices of the first `count` blocks in the host's memory, and sends each to the device as it is used.
    /// A count past the last block takes the embedding and the output layer too. They are frozen from then on.
    pub fn stream_layers(&self, count: usize) -> Result<()> {
        for (name, param) in self.named_parameters() {
            let can_move = param.format().is_some() || param.shape().last().is_some_and(|&row| Format::F16.suits(row));
            if can_move && self.layer_of(&name, &param).is_some_and(|layer| layer < count) {
                param.keep_on_host()?;
            }
        }
        Ok(())
    }

    /// The block that a large matrix belongs to. The embedding and the output layer come after the last.
    fn layer_of(&self, name: &str, param: &Param) -> Option<usize> {
        let Outline { layers, embedding, head, .. } = self.outline();
        let is_an_end = param.id() == embedding.weight.id()
            || head.is_some_and(|head| head.weight.id() == param.id())
            || name.contains("embed_tokens");
        let is_large = param.shape().len() == 2 && !name.contains(".lora_");
        name.split('.').find_map(|part| part.parse().ok()).or(is_an_end.then_some(layers)).filter(|_| is_large)
    }

    fn placement(&self, name: &str, param: &Param, given: Option<Format>, options: LoadOptions) -> Placement {
        let Some(layer) = self.layer_of(name, param) else { return Placement::default() };
        let Outline { embedding, head, .. } = self.outline();
        let len = param.shape().iter().product();
        let is_output = param.id() == head.map_or(&embedding.weight, |head| &head.weight).id();
        let given = given.unwrap_or(Format::F32);
        let as_tensor = Format::of(param.dtype());
        let is_smaller = |a: Format, b: Format| a.bytes(1 << 10) < b.bytes(1 << 10);
        let smallest = if is_smaller(given, as_tensor) { given } else { as_tensor };
        let format = match options.storage {
            Storage::Tensors => None,
            Storage::Rounded(format) => {
                let format = if is_output && is_smaller(format, Format::Q8_0) { Format::Q8_0 } else { format };
                Some(if is_smaller(format, smallest) { format } else { smallest })
            }
            _ if given.is_quantized() || !param.device().holds(len, param.dtype()) => Some(smallest),
            Storage::Compact if smallest != as_tensor => Some(smallest),
            _ => None,
        };
        Placement { format, on_host: layer < options.streamed_layers }
    }

    /// The weights that the config implies.
    fn assumed(&self) -> Result<Weights> {
        let named: Option<String> = self.config.get("dtype")?.or(self.config.get("torch_dtype")?);
        let [plain, four_bits] = match named.as_deref() {
            Some("bfloat16") => [Format::BF16, Format::NF4_BF16],
            Some("float16") => [Format::F16, Format::NF4_F16],
            _ => [Format::F32, Format::NF4],
        };
        let has_four_bits = !self.config.section("quantization_config")?.entries.is_empty();
        let is_inner =
            |name: &str, param: &Param| self.layer_of(name, param).is_some_and(|at| at < self.outline().layers);
        Ok(Weights::assumed(self, |name, param| if has_four_bits && is_inner(name, param) { four_bits } else { plain }))
    }

    fn with_its_names(&self, weights: Weights) -> Result<Weights> {
        // Some files hold buffers that follow from the config: causal masks and rotary frequencies.
        const DERIVED: [&str; 3] = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"];
        let is_table = |(_, param): &(String, Param)| param.id() == self.outline().embedding.weight.id();
        let table = self.named_parameters().into_iter().find(is_table).map_or(String::new(), |(name, _)| name);
        // A file of the model without its head lacks the first part of each name.
        let prefix = table.split_inclusive('.').next().filter(|_| table.matches('.').count() > 1).unwrap_or_default();
        weights.renamed(|name| {
            let name = match text_name(name)? {
                name if name.starts_with("lm_head.") => name,
                name => format!("{prefix}{}", name.trim_start_matches(prefix)),
            };
            Some(name)
                .filter(|name| !DERIVED.iter().any(|ending| name.ends_with(ending)) && !self.decoder.ignores(name))
        })
    }
}

/// A model whose embedding also goes by the output layer's name, if they are tied. A file may have either or both.
struct WithTiedHead<'a>(&'a LanguageModel);

impl Module for WithTiedHead<'_> {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
        if let Outline { head: None, embedding, .. } = self.0.outline() {
            visitor.child(HEAD, &embedding.weight);
        }
    }
}
