//! A reward that is a Python function.

use std::sync::Arc;

use pyo3::prelude::*;
use serde_json::{Value, json};
use tilegrad::train::{Reward, Sample};

/// `function` takes a list of samples as JSON, and gives a list of floats.
pub fn reward_of(function: Py<PyAny>) -> Reward {
    Reward::Function(Arc::new(move |samples| {
        let samples = Value::from_iter(samples.iter().map(describe)).to_string();
        let scores = Python::try_attach(|py| {
            function.call1(py, (samples,)).and_then(|scores| scores.extract(py)).map_err(|error| error.to_string())
        });
        scores.unwrap_or(Err("Python has ended".into())).map_err(tilegrad::Error::job)
    }))
}

fn describe(Sample { question, completion, tokens, .. }: &Sample) -> Value {
    json!({ "prompt": question.prompt.as_json(), "completion": completion, "tokens": tokens, "fields": question.fields })
}
