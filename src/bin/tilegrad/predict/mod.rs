//! `tilegrad predict`.

mod confusion;
mod listing;

use std::path::PathBuf;

use anyhow::Result;
use tilegrad::data::{Preparation, Questions};
use tilegrad::train::Trained;

use crate::device_args::DeviceArgs;
use crate::train::SpellingArgs;
use crate::values::at_least_one;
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

pub fn run(args: &Args) -> Result<()> {
    let device = args.device.open()?;
    let trained = Trained::load(&args.checkpoint, &device)?;
    let preparation = &trained.record().preparation;
    let questions = Questions::load(&[&args.data[..], &args.paths].concat(), preparation, args.spelling.into())?;
    questions.notes.iter().for_each(|note| note!("{note}"));
    let predictions = args.device.profiled(&device, || Ok(trained.answer(&questions, args.batch)?))?;
    let subject = match preparation {
        Preparation::Pictures(_) => "file",
        Preparation::Table(_) => "row",
        _ if args.csv => "row",
        _ => return confusion::print(&predictions, &trained.classes(), args.json.then_some(&device)),
    };
    let listing = Listing { subject, predictions };
    match (args.json, args.csv) {
        (true, _) => listing.print_json(&device),
        (_, true) => listing.print_csv(),
        _ => listing.print_table(),
    }
}
