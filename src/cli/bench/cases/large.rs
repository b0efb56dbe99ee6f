//! Single ops at sizes that fill a GPU. Their inputs are drawn on the device, so a dry run holds none of them.

use anyhow::Result;

use super::{Setup, Work, compare};
use crate::nn::{Lstm, Module};
use crate::{AttentionOptions, ConvOptions, DType, Device, Tensor, eval};

pub const VOCABULARY: usize = 50_257;

#[derive(Clone, Copy, Debug)]
pub enum Large {
    Attention { query_shape: [usize; 4], kv_heads: usize },
    Conv,
    CrossEntropy,
    Embedding,
    Lstm,
    Cumsum,
    Sort,
    TopK,
    Transpose,
    Upload,
    Readback,
    Item,
}

type Function = Box<dyn Fn(&[Tensor]) -> crate::Result<Tensor>>;

impl Large {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "attention" => Self::Attention { query_shape: [8, 12, 1024, 64], kv_heads: 12 },
            "attention_128" => Self::Attention { query_shape: [1, 32, 2048, 128], kv_heads: 8 },
            "attention_256" => Self::Attention { query_shape: [1, 8, 2048, 256], kv_heads: 8 },
            "conv" => Self::Conv,
            "cross_entropy" => Self::CrossEntropy,
            "embedding" => Self::Embedding,
            "lstm" => Self::Lstm,
            "cumsum" => Self::Cumsum,
            "sort" => Self::Sort,
            "topk" => Self::TopK,
            "transpose" => Self::Transpose,
            "upload" => Self::Upload,
            "readback" => Self::Readback,
            "item" => Self::Item,
            _ => return None,
        })
    }

    pub(super) fn set_up(self, dtype: DType, device: &Device) -> Result<Setup> {
        let draw = |shape: &[usize]| normal(shape, dtype, device);
        let tolerance = if dtype == DType::F16 { 1e-2 } else { 1e-4 };
        match self {
            Self::Attention { query_shape, kv_heads } => {
                let [batch, _, length, head_dim] = query_shape;
                let kv_shape = [batch, kv_heads, length, head_dim];
                let inputs = vec![draw(&query_shape)?, draw(&kv_shape)?, draw(&kv_shape)?];
                let attend = |x: &[Tensor]| x[0].attention(&x[1], &x[2], AttentionOptions::new().causal(true));
                forward_backward(inputs, 3, Box::new(attend), Box::new(attend), tolerance)
            }
            Self::Conv => {
                let convolve = |x: &[Tensor]| x[0].conv2d(&x[1], ConvOptions::new().padding(1));
                let inputs = vec![draw(&[64, 128, 28, 28])?, draw(&[128, 128, 3, 3])?];
                forward_backward(inputs, 1, Box::new(convolve), Box::new(convolve), tolerance)
            }
            Self::CrossEntropy => {
                const ROWS: usize = 8192;
                let loss = |x: &[Tensor]| x[0].cross_entropy(&x[1]);
                let inputs = vec![draw(&[ROWS, VOCABULARY])?, labels(&[ROWS], VOCABULARY, device)?];
                forward_backward(inputs, 2, Box::new(loss), Box::new(move |x| loss(x)? / ROWS as f64), tolerance)
            }
            Self::Lstm => {
                let lstm = Lstm::new(256, 512, device)?;
                let cpu_lstm = Lstm::new(256, 512, &Device::cpu())?;
                cpu_lstm.load_state_dict(&lstm.state_dict())?;
                let run =
                    |lstm: Lstm| Box::new(move |x: &[Tensor]| lstm.run(&x[0], None, None).map(|(outputs, _)| outputs));
                forward_backward(vec![draw(&[64, 128, 256])?], 1, run(lstm), run(cpu_lstm), tolerance)
            }
            Self::Embedding => embedding(draw(&[VOCABULARY, 768])?, draw(&[32_768, 768])?, tolerance),
            Self::Cumsum => {
                let running_sums = |mut x: Vec<f64>| {
                    for at in 1..x.len() {
                        x[at] += x[at - 1];
                    }
                    x
                };
                forward_only(draw(&[1 << 24])?, |x| x.cumsum(0), running_sums, tolerance)
            }
            Self::Sort => forward_only(draw(&[1 << 17])?, |x| eval_with_indices(x.sort(0)?), |x| sorted(&x), 0.0),
            Self::TopK => {
                let largest =
                    |x: Vec<f64>| x.chunks(VOCABULARY).flat_map(|row| sorted(row).into_iter().rev().take(40)).collect();
                forward_only(draw(&[64, VOCABULARY])?, |x| eval_with_indices(x.topk(1, 40)?), largest, 0.0)
            }
            Self::Transpose => {
                const SIDE: usize = 8192;
                let sums = |x: Vec<f64>| (0..x.len()).map(|at| x[at] + x[at % SIDE * SIDE + at / SIDE]).collect();
                forward_only(draw(&[SIDE, SIDE])?, |x| x.t()? + x, sums, tolerance)
            }
            Self::Upload => {
                let values = vec![1.0_f32; 1 << 26];
                let device = device.clone();
                let record = move || Tensor::from_slice(&values, [values.len()], &device)?.slice(0, -4..);
                let check = |got: &[f32]| compare(got.iter().copied(), &[1.0; 4], 0.0);
                Ok(Setup {
                    record: Box::new(record),
                    check: Box::new(check),
                    work: Some(Work::Bytes(4.0 * f64::from(1 << 26))),
                })
            }
            Self::Readback => {
                let last_read = |x: &Tensor| Tensor::new(x.to_vec::<f32>()?[x.len() - 1], &Device::cpu());
                forward_only(draw(&[1 << 26])?, last_read, |x| vec![x[x.len() - 1]], 0.0)
            }
            Self::Item => {
                let total = |x: &Tensor| Tensor::new(x.sum(..)?.item::<f32>()?, &Device::cpu());
                forward_only(draw(&[16])?, total, |x| vec![x.iter().sum()], tolerance)
            }
        }
    }
}

