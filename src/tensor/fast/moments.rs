//! Batch normalisation's statistics and gradients, in two dispatches each. The fuser applies the statistics, together
//! with whatever activation and residual follow.

use super::{HandWritten, Launcher, Pass, hardware};
use crate::layout::{Shape, inverse};
use crate::{DType, Result, Tensor};

static MOMENTS: HandWritten = HandWritten {
    name: "batch norm",
    shader: include_str!("../../../shaders/moments.wgsl"),
    is_tiled: false,
    on_cpu: None,
};

/// The channels that a workgroup takes of each position, where they lie side by side.
const BLOCK: usize = 64;

/// A batch's statistics, and what the gradient kernels need of the forward pass.
pub struct Moments {
    partition: Partition,
    /// The input, with its axes in the order of memory.
    x: Tensor,
    /// Four rows: the mean, the reciprocal standard deviation, and the running mean and variance before this batch.
    statistics: Tensor,
}

/// The running mean, variance and count of batches.
pub type Running = [Tensor; 3];

/// The two dispatches of a pass.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Sums each part of the positions.
    SumParts,
    /// Combines the parts' sums into the results.
    Combine,
}

/// How workgroups share out `[outer, channels, inner]`.
struct Partition {
    /// The input's axes, from the slowest in memory.
    order: Shape,
    channels: usize,
    inner: usize,
    positions: usize,
    threads: usize,
    pack: usize,
    lanes: usize,
    part_len: usize,
}

impl Partition {
    fn of(x: &Tensor) -> Option<Self> {
        let hardware = hardware(x.device()).filter(|hardware| hardware.policy.layer_families && !x.is_empty())?;
        let threads = hardware.can.threads;
        let channels = x.shape()[1];
        let channels_last: Shape = [0].into_iter().chain(2..x.rank()).chain([1]).collect();
        let (order, inner) = match x.layout().permute(&channels_last).is_contiguous() {
            true => (channels_last, 1),
            false => ((0..x.rank()).collect(), x.shape()[2..].iter().product()),
        };
        let pack = if inner == 1 && channels.is_multiple_of(4) { 4 } else { 1 };
        let lanes = if inner == 1 { (channels.min(BLOCK) / pack).next_power_of_two().min(threads) } else { 1 };
        let positions = x.len() / channels;
        let walkers = threads / lanes;
        let blocks = (channels / pack).div_ceil(lanes);
        // Each workgroup of the gradient reads every part's sums, so parts are kept few beside their length.
        let filling = (2 * hardware.policy.busy_invocations / threads).div_ceil(blocks);
        let parts = filling.min((positions / 4).isqrt()).min(positions / walkers).max(1);
        let part_len = positions.div_ceil(parts);
        if part_len.div_ceil(walkers) > hardware.can.loop_steps {
            return None;
        }
        Some(Self { order, channels, inner, positions, threads, pack, lanes, part_len })
    }

    /// `tensor`, which has the input's shape, laid out as the kernel walks it.
    fn arranged(&self, tensor: &Tensor) -> Result<Tensor> {
        let tensor = tensor.detach().permuted(&self.order);
        let fits = tensor.layout().is_contiguous() && tensor.layout().offset % self.pack as i64 == 0;
        if fits { tensor.in_buffer() } else { tensor.copy() }
    }

    fn parts(&self) -> usize {
        self.positions.div_ceil(self.part_len)
    }

    /// The workgroups of one part.
    fn blocks(&self) -> usize {
        (self.channels / self.pack).div_ceil(self.lanes)
    }

    fn launcher(&self, x: &Tensor, pass: Pass, stage: Stage) -> Launcher {
        let mut launcher = Launcher::new(&MOMENTS, x.device());
        launcher.set("THREADS", self.threads).set("PACK", self.pack).set("INTERLEAVED", self.inner == 1);
        launcher.set("Item", if self.pack == 4 { "vec4<f32>" } else { "f32" });
        launcher.set("BACKWARD", pass == Pass::Backward).set("SECOND", stage == Stage::Combine);
        launcher.word("items", self.channels / self.pack).word("inner", self.inner).word("lanes", self.lanes);
        launcher.word("positions", self.positions).word("part_len", self.part_len);
        launcher
    }

