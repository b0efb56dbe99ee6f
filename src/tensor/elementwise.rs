//! Ops that work on each element, with broadcasting and promotion.

use smallvec::smallvec;

use super::call::op;
use super::tape::Rule;
use super::{Operand, Tensor};
use crate::error::ensure;
use crate::graph::{Node, Op, State, View};
use crate::kernel::{Binary, Map, Unary};
use crate::layout::{Layout, Shape, broadcast_shapes, inverse};
use crate::{DType, Error, Result};

macro_rules! unary_methods {
    ($($(#[$doc:meta])+ $name:ident = |$x:ident| $body:expr;)+) => {$(
        $(#[$doc])+
        #[track_caller]
        pub fn $name(&self) -> Result<Self> {
            let $x = self;
            op(stringify!($name), &[self], || $body)
        }
    )+};
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])+ $name:ident = |$x:ident, $y:ident| $body:expr;)+) => {$(
        $(#[$doc])+
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Result<Self> {
            let $x = self;
            let $y = &other.beside(self.dtype(), self.device())?;
            op(stringify!($name), &[$x, $y], || $body)
        }
    )+};
}

impl Tensor {
    unary_methods! {
        /// `-x`.
        neg = |x| x.unary(Unary::Neg);
        /// The absolute value.
        abs = |x| x.unary(Unary::Abs);
        /// -1, 0 or 1.
        sign = |x| x.unary(Unary::Sign);
        /// `x * x`.
        square = |x| x.mul(x);
        /// `1 / x`.
        reciprocal = |x| x.ones_like().div(x);
        /// `max(x, 0)`.
        relu = |x| x.unary(Unary::Relu);
        /// Rounds down.
        floor = |x| x.unary(Unary::Floor);
        /// Rounds up.
        ceil = |x| x.unary(Unary::Ceil);
        /// Rounds to the nearest integer, and halves to the even one.
        round = |x| x.unary(Unary::Round);
        /// e to the power `x`.
        exp = |x| x.unary(Unary::Exp);
        /// `exp(x) - 1`, accurate near 0.
        expm1 = |x| x.unary(Unary::Expm1);
        /// The natural logarithm.
        log = |x| x.unary(Unary::Log);
        /// `log(1 + x)`, accurate near 0.
        log1p = |x| x.unary(Unary::Log1p);
        /// The square root.
        sqrt = |x| x.unary(Unary::Sqrt);
        /// `1 / sqrt(x)`.
        rsqrt = |x| x.unary(Unary::Rsqrt);
        /// The sine, of radians.
        sin = |x| x.unary(Unary::Sin);
        /// The cosine, of radians.
        cos = |x| x.unary(Unary::Cos);
        /// The hyperbolic tangent.
        tanh = |x| x.unary(Unary::Tanh);
        /// `1 / (1 + exp(-x))`.
        sigmoid = |x| x.unary(Unary::Sigmoid);
        /// `log(sigmoid(x))`, finite for every finite `x`.
        log_sigmoid = |x| x.as_float()?.neg()?.softplus()?.neg();
        /// `log(1 + exp(x))`.
        softplus = |x| x.unary(Unary::Softplus);
        /// `x * sigmoid(x)`.
        silu = |x| x.unary(Unary::Silu);
        /// `x` where it is positive, and `exp(x) - 1` elsewhere.
        elu = |x| x.gt(0)?.where_cond(x, x.minimum(0)?.expm1());
        /// The error function.
        erf = |x| x.unary(Unary::Erf);
        /// `x` times the standard normal distribution function of `x`.
        gelu = |x| x.unary(Unary::Gelu);
        /// The tanh approximation of [`gelu`](Self::gelu), as in GPT-2.
        gelu_tanh = |x| x.unary(Unary::GeluTanh);
        /// Whether each element is NaN.
        is_nan = |x| x.unary(Unary::IsNan);
        /// Whether each element is infinite.
        is_inf = |x| x.unary(Unary::IsInf);
        /// Whether each element is neither NaN nor infinite.
        is_finite = |x| x.unary(Unary::IsFinite);
        /// Whether each element is zero or false.
        logical_not = |x| x.eq(false);
    }

