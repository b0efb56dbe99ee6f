//! Refusing a model that does not run.

use super::families::FAMILIES;
use crate::Error;
use crate::io::Config;

/// The end of a refusal, which lists what does run.
pub fn supported_models() -> String {
    let mut names = Vec::new();
    for family in FAMILIES.iter() {
        let own = Some(family.model_type).filter(|name| !name.ends_with("_text"));
        for name in own.into_iter().chain(family.multimodal.map(|whole| whole.model_type)) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
    }
    // The encoders import this module, so their names are written out. A test of theirs checks that none is missing.
    format!(
        "those that run are the language models {}; the text encoders bert, distilbert, roberta and xlm-roberta; and for \
        images vit, dinov2 and timm's ResNets",
        names.join(", ")
    )
}

/// The error for a `config.json` whose architecture does not run as `wanted`, such as "an encoder". It lists those that do.
pub fn unsupported_model(config: &Config, wanted: &str) -> Error {
    let given = ["model_type", "architecture"].iter().find_map(|key| config.entries.get(*key));
    let given = given.map_or("not named".into(), ToString::to_string);
    config.error(format!("the architecture is {given}, which is not supported as {wanted}; {}", supported_models()))
}
