//! Qwen4's blocks, and the decoder that runs them.

use std::sync::Arc;

use super::super::parts::{FeedForward, Mixer, Pass, Transformer, TransformerConfig, is_exact_in_a_mixture};
use super::config::Qwen4Config;
use super::hyper_connection::HyperConnection;
use super::indexer::Indexer;
use super::per_layer_embedding::{Ngrams, PerLayerEmbedding};
use crate::io::Config;
use crate::models::{Blocks, Decoder, LayerByLayer, Outline, Packing, Start};
use crate::nn::{KvCache, Module, Visitor, module};
use crate::{Result, Tensor, checkpoint};

#[derive(Debug)]
struct Qwen4 {
    transformer: Transformer<Qwen4Block>,
    end: End,
    streams: usize,
}

/// It makes the hidden states of the streams.
#[derive(Debug)]
struct End {
    hyper_connection_mixer: HyperConnection,
}
module!(End { hyper_connection_mixer });

#[derive(Debug)]
struct Qwen4Block {
    per_layer_embedding: Option<Arc<PerLayerEmbedding>>,
    around_mixer: HyperConnection,
    /// Set if the mixer is attention.
    indexer: Option<Indexer>,
    mixer: Mixer,
    around_mlp: HyperConnection,
    feed_forward: FeedForward,
}

pub fn build(file: &Config, class: &'static str, start: Start) -> Result<Box<dyn Decoder>> {
    let mut config = Qwen4Config::read(file)?;
    config.base.names.class = class;
    let common = &config.base.common;
    let streams = config.hyper_connections.streams;
    let new_connection = |writes: bool| HyperConnection::new(config.hyper_connections, writes, common, start);
    let new_block = |model: &TransformerConfig, layer: usize| {
        let block = &model.blocks[layer];
        // The KV cache has what the indexer and the per-layer embedding keep under a second number.
        let cache_layer = model.blocks.len() + layer;
        let rope = block.attention().and_then(|attention| attention.rope.as_ref());
        if rope.is_some_and(|rope| rope.rotary_dim() > config.indexer.head_dim) {
            return Err(file.error("indexer_head_dim is less than the features that RoPE rotates"));
        }
        let embedding = config.per_layer_embeddings.iter().find(|embedding| embedding.layer == layer);
        let new_embedding = |own| PerLayerEmbedding::new(own, streams, cache_layer, common, start);
        Ok(Qwen4Block {
            per_layer_embedding: embedding.map(new_embedding).transpose()?.map(Arc::new),
            around_mixer: new_connection(true)?,
            indexer: rope.map(|rope| Indexer::new(config.indexer, rope, cache_layer, common, start)).transpose()?,
            mixer: Mixer::new(&block.mixer, layer, common, start)?,
            around_mlp: new_connection(true)?,
            feed_forward: FeedForward::new(&block.feed_forward, common.hidden_size, start)?,
        })
    };
    Ok(Box::new(Qwen4 {
        transformer: Transformer::new(config.model()?, start, new_block)?,
        end: End { hyper_connection_mixer: new_connection(false)? },
        streams,
    }))
}

impl Qwen4 {
    fn forward_pass(&self, tokens: &Tensor, blocks: &Blocks) -> Result<LayerByLayer<'_>> {
        let passes = self.transformer.passes(tokens, blocks)?;
        let x = Tensor::concat(&vec![self.transformer.embed(tokens)?; self.streams], -1)?;
        let tokens = tokens.clone();
        Ok(LayerByLayer::new(x, passes.len(), move |layer, x, blocks| {
            let Some(block) = self.transformer.layers.get(layer).cloned() else {
                let precision = self.transformer.precision(blocks);
                return self.end.hyper_connection_mixer.around(x, precision, |x| self.transformer.finish(x, blocks));
            };
            // Outside the block, so that recomputation does not read the disk again.
            let look_up = |embedding: &PerLayerEmbedding| embedding.look_up(&tokens, blocks.tree(), blocks.cache());
            let ngrams = block.per_layer_embedding.as_deref().map(look_up).transpose()?;
            let pass = passes[layer].clone();
            let same_block = block.clone();
            let same_pass = pass.clone();
            let mixer =
                move |x: &Tensor, cache: Option<&mut KvCache>| same_block.mix(x, ngrams.as_ref(), &same_pass, cache);
            let feed_forward = move |x: &Tensor| block.feed_forward(x, &pass);
            if layer + 1 == passes.len() {
                blocks.run_last(x, mixer, feed_forward)
            } else {
                blocks.run(x, move |x, cache| feed_forward(&mixer(x, cache)?))
            }
        }))
    }
}

