//! The work on the device: a step, a validation pass, and the state that steps change.

use super::checkpoint::{Checkpoint, TrainingState};
use super::memory::{Reservation, describe};
use super::metric_sums::{Figures, MetricSums};
use super::{
    BatchLimit, BatchRequest, Loss, MemoryOptions, OptimizerKind, Precision, Settings, Split, StepRequest, StepShare,
    Task, TaskInfo,
};
use crate::distributed::World;
use crate::error::require;
use crate::nn::{MemoryPlan, Module, StateDict};
use crate::optim::{Adam, AdamW, LossScaler, Optimizer, Sgd};
use crate::{DType, Device, Error, Gradients, Param, Result, Tensor, eval, no_grad};

/// How many steps' losses the device keeps until they are read.
pub const LOSS_SLOTS: usize = 256;

pub struct Learner<T: Task> {
    pub task: T,
    pub info: TaskInfo,
    pub options: MemoryOptions,
    pub plan: MemoryPlan,
    /// The buffers to reserve after the first step. Before it, the optimiser's state would take some of them for good.
    pub buffer_sizes: Option<Vec<u64>>,
    /// Those of the latest step, for its log.
    pub samples: Vec<serde_json::Value>,
    reservation: Option<Reservation>,
    world: World,
    device: Device,
    settings: Settings,
    params: Vec<Param>,
    optimizer: Box<dyn Optimizer>,
    pub scaler: Option<LossScaler>,
    /// That of the settings, but while something is redone.
    precision: Precision,
    /// This rank's part of each recent step's loss. Every step writes one slot, so its plan is the same whenever
    /// they are read, and so are its bits.
    losses: Param,
    /// The same for each training metric.
    metrics: Vec<Param>,
    slots: Tensor,
}

/// All that decides a step.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    /// From 0.
    pub number: usize,
    /// Its examples, on all ranks.
    pub indices: &'a [usize],
    pub rate: f64,
    /// For the device's random draws.
    pub seed: u64,
    /// For augmenting examples.
    pub epoch_seed: u64,
}

impl<'a> Step<'a> {
    /// For a dry run, in which the rate and the seeds change nothing.
    pub fn dry(number: usize, indices: &'a [usize]) -> Self {
        Self { number, indices, rate: 1.0, seed: 0, epoch_seed: 0 }
    }
}

/// This rank's share of a step's examples, on the device.
pub struct Share<B> {
    batches: Vec<WeightedBatch<B>>,
    step: StepShare,
}

impl<B> Share<B> {
    pub fn batches(&self) -> impl Iterator<Item = &B> {
        self.batches.iter().map(|weighted| &weighted.batch)
    }
}

struct WeightedBatch<B> {
    batch: B,
    weight: f64,
}

/// The means of a step or of the validation set, over all ranks.
pub struct Means {
    pub loss: f64,
    /// In the order of the task's metrics for that set.
    pub metrics: Vec<f64>,
}

impl<T: Task> Learner<T> {
    /// Without a `plan`, it starts with the fastest.
    pub fn new(
        mut task: T,
        settings: &Settings,
        options: MemoryOptions,
        plan: Option<MemoryPlan>,
        device: &Device,
        world: &World,
    ) -> Result<Self> {
        let options = if device.adapter().is_none() { options.on_the_cpu() } else { options };
        let plan = match plan {
            Some(plan) => plan,
            None => options.fastest_for(&task.workload(), settings.batch.div_ceil(world.size()))?,
        };
        task.set_memory_plan(&plan)?;
        task.set_precision(settings.precision)?;
        task.model().set_training(true);
        let params: Vec<Param> = task.model().parameters().into_iter().filter(Param::is_trainable).collect();
        require!(!params.is_empty(), "the model has nothing to train: it has no parameter that is not frozen");
        world.broadcast(&params)?;
        let info = task.info();
        let new_slots = || Ok(Param::buffer(&Tensor::from_slice(&[0.0_f32; LOSS_SLOTS], [LOSS_SLOTS], device)?));
        Ok(Self {
            optimizer: new_optimizer(params.clone(), settings),
            scaler: (settings.precision == Precision::Mixed).then(|| LossScaler::new(device)?.halting()).transpose()?,
            precision: settings.precision,
            losses: new_slots()?,
            metrics: info.training_metrics().map(|_| new_slots()).collect::<Result<_>>()?,
            slots: Tensor::arange(0, LOSS_SLOTS as i32, 1, device)?,
            buffer_sizes: None,
            samples: Vec::new(),
            reservation: None,
            settings: settings.clone(),
            world: world.clone(),
            device: device.clone(),
            task,
            info,
            options,
            plan,
            params,
        })
    }

