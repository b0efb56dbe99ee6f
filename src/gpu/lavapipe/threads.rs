//! Pinning each of lavapipe's compute threads to cores of its own.
//!
//! The driver wakes them for every dispatch. In a virtual machine Linux often wakes them all on one core, and a
//! dispatch of a few milliseconds is over before the scheduler has moved any.

use std::ffi::CStr;
use std::time::Duration;
use std::{fs, io, thread};

use rustix::thread::{CpuSet, Pid, name, sched_getaffinity, sched_setaffinity, set_name};

/// The compute threads take no name, so they keep that of the thread that opens the device.
const MARK: &CStr = c"lavapipe";
/// The driver starts as many rasteriser threads, just before them.
const RASTERISER: &str = "llvmpipe-";
const MAX_WAIT_MS: usize = 200;

struct Thread {
    id: Pid,
    name: String,
    asleep: bool,
}

impl Thread {
    fn is_marked(&self) -> bool {
        self.name.as_bytes() == MARK.to_bytes()
    }
}

/// Runs `open`, and pins the compute threads that it starts. They serve every later device too.
pub fn spread_during<R>(open: impl FnOnce() -> R) -> R {
    let Ok(own_name) = name().and_then(|own| set_name(MARK).map(|()| own)) else { return open() };
    let known = threads().unwrap_or_default();
    let opened = open();
    if let Err(error) = set_name(&own_name).map_err(io::Error::from).and_then(|()| spread_all_but(&known)) {
        log::debug!("lavapipe's threads stay where they are: {error}");
    }
    opened
}

fn spread_all_but(known: &[Thread]) -> io::Result<()> {
    let mut started = Vec::new();
    // A thread names itself once it runs, which it has done if it is asleep.
    for _ in 0..MAX_WAIT_MS {
        started = threads()?;
        started.retain(|thread| known.iter().all(|old| old.id != thread.id));
        if started.iter().all(|thread| thread.asleep || !thread.is_marked()) {
            break;
        }
        thread::sleep(Duration::from_millis(1));
    }
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let shares = shares(&started, &cores);
    log::debug!("lavapipe's new compute threads and their cores: {shares:?}");
    for (worker, share) in shares {
        let mut set = CpuSet::new();
        for core in share {
            set.set(core);
        }
        sched_setaffinity(Some(worker), &set)?;
    }
    Ok(())
}

/// This process's threads, oldest first.
fn threads() -> io::Result<Vec<Thread>> {
    let describe = |task: fs::DirEntry| {
        // "12 (name) S …"
        let status = fs::read_to_string(task.path().join("stat")).ok()?;
        let (id, rest) = status.split_once(" (")?;
        let (name, state) = rest.rsplit_once(") ")?;
        Some(Thread { id: Pid::from_raw(id.parse().ok()?)?, name: name.into(), asleep: state.starts_with('S') })
    };
    Ok(fs::read_dir("/proc/self/task")?.flatten().filter_map(describe).collect())
}

/// Divides `cores` among the compute threads. Threads that do not look as expected get nothing.
fn shares(started: &[Thread], cores: &[usize]) -> Vec<(Pid, Vec<usize>)> {
    let is_rasteriser = |thread: &&Thread| thread.name.starts_with(RASTERISER);
    let count = started.iter().filter(is_rasteriser).count();
    let later = started.iter().skip_while(|thread| !is_rasteriser(thread));
    let workers: Vec<&Thread> = later.filter(|thread| thread.is_marked()).collect();
    if workers.len() != count || count > cores.len() {
        return Vec::new();
    }
    let share = |place: usize| cores.iter().copied().skip(place).step_by(count).collect();
    workers.iter().enumerate().map(|(place, worker)| (worker.id, share(place))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assigned(names: &str, cores: &[usize]) -> Vec<(i32, Vec<usize>)> {
        let thread =
            |(id, name): (i32, &str)| Thread { id: Pid::from_raw(id).unwrap(), name: name.into(), asleep: true };
        let started: Vec<Thread> = (1..).zip(names.split(' ')).map(thread).collect();
        shares(&started, cores).into_iter().map(|(id, share)| (id.as_raw_nonzero().get(), share)).collect()
    }

    #[test]
    fn only_the_compute_threads_get_cores_and_no_core_goes_unused() {
        let usual = "lavapipe llvmpipe-0 llvmpipe-1 lavapipe loader lavapipe lavapip:disk$0";
        assert_eq!(assigned(usual, &[0, 1]), [(4, vec![0]), (6, vec![1])]);
        assert_eq!(assigned(usual, &[2, 4, 5, 6, 9]), [(4, vec![2, 5, 9]), (6, vec![4, 6])]);
        assert_eq!(assigned(usual, &[3]), []);
        assert_eq!(assigned("lavapipe", &[0, 1]), []);
        assert_eq!(assigned("llvmpipe-0 lavapipe lavapipe lavapipe", &[0, 1]), []);
    }

    #[test]
    fn opening_lavapipe_pins_its_compute_threads_and_leaves_the_caller_alone() {
        let own = || (name().unwrap(), sched_getaffinity(None).unwrap());
        let (own_name, own_cores) = own();
        let device = crate::Device::gpu().unwrap();
        assert_eq!(own(), (own_name, own_cores));
        let all = threads().unwrap();
        let pinned = all.iter().filter(|thread| sched_getaffinity(Some(thread.id)).is_ok_and(|set| set != own_cores));
        let workers = all.iter().filter(|thread| thread.name.starts_with(RASTERISER)).count();
        let applies = device.to_string().contains("llvmpipe") && (2..=own_cores.count() as usize).contains(&workers);
        assert_eq!(pinned.count(), if applies { workers } else { 0 }, "on {device}");
    }
}
