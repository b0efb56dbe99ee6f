//! Epochs: which examples each step gets, and when to read, report, save and stop.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use web_time::Instant;

use super::checkpoint::Checkpoint;
use super::folder::{CHECKPOINT, Folder};
use super::learner::{LOSS_SLOTS, Learner, Means, Step};
use super::logs::Logs;
use super::{Cost, Curve, Event, Fact, Metrics, Precision, Record, Redone, Settings, Task, card};
use crate::data::permutation;
use crate::distributed::World;
use crate::error::require;
use crate::nn::StateDict;
use crate::setting::{CLIP, DATA, LR, MODEL, RESUME};
use crate::{Device, Error, Result};

/// How often the losses are read for [`Event::Stepped`]. A read waits for the device to catch up.
const READ_INTERVAL: Duration = Duration::from_millis(250);

/// What a [`Trainer`](super::Trainer) has been told, apart from the settings.
pub struct Controls<'a> {
    pub device: Device,
    pub world: World,
    pub out: Option<PathBuf>,
    pub save_every: usize,
    pub report: Box<dyn FnMut(Event) -> Result<()> + 'a>,
    pub should_stop: Box<dyn Fn() -> bool + 'a>,
}

/// A run that is ready for its next step, from [`Trainer::prepare`](super::Trainer::prepare).
#[must_use]
pub struct Run<'a, T: Task> {
    controls: Controls<'a>,
    /// Only rank 0 has it.
    folder: Option<Folder>,
    logs: Option<Logs>,
    learner: Learner<T>,
    record: Record,
    /// The best evaluation's weights, on the host, once later steps have changed them.
    best: StateDict,
    saved_step: Option<usize>,
    steps_per_epoch: usize,
    last_step: usize,
}

/// How a run has ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The run's record, as it was saved.
    pub record: Record,
    /// Whether it was stopped before its last step.
    pub stopped: bool,
    /// Whether it has ended early, since its [patience](Settings::patience) ran out.
    pub is_out_of_patience: bool,
    /// The figures of the model that is kept, unless the run had no step left to take.
    pub metrics: Option<Metrics>,
}

impl<'a, T: Task> Run<'a, T> {
    pub(super) fn new(learner: Learner<T>, settings: Settings, controls: Controls<'a>, folder: Option<Folder>) -> Self {
        let examples = learner.task.training_examples();
        let info = &learner.info;
        Self {
            steps_per_epoch: settings.steps_per_epoch(examples),
            last_step: settings.last_step(examples),
            record: Record {
                subject: info.subject.clone(),
                preparation: info.preparation.clone(),
                examples,
                fingerprint: info.fingerprint,
                settings,
                step: 0,
                loss_sum: 0.0,
                metric_sums: BTreeMap::new(),
                redone: Redone::default(),
                history: Vec::new(),
                evaluations: Vec::new(),
                before: None,
                latest: None,
                owes_evaluation: false,
                curve: Curve::default(),
                kept: None,
                files: info.files.clone(),
            },
            controls,
            folder,
            logs: None,
            learner,
            best: StateDict::new(),
            saved_step: None,
        }
    }

