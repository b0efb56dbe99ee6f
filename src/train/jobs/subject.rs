//! What a run of a built-in job records of its model and its data. This is a part of the checkpoint format.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::adapters::LoraSettings;
use crate::Format;
use crate::data::{Preparation, Validation};
use crate::setting::{ADAPTER, CONTEXT, FREEZE, QUANTIZE, VALIDATION};
use crate::train::{Fact, Record};

/// The model of a run.
#[derive(Serialize, Deserialize, Clone, Debug)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Classifier(ClassifierSpec),
    /// Its family and sizes, and its LoRA adapters if it is they that are trained. A run of 0.2 has no base.
    LanguageModel(String, Option<AdapterSpec>, #[serde(default)] Option<BaseSpec>),
}

/// What a fine-tune's checkpoint leaves out of its model.
#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct BaseSpec {
    pub config: Map<String, Value>,
    /// Of all the frozen weights.
    pub checksum: Option<u32>,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct ClassifierSpec {
    pub network: NetworkSpec,
    /// The shape of one example.
    pub shape: Vec<usize>,
    /// The number of classes, or 1 for a quantity.
    pub outputs: usize,
}

#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum NetworkSpec {
    Mlp,
    Cnn,
    ResNet { architecture: String, frozen: bool },
    Encoder(EncoderSpec),
}

#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct EncoderSpec {
    /// Its name on the hub, or its folder.
    pub model: String,
    /// Whether only its head is trained.
    pub frozen: bool,
    pub lora: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lora_alpha: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lora_targets: Vec<String>,
    pub quantize: Option<Format>,
    /// The checksum of its frozen weights.
    pub base: u32,
}

/// The LoRA adapters that a fine-tune trains.
#[derive(Serialize, Deserialize, Clone, Debug, Default)]
pub struct AdapterSpec {
    pub rank: Option<usize>,
    pub alpha: Option<f64>,
    pub targets: Vec<String>,
    /// The name or folder of the adapters that it continues, if they are not new.
    pub start: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantize: Option<Format>,
    /// What a run of 0.2 has in place of a [`BaseSpec`]: the [checksum](super::adapters::checksum) of the first rows.
    #[serde(default, skip_serializing)]
    pub base: Option<u32>,
}

impl EncoderSpec {
    pub fn lora(&self) -> LoraSettings {
        // A run of 0.2 has no alpha, and had the default.
        LoraSettings { rank: self.lora, alpha: self.lora_alpha, targets: self.lora_targets.clone() }
            .with_default_alpha()
    }
}

impl AdapterSpec {
    pub fn lora(&self) -> LoraSettings {
        LoraSettings { rank: self.rank, alpha: self.alpha, targets: self.targets.clone() }
    }
}

impl Subject {
    /// `None` for a run of another job.
    pub fn of(record: &Record) -> Option<Self> {
        Self::deserialize(&record.subject).ok()
    }

    pub fn to_json(&self) -> Value {
        json!(self)
    }
}

/// `None` for a run of another job.
pub fn preparation_of(record: &Record) -> Option<Preparation> {
    Preparation::deserialize(&record.preparation).ok()
}

/// See [`Task::facts`](crate::train::Task::facts).
pub fn facts(record: &Record) -> Option<Vec<Fact>> {
    let mut facts = Vec::new();
    match Subject::of(record)? {
        Subject::Classifier(ClassifierSpec { network, shape, outputs }) => {
            facts.extend(network_facts(&network));
            facts.push(Fact::new("shape", format_args!("{shape:?}")));
            facts.push(Fact::new("classes", outputs));
        }
        Subject::LanguageModel(model, adapters, _) => {
            facts.push(Fact::new("model", model));
            if let Some(adapters) = adapters {
                facts.extend(adapters.lora().facts());
                facts.push(Fact::new(ADAPTER, adapters.start.as_deref().unwrap_or("none")));
                facts.push(quantize_fact(adapters.quantize));
            }
        }
    }
    if let Preparation::Text(text) = preparation_of(record)? {
        // Other examples are in the checksum of the data, wherever they are kept.
        let validation = match text.validation {
            Validation::Drawn(count) => format!("{count} drawn at random"),
            Validation::Last(count) => format!("the last {count}"),
            Validation::File(_) | Validation::Records(_) => "other examples".into(),
        };
        facts.push(Fact::new(CONTEXT, text.context));
        facts.push(Fact::new(VALIDATION, validation));
    }
    Some(facts)
}

fn network_facts(network: &NetworkSpec) -> Vec<Fact> {
    let model = |name: &str, frozen: bool| {
        Fact::new("model", if frozen { format!("{name} with {FREEZE}") } else { name.to_owned() })
    };
    match network {
        NetworkSpec::Mlp => vec![model("mlp", false)],
        NetworkSpec::Cnn => vec![model("cnn", false)],
        NetworkSpec::ResNet { architecture, frozen } => vec![model(architecture, *frozen)],
        NetworkSpec::Encoder(encoder) => {
            let mut facts = vec![model("an encoder", encoder.frozen)];
            facts.extend(encoder.lora().facts());
            facts.push(quantize_fact(encoder.quantize));
            facts.push(Fact::new("frozen weights", format_args!("checksum {:08x}", encoder.base)));
            facts
        }
    }
}

fn quantize_fact(quantize: Option<Format>) -> Fact {
    Fact::new(QUANTIZE, quantize.map_or("none".into(), |format| format.to_string().to_lowercase()))
}
