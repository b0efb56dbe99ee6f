//! The devices that tests run on. With no adapter a test fails, with the library's advice on getting one.

use std::collections::HashMap;
use std::sync::{LazyLock, OnceLock};

use parking_lot::Mutex;
use tilegrad::{AdapterClass, Counters, Device, DeviceOptions, Tiling};

/// A GPU of the test's own, whose counters no other test moves.
pub fn open(options: &DeviceOptions) -> Device {
    Device::gpu_with(options).unwrap_or_else(|error| panic!("{error}"))
}

/// The CPU, and a GPU unless `TILEGRAD_TEST_CPU_ONLY=1`, which is how `.ci/arm` tests a processor that it emulates.
fn cpu_and_gpu(cpu: Device, gpu: impl FnOnce() -> Device) -> Vec<Device> {
    let is_cpu_only = std::env::var_os("TILEGRAD_TEST_CPU_ONLY").is_some_and(|value| value == "1");
    if is_cpu_only { vec![cpu] } else { vec![cpu, gpu()] }
}

/// A CPU device and a GPU of the test's own.
pub fn open_both(options: &DeviceOptions) -> Vec<Device> {
    cpu_and_gpu(Device::cpu_with(options), || open(options))
}

/// A GPU that tests share, so that each shader is built once.
pub fn gpu() -> Device {
    static GPU: OnceLock<Device> = OnceLock::new();
    GPU.get_or_init(|| open(&DeviceOptions::new())).clone()
}

pub fn both() -> Vec<Device> {
    cpu_and_gpu(Device::cpu(), gpu)
}

/// A shared GPU with its kernels' shape forced.
pub fn tiled(tiling: Tiling) -> Device {
    static OPENED: LazyLock<Mutex<HashMap<Tiling, Device>>> = LazyLock::new(Mutex::default);
    OPENED.lock().entry(tiling).or_insert_with(|| open(&DeviceOptions::new().tiling(tiling))).clone()
}

/// A shared GPU with a class's kernels, which puts even the smallest products on tiles.
pub fn with_policy(class: AdapterClass) -> Device {
    static OPENED: LazyLock<Mutex<HashMap<AdapterClass, Device>>> = LazyLock::new(Mutex::default);
    let options = DeviceOptions::new().policy(class).tiling(Tiling::Workgroup);
    OPENED.lock().entry(class).or_insert_with(|| open(&options)).clone()
}

/// A device that counts what a card of `class` would do.
pub fn dry_run(class: AdapterClass) -> Device {
    open(&DeviceOptions::new().dry_run(class))
}

/// How much a counter grows while `body` runs.
pub fn growth(device: &Device, counter: fn(Counters) -> u64, body: impl FnOnce()) -> u64 {
    let before = counter(device.counters());
    body();
    counter(device.counters()) - before
}

/// Makes a test for the CPU and for each tiling out of functions of a device.
macro_rules! on_every_tiling {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use tilegrad::{Device, Tiling};

            #[test]
            fn cpu() -> tilegrad::Result<()> {
                super::$test(&Device::cpu())
            }

            #[test]
            fn workgroup_tiles() -> tilegrad::Result<()> {
                super::$test(&$crate::devices::tiled(Tiling::Workgroup))
            }

            #[test]
            fn register_tiles() -> tilegrad::Result<()> {
                super::$test(&$crate::devices::tiled(Tiling::Register))
            }
        }
    )+};
}
pub(crate) use on_every_tiling;
