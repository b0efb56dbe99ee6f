//! Finding a data set's arrays in files, and turning them into examples.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::preparation::{ArrayPreparation, whole_labels};
use crate::data::{DataReport, Dataset, Examples, Preparation};
use crate::io::array::Array;
use crate::io::numpy::Npz;
use crate::io::{Parsed, idx};
use crate::{Error, Result};

/// An image's last axis is its channels, as in Keras, if it is no longer than this.
const MAX_CHANNELS: usize = 4;

/// Words that name the input and label arrays of an `.npz` file. An earlier one is preferred.
const INPUT_WORDS: [&str; 9] = ["x", "images", "image", "imgs", "inputs", "input", "features", "data", "samples"];
const LABEL_WORDS: [&str; 6] = ["y", "labels", "label", "targets", "target", "classes"];

impl Dataset {
    /// Reads a folder of IDX files named as MNIST's, gzipped or not, or an `.npz` file with names such as Keras's:
    /// `x_train`, `y_train`, `x_test` and `y_test`.
    ///
    /// Images become `[channels, height, width]`. If the training inputs are integers from 0 to 255, both sets are
    /// divided by 255; other numbers are kept as they are. Labels are whole numbers or one-hot rows.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let mut source = ArrayFiles::open(path.as_ref())?;
        let (train, preparation) = source.examples(Split::Train, None)?;
        let (test, _) = source.examples(Split::Test, Some(&preparation))?;
        let mismatch = if train.shape() != test.shape() {
            format!("the training examples have shape {:?}, but the test examples {:?}", train.shape(), test.shape())
        } else if test.classes() > train.classes() {
            format!("a test label is {}, but the training labels end at {}", test.classes() - 1, train.classes() - 1)
        } else {
            let mut report = DataReport::default();
            report.list("arrays that are not used", source.unused());
            return Ok(Self { preparation: Preparation::Arrays(preparation), report, ..Self::new(train, test) });
        };
        Err(Error::file(path, mismatch))
    }

    /// Reads only the test arrays, prepared as a model's training examples were. The training arrays may be absent.
    pub fn load_test_with(path: impl AsRef<Path>, preparation: &Preparation) -> Result<Examples> {
        let given = match preparation {
            Preparation::Arrays(given) => Some(given),
            Preparation::Unknown => None,
            #[cfg(feature = "hub")]
            _ => return Err(Error::invalid("Dataset::load_test_with", "the preparation is not that of arrays")),
        };
        let (test, _) = ArrayFiles::open(path.as_ref())?.examples(Split::Test, given)?;
        Ok(test)
    }
}

#[derive(Clone, Copy)]
enum Split {
    Train,
    Test,
}

impl Split {
    /// The words for this split in file and array names. An earlier word is preferred.
    fn words(self) -> &'static [&'static str] {
        match self {
            Self::Train => &["train", "training"],
            Self::Test => &["t10k", "test", "testing", "val", "valid", "validation"],
        }
    }
}

enum ArrayFiles<'a> {
    Idx(&'a Path),
    Npz { path: &'a Path, archive: Box<Npz>, unused: Vec<String> },
}

/// Where an array is from: a file, and the array's name if the file is an archive.
struct Origin {
    file: PathBuf,
    name: Option<String>,
}

impl Origin {
    fn error(&self, cause: String) -> Error {
        Error::file(&self.file, self.name.as_ref().map_or(cause.clone(), |name| format!("{name}: {cause}")))
    }
}

impl<'a> ArrayFiles<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Idx(path));
        }
        if path.is_file() && path.file_name().is_some_and(|name| name.to_string_lossy().contains("-ubyte")) {
            return Err(Error::file(path, "this is one IDX file; give the folder that holds the images and labels"));
        }
        let archive = Npz::open(path)?;
        let unused = archive.names.clone();
        Ok(Self::Npz { path, archive: Box::new(archive), unused })
    }

    /// A split's examples, prepared as `given` says, or else as is inferred from their values.
    pub fn examples(&mut self, split: Split, given: Option<&ArrayPreparation>) -> Result<(Examples, ArrayPreparation)> {
        let (inputs, inputs_origin) = self.array(split, "images-idx3-ubyte", &INPUT_WORDS)?;
        let (labels, labels_origin) = self.array(split, "labels-idx1-ubyte", &LABEL_WORDS)?;
        let labels = whole_labels(&labels).map_err(|cause| labels_origin.error(cause))?;
        let labels_name = labels_origin.name.clone().unwrap_or_else(|| labels_origin.file.display().to_string());
        let inputs = channels_first(inputs, labels.len(), &labels_name).map_err(|cause| inputs_origin.error(cause))?;
        let preparation = given.cloned().unwrap_or_else(|| ArrayPreparation::decide(&inputs, &labels));
        let classes = preparation.classes(labels).map_err(|cause| labels_origin.error(cause))?;
        let shape = inputs.shape.clone();
        let examples = preparation.inputs(inputs).and_then(|inputs| Examples::of_numbers(inputs, &shape[1..], classes));
        Ok((examples.map_err(|cause| inputs_origin.error(cause))?, preparation))
    }

    /// The arrays of an archive that have not been asked for.
    pub fn unused(&self) -> &[String] {
        if let Self::Npz { unused, .. } = self { unused } else { &[] }
    }

    fn array(&mut self, split: Split, idx_ending: &str, words: &[&str]) -> Result<(Array<'static>, Origin)> {
        match self {
            Self::Idx(folder) => {
                let path = find_idx(folder, split, idx_ending)?;
                Ok((idx::read(&path)?, Origin { file: path, name: None }))
            }
            Self::Npz { path, archive, unused } => {
                let name = find_array(&archive.names, split, words).map_err(|cause| Error::file(&path, cause))?;
                let array = archive.array(&name).map_err(|cause| Error::file(&path, cause))?;
                unused.retain(|other| *other != name);
                Ok((array, Origin { file: path.to_path_buf(), name: Some(name) }))
            }
        }
    }
}

