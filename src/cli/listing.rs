//! A prediction for each image or row: as a table to read, or as CSV.

use anyhow::Result;

use super::output::print_data;
use crate::commands::Predicted;
use crate::data::Answer;
use crate::train::Prediction;

/// The header, then a row for each prediction. `escape` makes a user's text safe to write.
fn rows(predicted: &Predicted, escape: fn(&str) -> String) -> impl Iterator<Item = Vec<String>> {
    let mut header = vec![if predicted.are_of_files() { "file" } else { "row" }];
    if predicted.trained.classes().is_empty() {
        header.push("value");
    } else {
        header.extend(["class", "probability"]);
    }
    let rows = predicted.predictions.iter().map(move |Prediction { name, answer, probability, .. }| {
        let answer = match answer {
            Answer::Class(class) => escape(class),
            // The network has no more digits than an f32.
            Answer::Value(value) => (*value as f32).to_string(),
        };
        [escape(name), answer].into_iter().chain(probability.map(|share| format!("{share:.4}"))).collect()
    });
    [header.into_iter().map(str::to_owned).collect()].into_iter().chain(rows)
}

fn note_score(predicted: &Predicted) {
    if let Some(score) = Prediction::score(&predicted.predictions) {
        note!("{} {:.4} on the {} examples that have an answer", score.metric, score.value, score.examples);
    }
}

pub fn print_table(predicted: &Predicted) -> Result<()> {
    let mut widths = [0; 3];
    for row in rows(predicted, for_terminal) {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    for row in rows(predicted, for_terminal) {
        // A format's width has a limit, and a cell has none.
        let pad = |(cell, width): (&String, usize)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count());
        say!("{}", row.iter().zip(widths).map(pad).collect::<String>().trim_end());
    }
    note_score(predicted);
    Ok(())
}

pub fn print_csv(predicted: &Predicted) -> Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in rows(predicted, for_spreadsheet) {
        writer.write_record(row)?;
    }
    print_data(&String::from_utf8(writer.into_inner()?)?)?;
    note_score(predicted);
    Ok(())
}

/// With its control characters spelt out, since a terminal would obey them.
fn for_terminal(text: &str) -> String {
    let show = |letter: char| if letter.is_control() { letter.escape_default().collect() } else { letter.to_string() };
    text.chars().map(show).collect()
}

/// With an apostrophe before what a spreadsheet would take for a formula. A signed number is none.
fn for_spreadsheet(text: &str) -> String {
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula && !text.parse().is_ok_and(f64::is_finite) { format!("'{text}") } else { text.to_owned() }
}
