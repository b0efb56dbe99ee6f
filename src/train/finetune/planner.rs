//! Finding the quickest [`Fit`] within some memory. Nothing is estimated: the trainer's own steps run on a device that
//! computes nothing, with one saving more each time.

use super::recipe::Recipe;
use super::task::NextToken;
use crate::data::Dataset;
use crate::distributed::World;
use crate::train::fit::in_words;
use crate::train::learner::Learner;
use crate::train::{Adapters, Fit, FitChoices, Plan, Settings, Setup};
use crate::{AdapterKind, Counters, DType, Device, Error, Format, Result};

/// In a micro-batch. More would make no device quicker.
const MOST_TOKENS: usize = 1 << 17;

struct Trial<'a> {
    learner: Learner<'a>,
    device: Device,
    fit: Fit,
    /// This rank's examples in a step.
    examples: usize,
    trained_bytes: u64,
}

impl Trial<'_> {
    fn new(recipe: &Recipe, fit: Fit, setup: &Setup, device: Device, limit: Option<u64>) -> Result<Self> {
        let settings = Settings { batch: setup.settings.batch.div_ceil(setup.ranks), ..setup.settings.clone() };
        let examples = settings.examples_per_step();
        device.backend().aim_for(limit.unwrap_or(u64::MAX));
        let task = NextToken {
            learnt: recipe.build(fit, &device)?,
            data: Dataset::of_blank_tokens(1, fit.length),
            output: None,
        };
        // In mixed precision, each has a copy in f16.
        let each = if recipe.dtype == DType::F16 { 6 } else { 4 };
        let learner = Learner::new(Box::new(task), &settings, &device, &World::alone())?;
        Ok(Self { trained_bytes: each * learner.parameters() as u64, learner, device, fit, examples })
    }

    /// The first step makes the optimiser's state, so the second is the usual one.
    fn run(&mut self, examples: usize, limit: Option<u64>) -> Result<Plan> {
        self.device.trim();
        self.device.reset_peak_bytes();
        let indices = vec![0; examples];
        let mut before = Counters::default();
        for step in 0..2 {
            before = self.device.counters();
            self.learner.step(step, 1.0, self.learner.upload(&indices, 0)?)?;
        }
        let after = self.device.counters();
        let state: u64 = self.learner.state()[1].1.values().map(|x| x.len() as u64 * x.dtype().bytes()).sum();
        let trained = (self.trained_bytes + state).min(after.live_bytes);
        Ok(Plan {
            fit: self.fit,
            limit,
            refusal: None,
            parts: [
                ("frozen weights", after.live_bytes - trained),
                ("trained weights and optimiser", trained),
                ("activations, gradients and scratch", after.peak_bytes - after.live_bytes),
                ("buffers kept for reuse", after.peak_held_bytes - after.peak_bytes),
            ],
            host_bytes: after.peak_host_bytes,
            uploaded_bytes: after.uploaded_bytes - before.uploaded_bytes,
            dispatches: after.dispatches - before.dispatches,
            flops: after.flops - before.flops,
            tensor_core_flops: after.tensor_core_flops - before.tensor_core_flops,
        })
    }
}

/// The first fit for examples of `length` that needs no more than `limit`, or else the smallest, with the reason.
pub fn search(recipe: &Recipe, length: usize, setup: &Setup, limit: Option<u64>) -> Result<Plan> {
    let mut plan = smallest_within(recipe, length, setup, limit)
        .map_err(|error| with_a_shorter_context(error, recipe, length, setup))?;
    let has_its_own = setup.device.adapter().is_some_and(|adapter| adapter.kind == AdapterKind::Discrete);
    let on_host = plan.host_bytes + if has_its_own { 0 } else { need(&plan) };
    if let Some(limit) = limit.filter(|&limit| need(&plan) > limit) {
        plan.refusal = Some(refusal(recipe, &plan, setup, limit));
    } else if let Some(free) =
        crate::gpu::host_bytes_limit().filter(|&free| on_host > free && !setup.device.is_dry_run())
    {
        let need = in_words(on_host);
        let free = in_words(free);
        let advice = if recipe.adapters.is_some() { "--quantize q4_k, or a smaller model" } else { "--lora 16" };
        plan.refusal = Some(format!("the job needs {need} of the host's memory, and {free} is free; try {advice}"));
    }
    Ok(plan)
}

