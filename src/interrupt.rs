//! Ending slow work early, from another thread.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::{Error, Result};

thread_local! {
    static WATCHED: RefCell<Option<Interrupt>> = const { RefCell::new(None) };
}

/// A request to stop, such as Ctrl-C. Its clones share it.
///
/// Within [`watch`](Self::watch), downloading, tokenizing, planning memory, and loading or exporting weights fail soon
/// after it is raised.
///
/// ```
/// use tilegrad::Interrupt;
///
/// let interrupt = Interrupt::default();
/// interrupt.raise();
/// assert!(interrupt.watch(Interrupt::check).is_err());
/// assert!(Interrupt::check().is_ok());
/// ```
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Asks the work that watches this to stop.
    pub fn raise(&self) {
        self.0.store(true, SeqCst);
    }

    /// Whether it has been raised.
    pub fn is_raised(&self) -> bool {
        self.0.load(SeqCst)
    }

    /// Runs `body`, in which [`check`](Self::check) follows this interrupt.
    pub fn watch<R>(&self, body: impl FnOnce() -> R) -> R {
        /// Puts the outer interrupt back, even after a panic.
        struct Restore(Option<Interrupt>);
        impl Drop for Restore {
            fn drop(&mut self) {
                WATCHED.set(self.0.take());
            }
        }
        let _restore = Restore(WATCHED.replace(Some(self.clone())));
        body()
    }

    /// Fails if the interrupt that this thread watches has been raised. Call it between the pieces of slow work.
    pub fn check() -> Result<()> {
        let is_raised = WATCHED.with_borrow(|watched| watched.as_ref().is_some_and(Self::is_raised));
        if is_raised { Err(Error::Interrupted) } else { Ok(()) }
    }
}
