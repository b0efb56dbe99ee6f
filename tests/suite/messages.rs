//! What a user reads: errors, and printed tensors.

use tilegrad::{AttentionOptions, ConvOptions, CrossEntropyOptions, DType, Device, PoolOptions, Result, Tensor};

use crate::devices::gpu;

#[test]
fn a_wrong_call_names_its_op_the_cause_and_the_callers_shapes() -> Result<()> {
    let device = Device::cpu();
    let a = Tensor::ones([2, 3], &device)?;
    let b = Tensor::ones([4, 2], &device)?;
    let vector = Tensor::ones([3], &device)?;
    let image = Tensor::ones([1, 2, 3, 3], &device)?;
    let labels = Tensor::new([0, 1, 2], &device)?;
    let conv = |options| image.conv2d(&image, options);
    let calls = [
        (
            a.matmul(&b),
            "matmul: inner sizes 3 and 4 differ (transpose_a = false, transpose_b = false); given f32 [2, 3], f32 [4, 2]",
        ),
        (a.matmul(&vector), "matmul: both operands need rank 2 or more; dot takes vectors; given f32 [2, 3], f32 [3]"),
        (&a + &b, "add: the shapes do not broadcast; given f32 [2, 3], f32 [4, 2]"),
        (a.gt(&b), "gt: the shapes do not broadcast; given f32 [2, 3], f32 [4, 2]"),
        (a.clamp(0, &b), "clamp: the shapes do not broadcast; given f32 [2, 3], f32 [], f32 [4, 2]"),
        ((&a + &b) * &a, "add: the shapes do not broadcast"),
        (a.mean(2), "mean: axis 2 is out of range for rank 2; given f32 [2, 3]"),
        (a.std([1, -1], 1), "std: axis 1 appears twice in [1, -1]"),
        (a.softmax(-3), "softmax: axis -3 is out of range for rank 2"),
        (a.slice(0, ..0)?.max(0), "max: there are no elements along axes [0]"),
        (a.reshape([4, -1]), "reshape: 6 elements do not fill [4, -1]"),
        (a.reshape([1, 1, 1, 1, 1, 1, 1, 2, 3]), "reshape: the result has rank 9, past the limit of 8"),
        (a.permute([0]), "permute: [0] does not name each of the 2 axes"),
        (a.broadcast_to([3, 3]), "broadcast_to: cannot reach [3, 3]"),
        (a.select(0, 2), "select: index 2 is out of range for size 2"),
        (a.where_cond(1, 0), "where_cond: the condition must be bool"),
        (a.take(0, &vector), "take: indices must be i32; given f32 [2, 3], f32 [3]"),
        (a.cross_entropy(&labels), "cross_entropy: the labels must have shape [2]; given f32 [2, 3], i32 [3]"),
        (a.layer_norm(&a, &vector, 1e-5), "layer_norm: the weight and bias must have shape [3]"),
        (a.attention(&b, &b, AttentionOptions::new()), "attention: the queries and keys differ in width"),
        (a.slice_update(0, 1, &a), "slice_update: 2 values from 1 overrun axis 0"),
        (a.max_pool2d(3), "max_pool2d: a window of [3, 3] does not fit in [2, 3]"),
        (conv(ConvOptions::new().groups(2)), "conv2d: 2 channels in 2 groups do not fit 1 filters of 2 channels"),
        (conv(ConvOptions::new().stride(0)), "conv2d: window [3, 3], stride [0, 0]"),
        (
            Tensor::concat(&[&a, &b], 0),
            "concat: the shapes differ on an axis other than 0; given f32 [2, 3], f32 [4, 2]",
        ),
        (Tensor::einsum("ij,jk", &[&a, &b]), "einsum: a letter of \"ij,jk\" has two different sizes"),
        (Tensor::new(vec![vec![1], vec![]], &device), "Tensor::new: the rows have different lengths"),
        (Tensor::from_slice(&[1.0], [2], &device), "from_slice: shape [2] holds 2 elements, but there are 1"),
        (Tensor::zeros([1 << 16, 1 << 16], &device), "zeros: shape [65536, 65536] is past the limit"),
        (Tensor::arange(0, 5, 0, &device), "arange: cannot step from 0 to 5 by 0"),
        (Tensor::bernoulli([1], 1.5, &device), "bernoulli: probability 1.5 is not between 0 and 1"),
        (labels.with_grad(), "with_grad: only floats have gradients; given i32 [3]"),
        (a.add(Tensor::ones([3], &gpu())), "add: the tensors are on different devices, cpu and "),
        (
            a.add(Tensor::ones([3], &Device::cpu())),
            "add: the tensors are on two devices that were opened apart, both cpu",
        ),
    ];
    for (result, start) in calls {
        let message = result.expect_err(start).to_string();
        assert!(message.starts_with(start), "got {message:?}, want {start:?}");
    }
    assert_eq!(a.item::<f32>().unwrap_err().to_string(), "item: f32 [2, 3] does not have exactly one element");
    assert_eq!(a.to_vec::<i32>().unwrap_err().to_string(), "to_vec: f32 [2, 3] cannot be read as i32; cast it first");
    assert!(
        a.with_grad()?.backward().unwrap_err().to_string().starts_with("backward: needs a tensor with one element")
    );
    Ok(())
}

