//! How a file's numbers become inputs and classes. It is fitted to the training set, and applied to all other examples.

use serde::{Deserialize, Serialize};

use crate::DType;
use crate::data::examples::Numbers;
use crate::io::Parsed;
use crate::io::array::{Array, Number, gather};

/// A larger label is an id or a regression target, and would make a vast output layer.
const MAX_LABEL: f64 = 99_999.0;
const LARGEST_BYTE: f64 = 255.0;
/// Integers and floats whose magnitudes differ by more than this factor are in different units.
const MAX_MAGNITUDE_RATIO: f64 = 8.0;

/// How the inputs of an array data set are scaled, and how its labels map to classes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArrayPreparation {
    divisor: f32,
    /// Whether the training inputs were of an integer type.
    integers: bool,
    /// The largest magnitude among the training inputs.
    largest: f64,
    /// Each class's label, in order, if some are negative. Otherwise a label is its class.
    labels: Vec<i32>,
}

impl ArrayPreparation {
    pub(crate) fn of_bytes(largest: f32) -> Self {
        Self { divisor: largest, integers: true, largest: largest.into(), labels: Vec::new() }
    }

    pub(super) fn decide(inputs: &Array, labels: &[i32]) -> Self {
        let scaled = inputs.number.dtype() == DType::I32 && are_bytes(inputs);
        let mut distinct = std::collections::BTreeSet::new();
        if labels.iter().any(|&label| label < 0) {
            distinct.extend(labels);
        }
        Self {
            divisor: if scaled { LARGEST_BYTE as f32 } else { 1.0 },
            integers: !inputs.number.dtype().is_float(),
            largest: largest(inputs),
            labels: distinct.into_iter().collect(),
        }
    }

    /// The label that the files have for `class`.
    pub fn label(&self, class: usize) -> i32 {
        self.labels.get(class).copied().unwrap_or(class as i32)
    }

    pub(super) fn classes(&self, mut labels: Vec<i32>) -> Parsed<Vec<i32>> {
        for (index, label) in labels.iter_mut().enumerate() {
            *label = match self.labels.binary_search(label) {
                Ok(class) => class as i32,
                Err(_) if self.labels.is_empty() && *label >= 0 => *label,
                Err(_) => return Err(format!("label {index} is {label}, which no training example has")),
            };
        }
        Ok(labels)
    }

    pub(super) fn inputs(&self, array: Array) -> Parsed<Numbers> {
        let divisor = self.divisor_for(&array)?;
        Ok(match array.number {
            Number::U8 => Numbers::Bytes { values: array.bytes.into_owned(), divisor },
            _ if are_bytes(&array) => Numbers::Bytes { values: gather(array.values().map(|x| x as u8))?, divisor },
            _ => Numbers::Floats(gather(array.values().map(|x| x as f32 / divisor))?),
        })
    }

    /// The training set's divisor, unless the array's type and range show that it is in other units.
    fn divisor_for(&self, array: &Array) -> Parsed<f32> {
        let training_max = self.largest;
        let scaled = self.divisor > 1.0;
        if scaled && array.number.dtype().is_float() && array.values().any(|x| x.fract() != 0.0) {
            if array.values().all(|x| (0.0..=1.0).contains(&x)) {
                return Ok(1.0);
            }
            if largest(array) * MAX_MAGNITUDE_RATIO < training_max {
                return Err(format!(
                    "these are fractions up to {}, but the training inputs were integers up to {training_max}, \
                     divided by {}; give both the same units",
                    largest(array),
                    self.divisor
                ));
            }
        }
        if !self.integers && are_bytes(array) && largest(array) > training_max * MAX_MAGNITUDE_RATIO {
            return Err(format!(
                "these are integers up to {}, but the training inputs were floats up to {training_max}, as if \
                 divided by 255; give both the same units",
                largest(array)
            ));
        }
        Ok(self.divisor)
    }
}

fn are_bytes(array: &Array) -> bool {
    let in_range = || array.values().all(|x| (0.0..=LARGEST_BYTE).contains(&x));
    array.number == Number::U8 || (!array.number.dtype().is_float() && in_range())
}

fn largest(array: &Array) -> f64 {
    if array.number == Number::U8 {
        return array.bytes.iter().copied().max().unwrap_or(0).into();
    }
    array.values().map(f64::abs).fold(0.0, f64::max)
}

/// Labels from `[n]` or `[n, 1]` whole numbers, or from `[n, classes]` one-hot rows.
pub fn whole_labels(array: &Array) -> Parsed<Vec<i32>> {
    let (count, width) = match array.shape[..] {
        [count] => (count, 1),
        [count, width @ (1..)] => (count, width),
        _ => return Err(format!("labels of shape {:?} are neither class numbers nor one-hot rows", array.shape)),
    };
    let mut labels = gather(std::iter::repeat_n(0, count))?;
    let mut values = array.values();
    for (index, label) in labels.iter_mut().enumerate() {
        let mut nonzero = values.by_ref().take(width).enumerate().filter(|&(_, value)| value != 0.0);
        *label = match (width, nonzero.next(), nonzero.next()) {
            (1, None, _) => 0,
            (1, Some((_, value)), _) if value.fract() == 0.0 && value.abs() <= MAX_LABEL => value as i32,
            (1, Some((_, value)), _) => {
                return Err(format!("label {index} is {value}, not a whole number within {MAX_LABEL} of 0"));
            }
            (_, Some((class, 1.0)), None) => class as i32,
            _ => return Err(format!("the labels have shape {:?}, but row {index} is not one-hot", array.shape)),
        };
    }
    Ok(labels)
}
