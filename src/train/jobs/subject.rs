//! What a run of a built-in job records of its model and its data. This is a part of the checkpoint format.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::adapters::LoraSettings;
use crate::Format;
use crate::data::{FinetuneMethod, Preparation, Validation};
use crate::setting::{
    ADAPTER, BETA, CONTEXT, EXPERT_LORA, FREEZE, METHOD, QUANTIZE, REWARD, SAMPLES, TEMPERATURE, TOKENS,
    TRAIN_EMBEDDINGS, VALIDATION,
};
use crate::train::{CardInfo, Fact, Record};

/// The model of a run.
#[derive(Serialize, Deserialize, Clone, Debug)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Classifier(ClassifierSpec),
    /// Its family and sizes, and its LoRA adapters if it is they that are trained. A run of 0.2 has no base, and no objective.
    LanguageModel(String, Option<AdapterSpec>, #[serde(default)] Option<BaseSpec>, #[serde(default)] ObjectiveSpec),
}

/// A fine-tune's method, with those settings that are for it.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(tag = "method", rename_all = "lowercase")]
pub enum ObjectiveSpec {
    #[default]
    Sft,
    Dpo {
        beta: f64,
    },
    Kto {
        beta: f64,
    },
    Grpo(GrpoSpec),
}

#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct GrpoSpec {
    pub samples: usize,
    pub tokens: usize,
    pub temperature: f64,
    /// Their names. A command's own words are not kept, since a checkpoint must not be able to start a program.
    pub rewards: Vec<String>,
}

impl ObjectiveSpec {
    pub fn method(&self) -> FinetuneMethod {
        match self {
            Self::Sft => FinetuneMethod::Sft,
            Self::Dpo { .. } => FinetuneMethod::Dpo,
            Self::Kto { .. } => FinetuneMethod::Kto,
            Self::Grpo(_) => FinetuneMethod::Grpo,
        }
    }

    pub fn beta(&self) -> Option<f64> {
        if let Self::Dpo { beta } | Self::Kto { beta } = self { Some(*beta) } else { None }
    }

    pub fn grpo(&self) -> Option<&GrpoSpec> {
        if let Self::Grpo(spec) = self { Some(spec) } else { None }
    }

    /// What a resumed run must share. The rewards may change, so that one that has failed can be mended.
    fn facts(&self) -> [Fact; 6] {
        let or_none = |value: Option<String>| value.unwrap_or("none".into());
        [
            Fact::new(METHOD, self.method()),
            Fact::new(BETA, or_none(self.beta().map(|beta| beta.to_string()))),
            Fact::new(SAMPLES, or_none(self.grpo().map(|spec| spec.samples.to_string()))),
            Fact::new(TOKENS, or_none(self.grpo().map(|spec| spec.tokens.to_string()))),
            Fact::new(TEMPERATURE, or_none(self.grpo().map(|spec| spec.temperature.to_string()))),
            Fact::new(REWARD, or_none(self.grpo().map(|spec| spec.rewards.join(" + ")))),
        ]
    }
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lora_dropout: Option<f64>,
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dropout: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expert_rank: Option<usize>,
    /// Whether the embedding and the LM head are trained beside them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub trains_embeddings: bool,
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
        LoraSettings {
            rank: self.lora,
            alpha: self.lora_alpha,
            targets: self.lora_targets.clone(),
            dropout: self.lora_dropout,
        }
        .with_default_alpha()
    }
}

impl AdapterSpec {
    pub fn lora(&self) -> LoraSettings {
        LoraSettings { rank: self.rank, alpha: self.alpha, targets: self.targets.clone(), dropout: self.dropout }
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
        Subject::LanguageModel(model, adapters, _, objective) => {
            facts.push(Fact::new("model", model));
            facts.extend(objective.facts());
            if let Some(adapters) = adapters {
                facts.extend(adapters.lora().facts());
                facts.push(Fact::new(ADAPTER, adapters.start.as_deref().unwrap_or("none")));
                facts.push(quantize_fact(adapters.quantize));
                facts.push(Fact::new(TRAIN_EMBEDDINGS, adapters.trains_embeddings));
                facts.push(Fact::new(EXPERT_LORA, adapters.expert_rank.map_or("none".into(), |rank| rank.to_string())));
            }
        }
    }
    if let Preparation::Text(text) = preparation_of(record)? {
        // Other examples are in the checksum of the data, wherever they are kept.
        let validation = match text.validation {
            Validation::Drawn(count) => format!("{count} drawn at random"),
            Validation::Share(share) => format!("a share of {share}"),
            Validation::Last(count) => format!("the last {count}"),
            Validation::File(_) | Validation::Records(_) => "other examples".into(),
        };
        facts.push(Fact::new(CONTEXT, text.context));
        facts.push(Fact::new(VALIDATION, validation));
    }
    Some(facts)
}

impl Subject {
    /// What a model card says of it: nothing of the data, and no path.
    pub fn card(&self, base_model: Option<String>) -> CardInfo {
        let mut settings = Map::new();
        let mut tags = Vec::new();
        let (lora, quantize) = match self {
            Self::Classifier(ClassifierSpec { network: NetworkSpec::Encoder(encoder), .. }) => {
                settings.insert(FREEZE.name().into(), json!(encoder.frozen));
                (encoder.lora(), encoder.quantize)
            }
            Self::Classifier(ClassifierSpec { network, .. }) => {
                settings.insert("model".into(), json!(network));
                (LoraSettings::default(), None)
            }
            Self::LanguageModel(_, adapters, _, objective) => {
                settings.extend(json!(objective).as_object().cloned().unwrap_or_default());
                tags.push(objective.method().to_string());
                tags.extend(adapters.as_ref().map(|_| "lora".into()));
                let adapters = adapters.clone().unwrap_or_default();
                settings.extend(adapters.trains_embeddings.then(|| (TRAIN_EMBEDDINGS.name().into(), json!(true))));
                settings.insert(EXPERT_LORA.name().into(), json!(adapters.expert_rank));
                (adapters.lora(), adapters.quantize)
            }
        };
        settings.extend([
            ("lora".into(), json!(lora.rank)),
            ("lora_alpha".into(), json!(lora.alpha)),
            ("lora_dropout".into(), json!(lora.dropout)),
            ("lora_targets".into(), json!(Some(lora.targets).filter(|targets| !targets.is_empty()))),
            ("quantize".into(), json!(quantize)),
        ]);
        CardInfo { base_model, library: None, tags, settings }
    }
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
