//! Ctrl-C, and the signals by which schedulers and terminals ask a program to stop.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Once, OnceLock};
use std::time::{Duration, Instant};

use super::INTERRUPTED_STATUS;
use crate::io::partial::discard_and_exit;
use crate::train::kill_reward_commands;

/// A launcher forwards a signal that its whole process group has already received, so one request can arrive twice.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(1);

static FIRST_REQUEST: OnceLock<Instant> = OnceLock::new();
static STOPS_AFTER_STEP: AtomicBool = AtomicBool::new(false);

pub fn asked_to_stop() -> bool {
    FIRST_REQUEST.get().is_some()
}

/// From now on, the first signal asks the training loop to stop after its step. A later one ends the process, which
/// loses no saved file.
pub fn stop_after_step() {
    STOPS_AFTER_STEP.store(true, SeqCst);
    exit_cleanly();
}

/// From now on, a signal that ends the process first removes the files that are half written.
pub fn exit_cleanly() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let handler = || {
            let is_repeated = FIRST_REQUEST.get_or_init(Instant::now).elapsed() > DUPLICATE_WINDOW;
            if is_repeated || !STOPS_AFTER_STEP.load(SeqCst) {
                kill_reward_commands();
                discard_and_exit(INTERRUPTED_STATUS);
            }
        };
        let under_nohup = ignore_hangups();
        if let Err(error) = ctrlc::set_handler(handler) {
            log::warn!("Ctrl-C will neither save a checkpoint nor remove a half-written file: {error}");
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
