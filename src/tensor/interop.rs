//! A user's own shaders and buffers.

use std::sync::Arc;

use super::call::{named, op};
use super::tape::{Rule, no_grad};
use super::{Tensor, checked_len};
use crate::error::ensure;
use crate::gpu::ForeignBuffer;
use crate::graph::{Node, Op, View};
use crate::kernel::UserShader;
use crate::layout::Layout;
use crate::{DType, Device, Result};

/// A WGSL compute shader as an op. Give it a gradient with [`custom_gradient`](crate::custom_gradient).
///
/// The shader has one entry point. In group 0 it declares each input as `var<storage, read>` at bindings 0, 1, …,
/// then the result as `var<storage, read_write>`. Each is a row-major array whose `arrayLength` is the tensor's
/// length, rounded up to an even one for f16; a bool is an `i32`. The shader must write every element of the result.
///
/// ```
/// # use tilegrad::{DType, Device, Tensor, WgslOp};
/// let double = WgslOp::new(
///     "@group(0) @binding(0) var<storage, read> x: array<f32>;
///      @group(0) @binding(1) var<storage, read_write> y: array<f32>;
///      @compute @workgroup_size(64)
///      fn main(@builtin(global_invocation_id) id: vec3<u32>) {
///          if id.x < arrayLength(&y) { y[id.x] = 2.0 * x[id.x]; }
///      }",
/// )?;
/// let x = Tensor::new([1.0, 2.0], &Device::gpu()?)?;
/// assert_eq!(double.call(&[&x], [2], DType::F32, [1, 1, 1])?.to_vec::<f32>()?, [2.0, 4.0]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct WgslOp {
    source: Arc<str>,
    /// The element type of each binding.
    bindings: Vec<DType>,
}

impl WgslOp {
    /// Checks the shader. An error carries the compiler's message and line.
    pub fn new(source: &str) -> Result<Self> {
        Ok(Self { bindings: crate::gpu::user_shader_bindings(source)?, source: source.into() })
    }

    /// Runs the shader on a grid of `workgroups`, giving a tensor of `shape` and `dtype`.
    #[track_caller]
    pub fn call(
        &self,
        inputs: &[&Tensor],
        shape: impl AsRef<[usize]>,
        dtype: DType,
        workgroups: [u32; 3],
    ) -> Result<Tensor> {
        op("WgslOp::call", inputs, || {
            let given: Vec<DType> =
                inputs.iter().map(|x| x.dtype()).chain([dtype]).map(|d| d.promote(DType::I32)).collect();
            ensure!(given == self.bindings, "the shader binds {:?}, not {given:?}", self.bindings);
            ensure!(inputs.iter().all(|x| !x.is_empty()), "an empty tensor cannot be bound");
            let device = inputs[0].device();
            let len = checked_len(shape.as_ref())?;
            let sizes: Vec<_> = inputs.iter().map(|x| (x.len(), x.dtype())).chain([(len, dtype)]).collect();
            device.backend().gpu()?.check_user_dispatch(&sizes, workgroups)?;
            let views = inputs.iter().map(|x| Ok(x.whole()?.view().clone())).collect::<Result<_>>()?;
            let shader = Op::Shader(Arc::new(UserShader { source: self.source.clone(), workgroups }));
            Ok(Tensor::record(shader, views, dtype, shape.as_ref(), device)?.made_by(Rule::Undefined, inputs))
        })
    }
}

impl Tensor {
    /// Wraps a `wgpu::Buffer` with no copy, on a device from [`Device::from_wgpu`].
    ///
    /// It needs the `STORAGE` and `COPY_SRC` usages. It is never written here; it is read when pending work runs,
    /// so [`eval`](crate::eval) what depends on it before you change it.
    #[track_caller]
    pub fn from_wgpu_buffer(
        buffer: ForeignBuffer,
        shape: impl AsRef<[usize]>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        op("from_wgpu_buffer", &[], || {
            let len = checked_len(shape.as_ref())?;
            device.backend().check_fits(len, dtype)?;
            let node = Node::stored(device.adopt(buffer, len, dtype)?, dtype, len, None);
            Ok(Self::from_parts(View { node, layout: Layout::contiguous(shape.as_ref()) }, device, None))
        })
    }

    /// Submits this tensor's pending work and gives the buffer that holds it, row-major from offset 0.
    /// Only a view needs a copy. The buffer may be longer than the tensor, and is never reused here.
    #[track_caller]
    pub fn to_wgpu_buffer(&self) -> Result<ForeignBuffer> {
        named("to_wgpu_buffer", &[self], || {
            ensure!(!self.is_empty(), "an empty tensor has no buffer");
            self.device().export(&self.whole()?.view().node)
        })
    }

    /// This tensor as the whole of one row-major buffer, copied if need be.
    pub(crate) fn whole(&self) -> Result<Self> {
        let node = &self.view().node;
        if self.layout().is_whole(node.len) && !node.is_implicit() { Ok(self.clone()) } else { no_grad(|| self.copy()) }
    }
}