/// Whatever is accepted must also be readable and differentiable; whatever is not must be an error, not a panic.
#[test]
fn extreme_arguments_never_panic() -> Result<()> {
    let device = Device::cpu();
    let shapes: [&[usize]; 9] = [&[], &[0], &[1], &[3], &[2, 0], &[2, 3], &[0, 2, 2, 2], &[2, 2, 0, 2], &[2, 2, 3, 3]];
    let mut accepted = 0;
    let mut refused = 0;
    for (shape, dtype) in
        shapes.into_iter().flat_map(|shape| [DType::F32, DType::I32, DType::Bool].map(|dtype| (shape, dtype)))
    {
        let x = Tensor::rand(shape, &device)?.cast(dtype)?;
        let x = if dtype.is_float() { x.with_grad()? } else { x };
        for n in [0, 1, 2, 1 << 31, 1 << 32, usize::MAX / 2, usize::MAX / 2 + 1, usize::MAX] {
            for result in calls_with(&x, n) {
                let Ok(y) = result else {
                    refused += 1;
                    continue;
                };
                assert_eq!(y.to_vec::<f32>()?.len(), y.len());
                if x.requires_grad() {
                    assert_eq!(y.vjp(&y.ones_like(), &[&x])?[0].to_vec::<f32>()?.len(), x.len());
                }
                accepted += 1;
            }
        }
    }
    assert!(accepted > 1000 && refused > 1000, "{accepted} and {refused}");
    Ok(())
}

fn calls_with(x: &Tensor, n: usize) -> Vec<Result<Tensor>> {
    let axis = n as isize;
    let device = x.device();
    let conv = ConvOptions::new();
    let indices = Tensor::from_slice(&vec![0; x.len()], x.shape(), device).unwrap();
    let filters = Tensor::ones([2, 2, 2, 2], device).unwrap();
    let mut calls = vec![
        x.reshape([n, n]),
        x.reshape([axis, -1]),
        x.flatten(axis),
        x.unsqueeze(axis),
        x.squeeze(axis),
        x.transpose(axis, 0),
        x.broadcast_to([n, 2, 3]),
        x.slice(0, axis..),
        x.slice_step(-1, ..axis, n),
        x.select(0, axis),
        x.split(0, [n, 1]).map(|mut parts| parts.remove(0)),
        x.flip(axis),
        x.tile([n, n]),
        x.pad(&[[n, n]], 0.0),
        x.upsample_nearest2d(n),
        x.slice_update(0, n, x),
        x.tril(n as isize),
        x.triu(isize::MIN),
        x.take(axis, &indices),
        x.take_along_axis(axis, &indices),
        x.scatter(axis, &indices, x),
        x.normalize(axis),
        x.index_add(axis, &indices, x),
        indices.one_hot(n),
        x.topk(-1, n).map(|(values, _)| values),
        x.roll(axis, isize::MIN),
        x.repeat_interleave(axis, n),
        x.adaptive_avg_pool2d(n),
        x.norm(axis),
        x.prod(axis),
        x.amax(axis),
        x.argmin(axis),
        x.var(axis, n),
        x.logsumexp(axis),
        x.cumsum(axis),
        x.cumprod(axis),
        x.categorical(axis),
        x.sort(axis).map(|(values, _)| values),
        x.log_softmax(axis),
        x.layer_norm(x, x, 0.0),
        indices.sum(-1).and_then(|labels| x.cross_entropy_with(&labels, CrossEntropyOptions::new().ignore(n as i32))),
        x.matmul_transposed(x, n == 0, n == 1),
        x.dot(x),
        x.attention(x, x, AttentionOptions::new().causal(n == 0)),
        Tensor::einsum("...i,...j", &[x, x]),
        Tensor::stack(&[x, x], axis),
        Tensor::eye(n, device),
        Tensor::linspace(0.0, 1.0, n, device),
        Tensor::randn([n, n], device),
    ];
    for pool in [PoolOptions::new(n), PoolOptions::new(2).stride(n), PoolOptions::new(n).padding(n / 2)] {
        calls.extend([x.max_pool2d(pool), x.avg_pool2d(pool)]);
    }
    let one_sided = conv.uneven_padding([[n, 0], [0, n]]);
    for options in
        [conv.stride(n), conv.padding(n), one_sided, conv.dilation(n), conv.groups(n), conv.output_padding(n)]
    {
        calls.extend([x.conv2d(&filters, options), filters.conv2d(x, options), x.conv_transpose2d(&filters, options)]);
    }
    calls
}

#[test]
fn tensors_print_as_in_numpy() -> Result<()> {
    let device = Device::cpu();
    let matrix = Tensor::new([[1.0, -2.5], [30.0, f64::NAN]], &device)?;
    assert_eq!(format!("{matrix:?}"), "f32 [2, 2]");
    assert_eq!(matrix.to_string(), "[[ 1.0 -2.5]\n [30.0  nan]]");
    assert_eq!(format!("{:.2}", matrix.select(0, 0)?), "[ 1.00 -2.50]");
    assert_eq!(Tensor::new([1e-6, 2.0], &device)?.to_string(), "[1.0000e-6  2.0000e0]");
    assert_eq!(Tensor::new([true, false], &device)?.to_string(), "[ true false]");
    assert_eq!(Tensor::new(3.0, &device)?.to_string(), "3.");
    assert_eq!(Tensor::zeros([0, 2], &device)?.to_string(), "[]");
    assert_eq!(Tensor::arange(0, 4, 1, &device)?.reshape([2, 1, 2])?.to_string(), "[[[0 1]]\n\n [[2 3]]]");
    assert_eq!(Tensor::arange(0, 2000, 1, &gpu())?.to_string(), "[   0    1    2 ... 1997 1998 1999]");
    Ok(())
}

#[test]
fn printing_a_failed_tensor_shows_the_error() -> Result<()> {
    let device = Device::cpu();
    let failed = Tensor::ones([2], &device)?.take(0, &Tensor::new([1], &device)?.add(5)?)?;
    assert!(failed.to_string().starts_with("<f32 [1]: take: "), "{failed}");
    Ok(())
}
