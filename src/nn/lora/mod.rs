//! LoRA, or low-rank adaptation: training a small correction to each frozen matrix.

mod files;
mod info;
mod patterns;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use files::BaseModel;
pub use info::AdapterInfo;

use super::adapter::{Adapter, Site};
use super::{Mode, Module, Visitor, default_weights};
use crate::error::ensure;
use crate::setting::EXPERT_LORA;
use crate::tensor::call::named;
use crate::{Error, Param, Result, Tensor, no_grad};

/// The layer that `peft` leaves out of `all-linear`.
const OUTPUT_LAYER: &str = "lm_head";

/// The settings of [`Lora::attach`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LoraOptions {
    rank: usize,
    alpha: f64,
    dropout: f64,
    targets: Vec<String>,
    expert_rank: Option<usize>,
}

impl LoraOptions {
    /// Adapters of `rank` on every linear layer but `lm_head` and those that are
    /// [adapted only if named](super::Linear::adapted_only_if_named), with an alpha of twice the rank.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: Self::default_alpha(rank), dropout: 0.0, targets: Vec::new(), expert_rank: None }
    }

    /// Twice the rank.
    pub fn default_alpha(rank: usize) -> f64 {
        2.0 * rank as f64
    }

    /// An adapter's output is multiplied by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// The dropout on an adapter's input.
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: probability, ..self }
    }

    /// Adapts only the layers whose dotted names end in one of these, such as `q_proj` or `mlp.c_proj`.
    pub fn targets(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Also gives each routed expert adapters of this `rank`, with the same scale as the others. It cannot go with dropout.
    pub fn expert_rank(self, rank: usize) -> Self {
        Self { expert_rank: Some(rank), ..self }
    }
}

/// The low-rank adapters of a model: a [`Module`] that holds only their weights, under `peft`'s names.
///
/// ```
/// # use tilegrad::{Device, Tensor, nn::{Layer, Linear, Lora, LoraOptions, Module, Sequential}};
/// # use tilegrad::optim::{AdamW, Optimizer};
/// # let device = Device::cpu();
/// let model = Sequential::new().with(Linear::new(16, 16, &device)?).with(Tensor::relu);
/// let lora = Lora::attach(&model, LoraOptions::new(2))?;
/// assert!(lora.state_dict().keys().eq(["0.lora_A.weight", "0.lora_B.weight"]));
/// let mut optimizer = AdamW::new(lora.parameters(), 1e-3);
/// let loss = model.forward(&Tensor::ones([4, 16], &device)?)?.sum(..)?;
/// optimizer.step(&loss.backward()?)?;
/// lora.merge()?;
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct Lora {
    options: LoraOptions,
    layers: Vec<(Site, Arc<Adapter>)>,
    /// Base weights that came in the adapters' file: its modules to save, and those of an adapted output layer.
    carried: Vec<(String, Param)>,
    info: AdapterInfo,
}

/// An adapter that is yet to be made.
struct NewAdapter {
    site: Site,
    rank: usize,
    scale: f64,
}

fn adaptable_sites(model: &(impl Module + ?Sized)) -> Result<Vec<Site>> {
    ensure!(!Lora::is_attached_to(model), "the model has adapters already; merge them first");
    let Visitor { params, mut sites, .. } = Visitor::over(model);
    ensure!(!sites.is_empty(), "the model has no linear layers");
    for site in &mut sites {
        site.is_tied =
            params.iter().any(|(name, param)| param.id() == site.weight.id() && !name.starts_with(&site.name));
    }
    Ok(sites)
}

fn suffix(site: &Site) -> String {
    site.name.rsplit('.').next().unwrap_or_default().to_owned()
}

fn no_such_layer(name: &str, sites: &[Site]) -> String {
    let suffixes = BTreeSet::from_iter(sites.iter().map(suffix));
    format!("no linear layer is named {name}; the model has {}", Vec::from_iter(suffixes).join(", "))
}

impl Lora {
    /// Freezes `model`, and gives its [`Linear`](super::Linear) layers LoRA adapters whose output is zero at first.
    #[track_caller]
    pub fn attach(model: &(impl Module + ?Sized), options: LoraOptions) -> Result<Self> {
        let lora = named("Lora::attach", &[], || Self::new(model, options))?;
        lora.install(model);
        Ok(lora)
    }

    /// Whether any layer of `model` has an adapter.
    pub fn is_attached_to(model: &(impl Module + ?Sized)) -> bool {
        Visitor::over(model).sites.iter().any(|site| site.slot.get().is_some())
    }

    /// Creates the adapters, without installing them in the model.
    fn new(model: &(impl Module + ?Sized), mut options: LoraOptions) -> Result<Self> {
        let (experts, mut sites): (Vec<_>, Vec<_>) =
            adaptable_sites(model)?.into_iter().partition(|site| site.experts().is_some());
        if options.targets.is_empty() {
            let usual = sites.iter().filter(|site| !site.slot.only_if_named && !site.is_named(OUTPUT_LAYER));
            options.targets = usual.map(suffix).collect::<BTreeSet<_>>().into_iter().collect();
        }
        for target in &options.targets {
            let is_an_experts = !experts.is_empty() && ["gate_proj", "up_proj", "down_proj"].contains(&&**target);
            ensure!(
                !is_an_experts || sites.iter().any(|site| site.is_named(target)),
                "only the routed experts have a {target}, and they get their adapters from {EXPERT_LORA}"
            );
            ensure!(sites.iter().any(|site| site.is_named(target)), "{}", no_such_layer(target, &sites));
        }
        sites.retain(|site| options.targets.iter().any(|target| site.is_named(target)));
        let scale = options.alpha / options.rank as f64;
        let mut layers = Vec::from_iter(sites.into_iter().map(|site| NewAdapter { site, rank: options.rank, scale }));
        if let Some(rank) = options.expert_rank {
            ensure!(!experts.is_empty(), "the model has no routed experts to adapt");
            layers.extend(experts.into_iter().map(|site| NewAdapter { site, rank, scale }));
        }
        ensure!(!layers.is_empty(), "the model has no linear layers that are adapted by default");
        Self::of(layers, options)
    }

