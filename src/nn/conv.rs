//! Convolution layers.

use super::{Layer, by_channel, default_weights, module};
use crate::error::ensure;
use crate::layout::count;
use crate::tensor::call::{named, op};
use crate::{ConvOptions, Device, Pair, Param, Result, Tensor};

macro_rules! convolutions {
    ($($(#[$doc:meta])+ $name:ident($size:ty) = $method:ident, $weight:literal, $shape:expr;)+) => {$(
        $(#[$doc])+
        #[derive(Debug)]
        pub struct $name {
            #[doc = $weight]
            pub weight: Param,
            /// `[outputs]`.
            pub bias: Option<Param>,
            options: ConvOptions,
        }
        module!($name { weight, bias, .. });

        impl $name {
            /// A layer with a bias, from `inputs` channels to `outputs`, with filters of `size`.
            #[track_caller]
            pub fn new(inputs: usize, outputs: usize, size: $size, options: ConvOptions, device: &Device) -> Result<Self> {
                named(concat!(stringify!($name), "::new"), &[], || {
                    let groups = options.groups;
                    ensure!(
                        groups > 0 && inputs % groups == 0 && outputs % groups == 0,
                        "{inputs} and {outputs} channels do not both divide into {groups} groups"
                    );
                    let shape: Vec<usize> = $shape(inputs, outputs, groups, size);
                    ensure!(!shape[2..].contains(&0), "filters of size {:?} are empty", &shape[2..]);
                    let fan_in = count(&shape[1..]);
                    let weight = default_weights(&shape, fan_in, device)?;
                    Ok(Self { weight, bias: Some(default_weights(&[outputs], fan_in, device)?), options })
                })
            }

            /// Removes the bias.
            #[must_use]
            pub fn without_bias(self) -> Self {
                Self { bias: None, ..self }
            }
        }

        impl Layer for $name {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                op(stringify!($name), &[x], || {
                    let y = x.$method(&self.weight.value_for(x)?, self.options)?;
                    match &self.bias {
                        Some(bias) => y + by_channel(&bias.value_for(x)?, x.rank()),
                        None => Ok(y),
                    }
                })
            }
        }
    )+};
}

convolutions! {
    /// A convolution over `[batch, channels, length]`.
    Conv1d(usize) = conv1d, "`[outputs, inputs / groups, size]`.",
        |inputs, outputs, groups, size| vec![outputs, inputs / groups, size];

    /// A convolution over `[batch, channels, height, width]`.
    ///
    /// ```
    /// # use tilegrad::{ConvOptions, Device, Tensor, nn::{Conv2d, Layer}};
    /// # let device = Device::cpu();
    /// let conv = Conv2d::new(3, 8, 3, ConvOptions::new().stride(2).padding(1), &device)?;
    /// assert_eq!(conv.forward(&Tensor::randn([1, 3, 8, 8], &device)?)?.shape(), [1, 8, 4, 4]);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    Conv2d(impl Pair) = conv2d, "`[outputs, inputs / groups, height, width]`.",
        |inputs, outputs, groups, size| filters(outputs, inputs / groups, size);

    /// A transposed convolution over `[batch, channels, length]`, which lengthens by its stride.
    ConvTranspose1d(usize) = conv_transpose1d, "`[inputs, outputs / groups, size]`.",
        |inputs, outputs, groups, size| vec![inputs, outputs / groups, size];

    /// A transposed convolution over `[batch, channels, height, width]`, which enlarges by its stride.
    ConvTranspose2d(impl Pair) = conv_transpose2d, "`[inputs, outputs / groups, height, width]`.",
        |inputs, outputs, groups, size| filters(inputs, outputs / groups, size);
}

fn filters(count: usize, channels: usize, size: impl Pair) -> Vec<usize> {
    [[count, channels], size.pair()].concat()
}
