//! Kernels that read weights in few bits: writing them out, and multiplying a few rows by them where they lie.

use super::{HandWritten, Host, Launcher, hardware};
use crate::cpu::threads::for_each_part;
use crate::format::runs::{RUN, Regions, Slab};
use crate::format::{Coarse, Fine, Level, SPECS};
use crate::{DType, Error, Format, Result, Tensor};

static EXPAND: HandWritten = HandWritten {
    name: HandWritten::EXPAND,
    shader: include_str!("../../../shaders/expand.wgsl"),
    is_tiled: false,
    on_cpu: Some(expand_on_cpu),
};

static FEW_ROWS: HandWritten = HandWritten {
    name: "few rows",
    shader: include_str!("../../../shaders/few_rows.wgsl"),
    is_tiled: true,
    on_cpu: Some(few_rows_on_cpu),
};

const THREADS: usize = 64;
/// The quads that an invocation expands.
const SHARE: usize = 4;
/// The slab's rows for which an invocation uses each input that it has read.
const ROWS: usize = 4;

/// Some rows of a matrix, on a device.
pub struct Rows<'a> {
    pub format: Format,
    pub shape: [usize; 2],
    pub words: &'a Tensor,
}

impl Rows<'_> {
    /// All of them, as `dtype`.
    pub fn expanded(&self, dtype: DType) -> Result<Tensor> {
        let mut launcher = self.launcher(&EXPAND);
        launcher.set("INDEXED", false).write("result", &self.shape, dtype, 4)?;
        self.run_expansion(launcher, self.shape[0])
    }

    /// `table`, with each row replaced whose index is one of these, which count from `first`.
    pub fn copied_into(&self, table: &Tensor, indices: &Tensor, first: usize) -> Result<Tensor> {
        let mut launcher = self.launcher(&EXPAND);
        launcher.set("INDEXED", true).word("first_row", first).read("indices", &indices.whole()?.in_buffer()?, 1);
        launcher.overwrite("result", table, 4)?;
        self.run_expansion(launcher, indices.len())
    }

    fn run_expansion(&self, mut launcher: Launcher, rows: usize) -> Result<Tensor> {
        let row_quads = self.shape[1] / 4;
        launcher.set("SHARE", SHARE).word("quads", rows * row_quads).word("row_quads", row_quads);
        let too_large =
            || Error::invalid("", format!("{rows} rows of {} weights do not fit one binding", self.shape[1]));
        Ok(launcher.run((rows * row_quads).div_ceil(THREADS * SHARE))?.ok_or_else(too_large)?.remove(0))
    }

    /// `x · selfᵀ` in f32, if `x` has so few rows that expanding would cost more.
    pub fn times_few(&self, x: &Tensor) -> Result<Option<Tensor>> {
        let [rows, columns] = self.shape;
        let inputs = x.shape()[0];
        let hardware = hardware(x.device());
        if inputs == 0 || inputs > if hardware.is_some() { 32 } else { 4 } {
            return Ok(None);
        }
        let shares_rows = hardware.is_some_and(|hardware| hardware.policy.cheap_barriers);
        let team = if shares_rows { (columns / RUN).next_power_of_two().min(THREADS / 2) } else { 1 };
        let batch = inputs.min(2);
        let mut launcher = self.launcher(&FEW_ROWS);
        // Where each weight is rounded, a run's scale cannot wait for its sum.
        let scales_sums = self.format.is_quantized() && rounding(self.format) == "none";
        // More rows beside two inputs would not fit an Apple card's registers.
        let team_rows = if shares_rows { ROWS / batch } else { ROWS };
        launcher.set("TEAM", team).set("ROWS", team_rows).set("BATCH", batch).set("SCALES_SUMS", scales_sums);
        launcher.word("inputs", inputs).word("batches", inputs.div_ceil(batch)).word("row_runs", columns / RUN);
        launcher.read("x", &x.whole()?.in_buffer()?, 4).write("result", &[inputs, rows], DType::F32, 1)?;
        launcher.products(2.0 * (inputs * rows) as f64 * columns as f64, false);
        let groups = rows.div_ceil(THREADS / team * team_rows) * inputs.div_ceil(batch);
        Ok(launcher.run(groups)?.map(|mut results| results.remove(0)))
    }

    fn launcher(&self, family: &'static HandWritten) -> Launcher {
        let spec = self.format.spec();
        let [rows, columns] = self.shape;
        let mut launcher = Launcher::new(family, self.words.device());
        let regions = Regions::of(spec, rows * columns);
        let coarse = match spec.coarse {
            Coarse::None => "none",
            Coarse::Scale => "scale",
            Coarse::ScaleAndOffset => "scale and offset",
            Coarse::WideScale => "wide scale",
        };
        let fine = match spec.fine {
            Fine::None => "none",
            Fine::Scales => "scales",
            Fine::ScaleAndOffset => "scale and offset",
            Fine::Nibbles => "nibbles",
        };
        launcher.set("THREADS", THREADS).set("LOW", spec.low.bits).set("HIGH", spec.high.bits);
        launcher.choose("COARSE", coarse).choose("FINE", fine).choose("ROUNDING", rounding(self.format));
        launcher.set("RUNS_IN_BLOCK", spec.len / RUN).set("FLOAT", matches!(spec.level, Level::Float));
        launcher.set("BIAS", if let Level::Less(bias) = spec.level { usize::from(bias) } else { 0 });
        launcher.set("TABLE", matches!(spec.level, Level::Table(_)));
        if let Level::Table(levels) = spec.level {
            levels.iter().enumerate().for_each(|(at, &level)| _ = launcher.float(format!("level_{at}"), level.into()));
        }
        launcher.word("high", regions.high).word("fine", regions.fine).word("coarse", regions.coarse);
        launcher.word("rows", rows).word("columns", columns).word("stored_as", self.format as usize);
        launcher.read("slab", self.words, 4);
        launcher
    }
}

/// The float of 16 bits that each weight is.
fn rounding(format: Format) -> &'static str {
    match format {
        Format::F16 | Format::NF4_F16 => "f16",
        Format::BF16 | Format::NF4_BF16 => "bf16",
        _ => "none",
    }
}

fn slab_of<'a>(host: &Host<'a>) -> (Slab<'a>, [usize; 2]) {
    let [rows, columns, format] = ["rows", "columns", "stored_as"].map(|name| host.word(name) as usize);
    (Slab::new(SPECS[format].format, host.inputs[0].0, rows * columns), [rows, columns])
}

fn expand_on_cpu(mut host: Host) {
    let (slab, [rows, columns]) = slab_of(&host);
    let indices = host.inputs.get(1).map(|(indices, _)| (*indices, host.word("first_row")));
    for_each_part([host.outputs.remove(0)], columns, columns, |first, [result]| {
        for (place, weights) in (first..).zip(result.chunks_mut(columns)) {
            let row = indices.map_or(place, |(indices, first_row)| indices[place].wrapping_sub(first_row) as usize);
            if row < rows {
                slab.decode(row * columns, bytemuck::cast_slice_mut(weights));
            }
        }
    });
}

fn few_rows_on_cpu(mut host: Host) {
    let (slab, [rows, columns]) = slab_of(&host);
    let x = bytemuck::cast_slice::<_, f32>(host.inputs[1].0);
    for (result, x) in host.outputs.remove(0).chunks_mut(rows).zip(x.chunks(columns)) {
        for_each_part([result], 1, columns / 4, |first, [result]| {
            (first..).zip(result).for_each(|(row, sum)| *sum = slab.dot(row * columns, x).to_bits());
        });
    }
}
