//! Kernel calls: the plain data that the planner makes and both devices run.
//!
//! Every kernel walks a domain of *rows* and, within each, *columns* that it reduces. Each operand is a layout over
//! that domain. So one piece of code can split any kernel to fit a device.

mod contraction;
mod launch;
pub mod math;
mod program;
mod scalar;
mod split;

use std::ops::Range;
use std::sync::Arc;

pub use contraction::{Contraction, MATMUL_SUM};
pub use launch::{Binding, HandWritten, Host, Interface, Launch, Name, Role, Setting};
pub use program::{ColumnLoop, Instr, Passes, Program, Store, Value};
pub use scalar::{Binary, Map, Reduction, Runner, Unary};

use crate::layout::{Layout, Shape, count};
use crate::{DType, Format};

/// An offset reaches a kernel in two parts: its remainder by this, which is fixed in the plan, and the rest, which is a
/// runtime argument. So a kernel knows its operands' alignment.
pub const ALIGNMENT: i64 = 8;

#[derive(Clone, Debug)]
pub struct Kernel {
    pub shape: Shape,
    /// The number of leading axes that are rows.
    pub row_rank: usize,
    pub operands: Vec<Operand>,
    /// The plan's argument behind each [`Instr::Scalar`].
    pub scalars: Vec<usize>,
    pub body: Body,
    /// For a matmul, further matmuls over the same rows that accumulate into its sums, such as a LoRA adapter's. Each
    /// has its own K, and stores nothing.
    pub addends: Vec<Kernel>,
}

/// Kernels that do not wait for each other, and run as one dispatch.
pub type Bundle = Vec<Kernel>;

#[derive(Clone, Debug)]
pub enum Body {
    Fused(Program),
    /// A program that begins with the sum of the products of operands 0 and 1: see [`MATMUL_SUM`].
    Matmul(Program),
    /// Operands: the table, the indices, the result.
    Gather(IndexedAxis),
    /// Operands: the table, the indices, the values. Columns are added in order.
    Scatter(IndexedAxis),
    Shader(Arc<UserShader>),
    /// Operands: one for each binding, with a layout of its own. The scalars are its words. It runs a range of the
    /// launch's workgroups.
    Launch(Arc<Launch>, Range<usize>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Operand {
    /// `None` is an iota: each element is its own position.
    pub slot: Option<usize>,
    pub dtype: DType,
    pub layout: Layout,
    /// The plan's argument that is added to the layout's offset.
    pub shift: Option<usize>,
    pub written: bool,
    /// Set if the slot holds quantised weights. The type and the layout are then those of the dequantised ones.
    pub packed: Option<PackedAs>,
}

/// A slab of `len` weights in a storage format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PackedAs {
    pub format: Format,
    pub len: usize,
}

/// A buffer that kernels pass values through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    pub len: usize,
    pub dtype: DType,
}

/// The axis of a table that indices move along.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IndexedAxis {
    pub size: usize,
    pub stride: i64,
    /// The kernel handles only the indices from `first` to `first + len`, which fit one binding.
    pub first: usize,
    pub len: usize,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct UserShader {
    pub source: Arc<str>,
    pub workgroups: [u32; 3],
}

/// What a device lets the planner put into one kernel.
#[derive(Clone, Copy, Debug)]
pub struct FusionLimits {
    pub buffers: usize,
    pub ops: usize,
    /// The limit on ops for a kernel of few elements, where a dispatch costs more than all its ops.
    pub tiny_ops: usize,
    /// The limit on ops in a matmul's epilogue.
    pub epilogue_ops: usize,
    /// The longest row, and the widest spread of one in memory, that a kernel may pass over more than once.
    pub row_len: usize,
    pub row_span: i64,
    /// In a matrix-vector product of up to this many multiplications, each row may recompute the vector, to save a
    /// dispatch. With 0, nothing is inlined into such products.
    pub small_matvec: usize,
}

