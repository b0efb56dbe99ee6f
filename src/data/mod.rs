//! Data sets of arrays, pictures, tables, texts and chats, which stay on the host and reach the device a batch at a time.
//!
//! ```
//! # use tilegrad::{Device, data::Dataset};
//! let (digits, device) = (Dataset::digits(), Device::cpu());
//! for epoch in 0..2 {
//!     for batch in digits.train.batches(128, &device).shuffled(epoch) {
//!         let (images, labels) = batch?;
//!         assert_eq!(images.shape(), [labels.len(), 1, 8, 8]);
//!     }
//! }
//! # Ok::<(), tilegrad::Error>(())
//! ```

mod account;
mod arrays;
mod batches;
mod examples;
mod names;
mod pictures;
mod questions;
mod sequences;
mod split;
mod table;
mod text;

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use account::Account;
pub use arrays::ArrayPreparation;
use arrays::{ArrayFiles, Split};
pub use batches::Batches;
pub use examples::Examples;
pub(crate) use pictures::load as load_pictures;
pub use pictures::{PictureOptions, PicturePreparation};
pub use questions::{Answer, Questions};
pub use sequences::{pad_sequences, pad_sequences_to};
pub use split::permutation;
pub(crate) use table::load as load_table;
#[cfg(feature = "hub")]
pub(crate) use table::texts::{load as load_texts, questions as text_questions};
pub use table::{DateOrder, Decimal, Goal, Spelling, TableOptions, TablePreparation};
#[cfg(feature = "hub")]
pub use text::Corpus;
#[cfg(feature = "cli")]
pub(crate) use text::messages;
pub use text::{TextPreparation, Validation};

use crate::{Error, Result};

/// Examples to train on, and others of the same shape to test on.
///
/// ```
/// # use tilegrad::{data::Dataset};
/// let digits = Dataset::digits();
/// assert_eq!((digits.train.shape(), digits.classes()), (&[1, 8, 8][..], 10));
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dataset {
    /// The examples to train on.
    pub train: Examples,
    /// The examples to measure accuracy on.
    pub test: Examples,
    /// What was done to both.
    pub preparation: Preparation,
    /// What was decided about the data, and what was left out.
    pub account: Account,
}

/// How a [`Dataset`]'s files became examples. Its training examples decide this, and all others follow. Store it with
/// a model, through `serde`, and give it to [`Dataset::load_test_with`] or [`Questions::load`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is named for its kind of data")]
pub enum Preparation {
    Unknown,
    Pictures(PicturePreparation),
    Table(TablePreparation),
    Text(TextPreparation),
    #[serde(untagged)]
    Arrays(ArrayPreparation),
}

impl Preparation {
    /// The name that the files have for `class`.
    pub fn class_name(&self, class: usize) -> String {
        let name = match self {
            Self::Pictures(pictures) => pictures.classes.get(class).cloned(),
            Self::Table(table) => table.classes().get(class).cloned(),
            Self::Arrays(arrays) => Some(arrays.label(class).to_string()),
            _ => None,
        };
        name.unwrap_or_else(|| class.to_string())
    }
}

impl Dataset {
    /// Examples from any other source.
    pub fn new(train: Examples, test: Examples) -> Self {
        Self { train, test, preparation: Preparation::Unknown, account: Account::default() }
    }

