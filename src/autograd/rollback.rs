//! A value to go back to, if the work that replaces it fails.

use std::sync::{Arc, Weak};

use crate::graph::{Node, View};
use crate::layout::Layout;
use crate::{Device, Tensor};

pub struct Rollback {
    /// Weak, so that the work may write over it. Until that has run, the work itself keeps it alive.
    node: Weak<Node>,
    /// For a value that no work reads.
    _held: Option<Arc<Node>>,
    layout: Layout,
    device: Device,
}

impl Rollback {
    /// Takes the handle of a value that has just been replaced.
    pub fn new(replaced: Tensor) -> Self {
        let (View { node, layout }, device) = (replaced.view().clone(), replaced.device().clone());
        drop(replaced);
        Self { node: Arc::downgrade(&node), _held: (Arc::strong_count(&node) == 1).then_some(node), layout, device }
    }

    /// `None` once the work has run.
    pub fn value(self) -> Option<Tensor> {
        Some(Tensor::from_parts(View { node: self.node.upgrade()?, layout: self.layout }, &self.device, None))
    }
}
