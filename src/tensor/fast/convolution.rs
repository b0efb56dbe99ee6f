//! Convolution on a GPU: an implicit GEMM on the matmul tiles, with no padded copy, or a direct kernel for depthwise
//! filters. Results are channels-last (NHWC) in memory, so that the next layer's loads are vectorised.
//!
//! A convolution, its transpose and its filters' gradient are each other's gradients, so all derivatives are here.

use super::{HandWritten, Launcher, hardware, passes_self_test};
use crate::gpu::{Hardware, Tile};
use crate::graph::View;
use crate::kernel::Reduction::Sum;
use crate::layout::Layout;
use crate::tensor::tape::{Reads, Rule};
use crate::{ConvOptions, DType, Device, Error, Result, Tensor, no_grad};

static ON_TILES: HandWritten = HandWritten {
    name: "convolution",
    shader: include_str!("../../../shaders/convolution.wgsl"),
    is_tiled: true,
    on_cpu: None,
};
static DEPTHWISE: HandWritten = HandWritten {
    name: "depthwise",
    shader: include_str!("../../../shaders/depthwise.wgsl"),
    is_tiled: true,
    on_cpu: None,
};

const QUAD: usize = 4;
const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];
const CHANNELS_FIRST: [usize; 4] = [0, 3, 1, 2];

/// The shapes of a convolution's three tensors, in NCHW order.
#[derive(Clone, Copy)]
pub struct Convolution {
    pub input: [usize; 4],
    pub filters: [usize; 4],
    pub output: [usize; 4],
    pub options: ConvOptions,
}

/// Which tensor to compute from the other two. `Input` and `Filters` mean their gradients. The other two are given in
/// the order input, filters, output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    Input,
    Filters,
    Output,
}

impl Convolution {
    /// Whether these kernels can run it. lavapipe and the CPU are faster on a padded copy.
    pub fn suits(&self, dtype: DType, device: &Device) -> bool {
        hardware(device).is_some_and(|hardware| hardware.policy.layer_families && self.fits(dtype, hardware))
    }

    fn fits(&self, dtype: DType, hardware: &Hardware) -> bool {
        /// The shaders' quotients, and the positions in a padded image, stay below this.
        const LARGEST: usize = 1 << 20;
        let Self { input, filters, output, options } = *self;
        let fits = |shape: [usize; 4], dtype: DType| {
            let bytes = shape.iter().fold(dtype.bytes(), |bytes, &size| bytes.saturating_mul(size as u64));
            shape.iter().all(|size| (1..LARGEST).contains(size)) && bytes <= hardware.can.window_bytes()
        };
        let steps = [options.stride, options.dilation, options.padding[0], options.padding[1]];
        dtype.is_float()
            && fits(input, dtype)
            && fits(output, dtype)
            && fits(filters, DType::F32)
            && steps.as_flattened().iter().all(|&step| step < LARGEST / 32)
            && filters[2] * filters[3] * filters[1].max(filters[0] / options.groups) <= hardware.can.loop_steps
            && self.windows().div_ceil(hardware.can.loop_steps) <= self.most_parts(hardware)
    }

