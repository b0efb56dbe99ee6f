//! Using the model of a run.

use std::path::Path;

use super::Subject;
use super::checkpoint::Checkpoint;
use super::classifier::{Classifier, Layers, Network};
#[cfg(feature = "hub")]
use super::encoder::{Front, is_export_of};
use crate::data::{Answer, Preparation, Questions, Spelling};
#[cfg(feature = "hub")]
use crate::data::{PicturePreparation, TablePreparation};
use crate::error::require;
#[cfg(feature = "hub")]
use crate::models::{Encoder, Outputs, Repo, Tokenizer};
use crate::{Device, Error, Result, Tensor, eval, no_grad};

/// The model that a [`Classify`](super::Classify) job has saved, or a published classifier, with its classes' names and
/// its inputs' preparation.
pub struct Trained {
    preparation: Preparation,
    /// What a model that is no encoder takes.
    classifier: Option<Classifier>,
    outputs: usize,
    layers: Layers,
    /// For a model of texts, with the most tokens that it reads.
    #[cfg(feature = "hub")]
    tokenizer: Option<(Box<Tokenizer>, usize)>,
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
        let (Subject::Classifier(classifier), preparation) =
            (checkpoint.record.subject.clone(), checkpoint.record.preparation.clone())
        else {
            return Err(Error::file(&checkpoint.path, "the checkpoint is not from `tilegrad train`"));
        };
        #[cfg(feature = "hub")]
        if let Network::Encoder { .. } = classifier.network {
            let folder = checkpoint.path.with_file_name(".");
            let load = || Self::of_encoder(&mut Repo::open(&folder.to_string_lossy())?, Some(&preparation), device);
            return match folder.join("model.safetensors").exists().then(load).transpose()? {
                Some(own) if matches!(&own.layers, Layers::Encoder(model) if is_export_of(model, &checkpoint)?) => {
                    Ok(own)
                }
                _ => {
                    let advice = format!(
                        "finish it with --resume, or end it here with --resume --steps {}",
                        checkpoint.record.step
                    );
                    Err(Error::file(
                        &checkpoint.path,
                        format_args!("the run was stopped before it wrote its model; {advice}"),
                    ))
                }
            };
        }
        let layers = classifier.build(&preparation, None, device)?;
        layers.all().load_state_dict(&checkpoint.kept()).map_err(|error| Error::file(&checkpoint.path, error))?;
        layers.all().set_training(false);
        Ok(Self {
            outputs: classifier.outputs,
            classifier: Some(classifier),
            #[cfg(feature = "hub")]
            tokenizer: None,
            device: device.clone(),
            preparation,
            layers,
        })
    }

    /// Fetches and loads a classifier or a regressor of texts or pictures that `transformers` saved.
    #[cfg(feature = "hub")]
    pub fn published(repo: &mut Repo, device: &Device) -> Result<Self> {
        Self::of_encoder(repo, None, device)
    }

    /// Whether `path` is for [`published`](Self::published): a model's folder with no run in it, or `OWNER/NAME`.
    #[cfg(feature = "hub")]
    pub fn is_published(path: &Path) -> bool {
        match path.exists() {
            true => path.join("config.json").exists() && !path.join("checkpoint.safetensors").exists(),
            false => path.iter().count() == 2 && !path.parent().is_some_and(Path::exists),
        }
    }

    #[cfg(feature = "hub")]
    fn of_encoder(repo: &mut Repo, trained_with: Option<&Preparation>, device: &Device) -> Result<Self> {
        let front = Front::fetch(repo, Outputs::Its)?;
        let model = Encoder::load(repo.weights()?, Outputs::Its, device)?;
        let table = if let Some(Preparation::Table(table)) = trained_with { Some(table) } else { None };
        let (preparation, tokenizer) = match front {
            Front::Pictures(config) => {
                (Preparation::Pictures(PicturePreparation::of_processor(&config, model.classes())?), None)
            }
            Front::Words(tokenizer, most) => {
                (Preparation::Table(TablePreparation::of_texts(table, model.classes())), Some((tokenizer, most)))
            }
        };
        let outputs = model.classes().len().max(1);
        let layers = Layers::Encoder(Box::new(model));
        Ok(Self { preparation, classifier: None, outputs, layers, tokenizer, device: device.clone() })
    }

    /// How its inputs are made.
    pub fn preparation(&self) -> &Preparation {
        &self.preparation
    }

    /// The name of each output.
    pub fn classes(&self) -> Vec<String> {
        (0..self.outputs).map(|class| self.preparation.class_name(class)).collect()
    }

    /// Answers the examples that [`questions`](Self::questions) finds in `paths`.
    pub fn predict(&self, paths: &[impl AsRef<Path>]) -> Result<Vec<Prediction>> {
        self.answer(&self.questions(paths, None, Spelling::default())?, None, |_, _| Ok(()))
    }

    /// The examples that [`Questions::load`] finds. A model of texts takes the lines of a `.txt` file, or a table's column
    /// `text`: by default the one that it was trained on, or the only one.
    pub fn questions(&self, paths: &[impl AsRef<Path>], text: Option<&str>, spelling: Spelling) -> Result<Questions> {
        #[cfg(feature = "hub")]
        if let (Some((tokenizer, most)), Preparation::Table(own)) = (&self.tokenizer, &self.preparation) {
            require!(
                paths.len() == 1,
                "this model reads texts; give one CSV file, or one .txt file with a text on each line"
            );
            return crate::data::text_questions(paths[0].as_ref(), own, text, spelling, (tokenizer, *most));
        }
        require!(text.is_none(), "--text is for a model of texts");
        Questions::load(paths, &self.preparation, spelling)
    }

    /// Answers examples, `batch` at a time: by default 32 pictures or texts, or 128 of another kind. `report` is told how many have been
    /// started and how many there are, and an error from it ends the work.
    pub fn answer(
        &self,
        questions: &Questions,
        batch: Option<usize>,
        mut report: impl FnMut(usize, usize) -> Result<()>,
    ) -> Result<Vec<Prediction>> {
        let examples = &questions.examples;
        let outputs = self.outputs;
        let source = &questions.source;
        let preparation = &self.preparation;
        let given = examples.shape();
        let largest = examples.classes().saturating_sub(1);
        if let Some(Classifier { network, shape, .. }) = &self.classifier {
            let flattened = *network == Network::Mlp && given == [shape.iter().product::<usize>()];
            require!(in source, given == shape || flattened, "the examples have shape {given:?}, but the model takes {shape:?}");
        }
        require!(in source, largest < outputs, "a label is {largest}, but the model has {outputs} classes");

        let quantity = |output| if let Preparation::Table(table) = preparation { table.quantity(output) } else { None };
        let mut started = 0;
        let start = |batch: Result<(Tensor, Tensor)>| {
            let outputs = no_grad(|| self.layers.all().forward(&batch?.0))?;
            let best =
                [outputs.argmax(-1)?, if quantity(0.0).is_some() { outputs } else { outputs.softmax(-1)? }.max(-1)?];
            started += best[0].len();
            eval(&best).and_then(|()| report(started, examples.len())).map(|()| best)
        };
        let batch = batch.unwrap_or(if matches!(preparation, Preparation::Pictures(_)) || self.classifier.is_none() {
            32
        } else {
            128
        });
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
        let mut name = None;
        let mut sum = 0.0;
        let mut count = 0;
        for Self { answer, truth, .. } in predictions {
            let (kind, term) = match (answer, truth) {
                (Answer::Value(given), Some(Answer::Value(right))) => ("rmse", (given - right).powi(2)),
                (given, Some(right)) => ("accuracy", f64::from(given == right)),
                (_, None) => continue,
            };
            name = Some(kind);
            sum += term;
            count += 1;
        }
        let mean = sum / count as f64;
        name.map(|name| (name, if name == "rmse" { mean.sqrt() } else { mean }, count))
    }
}
