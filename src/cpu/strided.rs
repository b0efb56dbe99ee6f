//! Strided reads and writes.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use smallvec::SmallVec;

use super::buffer::{Place, Pointer};
use crate::dtype::Word;
use crate::layout::Layout;

/// The shortest run that is worth copying as a whole.
const COPY_STEP: usize = 8;

/// Calls `visit(position, stride, indices)` for each stretch of `range` that lies along the layout's last axis.
/// The indices count from the start of `range`.
#[inline(always)]
pub fn for_each_run(layout: &Layout, range: Range<usize>, mut visit: impl FnMut(i64, i64, Range<usize>)) {
    let shape = &layout.shape[..];
    let strides = &layout.strides[..];
    let Some(last) = shape.len().checked_sub(1).filter(|&last| last > 0) else {
        let stride = strides.first().copied().unwrap_or(0);
        return visit(range.start as i64 * stride, stride, 0..range.len());
    };
    let mut counters: SmallVec<[usize; 8]> = SmallVec::from_elem(0, shape.len());
    let counters = &mut counters[..];
    let mut rest = range.start;
    let mut position = 0;
    for axis in (0..=last).rev() {
        counters[axis] = rest % shape[axis];
        rest /= shape[axis];
        position += counters[axis] as i64 * strides[axis];
    }
    let mut done = 0;
    let mut skipped = counters[last];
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

impl Layout {
    /// The elements along the last axis at the `row`-th place of the others: in `words`, or else gathered in `copy`.
    pub fn row_of<'a>(&self, words: &'a [u32], row: usize, copy: &'a mut Vec<u32>) -> &'a [u32] {
        let (len, stride) = self.dims().next_back().unwrap_or((1, 1));
        let first = self.position(row * len);
        if stride == 1 {
            return &words[first as usize..][..len];
        }
        copy.clear();
        copy.extend((0..len as i64).map(|at| words[(first + at * stride) as usize]));
        copy
    }
}

/// A copy that stays inline for the short runs of images, where a call to `memcpy` costs more than the copying.
#[inline(always)]
fn copy(source: &[u32], target: &mut [u32]) {
    #[inline(always)]
    fn both_ends<const N: usize>(source: &[u32], target: &mut [u32]) {
        let last = source.len() - N;
        target[..N].copy_from_slice(&source[..N]);
        target[last..][..N].copy_from_slice(&source[last..][..N]);
    }
    match source.len() {
        COPY_STEP..=16 => both_ends::<COPY_STEP>(source, target),
        17..=32 => both_ends::<16>(source, target),
        _ => target.copy_from_slice(source),
    }
}

/// Reads `target.len()` elements that are `stride` apart.
///
/// # Safety
/// They must be within `source`'s bounds, and not being written.
#[inline(always)]
pub unsafe fn read_run(source: Pointer, stride: i64, target: &mut [u32]) {
    // SAFETY: the caller's promise.
    unsafe {
        match (source.locate(), stride) {
            (_, 0) => target.fill(source.read()),
            (Place::Word(first), 1) => copy(from_raw_parts(first, target.len()), target),
            (Place::Half(first), 1) => from_raw_parts(first, target.len()).convert_to_f32_slice(cast_slice_mut(target)),
            (Place::Word(first), _) => {
                (0..).zip(target).for_each(|(step, word)| *word = *first.offset(step * stride as isize))
            }
            (Place::Half(first), _) => {
                (0..).zip(target).for_each(|(step, word)| *word = (*first.offset(step * stride as isize)).to_word())
            }
            (Place::Index(first), _) => {
                (0..).zip(target).for_each(|(step, word)| *word = (first + step * stride) as u32)
            }
        }
    }
}

/// Writes `source` to elements that are `stride` apart.
///
/// # Safety
/// They must be within `target`'s bounds, and nothing else may be using them.
#[inline(always)]
pub unsafe fn write_run(target: Pointer, stride: i64, source: &[u32]) {
    let steps = (0..).zip(source);
    let stride = stride as isize;
    // SAFETY: the caller's promise.
    unsafe {
        match (target.locate(), stride) {
            (Place::Word(first), 1) => copy(source, from_raw_parts_mut(first, source.len())),
            (Place::Half(first), 1) => {
                from_raw_parts_mut(first, source.len()).convert_from_f32_slice(cast_slice(source))
            }
            (Place::Word(first), _) => steps.for_each(|(step, &word)| *first.offset(step * stride) = word),
            (Place::Half(first), _) => {
                steps.for_each(|(step, &word)| *first.offset(step * stride) = f16::from_word(word))
            }
            (Place::Index(_), _) => unreachable!("an iota is never written"),
        }
    }
}

/// Reads `target.len()` elements of `layout`, from index `start`.
///
/// # Safety
/// As [`read_run`].
pub unsafe fn read(source: Pointer, layout: &Layout, start: usize, target: &mut [u32]) {
    for_each_run(layout, start..start + target.len(), |position, stride, run| {
        // SAFETY: the caller's promise.
        unsafe { read_run(source.moved(position), stride, &mut target[run]) }
    });
}

/// Writes `source` to the elements of `layout`, from index `start`.
///
/// # Safety
/// As [`write_run`].
pub unsafe fn write(target: Pointer, layout: &Layout, start: usize, source: &[u32]) {
    for_each_run(layout, start..start + source.len(), |position, stride, run| {
        // SAFETY: the caller's promise.
        unsafe { write_run(target.moved(position), stride, &source[run]) }
    });
}

/// A block of an operand: `inner` elements side by side, for each of `outer`.
pub struct Block<'a> {
    pub outer: Side<'a>,
    pub inner: Side<'a>,
}

