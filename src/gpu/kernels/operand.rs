//! How a shader reaches one operand: the Rust side of `shaders/operands.wgsl`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::packed::format_settings;
use crate::DType;
use crate::gpu::hardware::Hardware;
use crate::kernel::{Kernel, Operand, Setting};
use crate::layout::Shape;

/// The packs that a kernel wants of an operand.
#[derive(Clone, Copy)]
pub struct Packing {
    /// The range that they lie along.
    pub along: &'static str,
    pub width: usize,
    /// A pack is made of chunks of this many neighbours, which begin `spread` apart.
    pub chunk: usize,
    pub spread: usize,
    /// The kernel can assemble an unaligned pack of 16 bytes from the two aligned ones around it.
    pub may_straddle: bool,
}

impl Packing {
    pub fn new(along: &'static str, width: usize) -> Self {
        Self { along, width, chunk: width, spread: width, may_straddle: false }
    }
}

/// How a pack of elements that are neighbours in the domain is moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Access {
    width: usize,
    /// The pack is divided into runs of this length, none of which crosses the end of an axis.
    run: usize,
    spacing: Spacing,
    /// The elements in one load or store.
    unit: usize,
    /// A unit is made of 64-bit words, which halves a software driver's gathers.
    paired: bool,
    /// The last pack reaches past the end of the range.
    overhangs: bool,
    chunk: usize,
    spread: usize,
    /// The kernel itself loads each pack, as one unit of 16 bytes or, if it `straddles`, from two.
    whole_pack: bool,
    straddles: bool,
}

