//! What a run prints. The bar and the notes go to standard error, and the results to standard output.

use std::io::Result;

use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use crate::Device;
use crate::cli::downloads::Downloads;
use crate::data::Dataset;
use crate::train::{Cost, Event, Metrics, Outcome, Precision, Record};

pub struct Report {
    json: bool,
    ranks: usize,
    adapter: String,
    /// The words for the held-out examples, and for the score.
    names: [&'static str; 2],
    /// On the held-out examples, before the first step.
    first_loss: Option<f64>,
    downloads: Downloads,
    bar: ProgressBar,
    /// The lines of JSON, if they are for a host rather than for printing.
    pub kept_lines: Option<Vec<Value>>,
}

impl Report {
    pub fn new(json: bool, device: &Device, ranks: usize) -> Self {
        let adapter = device.to_string();
        let downloads = Downloads::default();
        Self {
            json,
            ranks,
            adapter,
            names: [""; 2],
            first_loss: None,
            downloads,
            bar: ProgressBar::hidden(),
            kept_lines: None,
        }
    }

    pub fn keeping_lines(device: &Device) -> Self {
        Self { kept_lines: Some(Vec::new()), ..Self::new(true, device, 1) }
    }

    pub fn show(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Download(name, progress) => self.downloads.show(name, progress),
            Event::Planned(plan) => {
                let limit =
                    plan.limit.map_or(String::new(), |limit| format!(" of the {} that is free", HumanBytes(limit)));
                note!("plan: {}; it takes {}{limit}", plan.fit, HumanBytes(plan.peak_bytes()));
            }
            Event::Refitted(fit) => self.bar.suspend(|| note!("memory ran out, so the run goes on with {fit}")),
            Event::MeasuredFirst { loss } => {
                self.first_loss = Some(loss);
                let line = format!("before  {} loss {loss:.4}", self.names[0]);
                if self.json { note!("{line}") } else { say!("{line}") }
            }
            Event::Began { record, data, parameters } => self.begin(record, data, parameters)?,
            Event::EpochBegan { epoch, epochs, done, steps } => {
                let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len}  {msg}  {eta} left");
                self.bar = ProgressBar::new(steps as u64)
                    .with_style(style.map_err(std::io::Error::other)?)
                    .with_prefix(format!("epoch {epoch}/{epochs}"))
                    .with_position(done as u64)
                    .with_finish(ProgressFinish::AndClear);
                self.bar.reset_eta();
                self.bar.tick();
            }
            Event::Stepped { steps, loss, examples_per_second, .. } => {
                self.bar.set_message(format!("loss {loss:.4}  {} examples/s", rate(examples_per_second)));
                self.bar.inc(steps as u64);
            }
            Event::EpochEnded { metrics, epochs, cost } => self.end_epoch(metrics, epochs, cost)?,
        }
        Ok(())
    }

    fn begin(&mut self, record: &Record, data: &Dataset, parameters: usize) -> Result<()> {
        self.names = record.metric_names();
        self.downloads = Downloads::default();
        [data.summary()].iter().chain(&data.account.notes).for_each(|note| note!("{note}"));
        if record.settings.precision == Precision::Mixed {
            note!("it trains in {}; --precision f32 is slower and more exact", precision_in_words(Precision::Mixed));
        }
        if self.json {
            return Ok(());
        }
        let count = |number: usize| HumanCount(number as u64);
        let ranks = if self.ranks > 1 { format!(", {} ranks", self.ranks) } else { String::new() };
        say!("device  {}{ranks}", self.adapter);
        say!("model   {} parameters to train", count(parameters));
        say!("data    {} training and {} {} examples", count(data.train.len()), count(data.test.len()), self.names[0]);
        if record.step > 0 {
            say!("resuming after step {}", record.step);
        }
        Ok(())
    }

    fn end_epoch(&mut self, metrics: &Metrics, epochs: usize, cost: &Cost) -> Result<()> {
        self.bar.finish_and_clear();
        let Metrics { epoch, step, loss, held_out_loss, score, .. } = metrics;
        let [name, score_name] = self.names;
        let seconds = cost.time.as_secs_f64();
        let [before, after] = cost.traffic;
        let steps = cost.steps.max(1);
        let bytes = (after.bytes - before.bytes) / steps as u64;
        let [copying, summing, waiting] =
            [after.copying - before.copying, after.summing - before.summing, after.waiting - before.waiting]
                .map(|time| 1e3 * time.as_secs_f64() / steps as f64);
        if self.json {
            let mut line = json!({
                "epoch": epoch, "step": step, "loss": loss,
                format!("{name}_loss"): held_out_loss, format!("{name}_{score_name}"): score,
                "seconds": seconds, "examples_per_second": cost.examples_per_second, "adapter": self.adapter,
                "peak_bytes": cost.peak_bytes,
            });
            self.first_loss.into_iter().for_each(|loss| line[format!("first_{name}_loss")] = json!(loss));
            if self.ranks > 1 {
                line["ranks"] = json!(self.ranks);
                line["communication"] =
                    json!({ "bytes": bytes, "copying_ms": copying, "summing_ms": summing, "waiting_ms": waiting });
            }
            match &mut self.kept_lines {
                Some(lines) => lines.push(line),
                None => say!("{line}"),
            }
            return Ok(());
        }
        let measured = held_out_loss
            .zip(*score)
            .map(|(loss, score)| format!("{name} loss {loss:.4}  {name} {score_name} {score:.4}  "));
        say!(
            "epoch {epoch:>width$}/{epochs}  loss {loss:.4}  {}{seconds:.1} s  {} examples/s",
            measured.unwrap_or_default(),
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

    pub fn end(&self, Outcome { record, stopped, metrics, .. }: &Outcome, is_saved: bool) -> Result<()> {
        self.bar.finish_and_clear();
        let step = record.step;
        let epochs = record.history.len();
        if let Some(kept) = record.kept.filter(|kept| kept.step != step && !stopped) {
            note!(
                "the model of epoch {} is kept, as the best on the {} examples; --keep last keeps the last",
                kept.epoch,
                self.names[0]
            );
        }
        match metrics {
            _ if *stopped => {
                note!("stopped at step {step}{}", if is_saved { " and saved; --resume goes on from there" } else { "" })
            }
            None => note!(
                "the run is already at step {step}, after {epochs} epochs; give a higher --epochs or --steps to go on"
            ),
            Some(_) if self.json => {}
            Some(metrics) => {
                if let Some(picture) = record.curve.picture() {
                    say!("\n{picture}\n");
                }
                if let Some(score) = metrics.score {
                    say!("{} {} {score:.4}", self.names[0], self.names[1]);
                }
            }
        }
        Ok(())
    }
}

pub fn precision_in_words(precision: Precision) -> &'static str {
    if precision == Precision::Mixed { "mixed precision" } else { "f32" }
}

fn rate(per_second: f64) -> String {
    if per_second < 100.0 { format!("{per_second:.1}") } else { HumanCount(per_second as u64).to_string() }
}
