//! Shaders on tensor cores rest on an experimental feature, so each family gives a known answer before it is trusted.

use crate::gpu::TensorCores;
use crate::{DType, Device, Result, Tensor, no_grad};

/// The tensor cores that a family may use. At its first use on a device, `gives_known_answer` runs it on a sibling
/// device, which trusts them.
pub fn proven_tensor_cores(
    family: &'static str,
    device: &Device,
    gives_known_answer: impl FnOnce(&Device) -> Result<bool>,
) -> Option<TensorCores> {
    let gpu = device.backend().gpu().ok()?;
    let cores = gpu.hardware().tensor_cores?;
    if gpu.is_dry_run() {
        return Some(cores);
    }
    let prove = || {
        let outcome = device.sibling().and_then(|sibling| no_grad(|| gives_known_answer(&sibling)));
        let problem = match outcome {
            Ok(true) => return true,
            Ok(false) => "gave a wrong answer".to_owned(),
            Err(error) => format!("failed ({error})"),
        };
        log::warn!("{family} on the tensor cores of {device} {problem}, so plain tiles are used; please report this");
        false
    };
    device.proof(family, prove).then_some(cores)
}

/// Lets the planner put f16 products on tensor cores, unless they turn out to be wrong.
pub fn prove_tensor_tiles(device: &Device) {
    if let Some(hardware) = super::hardware(device).filter(|x| x.tensor_tiles_proved.get().is_none()) {
        let proved = proven_tensor_cores("matmul", device, products_are_exact).is_some();
        hardware.tensor_tiles_proved.get_or_init(|| proved);
    }
}

/// Small whole numbers, whose products f16 holds exactly, over ragged tiles with each operand in both layouts.
fn products_are_exact(device: &Device) -> Result<bool> {
    const SIDE: usize = 72;
    let element = |place: usize| (place * place / 3 % 7) as f32 - 3.0;
    let x = Tensor::from_slice(&(0..SIDE * SIDE).map(element).collect::<Vec<_>>(), [SIDE, SIDE], &Device::cpu())?;
    let x = x.cast(DType::F16)?.to_device(device)?;
    let plain = |row: usize, column: usize| -> f32 {
        (0..SIDE).map(|term| element(row * SIDE + term) * element(term * SIDE + column)).sum()
    };
    let (product, turned) = (x.matmul(&x)?.to_vec::<f32>()?, x.matmul_transposed(&x, true, true)?.to_vec::<f32>()?);
    let places = (0..SIDE).flat_map(|row| (0..SIDE).map(move |column| (row, column)));
    Ok(places
        .into_iter()
        .all(|(row, column)| [product[row * SIDE + column], turned[column * SIDE + row]] == [plain(row, column); 2]))
}

#[cfg(test)]
mod tests {
    use crate::{AdapterClass, ConvOptions, DType, Device, DeviceOptions, Result, Tensor};

    #[test]
    fn tensor_cores_that_are_wrong_give_way_to_plain_tiles() -> Result<()> {
        let results = |device: &Device| -> Result<[Vec<f32>; 2]> {
            let x = Tensor::arange(0, 2048, 1, device)?.remainder(5)?.cast(DType::F16)?;
            x.eval()?;
            let (matrix, image) = (x.reshape([32, 64])?, x.reshape([8, 16, 4, 4])?);
            Ok([matrix.matmul(&matrix.t()?)?.to_vec()?, image.conv2d(&image, ConvOptions::new().padding(1))?.to_vec()?])
        };
        for spoils_tensor_cores in [false, true] {
            let device = Device::gpu_with(&DeviceOptions {
                spoils_tensor_cores,
                ..DeviceOptions::new().policy(AdapterClass::Nvidia)
            })?;
            assert_eq!(results(&device)?, results(&Device::cpu())?);
            let has_them = super::super::hardware(&device).is_some_and(|hardware| hardware.tensor_cores.is_some());
            assert_eq!(device.counters().tensor_core_flops > 0, has_them && !spoils_tensor_cores);
        }
        Ok(())
    }
}
