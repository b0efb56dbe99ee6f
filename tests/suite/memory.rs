//! Long programs and changing shapes stay within bounds, by the device's own counters.

use tilegrad::{Device, DeviceOptions, Error, Result, Tensor};

use crate::array::Array;
use crate::devices::{growth, open_both};

const KIB: u64 = 1024;

#[test]
fn a_chain_of_200_000_ops_is_differentiated_and_dropped_on_a_small_stack() {
    let chain = |device: Device| -> Result<()> {
        let x = Tensor::new([1.0, 2.0], &device)?.with_grad()?;
        let long = || (0..100_000).try_fold(x.clone(), |y, _| y.neg()?.add(1));
        drop(long()?);
        let y = long()?.mul(3)?;
        assert_eq!(y.sum(..)?.backward()?.wrt(&x).unwrap().to_vec::<f32>()?, [3.0, 3.0]);
        assert_eq!(y.to_vec::<f32>()?, [3.0, 6.0]);
        Ok(())
    };
    for device in open_both(&DeviceOptions::new()) {
        std::thread::Builder::new().stack_size(2 << 20).spawn(move || chain(device)).unwrap().join().unwrap().unwrap();
    }
}

#[test]
fn a_loop_of_100_000_additions_with_one_read_stays_small() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let mut x = Tensor::from_slice(&[0.0; 256], [256], &device)?;
        for _ in 0..100_000 {
            x = (x + 1)?;
        }
        assert!(device.counters().dispatches > 0, "pending work must not wait for the read");
        assert_eq!(x.to_vec::<f32>()?, [100_000.0; 256]);
        let counters = device.counters();
        assert!(counters.readbacks == 1 && counters.peak_bytes <= 8 * KIB, "{counters:?}");
    }
    Ok(())
}

#[test]
fn two_thousand_sizes_keep_the_pool_under_its_cap_and_share_pipelines() -> Result<()> {
    const CAP: u64 = 256 * KIB;
    for device in open_both(&DeviceOptions::new().pool_limit(CAP)) {
        for size in (1..=2000).map(|step| step * 7) {
            let x = Tensor::from_slice(&vec![1.5; size], [size], &device)?;
            assert_eq!(x.mul(2)?.add(1)?.sum(..)?.item::<f32>()?, 4.0 * size as f32);
            assert!(device.counters().pooled_bytes <= CAP, "{:?}", device.counters());
        }
        let counters = device.counters();
        // A constrained device sums in up to three stages, each with the variants of the one.
        let stages = if std::env::var_os("TILEGRAD_CONSTRAINED").is_some() { 3 } else { 1 };
        assert!(counters.live_bytes == 0 && counters.pipelines_built <= 12 * stages, "{counters:?}");
        device.trim();
        assert_eq!(device.counters().pooled_bytes, 0);
    }
    Ok(())
}

#[test]
fn an_allocation_over_budget_is_an_error_and_the_device_goes_on() -> Result<()> {
    const BUDGET: u64 = 1024 * KIB;
    for device in open_both(&DeviceOptions::new().memory_budget(BUDGET)) {
        let x = Tensor::from_slice(&[2.0; 1024], [1024], &device)?;
        let square = x.outer(&x)?;
        let upload = Tensor::from_slice(&vec![0.0; 1 << 20], [1 << 20], &device);
        for error in [square.to_vec::<f32>().unwrap_err(), upload.unwrap_err()] {
            let sizes_given =
                matches!(error, Error::OutOfMemory { requested, budget: Some(BUDGET), .. } if requested >= 4 << 20);
            assert!(sizes_given, "{error}");
        }
        assert_eq!(x.sum(..)?.item::<f32>()?, 2048.0);
        assert!(device.counters().peak_bytes <= BUDGET);
    }
    Ok(())
}

#[test]
fn the_pool_gives_way_before_the_budget_is_refused() -> Result<()> {
    for device in open_both(&DeviceOptions::new().memory_budget(256 * KIB)) {
        for len in [50_000, 20_000, 40_000, 30_000, 55_000] {
            assert_eq!(Tensor::from_slice(&vec![1.0; len], [len], &device)?.sum(..)?.item::<f32>()?, len as f32);
            let counters = device.counters();
            assert!(counters.live_bytes + counters.pooled_bytes <= 256 * KIB, "{counters:?}");
        }
    }
    Ok(())
}

#[test]
fn work_that_failed_for_memory_runs_once_there_is_room() -> Result<()> {
    for device in open_both(&DeviceOptions::new().memory_budget(256 * KIB)) {
        let hog = Tensor::from_slice(&vec![0.0; 40_000], [40_000], &device)?;
        let wide = Tensor::new([1.0, 2.0], &device)?.add(1)?.broadcast_to([20_000, 2])?.mul(2)?;
        assert!(matches!(wide.eval(), Err(Error::OutOfMemory { .. })));
        drop(hog);
        assert_eq!(wide.to_vec::<f32>()?, [4.0, 6.0].repeat(20_000));
    }
    Ok(())
}

#[test]
fn forward_passes_with_no_backward_leave_nothing_behind() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let x = Array::random(1, &[8, 8]).on(&device).with_grad()?;
        let live = device.counters().live_bytes;
        for _ in 0..20 {
            x.tanh()?.exp()?.sum(..)?.item::<f32>()?;
            assert_eq!(device.counters().live_bytes, live);
        }
    }
    Ok(())
}

#[test]
fn neighbouring_elementwise_ops_are_one_dispatch_and_views_are_none() -> Result<()> {
    for (fusion, dispatches) in [(true, 1), (false, 4)] {
        for device in open_both(&DeviceOptions::new().fusion(fusion)) {
            let x = Array::random(1, &[6, 4]).on(&device);
            let y = x.t()?.flip(0)?.slice(1, 1..)?.mul(2)?.add(1)?.tanh()?.relu()?;
            assert_eq!(growth(&device, |c| c.dispatches, || y.eval().unwrap()), dispatches);
            assert_eq!(growth(&device, |c| c.dispatches, || drop(y.to_vec::<f32>())), 0, "nothing runs twice");
        }
    }
    Ok(())
}

#[test]
fn a_buffer_is_overwritten_only_when_nothing_else_holds_it() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let mut cache = Tensor::from_slice(&[0.0; 4096], [64, 64], &device)?;
        let row = Tensor::ones([1, 64], &device)?;
        for position in 0..3 {
            cache = cache.slice_update(0, position, &row)?;
            cache.eval()?;
        }
        assert!(device.counters().peak_bytes < 2 * 4096 * 4, "{:?}", device.counters());
        let earlier = cache.t()?;
        cache = cache.slice_update(0, 3, &row)?;
        assert_eq!((cache.sum(..)?.item::<f32>()?, earlier.sum(..)?.item::<f32>()?), (256.0, 192.0));
    }
    Ok(())
}
