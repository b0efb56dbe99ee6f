//! Probes of the attention kernels.

use super::probes::{Probe, ProbeGroup, probe, with_gradients};
use crate::nn::KvCache;
use crate::{AttentionOptions, DType, Tensor, TokenTree};

pub const GROUPS: &[ProbeGroup] = &[
    ProbeGroup { name: "attention", dtype: DType::F32, probes: || flash_attention(DType::F32) },
    ProbeGroup { name: "attention in f16", dtype: DType::F16, probes: || flash_attention(DType::F16) },
    ProbeGroup { name: "decoding", dtype: DType::F32, probes: decoding },
];

fn flash_attention(dtype: DType) -> Vec<Probe> {
    let packed = probe("causal, packed", [&[1, 100, 6, 64]], move |inputs| {
        let results = with_gradients(inputs, |[packed]| {
            let [queries, keys, values] = packed.cast(dtype)?.transpose(1, 2)?.chunk(1)?;
            queries.attention(&keys, &values, AttentionOptions::new().causal(true))
        })?;
        let [packed_gradient, output] = &results[..] else { unreachable!("one input has one gradient") };
        Ok(packed_gradient.chunk::<3>(2)?.into_iter().chain([output.clone()]).collect())
    });
    // Tensor cores take the weights as f16, each off by up to 2⁻¹¹ of itself. A query that sees few keys has weights
    // near 1, so its terms are as large as the largest element, even in a sum where they cancel.
    let weights_error = if dtype == DType::F16 { 2.0_f32.powi(-11) } else { 0.0 };
    let packed = packed.with_extra_tolerance(weights_error);
    let shapes: [&[usize]; 4] = [&[2, 2, 40, 20], &[2, 1, 70, 20], &[2, 1, 70, 12], &[2, 40, 70]];
    let every_option = probe("every option", shapes, move |inputs| {
        with_gradients(inputs, |[queries, keys, values, bias]| {
            let options = AttentionOptions::new().window(50).dropout(0.2).bias(bias).visible(&bias.gt(-0.8)?);
            let options = options.key_lengths(&Tensor::new([70, 55], bias.device())?);
            queries.cast(dtype)?.attention(&keys.cast(dtype)?, &values.cast(dtype)?, options)
        })
    });
    // Two sequences, of which the first forks twice.
    let depths = Vec::from_iter((0..70).chain(20..60).chain(50..55).chain(0..35));
    let tree =
        probe("a tree, with sinks", [&[1, 2, 150, 32], &[1, 1, 150, 32], &[1, 1, 150, 32], &[2]], move |inputs| {
            let options = AttentionOptions::new().tree(&TokenTree::new(&depths, inputs[0].device())?).window(40);
            with_gradients(inputs, |[queries, keys, values, sinks]| {
                queries.cast(dtype)?.attention(&keys.cast(dtype)?, &values.cast(dtype)?, options.clone().sinks(sinks))
            })
        });
    vec![packed, every_option, tree.with_extra_tolerance(weights_error)]
}

fn decoding() -> Vec<Probe> {
    let cache = |capacity: usize| {
        probe("a KV cache", [&[2, 6, 1, 64], &[2, 2, capacity, 64]], move |[queries, kv_cache]| {
            let options = AttentionOptions::new().causal(true).filled(capacity - 30).scale(1.0);
            let with_sinks = options.clone().sinks(&queries.select(0, 0)?.select(-1, 0)?.flatten(0)?.mul(9)?);
            [options, with_sinks].map(|options| queries.attention(kv_cache, kv_cache, options)).into_iter().collect()
        })
    };
    let rows = probe("rows of their own lengths", [&[1, 2, 9, 16], &[3, 2, 1, 16]], |[prompt, next]| {
        let attend = |cache: &mut KvCache, x: &Tensor| {
            cache.extend(x.size(2)?, |cache| cache.attend(0, x, x, x, AttentionOptions::new().window(7)))
        };
        let mut first = KvCache::new(12);
        let mut rows = KvCache::of_rows(3, 12, prompt.device());
        drop(attend(&mut first, prompt)?);
        rows.set_row(1, &first)?;
        Ok(vec![attend(&mut rows, next)?, attend(&mut rows, &next.flip(0)?)?])
    });
    vec![cache(300), cache(1500), rows]
}
