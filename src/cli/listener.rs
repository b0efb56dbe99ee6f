//! Who hears of a long job as it goes.

use serde_json::Value;

/// A program that runs jobs through [`call`](super::call).
pub trait Listener {
    /// Takes news of some steps, with `step`, `loss` and `examples_per_second`.
    fn stepped(&self, _news: &Value) {}

    /// Is asked after each step or batch. Once it says yes, a run is saved, and the job ends.
    fn wants_to_stop(&self) -> bool;
}

/// That of a command that Ctrl-C simply ends.
pub struct Nobody;

impl Listener for Nobody {
    fn wants_to_stop(&self) -> bool {
        false
    }
}

/// A bar on a terminal, and a way to move it that fails once the listener wants to stop.
pub fn progress(listener: &dyn Listener) -> impl FnMut(usize, usize) -> crate::Result<()> {
    let bar = indicatif::ProgressBar::no_length().with_finish(indicatif::ProgressFinish::AndClear);
    move |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
        if listener.wants_to_stop() { Err(crate::Error::job("interrupted")) } else { Ok(()) }
    }
}
