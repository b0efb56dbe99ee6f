//! The heads of grouped-query attention.

use crate::Result;
use crate::io::Config;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub queries: usize,
    /// The number of key-value heads.
    pub kv: usize,
    pub dim: usize,
}

impl Heads {
    /// Far past any published model, and small enough for no product of sizes to overflow.
    const MOST: usize = 1 << 15;

    /// Itself, or an error that names `config`'s file.
    pub fn checked(self, config: &Config) -> Result<Self> {
        let Self { queries, kv, dim } = self;
        if queries > Self::MOST || !queries.is_multiple_of(kv) {
            let cause = format!("num_attention_heads {queries} cannot be shared among num_key_value_heads {kv}");
            return Err(config.error(cause));
        }
        if !(2..=Self::MOST).contains(&dim) || !dim.is_multiple_of(2) {
            return Err(config.error(format!("head_dim is {dim}, and must be even and from 2 to {}", Self::MOST)));
        }
        Ok(self)
    }
}
