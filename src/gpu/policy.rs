//! What is fast on each class of GPU. What a GPU can do is in [`capabilities`](super::capabilities).
//!
//! The rows for hardware follow the choices of llama.cpp's Vulkan backend and of MLX.

use std::ops::RangeInclusive;

use wgpu::{Backend, DeviceType};

use crate::AdapterClass;

/// The invocations that lavapipe runs as one vector.
pub const LANES: usize = 8;

/// A workgroup's part of a matmul. It is divided into blocks: one for each invocation of a plain tile, or for each
/// subgroup on tensor cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileSize {
    pub rows: usize,
    pub columns: usize,
    /// The K of one step.
    pub depth: usize,
    pub blocks_down: usize,
    pub blocks_across: usize,
}

/// When a matmul with few tiles uses split-K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SplitRule {
    /// From K = 2,048, into enough parts for every core.
    FillCores,
    /// For a small result whose K is at least its M and its N, into a power of two of parts.
    SmallResults,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub class: AdapterClass,
    pub tiles: &'static [TileSize],
    pub tensor_tiles: &'static [TileSize],
    /// The speedup of its tensor cores over plain tiles. `None` if they are not used by default.
    pub tensor_gain: Option<f64>,
    /// A fragment is slow to load unless it is K-major in workgroup memory, so an operand that is not is transposed as
    /// it is staged.
    pub transposes_operands: bool,
    /// Each lane holds a whole line of an operand's fragment, as on RDNA 3, and not just its share.
    pub repeats_fragments: bool,
    /// The most registers that an invocation of attention gives to fragments, on tensor cores.
    pub fragment_registers: usize,
    /// The most registers that an invocation of attention gives to accumulators, in a plain tile.
    pub attention_sums: usize,
    /// An invocation has only about 128 registers, so plain tiles unroll less and prefetch less.
    pub few_registers: bool,
    /// Past this much workgroup memory, occupancy is too low.
    pub occupancy_bytes: usize,
    pub split: SplitRule,
    /// The most small kernels that share a dispatch.
    pub bundle: usize,
    /// Matmuls that accumulate into one result share a shader, which has a loop for each.
    pub fuses_addends: bool,
    /// Up to so many rows, a tile dequantises a weight as it stages it. For more, a scratch copy pays.
    pub dequantising_rows: usize,
    /// See [`FusionLimits::small_matvec`](crate::kernel::FusionLimits::small_matvec).
    pub small_matvec: usize,
    /// The cores (SMs or compute units) of a typical GPU of the class, since wgpu does not report them.
    pub cores: usize,
    /// About how many invocations keep the whole device busy.
    pub busy_invocations: usize,
    /// The FLOP/s of a slow GPU of the class, which is assumed until this one has been timed.
    pub rate: f64,
    /// A matmul of up to this many multiplications is not worth a tiled shader.
    pub tiny_matmul: usize,
    /// A matmul whose M × N is below this is not worth a tiled shader.
    pub few_results: usize,
    /// A workgroup is one vector on one core, where a load is a slow gather. So fused kernels take wide packs and
    /// several rows in each invocation, and move two elements as one word.
    pub vector_groups: bool,
    /// Each invocation keeps a matmul's tile in its own registers, and nothing is staged in workgroup memory.
    pub register_tiles: bool,
    /// Invocations can wait for each other cheaply, so they share a row that they scan or sort.
    pub cheap_barriers: bool,
    /// The most invocations in a workgroup that decodes or selects.
    pub team_threads: usize,
    /// Attention, convolution, batch norm and cross-entropy run as hand-written kernels, which beat the composed forms.
    pub layer_families: bool,
    /// A dispatch costs more than a small kernel's work, so an optimiser updates many parameters in each.
    pub costly_dispatches: bool,
    /// Few invocations leave cores idle, so a recurrent layer's matmuls and a small table's scatter are spread wider.
    pub spreads_small_work: bool,
}

const fn tile(rows: usize, columns: usize, depth: usize, [blocks_down, blocks_across]: [usize; 2]) -> TileSize {
    TileSize { rows, columns, depth, blocks_down, blocks_across }
}

/// On tensor cores, for a matmul with few columns, such as a LoRA adapter's.
pub const THIN: TileSize = tile(64, 16, 64, [4, 1]);
const SMALL: TileSize = tile(32, 32, 16, [8, 8]);
const MEDIUM: TileSize = tile(64, 64, 16, [8, 16]);
const LARGE_TILES: &[TileSize] = &[tile(128, 128, 8, [16, 16]), tile(128, 64, 16, [16, 16]), MEDIUM, SMALL];
const MEDIUM_TILES: &[TileSize] = &[MEDIUM, SMALL];

const OTHER: Policy = Policy {
    class: AdapterClass::Other,
    tiles: MEDIUM_TILES,
    tensor_tiles: &[tile(64, 64, 32, [2, 2])],
    tensor_gain: None,
    transposes_operands: false,
    repeats_fragments: false,
    fragment_registers: 160,
    attention_sums: 64,
    few_registers: false,
    occupancy_bytes: 32 << 10,
    split: SplitRule::FillCores,
    bundle: 6,
    fuses_addends: true,
    dequantising_rows: 4096,
    small_matvec: 1 << 21,
    cores: 16,
    busy_invocations: 1 << 13,
    rate: 4e10,
    tiny_matmul: 4096,
    few_results: 32,
    vector_groups: false,
    register_tiles: false,
    cheap_barriers: true,
    team_threads: usize::MAX,
    layer_families: true,
    costly_dispatches: true,
    spreads_small_work: true,
};

