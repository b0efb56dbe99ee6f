//! Running a decoder's blocks: with a KV cache or on a packed row, and as the memory plan says.

use crate::nn::{KvCache, MemoryPlan, SharedUploads};
use crate::{DType, Result, Tensor, TokenTree, selective_checkpoint};

/// Runs a decoder's blocks in one forward pass: with the KV cache if there is one, and as the memory plan says.
#[derive(Debug)]
pub struct Blocks<'a> {
    /// The type of the activations.
    pub dtype: DType,
    pub(super) plan: &'a MemoryPlan,
    pub(super) cache: Option<&'a mut KvCache>,
    pub(super) row: Option<&'a RowLayout>,
    /// How many blocks have yet to run. It is the last ones that keep their activations.
    pub(super) remaining: usize,
    /// The layer that is running, if other passes share its uploads.
    pub(super) shared: Option<(SharedUploads, usize)>,
}

/// Where the examples are in a packed row.
#[derive(Debug)]
pub(super) struct RowLayout {
    pub tree: TokenTree,
    /// The place of the token before each label, as i32. A token where the tree forks may come several times. It is padded
    /// to a length that few others share, so that no plan has both the row's length and the number of its labels.
    pub scored: Tensor,
    /// How many of those have a label.
    pub labels: usize,
}

/// A forward pass that has yet to run its layers, from [`Decoder::layer_by_layer`](super::Decoder::layer_by_layer).
pub struct LayerByLayer<'a> {
    x: Tensor,
    layers: usize,
    layer: Box<RunLayer<'a>>,
}

type RunLayer<'a> = dyn FnMut(usize, &Tensor, &mut Blocks) -> Result<Tensor> + 'a;

impl<'a> LayerByLayer<'a> {
    /// `layer` is given each number below `layers` in turn, with `x` or its own last result. The number after those asks it
    /// for the hidden states.
    pub fn new(
        x: Tensor,
        layers: usize,
        layer: impl FnMut(usize, &Tensor, &mut Blocks) -> Result<Tensor> + 'a,
    ) -> Self {
        Self { x, layers, layer: Box::new(layer) }
    }

    /// Runs all of it, and gives the hidden states.
    pub fn run(mut self, mut blocks: Blocks) -> Result<Tensor> {
        for layer in 0..=self.layers {
            self.advance(layer, &mut blocks)?;
        }
        Ok(self.x)
    }

    /// Runs each layer of all the `passes` before the next, so that a streamed one is uploaded once each way.
    pub(super) fn run_together(mut passes: Vec<(Self, Blocks)>) -> Result<Vec<Tensor>> {
        let uploads = SharedUploads::default();
        for layer in 0..=passes.first().map_or(0, |(pass, _)| pass.layers) {
            for (pass, blocks) in &mut passes {
                blocks.shared = Some((uploads.clone(), layer));
                pass.advance(layer, blocks)?;
            }
        }
        Ok(passes.into_iter().map(|(pass, _)| pass.x).collect())
    }

    fn advance(&mut self, layer: usize, blocks: &mut Blocks) -> Result<()> {
        self.x = (self.layer)(layer, &self.x, blocks)?;
        Ok(())
    }
}

impl Blocks<'_> {
    /// The position of the first token, unless it has [`positions`](Self::positions).
    pub fn start(&self) -> usize {
        self.cache.as_ref().map_or(0, |cache| cache.len())
    }

    /// Each token's position, as i32 `[batch, time]`, where they do not just count on from [`start`](Self::start): in a
    /// packed row, or in sequences of different lengths.
    pub fn positions(&self) -> Result<Option<Tensor>> {
        match self.tree() {
            Some(tree) => tree.depths().unsqueeze(0).map(Some),
            None => self.cache.as_ref().and_then(|cache| cache.row_lengths()).map(|x| x.unsqueeze(1)).transpose(),
        }
    }

    /// The tree of a packed row.
    pub fn tree(&self) -> Option<&TokenTree> {
        self.row.map(|row| &row.tree)
    }

    /// Of `x`, `[batch, time, …]`, the tokens that the loss needs: in a packed row those before a label, and otherwise all.
    pub fn scored(&self, x: &Tensor) -> Result<Tensor> {
        let Some(row) = self.row else { return Ok(x.clone()) };
        let padded = self.plan.end_block(x.take(1, &row.scored)?)?;
        self.plan.end_block(padded.slice(1, ..row.labels)?.mul(1)?)
    }

    /// Whether the pass has a KV cache, and so no gradient.
    pub fn has_cache(&self) -> bool {
        self.cache.is_some()
    }

    /// That cache, to read outside a block.
    pub fn cache(&self) -> Option<&KvCache> {
        self.cache.as_deref()
    }

    /// Runs a block, which gradient checkpointing may run again.
    pub fn run(
        &mut self,
        x: &Tensor,
        block: impl Fn(&Tensor, Option<&mut KvCache>) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let shared = self.shared.clone();
        let block = move |x: &Tensor, cache: Option<&mut KvCache>| match &shared {
            Some((uploads, layer)) => uploads.during(*layer, || block(x, cache)),
            None => block(x, cache),
        };
        // The halves of the last block count as one.
        let from_end = self.remaining.max(1);
        self.remaining = from_end - 1;
        let y = match self.cache.as_deref_mut() {
            None if from_end > self.plan.selective_blocks => return self.plan.run_block(x, move |x| block(x, None)),
            None if from_end > self.plan.kept_blocks => selective_checkpoint(&[x], move |x| block(&x[0], None)),
            cache => block(x, cache),
        };
        self.plan.end_block(y?)
    }

    /// Runs a decoder's last block, whose `feed_forward` needs only the [scored](Self::scored) tokens.
    pub fn run_last(
        &mut self,
        x: &Tensor,
        mixer: impl Fn(&Tensor, Option<&mut KvCache>) -> Result<Tensor> + Send + Sync + 'static,
        feed_forward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        if self.row.is_none() {
            return self.run(x, move |x, cache| feed_forward(&mixer(x, cache)?));
        }
        let mixed = self.run(x, mixer)?;
        self.run(&self.scored(&mixed)?, move |x, _| feed_forward(x))
    }
}
