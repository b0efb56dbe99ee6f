//! Small programs that between them reach every kernel family and variant.

use anyhow::Result;

use crate::cli::bench::cases::noise;
use crate::nn::{Layer, Linear, Lora, LoraOptions, Module, RmsNorm};
use crate::{ConvOptions, DType, Device, KeepDims, Param, PoolOptions, Tensor};

pub struct ProbeGroup {
    pub name: &'static str,
    /// The type that its results are rounded to.
    pub dtype: DType,
    pub probes: fn() -> Vec<Probe>,
}

pub const GROUPS: &[ProbeGroup] = &[
    ProbeGroup { name: "elementwise", dtype: DType::F32, probes: elementwise },
    ProbeGroup { name: "special values", dtype: DType::F32, probes: special_values },
    ProbeGroup { name: "reductions", dtype: DType::F32, probes: reductions },
    ProbeGroup { name: "fused rows", dtype: DType::F32, probes: fused_rows },
    ProbeGroup { name: "matmul", dtype: DType::F32, probes: matmul },
    ProbeGroup { name: "convolution", dtype: DType::F32, probes: convolution },
    ProbeGroup { name: "gather and scatter", dtype: DType::F32, probes: indexing },
    ProbeGroup { name: "integers", dtype: DType::F32, probes: integers },
    ProbeGroup { name: "random draws", dtype: DType::F32, probes: random_draws },
    ProbeGroup { name: "adapters", dtype: DType::F32, probes: adapters },
    ProbeGroup { name: "f16", dtype: DType::F16, probes: half_precision },
];

pub type Results = crate::Result<Vec<Tensor>>;
type Program = Box<dyn Fn(&[Tensor]) -> Results>;

/// A function of pseudo-random inputs, whose results on a GPU are compared with the CPU's.
pub struct Probe {
    pub name: String,
    shapes: Vec<Vec<usize>>,
    program: Program,
    /// The error allowed on top of the usual tolerance, as a share of a result's largest element.
    pub extra_tolerance: f32,
}

impl Probe {
    pub fn with_extra_tolerance(self, extra_tolerance: f32) -> Self {
        Self { extra_tolerance, ..self }
    }

    pub fn results(&self, device: &Device) -> Result<Vec<Tensor>> {
        let input = |(seed, shape): (u32, &Vec<usize>)| Ok(Tensor::from_slice(&noise(seed, shape)?, shape, device)?);
        device.set_seed(0);
        let inputs = (1..).zip(&self.shapes).map(input).collect::<Result<Vec<_>>>()?;
        Ok((self.program)(&inputs)?)
    }
}

pub fn probe<const N: usize>(
    name: impl std::fmt::Display,
    shapes: [&[usize]; N],
    program: impl Fn(&[Tensor; N]) -> Results + 'static,
) -> Probe {
    Probe {
        name: format!("{name} of {shapes:?}"),
        extra_tolerance: 0.0,
        shapes: shapes.map(<[usize]>::to_vec).into(),
        program: Box::new(move |inputs| program(&std::array::from_fn(|index| inputs[index].clone()))),
    }
}

/// The gradient of each input, as training would compute it, followed by the function's result.
pub fn with_gradients<const N: usize>(
    inputs: &[Tensor; N],
    function: impl Fn(&[Tensor; N]) -> crate::Result<Tensor>,
) -> Results {
    let mut tracked = inputs.clone();
    for input in &mut tracked {
        *input = input.with_grad()?;
    }
    let result = function(&tracked)?;
    let dy = Tensor::uniform(result.shape(), -1.0, 1.0, &Device::cpu())?.to_device(result.device())?;
    let mut results = crate::no_grad(|| result.vjp(&dy, &tracked.each_ref()))?;
    results.push(result);
    Ok(results)
}

/// Evaluates the results together, so that they share a few shaders.
fn together(results: impl IntoIterator<Item = crate::Result<Tensor>>) -> Results {
    let results = results.into_iter().collect::<Results>()?;
    crate::eval(&results)?;
    Ok(results)
}

