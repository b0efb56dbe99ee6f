//! The devices that tests run on. With no adapter a test fails, with the library's advice on getting one.

use std::sync::LazyLock;

use tilegrad::{Counters, Device, DeviceOptions, Tiling};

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
