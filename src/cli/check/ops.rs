//! Probes of the kernels for sorting, scans, scatter-add, max-pooling, cross-entropy, quantised weights and experts.

use super::probes::{Probe, ProbeGroup, probe, with_gradients};
use crate::cli::bench::cases::packed::{experts, layer, random_blocks};
use crate::nn::Layer;
use crate::{CrossEntropyOptions, DType, Format, Grouping, PoolOptions, Result, Tensor, f16};

pub const GROUPS: &[ProbeGroup] = &[
    ProbeGroup { name: "sort and topk", dtype: DType::F32, probes: sorts },
    ProbeGroup { name: "scans", dtype: DType::F32, probes: scans },
    ProbeGroup { name: "long rows", dtype: DType::F32, probes: long_rows },
    ProbeGroup { name: "max pooling", dtype: DType::F32, probes: || vec![max_pool(DType::F32)] },
    ProbeGroup { name: "formats", dtype: DType::F32, probes: || Format::all().map(quantised_linear).collect() },
    ProbeGroup { name: "quantised tiles", dtype: DType::F32, probes: || quantised_tiles(DType::F32) },
    ProbeGroup { name: "quantised f16 tiles", dtype: DType::F16, probes: || quantised_tiles(DType::F16) },
    ProbeGroup { name: "experts", dtype: DType::F32, probes: || grouped_matmuls(DType::F32) },
    ProbeGroup { name: "experts in f16", dtype: DType::F16, probes: || grouped_matmuls(DType::F16) },
    ProbeGroup {
        name: "f16 pool and loss",
        dtype: DType::F16,
        probes: || vec![max_pool(DType::F16), loss(DType::F16)],
    },
];

/// Whole numbers from `-size` to `size`, the same on every device.
fn integers(x: &Tensor, size: i32) -> crate::Result<Tensor> {
    x.mul(size)?.floor()
}

fn sorts() -> Vec<Probe> {
    let both = |(values, indices)| vec![values, indices];
    let sort = |shape| probe("sort", [shape], move |[x]| integers(x, 256)?.sort(-1).map(both));
    let topk = probe("topk", [&[3, 9001]], move |[x]| integers(x, 256)?.topk(-1, 40).map(both));
    vec![sort(&[50, 9]), sort(&[2, 3001]), topk]
}

fn scans() -> Vec<Probe> {
    let sums = |shape, axis| probe("cumsum", [shape], move |[x]| Ok(vec![integers(x, 8)?.cumsum(axis)?]));
    let products = probe("cumprod", [&[2, 3001]], |[x]| Ok(vec![x.div(64)?.add(1)?.cumprod(1)?]));
    let recurrence = probe("recurrence", [&[2, 37, 20], &[2, 3, 37, 37], &[2, 3, 37, 20]], |inputs| {
        with_gradients(inputs, |[initial, transitions, added]| initial.linear_recurrence(&transitions.div(8)?, added))
    });
    vec![sums(&[20_001], 0), sums(&[300, 20], 0), products, recurrence]
}

fn long_rows() -> Vec<Probe> {
    let sum_runs = probe("index_add", [&[16, 3], &[5000], &[5000, 3]], |[table, indices, values]| {
        Ok(vec![table.index_add(0, &integers(indices, 16)?.cast(DType::I32)?, &integers(values, 8)?)?])
    });
    vec![sum_runs, loss(DType::F32)]
}

fn loss(dtype: DType) -> Probe {
    probe("cross_entropy", [&[3, 5003]], move |inputs| {
        let labels = Tensor::new([5002, -100, 7], inputs[0].device())?;
        let options = CrossEntropyOptions::new().label_smoothing(0.1).per_example(true);
        with_gradients(inputs, |[x]| x.mul(8)?.cast(dtype)?.cross_entropy_with(&labels, options.clone()))
    })
}

fn max_pool(dtype: DType) -> Probe {
    let options = PoolOptions::new(3).stride(2).padding(1);
    probe("max_pool2d", [&[2, 9, 8, 5]], move |inputs| {
        with_gradients(inputs, |[x]| x.cast(dtype)?.permute([0, 3, 1, 2])?.max_pool2d(options))
    })
}

fn quantised_linear(format: Format) -> Probe {
    probe(format, [&[1, 1280]], move |[x]| {
        let layer = layer(format, [13, 1280], x.device())?;
        Ok(vec![layer.weight.value(), layer.forward(x)?])
    })
}

/// Both directions of a layer, with its weights dequantised inside the tile, and a few rows that share them.
fn quantised_tiles(dtype: DType) -> Vec<Probe> {
    let both_ways = |format: Format| {
        probe(format, [&[70, 256]], move |inputs| {
            let layer = layer(format, [72, 256], inputs[0].device())?;
            let mut results = with_gradients(inputs, |[x]| layer.forward(&x.cast(dtype)?))?;
            results.push(layer.forward(&inputs[0].slice(0, ..5)?.cast(dtype)?)?);
            Ok(results)
        })
    };
    Vec::from([Format::Q4_K, Format::Q6_K, Format::IQ4_XS].map(both_ways))
}

/// Of four experts, one gets no rows, and one more than a tile holds.
fn grouped_matmuls(dtype: DType) -> Vec<Probe> {
    const TOKENS: usize = 150;
    let grouping = |tokens: usize, x: &Tensor| {
        let indices = Vec::from_iter((0..tokens as i32).map(|token| [3, i32::from(token % 5 == 0)]));
        Grouping::new(&Tensor::new(indices, x.device())?, 4)
    };
    let floats = probe("floats", [&[TOKENS, 44], &[4, 75, 44]], move |inputs| {
        with_gradients(inputs, |[x, weights]| {
            x.cast(dtype)?.grouped_matmul(&weights.cast(dtype)?, &grouping(TOKENS, x)?)
        })
    });
    let quantised = |format: Format| {
        probe(format, [&[TOKENS, 256]], move |inputs| {
            let layer = experts(format, [4, 72, 256], inputs[0].device())?;
            if (format, dtype) == (Format::Q4_K, DType::F16) {
                layer.weight.set_blocks(format, &q4_k_exact_in_f16(4 * 72 * 256)?)?;
            }
            let mut results = with_gradients(inputs, |[x]| layer.forward(&x.cast(dtype)?, &grouping(TOKENS, x)?))?;
            results.push(layer.forward(&inputs[0].slice(0, ..2)?.cast(dtype)?, &grouping(2, &inputs[0])?)?);
            Ok(results)
        })
    };
    vec![floats, quantised(Format::Q4_K), quantised(Format::MXFP4)]
}

/// Tensor cores round each weight to f16, and the CPU's experts do not. With these scales, both multiply the same numbers.
fn q4_k_exact_in_f16(len: usize) -> Result<Vec<u8>> {
    let scales = [1.0 / 256.0, 1.0 / 128.0].map(|scale| f16::from_f32(scale).to_le_bytes());
    let mut blocks = random_blocks(Format::Q4_K, len)?;
    for block in blocks.chunks_mut(Format::Q4_K.bytes(256)) {
        block[..4].copy_from_slice(scales.as_flattened());
    }
    Ok(blocks)
}
