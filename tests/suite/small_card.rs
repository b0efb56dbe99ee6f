//! A card with about 1,100 MiB free. `.ci/cards` makes one of lavapipe, and runs these.

use tilegrad::{Device, Error, Result, Tensor};

const MIB: usize = 1 << 20;

fn hold(total: usize, each: usize, device: &Device) -> Result<Vec<Tensor>> {
    let values = vec![1.0_f32; each * MIB / 4];
    (0..total / each).map(|_| Tensor::from_slice(&values, [values.len()], device)).collect()
}

#[test]
#[ignore = "it needs a card with little memory"]
fn what_fits_runs_and_a_shortage_leaves_the_device_usable() -> Result<()> {
    let device = Device::gpu()?;
    for (total, each) in [(500, 16), (500, 24), (900, 1), (900, 100), (900, 36), (900, 5), (700, 3)] {
        let held = hold(total, each, &device)?;
        assert_eq!(held[held.len() - 1].mean(..)?.item::<f32>()?, 1.0, "{total} MiB in tensors of {each}");
    }
    for each in [24, 1] {
        let mut held = Vec::new();
        let error = loop {
            match hold(each, each, &device) {
                Ok(more) => held.extend(more),
                Err(error) => break error,
            }
        };
        assert!(matches!(error, Error::OutOfMemory { .. }) && held.len() * each > 900, "{error}, after {}", held.len());
        assert_eq!(held[0].to_vec::<f32>()?[0], 1.0);

        let joined = Tensor::concat(&held[..48 / each], 0)?.add(1)?;
        assert!(matches!(joined.eval(), Err(Error::OutOfMemory { .. })));
        held.truncate(held.len() / 2);
        assert_eq!(joined.mean(..)?.item::<f32>()?, 2.0);
    }
    Ok(())
}
