//! The whole decoder: an embedding, the blocks, a final norm and the LM head.

use std::sync::Arc;

use super::attention::{AttentionConfig, Pass};
use super::block::{Block, BlockConfig};
use super::config::CommonConfig;
use super::mixture::is_exact_in_a_mixture;
use super::precision::Precision;
use super::rope::Ropes;
use crate::models::{Blocks, Decoder, LayerByLayer, Outline, Packing, Start};
use crate::nn::{Embedding, Layer, Linear, Module, RmsNorm, Visitor};
use crate::{DType, Result, Tensor};

/// What [`Outline`] tells of a family.
#[derive(Clone, Copy, Debug)]
pub struct Names {
    pub family: &'static str,
    pub class: &'static str,
    pub usual_eos: Option<i32>,
}

#[derive(Clone, Debug)]
pub struct TransformerConfig {
    pub names: Names,
    pub common: CommonConfig,
    pub blocks: Vec<BlockConfig>,
    /// Whether embeddings are multiplied by the square root of their width.
    pub scales_embeddings: bool,
    /// What they are multiplied by besides.
    pub embedding_multiplier: f64,
    pub has_final_norm: bool,
    /// What the logits are divided by.
    pub logit_divisor: f64,
    pub logit_softcap: Option<f64>,
    /// See [`Decoder::outgrows_f16`].
    pub outgrows_f16: bool,
}

impl TransformerConfig {
    /// As Llama has it.
    pub fn new(names: Names, common: &CommonConfig, blocks: Vec<BlockConfig>) -> Self {
        Self {
            names,
            common: common.clone(),
            blocks,
            scales_embeddings: false,
            embedding_multiplier: 1.0,
            has_final_norm: true,
            logit_divisor: 1.0,
            logit_softcap: None,
            outgrows_f16: false,
        }
    }

    pub fn attention_layers(&self) -> impl Iterator<Item = &AttentionConfig> + Clone {
        self.blocks.iter().filter_map(BlockConfig::attention)
    }

    /// The most tokens that it reads, which YaRN may stretch.
    pub fn context(&self) -> usize {
        let stretched = self.attention_layers().filter_map(|layer| Some(layer.rope.as_ref()?.context));
        stretched.fold(self.common.max_position_embeddings, usize::max)
    }

    pub fn build(self, start: Start) -> Result<Box<dyn Decoder>> {
        let new_block = |config: &Self, layer: usize| Block::new(&config.blocks[layer], layer, &config.common, start);
        Ok(Box::new(Transformer::new(self, start, new_block)?))
    }
}

/// With [`Block`]s it is a [`Decoder`]. A family with blocks of its own runs them itself, between
/// [`embed`](Self::embed) and [`finish`](Self::finish).
#[derive(Debug)]
pub struct Transformer<B> {
    embed_tokens: Embedding,
    pub layers: Vec<Arc<B>>,
    norm: Option<RmsNorm>,
    lm_head: Option<Linear>,
    ropes: Ropes,
    context: usize,
    pub config: TransformerConfig,
}

impl<B> Transformer<B> {
    pub fn new(
        config: TransformerConfig,
        start: Start,
        new_block: impl Fn(&TransformerConfig, usize) -> Result<B>,
    ) -> Result<Self> {
        let CommonConfig { vocab_size, hidden_size, norm, tie_word_embeddings, .. } = config.common;
        let ropes = config.blocks.iter().map(|block| block.attention()?.rope.as_ref());
        Ok(Self {
            embed_tokens: start.embedding(vocab_size, hidden_size)?,
            layers: (0..config.blocks.len())
                .map(|layer| new_block(&config, layer).map(Arc::new))
                .collect::<Result<_>>()?,
            norm: config.has_final_norm.then(|| norm.build(hidden_size, start)).transpose()?,
            lm_head: (!tie_word_embeddings).then(|| start.linear(hidden_size, vocab_size, false)).transpose()?,
            ropes: Ropes::new(ropes, start.device)?,
            context: config.context(),
            config,
        })
    }

    pub fn precision(&self, blocks: &Blocks) -> Precision {
        match blocks.dtype {
            DType::F16 if self.config.outgrows_f16 => Precision::Guarded,
            dtype => Precision::Plain(dtype),
        }
    }

    /// What each layer is given in a pass over `tokens`.
    pub fn passes(&self, tokens: &Tensor, blocks: &Blocks) -> Result<Vec<Pass>> {
        let precision = self.precision(blocks);
        let angles = self.ropes.at(blocks, tokens.size(1)?)?;
        Ok(angles
            .into_iter()
            .map(|angles| Pass { precision, angles, tree: blocks.tree().cloned(), shared_kv: None, visible: None })
            .collect())
    }

