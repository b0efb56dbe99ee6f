//! Which layers of a checkpoint `bitsandbytes` quantised, as far as its config tells.

use regex::Regex;

use crate::Result;
use crate::io::Config;

const KEY: &str = "llm_int8_skip_modules";
const LM_HEAD: &str = "lm_head";

/// The modules that were left as they were: its `llm_int8_skip_modules`, which applies to 4 bits too.
pub struct SkippedModules(Vec<Regex>);

impl SkippedModules {
    /// `None` if the checkpoint is not quantised.
    pub fn read(config: &Config) -> Result<Option<Self>> {
        let settings = config.section("quantization_config")?;
        if settings.entries.is_empty() {
            return Ok(None);
        }
        let patterns: Vec<String> = settings.get(KEY)?.unwrap_or(vec![LM_HEAD.into()]);
        // Versions of `transformers` match whole parts of a module's name, or its ending.
        let compiled = |pattern: &String| {
            let pattern = pattern.trim_end_matches(['.', '\\']);
            let whole = format!(r"(?:^|\.)(?:{pattern})\.|(?:{pattern})\.weight$");
            Regex::new(&whole)
                .map_err(|_| config.error(format_args!("{KEY} has {pattern:?}, which is no regular expression")))
        };
        Ok(Some(Self(patterns.iter().map(compiled).collect::<Result<_>>()?)))
    }

    /// Whether one of them is, or holds, the layer of this `weight`, by its name in a text model or in a multimodal one.
    pub fn contains(&self, weight: &str) -> bool {
        let names = [
            weight.to_owned(),
            weight.replacen("model.", "model.language_model.", 1),
            format!("language_model.{weight}"),
        ];
        self.0.iter().any(|pattern| names.iter().any(|name| pattern.is_match(name)))
    }
}
