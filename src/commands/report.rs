//! What a run tells its user: notes, a progress bar, and a line of results for each epoch.

use std::io::Result;
use std::time::Duration;

use indicatif::{HumanBytes, HumanCount};
use serde_json::{Value, json};

use super::frontend::{Bar, Downloads, Frontend};
use crate::Device;
use crate::setting::{EPOCHS, KEEP, LR, PATIENCE, PRECISION, RESUME, STEPS};
use crate::train::{Cost, Event, Metrics, Outcome, Precision, Record, Redone, TaskInfo};

pub struct Report<'a> {
    frontend: &'a dyn Frontend,
    /// Whether the results are lines of JSON, and nothing else.
    json: bool,
    ranks: usize,
    device: String,
    info: TaskInfo,
    /// The validation set's figures before the first step.
    first_figures: Vec<(String, f64)>,
    downloads: Downloads<'a>,
    bar: Bar,
    /// The JSON of each epoch so far.
    pub epochs: Vec<Value>,
}

/// The mean cost of a step's all-reduce.
#[derive(serde::Serialize)]
struct Communication {
    bytes: u64,
    copying_ms: f64,
    summing_ms: f64,
    waiting_ms: f64,
}

impl<'a> Report<'a> {
    pub fn new(frontend: &'a dyn Frontend, json: bool, device: &Device, ranks: usize) -> Self {
        Self {
            frontend,
            json,
            ranks,
            device: device.to_string(),
            info: TaskInfo::default(),
            first_figures: Vec::new(),
            downloads: Downloads::new(frontend),
            bar: Bar::default(),
            epochs: Vec::new(),
        }
    }

    pub fn show(&mut self, event: Event) -> Result<()> {
        let frontend = self.frontend;
        match event {
            Event::Download { model, file, done, total } => self.downloads.show(model, file, done, total),
            Event::Planned(fitted) => {
                let peak = HumanBytes(fitted.usage.peak_bytes());
                let limit = fitted.limit.map(|limit| format!(" of the {} that is free", HumanBytes(limit)));
                frontend.note(&format!("plan: {}; it takes {peak}{}", fitted.savings(), limit.unwrap_or_default()));
                if let Some(advice) = fitted.advice() {
                    frontend.note(&advice);
                }
            }
            Event::Replanned(savings) => frontend.note(&format!("memory ran out, so the run goes on with {savings}")),
            Event::Began { record, info, parameters, validation_examples } => {
                self.info = info.clone();
                self.first_figures = record.before.iter().flat_map(|before| info.validation_figures(before)).collect();
                self.begin(record, parameters, validation_examples)?;
            }
            Event::Evaluated { metrics } => {
                let figures = self.info.validation_figures(metrics);
                let when = if metrics.step == 0 { "before".into() } else { format!("step {}", metrics.step) };
                let line = format!("{when}  {}", self.in_words(&figures).trim_end());
                if metrics.step == 0 {
                    self.first_figures = figures;
                }
                if self.json { frontend.note(&line) } else { frontend.print(&line)? }
            }
            Event::EpochBegan { epoch, epochs, done, steps } => {
                let label = format!("epoch {epoch}/{epochs}");
                self.bar = Bar { label, done: done as u64, total: Some(steps as u64), ..Bar::default() };
                frontend.progress(Some(self.bar.clone()));
            }
            Event::Stepped { step, steps, loss, examples_per_second } => {
                self.bar.done += steps as u64;
                self.bar.message = format!("loss {loss:.4}  {} examples/s", rate(examples_per_second));
                frontend.progress(Some(self.bar.clone()));
                frontend.stepped(json!({ "step": step, "loss": loss, "examples_per_second": examples_per_second }));
            }
            Event::EpochEnded { metrics, epochs, cost } => {
                frontend.progress(None);
                let object = self.epoch_as_json(metrics, cost);
                frontend.print(&if self.json {
                    object.to_string()
                } else {
                    self.epoch_in_words(metrics, epochs, cost)
                })?;
                self.epochs.push(object);
            }
        }
        Ok(())
    }

    fn begin(&self, record: &Record, parameters: usize, validation_examples: usize) -> Result<()> {
        let frontend = self.frontend;
        frontend.progress(None);
        for note in &self.info.notes {
            frontend.note(note);
        }
        if record.settings.precision == Precision::Mixed {
            frontend
                .note(&format!("it trains in mixed precision; {} is slower and more exact", PRECISION.set_to("f32")));
        }
        if self.json {
            return Ok(());
        }
        let count = |number: usize| HumanCount(number as u64);
        let ranks = if self.ranks > 1 { format!(", {} ranks", self.ranks) } else { String::new() };
        frontend.print(&format!("device  {}{ranks}", self.device))?;
        frontend.print(&format!("model   {} parameters to train", count(parameters)))?;
        frontend.print(&format!(
            "data    {} training and {} {} examples",
            count(record.examples),
            count(validation_examples),
            self.info.validation_name
        ))?;
        if record.step > 0 {
            frontend.print(&format!("resuming after step {}", record.step))?;
        }
        Ok(())
    }

