//! Using the model of a run.

use std::path::Path;

use super::checkpoint::Checkpoint;
use super::classifier::{Classifier, Layers, Network};
use super::{Record, Subject};
use crate::data::{Answer, Preparation, Questions, Spelling};
use crate::error::require;
use crate::{Device, Error, Result, Tensor, eval, no_grad};

/// The model that a [`Classify`](super::Classify) job has saved, with its classes' names and its inputs' preparation.
pub struct Trained {
    record: Record,
    classifier: Classifier,
    layers: Layers,
    device: Device,
}

/// What a model says of one example.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The picture's path, or the row's number.
    pub name: String,
    /// The likeliest class, or the quantity.
    pub answer: Answer,
    /// That of the class.
    pub probability: Option<f32>,
    /// The right answer, if the data has it.
    pub truth: Option<Answer>,
}

impl Trained {
    /// Reads a run's folder, or the checkpoint in it.
    pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let checkpoint = Checkpoint::load(path.as_ref())?;
        let Subject::Classifier(classifier) = checkpoint.record.subject.clone() else {
            return Err(Error::file(&checkpoint.path, "the checkpoint is not from `tilegrad train`"));
        };
        let layers = classifier.build(&checkpoint.record.preparation, None, device)?;
        layers.all().load_state_dict(&checkpoint.kept()).map_err(|error| Error::file(&checkpoint.path, error))?;
        layers.all().set_training(false);
        Ok(Self { record: checkpoint.record, classifier, layers, device: device.clone() })
    }

    /// What the run was.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// The name of each output.
    pub fn classes(&self) -> Vec<String> {
        (0..self.classifier.outputs).map(|class| self.record.preparation.class_name(class)).collect()
    }

    /// Answers the examples that [`Questions::load`] finds in `paths`.
    pub fn predict(&self, paths: &[impl AsRef<Path>]) -> Result<Vec<Prediction>> {
        self.answer(&Questions::load(paths, &self.record.preparation, Spelling::default())?, None)
    }

    /// Answers examples, `batch` at a time: by default 32 pictures, or 128 of another kind.
    pub fn answer(&self, questions: &Questions, batch: Option<usize>) -> Result<Vec<Prediction>> {
        let (Classifier { network, shape, outputs }, examples) = (&self.classifier, &questions.examples);
        let (given, largest) = (examples.shape(), examples.classes().saturating_sub(1));
        let flattened = *network == Network::Mlp && given == [shape.iter().product::<usize>()];
        let source = &questions.source;
        require!(in source, given == shape || flattened, "the examples have shape {given:?}, but the model takes {shape:?}"
        );
        require!(in source, largest < *outputs, "a label is {largest}, but the model has {outputs} classes");

        let preparation = &self.record.preparation;
        let quantity = |output| if let Preparation::Table(table) = preparation { table.quantity(output) } else { None };
        let start = |batch: Result<(Tensor, Tensor)>| {
            let outputs = no_grad(|| self.layers.all().forward(&batch?.0))?;
            let best =
                [outputs.argmax(-1)?, if quantity(0.0).is_some() { outputs } else { outputs.softmax(-1)? }.max(-1)?];
            eval(&best).map(|()| best)
        };
        let batch = batch.unwrap_or(if let Preparation::Pictures(_) = preparation { 32 } else { 128 });
        // Nothing is read until all is started, so a batch is decoded while the device works on the last.
        let mut best = Vec::new();
        for [classes, values] in examples.batches(batch, &self.device).map(start).collect::<Result<Vec<_>>>()? {
            best.extend(classes.to_vec::<i32>()?.into_iter().zip(values.to_vec::<f32>()?));
        }
        let predict = |((class, value), (name, truth)): ((i32, f32), (&String, &Option<Answer>))| {
            let answer =
                quantity(value).map_or_else(|| Answer::Class(preparation.class_name(class as usize)), Answer::Value);
            let probability = quantity(value).is_none().then_some(value);
            Prediction { name: name.clone(), answer, probability, truth: truth.clone() }
        };
        Ok(best.into_iter().zip(questions.names.iter().zip(&questions.answers)).map(predict).collect())
    }
}

impl Prediction {
    /// `accuracy` or `rmse`, its value on the predictions whose truth is known, and their number.
    pub fn score(predictions: &[Self]) -> Option<(&'static str, f64, usize)> {
        let (mut name, mut sum, mut count) = (None, 0.0, 0);
        for Self { answer, truth, .. } in predictions {
            let (kind, term) = match (answer, truth) {
                (Answer::Value(given), Some(Answer::Value(right))) => ("rmse", (given - right).powi(2)),
                (given, Some(right)) => ("accuracy", f64::from(given == right)),
                (_, None) => continue,
            };
            (name, sum, count) = (Some(kind), sum + term, count + 1);
        }
        let mean = sum / count as f64;
        name.map(|name| (name, if name == "rmse" { mean.sqrt() } else { mean }, count))
    }
}
