//! How a model lists its parts, and all that follows from that list.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::Mode;
use super::adapter::{Adapter, AdapterSlot, Site};
use super::state::{self, StateDict};
use crate::{Param, Result, Tensor};

/// Something that holds parameters. Implement it for a struct with [`module!`](crate::module).
///
/// A [`Param`] is a module, and so is an `Option`, `Vec`, array, `BTreeMap` or `Arc` of modules. Layers are not
/// `Clone`, since a clone would share its weights: build another, and load this one's state.
///
/// ```
/// # use tilegrad::{Device, nn::{Linear, Module}};
/// # let device = Device::cpu();
/// let model = Linear::new(3, 2, &device)?;
/// let copy = Linear::new(3, 2, &device)?;
/// copy.load_state_dict(&model.state_dict())?;
/// assert_eq!(copy.parameters().len(), 2);
/// # Ok::<(), tilegrad::Error>(())
/// ```
pub trait Module: Send + Sync {
    /// Shows `visitor` each field that is a module, under its name.
    fn visit(&self, visitor: &mut Visitor);

    /// The parameters to give an optimiser, each once. Frozen ones are included; buffers are not.
    fn parameters(&self) -> Vec<Param> {
        self.named_parameters().into_iter().map(|(_, param)| param).collect()
    }

    /// [`parameters`](Self::parameters) with their dotted names. A tied one has its first name.
    fn named_parameters(&self) -> Vec<(String, Param)> {
        Visitor::over(self).distinct(|param| !param.is_buffer())
    }

    /// The state that is saved but never trained, such as running statistics, each once.
    fn buffers(&self) -> Vec<Param> {
        Visitor::over(self).distinct(Param::is_buffer).into_iter().map(|(_, buffer)| buffer).collect()
    }

    /// The value of every parameter and buffer, under each of its names.
    fn state_dict(&self) -> StateDict {
        Visitor::over(self).params.into_iter().map(|(name, param)| (name, param.value().detach())).collect()
    }

    /// Takes every value from `state`, converted to its parameter's dtype and device.
    ///
    /// If any name is missing, unexpected or misshapen, the error lists them and nothing changes. A tied parameter
    /// needs only one of its names, and if it is given under several, the values must be equal.
    fn load_state_dict(&self, state: &StateDict) -> Result<()> {
        state::load(state, &Visitor::over(self).params)
    }

    /// Chooses between training, which is how a module starts, and evaluation: PyTorch's `train` and `eval`.
    fn set_training(&self, training: bool) {
        Visitor::over(self).modes.iter().for_each(|mode| mode.set(training));
    }

    /// Whether a [`Dropout`](super::Dropout) layer or a LoRA adapter in it drops anything in training.
    fn has_dropout(&self) -> bool {
        Visitor::over(self).has_dropout
    }

    /// Stops gradients to every parameter, so that optimisers leave them alone.
    fn freeze(&self) {
        self.parameters().iter().for_each(|param| param.set_frozen(true));
    }

    /// Undoes [`freeze`](Self::freeze).
    fn unfreeze(&self) {
        self.parameters().iter().for_each(|param| param.set_frozen(false));
    }
}

/// A module that maps one tensor to another. Functions such as `Tensor::relu` are layers, and so are closures
/// such as `|x: &Tensor| x.flatten(1)`.
///
/// ```
/// # use tilegrad::{Result, Tensor, nn::{Layer, module}};
/// struct Residual<L> {
///     inner: L,
/// }
/// module!(Residual<L> { inner });
///
/// impl<L: Layer> Layer for Residual<L> {
///     fn forward(&self, x: &Tensor) -> Result<Tensor> {
///         x + self.inner.forward(x)?
///     }
/// }
/// # Ok::<(), tilegrad::Error>(())
/// ```
pub trait Layer: Module {
    /// Applies the layer.
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor>;
}

