//! What the optimisers share: their parameters and state, and the step over them all.

use rustc_hash::FxHashSet;

use super::{composed, grouped};
use crate::error::ensure;
use crate::nn::StateDict;
use crate::nn::state::conform;
use crate::tensor::call::named;
use crate::tensor::fast::update::{self, Method, ParamState, SharedTerms, Update};
use crate::{DType, Device, Gradients, Param, Result, Tensor};

/// Parameters with settings of their own.
///
/// ```
/// # use tilegrad::{Device, nn::{Linear, Module}, optim::{AdamW, ParamGroup}};
/// # let model = Linear::new(2, 2, &Device::cpu())?;
/// let vectors = model.parameters().into_iter().filter(|param| param.shape().len() < 2);
/// let optimizer = AdamW::new(model.parameters(), 1e-3).group(ParamGroup::new(vectors).weight_decay(0.0));
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ParamGroup {
    params: Vec<Param>,
    settings: Settings,
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    rate_scale: f64,
    weight_decay: Option<f64>,
}

impl ParamGroup {
    /// A group that has the optimiser's settings so far.
    pub fn new(params: impl IntoIterator<Item = Param>) -> Self {
        Self { params: params.into_iter().collect(), settings: Settings { rate_scale: 1.0, weight_decay: None } }
    }

    /// Multiplies the optimiser's learning rate, so that one schedule drives every group.
    pub fn learning_rate_scale(mut self, scale: f64) -> Self {
        self.settings.rate_scale = scale;
        self
    }

    /// Replaces the optimiser's weight decay.
    pub fn weight_decay(mut self, decay: f64) -> Self {
        self.settings.weight_decay = Some(decay);
        self
    }
}

#[derive(Debug)]
struct Entry {
    param: Param,
    settings: Settings,
    /// Empty before the first step.
    moments: Vec<Param>,
    steps: i32,
    /// How many steps a loss scaler has skipped, as a scalar on the device. Entries with the same history share one.
    skipped: Option<Tensor>,
}

impl Entry {
    fn constant(&self, value: f64, dtype: DType, shape: &[usize]) -> Tensor {
        Tensor::constant(value, dtype, shape, self.param.value().device())
    }

    fn moments(&self, count: usize) -> Vec<Param> {
        let zeros = || Param::buffer(&self.constant(0.0, DType::F32, self.param.shape()));
        (0..count).map(|index| self.moments.get(index).cloned().unwrap_or_else(zeros)).collect()
    }

    /// A key that is equal for entries that have taken and skipped the same steps.
    fn history(&self) -> (i32, Option<u64>) {
        (self.steps, self.skipped.as_ref().map(|count| count.view().node.id))
    }

    fn skipped_after(&self, overflowed: Option<&Tensor>) -> Result<Option<Tensor>> {
        match (&self.skipped, overflowed) {
            (Some(before), Some(now)) => before.add(now).map(Some),
            (None, Some(now)) => now.cast(DType::I32).map(Some),
            (before, None) => Ok(before.clone()),
        }
    }

    /// The number of steps that were not skipped, as a scalar.
    fn steps_taken(&self) -> Tensor {
        let steps = self.constant(self.steps.into(), DType::I32, &[]);
        let Some(skipped) = &self.skipped else { return steps };
        steps.sub(skipped).expect("both are i32 scalars on one device, with no work pending")
    }
}

/// An entry that has a gradient, and what its step reads.
struct PendingUpdate {
    index: usize,
    moments: Vec<Param>,
    update: Update,
}

impl PendingUpdate {
    /// A key that is equal for updates that can share a kernel.
    fn kind(&self) -> UpdateKind {
        let ParamState { value, copy, .. } = &self.update.state;
        UpdateKind {
            device: value.device().clone(),
            dtype: value.dtype(),
            has_f16_copy: copy.is_some(),
            uses_fused_kernel: update::serves(value).is_some(),
        }
    }
}

#[derive(PartialEq)]
struct UpdateKind {
    device: Device,
    dtype: DType,
    has_f16_copy: bool,
    uses_fused_kernel: bool,
}

/// What an entry becomes if the step succeeds.
struct Stepped {
    index: usize,
    moments: Vec<Param>,
    state: ParamState,
    skipped: Option<Tensor>,
}

#[derive(Debug)]
pub struct Stepper {
    entries: Vec<Entry>,
    pub rate: f64,
    pub weight_decay: f64,
}

impl Stepper {
    pub fn new(params: impl IntoIterator<Item = Param>, rate: f64, weight_decay: f64) -> Self {
        let mut stepper = Self { entries: Vec::new(), rate, weight_decay };
        stepper.add(ParamGroup::new(params));
        stepper
    }

    pub fn add(&mut self, ParamGroup { params, settings }: ParamGroup) {
        let mut waiting: FxHashSet<u64> = params.iter().map(Param::id).collect();
        for entry in self.entries.iter_mut().filter(|entry| waiting.remove(&entry.param.id())) {
            entry.settings = settings;
        }
        let new = params.into_iter().filter(|param| waiting.remove(&param.id()));
        self.entries.extend(new.map(|param| Entry { param, settings, moments: Vec::new(), steps: 0, skipped: None }));
    }

    /// Steps each parameter that has a gradient. An error in any of them changes none.
    pub fn step(&mut self, gradients: &Gradients, method: Method, moments: usize) -> Result<()> {
        let stepped = self.plan(gradients, method, moments)?;
        let mut transaction = gradients.transaction.lock();
        let mut results = Vec::new();
        for Stepped { index, moments, state, skipped } in &stepped {
            let param = &self.entries[*index].param;
            transaction.set(param, &state.value);
            if let Some(copy) = &state.copy {
                param.set_f16_copy(copy.clone());
            }
            for (moment, value) in moments.iter().zip(&state.moments) {
                transaction.set(moment, value);
            }
            results.extend([&state.value].into_iter().chain(skipped));
        }
        transaction.commit(gradients.overflowed(), results)?;
        for Stepped { index, moments, skipped, .. } in stepped {
            let entry = &mut self.entries[index];
            entry.moments = moments;
            entry.steps = entry.steps.saturating_add(1);
            entry.skipped = skipped;
        }
        Ok(())
    }

