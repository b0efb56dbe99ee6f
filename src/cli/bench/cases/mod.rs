//! The benchmark cases.

mod kernels;
mod language;
mod large;
mod models;
pub mod packed;
mod steps;

use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::{DType, Device, Format, Tensor};
use kernels::{Matmul, Square};
use large::Large;
use steps::Model;

/// The cases that run when none is named.
pub const DEFAULT_CASES: &str = "matmul_256 matmul_512 matmul_1024 matmul_512_nt matmul_512_tn matmul_512_tt matmul_513x511x515 \
    bmm_64x128x64x128 gemv_4096 sum_rows_2048 max_rows_2048 sum_cols_2048 mul_4m softmax_2048 chain_1000 \
    mlp_step cnn_step gpt_step";

const FORMS: &str = "matmul_N, matmul_MxKxN and bmm_BxMxKxN (each may end in _nt, _tn or _tt), \
    linear_FORMAT_MxKxN and backward_FORMAT_MxKxN (such as linear_q4_k_1x4096x4096, and with xE for so many experts), gemv_N, sum_rows_N, max_rows_N, sum_cols_N, softmax_N and mul_N, which may all end in _f16; chain_N, mlp_step, cnn_step and gpt_step; \
    a size is 1 or more, and may end in k or m. These fill a GPU, and may end in _f16: gpt2_step, resnet18_step, \
    gpt2_decode, llama_step, llama_decode, attention, attention_128, attention_256, conv, cross_entropy, embedding, \
    lstm, cumsum, sort, topk, transpose, upload, readback and item";

/// The runs before the timed ones. The last one's result is checked.
const WARM_UP_RUNS: usize = 5;

#[derive(Clone, Debug)]
pub struct Case {
    pub name: String,
    workload: Workload,
}

#[derive(Clone, Copy, Debug)]
enum Workload {
    Matmul(Matmul),
    QuantisedLinear {
        format: Format,
        sizes: [usize; 3],
        experts: Option<usize>,
        dtype: DType,
        direction: packed::Direction,
    },
    Square(Square, usize, DType),
    Multiply(usize, DType),
    Chain(usize),
    Step(Model),
    Large(Large, DType),
    FullModel(fn(DType, &Device) -> Result<Setup>, DType),
}

/// What a run does, in the unit that bounds its speed.
#[derive(Clone, Copy)]
pub enum Work {
    Flops(f64),
    Bytes(f64),
}

impl FromStr for Case {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let workload = Workload::parse(name).ok_or_else(|| format!("the cases are {FORMS}"))?;
        Ok(Self { name: name.to_owned(), workload })
    }
}

impl Workload {
    fn parse(name: &str) -> Option<Self> {
        let (name, dtype) = name.strip_suffix("_f16").map_or((name, DType::F32), |rest| (rest, DType::F16));
        if let Some(large) = Large::named(name) {
            return Some(Self::Large(large, dtype));
        }
        Some(match name.split('_').collect::<Vec<_>>()[..] {
            ["gpt2", "step"] => Self::FullModel(models::gpt2_step, dtype),
            ["gpt2", "decode"] => Self::FullModel(language::gpt2_decode, dtype),
            ["llama", "step"] => Self::FullModel(language::llama_step, dtype),
            ["llama", "decode"] => Self::FullModel(language::llama_decode, dtype),
            ["resnet18", "step"] => Self::FullModel(models::resnet18_step, dtype),
            [family @ ("matmul" | "bmm"), sizes, ref suffixes @ ..] => {
                let sizes = sizes.split('x').map(size).collect::<Option<Vec<_>>>()?;
                let (batch, sizes) = match (family, &sizes[..]) {
                    ("matmul", &[n]) => (1, [n; 3]),
                    ("matmul", &[m, k, n]) => (1, [m, k, n]),
                    ("bmm", &[batch, m, k, n]) => (batch, [m, k, n]),
                    _ => return None,
                };
                let (transpose_a, transpose_b) = match suffixes {
                    [] | ["nn"] => (false, false),
                    ["nt"] => (false, true),
                    ["tn"] => (true, false),
                    ["tt"] => (true, true),
                    _ => return None,
                };
                Self::Matmul(Matmul { batch, sizes, transpose_a, transpose_b, dtype })
            }
            [kind @ ("linear" | "backward"), ref format @ .., sizes] => {
                let mut sizes = sizes.split('x').map(size).collect::<Option<Vec<_>>>()?;
                let experts = (sizes.len() == 4).then(|| sizes.remove(3));
                Self::QuantisedLinear {
                    format: format.join("_").parse().ok()?,
                    sizes: sizes.try_into().ok()?,
                    experts,
                    dtype,
                    direction: if kind == "linear" { packed::Direction::Forward } else { packed::Direction::Backward },
                }
            }
            ["gemv", n] => Self::Square(Square::Gemv, size(n)?, dtype),
            ["sum", "rows", n] => Self::Square(Square::SumRows, size(n)?, dtype),
            ["max", "rows", n] => Self::Square(Square::MaxRows, size(n)?, dtype),
            ["sum", "cols", n] => Self::Square(Square::SumColumns, size(n)?, dtype),
            ["softmax", n] => Self::Square(Square::Softmax, size(n)?, dtype),
            ["mul", n] => Self::Multiply(size(n)?, dtype),
            _ if dtype == DType::F16 => return None,
            ["chain", n] => Self::Chain(size(n)?),
            ["mlp", "step"] => Self::Step(Model::Mlp),
            ["cnn", "step"] => Self::Step(Model::Cnn),
            ["gpt", "step"] => Self::Step(Model::Gpt),
            _ => return None,
        })
    }
}