    pub fn set_plan(&mut self, plan: MemoryPlan) -> Result<()> {
        self.plan = plan;
        self.task.set_memory_plan(&plan)
    }

    pub fn set_precision(&mut self, precision: Precision) -> Result<()> {
        self.precision = precision;
        self.task.set_precision(precision)
    }

    /// Runs `work`. While memory runs out and there is a smaller plan, tells `replanned` and runs it again.
    pub fn retrying_with_less_memory<R>(
        &mut self,
        mut replanned: impl FnMut(&str) -> Result<()>,
        mut work: impl FnMut(&mut Self) -> Result<R>,
    ) -> Result<R> {
        loop {
            let slots_before: Vec<Tensor> = self.all_slots().map(Param::value).collect();
            let was_lending = self.device.backend().is_lending();
            match work(self) {
                // Other ranks would be left waiting in the middle of a sum.
                Err(error @ Error::OutOfMemory { requested, live, .. }) if self.world.size() == 1 => {
                    for (slots, before) in self.all_slots().zip(&slots_before) {
                        slots.set(before)?;
                    }
                    self.device.trim();
                    // The plan may fit after all, now that the pool lends no larger buffers.
                    if was_lending {
                        continue;
                    }
                    let workload = self.task.workload();
                    let smaller = self.options.next_smaller(self.plan, &workload, requested.max(live / 8));
                    self.buffer_sizes = None;
                    self.set_plan(smaller.ok_or(error)?)?;
                    replanned(&describe(&self.plan, &workload))?;
                }
                outcome => return outcome,
            }
        }
    }

    fn all_slots(&self) -> impl Iterator<Item = &Param> {
        [&self.losses].into_iter().chain(&self.metrics)
    }

    fn begin_step(&mut self, split: Split, indices: &[usize], number: usize) -> Result<StepShare> {
        let seed = self.settings.seed_for(number);
        self.task.begin_step(&StepRequest { split, indices, number, seed, world: &self.world })
    }

    fn micro_batches(&self, split: Split, indices: &[usize]) -> Vec<Vec<usize>> {
        let examples = self.settings.batch.div_ceil(self.world.size());
        let limit = BatchLimit { examples, longest_examples: self.plan.micro_batch };
        self.task.micro_batches(split, indices, limit)
    }

    fn upload_batch(&self, split: Split, indices: &[usize], seed: Option<u64>) -> Result<WeightedBatch<T::Batch>> {
        let request = BatchRequest { split, indices, seed, dtype: self.precision.dtype(), device: &self.device };
        let weight: f64 = indices.iter().map(|&index| self.task.weight(split, index)).sum();
        require!(
            weight > 0.0 && weight.is_finite(),
            "a batch's weight must be above 0, and that of {indices:?} is {weight}"
        );
        Ok(WeightedBatch { batch: self.task.batch(&request)?, weight })
    }

    pub fn upload(&mut self, Step { number, indices, epoch_seed, .. }: Step) -> Result<Share<T::Batch>> {
        let step = self.begin_step(Split::Training, indices, number)?;
        let mut batches = Vec::new();
        for micro_batch in self.micro_batches(Split::Training, &step.indices) {
            batches.push(self.upload_batch(Split::Training, &micro_batch, Some(epoch_seed))?);
        }
        Ok(Share { batches, step })
    }

    /// [Starts](Self::step) a step, with less memory if need be. Its examples may have been uploaded already.
    pub fn take_step(
        &mut self,
        step: Step,
        mut prefetched: Option<Share<T::Batch>>,
        replanned: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        // The CPU pays only for the pages that it touches, and would pay twice for the first step's.
        if self.device.adapter().is_none() && !self.device.is_dry_run() {
            self.reserve();
        }
        self.retrying_with_less_memory(replanned, |learner| {
            let share = prefetched.take().map_or_else(|| learner.upload(step), Ok)?;
            learner.device.set_seed(step.seed);
            learner.step(step.number, step.rate, share)
        })?;
        self.reserve();
        Ok(())
    }

