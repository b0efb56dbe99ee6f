//! An example's `label`, which in data for KTO says whether its answer is good or bad.

use serde_json::Value;

/// The names that `trl` and LLaMA-Factory give the field.
pub const NAMES: [&str; 2] = ["label", "kto_tag"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Label {
    Good,
    Bad,
    /// It may be a verdict, or a class.
    Number(f64),
    /// Such as a class's name.
    Other,
}

impl Label {
    /// A table's cell has it as a string.
    pub fn of(value: &Value) -> Self {
        let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_lowercase());
        match &*text {
            "true" => Self::Good,
            "false" => Self::Bad,
            _ => text.parse().map_or(Self::Other, Self::Number),
        }
    }

    /// Whether it marks its answer as good or as bad, given that it is a verdict.
    pub fn is_desirable(self) -> Option<bool> {
        match self {
            Self::Good | Self::Number(1.0) => Some(true),
            Self::Bad | Self::Number(0.0 | -1.0) => Some(false),
            _ => None,
        }
    }

    /// The place of the first of `labels` that may mean false, if they are numbers that may all be verdicts.
    pub fn first_ambiguous(labels: &[Option<Self>]) -> Option<usize> {
        let may_be_false = |label: &Option<Self>| matches!(label, Some(Self::Number(0.0 | -1.0)));
        let may_be_verdict =
            |label| may_be_false(label) || matches!(label, None | Some(Self::Good | Self::Bad | Self::Number(1.0)));
        labels.iter().position(may_be_false).filter(|_| labels.iter().all(may_be_verdict))
    }
}
