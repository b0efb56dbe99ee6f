//! Checking a gradient against finite differences.

use crate::tensor::tape::tracking;
use crate::{DType, Error, Result, Tensor};

/// The finite-difference step, for an input of magnitude 1. Smaller steps are lost in f32's rounding.
const STEP: f32 = 1.0 / 128.0;
/// The error allowed, as a share of the gradient's largest element, or of 1 if that is smaller.
const TOLERANCE: f64 = 5e-3;

/// Compares the gradient of `function` with central differences, for every element of each float input.
/// The error names the first element that disagrees.
///
/// It runs `function` twice for each element, so keep inputs small, of magnitude about 1, and 0.01 away from kinks.
///
/// ```
/// # use tilegrad::{Device, Tensor, gradcheck};
/// let x = Tensor::new([0.5, -1.0], &Device::cpu())?;
/// gradcheck(&[&x], |x| x[0].tanh())?;
/// # Ok::<(), tilegrad::Error>(())
/// ```
pub fn gradcheck(inputs: &[&Tensor], function: impl Fn(&[Tensor]) -> Result<Tensor>) -> Result<()> {
    let tracked = |x: &Tensor| if x.dtype().is_float() { x.cast(DType::F32)?.with_grad() } else { Ok(x.clone()) };
    let inputs = inputs.iter().copied().map(tracked).collect::<Result<Vec<_>>>()?;
    let result = tracking(true, || function(&inputs))?;
    // Unequal weights, so that errors in different outputs do not cancel.
    let weights: Vec<f32> = (0..result.len()).map(|index| (index as f32 * 2.4 + 1.0).sin()).collect();
    let dy = Tensor::from_slice(&weights, result.shape(), result.device())?;

    for (which, input) in inputs.iter().enumerate().filter(|(_, input)| input.requires_grad()) {
        let values = input.to_vec::<f32>()?;
        let gradient = result.vjp(&dy, &[input])?[0].to_vec::<f32>()?;
        let allowed = TOLERANCE * gradient.iter().fold(1.0_f64, |most, analytic| most.max(analytic.abs().into()));
        for (index, &analytic) in gradient.iter().enumerate() {
            let weighted_sum_at = |shift: f32| -> Result<f64> {
                let mut moved = inputs.clone();
                let mut values = values.clone();
                values[index] += shift;
                moved[which] = Tensor::from_slice(&values, input.shape(), input.device())?.with_grad()?;
                let outputs = tracking(true, || function(&moved))?.to_vec::<f32>()?;
                Ok(outputs.iter().zip(&weights).map(|(&y, &weight)| f64::from(y) * f64::from(weight)).sum())
            };
            let step = STEP * values[index].abs().max(1.0);
            let numeric = (weighted_sum_at(step)? - weighted_sum_at(-step)?) / f64::from(2.0 * step);
            let error = (numeric - f64::from(analytic)).abs();
            if !error.is_finite() || error > allowed {
                let message = format!(
                    "element {index} of input {which}, {input:?}, has gradient {analytic}, but differences give {numeric:.6}"
                );
                return Err(Error::invalid("gradcheck", message));
            }
        }
    }
    Ok(())
}
