//! Epochs: which examples each step gets, and when to read, report, save and stop.

use std::path::PathBuf;
use std::time::Duration;

use web_time::Instant;

use super::checkpoint::Checkpoint;
use super::folder::Folder;
use super::learner::{LOSS_SLOTS, Learner};
use super::{Cost, Curve, Decay, Event, Metrics, Record, Settings, Subject, Task};
use crate::data::permutation;
use crate::distributed::World;
use crate::error::require;
use crate::nn::StateDict;
use crate::optim::Schedule;
use crate::{Device, Error, Result};

/// How often the losses are read for [`Event::Stepped`]. A read waits for the device to catch up.
const READ_INTERVAL: Duration = Duration::from_millis(250);

const ADVICE: &str = "try a lower --lr, or --clip";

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
pub struct Run<'a> {
    controls: Controls<'a>,
    /// Only rank 0 has it.
    folder: Option<Folder>,
    learner: Learner<'a>,
    record: Record,
    /// The best epoch's weights, on the host, once later steps have changed them.
    best: StateDict,
    saved_step: Option<usize>,
    steps_per_epoch: usize,
    last_step: usize,
}

/// How a run has ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// As it was saved.
    pub record: Record,
    /// Whether it was stopped before its last step.
    pub stopped: bool,
    /// Those of the model that is kept, unless the run had no step left to take.
    pub metrics: Option<Metrics>,
}

impl<'a> Run<'a> {
    pub(super) fn new(
        task: Box<dyn Task + 'a>,
        settings: Settings,
        controls: Controls<'a>,
        folder: Option<Folder>,
    ) -> Result<Self> {
        let data = task.data();
        let examples = task.data().train.len();
        require!(examples > 0, "there are no examples to train on");
        let steps_per_epoch = settings.steps_per_epoch(examples);
        let last_step = settings.last_step(examples);
        let record = Record {
            subject: task.subject(),
            preparation: data.preparation.clone(),
            examples,
            fingerprint: data.train.fingerprint(),
            settings,
            step: 0,
            loss_sum: 0.0,
            history: Vec::new(),
            curve: Curve::default(),
            kept: None,
            files: task.files().into_iter().map(Into::into).collect(),
        };
        let learner = Learner::new(task, &record.settings, &controls.device, &controls.world)?;
        Ok(Self {
            controls,
            folder,
            learner,
            record,
            best: StateDict::new(),
            saved_step: None,
            steps_per_epoch,
            last_step,
        })
    }

