//! Values offloaded to host RAM, which are uploaded to the device when they are used.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use super::Tensor;
use crate::backend::Upload;
use crate::graph::{Node, View};
use crate::layout::{Layout, Shape, count};
use crate::{DType, Device, Result};

/// Uploaded copies, by the address of what they are copies of.
pub type Copies = FxHashMap<usize, Tensor>;

thread_local! {
    static COPIES: RefCell<Option<Copies>> = const { RefCell::new(None) };
}

/// Runs `body`, in which [`Offloaded::streamed`] uses these `copies` and adds to them.
pub fn with_copies<R>(copies: &mut Copies, body: impl FnOnce() -> R) -> R {
    struct RestoreOnDrop<'a> {
        own: &'a mut Copies,
        outer: Option<Copies>,
    }
    impl Drop for RestoreOnDrop<'_> {
        fn drop(&mut self) {
            *self.own = COPIES.replace(self.outer.take()).unwrap_or_default();
        }
    }
    let outer = COPIES.replace(Some(std::mem::take(copies)));
    let _guard = RestoreOnDrop { own: copies, outer };
    body()
}

pub struct Offloaded {
    /// Empty in a dry run.
    words: Vec<u32>,
    dtype: DType,
    shape: Shape,
    device: Device,
}

impl Offloaded {
    /// `words` is not called in a dry run.
    pub fn new(
        shape: &[usize],
        dtype: DType,
        device: &Device,
        words: impl FnOnce() -> Result<Vec<u32>>,
    ) -> Result<Self> {
        let words = if device.is_dry_run() { Vec::new() } else { words()? };
        device.backend().update_counters(|counters| {
            counters.host_bytes += 4 * count(shape) as u64;
            counters.peak_host_bytes = counters.peak_host_bytes.max(counters.host_bytes);
        });
        Ok(Self { words, dtype, shape: shape.into(), device: device.clone() })
    }

    /// Waits for the tensor, and copies it to the host.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        tensor.eval()?;
        Self::new(tensor.shape(), tensor.dtype(), tensor.device(), || tensor.device().block_on("", tensor.words()))
    }

    /// They are empty in a dry run.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// A weight's copy on the device, which is new unless [`with_copies`] has one.
    pub fn streamed(&self) -> Result<Tensor> {
        let address = std::ptr::from_ref(self).addr();
        if let Some(copy) = COPIES.with_borrow(|copies| copies.as_ref()?.get(&address).cloned()) {
            return Ok(copy);
        }
        let copy = self.fetch(Upload::Streamed)?;
        COPIES.with_borrow_mut(|copies| copies.as_mut()?.insert(address, copy.clone()));
        Ok(copy)
    }

    pub fn fetch(&self, upload_kind: Upload) -> Result<Tensor> {
        let len = count(&self.shape);
        if len == 0 {
            return Ok(Tensor::constant(0.0, self.dtype, &self.shape, &self.device));
        }
        let node = Node::stored(self.device.upload(&self.words, len, self.dtype, upload_kind)?, self.dtype, len, None);
        Ok(Tensor::from_parts(View { node, layout: Layout::contiguous(&self.shape) }, &self.device, None))
    }
}

impl Drop for Offloaded {
    fn drop(&mut self) {
        self.device.backend().update_counters(|counters| counters.host_bytes -= 4 * count(&self.shape) as u64);
    }
}
