//! The launches of a grouped matmul, and of its weights' gradient. Their sizes are upper bounds, so no plan depends on the groups.

mod cpu;
mod grouping;

pub use grouping::Grouping;

use super::packed::Rows;
use super::{HandWritten, Launcher, hardware, passes_self_test};
use crate::gpu::{Hardware, Tile};
use crate::{DType, Device, Result, Tensor};

static GROUPED: HandWritten = HandWritten {
    name: "grouped matmul",
    shader: include_str!("../../../../shaders/grouped.wgsl"),
    // The data that it indexes by are a permutation, and a table that is within bounds whatever the groups.
    is_tiled: true,
    on_cpu: Some(cpu::run),
};

/// On a GPU, every row is padded to a multiple of this, which is a whole number of packs.
const ALIGNMENT: usize = 8;

/// For a stack of matrices `W`, `[groups, height, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    /// Each row times its `Wᵀ`, as in a linear layer.
    ByTransposes,
    /// Each row times its `W`.
    ByMatrices,
    /// For each group, the sum of the outer products of two tensors' rows.
    Outer,
}

/// What the left operand is multiplied by.
#[derive(Clone, Copy)]
pub enum Right<'a> {
    /// The whole stack, or for [`Product::Outer`] the other rows.
    Floats(&'a Tensor),
    /// The matrices from the `first` on, each of `height` rows.
    Slab { rows: Rows<'a>, first: usize, height: usize },
}

/// One launch. `left` is `[rows, width]`, where a row may serve several neighbours in the grouping.
#[derive(Clone, Copy)]
pub struct GroupedMatmul<'a> {
    pub product: Product,
    pub left: &'a Tensor,
    pub right: Right<'a>,
    pub grouping: &'a Grouping,
    /// The result's.
    pub dtype: DType,
}

/// The matrices that a launch reads, or for [`Product::Outer`] writes.
#[derive(Clone, Copy)]
struct Matrices {
    first: usize,
    count: usize,
    height: usize,
    width: usize,
}

