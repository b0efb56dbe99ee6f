//! The ways in which files keep a layer's experts. A model has one stack for their gates and up projections, and one for the rest.

use std::collections::BTreeSet;

use crate::nn::{Join, Weights};
use crate::{Param, Result};

/// The ends of some names in Granite's files, and in the model.
const GRANITE_NAMES: [[&str; 2]; 3] = [
    ["block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"],
    ["block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"],
    ["block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"],
];

/// What a GGUF file calls the gates and up projections together, and then apart.
pub const GATE_AND_UP: &str = "ffn_gate_up_exps";
pub const GATE_AND_UP_PARTS: [&str; 2] = ["ffn_gate_exps", "ffn_up_exps"];

/// Whether a parameter has a matrix for each expert. A depthwise filter has three axes too.
pub fn is_a_stack(param: &Param) -> bool {
    matches!(param.shape(), [_, rows, _] if *rows > 1)
}

pub fn name_in_model(name: &str) -> String {
    GRANITE_NAMES.iter().fold(name.to_owned(), |name, [in_file, in_model]| name.replace(in_file, in_model))
}

pub fn name_in_file(name: &str) -> String {
    GRANITE_NAMES.iter().fold(name.to_owned(), |name, [in_file, in_model]| name.replace(in_model, in_file))
}

/// Stacks the experts of a file that has tensors for each, as in `experts.7.up_proj.weight`.
pub fn stack_experts(weights: &mut Weights) -> Result<()> {
    let names = BTreeSet::from_iter(weights.shapes().map(|(name, _)| name.to_owned()));
    for layer in names
        .iter()
        .filter_map(|name| name.strip_suffix(".0.down_proj.weight"))
        .filter(|layer| layer.ends_with(".experts"))
    {
        let name_of = |expert: usize, part: &str| format!("{layer}.{expert}.{part}.weight");
        let has_any = |&expert: &usize| {
            ["gate_proj", "up_proj", "down_proj"].iter().any(|part| names.contains(&name_of(expert, part)))
        };
        let count = (0..).take_while(has_any).count();
        for expert in 0..count {
            let parts = ["gate_proj", "up_proj"].map(|part| name_of(expert, part));
            weights.join(&name_of(expert, "gate_up_proj"), &parts, Join::Concatenated(0))?;
        }
        for part in ["gate_up_proj", "down_proj"] {
            let parts = Vec::from_iter((0..count).map(|expert| name_of(expert, part)));
            weights.join(&format!("{layer}.{part}"), &parts, Join::Stacked)?;
        }
    }
    Ok(())
}

/// 0 if a `row` of an expert's `rows` is its gate's, and 1 if it is its up projection's.
pub fn half_of(row: usize, rows: usize, how: Join) -> usize {
    if matches!(how, Join::Interleaved(_)) { row % 2 } else { 2 * (row % rows) / rows }
}
