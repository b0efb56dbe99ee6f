//! Fits a line to noisy points, with two parameters and gradient descent.

use tilegrad::optim::{Optimizer, Sgd};
use tilegrad::{Device, Param, Result, Tensor};

fn main() -> Result<()> {
    let device = Device::gpu()?;
    let x = Tensor::linspace(-1.0, 1.0, 200, &device)?;
    let y = (x.mul(3.0)?.sub(0.5)? + x.randn_like()? * 0.1)?;

    let slope = Param::new(&Tensor::new(0.0, &device)?);
    let intercept = Param::new(&Tensor::new(0.0, &device)?);
    let mut sgd = Sgd::new([slope.clone(), intercept.clone()], 0.3);
    for _ in 0..100 {
        let loss = (&x * slope.value() + intercept.value())?.mse_loss(&y)?;
        sgd.step(&loss.backward()?)?;
    }

    let slope = slope.value().item::<f32>()?;
    let intercept = intercept.value().item::<f32>()?;
    println!("y = {slope:.2} x {intercept:+.2}");
    assert!((slope - 3.0).abs() < 0.05 && (intercept + 0.5).abs() < 0.05, "the line is y = 3 x - 0.5");
    Ok(())
}
