//! A report on loading a user's data. Whatever is not used is counted and named.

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
        if count > 0 {
            self.skipped.push((reason.into(), count));
        }
    }

    /// Adds a note that lists `names` after `title`, unless there are none.
    pub(super) fn list<'a>(&mut self, title: &str, names: impl IntoIterator<Item = &'a String>) {
        let names = some_of(names);
        if !names.is_empty() {
            self.notes.push(format!("{title}: {names}"));
        }
    }

    /// A line for each reason for skipping examples, followed by the notes.
    pub(super) fn into_notes(self) -> Vec<String> {
        let skipped = self.skipped.iter().map(|(reason, count)| format!("skipped {count} {reason}"));
        skipped.chain(self.notes).collect()
    }
}

/// The first few of `names`, for a message.
pub fn some_of<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    const SHOWN: usize = 12;
    let names: Vec<_> = names.into_iter().collect();
    let shown: Vec<String> = names.iter().take(SHOWN).map(|name| format!("{name:?}")).collect();
    let more = if names.len() > SHOWN { format!(" and {} more", names.len() - SHOWN) } else { String::new() };
    shown.join(", ") + &more
}
