//! `predict`.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::device::DeviceArgs;
use super::frontend::{Frontend, counter, downloads};
use super::train::SpellingArgs;
use super::values::{Count, Data, ModelName};
use crate::data::{Preparation, wildcards};
use crate::models::Repo;
use crate::setting::{CHECKPOINT, MODEL};
use crate::train::{Prediction, Trained};
use crate::{Device, Error, Result};

declare! {
    pub struct PredictArgs {
        /// The --out folder of `train`, or the checkpoint file in it
        #[arg(long, value_name = "DIR", required_unless_present = "model", conflicts_with = "model")]
        checkpoint: Option<PathBuf>,
        /// A published classifier of texts or images, such as distilbert/distilbert-base-uncased-finetuned-sst-2-english
        #[arg(long, value_name = "NAME[@REVISION]|DIR")]
        model: Option<ModelName>,
        /// The column that a model of texts reads [default: the one that it was trained on, or the only one]
        #[arg(long, value_name = "COLUMN")]
        text: Option<String>,
        /// Images and folders of them, a table in CSV, JSON Lines or Parquet, a .txt with a text on each line, a folder of IDX files, or an .npz with
        /// x_test and y_test. A path may have * and ? in it [default: the built-in 8×8 digits]
        #[arg(long, value_name = "PATH", num_args = 1..)]
        data: Vec<Data>,
        /// The batch size [default: 32 images or texts, or else 128]
        #[arg(long, value_name = "N")]
        batch: Option<Count>,
        /// Print one line of JSON, which has each example's prediction
        #[arg(long)]
        json: bool,
        /// Print each example's prediction as CSV
        #[arg(long, conflicts_with = "json")]
        csv: bool,
        #[command(flatten)]
        spelling: SpellingArgs,
        #[command(flatten)]
        device: DeviceArgs,
    }
}

/// The result of `predict`.
#[non_exhaustive]
pub struct Predicted {
    /// One for each example, in order.
    pub predictions: Vec<Prediction>,
    /// The model that made them.
    pub trained: Trained,
    /// Where it ran.
    pub device: Device,
}

impl PredictArgs {
    /// Loads the model, and applies it to the data.
    pub fn run(&self, frontend: &dyn Frontend) -> Result<Predicted> {
        let device = self.device.open()?;
        let trained = self.load(&device, frontend)?;
        let mut data = Vec::new();
        for given in &self.data {
            match given {
                Data::Path(pattern) => data.extend(wildcards::expand(pattern)?.into_iter().map(Data::Path)),
                Data::Records(_) => data.push(given.clone()),
            }
        }
        let sources = Vec::from_iter(data.iter().map(Data::source));
        let inputs = trained.inputs(&sources, self.text.as_deref(), self.spelling.get())?;
        for note in &inputs.notes {
            frontend.note(note);
        }
        let predict = || trained.predict_inputs(&inputs, self.batch.map(Count::get), counter(frontend));
        let predictions = self.device.profiled(&device, frontend, predict)?;
        Ok(Predicted { predictions, trained, device })
    }

    /// Either setting takes a run, and either a published model.
    fn load(&self, device: &Device, frontend: &dyn Frontend) -> Result<Trained> {
        let path = match (&self.checkpoint, &self.model) {
            (Some(path), None) => path.clone(),
            (None, Some(name)) => name.get().into(),
            _ => return Err(Error::job(format_args!("give either {CHECKPOINT} or {MODEL}"))),
        };
        if Trained::is_published(&path) || (self.model.is_some() && !path.exists()) {
            let mut repo = Repo::open(&path.to_string_lossy())?.on_progress(downloads(frontend));
            return Trained::published(&mut repo, device);
        }
        Trained::load(path, device)
    }
}

impl Predicted {
    /// Whether the predictions' names are those of files, and not rows' numbers.
    pub fn are_of_files(&self) -> bool {
        matches!(self.trained.preparation(), Preparation::Pictures(_))
    }

    /// The predictions as JSON, with their score if the data has the right answers.
    pub fn describe(&self) -> Value {
        let predictions = &self.predictions;
        let answers = Vec::from_iter(predictions.iter().map(|prediction| &prediction.answer));
        let mut object =
            json!({ "examples": answers.len(), "predictions": answers, "adapter": self.device.to_string() });
        if let Some(probabilities) =
            predictions.iter().map(|prediction| prediction.probability).collect::<Option<Vec<_>>>()
        {
            object["probabilities"] = json!(probabilities);
        }
        if self.are_of_files() {
            object["files"] = predictions.iter().map(|prediction| &*prediction.name).collect();
        }
        if let Some(score) = Prediction::score(predictions) {
            object[score.metric] = json!(score.value);
        }
        object
    }
}