    binary_methods! {
        /// `self + other`.
        add = |x, y| x.binary(Binary::Add, y);
        /// `self - other`.
        sub = |x, y| x.binary(Binary::Sub, y);
        /// `self * other`.
        mul = |x, y| x.binary(Binary::Mul, y);
        /// `self / other`, always as floats.
        div = |x, y| x.binary(Binary::Div, y);
        /// The quotient, rounded down. An integer divided by 0 gives 0.
        floor_div = |x, y| x.binary(Binary::FloorDiv, y);
        /// The remainder, with the sign of `other`, as Python's `%`. An integer modulo 0 gives 0.
        remainder = |x, y| x.binary(Binary::Rem, y);
        /// `self` to the power `other`.
        pow = |x, y| x.binary(Binary::Pow, y);
        /// The larger of each pair, or NaN if either is. On a tie the gradient goes to `self`.
        maximum = |x, y| x.binary(Binary::Maximum, y);
        /// The smaller of each pair, or NaN if either is. On a tie the gradient goes to `self`.
        minimum = |x, y| x.binary(Binary::Minimum, y);
        /// `self == other`.
        eq = |x, y| x.binary(Binary::Eq, y);
        /// `self != other`.
        ne = |x, y| x.binary(Binary::Ne, y);
        /// `self < other`.
        lt = |x, y| x.binary(Binary::Lt, y);
        /// `self <= other`.
        le = |x, y| x.binary(Binary::Le, y);
        /// `self > other`.
        gt = |x, y| y.binary(Binary::Lt, x);
        /// `self >= other`.
        ge = |x, y| y.binary(Binary::Le, x);
        /// Whether both are true, or not zero.
        logical_and = |x, y| x.cast(DType::Bool)?.minimum(y.cast(DType::Bool));
        /// Whether either is true, or not zero.
        logical_or = |x, y| x.cast(DType::Bool)?.maximum(y.cast(DType::Bool));
        /// Whether exactly one is true, or not zero.
        logical_xor = |x, y| x.cast(DType::Bool)?.ne(y.cast(DType::Bool));
    }

    /// `x` where it is positive, and `slope * x` elsewhere.
    #[track_caller]
    pub fn leaky_relu(&self, slope: f64) -> Result<Self> {
        op("leaky_relu", &[self], || self.gt(0)?.where_cond(self, self.mul(slope)))
    }

    /// Limits each element to the range from `min` to `max`.
    #[track_caller]
    pub fn clamp(&self, min: impl Operand, max: impl Operand) -> Result<Self> {
        let min = &min.beside(self.dtype(), self.device())?;
        let max = &max.beside(self.dtype(), self.device())?;
        op("clamp", &[self, min, max], || {
            Ok(super::no_grad(|| self.maximum(min)?.minimum(max))?.made_by(Rule::Clamp, &[self, min, max]))
        })
    }

    /// The point that is `weight` of the way from this to `end`.
    #[track_caller]
    pub fn lerp(&self, end: &Self, weight: impl Operand) -> Result<Self> {
        let weight = &weight.beside(self.dtype().or_float(), self.device())?;
        op("lerp", &[self, end, weight], || {
            // The distance between two f16 values may not fit in one.
            let dtype = self.dtype().promote(end.dtype()).promote(weight.dtype());
            let start = self.cast(dtype.computed())?;
            start.add(end.cast(dtype.computed())?.sub(&start)?.mul(weight))?.cast(dtype.promote(DType::I32))
        })
    }

    /// `if_true` where this bool tensor is true, and `if_false` elsewhere: NumPy's `where`.
    #[track_caller]
    #[doc(alias = "where")]
    pub fn where_cond(&self, if_true: impl Operand, if_false: impl Operand) -> Result<Self> {
        let partner = if_true.tensor_dtype().or(if_false.tensor_dtype()).unwrap_or(DType::Bool);
        let yes = if_true.beside(partner, self.device())?;
        let no = if_false.beside(partner, self.device())?;
        op("where_cond", &[self, &yes, &no], || {
            ensure!(self.dtype() == DType::Bool, "the condition must be bool");
            let dtype = yes.dtype().promote(no.dtype());
            Self::map(Map::Select, Rule::Select, &[self, &yes.cast(dtype)?, &no.cast(dtype)?], dtype)
        })
    }

    /// `value` where the bool `mask` is true, and this tensor elsewhere.
    #[track_caller]
    pub fn masked_fill(&self, mask: &Self, value: impl Operand) -> Result<Self> {
        let value = value.beside(self.dtype(), self.device())?;
        op("masked_fill", &[self, mask, &value], || mask.where_cond(&value, self))
    }

