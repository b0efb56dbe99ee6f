//! A plain f64 array with loops for ops: the independent answer that tensors are compared with.

use tilegrad::{Device, Tensor};

#[derive(Clone, Debug)]
pub struct Array {
    pub shape: Vec<usize>,
    pub data: Vec<f64>,
}

/// Every index of `shape`, in row-major order.
pub fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |mut place: usize| {
        let mut index = vec![0; shape.len()];
        for (at, size) in index.iter_mut().zip(shape).rev() {
            *at = place % size;
            place /= size;
        }
        index
    })
}

/// The shape that both broadcast to.
pub fn broadcast(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let size = |shape: &[usize], from_end| shape.iter().rev().nth(from_end).copied().unwrap_or(1);
    let common = |from_end| match (size(a, from_end), size(b, from_end)) {
        (1, size) | (size, 1) => Some(size),
        (first, second) => (first == second).then_some(first),
    };
    (0..a.len().max(b.len())).rev().map(common).collect()
}

/// `list` with `value` at `axis`.
pub fn with(list: &[usize], axis: usize, value: usize) -> Vec<usize> {
    let mut list = list.to_vec();
    list[axis] = value;
    list
}

impl Array {
    pub fn from_fn(shape: &[usize], element: impl Fn(&[usize]) -> f64) -> Self {
        Self { shape: shape.to_vec(), data: indices(shape).map(|index| element(&index)).collect() }
    }

    /// Uniform in [-1, 1), and exact in f32.
    pub fn random(seed: u64, shape: &[usize]) -> Self {
        let draw = |place: u64| {
            let mix = |bits: u64, factor: u64| (bits ^ (bits >> 31)).wrapping_mul(factor);
            let bits = (seed << 32 | place).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            (mix(mix(bits, 0xbf58_476d_1ce4_e5b9), 0x94d0_49bb_1331_11eb) >> 40) as f64 / f64::from(1 << 23) - 1.0
        };
        Self { shape: shape.to_vec(), data: (0..shape.iter().product::<usize>() as u64).map(draw).collect() }
    }

    pub fn read(tensor: &Tensor) -> Self {
        let data = tensor.to_vec::<f32>().unwrap().into_iter().map(f64::from).collect();
        Self { shape: tensor.shape().to_vec(), data }
    }

    pub fn on(&self, device: &Device) -> Tensor {
        Tensor::from_slice(&self.data.iter().map(|&x| x as f32).collect::<Vec<_>>(), &self.shape, device).unwrap()
    }

    /// The flat place of an index of any shape that this one broadcasts to.
    pub fn place(&self, index: &[usize]) -> usize {
        let own = &index[index.len() - self.shape.len()..];
        own.iter().zip(&self.shape).fold(0, |place, (at, size)| place * size + at % size)
    }

    pub fn at(&self, index: &[usize]) -> f64 {
        self.data[self.place(index)]
    }

    pub fn map(&self, function: impl Fn(f64) -> f64) -> Self {
        Self { shape: self.shape.clone(), data: self.data.iter().copied().map(function).collect() }
    }

    pub fn zip(&self, other: &Self, function: impl Fn(f64, f64) -> f64) -> Self {
        let shape = broadcast(&self.shape, &other.shape).unwrap();
        Self::from_fn(&shape, |index| function(self.at(index), other.at(index)))
    }

    /// Combines the elements along `axis`, which stays with size 1.
    pub fn fold(&self, axis: usize, start: f64, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self::from_fn(&with(&self.shape, axis, 1), |index| {
            (0..self.shape[axis]).map(|at| self.at(&with(index, axis, at))).fold(start, &combine)
        })
    }

    pub fn sum(&self, axis: usize) -> Self {
        self.fold(axis, 0.0, |sum, x| sum + x)
    }

    pub fn softmax(&self, axis: usize) -> Self {
        let weights = self.map(f64::exp);
        weights.zip(&weights.sum(axis), |weight, sum| weight / sum)
    }

    /// Undoes broadcasting from `shape`, by adding.
    pub fn sum_to(&self, shape: &[usize]) -> Self {
        let mut sums = Self::from_fn(shape, |_| 0.0);
        for (index, value) in indices(&self.shape).zip(&self.data) {
            let place = sums.place(&index);
            sums.data[place] += value;
        }
        sums
    }

    pub fn transpose(&self, first: usize, second: usize) -> Self {
        let swapped = |list: &[usize]| with(&with(list, first, list[second]), second, list[first]);
        Self::from_fn(&swapped(&self.shape), |index| self.at(&swapped(index)))
    }

    pub fn t(&self) -> Self {
        self.transpose(self.shape.len() - 2, self.shape.len() - 1)
    }

    /// The slices at `places` along `axis`.
    pub fn take(&self, axis: usize, places: &[usize]) -> Self {
        Self::from_fn(&with(&self.shape, axis, places.len()), |index| self.at(&with(index, axis, places[index[axis]])))
    }

    pub fn matmul(&self, other: &Self) -> Self {
        let ([batch_a @ .., rows, inner], [batch_b @ .., _, columns]) = (&self.shape[..], &other.shape[..]) else {
            panic!("matmul needs matrices")
        };
        let shape = [broadcast(batch_a, batch_b).unwrap(), vec![*rows, *columns]].concat();
        let last = shape.len() - 1;
        Self::from_fn(&shape, |index| {
            if *inner == 0 {
                return 0.0;
            }
            let row = self.place(&with(index, last, 0));
            let column = other.place(&with(index, last - 1, 0));
            (0..*inner).map(|k| self.data[row + k] * other.data[column + k * columns]).sum()
        })
    }

    /// Why `got` is not this array to within `tolerance` times the largest element, or times 1 if that is more.
    pub fn mismatch(&self, got: &Self, tolerance: f64) -> Option<String> {
        if got.shape != self.shape {
            return Some(format!("got shape {:?}, want {:?}", got.shape, self.shape));
        }
        let allowed = tolerance * self.data.iter().filter(|x| x.is_finite()).fold(1.0, |most, x| x.abs().max(most));
        let agree =
            |got: f64, want: f64| got == want || (got - want).abs() <= allowed || (got.is_nan() && want.is_nan());
        let place = (0..self.data.len()).find(|&place| !agree(got.data[place], self.data[place]))?;
        Some(format!("element {place} of {:?}: got {}, want {}", self.shape, got.data[place], self.data[place]))
    }

    #[track_caller]
    pub fn assert_matches(&self, tensor: &Tensor, tolerance: f64, what: impl std::fmt::Display) {
        if let Some(why) = self.mismatch(&Self::read(tensor), tolerance) {
            panic!("{what} on {}: {why}", tensor.device());
        }
    }
}