fn size(text: &str) -> Option<usize> {
    let with_unit = |(suffix, unit)| text.strip_suffix(suffix)?.parse::<usize>().ok()?.checked_mul(unit);
    [("", 1), ("k", 1 << 10), ("m", 1 << 20)].into_iter().find_map(with_unit).filter(|&size| size > 0)
}

/// Fails unless these are the elements of the right result.
type Check = Box<dyn FnOnce(&[f32]) -> Result<()>>;

/// A case with its inputs on a device.
pub struct Setup {
    record: Box<dyn FnMut() -> crate::Result<Tensor>>,
    check: Check,
    work: Option<Work>,
}

/// A case that is warm, and has given the right answer.
pub struct PreparedCase {
    record: Box<dyn FnMut() -> crate::Result<Tensor>>,
    device: Device,
    pub work: Option<Work>,
    /// The time of the first run, which plans and compiles.
    pub first_run: Duration,
}

impl Case {
    pub fn prepare(&self, device: &Device) -> Result<PreparedCase> {
        let checked = |(mut prepared, check): (PreparedCase, Check)| {
            check(&prepared.run()?.to_vec()?).context("the result is wrong")?;
            Ok(prepared)
        };
        self.warm_up(device).and_then(checked).with_context(|| format!("{} on {device}", self.name))
    }

    /// Warms up without checking the result, since a dry run has none.
    pub fn prepare_unchecked(&self, device: &Device) -> Result<PreparedCase> {
        let (prepared, _) = self.warm_up(device).with_context(|| format!("{} on {device}", self.name))?;
        Ok(prepared)
    }

    fn warm_up(&self, device: &Device) -> Result<(PreparedCase, Check)> {
        let Setup { record, check, work } = match self.workload {
            Workload::Matmul(matmul) => matmul.set_up(device),
            Workload::QuantisedLinear { format, sizes, experts, dtype, direction } => {
                packed::linear(format, sizes, experts, dtype, direction, device)
            }
            Workload::Square(op, size, dtype) => op.set_up(size, dtype, device),
            Workload::Multiply(len, dtype) => kernels::multiply(len, dtype, device),
            Workload::Chain(ops) => kernels::chain(ops, device),
            Workload::Step(model) => model.set_up(device),
            Workload::Large(large, dtype) => large.set_up(dtype, device),
            Workload::FullModel(set_up, dtype) => set_up(dtype, device),
        }?;
        let mut prepared = PreparedCase { record, device: device.clone(), work, first_run: Duration::ZERO };
        device.synchronize()?;
        let start = Instant::now();
        drop(prepared.run()?);
        prepared.first_run = start.elapsed();
        // The first run is above, and the last is the one that is checked.
        for _ in 2..WARM_UP_RUNS {
            drop(prepared.run()?);
        }
        Ok((prepared, check))
    }
}

impl PreparedCase {
    /// What is timed: it records the ops, runs them and waits for the device. It reads nothing back.
    pub fn run(&mut self) -> crate::Result<Tensor> {
        let result = (self.record)()?;
        result.eval()?;
        self.device.synchronize()?;
        Ok(result)
    }
}

/// Values spread evenly over [-1, 1), from MurmurHash3's finaliser.
pub fn noise(seed: u32, shape: &[usize]) -> Result<Vec<f32>> {
    let len =
        shape.iter().try_fold(1_usize, |len, &size| len.checked_mul(size)).and_then(|len| i32::try_from(len).ok());
    let len = len.with_context(|| format!("shape {shape:?} is past the limit of {} elements", i32::MAX))?;
    let element = |index: u32| {
        let mix = |bits: u32, shift: u32, factor| (bits ^ (bits >> shift)).wrapping_mul(factor);
        let bits = index.wrapping_add(seed.wrapping_mul(0x9e37_79b9));
        let bits = mix(bits, 16, 0x85eb_ca6b);
        let bits = mix(bits, 13, 0xc2b2_ae35);
        let bits = mix(bits, 16, 1);
        (bits >> 8) as f32 / (1 << 23) as f32 - 1.0
    };
    Ok((0..len as u32).map(element).collect())
}

fn compare(got: impl IntoIterator<Item = impl Into<f64>>, want: &[f64], tolerance: f64) -> Result<()> {
    let got: Vec<f64> = got.into_iter().map(Into::into).collect();
    ensure!(got.len() == want.len(), "there are {} values, not {}", got.len(), want.len());
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        ensure!((got - want).abs() <= tolerance, "value {index} is {got}, not {want}");
    }
    Ok(())
}
