//! Values offloaded to host RAM, which are uploaded to the device when they are used.

use super::Tensor;
use crate::backend::Upload;
use crate::graph::{Node, View};
use crate::layout::{Layout, Shape, count};
use crate::{DType, Device, Result};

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
