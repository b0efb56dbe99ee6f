//! Long and large training runs: `cargo bench --bench soak`. It fails unless memory is flat over 20,000 steps,
//! and time and memory grow in proportion at ten times the data.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tilegrad::data::{Dataset, Examples};
use tilegrad::nn::{Layer, Linear, Module, Sequential};
use tilegrad::optim::{Adam, Optimizer};
use tilegrad::{Device, Tensor};

const STEPS: usize = 20_000;
const STEPS_A_ROW: usize = 2_000;
/// What the allocator and the driver may add to the process, in MiB. It is under 500 bytes a step.
const SLACK: f64 = 8.0;

fn main() -> Result<()> {
    for device in [Device::gpu()?, Device::cpu()] {
        println!("On {device}");
        many_steps(&device)?;
        ten_times_the_data(&device)?;
    }
    Ok(())
}

struct Trainer {
    model: Sequential,
    adam: Adam,
}

impl Trainer {
    fn new(inputs: usize, device: &Device) -> Result<Self> {
        let model = Sequential::new()
            .with(Linear::new(inputs, 64, device)?)
            .with(Tensor::relu)
            .with(Linear::new(64, 10, device)?);
        Ok(Self { adam: Adam::new(model.parameters(), 1e-3), model })
    }

    fn step(&mut self, (inputs, labels): (Tensor, Tensor)) -> Result<Tensor> {
        let loss = self.model.forward(&inputs.flatten(1)?)?.cross_entropy(&labels)?;
        self.adam.step(&loss.backward()?)?;
        Ok(loss)
    }
}

fn process_mib() -> Result<f64> {
    Ok(memory_stats::memory_stats().context("the process's memory cannot be read here")?.physical_mem as f64
        / 1048576.0)
}

fn many_steps(device: &Device) -> Result<()> {
    let digits = Dataset::digits().train;
    let mut trainer = Trainer::new(64, device)?;
    let batches = (0..).flat_map(|epoch| digits.batches(64, device).shuffled(epoch));
    let mut first_row = None;
    let mut start = Instant::now();
    println!("{:>8}{:>12}{:>14}{:>14}{:>12}", "step", "ms a step", "device bytes", "process MiB", "loss");
    for (step, batch) in (1..=STEPS).zip(batches) {
        let loss = trainer.step(batch?)?;
        if step % STEPS_A_ROW != 0 {
            continue;
        }
        let loss = loss.item::<f32>()?;
        let counters = device.counters();
        let process = process_mib()?;
        let held = counters.live_bytes + counters.pooled_bytes;
        let ms = start.elapsed().as_secs_f64() * 1e3;
        println!("{step:8}{:12.3}{held:14}{process:14.1}{loss:12.2e}", ms / STEPS_A_ROW as f64);
        let (first_held, first_process) = *first_row.get_or_insert((held, process));
        ensure!(held <= first_held, "the device's bytes have grown");
        ensure!(process <= first_process + SLACK, "the process has grown");
        start = Instant::now();
    }
    Ok(())
}

fn ten_times_the_data(device: &Device) -> Result<()> {
    const PIXELS: usize = 784;
    let epoch = |len: usize| -> Result<(f64, u64, f64)> {
        let pixels = (0..len * PIXELS).map(|place| (place % 251) as u8).collect();
        let examples = Examples::from_bytes(pixels, [PIXELS], (0..10).cycle().take(len).collect())?;
        let mut trainer = Trainer::new(PIXELS, device)?;
        device.reset_peak_bytes();
        let start = Instant::now();
        examples.batches(128, device).shuffled(0).try_for_each(|batch| trainer.step(batch?).map(drop))?;
        device.synchronize()?;
        Ok((start.elapsed().as_secs_f64(), device.counters().peak_bytes, process_mib()?))
    };
    // The first epoch compiles the shaders.
    epoch(1_280)?;
    let small = 12_800;
    let large = 128_000;
    let rows = [(small, epoch(small)?), (large, epoch(large)?)];
    println!("{:>8}{:>12}{:>14}{:>14}", "examples", "seconds", "device peak", "process MiB");
    for (len, (seconds, peak, process)) in rows {
        println!("{len:8}{seconds:12.3}{peak:14}{process:14.1}");
    }
    let [(_, (seconds, peak, process)), (_, (more_seconds, more_peak, more_process))] = rows;
    // Twice the proportion, because a shared machine's speed drifts.
    ensure!(more_seconds <= 20.0 * seconds, "time grew faster than the data");
    ensure!(more_peak <= peak, "the device's peak grew with the data");
    ensure!(
        more_process <= process + (large * PIXELS) as f64 / 1048576.0 + SLACK,
        "the process grew faster than the data"
    );
    Ok(())
}
