//! Planning the memory of any task, by running the trainer's own step on a dry-run device.

use super::learner::{Learner, Step};
use super::memory::{
    Found, RepeatedTrial, Replayed, Reservation, Shortage, StepCounts, TokenCounts, Trial, batch_to_match_uploads,
    search, with_fewer_tokens_per_upload, with_spare_memory,
};
use super::{MemoryOptions, PlanReport, Precision, Settings, StepUsage, Task};
use crate::data::permutation;
use crate::distributed::World;
use crate::nn::{MemoryPlan, Workload};
use crate::{AdapterKind, Counters, Device, Interrupt, Result};

/// What a plan depends on, apart from the task.
#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub device: &'a Device,
    pub settings: &'a Settings,
    /// How many processes share each batch.
    pub ranks: usize,
    pub options: MemoryOptions,
}

/// One rank's steps, on copies of the task's longest example.
struct StepTrial<T: Task> {
    learner: Learner<T>,
    device: Device,
    settings: Settings,
}

impl Planner<'_> {
    /// The fastest plan within `limit` for the task that `build` makes, or else the smallest, with what it lacks.
    pub fn search<T: Task>(
        &self,
        build: impl Fn(&Device, &MemoryPlan) -> Result<T>,
        limit: Option<u64>,
    ) -> Result<PlanReport> {
        let dry = self.device.dry_run_twin()?;
        dry.set_memory_target(limit.unwrap_or(u64::MAX));
        let mut trial = self.trial(build(&dry, &self.options.fastest())?, None, dry)?;
        let options = trial.learner.options;
        let first = trial.learner.plan;
        let mut found = search(&mut trial, &options, first, limit)?;
        while let Some(Shortage::Host { .. }) = self.shortage(&found.usage, limit)
            && let Some(plan) = with_fewer_tokens_per_upload(found.plan, &trial.workload())
        {
            found = Found { plan, usage: trial.run(&plan)? };
        }
        let mut buffer_sizes = None;
        if self.shortage(&found.usage, limit).is_none()
            && let Some(replayed) = with_spare_memory(&mut trial, &options, found.plan, limit)?
        {
            found = replayed.found;
            buffer_sizes = Some(replayed.buffer_sizes);
        }
        let Found { plan, usage } = found;
        let workload = trial.workload();
        let tokens = workload.sequences_in(trial.examples_at_peak(&plan)) * workload.tokens.unwrap_or(1);
        let flops_per_token = usage.flops as f64 / tokens.max(1) as f64;
        let batch = batch_to_match_uploads(&plan, &workload, trial.settings.batch, flops_per_token);
        Ok(PlanReport {
            plan,
            workload,
            batch_to_match_uploads: batch.map(|batch| batch * self.ranks),
            precision: self.settings.precision,
            limit,
            usage,
            shortage: self.shortage(&usage, limit),
            steps: Vec::new(),
            buffer_sizes,
            remedies: Vec::new(),
        })
    }

    /// `fitted`, with the counts of all the micro-batches of a step. The planner's own device must be a dry run.
    pub fn with_whole_step<T: Task>(
        &self,
        fitted: PlanReport,
        build: impl Fn(&Device, &MemoryPlan) -> Result<T>,
    ) -> Result<PlanReport> {
        self.device.set_memory_target(fitted.usage.peak_bytes());
        let mut trial = self.trial(build(self.device, &fitted.plan)?, Some(fitted.plan), self.device.clone())?;
        trial.learner.buffer_sizes = fitted.buffer_sizes.clone();
        let mut usage = trial.measure(trial.examples_in_largest_step(&fitted.plan))?;
        if fitted.buffer_sizes.is_some() {
            usage.pooled_bytes = fitted.usage.peak_bytes().saturating_sub(usage.needed_bytes());
        }
        Ok(PlanReport { usage, ..fitted })
    }

    /// The counts of each of the run's steps on `task`, for one rank. `tokens_in` gives those of a batch. The planner's own
    /// device must be a dry run.
    pub fn walk<T: Task>(
        &self,
        task: T,
        fitted: &PlanReport,
        tokens_in: impl Fn(&T::Batch) -> TokenCounts,
    ) -> Result<Vec<StepCounts>> {
        let examples = task.training_examples();
        let StepTrial { mut learner, settings, .. } = self.trial(task, Some(fitted.plan), self.device.clone())?;
        learner.buffer_sizes = fitted.buffer_sizes.clone();
        let orders = (0..).map(|epoch| permutation(examples, settings.seed_for(epoch)));
        let groups =
            orders.flat_map(|order| Vec::from_iter(order.chunks(settings.examples_per_step()).map(<[_]>::to_vec)));
        let mut steps = Vec::new();
        for (number, indices) in groups.take(settings.last_step(examples)).enumerate() {
            Interrupt::check()?;
            let before = self.device.counters();
            let share = learner.upload(Step::dry(number, &indices))?;
            let tokens = share.batches().map(&tokens_in).sum();
            learner.take_step(Step::dry(number, &indices), Some(share), |_| Ok(()))?;
            steps.push(StepCounts::between(&before, &self.device.counters(), tokens));
        }
        Ok(steps)
    }

    fn trial<T: Task>(&self, task: T, plan: Option<MemoryPlan>, device: Device) -> Result<StepTrial<T>> {
        let settings = Settings { batch: self.settings.batch.div_ceil(self.ranks), ..self.settings.clone() };
        let learner = Learner::new(task, &settings, self.options, plan, &device, &World::alone())?;
        Ok(StepTrial { learner, device, settings })
    }

    fn shortage(&self, usage: &StepUsage, limit: Option<u64>) -> Option<Shortage> {
        if let Some(limit) = limit.filter(|&limit| usage.needed_bytes() > limit) {
            return Some(Shortage::Device { limit });
        }
        let has_vram = self.device.adapter().is_some_and(|adapter| adapter.kind == AdapterKind::Discrete);
        let needed = usage.host_bytes + if has_vram { 0 } else { usage.needed_bytes() };
        let free = Device::available_host_bytes()?;
        (needed > free && !self.device.is_dry_run()).then_some(Shortage::Host { needed, free })
    }
}

