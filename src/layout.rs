//! Where a view's elements lie in a buffer.

use smallvec::SmallVec;

pub type Shape = SmallVec<[usize; 4]>;
pub type Strides = SmallVec<[i64; 4]>;

/// Element `[i, j, …]` lies at `offset + i * strides[0] + j * strides[1] + …`.
/// A stride of 0 broadcasts, and a negative one flips.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub shape: Shape,
    pub strides: Strides,
    pub offset: i64,
}

// A training step clones tens of thousands of layouts, and `SmallVec::clone` copies element by element.
impl Clone for Layout {
    fn clone(&self) -> Self {
        Self { shape: Shape::from_slice(&self.shape), strides: Strides::from_slice(&self.strides), offset: self.offset }
    }
}

impl Layout {
    /// Row-major, with no gaps.
    pub fn contiguous(shape: &[usize]) -> Self {
        let mut strides = Strides::from_elem(0, shape.len());
        let mut step = 1_i64;
        for (stride, &size) in strides.iter_mut().zip(shape).rev() {
            *stride = step;
            step = step.saturating_mul(size.max(1) as i64);
        }
        Self { shape: Shape::from_slice(shape), strides, offset: 0 }
    }

    /// One element, repeated.
    pub fn repeated(shape: &[usize]) -> Self {
        Self { shape: Shape::from_slice(shape), strides: Strides::from_elem(0, shape.len()), offset: 0 }
    }

    pub fn from_dims(dims: impl IntoIterator<Item = (usize, i64)>, offset: i64) -> Self {
        let mut layout = Self { shape: Shape::new(), strides: Strides::new(), offset };
        for (size, stride) in dims {
            layout.shape.push(size);
            layout.strides.push(stride);
        }
        layout
    }

    /// The size and stride of each axis.
    pub fn dims(&self) -> impl DoubleEndedIterator<Item = (usize, i64)> + Clone + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    pub fn len(&self) -> usize {
        count(&self.shape)
    }

    /// Whether the elements are a row-major run with no gaps, at any offset.
    pub fn is_contiguous(&self) -> bool {
        let mut step = 1;
        self.dims().rev().filter(|&(size, _)| size != 1).all(|(size, stride)| {
            let fits = stride == step;
            step = step.saturating_mul(size as i64);
            fits
        })
    }

    /// Whether this is all of a buffer of `len` elements, in order.
    pub fn is_whole(&self, len: usize) -> bool {
        self.offset == 0 && self.len() == len && self.is_contiguous()
    }

    /// Whether this reaches every element of a buffer of `len`, perhaps permuted or broadcast.
    pub fn covers(&self, len: usize) -> bool {
        let moving = self.dims().filter(|&(size, stride)| size != 1 && stride != 0);
        // From the fastest axis up, each must begin where the last ends.
        let mut reach = 1;
        for _ in moving.clone() {
            let Some((size, _)) = moving.clone().find(|&(_, stride)| stride == reach as i64) else { return false };
            reach = size.saturating_mul(reach);
        }
        self.offset == 0 && reach == len
    }