fn unary_ops(x: &Tensor) -> Results {
    let exact = [Tensor::neg, Tensor::abs, Tensor::sign, Tensor::relu, Tensor::floor, Tensor::ceil, Tensor::round];
    let powers = [Tensor::exp, Tensor::expm1, Tensor::log, Tensor::log1p, Tensor::sqrt, Tensor::rsqrt];
    let curves = [Tensor::tanh, Tensor::sigmoid, Tensor::softplus, Tensor::erf];
    let tests = [Tensor::is_nan, Tensor::is_inf, Tensor::is_finite];
    together(exact.iter().chain(&powers).chain(&curves).chain(&tests).map(|op| op(x)))
}

fn binary_ops(a: &Tensor, b: &Tensor) -> Results {
    together([a + b, a - b, a * b, a / b, a.maximum(b), a.minimum(b), a.eq(b), a.ne(b), a.lt(b), a.le(b)])
}

fn elementwise() -> Vec<Probe> {
    vec![
        probe("unary ops", [&[4096]], |[x]| unary_ops(&x.mul(4)?)),
        probe("activations", [&[1023]], |[x]| {
            let x = x.mul(3)?;
            together([x.sin(), x.cos(), x.silu(), x.gelu(), x.gelu_tanh(), x.elu()])
        }),
        probe("binary ops", [&[33, 65], &[65]], |[a, b]| binary_ops(a, b)),
        probe("powers and remainders", [&[99], &[99]], |[a, b]| {
            together([a.abs()?.pow(b), a.pow(3), a.mul(64)?.remainder(-8), a.mul(64)?.floor_div(8)])
        }),
        probe("views", [&[7, 9, 11], &[11, 1, 7]], |[a, b]| together([a.permute([2, 1, 0])?.flip(1)? * b])),
        probe("a long multiply", [&[300_001], &[300_001]], |[a, b]| together([a * b])),
        probe("writes to regions", [&[30, 8], &[30, 5]], |[a, b]| {
            together([Tensor::concat(&[a, b], 1), a.pad(&[[1, 2], [3, 0]], 0.5), a.slice_update(1, 2, b), a.cumsum(0)])
        }),
    ]
}

fn special_values() -> Vec<Probe> {
    const VALUES: [f32; 11] = [f32::NAN, f32::INFINITY, -f32::INFINITY, 0.0, 1.0, -1.0, 0.5, -2.0, 3.0, 200.0, -200.0];
    let values = |x: &Tensor| Tensor::new(VALUES, x.device());
    vec![
        probe("unary ops", [&[]], move |[x]| unary_ops(&values(x)?)),
        probe("binary ops", [&[]], move |[x]| binary_ops(&values(x)?.unsqueeze(1)?, &values(x)?)),
        probe("casts", [&[]], move |[x]| together([values(x)?.cast(DType::I32), values(x)?.cast(DType::Bool)])),
        probe("rows", [&[11, 11]], move |[x]| {
            let rows = Tensor::eye(11, x.device())?.gt(0)?.where_cond(values(x), x)?;
            together([rows.max(1), rows.min(0), rows.argmax(1), rows.softmax(1)])
        }),
    ]
}

fn reductions() -> Vec<Probe> {
    let shapes: [(&[usize], isize); 7] = [
        (&[300, 3], 1),
        (&[70, 512], 1),
        (&[33, 1001], 1),
        (&[512, 128], 0),
        (&[9, 301, 35], 1),
        (&[2, 150_001], 1),
        (&[150_001, 2], 0),
    ];
    let sum_and_max = |(shape, axis)| {
        probe(format!("sum and max over axis {axis}"), [shape], move |[x]| together([x.abs()?.sum(axis), x.max(axis)]))
    };
    let others =
        probe("min, argmax and prod", [&[6, 20, 7]], |[x]| together([x.min([0, 2]), x.argmax(1), x.add(2)?.prod(2)]));
    shapes.into_iter().map(sum_and_max).chain([others]).collect()
}

