//! `tilegrad predict`.

mod confusion;
mod listing;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use tilegrad::data::{Dataset, Examples, Preparation};
use tilegrad::{Device, Tensor, no_grad};

use crate::classifier::{Classifier, Kind};
use crate::device_args::DeviceArgs;
use crate::inputs::table::{Output, Spelling};
use crate::inputs::{Answer, Form, Questions, Recipe, Source, pictures, table};
use crate::training::{Checkpoint, at_least_one};
use listing::Listing;

/// Run a trained model on pictures, a table or test arrays
///
/// For pictures and tables it prints each one's class and probability, or its value. For arrays it prints the accuracy
/// and the confusion matrix.
#[derive(clap::Args)]
pub struct Args {
    /// The --out folder of `tilegrad train`, or the checkpoint file in it
    #[arg(long, value_name = "DIR")]
    checkpoint: PathBuf,
    /// Pictures and folders of them, a CSV table, a folder of IDX files, or an .npz with x_test and y_test
    /// [default: the built-in 8×8 digits]
    #[arg(long, value_name = "PATH", num_args = 1..)]
    data: Vec<PathBuf>,
    /// The same as --data
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Examples in a batch [default: 32 pictures, or else 128]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    batch: Option<usize>,
    #[command(flatten)]
    spelling: Spelling,
    /// Print one line of JSON, which has each example's prediction
    #[arg(long)]
    json: bool,
    /// Print each example's prediction as CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

/// A checkpoint, and what its record says.
struct Trained {
    checkpoint: Checkpoint,
    classifier: Classifier,
    recipe: Option<Recipe>,
}

/// For each example: the place of its largest output, and that class's probability, or else its only output.
type Outputs = Vec<(usize, f32)>;

pub fn run(args: &Args) -> Result<()> {
    let checkpoint = Checkpoint::load(&args.checkpoint)?;
    let name = || checkpoint.path.display().to_string();
    let classifier = Classifier::from_identity(&checkpoint.record.identity).with_context(name)?;
    let recipe = Recipe::stored(&checkpoint.record.recipe).with_context(name)?;
    let (trained, paths) = (Trained { checkpoint, classifier, recipe }, [&args.data[..], &args.paths].concat());
    let forms = paths.iter().map(|path| Form::of(path)).collect::<Result<Vec<_>>>()?;
    let (subject, questions, output) = match (&trained.recipe, &paths[..]) {
        (Some(Recipe::Pictures(recipe)), [_, ..]) if !forms.contains(&Form::Table) => {
            ("file", pictures::questions(&paths, recipe)?, &Output::Classes(recipe.classes.clone()))
        }
        (Some(Recipe::Pictures(_)), _) => bail!("this model was trained on pictures; give some, or folders of them"),
        (Some(Recipe::Table(recipe)), [path]) if forms != [Form::Pictures] => {
            ("row", table::questions(path, recipe, args.spelling)?, &recipe.output)
        }
        (Some(Recipe::Table(_)), _) => bail!("this model was trained on a table; give one CSV file with its columns"),
        (Some(Recipe::Arrays(preparation)), _) => return trained.test(args, &paths, Some(preparation)),
        (None, _) => return trained.test(args, &paths, None),
    };
    let Questions { source, names, answers, notes } = questions;
    notes.iter().for_each(|note| note!("{note}"));
    let device = args.device.open()?;
    let outputs = trained.outputs(args, &*source, &device)?;
    let predict = |&(class, value): &(usize, f32)| match output {
        Output::Classes(names) => (Answer::Class(names[class].clone()), Some(value)),
        Output::Value(scale) => (Answer::Value(scale.restore(value)), None),
    };
    let listing = Listing { subject, names, answers, predictions: outputs.iter().map(predict).collect() };
    match (args.json, args.csv) {
        (true, _) => listing.print_json(&device),
        (_, true) => listing.print_csv(),
        _ => listing.print_table(),
    }
}

impl Trained {
    fn outputs(&self, args: &Args, source: &dyn Source, device: &Device) -> Result<Outputs> {
        let network = self.classifier.build(self.recipe.as_ref(), None, device)?;
        let model = network.layer();
        model.load_state_dict(&self.checkpoint.model()).with_context(|| self.checkpoint.path.display().to_string())?;
        model.set_training(false);
        let gives_value =
            matches!(&self.recipe, Some(Recipe::Table(recipe)) if matches!(recipe.output, Output::Value(_)));
        let start = |indices: &[usize]| -> Result<[Tensor; 2]> {
            let inputs = source.inputs(indices, None, device)?;
            let outputs = no_grad(|| model.forward(&inputs))?;
            let best = [outputs.argmax(-1)?, if gives_value { outputs } else { outputs.softmax(-1)? }.max(-1)?];
            tilegrad::eval(&best)?;
            Ok(best)
        };
        let batch = args.batch.unwrap_or(if matches!(self.recipe, Some(Recipe::Pictures(_))) { 32 } else { 128 });
        args.device.profiled(device, || {
            // Nothing is read until all is started, so a batch is decoded while the device works on the last.
            let indices: Vec<usize> = (0..source.len()).collect();
            let mut outputs = Vec::with_capacity(indices.len());
            for [classes, values] in indices.chunks(batch).map(start).collect::<Result<Vec<_>>>()? {
                let classes = classes.to_vec::<i32>()?.into_iter().map(|class| class as usize);
                outputs.extend(classes.zip(values.to_vec::<f32>()?));
            }
            Ok(outputs)
        })
    }

    /// Measures the model on the test examples of some arrays.
    fn test(&self, args: &Args, paths: &[PathBuf], preparation: Option<&Preparation>) -> Result<()> {
        let examples = self.test_examples(paths, preparation)?;
        let device = args.device.open()?;
        let outputs = self.outputs(args, &examples, &device)?;
        let classes = 0..self.classifier.classes;
        let labels: Vec<i32> = classes.map(|class| preparation.map_or(class as i32, |own| own.label(class))).collect();
        if !args.csv {
            let predictions: Vec<usize> = outputs.iter().map(|&(class, _)| class).collect();
            return confusion::print(examples.labels(), &predictions, &labels, args.json.then_some(&device));
        }
        let answer = |class: usize| Answer::Class(labels[class].to_string());
        let listing = Listing {
            subject: "row",
            names: (1..=examples.len()).map(|row| row.to_string()).collect(),
            answers: examples.labels().iter().map(|&class| Some(answer(class as usize))).collect(),
            predictions: outputs.iter().map(|&(class, probability)| (answer(class), Some(probability))).collect(),
        };
        listing.print_csv()
    }

    fn test_examples(&self, paths: &[PathBuf], preparation: Option<&Preparation>) -> Result<Examples> {
        let (examples, source) = match paths {
            [] => (Dataset::digits().test, "the built-in digits (no --data)".to_owned()),
            [path] if Form::of(path)? == Form::Arrays => {
                let load = |preparation| Dataset::load_test_with(path, preparation);
                (preparation.map_or_else(|| Dataset::load_test(path), load)?, path.display().to_string())
            }
            _ => bail!("this model was trained on arrays; give one .npz file, or a folder that holds IDX files"),
        };
        let Classifier { kind, shape: trained, classes } = &self.classifier;
        let given = examples.shape();
        let flattened = *kind == Kind::Mlp && given == [trained.iter().product::<usize>()];
        ensure!(
            given == trained || flattened,
            "{source}: the examples have shape {given:?}, but the model takes {trained:?}"
        );
        let largest = examples.classes() - 1;
        ensure!(largest < *classes, "{source}: a label is {largest}, but the model has {classes} classes");
        Ok(examples)
    }
}
