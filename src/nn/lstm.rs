//! Long short-term memory.

use super::linear::affine;
use super::{Layer, Module, Visitor, default_weights, value_for};
use crate::error::ensure;
use crate::tensor::call::{check_anomaly, named};
use crate::{Device, Error, Param, Result, Tensor};

/// The depth and directions of an [`Lstm`].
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

/// What an [`Lstm`] remembers. Both tensors are `[layers * directions, batch, width]`.
#[derive(Clone, Debug)]
pub struct LstmState {
    /// The last output of each layer and direction.
    pub hidden: Tensor,
    /// The cells' memory.
    pub cell: Tensor,
}

/// A recurrent layer from `[batch, time, inputs]` to `[batch, time, directions * width]`: PyTorch's `LSTM` with
/// `batch_first=True`.
///
/// ```
/// # use tilegrad::{Device, Tensor, nn::Lstm};
/// # let device = Device::cpu();
/// let lstm = Lstm::new(3, 8, &device)?;
/// // The second sequence has two steps, and three of padding.
/// let (x, lengths) = (Tensor::randn([2, 5, 3], &device)?, Tensor::new([5, 2], &device)?);
/// let (outputs, last) = lstm.run(&x, Some(&lengths), None)?;
/// assert_eq!((outputs.shape(), last.hidden.shape()), (&[2, 5, 8][..], &[1, 2, 8][..]));
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct Lstm {
    /// By layer, then by direction.
    passes: Vec<Pass>,
    directions: usize,
    width: usize,
}

/// One layer in one direction. The gates are in the order input, forget, cell, output.
#[derive(Debug)]
struct Pass {
    weight_ih: Param,
    weight_hh: Param,
    bias_ih: Param,
    bias_hh: Param,
    backwards: bool,
}

impl Lstm {
    /// One layer, in one direction.
    #[track_caller]
    pub fn new(inputs: usize, width: usize, device: &Device) -> Result<Self> {
        Self::with_options(inputs, width, LstmOptions::new(), device)
    }

    /// Several layers, or both directions.
    #[track_caller]
    pub fn with_options(inputs: usize, width: usize, options: LstmOptions, device: &Device) -> Result<Self> {
        named("Lstm::new", &[], || {
            let LstmOptions { layers, directions } = options;
            ensure!(layers > 0 && width > 0, "{layers} layers of width {width} are empty");
            let (gates, draw) = (width.saturating_mul(4), |shape: &[usize]| default_weights(shape, width, device));
            let pass = |place| {
                Ok(Pass {
                    weight_ih: draw(&[gates, if place < directions { inputs } else { directions * width }])?,
                    weight_hh: draw(&[gates, width])?,
                    bias_ih: draw(&[gates])?,
                    bias_hh: draw(&[gates])?,
                    backwards: place % directions == 1,
                })
            };
            let passes = (0..layers.saturating_mul(directions)).map(pass).collect::<Result<_>>()?;
            Ok(Self { passes, directions, width })
        })
    }

    /// The outputs at every step, and the state after each sequence's last step. The state starts as zeros by default.
    ///
    /// With i32 `lengths`, `[batch]`, the steps past a sequence's length are padding: they leave its state alone,
    /// and their outputs are zeros.
    #[track_caller]
    pub fn run(&self, x: &Tensor, lengths: Option<&Tensor>, start: Option<&LstmState>) -> Result<(Tensor, LstmState)> {
        let states = start.into_iter().flat_map(|state| [&state.hidden, &state.cell]);
        let given: Vec<&Tensor> = [x].into_iter().chain(lengths).chain(states.clone()).collect();
        named("Lstm", &given, || {
            ensure!(x.rank() == 3 && x.shape()[1] > 0, "the input must be [batch, time, inputs], with a step or more");
            let [batch, time, _] = x.dims()?;
            let shape = [self.passes.len(), batch, self.width];
            ensure!(states.clone().all(|state| state.shape() == shape), "the state must have shape {shape:?}");
            ensure!(lengths.is_none_or(|lengths| lengths.shape() == [batch]), "the lengths must have shape [{batch}]");
            let outside = |error| match error {
                Error::Invalid { .. } => Error::invalid("", format!("the lengths must be from 0 to {time}, as i32")),
                other => other,
            };
            let checked = |all: &Tensor| all.checked_indices(0..time as i64 + 1, None).map_err(outside)?.unsqueeze(1);
            let lengths = lengths.map(checked).transpose()?;
            let zeros = Tensor::constant(0.0, x.dtype().or_float(), &shape, x.device());
            let (hidden, cell) = start.map_or((&zeros, &zeros), |state| (&state.hidden, &state.cell));

            let (mut x, mut hiddens, mut cells) = (x.clone(), Vec::new(), Vec::new());
            for layer in self.passes.chunks(self.directions) {
                let mut outputs = Vec::new();
                for pass in layer {
                    let place = hiddens.len();
                    let mut state = LstmState { hidden: hidden.select(0, place)?, cell: cell.select(0, place)? };
                    outputs.push(pass.run(&x, lengths.as_ref(), &mut state)?);
                    hiddens.push(state.hidden);
                    cells.push(state.cell);
                }
                x = Tensor::concat(&outputs, -1)?;
            }
            check_anomaly("", &given, &x)?;
            Ok((x, LstmState { hidden: Tensor::stack(&hiddens, 0)?, cell: Tensor::stack(&cells, 0)? }))
        })
    }
}

impl Pass {
    fn run(&self, x: &Tensor, lengths: Option<&Tensor>, state: &mut LstmState) -> Result<Tensor> {
        let bias = value_for(&self.bias_ih, x)?.add(value_for(&self.bias_hh, x))?;
        let from_inputs = affine(x, &value_for(&self.weight_ih, x)?, Some(&bias))?;
        let (recurrent, time) = (value_for(&self.weight_hh, x)?, x.shape()[1]);
        let mut outputs = Vec::with_capacity(time);
        for turn in 0..time {
            let step = if self.backwards { time - 1 - turn } else { turn };
            let gates = affine(&state.hidden, &recurrent, Some(&from_inputs.select(1, step)?))?;
            let [input, forget, candidate, output] = gates.chunk(-1)?;
            let mut cell = forget.sigmoid()?.mul(&state.cell)?.add(input.sigmoid()? * candidate.tanh())?;
            let mut hidden = output.sigmoid()?.mul(cell.tanh())?;
            if let Some(lengths) = lengths {
                let live = lengths.gt(step as i32)?;
                outputs.push(live.where_cond(&hidden, 0)?);
                (hidden, cell) = (live.where_cond(hidden, &state.hidden)?, live.where_cond(cell, &state.cell)?);
            } else {
                outputs.push(hidden.clone());
            }
            *state = LstmState { hidden, cell };
        }
        if self.backwards {
            outputs.reverse();
        }
        Tensor::stack(&outputs, 1)
    }
}

impl Module for Lstm {
    fn visit(&self, visitor: &mut Visitor) {
        for (place, pass) in self.passes.iter().enumerate() {
            let suffix = format!("l{}{}", place / self.directions, if pass.backwards { "_reverse" } else { "" });
            visitor.child(format_args!("weight_ih_{suffix}"), &pass.weight_ih);
            visitor.child(format_args!("weight_hh_{suffix}"), &pass.weight_hh);
            visitor.child(format_args!("bias_ih_{suffix}"), &pass.bias_ih);
            visitor.child(format_args!("bias_hh_{suffix}"), &pass.bias_hh);
        }
    }
}

impl Layer for Lstm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.run(x, None, None)?.0)
    }
}
