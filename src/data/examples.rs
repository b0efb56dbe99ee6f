//! Inputs with their targets, on the host.

use std::fmt;
use std::sync::Arc;

use flate2::Crc;

use super::length::{GroupLimits, Length, USUAL_BATCH_COST, group_by_length};
use super::split::select;
#[cfg(feature = "hub")]
use super::text_example::TextExample;
use crate::error::with_room;
use crate::io::Parsed;
use crate::{Device, Error, Result, Tensor};

/// Inputs from any source, each with its class, its regression target or its next tokens. A clone shares the data.
///
/// ```
/// # use tilegrad::{Device, data::Examples};
/// let examples = Examples::from_bytes(vec![0, 255, 51, 102], [2], vec![1, 0])?;
/// let (inputs, labels) = examples.batch(&[1], &Device::cpu())?;
/// assert_eq!(inputs.to_vec::<f32>()?, [0.2, 0.4]);
/// assert_eq!(labels.to_vec::<i32>()?, [0]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone)]
pub struct Examples {
    source: Arc<dyn Source>,
    targets: Arc<Targets>,
    shape: Vec<usize>,
    fingerprint: u32,
}

/// Where one kind of example is kept until a batch is wanted.
pub trait Source: Send + Sync {
    fn len(&self) -> usize;

    /// The inputs, and the targets if they follow from the inputs. With a `seed`, images are augmented.
    fn upload(&self, indices: &[usize], seed: Option<u64>, device: &Device) -> Result<(Tensor, Option<Tensor>)>;

    /// How many targets an example adds to the loss.
    fn weight(&self, _index: usize) -> usize {
        1
    }

    /// An example's length, if they are sequences.
    fn length(&self, _index: usize) -> Length {
        Length::ONE
    }

    /// A language model's example. One that is tokenised only now may turn out to be several, or none.
    #[cfg(feature = "hub")]
    fn texts(&self, _index: usize) -> Result<Vec<Arc<TextExample>>> {
        Ok(Vec::new())
    }

    /// About how many tokens of padding cost as much as one more batch does.
    fn batch_cost(&self) -> usize {
        USUAL_BATCH_COST
    }
}

pub enum Targets {
    Classes(Vec<i32>),
    /// Standardised regression targets.
    Values(Vec<f32>),
    /// The source supplies the targets, or there are none.
    None,
}

impl Targets {
    /// The bytes that stand for the targets in a fingerprint.
    pub fn bytes(&self) -> Result<Vec<u8>> {
        match self {
            Self::Values(values) => serde_json::to_vec(values).map_err(Error::job),
            Self::Classes(classes) => serde_json::to_vec(classes).map_err(Error::job),
            Self::None => Ok(Vec::new()),
        }
    }
}

pub enum Numbers {
    /// Divided by `divisor`, the value that becomes 1, on their way to the device.
    Bytes {
        values: Vec<u8>,
        divisor: f32,
    },
    Floats(Vec<f32>),
}

impl Examples {
    /// Examples of `shape`, one after another, whose bytes reach the device as floats from 0 to 1.
    pub fn from_bytes(values: Vec<u8>, shape: impl AsRef<[usize]>, labels: Vec<i32>) -> Result<Self> {
        Self::of_numbers(Numbers::Bytes { values, divisor: 255.0 }, shape.as_ref(), labels)
            .map_err(|cause| Error::invalid("Examples::from_bytes", cause))
    }

    /// Examples of `shape`, one after another. Every value must be finite.
    pub fn from_floats(values: Vec<f32>, shape: impl AsRef<[usize]>, labels: Vec<i32>) -> Result<Self> {
        Self::of_numbers(Numbers::Floats(values), shape.as_ref(), labels)
            .map_err(|cause| Error::invalid("Examples::from_floats", cause))
    }

