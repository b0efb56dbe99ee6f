//! Flash attention: one launch forward, two backward, and a third for a bias's gradient. No score is ever stored.
//! [`Blocks`] is the composed form, which the kernels are checked against.

mod blocks;
pub(super) mod operands;
mod options;
mod passes;
pub mod problem;
mod proof;
mod tiles;
mod tree;

pub use blocks::Blocks;
pub use options::AttentionOptions;
pub use tree::TokenTree;

use super::{hardware, passes_self_test};
use crate::layout::{Layout, count};
use crate::{DType, Result, Tensor};
use operands::{AttentionPass, DK, DQ, DV, DY, Operands, RESULT, in_pieces, unpadded};
use passes::{Output, Passes};
use problem::{Attended, Problem, Sizes};
use tiles::Tile;

pub const MAX_WIDTH: usize = 256;

/// A forward pass that the kernels made, and what their backward passes need of it.
pub struct FlashAttention {
    passes: Passes,
    /// `[batch, heads, queries, 2]`: each query's maximum score, and the log of its softmax denominator.
    statistics: Tensor,
}

impl FlashAttention {
    /// `None` where the composed form is faster, or a launch does not fit.
    pub fn forward(problem: &Problem) -> Result<Option<(Self, Attended)>> {
        let sizes = problem.sizes();
        let device = problem.queries.device();
        let dtype = problem.queries.dtype();
        let width = sizes.width.max(sizes.out);
        let Some(hardware) = hardware(device) else { return Ok(None) };
        if !hardware.policy.layer_families || width > MAX_WIDTH || problem.is_empty() || problem.softcap.is_some() {
            return Ok(None);
        }
        let mut cores = hardware.tensor_cores.filter(|_| dtype == DType::F16);
        for pass in [AttentionPass::Forward, AttentionPass::QueryGradient, AttentionPass::KeyValueGradient] {
            if cores.is_some() && Tile::new(pass, sizes, hardware, cores)?.is_none() {
                cores = None;
            }
        }
        let variant = || format!("attention of widths {} and {}", sizes.width, sizes.out);
        if cores.is_some()
            && !passes_self_test(variant(), None, device, |device| proof::gives_known_answer(sizes, device))?
        {
            cores = None;
        }
        let operands = Operands::new(problem, if cores.is_some() { 8 } else { 4 })?;
        let layout = operands.result_layout();
        let bias_shape = problem.bias.as_ref().map(Tensor::dims).transpose()?;
        let passes = Passes { operands, cores, sizes, bias_shape };

        let shape = [sizes.batch, sizes.heads, sizes.queries, 2];
        let outputs =
            [Output::new("output", layout.len(), dtype, 4), Output::new("statistics", count(&shape), DType::F32, 2)];
        let written = passes.run(AttentionPass::Forward, outputs, |launcher, _| RESULT.place(launcher, &layout))?;
        let Some([result, statistics]) = written.as_deref() else { return Ok(None) };
        let result = unpadded(result, &layout, sizes.out)?;
        let mut statistics = statistics.reshaped(&shape)?;
        let attended = Attended { result, row_max: statistics.narrow(3, 0, 1), log_total: statistics.narrow(3, 1, 1) };
        let attended = attended.with_sinks(problem.sinks.as_ref())?;
        if problem.sinks.is_some() {
            statistics = Tensor::concat(&[attended.row_max.clone(), attended.log_total.clone()], 3)?.whole()?;
        }
        Ok(Some((Self { passes, statistics }, attended)))
    }

    /// The gradients of the queries, keys and values, and with `wants_bias`, of a bias that varies by key. `None` if a
    /// launch does not fit.
    pub fn backward(&self, result: &Tensor, dy: &Tensor, wants_bias: bool) -> Result<Option<Vec<Tensor>>> {
        let Self { passes, statistics } = self;
        let Sizes { batch, heads, queries, width, out, .. } = passes.sizes;
        let piece = passes.operands.piece;
        let result = in_pieces(result, piece)?;
        let dy = in_pieces(&dy.cast(result.dtype())?, piece)?;
        let layouts = passes.operands.gradient_layouts();
        let [dq_layout, dk_layout, dv_layout] = &layouts;
        let qkv_gradients = || Output::new("output", layouts.iter().map(Layout::len).sum(), dy.dtype(), 4);

        let outputs = [qkv_gradients(), Output::new("summaries", batch * heads * queries * 4, DType::I32, 4)];
        let peaks = passes.cores.map(|_| Output::new("peaks", batch * heads * queries, DType::F32, 1));
        let written =
            passes.run(AttentionPass::QueryGradient, outputs.into_iter().chain(peaks), |launcher, piece| {
                launcher.read("statistics", statistics, 2);
                DY.read(launcher, &dy, piece);
                RESULT.read(launcher, &result, piece);
                DQ.place(launcher, dq_layout);
            })?;
        let Some([with_dq, summaries, peaks @ ..]) = written.as_deref() else { return Ok(None) };
        let written = passes.run(
            AttentionPass::KeyValueGradient,
            [qkv_gradients().after(with_dq.clone())],
            |launcher, piece| {
                launcher.read("summaries", summaries, 4);
                if let [peaks] = peaks {
                    launcher.read("peaks", peaks, 1);
                }
                DY.read(launcher, &dy, piece);
                DK.place(launcher, dk_layout);
                DV.place(launcher, dv_layout);
            },
        )?;
        let Some([gradients]) = written.as_deref() else { return Ok(None) };

        let views = layouts.iter().zip([width, width, out]).map(|(layout, width)| unpadded(gradients, layout, width));
        let mut gradients = views.collect::<Result<Vec<_>>>()?;
        if let Some(shape) = passes.bias_shape.filter(|_| wants_bias) {
            let Some(gradient) = self.bias_gradient(shape, &dy, summaries)? else { return Ok(None) };
            gradients.push(gradient);
        }
        Ok(Some(gradients))
    }

    fn bias_gradient(&self, shape: [usize; 4], dy: &Tensor, summaries: &Tensor) -> Result<Option<Tensor>> {
        let plain = Passes { operands: self.passes.operands.clone(), cores: None, ..self.passes };
        let [sequences, heads, queries, _] = shape;
        let output = Output::new("dbias", count(&shape), DType::F32, 1);
        let written = plain.run(AttentionPass::BiasGradient, [output], |launcher, piece| {
            launcher.read("summaries", summaries, 4);
            DY.read(launcher, dy, piece);
            launcher.word("bias_sequences", sequences).word("bias_heads", heads).word("bias_queries", queries);
        })?;
        written.map(|written| written[0].reshaped(&shape)).transpose()
    }
}
