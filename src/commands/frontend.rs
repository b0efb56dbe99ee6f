//! Who is told of a job as it goes.

use std::io;

use indicatif::HumanBytes;
use serde_json::Value;

use crate::models::Progress;
use crate::printable::printable;
use crate::{Interrupt, Result};

/// The terminal, or Python.
pub trait Frontend {
    /// Shows a remark, which is no part of the result.
    fn note(&self, text: &str);

    /// Shows a line of a run's results.
    fn print(&self, line: &str) -> io::Result<()>;

    /// Shows a progress bar in place of the last, or with `None` takes it away.
    fn progress(&self, bar: Option<Bar>);

    /// Is told just before a run's first step.
    fn training_begins(&self) {}

    /// Takes news of some steps: an object with `step`, `loss` and `examples_per_second`.
    fn stepped(&self, _news: Value) {}

    /// Is asked after each step. Once it says yes, the run is saved and ends.
    fn wants_to_stop(&self) -> bool;
}

/// How far some work has come.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Bar {
    /// What the work is, such as `epoch 1/3`. Another label is another bar.
    pub label: String,
    /// The units that are done.
    pub done: u64,
    /// The units in all, if that is known.
    pub total: Option<u64>,
    /// Whether the units are bytes.
    pub counts_bytes: bool,
    /// The latest figures.
    pub message: String,
}

/// Shows downloads: a note for each file, and a bar.
pub struct Downloads<'a> {
    frontend: &'a dyn Frontend,
    file: Option<String>,
}

impl<'a> Downloads<'a> {
    pub fn new(frontend: &'a dyn Frontend) -> Self {
        Self { frontend, file: None }
    }

    pub fn show(&mut self, model: &str, file: &str, done: u64, total: Option<u64>) {
        if self.file.as_deref() != Some(file) {
            let size = total.map_or(String::new(), |bytes| format!(" ({})", HumanBytes(bytes)));
            self.frontend.note(&format!("downloading {file} of {model}{size}"));
            self.file = Some(file.into());
        }
        let bar = Bar { label: printable(file), done, total, counts_bytes: true, ..Bar::default() };
        self.frontend.progress((Some(done) != total).then_some(bar));
    }
}

/// A function that shows a [`Repo`](crate::models::Repo)'s downloads.
pub fn downloads(frontend: &dyn Frontend) -> impl FnMut(Progress) {
    let mut downloads = Downloads::new(frontend);
    move |progress| downloads.show(progress.model, progress.file, progress.done, progress.total)
}

/// A function that shows how many examples are done of how many, and that fails after an interrupt.
pub fn counter(frontend: &dyn Frontend) -> impl FnMut(usize, usize) -> Result<()> {
    |done, total| {
        let bar = Bar { label: "examples".into(), done: done as u64, total: Some(total as u64), ..Bar::default() };
        frontend.progress((done < total).then_some(bar));
        Interrupt::check()
    }
}
