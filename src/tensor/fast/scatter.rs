//! Scatter-add with work in proportion to the indices: they are sorted, and each run of equal ones is summed.

use super::{HandWritten, Launcher, hardware, sort};
use crate::layout::{Layout, count};
use crate::{Result, Tensor};

static SCATTER: HandWritten = HandWritten {
    name: "sum runs",
    shader: include_str!("../../../shaders/scatter.wgsl"),
    is_tiled: false,
    on_cpu: None,
};

const THREADS: usize = 64;
/// Up to this many indices, walking them all in each invocation is quicker than sorting them.
const FEW: usize = 256;
/// The higher limit for when there are enough rows to keep the device busy with one invocation each.
const FEW_FOR_MANY_ROWS: usize = 4096;

/// `table` with `values` added at `indices` along `axis`, or `None` where the primitive does as well.
/// The table and the values are f32 or i32.
pub fn add(table: &Tensor, indices: &Tensor, values: &Tensor, axis: usize) -> Result<Option<Tensor>> {
    let Some(hardware) = hardware(table.device()) else { return Ok(None) };
    let shape = values.shape();
    let size = table.shape()[axis];
    let outer = count(&shape[..axis]);
    let len = shape[axis];
    let inner = count(&shape[axis + 1..]);
    let is_busy = outer * inner >= hardware.policy.busy_invocations || !hardware.policy.spreads_small_work;
    let few = if is_busy { FEW_FOR_MANY_ROWS } else { FEW };
    if len <= few {
        return Ok(None);
    }
    if table.len() != outer * size * inner {
        // The indices reach only a corner of the table.
        let mut region = Layout::contiguous(table.shape());
        for other in (0..shape.len()).filter(|&other| other != axis) {
            region = region.slice(other, 0, shape[other], 1);
        }
        let Some(sum) = add(&table.detach().region(&region)?, indices, values, axis)? else { return Ok(None) };
        return table.detach().write_region(region, &sum).map(Some);
    }

    // Indices that are the same for every outer or inner position are sorted once.
    let mut distinct = indices.clone();
    for side in [0..axis, axis + 1..shape.len()] {
        if side.clone().all(|other| shape[other] == 1 || indices.layout().strides[other] == 0) {
            distinct = side.fold(distinct, |distinct, other| distinct.narrow(other, 0, 1));
        }
    }
    let [before, after] = [&distinct.shape()[..axis], &distinct.shape()[axis + 1..]].map(count);
    let rows = distinct.reshaped(&[before, len, after])?.transpose(1, 2)?.reshaped(&[before * after, len])?;
    let Some(items) = sort::positions(&rows, size)? else { return Ok(None) };

    let values = values.in_buffer()?.reshaped(&[outer, len, inner])?;
    // A run takes up to two chunks' worth of single items, and then its chunks: this balances the two.
    let chunk = (len / 2).isqrt().next_power_of_two();
    let launcher = |sums_chunks: bool| {
        let mut launcher = Launcher::new(&SCATTER, table.device());
        let strides = &values.layout().strides;
        launcher.set("THREADS", THREADS).set("Element", values.dtype()).set("CHUNKS", sums_chunks);
        launcher.word("outer", outer).word("len", len).word("inner", inner).word("size", size).word("chunk", chunk);
        launcher.word("outer_stride", strides[0]).word("stride", strides[1]).word("inner_stride", strides[2]);
        launcher.word("items_outer", if before > 1 { after * len } else { 0 });
        launcher.word("items_inner", if after > 1 { len } else { 0 });
        launcher.read("items", &items, 2).read("values", &values, 1);
        launcher
    };
    let mut chunks = launcher(true);
    let mut runs = launcher(false);
    let sums = [outer, len / chunk, inner];
    chunks.write("sums", &sums, values.dtype(), 1)?;
    let Some(sums) = chunks.run(count(&sums).div_ceil(THREADS))? else { return Ok(None) };
    runs.read("sums", &sums[0], 1).overwrite("table", &table.detach(), 1)?;
    Ok(runs.run(values.len().div_ceil(THREADS))?.map(|mut results| results.remove(0)))
}
