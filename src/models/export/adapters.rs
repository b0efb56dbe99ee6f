//! LoRA adapters as a GGUF file.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::json;

use super::halves::Halves;
use super::{f32_tensor, family_and_metadata, gguf_name, header, in_file_order};
use crate::io::Gguf;
use crate::models::LanguageModel;
use crate::models::expert_files::{GATE_AND_UP, GATE_AND_UP_PARTS, half_of, is_a_stack};
use crate::models::families::gguf::{GgufFamily, TensorInfo};
use crate::nn::{Lora, Module, StateDict};
use crate::{Error, Result, Tensor};

/// Writes a model's LoRA adapters as a file that llama.cpp applies: to the GGUF file that the model was loaded from, or
/// else to one that [`save_gguf`](super::save_gguf) writes.
pub fn save_gguf_adapters(path: impl AsRef<Path>, model: &LanguageModel, lora: &Lora) -> Result<()> {
    let (family, _) = family_and_metadata(&model.config)?;
    lora.check_can_merge()
        .map_err(|error| Error::file(&path, format_args!("llama.cpp cannot apply these adapters: {error}")))?;
    let state = lora.state_dict();
    if let Some(parameter) = state.keys().find(|name| !name.contains(".lora_")) {
        let cause = format_args!("the adapters replace {parameter}, which llama.cpp's cannot; export the whole model");
        return Err(Error::file(&path, cause));
    }
    let stacks = BTreeMap::from_iter(model.named_parameters().into_iter().filter(|(_, param)| is_a_stack(param)));
    let mut factors = StateDict::new();
    let mut file_alpha = None;
    for layer in state.keys().filter_map(|name| name.strip_suffix(".lora_A.weight")) {
        let experts = stacks.get(layer).map(|stack| stack.shape()[0]);
        let name = gguf_name(
            family,
            &if experts.is_some() { layer.into() } else { format!("{layer}.weight") },
            &model.config,
        )?;
        let [a, b] = ["A", "B"].map(|factor| state[&format!("{layer}.lora_{factor}.weight")].clone());
        if family.ignores_lora_on.contains(&TensorInfo::new(&name, a.shape()).kind) {
            let cause = format_args!("llama.cpp would ignore the adapter on {layer}; export the whole model");
            return Err(Error::file(&path, cause));
        }
        // llama.cpp has one alpha, which it divides by each layer's own rank.
        let rank = a.shape()[0] / experts.unwrap_or(1);
        let own_alpha = lora.scale_of(layer).unwrap_or(lora.scale()) * rank as f64;
        let alpha = *file_alpha.get_or_insert(if own_alpha == 0.0 { 1.0 } else { own_alpha });
        let b = b.mul(own_alpha / alpha)?;
        let pairs = match experts {
            Some(experts) => of_experts(name, [a, b], experts, model.has_fused_experts, family)?,
            None => {
                // B has the layer's rows, and A its columns.
                let order =
                    (family.layout)(TensorInfo::new(&name, &[b.shape()[0], a.shape()[1]]), &model.config)?.order;
                let along = |axis: usize| order.as_ref().filter(|order| order.axis == axis);
                let a = in_file_order(a, along(1))?;
                let b = in_file_order(b, along(0))?;
                match Halves::of(&name, b.shape(), family, &model.config)? {
                    Some(halves) => {
                        let of_half = |half: usize| {
                            let b = b.take(0, &Tensor::new(halves.rows(half), b.device())?)?;
                            Ok((halves.names[half].clone(), [a.clone(), b]))
                        };
                        (0..2).map(of_half).collect::<Result<_>>()?
                    }
                    None => vec![(name, [a, b])],
                }
            }
        };
        for (name, [a, b]) in pairs {
            factors.insert(format!("{name}.lora_a"), a);
            factors.insert(format!("{name}.lora_b"), b);
        }
    }
    for fused in &model.fused {
        fused.join_adapters(&mut factors)?;
    }
    let tensors = factors.into_iter().map(|(name, value)| f32_tensor(name, &value)).collect::<Result<_>>()?;
    let mut metadata = header(family, "adapter");
    metadata.insert("general.name".into(), json!(model.name()));
    metadata.insert("adapter.type".into(), json!("lora"));
    metadata.insert("adapter.lora.alpha".into(), json!(file_alpha));
    Gguf::write(path, &metadata, tensors)
}

/// From `peft`'s layout to a pair of factors for each expert. A gate and an up projection that the file has apart share their A.
fn of_experts(
    name: String,
    [a, b]: [Tensor; 2],
    experts: usize,
    is_fused: bool,
    family: &GgufFamily,
) -> Result<Vec<(String, [Tensor; 2])>> {
    let [rows, all_ranks] = b.dims()?;
    let rank = all_ranks / experts;
    let a = a.reshape([experts, rank, a.size(1)?])?;
    let b = b.reshape([rows, rank, experts])?.permute([2, 0, 1])?;
    if is_fused || !name.contains(GATE_AND_UP) {
        return Ok(vec![(name, [a, b])]);
    }
    let of_half = |(half, part): (usize, &str)| {
        let own = Vec::from_iter((0..rows).filter(|&row| half_of(row, rows, family.gate_and_up) == half));
        Ok((name.replace(GATE_AND_UP, part), [a.clone(), b.take(1, &Tensor::new(own, b.device())?)?]))
    };
    GATE_AND_UP_PARTS.into_iter().enumerate().map(of_half).collect()
}
