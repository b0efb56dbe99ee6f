//! What the optimisers share: their parameters and state, and the step that runs an update rule over them.

use rustc_hash::FxHashSet;

use crate::autograd::take_deferred;
use crate::error::ensure;
use crate::nn::StateDict;
use crate::nn::state::conform;
use crate::tensor::call::named;
use crate::{DType, Gradients, Param, Result, Tensor, eval};

const SKIPPED: &str = "skipped_steps";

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

/// One parameter's update, in f32. The rule replaces `value` and `moments`.
///
/// Each is the first operand of its replacement, which lets the planner write that over it.
pub struct Update<'a> {
    pub value: Tensor,
    pub moments: Vec<Tensor>,
    pub gradient: Tensor,
    pub rate: f64,
    pub weight_decay: f64,
    /// Counting this one, and those that were skipped.
    pub steps: i32,
    /// How many steps a loss scaler has skipped, which only the device knows.
    pub skipped: Option<&'a Tensor>,
}

impl Update<'_> {
    /// The gradient with the weight decay added as a penalty.
    pub fn penalised_gradient(&self) -> Result<Tensor> {
        if self.weight_decay == 0.0 {
            Ok(self.gradient.clone())
        } else {
            &self.gradient + &self.value * self.weight_decay
        }
    }
}

#[derive(Debug)]
struct Entry {
    param: Param,
    settings: Settings,
    /// Empty before the first step.
    moments: Vec<Tensor>,
    steps: i32,
}

impl Entry {
    fn moments(&self, count: usize) -> Vec<Tensor> {
        let zeros = || Tensor::constant(0.0, DType::F32, self.param.shape(), self.param.value().device());
        (0..count).map(|place| self.moments.get(place).cloned().unwrap_or_else(zeros)).collect()
    }
}

#[derive(Debug)]
pub struct Stepper {
    entries: Vec<Entry>,
    skipped: Option<Tensor>,
    pub rate: f64,
    pub weight_decay: f64,
}

impl Stepper {
    pub fn new(params: impl IntoIterator<Item = Param>, rate: f64, weight_decay: f64) -> Self {
        let mut stepper = Self { entries: Vec::new(), skipped: None, rate, weight_decay };
        stepper.add(ParamGroup::new(params));
        stepper
    }

    pub fn add(&mut self, ParamGroup { params, settings }: ParamGroup) {
        let mut waiting: FxHashSet<u64> = params.iter().map(Param::id).collect();
        for entry in self.entries.iter_mut().filter(|entry| waiting.remove(&entry.param.id())) {
            entry.settings = settings;
        }
        let new = params.into_iter().filter(|param| waiting.remove(&param.id()));
        self.entries.extend(new.map(|param| Entry { param, settings, moments: Vec::new(), steps: 0 }));
    }

    /// Runs `rule` on each parameter that has a gradient. An error in any of them changes none.
    pub fn step(
        &mut self,
        gradients: &Gradients,
        moments: usize,
        mut rule: impl FnMut(&mut Update) -> Result<()>,
    ) -> Result<()> {
        let overflowed = gradients.overflowed();
        let skipped = match (&self.skipped, overflowed) {
            (Some(before), Some(now)) => Some(before.add(now)?),
            (None, Some(now)) => Some(now.cast(DType::I32)?),
            (before, None) => before.clone(),
        };
        let mut results = Vec::new();
        for (place, entry) in self.entries.iter().enumerate().filter(|(_, entry)| entry.param.is_trainable()) {
            let Some(gradient) = gradients.get(&entry.param) else { continue };
            let (rate, weight_decay) = self.settings_of(entry)?;
            let (old_value, old_moments) = (entry.param.value().detach(), entry.moments(moments));
            let mut update = Update {
                value: old_value.cast(DType::F32)?,
                moments: old_moments.clone(),
                gradient: gradient.cast(DType::F32)?,
                rate,
                weight_decay,
                steps: entry.steps.saturating_add(1),
                skipped: skipped.as_ref(),
            };
            rule(&mut update)?;
            let settle = |old: &Tensor, new: &Tensor| {
                let new = new.cast(old.dtype());
                if let Some(overflowed) = overflowed { overflowed.where_cond(old, new) } else { new }
            };
            let moments = old_moments.iter().zip(&update.moments).map(|(old, new)| settle(old, new));
            results.push((place, settle(&old_value, &update.value)?, moments.collect::<Result<Vec<_>>>()?));
        }
        ensure!(!results.is_empty(), "the loss depends on none of this optimiser's {} parameters", self.entries.len());

        let mut roots = Vec::new();
        for (place, value, moments) in results {
            let entry = &mut self.entries[place];
            entry.param.set(&value)?;
            roots.extend(moments.iter().cloned());
            (entry.moments, entry.steps) = (moments, entry.steps.saturating_add(1));
        }
        self.skipped = skipped;
        // The new values are among the deferred ones, with any running statistics.
        eval(take_deferred().iter().chain(&roots).chain(&self.skipped).chain(&gradients.losses))
    }

    fn settings_of(&self, entry: &Entry) -> Result<(f64, f64)> {
        let (rate, decay) =
            (self.rate * entry.settings.rate_scale, entry.settings.weight_decay.unwrap_or(self.weight_decay));
        ensure!((0.0..f64::INFINITY).contains(&rate), "the learning rate must be 0 or more, not {rate}");
        ensure!((0.0..f64::INFINITY).contains(&decay), "the weight decay must be 0 or more, not {decay}");
        Ok((rate, decay))
    }

    pub fn state_dict(&self, moments: &[&str]) -> StateDict {
        let count =
            |count: i32, entry: &Entry| Tensor::constant(count.into(), DType::I32, &[], entry.param.value().device());
        let mut state = StateDict::new();
        for (place, entry) in self.entries.iter().enumerate() {
            state.extend(moments.iter().map(|name| format!("{place}.{name}")).zip(entry.moments(moments.len())));
            state.insert(format!("{place}.step"), count(entry.steps, entry));
        }
        let skipped = self.skipped.clone().or_else(|| Some(count(0, self.entries.first()?)));
        state.extend(skipped.map(|skipped| (SKIPPED.to_owned(), skipped)));
        state
    }

    pub fn load_state_dict(&mut self, moments: &[&str], given: &StateDict) -> Result<()> {
        named("load_state_dict", &[], || {
            let mut state = conform(given, &self.state_dict(moments), "optimiser")?;
            let count = |name: &str| {
                let count = given.get(name).map_or(Ok(0), |count| count.cast(DType::I32)?.item::<i32>())?;
                ensure!(count >= 0, "{name} is {count}, which is not a count");
                Ok(count)
            };
            let steps =
                (0..self.entries.len()).map(|place| count(&format!("{place}.step"))).collect::<Result<Vec<_>>>()?;
            self.skipped = if count(SKIPPED)? > 0 { state.remove(SKIPPED) } else { None };
            for (place, entry) in self.entries.iter_mut().enumerate() {
                entry.moments = moments.iter().filter_map(|name| state.remove(&format!("{place}.{name}"))).collect();
                entry.steps = steps[place];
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

            fn load_state_dict(&mut self, state: &$crate::nn::StateDict) -> $crate::Result<()> {
                self.stepper.load_state_dict(self.rule.moments(), state)
            }
        }
    };
}
pub(super) use optimizer;
