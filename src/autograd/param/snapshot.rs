//! Running a model with the values that its parameters once had.

use std::cell::RefCell;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::{Tensor, no_grad};

type Values = Arc<FxHashMap<u64, Tensor>>;

thread_local! {
    static IN_USE: RefCell<Option<Values>> = const { RefCell::new(None) };
}

/// A frozen copy of some parameters, from [`Param::snapshot`](super::Param::snapshot): a reference model or a target network
/// that shares all its other weights with the one that is trained.
///
/// ```
/// # use tilegrad::{Device, Param, Tensor};
/// # let device = Device::cpu();
/// let weight = Param::new(&Tensor::new(1.0, &device)?);
/// let snapshot = Param::snapshot([&weight]);
/// weight.set(&Tensor::new(2.0, &device)?)?;
/// assert_eq!(snapshot.during(|| weight.value()).item::<f32>()?, 1.0);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Snapshot(pub(super) Values);

impl Snapshot {
    /// Runs `body` with no gradient, and on this thread with the parameters as they were.
    pub fn during<R>(&self, body: impl FnOnce() -> R) -> R {
        /// Ends the scope even after a panic.
        struct Restore(Option<Values>);
        impl Drop for Restore {
            fn drop(&mut self) {
                IN_USE.set(self.0.take());
            }
        }
        let _restore = Restore(IN_USE.replace(Some(self.0.clone())));
        no_grad(body)
    }
}

/// The value of the parameter `id` in the snapshot that is in use, if there is one.
pub fn value(id: u64) -> Option<Tensor> {
    IN_USE.with_borrow(|values| values.as_ref()?.get(&id).cloned())
}