/// A kernel as a profile shows it.
#[derive(Clone, Debug)]
pub struct Summary {
    pub name: String,
    pub flops: u64,
    pub on_tensor_cores: bool,
    /// Tells a GPU's pipelines apart.
    pub pipeline: Option<u64>,
    pub bytes: u64,
}

impl Summary {
    pub fn tensor_core_flops(&self) -> u64 {
        if self.on_tensor_cores { self.flops } else { 0 }
    }
}

impl IndexedAxis {
    pub fn new(size: usize, stride: i64) -> Self {
        Self { size, stride, first: 0, len: size }
    }
}

impl Operand {
    /// The layout over some axes of the domain, merged, without the offset.
    pub fn along(&self, axes: &[usize]) -> Layout {
        Layout { offset: 0, ..self.layout.permute(axes).merged() }
    }

    pub fn moves_along(&self, axes: &[usize]) -> bool {
        axes.iter().any(|&axis| self.layout.shape[axis] > 1 && self.layout.strides[axis] != 0)
    }

    fn bytes_per_element(&self) -> f64 {
        self.packed.map_or(self.dtype.bytes() as f64, |slab| slab.format.bits_per_weight() / 8.0)
    }

    /// How many elements it touches, counting a broadcast one once.
    pub fn elements(&self) -> f64 {
        self.layout.dims().filter(|&(_, stride)| stride != 0).map(|(size, _)| size as f64).product()
    }

    /// How many elements it touches, also counting once an element that overlapping windows share.
    pub fn distinct_elements(&self) -> f64 {
        let (low, high) = self.layout.bounds();
        self.elements().min((high - low + 1) as f64)
    }
}

impl Kernel {
    pub fn new(shape: Shape, row_rank: usize, operands: Vec<Operand>, body: Body) -> Self {
        Self { shape, row_rank, operands, scalars: Vec::new(), body, addends: Vec::new() }
    }

    /// This kernel, and then its addends.
    pub fn with_addends(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::once(self).chain(&self.addends)
    }

    /// The operands that have a buffer, those of its addends too, each with its slot.
    pub fn stored_operands(&self) -> impl Iterator<Item = (usize, &Operand)> + Clone {
        self.with_addends().flat_map(|kernel| &kernel.operands).filter_map(|operand| Some((operand.slot?, operand)))
    }

    pub fn row_axes(&self) -> Shape {
        (0..self.row_rank).collect()
    }

    pub fn column_axes(&self) -> Shape {
        (self.row_rank..self.shape.len()).collect()
    }

    pub fn rows(&self) -> usize {
        count(&self.shape[..self.row_rank])
    }

    pub fn columns(&self) -> usize {
        count(&self.shape[self.row_rank..])
    }

