//! Gated recurrent units.

use super::adapter::affine;
use super::lstm::stack::{LstmOptions, Stack, Steps, Weights};
use super::{Layer, Module, Visitor};
use crate::tensor::call::named;
use crate::{Device, Result, Tensor};

const GATES: usize = 3;

/// The depth and directions of a [`Gru`].
pub type GruOptions = LstmOptions;

/// A recurrent layer from `[batch, time, inputs]` to `[batch, time, directions * width]`: PyTorch's `GRU` with
/// `batch_first=True`.
///
/// ```
/// # use tilegrad::{Device, Tensor, nn::Gru};
/// # let device = Device::cpu();
/// let gru = Gru::new(3, 8, &device)?;
/// let (outputs, last) = gru.run(&Tensor::randn([2, 5, 3], &device)?, None, None)?;
/// assert_eq!(outputs.shape(), [2, 5, 8]);
/// assert_eq!(last.shape(), [1, 2, 8]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct Gru(Stack);

impl Gru {
    /// One layer, in one direction.
    #[track_caller]
    pub fn new(inputs: usize, width: usize, device: &Device) -> Result<Self> {
        Self::with_options(inputs, width, GruOptions::new(), device)
    }

    /// Several layers, or both directions.
    #[track_caller]
    pub fn with_options(inputs: usize, width: usize, options: GruOptions, device: &Device) -> Result<Self> {
        named("Gru::new", &[], || Stack::new(GATES, inputs, width, options, device).map(Self))
    }

    /// The outputs at every step, and the state after each sequence's last step, `[layers * directions, batch, width]`.
    /// The state starts as zeros by default. `lengths` are as in [`Lstm::run`](super::Lstm::run).
    #[track_caller]
    pub fn run(&self, x: &Tensor, lengths: Option<&Tensor>, start: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let (outputs, [hidden]) = self.0.run("Gru", x, lengths, start.map(|hidden| [hidden]), pass)?;
        Ok((outputs, hidden))
    }
}

/// The gates are in the order reset, update, candidate.
fn pass(weights: &Weights, steps: &Steps, x: &Tensor, [mut hidden]: [Tensor; 1]) -> Result<(Tensor, [Tensor; 1])> {
    let dtype = x.dtype();
    let from_inputs = affine(x, &weights.weight_ih.value_as(dtype)?, Some(&weights.bias_ih.value_as(dtype)?))?;
    let recurrent = weights.weight_hh.value_as(dtype)?;
    let bias = weights.bias_hh.value_as(dtype)?;
    let mut outputs = vec![hidden.clone(); steps.time];
    for step in steps.order() {
        let [reset, update, candidate] = from_inputs.select(0, step)?.chunk(-1)?;
        let [hidden_reset, hidden_update, hidden_candidate] = affine(&hidden, &recurrent, Some(&bias))?.chunk(-1)?;
        let candidate = candidate.add(reset.add(hidden_reset)?.sigmoid()? * hidden_candidate)?.tanh()?;
        let next_hidden = candidate.lerp(&hidden, update.add(hidden_update)?.sigmoid())?;
        hidden = steps.choose(step, next_hidden, &hidden)?;
        outputs[step] = hidden.clone();
    }
    Ok((Tensor::stack(&outputs, 0)?, [hidden]))
}

impl Module for Gru {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

impl Layer for Gru {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (outputs, _) = self.run(x, None, None)?;
        Ok(outputs)
    }
}
