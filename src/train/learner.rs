//! The work on the device: a step, an evaluation, and the state that steps change.

use super::checkpoint::Checkpoint;
use super::objective::Objective;
use super::{Fit, Method, Precision, Settings, Task};
use crate::data::Examples;
use crate::distributed::World;
use crate::nn::{Module, StateDict};
use crate::optim::{Adam, AdamW, LossScaler, Optimizer, Sgd};
use crate::{Device, Error, Gradients, Param, Result, Tensor, eval, no_grad};

/// How many steps' losses the device keeps until they are read.
pub const LOSS_SLOTS: usize = 256;

pub struct Learner<'a> {
    pub task: Box<dyn Task + 'a>,
    world: World,
    device: Device,
    settings: Settings,
    params: Vec<Param>,
    optimizer: Box<dyn Optimizer>,
    scaler: Option<LossScaler>,
    /// This rank's part of each recent step's loss. Every step writes one slot, so its plan is the same whenever
    /// they are read, and so are its bits.
    losses: Param,
    slots: Tensor,
}

/// This rank's share of a step's examples, on the device.
pub struct Share {
    /// Inputs, targets, and their weight in the loss.
    batches: Vec<(Tensor, Tensor, f64)>,
    /// The weight of all ranks' batches.
    total_weight: f64,
}

impl<'a> Learner<'a> {
    pub fn new(task: Box<dyn Task + 'a>, settings: &Settings, device: &Device, world: &World) -> Result<Self> {
        let Settings { lr, momentum, weight_decay, optimizer, .. } = *settings;
        let params: Vec<Param> = task.model().parameters().into_iter().filter(Param::is_trainable).collect();
        world.broadcast(&params)?;
        let decay = weight_decay.unwrap_or(if optimizer == Method::AdamW { 0.01 } else { 0.0 });
        let all = params.clone();
        Ok(Self {
            optimizer: match optimizer {
                Method::Adam => Box::new(Adam::new(all, lr).weight_decay(decay)),
                Method::AdamW => Box::new(AdamW::new(all, lr).weight_decay(decay)),
                Method::Sgd => Box::new(Sgd::new(all, lr).momentum(momentum).weight_decay(decay)),
            },
            scaler: (settings.precision == Precision::Mixed).then(|| LossScaler::new(device)).transpose()?,
            losses: Param::buffer(&Tensor::from_slice(&[0.0_f32; LOSS_SLOTS], [LOSS_SLOTS], device)?),
            slots: Tensor::arange(0, LOSS_SLOTS as i32, 1, device)?,
            settings: settings.clone(),
            world: world.clone(),
            device: device.clone(),
            task,
            params,
        })
    }

    /// This rank's part of `indices`, a batch at a time.
    fn batches_of(&self, examples: &Examples, indices: &[usize]) -> Vec<Vec<usize>> {
        let rows = self.settings.batch.div_ceil(self.world.size());
        let tokens = self.task.fit().map(|fit| fit.tokens());
        examples.grouped(&indices[self.world.share(indices.len())], rows, tokens.unwrap_or(usize::MAX))
    }

    /// Runs `work`. While memory runs out and the task can do with less, runs it again, and tells `refitted`.
    pub fn with_room<R>(
        &mut self,
        mut refitted: impl FnMut(Fit) -> Result<()>,
        mut work: impl FnMut(&mut Self) -> Result<R>,
    ) -> Result<R> {
        loop {
            let losses = self.losses.value();
            match work(self) {
                // Other ranks would be left waiting in the middle of a sum.
                Err(error @ Error::OutOfMemory { requested, live, .. }) if self.world.size() == 1 => {
                    self.losses.set(&losses)?;
                    self.device.trim();
                    if !self.task.save_memory(requested.max(live / 8))? {
                        return Err(error);
                    }
                    self.task.fit().map_or(Ok(()), &mut refitted)?;
                }
                outcome => return outcome,
            }
        }
    }

