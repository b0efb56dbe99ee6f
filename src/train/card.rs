//! A run's model card, in the form that the Hugging Face hub shows.

use std::io::Write;
use std::path::Path;

use serde_json::json;

use super::{CardInfo, Metrics, Record, TaskInfo};
use crate::{Result, io};

pub const FILE: &str = "README.md";

/// Writes it in `folder`, unless that has a README that no run wrote, or that has been edited since.
pub fn write(folder: &Path, card: &CardInfo, info: &TaskInfo, record: &Record) -> Result<()> {
    let path = folder.join(FILE);
    let is_unedited = |text: String| text.rsplit_once("<!--").is_some_and(|(body, _)| signed(body) == text);
    if path.symlink_metadata().is_ok() && !io::read_text(&path).is_ok_and(is_unedited) {
        log::warn!("no model card is written, since {} is not a run's to replace", path.display());
        return Ok(());
    }
    let text = signed(&[front_matter(card), body(card, info, record)].concat());
    io::write_atomically(io::path_to_write(folder, FILE)?, |file| file.write_all(text.as_bytes()))
}

fn signed(text: &str) -> String {
    let mut checksum = flate2::Crc::new();
    checksum.update(text.as_bytes());
    format!("{text}<!-- Written by tilegrad, which replaces it unless it is edited: {:08x} -->\n", checksum.sum())
}

/// The repository, if `name` is that of a model on the hub.
fn on_the_hub(name: &str) -> Option<&str> {
    name.split(['@', ':']).next().filter(|repository| !Path::new(name).exists() && !repository.contains('\\'))
}

/// JSON is YAML too, and keeps any text a string.
fn front_matter(card: &CardInfo) -> String {
    let tags = Vec::from_iter(["tilegrad"].into_iter().chain(card.tags.iter().map(String::as_str)));
    let base_model = card.base_model.as_deref().and_then(on_the_hub);
    let entries = [("base_model", json!(base_model)), ("library_name", json!(card.library)), ("tags", json!(tags))];
    let lines = entries.iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| format!("{key}: {value}\n"));
    format!("---\n{}---\n\n", String::from_iter(lines))
}

fn body(card: &CardInfo, info: &TaskInfo, record: &Record) -> String {
    let mut text = match card.base_model.as_deref() {
        Some(name) if on_the_hub(name).is_some() => format!("# A fine-tune of {}\n", as_code(name)),
        Some(path) => {
            let end = Path::new(path).file_name().unwrap_or_default();
            format!("# A fine-tune of {}\n", as_code(&end.to_string_lossy()))
        }
        None => "# A trained model\n".into(),
    };
    text += &format!("\nIt was trained with tilegrad on {} examples, for {} steps.", record.examples, record.step);
    let latest = record.latest.as_ref().or(record.history.last()).filter(|latest| latest.step == record.step);
    let kept = record.kept.as_ref().or(latest);
    if let Some(kept) = kept.filter(|kept| kept.step != record.step) {
        text += &format!(" These are the weights of step {}, which did best.", kept.step);
    }
    if let Some(kept) = kept {
        text += &format!("\n\n## Scores\n\n{}", scores(info, record.before.as_ref(), kept));
    }
    text += "\n## Settings\n\n| Setting | Value |\n|---|---|\n";
    let shared = json!(record.settings);
    let all = card.settings.iter().chain(shared.as_object().into_iter().flatten());
    for (name, value) in all.filter(|(_, value)| !value.is_null()) {
        text += &format!("| {name} | {} |\n", as_code(value.to_string().trim_matches('"')));
    }
    text + "\n"
}

fn scores(info: &TaskInfo, before: Option<&Metrics>, after: &Metrics) -> String {
    let earlier = before.map(|before| info.validation_figures(before)).unwrap_or_default();
    let mut table = format!("| Figure | Before | After |\n|---|--:|--:|\n| training loss | | {:.4} |\n", after.loss);
    for (name, figure) in info.figures(after).into_iter().filter_map(|(name, figure)| Some((name, figure?))) {
        let before = earlier.iter().find(|(other, _)| *other == name).map(|(_, figure)| format!(" {figure:.4}"));
        let label = name.replace('_', " ") + &info.unit_of(&name);
        table += &format!("| {label} |{} | {figure:.4} |\n", before.unwrap_or_default());
    }
    table
}

/// A user's text as a code span, which it cannot end, and nor can it end a table's cell.
fn as_code(text: &str) -> String {
    format!("`{}`", text.replace(|letter: char| letter == '`' || letter == '|' || letter.is_control(), " "))
}
