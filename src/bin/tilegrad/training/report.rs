//! What a run prints. The bar and the notes go to standard error, and the results to standard output.

use std::time::Duration;

use anyhow::Result;
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
use tilegrad::distributed::{Traffic, World};
use tilegrad::{Device, Param};

use super::checkpoint::{Metrics, Record};
use super::{Split, Task};

pub struct Report {
    /// Only rank 0 prints.
    leads: bool,
    json: bool,
    ranks: usize,
    held_out: &'static str,
    score_name: &'static str,
    adapter: String,
    bar: ProgressBar,
}

/// What the part of an epoch that this process ran has cost.
pub struct Cost {
    pub time: Duration,
    pub steps: usize,
    pub examples_per_second: f64,
    /// At the start and at the end.
    pub traffic: [Traffic; 2],
}

impl Report {
    pub fn new<T: Task>(task: &T, json: bool, device: &Device, world: &World) -> Self {
        let (leads, ranks, adapter) = (world.rank() == 0, world.size(), device.to_string());
        let score_name = task.objective().score_name();
        Self { leads, json, ranks, held_out: T::HELD_OUT, score_name, adapter, bar: ProgressBar::hidden() }
    }

    pub fn note(&self, message: &str) {
        if self.leads {
            self.bar.finish_and_clear();
            note!("{message}");
        }
    }

    pub fn begin(&self, task: &impl Task, record: &Record) -> Result<()> {
        task.notes().iter().for_each(|note| self.note(note));
        if !self.leads || self.json {
            return Ok(());
        }
        let count = |number: usize| HumanCount(number as u64);
        let trained = task.model().parameters().into_iter().filter(Param::is_trainable);
        let weights = trained.map(|param| param.shape().iter().product::<usize>()).sum();
        let (train, held_out) = (count(task.examples(Split::Train)), count(task.examples(Split::HeldOut)));
        let ranks = if self.ranks > 1 { format!(", {} ranks", self.ranks) } else { String::new() };
        say!("device  {}{ranks}", self.adapter);
        say!("model   {} parameters to train", count(weights));
        say!("data    {train} training and {held_out} {} examples", self.held_out);
        if record.step > 0 {
            say!("resuming after step {}", record.step);
        }
        Ok(())
    }

    /// Shows a bar that is `done` steps of `steps` along, if standard error is a terminal.
    pub fn begin_epoch(&mut self, epoch: usize, epochs: usize, done: usize, steps: usize) -> Result<()> {
        if self.leads {
            self.bar = ProgressBar::new(steps as u64)
                .with_style(ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len}  {msg}  {eta} left")?)
                .with_prefix(format!("epoch {epoch}/{epochs}"))
                .with_position(done as u64)
                .with_finish(ProgressFinish::AndClear);
            self.bar.reset_eta();
            self.bar.tick();
        }
        Ok(())
    }

    pub fn advance(&self, steps: usize, loss: f64, examples_per_second: f64) {
        self.bar.set_message(format!("loss {loss:.4}  {} examples/s", rate(examples_per_second)));
        self.bar.inc(steps as u64);
    }

    pub fn end_epoch(&self, metrics: &Metrics, epochs: usize, cost: &Cost) -> Result<()> {
        if !self.leads {
            return Ok(());
        }
        self.bar.finish_and_clear();
        let (Metrics { epoch, step, loss, held_out_loss, score }, name) = (metrics, self.held_out);
        let score_name = self.score_name;
        let (seconds, [before, after], steps) = (cost.time.as_secs_f64(), cost.traffic, cost.steps.max(1));
        let bytes = (after.bytes - before.bytes) / steps as u64;
        let [copying, summing, waiting] =
            [after.copying - before.copying, after.summing - before.summing, after.waiting - before.waiting]
                .map(|time| 1e3 * time.as_secs_f64() / steps as f64);
        if self.json {
            let mut line = json!({
                "epoch": epoch, "step": step, "loss": loss,
                format!("{name}_loss"): held_out_loss, format!("{name}_{score_name}"): score,
                "seconds": seconds, "examples_per_second": cost.examples_per_second, "adapter": self.adapter,
            });
            if self.ranks > 1 {
                line["ranks"] = json!(self.ranks);
                line["communication"] =
                    json!({ "bytes": bytes, "copying_ms": copying, "summing_ms": summing, "waiting_ms": waiting });
            }
            say!("{line}");
            return Ok(());
        }
        say!(
            "epoch {epoch:>width$}/{epochs}  loss {loss:.4}  {name} loss {held_out_loss:.4}  \
             {name} {score_name} {score:.4}  {seconds:.1} s  {} examples/s",
            rate(cost.examples_per_second),
            width = epochs.to_string().len(),
        );
        if self.ranks > 1 {
            say!(
                "    each step sent {bytes} bytes: {copying:.2} ms copying, {summing:.2} ms summing, {waiting:.2} ms waiting"
            );
        }
        Ok(())
    }

    pub fn end(&self, record: &Record, last: &Metrics) -> Result<()> {
        if self.leads && !self.json {
            if let Some(picture) = record.curve.draw() {
                say!("\n{picture}\n");
            }
            say!("{} {} {:.4}", self.held_out, self.score_name, last.score);
        }
        Ok(())
    }
}

fn rate(per_second: f64) -> String {
    if per_second < 100.0 { format!("{per_second:.1}") } else { HumanCount(per_second as u64).to_string() }
}
