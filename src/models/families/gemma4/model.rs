//! What Gemma 4 adds to the shared decoder: per-layer embeddings, a scalar for each layer, and shared keys and values.

use super::super::parts::{
    Activation, Block, KvSource, Pass, Precision, Transformer, TransformerConfig, is_exact_in_a_mixture,
};
use super::config::{Gemma4Config, PerLayerInputs, Variant};
use super::mixture::Gemma4Mixture;
use crate::io::Config;
use crate::models::{Blocks, Decoder, LayerByLayer, Outline, Packing, Start};
use crate::nn::{Embedding, KvCache, Layer, Linear, Module, RmsNorm, Visitor, module};
use crate::{Param, Result, Tensor};

#[derive(Debug)]
struct Gemma4 {
    transformer: Transformer<Gemma4Block>,
    per_layer_embeddings: Option<PerLayerEmbeddings>,
    /// For each layer, the earlier one whose keys and values it shares.
    shared_kv_layers: Vec<Option<usize>>,
}

/// These give each block a small input of its own for each token.
#[derive(Debug)]
struct PerLayerEmbeddings {
    embed_tokens_per_layer: Embedding,
    per_layer_model_projection: Linear,
    per_layer_projection_norm: RmsNorm,
    width: usize,
}
module!(PerLayerEmbeddings { embed_tokens_per_layer, per_layer_model_projection, per_layer_projection_norm, .. });

#[derive(Debug)]
struct Gemma4Block {
    block: Block,
    mixture: Option<Gemma4Mixture>,
    per_layer_gate: Option<PerLayerGate>,
    layer_scalar: Param,
}

/// How a block takes in its own input.
#[derive(Debug)]
struct PerLayerGate {
    per_layer_input_gate: Linear,
    per_layer_projection: Linear,
    post_per_layer_input_norm: RmsNorm,
    activation: Activation,
}
module!(PerLayerGate { per_layer_input_gate, per_layer_projection, post_per_layer_input_norm, .. });

pub fn build(config: &Config, variant: Variant, start: Start) -> Result<Box<dyn Decoder>> {
    let config = Gemma4Config::read(config, variant)?;
    let hidden_size = config.common.hidden_size;
    let new_gate = |inputs: PerLayerInputs| -> Result<PerLayerGate> {
        Ok(PerLayerGate {
            per_layer_input_gate: start.linear(hidden_size, inputs.hidden_size, false)?,
            per_layer_projection: start.linear(inputs.hidden_size, hidden_size, false)?,
            post_per_layer_input_norm: config.common.norm.build(hidden_size, start)?,
            activation: config.hidden_activation,
        })
    };
    let new_block = |model: &TransformerConfig, layer: usize| {
        Ok(Gemma4Block {
            block: Block::new(&model.blocks[layer], layer, &model.common, start)?,
            mixture: config.experts.map(|experts| Gemma4Mixture::new(&experts, &model.common, start)).transpose()?,
            per_layer_gate: config.per_layer_inputs.map(new_gate).transpose()?,
            layer_scalar: Param::buffer(&Tensor::ones([1], start.device)?),
        })
    };
    let new_embeddings = |inputs: PerLayerInputs| -> Result<PerLayerEmbeddings> {
        let for_all_layers = inputs.hidden_size.saturating_mul(config.layers.len());
        Ok(PerLayerEmbeddings {
            embed_tokens_per_layer: start.embedding(inputs.vocab_size, for_all_layers)?,
            // llama.cpp would ignore a LoRA adapter here.
            per_layer_model_projection: start.linear(hidden_size, for_all_layers, false)?.adapted_only_if_named(),
            per_layer_projection_norm: config.common.norm.build(inputs.hidden_size, start)?,
            width: inputs.hidden_size,
        })
    };
    let shared_layer = |source| if let KvSource::SharedLayer(earlier) = source { Some(earlier) } else { None };
    Ok(Box::new(Gemma4 {
        transformer: Transformer::new(config.model()?, start, new_block)?,
        per_layer_embeddings: config.per_layer_inputs.map(new_embeddings).transpose()?,
        shared_kv_layers: config.layers.iter().map(|layer| shared_layer(layer.kv_source)).collect(),
    }))
}

