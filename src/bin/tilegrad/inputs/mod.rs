//! What `--data` can name: arrays, folders of pictures, and tables.

pub mod pictures;
pub mod table;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tilegrad::data::{Dataset, Examples, Preparation, permutation};
use tilegrad::{Device, Error, Tensor};

use crate::training::Objective;

/// One example in this many is held out, where the data has no test set.
const HELD_OUT_EVERY: usize = 5;

/// How a run's examples were prepared. Training decides it, the checkpoint keeps it, and `predict` follows it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Recipe {
    Arrays(Preparation),
    Pictures(pictures::Recipe),
    Table(table::Recipe),
}

impl Recipe {
    /// A checkpoint need not have one, if it is of arrays.
    pub fn stored(value: &Value) -> Result<Option<Self>> {
        Option::deserialize(value).context("the checkpoint's record of its inputs cannot be read")
    }
}

/// Examples that reach the device a batch at a time.
pub trait Source {
    fn len(&self) -> usize;

    /// With a `seed`, examples that can be varied are.
    fn inputs(&self, indices: &[usize], seed: Option<u64>, device: &Device) -> Result<Tensor>;
}

impl Source for Examples {
    fn len(&self) -> usize {
        self.len()
    }

    fn inputs(&self, indices: &[usize], _: Option<u64>, device: &Device) -> Result<Tensor> {
        Ok(self.batch(indices, device)?.0)
    }
}

pub enum Targets {
    Classes(Vec<i32>),
    /// Standardised.
    Values(Vec<f32>),
}

impl Targets {
    pub fn batch(&self, indices: &[usize], device: &Device) -> Result<Tensor> {
        Ok(match self {
            Self::Classes(all) => Tensor::from_slice(&chosen(all, indices), [indices.len()], device)?,
            Self::Values(all) => Tensor::from_slice(&chosen(all, indices), [indices.len(), 1], device)?,
        })
    }
}

pub struct Labelled {
    pub source: Box<dyn Source>,
    pub targets: Targets,
}

/// All that `train` needs of its data.
pub struct Data {
    pub train: Labelled,
    pub test: Labelled,
    pub recipe: Recipe,
    /// Of one input.
    pub shape: Vec<usize>,
    pub outputs: usize,
    pub objective: Objective,
    /// By which a resumed run can tell that it has the same examples, prepared in the same way.
    pub checksum: u32,
    /// What was decided or passed over.
    pub notes: Vec<String>,
}

impl From<Dataset> for Data {
    fn from(data: Dataset) -> Self {
        let labelled = |examples: &Examples| Labelled {
            source: Box::new(examples.clone()),
            targets: Targets::Classes(examples.labels().to_vec()),
        };
        Self {
            train: labelled(&data.train),
            test: labelled(&data.test),
            shape: data.train.shape().to_vec(),
            outputs: data.classes(),
            objective: Objective::Classes,
            checksum: data.train.fingerprint(),
            recipe: Recipe::Arrays(data.preparation),
            notes: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Arrays,
    Pictures,
    Table,
}

impl Form {
    pub fn of(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(if holds_idx(path) { Self::Arrays } else { Self::Pictures });
        }
        Ok(match &*extension(path) {
            "csv" | "tsv" | "tab" | "txt" => Self::Table,
            kind @ ("xlsx" | "xls" | "ods" | "numbers" | "parquet") => {
                return Err(Error::file(path, format_args!(".{kind} files are not read; save the table as CSV")).into());
            }
            _ if pictures::has_picture_name(path) => Self::Pictures,
            _ => Self::Arrays,
        })
    }
}

/// Whether there is an IDX file in any of the places that [`Dataset::load`] looks in.
fn holds_idx(folder: &Path) -> bool {
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let nested = entries(folder.into()).map(|child| child.path().join("raw"));
    let mut files = [folder.into(), folder.join("raw")].into_iter().chain(nested).flat_map(entries);
    files.any(|file| file.file_name().to_string_lossy().to_lowercase().trim_end_matches(".gz").ends_with("ubyte"))
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// A name in lower case, with its accents in one form: macOS saves them apart from their letters.
fn folded(name: &str) -> String {
    if name.is_ascii() {
        name.to_lowercase()
    } else {
        tokenizers::NormalizedString::from(name).nfc().get().to_lowercase()
    }
}

fn chosen<T: Clone>(all: &[T], indices: &[usize]) -> Vec<T> {
    indices.iter().map(|&index| all[index].clone()).collect()
}

/// The indices to train on and those to hold out: a fifth of each class, whatever the run's seed.
fn hold_out(classes: &[i32], path: &Path) -> Result<[Vec<usize>; 2]> {
    let mut seen = HashMap::<i32, usize>::new();
    let (test, train): (Vec<_>, _) = permutation(classes.len(), 0).into_iter().partition(|&index| {
        let count = seen.entry(classes[index]).or_default();
        *count += 1;
        *count % HELD_OUT_EVERY == HELD_OUT_EVERY.div_ceil(2)
    });
    ensure!(!test.is_empty(), "{}: {} examples are too few to hold some out", path.display(), classes.len());
    Ok([train, test])
}

/// The first few of `names`, for a message.
fn some_of<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    const SHOWN: usize = 12;
    let names: Vec<_> = names.into_iter().collect();
    let shown: Vec<String> = names.iter().take(SHOWN).map(|name| format!("{name:?}")).collect();
    let more = if names.len() > SHOWN { format!(" and {} more", names.len() - SHOWN) } else { String::new() };
    shown.join(", ") + &more
}

/// Fails unless there is memory for `job`. Most libraries end the process when they find none.
fn check_room(bytes: u64, job: &str) -> Result<()> {
    let mut room = Vec::<u8>::new();
    let found = usize::try_from(bytes).is_ok_and(|bytes| room.try_reserve_exact(bytes).is_ok());
    // An allocation that nothing uses may be optimised away.
    std::hint::black_box(room);
    ensure!(found, "out of memory: {job} needs {bytes} bytes");
    Ok(())
}

/// Room for a batch of `examples`, each of `width` values.
fn zeros(examples: usize, width: usize) -> Result<Vec<f32>> {
    check_room(examples as u64 * width as u64 * size_of::<f32>() as u64, "a batch")?;
    Ok(vec![0.0; examples * width])
}

/// What a model gives for an example, or should.
#[derive(Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Answer {
    Class(String),
    Value(f64),
}

/// Examples to predict.
pub struct Questions {
    pub source: Box<dyn Source>,
    /// A file's path or a row's number, for each.
    pub names: Vec<String>,
    /// Where the data has them.
    pub answers: Vec<Option<Answer>>,
    pub notes: Vec<String>,
}
