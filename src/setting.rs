//! The settings that messages name. The library says which setting it means, and the front end decides how that is
//! spelt: the program writes `--lora-alpha 32`, and by default it is a field or keyword, `lora_alpha=32`.
//!
//! ```
//! use tilegrad::setting::{LORA, QUANTIZE};
//!
//! assert_eq!(format!("give {LORA} and {}", QUANTIZE.set_to("q4_k")), r#"give `lora` and `quantize="q4_k"`"#);
//! ```

use std::fmt;
use std::sync::OnceLock;

/// A setting of a job, by the name of its field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setting(&'static str);

/// Writes a setting's name, and its value if one is given.
pub type Speller = fn(name: &str, value: Option<&str>) -> String;

static SPELLER: OnceLock<Speller> = OnceLock::new();

/// Has every message in this process spell settings with `speller`. As with a logger, only the first call counts.
pub fn spell_with(speller: Speller) {
    SPELLER.get_or_init(|| speller);
}

fn spell(name: &str, value: Option<&str>) -> String {
    SPELLER.get().copied().unwrap_or(as_keyword)(name, value)
}

fn as_keyword(name: &str, value: Option<&str>) -> String {
    match value {
        None => format!("`{name}`"),
        Some(number) if number.parse::<f64>().is_ok() => format!("`{name}={number}`"),
        Some(text) => format!("`{name}={text:?}`"),
    }
}

impl Setting {
    /// The name of its field.
    pub fn name(self) -> &'static str {
        self.0
    }

    /// The setting with a value, as the user would give it.
    pub fn set_to(self, value: impl fmt::Display) -> String {
        spell(self.0, Some(&value.to_string()))
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&spell(self.0, None))
    }
}

macro_rules! settings {
    ($($constant:ident = $name:literal,)+) => {
        $(
            #[doc = concat!("`", $name, "`.")]
            pub const $constant: Setting = Setting($name);
        )+
        /// Every setting that a message may name.
        pub const ALL: &[Setting] = &[$($constant),+];
    };
}

settings! {
    ACCUMULATE = "accumulate",
    ADAPTER = "adapter",
    ADAPTER_ONLY = "adapter_only",
    ALLOW_OTHER_BASE = "allow_other_base",
    BATCH = "batch",
    BETA = "beta",
    CATEGORICAL = "categorical",
    CHAT_TEMPLATE = "chat_template",
    CHECKPOINT = "checkpoint",
    CLIP = "clip",
    COLUMNS = "columns",
    CONTEXT = "context",
    COOPERATIVE_MATRICES = "cooperative_matrices",
    DATA = "data",
    DATES = "dates",
    DECIMAL = "decimal",
    DEVICE = "device",
    DRY_RUN = "dry_run",
    DTYPE = "dtype",
    EPOCHS = "epochs",
    EVAL_EVERY = "eval_every",
    EXPERT_LORA = "expert_lora",
    FREEZE = "freeze",
    GENERATE = "generate",
    IGNORE = "ignore",
    IMAGE_SIZE = "image_size",
    KEEP = "keep",
    LORA = "lora",
    LORA_ALPHA = "lora_alpha",
    LORA_DROPOUT = "lora_dropout",
    LORA_TARGETS = "lora_targets",
    LR = "lr",
    MEMORY_BUDGET = "memory_budget",
    MERGE = "merge",
    METHOD = "method",
    MICRO_BATCH = "micro_batch",
    MIRROR = "mirror",
    MODEL = "model",
    MOMENTUM = "momentum",
    NEW_TOKENS = "new_tokens",
    NO_AUGMENT = "no_augment",
    NAME = "name",
    NUMERIC = "numeric",
    OFFLOAD = "offload",
    OPTIMIZER = "optimizer",
    OUT = "out",
    OVERWRITE = "overwrite",
    PATIENCE = "patience",
    POLICY = "policy",
    PRECISION = "precision",
    QUANTIZE = "quantize",
    RECOMPUTE = "recompute",
    RESUME = "resume",
    REWARD = "reward",
    REWARD_COMMAND = "reward_command",
    REWARD_TIMEOUT = "reward_timeout",
    SAMPLES = "samples",
    SAVE_EVERY = "save_every",
    SEED = "seed",
    STEPS = "steps",
    STREAM_LAYERS = "stream_layers",
    SYSTEM = "system",
    TARGET = "target",
    TASK = "task",
    TEMPERATURE = "temperature",
    TEXT = "text",
    TOKENS = "tokens",
    TOP_K = "top_k",
    TOP_P = "top_p",
    TRAIN_EMBEDDINGS = "train_embeddings",
    VALIDATION = "validation",
    WARMUP = "warmup",
    WEIGHT_DECAY = "weight_decay",
}
