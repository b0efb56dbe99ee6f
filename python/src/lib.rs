//! `tilegrad._native`: the program's jobs, run without the GIL. Flags go in, and JSON comes out.

use std::ffi::OsString;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use serde_json::Value;
use tilegrad::cli;

/// How long Ctrl-C may go unseen while Python waits for a piece of text.
const PATIENCE: Duration = Duration::from_millis(100);

pyo3::create_exception!(tilegrad, Error, PyException, "What the command would print after `error:`.");

fn raise(error: anyhow::Error) -> PyErr {
    Error::new_err(format!("{error:#}"))
}

/// Stops a job at the first exception, whether from Ctrl-C or from `on_step`.
#[derive(Default)]
struct Caller {
    on_step: Option<Py<PyAny>>,
    raised: OnceLock<PyErr>,
}

impl Caller {
    fn attempt(&self, action: impl FnOnce(Python) -> PyResult<()>) {
        if self.raised.get().is_none()
            && let Err(error) = Python::attach(action)
        {
            self.raised.get_or_init(|| error);
        }
    }

    /// The exception is raised once the job has ended, and so has saved. A failure to save is its cause.
    fn run<T: Send>(self, py: Python, job: impl FnOnce(&Self) -> anyhow::Result<T> + Send) -> PyResult<T> {
        let result = py.detach(|| job(&self)).map_err(raise);
        let Some(raised) = self.raised.into_inner() else { return result };
        raised.set_cause(py, result.err());
        Err(raised)
    }
}

impl cli::Listener for Caller {
    fn stepped(&self, news: &Value) {
        if let Some(on_step) = &self.on_step {
            self.attempt(|py| on_step.call1(py, (news.to_string(),)).map(drop));
        }
    }

    fn wants_to_stop(&self) -> bool {
        self.attempt(|py| py.check_signals());
        self.raised.get().is_some()
    }
}

#[pyfunction]
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| cli::main(arguments))
}

#[pyfunction]
fn call(py: Python, arguments: Vec<String>, on_step: Option<Py<PyAny>>) -> PyResult<String> {
    Caller { on_step, ..Caller::default() }.run(py, |caller| Ok(cli::call(&arguments, caller)?.to_string()))
}

/// The f32 values, and the width of a row.
#[pyfunction]
fn embed(py: Python<'_>, flags: Vec<String>, texts: Vec<String>) -> PyResult<(Bound<'_, PyByteArray>, usize)> {
    let (values, width) = Caller::default().run(py, |caller| {
        let vectors = cli::embed(&flags, &texts, caller)?;
        Ok((vectors.to_vec::<f32>()?, vectors.shape()[1]))
    })?;
    Ok((PyByteArray::new(py, bytemuck::cast_slice(&values)), width))
}

#[pyclass(frozen)]
struct Talker(Arc<cli::Talker>);

#[pymethods]
impl Talker {
    #[new]
    fn new(py: Python, flags: Vec<String>) -> PyResult<Self> {
        py.detach(|| cli::Talker::load(&flags)).map(|talker| Self(talker.into())).map_err(raise)
    }

    /// The writing keeps one piece ahead of its reader, and ends when the reader goes.
    fn write(&self, prompt: &str, flags: Vec<String>) -> PyResult<Pieces> {
        let prompt: Value = serde_json::from_str(prompt).map_err(|error| raise(error.into()))?;
        let talker = self.0.clone();
        let (sender, receiver) = sync_channel(0);
        std::thread::spawn(move || {
            let written = talker.write(&prompt, &flags, |piece| piece.is_empty() || sender.send(Ok(piece)).is_ok());
            written.err().map(|error| sender.send(Err(error)))
        });
        Ok(Pieces(Mutex::new(receiver)))
    }
}

#[pyclass(frozen)]
struct Pieces(Mutex<Receiver<anyhow::Result<String>>>);

#[pymethods]
impl Pieces {
    fn __iter__(this: PyRef<Self>) -> PyRef<Self> {
        this
    }

    fn __next__(&self, py: Python) -> PyResult<Option<String>> {
        loop {
            match py.detach(|| self.0.lock().recv_timeout(PATIENCE)) {
                Ok(piece) => return piece.map(Some).map_err(raise),
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
            }
        }
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Error, Talker, call, embed, main};
}
