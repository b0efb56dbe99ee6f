//! The loop itself, on a task that can watch the device and break it.

use std::cell::RefCell;
use std::fs;
use std::path::Path;

use anyhow::Result;
use clap::Parser;
use tilegrad::data::Dataset;
use tilegrad::nn::{Dropout, Layer, Linear, Module, Sequential};
use tilegrad::{Counters, DType, Device, Tensor};

use super::{Identity, Settings, Split, Task, TrainingArgs, run};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    training: TrainingArgs,
}

struct Watched<'a> {
    model: Sequential,
    data: Dataset,
    device: Device,
    before_batch: &'a dyn Fn(&Device),
}

impl Task for Watched<'_> {
    const HELD_OUT: &'static str = "test";

    fn model(&self) -> &dyn Module {
        &self.model
    }

    fn identity(&self) -> Identity {
        Identity::new()
    }

    fn examples(&self, split: Split) -> usize {
        if split == Split::Train { self.data.train.len() } else { 8 }
    }

    fn batch(&self, split: Split, indices: &[usize]) -> Result<(Tensor, Tensor)> {
        if split == Split::Train {
            (self.before_batch)(&self.device);
        }
        Ok(self.data.train.batch(indices, &self.device)?)
    }

    fn logits(&self, inputs: &Tensor, dtype: DType) -> Result<Tensor> {
        Ok(self.model.forward(&inputs.flatten(1)?.cast(dtype)?)?)
    }

    fn export(&self, _: &Path) -> Result<()> {
        Ok(())
    }
}

fn train(flags: &[&str], before_batch: &dyn Fn(&Device)) -> Result<()> {
    let flags = Flags::parse_from(["train", "--json"].iter().chain(flags));
    run(&flags.training, Settings::default(), |setup| {
        let model = Sequential::new().with(Dropout::new(0.1)?).with(Linear::new(64, 10, setup.device)?);
        Ok(Watched { model, data: Dataset::digits(), device: setup.device.clone(), before_batch })
    })
}

#[test]
fn steps_are_replayed_and_read_back_only_for_the_bar() {
    let seen = RefCell::<Vec<(Counters, std::time::Instant)>>::default();
    let watch = |device: &Device| seen.borrow_mut().push((device.counters(), std::time::Instant::now()));
    train(&["--batch", "4", "--steps", "200", "--clip", "1", "--schedule", "cosine"], &watch).unwrap();
    let seen = seen.into_inner();
    let ((early, start), (late, end)) = (seen[10], seen[199]);
    let reads_for_the_bar = 1 + (end - start).div_duration_f64(super::trainer::READ_INTERVAL) as u64;
    assert!(late.readbacks - early.readbacks <= reads_for_the_bar, "{early:?} {late:?}");
    assert_eq!((late.plans_built, late.live_bytes), (early.plans_built, early.live_bytes));
}

#[test]
fn a_run_whose_device_is_lost_says_so_and_resumes_to_the_same_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let [whole, broken] = ["whole", "broken"].map(|name| folder.path().join(name).display().to_string());
    train(&["--epochs", "2", "--out", &whole], &|_| ()).unwrap();

    let batches = RefCell::new(0);
    let destroy = |device: &Device| {
        if batches.replace_with(|count| *count + 1) == 17 {
            device.as_wgpu().unwrap().0.destroy();
        }
    };
    let error = format!("{:#}", train(&["--epochs", "2", "--out", &broken], &destroy).unwrap_err());
    assert!(error.contains("the device was lost") && error.contains("at step 12; --resume"), "{error}");

    train(&["--resume", "--out", &broken], &|_| ()).unwrap();
    let saved = |run: &str| fs::read(Path::new(run).join("checkpoint.safetensors")).unwrap();
    assert!(saved(&whole) == saved(&broken));
}
