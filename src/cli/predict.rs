//! `tilegrad predict`.

use anyhow::Result;
use serde_json::json;

use super::listing;
use super::terminal::Terminal;
use crate::commands::{Data, PredictArgs, Predicted};
use crate::data::{Answer, Preparation};
use crate::train::{Confusion, Prediction};

/// With more classes, the confusion matrix is left out of the JSON, whose predictions say the same.
const MAX_JSON_CLASSES: usize = 2000;

/// Run a trained model on images, a table, texts or test arrays
///
/// For images and tables it prints each one's class and probability, or its value. For arrays it prints the accuracy
/// and the confusion matrix.
#[derive(clap::Args)]
pub struct Args {
    /// The same as --data
    #[arg(value_name = "PATH")]
    paths: Vec<Data>,
    #[command(flatten)]
    settings: PredictArgs,
}

pub fn run(Args { paths, mut settings }: Args) -> Result<()> {
    settings.data.extend(paths);
    let predicted = settings.run(&Terminal::default())?;
    match predicted.trained.preparation() {
        _ if settings.csv => listing::print_csv(&predicted)?,
        Preparation::Pictures(_) | Preparation::Table(_) if settings.json => say!("{}", predicted.describe()),
        Preparation::Pictures(_) | Preparation::Table(_) => listing::print_table(&predicted)?,
        _ => print_confusion(&predicted, settings.json)?,
    }
    Ok(())
}

/// For arrays, whose classes are numbers.
fn print_confusion(Predicted { predictions, trained, device, .. }: &Predicted, json: bool) -> Result<()> {
    let classes = trained.classes();
    let has_matrix = classes.len() <= MAX_JSON_CLASSES;
    let confusion = Confusion::new(predictions, classes);
    let right = confusion.right();
    let examples = predictions.len();
    let accuracy = right as f64 / examples as f64;
    if !json {
        say!("accuracy {accuracy:.4} ({right} of {examples})\n\n{confusion}");
        return Ok(());
    }
    let number = |x: &Prediction| if let Answer::Class(name) = &x.answer { name.parse::<i32>().ok() } else { None };
    let line = json!({
        "accuracy": accuracy, "examples": examples, "confusion": has_matrix.then(|| confusion.matrix()),
        "predictions": Vec::from_iter(predictions.iter().map(number)), "adapter": device.to_string(),
    });
    say!("{line}");
    Ok(())
}
