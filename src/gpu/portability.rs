//! Takes shader variants through naga to SPIR-V, MSL and HLSL, as Vulkan, Metal and DX12 would. It needs no adapter.
//!
//! With `TILEGRAD_SPIRV_DIR` set, the SPIR-V is written there for `spirv-val`.

use std::collections::{BTreeSet, HashSet};

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::hardware::Hardware;
use super::kernels::{Shader, Variant, lower};
use crate::kernel::{Binary, Instr, Map, Unary};
use crate::{AdapterClass, ConvOptions, DType, Device, DeviceOptions, Result, Tensor, Tiling};

/// Every class, and lavapipe with none of its optional features but f16.
fn machines() -> Vec<Hardware> {
    use AdapterClass::{Amd, Apple, Browser, Intel, Lavapipe, Nvidia};
    let machine = |class| {
        let tiling = if class == Lavapipe { Tiling::Register } else { Tiling::Workgroup };
        Hardware::typical(class, &DeviceOptions::new().tiling(tiling))
    };
    let mut all = [Lavapipe, Lavapipe, Nvidia, Amd, Intel, Apple, Browser].map(machine);
    (all[1].can.int64, all[1].can.lanes) = (false, None);
    all.into()
}

fn stored(shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    Tensor::from_words(&vec![0; shape.iter().product()], dtype, shape, device)
}

fn scalar_ops(device: &Device) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for dtype in [DType::F32, DType::I32, DType::F16, DType::Bool] {
        let x = stored(&[3], dtype, device)?;
        for &op in Unary::ALL.iter().filter(|_| dtype.computed() == dtype) {
            results.push(x.unary(op)?);
        }
        for &op in Binary::ALL.iter().filter(|_| dtype.computed() == dtype) {
            results.push(x.binary(op, &x)?);
        }
        for to in [DType::F32, DType::I32, DType::F16, DType::Bool] {
            results.push(x.cast(to)?.copy()?);
        }
    }
    Ok(results)
}

fn layouts_and_fusions(device: &Device) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for (dtype, size) in [(DType::F32, 64), (DType::F32, 37), (DType::F16, 64), (DType::I32, 16)] {
        let (x, row) = (stored(&[size, size], dtype, device)?, stored(&[size], dtype, device)?);
        let indices = stored(&[size], DType::I32, device)?;
        for (transpose_a, transpose_b) in [(false, false), (false, true), (true, false), (true, true)] {
            results.push(x.matmul_transposed(&x, transpose_a, transpose_b)?.add(&row)?.relu()?);
        }
        results.extend([
            x.add(x.t())?.mul(&row)?,
            x.sum(0)?,
            x.max(1)?,
            x.prod(..)?,
            x.argmin(0)?,
            x.softmax(1)?,
            x.dot(&row)?,
        ]);
        results.extend([x.take(0, &indices)?, x.index_add(0, &indices, &x)?, x.tril(0)?, x.pad(&[[1, 2]], 0.0)?]);
    }
    let (image, filters) = (stored(&[2, 3, 12, 12], DType::F32, device)?, stored(&[8, 3, 3, 3], DType::F32, device)?);
    let inputs = [&image.with_grad()?, &filters.with_grad()?];
    let features =
        inputs[0].conv2d(inputs[1], ConvOptions::new().padding(1))?.gelu_tanh()?.max_pool2d(2)?.flatten(1)?;
    let row = stored(&features.shape()[1..], DType::F32, device)?;
    let loss = features.layer_norm(&row, &row, 1e-5)?.cross_entropy(&stored(&[2], DType::I32, device)?)?;
    results.extend(crate::no_grad(|| loss.grad(&inputs))?);
    results.push(stored(&[1 << 20], DType::F32, device)?.sum(..)?);
    Ok(results)
}

