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
        // Another pool's worker would steal more of the user's jobs while it waited, still holding the device's lock.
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

/// Calls `body` on parts of `outputs`, in parallel, with the number of the part's first row. A row is `width` words of
/// each output, and takes `work` elements' worth of time. An output may be empty.
pub fn for_each_part<const N: usize>(
    outputs: [&mut [u32]; N],
    width: usize,
    work: usize,
    body: impl Fn(usize, [&mut [u32]; N]) + Sync,
) {
    let rows = outputs[0].len() / width;
    let least = (super::GRAIN / work).max(1);
    if !is_worker() || rows < 2 * least {
        return body(0, outputs);
    }
    let size = least.max(rows / (4 * rayon::current_num_threads()));
    let mut chunks = outputs.map(|output| output.chunks_mut(size * width));
    let next = |first| (first, chunks.each_mut().map(|chunk| chunk.next().unwrap_or_default()));
    let parts: Vec<_> = (0..rows).step_by(size).map(next).collect();
    parts.into_par_iter().for_each(|(first, part)| body(first, part));
}

/// Applies `each` to the items in parallel, and keeps their order.
pub fn map<T: Send, R: Send>(items: Vec<T>, each: impl Fn(T) -> R + Send + Sync) -> Vec<R> {
    let mut results = Vec::new();
    on_workers(|| match is_worker() {
        true => results = items.into_par_iter().map(each).collect(),
        false => results = items.into_iter().map(each).collect(),
    });
    results
}
