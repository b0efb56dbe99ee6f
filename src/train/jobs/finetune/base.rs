//! The exact fingerprint of a run's base model, which a resumed run loads again.

use serde_json::Value;

use crate::models::LanguageModel;
use crate::setting::ALLOW_OTHER_BASE;
use crate::train::jobs::subject::BaseSpec;
use crate::{Error, Result};

/// The keys of a config that change no loss, and that saving it may change.
const INCIDENTAL_KEYS: [&str; 9] = [
    "_name_or_path",
    "architectures",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "quantization_config",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

impl BaseSpec {
    /// The weights count only if they `are_read_again`: a checkpoint holds those that are trained, but not a reference model's.
    pub fn of(model: &LanguageModel, are_read_again: bool) -> Result<Self> {
        let mut config = model.config().entries.clone();
        config.retain(|key, value| !value.is_null() && !INCIDENTAL_KEYS.contains(&&**key));
        let weights = model.source_weights().filter(|_| are_read_again);
        Ok(Self { config, checksum: weights.map(|weights| weights.checksum()).transpose()? })
    }

    pub fn check_continues(&self, saved: &Self) -> Result<()> {
        let show = |value: Option<&Value>| value.map_or("absent".into(), Value::to_string);
        for key in saved.config.keys().chain(self.config.keys()) {
            let was = saved.config.get(key);
            let now = self.config.get(key);
            if !was.zip(now).is_some_and(|(was, now)| are_equal(was, now)) {
                return Err(changed(&format!("its {key} was {}, and is now {}", show(was), show(now))));
            }
        }
        if self.checksum != saved.checksum {
            return Err(other_weights());
        }
        Ok(())
    }
}

pub fn other_weights() -> Error {
    changed("its frozen weights have another checksum")
}

fn changed(how: &str) -> Error {
    Error::job(format_args!(
        "cannot resume: the model is not the one that the run began with: {how}; give {ALLOW_OTHER_BASE} to go on all the same"
    ))
}

/// 10000 is 10000.0.
fn are_equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| are_equal(a, b)))
        }
        _ => a == b,
    }
}
