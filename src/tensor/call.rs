//! What every public op has in common: errors in the caller's terms, and anomaly detection.

use std::cell::Cell;
use std::panic::Location;
use std::thread::LocalKey;

use super::{MAX_RANK, Tensor};
use crate::error::ensure;
use crate::{Device, Error, Result};

/// An op that the user called, and where.
#[derive(Clone, Copy)]
pub struct Call {
    pub name: &'static str,
    pub location: &'static Location<'static>,
}

thread_local! {
    static OUTERMOST: Cell<Option<Call>> = const { Cell::new(None) };
    static DETECTING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` with a thread-local set to `value`, and restores it even after a panic.
pub fn scoped<T: Copy + 'static, R>(key: &'static LocalKey<Cell<T>>, value: T, body: impl FnOnce() -> R) -> R {
    struct Restore<T: Copy + 'static> {
        key: &'static LocalKey<Cell<T>>,
        previous: T,
    }
    impl<T: Copy> Drop for Restore<T> {
        fn drop(&mut self) {
            self.key.set(self.previous);
        }
    }
    let _restore = Restore { key, previous: key.replace(value) };
    body()
}

impl Call {
    #[track_caller]
    pub fn current() -> Self {
        OUTERMOST.get().unwrap_or(Self { name: "an op", location: Location::caller() })
    }

    /// Runs `body` with this as the outermost call, which errors and tape records then name.
    pub fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        scoped(&OUTERMOST, Some(self), body)
    }
}

/// Runs a public function. Errors from the ops inside it are reported under its name, with its inputs' shapes.
#[track_caller]
pub fn named<R>(name: &'static str, inputs: &[&Tensor], body: impl FnOnce() -> Result<R>) -> Result<R> {
    if OUTERMOST.get().is_some() {
        return same_device(inputs).and_then(|()| body());
    }
    let call = Call { name, location: Location::caller() };
    same_device(inputs).and_then(|()| call.enter(body)).map_err(|error| describe(error, call, inputs))
}

/// [`named`], for a function that gives a tensor.
#[track_caller]
pub fn op(name: &'static str, inputs: &[&Tensor], body: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let outermost = OUTERMOST.get().is_none();
    named(name, inputs, || {
        let result = body()?;
        if outermost {
            ensure!(result.rank() <= MAX_RANK, "the result has rank {}, past the limit of {MAX_RANK}", result.rank());
            // A constructor's infinity is one that the user asked for.
            if !inputs.is_empty() {
                check_anomaly("", inputs, &result)?;
            }
            return Ok(result.unchanged());
        }
        Ok(result)
    })
}

fn same_device(inputs: &[&Tensor]) -> Result<()> {
    inputs.windows(2).try_for_each(|pair| check_same_device(pair[0].device(), pair[1].device()))
}

pub fn check_same_device(first: &Device, second: &Device) -> Result<()> {
    if first == second {
        return Ok(());
    }
    let which = match first.to_string() == second.to_string() {
        true => format!("two devices that were opened apart, both {first}; open one and clone it"),
        false => format!("different devices, {first} and {second}; use to_device"),
    };
    Err(Error::invalid("", format!("the tensors are on {which}")))
}

#[cold]
fn describe(error: Error, call: Call, inputs: &[&Tensor]) -> Error {
    let Error::Invalid { op: "", mut message, .. } = error else { return error };
    if !inputs.is_empty() {
        message = format!("{message}; given {}", list(inputs));
    }
    Error::Invalid { op: call.name, message, location: Some(call.location) }
}

fn list(tensors: &[&Tensor]) -> String {
    tensors.iter().map(|tensor| format!("{} {:?}", tensor.dtype(), tensor.shape())).collect::<Vec<_>>().join(", ")
}

/// Runs `body` so that the first op to make a NaN or an infinity, forward or backward, fails with
/// [`Error::Anomaly`], naming the op and the line that called it. Each op is run and read back alone, which is slow.
///
/// ```
/// # use tilegrad::{Device, Tensor};
/// let x = Tensor::new([1.0, -1.0], &Device::cpu())?;
/// let error = tilegrad::detect_anomalies(|| x.sqrt()).unwrap_err();
/// assert!(error.to_string().starts_with("sqrt made a NaN"));
/// # Ok::<(), tilegrad::Error>(())
/// ```
pub fn detect_anomalies<R>(body: impl FnOnce() -> R) -> R {
    scoped(&DETECTING, true, body)
}

pub fn is_detecting() -> bool {
    DETECTING.get()
}

/// Under anomaly detection, fails if `result` holds a worse value than any of `inputs`. A NaN is worse than an
/// infinity.
pub fn check_anomaly(prefix: &str, inputs: &[&Tensor], result: &Tensor) -> Result<()> {
    if !is_detecting() {
        return Ok(());
    }
    const KINDS: [&str; 3] = ["finite values", "an infinity", "a NaN"];
    let worst = |tensor: &Tensor| -> Result<usize> {
        if !tensor.dtype().is_float() || tensor.is_empty() {
            return Ok(0);
        }
        Ok(tensor.is_nan()?.mul(2)?.add(tensor.is_inf()?)?.max(..)?.item::<i32>()? as usize)
    };
    let made = worst(result)?;
    if made == 0 {
        return Ok(());
    }
    for input in inputs {
        if worst(input)? >= made {
            return Ok(());
        }
    }
    let Call { name, location } = Call::current();
    Err(Error::Anomaly {
        message: format!("{prefix}{name} made {} at {location}, given {}", KINDS[made], list(inputs)),
    })
}
