//! The devices that tests run on. With no adapter a test fails, with the library's advice on getting one.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use tilegrad::{AdapterClass, Counters, Device, DeviceOptions, Tiling};

/// A GPU of the test's own, whose counters no other test moves.
pub fn open(options: &DeviceOptions) -> Device {
    Device::gpu_with(options).unwrap_or_else(|error| panic!("{error}"))
}

/// A CPU device and a GPU of the test's own.
pub fn open_both(options: &DeviceOptions) -> [Device; 2] {
    [Device::cpu_with(options), open(options)]
}

/// A GPU that tests share, so that each shader is built once.
pub fn gpu() -> Device {
    static GPU: LazyLock<Device> = LazyLock::new(|| open(&DeviceOptions::new()));
    GPU.clone()
}

pub fn both() -> [Device; 2] {
    [Device::cpu(), gpu()]
}

/// A shared GPU with its kernels' shape forced.
pub fn tiled(tiling: Tiling) -> Device {
    static WORKGROUP: LazyLock<Device> = LazyLock::new(|| open(&DeviceOptions::new().tiling(Tiling::Workgroup)));
    static REGISTER: LazyLock<Device> = LazyLock::new(|| open(&DeviceOptions::new().tiling(Tiling::Register)));
    if tiling == Tiling::Workgroup { WORKGROUP.clone() } else { REGISTER.clone() }
}

/// A shared GPU with a class's kernels, which puts even the smallest products on tiles.
pub fn with_policy(class: AdapterClass) -> Device {
    static OPENED: LazyLock<Mutex<HashMap<AdapterClass, Device>>> = LazyLock::new(Mutex::default);
    let options = DeviceOptions::new().policy(class).tiling(Tiling::Workgroup);
    OPENED.lock().unwrap().entry(class).or_insert_with(|| open(&options)).clone()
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
