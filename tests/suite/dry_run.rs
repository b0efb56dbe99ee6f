//! Dry runs, and the budgets that they hold a card's work to.

use tilegrad::AdapterClass::{Amd, Apple, Browser, Intel, Nvidia};
use tilegrad::nn::{Layer, Module};
use tilegrad::optim::{AdamW, LossScaler};
use tilegrad::{Counters, DType, Device, DeviceOptions, Error, Result, Tensor};

use crate::devices::{dry_run, growth, open};

/// A training step of a GPT-2 whose heads are 16 wide.
fn stepper(
    layers: usize,
    width: usize,
    [batch, time]: [usize; 2],
    dtype: DType,
    device: &Device,
) -> Result<impl FnMut() + use<>> {
    let model =
        crate::gpt2::build(&crate::gpt2::config([layers, width, width / 16, time]), device)?.with_activations(dtype)?;
    let tokens = Tensor::from_slice(&(0..200).cycle().take(batch * time).collect::<Vec<i32>>(), [batch, time], device)?;
    let mut optimizer = AdamW::new(model.parameters(), 1e-3);
    let scaler = LossScaler::new(device)?;
    Ok(move || {
        let loss = model.forward(&tokens).unwrap().cross_entropy(&tokens).unwrap();
        let mut gradients = scaler.backward(&loss).unwrap();
        gradients.clip_norm(1.0).unwrap();
        scaler.step(&mut optimizer, gradients).unwrap();
    })
}

#[test]
fn its_counts_are_those_of_a_real_run() -> Result<()> {
    let counts = |device: Device| -> Result<Counters> {
        let mut step = stepper(1, 32, [2, 24], DType::F32, &device)?;
        (0..3).for_each(|_| step());
        Tensor::ones([300], &device)?.cumsum(0)?.to_vec::<f32>()?;
        Ok(device.counters())
    };
    let real = counts(open(&DeviceOptions::new().policy(Browser)))?;
    let dry = counts(dry_run(Browser))?;
    assert!(dry.dispatches > 100 && dry.flops > 0);
    assert_eq!(real, dry);
    Ok(())
}

#[test]
fn it_tells_whether_a_job_fits_and_holds_none_of_it() -> Result<()> {
    let device = Device::gpu_with(&DeviceOptions::new().dry_run(Nvidia).memory_budget(200 << 30))?;
    let fill = |count: usize| {
        (0..count)
            .map(|_| Tensor::rand([1 << 28], &device).and_then(|x| x.eval().map(|()| x)))
            .collect::<Result<Vec<_>>>()
    };
    assert_eq!(fill(160)?[0].slice(0, ..2)?.to_vec::<f32>()?, [0.0; 2]);
    assert!(device.counters().peak_bytes >= 160 << 30);
    assert!(matches!(fill(240), Err(Error::OutOfMemory { .. })));
    Ok(())
}

#[test]
fn a_steady_step_of_48_layers_builds_nothing() -> Result<()> {
    for class in [Nvidia, Apple] {
        let device = dry_run(class);
        let mut step = stepper(48, 256, [8, 1024], DType::F16, &device)?;
        (0..4).for_each(|_| step());
        let built = |x: Counters| x.plans_built + x.pipelines_built + x.allocations + x.bind_groups_built;
        assert_eq!(growth(&device, built, &mut step), 0, "{class}");
        assert!(device.counters().plans_built < 40, "{class}: {:?}", device.counters());
    }
    Ok(())
}

#[test]
fn a_large_product_is_one_dispatch_and_on_tensor_cores_where_they_pay() -> Result<()> {
    for (class, dtype, on_tensor_cores) in
        [(Nvidia, DType::F32, false), (Nvidia, DType::F16, true), (Apple, DType::F16, true), (Intel, DType::F16, false)]
    {
        let device = dry_run(class);
        let x = Tensor::rand([4096, 4096], &device)?.cast(dtype)?;
        x.eval()?;
        for (ta, tb) in [(false, false), (false, true), (true, false), (true, true)] {
            let before = device.counters();
            x.matmul_transposed(&x, ta, tb)?.eval()?;
            let after = device.counters();
            assert!(after.dispatches - before.dispatches == 1 || class == Intel);
            assert_eq!(after.flops - before.flops, 2 << 36);
            assert_eq!(after.tensor_core_flops - before.tensor_core_flops, u64::from(on_tensor_cores) * (2 << 36));
        }
    }
    Ok(())
}