    fn of(mut layers: Vec<NewAdapter>, options: LoraOptions) -> Result<Self> {
        let LoraOptions { alpha, dropout, .. } = options;
        ensure!((0.0..=1.0).contains(&dropout), "dropout {dropout} is not between 0 and 1");
        // A layer that is used in two places is listed twice.
        let mut seen = BTreeSet::new();
        layers.retain(|layer| seen.insert(Arc::as_ptr(&layer.site.slot.adapter)));
        let adapt = |NewAdapter { site, rank, scale }| {
            ensure!(
                rank > 0 && scale.is_finite(),
                "the rank must be 1 or more and alpha finite, not {rank} and {alpha}"
            );
            ensure!(dropout == 0.0 || site.experts().is_none(), "the adapters of routed experts take no dropout");
            let device = site.weight.device();
            let matrix = &site.weight.shape()[usize::from(site.experts().is_some())..];
            let outputs = matrix[usize::from(site.slot.is_transposed)];
            let inputs = matrix[usize::from(!site.slot.is_transposed)];
            let all_ranks = rank.saturating_mul(site.experts().unwrap_or(1));
            let down = default_weights(&[all_ranks, inputs], inputs, device)?;
            // In a buffer, since a constant would give the first step plans of its own, and slow ones.
            let zeros = Tensor::zeros([outputs, all_ranks], device)?.copy()?;
            zeros.eval()?;
            let up = Param::new(&zeros);
            Ok((site, Arc::new(Adapter { down, up, scale, dropout, mode: Mode::default() })))
        };
        Ok(Self {
            layers: layers.into_iter().map(adapt).collect::<Result<_>>()?,
            options,
            carried: Vec::new(),
            info: AdapterInfo::default(),
        })
    }

    fn install(&self, model: &(impl Module + ?Sized)) {
        model.freeze();
        for (_, weight) in self.carried.iter().filter(|(name, _)| self.info.saves(name)) {
            weight.set_frozen(false);
        }
        for (site, adapter) in &self.layers {
            *site.slot.adapter.lock() = Some(adapter.clone());
        }
    }

    /// Trains a whole `weight` of the model beside the adapters, and saves it with them under its dotted `name`, as one of `peft`'s
    /// `modules_to_save`. A weight that is given under two names stays tied. One that is quantised is dequantised.
    pub fn train_whole(&mut self, name: &str, weight: &Param) -> Result<()> {
        let path = name.strip_suffix(".weight").unwrap_or(name);
        if self.layers.iter().any(|(site, _)| site.name == path) {
            return Err(Error::invalid("Lora::train_whole", format!("{path} has an adapter already")));
        }
        if weight.format().is_some() {
            let value = weight.value();
            value.eval()?;
            weight.set(&value)?;
        }
        weight.set_frozen(false);
        self.carried.retain(|(other, _)| other != name);
        self.info.keeps_ties |= self.carried.iter().any(|(_, other)| other.id() == weight.id());
        self.carried.push((name.to_owned(), weight.clone()));
        if !self.info.saves(name) {
            self.info.modules_to_save.push(path.rsplit('.').next().unwrap_or(path).to_owned());
        }
        Ok(())
    }

    /// The model's own weights that are saved with the adapters.
    pub fn whole_weights(&self) -> impl Iterator<Item = &Param> {
        self.carried.iter().map(|(_, weight)| weight)
    }

    /// What each adapter's output is multiplied by.
    pub fn scale(&self) -> f64 {
        self.options.alpha / self.options.rank as f64
    }

    /// The same for the layer of this dotted name. Loaded adapters may have a scale for each.
    pub fn scale_of(&self, layer: &str) -> Option<f64> {
        self.layers.iter().find(|(site, _)| site.name == layer).map(|(_, adapter)| adapter.scale)
    }

    /// Fails if an adapted layer shares its weight with another, which merging would change too.
    pub fn check_can_merge(&self) -> Result<()> {
        match self.layers.iter().find(|(site, _)| site.is_tied) {
            Some((site, _)) => {
                Err(Error::invalid("Lora::merge", format!("{}'s weight is tied to another layer's", site.name)))
            }
            None => Ok(()),
        }
    }

    /// Adds each adapter to its layer's weight and takes it off the model, which stays frozen. A weight that
    /// was stored in a [`Format`](crate::Format) is dequantised; [`Merged`](super::Merged) avoids that memory cost.
    pub fn merge(&self) -> Result<()> {
        self.check_can_merge()?;
        for (site, adapter) in &self.layers {
            if site.slot.get().is_some_and(|attached| Arc::ptr_eq(&attached, adapter)) {
                let merged = no_grad(|| site.merged_rows(0..site.weight.shape()[0]))?;
                merged.eval()?;
                site.weight.set(&merged)?;
                *site.slot.adapter.lock() = None;
            }
        }
        Ok(())
    }
}

impl Module for Lora {
    fn visit(&self, visitor: &mut Visitor) {
        for (site, adapter) in &self.layers {
            visitor.child(&site.name, adapter);
        }
        for (name, weight) in &self.carried {
            visitor.child(name, weight);
        }
    }
}
