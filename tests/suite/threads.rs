//! Devices and tensors shared between threads.

use std::sync::Barrier;
use std::thread;

use rayon::prelude::*;
use tilegrad::{DeviceOptions, Result, Tensor, no_grad};

use crate::devices::{both, open};
use crate::outcomes::assert_fails;

const THREADS: usize = 8;

fn on_threads(body: impl Fn(usize) -> Result<()> + Sync) {
    let body = &body;
    let start = &Barrier::new(THREADS);
    thread::scope(|scope| {
        for number in 0..THREADS {
            scope.spawn(move || {
                start.wait();
                body(number).unwrap();
            });
        }
    });
}

#[test]
fn eight_threads_compute_and_read_on_one_device() -> Result<()> {
    for device in both() {
        let weights = Tensor::from_slice(&[2.0; 64], [64], &device)?.with_grad()?;
        on_threads(|number| {
            for round in 0..100 {
                let value = (1000 * number + round) as f32;
                let total = Tensor::from_slice(&[value; 64], [64], &device)?.mul(&weights)?.sum(..)?;
                assert_eq!(total.backward()?.wrt(&weights).unwrap().to_vec::<f32>()?, [value; 64]);
                assert_eq!(total.item::<f32>()?, 128.0 * value);
            }
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn threads_race_to_evaluate_the_same_pending_tensors() -> Result<()> {
    for device in both() {
        let mut chain = vec![Tensor::from_slice(&[0.0; 32], [32], &device)?];
        for step in 0..200 {
            chain.push(chain[step].add(1)?);
        }
        on_threads(|number| {
            for (step, x) in chain.iter().enumerate().skip(number % 3).step_by(3) {
                assert_eq!(x.mul(2)?.to_vec::<f32>()?, [2.0 * step as f32; 32]);
            }
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn devices_open_from_many_threads_at_once() {
    on_threads(|number| {
        let x = Tensor::new(number as i32, &open(&DeviceOptions::new()))?;
        assert_eq!(x.add(1)?.item::<i32>()?, number as i32 + 1);
        Ok(())
    });
}

#[test]
fn no_grad_holds_on_its_own_thread_alone() -> Result<()> {
    let x = Tensor::new(1.0, &tilegrad::Device::cpu())?.with_grad()?;
    let elsewhere = no_grad(|| thread::scope(|scope| scope.spawn(|| x.exp()).join().unwrap()))?;
    assert!(elsewhere.requires_grad());
    Ok(())
}

#[test]
fn the_workers_of_a_users_thread_pool_share_a_cpu_device() -> Result<()> {
    const LEN: usize = 1 << 17;
    let x = Tensor::from_slice(&vec![1.0; LEN], [LEN], &tilegrad::Device::cpu())?;
    let check = |factor: i32| {
        assert_eq!(x.mul(factor).and_then(|y| y.sum(..)?.item::<f32>()).unwrap(), (factor * LEN as i32) as f32)
    };
    thread::scope(|scope| {
        scope.spawn(|| (0..100).for_each(check));
        (0..100).into_par_iter().for_each(check);
    });
    Ok(())
}

#[test]
fn a_device_has_one_profile_at_a_time_and_a_panic_ends_it() -> Result<()> {
    let device = tilegrad::Device::cpu();
    assert_fails(device.profile(|| device.profile(|| ()))?.0, "already being profiled");
    assert!(thread::scope(|scope| scope.spawn(|| device.profile(|| panic!("on purpose"))).join()).is_err());
    device.profile(|| ()).map(drop)
}