impl Qwen4Block {
    fn mix(&self, x: &Tensor, ngrams: Option<&Ngrams>, pass: &Pass, mut cache: Option<&mut KvCache>) -> Result<Tensor> {
        let x = match self.per_layer_embedding.clone().zip(ngrams.cloned()) {
            Some((embedding, ngrams)) if cache.is_some() => {
                x.add(embedding.forward(x, &ngrams, pass, cache.as_deref_mut()))?
            }
            // Its activations are as large as the rest of the block's, so they are not stored beside them.
            Some((embedding, ngrams)) => {
                let pass = pass.clone();
                checkpoint(&[x], move |x| x[0].add(embedding.forward(&x[0], &ngrams, &pass, None)))?
            }
            None => x.clone(),
        };
        self.around_mixer.around(&x, pass.precision, |x| {
            let input = pass.precision.input(x)?;
            let visible = match &self.indexer {
                Some(indexer) => indexer.visible(&input, x.size(1)?, pass, cache.as_deref_mut())?,
                None => None,
            };
            self.mixer.forward(&input, &Pass { visible, ..pass.clone() }, cache)
        })
    }

    fn feed_forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        self.around_mlp.around(x, pass.precision, |x| self.feed_forward.forward(x, pass.precision))
    }
}

impl Decoder for Qwen4 {
    fn outline(&self) -> Outline<'_> {
        self.transformer.describe()
    }

    fn features(&self, tokens: &Tensor, blocks: Blocks) -> Result<Tensor> {
        self.forward_pass(tokens, &blocks)?.run(blocks)
    }

    fn layer_by_layer(&self, tokens: &Tensor, blocks: &Blocks) -> Result<Option<LayerByLayer<'_>>> {
        self.forward_pass(tokens, blocks).map(Some)
    }

    fn packing(&self) -> Packing {
        Packing::Sequences
    }

    fn longrope_threshold(&self) -> Option<usize> {
        self.transformer.longrope_threshold()
    }

    fn is_recurrent(&self) -> bool {
        self.transformer.layers.iter().any(|block| block.indexer.is_none() || block.per_layer_embedding.is_some())
    }

    fn outgrows_f16(&self) -> bool {
        self.transformer.config.outgrows_f16
    }

    fn is_never_quantized(&self, name: &str) -> bool {
        is_exact_in_a_mixture(name)
    }

    fn stays_in_its_file(&self, name: &str) -> bool {
        name.ends_with(".ngram_embedding.weight")
    }

    fn constants(&self) -> Vec<(String, Vec<i64>)> {
        let mut constants = Vec::new();
        for (layer, block) in self.transformer.layers.iter().enumerate() {
            let Some(embedding) = &block.per_layer_embedding else { continue };
            let hash = &embedding.ple_embedding.hash;
            let name = |last: &str| format!("model.layers.{layer}.ple.ple_embedding.{last}");
            constants.push((name("layer_multipliers"), hash.multipliers.iter().map(|&x| x as i64).collect()));
            constants.push((name("ngram_heads_vocab_sizes"), hash.head_sizes.iter().map(|&x| x as i64).collect()));
            constants.push((name("ngram_heads_offsets"), hash.offsets().iter().map(|&x| x as i64).collect()));
        }
        constants
    }
}

impl Module for Qwen4 {
    fn visit(&self, visitor: &mut Visitor) {
        self.transformer.visit_with(visitor, &self.end);
    }
}

impl Module for Qwen4Block {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("ple", &self.per_layer_embedding);
        visitor.child("attn_hyper_connection", &self.around_mixer);
        self.mixer.visit(visitor);
        visitor.child("self_attn.indexer", &self.indexer);
        visitor.child("mlp_hyper_connection", &self.around_mlp);
        self.feed_forward.visit(visitor);
    }
}
