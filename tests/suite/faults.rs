//! A fault is an error on the data that it touched, and on no other.

use std::thread;

use tilegrad::{Device, DeviceOptions, Error, Result, Tensor};

use crate::devices::{both, open};

#[test]
fn an_index_from_the_host_is_refused_at_the_call() -> Result<()> {
    let device = Device::cpu();
    let table = Tensor::ones([3, 3], &device)?;
    let index = |at: i32| Tensor::new([0, at, 1], &device).unwrap();
    let calls = [
        ("take: index 3", table.take(0, &index(3))),
        ("take: index -4", table.take(1, &index(-4))),
        ("take_along_axis: index 9", table.take_along_axis(1, &index(9).unsqueeze(0)?)),
        ("index_add: index 3", table.index_add(0, &index(3), &table)),
        ("one_hot: index -1", index(-1).one_hot(3)),
        ("cross_entropy: index 3", table.cross_entropy(&index(3))),
    ];
    for (start, result) in calls {
        let message = result.unwrap_err().to_string();
        assert!(message.starts_with(&format!("{start} is out of range for size 3")), "{message}");
    }
    Ok(())
}

#[test]
fn an_index_from_the_device_fails_every_read_of_what_descends_from_it() -> Result<()> {
    for device in both() {
        let table = Tensor::new([[1.0, 2.0], [3.0, 4.0]], &device)?.with_grad()?;
        let good = Tensor::new([0, -1], &device)?.add(1)?;
        let bad = Tensor::new([0, 1], &device)?.add(1)?;
        let results = [
            ("take", table.take(0, &bad)?),
            ("take", table.take(0, &bad)?.square()?.sum(..)?.grad(&[&table])?.remove(0)),
            ("take_along_axis", table.take_along_axis(1, &bad.unsqueeze(1)?)?),
            ("index_add", table.index_add(0, &bad, &table)?),
            ("one_hot", bad.one_hot(2)?),
            ("cross_entropy", table.cross_entropy(&bad)?),
        ];
        for (op, result) in results {
            result.eval().ok();
            let elsewhere = thread::scope(|scope| scope.spawn(|| result.to_vec::<f32>()).join().unwrap());
            let moved = result.to_device(&Device::cpu()).and_then(|moved| moved.to_vec());
            for read in [result.to_vec::<f32>(), result.mul(0)?.sum(..)?.to_vec(), elsewhere, moved] {
                let message = read.unwrap_err().to_string();
                assert!(message.starts_with(op) && message.contains("out of range for size 2"), "{message}");
            }
        }
        assert_eq!(table.take(0, &good)?.to_vec::<f32>()?, [3.0, 4.0, 1.0, 2.0]);
        assert_eq!(bad.to_vec::<i32>()?, [1, 2]);
    }
    Ok(())
}

#[test]
fn a_bad_index_spares_a_tensor_that_was_evaluated_beside_it() -> Result<()> {
    for device in both() {
        let table = Tensor::new([1.0, 2.0], &device)?;
        let spoilt = table.take(0, &Tensor::new([1], &device)?.add(1)?)?;
        let sound = table.mul(2)?;
        tilegrad::eval([&spoilt, &sound]).ok();
        assert!(spoilt.to_vec::<f32>().is_err());
        assert_eq!(sound.to_vec::<f32>()?, [2.0, 4.0]);
    }
    Ok(())
}

#[test]
fn a_device_destroyed_with_work_queued_fails_every_read_and_can_be_replaced() -> Result<()> {
    let device = open(&DeviceOptions::new());
    let x = Tensor::new([1.0, 2.0], &device)?;
    let queued = x.mul(3)?;
    let pending = x.add(1)?;
    queued.eval()?;
    device.as_wgpu().unwrap().0.destroy();

    let later = Tensor::new([1.0], &device).and_then(|x| x.exp()?.to_vec());
    for read in [queued.to_vec::<f32>(), pending.to_vec(), x.to_vec(), later] {
        assert!(matches!(read, Err(Error::DeviceLost { .. })), "{read:?}");
    }
    assert!(matches!(device.synchronize(), Err(Error::DeviceLost { .. })));
    assert_eq!(Tensor::new([1.0, 2.0], &open(&DeviceOptions::new()))?.mul(3)?.to_vec::<f32>()?, [3.0, 6.0]);
    Ok(())
}

#[test]
fn an_adapter_that_does_not_exist_is_an_error_that_lists_those_that_do() -> Result<()> {
    let present = Device::gpu()?.adapter().unwrap().name.clone();
    for options in [DeviceOptions::new().adapter_index(99), DeviceOptions::new().adapter_name("no such card")] {
        let error = Device::gpu_with(&options).unwrap_err();
        assert!(matches!(&error, Error::NoAdapter { message, .. } if message.contains(&present)), "{error}");
    }
    assert_eq!(open(&DeviceOptions::new().adapter_name(present.to_uppercase())).adapter().unwrap().name, present);
    Ok(())
}