/// The counts of a whole step of a plan that fits, on the setup's own device, which is a dry run.
pub fn whole_step(recipe: &Recipe, found: &Plan, setup: &Setup) -> Result<Plan> {
    let mut trial = Trial::new(recipe, found.fit, setup, setup.device.clone(), Some(found.peak_bytes()))?;
    trial.run(trial.examples, found.limit)
}

/// The buffers that wait to be reused can always be freed.
fn need(plan: &Plan) -> u64 {
    plan.peak_bytes() - plan.parts[3].1
}

fn smallest_within(recipe: &Recipe, length: usize, setup: &Setup, limit: Option<u64>) -> Result<Plan> {
    let first = recipe.choices.first(
        setup.settings.batch.div_ceil(setup.ranks).min(MOST_TOKENS.div_ceil(length)),
        length,
        recipe.layers,
    );
    let mut trial = Trial::new(recipe, first, setup, setup.device.dry_run_twin()?, limit)?;
    let mut smallest: Option<Plan> = None;
    loop {
        let outcome = trial.run(trial.examples.min(2 * trial.fit.micro_batch), limit);
        let excess = match &outcome {
            Ok(plan) => need(plan).saturating_sub(limit.unwrap_or(u64::MAX)),
            // Such as a tensor that is past the size of one buffer.
            Err(_) if trial.fit.micro_batch > 1 => 1,
            Err(_) => 0,
        };
        // A saving may cost more than it saves.
        let outcome = outcome.map(|plan| smallest.take().filter(|old| need(old) <= need(&plan)).unwrap_or(plan));
        if excess == 0 || !trial.learner.task.save_memory(excess)? {
            return outcome;
        }
        smallest = outcome.ok().or(smallest);
        trial.fit = trial.learner.task.fit().unwrap_or(trial.fit);
    }
}

/// Adds the `--context` that would end the error, if one would.
fn with_a_shorter_context(error: Error, recipe: &Recipe, length: usize, setup: &Setup) -> Error {
    match longest_shorter(length, |length| smallest_within(recipe, length, setup, None).is_ok()) {
        Some(shorter) => Error::job(format_args!(
            "examples of {length} tokens are too long for this device; try --context {shorter}: {error}"
        )),
        None => error,
    }
}

/// The longest of a few lengths below `length` that `works`.
fn longest_shorter(length: usize, works: impl Fn(usize) -> bool) -> Option<usize> {
    let mut shorter = (1..7).map(|halvings| length.next_power_of_two() >> halvings).filter(|&shorter| shorter >= 16);
    // If the shortest does not, none does.
    let shortest = shorter.next_back().filter(|&shortest| works(shortest))?;
    shorter.find(|&length| works(length)).or(Some(shortest))
}

/// Each flag that it names has been tried.
fn refusal(recipe: &Recipe, plan: &Plan, setup: &Setup, limit: u64) -> String {
    let fits = |recipe: &Recipe, length| {
        smallest_within(recipe, length, setup, Some(limit)).is_ok_and(|plan| need(&plan) <= limit)
    };
    let length = plan.fit.length;
    let mut ways = Vec::new();
    let with = |quantize| {
        let usual = Adapters { rank: Some(16), alpha: Some(1.0), ..Adapters::default() };
        Recipe { adapters: Some(Adapters { quantize, ..recipe.adapters.clone().unwrap_or(usual) }), ..recipe.clone() }
    };
    let is_chosen = recipe.choices != FitChoices::default();
    let others = [
        (
            is_chosen,
            Recipe { choices: FitChoices::default(), ..recipe.clone() },
            "leaving out the flags that choose how it fits",
        ),
        (recipe.adapters.is_none() && recipe.source.is_some(), with(None), "--lora 16"),
        (recipe.adapters.as_ref().is_some_and(|x| x.quantize.is_none()), with(Some(Format::Q4_K)), "--quantize q4_k"),
    ];
    ways.extend(
        others
            .iter()
            .filter(|(applies, other, _)| *applies && fits(other, length))
            .map(|(.., words)| words.to_string()),
    );
    ways.extend(longest_shorter(length, |length| fits(recipe, length)).map(|length| format!("--context {length}")));
    ways.push(format!("--memory-budget {}MiB, on a device that has so much", need(plan).div_ceil(1 << 20)));
    let need = in_words(need(plan));
    let limit = in_words(limit);
    let fit = plan.fit;
    format!(
        "the job does not fit: it needs {need} even with {fit}, and there is {limit}. It would fit with {}",
        ways.join(", or with ")
    )
}
