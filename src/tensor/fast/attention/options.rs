//! What a user can ask of attention.

use super::TokenTree;
use crate::Tensor;

/// Which keys each query of [`Tensor::attention`] sees, and how it weighs them.
///
/// A key is attended to only if every option allows it, and a query with no such key gives zeros. A masked key or value
/// affects neither the result nor the gradients, even if it is NaN or infinite.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    pub(crate) causal: bool,
    pub(crate) window: Option<usize>,
    pub(crate) tree: Option<TokenTree>,
    pub(crate) filled: Option<usize>,
    pub(crate) visible: Option<Tensor>,
    pub(crate) key_lengths: Option<Tensor>,
    pub(crate) bias: Option<Tensor>,
    pub(crate) sinks: Option<Tensor>,
    pub(crate) scale: Option<f64>,
    pub(crate) softcap: Option<f64>,
    pub(crate) dropout: f64,
}

impl AttentionOptions {
    /// Every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to apply a causal mask, aligned at the end: the last query sees every key, and each earlier query one
    /// fewer.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// A sliding window: each query sees only the last `keys` of those that [`causal`](Self::causal) would show it.
    pub fn window(self, keys: usize) -> Self {
        Self { window: Some(keys), ..self }
    }

    /// For a packed row, whose queries and keys are the tokens of `tree`: each sees itself and its ancestors. A
    /// [`window`](Self::window) is then measured in depths. Tiles that the tree hides are skipped.
    pub fn tree(self, tree: &TokenTree) -> Self {
        Self { tree: Some(tree.clone()), ..self }
    }

    /// For a KV cache: attends to the first `keys` keys and values only. Unlike a slice, this reuses one plan as the
    /// number grows with each token.
    pub fn filled(self, keys: usize) -> Self {
        Self { filled: Some(keys), ..self }
    }

    /// A bool mask that broadcasts to `[…, queries, keys]`, true where a query may see a key.
    pub fn visible(self, mask: &Tensor) -> Self {
        Self { visible: Some(mask.clone()), ..self }
    }

    /// An i32 tensor `[batch]`: how many keys each sequence has before its padding.
    pub fn key_lengths(self, lengths: &Tensor) -> Self {
        Self { key_lengths: Some(lengths.clone()), ..self }
    }

    /// Floats that broadcast to `[…, queries, keys]` and are added to the scaled scores. They get a gradient, and -∞
    /// hides a key.
    pub fn bias(self, bias: &Tensor) -> Self {
        Self { bias: Some(bias.clone()), ..self }
    }

    /// Attention sinks, `[heads]`: a score for each head that joins every softmax, with a value of zero. They get a gradient.
    pub fn sinks(self, scores: &Tensor) -> Self {
        Self { sinks: Some(scores.clone()), ..self }
    }

    /// Makes each scaled score `cap · tanh(score / cap)`, before any bias. This runs in the composed form, which is slower.
    pub fn softcap(self, cap: f64) -> Self {
        Self { softcap: Some(cap), ..self }
    }

    /// What the dot products of queries and keys are multiplied by, in place of `1 / √width`.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Zeroes each weight with this probability, and scales up the rest. In evaluation, leave it at 0.
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: probability, ..self }
    }
}
