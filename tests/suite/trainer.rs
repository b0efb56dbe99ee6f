//! The trainer, on a job of one's own.

use std::cell::{Cell, RefCell};
use std::fs;
use std::time::Instant;

use tilegrad::data::Dataset;
use tilegrad::nn::{Dropout, Layer, Linear, Module, Sequential};
use tilegrad::train::{Event, Job, LrSchedule, Setup, Subject, Task, Trainer};
use tilegrad::{DType, Device, DeviceOptions, Result, Tensor};

use crate::devices::open;
use crate::outcomes::assert_fails;

struct Digits;

struct Model(Sequential, Dataset);

impl Job for Digits {
    fn task(&self, setup: Setup) -> Result<Box<dyn Task + '_>> {
        let layers = Sequential::new().with(Dropout::new(0.1)?).with(Linear::new(64, 10, setup.device)?);
        Ok(Box::new(Model(layers, Dataset::digits())))
    }
}

impl Task for Model {
    fn subject(&self) -> Subject {
        Subject::Other("linear".into())
    }

    fn data(&self) -> &Dataset {
        &self.1
    }

    fn model(&self) -> &dyn Module {
        &self.0
    }

    fn outputs(&self, inputs: &Tensor, dtype: DType) -> Result<Tensor> {
        self.0.forward(&inputs.flatten(1)?.cast(dtype)?)
    }
}

#[test]
fn steps_are_replayed_and_read_back_only_for_events() -> Result<()> {
    let device = open(&DeviceOptions::new());
    let seen = RefCell::new(Vec::new());
    let watch = || {
        seen.borrow_mut().push((device.counters(), Instant::now()));
        false
    };
    let trainer = Trainer::new(&device).stop_when(watch);
    trainer
        .settings(|run| (run.batch, run.steps, run.clip, run.schedule) = (4, Some(200), 1.0, LrSchedule::Cosine))
        .run(&Digits)?;
    let (early, start) = seen.borrow()[10];
    let (late, end) = seen.borrow()[198];
    let reads_for_events = 1 + (4.0 * (end - start).as_secs_f64()) as u64;
    assert!(late.readbacks - early.readbacks <= reads_for_events, "{early:?} {late:?}");
    assert_eq!((late.plans_built, late.live_bytes), (early.plans_built, early.live_bytes));
    Ok(())
}

#[test]
fn a_run_that_is_stopped_or_loses_its_device_resumes_to_the_same_bytes() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let trainer = |device: &Device, name: &str| Trainer::new(device).out(folder.path().join(name));
    let device = open(&DeviceOptions::new());
    let mut steps = 0;
    let mut epochs = Vec::new();
    let count = |event: Event| {
        match event {
            Event::Stepped { steps: more, .. } => steps += more,
            Event::EpochEnded { metrics, .. } => epochs.push(*metrics),
            _ => {}
        }
        Ok(())
    };
    let whole = Trainer::new(&device).out(folder.path().join("whole")).on_event(count).run(&Digits)?;
    assert_eq!((whole.stopped, steps, epochs), (false, 36, whole.record.history));

    let asked = Cell::new(0);
    let is_turn = |turn: usize| asked.replace(asked.get() + 1) + 1 == turn;
    let stopped = trainer(&device, "parts").stop_when(|| is_turn(5)).run(&Digits)?;
    assert_eq!((stopped.stopped, stopped.record.step), (true, 5));
    let lose = || {
        is_turn(17).then(|| device.as_wgpu().unwrap().0.destroy());
        false
    };
    let lost = trainer(&device, "parts").resume(true).stop_when(lose).run(&Digits);
    assert_fails(lost.clone(), "the device was lost");
    assert_fails(lost, "at step 12; --resume");

    trainer(&open(&DeviceOptions::new()), "parts").resume(true).run(&Digits)?;
    let saved = |run: &str| fs::read(folder.path().join(run).join("checkpoint.safetensors"));
    assert!(saved("whole")? == saved("parts")?);
    assert_fails(Trainer::new(&Device::cpu()).settings(|run| run.batch = 0).run(&Digits), "must be 1 or more");
    Ok(())
}
