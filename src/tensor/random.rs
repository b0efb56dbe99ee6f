//! Random draws. Element `i` is a hash of `i` and of a key taken from the device when the draw is recorded.

use std::cell::RefCell;
use std::f64::consts::TAU;
use std::ops::Range;

use super::call::op;
use super::{Int, Tensor};
use crate::error::ensure;
use crate::kernel::Binary;
use crate::{DType, Device, Result};

/// How many distinct values a uniform draw can take.
pub const UNIFORM_LEVELS: i32 = 1 << 24;

/// The RNG keys of a function that gradient checkpointing may run twice.
struct Keys {
    drawn: Vec<u64>,
    /// In the second run, how many have been reused so far.
    replayed: Option<usize>,
}

thread_local! {
    static KEYS: RefCell<Vec<Keys>> = const { RefCell::new(Vec::new()) };
}

/// Runs `body` and returns the RNG keys that it drew. Given those keys as `replay`, it makes the same draws again.
pub fn with_keys<R>(replay: Option<&[u64]>, body: impl FnOnce() -> R) -> (R, Vec<u64>) {
    struct PopOnDrop;
    impl Drop for PopOnDrop {
        fn drop(&mut self) {
            KEYS.with_borrow_mut(Vec::pop);
        }
    }
    let keys = Keys { drawn: replay.unwrap_or_default().to_vec(), replayed: replay.map(|_| 0) };
    KEYS.with_borrow_mut(|scopes| scopes.push(keys));
    let _guard = PopOnDrop;
    let result = body();
    (result, KEYS.with_borrow(|scopes| scopes.last().map(|keys| keys.drawn.clone()).unwrap_or_default()))
}

/// The key of the next draw.
pub fn next_key(device: &Device) -> u64 {
    KEYS.with_borrow_mut(|scopes| {
        let replaying = scopes.iter().rposition(|keys| keys.replayed.is_some());
        let replayed = replaying.and_then(|depth| {
            let Keys { drawn, replayed } = &mut scopes[depth];
            let next = (*replayed)?;
            *replayed = Some(next + 1);
            drawn.get(next).copied()
        });
        let key = replayed.unwrap_or_else(|| device.next_random_key());
        // Every scope inside the one that is replaying records the key.
        let first_recording = replaying.map_or(0, |depth| depth + 1);
        for keys in &mut scopes[first_recording..] {
            keys.drawn.push(key);
        }
        key
    })
}

impl Tensor {
    /// Uniform f32 values in [0, 1). They follow [`Device::set_seed`], and are the same bits on every device.
    #[track_caller]
    pub fn rand(shape: impl AsRef<[usize]>, device: &Device) -> Result<Self> {
        op("rand", &[], || Self::hashed_indices(shape.as_ref(), next_key(device), device)?.into_uniform())
    }

    /// Uniform f32 values from `low` to `high`.
    #[track_caller]
    pub fn uniform(shape: impl AsRef<[usize]>, low: f64, high: f64, device: &Device) -> Result<Self> {
        op("uniform", &[], || {
            ensure!(low <= high && (high - low).is_finite(), "{low} to {high} is not a range");
            Self::rand(shape, device)?.mul(high - low)?.add(low)
        })
    }

    /// Standard normal f32 values.
    #[track_caller]
    pub fn randn(shape: impl AsRef<[usize]>, device: &Device) -> Result<Self> {
        op("randn", &[], || {
            // The Box-Muller transform.
            let radius = Self::rand(&shape, device)?.neg()?.log1p()?.mul(-2.0)?.sqrt()?;
            radius.mul(Self::rand(&shape, device)?.sub(0.5)?.mul(TAU)?.cos())
        })
    }

    /// i32 values from `range`, which holds at most 2²⁴ of them, each as likely as another to within 1%.
    #[track_caller]
    pub fn randint(shape: impl AsRef<[usize]>, range: Range<impl Int>, device: &Device) -> Result<Self> {
        op("randint", &[], || {
            let start = range.start.get();
            let end = range.end.get();
            let count = end.saturating_sub(start);
            ensure!(
                (1..=UNIFORM_LEVELS as isize).contains(&count),
                "{start}..{end} must hold from 1 to {UNIFORM_LEVELS} values"
            );
            ensure!(i32::try_from(start).and(i32::try_from(end - 1)).is_ok(), "{start}..{end} does not fit in an i32");
            let bits = Self::hashed_indices(shape.as_ref(), next_key(device), device)?;
            bits.masked_by(i32::MAX)?.remainder(count as i32)?.add(start as i32)
        })
    }

