//! Epochs: which examples each step gets, and when to read, report, save and stop.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tilegrad::Device;
use tilegrad::data::permutation;
use tilegrad::distributed::World;
use tilegrad::optim::Schedule;

use super::checkpoint::{Checkpoint, Metrics, Record};
use super::folder::Folder;
use super::learner::{LOSS_SLOTS, Learner};
use super::report::{Cost, Report};
use super::settings::Decay;
use super::{Settings, Split, Task, TrainingArgs, signals};

/// How often the losses are read for the bar. A read waits for the device to catch up.
pub const READ_INTERVAL: Duration = Duration::from_millis(250);

const ADVICE: &str = "try a lower --lr, or --clip";

pub struct Trainer<'a, T> {
    task: &'a T,
    args: &'a TrainingArgs,
    device: &'a Device,
    world: &'a World,
    /// Only rank 0 has it.
    folder: Option<&'a Folder>,
    learner: Learner<'a, T>,
    report: Report,
    record: Record,
    saved_step: Option<usize>,
    examples: usize,
    steps_per_epoch: usize,
    last_step: usize,
}

impl<'a, T: Task> Trainer<'a, T> {
    pub fn new(
        task: &'a T,
        settings: Settings,
        args: &'a TrainingArgs,
        device: &'a Device,
        world: &'a World,
        folder: Option<&'a Folder>,
    ) -> Result<Self> {
        let examples = task.examples(Split::Train);
        Ok(Self {
            learner: Learner::new(task, &settings, device, world)?,
            report: Report::new(task, args.json, device, world),
            steps_per_epoch: settings.steps_per_epoch(examples),
            last_step: settings.last_step(examples),
            record: Record {
                identity: task.identity(),
                recipe: task.recipe()?,
                settings,
                step: 0,
                loss_sum: 0.0,
                history: Vec::new(),
                curve: Default::default(),
            },
            saved_step: None,
            task,
            args,
            device,
            world,
            folder,
            examples,
        })
    }

    pub fn restore(&mut self, checkpoint: Checkpoint) -> Result<()> {
        let (was, now) = (&checkpoint.record.identity, &self.record.identity);
        ensure!(was.keys().eq(now.keys()), "it is a run of another subcommand");
        let changed = was.iter().filter(|&(key, value)| now[key] != *value);
        let changes: Vec<_> = changed.map(|(key, value)| format!("{key}: {value}, and now {}", now[key])).collect();
        ensure!(changes.is_empty(), "give the run's own --data and --model. It had\n  {}", changes.join("\n  "));
        self.learner.restore(&checkpoint)?;
        self.saved_step = Some(checkpoint.record.step);
        self.record =
            Record { settings: self.record.settings.clone(), recipe: self.record.recipe.take(), ..checkpoint.record };
        Ok(())
    }

    /// The step of this run's checkpoint, if it has one.
    pub fn saved_step(&self) -> Option<usize> {
        self.saved_step
    }

    /// Trains to the last step, or gives false once Ctrl-C has stopped it.
    pub fn train(&mut self) -> Result<bool> {
        self.check_ranks_agree()?;
        if self.args.out.is_some() || self.world.size() > 1 {
            signals::catch();
        }
        self.report.begin(self.task, &self.record)?;
        let mut last = None;
        while self.record.step < self.last_step {
            last = self.epoch()?;
            let mut votes = [f64::from(signals::asked_to_stop())];
            self.world.sum(&mut votes)?;
            if votes[0] > 0.0 && self.record.step < self.last_step {
                let saved = if self.args.out.is_some() { " and saved; --resume goes on from there" } else { "" };
                self.report.note(&format!("stopped at step {}{saved}", self.record.step));
                return Ok(false);
            }
        }
        if let Some(folder) = self.folder {
            self.task.export(&folder.path)?;
            // The last run may have been killed between its checkpoint and its table.
            if last.is_none() && self.record.step.is_multiple_of(self.steps_per_epoch) {
                folder.write_metrics(self.metric_names(), &self.record.history)?;
            }
        }
        match last {
            Some(metrics) => self.report.end(&self.record, &metrics)?,
            None => self.report.note(&format!(
                "the run is already at step {}, after {} epochs; give a higher --epochs or --steps to go on",
                self.record.step,
                self.record.history.len()
            )),
        }
        Ok(true)
    }

    /// Ranks with other flags, data or checkpoints would hang or train nonsense.
    fn check_ranks_agree(&self) -> Result<()> {
        let mut checksum = flate2::Crc::new();
        checksum.update(&serde_json::to_vec(&(&self.record, self.args.save_every))?);
        let mut sum = [f64::from(checksum.sum())];
        self.world.sum(&mut sum)?;
        let agree = sum[0] == f64::from(checksum.sum()) * self.world.size() as f64;
        ensure!(
            agree,
            "the ranks differ in their settings, data or checkpoint; give them all the same files and flags"
        );
        Ok(())
    }