/// One side of a block: a range of the elements of a layout.
pub struct Side<'a> {
    pub layout: &'a Layout,
    pub range: Range<usize>,
}

impl Block<'_> {
    pub fn len(&self) -> usize {
        self.outer.range.len() * self.inner.range.len()
    }

    /// The block's address, if it lies in memory as it would in a register.
    pub fn in_place(&self, operand: Pointer) -> Option<*mut u32> {
        let steps_by = |Side { layout, range }: &Side, step: usize| {
            let within = |&size: &usize| range.start % size + range.len() <= size;
            range.len() == 1
                || (layout.strides.last() == Some(&(step as i64)) && layout.shape.last().is_some_and(within))
        };
        if !(steps_by(&self.inner, 1) && steps_by(&self.outer, self.inner.range.len())) {
            return None;
        }
        let start = |side: &Side| side.layout.position(side.range.start);
        operand.moved(start(&self.outer) + start(&self.inner)).words()
    }

    /// Calls `visit` with the start of each line, and its place in a register.
    #[inline(always)]
    fn for_each_line(&self, operand: Pointer, mut visit: impl FnMut(Pointer, Range<usize>)) {
        let width = self.inner.range.len();
        for_each_run(self.outer.layout, self.outer.range.clone(), |position, stride, lines| {
            for (step, line) in (0..).zip(lines) {
                visit(operand.moved(position + step * stride), line * width..(line + 1) * width);
            }
        });
    }

    /// Walks the inner layout once for all lines, if it is made of short pieces that would be slow to walk for each.
    fn pattern(&self) -> Option<Pattern> {
        const LONG_RUN: usize = 64;
        let layout = self.inner.layout;
        let range = self.inner.range.clone();
        let (len, stride) = layout.dims().next_back().filter(|&(len, _)| len < LONG_RUN && len < range.len())?;
        if stride == 1 && len >= COPY_STEP {
            let mut runs = Vec::with_capacity(range.len() / len + 2);
            for_each_run(layout, range, |position, _, run| runs.push((position as isize, run)));
            return Some(Pattern::Runs(runs));
        }
        let mut positions = vec![0; range.len()];
        for_each_run(layout, range, |first, stride, run| {
            (0..).zip(&mut positions[run]).for_each(|(step, position)| *position = (first + step * stride) as isize);
        });
        Some(Pattern::Elements(positions))
    }

    /// # Safety
    /// As [`read`].
    pub unsafe fn read(&self, source: Pointer, target: &mut [u32]) {
        let pattern = source.words().and_then(|_| self.pattern());
        self.for_each_line(source, |line, place| {
            let target = &mut target[place];
            // SAFETY: the caller's promise.
            unsafe {
                match (&pattern, line.words()) {
                    (Some(Pattern::Runs(runs)), Some(start)) => {
                        for (position, run) in runs {
                            copy(from_raw_parts(start.offset(*position), run.len()), &mut target[run.clone()]);
                        }
                    }
                    (Some(Pattern::Elements(positions)), Some(start)) => {
                        target.iter_mut().zip(positions).for_each(|(word, &position)| *word = *start.offset(position));
                    }
                    _ => read(line, self.inner.layout, self.inner.range.start, target),
                }
            }
        });
    }

    /// # Safety
    /// As [`write`].
    pub unsafe fn write(&self, target: Pointer, source: &[u32]) {
        let pattern = target.words().and_then(|_| self.pattern());
        self.for_each_line(target, |line, place| {
            let source = &source[place];
            // SAFETY: the caller's promise.
            unsafe {
                match (&pattern, line.words()) {
                    (Some(Pattern::Runs(runs)), Some(start)) => {
                        for (position, run) in runs {
                            copy(&source[run.clone()], from_raw_parts_mut(start.offset(*position), run.len()));
                        }
                    }
                    (Some(Pattern::Elements(positions)), Some(start)) => {
                        source.iter().zip(positions).for_each(|(&word, &position)| *start.offset(position) = word);
                    }
                    _ => write(line, self.inner.layout, self.inner.range.start, source),
                }
            }
        });
    }
}

/// Where the elements of a block's line lie, from the line's start.
enum Pattern {
    Runs(Vec<(isize, Range<usize>)>),
    Elements(Vec<isize>),
}