    /// 1,797 handwritten digits of shape `[1, 8, 8]`, built into the crate. Every fifth one is a test example.
    ///
    /// They are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning
    /// Repository, 1998), under CC BY 4.0, in the selection that scikit-learn ships.
    pub fn digits() -> Self {
        const SHAPE: [usize; 3] = [1, 8, 8];
        const FULL_INK: f32 = 16.0;
        // Each row is 64 pixels, then the label.
        let table = crate::io::idx::parse(include_bytes!("digits.idx.gz")).expect("the built-in file is whole");
        let split = |test: bool| {
            let rows = table.bytes.as_chunks::<65>().0.iter().enumerate().filter(|(index, _)| (index % 5 == 4) == test);
            let (pixels, labels): (Vec<_>, _) =
                rows.map(|(_, [pixels @ .., label])| (*pixels, i32::from(*label))).unzip();
            let inputs = examples::Numbers::Bytes { values: pixels.into_flattened(), white: FULL_INK };
            Examples::of_numbers(inputs, &SHAPE, labels).expect("the built-in file is whole")
        };
        Self {
            preparation: Preparation::Arrays(ArrayPreparation::of_bytes(FULL_INK)),
            ..Self::new(split(false), split(true))
        }
    }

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
            let mut account = Account::default();
            account.list("arrays that are not used", source.unused());
            return Ok(Self { preparation: Preparation::Arrays(preparation), account, ..Self::new(train, test) });
        };
        Err(Error::file(path, mismatch))
    }

    /// Reads a folder that holds a folder of pictures for each class. It needs the `pictures` feature.
    pub fn pictures(root: impl AsRef<Path>, options: &PictureOptions) -> Result<Self> {
        load_pictures(root.as_ref(), options, None)
    }

    /// Reads a CSV file. It needs the `tables` feature.
    pub fn table(path: impl AsRef<Path>, options: &TableOptions) -> Result<Self> {
        load_table(path.as_ref(), options, None)
    }

    /// The test examples of some arrays alone, prepared as a model's training examples were. Those need not be there.
    pub fn load_test_with(path: impl AsRef<Path>, preparation: &Preparation) -> Result<Examples> {
        let given = match preparation {
            Preparation::Arrays(given) => Some(given),
            Preparation::Unknown => None,
            _ => return Err(Error::invalid("Dataset::load_test_with", "the preparation is not that of arrays")),
        };
        Ok(ArrayFiles::open(path.as_ref())?.examples(Split::Test, given)?.0)
    }

    /// One line that accounts for every example: those read, used, held out, cut and passed over, with the reasons.
    pub fn summary(&self) -> String {
        let Account { cut, passed_over, .. } = &self.account;
        let used = self.train.len();
        let held_out = self.test.len();
        let passed: usize = passed_over.iter().map(|(_, count)| count).sum();
        let reasons: String = passed_over.iter().map(|(reason, count)| format!("; {count} {reason}")).collect();
        format!(
            "examples: {} read, {used} used, {held_out} held out, {cut} cut, {passed} passed over{reasons}",
            used + held_out + passed
        )
    }

    /// One more than the largest label.
    pub fn classes(&self) -> usize {
        self.train.classes().max(self.test.classes())
    }
}

impl Questions {
    /// Reads pictures and folders of them, one table, or the test arrays of one file or folder. With no `paths`, the
    /// arrays are the built-in digits. `spelling` is for a table.
    pub fn load(paths: &[impl AsRef<Path>], preparation: &Preparation, spelling: Spelling) -> Result<Self> {
        let paths: Vec<PathBuf> = paths.iter().map(|path| path.as_ref().to_owned()).collect();
        let forms = paths.iter().map(|path| Form::of(path)).collect::<Result<Vec<_>>>()?;
        let refused = |advice| Err(Error::job(format_args!("this model was trained on {advice}")));
        let examples = match (preparation, &paths[..]) {
            (Preparation::Pictures(own), [_, ..]) if !forms.contains(&Form::Table) => {
                return pictures::questions(&paths, own);
            }
            (Preparation::Table(own), [path]) if forms != [Form::Pictures] => {
                return table::questions(path, own, spelling);
            }
            (Preparation::Pictures(_), _) => return refused("pictures; give some, or folders of them"),
            (Preparation::Table(_), _) => return refused("a table; give one CSV file with its columns"),
            (_, []) => Dataset::digits().test,
            (_, [path]) if forms == [Form::Arrays] => Dataset::load_test_with(path, preparation)?,
            _ => return refused("arrays; give one .npz file, or a folder that holds IDX files"),
        };
        let answer = |&class: &i32| Some(Answer::Class(preparation.class_name(class as usize)));
        let source = paths.first().map_or("the built-in digits (no --data)".as_ref(), PathBuf::as_path);
        Ok(Self::numbered(source, examples.labels().iter().map(answer).collect(), examples, Vec::new()))
    }
}

/// What a path holds, going by its name, or a folder's by its files' names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Arrays,
    Pictures,
    Table,
}

impl Form {
    pub fn of(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(if holds_idx(path) { Self::Arrays } else { Self::Pictures });
        }
        Ok(match &*names::extension(path) {
            "csv" | "tsv" | "tab" | "txt" => Self::Table,
            kind @ ("xlsx" | "xls" | "ods" | "numbers" | "parquet") => {
                return Err(Error::file(path, format_args!(".{kind} files are not read; save the table as CSV")));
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
