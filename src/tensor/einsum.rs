//! Einstein summation, as contractions of two operands at a time.

use std::borrow::Borrow;

use super::Tensor;
use super::call::op;
use crate::error::ensure;
use crate::kernel::Reduction::Sum;
use crate::layout::{Layout, Shape, broadcast_shapes};
use crate::{DType, Error, Result};

/// A letter, or one of the axes that `...` stands for, counted from the last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Batch(std::cmp::Reverse<usize>),
    Letter(char),
}

impl Tensor {
    /// Einstein summation, as in NumPy: `Tensor::einsum("bij,bjk->bik", &[&a, &b])`.
    /// It takes `...`, repeated letters, and equations with no `->`. It chooses the contraction order.
    #[track_caller]
    pub fn einsum(equation: &str, tensors: &[impl Borrow<Self>]) -> Result<Self> {
        let operands: Vec<&Self> = tensors.iter().map(Borrow::borrow).collect();
        op("einsum", &operands, || {
            let (terms, output) = parse(equation, &operands)?;
            let mut labels = output.clone();
            for label in terms.iter().flatten() {
                if !labels.contains(label) {
                    labels.push(*label);
                }
            }
            let mut sizes = Shape::from_elem(1, labels.len());
            let mut factors = Vec::new();
            for (operand, term) in operands.iter().zip(&terms) {
                let aligned = operand.aligned(term, &labels)?;
                sizes = broadcast_shapes(&sizes, aligned.shape())
                    .ok_or_else(|| Error::invalid("", format!("a letter of {equation:?} has two different sizes")))?;
                factors.push(aligned);
            }
            Factors { factors, kept: output.len() }.product()?.reshaped(&sizes[..output.len()])
        })
    }

    /// A view with one axis for each of `labels`: size 1 if `term` lacks it, a diagonal if it repeats it.
    fn aligned(&self, term: &[Label], labels: &[Label]) -> Result<Self> {
        let axes_of = |label: &Label| (0..term.len()).filter(|&axis| term[axis] == *label).collect::<Shape>();
        for axes in labels.iter().map(axes_of) {
            let even = axes.iter().all(|&axis| self.shape()[axis] == self.shape()[axes[0]]);
            ensure!(even, "axes {axes:?} share a letter but not a size");
        }
        let mut distinct = Vec::new();
        let mut shape = Shape::new();
        for axes in labels.iter().map(axes_of) {
            shape.push(axes.first().map_or(1, |&axis| self.shape()[axis]));
            if !axes.is_empty() {
                distinct.push(axes);
            }
        }
        if distinct.len() == self.rank() {
            return self.permuted(&distinct.concat()).reshaped(&shape);
        }
        let diagonals = |layout: &Layout| {
            let dim = |axes: &Shape| (layout.shape[axes[0]], axes.iter().map(|&axis| layout.strides[axis]).sum());
            Layout::from_dims(distinct.iter().map(dim), layout.offset)
        };
        self.viewed(diagonals).reshaped(&shape)
    }
}

/// Tensors of one rank, to be multiplied and summed over all axes but the first `kept`.
struct Factors {
    factors: Vec<Tensor>,
    kept: usize,
}

impl Factors {
    fn product(mut self) -> Result<Tensor> {
        let dtype = self.factors.iter().map(Tensor::dtype).fold(DType::I32, DType::promote);
        let users = self.users();
        let own: Vec<Shape> = self.factors.iter().map(|factor| self.reducible_axes(&[factor], &users)).collect();
        // Intermediate results may overflow f16.
        let steps = self.factors.len() - 1 + own.iter().filter(|axes| !axes.is_empty()).count();
        let working = if steps > 1 { dtype.computed() } else { dtype };
        for (factor, axes) in self.factors.iter_mut().zip(&own) {
            *factor = factor.cast(working)?.reduce(Sum, axes)?;
        }
        while let Some((first, second, summed)) = self.best_pair() {
            let other = self.factors.remove(second);
            self.factors[first] = self.factors[first].contract(&other, &summed)?;
        }
        self.factors[0].cast(dtype)
    }