    /// The axes from the slowest in memory to the fastest.
    pub fn axes_by_stride(&self) -> Shape {
        let mut axes: Shape = (0..self.shape.len()).collect();
        axes.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].abs()));
        axes
    }

    pub fn permute(&self, axes: &[usize]) -> Self {
        Self::from_dims(axes.iter().map(|&axis| (self.shape[axis], self.strides[axis])), self.offset)
    }

    /// `shape` must be one that this layout's shape broadcasts to.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let mut wide = Self::repeated(shape);
        for ((slot, &to), (size, stride)) in wide.strides.iter_mut().zip(shape).rev().zip(self.dims().rev()) {
            *slot = if size == to { stride } else { 0 };
        }
        wide.offset = self.offset;
        wide
    }

    /// `len` elements of one axis, from `start`, `step` apart.
    pub fn slice(&self, axis: usize, start: usize, len: usize, step: i64) -> Self {
        let mut part = self.clone();
        part.offset += start as i64 * self.strides[axis];
        part.shape[axis] = len;
        part.strides[axis] *= if len > 1 { step } else { 1 };
        part
    }

    /// Splits an axis in two. The second has size `inner`, which must divide the old size.
    pub fn split_axis(&mut self, axis: usize, inner: usize) {
        self.shape.insert(axis + 1, inner);
        self.strides.insert(axis + 1, self.strides[axis]);
        self.shape[axis] /= inner;
        self.strides[axis] *= inner as i64;
    }

    /// The same elements in the same order, in as few axes as possible.
    pub fn merged(&self) -> Self {
        let mut merged = Self { shape: Shape::new(), strides: Strides::new(), offset: self.offset };
        for (size, stride) in self.dims().filter(|&(size, _)| size != 1) {
            match (merged.shape.last_mut(), merged.strides.last_mut()) {
                (Some(outer), Some(step)) if *step == stride * size as i64 => {
                    *outer = outer.saturating_mul(size);
                    *step = stride;
                }
                _ => {
                    merged.shape.push(size);
                    merged.strides.push(stride);
                }
            }
        }
        merged
    }

    /// The same elements under another shape, if strides can express that without a copy.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let flat = Self::contiguous(shape);
        if self.is_contiguous() || self.len() == 0 {
            return Some(Self { offset: self.offset, ..flat });
        }
        self.through(&flat)
    }

    /// This layout as seen through `access`, which picks row-major positions in it and
    /// [covers](Self::covers) it. `None` if an axis of `access` straddles a gap.
    pub fn through(&self, access: &Self) -> Option<Self> {
        let own = self.merged();
        let flat = Self::contiguous(&own.shape);
        let stride_of = |(size, step): (usize, i64)| {
            if size == 1 || step == 0 {
                return Some((size, 0));
            }
            let axis = flat.strides.iter().position(|&unit| unit <= step)?;
            let unit = flat.strides[axis];
            let reach = flat.strides[axis] * own.shape[axis] as i64;
            (step % unit == 0 && reach % (step * size as i64) == 0).then(|| (size, step / unit * own.strides[axis]))
        };
        let dims = access.dims().map(stride_of).collect::<Option<SmallVec<[_; 8]>>>()?;
        Some(Self::from_dims(dims, self.offset))
    }

    /// If two indices may map to the same element, an axis to split along to remove the overlap.
    pub fn overlapping_axis(&self) -> Option<usize> {
        let mut reach = 0;
        let mut finer = None::<usize>;
        for axis in self.axes_by_stride().into_iter().rev().filter(|&axis| self.shape[axis] > 1) {
            if self.strides[axis].abs() <= reach {
                return Some(finer.filter(|&other| self.shape[other] < self.shape[axis]).unwrap_or(axis));
            }
            reach += self.strides[axis].abs() * (self.shape[axis] as i64 - 1);
            finer = Some(axis);
        }
        None
    }

    /// The position of the element with the given row-major index.
    pub fn position(&self, mut index: usize) -> i64 {
        let mut position = self.offset;
        for (size, stride) in self.dims().rev() {
            position += (index % size) as i64 * stride;
            index /= size;
        }
        position
    }

    /// The lowest and the highest position.
    pub fn bounds(&self) -> (i64, i64) {
        self.dims().fold((self.offset, self.offset), |(low, high), (size, stride)| {
            let reach = stride * (size as i64 - 1);
            (low + reach.min(0), high + reach.max(0))
        })
    }
}

/// The number of elements of a shape, saturating.
pub fn count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

/// The shape that both broadcast to, by NumPy's rules.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Shape> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Shape::from_slice(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return None;
        }
    }
    Some(shape)
}

/// The axes of `wide` along which `shape` is repeated.
pub fn broadcast_axes(shape: &[usize], wide: &[usize]) -> Shape {
    let added = wide.len() - shape.len();
    (0..wide.len()).filter(|&axis| wide[axis] != if axis < added { 1 } else { shape[axis - added] }).collect()
}

/// The permutation that undoes `axes`.
pub fn inverse(axes: &[usize]) -> Shape {
    let mut undo = Shape::from_elem(0, axes.len());
    for (place, &axis) in axes.iter().enumerate() {
        undo[axis] = place;
    }
    undo
}
