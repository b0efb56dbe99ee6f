//! `tilegrad predict`.

mod listing;
mod wildcards;

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use crate::Device;
use crate::cli::device_args::DeviceArgs;
use crate::cli::downloads;
use crate::cli::listener::{Listener, Nobody, progress};
use crate::cli::train::SpellingArgs;
use crate::cli::values::at_least_one;
use crate::data::{Answer, Preparation};
use crate::train::{Confusion, Prediction, Trained};
use listing::Listing;

/// With more classes, the confusion matrix is left out of the JSON, whose predictions say the same.
const MAX_JSON_CLASSES: usize = 2000;

/// Run a trained model on pictures, a table, texts or test arrays
///
/// For pictures and tables it prints each one's class and probability, or its value. For arrays it prints the accuracy
/// and the confusion matrix.
#[derive(clap::Args)]
pub struct Args {
    /// The --out folder of `tilegrad train`, or the checkpoint file in it
    #[arg(long, value_name = "DIR", required_unless_present = "model", conflicts_with = "model")]
    checkpoint: Option<PathBuf>,
    /// A published classifier of texts or pictures, such as distilbert/distilbert-base-uncased-finetuned-sst-2-english
    #[arg(long, value_name = "NAME[@REVISION]|DIR")]
    model: Option<String>,
    /// The column that a model of texts reads [default: the one that it was trained on, or the only one]
    #[arg(long, value_name = "COLUMN")]
    text: Option<String>,
    /// Pictures and folders of them, a CSV table, a .txt with a text on each line, a folder of IDX files, or an .npz with x_test and y_test.
    /// A path may have * and ? in it
    /// [default: the built-in 8×8 digits]
    #[arg(long, value_name = "PATH", num_args = 1..)]
    data: Vec<PathBuf>,
    /// The same as --data
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Examples in a batch [default: 32 pictures, or else 128]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    batch: Option<usize>,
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

/// Either flag takes a run, and either a published model.
fn load(args: &Args, device: &Device) -> Result<Trained> {
    let path = args.checkpoint.clone().or(args.model.clone().map(Into::into)).unwrap_or_default();
    if Trained::is_published(&path) || (args.model.is_some() && !path.exists()) {
        return Ok(Trained::published(&mut downloads::open(&path.to_string_lossy())?, device)?);
    }
    Ok(Trained::load(path, device)?)
}

fn listing(args: &Args, trained: &Trained, device: &Device, listener: &dyn Listener) -> Result<Listing> {
    let paths = wildcards::expand(args.data.iter().chain(&args.paths))?;
    let questions = trained.questions(&paths, args.text.as_deref(), args.spelling.into())?;
    questions.notes.iter().for_each(|note| note!("{note}"));
    let predictions =
        args.device.profiled(device, || Ok(trained.answer(&questions, args.batch, progress(listener))?))?;
    Ok(Listing {
        subject: if let Preparation::Pictures(_) = trained.preparation() { "file" } else { "row" },
        predictions,
    })
}

pub fn call(args: &Args, listener: &dyn Listener) -> Result<Value> {
    let device = args.device.open()?;
    Ok(listing(args, &load(args, &device)?, &device, listener)?.json(&device))
}

pub fn run(args: &Args) -> Result<()> {
    let device = args.device.open()?;
    let trained = load(args, &device)?;
    let listing = listing(args, &trained, &device, &Nobody)?;
    match trained.preparation() {
        _ if args.csv => listing.print_csv()?,
        Preparation::Pictures(_) | Preparation::Table(_) if args.json => say!("{}", listing.json(&device)),
        Preparation::Pictures(_) | Preparation::Table(_) => listing.print_table()?,
        _ => print_confusion(&listing.predictions, trained.classes(), args.json.then_some(&device))?,
    }
    Ok(())
}

/// For arrays, whose classes are numbers. It prints JSON if there is a device to name in it.
fn print_confusion(predictions: &[Prediction], classes: Vec<String>, json_for: Option<&Device>) -> Result<()> {
    let has_matrix = classes.len() <= MAX_JSON_CLASSES;
    let confusion = Confusion::new(predictions, classes);
    let right = confusion.right();
    let examples = predictions.len();
    let accuracy = right as f64 / examples as f64;
    let Some(device) = json_for else {
        say!("accuracy {accuracy:.4} ({right} of {examples})\n\n{confusion}");
        return Ok(());
    };
    let number = |x: &Prediction| if let Answer::Class(name) = &x.answer { name.parse::<i32>().ok() } else { None };
    let line = json!({
        "accuracy": accuracy, "examples": examples, "confusion": has_matrix.then(|| confusion.matrix()),
        "predictions": Vec::from_iter(predictions.iter().map(number)), "adapter": device.to_string(),
    });
    say!("{line}");
    Ok(())
}
