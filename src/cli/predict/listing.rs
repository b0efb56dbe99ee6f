//! A prediction for each picture or row: as a table to read, as CSV, or as JSON.

use anyhow::Result;
use serde_json::{Value, json};

use crate::Device;
use crate::data::Answer;
use crate::train::Prediction;

pub struct Listing {
    /// What their names are: `file` or `row`.
    pub subject: &'static str,
    pub predictions: Vec<Prediction>,
}

impl Listing {
    /// The header, then a row for each prediction. `text` makes a user's text safe to write.
    fn rows(&self, text: fn(&str) -> String) -> impl Iterator<Item = Vec<String>> {
        let of_classes = self.predictions.iter().any(|prediction| prediction.probability.is_some());
        let header = [&[self.subject][..], if of_classes { &["class", "probability"] } else { &["value"] }].concat();
        let rows = self.predictions.iter().map(move |Prediction { name, answer, probability, .. }| {
            let answer = match answer {
                Answer::Class(class) => text(class),
                // The network has no more digits than an f32.
                Answer::Value(value) => (*value as f32).to_string(),
            };
            [text(name), answer].into_iter().chain(probability.map(|share| format!("{share:.4}"))).collect()
        });
        [header.into_iter().map(str::to_owned).collect()].into_iter().chain(rows)
    }

    fn note_score(&self) {
        if let Some((name, score, count)) = Prediction::score(&self.predictions) {
            note!("{name} {score:.4} on the {count} examples that have an answer");
        }
    }

    pub fn print_table(&self) -> Result<()> {
        let mut widths = [0; 3];
        for row in self.rows(for_terminal) {
            widths.iter_mut().zip(row).for_each(|(width, cell)| *width = cell.chars().count().max(*width));
        }
        for row in self.rows(for_terminal) {
            // A format's width has a limit, and a cell has none.
            let pad = |(cell, width): (&String, usize)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count());
            say!("{}", row.iter().zip(widths).map(pad).collect::<String>().trim_end());
        }
        self.note_score();
        Ok(())
    }

    pub fn print_csv(&self) -> Result<()> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        self.rows(for_spreadsheet).try_for_each(|row| writer.write_record(row))?;
        say!("{}", String::from_utf8(writer.into_inner()?)?.trim_end());
        self.note_score();
        Ok(())
    }

    pub fn json(&self, device: &Device) -> Value {
        let (predictions, probabilities): (Vec<_>, Vec<_>) =
            self.predictions.iter().map(|x| (&x.answer, x.probability)).unzip();
        let mut line =
            json!({ "examples": predictions.len(), "predictions": predictions, "adapter": device.to_string() });
        if probabilities.iter().all(Option::is_some) {
            line["probabilities"] = json!(probabilities);
        }
        if self.subject == "file" {
            line["files"] = self.predictions.iter().map(|prediction| &*prediction.name).collect();
        }
        if let Some((name, score, _)) = Prediction::score(&self.predictions) {
            line[name] = json!(score);
        }
        line
    }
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