    pub(super) fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.record.check_continues(&checkpoint.record)?;
        self.learner.restore(checkpoint)?;
        self.best = checkpoint.part("best");
        let Record { step, loss_sum, history, curve, kept, .. } = checkpoint.record.clone();
        self.record = Record { step, loss_sum, history, curve, kept, ..self.record.clone() };
        self.saved_step = Some(step);
        Ok(())
    }

    /// Trains to the last step and writes the model, or until it is stopped.
    pub fn train(mut self) -> Result<Outcome> {
        match (self.train_and_export(), self.saved_step, &self.controls.out) {
            (Ok(metrics), ..) => {
                Ok(Outcome { stopped: self.record.step < self.last_step, record: self.record, metrics })
            }
            (Err(error), Some(step), Some(out)) if !matches!(error, Error::Io { .. }) => Err(Error::job(format_args!(
                "{error}\n{} holds the run as it was at step {step}; --resume goes on from there",
                out.display()
            ))),
            (Err(error), ..) => Err(error),
        }
    }

    fn train_and_export(&mut self) -> Result<Option<Metrics>> {
        self.check_ranks_agree()?;
        let data = self.learner.task.data();
        let parameters = self.learner.parameters();
        (self.controls.report)(Event::Began { record: &self.record, data, parameters })?;
        if self.record.step == 0
            && matches!(self.record.subject, Subject::LanguageModel(..))
            && let Some([loss, _]) = self.evaluate()?
        {
            (self.controls.report)(Event::MeasuredFirst { loss })?;
        }
        let mut last = None;
        while self.record.step < self.last_step {
            last = self.epoch()?;
            let mut votes = [f64::from(last.is_none() || (self.controls.should_stop)())];
            self.controls.world.sum(&mut votes)?;
            if votes[0] > 0.0 && self.record.step < self.last_step {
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
                folder.write_metrics(self.record.metric_names(), &self.record.history);
            }
        }
        if let Some(folder) = &self.folder {
            if self.record.kept.is_some_and(|kept| kept.step != self.record.step) {
                self.learner.task.saved().load_state_dict(&self.best)?;
            }
            self.learner.task.export(&folder.path)?;
        }
        Ok(last.map(|last| self.record.kept.unwrap_or(last)))
    }

    /// Ranks with other flags, data or checkpoints would hang or train nonsense.
    fn check_ranks_agree(&self) -> Result<()> {
        let mut checksum = flate2::Crc::new();
        checksum.update(&serde_json::to_vec(&(&self.record, self.controls.save_every)).map_err(Error::job)?);
        let mut sum = [f64::from(checksum.sum())];
        self.controls.world.sum(&mut sum)?;
        let agree = sum[0] == f64::from(checksum.sum()) * self.controls.world.size() as f64;
        require!(
            agree,
            "the ranks differ in their settings, data or checkpoint; give them all the same files and flags"
        );
        Ok(())
    }

    /// Runs to the end of this epoch or of the run, then evaluates and saves. There are no metrics if it is stopped.
    fn epoch(&mut self) -> Result<Option<Metrics>> {
        let start = Instant::now();
        let first_step = self.record.step;
        let traffic = self.controls.world.traffic();
        let epoch = first_step / self.steps_per_epoch;
        let epochs = self.last_step.div_ceil(self.steps_per_epoch);
        let epoch_start = epoch * self.steps_per_epoch;
        let steps = self.steps_per_epoch.min(self.last_step - epoch_start);
        (self.controls.report)(Event::EpochBegan { epoch: epoch + 1, epochs, done: first_step - epoch_start, steps })?;
        if self.folder.is_some() && self.record.best(None).is_some_and(|best| best.step == first_step) {
            self.best = self.learner.weights_on_the_host()?;
        }
        let seed = self.seed_for(epoch);
        let order = permutation(self.record.examples, seed);
        let groups: Vec<&[usize]> = order.chunks(self.record.settings.examples_per_step()).take(steps).collect();
        let Some(examples_per_second) = self.steps(&groups[first_step - epoch_start..], seed)? else { return Ok(None) };

        let measured = self.evaluate()?;
        let step = self.record.step;
        measured.map_or_else(|| self.check_weights(), |[loss, _]| check_finite(loss, step))?;
        let [held_out_loss, score] = [0, 1].map(|place| Some(measured?[place]));
        let loss = self.record.loss_sum / groups.iter().map(|group| group.len()).sum::<usize>() as f64;
        let metrics = Metrics { epoch: epoch + 1, step, loss, held_out_loss, score };
        // An epoch that --steps cut short is not history: a longer run will finish it.
        let whole = steps == self.steps_per_epoch;
        if whole {
            self.record.history.push(metrics);
            self.record.loss_sum = 0.0;
        }
        let traffic = [traffic, self.controls.world.traffic()];
        let peak_bytes = self.controls.device.counters().peak_held_bytes;
        let cost = Cost { time: start.elapsed(), steps: step - first_step, examples_per_second, peak_bytes, traffic };
        self.save((!whole).then_some(&metrics))?;
        (self.controls.report)(Event::EpochEnded { metrics: &metrics, epochs, cost: &cost })?;
        Ok(Some(metrics))
    }

    fn evaluate(&mut self) -> Result<Option<[f64; 2]>> {
        self.learner.with_room(|fit| (self.controls.report)(Event::Refitted(fit)), |learner| learner.evaluate())
    }

    /// Takes a step for each group of examples, and gives the examples a second unless it is stopped.
    fn steps(&mut self, groups: &[&[usize]], epoch_seed: u64) -> Result<Option<f64>> {
        let Settings { lr, schedule, warmup, .. } = self.record.settings;
        let floor = if schedule == Decay::Cosine { lr / 10.0 } else { lr };
        let schedule = Schedule::cosine(lr, floor, self.last_step).warm_up(warmup);
        let start = Instant::now();
        let mut last_read = Instant::now();
        // The size of each step whose loss is still on the device.
        let mut unread = Vec::new();
        let mut examples = 0;
        let mut share = None;
        for (place, group) in groups.iter().enumerate() {
            let step = self.record.step;
            let next = groups.get(place + 1);
            let seed = self.seed_for(step * self.controls.world.size() + self.controls.world.rank() + 1);
            let Controls { report, device, .. } = &mut self.controls;
            self.learner.with_room(
                |fit| report(Event::Refitted(fit)),
                |learner| {
                    let share = share.take().map_or_else(|| learner.upload(group, epoch_seed), Ok)?;
                    device.set_seed(seed);
                    learner.step(step, schedule.rate(step), share)
                },
            )?;
            unread.push(group.len());
            examples += group.len();
            self.record.step += 1;
            // While the device works. After a failure it is tried again with its step, which reports the cause.
            share = next.and_then(|group| self.learner.upload(group, epoch_seed).ok());

            // What depends on the clock or on the caller is put to a vote, so that all ranks act at the same step.
            let mut votes = [(self.controls.should_stop)(), last_read.elapsed() >= READ_INTERVAL].map(f64::from);
            self.controls.world.sum(&mut votes)?;
            // After the last step, the epoch is evaluated and saved before anything stops.
            let stop = next.is_some() && votes[0] > 0.0;
            let save = next.is_some() && self.record.step.is_multiple_of(self.controls.save_every);
            if stop || save || votes[1] > 0.0 || next.is_none() || unread.len() == LOSS_SLOTS {
                let loss = self.collect_losses(&unread)?;
                let step = self.record.step;
                let examples_per_second = examples as f64 / start.elapsed().as_secs_f64();
                (self.controls.report)(Event::Stepped { step, steps: unread.len(), loss, examples_per_second })?;
                unread = Vec::new();
                last_read = Instant::now();
            }
            if stop || save {
                self.check_weights()?;
                self.save(None)?;
            }
            if stop {
                return Ok(None);
            }
        }
        Ok(Some(examples as f64 / start.elapsed().as_secs_f64()))
    }

    /// Adds the latest steps' losses to the record, one by one so that it is the same whenever they were read.
    /// Gives their mean.
    fn collect_losses(&mut self, step_sizes: &[usize]) -> Result<f64> {
        let losses = self.learner.read_losses()?;
        let mut sum = 0.0;
        for (step, &size) in (self.record.step - step_sizes.len()..).zip(step_sizes) {
            let loss = losses[step % LOSS_SLOTS];
            require!(
                step > 0 || loss.is_finite(),
                "the loss is {loss} before any update: the weights are damaged, or the data or the activations overflow"
            );
            check_finite(loss, step + 1)?;
            self.record.loss_sum += loss * size as f64;
            self.record.curve.push(loss);
            sum += loss;
        }
        Ok(sum / step_sizes.len() as f64)
    }

    /// For when no loss has seen the last update, and a good checkpoint is about to be replaced.
    fn check_weights(&self) -> Result<()> {
        require!(
            self.learner.weights_are_finite()?,
            "training diverged: step {} overflowed a weight; {ADVICE}",
            self.record.step
        );
        Ok(())
    }

    fn save(&mut self, unfinished_epoch: Option<&Metrics>) -> Result<()> {
        self.record.kept = self.record.best(unfinished_epoch);
        if self.record.best(None).is_some_and(|best| best.step == self.record.step) {
            self.best.clear();
        }
        self.save_checkpoint()?;
        self.saved_step = self.controls.out.is_some().then_some(self.record.step);
        if let Some(folder) = &mut self.folder {
            folder.remove_outdated()?;
            folder.write_metrics(self.record.metric_names(), self.record.history.iter().chain(unfinished_epoch));
        }
        Ok(())
    }

    fn save_checkpoint(&self) -> Result<()> {
        let parts = || self.learner.state().into_iter().chain([("best", self.best.clone())]).collect();
        self.folder.iter().try_for_each(|folder| Checkpoint::save(&folder.path, &self.record, parts()))
    }

    /// A seed for the `index`th shuffle or step, far from those of neighbouring `--seed`s.
    fn seed_for(&self, index: usize) -> u64 {
        self.record.settings.seed.rotate_left(32).wrapping_add(index as u64)
    }
}

fn check_finite(loss: f64, step: usize) -> Result<()> {
    require!(loss.is_finite(), "training diverged: the loss is {loss} at step {step}; {ADVICE}");
    Ok(())
}
