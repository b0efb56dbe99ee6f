//! The processes of a job, and what they do together.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use web_time::Instant;

use super::link::{Link, Summable};
use crate::{DType, Device, Error, Gradients, Param, Result, Tensor};

/// Gradients are all-reduced in buckets of up to this many floats, 32 MiB, unless one gradient alone is larger.
const BUCKET_LEN: usize = 8 << 20;

/// This process's handle on a job, from [`run`](super::run).
///
/// Every rank must make the same calls to [`sum`](Self::sum), [`broadcast`](Self::broadcast) and
/// [`average`](Self::average), in the same order. In a job of one they do nothing, and read nothing back.
///
/// ```
/// # use tilegrad::{Error, distributed};
/// distributed::run(|world| {
///     let mut count = [1.0];
///     world.sum(&mut count)?;
///     assert_eq!(count[0], world.size() as f64);
///     Ok::<(), Error>(())
/// })?;
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone)]
pub struct World {
    rank: usize,
    size: usize,
    local_rank: usize,
    link: Arc<Mutex<Option<Link>>>,
    traffic: Arc<Mutex<Traffic>>,
}

/// What [`World::average`] has cost this rank so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The bytes of gradients handed to MPI.
    pub bytes: u64,
    /// The number of buckets that they were sent in.
    pub buffers: u64,
    /// The time spent packing them and copying them from and to the device.
    pub copying: Duration,
    /// The time spent summing them in MPI.
    pub summing: Duration,
    /// The time spent waiting for slower ranks to finish their gradients.
    pub waiting: Duration,
}

impl World {
    /// A world of this one process, whatever launched it.
    pub fn alone() -> Self {
        Self { rank: 0, size: 1, local_rank: 0, link: Arc::default(), traffic: Arc::default() }
    }

    pub(super) fn over(link: Link) -> Self {
        let rank = link.rank();
        let size = link.size();
        let local_rank = link.local_rank();
        Self { rank, size, local_rank, link: Arc::new(Mutex::new(Some(link))), traffic: Arc::default() }
    }

    /// Waits for the other ranks to finish too.
    pub(super) fn close(&self) -> Result<()> {
        self.sum(&mut [0.0])?;
        *self.link.lock() = None;
        Ok(())
    }