#[test]
fn a_read_shares_its_submit_with_the_work_before_it() -> Result<()> {
    let device = dry_run(Nvidia);
    let x = Tensor::new([1.0, 2.0], &device)?;
    assert_eq!(growth(&device, |x| x.submits, || drop(x.sum(..).unwrap().item::<f32>())), 1);
    Ok(())
}

#[test]
fn changing_shapes_build_few_shaders() -> Result<()> {
    for class in [Nvidia, tilegrad::AdapterClass::Lavapipe] {
        let device = dry_run(class);
        let weights = Tensor::rand([48, 48], &device)?;
        for size in 1..=400 {
            let x = Tensor::from_slice(&vec![0.0_f32; size * 48], [size, 48], &device)?;
            let y = x.matmul(&weights)?.relu()?;
            y.matmul(&y.t()?)?.softmax(1)?.sum(0)?.eval()?;
        }
        let built = device.counters().pipelines_built;
        assert!(built <= 60, "{class} built {built}");
    }
    Ok(())
}

#[test]
fn on_an_adapter_it_builds_every_shader_and_counts_what_a_real_run_does() -> Result<()> {
    let run = |options: DeviceOptions| -> Result<_> {
        let device = Device::gpu_with(&options.policy(Nvidia))?;
        let x = Tensor::arange(0.0, 4096.0, 1.0, &device)?.reshape([64, 64])?.add(1)?;
        let total = x.matmul(&x)?.softmax(1)?.sum(..)?.item::<f32>()?;
        let Counters { dispatches, pipelines_built, moved_bytes, peak_bytes, .. } = device.counters();
        Ok((total.round(), device.to_string(), [dispatches, pipelines_built, moved_bytes, peak_bytes]))
    };
    let real = run(DeviceOptions::new())?;
    let dry = run(DeviceOptions::new().dry_run_on_adapter())?;
    assert_eq!((real.0, dry.0), (64.0, 0.0));
    assert_eq!((real.1, real.2), (dry.1, dry.2));
    Ok(())
}

#[test]
fn every_class_ends_a_buffer_where_real_drivers_do() {
    for class in [Nvidia, Amd, Intel, Apple, Browser] {
        let device = dry_run(class);
        assert!(
            Tensor::rand([(1 << 29) - 64], &device).is_ok() && Tensor::rand([1 << 29], &device).is_err(),
            "{class}"
        );
    }
}

#[test]
fn a_long_convolution_is_cut_clear_of_the_watchdog() -> Result<()> {
    let device = dry_run(Browser);
    let x = Tensor::randn([64, 56, 56, 256], &device)?;
    let filters = Tensor::randn([192, 3, 3, 256], &device)?;
    tilegrad::eval([&x, &filters])?;
    let y =
        x.permute([0, 3, 1, 2])?.conv2d(&filters.permute([0, 3, 1, 2])?, tilegrad::ConvOptions::new().padding(1))?;
    // 178 GFLOP, for a class whose slow members do 25 in a quarter of a second.
    assert_eq!(growth(&device, |counters| counters.dispatches, || y.eval().unwrap()), 8);
    Ok(())
}

#[test]
fn attention_on_a_long_row_with_many_heads_to_a_key_keeps_its_kernels() -> Result<()> {
    for class in [Nvidia, Amd, Apple] {
        let device = dry_run(class);
        let input = |heads| Tensor::zeros([1, heads, 16_384, 128], &device)?.cast(DType::F16)?.with_grad();
        let [queries, keys, values] = [input(32)?, input(4)?, input(4)?];
        let y = queries.attention(&keys, &values, tilegrad::AttentionOptions::new().causal(true))?;
        tilegrad::eval(&tilegrad::no_grad(|| y.vjp(&y.detach(), &[&queries, &keys, &values]))?)?;
        let counters = device.counters();
        assert!(counters.tensor_core_flops as f64 > 0.99 * counters.flops as f64, "{class:?}: {counters:?}");
    }
    Ok(())
}
