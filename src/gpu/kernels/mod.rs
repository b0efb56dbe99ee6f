//! From a kernel call to a shader variant, its parameters and its number of workgroups.

pub mod fused;
mod index;
pub mod matmul;
mod memory;
pub mod operand;
pub mod packed;
mod register_tile;
mod source;

use std::ops::Range;
use std::sync::Arc;

use super::{Hardware, Tile};
use crate::kernel::{Body, Interface, Kernel, Program, Role};
use crate::layout::Shape;
pub use memory::workgroup_bytes;
pub use operand::type_name;
use operand::{OperandVariant, Packing};
use register_tile::RegisterTile;

/// The words that every shader's `Params` begins with.
const COMMON_PARAMS: usize = 4;

/// All that a shader's text depends on, and so the key of its pipeline. It holds no sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// Each kernel of a bundle, followed by its addends.
    pub(super) parts: Vec<Part>,
    size_names: Vec<String>,
    operands: Vec<OperandVariant>,
    scalars: usize,
    /// Shaders have 64-bit integers, so indices are divided by a multiply and a shift.
    int64: bool,
    has_f16: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Part {
    family: KernelKind,
    operands: Range<usize>,
    /// Its operand and scalar indices are relative to the whole shader.
    pub(super) program: Program,
    is_addend: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum KernelKind {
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
    family: KernelKind,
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

/// A bundle as the launcher needs it. Its operands and scalars are those of each kernel and addend in order.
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

    /// Whether none of its indices or divisors depend on data, so that it can be built without runtime checks.
    pub fn is_tiled(&self) -> bool {
        match self {
            Self::Generated(variant) => {
                matches!(variant.family(), KernelKind::Workgroup { .. } | KernelKind::Register(_))
            }
            Self::HandWritten(interface) => interface.family.is_tiled,
            Self::User { .. } => false,
        }
    }

    pub fn uses_tensor_cores(&self) -> bool {
        match self {
            Self::Generated(variant) => variant.uses_tensor_cores(),
            Self::HandWritten(interface) => interface.on_tensor_cores,
            Self::User { .. } => false,
        }
    }
}

impl Variant {
    /// The kind of its first part. The other parts are of the same kind, with their own settings.
    fn family(&self) -> KernelKind {
        self.parts[0].family
    }

    fn uses_tensor_cores(&self) -> bool {
        matches!(self.family(), KernelKind::Workgroup { tile, .. } if tile.tensor_cores.is_some())
    }

    /// For each storage binding, whether it is written.
    pub fn writes(&self) -> Vec<bool> {
        let count = self.operands.iter().filter_map(|operand| operand.buffer).max().map_or(0, |last| last + 1);
        (0..count).map(|buffer| self.operands.iter().any(|x| x.buffer == Some(buffer) && x.written)).collect()
    }
}

pub fn lower(bundle: &[Kernel], hardware: &Hardware) -> Lowered {
    let kernel = &bundle[0];
    let one_each = || (0..kernel.operands.len()).map(Some).collect();
    match &kernel.body {
        Body::Launch(launch, groups) => {
            let sizes = [launch.groups, groups.start].map(|size| size as u32);
            let (grid, params) =
                first_params(groups.len(), &sizes, kernel.operands.len() + kernel.scalars.len(), hardware);
            let shader = Shader::HandWritten(launch.interface.clone());
            let first_base = COMMON_PARAMS + sizes.len();
            Lowered { shader, grid, params, first_base, bindings: one_each() }
        }
        Body::Shader(user) => {
            let shader = Shader::User { source: user.source.clone(), inputs: kernel.operands.len() - 1 };
            Lowered { shader, grid: user.workgroups, params: Vec::new(), first_base: 0, bindings: one_each() }
        }
        _ => generated(bundle, hardware),
    }
}

/// The grid that a long list of workgroups is folded into, and the parameters up to the last scalar. The launcher fills
/// in the `blanks` after the sizes.
fn first_params(groups: usize, sizes: &[u32], blanks: usize, hardware: &Hardware) -> ([u32; 3], Vec<u32>) {
    let height = groups.div_ceil(hardware.can.grid_side);
    let grid = [groups.div_ceil(height) as u32, height as u32, 1];
    let common: [u32; COMMON_PARAMS] = [groups as u32, grid[0], f32::INFINITY.to_bits(), 0];
    let mut params = [&common, sizes].concat();
    params.resize((params.len() + blanks).next_multiple_of(4), 0);
    (grid, params)
}

/// The launch of `kernel`, which is `main` itself or one of its addends.
fn geometry(kernel: &Kernel, main: &Kernel, hardware: &Hardware) -> Geometry {
    match &kernel.body {
        Body::Fused(program) => fused::geometry(kernel, program, hardware),
        Body::Gather(axis) | Body::Scatter(axis) => index::geometry(kernel, *axis, hardware),
        _ => matmul::geometry(kernel, main, hardware),
    }
}

/// What follows a name in the shader, to tell one part's from another's.
fn suffix(part: usize) -> String {
    if part == 0 { String::new() } else { format!("_{part}") }
}

/// Runs of kernels of one shape that read the same main input. Their workgroups are interleaved, so that each piece of
/// that input is read from memory once.
pub fn siblings(bundle: &[Kernel]) -> impl Iterator<Item = &[Kernel]> {
    bundle.chunk_by(|a, b| a.shape == b.shape && a.main_input() == b.main_input())
}

fn generated(bundle: &[Kernel], hardware: &Hardware) -> Lowered {
    let mut parts = Vec::<Part>::new();
    let mut operands = Vec::<OperandVariant>::new();
    let mut axis_words = Vec::new();
    let mut sizes = Vec::new();
    let mut scalars = 0;
    let mut groups = 0;
    for siblings in siblings(bundle) {
        let mut most_groups = 0;
        for (sibling, main) in siblings.iter().enumerate() {
            for (place, kernel) in main.with_addends().enumerate() {
                let Geometry { family, ranges, packs, sizes: own, groups: own_groups } =
                    geometry(kernel, main, hardware);
                let suffix = suffix(parts.len());
                for (name, axes) in &ranges {
                    sizes.push((format!("{name}_count{suffix}"), kernel.size_along(axes) as u32));
                }
                for (name, size) in own {
                    sizes.push((format!("{name}{suffix}"), size));
                }
                if bundle.len() > 1 {
                    sizes.push((format!("first_group{suffix}"), (groups + sibling) as u32));
                    sizes.push((format!("group_step{suffix}"), siblings.len() as u32));
                    sizes.push((format!("own_groups{suffix}"), own_groups as u32));
                }

                let first = operands.len();
                let buffers = operands.iter().filter_map(|x| Some(x.buffer? + 1)).max();
                for ((operand, binding), pack) in kernel.operands.iter().zip(operand::bindings(kernel)).zip(packs) {
                    let buffer = binding.map(|binding| buffers.unwrap_or(0) + binding);
                    for (name, word) in
                        operand.packed.iter().flat_map(|slab| packed::format_words(slab.format, slab.len))
                    {
                        sizes.push((format!("{name}_of{}", operands.len()), word));
                    }
                    operands.push(OperandVariant::new(operand, buffer, &ranges, pack, &suffix, hardware));
                    axis_words.extend(ranges.iter().flat_map(|(_, axes)| operand::axis_words(operand, axes)));
                }
                let program = kernel.program().cloned().unwrap_or_default().after(first, scalars);
                parts.push(Part { family, operands: first..operands.len(), program, is_addend: place > 0 });
                scalars += kernel.scalars.len();
                most_groups = most_groups.max(own_groups);
            }
        }
        groups += siblings.len() * most_groups;
    }
    let (size_names, sizes): (Vec<_>, Vec<_>) = sizes.into_iter().unzip();
    let (grid, mut params) = first_params(groups, &sizes, operands.len() + scalars, hardware);
    params.extend(axis_words);
    let bindings = operands.iter().map(|operand| operand.buffer).collect();
    let variant =
        Variant { parts, size_names, operands, scalars, int64: hardware.can.int64, has_f16: hardware.can.f16 };
    Lowered { shader: Shader::Generated(variant), grid, params, first_base: COMMON_PARAMS + sizes.len(), bindings }
}
