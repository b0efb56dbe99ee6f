//! Checking a user's shader before it is run.

use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{AddressSpace, ArraySize, Scalar, StorageAccess, TypeInner};

use super::Gpu;
use crate::error::ensure;
use crate::{DType, Error, Result};

pub fn parse(source: &str) -> Result<naga::Module> {
    let module = naga::front::wgsl::parse_str(source)
        .map_err(|error| Error::Shader { message: error.emit_to_string(source) })?;
    let mut validator = Validator::new(ValidationFlags::all(), Capabilities::all());
    validator.validate(&module).map_err(|error| Error::Shader { message: error.emit_to_string(source) })?;
    Ok(module)
}

/// The element type of each binding of a valid shader: the inputs, then the result.
pub fn user_shader_bindings(source: &str) -> Result<Vec<DType>> {
    let module = parse(source)?;
    let refuse = |problem: String| Err(Error::Shader { message: format!("WgslOp: {problem}") });
    if !matches!(&module.entry_points[..], [only] if only.stage == naga::ShaderStage::Compute) {
        return refuse("the shader must have exactly one entry point, marked @compute".into());
    }

    let mut bound: Vec<_> =
        module.global_variables.iter().filter_map(|(_, global)| Some((global.binding?, global))).collect();
    bound.sort_by_key(|(binding, _)| (binding.group, binding.binding));
    if bound.len() < 2 {
        return refuse("the shader must bind at least one input and a result".into());
    }
    let mut dtypes = Vec::new();
    for (place, (binding, global)) in bound.iter().enumerate() {
        let is_result = place + 1 == bound.len();
        let element = match module.types[global.ty].inner {
            TypeInner::Array { base, size: ArraySize::Dynamic, .. } => Some(&module.types[base].inner),
            _ => None,
        };
        let dtype = match element {
            Some(TypeInner::Scalar(Scalar::F32)) => Some(DType::F32),
            Some(TypeInner::Scalar(Scalar::F16)) => Some(DType::F16),
            Some(TypeInner::Scalar(Scalar::I32)) => Some(DType::I32),
            _ => None,
        };
        let fits = (binding.group, binding.binding as usize) == (0, place)
            && matches!(global.space, AddressSpace::Storage { access } if access.contains(StorageAccess::STORE) == is_result);
        let Some(dtype) = dtype.filter(|_| fits) else {
            let name = global.name.as_deref().unwrap_or("a binding");
            let access = if is_result { "read_write" } else { "read" };
            return refuse(format!(
                "{name} must be @group(0) @binding({place}) var<storage, {access}>, an array of f32, f16 or i32"
            ));
        };
        dtypes.push(dtype);
    }
    Ok(dtypes)
}

impl Gpu {
    /// A user's shader cannot be split as our kernels are, so it has to fit the device as it is.
    pub fn check_user_dispatch(&self, buffers: &[(usize, DType)], workgroups: [u32; 3]) -> Result<()> {
        let most = self.device.limits().max_storage_buffers_per_shader_stage;
        let side = self.hardware.can.grid_side;
        ensure!(buffers.len() <= most as usize, "it binds {} buffers, and the device allows {most}", buffers.len());
        let grid_fits = workgroups.iter().all(|&count| (1..=side).contains(&(count as usize)));
        ensure!(grid_fits, "each count of the workgroups {workgroups:?} must be from 1 to {side}");
        for &(len, dtype) in buffers {
            ensure!(dtype != DType::F16 || self.hardware.can.f16, "{} has no f16 in shaders; use f32", self.info);
            let bytes = len as u64 * dtype.bytes();
            let limit = self.hardware.can.binding_bytes;
            ensure!(bytes <= limit, "a tensor of {bytes} bytes is past the device's limit of {limit} for one binding");
        }
        Ok(())
    }
}