fn fused_rows() -> Vec<Probe> {
    vec![
        probe("softmax", [&[65, 10]], |x| with_gradients(x, |[x]| x.softmax(1))),
        probe("softmax", [&[3, 50_257]], |[x]| together([x.softmax(1)])),
        probe("log_softmax down", [&[100, 33]], |[x]| together([x.log_softmax(0)])),
        // An f32 this large has steps of 1/16, so a sum that fast math has regrouped is far off.
        probe("log_softmax, far from zero", [&[9, 33]], |[x]| together([x.add(1e6)?.log_softmax(1)])),
        probe("cross_entropy, far from zero", [&[9, 300]], |[x]| {
            with_gradients(&[x.add(1e6)?], |[x]| x.cross_entropy(&Tensor::arange(0, 9, 1, x.device())?))
        }),
        probe("layer_norm", [&[40, 128], &[128], &[128]], |x| with_gradients(x, |[x, w, b]| x.layer_norm(w, b, 1e-5))),
        probe("cross_entropy", [&[50, 257]], |x| {
            with_gradients(x, |[x]| x.cross_entropy(&Tensor::arange(0, 250, 5, x.device())?))
        }),
    ]
}

fn matmul() -> Vec<Probe> {
    let aligned_odd_and_narrow = [[128, 64, 128], [67, 35, 131], [130, 70, 10]];
    let vector_and_long_inner = [[1, 300, 257], [257, 300, 1], [3, 40_000, 2]];
    let mut probes = Vec::new();
    for [m, k, n] in [aligned_odd_and_narrow, vector_and_long_inner].concat() {
        for (transpose_a, transpose_b) in [(false, false), (false, true), (true, false), (true, true)] {
            let shapes: [&[usize]; 2] =
                [&if transpose_a { [k, m] } else { [m, k] }, &if transpose_b { [n, k] } else { [k, n] }];
            let name = format!("transposes {transpose_a} and {transpose_b}");
            probes
                .push(probe(name, shapes, move |[a, b]| together([a.matmul_transposed(b, transpose_a, transpose_b)])));
        }
    }
    probes.push(probe("batches", [&[3, 1, 40, 24], &[2, 24, 48]], |[a, b]| together([a.matmul(b)])));
    probes.push(probe("bias and relu", [&[300, 256], &[256, 64], &[64]], |[a, b, c]| {
        together([a.matmul(b)?.add(c)?.relu()])
    }));
    probes
}

fn convolution() -> Vec<Probe> {
    let options = ConvOptions::new().padding(1);
    vec![
        probe("conv2d", [&[2, 8, 12, 12], &[16, 8, 3, 3]], move |x| with_gradients(x, |[x, w]| x.conv2d(w, options))),
        probe("strided, dilated groups", [&[2, 4, 11, 9], &[6, 2, 3, 2]], move |x| {
            with_gradients(x, |[x, w]| x.conv2d(w, options.stride(2).dilation([2, 1]).groups(2)))
        }),
        probe("depthwise", [&[2, 6, 9, 8], &[6, 1, 3, 3]], move |x| {
            with_gradients(x, |[x, w]| x.conv2d(w, options.stride(2).groups(6)))
        }),
        probe("max_pool2d", [&[2, 3, 12, 12]], |x| with_gradients(x, |[x]| x.max_pool2d(2))),
        probe("avg_pool2d", [&[3, 9, 9]], |x| with_gradients(x, |[x]| x.avg_pool2d(PoolOptions::new(3).stride(2)))),
    ]
}

fn indexing() -> Vec<Probe> {
    let indices = |x: &Tensor, size: i32| x.detach().mul(size - 1)?.cast(DType::I32);
    vec![
        probe("take", [&[1100, 65], &[3, 200]], move |[table, at]| {
            with_gradients(std::array::from_ref(table), |[table]| table.take(0, &indices(at, 1100)?))
        }),
        probe("take_along_axis", [&[20, 9], &[20, 30]], move |[x, at]| {
            with_gradients(std::array::from_ref(x), |[x]| x.take_along_axis(1, &indices(at, 9)?))
        }),
        probe("an index out of range", [&[5]], move |[x]| {
            let refused = x.take(0, &indices(x, 5)?.add(10)?)?.to_vec::<f32>().is_err();
            together([Tensor::new(refused, x.device())])
        }),
    ]
}

