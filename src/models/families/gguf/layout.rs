//! How a tensor of a GGUF file differs from the same one in `transformers`.

use super::super::parts::Heads;

#[derive(Clone, Copy)]
pub struct TensorInfo<'a> {
    /// Its name in the file, without the block and the ending: `attn_q` for `blk.3.attn_q.weight`.
    pub kind: &'a str,
    pub is_in_a_block: bool,
    /// Whether it has a matrix for each expert.
    pub is_a_stack: bool,
    /// The sizes of its first and last axes.
    pub rows: usize,
    pub columns: usize,
}

impl<'a> TensorInfo<'a> {
    pub fn new(name: &'a str, shape: &[usize]) -> Self {
        let is_in_a_block = name.starts_with("blk.");
        let within = if is_in_a_block { name.splitn(3, '.').last().unwrap_or_default() } else { name };
        Self {
            kind: within.rsplit_once('.').map_or(within, |(kind, _)| kind),
            is_in_a_block,
            is_a_stack: shape.len() == 3 && name.ends_with("_exps.weight"),
            rows: shape.first().copied().unwrap_or(1),
            columns: shape.last().copied().unwrap_or(1),
        }
    }
}

#[derive(Clone, Default)]
pub struct Layout {
    pub order: Option<Order>,
    pub conversion: Option<Conversion>,
    pub is_transposed: bool,
    /// Whether the file lacks an axis of size 1 before the last.
    pub is_squeezed: bool,
}

/// For each index along an axis in `transformers`, the index in the file.
#[derive(Clone)]
pub struct Order {
    pub axis: usize,
    pub places: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct Conversion {
    pub from_file: fn(f32) -> f32,
    pub to_file: fn(f32) -> f32,
    /// What `to_file`'s result is then multiplied by, to make up for a setting that the file cannot hold.
    pub gain: f32,
}

impl Conversion {
    /// llama.cpp has no zero-centred norm, so the file holds `1 + weight`.
    pub const ZERO_CENTRED_NORM: Self = Self { from_file: |x| x - 1.0, to_file: |x| x + 1.0, gain: 1.0 };
}

impl Layout {
    /// For Llama's architecture, whose RoPE in llama.cpp rotates neighbouring features together, where `transformers`
    /// pairs the two halves of a head.
    pub fn with_interleaved_rope(tensor: TensorInfo, heads: Heads) -> Self {
        let heads = match tensor.kind {
            "attn_q" => heads.queries,
            "attn_k" => heads.kv,
            _ => return Self::default(),
        };
        let dim = (tensor.rows / heads).max(1);
        let half = (dim / 2).max(1);
        let places = (0..tensor.rows).map(|row| row - row % dim + 2 * (row % dim % half) + row % dim / half).collect();
        Self { order: Some(Order { axis: 0, places }), ..Self::default() }
    }
}
