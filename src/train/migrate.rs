//! Brings the record of an earlier release's checkpoint up to date.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::folder::WHOLE_MODEL;
#[cfg(feature = "hub")]
use crate::models::Tokenization;
use crate::nn::{Lora, Weights};

/// How examples were tokenised before each rule existed.
#[cfg(feature = "hub")]
const EARLIEST_TOKENIZATION: Tokenization = Tokenization {
    starts_gguf_chats_with_bos: false,
    completes_gguf_tokenizers: false,
    reads_named_templates: false,
    fits_template_to_chats: false,
    uses_tokenizer_of_adapters: false,
    starts_pieces_with_bos: false,
    splits_documents: false,
    keeps_number_spelling: false,
    skips_bad_answers: false,
    joins_split_chats: false,
    reads_large_data_lazily: false,
};

/// `None` if the record is damaged.
pub fn migrate(mut record: Value, checkpoint: &Path) -> Option<Value> {
    if let Some(identity) = record.as_object_mut()?.remove("identity") {
        migrate_format1(&mut record, &Identity(serde_json::from_value(identity).ok()?), checkpoint)?;
    }
    // In 0.2, the name of a user's task had a tag.
    if let Some(name) = record.pointer("/subject/other").filter(|name| name.is_string()) {
        record["subject"] = name.clone();
    }
    #[cfg(feature = "hub")]
    if record.pointer("/subject/language_model").is_some()
        && let Some(text) = record.pointer_mut("/preparation/text")
    {
        migrate_tokenization(text)?;
    }
    Some(record)
}

/// A rule that a run has not recorded came after it.
#[cfg(feature = "hub")]
fn migrate_tokenization(preparation: &mut Value) -> Option<()> {
    let recorded = preparation.as_object_mut()?.entry("tokenization").or_insert(json!({})).as_object_mut()?;
    for (rule, earliest) in json!(EARLIEST_TOKENIZATION).as_object()? {
        recorded.entry(rule).or_insert(earliest.clone());
    }
    Some(())
}

/// The strings in which format 1 described its run.
struct Identity(BTreeMap<String, String>);

impl Identity {
    fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str).filter(|text| !text.is_empty())
    }

    fn count(&self, key: &str) -> Option<usize> {
        self.text(key)?.parse().ok()
    }

    fn checksum(&self, key: &str) -> Option<u32> {
        u32::from_str_radix(self.text(key)?.rsplit(' ').next()?, 16).ok()
    }

    /// The examples, or for a text its tokens.
    fn amount_of_data(&self) -> Option<usize> {
        self.text("data")?.split(' ').next()?.parse().ok()
    }
}

fn migrate_format1(record: &mut Value, identity: &Identity, checkpoint: &Path) -> Option<()> {
    match identity.count("context") {
        Some(context) => migrate_finetune(record, identity, context, checkpoint)?,
        None => migrate_classifier(record, identity)?,
    }
    record["fingerprint"] = json!(identity.checksum("data")?);
    record.get_mut("settings")?.as_object_mut()?.insert("keep".into(), json!("last"));
    for epoch in record["history"].as_array_mut()? {
        epoch["score"] = epoch.as_object_mut()?.remove("held_out_accuracy")?;
    }
    Some(())
}

fn migrate_finetune(record: &mut Value, identity: &Identity, context: usize, checkpoint: &Path) -> Option<()> {
    let adapters = identity.checksum("frozen weights").map(|base| {
        json!({
            "rank": identity.count("--lora"),
            "alpha": identity.text("--lora-alpha").and_then(|alpha| alpha.parse::<f64>().ok()),
            "targets": identity.text("--lora-targets").map_or(Vec::new(), |names| names.split(',').collect()),
            "start": identity.text("--adapter"),
            "base": base,
        })
    });
    let mut examples = identity.amount_of_data()?;
    if identity.text("data")?.contains("tokens") {
        examples = examples.saturating_sub(1).checked_div(context)?;
    }
    let validation = identity.count("validation")?;
    let mut files = Vec::new();
    if adapters.is_some() {
        files.extend(Lora::FILES);
    }
    if adapters.is_none() || checkpoint.with_file_name(Weights::FILE).exists() {
        files.extend(WHOLE_MODEL);
    }
    record["subject"] = json!({ "language_model": [identity.text("model")?, adapters] });
    record["preparation"] = json!({ "text": { "context": context, "validation": { "last": validation } } });
    record["examples"] = json!(examples.checked_sub(validation)?);
    record["files"] = json!(files);
    Some(())
}

fn migrate_classifier(record: &mut Value, identity: &Identity) -> Option<()> {
    let mut files = vec![Weights::FILE];
    let network = match identity.text("model")? {
        small @ ("mlp" | "cnn") => json!(small),
        resnet => {
            files.push("config.json");
            json!({ "resnet": { "architecture": resnet.split(' ').next()?, "frozen": resnet.ends_with("--freeze") } })
        }
    };
    let shape: Vec<usize> = serde_json::from_str(identity.text("shape")?).ok()?;
    let preparation = record.get("recipe").map(|recipe| recipe.get("arrays").unwrap_or(recipe));
    record["preparation"] = preparation.cloned().unwrap_or(json!("unknown"));
    record["subject"] =
        json!({ "classifier": { "network": network, "shape": shape, "outputs": identity.count("classes")? } });
    record["examples"] = json!(identity.amount_of_data()?);
    record["files"] = json!(files);
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_of_a_users_task_loses_its_tag() {
        let migrated = migrate(json!({ "subject": { "other": "linear" }, "step": 3 }), Path::new(""));
        assert_eq!(migrated, Some(json!({ "subject": "linear", "step": 3 })));
    }
}
