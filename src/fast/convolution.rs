//! Convolution on a card: an implicit product on the matmul tiles, with no padded copy, or a direct kernel for
//! depthwise filters. Results have their channels last in memory, which makes the next layer's loads wide.
//!
//! A convolution, its transpose and its filters' gradient are each other's gradients, so all derivatives are here.

use super::{Family, Launcher, hardware, proven_tensor_cores};
use crate::gpu::{Hardware, Tile};
use crate::kernel::Reduction::Sum;
use crate::tensor::tape::{Reads, Rule};
use crate::{ConvOptions, DType, Device, Error, Result, Tensor, no_grad};

static ON_TILES: Family = Family {
    name: "convolution",
    shader: include_str!("../../shaders/convolution.wgsl"),
    is_tiled: true,
    on_cpu: None,
};
static DEPTHWISE: Family =
    Family { name: "depthwise", shader: include_str!("../../shaders/depthwise.wgsl"), is_tiled: true, on_cpu: None };

const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];
const CHANNELS_FIRST: [usize; 4] = [0, 3, 1, 2];

/// The shapes of a convolution's three tensors, channels first.
#[derive(Clone, Copy)]
pub struct Convolution {
    pub input: [usize; 4],
    pub filters: [usize; 4],
    pub output: [usize; 4],
    pub options: ConvOptions,
}

/// Which of the three is made from the other two, which are given in the order of input, filters and output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    Input,
    Filters,
    Output,
}

impl Convolution {
    /// Whether these kernels can run it. lavapipe and the CPU are faster on a padded copy.
    pub fn suits(&self, dtype: DType, device: &Device) -> bool {
        /// The shaders' quotients, and the places in a padded image, stay below this.
        const LARGEST: usize = 1 << 20;
        /// One dispatch cannot be cut, so a far longer one is left to the composed form.
        const MOST_DISPATCHES: f64 = 8.0;
        let Some(hardware) = hardware(device).filter(|hardware| !hardware.policy.is_lavapipe()) else { return false };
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
            && self.flops() <= MOST_DISPATCHES * hardware.dispatch_cost
    }

    /// The filters' gradient is f32, and the others have the dtype of what is given.
    pub fn run(self, wanted: Wanted, given: [&Tensor; 2]) -> Result<Tensor> {
        let hardware = hardware(given[0].device()).ok_or_else(unsuited)?;
        let dtype = given[0].dtype().promote(given[1].dtype());
        let [first, second] = [given[0].cast(dtype)?, given[1].cast(dtype)?];
        let (source, other) = if wanted == Wanted::Input { (second, first) } else { (first, second) };
        // A few channels are gathered from wherever they lie.
        let is_thin = !source.shape()[1].is_multiple_of(4) && source.layout().covers(source.view().node.len);
        let source =
            if is_thin { source.in_buffer()?.with_step(source.step().cloned()) } else { channels_last(&source)? };
        let other = channels_last(&other)?;
        let result = no_grad(|| self.launch(wanted, &source, &other, hardware))?;

        let rule = Rule::own(Reads::Inputs, move |context| {
            let (first, second, dy) = (context.input(0)?, context.input(1)?, context.dy);
            context.each(|place| match (wanted, place) {
                (Wanted::Output, 0) => self.run(Wanted::Input, [&second, dy]),
                (Wanted::Output, _) => self.run(Wanted::Filters, [&first, dy]),
                (Wanted::Input, 0) => self.run(Wanted::Filters, [dy, &second]),
                (Wanted::Input, _) => self.run(Wanted::Output, [dy, &first]),
                (Wanted::Filters, 0) => self.run(Wanted::Input, [dy, &second]),
                (Wanted::Filters, _) => self.run(Wanted::Output, [&first, dy]),
            })
        });
        Ok(result.made_by(rule, &if wanted == Wanted::Input { [&other, &source] } else { [&source, &other] }))
    }

    fn windows(&self) -> usize {
        self.output[0] * self.output[2] * self.output[3]
    }

    fn flops(&self) -> f64 {
        2.0 * self.windows() as f64 * self.filters.iter().product::<usize>() as f64
    }

    /// The sets of partial sums of the filters' gradient that one binding holds.
    fn most_parts(&self, hardware: &Hardware) -> usize {
        (hardware.can.window_bytes() / 4) as usize / self.filters.iter().product::<usize>()
    }

