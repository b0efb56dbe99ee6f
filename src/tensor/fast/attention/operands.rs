//! A problem's tensors and numbers, as `shaders/attention.wgsl` takes them.

use super::problem::{Dropout, Problem, Sizes};
use crate::layout::{Layout, inverse};
use crate::tensor::fast::{Launcher, Setting, hardware};
use crate::{DType, Result, Tensor};

/// A sliding window so long that it hides nothing, yet adding a position to it cannot overflow.
const ENDLESS: usize = 1 << 30;
const HEADS: usize = 1;
const ROWS: usize = 2;
const COLUMNS: usize = 3;

/// The name of a tensor in a shader, and of its start and its strides in `params`.
pub struct Names {
    tensor: &'static str,
    start: &'static str,
    strides: [&'static str; 4],
}

macro_rules! names {
    ($($constant:ident = $name:literal),+) => {$(
        pub const $constant: Names = Names {
            tensor: $name,
            start: concat!($name, "_start"),
            strides: [concat!($name, "_batch"), concat!($name, "_head"), concat!($name, "_row"), concat!($name, "_column")],
        };
    )+};
}
names!(QUERIES = "queries", KEYS = "keys", VALUES = "values", RESULT = "result", DY = "dy");
names!(DQ = "dq", DK = "dk", DV = "dv", MASK = "mask", BIAS = "bias", LENGTHS = "lengths");

impl Names {
    pub fn read(&self, launcher: &mut Launcher, tensor: &Tensor, pack: usize) {
        launcher.read(self.tensor, tensor, pack);
        self.give_strides(launcher, tensor.layout());
    }

    /// Gives the shader this tensor's offset and strides within the launch's output buffer.
    pub fn place(&self, launcher: &mut Launcher, layout: &Layout) {
        launcher.word(self.start, layout.offset);
        self.give_strides(launcher, layout);
    }

