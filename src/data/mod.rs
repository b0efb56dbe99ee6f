//! Labelled data sets, which stay on the host and reach the device a batch at a time.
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

mod batches;
mod examples;
mod files;
mod preparation;
mod sequences;

use std::path::Path;

pub use batches::{Batches, permutation};
pub use examples::Examples;
use files::{Source, Split};
pub use preparation::Preparation;
pub use sequences::{pad_sequences, pad_sequences_to};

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
}

impl Dataset {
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
            let inputs = examples::Inputs::Bytes { values: pixels.into_flattened(), white: FULL_INK };
            Examples::new(inputs, &SHAPE, labels).expect("the built-in file is whole")
        };
        Self { train: split(false), test: split(true), preparation: Preparation::of_bytes(FULL_INK) }
    }

    /// Reads a folder of IDX files named as MNIST's, gzipped or not, or an `.npz` file with names such as Keras's:
    /// `x_train`, `y_train`, `x_test` and `y_test`.
    ///
    /// Images become `[channels, height, width]`. If the training inputs are integers from 0 to 255, both sets are
    /// divided by 255; other numbers are kept as they are. Labels are whole numbers or one-hot rows.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let mut source = Source::open(path.as_ref())?;
        let (train, preparation) = source.examples(Split::Train, None)?;
        let (test, _) = source.examples(Split::Test, Some(&preparation))?;
        let mismatch = if train.shape() != test.shape() {
            format!("the training examples have shape {:?}, but the test examples {:?}", train.shape(), test.shape())
        } else if test.classes() > train.classes() {
            format!("a test label is {}, but the training labels end at {}", test.classes() - 1, train.classes() - 1)
        } else {
            return Ok(Self { train, test, preparation });
        };
        Err(Error::file(path, mismatch))
    }

    /// The test examples alone, prepared as a model's training examples were. Those need not be there.
    pub fn load_test_with(path: impl AsRef<Path>, preparation: &Preparation) -> Result<Examples> {
        Ok(Source::open(path.as_ref())?.examples(Split::Test, Some(preparation))?.0)
    }

    /// The test examples alone, prepared as if they were training examples. For a trained model, prefer
    /// [`load_test_with`](Self::load_test_with): here one value past 255 changes the scale of them all.
    pub fn load_test(path: impl AsRef<Path>) -> Result<Examples> {
        Ok(Source::open(path.as_ref())?.examples(Split::Test, None)?.0)
    }

    /// One more than the largest label.
    pub fn classes(&self) -> usize {
        self.train.classes().max(self.test.classes())
    }
}
