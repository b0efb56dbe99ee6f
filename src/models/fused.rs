//! Tensors of a GGUF file that hold the rows of several layers with one input, as llama.cpp's converter may write them.

use super::decoder::Decoder;
use super::families::gguf::TensorNames;
use crate::io::Gguf;
use crate::nn::StateDict;
use crate::{Result, Tensor};

/// A fused tensor's name within a block, and its parts' in order.
const KINDS: [(&str, &[&str]); 5] = [
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
    ("hc_attn_down_inject", &["hc_attn_down", "hc_attn_inject"]),
    ("hc_ffn_down_inject", &["hc_ffn_down", "hc_ffn_inject"]),
];

#[derive(Debug)]
pub struct Fused {
    name: String,
    rows: usize,
    /// Any rows after theirs are of no use to the model.
    parts: Vec<Part>,
}

#[derive(Debug)]
struct Part {
    /// What the file would call it if it stood alone.
    name: String,
    rows: usize,
}

/// Replaces each fused tensor of `file` with the parts that `decoder` has, and lists them.
pub fn split(file: &mut Gguf, names: &TensorNames, decoder: &dyn Decoder) -> Result<Vec<Fused>> {
    let params = std::collections::BTreeMap::from_iter(decoder.named_parameters());
    let rows_in_model = |name: &str| params.get(&names.in_transformers(name)?)?.shape().first().copied();
    let is_ignored = |name: &str| names.in_transformers(name).is_some_and(|name| decoder.ignores(&name));
    let mut all = Vec::new();
    for layer in 0..decoder.outline().layers {
        for ((kind, part_kinds), ending) in KINDS.into_iter().flat_map(|kind| [(kind, "weight"), (kind, "bias")]) {
            let full_name = |kind: &str| format!("blk.{layer}.{kind}.{ending}");
            let name = full_name(kind);
            // Phi-3's and GPT-2's own layers are fused.
            let shape = file.shape(&name).filter(|_| rows_in_model(&name).is_none());
            let Some(&rows) = shape.and_then(<[_]>::first) else { continue };
            let part_names = Vec::from_iter(part_kinds.iter().map(|kind| full_name(kind)));
            let part = |name: &String| Some(Part { name: name.clone(), rows: rows_in_model(name)? });
            let parts = Vec::from_iter(part_names.iter().map_while(part));
            let used: usize = parts.iter().map(|part| part.rows).sum();
            let has_unused_parts = part_names.get(parts.len()).is_some_and(|name| is_ignored(name));
            if used != rows && !(used < rows && has_unused_parts) {
                return Err(file.metadata.error(format_args!("{name} has {rows} rows, and the model needs {used}")));
            }
            file.split_rows(&name, parts.iter().map(|part| (&*part.name, part.rows)))?;
            all.push(Fused { name, rows, parts });
        }
    }
    Ok(all)
}

impl Fused {
    /// Replaces the LoRA factors of its parts with one pair, since llama.cpp finds a layer by its tensor's name. The `A`s
    /// are stacked, and the `B`s lie along a diagonal.
    pub fn join_adapters(&self, factors: &mut StateDict) -> Result<()> {
        let mut all_a = Vec::new();
        let mut all_b = Vec::new();
        let mut first_row = 0;
        for Part { name, rows } in &self.parts {
            if let Some(a) = factors.remove(&format!("{name}.lora_a"))
                && let Some(b) = factors.remove(&format!("{name}.lora_b"))
            {
                all_a.push(a);
                all_b.push(b.pad(&[[first_row, self.rows - first_row - rows], [0, 0]], 0.0)?);
            }
            first_row += rows;
        }
        if !all_a.is_empty() {
            // llama.cpp divides alpha by each layer's own rank, which has grown by this factor.
            let b = Tensor::concat(&all_b, 1)?.mul(all_b.len() as f64)?;
            factors.insert(format!("{}.lora_a", self.name), Tensor::concat(&all_a, 0)?);
            factors.insert(format!("{}.lora_b", self.name), b);
        }
        Ok(())
    }
}