    fn reserve(&mut self) {
        if let Some(sizes) = self.buffer_sizes.take() {
            self.reservation = Reservation::new(&self.device, &sizes);
        }
    }

    /// Starts a step. A single rank neither waits for it nor reads anything back.
    pub fn step(&mut self, step: usize, rate: f64, share: Share<T::Batch>) -> Result<()> {
        let StepShare { idle_weight, total_weight, figures, samples, .. } = share.step;
        self.samples = samples;
        let own_weight = share.batches.iter().fold(idle_weight, |sum, batch| sum + batch.weight);
        let accumulates = share.batches.len() > 1;
        let mut gradients = Gradients::default();
        let mut mean_loss = Tensor::zeros([], &self.device)?;
        if share.batches.is_empty() && own_weight > 0.0 {
            // The optimiser still takes its step, as it would if the zeros had been computed.
            for param in &self.params {
                gradients.insert(param, &param.value().detach().zeros_like())?;
            }
        }
        let figures = self.own_sums(figures, total_weight);
        let mut metric_sums = MetricSums::new(self.info.training_metrics(), figures, &self.device)?;
        for WeightedBatch { batch, weight } in share.batches {
            let Loss { mean, values } = self.task.loss(&batch)?;
            check_is_scalar(&mean)?;
            let loss = mean.mul(weight / own_weight)?;
            drop(mean);
            mean_loss = mean_loss.add(loss.detach())?;
            metric_sums.add(values, weight, &self.info)?;
            let backward = |earlier| match &self.scaler {
                Some(scaler) => scaler.backward_onto(&loss, earlier),
                None => loss.backward_onto(earlier),
            };
            // Accumulating starts a plan, and a single batch is better planned together with the update.
            if accumulates {
                gradients.accumulate_in_backward(backward)?;
            } else {
                gradients = backward(Default::default())?;
            }
            // Otherwise the metrics would keep this batch's activations until they are read.
            if !self.metrics.is_empty() {
                eval(&metric_sums.sums)?;
            }
        }
        self.write_slot(&self.losses, step, mean_loss.mul(own_weight / total_weight)?)?;
        if self.scaler.is_some() {
            // A label's logit can overflow and leave the gradients finite. Through them, every rank learns of it.
            gradients.multiply(mean_loss.is_finite()?.where_cond(1.0, f64::INFINITY)?)?;
        }
        drop(mean_loss);
        for (slots, sum) in self.metrics.iter().zip(metric_sums.sums) {
            self.write_slot(slots, step, sum.div(total_weight)?)?;
            slots.value().eval()?;
        }

        self.world.average(&self.params, &mut gradients, own_weight)?;
        if self.settings.clip > 0.0 {
            gradients.clip_norm(self.settings.clip)?;
        }
        self.optimizer.set_learning_rate(rate);
        match &self.scaler {
            Some(scaler) => scaler.step(&mut *self.optimizer, gradients),
            None => self.optimizer.step(&gradients),
        }
    }

    /// The `figures` of a whole step, as this rank's part of their weighted sums.
    fn own_sums(&self, figures: Figures, total_weight: f64) -> Figures {
        figures.into_iter().map(|(name, mean)| (name, mean * total_weight / self.world.size() as f64)).collect()
    }

    fn write_slot(&self, slots: &Param, step: usize, value: Tensor) -> Result<()> {
        slots.set(&self.slots.eq((step % LOSS_SLOTS) as i32)?.where_cond(value, slots.value())?)
    }

    /// The means of some recent `steps`, of which there are no more than [`LOSS_SLOTS`].
    pub fn read_steps(&self, steps: std::ops::Range<usize>) -> Result<Vec<Means>> {
        let read = |slots: &Param| {
            let mut values: Vec<f64> = slots.value().to_vec::<f32>()?.into_iter().map(f64::from).collect();
            self.world.sum(&mut values)?;
            Ok(values)
        };
        let losses = read(&self.losses)?;
        let metrics = self.metrics.iter().map(read).collect::<Result<Vec<_>>>()?;
        let means_in =
            |slot: usize| Means { loss: losses[slot], metrics: metrics.iter().map(|all| all[slot]).collect() };
        Ok(steps.map(|step| means_in(step % LOSS_SLOTS)).collect())
    }

