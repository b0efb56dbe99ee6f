//! Encoder-only transformers for text and images, with the files of `transformers`.

mod block;
mod config;
mod descriptor;
mod families;
mod head;
mod rows;
mod stem;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::json;

use crate::io::{self, Config};
use crate::models::{Start, unsupported_model};
use crate::nn::{Dropout, Layer, LayerNorm, Linear, Merged, Module, Placement, Visitor, Weights};
use crate::{DType, Device, Error, Format, Param, Result, Tensor};
use block::Block;
use config::NormPlacement;
use descriptor::{EncoderFamily, Modality};
use head::Head;
use rows::Rows;
use stem::Stem;

/// The prefixes of the tensors that a file may hold for other tasks: pretraining heads, and buffers of indices.
const UNUSED_PREFIXES: [&str; 6] =
    ["cls.", "lm_head.", "vocab_", "pooler.", "embeddings.position_ids", "embeddings.token_type_ids"];
/// The prefixes of the tensors of a fine-tuned head.
const HEAD_PREFIXES: [&str; 3] = ["classifier.", "pre_classifier.", "qa_outputs."];

/// BERT, DistilBERT, RoBERTa, XLM-RoBERTa, ViT or DINOv2.
///
/// As a [`Layer`] it maps i32 tokens `[batch, time]`, with -1 for the padding at their ends, or images
/// `[batch, 3, height, width]`, to its head's outputs.
#[derive(Debug)]
pub struct Encoder {
    family: &'static EncoderFamily,
    stem: Stem,
    dropout: Dropout,
    blocks: Vec<Block>,
    final_norm: Option<LayerNorm>,
    head: Option<Head>,
    width: usize,
    activations: DType,
    /// Its `config.json`, unchanged.
    config: Config,
}

/// The head that [`Encoder::load`] gives a model.
#[derive(Clone, Copy, Debug)]
pub enum Outputs<'a> {
    /// None: it gives only [`features`](Encoder::features).
    None,
    /// The one in its files, which must be a classifier's or a regressor's.
    Saved,
    /// A new one, for these classes. With no classes, it is a regressor of one value.
    New(&'a [String]),
}

fn family_of(config: &Config) -> Result<&'static EncoderFamily> {
    let model_type: Option<String> = config.get("model_type")?;
    let family = model_type.as_deref().and_then(families::find);
    family.ok_or_else(|| unsupported_model(config, "an encoder of texts or images"))
}

