//! Attention for decoding: a few queries against a long KV cache, with no gradient. It reads only the keys that the
//! queries see. A long cache is split between workgroups and merged afterwards, as in flash-decoding.

use parking_lot::Mutex;

use super::attention::MAX_WIDTH;
use super::attention::operands::{AttentionPass, Operands, RESULT, unpadded};
use super::attention::problem::{FEW_QUERIES, Problem, Sizes};
use super::{HandWritten, Host, Launcher, hardware};
use crate::cpu::threads::in_parallel;
use crate::gpu::Hardware;
use crate::kernel::math::{exp, hash};
use crate::layout::Layout;
use crate::tensor::random::UNIFORM_LEVELS;
use crate::{DType, Result, Tensor};

static DECODE: HandWritten = HandWritten {
    name: "decode",
    shader: concat!(
        include_str!("../../../shaders/decode.wgsl"),
        "\n",
        include_str!("../../../shaders/attention.wgsl")
    ),
    // Lengths come from data, but only ever shorten a loop.
    is_tiled: true,
    on_cpu: Some(on_cpu),
};
static MERGE: HandWritten = HandWritten {
    name: "decode_merge",
    shader: include_str!("../../../shaders/decode_merge.wgsl"),
    is_tiled: true,
    on_cpu: None,
};

/// Up to this many keys, splitting the KV cache saves less time than the merge's dispatch costs.
const SHORT_CACHE: usize = 1024;
/// The fewest keys in a split.
const MIN_SPLIT_KEYS: usize = 256;
const MERGE_THREADS: usize = 64;
/// Fewer multiplications than this are not worth another thread.
const MIN_SHARED_WORK: usize = 1 << 15;

/// `None` if this is not a decoding step, or the launch does not fit.
pub fn attend(problem: &Problem) -> Result<Option<Tensor>> {
    let sizes = problem.sizes();
    let device = problem.queries.device();
    let dtype = problem.queries.dtype();
    let Sizes { batch, kv_heads, queries, keys, width, out, .. } = sizes;
    let is_decoding = queries <= FEW_QUERIES && (problem.filled.is_some() || keys >= FEW_QUERIES * queries);
    if !is_decoding || width.max(out) > MAX_WIDTH || problem.is_empty() || problem.softcap.is_some() {
        return Ok(None);
    }
    let hardware = hardware(device);
    let operands = Operands::new(problem, if hardware.is_some() { 4 } else { 1 })?;
    let layout = operands.result_layout();
    let mut launcher = Launcher::new(&DECODE, device);
    operands.describe(&mut launcher, AttentionPass::Forward, operands.piece);
    RESULT.place(&mut launcher, &layout);
    launcher.matmul_flops(2.0 * (width + out) as f64 * problem.scores(), false);

    let groups = batch * kv_heads * (sizes.group() * queries).div_ceil(4);
    let sinks = problem.sinks.as_ref().map(|sinks| sinks.whole()?.in_buffer()).transpose()?;
    let mut splits = 1;
    let mut merges = false;
    if let Some(hardware) = hardware {
        let width = width.max(out).next_power_of_two().max(16);
        let threads = threads(hardware, width);
        let reach = problem.window.map_or(keys, |window| keys.min(window + queries));
        if reach > SHORT_CACHE {
            splits =
                reach.div_ceil(MIN_SPLIT_KEYS).min((hardware.policy.busy_invocations / 2).div_ceil(groups * threads));
        }
        if threads < width / 4 || reach.div_ceil(splits * threads) * width + threads > hardware.can.loop_steps {
            return Ok(None);
        }
        // The merge adds the sinks.
        merges = splits > 1 || sinks.is_some();
        launcher.set("WIDTH", width).set("THREADS", threads).set("SPLITS", merges).word("shares", splits);
    } else if let Some(sinks) = &sinks {
        launcher.read("sinks", sinks, 1);
    }
    let stored = if merges { DType::F32 } else { dtype };
    let rows = layout.len() / layout.shape[3];
    launcher.write("output", &[layout.len() * splits], stored, operands.piece)?;
    if merges {
        launcher.write("statistics", &[rows * splits * 2], DType::F32, 2)?;
    }
    let mut written = launcher.run(groups * splits)?;
    if let Some([partial, statistics]) = written.as_deref() {
        let mut launcher = Launcher::new(&MERGE, device);
        launcher.read("partial", partial, 4).read("statistics", statistics, 2);
        launcher.write("output", &[layout.len()], dtype, 4)?;
        launcher.word("rows", rows).word("quads", layout.shape[3] / 4).word("shares", splits);
        launcher.set("THREADS", MERGE_THREADS).set("HAS_SINKS", sinks.is_some());
        if let Some(sinks) = &sinks {
            let rows_per_head = (layout.strides[1] as usize / layout.shape[3]).max(1);
            launcher.word("heads", sizes.heads).word("rows_per_head", rows_per_head).read("sinks", sinks, 1);
        }
        written = launcher.run((layout.len() / 4).div_ceil(MERGE_THREADS))?;
    }
    written.map(|written| unpadded(&written[0], &layout, out)).transpose()
}

