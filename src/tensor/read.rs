//! Running pending work, and bringing values to the host or to another device.

use super::Tensor;
use super::call::{named, op};
use super::tape::{Rule, no_grad};
use crate::dtype::Element;
use crate::error::gather;
use crate::{Device, Error, Result};

/// Starts the pending work of all `tensors` as one plan for each device, without waiting for it.
///
/// Work that is evaluated together can be fused and can share buffers.
///
/// ```
/// # use tilegrad::{Device, Tensor, eval};
/// # let device = Device::cpu();
/// let x = Tensor::randn([4], &device)?;
/// let sum = x.sum(..)?;
/// let largest = x.max(..)?;
/// eval([&sum, &largest])?;
/// # Ok::<(), tilegrad::Error>(())
/// ```
pub fn eval<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    let mut waiting: Vec<&Tensor> = tensors.into_iter().collect();
    while let Some(device) = waiting.first().map(|tensor| tensor.device()) {
        let here = waiting.iter().filter(|tensor| tensor.device() == device);
        device.evaluate(&here.map(|tensor| &tensor.view().node).collect::<Vec<_>>())?;
        waiting.retain(|tensor| tensor.device() != device);
    }
    Ok(())
}

impl Tensor {
    /// Starts this tensor's pending work without waiting for it. See [`eval`] for several at once.
    pub fn eval(&self) -> Result<()> {
        eval([self])
    }

    /// The elements in row-major order. `T` must be the tensor's dtype or one that it is promoted to.
    ///
    /// This waits for the device, and reports any fault in the work that led to the tensor.
    /// In a browser, where nothing may wait, use [`to_vec_async`](Self::to_vec_async).
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.device().block_on("to_vec", self.to_vec_async())
    }

    /// [`to_vec`](Self::to_vec) as a future.
    pub async fn to_vec_async<T: Element>(&self) -> Result<Vec<T>> {
        self.elements("to_vec").await
    }

    /// The value of a tensor with one element.
    pub fn item<T: Element>(&self) -> Result<T> {
        self.device().block_on("item", self.item_async())
    }

    /// [`item`](Self::item) as a future.
    pub async fn item_async<T: Element>(&self) -> Result<T> {
        if self.len() != 1 {
            return Err(Error::invalid("item", format!("{self:?} does not have exactly one element")));
        }
        Ok(self.elements("item").await?[0])
    }

    /// A copy on `device`, through the host. Gradients flow back to the original.
    #[track_caller]
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        op("to_device", &[self], || {
            if self.device() == device {
                return Ok(self.clone());
            }
            let words = self.device().block_on("to_device", self.words())?;
            Ok(Self::from_words(&words, self.dtype(), self.shape(), device)?.made_by(Rule::Transfer, &[self]))
        })
    }

    async fn elements<T: Element>(&self, op: &'static str) -> Result<Vec<T>> {
        let dtype = self.dtype();
        if T::DTYPE < dtype {
            return Err(Error::invalid(op, format!("{self:?} cannot be read as {}; cast it first", T::DTYPE)));
        }
        let mut words = self.words().await?;
        if dtype.is_float() != T::DTYPE.is_float() {
            words.iter_mut().for_each(|word| *word = T::DTYPE.word(dtype.value(*word)));
        }
        let elements = words.into_iter().map(T::from_word);
        // For 4-byte elements, `collect` reuses the words' allocation.
        if size_of::<T>() == size_of::<u32>() { Ok(elements.collect()) } else { gather(elements) }
    }

    /// The elements of an i32 tensor, if the host has them without asking the device.
    pub fn known_values(&self) -> Option<Vec<i32>> {
        let host = self.view().node.host_copy.as_ref()?;
        let layout = self.layout().merged();
        Some((0..self.len()).map(|at| host[layout.position(at) as usize]).collect())
    }

    /// The elements as words: f32 bits for floats of either width.
    pub(crate) async fn words(&self) -> Result<Vec<u32>> {
        if self.is_empty() {
            return Ok(Vec::new());
        }
        let in_order = self.layout().is_contiguous() && !self.view().node.is_implicit();
        let run = if in_order { self.clone() } else { named("to_vec", &[self], || no_grad(|| self.copy()))? };
        let start = run.layout().offset as usize;
        self.device().read(&run.view().node, start..start + run.len()).await
    }
}
