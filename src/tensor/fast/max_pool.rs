//! Max-pooling of floats as `[outer, down, across, inner]`, and its gradient, with no padded copy and no stored windows.

use std::ops::Range;

use super::{HandWritten, Host, Launcher, Pass};
use crate::cpu::threads::for_each_part;
use crate::layout::count;
use crate::{DType, Result, Tensor};

static MAX_POOL: HandWritten = HandWritten {
    name: "max pool",
    shader: include_str!("../../../shaders/max_pool.wgsl"),
    is_tiled: false,
    on_cpu: Some(on_cpu),
};

const THREADS: usize = 64;
/// One invocation walks a whole window.
const MAX_TAPS: usize = 4096;

/// The names of each axis's shader parameters, in the order of [`Axis`]'s fields.
const WORDS: [[&str; 5]; 2] = [
    ["height", "windows_down", "size_down", "step_down", "padding_down"],
    ["width", "windows_across", "size_across", "step_across", "padding_across"],
];

/// How windows lie along one axis of the images.
#[derive(Clone, Copy)]
pub struct Axis {
    pub image: usize,
    pub windows: usize,
    pub size: usize,
    pub stride: usize,
    pub padding: usize,
}

impl Axis {
    /// The part of the image that a window covers.
    fn taps(&self, window: usize) -> Range<usize> {
        let start = window * self.stride;
        start.saturating_sub(self.padding)..(start + self.size - self.padding).min(self.image)
    }
}

/// Each window's maximum and, if `with_indices`, its row-major index in the image.
pub fn maxima(x: &Tensor, axes: [Axis; 2], with_indices: bool) -> Result<Option<Vec<Tensor>>> {
    if !x.dtype().is_float() || axes[0].size.saturating_mul(axes[1].size) > MAX_TAPS {
        return Ok(None);
    }
    let (mut launcher, shape) = launcher(x, axes, Pass::Forward)?;
    launcher.set("PLACES", with_indices).write("y", &shape, x.dtype(), 1)?;
    if with_indices {
        launcher.write("places", &shape, DType::I32, 1)?;
    }
    launcher.run(count(&shape).div_ceil(THREADS))
}

/// The images' gradient, given that of the maxima and their row-major `indices`.
pub fn gradient(dy: &Tensor, indices: &Tensor, axes: [Axis; 2]) -> Result<Option<Tensor>> {
    if axes[0].size.saturating_mul(axes[1].size) > MAX_TAPS {
        return Ok(None);
    }
    let (mut launcher, shape) = launcher(dy, axes, Pass::Backward)?;
    launcher.read("places", &indices.whole()?, 1).write("y", &shape, dy.dtype(), 1)?;
    Ok(launcher.run(count(&shape).div_ceil(THREADS))?.map(|mut results| results.remove(0)))
}

/// What both passes share, and the shape of the result.
fn launcher(x: &Tensor, axes: [Axis; 2], pass: Pass) -> Result<(Launcher, [usize; 4])> {
    let gradient = pass == Pass::Backward;
    let x = x.in_buffer()?;
    let [outer, _, _, inner] = x.dims()?;
    let mut launcher = Launcher::new(&MAX_POOL, x.device());
    launcher.set("THREADS", THREADS).set("GRADIENT", gradient);
    launcher.word("outer", outer).word("inner", inner);
    for (names, Axis { image, windows, size, stride, padding }) in WORDS.into_iter().zip(axes) {
        for (name, value) in names.into_iter().zip([image, windows, size, stride, padding]) {
            launcher.word(name, value);
        }
    }
    let strides = ["outer_stride", "down_stride", "across_stride", "inner_stride"];
    for (name, &stride) in strides.into_iter().zip(&x.layout().strides) {
        launcher.word(name, stride);
    }
    launcher.read("x", &x, 1);
    let [down, across] = axes.map(|axis| if gradient { axis.image } else { axis.windows });
    Ok((launcher, [outer, down, across, inner]))
}

fn on_cpu(host: Host) {
    let [down, across] = WORDS.map(|names| {
        let [image, windows, size, stride, padding] = names.map(|name| host.word(name) as usize);
        Axis { image, windows, size, stride, padding }
    });
    let is_gradient = host.setting("GRADIENT") == 1;
    let inputs = host.inputs;
    let mut outputs = host.outputs.into_iter();
    let (x, layout) = &inputs[0];
    let y = outputs.next().unwrap_or_default();
    let inner = layout.shape[3];
    let [outer_stride, down_stride, across_stride, inner_stride] = [0, 1, 2, 3].map(|axis| layout.strides[axis]);
    let load = |outer: usize, row: usize, column: usize, channel: usize| {
        let image = layout.offset + outer as i64 * outer_stride + channel as i64 * inner_stride;
        f32::from_bits(x[(image + row as i64 * down_stride + column as i64 * across_stride) as usize])
    };
    let pooled = down.windows * across.windows * inner;
    let whole = down.image * across.image * inner;
    let windows = [down.windows, across.windows, inner];

    if is_gradient {
        let (indices, indices_layout) = &inputs[1];
        let indices = &indices[indices_layout.offset as usize..];
        return for_each_part([y], whole, whole, |first, [y]| {
            for (outer, y) in (first..).zip(y.chunks_mut(whole)) {
                y.fill(0);
                for_each_window(windows, |window, [i, j, channel]| {
                    let sum = &mut y[indices[outer * pooled + window] as usize * inner + channel];
                    *sum = (f32::from_bits(*sum) + load(outer, i, j, channel)).to_bits();
                });
            }
        });
    }
    let indices = outputs.next().unwrap_or_default();
    for_each_part([y, indices], pooled, pooled.saturating_mul(down.size * across.size), |first, [y, indices]| {
        for outer in 0..y.len() / pooled {
            for_each_window(windows, |window, [i, j, channel]| {
                let rows = down.taps(i);
                let columns = across.taps(j);
                let mut best = f32::NEG_INFINITY;
                let mut argmax = rows.start * across.image + columns.start;
                'taps: for row in rows {
                    for column in columns.clone() {
                        let value = load(first + outer, row, column, channel);
                        let here = row * across.image + column;
                        if value.is_nan() {
                            best = value;
                            argmax = here;
                            break 'taps;
                        }
                        argmax = std::hint::select_unpredictable(value > best, here, argmax);
                        best = if value > best { value } else { best };
                    }
                }
                y[outer * pooled + window] = best.to_bits();
                if let Some(stored) = indices.get_mut(outer * pooled + window) {
                    *stored = argmax as u32;
                }
            });
        }
    });
}

/// Calls `visit` with each row-major number and index of `[down, across, inner]`.
#[inline(always)]
fn for_each_window([down, across, inner]: [usize; 3], mut visit: impl FnMut(usize, [usize; 3])) {
    for i in 0..down {
        for j in 0..across {
            for channel in 0..inner {
                visit((i * across + j) * inner + channel, [i, j, channel]);
            }
        }
    }
}
