//! The indexer of Qwen sparse attention. An example's tokens form groups, and each has one key. A query sees the whole groups that
//! score best, up to a budget, and the unfinished one that it is in. No gradient flows through that choice.

use super::super::parts::{CommonConfig, Input, Pass, Rope, RopeConfig};
use super::config::IndexerConfig;
use crate::models::Start;
use crate::nn::{KvCache, Layer, Linear, RmsNorm, module};
use crate::{DType, Result, Tensor, TokenTree, no_grad};

#[derive(Debug)]
pub struct Indexer {
    index_qk_proj: Linear,
    q_layernorm: RmsNorm,
    k_layernorm: RmsNorm,
    rope: Rope,
    /// Where the KV cache has each token's key.
    cache_layer: usize,
    config: IndexerConfig,
}
module!(Indexer { index_qk_proj, q_layernorm, k_layernorm, .. });

/// All the tokens that a pass's queries may see, and where those are among them.
struct History {
    /// `[batch, 1, all, head_dim]`.
    keys: Tensor,
    /// Each one's position in its example, `[all]`.
    positions: Tensor,
    /// `[batch or 1, time, 1]`.
    query_places: Tensor,
}

impl Indexer {
    pub fn new(
        config: IndexerConfig,
        rope: &RopeConfig,
        cache_layer: usize,
        common: &CommonConfig,
        start: Start,
    ) -> Result<Self> {
        let outputs = (config.heads + 1) * config.head_dim;
        Ok(Self {
            index_qk_proj: start.linear(common.hidden_size, outputs, false)?.adapted_only_if_named(),
            q_layernorm: common.norm.build(config.head_dim, start)?,
            k_layernorm: common.norm.build(config.head_dim, start)?,
            rope: Rope::new(rope, start.device)?,
            cache_layer,
            config,
        })
    }

    /// The mask of attention, `[batch, 1, time, keys]`, or `None` while the budget has room for every token.
    pub fn visible(&self, x: &Input, time: usize, pass: &Pass, cache: Option<&mut KvCache>) -> Result<Option<Tensor>> {
        let IndexerConfig { heads, head_dim, budget, group_size } = self.config;
        let earlier = cache.as_ref().map_or(0, |cache| cache.len());
        let longest = pass.tree.as_ref().map_or(earlier + time, TokenTree::longest);
        let is_sparse = longest >= budget + group_size;
        if !is_sparse && cache.is_none() {
            return Ok(None);
        }
        no_grad(|| {
            let projected = x.through(&self.index_qk_proj)?.cast(DType::F32)?;
            let projected = projected.reshape([projected.size(0)?, time, heads + 1, head_dim])?.transpose(1, 2)?;
            let new_keys = projected.slice(1, heads..)?;
            let (keys, row_lengths) = match cache {
                Some(cache) => (cache.append(self.cache_layer, &new_keys)?, cache.row_lengths()),
                None => (new_keys, None),
            };
            let Some(angles) = pass.angles.as_ref().filter(|_| is_sparse) else { return Ok(None) };
            let device = keys.device();
            let history = History {
                positions: match &pass.tree {
                    Some(tree) => tree.depths(),
                    None => Tensor::arange(0, keys.size(2)?, 1, device)?,
                },
                query_places: match row_lengths {
                    Some(lengths) => lengths.reshape([lengths.len(), 1, 1])?,
                    None => Tensor::new(Vec::from_iter(earlier..earlier + time), device)?.reshape([1, time, 1])?,
                },
                keys,
            };
            let queries = angles.apply(&self.q_layernorm.forward(&projected.slice(1, ..heads)?)?)?;
            let scores = self.scores(&queries, &history, longest)?;
            self.choose(&scores, &history).map(Some)
        })
    }

    /// `[batch, time, all]`: for each token, the score of the group that would begin there.
    fn scores(&self, queries: &Tensor, history: &History, longest: usize) -> Result<Tensor> {
        let IndexerConfig { heads, group_size, .. } = self.config;
        let all = history.positions.len();
        let padded = history.keys.pad(&[[0, 0], [0, 0], [0, group_size - 1], [0, 0]], 0.0)?;
        let member = |offset: usize| padded.slice(2, offset..offset + all);
        let mean =
            (1..group_size).try_fold(member(0)?, |sum, offset| sum.add(member(offset)))?.div(group_size as f64)?;
        let angles = self.rope.at_positions(&history.positions, longest)?;
        let group_keys = angles.apply(&self.k_layernorm.forward(&mean)?)?.squeeze(1)?;
        let of_head = |head: usize| queries.select(1, head)?.matmul_transposed(&group_keys, false, true)?.relu();
        (1..heads).try_fold(of_head(0)?, |sum, head| sum.add(of_head(head)))
    }

    /// Tokens after a query, or of another example, may be in the result: attention hides them anyway.
    fn choose(&self, scores: &Tensor, History { positions, query_places, .. }: &History) -> Result<Tensor> {
        let IndexerConfig { budget, group_size, .. } = self.config;
        let places = Tensor::arange(0, positions.len(), 1, scores.device())?;
        let group_starts = places.sub(positions.remainder(group_size as i32))?;
        let is_whole = group_starts.add(group_size as i32 - 1)?.le(query_places)?;
        let example_starts = query_places.sub(positions.take(0, query_places))?;
        let is_candidate = places.eq(&group_starts)?.logical_and(&is_whole)?.logical_and(places.ge(example_starts))?;
        let (_, best) = is_candidate.where_cond(scores, f64::NEG_INFINITY)?.topk(-1, budget / group_size)?;
        let is_best = scores.zeros_like().scatter(-1, &best, &best.ones_like())?.gt(0)?;
        is_whole.where_cond(is_best.take(-1, &group_starts), true)?.unsqueeze(1)
    }
}
