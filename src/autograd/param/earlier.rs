//! A value that has been replaced, kept in case its replacement cannot be computed.

use std::sync::{Arc, Weak};

use crate::graph::{Node, View};
use crate::layout::Layout;
use crate::{Device, Tensor};

/// The reference is weak, since a strong one would stop the planner from writing the new value over this one, and so
/// double the weights' memory. The pending work that reads the value keeps it alive for as long as it can be needed.
#[derive(Clone, Debug)]
pub struct Earlier {
    node: Weak<Node>,
    layout: Layout,
    /// Keeps the value alive if no pending work does.
    _unread: Option<Tensor>,
}

impl Earlier {
    pub fn new(value: Tensor) -> Self {
        let View { node, layout } = value.view();
        let is_unread = Arc::strong_count(node) == 1;
        let node = Arc::downgrade(node);
        let layout = layout.clone();
        Self { node, layout, _unread: is_unread.then_some(value) }
    }

    /// `None` once the work that replaces it has run.
    pub fn value(&self, device: &Device) -> Option<Tensor> {
        Some(Tensor::from_parts(View { node: self.node.upgrade()?, layout: self.layout.clone() }, device, None))
    }
}