    /// The means of the validation set after so many `steps`, if there is one.
    pub fn validate(&mut self, steps: usize) -> Result<Option<Means>> {
        let indices: Vec<usize> = (0..self.task.validation_examples()).collect();
        if indices.is_empty() {
            return Ok(None);
        }
        self.task.model().set_training(false);
        let sums = no_grad(|| {
            let share = self.begin_step(Split::Validation, &indices, steps)?;
            self.validation_sums(&share).map(|sums| (sums, share.total_weight))
        });
        self.task.model().set_training(true);
        let (mut sums, weight) = sums?;
        self.world.sum(&mut sums)?;
        let mut means: Vec<f64> = sums.iter().map(|sum| sum / weight).collect();
        Ok(Some(Means { loss: means.remove(0), metrics: means }))
    }

    /// This rank's weighted sums: of the loss, and then of each metric.
    fn validation_sums(&self, share: &StepShare) -> Result<Vec<f64>> {
        let mut loss_sum = Tensor::new(0.0, &self.device)?;
        let figures = self.own_sums(share.figures.clone(), share.total_weight);
        let mut metric_sums = MetricSums::new(self.info.validation_metrics(), figures, &self.device)?;
        for micro_batch in self.micro_batches(Split::Validation, &share.indices) {
            let WeightedBatch { batch, weight } = self.upload_batch(Split::Validation, &micro_batch, None)?;
            let Loss { mean, values } = self.task.validate(&batch)?;
            check_is_scalar(&mean)?;
            loss_sum = loss_sum.add(mean.mul(weight))?;
            drop(mean);
            metric_sums.add(values, weight, &self.info)?;
            eval([&loss_sum].into_iter().chain(&metric_sums.sums))?;
        }
        let read = |sum: &Tensor| match sum.dtype() {
            DType::I32 => sum.item::<i32>().map(f64::from),
            _ => sum.item::<f32>().map(f64::from),
        };
        [&loss_sum].into_iter().chain(&metric_sums.sums).map(read).collect()
    }

    /// How many numbers are trained.
    pub fn parameters(&self) -> usize {
        self.params.iter().map(|param| param.shape().iter().product::<usize>()).sum()
    }

    pub fn weights_are_finite(&self) -> Result<bool> {
        let each = self.params.iter().map(|param| param.value().is_finite()?.all(..));
        Tensor::stack(&each.collect::<Result<Vec<_>>>()?, 0)?.all(..)?.item()
    }

    pub fn weights_on_the_host(&self) -> Result<StateDict> {
        let host = Device::cpu();
        self.task.saved().state_dict().into_iter().map(|(name, value)| Ok((name, value.to_device(&host)?))).collect()
    }

    pub fn state(&self) -> TrainingState {
        TrainingState {
            model: self.task.saved().state_dict(),
            optimizer: self.optimizer.state_dict(),
            scaler: self.scaler.state_dict(),
        }
    }

    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let TrainingState { model, optimizer, scaler } = &checkpoint.state;
        self.task.saved().load_state_dict(model)?;
        self.optimizer.load_state_dict(optimizer)?;
        // The run may have been in the other precision.
        if scaler.is_empty() || self.scaler.is_none() { Ok(()) } else { self.scaler.load_state_dict(scaler) }
    }
}

fn new_optimizer(params: Vec<Param>, settings: &Settings) -> Box<dyn Optimizer> {
    let Settings { lr, momentum, weight_decay, optimizer, .. } = *settings;
    let decay = weight_decay.unwrap_or(if optimizer == OptimizerKind::AdamW { 0.01 } else { 0.0 });
    match optimizer {
        OptimizerKind::Adam => Box::new(Adam::new(params, lr).weight_decay(decay)),
        OptimizerKind::AdamW => Box::new(AdamW::new(params, lr).weight_decay(decay)),
        OptimizerKind::Sgd => Box::new(Sgd::new(params, lr).momentum(momentum).weight_decay(decay)),
    }
}

fn check_is_scalar(loss: &Tensor) -> Result<()> {
    require!(loss.rank() == 0, "a task's loss must be a scalar, the mean over its batch, and not {loss:?}");
    Ok(())
}
