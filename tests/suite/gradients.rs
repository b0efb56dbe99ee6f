//! Every differentiable op against finite differences, to the first and the second order.

use tilegrad::{
    AttentionOptions, ConvOptions, CrossEntropyOptions, DType, Device, KeepDims, PoolOptions, Result, Tensor, gradcheck,
};

use crate::array::Array;
use crate::devices::{gpu, on_every_tiling};

struct Case {
    name: &'static str,
    shapes: &'static [&'static [usize]],
    function: fn(&[Tensor]) -> Result<Tensor>,
}

macro_rules! cases {
    ($(|$($x:ident: $shape:tt),+| $body:expr;)+) => {
        &[$(Case {
            name: stringify!($body),
            shapes: &[$(&$shape),+],
            function: |inputs| {
                let [$($x),+] = inputs else { unreachable!() };
                $body
            },
        }),+]
    };
}

const ELEMENTWISE: &[Case] = cases! {
    |x: [8]| x.neg();
    |x: [8]| x.abs();
    |x: [8]| x.square();
    |x: [8]| x.add(2)?.reciprocal();
    |x: [8]| x.relu();
    |x: [8]| x.leaky_relu(0.2);
    |x: [8]| x.elu();
    |x: [20]| x.sign()?.add(x.floor())?.add(x.ceil())?.add(x.round())?.mul(x);
    |x: [8]| x.exp();
    |x: [8]| x.expm1();
    |x: [8]| x.add(2)?.log();
    |x: [8]| x.log1p();
    |x: [8]| x.add(2)?.sqrt();
    |x: [8]| x.add(2)?.rsqrt();
    |x: [20]| x.mul(3)?.sin();
    |x: [20]| x.mul(3)?.cos();
    |x: [20]| x.mul(3)?.tanh();
    |x: [20]| x.mul(3)?.sigmoid();
    |x: [20]| x.mul(3)?.log_sigmoid();
    |x: [20]| x.mul(3)?.softplus();
    |x: [20]| x.mul(3)?.silu();
    |x: [20]| x.mul(3)?.erf();
    |x: [20]| x.mul(3)?.gelu();
    |x: [20]| x.mul(3)?.gelu_tanh();
    |x: [8]| x.clamp(-0.2, 0.1);
    |x: [8]| x.pow(3);
    |a: [2, 3], b: [3]| a + b;
    |a: [2, 1], b: [3]| a - b;
    |a: [2, 3], b: []| a * b;
    |a: [3], b: [2, 3]| a / (b + 2);
    |a: [2, 3], b: [3]| a.add(2)?.pow(b);
    |a: [4], b: [4]| a.add(5)?.remainder(b + 2);
    |a: [4], b: [4]| a.add(5)?.floor_div(b + 2)? * a;
    |a: [2, 3], b: [3]| a.maximum(b);
    |a: [2, 3], b: [2, 1]| a.minimum(b);
    |a: [2, 3], b: [3]| a.gt(0)?.where_cond(a, b);
};

const MOVEMENT: &[Case] = cases! {
    |x: [2, 3]| x.t()?.reshape([2, -1]);
    |x: [2, 3, 2]| x.permute([2, 0, 1])?.flatten(1);
    |x: [2, 1]| x.broadcast_to([3, 2, 4]);
    |x: [2, 1]| x.squeeze(1)?.unsqueeze(0);
    |x: [3, 5]| x.slice_step(1, 1.., 2)?.flip([0, 1]);
    |x: [3, 4]| x.select(0, -1)? * x.slice(0, ..2);
    |x: [2, 4]| x.chunk(1).and_then(|[a, b]| a * b);
    |x: [2, 3]| Ok(x.split(1, [1, 2])?.remove(1));
    |x: [2, 3]| x.roll(1, -1)?.repeat_interleave(0, 2);
    |x: [2, 3]| x.tile([2, 1, 2]);
    |x: [2, 3]| x.upsample_nearest2d([2, 3]);
    |x: [2, 3]| x.pad(&[[1, 0], [2, 1]], 0.5);
    |x: [3, 4]| x.tril(1)? - x.triu(-1);
    |a: [2, 1], b: [2, 3]| Tensor::concat(&[a, b, a], 1);
    |a: [3], b: [3]| Tensor::stack(&[a, b], -1);
    |x: [2, 5], new: [2, 2]| x.slice_update(1, 2, new);
    |x: [4, 2]| x.take(0, &Tensor::new([[3, 0], [-1, 3]], x.device())?);
    |x: [3, 4]| x.take_along_axis(1, &Tensor::new([[1, 1], [0, -1]], x.device())?);
    |x: [2, 3], more: [2, 3]| x.index_add(1, &Tensor::new([2, 0, 2], x.device())?, more);
    |x: [2, 5]| Ok(x.topk(-1, 3)?.0);
    |x: [3]| x.to_device(&Device::cpu())?.square()?.to_device(x.device());
};