    pub(super) fn abort(&self) -> ! {
        if let Some(link) = &*self.link.lock() {
            link.abort();
        }
        std::process::exit(1)
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's number among those on its machine.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The index in [`Device::adapters`] of this rank's GPU. A machine's ranks are assigned round-robin to the GPUs
    /// that have the best one's kind and backend.
    pub fn adapter_index(&self) -> Result<usize> {
        let adapters = Device::adapters()?;
        let like_best = |&index: &usize| {
            (adapters[index].kind, &adapters[index].backend) == (adapters[0].kind, &adapters[0].backend)
        };
        Ok((0..adapters.len()).filter(like_best).cycle().nth(self.local_rank).unwrap_or(0))
    }

    /// This rank's part of `0..len`. The parts differ in length by at most one, and some are empty if `len` is small.
    pub fn share(&self, len: usize) -> Range<usize> {
        let start = |rank: usize| rank * (len / self.size) + rank.min(len % self.size);
        start(self.rank)..start(self.rank + 1)
    }

    /// What averaging gradients has cost so far.
    pub fn traffic(&self) -> Traffic {
        *self.traffic.lock()
    }

    /// All-reduce: replaces each value with its sum over the ranks.
    pub fn sum(&self, values: &mut [f64]) -> Result<()> {
        self.sum_any(values)
    }

    /// Gives every rank the values that `params` have on rank 0.
    pub fn broadcast(&self, params: &[Param]) -> Result<()> {
        if self.size == 1 {
            return Ok(());
        }
        self.check_same("World::broadcast", params)?;
        for param in params {
            let own = param.value().detach();
            let mut words = own.device().block_on("World::broadcast", own.words())?;
            self.with_link(|link| link.broadcast(&mut words))?;
            param.set(&Tensor::from_words(&words, own.dtype(), own.shape(), own.device())?)?;
        }
        Ok(())
    }

    /// Replaces the gradients of `params` with their weighted mean over the ranks, the same bits on each.
    ///
    /// For a loss that is a mean, `weight` is this rank's number of examples. A rank with none passes
    /// `Gradients::default()` and 0. Clip afterwards, not before.
    pub fn average(&self, params: &[Param], gradients: &mut Gradients, weight: f64) -> Result<()> {
        const OP: &str = "World::average";
        if !(weight >= 0.0 && weight.is_finite()) {
            return Err(Error::invalid(OP, format_args!("the weight must be finite and not negative, not {weight}")));
        }
        if self.size == 1 {
            return Ok(());
        }
        let own = params.iter().filter_map(|param| gradients.get(param));
        gradients.transaction.lock().start(own)?;
        if let Some(param) = params.first() {
            param.value().device().synchronize()?;
        }

        let ready = Instant::now();
        self.check_same(OP, params)?;
        let holders = params.iter().map(|param| f64::from(gradients.get(param).is_some()));
        let mut header: Vec<f64> = holders.chain([weight]).collect();
        self.sum(&mut header)?;
        self.traffic.lock().waiting += ready.elapsed();
        let total_weight = header[params.len()];
        if total_weight == 0.0 {
            return Err(Error::invalid(OP, "every rank's weight is 0"));
        }

        // A parameter that no rank used stays without a gradient, as it would in one process.
        let used: Vec<&Param> =
            params.iter().zip(&header).filter(|(_, count)| **count > 0.0).map(|(param, _)| param).collect();
        let mut rest = &used[..];
        while !rest.is_empty() {
            let ends = rest.iter().scan(0, |end, param| {
                *end += param.shape().iter().product::<usize>();
                Some(*end)
            });
            let fitting = ends.take_while(|&end| end <= BUCKET_LEN).count();
            let (bucket, later) = rest.split_at(fitting.max(1));
            rest = later;
            self.sum_bucket(bucket, gradients, weight / total_weight)?;
        }
        Ok(())
    }

    /// Sums `fraction` of each rank's gradients, with one readback, one all-reduce and one upload.
    fn sum_bucket(&self, bucket: &[&Param], gradients: &mut Gradients, fraction: f64) -> Result<()> {
        let start = Instant::now();
        let flat = |param: &&Param| {
            // With no examples, a mean's gradient is NaN, which a weight of 0 would not cancel.
            let own = gradients.get(param).filter(|_| fraction > 0.0).cloned();
            let own = own.unwrap_or_else(|| param.value().zeros_like());
            own.cast(DType::F32)?.reshape([own.len()])
        };
        let parts = bucket.iter().map(flat).collect::<Result<Vec<_>>>()?;
        let mut values = Tensor::concat(&parts, 0)?.mul(fraction)?.to_vec::<f32>()?;
        let packed = Instant::now();
        self.sum_any(&mut values)?;
        let summing = packed.elapsed();
        let sums = Tensor::from_slice(&values, [values.len()], parts[0].device())?;
        for (param, sum) in bucket.iter().zip(sums.split(0, parts.iter().map(Tensor::len).collect::<Vec<_>>())?) {
            gradients.insert(param, &sum.reshape(param.shape())?.cast(param.value().dtype())?)?;
        }
        let traffic = &mut *self.traffic.lock();
        traffic.bytes += size_of_val(&values[..]) as u64;
        traffic.buffers += 1;
        traffic.summing += summing;
        traffic.copying += start.elapsed() - summing;
        Ok(())
    }

    /// MPI would hang, or mix up values, if the ranks' buffers differed in length.
    fn check_same(&self, op: &'static str, params: &[Param]) -> Result<()> {
        let elements: usize = params.iter().map(|param| param.shape().iter().product::<usize>()).sum();
        let own = [params.len() as f64, elements as f64];
        let mut sums = own;
        self.sum(&mut sums)?;
        if sums == own.map(|count| count * self.size as f64) {
            return Ok(());
        }
        let count = params.len();
        Err(Error::invalid(op, format_args!("this rank has {count} parameters of {elements} elements; others differ")))
    }

    fn sum_any<T: Summable + Copy>(&self, values: &mut [T]) -> Result<()> {
        if self.size == 1 { Ok(()) } else { self.with_link(|link| link.sum(values)) }
    }

    fn with_link(&self, call: impl FnOnce(&Link)) -> Result<()> {
        self.link.lock().as_ref().map(call).ok_or_else(|| Error::invalid("World", "the job has ended"))
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "World(rank {} of {})", self.rank, self.size)
    }
}

#[cfg(test)]
mod tests {
    use super::World;

    #[test]
    fn shares_cover_a_batch_once_and_evenly() {
        let shares = |len| [0, 1, 2].map(|rank| World { rank, size: 3, ..World::alone() }.share(len));
        assert_eq!(shares(8), [0..3, 3..6, 6..8]);
        assert_eq!(shares(1), [0..1, 1..1, 1..1]);
    }
}