/// The array that is named by a word for the split and one of `words`, in either order, case and spelling.
fn find_array(names: &[String], split: Split, words: &[&str]) -> Parsed<String> {
    let normalise = |name: &str| name.to_lowercase().replace(['_', '-', '.', ' '], "");
    let usual = format!("{}_{}", words[0], if matches!(split, Split::Train) { "train" } else { "test" });
    if names.contains(&usual) {
        return Ok(usual);
    }
    for part in split.words() {
        let fits = |name: &&String| {
            let name = normalise(name);
            name.strip_prefix(part).or(name.strip_suffix(part)).is_some_and(|rest| words.contains(&rest))
        };
        match names.iter().filter(fits).collect::<Vec<_>>()[..] {
            [] => {}
            [name] => return Ok(name.clone()),
            ref several => return Err(format!("any of {several:?} could be {usual}; give one of them that name")),
        }
    }
    Err(format!("there is no array {usual}, nor one with a name like it, only {names:?}"))
}

/// The file whose name ends as MNIST's does, with any of the separators that copies of it use. It is in `folder`, or
/// where torchvision puts it: in `raw`, under a folder that is named for the data set.
fn find_idx(folder: &Path, split: Split, ending: &str) -> Result<PathBuf> {
    let children = entries(folder).map_err(|error| Error::file(folder, error))?;
    let raw_in = |folder: &Path| entries(&folder.join("raw")).unwrap_or_default();
    let search_order = [children.clone(), raw_in(folder), children.iter().flat_map(|child| raw_in(child)).collect()];
    for (paths, word) in search_order.iter().flat_map(|paths| split.words().iter().map(move |word| (paths, word))) {
        // A file and its gzipped copy are one match, and the plain one sorts first.
        let mut matches = BTreeMap::new();
        for path in paths.iter().filter(|path| path.is_file()) {
            let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            let stem = name.trim_end_matches(".gz").replace(['.', '_'], "-");
            if !name.starts_with('.') && stem.ends_with(&format!("{word}-{ending}")) {
                matches.entry((path.parent(), stem)).or_insert(path);
            }
        }
        match matches.into_values().collect::<Vec<_>>()[..] {
            [] => {}
            [path] => return Ok(path.clone()),
            [first, second, ..] => {
                let first = first.display();
                let second = second.display();
                let cause = format!("both {first} and {second} fit; give a folder that holds one data set");
                return Err(Error::file(folder, cause));
            }
        }
    }
    Err(Error::file(folder.join(format!("{}-{ending}", split.words()[0])), "no such file, nor with .gz"))
}

fn entries(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths: Vec<PathBuf> = fs::read_dir(folder)?.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}

fn channels_first(mut inputs: Array<'static>, labels: usize, labels_name: &str) -> Parsed<Array<'static>> {
    match inputs.shape[..] {
        [] | [0, ..] => return Err("there are no examples".into()),
        [count, ..] if count != labels => {
            return Err(format!("there are {count} examples, but {labels_name} has {labels} labels"));
        }
        [_] => inputs.shape.push(1),
        [_, _, _] => inputs.shape.insert(1, 1),
        [_, _, _, 1..=MAX_CHANNELS] => return inputs.permuted(&[0, 3, 1, 2]),
        _ => {}
    }
    Ok(inputs)
}
