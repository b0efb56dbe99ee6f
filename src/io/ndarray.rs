//! Conversions to and from `ndarray` arrays.

use ndarray::{ArrayBase, ArrayD, Data, Dimension};

use crate::tensor::call::op;
use crate::{Device, Element, Error, Result, Tensor};

impl Tensor {
    /// A copy of an `ndarray` array or view, of any layout. Needs the `ndarray` feature.
    ///
    /// ```
    /// # use tilegrad::{Device, Tensor};
    /// let array = ndarray::array![[1.0_f32, 2.0, 3.0], [4.0, 5.0, 6.0]];
    /// let tensor = Tensor::from_ndarray(&array.t(), &Device::cpu())?;
    /// assert_eq!(tensor.to_vec::<f32>()?, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    /// assert_eq!(tensor.t()?.to_ndarray::<f32>()?, array.into_dyn());
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[track_caller]
    pub fn from_ndarray<T: Element>(
        array: &ArrayBase<impl Data<Elem = T>, impl Dimension>,
        device: &Device,
    ) -> Result<Self> {
        op("from_ndarray", &[], || Self::from_slice(&array.iter().copied().collect::<Vec<_>>(), array.shape(), device))
    }

    /// [`to_vec`](Self::to_vec), as an `ndarray` array of this shape. Needs the `ndarray` feature.
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        ArrayD::from_shape_vec(self.shape(), self.to_vec()?).map_err(|error| Error::invalid("to_ndarray", error))
    }
}
