//! Brings the record of a checkpoint of format 1 up to date. It described its run in strings.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::folder::WHOLE_MODEL;
use super::{Adapters, Classifier, Network, Subject};
use crate::nn::Lora;

/// `None` if the record is damaged. One of a later format is left as it is.
pub fn migrate(mut record: Value, checkpoint: &Path) -> Option<Value> {
    let Some(identity) = record.as_object_mut()?.remove("identity") else { return Some(record) };
    let identity: BTreeMap<String, String> = serde_json::from_value(identity).ok()?;
    let text = |key: &str| identity.get(key).map(String::as_str).filter(|text| !text.is_empty());
    let count = |key: &str| text(key)?.parse::<usize>().ok();
    let checksum = |key: &str| u32::from_str_radix(text(key)?.rsplit(' ').next()?, 16).ok();

    let mut examples: usize = text("data")?.split(' ').next()?.parse().ok()?;
    let (subject, preparation) = if let Some(context) = count("context") {
        let adapters = checksum("frozen weights").map(|base| Adapters {
            quantize: None,
            rank: count("--lora"),
            alpha: text("--lora-alpha").and_then(|alpha| alpha.parse().ok()),
            targets: text("--lora-targets").iter().flat_map(|names| names.split(',')).map(str::to_owned).collect(),
            start: text("--adapter").map(str::to_owned),
            base,
        });
        let all =
            if text("data")?.contains("tokens") { examples.saturating_sub(1).checked_div(context)? } else { examples };
        examples = all.checked_sub(count("validation")?)?;
        let preparation = json!({ "text": { "context": context, "validation": { "last": count("validation")? } } });
        (Subject::LanguageModel(text("model")?.into(), adapters), preparation)
    } else {
        let network = match text("model")? {
            "mlp" => Network::Mlp,
            "cnn" => Network::Cnn,
            name => {
                Network::ResNet { architecture: name.split(' ').next()?.into(), frozen: name.ends_with("--freeze") }
            }
        };
        let classifier =
            Classifier { network, shape: serde_json::from_str(text("shape")?).ok()?, outputs: count("classes")? };
        let recipe = record.get("recipe").map(|recipe| recipe.get("arrays").unwrap_or(recipe));
        (Subject::Classifier(classifier), recipe.cloned().unwrap_or(json!("unknown")))
    };
    let fingerprint = checksum("data")?;
    record["subject"] = json!(subject);
    record["preparation"] = preparation;
    record["fingerprint"] = json!(fingerprint);
    let has_whole_model = checkpoint.with_file_name(WHOLE_MODEL[0]).exists();
    record["files"] = json!(match &subject {
        Subject::Classifier(Classifier { network: Network::ResNet { .. }, .. }) => WHOLE_MODEL[..2].to_vec(),
        Subject::Classifier(_) => WHOLE_MODEL[..1].to_vec(),
        Subject::LanguageModel(_, Some(_)) if has_whole_model => [&Lora::FILES[..], &WHOLE_MODEL].concat(),
        Subject::LanguageModel(_, Some(_)) => Lora::FILES.to_vec(),
        _ => WHOLE_MODEL.to_vec(),
    });
    record.get_mut("settings")?.as_object_mut()?.insert("keep".into(), json!("last"));
    record["examples"] = json!(examples);
    for epoch in record["history"].as_array_mut()? {
        epoch["score"] = epoch.as_object_mut()?.remove("held_out_accuracy")?;
    }
    Some(record)
}
