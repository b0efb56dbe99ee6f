//! Data sets of arrays, images, tables, texts and chats, which stay on the host and reach the device a batch at a time.
//! Reading arrays from files needs the `data` feature, and reading the others `hub`.
//!
//! ```
//! # use tilegrad::{Device, data::Dataset};
//! let digits = Dataset::digits();
//! let device = Device::cpu();
//! for epoch in 0..2 {
//!     for batch in digits.train.batches(128, &device).shuffled(epoch) {
//!         let (images, labels) = batch?;
//!         assert_eq!(images.shape(), [labels.len(), 1, 8, 8]);
//!     }
//! }
//! # Ok::<(), tilegrad::Error>(())
//! ```

#![cfg_attr(not(feature = "hub"), allow(dead_code, reason = "the shared parts serve every reader"))]

mod arrays;
mod batches;
mod examples;
pub(crate) mod length;
#[cfg(feature = "hub")]
mod readers;
mod report;
mod sequences;
mod split;
#[cfg(feature = "hub")]
mod text_example;

pub use arrays::ArrayPreparation;
pub use batches::Batches;
pub use examples::Examples;
#[cfg(feature = "hub")]
pub use readers::*;
pub use report::DataReport;
pub use sequences::{pad_sequences, pad_sequences_to};
use serde::{Deserialize, Serialize};
pub use split::permutation;
#[cfg(feature = "hub")]
pub use text_example::Question;
#[cfg(feature = "hub")]
pub(crate) use text_example::TextExample;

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
    /// The validation set: the examples to measure the model on.
    pub test: Examples,
    /// What was done to both.
    pub preparation: Preparation,
    /// What was decided about the data, and what was left out.
    pub report: DataReport,
}

/// How a [`Dataset`]'s files became examples. Its training examples decide this, and all others follow. Store it with
/// a model, through `serde`, and give it to `Dataset::load_test_with` or `PredictionInputs::load`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is named for its kind of data")]
pub enum Preparation {
    Unknown,
    #[cfg(feature = "hub")]
    Pictures(PicturePreparation),
    #[cfg(feature = "hub")]
    Table(TablePreparation),
    #[cfg(feature = "hub")]
    Text(TextPreparation),
    #[serde(untagged)]
    Arrays(ArrayPreparation),
}

impl Preparation {
    /// The name that the files have for `class`.
    pub fn class_name(&self, class: usize) -> String {
        let name = match self {
            #[cfg(feature = "hub")]
            Self::Pictures(pictures) => pictures.classes.get(class).cloned(),
            #[cfg(feature = "hub")]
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
        Self { train, test, preparation: Preparation::Unknown, report: DataReport::default() }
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
            let inputs = examples::Numbers::Bytes { values: pixels.into_flattened(), divisor: FULL_INK };
            Examples::of_numbers(inputs, &SHAPE, labels).expect("the built-in file is whole")
        };
        Self {
            preparation: Preparation::Arrays(ArrayPreparation::of_bytes(FULL_INK)),
            ..Self::new(split(false), split(true))
        }
    }

    /// One line that accounts for every example: those read, trained on, validated on, truncated and skipped, and why.
    pub fn summary(&self) -> String {
        let DataReport { truncated, skipped, .. } = &self.report;
        let training = self.train.len();
        let validation = self.test.len();
        let reasons: String = skipped.iter().map(|(reason, count)| format!("; {count} {reason}")).collect();
        let skipped: usize = skipped.iter().map(|(_, count)| count).sum();
        let read = training + validation + skipped;
        format!(
            "examples: {read} read, {training} used, {validation} for validation, {truncated} truncated, \
             {skipped} skipped{reasons}"
        )
    }

    /// The padded length of the longest example, which is 1 unless they are sequences.
    pub fn longest(&self) -> usize {
        self.train.longest().max(self.test.longest())
    }

    /// One more than the largest label.
    pub fn classes(&self) -> usize {
        self.train.classes().max(self.test.classes())
    }
}
