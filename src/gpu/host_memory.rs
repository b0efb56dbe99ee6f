//! How much of the host's memory tensors may fill.

/// The bytes that tensors can take without swapping, which is what a plan may count on.
pub fn free() -> Option<u64> {
    room(Swap::LeftOut)
}

/// The bytes past which the system would refuse or end the process.
pub fn limit() -> Option<u64> {
    room(Swap::Counted)
}

enum Swap {
    Counted,
    LeftOut,
}

/// The host memory that tensors may take, less a reserve for the driver's compiler, its threads and the program.
#[cfg(not(target_family = "wasm"))]
fn room(swap: Swap) -> Option<u64> {
    const MAX_RESERVE: u64 = 1 << 30;
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let unused = match swap {
        Swap::Counted => system.available_memory().saturating_add(system.free_swap()),
        // On macOS, `available_memory` includes the pages that other programs are using.
        Swap::LeftOut => system.total_memory().saturating_sub(system.used_memory()),
    };
    let unused = Some(unused).filter(|&bytes| bytes > 0);
    // A container's own count of free memory leaves out the page cache, which can be reclaimed.
    let in_container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    let room = [unused, in_container, address_space(&mut system)].into_iter().flatten().min()?;
    Some(room - (room / 3).min(MAX_RESERVE))
}

/// A browser manages its own memory, and reports nothing.
#[cfg(target_family = "wasm")]
fn room(_: Swap) -> Option<u64> {
    None
}

/// What `ulimit -v` leaves.
#[cfg(target_os = "linux")]
fn address_space(system: &mut sysinfo::System) -> Option<u64> {
    use sysinfo::{ProcessRefreshKind, ProcessesToUpdate};
    let limit = rustix::process::getrlimit(rustix::process::Resource::As).current?;
    let this = sysinfo::get_current_pid().ok()?;
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[this]), false, memory);
    Some(limit.saturating_sub(system.process(this)?.virtual_memory()))
}

#[cfg(not(any(target_os = "linux", target_family = "wasm")))]
fn address_space(_: &mut sysinfo::System) -> Option<u64> {
    None
}