    /// The filters' gradient is f32, and the others have the dtype of what is given.
    pub fn run(self, wanted: Wanted, given: [&Tensor; 2]) -> Result<Tensor> {
        let hardware = hardware(given[0].device()).ok_or_else(unsuited)?;
        let dtype = given[0].dtype().promote(given[1].dtype());
        let first = given[0].cast(dtype)?;
        let second = given[1].cast(dtype)?;
        let (source, other) = if wanted == Wanted::Input { (second, first) } else { (first, second) };
        let (source, other, result) = if self.widens_channels(wanted, dtype, hardware) {
            no_grad(|| self.launch_widened(wanted, source, other, hardware))?
        } else {
            // Channels that cannot be loaded four at a time are read in place, with no NHWC copy.
            let is_thin = !source.shape()[1].is_multiple_of(4) && source.layout().covers(source.view().node.len);
            let source =
                if is_thin { source.in_buffer()?.with_step(source.step().cloned()) } else { channels_last(&source)? };
            let other = channels_last(&other)?;
            let result = no_grad(|| self.launch(wanted, &source, &other, hardware))?;
            (source, other, result)
        };

        let rule = Rule::own(Reads::Inputs, move |context| {
            let first = context.input(0)?;
            let second = context.input(1)?;
            let dy = context.dy;
            context.each(|index| match (wanted, index) {
                (Wanted::Output, 0) => self.run(Wanted::Input, [&second, dy]),
                (Wanted::Output, _) => self.run(Wanted::Filters, [&first, dy]),
                (Wanted::Input, 0) => self.run(Wanted::Filters, [dy, &second]),
                (Wanted::Input, _) => self.run(Wanted::Output, [dy, &first]),
                (Wanted::Filters, 0) => self.run(Wanted::Input, [dy, &second]),
                (Wanted::Filters, _) => self.run(Wanted::Output, [&first, dy]),
            })
        });
        let inputs = if wanted == Wanted::Input { [&other, &source] } else { [&source, &other] };
        Ok(result.made_by(rule, &inputs))
    }

    /// Whether to pad an image's two or three channels to four. Tensor cores would stall on f16 values loaded one by
    /// one.
    fn widens_channels(&self, wanted: Wanted, dtype: DType, hardware: &Hardware) -> bool {
        let is_image = (2..QUAD).contains(&self.input[1]) && self.options.groups == 1 && wanted != Wanted::Input;
        is_image && dtype == DType::F16 && hardware.tensor_cores.is_some() && self.widened().fits(dtype, hardware)
    }

    fn widened(mut self) -> Self {
        self.input[1] = QUAD;
        self.filters[1] = QUAD;
        self
    }

    /// Launches with the channels padded to four. Returns `source` and `other` as the tape should save them, and the
    /// result.
    fn launch_widened(
        &self,
        wanted: Wanted,
        source: Tensor,
        other: Tensor,
        hardware: &Hardware,
    ) -> Result<(Tensor, Tensor, Tensor)> {
        let channels = self.input[1];
        let wide = self.widened();
        if wanted == Wanted::Output {
            let padded = with_four_channels(&source)?;
            let result = wide.launch(wanted, &padded, &with_four_channels(&other)?, hardware)?;
            return Ok((padded.narrow(1, 0, channels).with_step(source.step().cloned()), other, result));
        }
        // The forward pass left room for a fourth channel. What lies there only reaches gradients that are dropped.
        let in_place = Layout { shape: wide.input[..].into(), ..source.layout().clone() };
        let has_room = in_place.permute(&CHANNELS_LAST).is_whole(source.view().node.len);
        let padded = match has_room {
            true => Tensor::from_parts(View { layout: in_place, ..source.view().clone() }, source.device(), None)
                .in_buffer()?,
            false => with_four_channels(&source)?,
        };
        let other = channels_last(&other)?;
        let result = wide.launch(wanted, &padded, &other, hardware)?.narrow(1, 0, channels);
        Ok((source, other, result))
    }

    fn windows(&self) -> usize {
        self.output[0] * self.output[2] * self.output[3]
    }

    fn flops(&self) -> f64 {
        2.0 * self.windows() as f64 * self.filters.iter().product::<usize>() as f64
    }

    /// How many split-K partial sums of the filters' gradient fit in one binding.
    fn most_parts(&self, hardware: &Hardware) -> usize {
        (hardware.can.window_bytes() / 4) as usize / self.filters.iter().product::<usize>()
    }

