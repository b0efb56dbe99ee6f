//! All of a run's state that is not tensors.

use serde::{Deserialize, Serialize};

use super::{Classifier, Curve, Keep, Settings};
use crate::data::Preparation;
use crate::error::require;
use crate::{Format, Result};

/// What a run is, and how far it has come.
#[derive(Serialize, Deserialize, Clone, Debug)]
#[non_exhaustive]
pub struct Record {
    /// The model.
    pub subject: Subject,
    /// How its examples were prepared.
    pub preparation: Preparation,
    /// The number of training examples.
    pub examples: usize,
    /// Their [fingerprint](crate::data::Examples::fingerprint).
    pub fingerprint: u32,
    /// How it is trained.
    pub settings: Settings,
    /// The steps taken. With the seed, this is the position in the data and the random state too.
    pub step: usize,
    /// The training loss of this epoch so far, summed over its examples.
    pub(super) loss_sum: f64,
    /// The finished epochs.
    pub history: Vec<Metrics>,
    /// The training loss.
    pub curve: Curve,
    /// Those of the model that is exported and that predicts, if that is not simply the latest.
    pub kept: Option<Metrics>,
    /// What it exports. Nothing else in its folder is its own to replace or remove.
    pub files: Vec<String>,
}

/// The model of a run.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Subject {
    /// That of [`Classify`](super::Classify).
    Classifier(Classifier),
    /// That of `Finetune`, by its family and sizes, with its adapters if it is they that are trained.
    LanguageModel(String, Option<Adapters>),
    /// That of another job, by a name of your choice.
    Other(String),
}

/// The adapters that a run trains.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Adapters {
    /// That of new ones.
    pub rank: Option<usize>,
    /// Likewise.
    pub alpha: Option<f64>,
    /// The layers that were named for them, in order.
    pub targets: Vec<String>,
    /// The name or folder of those that it started from, if they are not new.
    pub start: Option<String>,
    /// What the frozen weights were rounded to as they were loaded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantize: Option<Format>,
    /// A checksum of the frozen weights, which the checkpoint leaves out.
    pub base: u32,
}

/// The first row of each weight stands for it.
#[cfg(feature = "hub")]
pub(super) fn checksum<'a>(weights: impl Iterator<Item = &'a crate::Param>) -> Result<u32> {
    let mut checksum = flate2::Crc::new();
    for weight in weights.filter(|weight| !weight.device().is_dry_run()) {
        let row = crate::no_grad(|| if weight.shape().len() > 1 { weight.rows(0..1) } else { Ok(weight.value()) })?;
        checksum.update(bytemuck::cast_slice(&row.to_vec::<f32>()?));
    }
    Ok(checksum.sum())
}

/// How a model stood at the end of an epoch, or of a run.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// From 1.
    pub epoch: usize,
    /// The steps taken in all.
    pub step: usize,
    /// The epoch's mean.
    pub loss: f64,
    /// The mean on the held-out examples, if there are any.
    pub held_out_loss: Option<f64>,
    /// Their accuracy, or their root mean square error: see [`Record::metric_names`].
    pub score: Option<f64>,
}

impl Record {
    /// The words for the held-out examples and for the score, such as `test` and `accuracy`.
    pub fn metric_names(&self) -> [&'static str; 2] {
        let gives_values = matches!(&self.preparation, Preparation::Table(table) if table.classes().is_empty());
        let held_out = if let Subject::LanguageModel(..) = self.subject { "validation" } else { "test" };
        [held_out, if gives_values { "rmse" } else { "accuracy" }]
    }

    /// The best of the finished epochs and `unfinished`, if the run keeps that. Of equals, it is the last.
    pub(super) fn best(&self, unfinished: Option<&Metrics>) -> Option<Metrics> {
        let by_accuracy = self.metric_names() == ["test", "accuracy"];
        let badness =
            |metrics: &Metrics| Some((if by_accuracy { -metrics.score? } else { 0.0 }, metrics.held_out_loss?));
        let measured =
            self.history.iter().chain(unfinished).filter(|x| self.settings.keep == Keep::Best && badness(x).is_some());
        measured.copied().reduce(|best, later| if badness(&later) <= badness(&best) { later } else { best })
    }

    /// Fails unless `self` can go on from where `saved` stopped.
    pub(super) fn check_continues(&self, saved: &Self) -> Result<()> {
        let was = saved.facts();
        let now = self.facts();
        require!(was.iter().map(|fact| fact.0).eq(now.iter().map(|fact| fact.0)), "it is a run of another kind");
        let changed = was.iter().zip(&now).filter(|(was, now)| was != now);
        let changes: Vec<_> = changed.map(|((name, was), (_, now))| format!("{name}: {was}, and now {now}")).collect();
        require!(changes.is_empty(), "give the run's own --data and --model. It had\n  {}", changes.join("\n  "));
        Ok(())
    }

    /// What must not change, as a message would put it.
    fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts = vec![("data", format!("{} examples with checksum {:08x}", self.examples, self.fingerprint))];
        match &self.subject {
            Subject::Classifier(Classifier { network, shape, outputs }) => {
                facts.extend([
                    ("model", network.to_string()),
                    ("shape", format!("{shape:?}")),
                    ("classes", outputs.to_string()),
                ]);
            }
            Subject::LanguageModel(model, _) | Subject::Other(model) => facts.push(("model", model.clone())),
        }
        if let Subject::LanguageModel(_, Some(Adapters { rank, alpha, targets, start, quantize, base })) = &self.subject
        {
            facts.extend([
                ("--lora", rank.map_or(String::new(), |rank| rank.to_string())),
                ("--lora-alpha", alpha.map_or(String::new(), |alpha| alpha.to_string())),
                ("--lora-targets", targets.join(",")),
                ("--adapter", start.clone().unwrap_or_default()),
                ("--quantize", quantize.map_or(String::new(), |format| format.to_string().to_lowercase())),
                ("frozen weights", format!("checksum {base:08x}")),
            ]);
        }
        if let Preparation::Text(text) = &self.preparation {
            facts.extend([
                ("--context", text.context.to_string()),
                ("--validation", format!("{:?}", text.validation).to_lowercase()),
            ]);
        }
        facts
    }
}
