//! Probes of the attention kernels.

use tilegrad::{AttentionOptions, DType, Tensor};

use super::probes::{Family, Probe, probe, with_gradients};

pub const FAMILIES: &[Family] = &[
    Family { name: "attention", dtype: DType::F32, probes: || fused(DType::F32) },
    Family { name: "attention in f16", dtype: DType::F16, probes: || fused(DType::F16) },
    Family { name: "decoding", dtype: DType::F32, probes: decoding },
];

fn fused(dtype: DType) -> Vec<Probe> {
    let packed = probe("causal, packed", [&[1, 100, 6, 64]], move |inputs| {
        with_gradients(inputs, |[packed]| {
            let [queries, keys, values] = packed.cast(dtype)?.transpose(1, 2)?.chunk(1)?;
            // Tensor cores take the weights as f16. Those of a query that sees few keys are large, and so is their
            // rounding beside a typical gradient.
            let queries = if dtype == DType::F16 { queries.slice(2, 30..)? } else { queries };
            queries.attention(&keys, &values, AttentionOptions::new().causal(true))
        })
    });
    let shapes: [&[usize]; 4] = [&[2, 2, 40, 20], &[2, 1, 70, 20], &[2, 1, 70, 12], &[2, 40, 70]];
    let every_option = probe("every option", shapes, move |inputs| {
        with_gradients(inputs, |[queries, keys, values, bias]| {
            let options = AttentionOptions::new().window(50).dropout(0.2).bias(bias).visible(&bias.gt(-0.8)?);
            let options = options.key_lengths(&Tensor::new([70, 55], bias.device())?);
            queries.cast(dtype)?.attention(&keys.cast(dtype)?, &values.cast(dtype)?, options)
        })
    });
    vec![packed, every_option]
}

fn decoding() -> Vec<Probe> {
    let cache = |capacity: usize| {
        probe("a cache", [&[2, 6, 1, 64], &[2, 2, capacity, 64]], move |[queries, held]| {
            let options = AttentionOptions::new().causal(true).filled(capacity - 30).scale(1.0);
            Ok(vec![queries.attention(held, held, options)?])
        })
    };
    vec![cache(300), cache(1500)]
}