fn integers() -> Vec<Probe> {
    let to_integers = |x: &Tensor, scale: i32| x.mul(scale)?.cast(DType::I32);
    vec![
        probe("arithmetic", [&[999], &[999]], move |[a, b]| {
            let a = to_integers(a, 1 << 30)?;
            let b = to_integers(b, 8)?;
            together([&a + &a, &a * &b, a.floor_div(&b), a.remainder(&b), a.pow(b.abs()), a.maximum(&b), a.lt(&b)])
        }),
        probe("reductions", [&[40, 300]], move |[x]| {
            let x = to_integers(x, 1 << 20)?;
            together([x.sum(1), x.min(KeepDims(0)), x.gt(1_040_000)?.any(1)])
        }),
        probe("matmul", [&[67, 35], &[35, 41]], move |[a, b]| {
            together([to_integers(a, 4096)?.matmul(&to_integers(b, 4096)?)])
        }),
    ]
}

fn random_draws() -> Vec<Probe> {
    vec![probe("uniform and normal", [&[5000]], |[x]| {
        together([x.rand_like()?.mul(1 << 24)?.cast(DType::I32), x.randn_like()])
    })]
}

/// Matmuls that share a pass or a dispatch: two layers with LoRA adapters on one input, and an RMSNorm before the
/// matmuls of a single token.
fn adapters() -> Vec<Probe> {
    let adapted = probe("two layers", [&[70, 40], &[48, 40], &[48, 40]], |[x, gate, up]| {
        let layers = vec![Linear::from_weights(gate, None)?, Linear::from_weights(up, None)?];
        let params = Lora::attach(&layers, LoraOptions::new(8))?.parameters();
        for param in &params {
            param.set(&Tensor::uniform(param.shape(), -0.3, 0.3, x.device())?)?;
        }
        let x = x.with_grad()?;
        let y = (layers[0].forward(&x)?.silu()? * layers[1].forward(&x)?)?;
        let values: Vec<Tensor> = params.iter().map(Param::value).chain([x]).collect();
        together(crate::no_grad(|| y.vjp(&y.cos()?, &Vec::from_iter(&values)))?.into_iter().map(Ok))
    });
    let token =
        probe("one token", [&[1, 96], &[96], &[80, 96], &[80, 96], &[24, 96]], |[x, scale, gate, up, other]| {
            let normalised = crate::no_grad(|| RmsNorm::new(96, x.device())?.forward(x))?.mul(scale)?;
            let project = |weight: &Tensor| normalised.matmul_transposed(weight, false, true);
            let results = [project(gate)?.silu()? * project(up)?, project(other)];
            drop(normalised);
            together(results)
        });
    vec![adapted, token]
}

fn half_precision() -> Vec<Probe> {
    let half = |x: &Tensor| {
        let half = x.cast(DType::F16)?;
        half.eval().map(|()| half)
    };
    vec![
        probe("elementwise", [&[33, 65], &[65]], move |[a, b]| together([half(a)?.mul(half(b))?.tanh()])),
        probe("rows", [&[9, 5000]], move |[x]| together([half(x)?.abs()?.sum(1), half(x)?.mul(0.5)?.log_softmax(1)])),
        probe("matmul", [&[128, 64], &[64, 128]], move |[a, b]| together([half(a)?.matmul(&half(b)?)])),
        probe("matmul", [&[67, 35], &[41, 35]], move |[a, b]| together([half(a)?.matmul(&half(b)?.t()?)])),
        probe("transposed matmul", [&[72, 40], &[48, 72]], move |[a, b]| {
            together([half(a)?.matmul_transposed(&half(b)?, true, true)])
        }),
        probe("conv2d", [&[2, 8, 9, 9], &[16, 8, 3, 3]], move |[x, w]| {
            with_gradients(&[half(x)?, half(w)?], |[x, w]| x.conv2d(w, ConvOptions::new().stride(2).padding(1)))
        }),
        probe("conv2d of an image", [&[2, 3, 9, 9], &[16, 3, 3, 3]], move |[x, w]| {
            with_gradients(&[half(x)?, half(w)?], |[x, w]| x.conv2d(w, ConvOptions::new().padding(1)))
        }),
        probe("take", [&[9, 7]], move |[x]| together([half(x)?.take(0, &Tensor::new([8, 0, 3], x.device())?)])),
    ]
}