    fn give_strides(&self, launcher: &mut Launcher, layout: &Layout) {
        for (&name, (size, stride)) in self.strides.iter().zip(layout.dims()) {
            launcher.word(name, if size == 1 { 0 } else { stride });
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AttentionPass {
    Forward,
    QueryGradient,
    KeyValueGradient,
    BiasGradient,
}

impl AttentionPass {
    /// How a shader is told which pass it is.
    pub fn settings(self) -> [(&'static str, Setting); 3] {
        [("FORWARD", Self::Forward), ("OF_QUERIES", Self::QueryGradient), ("OF_KEYS", Self::KeyValueGradient)]
            .map(|(name, pass)| (name, (self == pass).into()))
    }
}

/// A problem whose rows can be loaded `piece` numbers at a time.
#[derive(Clone)]
pub struct Operands {
    pub problem: Problem,
    pub piece: usize,
}

impl Operands {
    pub fn new(problem: &Problem, piece: usize) -> Result<Self> {
        let optional = |x: &Option<Tensor>| x.as_ref().map(compact).transpose();
        let problem = Problem {
            queries: in_pieces(&problem.queries, piece)?,
            keys: in_pieces(&problem.keys, piece)?,
            values: in_pieces(&problem.values, piece)?,
            bias: optional(&problem.bias)?,
            visible: optional(&problem.visible)?,
            lengths: optional(&problem.lengths)?,
            ..problem.clone()
        };
        Ok(Self { problem, piece })
    }

    /// Binds the inputs, and sets the settings and parameters that every pass has. `piece` must divide `self.piece`.
    pub fn describe(&self, launcher: &mut Launcher, pass: AttentionPass, piece: usize) {
        let problem = &self.problem;
        let sizes = self.problem.sizes();
        for (names, tensor) in [(QUERIES, &problem.queries), (KEYS, &problem.keys), (VALUES, &problem.values)] {
            names.read(launcher, tensor, piece);
        }
        for (setting, names, tensor) in [
            ("HAS_MASK", MASK, &problem.visible),
            ("HAS_BIAS", BIAS, &problem.bias),
            ("HAS_LENGTHS", LENGTHS, &problem.lengths),
        ] {
            launcher.set(setting, tensor.is_some());
            if let Some(tensor) = tensor {
                names.read(launcher, tensor, 1);
            }
        }
        let tree_window = problem.tree.as_ref().and(problem.window).filter(|&window| window < sizes.keys);
        launcher.set("HAS_TREE", problem.tree.is_some()).set("HAS_TREE_WINDOW", tree_window.is_some());
        if let Some(tree) = &problem.tree {
            launcher.read("tree", &tree.table, 1);
            let seen = sizes.batch * sizes.heads * tree.visible_pairs(tree_window.unwrap_or(ENDLESS));
            launcher.work_share(seen as f64 / problem.scores());
            launcher.word("tree_stride", tree.stride()).word("tree_window", tree_window.unwrap_or(ENDLESS));
        }
        let piece_type = match (piece, problem.queries.dtype()) {
            (8, _) => "vec4<u32>",
            (2, _) => "u32",
            (_, DType::F16) => "vec2<u32>",
            _ => "vec4<f32>",
        };
        launcher.set("PIECE", piece).set("Piece", piece_type).set("DROPS", problem.dropout.is_some());
        launcher.set("UNROLLS", hardware(problem.queries.device()).is_some_and(|hardware| hardware.can.unrolls));
        for (name, value) in pass.settings() {
            launcher.set(name, value);
        }

        let Sizes { batch, heads, queries, keys, width, out, .. } = sizes;
        launcher.word("batch", batch).word("heads", heads).word("group", sizes.group());
        launcher.word("queries", queries).word("keys", keys).word("width", width).word("out", out);
        let filled = problem.filled.unwrap_or(keys);
        // With no window, every query is placed after every key.
        let lead = if problem.window.is_some() { filled as i64 - queries as i64 } else { keys as i64 };
        launcher
            .word("filled", filled)
            .word("lead", lead)
            .word("window", problem.window_in_places().unwrap_or(ENDLESS));
        let Dropout { key: seed, threshold, gain } =
            problem.dropout.unwrap_or(Dropout { key: 0, threshold: 0, gain: 1.0 });
        launcher.word("seed_low", seed as u32).word("seed_high", seed >> 32).word("threshold", threshold);
        launcher.float("gain", gain).float("scale", problem.scale);
    }

    pub fn result_layout(&self) -> Layout {
        let Sizes { batch, heads, queries, out, .. } = self.problem.sizes();
        by_time(&[batch, heads, queries, out])
    }

    /// Where the gradients of the queries, keys and values go in one buffer. Inputs that were split from one fused QKV
    /// projection keep their layouts, so that the buffer is that projection's gradient with no copy.
    pub fn gradient_layouts(&self) -> [Layout; 3] {
        let inputs = [&self.problem.queries, &self.problem.keys, &self.problem.values];
        if are_fused_qkv(inputs) {
            return inputs.map(|x| x.layout().clone());
        }
        let mut end = 0;
        inputs.map(|x| {
            let time_first = x.layout().strides[ROWS] > x.layout().strides[HEADS];
            let dense = if time_first { by_time(x.shape()) } else { Layout::contiguous(x.shape()) };
            end += x.len() as i64;
            Layout { offset: end - x.len() as i64, ..dense }
        })
    }
}

/// `[batch, heads, time, width]`, lying in memory with time before the heads.
fn by_time(shape: &[usize]) -> Layout {
    let order = [0, ROWS, HEADS, COLUMNS];
    Layout::contiguous(&order.map(|axis| shape[axis])).permute(&inverse(&order))
}

/// Whether the inputs are three equal, evenly spaced views that together cover one buffer.
fn are_fused_qkv(inputs: [&Tensor; 3]) -> bool {
    let node = &inputs[0].view().node;
    let [first, second, third] = inputs.map(Tensor::layout);
    let alike = |x: &&Tensor| x.view().node.id == node.id && x.layout().dims().eq(first.dims());
    let gap = second.offset - first.offset;
    let whole = Layout::from_dims(first.dims().chain([(3, gap)]), first.offset);
    inputs.iter().all(alike) && third.offset == second.offset + gap && whole.len() == node.len && whole.covers(node.len)
}

/// `x` with no copy if its rows are whole, aligned pieces in ascending order, and otherwise a zero-padded copy.
pub fn in_pieces(x: &Tensor, piece: usize) -> Result<Tensor> {
    let layout = x.layout();
    let width = x.shape()[COLUMNS];
    if !width.is_multiple_of(piece) {
        return x.detach().pad(&[[0, width.next_multiple_of(piece) - width]], 0.0);
    }
    let is_aligned = |(size, stride): (usize, i64)| size == 1 || stride % piece as i64 == 0;
    let rows_are_aligned = layout.dims().take(COLUMNS).chain([(2, layout.offset)]).all(is_aligned);
    let goes_forward = layout.strides[ROWS] >= 0;
    if rows_are_aligned && goes_forward && layout.strides[COLUMNS] == 1 { x.in_buffer() } else { x.detach().copy() }
}

/// `x` in a buffer, without the repeats that broadcasting has made.
fn compact(x: &Tensor) -> Result<Tensor> {
    let repeated = (0..x.rank()).filter(|&axis| x.layout().strides[axis] == 0);
    repeated.fold(x.detach(), |x, axis| x.narrow(axis, 0, 1)).in_buffer()
}

/// A view of a launch's output, without the columns from `width` on, which are padding.
pub fn unpadded(output: &Tensor, layout: &Layout, width: usize) -> Result<Tensor> {
    output.region(&layout.slice(COLUMNS, 0, width, 1))
}
