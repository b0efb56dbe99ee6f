//! Arithmetic on regions: layouts over a tensor's row-major elements.

use crate::layout::{Layout, Strides};

/// A `region` of the elements of `view`, as a layout over the tensor that `view` is a view of.
/// `None` if it would wrap around from one of the view's axes into another.
pub fn within(region: &Layout, view: &Layout) -> Option<Layout> {
    if region.len() == 0 {
        return None;
    }
    let view = view.merged();
    let units = Layout::contiguous(&view.shape).strides;
    // The lowest and the highest index that the region reaches along each of the view's axes.
    let mut lowest: Strides =
        units.iter().zip(&view.shape).map(|(unit, &size)| region.offset / unit % size as i64).collect();
    let mut highest = lowest.clone();
    let mut strides = Strides::new();
    for (size, stride) in region.dims() {
        if size == 1 || stride == 0 {
            strides.push(0);
            continue;
        }
        let axis = units.iter().position(|&unit| unit <= stride.abs()).filter(|&axis| stride % units[axis] == 0)?;
        let step = stride / units[axis];
        let end = if step < 0 { &mut lowest[axis] } else { &mut highest[axis] };
        *end += step * (size as i64 - 1);
        strides.push(step * view.strides[axis]);
    }
    if lowest.iter().any(|&index| index < 0) || highest.iter().zip(&view.shape).any(|(&at, &size)| at >= size as i64) {
        return None;
    }
    Some(Layout { shape: region.shape.clone(), strides, offset: view.position(region.offset as usize) })
}

/// Whether the regions are slices along one axis that hold each of `len` elements exactly once.
pub fn tile<'a>(regions: impl Iterator<Item = &'a Layout>, len: usize) -> bool {
    let Some(mut slices) = regions.map(|region| Slice::of(region, len)).collect::<Option<Vec<_>>>() else {
        return false;
    };
    slices.sort_unstable_by_key(|slice| slice.start);
    let (Some(first), Some(last)) = (slices.first(), slices.last()) else { return false };
    let abut = |pair: &[Slice]| pair[0].end == pair[1].start && pair[0].period == pair[1].period;
    first.start == 0 && last.end == last.period && slices.windows(2).all(abut)
}

/// The elements from `start` to `end` of every `period`.
struct Slice {
    start: i64,
    end: i64,
    period: i64,
}

impl Slice {
    fn of(region: &Layout, len: usize) -> Option<Self> {
        if region.len() == 0 {
            return None;
        }
        let (start, _) = region.bounds();
        let sorted = region.permute(&region.axes_by_stride());
        let sorted = Layout::from_dims(sorted.dims().map(|(size, stride)| (size, stride.abs())), start).merged();
        let (repeats, period, run) = match (&sorted.shape[..], &sorted.strides[..]) {
            ([], []) => (1, len as i64, 1),
            (&[run], [1]) => (1, len as i64, run),
            (&[repeats], &[period]) => (repeats, period, 1),
            (&[repeats, run], &[period, 1]) => (repeats, period, run),
            _ => return None,
        };
        (repeats as i64 * period == len as i64).then_some(Self { start, end: start + run as i64, period })
    }
}
