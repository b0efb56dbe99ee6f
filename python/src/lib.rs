//! `tilegrad._native`: the library's jobs, run without the GIL. Keywords and results cross as JSON.

mod errors;
mod reward;
mod session;
mod worker;

use std::ffi::OsString;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use serde_json::Value;
use tilegrad::Device;
use tilegrad::commands::{
    EmbedArgs, EvaluateArgs, ExportArgs, FinetuneArgs, Frontend, Keywords, PredictArgs, TrainArgs, describe_gpu,
    describe_plan,
};
use tilegrad::distributed::World;

fn settings<A: Keywords>(keywords: &str) -> tilegrad::Result<A> {
    A::from_keywords(serde_json::from_str(keywords).map_err(tilegrad::Error::job)?)
}

/// Runs `job` with the settings in `keywords`, and gives its result as JSON.
fn run<A: Keywords + 'static>(
    keywords: String,
    console: &Bound<PyAny>,
    job: impl FnOnce(A, &dyn Frontend) -> tilegrad::Result<Value> + Send + 'static,
) -> PyResult<String> {
    worker::run(console, move |frontend| Ok(job(settings(&keywords)?, frontend)?.to_string()))
}

#[pyfunction]
fn finetune(keywords: String, reward: Option<Py<PyAny>>, console: &Bound<PyAny>) -> PyResult<String> {
    let reward = reward.map(reward::reward_of);
    run(keywords, console, |args: FinetuneArgs, frontend| match args.dry_run {
        Some(target) => args.plan(target, reward, frontend).map(|(fitted, device)| describe_plan(&fitted, &device)),
        None => Ok(args.run(reward, &World::alone(), frontend)?.summary),
    })
}

#[pyfunction]
fn train(keywords: String, console: &Bound<PyAny>) -> PyResult<String> {
    run(keywords, console, |args: TrainArgs, frontend| Ok(args.run(&World::alone(), frontend)?.summary))
}

#[pyfunction]
fn predict(keywords: String, console: &Bound<PyAny>) -> PyResult<String> {
    run(keywords, console, |args: PredictArgs, frontend| Ok(args.run(frontend)?.describe()))
}

#[pyfunction]
fn evaluate(keywords: String, reward: Option<Py<PyAny>>, console: &Bound<PyAny>) -> PyResult<String> {
    let reward = reward.map(reward::reward_of);
    run(keywords, console, |args: EvaluateArgs, frontend| Ok(args.run(reward, frontend)?.describe()))
}

#[pyfunction]
fn export(keywords: String, console: &Bound<PyAny>) -> PyResult<String> {
    run(keywords, console, |args: ExportArgs, frontend| args.run(frontend).map(|()| Value::Null))
}

#[pyfunction]
fn devices(console: &Bound<PyAny>) -> PyResult<String> {
    worker::run(console, |_| {
        let gpus = Device::adapters()?;
        Ok(Value::from_iter(gpus.iter().enumerate().map(|(index, gpu)| describe_gpu(index, gpu))).to_string())
    })
}

/// The f32 values, and the width of a row.
#[pyfunction]
fn embed<'py>(
    keywords: String,
    texts: Vec<String>,
    console: &Bound<'py, PyAny>,
) -> PyResult<(Bound<'py, PyByteArray>, usize)> {
    let (values, width) = worker::run(console, move |frontend| {
        let vectors = settings::<EmbedArgs>(&keywords)?.run(&texts, frontend)?;
        Ok((vectors.to_vec::<f32>()?, vectors.size(1)?))
    })?;
    Ok((PyByteArray::new(console.py(), bytemuck::cast_slice(&values)), width))
}

/// The `tilegrad` command.
#[pyfunction]
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| tilegrad::cli::main(arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::session::{Reply, Session};
    #[pymodule_export]
    use super::{devices, embed, evaluate, export, finetune, main, predict, train};
}
