//! The one error type.

use std::fmt::Display;
use std::panic::Location;
use std::path::{Path, PathBuf};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, with the values involved.
///
/// ```
/// # use tilegrad::{Device, Error, Tensor};
/// # let device = Device::cpu();
/// let x = Tensor::ones([2, 3], &device)?;
/// assert!(matches!(x.matmul(&x), Err(Error::Invalid { op: "matmul", .. })));
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A call was given a wrong shape, axis, dtype, index or device.
    #[error("{op}: {message}")]
    #[non_exhaustive]
    Invalid {
        /// The function that was called.
        op: &'static str,
        /// What was wrong.
        message: String,
        /// The line that made the call, where that is known.
        location: Option<&'static Location<'static>>,
    },
    /// A file is missing, damaged or cannot be written.
    #[error("{}: {message}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What was wrong.
        message: String,
    },
    /// A job cannot begin or go on: its settings do not fit its data or its folder, or its loss is not finite.
    #[error("{message}")]
    #[non_exhaustive]
    Job {
        /// What was wrong, and which [setting](crate::setting) would mend it.
        message: String,
    },
    /// A job needs more memory than there is, whatever its plan saves.
    #[error("{message}")]
    #[non_exhaustive]
    DoesNotFit {
        /// What it needs, and what would fit.
        message: String,
    },
    /// A run has failed after it saved a checkpoint.
    #[error("{cause}\n{advice}")]
    #[non_exhaustive]
    Resumable {
        /// What went wrong.
        cause: Box<Error>,
        /// Where the checkpoint is, and how to continue from it.
        advice: String,
    },
    /// A step could not begin, and all ranks know it, so the run can be saved. The trainer takes it from
    /// [`StepRequest::agree`](crate::train::StepRequest::agree), and gives the cause.
    #[cfg(feature = "train")]
    #[error("{cause}")]
    #[non_exhaustive]
    Halted {
        /// What went wrong.
        cause: Box<Error>,
    },
    /// An [`Interrupt`](crate::Interrupt) has been raised.
    #[error("interrupted")]
    Interrupted,
    /// A [`std::io::Error`] that `?` has converted. [`Error::file`] also says which file it is about.
    #[error("{message}")]
    #[non_exhaustive]
    Io {
        /// The system's kind of error.
        kind: std::io::ErrorKind,
        /// What was wrong.
        message: String,
    },
    /// No GPU matches the request.
    #[error("{message}")]
    #[non_exhaustive]
    NoAdapter {
        /// What is missing, and how to get it.
        message: String,
    },
    /// An allocation failed. The device and existing tensors are still usable.
    #[error(
        "out of memory: {requested} more bytes were needed{}{}",
        if *live > 0 { format!(" with {live} in use") } else { String::new() },
        budget.map_or(String::new(), |bytes| format!(", and the budget is {bytes}"))
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the allocation, in bytes.
        requested: u64,
        /// The bytes in use on the device at the time, or 0 if it is the host that ran out.
        live: u64,
        /// The device's memory budget, if it has one.
        budget: Option<u64>,
    },
    /// The device is gone, with its tensors. A new one can be opened.
    #[error("the device was lost ({message}); its tensors are gone, but a new device can be opened")]
    #[non_exhaustive]
    DeviceLost {
        /// The driver's reason.
        message: String,
    },
    /// The device refused or failed some work.
    #[error("the device failed: {message}")]
    #[non_exhaustive]
    Device {
        /// The driver's message.
        message: String,
    },
    /// A user's WGSL does not compile.
    #[error("{message}")]
    #[non_exhaustive]
    Shader {
        /// The compiler's message.
        message: String,
    },
    /// An op made a NaN or an infinity under [`detect_anomalies`](crate::detect_anomalies).
    #[error("{message}")]
    #[non_exhaustive]
    Anomaly {
        /// The op, and the line that called it.
        message: String,
    },
}

impl Error {
    /// An error for a wrong call to `op`, for layers and ops built on this crate.
    pub fn invalid(op: &'static str, message: impl Display) -> Self {
        Self::Invalid { op, message: message.to_string(), location: None }
    }

    /// An error for a job that cannot begin or go on.
    pub fn job(message: impl Display) -> Self {
        Self::Job { message: message.to_string() }
    }

    /// An error about the file at `path`.
    pub fn file(path: impl AsRef<Path>, message: impl Display) -> Self {
        Self::File { path: path.as_ref().to_owned(), message: message.to_string() }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Io { kind: error.kind(), message: error.to_string() }
    }
}

/// An empty vector with room for `len` elements. A plain one ends the process when the host has no such room.
pub(crate) fn with_room<T>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    let requested = (len as u64).saturating_mul(size_of::<T>() as u64);
    vector.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { requested, live: 0, budget: None })?;
    Ok(vector)
}

/// `collect`, for as many elements as a tensor or a file has: see [`with_room`].
pub(crate) fn gather<T>(elements: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut vector = with_room(elements.len())?;
    vector.extend(elements);
    Ok(vector)
}

/// Runs another's code, and gives the message of its panic, if it has one. That is not printed.
#[cfg(feature = "hub")]
pub(crate) fn without_panicking<T>(body: impl FnOnce() -> T) -> Result<T, String> {
    use std::panic;
    thread_local! {
        static IS_QUIET: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
    }
    static QUIET_HOOK: std::sync::Once = std::sync::Once::new();
    QUIET_HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_QUIET.get() {
                usual(info);
            }
        }));
    });
    let was_quiet = IS_QUIET.replace(true);
    let outcome = panic::catch_unwind(panic::AssertUnwindSafe(body));
    IS_QUIET.set(was_quiet);
    outcome.map_err(|payload| {
        let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
        text.unwrap_or("it failed").to_owned()
    })
}

/// `eprintln!` that never panics, and that spells out control characters.
macro_rules! note {
    ($($message:tt)*) => {{
        let line = $crate::printable::printable(&format!($($message)*)) + "\n";
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}
pub(crate) use note;

/// Returns [`Error::Invalid`] unless the condition holds. The enclosing `tensor::op` fills in its name.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::Error::invalid("", format_args!($($message)+))),
        }
    };
}
pub(crate) use ensure;

/// Returns [`Error::Job`] unless the condition holds, or with `in path` first, [`Error::File`].
macro_rules! require {
    (in $path:expr, $condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::Error::file($path, format_args!($($message)+))),
        }
    };
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::Error::job(format_args!($($message)+))),
        }
    };
}
pub(crate) use require;
