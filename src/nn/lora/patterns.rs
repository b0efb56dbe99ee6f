//! How `peft` names the adapters of experts, and gives some layers a rank or an alpha of their own.

use serde_json::Value;

use crate::Result;
use crate::io::Config;
use crate::nn::adapter::Site;

/// Each of these layers of experts, by its name and by `peft`'s. That wraps a module once for each of its parameters, so the first is
/// the deepest, as in `experts.base_layer`.
pub fn expert_names<'a>(sites: impl IntoIterator<Item = &'a Site>) -> Vec<[String; 2]> {
    let names = Vec::from_iter(sites.into_iter().filter(|site| site.experts().is_some()).map(|site| &*site.name));
    let mut pairs = Vec::new();
    for siblings in names.chunk_by(|a, b| parent(a) == parent(b)) {
        for (depth, name) in siblings.iter().rev().enumerate() {
            let parts = parent(name).into_iter().chain(std::iter::repeat_n("base_layer", depth));
            pairs.push([(*name).to_owned(), Vec::from_iter(parts).join(".")]);
        }
    }
    pairs
}

fn parent(name: &str) -> Option<&str> {
    name.rsplit_once('.').map(|(parent, _)| parent)
}

/// The `tensor` of an adapter, with its layer's name changed from the first of a pair to the second.
pub fn renamed<'a>(tensor: &str, mut pairs: impl Iterator<Item = [&'a String; 2]>) -> String {
    let Some(start) = tensor.rfind("lora_") else { return tensor.to_owned() };
    let (layer, factor) = tensor.split_at(start);
    match pairs.find(|[from, _]| *from == layer.trim_end_matches('.')) {
        Some([_, to]) => format!("{to}.{factor}").trim_start_matches('.').to_owned(),
        None => tensor.to_owned(),
    }
}

/// Whether `name` ends in `target`, apart from any prefix of a multimodal model.
pub fn is_targeted(name: &str, target: &str) -> bool {
    let target = target.rsplit("language_model.").next().unwrap_or(target);
    name.strip_suffix(target).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

/// The number that the `rank_pattern` or `alpha_pattern` of a config gives `site`, if any.
pub fn own_setting(config: &Config, key: &str, site: &Site) -> Result<Option<f64>> {
    for (pattern, value) in &config.section(key)?.entries {
        let name = pattern.trim_start_matches('^').trim_start_matches(".*\\.").replace("\\.", ".");
        let is_a_name = name.chars().all(|letter| letter.is_alphanumeric() || "._".contains(letter));
        let (Value::Number(number), true) = (value, is_a_name) else {
            return Err(
                config.error(format_args!("{key} has {pattern:?}, and only layers' names with numbers are supported"))
            );
        };
        if is_targeted(&site.name, name.trim_end_matches(".weight")) {
            return Ok(number.as_f64());
        }
    }
    Ok(None)
}
