//! A network learns the solution of u'' + u = 0, u(0) = 0, u'(0) = 1 from the equation alone. It is sin(x).

use std::f64::consts::PI;

use tilegrad::nn::{Layer, Linear, Module, Sequential};
use tilegrad::optim::{Adam, Optimizer, Schedule};
use tilegrad::{Device, Result, Tensor};

const STEPS: usize = 2000;

fn main() -> Result<()> {
    let device = Device::gpu()?;
    let network =
        Sequential::new().with(Linear::new(1, 32, &device)?).with(Tensor::tanh).with(Linear::new(32, 1, &device)?);
    // This form meets both starting conditions, whatever the network says.
    let solution = |x: &Tensor| x + x.square()? * network.forward(x);

    let x = Tensor::linspace(0.0, PI, 64, &device)?.unsqueeze(1)?.with_grad()?;
    let mut adam = Adam::new(network.parameters(), 0.03);
    for step in 0..STEPS {
        // Each output depends on its own input alone, so the gradient of their sum holds every derivative.
        let u = solution(&x)?;
        let slope = u.sum(..)?.grad(&[&x])?.remove(0);
        let curvature = slope.sum(..)?.grad(&[&x])?.remove(0);
        let loss = (curvature + u)?.square()?.mean(..)?;
        adam.set_learning_rate(Schedule::cosine(0.03, 0.0, STEPS).rate(step));
        adam.step(&loss.backward()?)?;
    }

    let error = (solution(&x)? - x.sin())?.abs()?.max(..)?.item::<f32>()?;
    println!("the largest distance from sin(x) is {error:.4}");
    assert!(error < 0.02);
    Ok(())
}
