//! Transformers that read a whole text or picture at once, with the files of `transformers`.

mod block;
mod families;
mod rows;
mod stem;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::{Map, json};

use crate::io::{self, Config};
use crate::models::{Start, layer_count, unsupported_model};
use crate::nn::{Dropout, Layer, LayerNorm, Linear, Merged, Module, Placement, Visitor, Weights};
use crate::setting::MODEL;
use crate::{DType, Device, Error, Format, Param, Result, Tensor};
use block::Block;
use families::{DEFAULTS, FAMILIES, Family};
use rows::Rows;
use stem::{Patches, Words};

/// How the names begin of what a file may hold for other tasks: the heads of pretraining, and tables of indices.
const UNUSED: [&str; 6] =
    ["cls.", "lm_head.", "vocab_", "pooler.", "embeddings.position_ids", "embeddings.token_type_ids"];

/// BERT, DistilBERT, RoBERTa, XLM-RoBERTa, ViT or DINOv2.
///
/// As a [`Layer`] it maps i32 tokens `[batch, time]`, with -1 for the padding at their ends, or pictures
/// `[batch, 3, height, width]`, to its head's outputs.
#[derive(Debug)]
pub struct Encoder {
    family: &'static Family,
    stem: Stem,
    dropout: Dropout,
    blocks: Vec<Block>,
    last_norm: Option<LayerNorm>,
    head: Option<Head>,
    width: usize,
    activations: DType,
    /// As it came.
    config: Config,
}

#[derive(Debug)]
enum Stem {
    Words(Words),
    Patches(Patches),
}

#[derive(Debug)]
struct Head {
    pooler: Option<Linear>,
    dropout: Dropout,
    output: Linear,
    /// A regressor has none.
    classes: Vec<String>,
}

/// The head that [`Encoder::load`] gives a model.
#[derive(Clone, Copy, Debug)]
pub enum Outputs<'a> {
    /// None: it gives only [`features`](Encoder::features).
    None,
    /// That of its files, which must be a classifier's or a regressor's.
    Saved,
    /// A new one, for these classes, or with none for one quantity.
    New(&'a [String]),
}

fn family_of(config: &Config) -> Result<&'static Family> {
    let given: Option<String> = config.get("model_type")?;
    let found = FAMILIES.iter().find(|family| given.as_deref() == Some(family.model_type));
    found.ok_or_else(|| unsupported_model(config, "an encoder of texts or pictures"))
}

impl Encoder {
    /// Whether the model of a `config.json` reads pictures, and not texts. One that is no encoder is refused.
    pub fn reads_pictures(config: &Config) -> Result<bool> {
        family_of(config).map(|family| family.sees)
    }

    /// Refuses a `config.json` that [`load`](Self::load) would, and gives the most tokens that its model reads.
    pub fn check(config: &Config, outputs: Outputs) -> Result<usize> {
        let model = Self::build(config.clone(), outputs, &Device::cpu()).map_err(|error| config.blamed_for(error))?;
        Ok(model.context_length().unwrap_or(0))
    }

    /// Reads a folder that `transformers` or [`save`](Self::save) wrote, in evaluation mode.
    pub fn load(folder: impl AsRef<Path>, outputs: Outputs, device: &Device) -> Result<Self> {
        Self::load_quantized(folder, outputs, None, device)
    }

    /// [`load`](Self::load), with the blocks' matrices rounded to a `format`, and so frozen. Those that the files have in
    /// few bits stay so.
    pub fn load_quantized(
        folder: impl AsRef<Path>,
        outputs: Outputs,
        format: Option<Format>,
        device: &Device,
    ) -> Result<Self> {
        let config = Config::load(folder.as_ref().join(Config::FILE))?;
        let model = Self::build(config.clone(), outputs, device).map_err(|error| config.blamed_for(error))?;
        let family = model.family;
        let keeps_output = matches!(outputs, Outputs::Saved);
        let own: BTreeSet<String> = model.state_dict().into_keys().collect();
        let is_of_a_head =
            |name: &str| ["classifier.", "pre_classifier.", "qa_outputs."].iter().any(|start| name.starts_with(start));
        let weights = Weights::open(&folder)?.renamed(|name| {
            let bare = name
                .trim_start_matches(family.prefix)
                .replace("Norm.gamma", "Norm.weight")
                .replace("Norm.beta", "Norm.bias");
            let name = if is_of_a_head(&bare) { bare.clone() } else { format!("{}{bare}", family.prefix) };
            let is_spare =
                !own.contains(&name) && (UNUSED.iter().any(|start| bare.starts_with(start)) || is_of_a_head(&bare));
            let is_replaced = !keeps_output && name.rsplit_once('.').is_some_and(|(layer, _)| layer == family.output);
            (!is_spare && !is_replaced).then_some(name)
        })?;
        // The parts of a new head that the files lack stay as they were drawn.
        let given: BTreeSet<&str> = weights.shapes().map(|(name, _)| name).collect();
        let is_new =
            |name: &str| !keeps_output && !given.contains(name) && (is_of_a_head(name) || name.contains("pooler."));
        let loaded: BTreeMap<String, Param> =
            Merged::all(&model)?.into_iter().map(|x| (x.name, x.param)).filter(|(name, _)| !is_new(name)).collect();
        let place = |name: &str, _: &Param, own: Option<Format>| Placement {
            format: own.filter(|own| own.is_quantized()).or(format.filter(|_| name.contains(family.blocks))),
            on_host: false,
        };
        weights.load_placed(&loaded, place)?;
        model.set_training(false);
        Ok(model)
    }

