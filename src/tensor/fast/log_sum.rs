//! Cross-entropy's losses from one pass over the logits, in their own type.

use pulp::{Arch, Simd, WithSimd};

use super::{HandWritten, Host, Launcher, hardware};
use crate::cpu::threads::for_each_part;
use crate::kernel::math;
use crate::{DType, Result, Tensor};

static LOG_SUM: HandWritten = HandWritten {
    name: "log sum",
    shader: include_str!("../../../shaders/log_sum.wgsl"),
    is_tiled: false,
    on_cpu: Some(on_cpu),
};

/// The fuser does as well on shorter rows, and a workgroup's loop would be too long on longer ones.
const CLASSES: std::ops::RangeInclusive<usize> = 256..=1 << 24;
/// The loads that an invocation has in flight at once.
const SHARE: usize = 8;

/// For each row of `logits`, in the shape of `labels`: its loss, its maximum, and `log(sum(exp(logit - maximum)))`.
pub fn losses(logits: &Tensor, labels: &Tensor, ignored: i32, smoothing: f64) -> Result<Option<[Tensor; 3]>> {
    let rows = labels.len();
    let classes = logits.size(-1)?;
    let hardware = hardware(logits.device());
    if !CLASSES.contains(&classes) || hardware.is_some_and(|hardware| !hardware.policy.layer_families) {
        return Ok(None);
    }
    let Some(layout) = logits.layout().reshape(&[rows, classes]) else { return Ok(None) };
    let x = logits.reshaped(&layout.shape)?.in_buffer()?;
    let flat = labels.in_buffer()?.reshaped(&[rows])?;
    let threads = hardware.map_or(1, |hardware| hardware.can.threads.min(if classes > 4096 { 256 } else { 64 }));
    let mut launcher = Launcher::new(&LOG_SUM, x.device());
    launcher.set("THREADS", threads).set("SHARE", SHARE).set("SMOOTHED", smoothing > 0.0);
    launcher.word("classes", classes).word("ignored", ignored).float("smoothing", smoothing);
    launcher.word("row_stride", x.layout().strides[0]).word("stride", x.layout().strides[1]).read("x", &x, 1);
    launcher.word("label_stride", flat.layout().strides[0]).read("labels", &flat, 1);
    for name in ["losses", "tops", "log_sums"] {
        launcher.write(name, labels.shape(), DType::F32, 1)?;
    }
    Ok(launcher.run(rows)?.and_then(|results| results.try_into().ok()))
}

fn on_cpu(mut host: Host) {
    let classes = host.word("classes") as usize;
    let ignored = host.word("ignored");
    let smoothing = f32::from_bits(host.word("smoothing"));
    let ([(x, layout), (labels, by_row)], [losses, row_maxima, log_sums]) = (&host.inputs[..], &mut host.outputs[..])
    else {
        return;
    };
    for_each_part([losses, row_maxima, log_sums], 1, classes, |first, [losses, row_maxima, log_sums]| {
        let mut copy = Vec::new();
        for at in 0..losses.len() {
            let logits: &[f32] = bytemuck::cast_slice(layout.row_of(x, first + at, &mut copy));
            let label = labels[by_row.position(first + at) as usize];
            // A NaN is skipped here, and shows in the sum.
            let row_max = fold(logits, f32::MIN, |x| x, |row_max, x| if x > row_max { x } else { row_max });
            let log_sum = libm::logf(fold(logits, 0.0, |x| math::exp(x - row_max), |sum, x| sum + x));
            let mut expected = 0.0;
            if smoothing < 1.0 {
                expected += (logits[(label as usize).min(classes - 1)] - row_max) * (1.0 - smoothing);
            }
            if smoothing > 0.0 {
                expected += fold(logits, 0.0, |x| x - row_max, |sum, x| sum + x) / classes as f32 * smoothing;
            }
            let loss = if label == ignored { 0.0 } else { log_sum - expected };
            losses[at] = loss.to_bits();
            row_maxima[at] = row_max.to_bits();
            log_sums[at] = log_sum.to_bits();
        }
    });
}

/// Maps and reduces `values`, in lanes that vectorise.
fn fold(values: &[f32], empty: f32, each: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    Arch::new().dispatch(Fold { values, empty, each, combine })
}

/// A type and not a closure, which would be compiled apart from the caller that enables the wide vectors.
struct Fold<'a, E, C> {
    values: &'a [f32],
    empty: f32,
    each: E,
    combine: C,
}

impl<E: Fn(f32) -> f32, C: Fn(f32, f32) -> f32> WithSimd for Fold<'_, E, C> {
    type Output = f32;

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> f32 {
        const LANES: usize = 64;
        let mut lanes = [self.empty; LANES];
        for pack in self.values.chunks(LANES) {
            for (lane, &x) in lanes.iter_mut().zip(pack) {
                *lane = (self.combine)(*lane, (self.each)(x));
            }
        }
        lanes.into_iter().fold(self.empty, self.combine)
    }
}