    fn launch(&self, wanted: Wanted, source: &Tensor, other: &Tensor, hardware: &Hardware) -> Result<Tensor> {
        let [out, channels, down, across] = self.filters;
        let groups = self.options.groups;
        let is_transposed = wanted == Wanted::Input;
        let is_filter_gradient = wanted == Wanted::Filters;
        let is_depthwise = channels == 1 && groups > 1;
        let [channels, outputs] = if is_transposed { [out / groups, channels] } else { [channels, out / groups] };
        let [images, _, height, width] = if is_transposed { self.input } else { self.output };
        let phases = if is_transposed { self.options.stride } else { [1; 2] };
        let windows = [height.div_ceil(phases[0]), width.div_ceil(phases[1])];
        let all_windows = images * windows[0] * windows[1];
        let window_len = down * across * channels;

        // The matmul's `[batch, rows, columns, inner]`.
        let mut sizes = match is_filter_gradient {
            true => [groups, outputs, window_len, all_windows],
            false => [groups * phases[0] * phases[1], all_windows, outputs, window_len],
        };
        let cores = hardware.tensor_cores.filter(|_| source.dtype() == DType::F16 && !is_depthwise);
        let mut tile = Tile::candidates(sizes, cores, hardware)[0];
        let variant = format!("convolution's {wanted:?} in {tile}");
        let prove = |device: &Device| gives_known_answer(wanted, device);
        if tile.tensor_cores.is_some() && !passes_self_test(variant, Some(tile), source.device(), prove)? {
            tile = Tile::candidates(sizes, None, hardware)[0];
        }
        let parts = match is_depthwise {
            true => (hardware.policy.busy_invocations / (out * window_len)).min(all_windows / 16),
            false => tile.parts(sizes, hardware),
        };
        let parts = parts.max(all_windows.div_ceil(hardware.can.loop_steps)).min(self.most_parts(hardware));
        let part_len = if is_filter_gradient { all_windows.div_ceil(parts) } else { all_windows };
        let parts = all_windows.div_ceil(part_len);
        sizes[0] *= parts;

        let (shape, dtype) = match is_filter_gradient {
            true => (vec![parts, out, down, across, channels], DType::F32),
            false => (vec![images, height, width, groups * outputs], source.dtype()),
        };
        let widest = |len: usize, most: usize| [most, 4].into_iter().find(|&x| len.is_multiple_of(x) && !is_depthwise);
        let source_pack = widest(channels, tile.pack()).filter(|_| is_channels_last(source)).unwrap_or(1);
        let other_pack = widest(if wanted == Wanted::Output { window_len } else { outputs }, tile.pack()).unwrap_or(1);
        let result_pack = widest(sizes[2], 4).unwrap_or(1);

        let mut launcher = Launcher::new(if is_depthwise { &DEPTHWISE } else { &ON_TILES }, source.device());
        launcher.read("source", source, source_pack).read("other", other, other_pack);
        launcher.write("result", &shape, dtype, result_pack)?;
        launcher.set("TRANSPOSED", is_transposed).set("BY_FILTERS", is_filter_gradient);
        launcher
            .word("images", images)
            .word("channel_groups", groups)
            .word("channels", channels)
            .word("outputs", outputs);
        launcher.word("windows_down", windows[0]).word("windows_across", windows[1]).word("part_len", part_len);
        launcher.word("result_height", height).word("result_width", width);
        self.describe_windows(source, &mut launcher);
        launcher.matmul_flops(self.flops(), tile.tensor_cores.is_some());
        let workgroups = if is_depthwise {
            let results: usize = shape.iter().product();
            launcher.set("THREADS", hardware.can.threads).word("results", results);
            results.div_ceil(hardware.can.threads)
        } else {
            for (name, value) in tile.settings([!is_filter_gradient, wanted == Wanted::Output], "f32") {
                launcher.set(name, value);
            }
            launcher.set("SOURCE_PACK", source_pack).set("SourceItem", item_type(source.dtype(), source_pack));
            launcher.set("OTHER_PACK", other_pack).set("OtherItem", item_type(other.dtype(), other_pack));
            launcher.set("RESULT_PACK", result_pack);
            tile.count(sizes)
        };
        let result = launcher.run(workgroups)?.ok_or_else(unsuited)?.remove(0);
        if !is_filter_gradient {
            return Ok(result.permuted(&CHANNELS_FIRST));
        }
        // The sum is row-major, as parameters are.
        let partial_sums = result.permuted(&[0, 1, 4, 2, 3]);
        let sum = if parts > 1 { partial_sums.reduce(Sum, &[0])? } else { partial_sums.copy()? };
        sum.reshaped(&self.filters)
    }

