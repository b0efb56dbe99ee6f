//! How a shader reaches one operand: the Rust side of `shaders/operands.wgsl`.

use serde::Serialize;

use crate::DType;
use crate::gpu::hardware::Hardware;
use crate::kernel::{Kernel, Operand};
use crate::layout::Shape;

/// How a pack of elements that are neighbours in the domain is moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    /// As 64-bit words, which halves a software adapter's gathers.
    Pairs,
    Vectors,
    /// They are one element.
    Same,
    /// One by one, a stride apart.
    Strided,
    /// One by one, each with an index of its own. Only this can cross the end of an axis.
    Scattered,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct OperandVariant {
    /// `None` for an iota.
    pub buffer: Option<usize>,
    pub written: bool,
    pub stored: &'static str,
    computed: &'static str,
    pub ranges: Vec<Span>,
    along: &'static str,
    width: usize,
    access: Access,
}

/// The number of axes that an operand has in one range, after merging.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Span {
    pub name: &'static str,
    pub rank: usize,
}

pub fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool | DType::I32 => "i32",
        DType::F16 => "f16",
        DType::F32 => "f32",
    }
}

impl Access {
    pub fn of(operand: &Operand, along: &[usize], width: usize, hardware: &Hardware) -> Self {
        let line = operand.along(along);
        let (size, stride) = line.dims().next_back().unwrap_or((1, 0));
        let divides = |distance: i64| distance % width as i64 == 0;
        let others = (0..operand.layout.shape.len()).filter(|axis| !along.contains(axis)).collect::<Shape>();
        let aligned = || {
            let outer = line.strides.iter().rev().skip(1).copied();
            outer.chain(operand.along(&others).strides).chain([operand.layout.offset]).all(divides)
        };
        if !operand.written && !operand.moves_along(along) {
            Self::Same
        } else if !size.is_multiple_of(width) {
            Self::Scattered
        } else if stride == 0 || width == 1 {
            Self::Same
        } else if stride != 1 || !width.is_power_of_two() || operand.slot.is_none() || !aligned() {
            Self::Strided
        } else if hardware.paired_loads && operand.dtype != DType::F16 {
            Self::Pairs
        } else {
            Self::Vectors
        }
    }
}

/// The cost of moving a pack, in loads of one element.
pub fn cost(operand: &Operand, along: &[usize], width: usize, hardware: &Hardware) -> f64 {
    let (indexing, loads) = (0.15 * operand.along(along).shape.len() as f64, f64::from(operand.slot.is_some()));
    let width_f = width as f64;
    match Access::of(operand, along, width, hardware) {
        Access::Pairs => indexing + 0.55 * width_f,
        Access::Vectors => indexing + 0.9 * width_f,
        Access::Same => indexing + loads,
        Access::Strided => indexing + loads * width_f,
        Access::Scattered => (indexing + loads) * width_f,
    }
}

impl OperandVariant {
    pub fn new(
        operand: &Operand,
        buffer: Option<usize>,
        ranges: &[(&'static str, Shape)],
        (along, width): (&'static str, usize),
        hardware: &Hardware,
    ) -> Self {
        let rank = |axes: &Shape| if operand.moves_along(axes) { operand.along(axes).shape.len() } else { 0 };
        let packed_axes = ranges.iter().find(|(name, _)| *name == along).map_or(&[][..], |(_, axes)| axes);
        Self {
            buffer,
            written: operand.written,
            stored: type_name(operand.dtype),
            computed: type_name(operand.dtype.computed()),
            ranges: ranges.iter().map(|(name, axes)| Span { name, rank: rank(axes) }).collect(),
            along,
            width,
            access: Access::of(operand, packed_axes, width, hardware),
        }
    }

    /// The element type of the operand's binding.
    pub fn element(&self) -> String {
        match (self.access, self.width) {
            (Access::Pairs, 2) => "u64".into(),
            (Access::Pairs, width) => format!("vec{}<u64>", width / 2),
            (Access::Vectors, width) => format!("vec{}<{}>", width.min(4), self.stored),
            _ => self.stored.into(),
        }
    }
}

/// Each operand's binding. One that is overwritten in place shares it with its replacement.
pub fn bindings(kernel: &Kernel) -> Vec<Option<usize>> {
    let (mut bindings, mut count) = (Vec::<Option<usize>>::new(), 0);
    for (place, operand) in kernel.operands.iter().enumerate() {
        let replaced = kernel.operands[..place].iter().position(|other| operand.written && other.slot == operand.slot);
        bindings.push(operand.slot.and_then(|_| {
            count += usize::from(replaced.is_none());
            replaced.map_or(Some(count - 1), |other| bindings[other])
        }));
    }
    bindings
}

/// The parameters of an operand's index function over `axes`.
pub fn axis_words(operand: &Operand, axes: &[usize]) -> Vec<u32> {
    let words = |(size, stride): (usize, i64)| {
        // (index * multiplier) >> shift is index / size for every index below 2^31.
        let shift = 31 + size.next_power_of_two().ilog2();
        [size as u32, stride as u32, (1_u64 << shift).div_ceil(size as u64) as u32, shift]
    };
    if operand.moves_along(axes) { operand.along(axes).dims().rev().flat_map(words).collect() } else { Vec::new() }
}