impl GroupedMatmul<'_> {
    fn matrices(&self) -> Matrices {
        let count = self.grouping.groups();
        match self.right {
            Right::Slab { rows: Rows { shape: [rows, width], .. }, first, height } => {
                Matrices { first, count: rows / height, height, width }
            }
            Right::Floats(rows) if self.product == Product::Outer => {
                Matrices { first: 0, count, height: self.left.shape()[1], width: rows.shape()[1] }
            }
            Right::Floats(stack) => Matrices { first: 0, count, height: stack.shape()[1], width: stack.shape()[2] },
        }
    }

    /// The length of a row of the result.
    pub fn width(&self) -> usize {
        if self.product == Product::ByTransposes { self.matrices().height } else { self.matrices().width }
    }

    /// The result, whose rows may be padded. `so_far` is that of the earlier slabs. `None` if the launch does not fit.
    pub fn run(&self, so_far: Option<&Tensor>) -> Result<Option<Tensor>> {
        let device = self.left.device();
        let Matrices { first, count, height, width } = self.matrices();
        let rows = self.grouping.indices().len();
        let alignment = if hardware(device).is_some() { ALIGNMENT } else { 1 };
        let tile = match hardware(device).map(|hardware| self.tile(hardware)).transpose()? {
            Some(None) => return Ok(None),
            tile => tile.flatten(),
        };
        let pack = tile.map_or(1, |tile| tile.pack());
        let mut launcher = Launcher::new(&GROUPED, device);
        match self.right {
            Right::Floats(right) => {
                launcher.word("right_repeats", rows / right.shape()[0]).read("right", &padded(right, alignment)?, pack);
            }
            Right::Slab { rows: slab, .. } => slab.bind(&mut launcher, 1),
        }
        let left = padded(self.left, alignment)?;
        launcher
            .word("right_pitch", width.next_multiple_of(alignment) / pack)
            .word("left_pitch", left.shape()[1] / pack);
        launcher.word("left_repeats", rows / left.shape()[0]).read("left", &left, pack);
        let result_width = self.width().next_multiple_of(alignment);
        let terms = self.left.shape()[1];
        launcher
            .set("QUANTISED", matches!(self.right, Right::Slab { .. }))
            .set("BY_GROUPS", self.product == Product::Outer);
        launcher.word("first_matrix", first).word("matrices", count).word("height", height);
        launcher.word("width", result_width).word("terms", terms);

        let mut workgroups = 1;
        let mut counted_rows = rows;
        if let Some(tile) = tile {
            let is_outer = self.product == Product::Outer;
            let tile_height = if is_outer { rows + 1 } else { tile.size.rows };
            let Some(tiles) = self.grouping.tiles(tile_height)? else { return Ok(None) };
            launcher.read("order", &tiles.order, 1).read("tiles", &tiles.table, 4);
            for (name, setting) in tile.settings(self.k_major(), "f32") {
                launcher.set(name, setting);
            }
            let most_tiles = self.grouping.most_tiles(tile_height);
            workgroups = tile.count([most_tiles, if is_outer { height } else { 1 }, result_width, terms]);
            counted_rows = if is_outer { rows } else { most_tiles * tile_height };
        } else {
            launcher.set("B_K_MAJOR", self.k_major()[1]).read("indices", &self.grouping.flat()?, 1);
        }
        let share = count as f64 / self.grouping.groups() as f64;
        let flops = 2.0 * counted_rows as f64 * (height * width) as f64 * share;
        launcher.matmul_flops(flops, tile.is_some_and(|tile| tile.tensor_cores.is_some()));

        let result_pack = pack.min(4);
        match so_far {
            Some(earlier) => launcher.overwrite("result", earlier, result_pack)?,
            None if self.product == Product::Outer => {
                launcher.write("result", &[count, height, result_width], self.dtype, result_pack)?
            }
            None => launcher.write("result", &[rows, result_width], self.dtype, result_pack)?,
        };
        Ok(launcher.run(workgroups)?.map(|mut written| written.remove(0)))
    }

    fn k_major(&self) -> [bool; 2] {
        [self.product != Product::Outer, self.product == Product::ByTransposes]
    }

    /// The best for a group of the mean size, whose last tile is half empty.
    fn tile(&self, hardware: &Hardware) -> Result<Option<Tile>> {
        let Matrices { height, .. } = self.matrices();
        let groups = self.grouping.groups();
        let rows = self.grouping.indices().len();
        let is_outer = self.product == Product::Outer;
        let terms = if is_outer { rows } else { self.left.shape()[1] };
        if terms > hardware.can.long_loop_steps {
            return Ok(None);
        }
        let cost = |tile: &Tile| {
            let rows =
                if is_outer { height.next_multiple_of(tile.size.rows) } else { rows / groups + tile.size.rows / 2 };
            (rows * self.width().next_multiple_of(tile.size.columns)) as f64 * tile.unit_cost()
        };
        let best = |cores| {
            let tiles =
                Tile::candidates([groups, rows.div_ceil(groups), self.width(), terms], cores, hardware).into_iter();
            tiles.filter(|tile| tile.has_room_for_tables(1, hardware)).min_by(|a, b| cost(a).total_cmp(&cost(b)))
        };
        let tile = best(hardware.tensor_cores.filter(|_| self.left.dtype() == DType::F16));
        let Some(tile) = tile.filter(|tile| tile.tensor_cores.is_some()) else { return Ok(tile) };
        let variant = format!("grouped matmul {:?} in {tile}", self.product);
        let prove =
            |device: &Device| Ok(known_answer(self.product, device)? == known_answer(self.product, &Device::cpu())?);
        Ok(if passes_self_test(variant, Some(tile), self.left.device(), prove)? { Some(tile) } else { best(None) })
    }
}

/// In a buffer of its own, with rows of a multiple of `alignment`.
fn padded(x: &Tensor, alignment: usize) -> Result<Tensor> {
    let width = x.size(-1)?;
    let mut padding = vec![[0, 0]; x.rank()];
    padding[x.rank() - 1] = [0, width.next_multiple_of(alignment) - width];
    if width.is_multiple_of(alignment) { x.detach() } else { x.detach().pad(&padding, 0.0)? }.whole()?.in_buffer()
}

/// A product of small integers, over ragged tiles and several steps of K.
fn known_answer(product: Product, device: &Device) -> Result<Option<Vec<f32>>> {
    const ROWS: usize = 150;
    const SIDE: usize = 72;
    let input = |shape: &[usize]| {
        let values = Vec::from_iter((0..shape.iter().product()).map(|at: usize| (at * at / 3 % 3) as f32 - 1.0));
        Tensor::from_slice(&values, shape, &Device::cpu())?.cast(DType::F16)?.to_device(device)
    };
    let indices = Tensor::new(Vec::from_iter((0..ROWS).map(|row| i32::from(row % 9 == 0))), device)?;
    let left = input(&[ROWS, SIDE])?;
    let right = if product == Product::Outer { left.clone() } else { input(&[2, SIDE, SIDE])? };
    let grouping = Grouping::of_valid(indices, 2);
    let matmul =
        GroupedMatmul { product, left: &left, right: Right::Floats(&right), grouping: &grouping, dtype: DType::F32 };
    matmul.run(None)?.map(|result| result.to_vec()).transpose()
}