pub fn normal(shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    let drawn = Tensor::randn(shape, device)?.cast(dtype)?;
    drawn.eval()?;
    Ok(drawn)
}

/// Uploaded, as a data set's would be, so that their range is checked on the host.
pub fn labels(shape: &[usize], classes: usize, device: &Device) -> Result<Tensor> {
    let spread = |x: f32| (f64::from(x + 1.0) / 2.0 * classes as f64) as i32;
    let values: Vec<i32> = super::noise(shape.len() as u32, shape)?.into_iter().map(spread).collect();
    Ok(Tensor::from_slice(&values, shape, device)?)
}

fn as_f64(x: &Tensor) -> Result<Vec<f64>> {
    Ok(x.to_vec::<f32>()?.into_iter().map(f64::from).collect())
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

fn eval_with_indices((values, indices): (Tensor, Tensor)) -> crate::Result<Tensor> {
    eval([&values, &indices]).map(|()| values)
}

/// `tolerance` is a share of the largest wanted value.
fn compare_within(got: &[f32], want: &[f64], tolerance: f64) -> Result<()> {
    let largest = want.iter().fold(0.0, |largest: f64, x| largest.max(x.abs()));
    compare(got.iter().copied(), want, tolerance * largest)
}

fn forward_only(
    x: Tensor,
    op: fn(&Tensor) -> crate::Result<Tensor>,
    reference: fn(Vec<f64>) -> Vec<f64>,
    tolerance: f64,
) -> Result<Setup> {
    let input = x.clone();
    let check = move |got: &[f32]| compare_within(got, &reference(as_f64(&input)?), tolerance);
    Ok(Setup { record: Box::new(move || op(&x)), check: Box::new(check), work: None })
}

/// Computes the gradient of every float input, given the output's gradient `dy`, and returns the first input's.
fn gradient(inputs: &[Tensor], function: &Function, dy: &Tensor) -> crate::Result<Tensor> {
    let tracked = |x: &Tensor| if x.dtype().is_float() { x.with_grad() } else { Ok(x.clone()) };
    let inputs = inputs.iter().map(tracked).collect::<crate::Result<Vec<_>>>()?;
    let floats: Vec<&Tensor> = inputs.iter().filter(|x| x.requires_grad()).collect();
    let loss = function(&inputs)?.mul(dy)?.sum(..)?;
    let gradients = crate::no_grad(|| loss.grad(&floats))?;
    eval(gradients.iter().chain([&loss]))?;
    Ok(gradients[0].clone())
}

/// Forward and backward. The first `batched` inputs hold examples, and the first example's gradient is checked against
/// `reference`, on the CPU in f32.
fn forward_backward(
    inputs: Vec<Tensor>,
    batched: usize,
    function: Function,
    reference: Function,
    tolerance: f64,
) -> Result<Setup> {
    let result = function(&inputs)?;
    let dy = normal(result.shape(), result.dtype(), result.device())?;
    let whole_inputs = inputs.clone();
    let whole_dy = dy.clone();
    let check = move |got: &[f32]| {
        let cpu = Device::cpu();
        let first_example = |x: &Tensor, is_batched: bool| {
            let part = if is_batched { x.slice(0, ..1)? } else { x.clone() }.to_device(&cpu)?;
            if part.dtype().is_float() { part.cast(DType::F32) } else { Ok(part) }
        };
        let parts = whole_inputs.iter().enumerate().map(|(index, x)| first_example(x, index < batched));
        let parts = parts.collect::<crate::Result<Vec<_>>>()?;
        let dy = first_example(&whole_dy, whole_dy.rank() > 0)?;
        let want = as_f64(&gradient(&parts, &reference, &dy)?)?;
        compare_within(got, &want, tolerance)
    };
    let record = move || gradient(&inputs, &function, &dy)?.select(0, 0);
    Ok(Setup { record: Box::new(record), check: Box::new(check), work: None })
}

fn embedding(table: Tensor, dy: Tensor, tolerance: f64) -> Result<Setup> {
    let tokens = labels(&[dy.size(0)?], VOCABULARY, table.device())?;
    let indices = tokens.clone();
    let first_column = dy.select(1, 0)?;
    let check = move |got: &[f32]| {
        let mut sums = vec![0.0; VOCABULARY];
        for (row, x) in indices.to_vec::<i32>()?.into_iter().zip(as_f64(&first_column)?) {
            sums[row as usize] += x;
        }
        compare_within(got, &sums, tolerance)
    };
    let inputs = [table, tokens];
    let look_up: Function = Box::new(|x| x[0].take(0, &x[1]));
    let record = move || gradient(&inputs, &look_up, &dy)?.select(1, 0);
    Ok(Setup { record: Box::new(record), check: Box::new(check), work: None })
}
