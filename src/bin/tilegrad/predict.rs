//! `tilegrad predict`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tilegrad::data::Dataset;
use tilegrad::nn::{Layer, Module};
use tilegrad::no_grad;

use crate::classifier::{Classifier, Kind};
use crate::device_args::DeviceArgs;
use crate::training::{Checkpoint, at_least_one};

/// With more classes, the matrix is too wide to read, and its largest mistakes are listed in its place.
const MAX_MATRIX_CLASSES: usize = 40;
/// With more classes still, the matrix is left out of the JSON, whose predictions say the same.
const MAX_JSON_CLASSES: usize = 2000;
const LISTED_MISTAKES: usize = 20;

/// Run a trained classifier on the test examples, and print its accuracy and confusion matrix
#[derive(clap::Args)]
pub struct Args {
    /// The --out folder of `tilegrad train`, or the checkpoint file in it
    #[arg(long, value_name = "DIR")]
    checkpoint: PathBuf,
    /// A folder of IDX files, or an .npz with x_test and y_test [default: the built-in 8×8 digits]
    #[arg(long, value_name = "DIR|FILE.npz")]
    data: Option<PathBuf>,
    /// Examples in a batch
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = at_least_one)]
    batch: usize,
    /// Print one line of JSON, which also has each example's predicted class
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

/// How many examples have each label and prediction.
type Confusion = BTreeMap<(usize, usize), usize>;

pub fn run(args: &Args) -> Result<()> {
    let checkpoint = Checkpoint::load(&args.checkpoint)?;
    let name = || checkpoint.path.display().to_string();
    let classifier = Classifier::from_identity(&checkpoint.record.identity).with_context(name)?;
    let examples = args.data.as_ref().map_or_else(|| Ok(Dataset::digits().test), Dataset::load_test)?;
    let source = args.data.as_ref().map_or("the built-in digits (no --data)".into(), |path| path.display().to_string());
    let (trained, given, classes) = (&classifier.shape[..], examples.shape(), classifier.classes);
    let flattened = classifier.kind == Kind::Mlp && given == [trained.iter().product::<usize>()];
    ensure!(
        given == trained || flattened,
        "{source}: the examples have shape {given:?}, but the model takes {trained:?}"
    );
    let largest = examples.classes() - 1;
    ensure!(largest < classes, "{source}: a label is {largest}, but the model has {classes} classes");

    let device = args.device.open()?;
    let model = classifier.build(&device)?;
    model.load_state_dict(&checkpoint.model()).with_context(name)?;
    model.set_training(false);
    let predictions = args.device.profiled(&device, || {
        let mut predictions = Vec::with_capacity(examples.len());
        for batch in examples.batches(args.batch, &device) {
            let (inputs, _) = batch?;
            predictions.extend(no_grad(|| model.forward(&inputs)?.argmax(-1))?.to_vec::<i32>()?);
        }
        Ok(predictions)
    })?;

    let mut confusion = Confusion::new();
    for (&label, &prediction) in examples.labels().iter().zip(&predictions) {
        *confusion.entry((label as usize, prediction as usize)).or_default() += 1;
    }
    let right: usize = (0..classes).filter_map(|class| confusion.get(&(class, class))).sum();
    let accuracy = right as f64 / examples.len() as f64;
    if args.json {
        let matrix = (classes <= MAX_JSON_CLASSES).then(|| matrix(&confusion, classes));
        let line = json!({
            "accuracy": accuracy, "examples": examples.len(), "confusion": matrix,
            "predictions": predictions, "adapter": device.to_string(),
        });
        say!("{line}");
        return Ok(());
    }
    say!("accuracy {accuracy:.4} ({right} of {})\n", examples.len());
    if classes <= MAX_MATRIX_CLASSES { print_matrix(&matrix(&confusion, classes)) } else { print_mistakes(&confusion) }
}

fn matrix(confusion: &Confusion, classes: usize) -> Vec<Vec<usize>> {
    let row = |label| (0..classes).map(|class| confusion.get(&(label, class)).copied().unwrap_or(0)).collect();
    (0..classes).map(row).collect()
}

fn print_matrix(matrix: &[Vec<usize>]) -> Result<()> {
    let width = matrix.iter().flatten().fold(matrix.len(), |most, &count| most.max(count)).to_string().len() + 1;
    let cells = |numbers: &[usize]| numbers.iter().map(|number| format!(" {number:>width$}")).collect::<String>();
    say!("confusion matrix: a row for each label, a column for each prediction");
    say!("    {}", cells(&(0..matrix.len()).collect::<Vec<_>>()));
    for (label, row) in matrix.iter().enumerate() {
        say!("{label:>2} │{}", cells(row));
    }
    Ok(())
}

fn print_mistakes(confusion: &Confusion) -> Result<()> {
    let mut mistakes: Vec<_> = confusion.iter().filter(|((label, prediction), _)| label != prediction).collect();
    mistakes.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    say!("the commonest mistakes (--json has every prediction)");
    for ((label, prediction), count) in mistakes.into_iter().take(LISTED_MISTAKES) {
        say!("{count:>7} of class {label} taken for {prediction}");
    }
    Ok(())
}
