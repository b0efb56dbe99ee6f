//! Single ops at sizes that fill a card. Their inputs are drawn on the device, so a dry run holds none of them.

use anyhow::Result;

use super::{Setup, Work, compare};
use crate::nn::{Lstm, Module};
use crate::{AttentionOptions, ConvOptions, DType, Device, Tensor, eval};

pub const VOCABULARY: usize = 50_257;

#[derive(Clone, Copy, Debug)]
pub enum Large {
    /// The shape of the queries, and the heads of the keys.
    Attention([usize; 4], usize),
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
            "attention" => Self::Attention([8, 12, 1024, 64], 12),
            "attention_128" => Self::Attention([1, 32, 2048, 128], 8),
            "attention_256" => Self::Attention([1, 8, 2048, 256], 8),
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
        let slack = if dtype == DType::F16 { 1e-2 } else { 1e-4 };
        match self {
            Self::Attention(asking @ [batch, _, time, width], key_heads) => {
                let held = [batch, key_heads, time, width];
                let inputs = vec![draw(&asking)?, draw(&held)?, draw(&held)?];
                let attend = |x: &[Tensor]| x[0].attention(&x[1], &x[2], AttentionOptions::new().causal(true));
                both_ways(inputs, 3, Box::new(attend), Box::new(attend), slack)
            }
            Self::Conv => {
                let convolve = |x: &[Tensor]| x[0].conv2d(&x[1], ConvOptions::new().padding(1));
                let inputs = vec![draw(&[64, 128, 28, 28])?, draw(&[128, 128, 3, 3])?];
                both_ways(inputs, 1, Box::new(convolve), Box::new(convolve), slack)
            }
            Self::CrossEntropy => {
                const ROWS: usize = 8192;
                let loss = |x: &[Tensor]| x[0].cross_entropy(&x[1]);
                let inputs = vec![draw(&[ROWS, VOCABULARY])?, labels(&[ROWS], VOCABULARY, device)?];
                both_ways(inputs, 2, Box::new(loss), Box::new(move |x| loss(x)? / ROWS as f64), slack)
            }
            Self::Lstm => {
                let lstm = Lstm::new(256, 512, device)?;
                let twin = Lstm::new(256, 512, &Device::cpu())?;
                twin.load_state_dict(&lstm.state_dict())?;
                let run = |lstm: Lstm| Box::new(move |x: &[Tensor]| Ok(lstm.run(&x[0], None, None)?.0));
                both_ways(vec![draw(&[64, 128, 256])?], 1, run(lstm), run(twin), slack)
            }
            Self::Embedding => embedding(draw(&[VOCABULARY, 768])?, draw(&[32_768, 768])?, slack),
            Self::Cumsum => {
                let running = |mut x: Vec<f64>| {
                    (1..x.len()).for_each(|at| x[at] += x[at - 1]);
                    x
                };
                one_way(draw(&[1 << 24])?, |x| x.cumsum(0), running, slack)
            }
            Self::Sort => one_way(draw(&[1 << 17])?, |x| with_places(x.sort(0)?), |x| sorted(&x), 0.0),
            Self::TopK => {
                let largest =
                    |x: Vec<f64>| x.chunks(VOCABULARY).flat_map(|row| sorted(row).into_iter().rev().take(40)).collect();
                one_way(draw(&[64, VOCABULARY])?, |x| with_places(x.topk(1, 40)?), largest, 0.0)
            }
            Self::Transpose => {
                const SIDE: usize = 8192;
                let sums = |x: Vec<f64>| (0..x.len()).map(|at| x[at] + x[at % SIDE * SIDE + at / SIDE]).collect();
                one_way(draw(&[SIDE, SIDE])?, |x| x.t()? + x, sums, slack)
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
                one_way(draw(&[1 << 26])?, last_read, |x| vec![x[x.len() - 1]], 0.0)
            }
            Self::Item => {
                let total = |x: &Tensor| Tensor::new(x.sum(..)?.item::<f32>()?, &Device::cpu());
                one_way(draw(&[16])?, total, |x| vec![x.iter().sum()], slack)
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

fn with_places((values, places): (Tensor, Tensor)) -> crate::Result<Tensor> {
    eval([&values, &places]).map(|()| values)
}

/// `slack` is a share of the largest wanted value.
fn compare_within(got: &[f32], want: &[f64], slack: f64) -> Result<()> {
    compare(got.iter().copied(), want, slack * want.iter().fold(0.0, |most: f64, x| most.max(x.abs())))
}

fn one_way(
    x: Tensor,
    op: fn(&Tensor) -> crate::Result<Tensor>,
    plainly: fn(Vec<f64>) -> Vec<f64>,
    slack: f64,
) -> Result<Setup> {
    let input = x.clone();
    let check = move |got: &[f32]| compare_within(got, &plainly(as_f64(&input)?), slack);
    Ok(Setup { record: Box::new(move || op(&x)), check: Box::new(check), work: None })
}

/// The gradient by each float input of the result's product with `seed`. It gives the first.
fn gradient(inputs: &[Tensor], function: &Function, seed: &Tensor) -> crate::Result<Tensor> {
    let tracked = |x: &Tensor| if x.dtype().is_float() { x.with_grad() } else { Ok(x.clone()) };
    let inputs = inputs.iter().map(tracked).collect::<crate::Result<Vec<_>>>()?;
    let floats: Vec<&Tensor> = inputs.iter().filter(|x| x.requires_grad()).collect();
    let loss = function(&inputs)?.mul(seed)?.sum(..)?;
    let gradients = crate::no_grad(|| loss.grad(&floats))?;
    eval(gradients.iter().chain([&loss]))?;
    Ok(gradients[0].clone())
}

/// Forward and backward. The first `batched` inputs hold examples, and the first example's gradient is checked against
/// `alone`, on the CPU in f32.
fn both_ways(inputs: Vec<Tensor>, batched: usize, function: Function, alone: Function, slack: f64) -> Result<Setup> {
    let result = function(&inputs)?;
    let seed = normal(result.shape(), result.dtype(), result.device())?;
    let all = inputs.clone();
    let all_seeds = seed.clone();
    let check = move |got: &[f32]| {
        let cpu = Device::cpu();
        let first = |x: &Tensor, is_batched: bool| {
            let part = if is_batched { x.slice(0, ..1)? } else { x.clone() }.to_device(&cpu)?;
            if part.dtype().is_float() { part.cast(DType::F32) } else { Ok(part) }
        };
        let parts = all.iter().enumerate().map(|(place, x)| first(x, place < batched));
        let parts = parts.collect::<crate::Result<Vec<_>>>()?;
        compare_within(got, &as_f64(&gradient(&parts, &alone, &first(&all_seeds, all_seeds.rank() > 0)?)?)?, slack)
    };
    let record = move || gradient(&inputs, &function, &seed)?.select(0, 0);
    Ok(Setup { record: Box::new(record), check: Box::new(check), work: None })
}

fn embedding(table: Tensor, seed: Tensor, slack: f64) -> Result<Setup> {
    let tokens = labels(&[seed.size(0)?], VOCABULARY, table.device())?;
    let places = tokens.clone();
    let first_column = seed.select(1, 0)?;
    let check = move |got: &[f32]| {
        let mut sums = vec![0.0; VOCABULARY];
        places.to_vec::<i32>()?.into_iter().zip(as_f64(&first_column)?).for_each(|(at, x)| sums[at as usize] += x);
        compare_within(got, &sums, slack)
    };
    let (inputs, look_up): (_, Function) = ([table, tokens], Box::new(|x| x[0].take(0, &x[1])));
    let record = move || gradient(&inputs, &look_up, &seed)?.select(1, 0);
    Ok(Setup { record: Box::new(record), check: Box::new(check), work: None })
}
