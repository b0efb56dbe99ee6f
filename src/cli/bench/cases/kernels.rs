//! The cases that time one kind of kernel. Each is checked against loops in f64.

use anyhow::Result;

use super::{Setup, Work, compare, noise};
use crate::{DType, Device, Tensor, f16};

/// `[batch, m, k] · [batch, k, n]`, with either operand stored transposed.
#[derive(Clone, Copy, Debug)]
pub struct Matmul {
    pub batch: usize,
    /// `[m, k, n]`.
    pub sizes: [usize; 3],
    pub transpose_a: bool,
    pub transpose_b: bool,
    pub dtype: DType,
}

impl Matmul {
    pub(super) fn set_up(self, device: &Device) -> Result<Setup> {
        let Self { batch, sizes: [m, k, n], transpose_a, transpose_b, dtype } = self;
        let operand = |seed, [rows, columns]: [usize; 2], transposed| -> Result<_> {
            let shape = if transposed { [batch, columns, rows] } else { [batch, rows, columns] };
            input(seed, &shape, dtype, device)
        };
        let (a, left) = operand(1, [m, k], transpose_a)?;
        let (b, right) = operand(2, [k, n], transpose_b)?;
        // Freivalds's check, C·v = A·(B·v), covers every element in quadratic time.
        let check = move |c: &[f32]| {
            let probe: Vec<f64> = noise(3, &[n])?.into_iter().map(|x| f64::from(x + x.signum())).collect();
            let pairs = a.chunks(m * k).zip(b.chunks(k * n));
            let times_probe =
                |(a, b)| matvec_maybe_transposed(a, transpose_a, &matvec_maybe_transposed(b, transpose_b, &probe));
            let want: Vec<f64> = pairs.flat_map(times_probe).collect();
            let rounding = if dtype == DType::F16 { 2e-3 } else { 1e-5 };
            let tolerance = (rounding + 2e-7 * (k as f64).sqrt()) * (k as f64 * n as f64).sqrt();
            compare(matvec(c, &probe), &want, tolerance)
        };
        Ok(Setup {
            record: Box::new(move || left.matmul_transposed(&right, transpose_a, transpose_b)),
            check: Box::new(check),
            work: Some(Work::Flops([2, batch, m, k, n].iter().map(|&size| size as f64).product())),
        })
    }
}

/// Noise that `dtype` holds exactly, on the host and on the device.
fn input(seed: u32, shape: &[usize], dtype: DType, device: &Device) -> Result<(Vec<f32>, Tensor)> {
    let mut values = noise(seed, shape)?;
    if dtype == DType::F16 {
        for value in &mut values {
            *value = f16::from_f32(*value).to_f32();
        }
    }
    let tensor = Tensor::from_slice(&values, shape, device)?.cast(dtype)?;
    tensor.eval()?;
    Ok((values, tensor))
}

/// The bytes of an element, and the error that rounding a result of about 1 to it adds.
fn size_and_rounding(dtype: DType) -> (f64, f64) {
    if dtype == DType::F16 { (2.0, 1e-3) } else { (4.0, 0.0) }
}

fn matvec_maybe_transposed(matrix: &[f32], transposed: bool, vector: &[f64]) -> Vec<f64> {
    if transposed { transposed_matvec(matrix, vector) } else { matvec(matrix, vector) }
}

fn matvec(matrix: &[f32], vector: &[f64]) -> Vec<f64> {
    let dot = |row: &[f32]| row.iter().zip(vector).map(|(&x, y)| f64::from(x) * y).sum();
    matrix.chunks(vector.len()).map(dot).collect()
}

fn transposed_matvec(matrix: &[f32], vector: &[f64]) -> Vec<f64> {
    let mut sums = vec![0.0; matrix.len() / vector.len()];
    for (column, factor) in matrix.chunks(sums.len()).zip(vector) {
        for (sum, &x) in sums.iter_mut().zip(column) {
            *sum += f64::from(x) * factor;
        }
    }
    sums
}

/// An op that reads a square matrix once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Square {
    Gemv,
    SumRows,
    MaxRows,
    SumColumns,
    Softmax,
}

impl Square {
    pub(super) fn set_up(self, size: usize, dtype: DType, device: &Device) -> Result<Setup> {
        let (matrix, x) = input(1, &[size, size], dtype, device)?;
        let (vector, v) = input(2, &[size], dtype, device)?;
        let (element_bytes, rounding) = size_and_rounding(dtype);
        let record = move || match self {
            Self::Gemv => x.dot(&v),
            Self::SumRows => x.sum(1),
            Self::MaxRows => x.max(1),
            Self::SumColumns => x.sum(0),
            Self::Softmax => x.softmax(1),
        };
        let bytes = element_bytes * matrix.len() as f64 * if self == Self::Softmax { 2.0 } else { 1.0 };
        let check = move |got: &[f32]| {
            let rows = matrix.chunks(size).map(|row| row.iter().map(|&x| f64::from(x)));
            let sum_error = 1e-6 * size as f64;
            let (want, tolerance): (Vec<f64>, f64) = match self {
                Self::Gemv => {
                    let vector: Vec<f64> = vector.iter().map(|&x| x.into()).collect();
                    (matvec(&matrix, &vector), sum_error)
                }
                Self::SumRows => (rows.map(Iterator::sum).collect(), sum_error),
                Self::MaxRows => (rows.map(|row| row.fold(f64::MIN, f64::max)).collect(), 0.0),
                Self::SumColumns => (transposed_matvec(&matrix, &vec![1.0; size]), sum_error),
                Self::Softmax => {
                    let totals = rows.map(|row| (row.clone().map(f64::exp).sum::<f64>(), row));
                    (totals.flat_map(|(total, row)| row.map(move |x| x.exp() / total)).collect(), 1e-4 / size as f64)
                }
            };
            let largest = want.iter().fold(0.0, |largest: f64, x| largest.max(x.abs()));
            compare(got.iter().copied(), &want, tolerance + rounding * largest)
        };
        Ok(Setup { record: Box::new(record), check: Box::new(check), work: Some(Work::Bytes(bytes)) })
    }
}

pub(super) fn multiply(len: usize, dtype: DType, device: &Device) -> Result<Setup> {
    let (a, left) = input(1, &[len], dtype, device)?;
    let (b, right) = input(2, &[len], dtype, device)?;
    let (element_bytes, rounding) = size_and_rounding(dtype);
    let want: Vec<f64> = a.iter().zip(&b).map(|(&a, &b)| f64::from(a) * f64::from(b)).collect();
    Ok(Setup {
        record: Box::new(move || &left * &right),
        check: Box::new(move |got| compare(got.iter().copied(), &want, 1e-7 + rounding)),
        work: Some(Work::Bytes(3.0 * element_bytes * len as f64)),
    })
}

/// Many ops on few elements, which measures the overhead of each op.
pub(super) fn chain(ops: usize, device: &Device) -> Result<Setup> {
    let values = noise(1, &[64])?;
    let rounds = ops.div_ceil(2);
    let start = Tensor::new(&values, device)?;
    let want: Vec<f64> = values.iter().map(|&x| (0..rounds).fold(f64::from(x), |x, _| x.tanh() + 0.01)).collect();
    Ok(Setup {
        record: Box::new(move || (0..rounds).try_fold(start.clone(), |x, _| x.tanh()? + 0.01)),
        check: Box::new(move |got| compare(got.iter().copied(), &want, 1e-4)),
        work: None,
    })
}
