//! Normalisation over the last axes, with a gradient rule that saves only the input, in its own type.

use crate::layout::Shape;
use crate::tensor::tape::{Context, Reads, Rule, is_tracking, no_grad};
use crate::{DType, Result, Tensor};

#[derive(Clone, Copy)]
pub struct Rows {
    /// How many axes make a row.
    pub rank: usize,
    /// Whether the mean is subtracted: true for layer norm, false for RMS norm.
    pub centred: bool,
    pub epsilon: f64,
}

/// Each row's mean, and the reciprocal of its standard deviation, in f32.
struct Statistics {
    mean: Option<Tensor>,
    scale: Tensor,
}

impl Statistics {
    fn normalise(&self, x: &Tensor) -> Result<Tensor> {
        centre(x, self.mean.as_ref())?.mul(&self.scale)
    }
}

impl Rows {
    /// `weight` and `bias` broadcast to `x`.
    pub fn normalise(self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let x = x.as_float()?;
        let statistics = no_grad(|| self.statistics(&x))?;
        let y = no_grad(|| {
            let scaled = statistics.normalise(&x)?.mul(weight)?;
            bias.map_or(Ok(scaled.clone()), |bias| scaled.add(bias))?.cast(x.dtype())
        })?;
        let rule = Rule::own(Reads::Inputs, move |context| {
            // The saved statistics are not on the tape, so a second derivative recomputes them.
            let recomputed = is_tracking().then(|| self.statistics(&context.input(0)?)).transpose()?;
            context.each(|index| self.gradient(index, context, recomputed.as_ref().unwrap_or(&statistics)))
        });
        Ok(y.made_by(rule, &[&x, weight].into_iter().chain(bias).collect::<Vec<_>>()))
    }

    fn axes(self, x: &Tensor) -> Shape {
        (x.rank() - self.rank..x.rank()).collect()
    }

    fn statistics(self, x: &Tensor) -> Result<Statistics> {
        let mean = self.centred.then(|| x.cast(DType::F32)?.average(&self.axes(x))).transpose()?;
        let variance = centre(x, mean.as_ref())?.square()?.average(&self.axes(x))?;
        Ok(Statistics { mean, scale: variance.add(self.epsilon)?.rsqrt()? })
    }

    /// The gradient of `x` (index 0), the weight (1) or the bias (2). Each recomputes the normalised input, since a
    /// shared one would be stored in f32.
    fn gradient(self, index: usize, context: &Context, statistics: &Statistics) -> Result<Tensor> {
        let dy = context.dy.cast(DType::F32)?;
        let normalised = || statistics.normalise(&context.input(0)?);
        match index {
            0 => {
                let d_normalised = dy.mul(context.input(1))?;
                let normalised = normalised()?;
                let axes = self.axes(&dy);
                let projection = d_normalised.mul(&normalised)?.average(&axes)?;
                let shift = self.centred.then(|| d_normalised.average(&axes)).transpose()?;
                centre(&d_normalised, shift.as_ref())?.sub(normalised * projection)?.mul(&statistics.scale)
            }
            1 => dy * normalised(),
            _ => Ok(dy),
        }
    }
}

fn centre(x: &Tensor, mean: Option<&Tensor>) -> Result<Tensor> {
    mean.map_or_else(|| x.cast(DType::F32), |mean| x.sub(mean))
}
