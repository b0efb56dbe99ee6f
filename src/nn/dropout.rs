//! Dropout.

use super::{Layer, Mode, Module, Visitor};
use crate::tensor::call::op;
use crate::{Error, Result, Tensor};

/// In training, zeroes elements at random and scales up the rest. In evaluation it passes its input on.
///
/// ```
/// # use tilegrad::{Device, Tensor, nn::{Dropout, Layer, Module}};
/// # let device = Device::cpu();
/// let dropout = Dropout::new(0.5)?;
/// dropout.set_training(false);
/// assert_eq!(dropout.forward(&Tensor::ones([2], &device)?)?.to_vec::<f32>()?, [1.0, 1.0]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct Dropout {
    probability: f64,
    mode: Mode,
}

impl Module for Dropout {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("mode", &self.mode);
        visitor.has_dropout |= self.probability > 0.0;
    }
}

impl Dropout {
    /// A layer that zeroes each element with the given probability.
    pub fn new(probability: f64) -> Result<Self> {
        if !(0.0..=1.0).contains(&probability) {
            return Err(Error::invalid("Dropout::new", format!("probability {probability} is not between 0 and 1")));
        }
        Ok(Self { probability, mode: Mode::default() })
    }

    /// The same mode with another probability.
    pub(super) fn with_probability(self, probability: f64) -> Result<Self> {
        Ok(Self { mode: self.mode, ..Self::new(probability)? })
    }

    /// The probability that applies in the present mode.
    pub fn rate(&self) -> f64 {
        if self.mode.is_training() { self.probability } else { 0.0 }
    }
}

impl Layer for Dropout {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if self.rate() == 0.0 {
            return Ok(x.clone());
        }
        op("Dropout", &[x], || x.dropped_out(self.probability))
    }
}