    pub(super) fn of_numbers(inputs: Numbers, shape: &[usize], labels: Vec<i32>) -> Parsed<Self> {
        let (values, not_finite) = match &inputs {
            Numbers::Bytes { values, .. } => (values.len(), None),
            Numbers::Floats(values) => (values.len(), values.iter().position(|value| !value.is_finite())),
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
        let mut crc = Crc::new();
        crc.update(match &inputs {
            Numbers::Bytes { values, .. } => values,
            Numbers::Floats(values) => bytemuck::cast_slice(values),
        });
        crc.update(bytemuck::cast_slice(&labels));
        let source = Arrays { inputs, shape: shape.to_vec(), len: labels.len() };
        Ok(Self::new(source, Targets::Classes(labels), shape, crc.sum()))
    }

    pub(super) fn new(source: impl Source + 'static, targets: Targets, shape: &[usize], fingerprint: u32) -> Self {
        Self { source: Arc::new(source), targets: Arc::new(targets), shape: shape.to_vec(), fingerprint }
    }

    /// The number of examples.
    pub fn len(&self) -> usize {
        self.source.len()
    }

    /// Whether there are no examples.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The shape of one input.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Each example's class, if they have classes.
    pub fn labels(&self) -> &[i32] {
        if let Targets::Classes(labels) = &*self.targets { labels } else { &[] }
    }

    /// See [`Source::texts`].
    #[cfg(feature = "hub")]
    pub(crate) fn texts(&self, index: usize) -> Result<Vec<Arc<TextExample>>> {
        self.source.texts(index)
    }

    /// One more than the largest label.
    pub fn classes(&self) -> usize {
        self.labels().iter().max().map_or(0, |&largest| largest as usize + 1)
    }

    /// A checksum of the inputs and labels, by which a resumed run can tell that it has the same data.
    pub fn fingerprint(&self) -> u32 {
        self.fingerprint
    }

    /// An example's share in a mean loss: its number of targets.
    pub fn weight(&self, index: usize) -> usize {
        self.source.weight(index)
    }

    /// Splits `indices` into batches of at most `rows` examples and `tokens` tokens, with padding. Examples of similar
    /// length go together, to keep padding low. If all have one length, they keep their order.
    pub fn grouped(&self, indices: &[usize], rows: usize, tokens: usize) -> Vec<Vec<usize>> {
        let length = |index: usize| if index < self.len() { self.source.length(index) } else { Length::ONE };
        group_by_length(indices, length, GroupLimits { rows, tokens, batch_cost: self.source.batch_cost() })
    }

    /// The length of a batch that holds the longest example, if they are sequences.
    pub fn longest(&self) -> usize {
        (0..self.len()).map(|index| self.source.length(index).padded).max().unwrap_or(0)
    }

    /// The index of the longest example.
    pub fn longest_index(&self) -> usize {
        (0..self.len()).max_by_key(|&index| self.source.length(index).unpadded).unwrap_or(0)
    }

    /// The inputs, `[indices.len(), …shape]`, and the targets of the chosen examples: i32 classes or tokens, or f32 values.
    pub fn batch(&self, indices: &[usize], device: &Device) -> Result<(Tensor, Tensor)> {
        self.augmented_batch(indices, None, device)
    }

    /// A [`batch`](Self::batch) to train on. With a `seed`, images are augmented with the random crops that it
    /// determines.
    pub fn augmented_batch(&self, indices: &[usize], seed: Option<u64>, device: &Device) -> Result<(Tensor, Tensor)> {
        if let Some(index) = indices.iter().find(|&&index| index >= self.len()) {
            return Err(Error::invalid("batch", format_args!("index {index} is past the {} examples", self.len())));
        }
        let (inputs, source_targets) = self.source.upload(indices, seed, device)?;
        let targets = match &*self.targets {
            Targets::Classes(all) => Tensor::from_slice(&select(all, indices), [indices.len()], device)?,
            Targets::Values(values) => Tensor::from_slice(&select(values, indices), [indices.len(), 1], device)?,
            Targets::None => source_targets.map_or_else(|| Tensor::zeros([indices.len(), 0], device), Ok)?,
        };
        Ok((inputs, targets))
    }
}

struct Arrays {
    inputs: Numbers,
    shape: Vec<usize>,
    len: usize,
}

impl Source for Arrays {
    fn len(&self) -> usize {
        self.len
    }

    fn upload(&self, indices: &[usize], _: Option<u64>, device: &Device) -> Result<(Tensor, Option<Tensor>)> {
        let width: usize = self.shape.iter().product();
        let mut inputs = with_room(indices.len().saturating_mul(width))?;
        for row in indices.iter().map(|index| index * width..(index + 1) * width) {
            match &self.inputs {
                Numbers::Bytes { values, divisor } => {
                    inputs.extend(values[row].iter().map(|&x| f32::from(x) / divisor))
                }
                Numbers::Floats(values) => inputs.extend_from_slice(&values[row]),
            }
        }
        Ok((Tensor::from_slice(&inputs, [&[indices.len()], &self.shape[..]].concat(), device)?, None))
    }
}

/// A zeroed buffer for a batch of `examples`, each of `width` values.
pub fn zeros(examples: usize, width: usize) -> Result<Vec<f32>> {
    let mut values = with_room(examples.saturating_mul(width))?;
    values.resize(examples * width, 0.0);
    Ok(values)
}

/// Fails unless `bytes` of memory can be allocated. Most libraries abort the process when an allocation fails.
pub fn check_room(bytes: u64) -> Result<()> {
    // An allocation that nothing uses may be optimised away.
    with_room::<u8>(bytes.try_into().unwrap_or(usize::MAX)).map(|room| drop(std::hint::black_box(room)))
}

impl fmt::Debug for Examples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Examples({} of shape {:?})", self.len(), self.shape)
    }
}
