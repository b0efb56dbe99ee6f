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
    /// For a parameter that is not being trained. It lasts only as long as the work that reads it, so no second copy of
    /// the weights stays in memory.
    Shared(Weak<Node>, Layout),
}

impl Param {
    /// The present value as `dtype`. This is how a layer takes its weights in mixed precision.
    ///
    /// A step converts it once, however often it is used. The gradient stays in the parameter's own dtype, whereas the
    /// gradient of `value().cast(dtype)` is rounded to `dtype`.
    ///
    /// ```
    /// # use tilegrad::{DType, Device, Param, Tensor};
    /// # let device = Device::cpu();
    /// let weight = Param::new(&Tensor::zeros([1], &device)?);
    /// let x = Tensor::full([100], 1000.0, &device)?;
    /// let y = x.cast(DType::F16)?.mul(weight.value_as(DType::F16)?)?;
    /// assert_eq!(y.sum(..)?.backward()?.get(&weight).unwrap().item::<f32>()?, 100_000.0);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[track_caller]
    pub fn value_as(&self, dtype: DType) -> Result<Tensor> {
        if let Some(packed) = self.packed().filter(|_| dtype.is_float()) {
            return op("Param::value_as", &[], || packed.dequantised(dtype.min(self.dtype()))?.cast(dtype));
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

    /// The value as a layer should apply it to `input`: cast to f16 if `input` is f16.
    #[track_caller]
    pub fn value_for(&self, input: &Tensor) -> Result<Tensor> {
        if input.dtype() == DType::F16 { self.value_as(DType::F16) } else { Ok(self.value()) }
    }

    /// The f16 copy of an f32 value, if training has asked for it since the last update.
    pub(crate) fn f16_copy(&self) -> Option<Tensor> {
        match &self.contents().converted {
            Some(Converted::Held { value, used: true }) if value.dtype() == DType::F16 => Some(value.clone()),
            _ => None,
        }
    }

    /// Stores the f16 copy that an optimiser has made of the present value.
    pub(crate) fn set_f16_copy(&self, value: Tensor) {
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
