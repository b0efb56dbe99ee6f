//! Backpropagation: walks the tape from a result to its inputs, applies the rules and sums their contributions.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::gradients::ByLeaf;
use super::rules;
use super::sum::Sum;
use crate::error::ensure;
use crate::tensor::tape::{Context, Contribution, Origin, Record, Rule, Step, is_tracking};
use crate::{Result, Tensor, eval};

/// Which gradients are wanted.
#[derive(Clone, Copy)]
pub enum Goal<'a> {
    /// The gradients of all leaves. The tape is released on the way.
    Leaves,
    /// The gradients of these steps, by every path.
    Through(&'a [u64]),
    /// The gradients of these steps, looking no further back than them.
    UpTo(&'a [u64]),
}

/// The steps that `root` depends on, oldest first, not looking past those that `stop` picks.
pub fn ancestry(root: &Arc<Step>, stop: impl Fn(&Step) -> bool) -> Vec<(Arc<Step>, Origin)> {
    let mut found = Vec::new();
    let mut seen = FxHashSet::default();
    let mut waiting = vec![root.clone()];
    while let Some(step) = waiting.pop() {
        let origin = if stop(&step) { Origin::Leaf } else { step.origin.lock().clone() };
        if let Origin::Op(record) = &origin {
            waiting.extend(input_steps(record).filter(|input| seen.insert(input.id)).cloned());
        }
        found.push((step, origin));
    }
    found.sort_unstable_by_key(|(step, _)| step.id);
    found
}

fn input_steps(record: &Record) -> impl Iterator<Item = &Arc<Step>> {
    record.inputs.iter().filter_map(|input| input.step.as_ref())
}

/// The wanted gradients by step id, given the upstream gradient `dy` of `y`.
pub fn backpropagate(y: &Tensor, dy: &Tensor, goal: Goal) -> Result<ByLeaf> {
    backpropagate_onto(ByLeaf::new(), y, dy, goal)
}

/// The same, added to some earlier `results`. Each is added as soon as it is found, so two whole sets never exist.
pub fn backpropagate_onto(mut results: ByLeaf, y: &Tensor, dy: &Tensor, goal: Goal) -> Result<ByLeaf> {
    let Some(root) = y.step() else { return Ok(results) };
    let targets: FxHashSet<u64> = match goal {
        Goal::Leaves => FxHashSet::default(),
        Goal::Through(ids) | Goal::UpTo(ids) => ids.iter().copied().collect(),
    };
    let oldest = targets.iter().copied().min();
    let mut steps = ancestry(root, |step| match goal {
        Goal::Leaves => false,
        Goal::Through(_) => Some(step.id) <= oldest,
        Goal::UpTo(_) => targets.contains(&step.id),
    });

    let is_target = |step: &Step, origin: &Origin| match goal {
        Goal::Leaves => matches!(origin, Origin::Leaf),
        _ => targets.contains(&step.id),
    };
    let mut useful = FxHashSet::with_capacity_and_hasher(steps.len(), Default::default());
    for (step, origin) in &steps {
        ensure!(
            !matches!(origin, Origin::Released),
            "an earlier backward has released part of this graph; compute it again, detach it, or use grad"
        );
        let leads_to_target =
            matches!(origin, Origin::Op(record) if input_steps(record).any(|x| useful.contains(&x.id)));
        if leads_to_target || is_target(step, origin) {
            useful.insert(step.id);
        }
    }

    let mut sums = FxHashMap::from_iter([(root.id, Sum::of(dy.cast(root.dtype)?))]);
    while let Some((step, origin)) = steps.pop() {
        if let (Goal::Leaves, Origin::Op(_)) = (goal, &origin) {
            *step.origin.lock() = Origin::Released;
        }
        let Some(sum) = sums.remove(&step.id).filter(|_| useful.contains(&step.id)) else { continue };
        let Origin::Op(record) = &origin else {
            let total = with_earlier(sum, &step, &mut results)?;
            results.insert(step.id, total);
            continue;
        };
        let is_target = is_target(&step, &origin);
        record.call.enter(|| -> Result<()> {
            if !is_target && let Some((input, parts)) = sum.parts_of_input(record) {
                let sum = sums.entry(input.id).or_default();
                for (region, part) in parts {
                    sum.add(input, Contribution::Part(region, part))?;
                }
                return Ok(());
            }
            let dy = sum.total(&step)?;
            if matches!(record.rule, Rule::Stage) && !is_tracking() {
                start_found(&dy, &mut sums, &steps, &mut results)?;
            }
            let wanted =
                record.inputs.iter().map(|x| x.step.as_ref().is_some_and(|x| useful.contains(&x.id))).collect();
            apply_rule(&Context { step: &step, record, dy: &dy, wanted }, &mut sums)?;
            if is_target {
                results.insert(step.id, dy);
            }
            Ok(())
        })?;
    }
    Ok(results)
}

/// Starts `dy` and every other gradient so far as one plan, so that what they read can be freed.
fn start_found(
    dy: &Tensor,
    sums: &mut FxHashMap<u64, Sum>,
    steps: &[(Arc<Step>, Origin)],
    earlier: &mut ByLeaf,
) -> Result<()> {
    let mut found = vec![dy.clone()];
    for (step, _) in steps {
        if let Some(sum) = sums.get_mut(&step.id) {
            let total = with_earlier(std::mem::take(sum), step, earlier)?;
            *sum = Sum::of(total.clone());
            found.push(total);
        }
    }
    eval(&found)
}

/// The total of `sum`, and of any `earlier` gradient of its step, which is taken.
fn with_earlier(sum: Sum, step: &Step, earlier: &mut ByLeaf) -> Result<Tensor> {
    let total = sum.total(step)?;
    earlier.remove(&step.id).map_or_else(|| Ok(total.clone()), |earlier| earlier.add(&total))
}

fn apply_rule(context: &Context, sums: &mut FxHashMap<u64, Sum>) -> Result<()> {
    if !context.wanted.contains(&true) {
        return Ok(());
    }
    let inputs = context.record.inputs.iter().zip(&context.wanted);
    for (contribution, (input, &wanted)) in rules::apply(context)?.into_iter().zip(inputs) {
        if wanted
            && let Some(contribution) = contribution
            && let Some(input) = &input.step
        {
            sums.entry(input.id).or_default().add_checked(input, contribution, context.dy)?;
        }
    }
    Ok(())
}