    /// Records the work of a step, and changes nothing.
    fn plan(&self, gradients: &Gradients, method: Method, moments: usize) -> Result<Vec<Stepped>> {
        let overflowed = gradients.overflowed();
        let (raw, factor) = gradients.raw_and_factor();
        let mut pending = Vec::new();
        for (index, entry) in self.entries.iter().enumerate().filter(|(_, entry)| entry.param.is_trainable()) {
            let Some(gradient) = raw.get(&entry.param.id()).cloned() else { continue };
            let (rate, weight_decay) = self.settings_of(entry)?;
            let moments = entry.moments(moments);
            let value = entry.param.value().detach();
            let copy = entry.param.f16_copy();
            let state = ParamState { value, moments: moments.iter().map(Param::value).collect(), copy };
            pending.push(PendingUpdate { index, moments, update: Update { state, gradient, rate, weight_decay } });
        }
        ensure!(!pending.is_empty(), "the loss depends on none of this optimiser's {} parameters", self.entries.len());

        let mut stepped = Vec::new();
        for peers in grouped(pending, |pending| self.entries[pending.index].history()) {
            let first = &self.entries[peers[0].index];
            let steps = first.steps.saturating_add(1);
            let skipped = first.skipped_after(overflowed)?;
            let shared = SharedTerms { factor: factor.as_ref(), overflowed, steps, skipped: skipped.as_ref() };
            for alike in grouped(peers, PendingUpdate::kind) {
                let updates: Vec<Update> = alike.iter().map(|pending| pending.update.clone()).collect();
                let states = match update::apply(method, shared, &updates)? {
                    Some(states) => states,
                    None => composed::apply(method, shared, &updates)?,
                };
                for (PendingUpdate { index, moments, .. }, state) in alike.into_iter().zip(states) {
                    stepped.push(Stepped { index, moments, state, skipped: skipped.clone() });
                }
            }
        }
        Ok(stepped)
    }

    /// An entry's learning rate and weight decay.
    fn settings_of(&self, entry: &Entry) -> Result<(f64, f64)> {
        let rate = self.rate * entry.settings.rate_scale;
        let decay = entry.settings.weight_decay.unwrap_or(self.weight_decay);
        ensure!((0.0..f64::INFINITY).contains(&rate), "the learning rate must be 0 or more, not {rate}");
        ensure!((0.0..f64::INFINITY).contains(&decay), "the weight decay must be 0 or more, not {decay}");
        Ok((rate, decay))
    }

    pub fn state_dict(&self, moments: &[&str]) -> StateDict {
        let mut state = StateDict::new();
        for (index, entry) in self.entries.iter().enumerate() {
            let values = entry.moments(moments.len()).into_iter().map(|moment| moment.value());
            state.extend(moments.iter().map(|name| format!("{index}.{name}")).zip(values));
            state.insert(format!("{index}.step"), entry.steps_taken());
        }
        state
    }

    #[track_caller]
    pub fn load_state_dict(&mut self, moments: &[&str], given: &StateDict) -> Result<()> {
        named("load_state_dict", &[], || {
            let state = conform(given, &self.state_dict(moments), "optimiser")?;
            let count = |name: &str| {
                let count = given[name].cast(DType::I32)?.item::<i32>()?;
                ensure!(count >= 0, "{name} is {count}, which is not a count");
                Ok(count)
            };
            let steps =
                (0..self.entries.len()).map(|index| count(&format!("{index}.step"))).collect::<Result<Vec<_>>>()?;
            for (index, entry) in self.entries.iter_mut().enumerate() {
                entry.moments = moments.iter().map(|name| Param::buffer(&state[&format!("{index}.{name}")])).collect();
                entry.steps = steps[index];
                entry.skipped = None;
            }
            Ok(())
        })
    }
}

/// Completes an optimiser that has a `stepper`, and a `rule` with `moments` and `step` methods.
macro_rules! optimizer {
    ($name:ident) => {
        impl $name {
            /// Sets the weight decay.
            pub fn weight_decay(mut self, decay: f64) -> Self {
                self.stepper.weight_decay = decay;
                self
            }

            /// Adds a group's parameters. Any that are here already take the group's settings.
            pub fn group(mut self, group: $crate::optim::ParamGroup) -> Self {
                self.stepper.add(group);
                self
            }
        }

        impl $crate::optim::Optimizer for $name {
            #[track_caller]
            fn step(&mut self, gradients: &$crate::Gradients) -> $crate::Result<()> {
                let name = concat!(stringify!($name), "::step");
                $crate::tensor::call::named(name, &[], || self.rule.step(&mut self.stepper, gradients))
                    .inspect_err(|_| gradients.transaction.lock().undo())
            }

            fn learning_rate(&self) -> f64 {
                self.stepper.rate
            }

            fn set_learning_rate(&mut self, rate: f64) {
                self.stepper.rate = rate;
            }

            fn state_dict(&self) -> $crate::nn::StateDict {
                self.stepper.state_dict(self.rule.moments())
            }

            #[track_caller]
            fn load_state_dict(&mut self, state: &$crate::nn::StateDict) -> $crate::Result<()> {
                self.stepper.load_state_dict(self.rule.moments(), state)
            }
        }
    };
}
pub(super) use optimizer;
