//! From a kernel call to a shader variant, its parameters and its number of workgroups.

pub mod fused;
mod index;
pub mod matmul;
mod operand;
mod source;

use serde::Serialize;

use super::hardware::Hardware;
use crate::kernel::{Body, Kernel, Program};
use crate::layout::Shape;
use operand::OperandVariant;

/// All that a shader's text depends on, and so the key of its pipeline. It holds no sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    family: Family,
    size_names: Vec<String>,
    operands: Vec<OperandVariant>,
    pub(super) program: Program,
    scalars: usize,
    int64: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(untagged)]
enum Family {
    Fused(fused::Shape),
    Matmul(matmul::Shape),
    Index(index::Shape),
}

/// What a family decides about a kernel.
struct Design {
    family: Family,
    /// Named sets of the domain's axes, each of which the shader counts through with one index.
    ranges: Vec<(&'static str, Shape)>,
    /// For each operand, the range that its packs lie along, and their width.
    packs: Vec<(&'static str, usize)>,
    sizes: Vec<(&'static str, u32)>,
    groups: usize,
}

/// A kernel as the launcher needs it.
pub struct Lowered {
    pub variant: Variant,
    pub groups: usize,
    /// The words of `Params` in `shaders/operands.wgsl`. The launcher fills in the grid, bases and scalars.
    pub params: Vec<u32>,
    /// Where the operands' bases begin; the scalars follow them.
    pub first_base: usize,
    /// Each operand's storage binding.
    pub bindings: Vec<Option<usize>>,
}

impl Variant {
    /// For each storage binding, whether it is written.
    pub fn writes(&self) -> Vec<bool> {
        let count = self.operands.iter().filter_map(|operand| operand.buffer).max().map_or(0, |last| last + 1);
        (0..count).map(|buffer| self.operands.iter().any(|x| x.buffer == Some(buffer) && x.written)).collect()
    }

    /// Whether the shader counts on workgroup memory being zero at first.
    pub fn needs_zeroed_memory(&self) -> bool {
        matches!(self.family, Family::Matmul(shape) if shape.is_cooperative())
    }
}

/// `None` for a user's shader.
pub fn lower(kernel: &Kernel, hardware: &Hardware) -> Option<Lowered> {
    let Design { family, ranges, packs, sizes, groups } = match &kernel.body {
        Body::Fused(program) => fused::design(kernel, program, hardware),
        Body::Matmul(_) => matmul::design(kernel, hardware),
        Body::Gather(axis) | Body::Scatter(axis) => index::design(kernel, *axis, hardware),
        Body::Shader(_) => return None,
    };
    let bindings = operand::bindings(kernel);
    let describe =
        |place: usize| OperandVariant::new(&kernel.operands[place], bindings[place], &ranges, packs[place], hardware);
    let counts = ranges.iter().map(|(name, axes)| (format!("{name}_count"), kernel.size_along(axes) as u32));
    let (size_names, sizes): (Vec<_>, Vec<_>) =
        counts.chain(sizes.iter().map(|&(name, size)| (name.into(), size))).unzip();

    let mut params = [&[groups as u32, 0, f32::INFINITY.to_bits(), 0], &sizes[..]].concat();
    let first_base = params.len();
    params.resize((first_base + kernel.operands.len() + kernel.scalars.len()).next_multiple_of(4), 0);
    for operand in &kernel.operands {
        params.extend(ranges.iter().flat_map(|(_, axes)| operand::axis_words(operand, axes)));
    }
    let variant = Variant {
        family,
        size_names,
        operands: (0..kernel.operands.len()).map(describe).collect(),
        program: kernel.program().cloned().unwrap_or_default(),
        scalars: kernel.scalars.len(),
        int64: hardware.paired_loads,
    };
    Some(Lowered { variant, groups, params, first_base, bindings })
}
