//! How much of the host's memory a software adapter may fill.

/// The bytes that this process may still take, less a share for the driver's compiler, its threads and the program.
#[cfg(not(target_family = "wasm"))]
pub fn for_tensors() -> Option<u64> {
    const MOST_SPARED: u64 = 1 << 30;
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let unused = system.available_memory().checked_add(system.free_swap()).filter(|&bytes| bytes > 0);
    // A container's own count of free memory leaves out the page cache, which gives way.
    let in_container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    let room = [unused, in_container, address_space(&mut system)].into_iter().flatten().min()?;
    Some(room - (room / 3).min(MOST_SPARED))
}

/// A browser looks after its own.
#[cfg(target_family = "wasm")]
pub fn for_tensors() -> Option<u64> {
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