    /// Runs a first dispatch, and gives each part's sums.
    fn sum_parts(&self, mut launcher: Launcher) -> Result<Option<Tensor>> {
        launcher.write("parts", &[self.parts(), 2, self.channels], DType::F32, self.pack)?;
        Ok(launcher.run(self.parts() * self.blocks())?.and_then(|mut outputs| outputs.pop()))
    }
}

impl Moments {
    /// Computes the statistics of `x`, `[batch, channels, …]`, and the running statistics before and after it.
    pub fn measure(x: &Tensor, running: &Running, epsilon: f64, momentum: f64) -> Result<Option<(Self, [Running; 2])>> {
        let usual = running.each_ref().map(Tensor::dtype) == [DType::F32, DType::F32, DType::I32];
        let Some(partition) = Partition::of(x).filter(|_| usual) else { return Ok(None) };
        let x = partition.arranged(x)?;
        let pack = partition.pack;
        let mut first = partition.launcher(&x, Pass::Forward, Stage::SumParts);
        first.read("x", &x, pack);
        let Some(parts) = partition.sum_parts(first)? else { return Ok(None) };

        let [running_mean, running_variance, running_batches] = running;
        let mut second = partition.launcher(&x, Pass::Forward, Stage::Combine);
        second.float("epsilon", epsilon).float("momentum", momentum).float("memory", 1.0 - momentum);
        second.read("parts", &parts, pack).write("statistics", &[4, partition.channels], DType::F32, pack)?;
        second.write("earlier_batches", &[], DType::I32, 1)?.overwrite("running_mean", running_mean, pack)?;
        second.overwrite("running_variance", running_variance, pack)?.overwrite("batches", running_batches, 1)?;
        let Some(Ok([statistics, earlier_batches, mean, variance, batches])) =
            second.run(partition.blocks())?.map(<[Tensor; 5]>::try_from)
        else {
            return Ok(None);
        };
        let before = [statistics.select(0, 2)?, statistics.select(0, 3)?, earlier_batches];
        Ok(Some((Self { partition, x, statistics }, [before, [mean, variance, batches]])))
    }

    /// Each channel's mean, and the reciprocal of its standard deviation.
    pub fn mean_and_scale(&self) -> Result<[Tensor; 2]> {
        Ok([self.statistics.select(0, 0)?, self.statistics.select(0, 1)?])
    }

    /// The gradients of the input, the weight and the bias.
    pub fn gradients(&self, dy: &Tensor, weight: &Tensor) -> Result<Option<[Tensor; 3]>> {
        let Self { partition, x, statistics } = self;
        let pack = self.partition.pack;
        let dy = partition.arranged(dy)?;
        let launcher = |stage: Stage| {
            let mut launcher = partition.launcher(x, Pass::Backward, stage);
            launcher.read("x", x, pack).read("dy", &dy, pack).read("statistics", statistics, pack);
            launcher
        };
        let Some(parts) = partition.sum_parts(launcher(Stage::SumParts))? else { return Ok(None) };

        let mut second = launcher(Stage::Combine);
        second.read("parts", &parts, pack).read("weight", &weight.cast(DType::F32)?.whole()?, pack);
        second.write("by_x", x.shape(), x.dtype(), pack)?.write(
            "by_weight",
            &[partition.channels],
            DType::F32,
            pack,
        )?;
        second.write("by_bias", &[partition.channels], DType::F32, pack)?;
        let outputs = second.run(partition.parts() * partition.blocks())?;
        Ok(outputs
            .map(|outputs| [outputs[0].permuted(&inverse(&partition.order)), outputs[1].clone(), outputs[2].clone()]))
    }
}