    fn epoch_as_json(&self, metrics: &Metrics, cost: &Cost) -> Value {
        let mut object = json!({ "epoch": metrics.epoch, "step": metrics.step, "loss": metrics.loss });
        for (name, figure) in self.info.figures(metrics) {
            object[name] = json!(figure);
        }
        object["seconds"] = json!(cost.time.as_secs_f64());
        object["examples_per_second"] = json!(cost.examples_per_second);
        object["adapter"] = json!(self.device);
        object["peak_bytes"] = json!(cost.peak_bytes);
        if let Some(redone) = cost.redone {
            object["redone_steps"] = json!(redone.steps());
            object["redone_in_f32"] = json!(redone.in_f32);
        }
        for (name, figure) in &self.first_figures {
            object[format!("first_{name}")] = json!(figure);
        }
        if self.ranks > 1 {
            object["ranks"] = json!(self.ranks);
            object["communication"] = json!(Communication::of(cost));
        }
        object
    }

    /// Each is followed by two spaces.
    fn in_words(&self, figures: &[(String, f64)]) -> String {
        let phrase = |(name, figure): &(String, f64)| {
            format!("{} {figure:.4}{}  ", name.replace('_', " "), self.info.unit_of(name))
        };
        figures.iter().map(phrase).collect()
    }

    fn epoch_in_words(&self, metrics: &Metrics, epochs: usize, cost: &Cost) -> String {
        let width = epochs.to_string().len();
        let mut line = format!("epoch {:>width$}/{epochs}  loss {:.4}  ", metrics.epoch, metrics.loss);
        let figures = self.info.figures(metrics).into_iter().filter_map(|(name, figure)| Some((name, figure?)));
        line += &self.in_words(&Vec::from_iter(figures));
        line += &format!("{:.1} s  {} examples/s", cost.time.as_secs_f64(), rate(cost.examples_per_second));
        if self.ranks > 1 {
            let Communication { bytes, copying_ms, summing_ms, waiting_ms } = Communication::of(cost);
            line += &format!(
                "\n    each step sent {bytes} bytes: {copying_ms:.2} ms copying, {summing_ms:.2} ms summing, \
                 {waiting_ms:.2} ms waiting"
            );
        }
        line
    }

    fn note_redone(&self, record: &Record) {
        let Redone { rescaled, in_f32, .. } = record.redone;
        if record.redone.steps() == 0 || record.settings.precision != Precision::Mixed {
            return;
        }
        let mut note = format!(
            "{} of {} steps overflowed f16 and were redone: {rescaled} with a lower loss scale, and {in_f32} in f32",
            record.redone.steps(),
            record.step
        );
        if 2 * in_f32 > record.step {
            note += &format!("; {} would be faster", PRECISION.set_to("f32"));
        }
        self.frontend.note(&note);
    }

    fn is_worse(&self, after: &Metrics, before: &Metrics) -> bool {
        if self.info.maximises_score() {
            after.score < before.score
        } else {
            after.validation_loss > before.validation_loss
        }
    }

    pub fn end(
        &self,
        Outcome { record, stopped, is_out_of_patience, metrics, .. }: &Outcome,
        is_saved: bool,
    ) -> Result<()> {
        let frontend = self.frontend;
        let validation = self.info.validation_name;
        let step = record.step;
        frontend.progress(None);
        self.note_redone(record);
        if *stopped {
            let saved = if is_saved { format!(" and saved; {RESUME} goes on from there") } else { String::new() };
            frontend.note(&format!("stopped at step {step}{saved}"));
            return Ok(());
        }
        if *is_out_of_patience {
            let patience = PATIENCE.set_to(record.settings.patience);
            frontend.note(&format!(
                "it ends early at step {step}, since the {validation} examples get no better: see {patience}"
            ));
        }
        if let Some(kept) = record.kept.as_ref().filter(|_| record.keeps_an_earlier_epoch()) {
            let ends_an_epoch = record.history.iter().any(|epoch| epoch.step == kept.step);
            let when = if ends_an_epoch { format!("epoch {}", kept.epoch) } else { format!("step {}", kept.step) };
            frontend.note(&format!(
                "the model of {when} is kept, as the best on the {validation} examples; {} keeps the last",
                KEEP.set_to("last")
            ));
        }
        let Some(metrics) = metrics else {
            if *is_out_of_patience {
                return Ok(());
            }
            let epochs = record.history.len();
            frontend.note(&format!(
                "the run is already at step {step}, after {epochs} epochs; give a higher {EPOCHS} or {STEPS} to go on"
            ));
            return Ok(());
        };
        if record.before.as_ref().is_some_and(|before| self.is_worse(metrics, before)) {
            frontend.note(&format!("the model does worse on the {validation} examples than before; try a lower {LR}"));
        }
        if self.json {
            return Ok(());
        }
        // A loss that is not worth validating, as GRPO's, is not worth plotting.
        if let Some(plot) = record.curve.plot().filter(|_| self.info.has_validation_loss) {
            frontend.print(&format!("\n{plot}\n"))?;
        }
        let loss = self.info.validation_key("loss");
        if let Some(score) = self.info.validation_figures(metrics).into_iter().find(|(name, _)| *name != loss) {
            frontend.print(self.in_words(&[score]).trim_end())?;
        }
        Ok(())
    }
}

impl Communication {
    fn of(Cost { traffic_before: before, traffic_after: after, steps, .. }: &Cost) -> Self {
        let steps = (*steps).max(1);
        let per_step = |time: Duration| 1e3 * time.as_secs_f64() / steps as f64;
        Self {
            bytes: (after.bytes - before.bytes) / steps as u64,
            copying_ms: per_step(after.copying - before.copying),
            summing_ms: per_step(after.summing - before.summing),
            waiting_ms: per_step(after.waiting - before.waiting),
        }
    }
}

fn rate(per_second: f64) -> String {
    if per_second < 100.0 { format!("{per_second:.1}") } else { HumanCount(per_second as u64).to_string() }
}
