//! The work on the device: a step, an evaluation, and the state that steps change.

use anyhow::{Result, ensure};
use tilegrad::distributed::World;
use tilegrad::nn::{Module, StateDict};
use tilegrad::optim::{Adam, AdamW, LossScaler, Optimizer, Sgd};
use tilegrad::{Device, Gradients, Param, Tensor, eval, no_grad};

use super::settings::{Method, Precision};
use super::{Checkpoint, Settings, Split, Task};

/// How many steps' losses the device keeps until they are read.
pub const LOSS_SLOTS: usize = 256;

pub struct Learner<'a, T> {
    task: &'a T,
    world: &'a World,
    device: &'a Device,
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
    /// The examples of all ranks.
    pub examples: usize,
}

impl<'a, T: Task> Learner<'a, T> {
    pub fn new(task: &'a T, settings: &Settings, device: &'a Device, world: &'a World) -> Result<Self> {
        let Settings { lr, momentum, weight_decay, optimizer, .. } = *settings;
        ensure!(momentum == 0.0 || optimizer == Method::Sgd, "--momentum is for --optimizer sgd");
        let params: Vec<Param> = task.model().parameters().into_iter().filter(Param::is_trainable).collect();
        world.broadcast(&params)?;
        let (decay, all) =
            (weight_decay.unwrap_or(if optimizer == Method::AdamW { 0.01 } else { 0.0 }), params.clone());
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
            task,
            world,
            device,
            params,
        })
    }

    /// This rank's part of `indices`, a batch at a time.
    fn batches_of<'i>(&self, indices: &'i [usize]) -> impl Iterator<Item = &'i [usize]> + use<'i, T> {
        indices[self.world.share(indices.len())].chunks(self.settings.batch.div_ceil(self.world.size()))
    }

    fn weight_of(&self, split: Split, indices: &[usize]) -> f64 {
        indices.iter().map(|&index| self.task.weight(split, index)).sum::<usize>() as f64
    }

    pub fn upload(&self, indices: &[usize], epoch_seed: u64) -> Result<Share> {
        let upload = |batch| {
            let (inputs, targets) = self.task.training_batch(batch, epoch_seed)?;
            Ok((inputs, targets, self.weight_of(Split::Train, batch)))
        };
        let batches = self.batches_of(indices).map(upload).collect::<Result<_>>()?;
        Ok(Share { batches, total_weight: self.weight_of(Split::Train, indices), examples: indices.len() })
    }

    /// Starts a step. A single rank neither waits for it nor reads anything back.
    pub fn step(&mut self, step: usize, rate: f64, share: Share) -> Result<()> {
        let own_weight = share.batches.iter().fold(0.0, |sum, (.., weight)| sum + weight);
        let several = share.batches.len() > 1;
        let (mut gradients, mut mean_loss) = (Gradients::default(), Tensor::zeros([], self.device)?);
        for (inputs, targets, weight) in share.batches {
            let outputs = self.task.logits(&inputs, self.settings.precision.dtype())?;
            let loss = self.task.objective().loss(&outputs, &targets)?.mul(weight / own_weight)?;
            // While a tensor is held, the planner must store it.
            drop(outputs);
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
            Some(scaler) => Ok(scaler.step(&mut *self.optimizer, gradients)?),
            None => Ok(self.optimizer.step(&gradients)?),
        }
    }

    /// The losses of recent steps, over all ranks. Step `n` is at `n % LOSS_SLOTS`.
    pub fn read_losses(&self) -> Result<Vec<f64>> {
        let mut losses: Vec<f64> = self.losses.value().to_vec::<f32>()?.into_iter().map(f64::from).collect();
        self.world.sum(&mut losses)?;
        Ok(losses)
    }

    /// The mean loss and the score on the held-out examples.
    pub fn evaluate(&self) -> Result<[f64; 2]> {
        self.task.model().set_training(false);
        let objective = self.task.objective();
        let indices: Vec<usize> = (0..self.task.examples(Split::HeldOut)).collect();
        let (mut loss, mut tally) = (Tensor::new(0.0, self.device)?, Tensor::new([0, 0], self.device)?);
        for batch in self.batches_of(&indices) {
            let (inputs, targets) = self.task.batch(Split::HeldOut, batch)?;
            let outputs = no_grad(|| self.task.logits(&inputs, self.settings.precision.dtype()))?;
            loss = loss.add(objective.loss(&outputs, &targets)?.mul(self.weight_of(Split::HeldOut, batch)))?;
            tally = tally.add(objective.tally(&outputs, &targets)?)?;
            drop(outputs);
            eval([&loss, &tally])?;
        }
        self.task.model().set_training(true);
        let tally = tally.to_vec::<i32>()?;
        let mut sums = [loss.item::<f32>()?.into(), tally[0].into(), tally[1].into()];
        self.world.sum(&mut sums)?;
        let loss = sums[0] / self.weight_of(Split::HeldOut, &indices);
        Ok([loss, objective.score(loss, [sums[1], sums[2]])])
    }

    pub fn weights_are_finite(&self) -> Result<bool> {
        let each = self.params.iter().map(|param| param.value().is_finite()?.all(..));
        Ok(Tensor::stack(&each.collect::<Result<Vec<_>, _>>()?, 0)?.all(..)?.item()?)
    }

    pub fn state(&self) -> Vec<(&'static str, StateDict)> {
        let (model, optimizer) = (self.task.saved().state_dict(), self.optimizer.state_dict());
        vec![("model", model), ("optimizer", optimizer), ("scaler", self.scaler.state_dict())]
    }

    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.task.saved().load_state_dict(&checkpoint.model())?;
        self.optimizer.load_state_dict(&checkpoint.part("optimizer"))?;
        Ok(self.scaler.load_state_dict(&checkpoint.part("scaler"))?)
    }
}
