//! Turning wgpu's errors, which would otherwise panic or pass in silence, into this crate's.

use super::Gpu;
use crate::verdict::Verdict;
use crate::{Error, Result};

impl Gpu {
    pub(super) fn check_alive(&self) -> Result<()> {
        match self.lost.get() {
            Some(reason) => Err(Error::DeviceLost { message: reason.clone() }),
            None => Ok(()),
        }
    }

    /// Runs wgpu calls inside error scopes, and gives a verdict unless they are known to have succeeded. A browser
    /// answers later.
    pub(super) fn watch<R>(&self, calls: impl FnOnce() -> R) -> (R, Option<Verdict>) {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let [internal, validation, memory] =
            [Internal, Validation, OutOfMemory].map(|kind| self.device.push_error_scope(kind));
        let result = calls();
        let answers = [memory.pop(), validation.pop(), internal.pop()];
        let verdict = Verdict::of(async move {
            for answer in answers {
                match answer.await {
                    Some(wgpu::Error::OutOfMemory { .. }) => {
                        return Err(Error::OutOfMemory { requested: 0, live: 0, budget: None });
                    }
                    Some(error) => return Err(Error::Device { message: error.to_string().trim().into() }),
                    None => {}
                }
            }
            Ok(())
        });
        (result, verdict)
    }

    /// Runs wgpu calls that create a resource. Where a failure is not known at once, it shows when the resource is
    /// used.
    pub(super) fn create<R>(&self, calls: impl FnOnce() -> R) -> Result<R> {
        let (result, verdict) = self.watch(calls);
        match verdict.and_then(|verdict| verdict.peek()) {
            Some(Err(error)) => Err(error),
            _ => Ok(result),
        }
    }
}
