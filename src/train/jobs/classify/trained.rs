//! Using the model of a run.

use std::path::Path;
use std::sync::Arc;

use super::Prediction;
use super::backbone::{Backbone, Blueprint, Network, Tuning};
use super::encoder::{Preprocessor, is_export_of};
use super::head::Head;
use super::input::table_preparation;
use super::resnet::ResNetBackbone;
use super::small::Small;
use crate::data::{
    self, Answer, DataSource, PicturePreparation, PredictionInputs, Preparation, Spelling, TablePreparation,
    TextEncoder,
};
use crate::error::require;
use crate::io::Config;
use crate::models::{Encoder, Outputs, Repo};
use crate::nn::{Layer, Weights};
use crate::setting::{RESUME, STEPS, TEXT};
use crate::train::checkpoint::Checkpoint;
use crate::train::folder::CHECKPOINT;
use crate::train::jobs::subject::{ClassifierSpec, NetworkSpec, Subject, preparation_of};
use crate::{Device, Error, Result, eval, no_grad};

/// The model that a [`Classify`](super::Classify) job has saved, or a published classifier, with its classes' names and
/// its inputs' preparation.
pub struct Trained {
    model: Model,
    head: Head,
    preparation: Preparation,
    device: Device,
}

enum Model {
    /// One whose weights are all in its checkpoint.
    Saved { network: Box<dyn Network>, spec: ClassifierSpec },
    /// One that is read from the files of `transformers`.
    Encoder { encoder: Box<Encoder>, texts: Option<Arc<TextEncoder>> },
}

