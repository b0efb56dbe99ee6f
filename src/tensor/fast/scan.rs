//! Cumulative sums and products, in one dispatch or three.

use super::{HandWritten, Host, Launcher, hardware};
use crate::cpu::threads::for_each_part;
use crate::kernel::Reduction;
use crate::layout::Layout;
use crate::{DType, Result, Tensor};

static SCAN: HandWritten = HandWritten {
    name: "scan",
    shader: include_str!("../../../shaders/scan.wgsl"),
    is_tiled: false,
    on_cpu: Some(on_cpu),
};

/// The consecutive elements that an invocation takes at a time.
const SHARE: usize = 8;
/// How many invocations cooperate on a part, if more than one does.
const LANES: usize = 128;
/// The fewest elements of a part for each invocation.
const MIN_PER_LANE: usize = 64;
/// The most elements of a part for each invocation, unless a very long axis needs more.
const MAX_PER_LANE: usize = 4096;

/// The cumulative sums or products along the middle axis of `x`, which is f32 or i32 and `[outer, len, inner]`.
pub fn running(x: &Tensor, op: Reduction) -> Result<Option<Tensor>> {
    let x = x.in_buffer()?;
    let [outer, len, inner] = x.dims()?;
    let floats = x.dtype().is_float();
    let layout = x.layout().clone();
    let scan = Scan { x: &x, layout, op, floats, of_totals: false, part_len: len };
    let Some(hardware) = hardware(x.device()) else { return scan.launch(Output::Scan, None) };
    let lanes = scan.lanes();
    let per_lane = (x.len() / (4 * hardware.policy.busy_invocations)).clamp(MIN_PER_LANE, MAX_PER_LANE);
    let part_len = (per_lane * lanes).max(len.isqrt()).next_multiple_of(lanes * SHARE);
    if len <= part_len.max(4 * MIN_PER_LANE) {
        return scan.launch(Output::Scan, None);
    }
    let scan = Scan { part_len, ..scan };
    let parts = len.div_ceil(part_len);
    let Some(totals) = scan.launch(Output::PartTotals, None)? else { return Ok(None) };
    let layout = Layout::contiguous(&[outer * inner, parts, 1]);
    let of_totals = Scan { x: &totals, layout, op, floats, of_totals: true, part_len: parts };
    let Some(carries) = of_totals.launch(Output::Scan, None)? else { return Ok(None) };
    scan.launch(Output::Scan, Some(&carries))
}

/// What a dispatch writes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Output {
    Scan,
    PartTotals,
}

struct Scan<'a> {
    x: &'a Tensor,
    /// The layout of the elements or, if `of_totals`, of the parts' totals, each of which is two words.
    layout: Layout,
    op: Reduction,
    floats: bool,
    of_totals: bool,
    part_len: usize,
}

impl Scan<'_> {
    /// How many invocations cooperate on a part: one if loads are coalesced anyway, or if barriers are slow.
    fn lanes(&self) -> usize {
        let is_long = self.layout.shape[1] >= 2 * LANES && self.layout.shape[2] < 16;
        let shared = hardware(self.x.device()).filter(|hardware| is_long && hardware.policy.cheap_barriers);
        shared.map_or(1, |hardware| LANES.min(hardware.can.threads))
    }

    fn launch(&self, output: Output, carries: Option<&Tensor>) -> Result<Option<Tensor>> {
        let totals = output == Output::PartTotals;
        let [outer, len, inner] = [0, 1, 2].map(|axis| self.layout.shape[axis]);
        let strides = &self.layout.strides;
        let lanes = self.lanes();
        let parts = len.div_ceil(self.part_len);
        let threads = if lanes > 1 { lanes } else { 64 };
        let mut launcher = Launcher::new(&SCAN, self.x.device());
        launcher.set("THREADS", threads).set("LANES", lanes).set("SHARE", SHARE);
        launcher.set("FLOATS", self.floats).set("PRODUCT", self.op == Reduction::Product);
        launcher.set("TOTALS", totals).set("OF_TOTALS", self.of_totals).set("CARRIES", carries.is_some());
        launcher.word("outer", outer).word("len", len).word("inner", inner);
        launcher.word("outer_stride", strides[0]).word("stride", strides[1]).word("inner_stride", strides[2]);
        launcher.word("parts", parts).word("part_len", self.part_len);
        launcher.read("x", self.x, if self.of_totals { 2 } else { 1 });
        if let Some(carries) = carries {
            launcher.read("carries", carries, 2);
        }
        match (totals, self.of_totals) {
            (true, _) => launcher.write("y", &[outer * inner, parts, 2], DType::I32, 2)?,
            (_, true) => launcher.write("y", self.x.shape(), DType::I32, 2)?,
            _ => launcher.write("y", self.x.shape(), self.x.dtype(), 1)?,
        };
        let jobs = outer * parts * inner;
        Ok(launcher.run(if lanes > 1 { jobs } else { jobs.div_ceil(threads) })?.map(|mut results| results.remove(0)))
    }
}

/// A sequential scan, with floats accumulated in f64.
fn on_cpu(host: Host) {
    let float = |word| f64::from(f32::from_bits(word));
    let rounded = |total| (total as f32).to_bits();
    match (host.setting("FLOATS") == 1, host.setting("PRODUCT") == 1) {
        (true, false) => in_order(host, 0.0, |total, word| total + float(word), rounded),
        (true, true) => in_order(host, 1.0, |total, word| total * float(word), rounded),
        (false, false) => in_order(host, 0, u32::wrapping_add, |total| total),
        (false, true) => in_order(host, 1, u32::wrapping_mul, |total| total),
    }
}

fn in_order<T: Copy + Sync>(
    mut host: Host,
    empty: T,
    combine: impl Fn(T, u32) -> T + Sync,
    word_of: impl Fn(T) -> u32 + Sync,
) {
    let (x, layout) = &host.inputs[0];
    let len = layout.shape[1];
    let inner = layout.shape[2];
    let lines = if inner == 1 { layout.permute(&[0, 2, 1]) } else { layout.clone() };
    for_each_part([&mut *host.outputs[0]], len * inner, len * inner, |first, [y]| {
        let mut copy = Vec::new();
        let mut totals = vec![empty; inner];
        for (outer, y) in (first..).zip(y.chunks_mut(len * inner)) {
            if inner == 1 {
                let mut total = empty;
                for (y, &word) in y.iter_mut().zip(lines.row_of(x, outer, &mut copy)) {
                    total = combine(total, word);
                    *y = word_of(total);
                }
                continue;
            }
            totals.fill(empty);
            for (at, y) in (outer * len..).zip(y.chunks_mut(inner)) {
                for ((y, total), &word) in y.iter_mut().zip(&mut totals).zip(lines.row_of(x, at, &mut copy)) {
                    *total = combine(*total, word);
                    *y = word_of(*total);
                }
            }
        }
    });
}
