//! Hand-written kernels, for the few ops that dominate the run time. The fuser serves the rest.
//!
//! A family is one file here and one shader. The file says when the kernel applies, records its launches with a
//! [`Launcher`], and gives its gradient. The op's composed form stays: it is the reference, the fallback where a
//! launch does not fit, and the way to second derivatives. The planner knows no family.
//!
//! The shader is an entry point with its helpers. `shaders/launch.wgsl` declares the rest:
//! - each setting, as a `const` or an `alias`, and as a variable of the template for what WGSL cannot say;
//! - each tensor `x`, as an array, and `params.x_start`, the offset of its first element, counted in elements;
//! - `read_x(at)` and `write_x(at, item)`, which move an item of that array, converting f16 to and from f32;
//! - each *word*, a 32-bit parameter, in `params`. Words are data, so changing one builds no plan and no pipeline;
//! - `group_index(workgroup_id)`, which is `params.groups` for a spare workgroup, and `shaders/math.wgsl`.
//!
//! Workgroup memory and fresh outputs start uninitialised.

pub mod append;
pub mod attention;
pub mod convolution;
pub mod decode;
pub mod grouped;
pub mod log_sum;
pub mod max_pool;
pub mod moments;
pub mod packed;
mod proof;
pub mod recurrence;
pub mod scan;
pub mod scatter;
pub mod sort;
pub mod update;

use std::sync::Arc;

pub use crate::kernel::{HandWritten, Host, Setting};
pub use proof::passes_self_test;

use crate::gpu::Hardware;
use crate::graph::{Inputs, Node, State, View};
use crate::kernel::{Binding, Interface, Launch, Name, PackedAs, Role, Slot};
use crate::layout::Layout;
use crate::tensor::checked_len;
use crate::{DType, Device, Error, Result, Tensor};

/// A GPU's capabilities and policy, or `None` for the CPU.
pub fn hardware(device: &Device) -> Option<&Hardware> {
    device.backend().gpu().ok().map(|gpu| gpu.hardware())
}

/// Which direction a kernel computes, where one shader serves both.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    Forward,
    Backward,
}

/// One launch of a family, as it is put together.
pub struct Launcher {
    device: Device,
    interface: Interface,
    inputs: Inputs,
    words: Vec<u32>,
    outputs: Vec<(Slot, Layout)>,
    flops: u64,
    moved_bytes: Option<u64>,
    dequantises: Option<PackedAs>,
    /// The most bytes that one binding spans.
    widest: u64,
}

impl Launcher {
    pub fn new(family: &'static HandWritten, device: &Device) -> Self {
        const USUAL: usize = 64;
        let settings = Vec::with_capacity(USUAL / 2);
        let bindings = Vec::new();
        let words = Vec::with_capacity(USUAL);
        let has_f16 = hardware(device).is_some_and(|hardware| hardware.can.f16);
        let interface = Interface { family, settings, bindings, words, on_tensor_cores: false, has_f16 };
        let inputs = Inputs::new();
        let words = Vec::with_capacity(USUAL);
        let outputs = Vec::new();
        Self {
            device: device.clone(),
            interface,
            inputs,
            words,
            outputs,
            flops: 0,
            moved_bytes: None,
            dequantises: None,
            widest: 0,
        }
    }

    /// Sets a compile-time constant of the shader: a `usize`, a `bool` or the name of a type.
    pub fn set(&mut self, name: &'static str, value: impl Into<Setting>) -> &mut Self {
        self.interface.settings.push((name, value.into()));
        self
    }

    /// A `u32` in `params`. A negative stride wraps, and so does the shader's arithmetic.
    pub fn word(&mut self, name: impl Into<Name>, value: impl TryInto<i64>) -> &mut Self {
        self.push_word(name.into(), "u32", value.try_into().unwrap_or(-1) as u32)
    }

    /// An `f32` in `params`.
    pub fn float(&mut self, name: impl Into<Name>, value: f64) -> &mut Self {
        self.push_word(name.into(), "f32", (value as f32).to_bits())
    }

    /// Binds a tensor in place, with any strides, as items of `pack` elements: a scalar, a `vec2` or a `vec4`, with f16
    /// packed two to a `u32`. A constant has no buffer, so it must go through [`Tensor::in_buffer`].
    pub fn read(&mut self, name: impl Into<Name>, tensor: &Tensor, pack: usize) -> &mut Self {
        let (low, high) = tensor.layout().bounds();
        self.inputs.push(tensor.view().clone());
        self.bind(name.into(), Role::Read, tensor.dtype(), pack, (high - low + 1) as usize)
    }

    /// Binds a new row-major tensor, all of which the shader must write.
    pub fn write(&mut self, name: impl Into<Name>, shape: &[usize], dtype: DType, pack: usize) -> Result<&mut Self> {
        let len = checked_len(shape)?;
        self.device.backend().check_fits(len, dtype)?;
        self.outputs.push((Slot { len, dtype }, Layout::contiguous(shape)));
        Ok(self.bind(name.into(), Role::Write, dtype, pack, len))
    }

    /// Binds a row-major tensor that starts with the values of `base`: in its own buffer, if nothing else needs that.
    pub fn overwrite(&mut self, name: impl Into<Name>, base: &Tensor, pack: usize) -> Result<&mut Self> {
        let len = base.len();
        let dtype = base.dtype();
        let base = base.whole()?;
        self.inputs.push(View { node: base.view().node.clone(), layout: Layout::contiguous(&[len]) });
        self.outputs.push((Slot { len, dtype }, Layout::contiguous(base.shape())));
        Ok(self.bind(name.into(), Role::Overwrite, dtype, pack, len))
    }

