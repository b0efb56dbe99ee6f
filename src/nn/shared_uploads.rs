//! One upload of a streamed layer, for several micro-batches.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::tensor::offloaded::{Copies, with_copies};

/// Keeps a [streamed](super::MemoryPlan::stream_layers) layer's weights on the device until another layer runs. If each
/// layer runs on every micro-batch before the next does, it is uploaded once for them all. Clones share what is kept.
#[derive(Clone, Default)]
pub struct SharedUploads(Arc<Mutex<Resident>>);

#[derive(Default)]
struct Resident {
    layer: usize,
    copies: Copies,
}

impl SharedUploads {
    /// Runs `body`, which uses the weights of this `layer`.
    pub fn during<R>(&self, layer: usize, body: impl FnOnce() -> R) -> R {
        let mut resident = std::mem::take(&mut *self.0.lock());
        if resident.layer != layer {
            resident = Resident { layer, copies: Copies::default() };
        }
        let result = with_copies(&mut resident.copies, body);
        *self.0.lock() = resident;
        result
    }
}

impl fmt::Debug for SharedUploads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedUploads").finish_non_exhaustive()
    }
}
