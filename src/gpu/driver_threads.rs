//! Giving each of lavapipe's compute threads cores of its own.
//!
//! The driver wakes them for every dispatch. In a virtual machine Linux often wakes them all on one core, and a
//! dispatch of a few milliseconds is over before the scheduler has moved any.

use std::ffi::CStr;
use std::{fs, io};

use rustix::thread::{CpuSet, Pid, name, sched_getaffinity, sched_setaffinity, set_name};

/// The compute threads take no name, so they keep that of the thread that opens the device.
const MARK: &CStr = c"lavapipe";
/// The driver starts as many rasteriser threads, just before them.
const RASTERISER: &str = "llvmpipe-";

/// Runs `open`, and spreads the compute threads that it starts. They serve every later device too.
pub fn spread_during<R>(open: impl FnOnce() -> R) -> R {
    let Ok(own_name) = name().and_then(|own| set_name(MARK).map(|()| own)) else { return open() };
    let known = threads().unwrap_or_default();
    let opened = open();
    if let Err(error) = set_name(&own_name).map_err(io::Error::from).and_then(|()| spread_all_but(&known)) {
        log::debug!("lavapipe's threads stay where they are: {error}");
    }
    opened
}

fn spread_all_but(known: &[(Pid, String)]) -> io::Result<()> {
    let mut started = threads()?;
    started.retain(|(id, _)| !known.iter().any(|(old, _)| old == id));
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    for (worker, share) in shares(&started, &cores) {
        let mut set = CpuSet::new();
        share.into_iter().for_each(|core| set.set(core));
        sched_setaffinity(Some(worker), &set)?;
    }
    Ok(())
}

/// This process's threads and their names, oldest first.
fn threads() -> io::Result<Vec<(Pid, String)>> {
    let describe = |task: fs::DirEntry| {
        let id = Pid::from_raw(task.file_name().to_str()?.parse().ok()?)?;
        Some((id, fs::read_to_string(task.path().join("comm")).ok()?.trim_end().to_owned()))
    };
    Ok(fs::read_dir("/proc/self/task")?.flatten().filter_map(describe).collect())
}

/// Deals `cores` out among the compute threads. Threads that do not look as expected get nothing.
fn shares<T: Copy>(started: &[(T, String)], cores: &[usize]) -> Vec<(T, Vec<usize>)> {
    let is_rasteriser = |(_, name): &&(T, String)| name.starts_with(RASTERISER);
    let count = started.iter().filter(is_rasteriser).count();
    let later = started.iter().skip_while(|thread| !is_rasteriser(thread));
    let workers: Vec<T> = later.filter(|(_, name)| name.as_bytes() == MARK.to_bytes()).map(|&(id, _)| id).collect();
    if workers.len() != count || count > cores.len() {
        return Vec::new();
    }
    let share = |place: usize| cores.iter().copied().skip(place).step_by(count).collect();
    workers.into_iter().enumerate().map(|(place, id)| (id, share(place))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dealt(names: &str, cores: &[usize]) -> Vec<(usize, Vec<usize>)> {
        shares(&names.split(' ').map(String::from).enumerate().collect::<Vec<_>>(), cores)
    }

    #[test]
    fn only_the_compute_threads_get_cores_and_no_core_goes_unused() {
        let usual = "lavapipe llvmpipe-0 llvmpipe-1 lavapipe loader lavapipe lavapip:disk$0";
        assert_eq!(dealt(usual, &[0, 1]), [(3, vec![0]), (5, vec![1])]);
        assert_eq!(dealt(usual, &[2, 4, 5, 6, 9]), [(3, vec![2, 5, 9]), (5, vec![4, 6])]);
        assert_eq!(dealt(usual, &[3]), []);
        assert_eq!(dealt("lavapipe", &[0, 1]), []);
        assert_eq!(dealt("llvmpipe-0 lavapipe lavapipe lavapipe", &[0, 1]), []);
    }

    #[test]
    fn the_opening_thread_keeps_its_name_and_its_cores() {
        let before = (name().unwrap(), sched_getaffinity(None).unwrap());
        assert_eq!(spread_during(|| name().unwrap()).as_c_str(), MARK);
        assert_eq!((name().unwrap(), sched_getaffinity(None).unwrap()), before);
    }
}
