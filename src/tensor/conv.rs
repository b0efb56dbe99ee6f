//! Convolutions. The composed form is a contraction of the filters with a view of the padded input's windows.

use super::call::op;
use super::fast::convolution::{Convolution, Wanted};
use super::tape::{Rule, no_grad};
use super::{ConvOptions, Tensor};
use crate::error::ensure;
use crate::layout::Layout;
use crate::{DType, Result};

impl Tensor {
    /// Convolves `[batch, channels, height, width]` with filters `[out, channels / groups, height, width]`.
    ///
    /// ```
    /// # use tilegrad::{ConvOptions, Device, Tensor};
    /// # let device = Device::cpu();
    /// let x = Tensor::ones([1, 3, 8, 8], &device)?;
    /// let filters = Tensor::ones([4, 3, 3, 3], &device)?;
    /// assert_eq!(x.conv2d(&filters, ConvOptions::new().stride(2).padding(1))?.shape(), [1, 4, 4, 4]);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[track_caller]
    pub fn conv2d(&self, filters: &Self, options: ConvOptions) -> Result<Self> {
        op("conv2d", &[self, filters], || {
            ensure!(self.rank() == 4 && filters.rank() == 4, "the input and the filters must have rank 4");
            let [_, channels, _, _] = self.dims()?;
            let [out, group_channels, height, width] = filters.dims()?;
            let groups = options.groups;
            options.check([height, width])?;
            ensure!(options.output_padding == [0; 2], "output_padding is for transposed convolutions");
            ensure!(
                Some(channels) == group_channels.checked_mul(groups) && out % groups == 0,
                "{channels} channels in {groups} groups do not fit {out} filters of {group_channels} channels"
            );
            let dtype = self.dtype().promote(filters.dtype());
            let x = self.cast(dtype)?;
            let filters = filters.cast(dtype)?;
            let size = |axis: usize| {
                let [before, after] = options.padding[axis];
                let padded = x.shape()[axis + 2].checked_add(before)?.checked_add(after)?;
                Some(padded.checked_sub(options.reach([height, width], axis))? / options.stride[axis] + 1)
            };
            let output = [x.shape()[0], out, size(0).unwrap_or(0), size(1).unwrap_or(0)];
            let convolution = Convolution { input: x.dims()?, filters: filters.dims()?, output, options };
            if convolution.suits(dtype, x.device()) {
                return convolution.run(Wanted::Output, [&x, &filters]);
            }
            if options.stride != [1, 1] {
                // Here the composed gradient is the cheap one: it touches only the windows that exist.
                return x.overlapping(|x| x.pad(&options.padding, 0.0)?.correlate(&filters, options));
            }
            let padded = x.detach().pad(&options.padding, 0.0)?;
            let result = no_grad(|| padded.correlate(&filters, options))?;
            Ok(result.made_keeping(Rule::Conv(options), &[&x, &filters], vec![padded]))
        })
    }

    /// Convolves `[batch, channels, length]` with filters `[out, channels / groups, length]`.
    #[track_caller]
    pub fn conv1d(&self, filters: &Self, options: ConvOptions) -> Result<Self> {
        op("conv1d", &[self, filters], || {
            ensure!(self.rank() == 3 && filters.rank() == 3, "the input and the filters must have rank 3");
            let flat = options.stride([1, options.stride[1]]).uneven_padding([[0, 0], options.padding[1]]);
            self.unsqueeze(2)?.conv2d(&filters.unsqueeze(2)?, flat)?.squeeze(2)
        })
    }

    /// The transpose of [`conv1d`](Self::conv1d), with filters `[channels, out / groups, length]`.
    #[track_caller]
    pub fn conv_transpose1d(&self, filters: &Self, options: ConvOptions) -> Result<Self> {
        op("conv_transpose1d", &[self, filters], || {
            ensure!(self.rank() == 3 && filters.rank() == 3, "the input and the filters must have rank 3");
            let flat = options.stride([1, options.stride[1]]).uneven_padding([[0, 0], options.padding[1]]);
            let flat = flat.output_padding([0, options.output_padding[1]]);
            self.unsqueeze(2)?.conv_transpose2d(&filters.unsqueeze(2)?, flat)?.squeeze(2)
        })
    }