    /// Sets the parameters of `shaders/windows.wgsl`.
    fn describe_windows(&self, source: &Tensor, launcher: &mut Launcher) {
        let ConvOptions { stride, dilation, padding, .. } = self.options;
        let layout = source.layout();
        // Every this many taps meet the same phase of the stride.
        let tap_step =
            |axis: usize| (1..=stride[axis]).find(|step| (step * dilation[axis]).is_multiple_of(stride[axis]));
        let pairs = [
            (["source_height", "source_width"], [layout.shape[2], layout.shape[3]]),
            (["taps_down", "taps_across"], [self.filters[2], self.filters[3]]),
            (["stride_down", "stride_across"], stride),
            (["dilation_down", "dilation_across"], dilation),
            (["padding_down", "padding_across"], padding.map(|[before, _]| before)),
            (["tap_step_down", "tap_step_across"], [0, 1].map(|axis| tap_step(axis).unwrap_or(1))),
        ];
        for (names, values) in pairs {
            launcher.word(names[0], values[0]).word(names[1], values[1]);
        }
        let stride_names = ["image_stride", "channel_stride", "row_stride", "pixel_stride"];
        for (name, &stride) in stride_names.into_iter().zip(&layout.strides) {
            launcher.word(name, stride);
        }
    }
}

fn unsuited() -> Error {
    Error::invalid("", "this derivative of a convolution is too large for the device")
}

fn item_type(dtype: DType, pack: usize) -> &'static str {
    match (dtype, pack) {
        (_, 1) => "f32",
        (_, 8) => "vec4<u32>",
        (DType::F16, _) => "vec2<u32>",
        _ => "vec4<f32>",
    }
}

fn is_channels_last(x: &Tensor) -> bool {
    x.layout().permute(&CHANNELS_LAST).is_contiguous() && x.layout().offset % 8 == 0
}

/// The same tensor, with the same step on the tape, laid out as NHWC.
fn channels_last(x: &Tensor) -> Result<Tensor> {
    let nhwc = x.detach().permuted(&CHANNELS_LAST);
    let arranged = if is_channels_last(x) { nhwc.in_buffer()? } else { nhwc.copy()? };
    Ok(arranged.permuted(&CHANNELS_FIRST).with_step(x.step().cloned()))
}

/// `x` with zeros up to four channels, which are last in memory. One kernel makes it, where padding would take two.
fn with_four_channels(x: &Tensor) -> Result<Tensor> {
    let [images, channels, height, width] = x.dims()?;
    let device = x.device();
    let spread =
        x.detach().permuted(&CHANNELS_LAST).unsqueeze(3)?.broadcast_to([images, height, width, QUAD, channels])?;
    let is_same_channel =
        Tensor::iota(&[QUAD, 1], device)?.broadcast_to(spread.shape())?.eq(Tensor::iota(&[channels], device)?)?;
    Ok(is_same_channel.where_cond(spread, 0)?.reduce(Sum, &[4])?.squeeze(4)?.permuted(&CHANNELS_FIRST))
}

/// The known-answer test: a strided convolution of small integers, or one of its gradients, must equal the CPU's
/// exactly.
fn gives_known_answer(wanted: Wanted, device: &Device) -> Result<bool> {
    let answer = |device: &Device| -> Result<Vec<f32>> {
        let input = |shape: [usize; 4]| {
            let values: Vec<f32> =
                (0..shape.iter().product()).map(|at: usize| (at * at / 3 % 3) as f32 - 1.0).collect();
            Tensor::from_slice(&values, shape, &Device::cpu())?.cast(DType::F16)?.to_device(device)?.with_grad()
        };
        let x = input([5, 8, 7, 7])?;
        let filters = input([24, 8, 3, 3])?;
        let dy = input([5, 24, 4, 4])?.detach();
        let y = crate::tensor::tape::tracking(true, || x.conv2d(&filters, ConvOptions::new().stride(2).padding(1)))?;
        match wanted {
            Wanted::Output => y.to_vec(),
            Wanted::Input => y.vjp(&dy, &[&x])?[0].to_vec(),
            Wanted::Filters => y.vjp(&dy, &[&filters])?[0].to_vec(),
        }
    };
    Ok(answer(device)? == answer(&Device::cpu())?)
}