/// Each invocation takes five quads of workgroup memory, beside the queries.
fn threads(Hardware { can, policy, .. }: &Hardware, width: usize) -> usize {
    let room = (can.workgroup_bytes.saturating_sub(16 * width) / 80).max(1);
    can.threads.min(1 << room.ilog2()).min(policy.team_threads)
}

/// An input with four axes, of which those of size 1 broadcast.
#[derive(Clone, Copy)]
struct Input<'a> {
    words: &'a [u32],
    layout: &'a Layout,
}

impl<'a> Input<'a> {
    fn start(self, at: [usize; 4]) -> usize {
        let step = |((size, stride), index): ((usize, i64), usize)| if size == 1 { 0 } else { stride * index as i64 };
        (self.layout.offset + self.layout.dims().zip(at).map(step).sum::<i64>()) as usize
    }

    fn get(self, at: [usize; 4]) -> u32 {
        self.words[self.start(at)]
    }

    /// The rows of a head, by their position.
    fn rows(self, batch: usize, head: usize) -> impl Fn(usize) -> &'a [f32] {
        let first = self.start([batch, head, 0, 0]) as i64;
        let stride = self.layout.strides[2];
        let width = self.layout.shape[3];
        move |row| bytemuck::cast_slice(&self.words[(first + stride * row as i64) as usize..][..width])
    }
}

fn on_cpu(mut host: Host) {
    let output = host.outputs.remove(0);
    let input_at = |index: usize| {
        let (words, layout) = &host.inputs[index];
        Input { words, layout }
    };
    let input = |name: &str| host.interface.bindings.iter().position(|binding| binding.name == name).map(input_at);
    let [queries, keys, values] = [0, 1, 2].map(input_at);
    let [mask, bias, lengths, sinks] = ["mask", "bias", "lengths", "sinks"].map(input);
    let [heads, group, query_len, out, filled] =
        ["heads", "group", "queries", "out", "filled"].map(|x| host.word(x) as usize);
    let [lead, window, seed_low, seed_high, threshold] =
        ["lead", "window", "seed_low", "seed_high", "threshold"].map(|name| host.word(name) as i32);
    let [scale, gain] = ["scale", "gain"].map(|name| f32::from_bits(host.word(name)));

    let rows: Vec<_> = output.chunks_mut(out).map(Mutex::new).collect();
    // Heads that share their keys are neighbours, so that they find them in the CPU's cache.
    in_parallel(rows.len(), 1, MIN_SHARED_WORK / (out * filled.max(1)), |part| {
        let mut seen: Vec<(usize, f32)> = Vec::new();
        for row in part {
            let batch = row / heads / query_len;
            let query = row / heads % query_len;
            let head = row % heads;
            let length = lengths.map_or(i32::MAX, |lengths| lengths.get([batch, 0, 0, 0]) as i32);
            let end = query as i32 + lead + 1;
            let range = (end - window).max(0) as usize..end.min(length).clamp(0, filled as i32) as usize;
            let seed = hash(hash(((batch * heads + head) * query_len + query) as i32, seed_low), seed_high);
            let query_row = queries.rows(batch, head)(query);
            let mut sums = rows[row].lock();
            let key_row = keys.rows(batch, head / group);
            let value_row = values.rows(batch, head / group);
            let sums: &mut [f32] = bytemuck::cast_slice_mut(&mut sums);
            pulp::Arch::new().dispatch(
                #[inline(always)]
                || {
                    seen.clear();
                    for key in range {
                        let added = bias.map_or(0.0, |bias| f32::from_bits(bias.get([batch, head, query, key])));
                        if added != f32::NEG_INFINITY
                            && mask.is_none_or(|mask| mask.get([batch, head, query, key]) != 0)
                        {
                            seen.push((key, dot(query_row, key_row(key)) * scale + added));
                        }
                    }
                    let sink = sinks.map_or(f32::NEG_INFINITY, |sinks| f32::from_bits(sinks.get([0, head, 0, 0])));
                    let row_max = seen.iter().fold(sink.max(f32::MIN), |row_max, &(_, score)| row_max.max(score));
                    seen.iter_mut().for_each(|(_, score)| *score = exp(*score - row_max));
                    let factor = gain / (seen.iter().map(|&(_, weight)| weight).sum::<f32>() + exp(sink - row_max));
                    sums.fill(0.0);
                    let survives_dropout =
                        |key: usize| threshold == 0 || hash(key as i32, seed) & (UNIFORM_LEVELS - 1) >= threshold;
                    for &(key, weight) in seen.iter().filter(|&&(key, _)| survives_dropout(key)) {
                        sums.iter_mut().zip(value_row(key)).for_each(|(sum, x)| *sum += weight * factor * x);
                    }
                },
            );
        }
    });
}

/// A dot product in eight partial sums, which the compiler can keep in one vector register.
#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a_runs, a_rest) = a.as_chunks::<8>();
    let (b_runs, b_rest) = b.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for (a, b) in a_runs.iter().zip(b_runs) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    let [s0, s1, s2, s3]: [f32; 4] = std::array::from_fn(|lane| sums[lane] + sums[lane + 4]);
    (s0 + s2) + (s1 + s3) + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}
