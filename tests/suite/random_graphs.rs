//! Random programs with views and shared values. Each device, fused and unfused, must give the values of f64 loops,
//! and gradients that match those loops' finite differences. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` search further.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};
use tilegrad::{Device, DeviceOptions, KeepDims, Result, Tensor, Tiling};

use crate::array::{Array, broadcast, with};
use crate::devices::{open, tiled};

const TOLERANCE: f64 = 2e-4;
const MAX_LEN: usize = 20_000;

type Unary = (fn(&Tensor) -> Result<Tensor>, fn(f64) -> f64);
const UNARY: [Unary; 6] = [
    (Tensor::tanh, f64::tanh),
    (Tensor::sin, f64::sin),
    (Tensor::neg, |x| -x),
    (|x| x.sub(0.123)?.relu(), |x| (x - 0.123).max(0.0)),
    (Tensor::sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
    (|x| x.mul(0.5)?.add(0.25), |x| x * 0.5 + 0.25),
];

type Binary = (fn(&Tensor, &Tensor) -> Result<Tensor>, fn(f64, f64) -> f64);
const BINARY: [Binary; 5] = [
    (|a, b| a + b, |a, b| a + b),
    (|a, b| a - b, |a, b| a - b),
    (|a, b| a * b, |a, b| a * b),
    (|a, b| a / b.square()?.add(1), |a, b| a / (b * b + 1.0)),
    (|a, b| a.gt(0.123)?.where_cond(a, b), |a, b| if a > 0.123 { a } else { b }),
];

/// An op on one earlier value. Its numbers are an axis, a place in a table of ops, or a second value.
#[derive(Clone, Debug)]
enum Op {
    Unary(usize),
    Binary {
        op: usize,
        other: usize,
    },
    Matmul {
        other: usize,
        transposed: bool,
    },
    Concat {
        axis: usize,
        other: usize,
    },
    /// Writes the first slice of a value of the same shape at `start`.
    Update {
        axis: usize,
        other: usize,
        start: usize,
    },
    Mean(usize),
    Max(usize),
    Softmax(usize),
    Cumsum(usize),
    Transpose(usize, usize),
    Flip(usize),
    Slice {
        axis: usize,
        start: usize,
        step: usize,
    },
    Take {
        axis: usize,
        places: Vec<usize>,
    },
    Pad(usize),
    Broadcast(usize),
    Reshape(Vec<usize>),
    Eval,
}

impl Op {
    /// The op that the dice give, if it fits `x`.
    fn choose([kind, pick, number]: [usize; 3], x: &[usize], values: &[Array]) -> Option<Self> {
        let rank = x.len();
        let axis = pick % x.len();
        let partner = |fits: &dyn Fn(&[usize]) -> bool| {
            let fitting: Vec<usize> = (0..values.len()).filter(|&other| fits(&values[other].shape)).collect();
            fitting.get(number % fitting.len().max(1)).copied()
        };
        Some(match kind % 24 {
            0..=2 => Self::Unary(pick % UNARY.len()),
            3..=7 => Self::Binary { op: pick % BINARY.len(), other: partner(&|y| broadcast(x, y).is_some())? },
            8 | 9 => {
                let transposed = pick % 2 == 1;
                let fits = |y: &[usize]| {
                    let (Some(a), Some(b)) = (rank.checked_sub(2), y.len().checked_sub(2)) else { return false };
                    x[a + 1] == y[b + usize::from(transposed)] && broadcast(&x[..a], &y[..b]).is_some()
                };
                Self::Matmul { other: partner(&fits)?, transposed }
            }
            10 => Self::Concat { axis, other: partner(&|y| y.len() == rank && with(y, axis, x[axis]) == x)? },
            11 => Self::Update { axis, other: partner(&|y| y == x)?, start: number % x[axis] },
            12 => Self::Mean(axis),
            13 => Self::Max(axis),
            14 => Self::Softmax(axis),
            15 => Self::Cumsum(axis),
            16 => Self::Transpose(axis, number % rank),
            17 => Self::Flip(axis),
            18 => Self::Slice { axis, start: number % x[axis].min(3), step: 1 + number / 3 % 2 },
            19 => Self::Take { axis, places: (0..4).map(|at| (number >> at) % x[axis]).collect() },
            20 => Self::Pad(1 + number % 3),
            21 if rank < 4 => Self::Broadcast(2 + number % 2),
            22 if number % 2 == 0 => Self::Reshape(x.iter().rev().copied().collect()),
            22 => Self::Reshape(vec![x[..axis].iter().product(), x[axis..].iter().product()]),
            _ => Self::Eval,
        })
    }

    fn by_loops(&self, x: &Array, values: &[Array]) -> Array {
        let size = |axis: usize| x.shape[axis];
        let last = x.shape.len() - 1;
        match *self {
            Self::Unary(op) => x.map(UNARY[op].1),
            Self::Binary { op, other } => x.zip(&values[other], BINARY[op].1),
            Self::Matmul { other, transposed } => {
                let other = if transposed { values[other].t() } else { values[other].clone() };
                x.matmul(&other).map(|sum| sum / (size(last) as f64).sqrt())
            }
            Self::Concat { axis, other } => {
                Array::from_fn(&with(&x.shape, axis, size(axis) + values[other].shape[axis]), |at| {
                    at[axis].checked_sub(size(axis)).map_or(x.at(at), |past| values[other].at(&with(at, axis, past)))
                })
            }
            Self::Update { axis, other, start } => Array::from_fn(&x.shape, |at| {
                if at[axis] == start { values[other].at(&with(at, axis, 0)) } else { x.at(at) }
            }),
            Self::Mean(axis) => x.sum(axis).map(|sum| sum / size(axis) as f64),
            Self::Max(axis) => x.fold(axis, f64::NEG_INFINITY, f64::max),
            Self::Softmax(axis) => x.softmax(axis),
            Self::Cumsum(axis) => Array::from_fn(&x.shape, |at| {
                (0..=at[axis]).map(|earlier| x.at(&with(at, axis, earlier))).sum::<f64>() / size(axis) as f64
            }),
            Self::Transpose(first, second) => x.transpose(first, second),
            Self::Flip(axis) => x.take(axis, &(0..size(axis)).rev().collect::<Vec<_>>()),
            Self::Slice { axis, start, step } => x.take(axis, &(start..size(axis)).step_by(step).collect::<Vec<_>>()),
            Self::Take { axis, ref places } => x.take(axis, places),
            Self::Pad(before) => Array::from_fn(&with(&x.shape, last, size(last) + before), |at| {
                at[last].checked_sub(before).map_or(-0.7, |inside| x.at(&with(at, last, inside)))
            }),
            Self::Broadcast(times) => Array::from_fn(&[&[times], &x.shape[..]].concat(), |at| x.at(at)),
            Self::Reshape(ref shape) => Array { shape: shape.clone(), data: x.data.clone() },
            Self::Eval => x.clone(),
        }
    }

    fn by_tensors(&self, x: &Tensor, values: &[Tensor]) -> Result<Tensor> {
        match *self {
            Self::Unary(op) => UNARY[op].0(x),
            Self::Binary { op, other } => BINARY[op].0(x, &values[other]),
            Self::Matmul { other, transposed } => {
                x.matmul_transposed(&values[other], false, transposed)? / (x.size(-1)? as f64).sqrt()
            }
            Self::Concat { axis, other } => Tensor::concat(&[x, &values[other]], axis as isize),
            Self::Update { axis, other, start } => {
                x.slice_update(axis as isize, start, &values[other].slice(axis as isize, ..1)?)
            }
            Self::Mean(axis) => x.mean(KeepDims(axis)),
            // Copies of one value tie, and only a shared gradient is then the true slope.
            Self::Max(axis) => x.amax(KeepDims(axis)),
            Self::Softmax(axis) => x.softmax(axis as isize),
            Self::Cumsum(axis) => x.cumsum(axis as isize)? / x.shape()[axis] as f64,
            Self::Transpose(first, second) => x.transpose(first as isize, second as isize),
            Self::Flip(axis) => x.flip(axis),
            Self::Slice { axis, start, step } => x.slice_step(axis as isize, start.., step),
            Self::Take { axis, ref places } => {
                x.take(axis as isize, &Tensor::new(places.iter().map(|&at| at as i32).collect::<Vec<_>>(), x.device())?)
            }
            Self::Pad(before) => x.pad(&[[before, 0]], -0.7),
            Self::Broadcast(times) => x.broadcast_to([&[times], x.shape()].concat()),
            Self::Reshape(ref shape) => x.reshape(shape),
            Self::Eval => x.eval().map(|()| x.clone()),
        }
    }
}

#[derive(Debug)]
struct Program {
    shapes: Vec<Vec<usize>>,
    /// Each op, with the value that it works on.
    steps: Vec<(usize, Op)>,
    /// The values that are read. All others lose their handles first, so that they can be fused or overwritten.
    outputs: [usize; 2],
}

fn programs() -> impl Strategy<Value = Program> {
    let size = || prop::sample::select(vec![1_usize, 2, 3, 4, 5, 8, 12, 17, 32]);
    let dice = prop::collection::vec((0..8_usize, [0..24_usize, 0..60_usize, 0..600_usize]), 1..14);
    (1..4_usize, size(), size(), dice, 0..100_usize).prop_map(|(batch, m, n, dice, also_read)| {
        let shapes = vec![vec![n], vec![m, 1], vec![n, m], vec![m, n], vec![batch, m, n]];
        let mut values = Program::inputs(&shapes, 0);
        let mut steps = Vec::new();
        for (age, dice) in dice {
            // Mostly the newest value, which makes long chains.
            let from = values.len() - 1 - age.saturating_sub(4);
            let Some(op) = Op::choose(dice, &values[from].shape, &values) else { continue };
            let result = op.by_loops(&values[from], &values);
            if result.data.len() <= MAX_LEN {
                values.push(result);
                steps.push((from, op));
            }
        }
        Program { shapes, steps, outputs: [values.len() - 1, also_read % values.len()] }
    })
}

impl Program {
    fn inputs(shapes: &[Vec<usize>], seed: u64) -> Vec<Array> {
        (seed..).zip(shapes).map(|(seed, shape)| Array::random(seed, shape)).collect()
    }

    /// The outputs, and a weighted sum of them.
    fn by_loops(&self, mut values: Vec<Array>) -> ([Array; 2], f64) {
        for (from, op) in &self.steps {
            values.push(op.by_loops(&values[*from], &values));
        }
        let outputs = self.outputs.map(|output| values[output].clone());
        let loss = outputs.iter().flat_map(|y| y.zip(&Array::random(50, &y.shape), |y, weight| y * weight).data).sum();
        (outputs, loss)
    }

    /// The outputs, and the gradients of their weighted sum.
    fn by_tensors(&self, device: &Device, with_gradients: bool) -> Result<Vec<Array>> {
        let inputs = Self::inputs(&self.shapes, 0).into_iter().map(|input| input.on(device));
        let mut values =
            inputs.map(|x| if with_gradients { x.with_grad() } else { Ok(x) }).collect::<Result<Vec<_>>>()?;
        for (from, op) in &self.steps {
            values.push(op.by_tensors(&values[*from], &values)?);
        }
        let mut results = self.outputs.map(|output| values[output].clone()).to_vec();
        values.truncate(if with_gradients { self.shapes.len() } else { 0 });
        if with_gradients {
            let weighted = |y: &Tensor| y.mul(Array::random(50, y.shape()).on(device))?.sum(..);
            let gradients = weighted(&results[0])?.add(weighted(&results[1]))?.backward()?;
            results.extend(values.iter().map(|x| gradients.wrt(x).cloned().unwrap_or_else(|| x.zeros_like())));
        }
        drop(values);
        tilegrad::eval(&results)?;
        Ok(results.iter().map(Array::read).collect())
    }

    /// Checks the slope along a random direction of each input.
    fn check_gradients(&self, gradients: &[Array]) -> Result<(), TestCaseError> {
        const STEP: f64 = 1e-7;
        for (which, (gradient, direction)) in gradients.iter().zip(Self::inputs(&self.shapes, 100)).enumerate() {
            let loss_at = |shift: f64| {
                let mut inputs = Self::inputs(&self.shapes, 0);
                inputs[which] = inputs[which].zip(&direction, |x, along| x + shift * along);
                self.by_loops(inputs).1
            };
            let measured = (loss_at(STEP) - loss_at(-STEP)) / (2.0 * STEP);
            let terms = gradient.zip(&direction, |slope, along| slope * along).data;
            let slope = terms.iter().sum::<f64>();
            let size = terms.iter().map(|term| term * term).sum::<f64>().sqrt();
            prop_assert!(
                (slope - measured).abs() <= TOLERANCE * size.max(1.0),
                "input {which}: {slope}, not {measured}"
            );
        }
        Ok(())
    }

    fn check(&self, devices: &[(&str, Device)], with_gradients: bool) -> Result<(), TestCaseError> {
        let mut wanted = self.by_loops(Self::inputs(&self.shapes, 0)).0.to_vec();
        for (name, device) in devices {
            let results = self.by_tensors(device, with_gradients)?;
            if results.len() > wanted.len() {
                self.check_gradients(&results[wanted.len()..])?;
                wanted.extend_from_slice(&results[wanted.len()..]);
            }
            for (which, (want, got)) in wanted.iter().zip(&results).enumerate() {
                prop_assert_eq!(want.mismatch(got, TOLERANCE), None, "result {} on {}", which, name);
            }
        }
        Ok(())
    }
}

/// Runs a share of proptest's usual number of cases: on a GPU each one compiles shaders of its own.
fn search(seed: u64, share: f64, devices: &[(&str, Device)]) {
    let usual = Config::default();
    let rng_seed = if usual.rng_seed == RngSeed::Random { RngSeed::Fixed(seed) } else { usual.rng_seed };
    let cases = (f64::from(usual.cases) * share) as u32;
    let config = Config { cases, rng_seed, failure_persistence: None, max_shrink_time: 20_000, ..usual };
    let check = |(program, with_gradients): (Program, bool)| program.check(devices, with_gradients);
    TestRunner::new(config).run(&(programs(), prop::bool::weighted(0.7)), check).unwrap_or_else(|why| panic!("{why}"));
}

#[test]
fn the_cpu_fused_and_unfused() {
    let unfused = Device::cpu_with(&DeviceOptions::new().fusion(false));
    search(1, 2.0, &[("the unfused CPU", unfused), ("the CPU", Device::cpu())]);
}

#[test]
fn the_gpu_fused_and_unfused() {
    let unfused = open(&DeviceOptions::new().fusion(false).tiling(Tiling::Register));
    search(2, 0.08, &[("the CPU", Device::cpu()), ("the unfused GPU", unfused), ("the GPU", tiled(Tiling::Register))]);
}

#[test]
fn the_gpu_with_workgroup_tiles() {
    search(3, 0.08, &[("the CPU", Device::cpu()), ("the GPU", tiled(Tiling::Workgroup))]);
}
