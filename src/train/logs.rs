//! What a run logs at every step: `steps.csv`, TensorBoard's events, and any samples.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Metrics, TaskInfo, tensorboard};
use crate::printable::printable;

const STEPS: TextLog = TextLog { name: "steps.csv", start: "step,loss,lr", line_start: "" };
const SAMPLES: TextLog = TextLog { name: "samples.jsonl", start: "{\"step\":", line_start: "{\"step\":" };

/// A file whose lines begin with their step.
struct TextLog {
    name: &'static str,
    /// How a run's own file begins.
    start: &'static str,
    /// What comes before a line's step.
    line_start: &'static str,
}

/// They are not needed to resume, so a file that cannot be written gets a warning, and the run goes on.
pub struct Logs {
    folder: PathBuf,
    /// The step that the run goes on from.
    first_step: usize,
    /// Those of `steps.csv`, after the step.
    columns: Vec<String>,
    validation_prefix: String,
    /// The figures that are yet to be written, by step and by name.
    figures: BTreeMap<usize, BTreeMap<String, f64>>,
    samples: String,
    /// They are opened once there is a step to write.
    files: Option<Files>,
}

struct Files {
    steps: LogFile,
    /// The figures of a row that was cut from `steps`, which the next row keeps.
    unfinished_row: Option<BTreeMap<String, f64>>,
    events: LogFile,
    samples: Option<LogFile>,
}

struct LogFile {
    path: PathBuf,
    /// `None` after a failure.
    file: Option<File>,
}

impl Logs {
    pub fn new(folder: &Path, info: &TaskInfo, first_step: usize) -> Self {
        let figures = info.figures(&Metrics::default()).into_iter().map(|(name, _)| name);
        Self {
            folder: folder.to_owned(),
            first_step,
            columns: ["loss".into(), "lr".into()].into_iter().chain(figures).collect(),
            validation_prefix: info.validation_key(""),
            figures: BTreeMap::new(),
            samples: String::new(),
            files: None,
        }
    }

    pub fn add(&mut self, step: usize, figures: impl IntoIterator<Item = (String, f64)>) {
        self.figures.entry(step).or_default().extend(figures);
    }

    pub fn add_samples(&mut self, step: usize, samples: Vec<Value>) {
        for sample in samples {
            let mut line = json!({ "step": step });
            for (name, value) in sample.as_object().into_iter().flatten() {
                line[name] = value.clone();
            }
            self.samples += &(printable(&line.to_string()) + "\n");
        }
    }

    /// Writes what has been added.
    pub fn flush(&mut self) {
        if self.figures.keys().all(|&step| step == 0) {
            return;
        }
        let mut files = self.files.take().unwrap_or_else(|| self.open());
        let mut rows = String::new();
        let mut events = Vec::new();
        for (step, figures) in std::mem::take(&mut self.figures) {
            let earlier = files.unfinished_row.take().unwrap_or_default();
            let figure = |name: &String| figures.get(name).or(earlier.get(name));
            let cells = self.columns.iter().map(|name| figure(name).map_or(String::new(), f64::to_string));
            rows += &format!("{step},{}\n", Vec::from_iter(cells).join(","));
            events.extend(tensorboard::scalars(step, figures.iter().map(|(name, &figure)| (self.tag(name), figure))));
        }
        files.steps.append(rows.as_bytes());
        files.events.append(&events);
        if !self.samples.is_empty() {
            let samples = files.samples.get_or_insert_with(|| SAMPLES.open(&self.folder, self.first_step));
            samples.append(self.samples.as_bytes());
        }
        self.samples.clear();
        self.files = Some(files);
    }

    /// What `steps.csv` has for `step`.
    fn logged_figures(&self, step: usize) -> BTreeMap<String, f64> {
        let table = fs::read_to_string(self.folder.join(STEPS.name)).unwrap_or_default();
        let start = format!("{step},");
        let row = table.lines().find_map(|line| line.strip_prefix(&start)).unwrap_or_default();
        let cells = self.columns.iter().zip(row.split(','));
        cells.filter_map(|(name, cell)| Some((name.clone(), cell.parse().ok()?))).collect()
    }

    /// Such as `train/loss` and `validation/loss`.
    fn tag(&self, column: &str) -> String {
        match column.strip_prefix(&self.validation_prefix) {
            Some(name) => format!("{}/{name}", self.validation_prefix.trim_end_matches('_')),
            None => format!("train/{column}"),
        }
    }

    fn open(&self) -> Files {
        if self.first_step == 0 {
            self.remove_earlier_run();
        }
        // A run that stopped in a validation resumes with it, and writes that step's row again.
        let rewrites_row = self.first_step > 0 && self.figures.contains_key(&self.first_step);
        let unfinished_row = rewrites_row.then(|| self.logged_figures(self.first_step));
        let last_kept = if rewrites_row { self.first_step - 1 } else { self.first_step };
        let mut steps = STEPS.open(&self.folder, last_kept);
        if steps.file.as_ref().and_then(|file| file.metadata().ok()).is_some_and(|file| file.len() == 0) {
            steps.append(format!("step,{}\n", self.columns.join(",")).as_bytes());
        }
        let path = self.folder.join(tensorboard::file_name(self.first_step));
        let _ = fs::remove_file(&path);
        let mut events = LogFile::new(File::create_new(&path), path);
        events.append(&tensorboard::opening(self.first_step));
        Files { steps, unfinished_row, events, samples: None }
    }

    fn remove_earlier_run(&self) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_a_log = [STEPS, SAMPLES].iter().any(|log| log.name == name && log.is_own(&entry.path()));
            if is_a_log || tensorboard::is_file_name(&name) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

impl TextLog {
    fn is_own(&self, path: &Path) -> bool {
        let mut start = Vec::new();
        let read = File::open(path).and_then(|file| io::Read::read_to_end(&mut io::Read::take(file, 64), &mut start));
        read.is_ok() && !path.is_symlink() && (start.is_empty() || start.starts_with(self.start.as_bytes()))
    }

    /// Opens it to append to, without the lines after `step`, which a killed run will write again.
    fn open(&self, folder: &Path, step: usize) -> LogFile {
        let path = folder.join(self.name);
        let open = || {
            if path.symlink_metadata().is_ok() && !self.is_own(&path) {
                return Err(io::Error::other("it is not a run's to replace"));
            }
            let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
            file.set_len(self.bytes_up_to(step, &file)?)?;
            File::options().append(true).open(&path)
        };
        LogFile::new(open(), path)
    }

    fn bytes_up_to(&self, last_step: usize, file: &File) -> io::Result<u64> {
        let mut reader = BufReader::new(file);
        let mut bytes = 0;
        loop {
            let mut line = Vec::new();
            reader.read_until(b'\n', &mut line)?;
            let text = String::from_utf8_lossy(&line);
            let step = text.trim_start_matches(self.line_start).split(',').next().and_then(|step| step.parse().ok());
            if !line.ends_with(b"\n") || step.is_some_and(|step: usize| step > last_step) {
                return Ok(bytes);
            }
            bytes += line.len() as u64;
        }
    }
}

impl LogFile {
    fn new(opened: io::Result<File>, path: PathBuf) -> Self {
        Self { file: opened.inspect_err(|error| warn(&path, error)).ok(), path }
    }

    fn append(&mut self, bytes: &[u8]) {
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write_all(bytes)) {
            warn(&self.path, &error);
            self.file = None;
        }
    }
}

fn warn(path: &Path, error: &io::Error) {
    log::warn!("{} is not written: {error}", path.display());
}