    fn build(given: Config, outputs: Outputs, device: &Device) -> Result<Self> {
        let family = family_of(&given)?;
        let mut config = given.clone();
        for (key, own) in family.keys.split_whitespace().filter_map(|pair| pair.split_once('=')) {
            given.entries.get(own).into_iter().for_each(|value| config.set(key, value.clone()));
        }
        let config = config.with_defaults(family.defaults)?.with_defaults(DEFAULTS)?;
        config.only("hidden_act", &[json!("gelu"), json!("gelu_new"), json!("gelu_pytorch_tanh")])?;
        config.only("position_embedding_type", &[json!("absolute")])?;
        config.only("num_channels", &[json!(3)])?;
        config.only("drop_path_rate", &[json!(0.0), json!(0)])?;
        config.only("pruned_heads", &[json!({})])?;
        ["is_decoder", "add_cross_attention", "use_swiglu_ffn"]
            .iter()
            .try_for_each(|key| config.only(key, &[json!(false)]))?;
        let start = Start::unloaded(DType::F32, device);
        let block = |_| Block::new(family, &config, start);
        Ok(Self {
            stem: if family.sees {
                Stem::Patches(Patches::new(family, &config, start)?)
            } else {
                Stem::Words(Words::new(family, &config, start)?)
            },
            dropout: Dropout::new(config.need("hidden_dropout_prob")?)?,
            blocks: (0..layer_count(&config, "num_hidden_layers", 12)?).map(block).collect::<Result<_>>()?,
            last_norm: family.sees.then(|| block::norm(&config, start)).transpose()?,
            head: Head::new(family, &config, outputs, Start::random(DType::F32, device))?,
            width: config.size("hidden_size")?,
            activations: DType::F32,
            config: given,
            family,
        })
    }

    /// Writes the model, with any adapters merged in, in `folder`, which is made if need be.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        Merged::save(&Merged::all(self)?, &folder, Weights::FILE)?;
        let mut config = self.config.clone();
        config.entries.retain(|key, _| {
            !["torch_dtype", "num_labels", "_num_labels", "quantization_config"].contains(&key.as_str())
        });
        config.set("dtype", "float32");
        if let Some(Head { classes, .. }) = &self.head {
            let (problem, names) = if classes.is_empty() {
                ("regression", &vec!["value".into()])
            } else {
                ("single_label_classification", classes)
            };
            config.set("architectures", vec![self.family.class]);
            config.set("problem_type", problem);
            config.set(
                "id2label",
                Map::from_iter(names.iter().enumerate().map(|(id, name)| (id.to_string(), json!(name)))),
            );
            config
                .set("label2id", Map::from_iter(names.iter().enumerate().map(|(id, name)| (name.clone(), json!(id)))));
        }
        config.save(io::path_to_write(folder, Config::FILE)?)
    }

    /// Sets the float type of the activations, and leaves the weights as they are.
    #[must_use]
    pub fn with_activations(self, activations: DType) -> Self {
        Self { activations, ..self }
    }

    /// The most tokens that it reads, unless it reads pictures.
    pub fn context_length(&self) -> Option<usize> {
        if let Stem::Words(words) = &self.stem { Some(words.context()) } else { None }
    }

    /// The length of a token's or a patch's features.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The names of its head's classes. A regressor has none.
    pub fn classes(&self) -> &[String] {
        self.head.as_ref().map_or(&[], |head| &head.classes)
    }

    /// The head's layers, of which the last gives the outputs.
    pub fn head(&self) -> impl Iterator<Item = &Linear> {
        self.head.iter().flat_map(|head| head.pooler.iter().chain([&head.output]))
    }

    /// The ends of the names of the blocks' linear layers, for [`LoraOptions::targets`](crate::nn::LoraOptions::targets).
    pub fn block_layers(&self) -> [&'static str; 6] {
        [0, 1, 2, 3, 5, 6].map(|part| self.family.parts[part])
    }

    /// What the last block makes of each token or patch, `[batch, time, width]`. The first stands for the whole.
    /// `types` tell the two texts of a pair apart.
    pub fn features(&self, inputs: &Tensor, types: Option<&Tensor>) -> Result<Tensor> {
        let x = match &self.stem {
            Stem::Words(words) => words.forward(&inputs.eq(-1)?.where_cond(0, inputs)?, types)?,
            Stem::Patches(patches) => patches.forward(&inputs.cast(self.activations)?)?,
        };
        let rows = if self.family.sees { Rows::whole([x.size(0)?, x.size(1)?]) } else { Rows::of_tokens(inputs)? };
        let x = self.dropout.forward(&rows.pack(&x)?.cast(self.activations)?)?;
        let x = self.blocks.iter().try_fold(x, |x, block| block.forward(&x, &rows))?;
        rows.unpack(&self.last_norm.as_ref().map_or(Ok(x.clone()), |norm| norm.forward(&x))?)
    }
}

