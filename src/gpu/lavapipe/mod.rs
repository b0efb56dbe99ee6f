//! What serves lavapipe alone. It runs a workgroup as one vector of 8 lanes on a core, where a load is a slow gather
//! and a barrier is a switch of coroutines, so it wants the opposite of a card's kernels.

mod panels;
mod register_tile;
pub mod rows;
#[cfg(target_os = "linux")]
pub mod threads;

pub use panels::into_panels;
pub use register_tile::RegisterTile;

use super::AdapterClass;
use super::hardware::Hardware;
use super::policy::Policy;

pub const LANES: usize = 8;

pub(super) fn policy(rest: Policy) -> Policy {
    let cores = std::thread::available_parallelism().map_or(4, usize::from);
    Policy {
        class: AdapterClass::Lavapipe,
        cores,
        busy_invocations: 2 * LANES * cores,
        bundle: 1,
        small_product: 0,
        ..rest
    }
}

/// Whether to move two elements as one 64-bit word, which halves the gathers.
pub fn pairs_loads(hardware: &Hardware) -> bool {
    hardware.policy.is_lavapipe() && hardware.can.int64
}
