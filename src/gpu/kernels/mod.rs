//! From a kernel call to a shader variant, its parameters and its number of workgroups.

pub mod fused;
mod index;
pub mod matmul;
pub mod operand;
mod source;

use std::sync::Arc;

use super::lavapipe::RegisterTile;
use super::{Hardware, Tile};
use crate::kernel::{Body, Interface, Kernel, Program, Role};
use crate::layout::Shape;
pub use operand::type_name;
use operand::{OperandVariant, Packing};

/// The words that every shader's `Params` begins with.
const COMMON_PARAMS: usize = 4;

/// All that a shader's text depends on, and so the key of its pipeline. It holds no sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    family: Family,
    size_names: Vec<String>,
    operands: Vec<OperandVariant>,
    pub(super) program: Program,
    scalars: usize,
    /// Indices are divided by multiplying.
    int64: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Family {
    Fused(fused::Teams),
    /// `a` is the operand that moves along the tile's rows.
    Workgroup {
        tile: Tile,
        a: usize,
    },
    Register(RegisterTile),
    Index(index::Indexing),
}

/// What a family decides about a kernel.
struct Geometry {
    family: Family,
    /// Named sets of the domain's axes, each of which the shader counts through with one index.
    ranges: Vec<(&'static str, Shape)>,
    packs: Vec<Packing>,
    sizes: Vec<(&'static str, u32)>,
    groups: usize,
}

/// All that a pipeline depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Shader {
    Generated(Variant),
    HandWritten(Interface),
    User { source: Arc<str>, inputs: usize },
}

/// A kernel as the launcher needs it.
pub struct Lowered {
    pub shader: Shader,
    pub grid: [u32; 3],
    /// The words of the shader's `Params`. The launcher fills in the bases and scalars.
    pub params: Vec<u32>,
    /// Where the operands' bases begin; the scalars follow them.
    pub first_base: usize,
    /// Each operand's storage binding.
    pub bindings: Vec<Option<usize>>,
}

impl Shader {
    /// For each storage binding, whether it is written.
    pub fn writes(&self) -> Vec<bool> {
        match self {
            Self::Generated(variant) => variant.writes(),
            Self::HandWritten(interface) => interface.bindings.iter().map(|x| x.role != Role::Read).collect(),
            Self::User { inputs, .. } => (0..=*inputs).map(|binding| binding == *inputs).collect(),
        }
    }

    /// Whether it indexes and divides by nothing that comes from data.
    pub fn is_tiled(&self) -> bool {
        match self {
            Self::Generated(variant) => matches!(variant.family, Family::Workgroup { .. } | Family::Register(_)),
            Self::HandWritten(interface) => interface.family.is_tiled,
            Self::User { .. } => false,
        }
    }

    pub fn uses_tensor_cores(&self) -> bool {
        match self {
            Self::Generated(variant) => {
                matches!(variant.family, Family::Workgroup { tile, .. } if tile.tensor_cores.is_some())
            }
            Self::HandWritten(interface) => interface.on_tensor_cores,
            Self::User { .. } => false,
        }
    }
}

impl Variant {
    /// For each storage binding, whether it is written.
    pub fn writes(&self) -> Vec<bool> {
        let count = self.operands.iter().filter_map(|operand| operand.buffer).max().map_or(0, |last| last + 1);
        (0..count).map(|buffer| self.operands.iter().any(|x| x.buffer == Some(buffer) && x.written)).collect()
    }
}

pub fn lower(kernel: &Kernel, hardware: &Hardware) -> Lowered {
    let one_each = || (0..kernel.operands.len()).map(Some).collect();
    let geometry = match &kernel.body {
        Body::Fused(program) => fused::geometry(kernel, program, hardware),
        Body::Matmul(_) => matmul::geometry(kernel, hardware),
        Body::Gather(axis) | Body::Scatter(axis) => index::geometry(kernel, *axis, hardware),
        Body::Launch(launch) => {
            let (grid, params) = first_params(launch.groups, &[], kernel, hardware);
            let shader = Shader::HandWritten(launch.interface.clone());
            return Lowered { shader, grid, params, first_base: COMMON_PARAMS, bindings: one_each() };
        }
        Body::Shader(user) => {
            let shader = Shader::User { source: user.source.clone(), inputs: kernel.operands.len() - 1 };
            return Lowered { shader, grid: user.workgroups, params: Vec::new(), first_base: 0, bindings: one_each() };
        }
    };
    generated(kernel, geometry, hardware)
}

/// The grid that a long list of workgroups is folded into, and the parameters up to the last scalar.
fn first_params(groups: usize, sizes: &[u32], kernel: &Kernel, hardware: &Hardware) -> ([u32; 3], Vec<u32>) {
    let height = groups.div_ceil(hardware.can.grid_side);
    let grid = [groups.div_ceil(height) as u32, height as u32, 1];
    let common: [u32; COMMON_PARAMS] = [groups as u32, grid[0], f32::INFINITY.to_bits(), 0];
    let mut params = [&common, sizes].concat();
    params.resize((params.len() + kernel.operands.len() + kernel.scalars.len()).next_multiple_of(4), 0);
    (grid, params)
}

fn generated(kernel: &Kernel, geometry: Geometry, hardware: &Hardware) -> Lowered {
    let Geometry { family, ranges, packs, sizes, groups } = geometry;
    let bindings = operand::bindings(kernel);
    let describe =
        |place: usize| OperandVariant::new(&kernel.operands[place], bindings[place], &ranges, packs[place], hardware);
    let counts = ranges.iter().map(|(name, axes)| (format!("{name}_count"), kernel.size_along(axes) as u32));
    let (size_names, sizes): (Vec<_>, Vec<_>) =
        counts.chain(sizes.iter().map(|&(name, size)| (name.into(), size))).unzip();

    let (grid, mut params) = first_params(groups, &sizes, kernel, hardware);
    for operand in &kernel.operands {
        params.extend(ranges.iter().flat_map(|(_, axes)| operand::axis_words(operand, axes)));
    }
    let variant = Variant {
        family,
        size_names,
        operands: (0..kernel.operands.len()).map(describe).collect(),
        program: kernel.program().cloned().unwrap_or_default(),
        scalars: kernel.scalars.len(),
        int64: hardware.can.int64,
    };
    Lowered { shader: Shader::Generated(variant), grid, params, first_base: COMMON_PARAMS + sizes.len(), bindings }
}