impl Head {
    fn new(family: &Family, config: &Config, outputs: Outputs, start: Start) -> Result<Option<Self>> {
        let classes = match outputs {
            Outputs::None => return Ok(None),
            Outputs::New(classes) => classes.to_vec(),
            Outputs::Saved => {
                if config
                    .get::<Vec<String>>("architectures")?
                    .is_some_and(|classes| !classes.iter().any(|class| class == family.class))
                {
                    let cause = format_args!(
                        "it is not a {}, so it has no classes; give it as the {MODEL} of `train`, which adds a head",
                        family.class
                    );
                    return Err(config.error(cause));
                }
                let names: Vec<String> = match config.get::<BTreeMap<usize, String>>("id2label")? {
                    Some(named) => named.into_values().collect(),
                    None => {
                        (0..config.get::<u16>("num_labels")?.unwrap_or(2)).map(|id| format!("LABEL_{id}")).collect()
                    }
                };
                config.only("problem_type", &[json!("single_label_classification"), json!("regression")])?;
                if names.len() != 1 && config.entries.get("problem_type") == Some(&json!("regression")) {
                    return Err(
                        config.error(format_args!("it gives {} quantities, and only one is supported", names.len()))
                    );
                }
                if names.len() == 1 { Vec::new() } else { names }
            }
        };
        let width = config.size("hidden_size")?;
        let rate = config.get("classifier_dropout")?.unwrap_or(config.need("hidden_dropout_prob")?);
        Ok(Some(Self {
            pooler: family.pooler.map(|_| start.linear(width, width, true)).transpose()?,
            dropout: Dropout::new(if family.sees { 0.0 } else { rate })?,
            output: start.linear(if family.is_dino { 2 * width } else { width }, classes.len().max(1), true)?,
            classes,
        }))
    }
}

impl Module for Encoder {
    fn visit(&self, visitor: &mut Visitor) {
        let Family { prefix, blocks, pooler, output, .. } = self.family;
        match &self.stem {
            Stem::Words(words) => visitor.child(format_args!("{prefix}embeddings"), words),
            Stem::Patches(patches) => visitor.child(format_args!("{prefix}embeddings"), patches),
        }
        visitor.child("dropout", &self.dropout);
        visitor.child(format_args!("{prefix}{blocks}"), &self.blocks);
        visitor.child(format_args!("{prefix}layernorm"), &self.last_norm);
        if let Some(head) = &self.head {
            visitor.child(pooler.unwrap_or_default().0, &head.pooler);
            visitor.child("head_dropout", &head.dropout);
            visitor.child(output, &head.output);
        }
    }
}

impl Layer for Encoder {
    fn forward(&self, inputs: &Tensor) -> Result<Tensor> {
        let head = self.head.as_ref().ok_or_else(|| Error::invalid("Encoder", "it was loaded with no head"))?;
        let features = self.features(inputs, None)?;
        let mut x = features.select(1, 0)?;
        if self.family.is_dino {
            x = Tensor::concat(&[x, features.slice(1, 1..)?.mean(1)?.cast(features.dtype())?], 1)?;
        }
        if let Some((pooler, (_, has_tanh))) = head.pooler.as_ref().zip(self.family.pooler) {
            x = pooler.forward(&x).and_then(|x| if has_tanh { x.tanh() } else { x.relu() })?;
        }
        head.output.forward(&head.dropout.forward(&x)?)
    }
}