    fn launch(&self, wanted: Wanted, source: &Tensor, other: &Tensor, hardware: &Hardware) -> Result<Tensor> {
        let ([out, channels, down, across], groups) = (self.filters, self.options.groups);
        let (is_transposed, by_filters, is_depthwise) =
            (wanted == Wanted::Input, wanted == Wanted::Filters, channels == 1 && groups > 1);
        let [channels, outputs] = if is_transposed { [out / groups, channels] } else { [channels, out / groups] };
        let [images, _, height, width] = if is_transposed { self.input } else { self.output };
        let phases = if is_transposed { self.options.stride } else { [1; 2] };
        let windows = [height.div_ceil(phases[0]), width.div_ceil(phases[1])];
        let (all_windows, window_len) = (images * windows[0] * windows[1], down * across * channels);

        let mut sizes = match by_filters {
            true => [groups, outputs, window_len, all_windows],
            false => [groups * phases[0] * phases[1], all_windows, outputs, window_len],
        };
        let on_tensor_cores = source.dtype() == DType::F16 && !is_depthwise;
        let cores = on_tensor_cores.then(|| proven_tensor_cores("convolution", source.device(), gives_known_answer));
        let tile = Tile::candidates(sizes, cores.flatten(), hardware)[0];
        let parts = match is_depthwise {
            true => (hardware.policy.busy_invocations / (out * window_len)).min(all_windows / 16),
            false => tile.parts(sizes, hardware),
        };
        let parts = parts.max(all_windows.div_ceil(hardware.can.loop_steps)).min(self.most_parts(hardware));
        let part_len = if by_filters { all_windows.div_ceil(parts) } else { all_windows };
        let parts = all_windows.div_ceil(part_len);
        sizes[0] *= parts;

        let (shape, dtype) = match by_filters {
            true => (vec![parts, out, down, across, channels], DType::F32),
            false => (vec![images, height, width, groups * outputs], source.dtype()),
        };
        let pack_if = |whole: bool, pack: usize| if whole && !is_depthwise { pack } else { 1 };
        let source_pack = pack_if(channels.is_multiple_of(tile.pack()) && is_channels_last(source), tile.pack());
        let other_line = if wanted == Wanted::Output { window_len } else { outputs };
        let other_pack = pack_if(other_line.is_multiple_of(tile.pack()), tile.pack());
        let result_pack = pack_if(sizes[2].is_multiple_of(4), 4);

        let mut launcher = Launcher::new(if is_depthwise { &DEPTHWISE } else { &ON_TILES }, source.device());
        launcher.read("source", source, source_pack).read("other", other, other_pack);
        launcher.write("result", &shape, dtype, result_pack)?.set("Result", dtype);
        launcher.set("TRANSPOSED", is_transposed).set("BY_FILTERS", by_filters);
        launcher
            .word("images", images)
            .word("channel_groups", groups)
            .word("channels", channels)
            .word("outputs", outputs);
        launcher.word("windows_down", windows[0]).word("windows_across", windows[1]).word("part_len", part_len);
        launcher.word("result_height", height).word("result_width", width);
        self.describe_windows(source, &mut launcher);
        launcher.products(self.flops(), tile.tensor_cores.is_some());
        let workgroups = if is_depthwise {
            let results: usize = shape.iter().product();
            launcher.set("THREADS", hardware.can.threads).word("results", results);
            results.div_ceil(hardware.can.threads)
        } else {
            for (name, value) in tile.settings([!by_filters, wanted == Wanted::Output], "f32") {
                launcher.set(name, value);
            }
            launcher.set("SOURCE_PACK", source_pack).set("SourceItem", item_type(source.dtype(), source_pack));
            launcher.set("OTHER_PACK", other_pack).set("OtherItem", item_type(other.dtype(), other_pack));
            launcher.set("RESULT_PACK", result_pack);
            tile.count(sizes)
        };
        let result = launcher.run(workgroups)?.ok_or_else(unsuited)?.remove(0);
        if !by_filters {
            return Ok(result.permuted(&CHANNELS_FIRST));
        }
        // The sum is row-major, as parameters are.
        let partial_sums = result.permuted(&[0, 1, 4, 2, 3]);
        if parts > 1 { partial_sums.reduce(Sum, &[0])? } else { partial_sums.copy()? }.reshaped(&self.filters)
    }

    /// The words of `shaders/windows.wgsl`.
    fn describe_windows(&self, source: &Tensor, launcher: &mut Launcher) {
        let (ConvOptions { stride, dilation, padding, .. }, layout) = (self.options, source.layout());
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
        for (name, &stride) in
            ["image_stride", "channel_stride", "row_stride", "pixel_stride"].into_iter().zip(&layout.strides)
        {
            launcher.word(name, stride);
        }
    }
}

fn unsuited() -> Error {
    Error::invalid("", "this derivative of a convolution is too large for the device")
}

fn item_type(dtype: DType, pack: usize) -> &'static str {
    match (dtype, pack) {
        (_, 8) => "vec4<u32>",
        (DType::F16, 4) => "vec4<f16>",
        (DType::F16, _) => "f16",
        (_, 4) => "vec4<f32>",
        _ => "f32",
    }
}

fn is_channels_last(x: &Tensor) -> bool {
    x.layout().permute(&CHANNELS_LAST).is_contiguous() && x.layout().offset % 8 == 0
}

/// The same tensor, gradient and all, laid out with its second axis last.
fn channels_last(x: &Tensor) -> Result<Tensor> {
    let turned = x.detach().permuted(&CHANNELS_LAST);
    let arranged = if is_channels_last(x) { turned.in_buffer()? } else { turned.copy()? };
    Ok(arranged.permuted(&CHANNELS_FIRST).with_step(x.step().cloned()))
}

/// A strided convolution of small whole numbers and both its gradients, which must equal the CPU's exactly.
fn gives_known_answer(device: &Device) -> Result<bool> {
    let answers = |device: &Device| -> Result<Vec<Vec<f32>>> {
        let input = |shape: [usize; 4]| {
            let values: Vec<f32> =
                (0..shape.iter().product()).map(|at: usize| (at * at / 3 % 3) as f32 - 1.0).collect();
            Tensor::from_slice(&values, shape, &Device::cpu())?.cast(DType::F16)?.to_device(device)?.with_grad()
        };
        let (x, filters, dy) = (input([2, 8, 7, 7])?, input([16, 8, 3, 3])?, input([2, 16, 4, 4])?.detach());
        let y = crate::tensor::tape::tracking(true, || x.conv2d(&filters, ConvOptions::new().stride(2).padding(1)))?;
        y.vjp(&dy, &[&x, &filters])?.iter().chain([&y]).map(Tensor::to_vec).collect()
    };
    Ok(answers(device)? == answers(&Device::cpu())?)
}
