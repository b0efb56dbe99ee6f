//! A parameter's value in another type, converted once however often it is used.

use std::sync::{Arc, Weak};

use super::Param;
use crate::graph::{Node, View};
use crate::layout::Layout;
use crate::tensor::call::op;
use crate::tensor::tape::{Rule, will_track};
use crate::{DType, Result, Tensor};

pub enum Converted {
    /// For a parameter that is being trained. `used` says whether it was asked for since the last update.
    Held { value: Tensor, used: bool },
    /// For any other. It lasts only as long as the work that reads it, so it takes no memory beside the weights.
    Shared(Weak<Node>, Layout),
}

impl Param {
    /// The present value as `dtype`. This is how a layer takes its weights in mixed precision.
    ///
    /// A step converts it once, however often it is used. The gradient keeps the parameter's own type all the way,
    /// where that of `value().cast(dtype)` is rounded to `dtype`.
    ///
    /// ```
    /// # use tilegrad::{DType, Device, Param, Tensor};
    /// # let device = Device::cpu();
    /// let (weight, x) = (Param::new(&Tensor::zeros([1], &device)?), Tensor::full([100], 1000.0, &device)?);
    /// let y = x.cast(DType::F16)?.mul(weight.value_as(DType::F16)?)?;
    /// assert_eq!(y.sum(..)?.backward()?.get(&weight).unwrap().item::<f32>()?, 100_000.0);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[track_caller]
    pub fn value_as(&self, dtype: DType) -> Result<Tensor> {
        if let Some(packed) = self.packed().filter(|_| dtype.is_float()) {
            return op("Param::value_as", &[], || packed.expanded(dtype.min(self.dtype()))?.cast(dtype));
        }
        let value = self.value();
        if value.dtype() == dtype {
            return Ok(value);
        }
        op("Param::value_as", &[&value], || {
            let converted = self.converted(&value, dtype)?;
            if dtype.is_float() && value.dtype().takes(dtype) {
                return Ok(converted.with_step(value.step().cloned()));
            }
            Ok(converted.made_by(Rule::Identity, &[&value]))
        })
    }

    /// The value as a layer should apply it to `input`: in f16 if that is.
    #[track_caller]
    pub fn value_for(&self, input: &Tensor) -> Result<Tensor> {
        if input.dtype() == DType::F16 { self.value_as(DType::F16) } else { Ok(self.value()) }
    }

    /// The f16 copy of an f32 value, if training has asked for it since the last update.
    pub(crate) fn narrowed(&self) -> Option<Tensor> {
        match &self.contents().converted {
            Some(Converted::Held { value, used: true }) if value.dtype() == DType::F16 => Some(value.clone()),
            _ => None,
        }
    }

    /// Takes the copy that an optimiser has made of the present value.
    pub(crate) fn set_narrowed(&self, value: Tensor) {
        self.contents().converted = Some(Converted::Held { value, used: false });
    }

    fn converted(&self, value: &Tensor, dtype: DType) -> Result<Tensor> {
        let mut contents = self.contents();
        // The second run of a checkpoint may see an earlier value.
        if contents.current().view().node.id != value.view().node.id || contents.current().layout() != value.layout() {
            return value.detach().cast(dtype);
        }
        let earlier = match &contents.converted {
            Some(Converted::Held { value, .. }) => Some(value.clone()),
            // Once it is stored, a plan on another thread may be writing over it as its last reader.
            Some(Converted::Shared(node, layout)) => (node.upgrade().filter(|node| node.is_work()))
                .map(|node| Tensor::from_parts(View { node, layout: layout.clone() }, value.device(), None)),
            None => None,
        };
        let converted = match earlier.filter(|earlier| earlier.dtype() == dtype) {
            Some(earlier) => earlier,
            None => value.detach().cast(dtype)?,
        };
        let is_held = matches!(contents.converted, Some(Converted::Held { .. }));
        if will_track(&[value]) {
            contents.converted = Some(Converted::Held { value: converted.clone(), used: true });
        } else if !is_held {
            let View { node, layout } = converted.view();
            contents.converted = Some(Converted::Shared(Arc::downgrade(node), layout.clone()));
        }
        Ok(converted)
    }
}