    /// The transpose of [`conv2d`](Self::conv2d), with filters `[channels, out / groups, height, width]`.
    #[track_caller]
    pub fn conv_transpose2d(&self, filters: &Self, options: ConvOptions) -> Result<Self> {
        op("conv_transpose2d", &[self, filters], || {
            ensure!(self.rank() == 4 && filters.rank() == 4, "the input and the filters must have rank 4");
            let [batch, channels, down, across] = self.dims()?;
            let [filter_channels, out, height, width] = filters.dims()?;
            let groups = options.groups;
            let kernel_size = [height, width];
            options.check(kernel_size)?;
            ensure!(
                channels == filter_channels && channels % groups == 0,
                "{channels} channels in {groups} groups do not fit"
            );
            ensure!(down > 0 && across > 0, "the image is empty");
            let covered = [0, 1].map(|axis| {
                ([down, across][axis] - 1)
                    .saturating_mul(options.stride[axis])
                    .saturating_add(options.reach(kernel_size, axis))
            });
            let size = [0, 1].map(|axis| covered[axis].saturating_add(options.output_padding[axis]));
            let shape = [batch, groups.saturating_mul(out), size[0], size[1]];
            super::checked_len(&shape)?;
            let kept = [0, 1].map(|axis| {
                let [before, after] = options.padding[axis];
                size[axis].saturating_sub(before).saturating_sub(after)
            });
            ensure!(!kept.contains(&0), "padding {:?} leaves nothing", options.padding);
            let input = [batch, shape[1], kept[0], kept[1]];
            let convolution = Convolution { input, filters: filters.dims()?, output: self.dims()?, options };
            let dtype = self.dtype().promote(filters.dtype());
            if convolution.suits(dtype, self.device()) {
                return convolution.run(Wanted::Input, [filters, self]);
            }

            let x = self.cast(dtype)?.reshaped(&[batch, groups, channels / groups, 1, down, across, 1, 1])?;
            let filters = filters.reshaped(&[groups, channels / groups, out, 1, 1, height, width])?;
            let canvas = Layout::contiguous(&shape).slice(2, 0, covered[0], 1).slice(3, 0, covered[1], 1);
            let windows = options.windows_of(&canvas, kernel_size);
            x.overlapping(|x| {
                let patches = x.contract(&filters, &[2])?.reshaped(&windows.shape)?;
                let zeros = Self::constant(0.0, patches.dtype(), &shape, self.device());
                let whole = zeros.add_to_region(windows, &patches)?;
                let [[top, _], [left, _]] = options.padding;
                Ok(whole.narrow(2, top, kept[0]).narrow(3, left, kept[1]))
            })
        })
    }

    /// Runs an op whose result or gradient adds up overlapping windows. f16 runs in f32, since partial sums could
    /// overflow.
    fn overlapping(&self, body: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        if self.dtype() == DType::F16 { self.in_f32(body) } else { body(self) }
    }

    /// A view of the windows of the last two axes, which are already padded.
    pub(super) fn windows(&self, kernel_size: [usize; 2], options: ConvOptions) -> Result<Self> {
        let size = &self.shape()[self.rank() - 2..];
        let reach = [0, 1].map(|axis| options.reach(kernel_size, axis));
        ensure!(size[0] >= reach[0] && size[1] >= reach[1], "a window of {reach:?} does not fit in {size:?}");
        Ok(self.viewed(|layout| options.windows_of(layout, kernel_size)))
    }

    /// The windows as `[batch, group, 1, windows down, windows across, channel, kernel height, kernel width]`.
    pub(crate) fn grouped_windows(&self, kernel_size: [usize; 2], options: ConvOptions) -> Result<Self> {
        let [batch, channels, height, width] = self.dims()?;
        let grouped = self.reshaped(&[batch, options.groups, 1, channels / options.groups, height, width])?;
        Ok(grouped.windows(kernel_size, options)?.permuted(&[0, 1, 2, 4, 5, 3, 6, 7]))
    }

    fn correlate(&self, filters: &Self, options: ConvOptions) -> Result<Self> {
        let [out, channels, height, width] = filters.dims()?;
        let windows = self.grouped_windows([height, width], options)?;
        let filters = filters.reshaped(&[options.groups, out / options.groups, 1, 1, channels, height, width])?;
        let [batch, _, _, down, across, ..] = windows.dims::<8>()?;
        windows.contract(&filters, &[5, 6, 7])?.reshaped(&[batch, out, down, across])
    }
}