    pub(super) fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.check_continues(&checkpoint.record)?;
        self.learner.restore(checkpoint)?;
        self.best = checkpoint.best.clone();
        let Record { subject, preparation, settings, files, .. } = self.record.clone();
        self.record = Record { subject, preparation, settings, files, ..checkpoint.record.clone() };
        self.saved_step = Some(self.record.step);
        Ok(())
    }

    /// Fails unless this run can continue from where `saved` stopped.
    fn check_continues(&self, saved: &Record) -> Result<()> {
        let facts = |record: &Record| {
            let data = format!("{} examples with checksum {:08x}", record.examples, record.fingerprint);
            [vec![Fact::new("data", data)], self.learner.task.facts(record).unwrap_or_default()].concat()
        };
        let names = |facts: &[Fact]| Vec::from_iter(facts.iter().map(|fact| fact.name.clone()));
        let before = facts(saved);
        let after = facts(&self.record);
        require!(names(&before) == names(&after), "it is a run of another kind");
        let mut changes = String::new();
        for (was, now) in before.iter().zip(&after).filter(|(was, now)| was != now) {
            changes += &format!("\n  {}: {}, and now {}", was.name, was.value, now.value);
        }
        require!(
            changes.is_empty(),
            "give the run's own {DATA} and {MODEL}, and its validation set if that was apart. It had{changes}"
        );
        Ok(())
    }

    /// Trains to the last step and exports the model, or until it is stopped.
    pub fn train(mut self) -> Result<Outcome> {
        match self.train_and_export().or_else(|error| self.save_if_halted(error)) {
            Ok(metrics) => Ok(Outcome {
                stopped: !self.is_finished(),
                is_out_of_patience: self.record.step < self.last_step && self.is_out_of_patience(),
                record: self.record,
                metrics,
            }),
            Err(error) => Err(self.with_advice_to_resume(error)),
        }
    }

    fn save_if_halted<R>(&mut self, error: Error) -> Result<R> {
        let Error::Halted { cause } = error else { return Err(error) };
        self.check_weights()?;
        // An earlier run is not replaced by one that has learnt nothing.
        let holds_a_run = self.folder.as_ref().is_some_and(|folder| folder.path.join(CHECKPOINT).exists());
        if self.record.step > 0 || !holds_a_run {
            self.save(None)?;
        }
        // The first rank to fail ends the job, so the others wait for the checkpoint.
        self.controls.world.sum(&mut [0.0])?;
        Err(*cause)
    }

    fn is_out_of_patience(&self) -> bool {
        self.record.is_out_of_patience(self.learner.info.maximises_score())
    }

    fn is_finished(&self) -> bool {
        !self.record.owes_evaluation && (self.record.step >= self.last_step || self.is_out_of_patience())
    }

    fn with_advice_to_resume(&self, error: Error) -> Error {
        match (self.saved_step, &self.controls.out) {
            // An error of I/O is the caller's own, such as a closed output.
            (Some(step), Some(out)) if !matches!(error, Error::Io { .. }) => Error::Resumable {
                cause: Box::new(error),
                advice: format!(
                    "{} holds the run as it was at step {step}; {RESUME} goes on from there",
                    out.display()
                ),
            },
            _ => error,
        }
    }

    fn train_and_export(&mut self) -> Result<Option<Metrics>> {
        self.check_ranks_agree()?;
        (self.controls.report)(Event::Began {
            record: &self.record,
            info: &self.learner.info,
            parameters: self.learner.parameters(),
            validation_examples: self.learner.task.validation_examples(),
        })?;
        self.logs = self.folder.as_ref().map(|folder| Logs::new(&folder.path, &self.learner.info, self.record.step));
        if self.record.step == 0 && self.learner.info.validates_first && self.learner.task.validation_examples() > 0 {
            let metrics = self.with_validation(Metrics::default())?;
            (self.controls.report)(Event::Evaluated { metrics: &metrics })?;
            self.record.before = Some(metrics);
        }
        let mut last = None;
        while !self.is_finished() {
            last = self.epoch()?;
            let [stops] = self.on_any_rank([last.is_none() || (self.controls.should_stop)()])?;
            if stops && !self.is_finished() {
                return Ok(None);
            }
        }
        // A finished run is resumed to export it in another form, or was killed between its checkpoint and its table.
        if last.is_none()
            && let Some(folder) = &mut self.folder
        {
            if folder.remove_outdated()? {
                self.save_checkpoint()?;
            } else if self.record.step.is_multiple_of(self.steps_per_epoch) {
                folder.write_metrics(&self.learner.info, &Vec::from_iter(&self.record.history));
            }
        }
        if let Some(folder) = &self.folder {
            if self.record.keeps_an_earlier_epoch() {
                self.learner.task.saved().load_state_dict(&self.best)?;
            }
            self.learner.task.export(&folder.path)?;
            if let Some(card) = &self.learner.info.card {
                card::write(&folder.path, card, &self.learner.info, &self.record)?;
            }
        }
        Ok(last.map(|last| self.record.kept.clone().unwrap_or(last)))
    }

    /// What depends on the clock or on the caller is put to a vote, so that all ranks act at the same step.
    fn on_any_rank<const N: usize>(&self, conditions: [bool; N]) -> Result<[bool; N]> {
        let mut votes = conditions.map(f64::from);
        self.controls.world.sum(&mut votes)?;
        Ok(votes.map(|count| count > 0.0))
    }

    /// Ranks with other settings, data or checkpoints would hang or train nonsense.
    fn check_ranks_agree(&self) -> Result<()> {
        let mut checksum = flate2::Crc::new();
        checksum.update(&serde_json::to_vec(&(&self.record, self.controls.save_every)).map_err(Error::job)?);
        let mut sum = [f64::from(checksum.sum())];
        self.controls.world.sum(&mut sum)?;
        let agree = sum[0] == f64::from(checksum.sum()) * self.controls.world.size() as f64;
        require!(agree, "the ranks differ in their settings, data or checkpoint; give them all the same");
        Ok(())
    }

    /// Runs to the end of this epoch or of the run, then validates and saves. There are no metrics if it is stopped.
    fn epoch(&mut self) -> Result<Option<Metrics>> {
        let start = Instant::now();
        let first_step = self.record.step;
        let traffic_before = self.controls.world.traffic();
        let epoch = (first_step - usize::from(self.record.owes_evaluation)) / self.steps_per_epoch;
        let epochs = self.last_step.div_ceil(self.steps_per_epoch);
        let epoch_start = epoch * self.steps_per_epoch;
        let steps = self.steps_per_epoch.min(self.last_step.max(first_step) - epoch_start);
        let done = first_step - epoch_start;
        (self.controls.report)(Event::EpochBegan { epoch: epoch + 1, epochs, done, steps })?;
        let seed = self.record.settings.seed_for(epoch);
        let order = permutation(self.record.examples, seed);
        let groups: Vec<&[usize]> = order.chunks(self.record.settings.examples_per_step()).take(steps).collect();
        let mut training_time = Duration::ZERO;
        let metrics = loop {
            if !self.record.owes_evaluation {
                let until = (self.next_evaluation() - epoch_start).min(steps);
                let Some(time) = self.steps(&groups[self.record.step - epoch_start..until], seed)? else {
                    return Ok(None);
                };
                training_time += time;
            }
            let metrics = self.measure(epoch + 1, examples_in(&groups[..self.record.step - epoch_start]))?;
            if self.record.step == epoch_start + steps || self.is_out_of_patience() {
                break metrics;
            }
            self.save(None)?;
            (self.controls.report)(Event::Evaluated { metrics: &metrics })?;
            if self.on_any_rank([(self.controls.should_stop)()])? == [true] {
                return Ok(None);
            }
        };
        let examples = examples_in(&groups[done..self.record.step - epoch_start]);
        let examples_per_second = if examples == 0 { 0.0 } else { examples as f64 / training_time.as_secs_f64() };
        // An epoch that was cut short is not history: a longer run will finish it.
        let is_whole = self.record.step == epoch_start + self.steps_per_epoch;
        if is_whole {
            self.record.history.push(metrics.clone());
            self.record.loss_sum = 0.0;
            self.record.metric_sums.clear();
        }
        let cost = Cost {
            time: start.elapsed(),
            steps: metrics.step - first_step,
            redone: (self.record.settings.precision == Precision::Mixed).then_some(self.record.redone),
            examples_per_second,
            peak_bytes: self.controls.device.counters().peak_held_bytes,
            traffic_before,
            traffic_after: self.controls.world.traffic(),
        };
        self.save((!is_whole).then_some(&metrics))?;
        (self.controls.report)(Event::EpochEnded { metrics: &metrics, epochs, cost: &cost })?;
        Ok(Some(metrics))
    }

    /// The next multiple of `eval_every`.
    fn next_evaluation(&self) -> usize {
        (self.record.step + 1).checked_next_multiple_of(self.record.settings.eval_every).unwrap_or(usize::MAX)
    }

    /// The figures of an epoch that has trained on `examples` so far, with those of the validation set.
    fn measure(&mut self, epoch: usize, examples: usize) -> Result<Metrics> {
        let step = self.record.step;
        let mut metrics = Metrics { epoch, step, loss: self.record.loss_sum / examples as f64, ..Metrics::default() };
        for metric in self.learner.info.training_metrics() {
            let sum = self.record.metric_sums.get(metric.name()).copied().unwrap_or(f64::NAN);
            metrics.named.insert(metric.name().into(), metric.figure(sum / examples as f64));
        }
        self.record.owes_evaluation = true;
        let metrics = self.with_validation(metrics)?;
        self.record.owes_evaluation = false;
        metrics.validation_loss.map_or_else(|| self.check_weights(), |loss| check_finite(loss, step))?;
        if step.is_multiple_of(self.record.settings.eval_every) {
            self.record.evaluations.push(metrics.clone());
        }
        self.record.latest = Some(metrics.clone());
        Ok(metrics)
    }

    /// `metrics`, with the figures of the validation set if there is one.
    fn with_validation(&mut self, mut metrics: Metrics) -> Result<Metrics> {
        let report = &mut self.controls.report;
        let means = self.learner.validate_safely(metrics.step, |plan| report(Event::Replanned(plan)))?;
        let Some(means) = means else { return Ok(metrics) };
        let info = &self.learner.info;
        metrics.validation_loss = info.has_validation_loss.then_some(means.loss);
        for (metric, mean) in info.validation_metrics().zip(means.metrics) {
            metrics.score.get_or_insert(metric.figure(mean));
            metrics.named.insert(info.validation_key(metric.name()), metric.figure(mean));
        }
        if let Some(logs) = &mut self.logs {
            logs.add(metrics.step, info.validation_figures(&metrics));
        }
        Ok(metrics)
    }

    /// Takes a step for each group of examples, and gives the time that it took unless it is stopped.
    fn steps(&mut self, groups: &[&[usize]], epoch_seed: u64) -> Result<Option<Duration>> {
        if self.folder.is_some() && self.is_at_best() {
            self.best = self.learner.weights_on_the_host()?;
        }
        let start = Instant::now();
        let first = self.record.step;
        let end = first + groups.len();
        let may_run_ahead = !self.learner.info.begins_steps_with_model;
        let mut last_read = Instant::now();
        // The losses from this step on are still on the device.
        let mut first_unread = first;
        let mut has_just_redone = false;
        let mut prefetched = None;
        while self.record.step < end {
            let step = self.next_step(groups[self.record.step - first], epoch_seed);
            let report = &mut self.controls.report;
            self.learner.take_step(step, prefetched.take(), |plan| report(Event::Replanned(plan)))?;
            self.record.step += 1;
            // While the device works. After a failure it is tried again with its step, which reports the cause.
            let next = groups.get(self.record.step - first);
            let next = next.filter(|_| may_run_ahead).map(|group| self.next_step(group, epoch_seed));
            prefetched = next.and_then(|step| self.learner.upload(step).ok());

            let [is_asked_to_stop, is_time_to_read] =
                self.on_any_rank([(self.controls.should_stop)(), last_read.elapsed() >= READ_INTERVAL])?;
            let must_read = next.is_none() || self.is_time_to_save() || self.record.step - first_unread == LOSS_SLOTS;
            // One overflow is often followed by another, and the steps after that would be wasted.
            if !(must_read || is_asked_to_stop || is_time_to_read || has_just_redone) {
                continue;
            }
            let skipped = self.learner.skipped_steps()?;
            has_just_redone = skipped > 0;
            if has_just_redone {
                prefetched = None;
                self.record.step -= skipped;
                self.redo(groups[self.record.step - first], epoch_seed)?;
            }
            let step = self.record.step;
            let loss = self.record_steps(&groups[first_unread - first..step - first])?;
            let examples_per_second = examples_in(&groups[..step - first]) as f64 / start.elapsed().as_secs_f64();
            (self.controls.report)(Event::Stepped { step, steps: step - first_unread, loss, examples_per_second })?;
            first_unread = step;
            last_read = Instant::now();

            // After the last step, the model is validated and saved before anything stops.
            if let Some(logs) = self.logs.as_mut().filter(|_| step < end) {
                logs.flush();
            }
            if step < end && (is_asked_to_stop || self.is_time_to_save()) {
                self.check_weights()?;
                self.save(None)?;
                if is_asked_to_stop {
                    return Ok(None);
                }
            }
        }
        Ok(Some(start.elapsed()))
    }

    fn next_step<'b>(&self, indices: &'b [usize], epoch_seed: u64) -> Step<'b> {
        let number = self.record.step;
        let rate = self.record.settings.rate(number, self.last_step);
        let seed = self.record.settings.seed_for(number * self.controls.world.size() + self.controls.world.rank() + 1);
        Step { number, indices, rate, seed, epoch_seed }
    }

    fn is_time_to_save(&self) -> bool {
        self.record.step.is_multiple_of(self.controls.save_every)
    }

    /// Takes the next step, which has overflowed in mixed precision.
    fn redo(&mut self, indices: &[usize], epoch_seed: u64) -> Result<()> {
        let step = self.next_step(indices, epoch_seed);
        let has_succeeded = self.learner.redo(step, &mut self.record.redone)?;
        self.record.step += 1;
        if has_succeeded {
            return Ok(());
        }
        // A loss that is not finite says more.
        self.record_steps(&[indices])?;
        Err(diverged(format_args!("the gradients of step {} overflow even f32", self.record.step)))
    }

    /// Adds the latest steps' figures to the record, one by one so that it is the same whenever they were read.
    /// Gives their mean loss.
    fn record_steps(&mut self, groups: &[&[usize]]) -> Result<f64> {
        let steps = self.record.step - groups.len()..self.record.step;
        let all_means = self.learner.read_steps(steps.clone())?;
        let mut sum = 0.0;
        for ((step, group), Means { loss, metrics }) in steps.zip(groups).zip(all_means) {
            let size = group.len();
            require!(
                step > 0 || loss.is_finite(),
                "the loss is {loss} before any update: the weights are damaged, or the data or the activations overflow"
            );
            check_finite(loss, step + 1)?;
            self.record.loss_sum += loss * size as f64;
            self.record.curve.push(loss);
            let mut figures =
                vec![("loss".into(), loss), ("lr".into(), self.record.settings.rate(step, self.last_step))];
            for (metric, mean) in self.learner.info.training_metrics().zip(metrics) {
                *self.record.metric_sums.entry(metric.name().into()).or_default() += mean * size as f64;
                figures.push((metric.name().into(), metric.figure(mean)));
            }
            if let Some(logs) = &mut self.logs {
                logs.add(step + 1, figures);
            }
            sum += loss;
        }
        if let Some(logs) = &mut self.logs {
            logs.add_samples(self.record.step, std::mem::take(&mut self.learner.samples));
        }
        Ok(sum / groups.len() as f64)
    }

    /// For when no loss has seen the last update, and a good checkpoint is about to be replaced.
    fn check_weights(&self) -> Result<()> {
        if self.learner.weights_are_finite()? {
            return Ok(());
        }
        Err(diverged(format_args!("step {} overflowed a weight", self.record.step)))
    }

    fn is_at_best(&self) -> bool {
        let best = self.record.best(None, self.learner.info.maximises_score());
        best.is_some_and(|best| best.step == self.record.step)
    }

    fn save(&mut self, unfinished_epoch: Option<&Metrics>) -> Result<()> {
        self.record.kept = self.record.best(unfinished_epoch, self.learner.info.maximises_score()).cloned();
        if self.is_at_best() {
            self.best.clear();
        }
        if let Some(logs) = &mut self.logs {
            logs.flush();
        }
        self.save_checkpoint()?;
        self.saved_step = self.controls.out.is_some().then_some(self.record.step);
        if let Some(folder) = &mut self.folder {
            folder.remove_outdated()?;
            let rows = Vec::from_iter(self.record.history.iter().chain(unfinished_epoch));
            folder.write_metrics(&self.learner.info, &rows);
        }
        Ok(())
    }

    fn save_checkpoint(&self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        Checkpoint::save(&folder.path, &self.record, &self.learner.state(), &self.best)
    }
}

fn examples_in(groups: &[&[usize]]) -> usize {
    groups.iter().map(|group| group.len()).sum()
}

fn check_finite(loss: f64, step: usize) -> Result<()> {
    if loss.is_finite() { Ok(()) } else { Err(diverged(format_args!("the loss is {loss} at step {step}"))) }
}

fn diverged(cause: std::fmt::Arguments) -> Error {
    Error::job(format_args!("training diverged: {cause}; try a lower {LR}, or {CLIP}"))
}