/// How the elements of a run lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
enum Spacing {
    Same,
    Adjacent,
    Strided,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct OperandVariant {
    /// `None` for an iota.
    pub buffer: Option<usize>,
    pub written: bool,
    #[serde(skip)]
    pub dtype: DType,
    pub stored: &'static str,
    pub computed: &'static str,
    pub ranges: Vec<Span>,
    pub along: &'static str,
    /// The name in `params` of that range's size.
    count: String,
    /// The settings of its storage format, if it is quantised.
    format: Option<BTreeMap<&'static str, Setting>>,
    #[serde(flatten)]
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

/// The type of a binding that is moved `unit` elements at a time.
pub fn element_type(dtype: DType, unit: usize, written: bool, has_f16: bool) -> String {
    match (dtype, unit) {
        (DType::F16, 1) if !has_f16 && written => "atomic<u32>".into(),
        (DType::F16, 1) if !has_f16 => "u32".into(),
        (_, 1) => type_name(dtype).into(),
        // As words on every GPU, since a software driver has no 16-bit gather.
        (DType::F16, 2) => "u32".into(),
        (DType::F16, _) => format!("vec{}<u32>", unit / 2),
        _ => format!("vec{unit}<{}>", type_name(dtype)),
    }
}

impl Access {
    fn of(operand: &Operand, along: &[usize], packing: Packing, hardware: &Hardware) -> Self {
        let Packing { width, chunk, spread, may_straddle, .. } = packing;
        let line = operand.along(along);
        let (size, stride) = line.dims().next_back().unwrap_or((1, 0));
        let divides_both = |run: &usize| chunk.is_multiple_of(*run) && size.is_multiple_of(*run);
        let run = (1..=width).rev().find(divides_both).unwrap_or(1);
        let spacing = match stride {
            _ if run == 1 => Spacing::Adjacent,
            0 => Spacing::Same,
            1 => Spacing::Adjacent,
            _ => Spacing::Strided,
        };
        let others = (0..operand.layout.shape.len()).filter(|axis| !along.contains(axis)).collect::<Shape>();
        let outer = line.strides.iter().rev().skip(1).copied().chain(operand.along(&others).strides);
        let may_pair =
            !may_straddle && hardware.policy.vector_groups && hardware.can.int64 && operand.dtype != DType::F16;
        // The lowest bit of any distance that the first element of a unit can move by.
        let widest_unit = if may_pair || operand.dtype == DType::F16 { 8 } else { 4 };
        let alignment = outer.fold(operand.layout.offset | run as i64 | widest_unit, |bits, step| bits | step);
        let unit =
            if spacing == Spacing::Adjacent && operand.slot.is_some() { 1 << alignment.trailing_zeros() } else { 1 };
        let is_16_bytes = operand.slot.is_some() && width as u64 * operand.dtype.bytes() == 16;
        let is_plain_pack = may_straddle && is_16_bytes && (unit == width || (stride == 1 && line.shape.len() == 1));
        let whole_pack = is_plain_pack || operand.packed.is_some();
        let straddles = is_plain_pack && unit < width && operand.packed.is_none();
        let (run, unit) = if whole_pack { (width, width) } else { (run, unit) };
        let overhangs = operand.written && (spread != width || chunk < width || !line.len().is_multiple_of(width));
        Self {
            width,
            run,
            spacing,
            unit,
            paired: may_pair && unit > 1,
            overhangs,
            chunk,
            spread,
            whole_pack,
            straddles,
        }
    }
}

/// What a pack costs, in loads of one element.
pub struct Cost {
    /// The loads or stores.
    pub transfer: f64,
    /// The index arithmetic.
    pub addressing: f64,
}

pub fn cost(operand: &Operand, along: &[usize], width: usize, hardware: &Hardware) -> Cost {
    let Access { run, spacing, unit, paired, .. } = Access::of(operand, along, Packing::new("", width), hardware);
    let runs = (width / run) as f64;
    let transfer = match spacing {
        _ if operand.slot.is_none() => 0.0,
        Spacing::Same => runs,
        _ if paired => 0.5 * width as f64 + 0.1 * (width / unit) as f64,
        _ => 0.9 * width as f64 + 0.1 * (width / unit) as f64,
    };
    Cost { transfer, addressing: 0.15 * runs * operand.along(along).shape.len() as f64 }
}

impl OperandVariant {
    pub fn new(
        operand: &Operand,
        buffer: Option<usize>,
        ranges: &[(&'static str, Shape)],
        packing: Packing,
        suffix: &str,
        hardware: &Hardware,
    ) -> Self {
        let rank = |axes: &Shape| if operand.moves_along(axes) { operand.along(axes).shape.len() } else { 0 };
        let packed_axes = ranges.iter().find(|(name, _)| *name == packing.along).map_or(&[][..], |(_, axes)| axes);
        Self {
            buffer,
            written: operand.written,
            dtype: operand.dtype,
            stored: type_name(operand.dtype),
            computed: type_name(operand.dtype.computed()),
            ranges: ranges.iter().map(|(name, axes)| Span { name, rank: rank(axes) }).collect(),
            along: packing.along,
            count: format!("{}_count{suffix}", packing.along),
            format: operand.packed.map(|slab| format_settings(slab.format).into_iter().collect()),
            access: Access::of(operand, packed_axes, packing, hardware),
        }
    }

    /// Whether its shader needs the helpers for f16, as some storage formats do.
    pub fn has_halves(&self) -> bool {
        self.dtype == DType::F16 || self.format.is_some()
    }

    /// The element type of the operand's binding, which another operand may write to.
    pub fn element(&self, written: bool, has_f16: bool) -> String {
        match (self.access.paired, self.access.unit) {
            _ if self.format.is_some() => "u32".into(),
            (true, 2) => "u64".into(),
            (true, unit) => format!("vec{}<u64>", unit / 2),
            (false, unit) => element_type(self.dtype, unit, written, has_f16),
        }
    }
}

/// Each operand's binding. One that is overwritten in place shares it with its replacement.
pub fn bindings(kernel: &Kernel) -> Vec<Option<usize>> {
    let mut bindings = Vec::<Option<usize>>::new();
    let mut count = 0;
    for (place, operand) in kernel.operands.iter().enumerate() {
        let replaced = kernel.operands[..place].iter().position(|other| operand.written && other.slot == operand.slot);
        let binding = match (operand.slot, replaced) {
            (None, _) => None,
            (Some(_), Some(other)) => bindings[other],
            (Some(_), None) => {
                count += 1;
                Some(count - 1)
            }
        };
        bindings.push(binding);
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

/// Whether an operand is K-major: its stride along K is smaller than along `side`, which is M or N.
pub fn is_k_major(operand: &Operand, side: &[usize], terms: &[usize]) -> bool {
    let step = |axes: &[usize]| operand.along(axes).strides.last().map_or(i64::MAX, |stride| stride.abs());
    step(terms) < step(side)
}