const POLICIES: [Policy; 6] = [
    Policy {
        class: AdapterClass::Nvidia,
        tiles: LARGE_TILES,
        tensor_tiles: &[tile(128, 128, 32, [2, 2]), tile(128, 64, 32, [2, 2]), tile(64, 64, 32, [2, 2])],
        tensor_gain: Some(4.0),
        attention_sums: 128,
        cores: 64,
        busy_invocations: 1 << 16,
        rate: 2e12,
        ..OTHER
    },
    Policy {
        class: AdapterClass::Amd,
        tiles: LARGE_TILES,
        // A subgroup has 64 × 64 accumulators in each of these. With fewer, loading its fragments would take most of a
        // step.
        tensor_tiles: &[tile(128, 128, 32, [2, 2]), tile(128, 64, 32, [2, 1]), tile(64, 64, 32, [1, 1])],
        tensor_gain: Some(2.0),
        transposes_operands: true,
        repeats_fragments: true,
        attention_sums: 128,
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
        fragment_registers: 96,
        attention_sums: 32,
        few_registers: true,
        split: SplitRule::SmallResults,
        cores: 20,
        busy_invocations: 1 << 15,
        rate: 1.4e12,
        ..OTHER
    },
    Policy { class: AdapterClass::Browser, busy_invocations: 1 << 14, rate: 1e11, ..OTHER },
    OTHER,
];

/// lavapipe runs on the CPU's cores, where a barrier is a switch of coroutines, so it wants the opposite of a GPU.
fn lavapipe() -> Policy {
    let cores = std::thread::available_parallelism().map_or(4, usize::from);
    Policy {
        class: AdapterClass::Lavapipe,
        cores,
        busy_invocations: 2 * LANES * cores,
        bundle: 1,
        small_matvec: 0,
        vector_groups: true,
        register_tiles: true,
        cheap_barriers: false,
        team_threads: 64,
        layer_families: false,
        costly_dispatches: false,
        spreads_small_work: false,
        ..OTHER
    }
}

impl Policy {
    pub fn of(class: AdapterClass) -> Self {
        POLICIES.into_iter().find(|policy| policy.class == class).unwrap_or_else(lavapipe)
    }

    /// This policy with fewer and shorter shaders. FXC's time goes into the loops of tiles, about a second for each.
    pub(super) fn for_slow_compiler(self) -> Self {
        const SHALLOW_TILES: &[TileSize] = &[TileSize { depth: 8, ..MEDIUM }, TileSize { depth: 8, ..SMALL }];
        Self { tiles: SHALLOW_TILES, bundle: 1, fuses_addends: false, attention_sums: OTHER.attention_sums, ..self }
    }

    /// The default policy for a wgpu adapter.
    pub(super) fn for_adapter(info: &wgpu::AdapterInfo) -> Self {
        let usual = Self::of(AdapterClass::of(info));
        match usual.class {
            // AMD's own drivers offer cooperative matrices on every GPU, with or without the hardware.
            AdapterClass::Amd if !info.driver.contains("radv") && !is_rdna3_or_later(info.device, &info.name) => {
                Self { tensor_gain: None, ..usual }
            }
            AdapterClass::Amd if NAVI_4.contains(&info.device) => Self { repeats_fragments: false, ..usual },
            // SwiftShader and WARP take seconds to compile a tile.
            AdapterClass::Other | AdapterClass::Browser if info.device_type == DeviceType::Cpu => {
                Self { tiny_matmul: 1 << 21, ..usual }
            }
            _ => usual,
        }
    }
}

const NAVI_4: RangeInclusive<u32> = 0x7550..=0x759f;

/// Decided by PCI id, since an integrated GPU is often named just "AMD Radeon Graphics", or else by name.
fn is_rdna3_or_later(device: u32, name: &str) -> bool {
    const NAVI_3: RangeInclusive<u32> = 0x7440..=0x749f;
    /// Phoenix, Hawk Point, Strix Point, Strix Halo and Krackan.
    const INTEGRATED: [u32; 8] = [0x15bf, 0x15c8, 0x1900, 0x1901, 0x150e, 0x1586, 0x1114, 0x1902];
    const NAMES: [&str; 14] = [
        "RX 7", "RX 9", "PRO W7", "PRO V7", "PRO R9", "740M", "760M", "780M", "840M", "860M", "880M", "890M", "8050S",
        "8060S",
    ];
    let name = name.to_uppercase();
    let is_named = |part: &&str| name.contains(&format!(" {part}"));
    NAVI_3.contains(&device) || NAVI_4.contains(&device) || INTEGRATED.contains(&device) || NAMES.iter().any(is_named)
}

impl AdapterClass {
    pub(super) fn of(info: &wgpu::AdapterInfo) -> Self {
        // Metal gives no vendor id.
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

#[cfg(test)]
mod tests {
    use super::is_rdna3_or_later;

    #[test]
    fn radeons_with_tensor_cores_are_known_by_id_or_by_name() {
        for (device, name, has_them) in [
            (0x15bf, "AMD Radeon(TM) Graphics", true),
            (0, "AMD Radeon 780M Graphics", true),
            (0, "AMD Radeon(TM) 890M Graphics", true),
            (0, "AMD Radeon Pro W7900", true),
            (0, "AMD Radeon AI PRO R9700", true),
            (0x744c, "AMD Radeon RX 7900 XTX", true),
            (0x1681, "AMD Radeon(TM) 680M", false),
            (0x73a3, "AMD Radeon PRO W6800", false),
            (0x743f, "AMD Radeon RX 6500 XT", false),
            (0x67c4, "Radeon Pro WX 7100", false),
        ] {
            assert_eq!(is_rdna3_or_later(device, name), has_them, "{name}");
        }
    }
}