    /// For each axis, how many factors have a size other than 1 there.
    fn users(&self) -> Shape {
        let users_of = |axis| self.factors.iter().filter(|factor| factor.shape()[axis] != 1).count();
        (0..self.factors[0].rank()).map(users_of).collect()
    }

    /// The summed axes that only factors in `group` use, and so can be reduced now.
    fn reducible_axes(&self, group: &[&Tensor], users: &[usize]) -> Shape {
        let inside = |axis: usize| group.iter().filter(|factor| factor.shape()[axis] != 1).count();
        (self.kept..users.len()).filter(|&axis| users[axis] > 0 && inside(axis) == users[axis]).collect()
    }

    /// The next two factors to contract, and the axes to sum. Greedy: the least growth in memory, then the least work.
    fn best_pair(&self) -> Option<(usize, usize, Shape)> {
        let users = self.users();
        let count = self.factors.len();
        let pairs = (0..count).flat_map(|first| (first + 1..count).map(move |second| (first, second)));
        let candidates = pairs.map(|(first, second)| {
            let a = &self.factors[first];
            let b = &self.factors[second];
            let summed = self.reducible_axes(&[a, b], &users);
            let size = |axis: usize| a.shape()[axis].max(b.shape()[axis]) as i64;
            let work = (0..users.len()).map(size).fold(1, i64::saturating_mul);
            let len = (0..users.len()).filter(|axis| !summed.contains(axis)).map(size).fold(1, i64::saturating_mul);
            ((len - a.len() as i64 - b.len() as i64, work), (first, second, summed))
        });
        candidates.min_by_key(|(cost, _)| *cost).map(|(_, pair)| pair)
    }
}

/// The labels of each operand's axes, and of the result's.
fn parse(equation: &str, operands: &[&Tensor]) -> Result<(Vec<Vec<Label>>, Vec<Label>)> {
    let text: String = equation.split_whitespace().collect();
    let (inputs, output) = match text.split_once("->") {
        Some((inputs, output)) => (inputs, Some(output)),
        None => (&text[..], None),
    };
    let given = inputs.split(',').count();
    ensure!(given == operands.len(), "{equation:?} has {given} operands, but there are {} tensors", operands.len());
    let letters = |term: &str| term.chars().filter(|&letter| letter != '.').count();
    let mut terms = Vec::new();
    let mut batch_rank = 0;
    for (term, operand) in inputs.split(',').zip(operands) {
        let batch = operand.rank().saturating_sub(letters(term));
        let labels = expand(term, batch)?;
        ensure!(labels.len() == operand.rank(), "{term:?} does not fit rank {}", operand.rank());
        batch_rank = batch_rank.max(batch);
        terms.push(labels);
    }
    let uses = |label: &Label| terms.iter().flatten().filter(|other| *other == label).count();
    let output = match output {
        Some(output) => expand(output, batch_rank)?,
        None => {
            let kept = terms.iter().flatten().filter(|label| matches!(label, Label::Batch(_)) || uses(label) == 1);
            kept.copied().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
        }
    };
    for (index, label) in output.iter().enumerate() {
        let fits = uses(label) > 0 && !output[..index].contains(label);
        ensure!(fits, "each letter of the result of {equation:?} must come from an operand, and appear once");
    }
    Ok((terms, output))
}

/// The labels of one term, in which `...` stands for `batch_rank` axes.
fn expand(term: &str, batch_rank: usize) -> Result<Vec<Label>> {
    let (before, batch_rank, after) = match term.split_once("...") {
        Some((before, after)) => (before, batch_rank, after),
        None => (term, 0, ""),
    };
    let only_letters = before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic());
    ensure!(only_letters, "{term:?} may hold only letters and one \"...\"");
    let batch = (0..batch_rank).rev().map(|axis| Label::Batch(std::cmp::Reverse(axis)));
    Ok(before.chars().map(Label::Letter).chain(batch).chain(after.chars().map(Label::Letter)).collect())
}
