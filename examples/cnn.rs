//! A convolutional network as a struct of its own, trained on the built-in handwritten digits.

use tilegrad::data::Dataset;
use tilegrad::nn::{BatchNorm, Conv2d, Dropout, Layer, Linear, Module, module};
use tilegrad::optim::{Adam, Optimizer};
use tilegrad::{ConvOptions, Device, Result, Tensor};

struct Cnn {
    first: Conv2d,
    norm: BatchNorm,
    second: Conv2d,
    dropout: Dropout,
    head: Linear,
}
module!(Cnn { first, norm, second, dropout, head });

impl Cnn {
    fn new(device: &Device) -> Result<Self> {
        let same_size = ConvOptions::new().padding(1);
        Ok(Self {
            first: Conv2d::new(1, 16, 3, same_size, device)?,
            norm: BatchNorm::new(16, device)?,
            second: Conv2d::new(16, 32, 3, same_size, device)?,
            dropout: Dropout::new(0.1)?,
            head: Linear::new(32 * 4 * 4, 10, device)?,
        })
    }
}

impl Layer for Cnn {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let x = self.norm.forward(&self.first.forward(&images.reshape([-1, 1, 8, 8])?)?)?.relu()?;
        let x = self.second.forward(&x)?.relu()?.max_pool2d(2)?;
        self.head.forward(&self.dropout.forward(&x.flatten(1)?)?)
    }
}

fn main() -> Result<()> {
    let device = Device::gpu()?;
    let digits = Dataset::digits();
    let model = Cnn::new(&device)?;
    let mut adam = Adam::new(model.parameters(), 3e-3);
    for epoch in 0..5 {
        for batch in digits.train.batches(32, &device).shuffled(epoch) {
            let (images, labels) = batch?;
            adam.step(&model.forward(&images)?.cross_entropy(&labels)?.backward()?)?;
        }
    }

    model.set_training(false);
    let mut correct = 0;
    for batch in digits.test.batches(256, &device) {
        let (images, labels) = batch?;
        correct += model.forward(&images)?.argmax(-1)?.eq(labels)?.sum(..)?.item::<i32>()?;
    }
    let accuracy = f64::from(correct) / digits.test.len() as f64;
    println!("test accuracy {accuracy:.3}");
    assert!(accuracy > 0.93);
    Ok(())
}