/// Implements [`Module`](crate::nn::Module) for a struct, given the fields that are modules.
///
/// A field that is not listed is not trained or saved, so leaving one out does not compile unless the list ends in `..`.
/// A struct may be generic over modules: `module!(Residual<M> { inner })`.
///
/// ```
/// use tilegrad::nn::{Linear, Module, module};
///
/// struct Tower {
///     floors: Vec<Linear>,
///     width: usize,
/// }
/// module!(Tower { floors, .. });
///
/// let tower = Tower { floors: vec![Linear::new(3, 3, &tilegrad::Device::cpu())?], width: 3 };
/// assert_eq!(tower.named_parameters()[0].0, "floors.0.weight");
/// # Ok::<(), tilegrad::Error>(())
/// ```
///
/// ```compile_fail,E0063
/// # use tilegrad::nn::{Linear, module};
/// struct Pair {
///     listed: Linear,
///     forgotten: Linear,
/// }
/// module!(Pair { listed });
/// ```
#[macro_export]
macro_rules! module {
    ($name:ident $(<$($generic:ident),+>)? { $($field:ident),+ $(,)? }) => {
        $crate::module!($name $(<$($generic),+>)? { $($field,)+ .. });
        // Never run. It has the compiler name any field that is missing.
        const _: () = {
            fn _any<T>() -> T {
                unreachable!()
            }
            fn _every_field $(<$($generic: $crate::nn::Module),+>)? () -> $name $(<$($generic),+>)? {
                $name { $($field: _any()),+ }
            }
        };
    };
    ($name:ident $(<$($generic:ident),+>)? { $($field:ident,)+ .. }) => {
        impl $(<$($generic: $crate::nn::Module),+>)? $crate::nn::Module for $name $(<$($generic),+>)? {
            fn visit(&self, visitor: &mut $crate::nn::Visitor) {
                $(visitor.child(stringify!($field).trim_start_matches("r#"), &self.$field);)+
            }
        }
    };
}

/// Collects the parts of a module, in [`Module::visit`].
#[derive(Debug)]
pub struct Visitor {
    path: String,
    pub(super) params: Vec<(String, Param)>,
    modes: Vec<Mode>,
    pub(super) has_dropout: bool,
    /// The layers that can take a LoRA adapter.
    pub(super) sites: Vec<Site>,
}

impl Visitor {
    /// Adds a parameter or a module, under `name`.
    pub fn child(&mut self, name: impl Display, module: &(impl Module + ?Sized)) {
        let parent = self.path.len();
        // Writing to a string cannot fail.
        let _ = write!(self.path, "{}{name}", if parent == 0 { "" } else { "." });
        module.visit(self);
        self.path.truncate(parent);
    }

    /// Adds the LoRA slot of the layer that is being visited, and any LoRA adapter in it.
    pub fn adapter_slot(&mut self, slot: &AdapterSlot, weight: &Param) {
        self.sites.push(Site { name: self.path.clone(), weight: weight.clone(), is_tied: false, slot: slot.clone() });
        slot.get().visit(self);
    }

    pub(super) fn over(module: &(impl Module + ?Sized)) -> Self {
        let mut visitor =
            Self { path: String::new(), params: Vec::new(), modes: Vec::new(), has_dropout: false, sites: Vec::new() };
        module.visit(&mut visitor);
        visitor
    }

    fn distinct(mut self, wanted: impl Fn(&Param) -> bool) -> Vec<(String, Param)> {
        let mut seen = FxHashSet::default();
        self.params.retain(|(_, param)| wanted(param) && seen.insert(param.id()));
        self.params
    }
}

impl Module for Mode {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.modes.push(self.clone());
    }
}

impl Module for Adapter {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("lora_A.weight", &self.down);
        visitor.child("lora_B.weight", &self.up);
        self.mode.visit(visitor);
        visitor.has_dropout |= self.dropout > 0.0;
    }
}

impl Module for Param {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.params.push((visitor.path.clone(), self.clone()));
    }
}

impl<M: Module> Module for Option<M> {
    fn visit(&self, visitor: &mut Visitor) {
        if let Some(module) = self {
            module.visit(visitor);
        }
    }
}

impl<M: Module> Module for [M] {
    fn visit(&self, visitor: &mut Visitor) {
        for (index, module) in self.iter().enumerate() {
            visitor.child(index, module);
        }
    }
}

impl<M: Module, const N: usize> Module for [M; N] {
    fn visit(&self, visitor: &mut Visitor) {
        self[..].visit(visitor);
    }
}

impl<M: Module> Module for Vec<M> {
    fn visit(&self, visitor: &mut Visitor) {
        self[..].visit(visitor);
    }
}

impl<K: Display + Send + Sync, M: Module> Module for BTreeMap<K, M> {
    fn visit(&self, visitor: &mut Visitor) {
        for (name, module) in self {
            visitor.child(name, module);
        }
    }
}

impl<M: Module + ?Sized> Module for Arc<M> {
    fn visit(&self, visitor: &mut Visitor) {
        (**self).visit(visitor);
    }
}

impl<L: Layer + ?Sized> Layer for Arc<L> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        (**self).forward(x)
    }
}

impl Module for Box<dyn Layer> {
    fn visit(&self, visitor: &mut Visitor) {
        (**self).visit(visitor);
    }
}

impl Layer for Box<dyn Layer> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        (**self).forward(x)
    }
}

impl<F: Fn(&Tensor) -> Result<Tensor> + Send + Sync> Module for F {
    fn visit(&self, _: &mut Visitor) {}
}

impl<F: Fn(&Tensor) -> Result<Tensor> + Send + Sync> Layer for F {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self(x)
    }
}
