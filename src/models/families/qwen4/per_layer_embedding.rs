//! The per-layer embedding: a token's n-grams are looked up in a very large table, and each stream takes as much of that as agrees
//! with it.

use super::super::parts::{CausalConv, CommonConfig, Pass};
use super::config::PerLayerEmbeddingConfig;
use super::hyper_connection::StreamNorm;
use super::ngram_hash::NgramHash;
use crate::models::Start;
use crate::nn::{Embedding, KvCache, Layer, Linear, module};
use crate::{DType, KeepDims, Result, Tensor, TokenTree};

#[derive(Debug)]
pub struct PerLayerEmbedding {
    pub ple_embedding: NgramEmbedding,
    key_proj: Linear,
    value_proj: Linear,
    norm_key: StreamNorm,
    norm_query: StreamNorm,
    norm_conv: StreamNorm,
    conv1d: CausalConv,
    /// Where the KV cache has the last tokens, and the convolution's last inputs.
    cache_layer: usize,
}
module!(PerLayerEmbedding { ple_embedding, key_proj, value_proj, norm_key, norm_query, norm_conv, conv1d, .. });

#[derive(Debug)]
pub struct NgramEmbedding {
    ngram_embedding: Embedding,
    pub hash: NgramHash,
}
module!(NgramEmbedding { ngram_embedding, .. });

/// What has been looked up for the tokens of a pass.
#[derive(Clone)]
pub struct Ngrams {
    /// `[batch, time, heads · head_dim]`.
    embeddings: Tensor,
    /// The tokens that the next pass's n-grams begin with, if there is a KV cache. They count from the token that ends a
    /// text, since a new sequence's state is zeros.
    last_tokens: Option<Tensor>,
}

impl PerLayerEmbedding {
    pub fn new(
        config: &PerLayerEmbeddingConfig,
        streams: usize,
        cache_layer: usize,
        common: &CommonConfig,
        start: Start,
    ) -> Result<Self> {
        let inputs = config.hash.head_sizes.len() * config.head_dim;
        let all_streams = streams * common.hidden_size;
        let linear = |outputs| start.linear(inputs, outputs, false).map(Linear::adapted_only_if_named);
        Ok(Self {
            ple_embedding: NgramEmbedding {
                ngram_embedding: start.embedding(config.rows, config.head_dim)?,
                hash: config.hash.clone(),
            },
            key_proj: linear(all_streams)?,
            value_proj: linear(common.hidden_size)?,
            norm_key: StreamNorm::new(streams, common, start)?,
            norm_query: StreamNorm::new(streams, common, start)?,
            norm_conv: StreamNorm::new(streams, common, start)?,
            conv1d: CausalConv::new(all_streams, config.conv_kernel, config.hash.multipliers.len(), start)?,
            cache_layer,
        })
    }

    pub fn look_up(&self, tokens: &Tensor, tree: Option<&TokenTree>, cache: Option<&KvCache>) -> Result<Ngrams> {
        let NgramEmbedding { ngram_embedding, hash } = &self.ple_embedding;
        let [batch, time] = tokens.dims()?;
        let reach = hash.reach();
        let earlier = match cache.and_then(|cache| cache.state(self.cache_layer)) {
            Some([last_tokens, _]) => on_the_host(last_tokens)?.iter().map(|token| token + hash.boundary).collect(),
            _ => vec![hash.boundary; batch * reach],
        };
        let depths = tree.map(|tree| on_the_host(&tree.depths())).transpose()?;
        let mut rows = Vec::new();
        let mut last_tokens = Vec::new();
        for (earlier, own) in earlier.chunks(reach).zip(on_the_host(tokens)?.chunks(time.max(1))) {
            let text = [earlier, own].concat();
            for (place, ngram) in text.windows(reach + 1).enumerate() {
                rows.extend(hash.rows_of_last(ngram, depths.as_ref().map_or(reach, |all| all[place] as usize)));
            }
            last_tokens.extend(text[time..].iter().map(|token| token - hash.boundary));
        }
        let embeddings = ngram_embedding.forward(&Tensor::new(rows, tokens.device())?)?.cast(DType::F32)?;
        Ok(Ngrams {
            embeddings: embeddings.reshape([batch, time, hash.head_sizes.len() * embeddings.size(1)?])?,
            last_tokens: cache
                .map(|_| Tensor::from_slice(&last_tokens, [batch, reach], tokens.device()))
                .transpose()?,
        })
    }

    /// What is added to the streams `x`.
    pub fn forward(&self, x: &Tensor, ngrams: &Ngrams, pass: &Pass, cache: Option<&mut KvCache>) -> Result<Tensor> {
        let input = pass.precision.input(&ngrams.embeddings)?;
        let keys = self.norm_key.forward(&input.through(&self.key_proj)?)?;
        let agreement = keys.mul(self.norm_query.forward(x))?.sum(KeepDims(-1))?.div((keys.size(-1)? as f64).sqrt())?;
        let gate = agreement.abs()?.maximum(1e-6)?.sqrt()?.mul(agreement.sign())?.sigmoid()?;
        let gated = gate.mul(input.through(&self.value_proj)?.unsqueeze(2))?.flatten(2)?;

        let state = cache.as_ref().and_then(|cache| cache.state(self.cache_layer));
        let signal = self.norm_conv.forward(&gated)?.flatten(2)?;
        let (filtered, recent) = self.conv1d.forward(&signal, state.and_then(<[_]>::last), pass.tree.as_ref())?;
        if let Some((cache, last_tokens)) = cache.zip(ngrams.last_tokens.clone()) {
            cache.set_state(self.cache_layer, vec![last_tokens, recent]);
        }
        gated.add(filtered.silu())
    }
}

/// Only tokens that were sampled on the device have to be waited for.
fn on_the_host(integers: &Tensor) -> Result<Vec<i32>> {
    integers.known_values().map_or_else(|| integers.to_vec(), Ok)
}
