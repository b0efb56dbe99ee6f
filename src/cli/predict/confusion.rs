//! Which classes a model takes for which.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::json;

use crate::Device;
use crate::data::Answer;
use crate::train::Prediction;

/// With more classes, the matrix is too wide to read, and its largest mistakes are listed in its place.
const MAX_MATRIX_CLASSES: usize = 40;
/// With more classes still, the matrix is left out of the JSON, whose predictions say the same.
const MAX_JSON_CLASSES: usize = 2000;
const LISTED_MISTAKES: usize = 20;

/// How many examples have each class and prediction.
type Confusion = BTreeMap<(usize, usize), usize>;

/// Prints the accuracy and the confusion matrix, as JSON if there is a device to name in it.
/// `labels` are what the files call each class.
pub fn print(predictions: &[Prediction], labels: &[String], json_for: Option<&Device>) -> Result<()> {
    let (mut confusion, classes, examples) = (Confusion::new(), labels.len(), predictions.len());
    let places: BTreeMap<&String, usize> = labels.iter().zip(0..).collect();
    let place = |answer: &Answer| if let Answer::Class(label) = answer { places[label] } else { 0 };
    for Prediction { answer, truth, .. } in predictions {
        *confusion.entry((truth.as_ref().map_or(0, place), place(answer))).or_default() += 1;
    }
    let right: usize = (0..classes).filter_map(|class| confusion.get(&(class, class))).sum();
    let accuracy = right as f64 / examples as f64;
    if let Some(device) = json_for {
        let matrix = (classes <= MAX_JSON_CLASSES).then(|| matrix(&confusion, classes));
        let predictions: Vec<i32> =
            predictions.iter().map(|x| labels[place(&x.answer)].parse()).collect::<Result<_, _>>()?;
        let line = json!({
            "accuracy": accuracy, "examples": examples, "confusion": matrix,
            "predictions": predictions, "adapter": device.to_string(),
        });
        say!("{line}");
        return Ok(());
    }
    say!("accuracy {accuracy:.4} ({right} of {examples})\n");
    match classes <= MAX_MATRIX_CLASSES {
        true => print_matrix(&matrix(&confusion, classes), labels),
        false => print_mistakes(&confusion, labels),
    }
}

fn matrix(confusion: &Confusion, classes: usize) -> Vec<Vec<usize>> {
    let row = |truth| (0..classes).map(|class| confusion.get(&(truth, class)).copied().unwrap_or(0)).collect();
    (0..classes).map(row).collect()
}

fn print_matrix(matrix: &[Vec<usize>], labels: &[String]) -> Result<()> {
    let width = matrix.iter().flatten().fold(matrix.len(), |most, &count| most.max(count)).to_string().len() + 1;
    let cell = |number: &dyn std::fmt::Display| format!(" {number:>width$}");
    say!("confusion matrix: a row for each label, a column for each prediction");
    say!("    {}", labels.iter().map(|label| cell(label)).collect::<String>());
    for (label, row) in labels.iter().zip(matrix) {
        say!("{label:>2} │{}", row.iter().map(|count| cell(count)).collect::<String>());
    }
    Ok(())
}

fn print_mistakes(confusion: &Confusion, labels: &[String]) -> Result<()> {
    let mut mistakes: Vec<_> = confusion.iter().filter(|((truth, prediction), _)| truth != prediction).collect();
    mistakes.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    say!("the commonest mistakes (--json has every prediction)");
    for (&(truth, prediction), count) in mistakes.into_iter().take(LISTED_MISTAKES) {
        say!("{count:>7} of class {} taken for {}", labels[truth], labels[prediction]);
    }
    Ok(())
}