    /// An index along `axis`, drawn with the probabilities that [`softmax`](Self::softmax) makes of these logits.
    #[doc(alias = "multinomial")]
    #[track_caller]
    pub fn categorical(&self, axis: isize) -> Result<Self> {
        op("categorical", &[self], || self.gumbel_max(&Self::rand(self.shape(), self.device())?, axis))
    }

    /// [`categorical`](Self::categorical) along the last axis of `[rows, classes]`, where each row has a random number
    /// generator of its own. It draws what it would alone, on a device with its [`random_state`](Device::random_state).
    #[track_caller]
    pub fn categorical_by_row(&self, random_states: &[[u64; 2]]) -> Result<Self> {
        op("categorical_by_row", &[self], || {
            let [rows, classes] = self.dims()?;
            ensure!(random_states.len() == rows, "there are {} random states for {rows} rows", random_states.len());
            let halves_of = |&state: &[u64; 2]| [0, 32].map(|shift| (Device::random_key(state) >> shift) as i32);
            let keys =
                Self::from_slice(&Vec::from_iter(random_states.iter().flat_map(halves_of)), [rows, 2], self.device())?;
            let places = Self::iota(&[classes], self.device())?.broadcast_to(self.shape())?;
            let bits = places.hashed_with(&keys.chunk(1)?)?;
            self.gumbel_max(&bits.into_uniform()?, 1)
        })
    }

    /// The Gumbel-max trick. A draw of 0 is moved up, so that no logit loses to one that is masked.
    fn gumbel_max(&self, uniform: &Self, axis: isize) -> Result<Self> {
        let uniform = uniform.maximum(0.5 / f64::from(UNIFORM_LEVELS))?;
        self.detach().sub(uniform.log()?.neg()?.log())?.argmax(axis)
    }

    /// Booleans, each true with the given probability.
    #[track_caller]
    pub fn bernoulli(shape: impl AsRef<[usize]>, probability: f64, device: &Device) -> Result<Self> {
        op("bernoulli", &[], || {
            ensure!((0.0..=1.0).contains(&probability), "probability {probability} is not between 0 and 1");
            Self::rand(shape, device)?.lt(probability)
        })
    }

    /// [`rand`](Self::rand), with this tensor's shape, float type and device.
    #[track_caller]
    pub fn rand_like(&self) -> Result<Self> {
        let draws = Self::rand(self.shape(), self.device())?;
        if self.dtype() != DType::F16 {
            return Ok(draws);
        }
        // Rounding to the nearest f16 would turn the largest draws into 1.
        draws.minimum(1.0 - half::f16::EPSILON.to_f64() / 2.0)?.cast(DType::F16)
    }

    /// [`randn`](Self::randn), with this tensor's shape, float type and device.
    #[track_caller]
    pub fn randn_like(&self) -> Result<Self> {
        Self::randn(self.shape(), self.device())?.cast(self.dtype().or_float())
    }

    fn masked_by(&self, mask: i32) -> Result<Self> {
        self.binary(Binary::BitAnd, &Self::constant(mask.into(), DType::I32, &[], self.device()))
    }

    /// From random bits to f32 values in [0, 1).
    fn into_uniform(self) -> Result<Self> {
        self.masked_by(UNIFORM_LEVELS - 1)?.mul(1.0 / f64::from(UNIFORM_LEVELS))
    }

    fn hashed_with(&self, [low, high]: &[Self; 2]) -> Result<Self> {
        self.binary(Binary::Hash, low)?.binary(Binary::Hash, high)
    }

    /// 32 random bits for each element.
    pub(crate) fn hashed_indices(shape: &[usize], key: u64, device: &Device) -> Result<Self> {
        let word = |bits: i32| Self::constant(bits.into(), DType::I32, &[], device);
        Self::iota(shape, device)?.hashed_with(&[word(key as i32), word((key >> 32) as i32)])
    }
}

impl Tensor {
    /// Dropout: zeroes each element with this probability, and scales up the rest to keep the mean.
    pub(crate) fn dropped_out(&self, probability: f64) -> Result<Self> {
        let kept = 1.0 - probability;
        let scale = if kept == 0.0 { 0.0 } else { kept.recip() };
        Self::bernoulli(self.shape(), kept, self.device())?.where_cond(self * scale, 0)
    }
}