impl Trained {
    /// Reads a run's folder, or the checkpoint in it.
    pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let checkpoint = Checkpoint::load(path.as_ref())?;
        let (Some(Subject::Classifier(spec)), Some(preparation)) =
            (Subject::of(&checkpoint.record), preparation_of(&checkpoint.record))
        else {
            return Err(Error::file(&checkpoint.path, "the checkpoint is not from `tilegrad train`"));
        };
        let head = Head::new(&preparation, spec.outputs);
        let backbone: &dyn Backbone = match &spec.network {
            NetworkSpec::Mlp => &Small::Mlp,
            NetworkSpec::Cnn => &Small::Cnn,
            NetworkSpec::ResNet { architecture, .. } => &ResNetBackbone::saved(architecture),
            NetworkSpec::Encoder(_) => return Self::exported_by(&checkpoint, &head, preparation, device),
        };
        let blueprint = Blueprint {
            head: &head,
            shape: &spec.shape,
            preparation: &preparation,
            tuning: &Tuning { freeze: true, ..Tuning::default() },
            weights: None,
        };
        let network = backbone.build(&blueprint, device)?;
        let loaded = network.layers().load_state_dict(checkpoint.kept_weights());
        loaded.map_err(|error| Error::file(&checkpoint.path, error))?;
        Ok(Self { model: Model::Saved { network, spec }, head, preparation, device: device.clone() })
    }

    /// The encoder beside a checkpoint, which holds only the weights that were trained.
    fn exported_by(checkpoint: &Checkpoint, head: &Head, preparation: Preparation, device: &Device) -> Result<Self> {
        let folder = checkpoint.path.with_file_name(".");
        if folder.join(Weights::FILE).exists() {
            let mut repo = Repo::open(&folder.to_string_lossy())?;
            let trained = Self::of_encoder(&mut repo, table_preparation(Some(preparation)), device)?;
            if let Model::Encoder { encoder, .. } = &trained.model
                && is_export_of(encoder, checkpoint.kept_weights(), head)?
            {
                return Ok(trained);
            }
        }
        let steps = STEPS.set_to(checkpoint.record.step);
        let advice = format!("finish it with {RESUME}, or end it here with {RESUME} {steps}");
        Err(Error::file(&checkpoint.path, format_args!("the run was stopped before it wrote its model; {advice}")))
    }

    /// Fetches and loads a classifier or a regressor of texts or images that `transformers` saved.
    pub fn published(repo: &mut Repo, device: &Device) -> Result<Self> {
        Self::of_encoder(repo, None, device)
    }

    /// Whether `path` is for [`published`](Self::published): a model's folder with no run in it, or `OWNER/NAME`.
    pub fn is_published(path: &Path) -> bool {
        if path.exists() {
            path.join(Config::FILE).exists() && !path.join(CHECKPOINT).exists()
        } else {
            path.iter().count() == 2 && !path.parent().is_some_and(Path::exists)
        }
    }

    fn of_encoder(repo: &mut Repo, trained_on: Option<TablePreparation>, device: &Device) -> Result<Self> {
        let preprocessor = Preprocessor::fetch(repo, Outputs::Saved)?;
        let encoder = Box::new(Encoder::load(repo.weights()?, Outputs::Saved, device)?);
        let classes = encoder.classes();
        let (preparation, texts) = match preprocessor {
            Preprocessor::Pictures(config) => {
                (Preparation::Pictures(PicturePreparation::of_processor(&config, classes)?), None)
            }
            Preprocessor::Texts(texts) => {
                (Preparation::Table(TablePreparation::of_texts(trained_on.as_ref(), classes)), Some(texts))
            }
        };
        let head = Head::new(&preparation, classes.len().max(1));
        Ok(Self { model: Model::Encoder { encoder, texts }, head, preparation, device: device.clone() })
    }

    /// How its inputs are made.
    pub fn preparation(&self) -> &Preparation {
        &self.preparation
    }

    /// The names of its classes. A regressor has none.
    pub fn classes(&self) -> &[String] {
        self.head.classes()
    }

    /// Predicts the [`inputs`](Self::inputs) in `paths`.
    pub fn predict(&self, paths: &[impl AsRef<Path>]) -> Result<Vec<Prediction>> {
        let sources = Vec::from_iter(paths.iter().map(|path| DataSource::Path(path.as_ref())));
        self.predict_inputs(&self.inputs(&sources, None, Spelling::default())?, None, |_, _| Ok(()))
    }

    /// The examples that [`PredictionInputs::load`] finds. A model of texts takes the lines of a `.txt` file, or a
    /// table's column `text`: by default the one that it was trained on, or the only one.
    pub fn inputs(&self, sources: &[DataSource], text: Option<&str>, spelling: Spelling) -> Result<PredictionInputs> {
        if let (Model::Encoder { texts: Some(texts), .. }, Preparation::Table(own)) = (&self.model, &self.preparation) {
            let &[source] = sources else {
                let advice = "give one table, or one .txt file with a text on each line";
                return Err(Error::job(format_args!("this model reads texts; {advice}")));
            };
            return data::text_inputs(source, own, text, spelling, texts);
        }
        require!(text.is_none(), "{TEXT} is for a model of texts");
        PredictionInputs::load(sources, &self.preparation, spelling)
    }

    /// Predicts `inputs`, `batch` at a time: by default 32 images or texts, or 128 of another kind. `report` is told
    /// how many have been started and how many there are, and an error from it ends the work.
    pub fn predict_inputs(
        &self,
        inputs: &PredictionInputs,
        batch: Option<usize>,
        mut report: impl FnMut(usize, usize) -> Result<()>,
    ) -> Result<Vec<Prediction>> {
        self.check_shapes(inputs)?;
        let (layers, usual_batch): (&dyn Layer, _) = match (&self.model, &self.preparation) {
            (Model::Encoder { encoder, .. }, _) => (&**encoder, 32),
            (Model::Saved { network, .. }, Preparation::Pictures(_)) => (network.layers(), 32),
            (Model::Saved { network, .. }, _) => (network.layers(), 128),
        };
        // Nothing is read until all is started, so a batch is decoded while the device works on the last.
        let mut summaries = Vec::new();
        let mut started = 0;
        for batch in inputs.examples.batches(batch.unwrap_or(usual_batch), &self.device) {
            let outputs = no_grad(|| batch.and_then(|(inputs, _)| layers.forward(&inputs)))?;
            let summary = self.head.summarise(outputs)?;
            eval([&summary.classes, &summary.values])?;
            started += summary.classes.len();
            report(started, inputs.examples.len())?;
            summaries.push(summary);
        }
        let mut predictions = Vec::new();
        for summary in &summaries {
            for (answer, probability) in self.head.answers(summary)? {
                let name = inputs.names[predictions.len()].clone();
                let is_nan = probability.is_some_and(f32::is_nan) || matches!(answer, Answer::Value(x) if x.is_nan());
                require!(
                    in &inputs.source,
                    !is_nan,
                    "the prediction for example {name} is NaN: the model's weights are damaged, or an input overflows it"
                );
                let truth = inputs.answers[predictions.len()].clone();
                predictions.push(Prediction { name, answer, probability, truth });
            }
        }
        Ok(predictions)
    }

    fn check_shapes(&self, PredictionInputs { examples, source, .. }: &PredictionInputs) -> Result<()> {
        if let Model::Saved { spec: ClassifierSpec { network, shape, .. }, .. } = &self.model {
            let given = examples.shape();
            let is_flattened = *network == NetworkSpec::Mlp && given == [shape.iter().product::<usize>()];
            require!(in source, given == shape || is_flattened, "the examples have shape {given:?}, but the model takes {shape:?}");
        }
        let largest = examples.classes().saturating_sub(1);
        let outputs = self.head.outputs();
        require!(in source, largest < outputs, "a label is {largest}, but the model has {outputs} classes");
        Ok(())
    }
}
