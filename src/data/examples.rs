//! Inputs with their labels, on the host.

use std::fmt;
use std::sync::Arc;

use flate2::Crc;

use super::Batches;
use crate::error::with_room;
use crate::io::Parsed;
use crate::{Device, Error, Result, Tensor};

/// Inputs of one shape, each with a class number. A clone shares the data.
///
/// ```
/// # use tilegrad::{Device, data::Examples};
/// let examples = Examples::from_bytes(vec![0, 255, 51, 102], [2], vec![1, 0])?;
/// let (inputs, labels) = examples.batch(&[1], &Device::cpu())?;
/// assert_eq!((inputs.to_vec::<f32>()?, labels.to_vec::<i32>()?), (vec![0.2, 0.4], vec![0]));
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone)]
pub struct Examples {
    inputs: Arc<Inputs>,
    shape: Vec<usize>,
    labels: Arc<Vec<i32>>,
}

pub enum Inputs {
    /// Divided by `white` on their way to the device.
    Bytes {
        values: Vec<u8>,
        white: f32,
    },
    Floats(Vec<f32>),
}

impl Examples {
    /// Examples of `shape`, one after another, whose bytes reach the device as floats from 0 to 1.
    pub fn from_bytes(values: Vec<u8>, shape: impl AsRef<[usize]>, labels: Vec<i32>) -> Result<Self> {
        Self::new(Inputs::Bytes { values, white: 255.0 }, shape.as_ref(), labels)
            .map_err(|cause| Error::invalid("Examples::from_bytes", cause))
    }

    /// Examples of `shape`, one after another. Every value must be finite.
    pub fn from_floats(values: Vec<f32>, shape: impl AsRef<[usize]>, labels: Vec<i32>) -> Result<Self> {
        Self::new(Inputs::Floats(values), shape.as_ref(), labels)
            .map_err(|cause| Error::invalid("Examples::from_floats", cause))
    }

    pub(super) fn new(inputs: Inputs, shape: &[usize], labels: Vec<i32>) -> Parsed<Self> {
        let (values, not_finite) = match &inputs {
            Inputs::Bytes { values, .. } => (values.len(), None),
            Inputs::Floats(values) => (values.len(), values.iter().position(|value| !value.is_finite())),
        };
        let width = crate::layout::count(shape);
        if width == 0 {
            return Err(format!("examples of shape {shape:?} are empty"));
        }
        if width.checked_mul(labels.len()) != Some(values) {
            return Err(format!("{values} values are not {} examples of shape {shape:?}", labels.len()));
        }
        if let Some(index) = not_finite {
            return Err(format!("example {} holds a NaN, an infinity or a number past f32's range", index / width));
        }
        if let Some(index) = labels.iter().position(|&label| label < 0) {
            return Err(format!("label {index} is {}, but classes count from 0", labels[index]));
        }
        Ok(Self { inputs: Arc::new(inputs), shape: shape.to_vec(), labels: labels.into() })
    }

    /// The number of examples.
    pub fn len(&self) -> usize {
        self.labels.len()
    }

    /// Whether there are no examples.
    pub fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }

    /// The shape of one input.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Each example's class.
    pub fn labels(&self) -> &[i32] {
        &self.labels
    }

    /// One more than the largest label.
    pub fn classes(&self) -> usize {
        self.labels.iter().max().map_or(0, |&largest| largest as usize + 1)
    }

    /// A checksum of the inputs and labels, by which a resumed run can tell that it has the same data.
    pub fn fingerprint(&self) -> u32 {
        let mut crc = Crc::new();
        crc.update(match &*self.inputs {
            Inputs::Bytes { values, .. } => values,
            Inputs::Floats(values) => bytemuck::cast_slice(values),
        });
        crc.update(bytemuck::cast_slice(&self.labels));
        crc.sum()
    }

    /// The f32 inputs, `[indices.len(), …shape]`, and the i32 labels of the chosen examples.
    pub fn batch(&self, indices: &[usize], device: &Device) -> Result<(Tensor, Tensor)> {
        if let Some(index) = indices.iter().find(|&&index| index >= self.len()) {
            return Err(Error::invalid("batch", format_args!("index {index} is past the {} examples", self.len())));
        }
        let width: usize = self.shape.iter().product();
        let mut inputs = with_room(indices.len().saturating_mul(width))?;
        for row in indices.iter().map(|index| index * width..(index + 1) * width) {
            match &*self.inputs {
                Inputs::Bytes { values, white } => inputs.extend(values[row].iter().map(|&x| f32::from(x) / white)),
                Inputs::Floats(values) => inputs.extend_from_slice(&values[row]),
            }
        }
        let labels: Vec<i32> = indices.iter().map(|&index| self.labels[index]).collect();
        let inputs = Tensor::from_slice(&inputs, [&[indices.len()], self.shape()].concat(), device)?;
        Ok((inputs, Tensor::from_slice(&labels, [indices.len()], device)?))
    }

    /// Every example once, in order, `size` at a time. The last batch may be short.
    pub fn batches(&self, size: usize, device: &Device) -> Batches {
        Batches::new(self, size, device)
    }
}

impl fmt::Debug for Examples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Examples({} of shape {:?})", self.len(), self.shape)
    }
}
