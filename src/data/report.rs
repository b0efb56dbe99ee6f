//! What became of a user's data. All of it is used, or counted and named.

use super::names::some_of;

/// What was decided about some data, and what was left out of it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DataReport {
    /// How many of the examples were truncated.
    pub truncated: usize,
    /// Each reason for skipping examples, with their number.
    pub skipped: Vec<(String, usize)>,
    /// A line for each decision.
    pub notes: Vec<String>,
}

impl DataReport {
    pub(super) fn skip(&mut self, count: usize, reason: impl Into<String>) {
        self.skipped.extend((count > 0).then(|| (reason.into(), count)));
    }

    /// Notes some names, if there are any.
    pub(super) fn list<'a>(&mut self, title: &str, names: impl IntoIterator<Item = &'a String>) {
        let names = some_of(names);
        self.notes.extend((!names.is_empty()).then(|| format!("{title}: {names}")));
    }

    /// All of it, as lines.
    pub(super) fn into_notes(self) -> Vec<String> {
        let skipped = self.skipped.iter().map(|(reason, count)| format!("skipped {count} {reason}"));
        skipped.chain(self.notes).collect()
    }
}