    pub fn upload(&self, indices: &[usize], epoch_seed: u64) -> Result<Share> {
        let train = &self.task.data().train;
        let upload = |batch: &Vec<usize>| {
            let (inputs, targets) = train.varied_batch(batch, Some(epoch_seed), &self.device)?;
            Ok((inputs, targets, weight_of(train, batch)))
        };
        let batches = self.batches_of(train, indices).iter().map(upload).collect::<Result<_>>()?;
        Ok(Share { batches, total_weight: weight_of(train, indices) })
    }

    /// Starts a step. A single rank neither waits for it nor reads anything back.
    pub fn step(&mut self, step: usize, rate: f64, share: Share) -> Result<()> {
        let own_weight = share.batches.iter().fold(0.0, |sum, (.., weight)| sum + weight);
        let several = share.batches.len() > 1;
        let mut gradients = Gradients::default();
        let mut mean_loss = Tensor::zeros([], &self.device)?;
        for (inputs, targets, weight) in share.batches {
            let loss = self.task.loss(&inputs, &targets, self.settings.precision.dtype())?.mul(weight / own_weight)?;
            mean_loss = mean_loss.add(loss.detach())?;
            let more = self.scaler.as_ref().map_or_else(|| loss.backward(), |scaler| scaler.backward(&loss))?;
            // Accumulating starts a plan, and a single batch is better planned together with the update.
            if several { gradients.accumulate(more)? } else { gradients = more }
        }
        let own_part = mean_loss.mul(own_weight / share.total_weight)?;
        self.losses.set(&self.slots.eq((step % LOSS_SLOTS) as i32)?.where_cond(own_part, self.losses.value())?)?;
        drop(mean_loss);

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

    /// The losses of recent steps, over all ranks. Step `n` is at `n % LOSS_SLOTS`.
    pub fn read_losses(&self) -> Result<Vec<f64>> {
        let mut losses: Vec<f64> = self.losses.value().to_vec::<f32>()?.into_iter().map(f64::from).collect();
        self.world.sum(&mut losses)?;
        Ok(losses)
    }

    /// The mean loss and the score on the held-out examples, if there are any.
    pub fn evaluate(&self) -> Result<Option<[f64; 2]>> {
        if self.task.data().test.is_empty() {
            return Ok(None);
        }
        self.task.model().set_training(false);
        let objective = Objective::of(self.task.data());
        let held_out = &self.task.data().test;
        let indices: Vec<usize> = (0..held_out.len()).collect();
        let mut loss = Tensor::new(0.0, &self.device)?;
        let mut tally = Tensor::new([0, 0], &self.device)?;
        let outcome = self.batches_of(held_out, &indices).iter().try_for_each(|batch| {
            let (inputs, targets) = held_out.batch(batch, &self.device)?;
            let [own_loss, own_tally] =
                no_grad(|| self.task.measure(&inputs, &targets, self.settings.precision.dtype()))?;
            loss = loss.add(own_loss.mul(weight_of(held_out, batch)))?;
            tally = tally.add(own_tally)?;
            drop(own_loss);
            eval([&loss, &tally])
        });
        self.task.model().set_training(true);
        outcome?;
        let tally = tally.to_vec::<i32>()?;
        let mut sums = [loss.item::<f32>()?.into(), tally[0].into(), tally[1].into()];
        self.world.sum(&mut sums)?;
        let loss = sums[0] / weight_of(held_out, &indices);
        Ok(Some([loss, objective.score(loss, [sums[1], sums[2]])]))
    }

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

    pub fn state(&self) -> Vec<(&'static str, StateDict)> {
        let model = self.task.saved().state_dict();
        let optimizer = self.optimizer.state_dict();
        vec![("model", model), ("optimizer", optimizer), ("scaler", self.scaler.state_dict())]
    }

    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.task.saved().load_state_dict(&checkpoint.part("model"))?;
        self.optimizer.load_state_dict(&checkpoint.part("optimizer"))?;
        self.scaler.load_state_dict(&checkpoint.part("scaler"))
    }
}

fn weight_of(examples: &Examples, indices: &[usize]) -> f64 {
    indices.iter().map(|&index| examples.weight(index)).sum::<usize>() as f64
}
