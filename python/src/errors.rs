//! The library's errors as the package's exceptions.

use pyo3::{PyErr, import_exception};
use tilegrad::Error;
use tilegrad::commands::printable;

import_exception!(tilegrad._errors, DeviceError);
import_exception!(tilegrad._errors, FileError);
import_exception!(tilegrad._errors, InputError);
import_exception!(tilegrad._errors, OutOfMemoryError);

pub fn exception(error: &Error) -> PyErr {
    let message = printable(&error.to_string());
    let cause = if let Error::Resumable { cause, .. } = error { cause } else { error };
    match cause {
        // Examples in memory have a name such as `<data>` in place of a path.
        Error::File { path, .. } if path.to_str().is_some_and(|name| name.starts_with('<')) => {
            InputError::new_err(message)
        }
        Error::File { .. } | Error::Io { .. } => FileError::new_err(message),
        Error::OutOfMemory { .. } | Error::DoesNotFit { .. } => OutOfMemoryError::new_err(message),
        Error::NoAdapter { .. } | Error::DeviceLost { .. } | Error::Device { .. } | Error::Shader { .. } => {
            DeviceError::new_err(message)
        }
        _ => InputError::new_err(message),
    }
}