const REDUCTIONS: &[Case] = cases! {
    |x: [2, 3, 2]| x.sum([0, 2]);
    |x: [2, 3]| x.mean(KeepDims(1));
    |x: [3, 2, 2]| x.add(1)?.prod([0, 2]);
    |x: [3, 4]| x.max(0);
    |x: [3, 4]| x.min(..);
    |x: [3, 4]| x.amax(1);
    |x: [3, 4]| x.amin(KeepDims(0));
    |x: [3, 4]| x.logsumexp(1);
    |x: [3, 4]| x.var(0, 1);
    |x: [3, 4]| x.std(1, 0);
    |x: [3, 4]| x.norm(1);
    |x: [2, 5]| x.cumsum(1);
    |x: [5, 2]| x.cumprod(0);
    |x: [4, 2]| Ok(x.sort(0)?.0);
    |x: [2, 3], fill: [3]| x.masked_fill(&Tensor::new([true, false, true], x.device())?, fill);
    |x: [4], y: [4]| x.l1_loss(y);
    |q: [3, 2], k: [2, 2]| q.attention(k, k, AttentionOptions::new().causal(true).visible(&Tensor::new(true, q.device())?));
    |x: [3], end: [2, 3], weight: [2, 1]| x.lerp(end, weight);
    |x: [3, 4]| x.mul(3)?.softmax(-1);
    |x: [3, 4]| x.mul(3)?.log_softmax(0);
    |x: [2, 6], weight: [6], bias: [6]| x.layer_norm(weight, bias, 1e-5);
    |x: [3, 4]| x.mul(3)?.cross_entropy(&Tensor::new([2, -100, 0], x.device())?);
    |x: [2, 4, 4]| x.max_pool2d(2);
    |x: [5, 4]| x.max_pool2d(PoolOptions::new(3).stride(2).padding(1));
    |x: [3, 4]| x.cross_entropy_with(&Tensor::new([2, -100, 0], x.device())?, CrossEntropyOptions::new().label_smoothing(0.2));
    |x: [4], y: [4]| x.mul(0.5)?.add(0.5)?.binary_cross_entropy(&y.add(0.5)?);
    |x: [5, 3]| x.adaptive_avg_pool2d([3, 4]);
    |x: [2, 4, 5]| x.avg_pool2d(2);
    |x: [4, 4]| x.avg_pool2d(PoolOptions::new(3).stride(1).padding(1));
};

const MATMULS: &[Case] = cases! {
    |a: [2, 3], b: [3, 4]| a.matmul(b);
    |a: [2, 2, 3], b: [4, 3]| a.matmul_transposed(b, false, true);
    |a: [3, 2], b: [2, 3, 4]| a.matmul_transposed(b, true, false);
    |a: [2, 1, 3, 2], b: [2, 2, 3]| a.matmul_transposed(b, true, true);
};

const PRODUCTS: &[Case] = cases! {
    |a: [3], b: [3, 2]| a.dot(b);
    |a: [3], b: [2]| a.outer(b);
    |a: [2, 3], b: [3, 3], c: [3]| Tensor::einsum("ij,jj,k->ki", &[a, b, c]);
    |x: [2, 2, 3, 4], w: [2, 2, 2, 3]| x.conv2d(w, ConvOptions::new().padding(1));
    |x: [1, 2, 5, 4], w: [4, 1, 2, 2]| x.conv2d(w, ConvOptions::new().stride(2).dilation([2, 1]).groups(2));
    |x: [1, 2, 3, 3], w: [2, 1, 2, 1]| x.conv2d(w, ConvOptions::new().uneven_padding([[3, 0], [0, 2]]).groups(2));
    |x: [2, 2, 5], w: [3, 2, 2]| x.conv1d(w, ConvOptions::new().stride(2).padding(1));
    |x: [1, 2, 2, 3], w: [2, 2, 3, 3]| x.conv_transpose2d(w, ConvOptions::new().stride(2).padding(1).output_padding(1));
    |q: [2, 3, 2], k: [4, 2], v: [2, 4, 3]| q.attention(k, v, AttentionOptions::new());
    |x: [4, 3]| x.attention(x, x, AttentionOptions::new().causal(true));
};

const ALL: [&[Case]; 5] = [ELEMENTWISE, MOVEMENT, REDUCTIONS, MATMULS, PRODUCTS];

on_every_tiling!(reductions, matmuls);

fn reductions(device: &Device) -> Result<()> {
    first_order(REDUCTIONS, device)
}

fn matmuls(device: &Device) -> Result<()> {
    first_order(MATMULS, device)
}

#[test]
fn other_products() -> Result<()> {
    first_order(PRODUCTS, &Device::cpu())?;
    first_order(PRODUCTS, &gpu())
}

#[test]
fn elementwise_ops() -> Result<()> {
    first_order(ELEMENTWISE, &Device::cpu())?;
    first_order(ELEMENTWISE, &gpu())
}

#[test]
fn movement_ops() -> Result<()> {
    first_order(MOVEMENT, &Device::cpu())?;
    first_order(MOVEMENT, &gpu())
}

