//! The sum of the contributions to one gradient, at a cost in proportion to their sizes.

use super::regions::{tile, within};
use crate::error::ensure;
use crate::graph::View;
use crate::kernel::Reduction;
use crate::layout::{Layout, broadcast_axes, broadcast_shapes, count};
use crate::tensor::call::{check_anomaly, is_detecting};
use crate::tensor::products::{Factors, sum_of_products};
use crate::tensor::tape::{Contribution, Record, Rule, Step};
use crate::{Result, Tensor};

/// The most products that one pass adds up. Each keeps its factors alive until then.
const MOST_PRODUCTS: usize = 6;

/// Gradients for regions of a tensor's row-major elements.
type Parts = Vec<(Layout, Tensor)>;

#[derive(Default)]
pub struct Sum {
    whole: Option<Tensor>,
    /// They wait while there is no whole to add them to, in case they pass through a view or leave no gaps.
    parts: Parts,
    /// The elements of all the parts.
    waiting: usize,
    /// They wait for others to share a pass with.
    products: Vec<Factors>,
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
            Contribution::Products(pairs) => {
                let other_type = self.products.first().is_some_and(|first| first[0].dtype() != pairs[0][0].dtype());
                if other_type || self.products.len() + pairs.len() > MOST_PRODUCTS {
                    self.multiply(step)?;
                }
                self.products.extend(pairs);
            }
            Contribution::Part(region, gradient) => {
                self.waiting += gradient.len();
                self.parts.push((region, gradient));
            }
            Contribution::Scattered { values, indices, axis } => {
                let sum = std::mem::take(self).total(step)?;
                self.whole = Some(sum.scatter_add(&indices, &values.cast(step.dtype)?, axis)?);
            }
        }
        if !self.parts.is_empty() && (self.whole.is_some() || self.waiting > count(&step.shape)) {
            *self = Self::of(std::mem::take(self).total(step)?);
        }
        Ok(())
    }

    /// Adds the products that are waiting to the whole.
    fn multiply(&mut self, step: &Step) -> Result<()> {
        if self.products.is_empty() {
            return Ok(());
        }
        let sum = sum_of_products(&std::mem::take(&mut self.products), step.dtype)?;
        self.add(step, Contribution::Whole(sum.reshaped(&step.shape)?))
    }

    /// [`add`](Self::add) for a contribution that a rule made of `dy`. Under anomaly detection it must be no worse.
    pub fn add_checked(&mut self, step: &Step, contribution: Contribution, dy: &Tensor) -> Result<()> {
        if !is_detecting() {
            return self.add(step, contribution);
        }
        let earlier = std::mem::take(self).total(step)?;
        *self = Self::of(earlier.clone());
        self.add(step, contribution)?;
        self.multiply(step)?;
        self.whole.iter().try_for_each(|sum| check_anomaly("the gradient of ", &[dy, &earlier], sum))
    }

    /// If this is the gradient of a view and has only parts: the view's input, and the same parts as regions of that.
    pub fn parts_of_input<'a>(&self, record: &'a Record) -> Option<(&'a Step, Parts)> {
        if self.whole.is_some() || !self.products.is_empty() {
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
        self.multiply(step)?;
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

/// The buffer in which all the parts lie at their places, if there is one.
fn already_joined(parts: &Parts, step: &Step) -> Option<Tensor> {
    let node = &parts.first()?.1.view().node;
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
