//! The terminal as a front end. Results go to standard output, and notes and progress bars to standard error.

use std::cell::RefCell;
use std::io;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{output, signals};
use crate::commands::{Bar, Frontend};

#[derive(Default)]
pub struct Terminal {
    /// Whether a signal is to stop a run after its step, and not at once.
    catches_signals: bool,
    bar: RefCell<Option<ProgressBar>>,
}

impl Terminal {
    pub fn for_training(catches_signals: bool) -> Self {
        Self { catches_signals, ..Self::default() }
    }

    fn above_the_bar<R>(&self, write: impl FnOnce() -> R) -> R {
        match &*self.bar.borrow() {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }
}

impl Frontend for Terminal {
    fn note(&self, text: &str) {
        self.above_the_bar(|| note!("{text}"));
    }

    fn print(&self, line: &str) -> io::Result<()> {
        self.above_the_bar(|| output::print_line(line))
    }

    fn progress(&self, bar: Option<Bar>) {
        let mut shown = self.bar.borrow_mut();
        shown.take_if(|shown| bar.as_ref().is_none_or(|bar| bar.label != shown.prefix()));
        if let Some(bar) = bar {
            let shown = shown.get_or_insert_with(|| new_bar(&bar));
            shown.set_position(bar.done);
            shown.set_message(bar.message);
        }
    }

    fn training_begins(&self) {
        if self.catches_signals {
            signals::stop_after_step();
        }
    }

    fn wants_to_stop(&self) -> bool {
        signals::asked_to_stop()
    }
}

fn new_bar(bar: &Bar) -> ProgressBar {
    let template = if bar.counts_bytes {
        "{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left"
    } else {
        "{prefix} {wide_bar} {pos}/{len}  {msg}  {eta} left"
    };
    let shown = bar
        .total
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_prefix(bar.label.clone())
        .with_position(bar.done)
        .with_finish(ProgressFinish::AndClear);
    // What a resumed run or download had done before took no time now.
    shown.reset_eta();
    shown
}

/// Spells a setting as its flag, with a value that can be pasted into a shell.
pub fn as_flag(name: &str, value: Option<&str>) -> String {
    let flag = format!("--{}", name.replace('_', "-"));
    let is_plain = |letter: char| letter.is_alphanumeric() || "-_./:=,".contains(letter);
    match value {
        None => flag,
        Some(value) if value.chars().all(is_plain) => format!("{flag} {value}"),
        Some(value) => format!("{flag} '{}'", value.replace('\'', r"'\''").replace(char::is_control, " ")),
    }
}
