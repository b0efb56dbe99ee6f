//! The head of a classifier or a regressor: from an encoder's hidden states to its outputs.

use std::collections::BTreeMap;

use serde_json::{Map, json};

use super::config::{EncoderConfig, PoolerConfig, Pooling};
use super::descriptor::EncoderFamily;
use crate::io::Config;
use crate::models::Start;
use crate::nn::{Dropout, Layer, Linear, Module, Visitor};
use crate::setting::MODEL;
use crate::{Result, Tensor};

#[derive(Debug)]
pub struct Head {
    pooling: Pooling,
    pooler: Option<Pooler>,
    dropout: Dropout,
    output: Linear,
    output_name: &'static str,
    /// A regressor has none.
    pub classes: Vec<String>,
}

#[derive(Debug)]
struct Pooler {
    dense: Linear,
    config: PoolerConfig,
}

impl Head {
    pub fn new(config: &EncoderConfig, classes: Vec<String>, start: Start) -> Result<Self> {
        let head = &config.head;
        let width = match head.pooling {
            Pooling::Cls => config.hidden_size,
            Pooling::ClsAndMean => 2 * config.hidden_size,
        };
        let pooler = match head.pooler {
            Some(config) => Some(Pooler { dense: start.linear(width, width, true)?, config }),
            None => None,
        };
        Ok(Self {
            pooling: head.pooling,
            pooler,
            dropout: Dropout::new(head.dropout)?,
            output: start.linear(width, classes.len().max(1), true)?,
            output_name: head.output_name,
            classes,
        })
    }

    pub fn layers(&self) -> impl Iterator<Item = &Linear> {
        self.pooler.iter().map(|pooler| &pooler.dense).chain([&self.output])
    }

    pub fn is_output_parameter(&self, name: &str) -> bool {
        name.rsplit_once('.').is_some_and(|(layer, _)| layer == self.output_name)
    }

    /// Records the task and the labels in a `config.json`.
    pub fn describe_in(&self, config: &mut Config) {
        let labels = if self.classes.is_empty() {
            config.set("problem_type", "regression");
            &["value".to_owned()][..]
        } else {
            config.set("problem_type", "single_label_classification");
            &self.classes
        };
        let mut id2label = Map::new();
        let mut label2id = Map::new();
        for (id, label) in labels.iter().enumerate() {
            id2label.insert(id.to_string(), json!(label));
            label2id.insert(label.clone(), json!(id));
        }
        config.set("id2label", id2label);
        config.set("label2id", label2id);
    }
}

impl Module for Head {
    fn visit(&self, visitor: &mut Visitor) {
        if let Some(pooler) = &self.pooler {
            visitor.child(pooler.config.name, &pooler.dense);
        }
        visitor.child("head_dropout", &self.dropout);
        visitor.child(self.output_name, &self.output);
    }
}

impl Layer for Head {
    fn forward(&self, hidden_states: &Tensor) -> Result<Tensor> {
        let cls = hidden_states.select(1, 0)?;
        let mut x = match self.pooling {
            Pooling::Cls => cls,
            Pooling::ClsAndMean => {
                let mean = hidden_states.slice(1, 1..)?.mean(1)?.cast(hidden_states.dtype())?;
                Tensor::concat(&[cls, mean], 1)?
            }
        };
        if let Some(pooler) = &self.pooler {
            x = pooler.config.activation.apply(&pooler.dense.forward(&x)?)?;
        }
        self.output.forward(&self.dropout.forward(&x)?)
    }
}

/// The classes of the head that a `config.json` describes. A regressor has none.
pub fn saved_classes(family: &EncoderFamily, config: &Config) -> Result<Vec<String>> {
    if let Some(architectures) = config.get::<Vec<String>>("architectures")?
        && !architectures.iter().any(|class| class == family.class)
    {
        return Err(config.error(format_args!(
            "it is not a {}, so it has no classes; give it as the {MODEL} of `train`, which adds a head",
            family.class
        )));
    }
    let labels: Vec<String> = match config.get::<BTreeMap<usize, String>>("id2label")? {
        Some(id2label) => id2label.into_values().collect(),
        None => {
            let count = config.get::<u16>("num_labels")?.unwrap_or(2);
            (0..count).map(|id| format!("LABEL_{id}")).collect()
        }
    };
    config.only("problem_type", &[json!("single_label_classification"), json!("regression")])?;
    if labels.len() == 1 {
        return Ok(Vec::new());
    }
    if config.entries.get("problem_type") == Some(&json!("regression")) {
        return Err(config.error(format_args!("it gives {} quantities, and only one is supported", labels.len())));
    }
    Ok(labels)
}
