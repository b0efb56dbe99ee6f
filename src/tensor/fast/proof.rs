//! The known-answer test of a family's shader on tensor cores, before it is trusted: see `gpu/proof.rs`.

use crate::gpu::Tile;
use crate::{Device, Result, no_grad};

/// Whether `variant` is right on this device. At its first use, `gives_known_answer` runs it on a sibling device that
/// skips this test and uses `tile` for every matmul.
pub fn passes_self_test(
    variant: String,
    tile: Option<Tile>,
    device: &Device,
    gives_known_answer: impl FnOnce(&Device) -> Result<bool>,
) -> Result<bool> {
    let prove = || device.sibling(tile).and_then(|sibling| no_grad(|| gives_known_answer(&sibling)));
    device.backend().gpu()?.passes_self_test(variant, prove)
}

#[cfg(test)]
mod tests {
    use crate::{AdapterClass, ConvOptions, DType, Device, DeviceOptions, Result, Tensor};

    #[test]
    fn tensor_cores_that_are_wrong_give_way_to_plain_tiles() -> Result<()> {
        let results = |device: &Device| -> Result<[Vec<f32>; 2]> {
            let x = Tensor::arange(0, 2048, 1, device)?.remainder(5)?.cast(DType::F16)?;
            x.eval()?;
            let matrix = x.reshape([32, 64])?;
            let image = x.reshape([8, 16, 4, 4])?;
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
