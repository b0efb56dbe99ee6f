//! Sharing work between threads.

use std::ops::Range;
use std::sync::LazyLock;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Not rayon's global pool, whose workers may all be running the user's code and waiting for the device's lock.
/// `None` where no thread can be started, as in a browser.
static POOL: LazyLock<Option<ThreadPool>> =
    LazyLock::new(|| ThreadPoolBuilder::new().thread_name(|number| format!("tilegrad-{number}")).build().ok());

/// Runs `body` in the pool, whose workers then stay awake from one kernel to the next.
pub fn on_workers(body: impl FnOnce() + Send) {
    match &*POOL {
        None => body(),
        Some(pool) if rayon::current_thread_index().is_none() => pool.install(body),
        // Another pool's worker would take up more of the user's jobs while it waited, with the lock in hand.
        Some(pool) => std::thread::scope(|scope| drop(scope.spawn(|| pool.install(body)))),
    }
}

/// How many threads share the work.
pub fn count() -> usize {
    POOL.as_ref().map_or(1, ThreadPool::current_num_threads)
}

fn is_worker() -> bool {
    rayon::current_thread_index().is_some() && POOL.as_ref().and_then(ThreadPool::current_thread_index).is_some()
}

/// Calls `body` on parts of `0..len`, in parallel. Each part but the last is a multiple of `unit`, and at least `least`.
pub fn in_parallel(len: usize, unit: usize, least: usize, body: impl Fn(Range<usize>) + Sync) {
    if !is_worker() {
        return body(0..len);
    }
    let size = least.max(len / (4 * rayon::current_num_threads())).max(1).next_multiple_of(unit);
    if len < 2 * size {
        return body(0..len);
    }
    (0..len.div_ceil(size)).into_par_iter().for_each(|part| body(part * size..len.min((part + 1) * size)));
}
