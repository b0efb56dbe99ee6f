//! The names of the gradient rules, and the values that each needs saved.

use std::sync::Arc;

use super::{Context, Contributions};
use crate::kernel::{Binary, Reduction, Unary};
use crate::layout::{Layout, Shape};
use crate::{ConvOptions, Result};

pub type OwnRule = dyn Fn(&Context) -> Result<Contributions> + Send + Sync;

/// The values that the record saves for a rule. Inputs that are not floats are always saved.
#[derive(Clone, Copy)]
pub enum Reads {
    Nothing,
    Inputs,
    Result,
    Both,
}

/// Which gradient rule applies to a step; `autograd::rules` has one arm for each.
#[derive(Clone)]
pub enum Rule {
    Unary(Unary),
    Binary(Binary),
    Select,
    /// Its inputs are the value, the lower bound and the upper bound.
    Clamp,
    /// A cast, a copy or a broadcast: the backward pass itself restores the input's dtype and shape.
    Identity,
    /// An identity at which the backward pass starts computing every gradient that it has recorded so far.
    Stage,
    /// A copy to another device.
    Transfer,
    /// The result keeps the reduced axes.
    Reduce(Reduction, Shape),
    /// A maximum or minimum whose ties share the gradient.
    SharedExtreme(Shape),
    /// The result keeps the summed axes.
    Contract,
    Reshape,
    Permute(Shape),
    /// A view, given as a layout over the row-major input.
    Region(Layout),
    Update {
        region: Layout,
        add: bool,
    },
    Concat {
        axis: usize,
        sizes: Shape,
    },
    Gather(usize),
    Scatter(usize),
    Softmax(usize),
    LogSoftmax(usize),
    /// Keeps the padded input.
    Conv(ConvOptions),
    /// A user's shader with no gradient of its own.
    Undefined,
    /// A rule that lives beside its op.
    Own(Reads, Arc<OwnRule>),
}

impl Rule {
    pub fn own(reads: Reads, rule: impl Fn(&Context) -> Result<Contributions> + Send + Sync + 'static) -> Self {
        Self::Own(reads, Arc::new(rule))
    }

    /// Whether the rule only moves the gradient's elements, as its op moved those of its one input.
    pub(super) fn is_view(&self) -> bool {
        matches!(self, Self::Identity | Self::Reshape | Self::Permute(_) | Self::Region(_))
    }

    pub(super) fn reads(&self) -> Reads {
        use Unary::{Exp, Neg, Relu, Rsqrt, Sqrt, Tanh};
        match self {
            Self::Own(reads, _) => *reads,
            Self::Unary(Neg) | Self::Binary(Binary::Add | Binary::Sub) => Reads::Nothing,
            Self::Identity | Self::Stage | Self::Transfer | Self::Reshape | Self::Permute(_) | Self::Region(_) => {
                Reads::Nothing
            }
            Self::Reduce(Reduction::Sum, _) | Self::Update { .. } | Self::Concat { .. } => Reads::Nothing,
            Self::Select | Self::Gather(_) | Self::Scatter(_) | Self::Undefined => Reads::Nothing,
            Self::Unary(Exp | Relu | Rsqrt | Sqrt | Tanh) | Self::Softmax(_) | Self::LogSoftmax(_) => Reads::Result,
            Self::Binary(Binary::Div | Binary::Pow) | Self::Reduce(..) | Self::SharedExtreme(_) => Reads::Both,
            Self::Unary(_) | Self::Binary(_) | Self::Clamp | Self::Contract => Reads::Inputs,
            Self::Conv(_) => Reads::Inputs,
        }
    }
}
