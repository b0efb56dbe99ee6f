//! Showing downloads: a line for each, and on a terminal a bar.

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::models::{Progress, Repo};

/// The file that is arriving, and its bar.
#[derive(Default)]
pub struct Downloads(Option<(String, ProgressBar)>);

impl Downloads {
    pub fn show(&mut self, name: &str, Progress { file, done, total, .. }: Progress) {
        self.0.take_if(|(current, _)| current != file);
        let (_, bar) = self.0.get_or_insert_with(|| {
            let size = total.map_or(String::new(), |bytes| format!(" ({})", HumanBytes(bytes)));
            note!("downloading {file} of {name}{size}");
            let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left");
            let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_finish(ProgressFinish::AndClear);
            (file.to_owned(), bar.with_style(style.expect("the template is valid")))
        });
        bar.set_position(done);
    }
}

/// A folder or a repository of the hub.
pub fn open(name: &str) -> crate::Result<Repo<'_>> {
    let mut downloads = Downloads::default();
    Ok(Repo::open(name)?.on_progress(move |progress| downloads.show(name, progress)))
}
