//! A user's own shaders, device and buffers.

use tilegrad::wgpu::util::DeviceExt;
use tilegrad::{DType, Device, DeviceOptions, Error, Result, Tensor, WgslOp, custom_gradient, gradcheck, wgpu};

use crate::devices::gpu;

const CUBE: &str = "@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < arrayLength(&y) { y[id.x] = x[id.x] * x[id.x] * x[id.x]; }
}";

fn cube(x: &Tensor) -> Result<Tensor> {
    WgslOp::new(CUBE)?.call(&[x], x.shape(), DType::F32, [1, 1, 1])
}

#[test]
fn a_shader_reads_views_and_pending_work_and_feeds_other_ops() -> Result<()> {
    let x = Tensor::new([[1.0, 2.0], [3.0, 4.0]], &gpu())?;
    assert_eq!(cube(&x.add(1)?.t()?)?.neg()?.to_vec::<f32>()?, [-8.0, -64.0, -27.0, -125.0]);
    assert_eq!(cube(&x.select(0, 1)?)?.to_vec::<f32>()?, [27.0, 64.0]);
    assert_eq!(cube(&x.full_like(2.0))?.to_vec::<f32>()?, [8.0; 4]);
    Ok(())
}

#[test]
fn a_shader_sees_the_tensors_length_and_not_its_buffers() -> Result<()> {
    let lengths =
        WgslOp::new(&CUBE.replace("x[id.x] * x[id.x] * x[id.x]", "f32(100 * arrayLength(&x) + arrayLength(&y))"))?;
    let x = Tensor::new([0.0; 5], &gpu())?;
    assert_eq!(lengths.call(&[&x], [3], DType::F32, [1, 1, 1])?.to_vec::<f32>()?, [503.0; 3]);
    Ok(())
}

#[test]
fn a_shader_has_no_gradient_until_it_is_given_one() -> Result<()> {
    let x = Tensor::new([0.5, -1.0], &gpu())?.with_grad()?;
    assert!(cube(&x)?.sum(..)?.backward().unwrap_err().to_string().contains("custom_gradient"));
    let slope = |x: &[Tensor], _: &Tensor, dy: &Tensor| Ok(vec![x[0].square()?.mul(3)?.mul(dy)?]);
    gradcheck(&[&x], |x| custom_gradient(&[&x[0]], |x| cube(&x[0]), slope))
}

#[test]
fn a_bad_shader_gets_the_compilers_message_and_line() {
    let Err(Error::Shader { message, .. }) = WgslOp::new(&CUBE.replace("= x[id.x]", "= z[id.x]")) else {
        panic!("accepted")
    };
    assert!(message.contains("`z`") && message.contains(":5:"), "{message}");
    for wrong in [String::new(), CUBE.replace("@binding(1)", "@binding(2)"), CUBE.replace("group(0)", "group(1)")] {
        assert!(WgslOp::new(&wrong).is_err(), "{wrong}");
    }
}

#[test]
fn a_wrong_call_of_a_shader_is_an_error() -> Result<()> {
    let op = WgslOp::new(CUBE)?;
    let x = Tensor::new([1.0], &gpu())?;
    let without_inputs = CUBE.replace("x[id.x]", "2.0").replace("binding(1)", "binding(0)");
    let without_inputs = WgslOp::new(without_inputs.split_once('\n').unwrap().1);
    let too_wide = WgslOp::new(&CUBE.replace("size(64)", "size(64, 64, 64)"));
    let calls = [
        op.call(&[&x, &x], [1], DType::F32, [1, 1, 1]),
        op.call(&[&x], [1], DType::I32, [1, 1, 1]),
        op.call(&[&x], [1], DType::F32, [u32::MAX, 1, 1]),
        op.call(&[&x.slice(0, ..0)?], [1], DType::F32, [1, 1, 1]),
        op.call(&[&x.to_device(&Device::cpu())?], [1], DType::F32, [1, 1, 1]),
        without_inputs.and_then(|op| op.call(&[], [1], DType::F32, [1, 1, 1])),
        too_wide.and_then(|op| op.call(&[&x], [1], DType::F32, [1, 1, 1])),
    ];
    for (which, call) in calls.into_iter().enumerate() {
        assert!(call.and_then(|y| y.to_vec::<f32>()).is_err(), "call {which}");
    }
    assert_eq!(cube(&x.add(1)?)?.item::<f32>()?, 8.0);
    Ok(())
}

