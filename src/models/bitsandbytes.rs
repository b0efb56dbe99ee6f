//! Which layers of a checkpoint `bitsandbytes` quantised, as far as its config tells.

use super::multimodal::text_name;
use crate::Result;
use crate::io::Config;

const LM_HEAD: &str = "lm_head";

/// The modules that were left as they were: its `llm_int8_skip_modules`, which applies to 4 bits too.
pub struct SkippedModules(Vec<String>);

impl SkippedModules {
    /// `None` if the checkpoint is not quantised.
    pub fn read(config: &Config) -> Result<Option<Self>> {
        let settings = config.section("quantization_config")?;
        if settings.entries.is_empty() {
            return Ok(None);
        }
        let patterns: Vec<String> = settings.get("llm_int8_skip_modules")?.unwrap_or(vec![LM_HEAD.into()]);
        let in_text_part = |pattern: &String| text_name(&pattern.replace('\\', ""));
        Ok(Some(Self(patterns.iter().filter_map(in_text_part).collect())))
    }

    /// Whether one of them is, or holds, the layer of this `weight`. A pattern is some whole parts of a name, and may have
    /// `.*` between them.
    pub fn contains(&self, weight: &str) -> bool {
        let dotted = format!(".{weight}");
        self.0.iter().any(|pattern| {
            let pattern = format!(".{}.", pattern.trim_end_matches('.'));
            pattern.split(".*").try_fold(&*dotted, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
        })
    }
}