fn variants(results: &[Tensor], hardware: &Hardware) -> Vec<Variant> {
    let mut variants = Vec::new();
    for result in results {
        let (kernels, mut slots) = crate::plan::unfitted_kernels(&result.view().node, hardware.fusion_limits());
        for kernel in kernels {
            let parts = super::fit::fit(kernel, hardware, &mut slots);
            variants.extend(parts.iter().filter_map(|part| match lower(std::slice::from_ref(part), hardware).shader {
                Shader::Generated(variant) => Some(variant),
                _ => None,
            }));
        }
    }
    variants
}

/// The variants of every shape that tuning could pick for a product and a reduction.
fn tunable_variants(device: &Device, hardware: &Hardware) -> Result<Vec<Variant>> {
    let x = stored(&[256, 256], DType::F32, device)?;
    let mut found = Vec::new();
    for result in [x.matmul(&x)?, x.softmax(1)?, x.sum(0)?] {
        hardware.tuning.table().seen = Some(Default::default());
        variants(std::slice::from_ref(&result), hardware);
        let seen = hardware.tuning.table().seen.take().unwrap_or_default();
        for (class, names) in seen {
            for name in names.into_iter().filter(|name| !name.ends_with("operand 1")) {
                hardware.tuning.table().winners = [(class.clone(), name)].into();
                found.extend(variants(std::slice::from_ref(&result), hardware));
            }
        }
    }
    Ok(found)
}

fn translate(variant: &Variant, number: usize) {
    let source = Shader::Generated(variant.clone()).source().unwrap();
    let module = super::user::parse(&source).unwrap_or_else(|error| panic!("{error}"));
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();

    let spirv =
        spv::write_vec(&module, &info, &spv::Options { lang_version: (1, 3), ..Default::default() }, None).unwrap();
    if let Some(folder) = std::env::var_os("TILEGRAD_SPIRV_DIR") {
        std::fs::write(std::path::Path::new(&folder).join(format!("{number}.spv")), bytemuck::cast_slice(&spirv))
            .unwrap();
    }
    let options = msl::Options { lang_version: (3, 0), fake_missing_bindings: true, ..Default::default() };
    let (_, metal) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
    assert!(metal.entry_point_names.iter().all(Result::is_ok), "{:?}", metal.entry_point_names);
    // DX12 has no cooperative matrices.
    if !source.contains("wgpu_cooperative_matrix") {
        let (options, pipeline) =
            (hlsl::Options { shader_model: hlsl::ShaderModel::V6_2, ..Default::default() }, Default::default());
        let direct3d = hlsl::Writer::new(&mut String::new(), &options, &pipeline).write(&module, &info, None).unwrap();
        assert!(direct3d.entry_point_names.iter().all(Result::is_ok), "{:?}", direct3d.entry_point_names);
    }
}

#[test]
fn every_variant_translates_to_spirv_msl_and_hlsl() -> Result<()> {
    let (device, machines) = (Device::cpu(), machines());
    let (scalar_ops, others) = (scalar_ops(&device)?, layouts_and_fusions(&device)?);
    let mut all: HashSet<Variant> = variants(&scalar_ops, &machines[0]).into_iter().collect();
    for hardware in &machines {
        all.extend(variants(&others, hardware));
    }
    for hardware in [&machines[0], &machines[2]] {
        all.extend(tunable_variants(&device, hardware)?);
    }

    let files: BTreeSet<&str> = all.iter().map(Variant::file).collect();
    assert_eq!(files.len(), 4, "a kernel family is not reached: {files:?}");
    let used: HashSet<&Instr> =
        all.iter().flat_map(|variant| &variant.parts[0].program.values).map(|value| &value.instr).collect();
    for op in Unary::ALL.iter().copied().map(Map::Unary).chain(Binary::ALL.iter().copied().map(Map::Binary)) {
        assert!(
            used.iter().any(|instr| matches!(instr, Instr::Map(other, _) if *other == op)),
            "{op:?} is not reached"
        );
    }
    all.iter().enumerate().for_each(|(number, variant)| translate(variant, number));
    Ok(())
}
