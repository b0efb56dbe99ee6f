//! All of a run's state that is not tensors.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::settings::is_default;
use super::{Curve, Keep, Redone, Settings};

/// What a run is, and how far it has come.
#[derive(Serialize, Deserialize, Clone, Debug)]
#[non_exhaustive]
pub struct Record {
    /// The model, as [the task describes it](super::TaskInfo::subject).
    pub subject: Value,
    /// How [its examples were prepared](super::TaskInfo::preparation).
    pub preparation: Value,
    /// The number of training examples.
    pub examples: usize,
    /// Their [checksum](super::TaskInfo::fingerprint).
    pub fingerprint: u32,
    /// How it is trained.
    pub settings: Settings,
    /// The steps taken. With the seed, this is the position in the data and the random state too.
    pub step: usize,
    /// The training loss of this epoch so far, summed over its examples.
    pub(super) loss_sum: f64,
    /// The same for each training metric.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "figures")]
    pub(super) metric_sums: BTreeMap<String, f64>,
    /// The steps that overflowed in mixed precision.
    #[serde(default, skip_serializing_if = "Redone::is_none")]
    pub redone: Redone,
    /// The finished epochs.
    pub history: Vec<Metrics>,
    /// The figures at every [`eval_every`](Settings::eval_every) steps.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub evaluations: Vec<Metrics>,
    /// Those of the validation set before the first step, if the task [asks for them](super::TaskInfo::validates_first).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before: Option<Metrics>,
    /// The latest figures, which may be those of an unfinished epoch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latest: Option<Metrics>,
    /// Whether the run ended while it measured the validation set after its last step.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) owes_evaluation: bool,
    /// The training loss.
    pub curve: Curve,
    /// The figures of the best evaluation, if that is the model that the run ends with.
    pub kept: Option<Metrics>,
    /// What it exports. Nothing else in its folder is its own to replace or remove.
    pub files: Vec<String>,
}

/// How a model stood at an evaluation: at the end of an epoch or of a run, or within one.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// The epoch, from 1.
    pub epoch: usize,
    /// The steps taken in all.
    pub step: usize,
    /// The epoch's mean training loss so far.
    pub loss: f64,
    /// The mean loss on the validation set, if there is one.
    #[serde(rename = "held_out_loss")]
    pub validation_loss: Option<f64>,
    /// The task's first metric on the validation set, such as its accuracy.
    pub score: Option<f64>,
    /// Each of the task's metrics: over the epoch by its own name, and on the validation set as in `validation_margin`.
    #[serde(default, deserialize_with = "figures")]
    pub named: BTreeMap<String, f64>,
}

/// JSON has only null for a figure that is not finite.
fn figures<'de, D: serde::Deserializer<'de>>(stored: D) -> Result<BTreeMap<String, f64>, D::Error> {
    let figures = BTreeMap::<String, Option<f64>>::deserialize(stored)?;
    Ok(figures.into_iter().map(|(name, figure)| (name, figure.unwrap_or(f64::NAN))).collect())
}

impl Record {
    /// Whether the model that the run ends with is not the latest.
    pub fn keeps_an_earlier_epoch(&self) -> bool {
        self.kept.as_ref().is_some_and(|kept| kept.step != self.step)
    }

    /// The best of the evaluations and `unfinished`, if the run keeps the best. Of equals, it is the last.
    pub(super) fn best<'a>(&'a self, unfinished: Option<&'a Metrics>, maximises_score: bool) -> Option<&'a Metrics> {
        let measured = self.measured(unfinished, maximises_score).filter(|_| self.settings.keep == Keep::Best);
        measured.reduce(|best, later| if later.0 <= best.0 { later } else { best }).map(|(_, metrics)| metrics)
    }

    /// Whether as many evaluations as its patience have followed the best one. With `eval_every`, only those count.
    pub(super) fn is_out_of_patience(&self, maximises_score: bool) -> bool {
        let Settings { patience, eval_every, .. } = self.settings;
        let best =
            self.measured(None, maximises_score).reduce(|best, later| if later.0 < best.0 { later } else { best });
        let counted = if eval_every > 0 { &self.evaluations } else { &self.history };
        patience > 0 && best.is_some_and(|(_, best)| counted.iter().filter(|x| x.step > best.step).count() >= patience)
    }

    /// Each evaluation in order, with its cost: by the highest score if it `maximises_score`, and then by the lowest loss.
    fn measured<'a>(
        &'a self,
        unfinished: Option<&'a Metrics>,
        maximises_score: bool,
    ) -> impl Iterator<Item = ([f64; 2], &'a Metrics)> {
        let mut all = Vec::from_iter(self.history.iter().chain(&self.evaluations).chain(unfinished));
        all.sort_by_key(|metrics| metrics.step);
        all.into_iter().filter_map(move |metrics| {
            let loss = metrics.validation_loss;
            Some((if maximises_score { [-metrics.score?, loss.unwrap_or(0.0)] } else { [0.0, loss?] }, metrics))
        })
    }
}
