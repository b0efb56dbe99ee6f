//! What a task tells the trainer of itself.

use std::path::PathBuf;

use serde_json::{Map, Value};

use super::{Keep, Metric, Metrics};
use crate::Result;
use crate::error::require;
use crate::nn::Weights;

/// What a [`Task`](super::Task) tells of itself.
#[derive(Clone, Debug)]
pub struct TaskInfo {
    /// The metrics that its losses have. The first, on the validation set, is the run's score.
    pub metrics: Vec<Metric>,
    /// What reports call the validation set: by default `validation`.
    pub validation_name: &'static str,
    /// Whether to measure the validation loss before the first step too, as for a pretrained model.
    pub validates_first: bool,
    /// False if only its metrics mean anything on the validation set.
    pub has_validation_loss: bool,
    /// Whether [`Task::begin_step`](super::Task::begin_step) runs the model, or talks to other ranks. Each step is then finished
    /// before the next is begun.
    pub begins_steps_with_model: bool,
    /// A default learning rate in place of its job's, for one that depends on the data.
    pub default_lr: Option<f64>,
    /// Likewise for the model that a run ends with.
    pub default_keep: Option<Keep>,
    /// With this, the run writes a model card.
    pub card: Option<CardInfo>,
    /// What the model is, such as its name. It is saved with the run, and by default must be the same to resume.
    pub subject: Value,
    /// How the examples were prepared. It is saved with the run, for a resumed one and for predicting.
    pub preparation: Value,
    /// A checksum of the examples. A run resumes only with the same one, and the same number of examples.
    pub fingerprint: u32,
    /// The names of the files that [`Task::export`](super::Task::export) writes.
    pub files: Vec<String>,
    /// The folder that the model was loaded from, which a run may replace only if it is asked to.
    pub source: Option<PathBuf>,
    /// Lines for the user, such as what became of the data.
    pub notes: Vec<String>,
}

/// What a model card says besides the run's settings and scores. It may be published, so it must hold none of the data.
#[derive(Clone, Debug, Default)]
pub struct CardInfo {
    /// The model that was fine-tuned: a name on the hub, or a path, of which only the end is shown.
    pub base_model: Option<String>,
    /// The library that loads the result, such as `peft`.
    pub library: Option<&'static str>,
    /// Such as `lora`.
    pub tags: Vec<String>,
    /// The task's own settings. One that is null is left out.
    pub settings: Map<String, Value>,
}

impl Default for TaskInfo {
    fn default() -> Self {
        Self {
            metrics: Vec::new(),
            validation_name: "validation",
            validates_first: false,
            has_validation_loss: true,
            begins_steps_with_model: false,
            default_lr: None,
            default_keep: None,
            card: None,
            subject: Value::Null,
            preparation: Value::Null,
            fingerprint: 0,
            files: vec![Weights::FILE.into()],
            source: None,
            notes: Vec::new(),
        }
    }
}

impl TaskInfo {
    /// The name under which a figure of the validation set is reported, such as `validation_accuracy`.
    pub fn validation_key(&self, name: &str) -> String {
        format!("{}_{name}", self.validation_name)
    }

    /// An epoch's figures after its training loss, under their names in `metrics.csv` and in JSON. Those of the validation
    /// set are `None` if there is none.
    pub fn figures(&self, metrics: &Metrics) -> Vec<(String, Option<f64>)> {
        let named = |key: String| {
            let figure = metrics.named.get(&key).copied();
            (key, figure)
        };
        let mut figures = Vec::from_iter(self.training_metrics().map(|metric| named(metric.name().into())));
        figures.push((self.validation_key("loss"), metrics.validation_loss));
        let mut keys = self.validation_metrics().map(|metric| self.validation_key(metric.name()));
        figures.extend(keys.next().map(|key| (key, metrics.score)));
        figures.extend(keys.map(named));
        figures
    }

    /// A metric's name is a column of a CSV file, and a key beside the trainer's own.
    pub(super) fn check_metrics(&self) -> Result<()> {
        let mut taken = vec!["epoch", "step", "loss", "lr"];
        for name in self.metrics.iter().map(Metric::name) {
            let is_a_word = !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
            require!(is_a_word, "a metric's name must be letters, digits and underscores, and not {name:?}");
            require!(!taken.contains(&name), "the metric's name {name:?} is taken");
            taken.push(name);
        }
        Ok(())
    }

    pub(crate) fn maximises_score(&self) -> bool {
        self.validation_metrics().next().is_some_and(|metric| metric.is_maximised)
    }

    /// [`figures`](Self::figures), of the validation set alone.
    pub fn validation_figures(&self, metrics: &Metrics) -> Vec<(String, f64)> {
        let all = self.figures(metrics).into_iter().skip(self.training_metrics().count());
        all.filter_map(|(name, figure)| Some((name, figure?))).collect()
    }

    /// What to write after the figure of this name, such as ` per token`.
    pub fn unit_of(&self, key: &str) -> String {
        let is_it = |metric: &&Metric| key == metric.name() || key == self.validation_key(metric.name());
        self.metrics
            .iter()
            .find(is_it)
            .and_then(|metric| metric.unit)
            .map_or(String::new(), |unit| format!(" per {unit}"))
    }

    pub(super) fn validation_metrics(&self) -> impl Iterator<Item = &Metric> {
        self.metrics.iter().filter(|metric| metric.is_in_validation)
    }

    pub(super) fn training_metrics(&self) -> impl Iterator<Item = &Metric> {
        self.metrics.iter().filter(|metric| metric.is_in_training)
    }
}
