//! Walking layouts, and sharing ranges between threads.

use std::ops::Range;

use rayon::prelude::*;
use smallvec::SmallVec;

use super::buffer::Pointer;
use crate::layout::Layout;

/// Runs `body` in the thread pool, whose workers then stay awake from one kernel to the next.
pub fn on_workers(body: impl FnOnce() + Send) {
    rayon::scope(|_| body());
}

/// Calls `body` on parts of `0..len`, in parallel. Each part but the last is a multiple of `unit`, and at least `least`.
pub fn in_parallel(len: usize, unit: usize, least: usize, body: impl Fn(Range<usize>) + Sync) {
    let size = least.max(len / (4 * rayon::current_num_threads())).max(1).next_multiple_of(unit);
    if len < 2 * size {
        return body(0..len);
    }
    (0..len.div_ceil(size)).into_par_iter().for_each(|part| body(part * size..len.min((part + 1) * size)));
}

/// Calls `visit(position, stride, indices)` for each stretch of `range` that lies along the layout's last axis.
/// The indices count from the start of `range`.
#[inline(always)]
pub fn for_each_run(layout: &Layout, range: Range<usize>, mut visit: impl FnMut(i64, i64, Range<usize>)) {
    let (shape, strides) = (&layout.shape[..], &layout.strides[..]);
    let Some(last) = shape.len().checked_sub(1).filter(|&last| last > 0) else {
        let stride = strides.first().copied().unwrap_or(0);
        return visit(range.start as i64 * stride, stride, 0..range.len());
    };
    let mut counters: SmallVec<[usize; 8]> = SmallVec::from_elem(0, shape.len());
    let counters = &mut counters[..];
    let (mut rest, mut position) = (range.start, 0);
    for axis in (0..=last).rev() {
        (counters[axis], rest) = (rest % shape[axis], rest / shape[axis]);
        position += counters[axis] as i64 * strides[axis];
    }
    let (mut done, mut skipped) = (0, counters[last]);
    while done < range.len() {
        let len = (shape[last] - skipped).min(range.len() - done);
        visit(position, strides[last], done..done + len);
        done += len;
        position -= std::mem::take(&mut skipped) as i64 * strides[last];
        for axis in (0..last).rev() {
            counters[axis] += 1;
            position += strides[axis];
            if counters[axis] < shape[axis] {
                break;
            }
            position -= std::mem::take(&mut counters[axis]) as i64 * strides[axis];
        }
    }
}

/// A copy that stays inline for the short runs of images, where a call to `memcpy` costs more than the copying.
#[inline(always)]
fn copy(source: &[u32], target: &mut [u32]) {
    const STEP: usize = 8;
    let len = source.len();
    if !(STEP..=4 * STEP).contains(&len) {
        return target.copy_from_slice(source);
    }
    for start in [0, STEP, 2 * STEP, 3 * STEP].map(|start| start.min(len - STEP)) {
        target[start..start + STEP].copy_from_slice(&source[start..start + STEP]);
    }
}

/// Reads `target.len()` elements of `layout`, from index `start`.
///
/// # Safety
/// They must be within `source`'s bounds, and not being written.
pub unsafe fn read(source: Pointer, layout: &Layout, start: usize, target: &mut [u32]) {
    for_each_run(layout, start..start + target.len(), |position, stride, run| {
        let target = &mut target[run];
        // SAFETY: the caller's promise.
        unsafe {
            match (source.moved(position).locate(), stride) {
                (Ok(first), 1) => copy(std::slice::from_raw_parts(first, target.len()), target),
                (Ok(first), 0) => target.fill(*first),
                (Ok(first), _) => {
                    (0..).zip(target).for_each(|(step, word)| *word = *first.offset(step * stride as isize))
                }
                (Err(first), _) => (0..).zip(target).for_each(|(step, word)| *word = (first + step * stride) as u32),
            }
        }
    });
}

/// Writes `source` to the elements of `layout`, from index `start`.
///
/// # Safety
/// They must be within `target`'s bounds, and nothing else may be using them.
pub unsafe fn write(target: Pointer, layout: &Layout, start: usize, source: &[u32]) {
    for_each_run(layout, start..start + source.len(), |position, stride, run| {
        let (first, source) = (target.moved(position).address(), &source[run]);
        // SAFETY: the caller's promise.
        unsafe {
            match stride {
                1 => copy(source, std::slice::from_raw_parts_mut(first, source.len())),
                _ => (0..).zip(source).for_each(|(step, &word)| *first.offset(step * stride as isize) = word),
            }
        }
    });
}

/// A block of an operand: `inner` elements side by side, for each of `outer`.
pub struct Block<'a> {
    pub outer: (&'a Layout, Range<usize>),
    pub inner: (&'a Layout, Range<usize>),
}

impl Block<'_> {
    pub fn len(&self) -> usize {
        self.outer.1.len() * self.inner.1.len()
    }

    /// The block's address, if it lies in memory as it would in a register.
    pub fn in_place(&self, operand: Pointer) -> Option<*mut u32> {
        let steps_by = |(layout, range): &(&Layout, Range<usize>), step: usize| {
            let within = |&size: &usize| range.start % size + range.len() <= size;
            range.len() == 1
                || (layout.strides.last() == Some(&(step as i64)) && layout.shape.last().is_some_and(within))
        };
        (steps_by(&self.inner, 1) && steps_by(&self.outer, self.inner.1.len())).then_some(())?;
        operand
            .moved(self.outer.0.position(self.outer.1.start) + self.inner.0.position(self.inner.1.start))
            .locate()
            .ok()
    }

    /// Calls `visit` with the start of each line, and its place in a register.
    #[inline(always)]
    fn for_each_line(&self, operand: Pointer, mut visit: impl FnMut(Pointer, Range<usize>)) {
        let width = self.inner.1.len();
        for_each_run(self.outer.0, self.outer.1.clone(), |position, stride, lines| {
            for (step, line) in (0..).zip(lines) {
                visit(operand.moved(position + step * stride), line * width..(line + 1) * width);
            }
        });
    }

    /// # Safety
    /// As [`read`].
    pub unsafe fn read(&self, source: Pointer, target: &mut [u32]) {
        // SAFETY: the caller's promise.
        self.for_each_line(source, |line, place| unsafe {
            read(line, self.inner.0, self.inner.1.start, &mut target[place])
        });
    }

    /// # Safety
    /// As [`write`].
    pub unsafe fn write(&self, target: Pointer, source: &[u32]) {
        // SAFETY: the caller's promise.
        self.for_each_line(target, |line, place| unsafe {
            write(line, self.inner.0, self.inner.1.start, &source[place])
        });
    }
}
