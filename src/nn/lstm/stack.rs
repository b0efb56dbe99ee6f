//! What recurrent layers share: layers and directions, their weights, and sequences of unequal length.
//!
//! Inside, time is the first axis, so that each step is one run of memory.

use crate::error::ensure;
use crate::nn::{Visitor, default_weights};
use crate::tensor::call::{check_anomaly, named};
use crate::{Device, Error, Param, Result, Tensor};

/// The depth and directions of an [`Lstm`](crate::nn::Lstm) or a [`Gru`](crate::nn::Gru).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LstmOptions {
    layers: usize,
    directions: usize,
}

impl Default for LstmOptions {
    fn default() -> Self {
        Self { layers: 1, directions: 1 }
    }
}

impl LstmOptions {
    /// One layer, in one direction.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of layers, each reading the outputs of the one before.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Whether each layer also reads backwards, which doubles the width of the outputs.
    pub fn bidirectional(self, on: bool) -> Self {
        Self { directions: 1 + usize::from(on), ..self }
    }
}

#[derive(Debug)]
pub struct Stack {
    /// By layer, then by direction.
    passes: Vec<Weights>,
    directions: usize,
    width: usize,
}

/// The weights of one layer in one direction, with the gates concatenated.
#[derive(Debug)]
pub struct Weights {
    pub weight_ih: Param,
    pub weight_hh: Param,
    pub bias_ih: Param,
    pub bias_hh: Param,
}

/// The time steps of one layer in one direction.
#[derive(Clone)]
pub struct Steps {
    pub time: usize,
    pub backwards: bool,
    /// `[batch, 1]`.
    pub lengths: Option<Tensor>,
}

impl Steps {
    /// The time steps, in the order in which they are taken.
    pub fn order(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.time).map(|count| if self.backwards { self.time - 1 - count } else { count })
    }

    /// `live` for the sequences that reach `step`, and `padded` for the others. The batch is the first axis.
    pub fn choose(&self, step: usize, live: Tensor, padded: &Tensor) -> Result<Tensor> {
        let Some(lengths) = &self.lengths else { return Ok(live) };
        // Broadcast first, so that the comparison fuses into its reader.
        let lengths = if live.rank() == 3 { lengths.unsqueeze(1)? } else { lengths.clone() };
        lengths.broadcast_to(live.shape())?.gt(step)?.where_cond(live, padded)
    }
}

/// From `[time, batch, inputs]` and a state of `N` parts, each `[batch, width]`, to the outputs and the last state.
/// The outputs at padded steps may be anything finite.
pub type Recurrence<const N: usize> = fn(&Weights, &Steps, &Tensor, [Tensor; N]) -> Result<(Tensor, [Tensor; N])>;

impl Stack {
    pub fn new(gates: usize, inputs: usize, width: usize, options: LstmOptions, device: &Device) -> Result<Self> {
        let LstmOptions { layers, directions } = options;
        ensure!(layers > 0 && width > 0, "{layers} layers of width {width} are empty");
        let gates = width.saturating_mul(gates);
        let draw = |shape: &[usize]| default_weights(shape, width, device);
        let weights = |index| {
            Ok(Weights {
                weight_ih: draw(&[gates, if index < directions { inputs } else { directions * width }])?,
                weight_hh: draw(&[gates, width])?,
                bias_ih: draw(&[gates])?,
                bias_hh: draw(&[gates])?,
            })
        };
        let passes = (0..layers.saturating_mul(directions)).map(weights).collect::<Result<_>>()?;
        Ok(Self { passes, directions, width })
    }

    #[track_caller]
    pub fn run<const N: usize>(
        &self,
        name: &'static str,
        x: &Tensor,
        lengths: Option<&Tensor>,
        start: Option<[&Tensor; N]>,
        pass: Recurrence<N>,
    ) -> Result<(Tensor, [Tensor; N])> {
        let states = || start.into_iter().flatten();
        let given: Vec<&Tensor> = [x].into_iter().chain(lengths).chain(states()).collect();
        named(name, &given, || {
            ensure!(x.rank() == 3 && x.shape()[1] > 0, "the input must be [batch, time, inputs], with a step or more");
            let [batch, time, _] = x.dims()?;
            let shape = [self.passes.len(), batch, self.width];
            ensure!(states().all(|state| state.shape() == shape), "the state must have shape {shape:?}");
            let lengths = lengths.map(|lengths| checked(lengths, batch, time)).transpose()?;
            let dtype = states().fold(x.dtype().or_float(), |dtype, state| dtype.promote(state.dtype()));
            let zeros = Tensor::constant(0.0, dtype, &shape, x.device());
            let start = start.unwrap_or([&zeros; N]);

            // Padding is cleared before it meets a weight, whose gradient would otherwise take in 0 times its NaN.
            let cleared = |x: Tensor| match &lengths {
                Some(lengths) => x.indices_along(&[0])?.lt(lengths.broadcast_to(x.shape())?)?.where_cond(x, 0),
                None => Ok(x),
            };
            let mut x = cleared(x.transpose(0, 1)?.cast(dtype)?)?.copy()?;
            let mut ends: [Vec<Tensor>; N] = std::array::from_fn(|_| Vec::new());
            for (layer, passes) in self.passes.chunks(self.directions).enumerate() {
                let mut outputs = Vec::new();
                for (direction, weights) in passes.iter().enumerate() {
                    let own = |all: &Tensor| all.select(0, layer * self.directions + direction)?.cast(dtype);
                    let steps = Steps { time, backwards: direction == 1, lengths: lengths.clone() };
                    let (output, end) = pass(weights, &steps, &x, all_of(start.map(own))?)?;
                    outputs.push(output);
                    for (ends, end) in ends.iter_mut().zip(end) {
                        ends.push(end);
                    }
                }
                x = cleared(Tensor::concat(&outputs, -1)?)?;
            }
            check_anomaly("", &given, &x)?;
            Ok((x.transpose(0, 1)?, all_of(ends.map(|ends| Tensor::stack(&ends, 0)))?))
        })
    }

    pub fn visit(&self, visitor: &mut Visitor) {
        for (index, weights) in self.passes.iter().enumerate() {
            let direction = if index % self.directions == 1 { "_reverse" } else { "" };
            let suffix = format!("l{}{direction}", index / self.directions);
            visitor.child(format_args!("weight_ih_{suffix}"), &weights.weight_ih);
            visitor.child(format_args!("weight_hh_{suffix}"), &weights.weight_hh);
            visitor.child(format_args!("bias_ih_{suffix}"), &weights.bias_ih);
            visitor.child(format_args!("bias_hh_{suffix}"), &weights.bias_hh);
        }
    }
}

/// The lengths as a column, checked to be in range: now if the host has them, and otherwise on the device.
fn checked(lengths: &Tensor, batch: usize, time: usize) -> Result<Tensor> {
    ensure!(lengths.shape() == [batch], "the lengths must have shape [{batch}]");
    let outside = |error| match error {
        Error::Invalid { .. } => Error::invalid("", format!("the lengths must be from 0 to {time}, as i32")),
        other => other,
    };
    lengths.checked_indices(0..time as i64 + 1, None).map_err(outside)?.unsqueeze(1)
}

fn all_of<const N: usize>(results: [Result<Tensor>; N]) -> Result<[Tensor; N]> {
    let tensors = results.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| tensors[index].clone()))
}
