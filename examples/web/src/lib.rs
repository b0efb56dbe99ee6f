//! The page's Rust half: a classifier of handwritten digits. It differs from a native program only in awaiting reads.

#[cfg(feature = "conformance")]
mod conformance;

use tilegrad::data::Dataset;
use tilegrad::nn::{Layer, Linear, Module, Sequential};
use tilegrad::optim::{Adam, Optimizer};
use tilegrad::{Device, DeviceOptions, Tensor, no_grad};
use wasm_bindgen::prelude::*;

const BATCH: usize = 64;
const HIDDEN: usize = 128;
const LEARNING_RATE: f64 = 3e-3;

#[wasm_bindgen(start)]
fn start() {
    console_error_panic_hook::set_once();
}

#[wasm_bindgen]
pub struct Classifier {
    device: Device,
    digits: Dataset,
    model: Sequential,
    adam: Adam,
}

#[wasm_bindgen]
impl Classifier {
    /// An untrained network on the browser's GPU.
    pub async fn open() -> Result<Self, JsError> {
        let device = Device::gpu_async(&DeviceOptions::new()).await?;
        let model = Sequential::new()
            .with(|images: &Tensor| images.flatten(1))
            .with(Linear::new(64, HIDDEN, &device)?)
            .with(Tensor::relu)
            .with(Linear::new(HIDDEN, 10, &device)?);
        let adam = Adam::new(model.parameters(), LEARNING_RATE);
        Ok(Self { device, digits: Dataset::digits(), model, adam })
    }

    /// The name of the adapter.
    pub fn adapter(&self) -> String {
        self.device.to_string()
    }

    /// Trains on every example once, and gives the loss of each step.
    #[wasm_bindgen(js_name = trainEpoch)]
    pub async fn train_epoch(&mut self, epoch: u32) -> Result<Vec<f32>, JsError> {
        let mut losses = Vec::new();
        for batch in self.digits.train.batches(BATCH, &self.device).shuffled(epoch.into()) {
            let (images, labels) = batch?;
            let loss = self.model.forward(&images)?.cross_entropy(&labels)?;
            self.adam.step(&loss.backward()?)?;
            losses.push(loss);
        }
        Ok(Tensor::stack(&losses, 0)?.to_vec_async().await?)
    }

    /// The share of the test examples that are classified right.
    pub async fn accuracy(&self) -> Result<f32, JsError> {
        let test = &self.digits.test;
        let (images, labels) = test.batch(&(0..test.len()).collect::<Vec<_>>(), &self.device)?;
        let guesses = no_grad(|| self.model.forward(&images))?.argmax(1)?;
        Ok(guesses.eq(labels)?.mean(..)?.item_async().await?)
    }

    /// The probability of each digit, given 8 × 8 pixels from 0 to 1.
    pub async fn classify(&self, pixels: Vec<f32>) -> Result<Vec<f32>, JsError> {
        let image = Tensor::from_slice(&pixels, [1, 1, 8, 8], &self.device)?;
        Ok(no_grad(|| self.model.forward(&image))?.softmax(1)?.to_vec_async().await?)
    }
}
