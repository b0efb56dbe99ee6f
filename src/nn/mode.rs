//! Training or evaluation.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A field for a module that acts differently in training. [`set_training`](super::Module::set_training) switches it.
#[derive(Clone, Debug)]
pub struct Mode(Arc<AtomicBool>);

impl Mode {
    /// Whether the module is training.
    pub fn is_training(&self) -> bool {
        crate::autograd::replay::mode(self.0.load(Relaxed))
    }

    pub(super) fn set(&self, training: bool) {
        self.0.store(training, Relaxed);
    }
}

/// A module starts in training mode.
impl Default for Mode {
    fn default() -> Self {
        Self(Arc::new(AtomicBool::new(true)))
    }
}
