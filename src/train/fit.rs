//! The ways in which a fine-tuning step fits a device, in the order that they are tried. None changes its result.

use std::fmt;

/// How a step is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fit {
    /// How many examples of `length` tokens go through the model at once. More shorter ones may.
    pub micro_batch: usize,
    /// That of the longest example.
    pub length: usize,
    /// Each block's activations are worked out again in the backward pass.
    pub recompute: bool,
    /// The output layer runs on fewer positions at once.
    pub small_chunks: bool,
    /// Each block's input waits for the backward pass in the host's memory.
    pub offload: bool,
    /// So many frozen blocks stay in the host's memory. One more than `layers` takes the embedding and output layer too.
    pub streamed_layers: usize,
    /// The model's blocks.
    pub layers: usize,
}

/// The parts of a [`Fit`] that are not left to the planner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is that of Fit")]
pub struct FitChoices {
    pub micro_batch: Option<usize>,
    pub recompute: Option<bool>,
    pub offload: Option<bool>,
    pub streamed_layers: Option<usize>,
}

/// What a step of a [`Fit`] asks of a device, from a dry run of it on examples of the full length.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The first that fits, or else the smallest.
    pub fit: Fit,
    /// The memory that it was planned for, if there is a limit.
    pub limit: Option<u64>,
    /// Why it does not fit, and what would.
    pub refusal: Option<String>,
    /// The bytes on the device of the frozen weights, of what is trained and its optimiser's state, of all that a step
    /// makes at its height, and of the buffers that then wait to be reused. Their sum is the peak.
    pub parts: [(&'static str, u64); 4],
    /// The most bytes that wait in the host's memory.
    pub host_bytes: u64,
    /// This and the rest are for one step.
    pub uploaded_bytes: u64,
    /// Kernels run.
    pub dispatches: u64,
    /// The arithmetic of products.
    pub flops: u64,
    /// The part of that on tensor cores.
    pub tensor_core_flops: u64,
}

impl Plan {
    /// All that the device holds at the step's height.
    pub fn peak_bytes(&self) -> u64 {
        self.parts.iter().map(|(_, bytes)| bytes).sum()
    }
}

/// The memory by part, and the work of a step if it fits.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, bytes) in self.parts.into_iter().chain([("in all on the device", self.peak_bytes())]) {
            writeln!(f, "{:>14}  {name}", in_words(bytes))?;
        }
        write!(f, "{:>14}  on the host", in_words(self.host_bytes))?;
        if self.refusal.is_some() {
            return Ok(());
        }
        let work = self.flops as f64 / 1e12;
        let share = 100.0 * self.tensor_core_flops as f64 / self.flops.max(1) as f64;
        let dispatches = self.dispatches;
        let uploaded = in_words(self.uploaded_bytes);
        write!(
            f,
            "\na step  {dispatches} dispatches, {work:.2} TFLOP, {share:.1}% on tensor cores, {uploaded} uploaded"
        )
    }
}

pub(super) fn in_words(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mebibytes @ ..1024.0 => format!("{mebibytes:.1} MiB"),
        mebibytes => format!("{:.2} GiB", mebibytes / 1024.0),
    }
}

impl Fit {
    pub(super) fn tokens(&self) -> usize {
        self.micro_batch.saturating_mul(self.length)
    }
}

#[cfg(feature = "hub")]
impl FitChoices {
    /// The quickest that they allow.
    pub(super) fn first(&self, batch: usize, length: usize, layers: usize) -> Fit {
        let offload = self.offload.unwrap_or(false);
        let streamed_layers = self.streamed_layers.unwrap_or(0).min(layers + 1);
        // A streamed weight would otherwise stay on the device from its use until its gradient's.
        let recompute = self.recompute.unwrap_or(offload || streamed_layers > 0);
        let micro_batch = self.micro_batch.unwrap_or(batch).min(batch);
        Fit { micro_batch, length, recompute, small_chunks: false, offload, streamed_layers, layers }
    }

    /// The next smaller one, which may stream `more_layers`.
    pub(super) fn after(&self, fit: Fit, more_layers: usize) -> Option<Fit> {
        Some(match *self {
            Self { micro_batch: None, .. } if fit.micro_batch > 1 => {
                Fit { micro_batch: fit.micro_batch.div_ceil(2), ..fit }
            }
            Self { recompute: None, .. } if !fit.recompute => Fit { recompute: true, ..fit },
            _ if !fit.small_chunks => Fit { small_chunks: true, ..fit },
            Self { offload: None, .. } if fit.recompute && !fit.offload => Fit { offload: true, ..fit },
            Self { streamed_layers: None, .. } if fit.recompute && fit.streamed_layers <= fit.layers => {
                // The ends are sent for every chunk of the loss, so they wait until every block has gone.
                let most = fit.layers.max(fit.streamed_layers + 1);
                Fit { streamed_layers: (fit.streamed_layers + more_layers.max(1)).min(most), ..fit }
            }
            _ => return None,
        })
    }
}

/// The choices, in words.
impl fmt::Display for Fit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { micro_batch, length, streamed_layers, layers, .. } = *self;
        write!(f, "micro-batches of {micro_batch} × {length} tokens")?;
        for (is_on, words) in [(self.recompute, "activations recomputed"), (self.offload, "block inputs on the host")] {
            if is_on {
                write!(f, ", {words}")?;
            }
        }
        match streamed_layers {
            0 => Ok(()),
            _ if streamed_layers > layers => write!(f, ", every frozen matrix streamed from the host"),
            _ => write!(f, ", {streamed_layers} of {layers} layers streamed from the host"),
        }
    }
}