    /// Converts to `dtype`. Floats become integers by dropping the fraction; they saturate, and NaN becomes 0.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.unchanged());
        }
        op("cast", &[self], || Self::map(Map::Cast, Rule::Identity, &[self], dtype))
    }

    /// A row-major copy in a buffer of its own.
    pub(crate) fn copy(&self) -> Result<Self> {
        self.copy_as(self.dtype())
    }

    pub(crate) fn copy_as(&self, dtype: DType) -> Result<Self> {
        let inputs = smallvec![self.view().clone()];
        let copy = Self::record(Op::Map(Map::Cast), inputs, dtype, self.shape(), self.device())?;
        Ok(copy.made_by(Rule::Identity, &[self]))
    }

    pub(crate) fn as_float(&self) -> Result<Self> {
        self.cast(self.dtype().or_float())
    }

    pub(crate) fn unary(&self, op: Unary) -> Result<Self> {
        let dtype = self.dtype().promote(DType::I32);
        let dtype = if op.wgsl(dtype).is_some() { dtype } else { DType::F32 };
        Self::map(Map::Unary(op), Rule::Unary(op), &[&self.cast(dtype)?], op.result(dtype))
    }

    pub(crate) fn binary(&self, op: Binary, other: &Self) -> Result<Self> {
        let dtype = match (op, self.dtype().promote(other.dtype())) {
            (Binary::Add, DType::Bool) => return self.binary(Binary::Maximum, other),
            (Binary::Sub | Binary::FloorDiv | Binary::Rem | Binary::Pow, DType::Bool) => DType::I32,
            (_, dtype) if op.wgsl(dtype).is_some() => dtype,
            _ => DType::F32,
        };
        let mut x = self.cast(dtype)?;
        let mut y = other.cast(dtype)?;
        let has_scalar = || [&x, &y].iter().any(|side| side.scalar().is_some_and(|value| value != 0.0));
        if dtype == DType::F16 && op.result(dtype) == DType::Bool && has_scalar() {
            x = x.rounded_to_half()?;
            y = y.rounded_to_half()?;
        }
        Self::map(Map::Binary(op), Rule::Binary(op), &[&x, &y], op.result(dtype))
    }

    /// Multiplies these floats by an f32 scalar on their device, keeping their dtype. It starts no work, so it cannot
    /// fail.
    pub(crate) fn times(&self, factor: &Self) -> Self {
        if self.is_empty() {
            return self.clone();
        }
        let inputs = smallvec![self.view().clone(), factor.view_as(factor.layout().broadcast(self.shape()))];
        let (node, _) = Node::pending(Op::Map(Map::Binary(Binary::Mul)), inputs, self.dtype(), self.len());
        Self::from_parts(View { node, layout: Layout::contiguous(self.shape()) }, self.device(), None)
    }

    /// The value, if this is a constant.
    fn scalar(&self) -> Option<f64> {
        match &*self.view().node.state() {
            State::Pending { op: Op::Constant(word), .. } => Some(self.dtype().value(*word)),
            _ => None,
        }
    }

    /// Rounds this f16 tensor as storing it would. Scalars, and values inside a kernel, keep f32's precision until
    /// stored.
    fn rounded_to_half(&self) -> Result<Self> {
        match self.scalar() {
            Some(value) => Ok(self.full_like(value)),
            None => self.detach().cast(DType::F32)?.cast(DType::F16),
        }
    }

    fn map(op: Map, rule: Rule, inputs: &[&Self], dtype: DType) -> Result<Self> {
        let shape = inputs
            .iter()
            .try_fold(Shape::new(), |shape, input| broadcast_shapes(&shape, input.shape()))
            .ok_or_else(|| Error::invalid("", "the shapes do not broadcast"))?;
        let is_full =
            |x: &&&Self| x.shape() == &shape[..] && x.layout().dims().all(|(size, step)| size == 1 || step != 0);
        let device = inputs[0].device();
        // Keep a convolution's channels-last (NHWC) layout, which the next convolution wants too.
        if shape.len() == 4 && inputs.iter().find(is_full).is_some_and(|x| x.has_channels_last()) {
            let order = [0, 2, 3, 1];
            let views = inputs.iter().map(|x| x.view_as(x.layout().broadcast(&shape).permute(&order))).collect();
            let result = Self::record(Op::Map(op), views, dtype, &order.map(|axis| shape[axis]), device)?;
            return Ok(result.permuted(&inverse(&order)).made_by(rule, inputs));
        }
        let views = inputs.iter().map(|input| input.view_as(input.layout().broadcast(&shape))).collect();
        Ok(Self::record(Op::Map(op), views, dtype, &shape, device)?.made_by(rule, inputs))
    }

    /// Whether these are channels-last (NHWC) images with more than one pixel and more than one channel.
    pub(super) fn has_channels_last(&self) -> bool {
        let (&[.., channels, down, across], &[.., 1, _, _]) = (self.shape(), &self.layout().strides[..]) else {
            return false;
        };
        channels > 1 && down * across > 1
    }
}
