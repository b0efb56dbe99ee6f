//! Finding a data set's arrays in files, and making examples of them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::examples::{Examples, Inputs};
use crate::io::array::{Array, Number};
use crate::io::numpy::Npz;
use crate::io::{Parsed, idx};
use crate::{DType, Error, Result};

/// A larger label is an id or a regression target, and would make a vast output layer.
const MAX_LABEL: f64 = 99_999.0;
/// An image's last axis is its channels, as in Keras, if it is no longer than this.
const MAX_CHANNELS: usize = 4;

#[derive(Clone, Copy)]
pub enum Split {
    Train,
    Test,
}

pub enum Source<'a> {
    Idx(&'a Path),
    Npz(&'a Path, Box<Npz>),
}

impl<'a> Source<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Idx(path));
        }
        if path.is_file() && path.file_name().is_some_and(|name| name.to_string_lossy().contains("-ubyte")) {
            return Err(Error::file(path, "this is one IDX file; give the folder that holds the images and labels"));
        }
        Ok(Self::Npz(path, Box::new(Npz::open(path)?)))
    }

    pub fn examples(&mut self, split: Split) -> Result<Examples> {
        let (prefixes, [x, y]) = match split {
            Split::Train => (&["train"][..], ["x_train", "y_train"]),
            Split::Test => (&["t10k", "test"][..], ["x_test", "y_test"]),
        };
        match self {
            Self::Idx(folder) => {
                let images = find_idx(folder, prefixes, "images-idx3-ubyte")?;
                let labels = find_idx(folder, prefixes, "labels-idx1-ubyte")?;
                let classes = class_numbers(&idx::read(&labels)?).map_err(|cause| Error::file(&labels, cause))?;
                let labels = labels.display().to_string();
                examples(idx::read(&images)?, classes, &labels).map_err(|cause| Error::file(&images, cause))
            }
            Self::Npz(path, archive) => {
                let mut read = || {
                    let (inputs, labels) = (archive.array(x)?, archive.array(y)?);
                    let classes = class_numbers(&labels).map_err(|cause| format!("{y}: {cause}"))?;
                    examples(inputs, classes, y).map_err(|cause| format!("{x}: {cause}"))
                };
                read().map_err(|cause: String| Error::file(path, cause))
            }
        }
    }
}

/// The file whose name ends as MNIST's does, with any of the separators that copies of it use.
fn find_idx(folder: &Path, prefixes: &[&str], content: &str) -> Result<PathBuf> {
    let entries = fs::read_dir(folder).map_err(|error| Error::file(folder, error))?;
    let mut paths: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    paths.sort();
    // A file and its gzipped twin are one match, and the plain one sorts first.
    let mut matches = BTreeMap::new();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let stem = name.trim_end_matches(".gz").replace(['.', '_'], "-");
        if !name.starts_with('.') && prefixes.iter().any(|prefix| stem.ends_with(&format!("{prefix}-{content}"))) {
            matches.entry(stem).or_insert(path);
        }
    }
    let mut found = matches.into_values();
    match (found.next(), found.next()) {
        (Some(path), None) => Ok(path),
        (Some(first), Some(second)) => {
            let (first, second) = (first.display(), second.display());
            Err(Error::file(folder, format_args!("both {first} and {second} fit; keep one data set in a folder")))
        }
        (None, _) => Err(Error::file(folder.join(format!("{}-{content}", prefixes[0])), "no such file, nor with .gz")),
    }
}

/// Labels from `[n]` or `[n, 1]` whole numbers, or from `[n, classes]` one-hot rows.
fn class_numbers(labels: &Array) -> Parsed<Vec<i32>> {
    let values: Vec<f64> = labels.values().collect();
    match labels.shape[..] {
        [_] | [_, 1] => {
            let number =
                |(index, &value): (usize, &f64)| match value.fract() == 0.0 && (0.0..=MAX_LABEL).contains(&value) {
                    true => Ok(value as i32),
                    false => Err(format!("label {index} is {value}, not a class number from 0 to {MAX_LABEL}")),
                };
            values.iter().enumerate().map(number).collect()
        }
        [_, classes @ (2..)] => {
            let number = |(index, row): (usize, &[f64])| match row.iter().position(|&value| value == 1.0) {
                Some(class) if row.iter().filter(|&&value| value != 0.0).count() == 1 => Ok(class as i32),
                _ => Err(format!("the labels have shape {:?}, but row {index} is not one-hot", labels.shape)),
            };
            values.chunks(classes).enumerate().map(number).collect()
        }
        _ => Err(format!("labels of shape {:?} are neither class numbers nor one-hot rows", labels.shape)),
    }
}

fn examples(mut inputs: Array, labels: Vec<i32>, labels_name: &str) -> Parsed<Examples> {
    match inputs.shape[..] {
        [] | [0, ..] => return Err("there are no examples".into()),
        [count, ..] if count != labels.len() => {
            return Err(format!("there are {count} examples, but {labels_name} has {} labels", labels.len()));
        }
        [_] => inputs.shape.push(1),
        [_, _, _] => inputs.shape.insert(1, 1),
        [_, _, _, 1..=MAX_CHANNELS] => inputs = inputs.permuted(&[0, 3, 1, 2]),
        _ => {}
    }
    let shape = inputs.shape[1..].to_vec();
    let inputs = match inputs.number.dtype() {
        _ if inputs.number == Number::U8 => Inputs::Bytes { values: inputs.bytes.into_owned(), white: 255.0 },
        DType::Bool => Inputs::Bytes { values: inputs.values().map(|x| x as u8).collect(), white: 1.0 },
        DType::I32 if inputs.values().all(|x| (0.0..=255.0).contains(&x)) => {
            Inputs::Bytes { values: inputs.values().map(|x| x as u8).collect(), white: 255.0 }
        }
        _ => Inputs::Floats(inputs.values().map(|x| x as f32).collect()),
    };
    Examples::new(inputs, &shape, labels)
}