impl<T: Task> StepTrial<T> {
    fn measure(&mut self, examples: usize) -> Result<StepUsage> {
        self.device.trim();
        self.measure_from_here(examples)
    }

    /// [`measure`](Self::measure), with the pool as it is.
    fn measure_from_here(&mut self, examples: usize) -> Result<StepUsage> {
        let is_reserving = self.learner.buffer_sizes.is_some();
        self.device.reset_peak_bytes();
        let indices = vec![self.learner.task.longest_example(); examples];
        let mut before = Counters::default();
        // The first step makes the optimiser's state, so the second is the usual one.
        for step in 0..2 {
            before = self.device.counters();
            if is_reserving {
                self.learner.take_step(Step::dry(step, &indices), None, |_| Ok(()))?;
            } else {
                let share = self.learner.upload(Step::dry(step, &indices))?;
                self.learner.step(step, 1.0, share)?;
            }
        }
        let after = self.device.counters();
        // In mixed precision, each weight has a copy in f16.
        let bytes_per_weight = if self.settings.precision == Precision::Mixed { 6 } else { 4 };
        let weights = bytes_per_weight * self.learner.parameters() as u64;
        let state: u64 = self.learner.state().optimizer.values().map(|x| x.len() as u64 * x.dtype().bytes()).sum();
        Ok(StepUsage::between(&before, &after, weights + state))
    }

    /// Where layers are streamed, a whole batch of the longest example would take uploads that no real step does.
    fn examples_in_largest_step(&self, plan: &MemoryPlan) -> usize {
        let workload = self.workload();
        let batch = self.settings.batch;
        let likely = match workload.rows.zip(workload.tokens).filter(|_| plan.stream_layers > 0) {
            Some((lengths, longest)) if lengths.most < workload.sequences_in(batch).saturating_mul(longest) => {
                let row = plan.tokens_at_once(&workload).unwrap_or(longest).max(1);
                ((lengths.most / row).max(1) * (row / workload.sequences_in(longest).max(1))).clamp(1, batch)
            }
            _ => batch,
        };
        likely * (self.settings.examples_per_step() / batch)
    }

    /// The second micro-batch adds to the gradients of the first, and later ones take no more memory.
    fn examples_at_peak(&self, plan: &MemoryPlan) -> usize {
        let workload = self.workload();
        let at_once = match workload.tokens.map(|longest| longest.max(1)) {
            Some(longest) if workload.can_share_uploads && plan.stream_layers > 0 => {
                plan.tokens_per_upload.div_ceil(longest)
            }
            Some(longest) => plan.row_tokens.div_ceil(longest).min(workload.sequences_in(plan.micro_batch)),
            None => plan.micro_batch,
        };
        self.settings.examples_per_step().min((2 * at_once).div_ceil(workload.sequences_in(1)))
    }
}

impl<T: Task> Trial for StepTrial<T> {
    fn workload(&self) -> Workload {
        self.learner.task.workload()
    }

    fn run(&mut self, plan: &MemoryPlan) -> Result<StepUsage> {
        self.learner.set_plan(*plan)?;
        self.measure(self.examples_at_peak(plan))
    }
}

impl<T: Task> RepeatedTrial for StepTrial<T> {
    fn run_lending(&mut self, plan: &MemoryPlan) -> Result<Replayed> {
        self.learner.set_plan(*plan)?;
        self.device.set_memory_target(u64::MAX);
        let _lending = Reservation::new(&self.device, &[]);
        let mut usage = self.measure_from_here(self.examples_at_peak(plan))?;
        // Shorter steps have a few small buffers that this one lacks, and those must not push others out.
        usage.pooled_bytes += usage.working_bytes / 128;
        let buffer_sizes = self.device.backend().buffer_sizes();
        Ok(Replayed { found: Found { plan: *plan, usage }, buffer_sizes })
    }
}
