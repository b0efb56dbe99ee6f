//! A stable merge sort of rows, and top-k selection in the same order.

mod cpu;

use super::{HandWritten, Launcher, hardware};
use crate::gpu::Hardware;
use crate::{DType, Result, Tensor};

macro_rules! stage {
    ($name:literal, $shader:literal, $on_cpu:expr) => {
        HandWritten {
            name: $name,
            shader: concat!(include_str!($shader), include_str!("../../../../shaders/sort_items.wgsl")),
            is_tiled: false,
            on_cpu: $on_cpu,
        }
    };
}

static COUNT: HandWritten = stage!("sort", "../../../../shaders/sort_count.wgsl", Some(cpu::sort));
static SELECT: HandWritten = stage!("select", "../../../../shaders/sort_select.wgsl", None);
static MERGE: HandWritten = stage!("merge", "../../../../shaders/sort_merge.wgsl", None);

/// Counting takes a load for each pair of items, so it suits only runs this short.
const SHORT_RUN: usize = 32;
/// The most items that a workgroup holds, at 8 bytes each.
const MAX_CAPACITY: usize = 1024;
/// The shortest run that a workgroup selects from.
const MIN_SELECTED_RUN: usize = 4096;
/// The longest run that a workgroup selects from, which bounds its loops.
const MAX_SELECTED_RUN: usize = 16_384;
/// The items that an invocation merges.
const SHARE: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Ascending,
    Descending,
}

/// The first `keep` elements of each row of the matrix `x` once it is sorted, and their indices.
pub fn first(x: &Tensor, keep: usize, order: Order) -> Result<Option<(Tensor, Tensor)>> {
    let descending = order == Order::Descending;
    let job = Job { x: x.in_buffer()?, keep, descending, wrap: 0, gives_items: false };
    Ok(job.run()?.map(|results| (results[0].clone(), results[1].clone())))
}

/// Each row of a matrix of indices into an axis of `size`, sorted, as `[row, item, 2]`: the position that an index
/// names, and where in the row it stood. Only on a GPU.
pub fn positions(indices: &Tensor, size: usize) -> Result<Option<Tensor>> {
    let job =
        Job { x: indices.in_buffer()?, keep: indices.shape()[1], descending: false, wrap: size, gives_items: true };
    Ok(job.run()?.map(|mut results| results.remove(0)))
}

/// The items that a workgroup holds: a power of two that leaves a little memory over.
fn capacity(hardware: &Hardware) -> usize {
    MAX_CAPACITY.min(1 << (hardware.can.workgroup_bytes / 8 - 8).ilog2())
}

struct Job {
    x: Tensor,
    keep: usize,
    descending: bool,
    /// Added to negative integers, so that indices from the end sort with the positions that they name.
    wrap: usize,
    /// Whether the result is `(key, index)` items, in place of separate values and indices.
    gives_items: bool,
}

/// One launch, on rows of `len` items in runs of `run`. It keeps the first `keep` of each run.
#[derive(Clone, Copy)]
struct Stage {
    family: &'static HandWritten,
    len: usize,
    run: usize,
    keep: usize,
    result_len: usize,
}

impl Job {
    fn run(&self) -> Result<Option<Vec<Tensor>>> {
        let [rows, len] = self.x.dims()?;
        if rows == 0 || self.keep == 0 || rows * len > i32::MAX as usize / 2 {
            return Ok(None);
        }
        let stages = match hardware(self.x.device()) {
            Some(hardware) if len > SHORT_RUN && self.keep <= capacity(hardware) / 4 => self.selection(hardware),
            Some(hardware) if len > SHORT_RUN && hardware.policy.cheap_barriers => {
                self.merges(&SELECT, capacity(hardware))
            }
            Some(_) if len > SHORT_RUN => self.merges(&COUNT, SHORT_RUN / 2),
            _ => self.merges(&COUNT, len),
        };
        let mut results = Vec::new();
        for (index, stage) in stages.iter().enumerate() {
            let is_last = index + 1 == stages.len() && !self.gives_items;
            let Some(next) = self.launch(stage, results.first(), is_last)? else { return Ok(None) };
            results = next;
        }
        Ok(Some(results))
    }

    /// Stages that keep the first few of each run, until one run is left.
    fn selection(&self, hardware: &Hardware) -> Vec<Stage> {
        let rows = self.x.shape()[0];
        let mut len = self.x.shape()[1];
        let keep = self.keep;
        let mut stages = Vec::new();
        loop {
            let run = (rows * len).div_ceil(4 * hardware.policy.cores).clamp(MIN_SELECTED_RUN, MAX_SELECTED_RUN);
            let runs = len.div_ceil(run);
            stages.push(Stage { family: &SELECT, len, run: len.div_ceil(runs), keep, result_len: runs * keep });
            if runs == 1 {
                return stages;
            }
            len = runs * keep;
        }
    }

    /// A stage of `family` that sorts runs of `run`, and those that merge them.
    fn merges(&self, family: &'static HandWritten, mut run: usize) -> Vec<Stage> {
        let len = self.x.shape()[1];
        let stage = |family, run, sorted| Stage {
            family,
            len,
            run,
            keep: run,
            result_len: if sorted >= len { self.keep } else { len },
        };
        let mut stages = vec![stage(family, run, run)];
        while run < len {
            stages.push(stage(&MERGE, run, 2 * run));
            run *= 2;
        }
        stages
    }

    fn launch(&self, stage: &Stage, items: Option<&Tensor>, is_last: bool) -> Result<Option<Vec<Tensor>>> {
        let x = &self.x;
        let &Stage { family, len, run, keep, result_len } = stage;
        let rows = x.shape()[0];
        let strides = &x.layout().strides;
        let mut launcher = Launcher::new(family, x.device());
        let mut threads = 64;
        if let Some(hardware) = hardware(x.device()).filter(|_| *family == SELECT) {
            threads = hardware.can.threads.min(hardware.policy.team_threads).min(capacity(hardware) / 2);
            launcher.set("ROOM", capacity(hardware)).set("CHECKS_UNIFORMITY", hardware.can.checks_uniformity);
        }
        launcher.set("THREADS", threads).set("SHARE", SHARE);
        launcher.set("FIRST", items.is_none()).set("LAST", is_last);
        launcher.word("rows", rows).word("len", len).word("run", run).word("keep", keep).word("result_len", result_len);
        if items.is_none() || is_last {
            launcher.set("Element", x.dtype()).set("FLOATS", x.dtype().is_float()).read("x", x, 1);
            launcher.word("row_stride", strides[0]).word("stride", strides[1]);
            launcher.word("flip", -i64::from(self.descending)).word("wrap", self.wrap);
        }
        if let Some(items) = items {
            launcher.read("items", items, 2);
        }
        if is_last {
            launcher.write("values", &[rows, result_len], x.dtype(), 1)?;
            launcher.write("indices", &[rows, result_len], DType::I32, 1)?;
        } else if x.device().backend().check_fits(rows * result_len * 2, DType::I32).is_ok() {
            launcher.write("results", &[rows, result_len, 2], DType::I32, 2)?;
        } else {
            return Ok(None);
        }
        launcher.run(match family {
            _ if *family == SELECT => rows * len.div_ceil(run),
            _ if *family == MERGE => (rows * result_len.div_ceil(SHARE)).div_ceil(threads),
            _ => (rows * len).div_ceil(threads),
        })
    }
}
