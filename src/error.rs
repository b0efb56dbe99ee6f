//! The one error type.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, with the values involved.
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
    /// No adapter matches the request.
    #[error("{0}")]
    NoAdapter(String),
    /// An allocation failed. The device and existing tensors are still usable.
    #[error(
        "out of memory: {requested} more bytes were needed with {live} in use{}",
        budget.map_or(String::new(), |bytes| format!(", and the budget is {bytes}"))
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the allocation, in bytes.
        requested: u64,
        /// The bytes in use at the time.
        live: u64,
        /// The device's memory budget, if it has one.
        budget: Option<u64>,
    },
    /// The device is gone, with its tensors. A new one can be opened.
    #[error("the device was lost ({0}); its tensors are gone, but a new device can be opened")]
    DeviceLost(String),
    /// The device refused or failed some work.
    #[error("the device failed: {0}")]
    Device(String),
    /// A user's WGSL does not compile.
    #[error("{0}")]
    Shader(String),
    /// An op made a NaN or an infinity under [`detect_anomalies`](crate::detect_anomalies).
    #[error("{0}")]
    Anomaly(String),
}

impl Error {
    /// An error for a wrong call to `op`, for layers and ops built on this crate.
    pub fn invalid(op: &'static str, message: impl Display) -> Self {
        Self::Invalid { op, message: message.to_string() }
    }

    /// An error about the file at `path`.
    pub fn file(path: impl AsRef<Path>, message: impl Display) -> Self {
        Self::File { path: path.as_ref().to_owned(), message: message.to_string() }
    }
}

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
