//! Long short-term memory.

mod pass;
pub(super) mod stack;

pub use stack::LstmOptions;

use super::{Layer, Module, Visitor};
use crate::tensor::call::named;
use crate::{Device, Result, Tensor};
use stack::Stack;

const GATES: usize = 4;

/// The state of an [`Lstm`]. Both tensors are `[layers * directions, batch, width]`.
#[derive(Clone, Debug)]
pub struct LstmState {
    /// The last output of each layer and direction.
    pub hidden: Tensor,
    /// The cell state.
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
/// let x = Tensor::randn([2, 5, 3], &device)?;
/// let lengths = Tensor::new([5, 2], &device)?;
/// let (outputs, last) = lstm.run(&x, Some(&lengths), None)?;
/// assert_eq!(outputs.shape(), [2, 5, 8]);
/// assert_eq!(last.hidden.shape(), [1, 2, 8]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct Lstm(Stack);

impl Lstm {
    /// One layer, in one direction.
    #[track_caller]
    pub fn new(inputs: usize, width: usize, device: &Device) -> Result<Self> {
        Self::with_options(inputs, width, LstmOptions::new(), device)
    }

    /// Several layers, or both directions.
    #[track_caller]
    pub fn with_options(inputs: usize, width: usize, options: LstmOptions, device: &Device) -> Result<Self> {
        named("Lstm::new", &[], || Stack::new(GATES, inputs, width, options, device).map(Self))
    }

    /// The outputs at every step, and the state after each sequence's last step. The state starts as zeros by default.
    ///
    /// With i32 `lengths`, `[batch]`, the steps past a sequence's length are padding: they leave its state alone
    /// whatever they hold, and their outputs are zeros.
    #[track_caller]
    pub fn run(&self, x: &Tensor, lengths: Option<&Tensor>, start: Option<&LstmState>) -> Result<(Tensor, LstmState)> {
        let start = start.map(|state| [&state.hidden, &state.cell]);
        let (outputs, [hidden, cell]) = self.0.run("Lstm", x, lengths, start, pass::run)?;
        Ok((outputs, LstmState { hidden, cell }))
    }
}

impl Module for Lstm {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

impl Layer for Lstm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (outputs, _) = self.run(x, None, None)?;
        Ok(outputs)
    }
}