    /// The start of the residual stream. That stays f32: these models were trained in bf16, and a few features outgrow f16.
    pub fn embed(&self, tokens: &Tensor) -> Result<Tensor> {
        let x = self.look_up(&self.embed_tokens, tokens, self.config.common.hidden_size)?;
        if self.config.embedding_multiplier == 1.0 { Ok(x) } else { x.mul(self.config.embedding_multiplier) }
    }

    /// The rows of `table`, which hold vectors of `width`. The padding token's gets no gradient.
    pub fn look_up(&self, table: &Embedding, tokens: &Tensor, width: usize) -> Result<Tensor> {
        let mut x = table.forward(tokens)?.cast(DType::F32)?;
        if let Some(pad) = self.config.common.pad_token_id.filter(|_| x.requires_grad()) {
            x = tokens.eq(pad)?.unsqueeze(-1)?.where_cond(x.detach(), &x)?;
        }
        if self.config.scales_embeddings { x.mul((width as f64).sqrt()) } else { Ok(x) }
    }

    /// From the end of the residual stream to the hidden states.
    pub fn finish(&self, x: &Tensor, blocks: &Blocks) -> Result<Tensor> {
        match &self.norm {
            Some(norm) => norm.forward(x)?.cast(blocks.dtype),
            None => x.cast(blocks.dtype),
        }
    }

    pub fn describe(&self) -> Outline<'_> {
        let TransformerConfig { names, common, .. } = &self.config;
        Outline {
            name: names.family,
            class: names.class,
            layers: self.layers.len(),
            heads: common.heads.queries,
            context: self.context,
            usual_end: names.usual_eos,
            embedding: &self.embed_tokens,
            head: self.lm_head.as_ref(),
        }
    }

    pub fn scale_and_cap(&self, mut logits: Tensor) -> Result<Tensor> {
        if self.config.logit_divisor != 1.0 {
            logits = logits.div(self.config.logit_divisor)?;
        }
        match self.config.logit_softcap {
            Some(cap) if cap > 0.0 => logits.div(cap)?.tanh()?.mul(cap),
            _ => Ok(logits),
        }
    }

    pub fn longrope_threshold(&self) -> Option<usize> {
        self.ropes.longrope_threshold()
    }
}

impl<B: Module> Transformer<B> {
    /// Visits its parts, with any `more` that a family has within `model`.
    pub fn visit_with(&self, visitor: &mut Visitor, more: &impl Module) {
        visitor.child("model.embed_tokens", &self.embed_tokens);
        visitor.child("model.layers", &self.layers);
        visitor.child("model.norm", &self.norm);
        visitor.child("model", more);
        visitor.child("lm_head", &self.lm_head);
    }
}

impl Transformer<Block> {
    fn forward_pass(&self, tokens: &Tensor, blocks: &Blocks) -> Result<LayerByLayer<'_>> {
        let passes = self.passes(tokens, blocks)?;
        Ok(LayerByLayer::new(self.embed(tokens)?, passes.len(), move |layer, x, blocks| {
            let Some(block) = self.layers.get(layer).cloned() else { return self.finish(x, blocks) };
            let pass = passes[layer].clone();
            if layer + 1 < passes.len() {
                return blocks.run(x, move |x, cache| block.forward(x, &pass, cache));
            }
            let same_block = block.clone();
            let same_pass = pass.clone();
            let feed_forward = move |x: &Tensor| same_block.feed_forward(x, &same_pass);
            blocks.run_last(x, move |x, cache| block.mix(x, &pass, cache), feed_forward)
        }))
    }
}

impl Module for Transformer<Block> {
    fn visit(&self, visitor: &mut Visitor) {
        self.visit_with(visitor, &None::<Linear>);
    }
}

impl Decoder for Transformer<Block> {
    fn outline(&self) -> Outline<'_> {
        self.describe()
    }

    fn features(&self, tokens: &Tensor, blocks: Blocks) -> Result<Tensor> {
        self.forward_pass(tokens, &blocks)?.run(blocks)
    }

    fn layer_by_layer(&self, tokens: &Tensor, blocks: &Blocks) -> Result<Option<LayerByLayer<'_>>> {
        self.forward_pass(tokens, blocks).map(Some)
    }

    fn packing(&self) -> Packing {
        if self.is_recurrent() { Packing::Sequences } else { Packing::Trees }
    }

    fn finish_logits(&self, logits: Tensor) -> Result<Tensor> {
        self.scale_and_cap(logits)
    }

    fn longrope_threshold(&self) -> Option<usize> {
        self.longrope_threshold()
    }

    fn is_recurrent(&self) -> bool {
        self.config.blocks.iter().any(|block| block.attention().is_none())
    }

    fn outgrows_f16(&self) -> bool {
        self.config.outgrows_f16
    }

    fn is_never_quantized(&self, name: &str) -> bool {
        is_exact_in_a_mixture(name)
    }
}