fn is_in_head(name: &str) -> bool {
    HEAD_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

impl Encoder {
    /// Whether the model of a `config.json` reads images, and not texts. One that is not an encoder is refused.
    pub fn reads_images(config: &Config) -> Result<bool> {
        Ok(family_of(config)?.modality == Modality::Image)
    }

    /// Refuses a `config.json` that [`load`](Self::load) would, and gives its model's context length.
    pub fn check(config: &Config, outputs: Outputs) -> Result<usize> {
        let model = Self::build(config.clone(), outputs, &Device::cpu()).map_err(|error| config.blamed_for(error))?;
        Ok(model.context_length().unwrap_or(0))
    }

    /// Reads a folder that `transformers` or [`save`](Self::save) wrote, in evaluation mode.
    pub fn load(folder: impl AsRef<Path>, outputs: Outputs, device: &Device) -> Result<Self> {
        Self::load_quantized(folder, outputs, None, device)
    }

    /// [`load`](Self::load), with the blocks' matrices quantised to a `format`, and so frozen. Those that are already
    /// quantised in the files keep their format.
    pub fn load_quantized(
        folder: impl AsRef<Path>,
        outputs: Outputs,
        format: Option<Format>,
        device: &Device,
    ) -> Result<Self> {
        let config = Config::load(folder.as_ref().join(Config::FILE))?;
        let model = Self::build(config.clone(), outputs, device).map_err(|error| config.blamed_for(error))?;
        let has_saved_head = matches!(outputs, Outputs::Saved);
        let expected: BTreeSet<String> = model.state_dict().into_keys().collect();
        let weights = Weights::open(&folder)?.renamed(|name| {
            let name = model.parameter_name(name, &expected)?;
            let is_output = model.head.as_ref().is_some_and(|head| head.is_output_parameter(&name));
            (has_saved_head || !is_output).then_some(name)
        })?;

        // The parts of a new head that the files lack keep their random weights.
        let in_files: BTreeSet<&str> = weights.shapes().map(|(name, _)| name).collect();
        let mut to_load = BTreeMap::new();
        for weight in Merged::all(&model)? {
            let may_be_new = !has_saved_head && (is_in_head(&weight.name) || weight.name.contains("pooler."));
            if !may_be_new || in_files.contains(weight.name.as_str()) {
                to_load.insert(weight.name, weight.param);
            }
        }
        let place = |name: &str, _: &Param, in_file: Option<Format>| {
            let requested = format.filter(|_| name.contains(model.family.block_names.list));
            Placement { format: in_file.filter(|format| format.is_quantized()).or(requested), ..Placement::default() }
        };
        weights.load_placed(&to_load, place)?;
        model.set_training(false);
        Ok(model)
    }

    /// The model's name for a tensor of a file, or `None` if that is for another task. A base model's file lacks the
    /// family's prefix, and old files call a norm's parameters gamma and beta.
    fn parameter_name(&self, in_file: &str, expected: &BTreeSet<String>) -> Option<String> {
        let prefix = self.family.prefix;
        let bare = in_file.trim_start_matches(prefix);
        let bare = bare.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias");
        let may_be_skipped = is_in_head(&bare) || UNUSED_PREFIXES.iter().any(|unused| bare.starts_with(unused));
        let name = if is_in_head(&bare) { bare } else { format!("{prefix}{bare}") };
        (expected.contains(&name) || !may_be_skipped).then_some(name)
    }

    fn build(file: Config, outputs: Outputs, device: &Device) -> Result<Self> {
        let family = family_of(&file)?;
        file.only("pruned_heads", &[json!({})])?;
        let config = (family.read)(&file)?;
        let width = config.hidden_size;
        let heads = config.block.num_attention_heads;
        if !width.is_multiple_of(heads) {
            return Err(file.error(format_args!("width {width} does not divide into {heads} heads")));
        }

        let start = Start::unloaded(DType::F32, device);
        let stem = Stem::new(&config, start)?;
        let dropout = Dropout::new(config.embedding_dropout)?;
        let mut blocks = Vec::new();
        for _ in 0..config.num_hidden_layers {
            blocks.push(Block::new(&config, &family.block_names, start)?);
        }
        let final_norm = match config.block.norm_placement {
            NormPlacement::Pre => Some(config.layer_norm(start)?),
            NormPlacement::Post => None,
        };
        let new_head = |classes| Head::new(&config, classes, Start::random(DType::F32, device));
        let head = match outputs {
            Outputs::None => None,
            Outputs::Saved => Some(new_head(head::saved_classes(family, &file)?)?),
            Outputs::New(classes) => Some(new_head(classes.to_vec())?),
        };
        Ok(Self { family, stem, dropout, blocks, final_norm, head, width, activations: DType::F32, config: file })
    }

    /// Writes the model, with any LoRA adapters merged in, in `folder`, which is made if need be.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        const STALE_KEYS: [&str; 4] = ["torch_dtype", "num_labels", "_num_labels", "quantization_config"];
        Merged::save(&Merged::all(self)?, &folder, Weights::FILE)?;
        let mut config = self.config.clone();
        config.entries.retain(|key, _| !STALE_KEYS.contains(&key.as_str()));
        config.set("dtype", "float32");
        if let Some(head) = &self.head {
            config.set("architectures", vec![self.family.class]);
            head.describe_in(&mut config);
        }
        config.save(io::path_to_write(folder, Config::FILE)?)
    }

    /// Sets the float type of the activations, and leaves the weights as they are.
    #[must_use]
    pub fn with_activations(self, activations: DType) -> Self {
        Self { activations, ..self }
    }

    /// [`with_activations`](Self::with_activations), in place.
    pub fn set_activations(&mut self, activations: DType) {
        self.activations = activations;
    }

    /// The number of tokens in the embedding of a `config.json`'s model, or 0 if it reads images.
    pub fn vocab_size(config: &Config) -> Result<usize> {
        Ok(match Self::build(config.clone(), Outputs::None, &Device::cpu())?.stem {
            Stem::Tokens(embeddings) => embeddings.vocab_size(),
            Stem::Patches(_) => 0,
        })
    }

    /// The most tokens that it reads, unless it reads images.
    pub fn context_length(&self) -> Option<usize> {
        match &self.stem {
            Stem::Tokens(embeddings) => Some(embeddings.context_length()),
            Stem::Patches(_) => None,
        }
    }

    /// The hidden size: the length of a token's or a patch's features.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The names of its head's classes. A regressor has none.
    pub fn classes(&self) -> &[String] {
        self.head.as_ref().map_or(&[], |head| &head.classes)
    }

    /// The head's layers, of which the last gives the outputs.
    pub fn head(&self) -> impl Iterator<Item = &Linear> {
        self.head.iter().flat_map(Head::layers)
    }

    /// The ends of the names of the blocks' linear layers, for [`LoraOptions::targets`](crate::nn::LoraOptions::targets).
    pub fn block_layers(&self) -> [&'static str; 6] {
        let names = &self.family.block_names;
        [names.query, names.key, names.value, names.attention_output, names.mlp_up, names.mlp_down]
    }

    /// The last hidden states of the tokens or patches, `[batch, time, width]`. The first is the CLS token's.
    /// `types` are the token type ids, which tell the two texts of a pair apart.
    pub fn features(&self, inputs: &Tensor, types: Option<&Tensor>) -> Result<Tensor> {
        let (embedded, rows) = match &self.stem {
            Stem::Tokens(embeddings) => {
                let tokens = inputs.eq(-1)?.where_cond(0, inputs)?;
                (embeddings.forward(&tokens, types)?, Rows::of_tokens(inputs)?)
            }
            Stem::Patches(embeddings) => {
                let embedded = embeddings.forward(&inputs.cast(self.activations)?)?;
                let [batch, time, _] = embedded.dims()?;
                (embedded, Rows::whole(batch, time))
            }
        };
        let mut x = self.dropout.forward(&rows.pack(&embedded)?.cast(self.activations)?)?;
        for block in &self.blocks {
            x = block.forward(&x, &rows)?;
        }
        if let Some(norm) = &self.final_norm {
            x = norm.forward(&x)?;
        }
        rows.unpack(&x)
    }
}

impl Module for Encoder {
    fn visit(&self, visitor: &mut Visitor) {
        let prefix = self.family.prefix;
        visitor.child(format_args!("{prefix}embeddings"), &self.stem);
        visitor.child("dropout", &self.dropout);
        visitor.child(format_args!("{prefix}{}", self.family.block_names.list), &self.blocks);
        visitor.child(format_args!("{prefix}layernorm"), &self.final_norm);
        // The head's layers have their full names.
        self.head.visit(visitor);
    }
}

impl Layer for Encoder {
    fn forward(&self, inputs: &Tensor) -> Result<Tensor> {
        let head = self.head.as_ref().ok_or_else(|| Error::invalid("Encoder", "it was loaded with no head"))?;
        head.forward(&self.features(inputs, None)?)
    }
}
