//! A row of tokens that holds several sequences, with each shared prefix in it once.

use std::ops::Range;
use std::sync::Arc;

use crate::error::ensure;
use crate::tensor::call::named;
use crate::{Device, Result, Tensor};

/// The sides that a tile of attention may have. The table has the [`Extent`] of every aligned run of each.
const TILE_SIDES: [usize; 4] = [8, 16, 32, 64];
const LARGEST_SIDE: usize = 64;

/// The shape of a forest of tokens that lie in a row, depth first. Each token sees itself and its ancestors, and its
/// position is its depth. That is sequence packing if no token forks, and prefix sharing where one does.
///
/// ```
/// # use tilegrad::{AttentionOptions, Device, Tensor, TokenTree};
/// # let device = Device::cpu();
/// // A prompt of two tokens with two answers, and then another sequence.
/// let tree = TokenTree::new(&[0, 1, 2, 3, 2, 0, 1], &device)?;
/// let x = Tensor::randn([1, 4, 7, 8], &device)?;
/// let y = x.attention(&x, &x, AttentionOptions::new().tree(&tree))?;
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TokenTree {
    tokens: Arc<[Token]>,
    /// i32, as `shaders/attention.wgsl` reads it: the ends, the depths, and the extents for each side of a tile.
    pub(crate) table: Tensor,
}

#[derive(Clone, Copy, Debug)]
struct Token {
    depth: usize,
    /// One past the last token below it. So token `i` sees token `j` exactly when `j <= i < end`.
    end: usize,
}

/// The bounds of some tokens' ends and depths.
struct Extent {
    last_end: usize,
    first_end: usize,
    shallowest: usize,
    deepest: usize,
}

impl Extent {
    fn of(tokens: &[Token]) -> Self {
        let ends = tokens.iter().map(|token| token.end);
        let depths = tokens.iter().map(|token| token.depth);
        Self {
            last_end: ends.clone().max().unwrap_or(0),
            first_end: ends.min().unwrap_or(0),
            shallowest: depths.clone().min().unwrap_or(0),
            deepest: depths.max().unwrap_or(0),
        }
    }
}

impl TokenTree {
    /// From each token's depth. A root's is 0, and any other's parent is the last token before it that is one less deep.
    #[track_caller]
    pub fn new(depths: &[usize], device: &Device) -> Result<Self> {
        named("TokenTree::new", &[], || {
            let mut tokens = Vec::from_iter(depths.iter().map(|&depth| Token { depth, end: depths.len() }));
            let mut ancestors: Vec<usize> = Vec::new();
            for (place, &depth) in depths.iter().enumerate() {
                ensure!(depth <= ancestors.len(), "token {place} has the depth {depth}, and no parent");
                for finished in ancestors.drain(depth..) {
                    tokens[finished].end = place;
                }
                ancestors.push(place);
            }
            Ok(Self { table: Tensor::new(table(&tokens), device)?, tokens: tokens.into() })
        })
    }

    /// The number of tokens.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether it has no tokens.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// The length of its longest sequence.
    pub fn longest(&self) -> usize {
        self.tokens.iter().map(|token| token.depth + 1).max().unwrap_or(0)
    }

    /// Each token's position in its sequence, as i32 `[len]`.
    pub fn depths(&self) -> Tensor {
        self.table.narrow(0, self.stride(), self.len())
    }

    pub(crate) fn ends(&self) -> Tensor {
        self.table.narrow(0, 0, self.len())
    }

    /// The distance in the table from a token's end to its depth.
    pub(crate) fn stride(&self) -> usize {
        stride(self.len())
    }

    /// How many keys all its queries see together, within `window` positions.
    pub(crate) fn visible_pairs(&self, window: usize) -> usize {
        self.tokens.iter().map(|token| window.min(token.depth + 1)).sum()
    }

    /// One past the last query that sees any of these `keys`, within `window` positions.
    pub(crate) fn last_to_see(&self, keys: Range<usize>, window: usize) -> usize {
        let Extent { last_end, deepest, .. } = Extent::of(&self.tokens[keys]);
        self.tokens[..last_end].iter().rposition(|token| token.depth < deepest + window).map_or(0, |last| last + 1)
    }
}

/// A tile may reach past the last token.
fn stride(len: usize) -> usize {
    len.next_multiple_of(LARGEST_SIDE) + LARGEST_SIDE
}

fn table(tokens: &[Token]) -> Vec<usize> {
    let stride = stride(tokens.len());
    let mut table = vec![0; 2 * stride];
    for (place, token) in tokens.iter().enumerate() {
        table[place] = token.end;
        table[stride + place] = token.depth;
    }
    for side in TILE_SIDES {
        let runs = tokens.chunks(side).chain(std::iter::repeat(&[][..])).take(stride / side);
        for Extent { last_end, first_end, shallowest, deepest } in runs.map(Extent::of) {
            table.extend([last_end, first_end, shallowest, deepest]);
        }
    }
    table
}
