//! Ctrl-C, and the signals by which schedulers and terminals ask a program to stop.

use std::sync::{Once, OnceLock};
use std::time::{Duration, Instant};

/// A launcher forwards a signal that its whole process group has already received, so one request can arrive twice.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(1);

static FIRST_REQUEST: OnceLock<Instant> = OnceLock::new();

pub fn asked_to_stop() -> bool {
    FIRST_REQUEST.get().is_some()
}

/// Installs the signal handler. The first signal asks the training loop to stop after its step. A later one ends the
/// process, which loses no saved file.
pub fn install_handler() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let handler = || {
            if FIRST_REQUEST.get_or_init(Instant::now).elapsed() > DUPLICATE_WINDOW {
                std::process::exit(crate::cli::INTERRUPTED_STATUS.into());
            }
        };
        let under_nohup = ignore_hangups();
        if let Err(error) = ctrlc::set_handler(handler) {
            log::warn!("Ctrl-C will not save a checkpoint: {error}");
        }
        // `ctrlc` takes SIGHUP too, but a run under `nohup` must outlive its terminal.
        if under_nohup {
            ignore_hangups();
        }
    });
}

/// Ignores SIGHUP, and tells whether it was ignored before.
#[cfg(unix)]
fn ignore_hangups() -> bool {
    const SIGHUP: std::ffi::c_int = 1;
    const SIG_IGN: usize = 1;
    unsafe extern "C" {
        fn signal(number: std::ffi::c_int, action: usize) -> usize;
    }
    // SAFETY: both numbers are the same on every Unix, and ignoring a signal runs no code.
    unsafe { signal(SIGHUP, SIG_IGN) == SIG_IGN }
}

#[cfg(not(unix))]
fn ignore_hangups() -> bool {
    false
}
