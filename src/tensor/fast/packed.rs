//! Kernels that read quantised weights: dequantising them into a buffer, and a matmul of a few rows that reads them
//! directly.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::{HandWritten, Host, Launcher, hardware};
use crate::cpu::few_rows::{Inputs, MAX_INPUTS, Weights};
use crate::cpu::threads::for_each_part;
use crate::format::SPECS;
use crate::format::runs::{RUN, Slab};
use crate::gpu::{format_settings, format_words, rounding};
use crate::kernel::PackedAs;
use crate::{DType, Error, Format, Result, Tensor};

static DEQUANTISE: HandWritten = HandWritten {
    name: "expand",
    shader: include_str!("../../../shaders/expand.wgsl"),
    is_tiled: false,
    on_cpu: Some(dequantise_on_cpu),
};

static FEW_ROWS: HandWritten = HandWritten {
    name: "few rows",
    shader: include_str!("../../../shaders/few_rows.wgsl"),
    is_tiled: true,
    on_cpu: Some(few_rows_on_cpu),
};

const THREADS: usize = 64;
/// The groups of four weights that an invocation dequantises.
const SHARE: usize = 4;
/// How many rows of weights an invocation multiplies with each input that it has loaded.
const ROWS: usize = 4;
/// The most inputs that an invocation multiplies with each weight that it has dequantised.
const MAX_BATCH: usize = 8;

/// A slab of a quantised matrix's rows, on a device.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub format: Format,
    pub shape: [usize; 2],
    pub words: &'a Tensor,
}

impl Rows<'_> {
    /// All the rows, dequantised to `dtype`.
    pub fn dequantised(&self, dtype: DType) -> Result<Tensor> {
        let mut launcher = self.launcher(&DEQUANTISE);
        launcher.set("INDEXED", false).write("result", &self.shape, dtype, 4)?;
        launcher.dequantises(PackedAs { format: self.format, len: self.shape[0] * self.shape[1] });
        self.run_dequantise(launcher, self.shape[0])
    }

    /// An embedding lookup in this slab, whose first row is row `first` of the matrix. Each row of `table` whose index
    /// falls in the slab is replaced; the others stay.
    pub fn gathered_into(&self, table: &Tensor, indices: &Tensor, first: usize) -> Result<Tensor> {
        let mut launcher = self.launcher(&DEQUANTISE);
        launcher.set("INDEXED", true).word("first_row", first).read("indices", &indices.whole()?.in_buffer()?, 1);
        launcher.overwrite("result", table, 4)?;
        self.run_dequantise(launcher, indices.len())
    }

    fn run_dequantise(&self, mut launcher: Launcher, rows: usize) -> Result<Tensor> {
        let row_quads = self.shape[1] / 4;
        launcher.set("SHARE", SHARE).word("quads", rows * row_quads).word("row_quads", row_quads);
        let too_large =
            || Error::invalid("", format!("{rows} rows of {} weights do not fit one binding", self.shape[1]));
        Ok(launcher.run((rows * row_quads).div_ceil(THREADS * SHARE))?.ok_or_else(too_large)?.remove(0))
    }

    /// `x · selfᵀ` in f32, if `x` has so few rows that dequantising the slab would cost more.
    pub fn matmul_few_rows(&self, x: &Tensor) -> Result<Option<Tensor>> {
        let [rows, _] = self.shape;
        let inputs = x.shape()[0];
        let hardware = hardware(x.device());
        let shares_rows = hardware.is_some_and(|hardware| hardware.policy.cheap_barriers);
        // Each input's partial sums take a quad of workgroup memory for every invocation, beside any table of levels.
        let room = hardware.map_or(0, |hardware| hardware.can.workgroup_bytes / (2 * 16 * THREADS));
        let max_batch = if shares_rows { 1 << room.clamp(1, MAX_BATCH).ilog2() } else { 2 };
        // Past that, a card's tile dequantises the weights as it reads them.
        if inputs == 0 || inputs > if shares_rows { max_batch } else { MAX_INPUTS } {
            return Ok(None);
        }
        let (mut launcher, groups) = self.few_rows(x, [inputs, rows], inputs.next_power_of_two().min(max_batch))?;
        launcher.write("result", &[inputs, rows], DType::F32, 1)?;
        Ok(launcher.run(groups)?.map(|mut results| results.remove(0)))
    }

    /// The same for a stack of matrices from the `first` on, on a GPU. Each row of the f32 `result` whose index picks one of them is
    /// replaced. A row of `x` may serve several.
    pub fn matmul_picked(&self, x: &Tensor, indices: &Tensor, first: usize, result: &Tensor) -> Result<Option<Tensor>> {
        let [inputs, height] = result.dims()?;
        let (mut launcher, groups) = self.few_rows(x, [inputs, height], 1)?;
        launcher.set("GROUPED", true).word("first_matrix", first).word("repeats", inputs / x.shape()[0]);
        launcher.moves_only(self.format.bytes(inputs * height * self.shape[1]) as u64);
        launcher.read("indices", &indices.whole()?.in_buffer()?, 1).overwrite("result", result, 1)?;
        Ok(launcher.run(groups)?.map(|mut results| results.remove(0)))
    }

    /// A launch that lacks only its result, `[inputs, height]`, and its number of workgroups.
    fn few_rows(&self, x: &Tensor, [inputs, height]: [usize; 2], batch: usize) -> Result<(Launcher, usize)> {
        let columns = self.shape[1];
        let shares_rows = hardware(x.device()).is_some_and(|hardware| hardware.policy.cheap_barriers);
        let team = if shares_rows { (columns / RUN).next_power_of_two().min(THREADS / 2) } else { 1 };
        let mut launcher = self.launcher(&FEW_ROWS);
        // If each dequantised weight is rounded to 16 bits, the scale cannot be applied once to a run's sum.
        let scales_sums = self.format.is_quantized() && rounding(self.format) == "none";
        // More rows beside two inputs would not fit an Apple GPU's registers.
        let team_rows = if shares_rows { (ROWS / batch).max(1) } else { ROWS };
        launcher.set("TEAM", team).set("ROWS", team_rows).set("BATCH", batch).set("SCALES_SUMS", scales_sums);
        launcher.word("inputs", inputs).word("batches", inputs.div_ceil(batch)).word("row_runs", columns / RUN);
        launcher.word("height", height).read("x", &x.whole()?.in_buffer()?, 4);
        launcher.matmul_flops(2.0 * (inputs * height) as f64 * columns as f64, false);
        Ok((launcher, height.div_ceil(THREADS / team * team_rows) * inputs.div_ceil(batch)))
    }

    fn launcher(&self, family: &'static HandWritten) -> Launcher {
        let mut launcher = Launcher::new(family, self.words.device());
        launcher.set("THREADS", THREADS);
        self.bind(&mut launcher, 4);
        launcher
    }

    /// Gives a launch its first input: this `slab`, in items of `pack` words.
    pub(super) fn bind(&self, launcher: &mut Launcher, pack: usize) {
        let [rows, columns] = self.shape;
        for (name, setting) in format_settings(self.format) {
            launcher.set(name, setting);
        }
        for (name, word) in format_words(self.format, rows * columns) {
            launcher.word(name, word);
        }
        launcher.word("rows", rows).word("columns", columns).word("stored_as", self.format as usize);
        launcher.set("SLAB_IN_WORDS", pack == 1).read("slab", self.words, pack);
    }
}