/// A program that had a wgpu device before it had tensors.
struct Host {
    device: wgpu::Device,
    queue: wgpu::Queue,
}

impl Host {
    fn new() -> Self {
        let adapter = gpu().as_wgpu().unwrap().0.adapter_info();
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
        let adapters = pollster::block_on(instance.enumerate_adapters(adapter.backend.into()));
        let (device, queue) = pollster::block_on(adapters[0].request_device(&Default::default())).unwrap();
        Self { device, queue }
    }

    fn share(&self) -> Result<Device> {
        Device::from_wgpu(self.device.clone(), self.queue.clone(), &DeviceOptions::new())
    }

    fn buffer(&self, values: &[f32], usage: wgpu::BufferUsages) -> wgpu::Buffer {
        let contents = bytemuck::cast_slice(values);
        self.device.create_buffer_init(&wgpu::util::BufferInitDescriptor { label: None, contents, usage })
    }

    fn read(&self, buffer: &wgpu::Buffer, len: usize) -> Vec<f32> {
        let staging = self.buffer(&vec![0.0; len], wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST);
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(buffer, 0, &staging, 0, staging.size());
        self.queue.submit([encoder.finish()]);
        staging.map_async(wgpu::MapMode::Read, .., |mapped| mapped.unwrap());
        self.device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        bytemuck::pod_collect_to_vec(&staging.get_mapped_range(..).unwrap())
    }
}

#[test]
fn buffers_cross_both_ways_with_no_copy() -> Result<()> {
    let host = Host::new();
    let device = host.share()?;
    let buffer = host.buffer(&[1.0, 2.0, 3.0], wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC);
    let wrapped = || Tensor::from_wgpu_buffer(buffer.clone(), [3], DType::F32, &device);
    assert_eq!(wrapped()?.to_wgpu_buffer()?, buffer);

    let doubled = wrapped()?.mul(2)?;
    let result = doubled.to_wgpu_buffer()?;
    assert_eq!((device.counters().dispatches, device.counters().readbacks), (1, 0));
    // Neither buffer may be overwritten or recycled, though no tensor holds it.
    let later = doubled.add(1)?;
    drop(doubled);
    assert_eq!(later.mul(wrapped()?)?.to_vec::<f32>()?, [3.0, 10.0, 21.0]);
    assert_eq!(Tensor::new([9.0; 3], &device)?.exp()?.to_vec::<f32>()?.len(), 3);
    assert_eq!([host.read(&buffer, 3), host.read(&result, 3)], [[1.0, 2.0, 3.0], [2.0, 4.0, 6.0]]);
    Ok(())
}

#[test]
fn a_buffer_that_does_not_fit_is_refused() -> Result<()> {
    let host = Host::new();
    let device = host.share()?;
    let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC;
    let wrap = |usage, len, device| Tensor::from_wgpu_buffer(host.buffer(&[0.0; 4], usage), [len], DType::F32, device);
    let cpu = Device::cpu();
    for wrong in [wrap(usage, 5, &device), wrap(wgpu::BufferUsages::VERTEX, 4, &device), wrap(usage, 4, &cpu)] {
        assert!(wrong.unwrap_err().to_string().starts_with("from_wgpu_buffer: "));
    }
    assert!(Tensor::new([1.0], &cpu)?.to_wgpu_buffer().is_err());
    Ok(())
}

#[test]
fn wide_loads_reach_the_end_of_a_buffer_that_stops_within_a_pack() -> Result<()> {
    let device = crate::devices::with_policy(tilegrad::AdapterClass::Nvidia);
    let buffer = device.as_wgpu().unwrap().0.create_buffer_init(&wgpu::util::BufferInitDescriptor {
        label: None,
        contents: bytemuck::cast_slice(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0]),
        usage: wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC,
    });
    let x = Tensor::from_wgpu_buffer(buffer, [2, 3], DType::F32, &device)?;
    assert_eq!(x.matmul(&x.t()?)?.to_vec::<f32>()?, [14.0, 32.0, 32.0, 77.0]);
    Ok(())
}
