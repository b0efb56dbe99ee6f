//! The walk from a result back to its inputs, which applies the rules and adds up their contributions.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::context::{Context, Contribution};
use super::rules;
use crate::error::ensure;
use crate::kernel::Reduction;
use crate::layout::{broadcast_axes, broadcast_shapes};
use crate::tensor::call::check_anomaly;
use crate::tensor::tape::{Origin, Record, Step};
use crate::{Result, Tensor};

/// Which gradients are wanted.
#[derive(Clone, Copy)]
pub enum Goal<'a> {
    /// Those of all leaves. The record is released on the way.
    Leaves,
    /// Those of these steps, by every path.
    Through(&'a [u64]),
    /// Those of these steps, looking no further back than them.
    UpTo(&'a [u64]),
}

/// The steps that `root` depends on, oldest first, not looking past those that `stop` picks.
pub fn ancestry(root: &Arc<Step>, stop: impl Fn(&Step) -> bool) -> Vec<(Arc<Step>, Origin)> {
    let (mut found, mut seen, mut waiting) = (Vec::new(), FxHashSet::default(), vec![root.clone()]);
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

/// The wanted gradients by step id, given the gradient `dy` of `y`.
pub fn backpropagate(y: &Tensor, dy: &Tensor, goal: Goal) -> Result<FxHashMap<u64, Tensor>> {
    let mut results = FxHashMap::default();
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
    let mut useful = FxHashSet::default();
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

    let mut sums = FxHashMap::from_iter([(root.id, dy.clone())]);
    while let Some((step, origin)) = steps.pop() {
        if let (Goal::Leaves, Origin::Op(_)) = (goal, &origin) {
            *step.origin.lock() = Origin::Released;
        }
        let Some(dy) = sums.remove(&step.id) else { continue };
        if let Origin::Op(record) = &origin {
            let wanted =
                record.inputs.iter().map(|x| x.step.as_ref().is_some_and(|x| useful.contains(&x.id))).collect();
            let context = Context { step: &step, record, dy: &dy, wanted };
            record.call.enter(|| apply_rule(&context, &mut sums))?;
        }
        if is_target(&step, &origin) {
            results.insert(step.id, dy);
        }
    }
    Ok(results)
}

fn apply_rule(context: &Context, sums: &mut FxHashMap<u64, Tensor>) -> Result<()> {
    if !context.wanted.contains(&true) {
        return Ok(());
    }
    for ((contribution, input), &wanted) in
        rules::apply(context)?.into_iter().zip(&context.record.inputs).zip(&context.wanted)
    {
        let (Some(contribution), Some(input), true) = (contribution, &input.step, wanted) else { continue };
        let earlier = sums.remove(&input.id);
        let sum = match contribution {
            Contribution::Whole(gradient) => {
                let gradient = sum_to(&gradient, &input.shape)?.cast(input.dtype)?;
                earlier.as_ref().map_or(Ok(gradient.clone()), |earlier| earlier.add(&gradient))?
            }
            Contribution::Part(region, gradient) => match &earlier {
                Some(earlier) => earlier.update(region, &gradient, true)?,
                None => {
                    let overlaps = region.overlapping_axis().is_some();
                    Tensor::constant(0.0, input.dtype, &input.shape, &input.device)
                        .update(region, &gradient, overlaps)?
                }
            },
        };
        let terms: SmallVec<[&Tensor; 2]> = [context.dy].into_iter().chain(&earlier).collect();
        check_anomaly("the gradient of ", &terms, &sum)?;
        sums.insert(input.id, sum);
    }
    Ok(())
}

/// Undoes broadcasting: sums `gradient` over the axes that `shape` lacks or has as 1.
pub fn sum_to(gradient: &Tensor, shape: &[usize]) -> Result<Tensor> {
    if gradient.shape() == shape {
        return Ok(gradient.clone());
    }
    let fits = broadcast_shapes(shape, gradient.shape()).as_deref() == Some(gradient.shape());
    ensure!(fits, "a gradient of shape {:?} does not fit an input of shape {shape:?}", gradient.shape());
    gradient.reduce(Reduction::Sum, &broadcast_axes(shape, gradient.shape()))?.reshaped(shape)
}
