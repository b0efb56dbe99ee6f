//! What became of a user's data. All of it is used, or counted and named.

use super::names::some_of;

/// What was decided about some data, and what was left out of it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Account {
    /// How many of the examples have lost their ends.
    pub cut: usize,
    /// Each reason for leaving examples out, with their number.
    pub passed_over: Vec<(String, usize)>,
    /// A line for each decision.
    pub notes: Vec<String>,
}

impl Account {
    pub(super) fn pass_over(&mut self, count: usize, reason: impl Into<String>) {
        self.passed_over.extend((count > 0).then(|| (reason.into(), count)));
    }

    /// Notes some names, if there are any.
    pub(super) fn list<'a>(&mut self, title: &str, names: impl IntoIterator<Item = &'a String>) {
        let names = some_of(names);
        self.notes.extend((!names.is_empty()).then(|| format!("{title}: {names}")));
    }

    /// All of it, as lines.
    pub(super) fn into_notes(self) -> Vec<String> {
        let passed = self.passed_over.iter().map(|(reason, count)| format!("passed over {count} {reason}"));
        passed.chain(self.notes).collect()
    }
}
