//! What would make a fine-tune fit its device. Each remedy for a lack of VRAM is tried before it is named.

use super::recipe::Recipe;
use crate::setting::{CONTEXT, LORA, QUANTIZE, TOKENS};
use crate::train::jobs::subject::{AdapterSpec, GrpoSpec, ObjectiveSpec};
use crate::train::memory::Shortage;
use crate::train::planner::Planner;
use crate::train::{MemoryOptions, PlanReport};
use crate::{Error, Format, Result};

const USUAL_RANK: usize = 16;

/// [`Recipe::search`], with the remedies if nothing fits.
pub fn search(recipe: &Recipe, planner: &Planner, length: usize, limit: Option<u64>) -> Result<PlanReport> {
    let mut fitted = match recipe.search(planner, length, limit) {
        Ok(fitted) => fitted,
        Err(error) => return Err(with_a_shorter_context(error, recipe, planner, length)),
    };
    fitted.remedies = match fitted.shortage {
        None => Vec::new(),
        Some(Shortage::Device { limit }) => for_the_device(recipe, planner, length, limit),
        Some(Shortage::Host { .. }) if recipe.adapters.is_some() => vec![QUANTIZE.set_to("q4_k")],
        Some(Shortage::Host { .. }) => vec![LORA.set_to(USUAL_RANK)],
    };
    Ok(fitted)
}

fn for_the_device(recipe: &Recipe, planner: &Planner, length: usize, limit: u64) -> Vec<String> {
    let fits = |recipe: &Recipe, planner: &Planner, length| {
        recipe.search(planner, length, Some(limit)).is_ok_and(|fitted| fitted.usage.needed_bytes() <= limit)
    };
    let with_adapters = |adapters| Recipe { adapters: Some(adapters), ..recipe.clone() };
    let mut remedies = Vec::new();
    let unconstrained = Planner { options: MemoryOptions::default(), ..*planner };
    if planner.options != unconstrained.options && fits(recipe, &unconstrained, length) {
        remedies.push("leaving out the settings that choose how it fits".into());
    }
    let usual_lora = AdapterSpec { rank: Some(USUAL_RANK), alpha: Some(1.0), ..AdapterSpec::default() };
    if recipe.adapters.is_none() && recipe.files.is_some() && fits(&with_adapters(usual_lora), planner, length) {
        remedies.push(LORA.set_to(USUAL_RANK));
    }
    if let Some(adapters) = recipe.adapters.clone().filter(|adapters| adapters.quantize.is_none())
        && fits(&with_adapters(AdapterSpec { quantize: Some(Format::Q4_K), ..adapters }), planner, length)
    {
        remedies.push(QUANTIZE.set_to("q4_k"));
    }
    if let Some(shorter) = longest_shorter(length, |length| fits(recipe, planner, length)) {
        remedies.push(CONTEXT.set_to(shorter / recipe.sides()));
    }
    if let ObjectiveSpec::Grpo(spec) = &recipe.objective {
        let with_tokens =
            |tokens| Recipe { objective: ObjectiveSpec::Grpo(GrpoSpec { tokens, ..spec.clone() }), ..recipe.clone() };
        let fewer = longest_shorter(spec.tokens, |tokens| fits(&with_tokens(tokens), planner, length));
        remedies.extend(fewer.map(|tokens| TOKENS.set_to(tokens)));
    }
    remedies
}

/// Adds the context that would end the error, if one would.
fn with_a_shorter_context(error: Error, recipe: &Recipe, planner: &Planner, length: usize) -> Error {
    let Some(shorter) = longest_shorter(length, |length| recipe.search(planner, length, None).is_ok()) else {
        return error;
    };
    let context = CONTEXT.set_to(shorter / recipe.sides());
    Error::job(format_args!("examples of {length} tokens are too long for this device; try {context}: {error}"))
}

/// The longest of a few lengths below `length` that `works`.
fn longest_shorter(length: usize, works: impl Fn(usize) -> bool) -> Option<usize> {
    let mut shorter = (1..7).map(|halvings| length.next_power_of_two() >> halvings).filter(|&shorter| shorter >= 16);
    // If the shortest does not, none does.
    let shortest = shorter.next_back().filter(|&shortest| works(shortest))?;
    shorter.find(|&length| works(length)).or(Some(shortest))
}
