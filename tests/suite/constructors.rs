//! Tensors made on the device: ranges and random draws.

use tilegrad::{DType, Device, DeviceOptions, Result, Tensor};

use crate::array::Array;
use crate::devices::{both, open, open_both};

const DRAWS: usize = 100_000;

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    values.sum::<f64>() / DRAWS as f64
}

#[test]
fn ranges_and_constants() -> Result<()> {
    for device in both() {
        assert_eq!(Tensor::arange(5, -2, -3, &device)?.to_vec::<i32>()?, [5, 2, -1]);
        assert_eq!(Tensor::arange(0.0, 1.0, 0.25, &device)?.to_vec::<f32>()?, [0.0, 0.25, 0.5, 0.75]);
        assert!(Tensor::arange(3, 0, 1, &device)?.is_empty());
        let line = Tensor::linspace(0.1, 0.7, 7, &device)?.to_vec::<f32>()?;
        assert_eq!((line.len(), line[0], line[6]), (7, 0.1, 0.7));
        assert_eq!(Tensor::eye(2, &device)?.to_vec::<f32>()?, [1.0, 0.0, 0.0, 1.0]);
        assert_eq!(Tensor::full([2], i32::MAX, &device)?.to_vec::<i32>()?, [i32::MAX; 2]);
    }
    Ok(())
}

#[test]
fn a_seed_gives_the_same_bits_on_both_devices_in_any_order_of_reading() -> Result<()> {
    let [cpu, gpu] = [Device::cpu(), open(&DeviceOptions::new())];
    let draw = |device: &Device, seed| {
        device.set_seed(seed);
        [(); 2].map(|()| Tensor::rand([3, 100], device).unwrap())
    };
    let [first, second] = draw(&cpu, 7);
    let [gpu_first, gpu_second] = draw(&gpu, 7);
    assert_eq!(gpu_second.to_vec::<f32>()?, second.to_vec::<f32>()?);
    assert_eq!(gpu_first.to_vec::<f32>()?, first.to_vec::<f32>()?);
    assert_ne!(first.to_vec::<f32>()?, second.to_vec::<f32>()?);
    assert_ne!(first.to_vec::<f32>()?, draw(&cpu, 8)[0].to_vec::<f32>()?);

    gpu.set_random_state(cpu.random_state());
    assert_eq!(Tensor::rand([9], &gpu)?.to_vec::<f32>()?, Tensor::rand([9], &cpu)?.to_vec::<f32>()?);
    Ok(())
}

/// Each bound is about five standard errors.
#[test]
fn draws_follow_their_distributions() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let [a, b] = [(); 2].map(|()| Array::read(&Tensor::uniform([DRAWS], -1.0, 1.0, &device).unwrap()).data);
        assert!(a.iter().all(|x| (-1.0..1.0).contains(x)));
        for tenth in 0..10 {
            let share = mean(a.iter().map(|x| f64::from(((x + 1.0) * 5.0) as i32 == tenth)));
            assert!((share - 0.1).abs() < 0.005, "{share} of the draws are in tenth {tenth}");
        }
        for (name, other) in [("the next element", &a[1..]), ("the next draw", &b[..])] {
            assert!(mean(a.iter().zip(other).map(|(x, y)| x * y)).abs() < 0.005, "correlated with {name}");
        }

        let normal = Array::read(&Tensor::randn([DRAWS], &device)?).data;
        for (power, want, bound) in [(1, 0.0, 0.016), (2, 1.0, 0.023), (4, 3.0, 0.16)] {
            let moment = mean(normal.iter().map(|x| x.powi(power)));
            assert!((moment - want).abs() < bound, "moment {power} is {moment}");
        }
        for (probability, bound) in [(0.0, 0.0), (0.3, 0.008), (1.0, 0.0)] {
            let share = mean(Array::read(&Tensor::bernoulli([DRAWS], probability, &device)?).data.into_iter());
            assert!((share - probability).abs() <= bound, "{share} for {probability}");
        }
    }
    Ok(())
}

#[test]
fn half_precision_draws_never_round_up_to_one() -> Result<()> {
    let draws = Tensor::zeros([DRAWS], &Device::cpu())?.cast(DType::F16)?.rand_like()?;
    assert_eq!(draws.dtype(), DType::F16);
    assert!(draws.to_vec::<f32>()?.iter().all(|draw| (0.0..1.0).contains(draw)));
    Ok(())
}