pub(super) fn slab_of<'a>(host: &Host<'a>) -> (Slab<'a>, [usize; 2]) {
    let [rows, columns, format] = ["rows", "columns", "stored_as"].map(|name| host.word(name) as usize);
    let (words, _) = host.inputs[0];
    (Slab::new(SPECS[format].format, words, rows * columns), [rows, columns])
}

fn dequantise_on_cpu(mut host: Host) {
    let (slab, [rows, columns]) = slab_of(&host);
    let indices = host.inputs.get(1).map(|(indices, _)| (*indices, host.word("first_row")));
    for_each_part([host.outputs.remove(0)], columns, columns, |first, [result]| {
        for (at, weights) in (first..).zip(result.chunks_mut(columns)) {
            let row = indices.map_or(at, |(indices, first_row)| indices[at].wrapping_sub(first_row) as usize);
            if row < rows {
                slab.decode(row * columns, bytemuck::cast_slice_mut(weights));
            }
        }
    });
}

fn few_rows_on_cpu(mut host: Host) {
    let (slab, [rows, columns]) = slab_of(&host);
    let inputs = host.word("inputs") as usize;
    let x = &bytemuck::cast_slice::<_, f32>(host.inputs[1].0)[..inputs * columns];
    let result = host.outputs.remove(0);
    if inputs == 1 {
        return for_each_part([result], 1, columns / 4, |first, [sums]| {
            slab.dots(first * columns, x, bytemuck::cast_slice_mut(sums));
        });
    }
    // SAFETY: an `AtomicU32` is laid out as a `u32`, and nothing else refers to these.
    let sums = unsafe { &*(std::ptr::from_mut(result) as *const [AtomicU32]) };
    let store = |input: usize, row: usize, sum: f32| sums[input * rows + row].store(sum.to_bits(), Relaxed);
    Inputs::new(x, columns).multiply(Weights::Packed(slab), rows, store);
}