impl Gemma4 {
    fn forward_pass(&self, tokens: &Tensor, blocks: &Blocks) -> Result<LayerByLayer<'_>> {
        let passes = self.transformer.passes(tokens, blocks)?;
        let x = self.transformer.embed(tokens)?;
        let per_layer_inputs = self.per_layer_inputs(tokens, &x, self.transformer.precision(blocks))?;
        // With a KV cache, layers share through that.
        let mut shared_kv = vec![None; passes.len()];
        Ok(LayerByLayer::new(x, passes.len(), move |layer, x, blocks| {
            let Some(block) = self.transformer.layers.get(layer).cloned() else {
                return self.transformer.finish(x, blocks);
            };
            if !blocks.has_cache() && self.shared_kv_layers.contains(&Some(layer)) {
                let block = block.clone();
                let pass = passes[layer].clone();
                shared_kv[layer] = Some(blocks.run(x, move |x, _| block.block.keys_and_values(x, &pass))?);
            }
            let source = self.shared_kv_layers[layer].unwrap_or(layer);
            let pass = Pass { shared_kv: shared_kv[source].clone(), ..passes[layer].clone() };
            let own_input = per_layer_inputs.as_ref().map(|all| all.select(2, layer)).transpose()?;
            let is_last = layer + 1 == passes.len();
            let own_input = own_input.map(|own| if is_last { blocks.scored(&own) } else { Ok(own) }).transpose()?;
            let same_block = block.clone();
            let same_pass = pass.clone();
            let mixer = move |x: &Tensor, cache: Option<&mut KvCache>| same_block.block.mix(x, &same_pass, cache);
            let feed_forward = move |x: &Tensor| block.feed_forward(x, own_input.as_ref(), &pass);
            if is_last {
                blocks.run_last(x, mixer, feed_forward)
            } else {
                blocks.run(x, move |x, cache| feed_forward(&mixer(x, cache)?))
            }
        }))
    }

    /// `[batch, time, layers, width]`, from the tokens and their embeddings `x`.
    fn per_layer_inputs(&self, tokens: &Tensor, x: &Tensor, precision: Precision) -> Result<Option<Tensor>> {
        let Some(own) = &self.per_layer_embeddings else { return Ok(None) };
        let shape = [tokens.size(0)?, tokens.size(1)?, self.transformer.layers.len(), own.width];
        let projected = precision.input(x)?.through(&own.per_layer_model_projection)?;
        let projected = projected.div((x.size(-1)? as f64).sqrt())?.reshape(shape)?;
        let normalised = own.per_layer_projection_norm.forward(&projected)?;
        let looked_up = self.transformer.look_up(&own.embed_tokens_per_layer, tokens, own.width)?.reshape(shape)?;
        normalised.add(looked_up)?.mul(0.5_f64.sqrt()).map(Some)
    }
}

impl Decoder for Gemma4 {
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
        Packing::Trees
    }

    fn finish_logits(&self, logits: Tensor) -> Result<Tensor> {
        self.transformer.scale_and_cap(logits)
    }

    fn longrope_threshold(&self) -> Option<usize> {
        self.transformer.longrope_threshold()
    }

    fn outgrows_f16(&self) -> bool {
        self.transformer.config.outgrows_f16
    }

    fn is_never_quantized(&self, name: &str) -> bool {
        is_exact_in_a_mixture(name)
    }

    /// Files keep the unused key and value projections of the layers that share another's.
    fn ignores(&self, name: &str) -> bool {
        let parts: Vec<&str> = name.split('.').collect();
        let ["model", "layers", layer, "self_attn", "k_proj" | "v_proj" | "k_norm", _] = parts[..] else {
            return false;
        };
        layer.parse().is_ok_and(|layer: usize| matches!(self.shared_kv_layers.get(layer), Some(Some(_))))
    }
}

impl Gemma4Block {
    /// All that follows attention.
    fn feed_forward(&self, x: &Tensor, own_input: Option<&Tensor>, pass: &Pass) -> Result<Tensor> {
        let mut x = self.block.feed_forward_and(x, pass, |dense| match &self.mixture {
            Some(mixture) => mixture.add_to(&dense, x, pass.precision),
            None => Ok(dense),
        })?;
        if let Some((gate, own_input)) = self.per_layer_gate.as_ref().zip(own_input) {
            x = x.add(gate.forward(&x, own_input, pass.precision))?;
        }
        x.mul(self.layer_scalar.value())
    }
}

impl PerLayerGate {
    fn forward(&self, x: &Tensor, own_input: &Tensor, precision: Precision) -> Result<Tensor> {
        let gated = self.activation.apply(&precision.input(x)?.through(&self.per_layer_input_gate)?)?.mul(own_input)?;
        self.post_per_layer_input_norm.forward(&precision.input(&gated)?.through(&self.per_layer_projection)?)
    }
}

impl Module for Gemma4 {
    fn visit(&self, visitor: &mut Visitor) {
        self.transformer.visit_with(visitor, &self.per_layer_embeddings);
    }
}

impl Module for Gemma4Block {
    fn visit(&self, visitor: &mut Visitor) {
        self.block.visit(visitor);
        self.mixture.visit(visitor);
        self.per_layer_gate.visit(visitor);
        visitor.child("layer_scalar", &self.layer_scalar);
    }
}
