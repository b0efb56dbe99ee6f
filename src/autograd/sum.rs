//! The sum of the contributions to one gradient, at a cost in proportion to their sizes.

use super::regions::{tile, within};
use crate::error::ensure;
use crate::graph::View;
use crate::kernel::Reduction;
use crate::layout::{Layout, broadcast_axes, broadcast_shapes, count};
use crate::tensor::call::{check_anomaly, is_detecting};
use crate::tensor::products::{Factors, sum_of_matmuls};
use crate::tensor::tape::{Contribution, Record, Rule, Step};
use crate::{Result, Tensor};

/// The most matmuls that one pass sums. Each keeps its operands alive until then.
const MAX_MATMULS: usize = 6;

/// Gradients for regions of a tensor's row-major elements.
type Parts = Vec<(Layout, Tensor)>;

#[derive(Default)]
pub struct Sum {
    whole: Option<Tensor>,
    /// Deferred while there is no `whole` to add them to, in case they can pass through a view or turn out to leave no
    /// gaps.
    parts: Parts,
    /// The total number of elements in `parts`.
    parts_len: usize,
    /// Matmuls that are deferred, so that several can be summed in one pass.
    matmuls: Vec<Factors>,
}

impl Sum {
    pub fn of(whole: Tensor) -> Self {
        Self { whole: Some(whole), ..Self::default() }
    }

    pub fn add(&mut self, step: &Step, contribution: Contribution) -> Result<()> {
        match contribution {
            Contribution::Whole(gradient) => {
                let gradient = fit(gradient, step)?;
                self.whole = Some(match self.whole.take() {
                    Some(sum) => sum.add(gradient)?,
                    None => gradient,
                });
            }
            Contribution::Matmuls(pairs) => {
                let other_type = self.matmuls.first().is_some_and(|first| first[0].dtype() != pairs[0][0].dtype());
                if other_type || self.matmuls.len() + pairs.len() > MAX_MATMULS {
                    self.flush_matmuls(step)?;
                }
                self.matmuls.extend(pairs);
            }
            Contribution::Part(region, gradient) => {
                self.parts_len += gradient.len();
                self.parts.push((region, gradient));
            }
            Contribution::Scattered { values, indices, axis } => {
                let sum = std::mem::take(self).total(step)?;
                self.whole = Some(sum.scatter_add(&indices, &values.cast(step.dtype)?, axis)?);
            }
        }
        if !self.parts.is_empty() && (self.whole.is_some() || self.parts_len > count(&step.shape)) {
            *self = Self::of(std::mem::take(self).total(step)?);
        }
        Ok(())
    }

    /// Records the deferred matmuls, and adds their sum to `whole`.
    fn flush_matmuls(&mut self, step: &Step) -> Result<()> {
        if self.matmuls.is_empty() {
            return Ok(());
        }
        let sum = sum_of_matmuls(&std::mem::take(&mut self.matmuls), step.dtype)?;
        self.add(step, Contribution::Whole(sum.reshaped(&step.shape)?))
    }

    /// [`add`](Self::add) for a contribution that a rule computed from `dy`. Under anomaly detection, it fails on a new
    /// NaN or infinity.
    pub fn add_checked(&mut self, step: &Step, contribution: Contribution, dy: &Tensor) -> Result<()> {
        if !is_detecting() {
            return self.add(step, contribution);
        }
        let earlier = std::mem::take(self).total(step)?;
        *self = Self::of(earlier.clone());
        self.add(step, contribution)?;
        self.flush_matmuls(step)?;
        if let Some(sum) = &self.whole {
            check_anomaly("the gradient of ", &[dy, &earlier], sum)?;
        }
        Ok(())
    }

    /// If this is the gradient of a view and has only parts: the view's input, and the same parts as regions of that.
    pub fn parts_of_input<'a>(&self, record: &'a Record) -> Option<(&'a Step, Parts)> {
        if self.whole.is_some() || !self.matmuls.is_empty() {
            return None;
        }
        let input = record.inputs.first()?.step.as_deref()?;
        let view = match &record.rule {
            Rule::Reshape => return Some((input, self.parts.clone())),
            Rule::Permute(axes) => Layout::contiguous(&input.shape).permute(axes),
            Rule::Region(region) => region.clone(),
            _ => return None,
        };
        let moved = self.parts.iter().map(|(region, part)| Some((within(region, &view)?, part.clone())));
        Some((input, moved.collect::<Option<_>>()?))
    }

    pub fn total(mut self, step: &Step) -> Result<Tensor> {
        self.flush_matmuls(step)?;
        let Self { whole, parts, .. } = self;
        let tiled = whole.is_none() && tile(parts.iter().map(|(region, _)| region), count(&step.shape));
        if tiled && let Some(whole) = already_joined(&parts, step) {
            return Ok(whole);
        }
        let mut is_blank = whole.is_none();
        let mut sum = match whole {
            Some(whole) => whole,
            None if tiled => Tensor::uninitialised(step.dtype, &step.shape, &step.device)?,
            None => Tensor::constant(0.0, step.dtype, &step.shape, &step.device),
        };
        for (region, part) in parts {
            let adds = !is_blank || region.overlapping_axis().is_some();
            sum = sum.update(region, &part.cast(step.dtype)?, adds)?;
            is_blank = tiled;
        }
        Ok(sum)
    }
}

/// The whole gradient with no copy, if all the parts are already views of one buffer at the right offsets.
fn already_joined(parts: &Parts, step: &Step) -> Option<Tensor> {
    let (_, first) = parts.first()?;
    let node = &first.view().node;
    let in_place = |(region, part): &(Layout, Tensor)| {
        part.view().node.id == node.id && !part.requires_grad() && part.layout().merged() == region.merged()
    };
    if node.dtype != step.dtype || !parts.iter().all(in_place) {
        return None;
    }
    Some(Tensor::from_parts(View { node: node.clone(), layout: Layout::contiguous(&step.shape) }, &step.device, None))
}

/// Undoes broadcasting and promotion: sums over the axes that the input lacks or has as 1, in the wider type.
fn fit(gradient: Tensor, step: &Step) -> Result<Tensor> {
    let shape = &step.shape[..];
    if gradient.shape() == shape {
        return if gradient.dtype() == step.dtype { Ok(gradient) } else { gradient.cast(step.dtype) };
    }
    let fits = broadcast_shapes(shape, gradient.shape()).as_deref() == Some(gradient.shape());
    ensure!(fits, "a gradient of shape {:?} does not fit an input of shape {shape:?}", gradient.shape());
    let wide = gradient.cast(gradient.dtype().promote(step.dtype))?;
    wide.reduce(Reduction::Sum, &broadcast_axes(shape, gradient.shape()))?.reshaped(shape)?.cast(step.dtype)
}
