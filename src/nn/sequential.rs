//! Layers in a row.

use std::fmt;

use super::{Layer, Module, Visitor};
use crate::{Error, Result, Tensor};

/// Runs layers one after another. They are named by their indices, from 0, functions included.
///
/// A function has no parameters: a layer that a closure captures is neither trained nor saved, so give such a block a
/// struct and a [`Layer`] of its own.
///
/// ```
/// # use tilegrad::{Device, Tensor, nn::{Layer, Linear, Sequential}};
/// # let device = Device::cpu();
/// let model = Sequential::new().with(|x: &Tensor| x.flatten(1)).with(Linear::new(6, 4, &device)?).with(Tensor::relu);
/// assert_eq!(model.forward(&Tensor::ones([5, 2, 3], &device)?)?.shape(), [5, 4]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Sequential(Vec<Box<dyn Layer>>);

impl Sequential {
    /// No layers, which passes its input on.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a layer or a function at the end.
    pub fn with(mut self, layer: impl Layer + 'static) -> Self {
        self.0.push(Box::new(layer));
        self
    }

    /// The layers, in order.
    pub fn layers(&self) -> &[Box<dyn Layer>] {
        &self.0
    }
}

impl Module for Sequential {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

impl Layer for Sequential {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        // A loop, since a closure would hide the caller's line.
        let mut x = x.clone();
        for (index, layer) in self.0.iter().enumerate() {
            x = layer.forward(&x).map_err(|error| in_layer(index, error))?;
        }
        Ok(x)
    }
}

fn in_layer(index: usize, mut error: Error) -> Error {
    if let Error::Invalid { message, .. } = &mut error {
        *message += &format!("; in layer {index} of a Sequential");
    }
    error
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Sequential ")?;
        f.debug_map().entries(self.named_parameters()).finish()
    }
}
