//! Which rows of the n-gram table a token reads. The hash needs 64 bits and the table is on disk, so the host computes it.

/// A token has one row for each head. The first heads hash its bigram, the next its trigram, and so on.
#[derive(Clone, Debug)]
pub struct NgramHash {
    /// For the token, and for each one further back.
    pub multipliers: Vec<u64>,
    /// The rows of each head, which follow one another in the table.
    pub head_sizes: Vec<usize>,
    /// The token that ends a text. It stands for all that comes before one.
    pub boundary: i32,
}

impl NgramHash {
    /// Odd numbers from SplitMix64, small enough that no product with a token overflows an i64.
    pub fn multipliers(order: usize, seed: u64, table: usize, vocab_size: usize) -> Vec<u64> {
        const GOLDEN_GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;
        const SEEDS_BETWEEN_TABLES: u64 = 10_007;
        let bound = (i64::MAX as u64 / vocab_size as u64 / 2).max(1);
        let seed = seed.wrapping_add(SEEDS_BETWEEN_TABLES * table as u64);
        let draw = |count: u64| {
            let mut x = seed.wrapping_add(GOLDEN_GAMMA.wrapping_mul(count));
            x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
            x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
            2 * ((x ^ (x >> 31)) % bound) + 1
        };
        // The first draw is not used.
        (2..).take(order).map(draw).collect()
    }

    /// Every head of every table has a prime of its own, from `least` up.
    pub fn head_sizes(least: usize, table: usize, heads: usize) -> Vec<usize> {
        let is_prime = |&number: &usize| (2..=number.isqrt()).all(|factor| !number.is_multiple_of(factor));
        (least.max(2)..).filter(is_prime).skip(table * heads).take(heads).collect()
    }

    pub fn rows(&self) -> usize {
        self.head_sizes.iter().sum()
    }

    /// Each head's first row.
    pub fn offsets(&self) -> Vec<usize> {
        (0..self.head_sizes.len()).map(|head| self.head_sizes[..head].iter().sum()).collect()
    }

    /// How many tokens before its own an n-gram can have.
    pub fn reach(&self) -> usize {
        self.multipliers.len() - 1
    }

    /// The rows of the last token of `text`, of which only so many `earlier` ones belong to its example.
    pub fn rows_of_last(&self, text: &[i32], earlier: usize) -> impl Iterator<Item = usize> {
        let heads_per_order = self.head_sizes.len() / self.reach();
        let mut backwards = text.iter().rev().copied();
        let own = backwards.next();
        let before = backwards.take(earlier).take_while(|&token| token != self.boundary);
        let tokens = own.into_iter().chain(before).chain(std::iter::repeat(self.boundary));
        let hashes = tokens.zip(&self.multipliers).scan(0, |hash: &mut u64, (token, multiplier)| {
            *hash ^= multiplier.wrapping_mul(token as u64);
            Some(*hash)
        });
        let of_each_head = hashes.skip(1).flat_map(move |hash| std::iter::repeat_n(hash, heads_per_order));
        of_each_head.zip(&self.head_sizes).scan(0, |offset: &mut usize, (hash, &size)| {
            let row = *offset + (hash % size as u64) as usize;
            *offset += size;
            Some(row)
        })
    }
}
