//! How a window moves over its input.

use crate::Result;
use crate::error::ensure;
use crate::layout::Layout;

/// A size for height and width: one `usize` for both, or `[height, width]`.
pub trait Pair: Copy + sealed::Pair {}
impl<T: Copy + sealed::Pair> Pair for T {}

pub(crate) mod sealed {
    pub trait Pair {
        fn pair(&self) -> [usize; 2];
    }

    impl Pair for usize {
        fn pair(&self) -> [usize; 2] {
            [*self; 2]
        }
    }

    impl Pair for [usize; 2] {
        fn pair(&self) -> [usize; 2] {
            *self
        }
    }
}

/// How a convolution moves over its input: `ConvOptions::new().stride(2).padding(1)`.
/// A one-dimensional convolution uses the width's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct ConvOptions {
    pub(crate) stride: [usize; 2],
    pub(crate) padding: [[usize; 2]; 2],
    pub(crate) output_padding: [usize; 2],
    pub(crate) dilation: [usize; 2],
    pub(crate) groups: usize,
}

impl Default for ConvOptions {
    fn default() -> Self {
        Self { stride: [1; 2], padding: [[0; 2]; 2], output_padding: [0; 2], dilation: [1; 2], groups: 1 }
    }
}

impl ConvOptions {
    /// Stride 1, no padding, no dilation, one group.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Pair) -> Self {
        Self { stride: stride.pair(), ..self }
    }

    /// Zeros added on both sides.
    pub fn padding(self, padding: impl Pair) -> Self {
        self.uneven_padding(padding.pair().map(|pad| [pad; 2]))
    }

    /// Zeros added as `[[top, bottom], [left, right]]`.
    pub fn uneven_padding(self, padding: [[usize; 2]; 2]) -> Self {
        Self { padding, ..self }
    }

    /// Extra size at the far end of a transposed convolution's result.
    pub fn output_padding(self, output_padding: impl Pair) -> Self {
        Self { output_padding: output_padding.pair(), ..self }
    }

    /// The spacing between a filter's elements.
    pub fn dilation(self, dilation: impl Pair) -> Self {
        Self { dilation: dilation.pair(), ..self }
    }

    /// The number of groups of channels that are convolved separately.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// The extent of a dilated filter along `axis`.
    pub(crate) fn reach(&self, kernel_size: [usize; 2], axis: usize) -> usize {
        (kernel_size[axis] - 1).saturating_mul(self.dilation[axis]).saturating_add(1)
    }

    pub(super) fn check(&self, kernel_size: [usize; 2]) -> Result<()> {
        let Self { stride, dilation, groups, .. } = *self;
        ensure!(
            [kernel_size, stride, dilation, [groups; 2]]
                .as_flattened()
                .iter()
                .all(|size| (1..=super::MAX_LEN).contains(size)),
            "window {kernel_size:?}, stride {stride:?}, dilation {dilation:?} and groups {groups} must all be positive sizes"
        );
        Ok(())
    }

    /// From `[…, height, width]` to `[…, windows down, windows across, kernel height, kernel width]`.
    pub(super) fn windows_of(&self, layout: &Layout, kernel_size: [usize; 2]) -> Layout {
        let first = layout.shape.len() - 2;
        let windows = [0, 1].map(|axis| {
            let count = (layout.shape[first + axis] - self.reach(kernel_size, axis)) / self.stride[axis] + 1;
            (count, layout.strides[first + axis] * self.stride[axis] as i64)
        });
        let taps = [0, 1].map(|axis| (kernel_size[axis], layout.strides[first + axis] * self.dilation[axis] as i64));
        Layout::from_dims(layout.dims().take(first).chain(windows).chain(taps), layout.offset)
    }
}
