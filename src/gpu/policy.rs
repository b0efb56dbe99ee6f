//! What is fast on each class of adapter. What an adapter can do is in [`capabilities`](super::capabilities).
//!
//! The rows for hardware follow the choices of llama.cpp's Vulkan backend and of MLX.

use std::fmt;
use std::str::FromStr;

use wgpu::{Backend, DeviceType};

use super::lavapipe;
use crate::{Error, Result};

/// Adapters on which the same kernels are fast. See [`DeviceOptions::policy`](crate::DeviceOptions::policy).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AdapterClass {
    /// NVIDIA's cards.
    Nvidia,
    /// AMD's cards and integrated GPUs.
    Amd,
    /// Intel's cards and integrated GPUs.
    Intel,
    /// Apple's own GPUs.
    Apple,
    /// Whatever a browser offers.
    Browser,
    /// Any other adapter.
    Other,
    /// Mesa's driver that runs shaders on the CPU.
    Lavapipe,
}

/// A workgroup's part of a product, and the blocks down and across that it is shared out in: one for each
/// invocation of a plain tile, or for each subgroup on tensor cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileSize {
    pub rows: usize,
    pub columns: usize,
    /// The terms of one step.
    pub depth: usize,
    pub blocks: [usize; 2],
}

/// When a product with few tiles shares its terms between workgroups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SplitRule {
    /// From 2,048 terms, into enough parts for every core.
    FillCores,
    /// A small result of at least as many terms as it has rows or columns, into a power of two of parts.
    SmallResults,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub class: AdapterClass,
    pub tiles: &'static [TileSize],
    pub tensor_tiles: &'static [TileSize],
    /// How many times as fast as plain tiles its tensor cores are, if they are to be used unasked.
    pub tensor_gain: Option<f64>,
    pub split: SplitRule,
    /// The cores of a typical member, since wgpu does not tell.
    pub cores: usize,
    /// About how many invocations keep the whole device busy.
    pub busy_invocations: usize,
    /// The floating-point operations a second of a slow member, which hold until the adapter has been timed.
    pub rate: f64,
    /// A product of up to this many multiplications is not worth a tile's shader.
    pub tiny_product: usize,
    /// Nor is one with fewer results than this.
    pub few_results: usize,
}

const fn tile(rows: usize, columns: usize, depth: usize, blocks: [usize; 2]) -> TileSize {
    TileSize { rows, columns, depth, blocks }
}

const SMALL: TileSize = tile(32, 32, 16, [8, 8]);
const MEDIUM: TileSize = tile(64, 64, 16, [8, 16]);
const LARGE_TILES: &[TileSize] = &[tile(128, 128, 8, [16, 16]), tile(128, 64, 16, [16, 16]), MEDIUM, SMALL];
const MEDIUM_TILES: &[TileSize] = &[MEDIUM, SMALL];

const OTHER: Policy = Policy {
    class: AdapterClass::Other,
    tiles: MEDIUM_TILES,
    tensor_tiles: &[tile(64, 64, 32, [2, 2])],
    tensor_gain: None,
    split: SplitRule::FillCores,
    cores: 16,
    busy_invocations: 1 << 13,
    rate: 4e10,
    tiny_product: 4096,
    few_results: 32,
};

const POLICIES: [Policy; 6] = [
    Policy {
        class: AdapterClass::Nvidia,
        tiles: LARGE_TILES,
        tensor_tiles: &[tile(128, 128, 32, [2, 2]), tile(128, 64, 32, [2, 2]), tile(64, 64, 32, [2, 2])],
        tensor_gain: Some(4.0),
        cores: 64,
        busy_invocations: 1 << 16,
        rate: 2e12,
        ..OTHER
    },
    Policy {
        class: AdapterClass::Amd,
        tiles: LARGE_TILES,
        tensor_tiles: &[tile(128, 128, 32, [2, 2]), tile(128, 64, 32, [2, 2]), tile(64, 64, 32, [2, 2])],
        tensor_gain: Some(2.0),
        cores: 48,
        busy_invocations: 1 << 15,
        rate: 6e11,
        ..OTHER
    },
    Policy { class: AdapterClass::Intel, cores: 24, busy_invocations: 1 << 14, rate: 2e11, ..OTHER },
    Policy {
        class: AdapterClass::Apple,
        tensor_tiles: &[tile(64, 64, 16, [2, 2]), tile(32, 32, 32, [2, 2])],
        tensor_gain: Some(1.0),
        split: SplitRule::SmallResults,
        cores: 20,
        busy_invocations: 1 << 15,
        rate: 1.4e12,
        ..OTHER
    },
    Policy { class: AdapterClass::Browser, busy_invocations: 1 << 14, rate: 1e11, ..OTHER },
    OTHER,
];

impl Policy {
    pub fn of(class: AdapterClass) -> Self {
        POLICIES.into_iter().find(|policy| policy.class == class).unwrap_or_else(|| lavapipe::policy(OTHER))
    }

    /// The policy of an adapter that is left to itself.
    pub(super) fn for_adapter(info: &wgpu::AdapterInfo) -> Self {
        let usual = Self::of(AdapterClass::of(info));
        // AMD's own drivers offer cooperative matrices on cards before RDNA 3, which lack the hardware.
        let has_hardware = info.driver.contains("radv") || ["RX 7", "RX 9"].iter().any(|x| info.name.contains(x));
        match usual.class {
            AdapterClass::Amd if !has_hardware => Self { tensor_gain: None, ..usual },
            // SwiftShader and WARP take seconds to compile a tile.
            AdapterClass::Other | AdapterClass::Browser if info.device_type == DeviceType::Cpu => {
                Self { tiny_product: 1 << 21, ..usual }
            }
            _ => usual,
        }
    }

    /// Whether kernels take the forms in [`lavapipe`], and not those for hardware.
    pub fn is_lavapipe(&self) -> bool {
        self.class == AdapterClass::Lavapipe
    }
}

impl AdapterClass {
    const NAMES: [(Self, &str); 7] = [
        (Self::Nvidia, "nvidia"),
        (Self::Amd, "amd"),
        (Self::Intel, "intel"),
        (Self::Apple, "apple"),
        (Self::Browser, "browser"),
        (Self::Other, "other"),
        (Self::Lavapipe, "lavapipe"),
    ];

    pub(super) fn of(info: &wgpu::AdapterInfo) -> Self {
        // Metal gives no vendor's number.
        match info.vendor {
            _ if info.backend == Backend::BrowserWebGpu => Self::Browser,
            _ if info.device_type == DeviceType::Cpu && info.name.contains("llvmpipe") => Self::Lavapipe,
            _ if info.name.starts_with("Apple") => Self::Apple,
            0x10de => Self::Nvidia,
            0x1002 => Self::Amd,
            0x8086 => Self::Intel,
            _ => Self::Other,
        }
    }
}

/// Its name in lower case.
impl fmt::Display for AdapterClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES.iter().find(|(class, _)| class == self).map_or("", |(_, name)| name))
    }
}

impl FromStr for AdapterClass {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = Self::NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
        let names = Self::NAMES.map(|(_, name)| name).join(", ");
        known
            .map(|&(class, _)| class)
            .ok_or_else(|| Error::invalid("adapter class", format!("{text:?} is not one of {names}")))
    }
}