    /// Runs to the end of this epoch or of the run, then evaluates and saves. There are no metrics after Ctrl-C.
    fn epoch(&mut self) -> Result<Option<Metrics>> {
        let (start, first_step, traffic) = (Instant::now(), self.record.step, self.world.traffic());
        let (epoch, epochs) = (first_step / self.steps_per_epoch, self.last_step.div_ceil(self.steps_per_epoch));
        let epoch_start = epoch * self.steps_per_epoch;
        let steps = self.steps_per_epoch.min(self.last_step - epoch_start);
        self.report.begin_epoch(epoch + 1, epochs, first_step - epoch_start, steps)?;
        let seed = self.seed_for(epoch);
        let order = permutation(self.examples, seed);
        let groups: Vec<&[usize]> = order.chunks(self.record.settings.examples_per_step()).take(steps).collect();
        let Some(examples_per_second) = self.steps(&groups[first_step - epoch_start..], seed)? else { return Ok(None) };

        let [held_out_loss, score] = self.learner.evaluate()?;
        let step = self.record.step;
        check_finite(held_out_loss, step)?;
        let loss = self.record.loss_sum / groups.iter().map(|group| group.len()).sum::<usize>() as f64;
        let metrics = Metrics { epoch: epoch + 1, step, loss, held_out_loss, score };
        // An epoch that --steps cut short is not history: a longer run will finish it.
        let whole = steps == self.steps_per_epoch;
        if whole {
            self.record.history.push(metrics);
            self.record.loss_sum = 0.0;
        }
        let traffic = [traffic, self.world.traffic()];
        let cost = Cost { time: start.elapsed(), steps: step - first_step, examples_per_second, traffic };
        self.save((!whole).then_some(&metrics))?;
        self.report.end_epoch(&metrics, epochs, &cost)?;
        Ok(Some(metrics))
    }

    /// Takes a step for each group of examples, and gives the examples a second unless Ctrl-C stops it.
    fn steps(&mut self, groups: &[&[usize]], epoch_seed: u64) -> Result<Option<f64>> {
        let Settings { lr, schedule, warmup, .. } = self.record.settings;
        let floor = if schedule == Decay::Cosine { lr / 10.0 } else { lr };
        let schedule = Schedule::cosine(lr, floor, self.last_step).warm_up(warmup);
        let (start, mut last_read) = (Instant::now(), Instant::now());
        // The size of each step whose loss is still on the device.
        let (mut unread, mut examples) = (Vec::new(), 0);
        let mut groups = groups.iter();
        let mut next = groups.next().map(|group| self.learner.upload(group, epoch_seed)).transpose()?;
        while let Some(share) = next {
            let step = self.record.step;
            unread.push(share.examples);
            examples += share.examples;
            self.device.set_seed(self.seed_for(step * self.world.size() + self.world.rank() + 1));
            self.learner.step(step, schedule.rate(step), share)?;
            self.record.step += 1;
            // While the device works.
            next = groups.next().map(|group| self.learner.upload(group, epoch_seed)).transpose()?;

            // What depends on the clock or on a signal is put to a vote, so that all ranks act at the same step.
            let mut votes = [signals::asked_to_stop(), last_read.elapsed() >= READ_INTERVAL].map(f64::from);
            self.world.sum(&mut votes)?;
            // After the last step, the epoch is evaluated and saved before anything stops.
            let stop = next.is_some() && votes[0] > 0.0;
            let save =
                next.is_some() && self.args.save_every.is_some_and(|every| self.record.step.is_multiple_of(every));
            if stop || save || votes[1] > 0.0 || next.is_none() || unread.len() == LOSS_SLOTS {
                let loss = self.collect_losses(&unread)?;
                self.report.advance(unread.len(), loss, examples as f64 / start.elapsed().as_secs_f64());
                (unread, last_read) = (Vec::new(), Instant::now());
            }
            if stop || save {
                // No loss has seen the last update yet, and a good checkpoint is about to be replaced.
                let step = self.record.step;
                ensure!(
                    self.learner.weights_are_finite()?,
                    "training diverged: step {step} overflowed a weight; {ADVICE}"
                );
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
        let (losses, mut sum) = (self.learner.read_losses()?, 0.0);
        for (step, &size) in (self.record.step - step_sizes.len()..).zip(step_sizes) {
            let loss = losses[step % LOSS_SLOTS];
            check_finite(loss, step + 1)?;
            self.record.loss_sum += loss * size as f64;
            self.record.curve.push(loss);
            sum += loss;
        }
        Ok(sum / step_sizes.len() as f64)
    }

    fn save(&mut self, unfinished_epoch: Option<&Metrics>) -> Result<()> {
        if let Some(folder) = self.folder {
            Checkpoint::save(&folder.path, &self.record, self.learner.state())?;
            if self.args.overwrite && self.saved_step.is_none() {
                folder.remove_exports(self.task.source())?;
            }
            folder.write_metrics(self.metric_names(), self.record.history.iter().chain(unfinished_epoch))?;
        }
        self.saved_step = self.args.out.is_some().then_some(self.record.step);
        Ok(())
    }

    fn metric_names(&self) -> [&'static str; 2] {
        [T::HELD_OUT, self.task.objective().score_name()]
    }

    /// A seed for the `index`th shuffle or step, far from those of neighbouring `--seed`s.
    fn seed_for(&self, index: usize) -> u64 {
        self.record.settings.seed.rotate_left(32).wrapping_add(index as u64)
    }
}

fn check_finite(loss: f64, step: usize) -> Result<()> {
    ensure!(loss.is_finite(), "training diverged: the loss is {loss} at step {step}; {ADVICE}");
    Ok(())
}
