//! What is particular to DirectX 12: its two shader compilers, and its lack of tensor cores.

use std::fmt;
use std::sync::Once;

use wgpu::{AdapterInfo, Backend, Features};

use super::policy::Policy;
use crate::AdapterClass;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compiler {
    /// The old compiler, which comes with Windows.
    Fxc,
    Dxc,
}

impl Compiler {
    /// `None` on other backends. wgpu does not say which it found, but only DXC reaches the shader model that these
    /// features need. A device with none of them gets FXC's shaders, which DXC takes too.
    pub fn of(info: &AdapterInfo, features: Features) -> Option<Self> {
        let has_dxc = features.intersects(Features::SHADER_F16 | Features::SHADER_INT64 | Features::SUBGROUP);
        (info.backend == Backend::Dx12).then_some(if has_dxc { Self::Dxc } else { Self::Fxc })
    }
}

impl fmt::Display for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Fxc { "FXC" } else { "DXC" })
    }
}

/// On DirectX 12, warns once if Vulkan or DXC would be faster.
pub fn warn_once(info: &AdapterInfo, features: Features) {
    static WARNED: Once = Once::new();
    let warnings = warnings(info, features);
    if !warnings.is_empty() {
        WARNED.call_once(|| {
            for warning in &warnings {
                log::warn!("{warning}");
            }
        });
    }
}

fn warnings(info: &AdapterInfo, features: Features) -> Vec<String> {
    let Some(compiler) = Compiler::of(info, features) else { return Vec::new() };
    let mut warnings = Vec::new();
    if has_tensor_cores(info) {
        warnings.push(format!(
            "DirectX 12 cannot use the tensor cores of {}, and Vulkan can. Install its latest driver, and set \
            WGPU_BACKEND=vulkan or pick its Vulkan entry from `tilegrad devices`",
            info.name
        ));
    }
    if compiler == Compiler::Fxc {
        warnings.push(
            "DirectX 12 is compiling shaders with FXC, which is slow to start and gets simpler kernels. For DXC, put \
            dxcompiler.dll beside the program, or build with `--features static-dxc`"
                .to_owned(),
        );
    }
    warnings
}

/// Decided by PCI id, since the GPU's Vulkan driver may be missing or switched off.
fn has_tensor_cores(info: &AdapterInfo) -> bool {
    const FIRST_TURING: u32 = 0x1e00;
    let is_gtx_16 = matches!(info.device, 0x1f80..=0x1fff | 0x2180..=0x21ff);
    match AdapterClass::of(info) {
        AdapterClass::Nvidia => info.device >= FIRST_TURING && !is_gtx_16,
        AdapterClass::Amd => Policy::for_adapter(info).tensor_gain.is_some(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(backend: Backend, vendor: u32, device: u32) -> AdapterInfo {
        AdapterInfo { vendor, device, ..AdapterInfo::new(wgpu::DeviceType::DiscreteGpu, backend) }
    }

    #[test]
    fn directx_is_warned_of_where_vulkan_has_tensor_cores() {
        for (name, vendor, device, has_them) in [
            ("RTX 2080 Ti", 0x10de, 0x1e04, true),
            ("RTX 4090", 0x10de, 0x2684, true),
            ("GTX 1660 Ti", 0x10de, 0x2182, false),
            ("GTX 1650", 0x10de, 0x1f82, false),
            ("GTX 1080", 0x10de, 0x1b80, false),
            ("RX 7900 XTX", 0x1002, 0x744c, true),
            ("RX 6800", 0x1002, 0x73bf, false),
            ("Arc A770", 0x8086, 0x56a0, false),
        ] {
            let on_directx = warnings(&gpu(Backend::Dx12, vendor, device), Features::SUBGROUP);
            assert_eq!(on_directx.concat().contains("WGPU_BACKEND=vulkan"), has_them, "{name}");
            assert!(warnings(&gpu(Backend::Vulkan, vendor, device), Features::empty()).is_empty(), "{name}");
        }
    }

    #[test]
    fn only_fxc_is_warned_of() {
        let arc = gpu(Backend::Dx12, 0x8086, 0x56a0);
        assert!(warnings(&arc, Features::TIMESTAMP_QUERY).concat().contains("dxcompiler.dll"));
        assert!(warnings(&arc, Features::SUBGROUP).is_empty());
    }
}
