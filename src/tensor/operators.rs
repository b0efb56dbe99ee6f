//! `+`, `-`, `*` and `/`. They give a `Result`, and take one on either side of a tensor.
//!
//! The left side takes one float type and one integer type, since with more, `1.0 - x` would have no known type.

use std::ops;

use super::args::sealed::Operand as _;
use super::{Operand, Tensor};
use crate::Result;

macro_rules! operators {
    ($($operator:ident $method:ident),+) => {$(
        operators!(@tensor $operator $method: Tensor, &Tensor);
        operators!(@other $operator $method: f64, i32, Result<Tensor>);
    )+};
    (@tensor $operator:ident $method:ident: $($left:ty),+) => {$(
        impl<R: Operand> ops::$operator<R> for $left {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, right: R) -> Result<Tensor> {
                Tensor::$method(&self, right)
            }
        }
    )+};
    (@other $operator:ident $method:ident: $($left:ty),+) => {$(
        operators!(@pair $operator $method: $left, Tensor);
        operators!(@pair $operator $method: $left, &Tensor);
    )+};
    (@pair $operator:ident $method:ident: $left:ty, $right:ty) => {
        impl ops::$operator<$right> for $left {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, right: $right) -> Result<Tensor> {
                Tensor::$method(&self.beside(right.dtype(), right.device())?, right)
            }
        }
    };
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl ops::Neg for &Tensor {
    type Output = Result<Tensor>;

    #[track_caller]
    fn neg(self) -> Result<Tensor> {
        Tensor::neg(self)
    }
}

impl ops::Neg for Tensor {
    type Output = Result<Tensor>;

    #[track_caller]
    fn neg(self) -> Result<Tensor> {
        Tensor::neg(&self)
    }
}