/// The rules are tensor expressions that know nothing of devices, so the CPU alone shows them right.
#[test]
fn gradients_of_gradients() -> Result<()> {
    ALL.iter().try_for_each(|cases| second_order(cases, &Device::cpu()))
}

#[test]
fn gradients_of_gradients_on_the_gpu() -> Result<()> {
    let names = [".tanh(", ".take(", ".cross_entropy(", ".matmul("];
    let cases = ALL.into_iter().flatten();
    let mut chosen = cases.filter(|case| names.iter().any(|name| case.name.contains(name)));
    chosen.try_for_each(|case| second_order(std::slice::from_ref(case), &gpu()))
}

/// `backward` takes shortcuts through what the forward pass kept, which `vjp` does not.
#[test]
fn backward_agrees_with_vjp() -> Result<()> {
    for case in ALL.into_iter().flatten() {
        let inputs = case.inputs(&Device::cpu())?;
        let loss = case.loss(&inputs)?;
        let wanted = loss.grad(&inputs.iter().collect::<Vec<_>>())?;
        let found = loss.backward()?;
        for (input, wanted) in inputs.iter().zip(&wanted) {
            Array::read(wanted).assert_matches(found.wrt(input).unwrap(), 1e-5, case.name);
        }
    }
    Ok(())
}

/// A constant takes no memory, so all of its elements share one place: that must not merge their gradients.
#[test]
fn a_constant_input_has_the_gradient_of_a_stored_one() -> Result<()> {
    let device = Device::cpu();
    for case in ALL.into_iter().flatten() {
        let gradients = |make: &dyn Fn(&[usize]) -> Result<Tensor>| {
            let inputs = case.shapes.iter().map(|shape| make(shape)?.with_grad()).collect::<Result<Vec<_>>>()?;
            let result = (case.function)(&inputs)?;
            result.vjp(&Array::random(1, result.shape()).on(&device), &inputs.iter().collect::<Vec<_>>())
        };
        let stored = gradients(&|shape| Ok(Array::from_fn(shape, |_| 0.25).on(&device)))?;
        for (stored, constant) in stored.iter().zip(gradients(&|shape| Tensor::full(shape, 0.25, &device))?) {
            Array::read(stored).assert_matches(&constant, 1e-5, case.name);
        }
    }
    Ok(())
}

#[test]
fn a_cast_to_f16_passes_the_gradient_back_as_f32() -> Result<()> {
    let x = Tensor::new([0.5, -2.0], &Device::cpu())?.with_grad()?;
    let gradient = x.cast(DType::F16)?.square()?.sum(..)?.grad(&[&x])?.remove(0);
    assert_eq!((gradient.dtype(), gradient.to_vec::<f32>()?), (DType::F32, vec![1.0, -4.0]));
    Ok(())
}

fn first_order(cases: &[Case], device: &Device) -> Result<()> {
    cases.iter().try_for_each(|case| case.check(case.function, device))
}

fn second_order(cases: &[Case], device: &Device) -> Result<()> {
    cases.iter().try_for_each(|case| {
        let slopes = |inputs: &[Tensor]| {
            let gradients = case.loss(inputs)?.grad(&inputs.iter().collect::<Vec<_>>())?;
            Tensor::concat(&gradients.iter().map(|gradient| gradient.flatten(0)).collect::<Result<Vec<_>>>()?, 0)
        };
        case.check(slopes, device)
    })
}

impl Case {
    fn check(&self, function: impl Fn(&[Tensor]) -> Result<Tensor>, device: &Device) -> Result<()> {
        let checked = gradcheck(&self.inputs(device)?.iter().collect::<Vec<_>>(), function);
        checked.unwrap_or_else(|error| panic!("{} on {device}: {error}", self.name));
        Ok(())
    }

    /// Curved, so that even a linear op's rule has a second derivative to get right.
    fn loss(&self, inputs: &[Tensor]) -> Result<Tensor> {
        let result = (self.function)(inputs)?;
        result.add(Array::random(7, result.shape()).on(result.device()))?.sin()?.sum(..)
    }

    /// Shuffled points of a grid that misses 0 and every half, so that no step crosses a tie or a kink.
    fn inputs(&self, device: &Device) -> Result<Vec<Tensor>> {
        let total: usize = self.shapes.iter().map(|shape| shape.iter().product::<usize>()).sum();
        let keys = Array::random(5, &[total]).data;
        let spacing = if total <= 24 { 0.1 } else { 0.025 };
        let rank = |key: &f64| keys.iter().filter(|other| *other < key).count() as f64;
        let mut values = keys.iter().map(|key| (rank(key) - (total / 2) as f64 + 0.5) * spacing);
        let input = |shape: &&[usize]| {
            let data = values.by_ref().take(shape.iter().product()).collect();
            Array { shape: shape.to_vec(), data }.on(device).with_grad()
        };
        self.shapes.iter().map(input).collect()
    }
}