    /// Declares the FLOPs of its matmuls, for the counters and for sizing submits.
    pub fn matmul_flops(&mut self, flops: f64, on_tensor_cores: bool) -> &mut Self {
        self.flops = flops as u64;
        self.interface.on_tensor_cores = on_tensor_cores;
        self
    }

    /// Declares the bytes that it reads and writes, if those are not all of its tensors'.
    pub fn moves_only(&mut self, bytes: u64) -> &mut Self {
        self.moved_bytes = Some(bytes);
        self
    }

    /// Declares that it skips all but this share of those FLOPs. The share is data, and builds no plan.
    pub fn work_share(&mut self, share: f64) -> &mut Self {
        self.float(Launch::WORK_SHARE, share)
    }

    /// Declares that its one output is all of its one input, dequantised. A matmul may then read the input in its place.
    pub fn dequantises(&mut self, slab: PackedAs) -> &mut Self {
        self.dequantises = Some(slab);
        self
    }

    /// Whether the device can bind all of this, or the family has a form for the CPU.
    pub fn fits(&self) -> bool {
        hardware(&self.device).map_or(self.interface.family.on_cpu.is_some(), |Hardware { can, .. }| {
            self.interface.bindings.len() <= can.storage_buffers && self.widest <= can.window_bytes()
        })
    }

    /// Records the launch on `groups` workgroups, and gives the tensors that it writes or overwrites, in order and
    /// with no gradient. `None` if it does not [fit](Self::fits), or if a tensor is empty.
    pub fn run(self, groups: usize) -> Result<Option<Vec<Tensor>>> {
        let side = hardware(&self.device).map_or(usize::MAX, |hardware| hardware.can.grid_side);
        let is_empty =
            self.inputs.iter().any(|x| x.layout.len() == 0) || self.outputs.iter().any(|(slot, _)| slot.len == 0);
        if !self.fits() || is_empty || groups == 0 || groups > side.saturating_mul(side) {
            return Ok(None);
        }
        if self.inputs.iter().any(|input| input.node.is_implicit()) {
            return Err(Error::Device { message: format!("{} was given a constant", self.interface.family.name) });
        }
        let outputs = if hardware(&self.device).is_some() { self.record(groups) } else { self.record_on_cpu(groups) };
        outputs.map(Some)
    }

    /// The CPU kernels take 32-bit elements, so f16 inputs are converted to f32 before them, and outputs back after.
    fn record_on_cpu(mut self, groups: usize) -> Result<Vec<Tensor>> {
        for input in self.inputs.iter_mut().filter(|input| input.node.dtype == DType::F16) {
            *input = Tensor::from_parts(input.clone(), &self.device, None).copy_as(DType::F32)?.view().clone();
        }
        let wanted_dtypes: Vec<DType> = self.outputs.iter().map(|(slot, _)| slot.dtype).collect();
        for (slot, _) in self.outputs.iter_mut().filter(|(slot, _)| slot.dtype == DType::F16) {
            slot.dtype = DType::F32;
        }
        let rounded = |(x, dtype): (Tensor, DType)| if x.dtype() == dtype { Ok(x) } else { x.copy_as(dtype) };
        self.record(groups)?.into_iter().zip(wanted_dtypes).map(rounded).collect()
    }

    fn record(self, groups: usize) -> Result<Vec<Tensor>> {
        let Self { device, interface, inputs, words, outputs, flops, moved_bytes, dequantises, .. } = self;
        let launch = Launch {
            interface,
            outputs: outputs.iter().map(|(slot, _)| *slot).collect(),
            groups,
            flops,
            moved_bytes,
            dequantises,
        };
        let (nodes, overdue) = Node::launch(Arc::new(launch), inputs, words);
        if overdue {
            device.evaluate(&nodes.iter().collect::<Vec<_>>())?;
        }
        let tensor = |(node, (_, layout))| Tensor::from_parts(View { node, layout }, &device, None);
        Ok(nodes.into_iter().zip(outputs).map(tensor).collect())
    }

    fn push_word(&mut self, name: Name, wgsl_type: &'static str, bits: u32) -> &mut Self {
        self.interface.words.push((name, wgsl_type));
        self.words.push(bits);
        self
    }

    fn bind(&mut self, name: Name, role: Role, dtype: DType, pack: usize, span: usize) -> &mut Self {
        self.interface.bindings.push(Binding { name, role, dtype, pack });
        self.widest = self.widest.max(span as u64 * dtype.bytes());
        self
    }
}

impl Tensor {
    /// Whether its buffer's size is no multiple of 16 bytes, which happens to a buffer that a user has supplied.
    /// A 16-byte load would then miss the last elements.
    pub(crate) fn ends_within_a_pack(&self) -> bool {
        matches!(&*self.view().node.state(), State::Ready(stored) if !stored.storage.bytes().is_multiple_of(16))
    }

    /// The same values with no gradient, in a real buffer of whole 16-byte packs. A constant or an index range is
    /// copied.
    pub(crate) fn in_buffer(&self) -> Result<Self> {
        if self.ends_within_a_pack() || self.view().node.is_implicit() {
            self.detach().copy()
        } else {
            Ok(self.detach())
        }
    }
}

impl From<usize> for Setting {
    fn from(number: usize) -> Self {
        Self::Number(number)
    }
}

impl From<bool> for Setting {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

impl From<&'static str> for Setting {
    fn from(name: &'static str) -> Self {
        Self::Type(name)
    }
}

/// The type that a shader computes its elements in.
impl From<DType> for Setting {
    fn from(dtype: DType) -> Self {
        Self::Type(crate::gpu::type_name(dtype.computed()))
    }
}