    pub fn size_along(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.shape[axis]).product()
    }

    pub fn program(&self) -> Option<&Program> {
        match &self.body {
            Body::Fused(program) | Body::Matmul(program) => Some(program),
            _ => None,
        }
    }

    pub fn passes(&self, program: &Program) -> Passes {
        let columns = self.column_axes();
        Passes::of(program, |operand| self.operands[operand].moves_along(&columns))
    }

    /// Whether the columns can be reduced in parts: nothing in a row needs the row's own total.
    pub fn is_single_pass(&self) -> bool {
        self.program().is_some_and(|program| self.passes(program).loops.len() <= 1)
    }

    /// The largest of the operands that it reads from a buffer.
    pub fn main_input(&self) -> Option<&Operand> {
        let inputs = self.operands.iter().filter(|operand| operand.slot.is_some() && !operand.written);
        inputs.max_by(|a, b| a.elements().total_cmp(&b.elements()))
    }

    /// Whether neighbouring columns, rather than neighbouring rows, lie side by side in the largest operand.
    pub fn runs_across_columns(&self) -> bool {
        let stored = self.operands.iter().filter(|operand| operand.slot.is_some());
        let Some(largest) = stored.max_by(|a, b| a.elements().total_cmp(&b.elements())) else { return false };
        let step =
            |axes: &[usize]| largest.along(axes).strides.last().map(|stride| stride.abs()).filter(|&step| step > 0);
        step(&self.column_axes()).unwrap_or(i64::MAX) < step(&self.row_axes()).unwrap_or(i64::MAX)
    }

    /// The lowest and highest position of an operand, before its shift.
    pub fn bounds(&self, operand: usize) -> (i64, i64) {
        let (low, high) = self.operands[operand].layout.bounds();
        match self.body {
            // A slab is bound whole, and its positions are not places in its buffer.
            _ if self.operands[operand].packed.is_some() => (0, 0),
            Body::Gather(axis) | Body::Scatter(axis) if operand == 0 => {
                let first = axis.first as i64 * axis.stride;
                let last = (axis.first + axis.len - 1) as i64 * axis.stride;
                (low + first.min(last), high + first.max(last))
            }
            _ => (low, high),
        }
    }

    /// The same work as a plain reduction, for matmuls that tiles do not suit.
    pub fn without_tiles(self) -> Self {
        match self.body {
            Body::Matmul(program) => Self { body: Body::Fused(program), ..self },
            _ => self,
        }
    }

    pub fn summary(&self) -> Summary {
        let rows = self.rows();
        let columns = self.columns();
        let name = match &self.body {
            Body::Matmul(program) => {
                let [batch, m, n, k] = Contraction::of(self).sizes(self);
                let more: String = self.addends.iter().map(|addend| format!("+{}", addend.columns())).collect();
                format!("matmul {batch}x{m}x{k}{more}x{n} {}", program.op_names(MATMUL_SUM + 1))
            }
            Body::Fused(program) if columns == 1 => format!("map {rows} {}", program.op_names(0)),
            Body::Fused(program) => format!("reduce {rows}x{columns} {}", program.op_names(0)),
            Body::Gather(_) => format!("gather {rows}"),
            Body::Scatter(_) => format!("scatter {rows}x{columns}"),
            Body::Shader(_) => "custom shader".into(),
            Body::Launch(launch, _) => format!("{} {rows}", launch.interface.family.name),
        };
        let flops = self.flops() as u64;
        let bytes = self.with_addends().map(Self::moved_bytes).sum::<f64>() as u64;
        Summary { name: name.trim_end().into(), flops, on_tensor_cores: false, pipeline: None, bytes }
    }

    fn moved_bytes(&self) -> f64 {
        if let Body::Launch(launch, groups) = &self.body
            && let Some(bytes) = launch.moved_bytes
        {
            return bytes as f64 * launch.share(groups);
        }
        let stored = self.operands.iter().enumerate().filter(|(_, operand)| operand.slot.is_some());
        stored.map(|(place, operand)| self.moved_elements(place) * operand.bytes_per_element()).sum()
    }

    /// The floating-point operations of its matmuls, whether they run as tiles or as plain reductions.
    pub fn flops(&self) -> f64 {
        if let Body::Launch(launch, groups) = &self.body {
            return launch.flops as f64 * launch.share(groups);
        }
        let matmuls = self.program().map_or(0, Program::matmul_count);
        let total_k: usize = self.with_addends().map(Self::columns).sum();
        2.0 * (matmuls * self.rows()) as f64 * total_k as f64
    }

    /// The argument that holds its [`Launch::WORK_SHARE`].
    pub fn work_share(&self) -> Option<usize> {
        let Body::Launch(launch, _) = &self.body else { return None };
        launch.interface.words.iter().position(|(name, _)| name == Launch::WORK_SHARE).map(|place| self.scalars[place])
    }

    /// The elements of an operand that the kernel reads or writes.
    pub fn moved_elements(&self, place: usize) -> f64 {
        let elements = self.operands[place].distinct_elements();
        match &self.body {
            Body::Gather(_) if place == 0 => self.rows() as f64,
            Body::Scatter(_) if place == 0 => self.rows() as f64 * self.columns() as f64,
            Body::Launch(launch, groups) => elements * launch.share(groups),
            _ => elements,
        }
    }
}
