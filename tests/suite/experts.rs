//! The grouped matmul and mixtures of experts, against loops in f64 and finite differences.

use tilegrad::nn::{GroupedLinear, KvCache, Layer, Lora, LoraOptions, Merged, MixtureOfExperts, Module, Routing};
use tilegrad::{
    AdapterClass, DType, Device, DeviceOptions, Format, Grouping, Result, Tensor, checkpoint, eval, gradcheck, no_grad,
};

use crate::devices::{dry_run, gpu, growth, open, with_policy};
use crate::outcomes::{assert_fails, assert_within};

const EXPERTS: usize = 5;

/// For two picks of each token: unevenly with an expert that gets none, and then all to one.
fn routings(tokens: usize) -> [Vec<i32>; 2] {
    [(0..2 * tokens as i32).map(|row| [4, 0, 4, 3, 4, 4, 1][row as usize % 7]).collect(), vec![2; 2 * tokens]]
}

/// The result, and the gradients of `x` and of the weights.
fn by_loops(x: &Tensor, weights: &Tensor, dy: &Tensor, indices: &[i32]) -> Result<[Tensor; 3]> {
    let [_, outputs, inputs] = weights.dims()?;
    let [xs, ws, dys] = [x, weights, dy].map(|x| Vec::from_iter(x.to_vec::<f32>().unwrap().into_iter().map(f64::from)));
    let [mut y, mut dx, mut dw] = [dys.len(), xs.len(), ws.len()].map(|len| vec![0.0; len]);
    for (row, &expert) in indices.iter().enumerate() {
        for (output, input) in (0..outputs * inputs).map(|at| (at / inputs, at % inputs)) {
            let [at_x, at_y] = [row / 2 * inputs + input, row * outputs + output];
            let at_w = (expert as usize * outputs + output) * inputs + input;
            y[at_y] += xs[at_x] * ws[at_w];
            dx[at_x] += dys[at_y] * ws[at_w];
            dw[at_w] += dys[at_y] * xs[at_x];
        }
    }
    Ok([(y, dy), (dx, x), (dw, weights)]
        .map(|(values, like)| Tensor::new(values, &Device::cpu()).unwrap().reshape(like.shape()).unwrap()))
}

fn check(layer: &GroupedLinear, tokens: usize, dtype: DType) -> Result<()> {
    let device = layer.weight.device();
    let [_, outputs, inputs] = layer.weight.shape().try_into().unwrap();
    let x = Tensor::randn([tokens, inputs], device)?.cast(dtype)?.with_grad()?;
    let dy = Tensor::randn([tokens, 2, outputs], device)?.cast(dtype)?;
    for indices in routings(tokens) {
        let y = layer.forward(&x, &Grouping::new(&Tensor::from_slice(&indices, [tokens, 2], device)?, EXPERTS)?)?;
        let gradients = y.mul(&dy)?.sum(..)?.backward()?;
        let ours = [Some(&y), gradients.wrt(&x), gradients.get(&layer.weight)];
        assert_eq!(ours[2].is_some(), layer.weight.format().is_none());
        for (ours, right) in ours.into_iter().flatten().zip(by_loops(&x, &layer.weight.value(), &dy, &indices)?) {
            let tolerance = right.abs()?.max(..)?.item::<f32>()? * if dtype == DType::F16 { 4e-3 } else { 1e-5 };
            let what = format!("{tokens} tokens of {dtype} by {:?} on {device}", layer.weight.format());
            assert_within(&ours.cast(DType::F32)?.to_device(&Device::cpu())?, &right, tolerance, &what);
        }
    }
    Ok(())
}

#[test]
fn both_gradients_are_right_for_any_routing_and_size() -> Result<()> {
    for (device, dtype) in [
        (Device::cpu(), DType::F32),
        (Device::cpu(), DType::F16),
        (gpu(), DType::F32),
        (with_policy(AdapterClass::Amd), DType::F16),
    ] {
        for [tokens, inputs, outputs] in [[1, 1, 1], [70, 37, 2], [9, 8, 70]] {
            check(&GroupedLinear::new(EXPERTS, inputs, outputs, &device)?, tokens, dtype)?;
        }
    }
    Ok(())
}

#[test]
fn experts_may_be_in_any_format_and_any_number_of_slabs() -> Result<()> {
    let in_format = |format: Format, outputs: usize, device: &Device| -> Result<GroupedLinear> {
        let layer = GroupedLinear::new(EXPERTS, 256, outputs, device)?;
        layer.weight.pack(format).map(|()| layer)
    };
    for format in [Format::BF16, Format::Q8_0, Format::Q4_K] {
        for tokens in [2, 30] {
            check(&in_format(format, 13, &Device::cpu())?, tokens, DType::F32)?;
            check(&in_format(format, 13, &gpu())?, tokens, DType::F32)?;
        }
    }
    // Its bindings hold only a few of these.
    let streamed = in_format(Format::Q8_0, 200, &open(&DeviceOptions::new().constrained(true)))?;
    streamed.weight.keep_on_host()?;
    [2, 20].into_iter().try_for_each(|tokens| check(&streamed, tokens, DType::F32))
}

#[test]
fn second_derivatives_are_right() -> Result<()> {
    let device = Device::cpu();
    let grouping = Grouping::new(&Tensor::new([[0, 2], [2, 2], [1, 0]], &device)?, 4)?;
    let inputs = [Tensor::randn([3, 4], &device)?, Tensor::randn([4, 2, 4], &device)?];
    let gradients = |given: &[Tensor]| {
        let y = given[0].grouped_matmul(&given[1], &grouping)?.sin()?;
        let both = y.vjp(&y.ones_like(), &[&given[0], &given[1]])?;
        both[0].square()?.sum(..)?.add(both[1].square()?.sum(..))
    };
    gradcheck(&inputs.each_ref(), gradients)
}

#[test]
fn a_mixture_is_the_weighted_sum_of_its_top_experts() -> Result<()> {
    let device = Device::cpu();
    let mixture = MixtureOfExperts::new(6, 5, 4, 2, &device)?;
    let x = Tensor::randn([7, 6], &device)?;
    let probabilities = mixture.router.forward(&x)?.softmax(-1)?;
    let is_picked = probabilities.ge(probabilities.topk(-1, 2)?.0.slice(-1, 1..)?)?.cast(DType::F32)?;
    let weights = probabilities.mul(&is_picked)?;
    let [gate, up] = x.matmul(&mixture.gate_up_proj.weight.value().transpose(1, 2)?)?.chunk(-1)?;
    let each = gate.silu()?.mul(up)?.matmul(&mixture.down_proj.weight.value().transpose(1, 2)?)?;
    let right = each.mul(weights.t()?.div(weights.sum(-1))?.unsqueeze(-1))?.sum(0)?;
    let right_loss = is_picked.mean(0)?.mul(probabilities.mean(0))?.sum(..)?.mul(4)?;

    let (y, routing) = mixture.forward_with_routing(&x)?;
    assert_within(&y, &right, 1e-6, "the mixture");
    let loss = routing.balancing_loss()?;
    assert_within(&loss, &right_loss, 1e-6, "the balancing loss");
    let [ours, theirs] = [y.sum(..)?.add(loss)?, right.sum(..)?.add(right_loss)?].map(|sum| sum.backward().unwrap());
    for param in mixture.parameters() {
        assert_within(ours.get(&param).unwrap(), theirs.get(&param).unwrap(), 1e-5, "a gradient");
    }
    Ok(())
}

#[test]
fn adapters_of_experts_merge_and_load_again() -> Result<()> {
    let device = Device::cpu();
    let folder = tempfile::tempdir().unwrap();
    let [mixture, twin] = [(); 2].map(|()| MixtureOfExperts::new(6, 5, 4, 2, &device).unwrap());
    twin.load_state_dict(&mixture.state_dict())?;
    let lora = Lora::attach(&mixture, LoraOptions::new(3).targets(["router"]).expert_rank(2))?;
    for param in lora.parameters() {
        param.set(&Tensor::randn(param.shape(), &device)?.mul(0.2)?)?;
    }
    let x = Tensor::randn([7, 6], &device)?;
    let adapted = mixture.forward(&x)?;
    lora.save(&folder, None)?;
    Lora::load(&twin, &folder)?;
    assert_within(&twin.forward(&x)?, &adapted, 0.0, "loaded");
    let in_pieces = Merged::all(&mixture)?[0].rows(1..3)?;
    lora.merge()?;
    assert_within(&mixture.forward(&x)?, &adapted, 1e-5, "merged");
    assert_within(&mixture.down_proj.weight.rows(1..3)?, &in_pieces, 1e-6, "in pieces");
    Ok(())
}

#[test]
fn a_step_replays_whatever_the_routing_and_reads_nothing_back() -> Result<()> {
    let device = open(&DeviceOptions::new());
    let mixture = MixtureOfExperts::new(16, 8, 6, 2, &device)?;
    let step = |seed: f64| {
        let x = Tensor::from_slice(
            &Vec::from_iter((0..640).map(|at| (f64::from(at) * seed).sin() as f32)),
            [40, 16],
            &device,
        )
        .unwrap();
        let gradients = mixture.forward(&x).unwrap().sum(..).unwrap().backward().unwrap();
        eval(mixture.parameters().iter().map(|param| gradients.get(param).unwrap())).unwrap();
    };
    step(1.0);
    assert_eq!(growth(&device, |counters| counters.plans_built + counters.readbacks, || step(0.0)), 0);
    Ok(())
}

#[test]
fn recomputation_keeps_the_first_routing() -> Result<()> {
    let device = Device::cpu();
    let runs = std::sync::atomic::AtomicI32::new(0);
    let x = Tensor::new([[1.0, 0.0]], &device)?.with_grad()?;
    let y = checkpoint(&[&x], move |x| {
        // As rounding might, the second run favours the other expert.
        let favour = 9 * runs.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        let routing = Routing::top_k(&x[0].add(Tensor::new([0, favour], x[0].device()))?, 1)?;
        x[0].take_along_axis(1, routing.grouping.indices())
    })?;
    assert_eq!(y.sum(..)?.backward()?.wrt(&x).unwrap().to_vec::<f32>()?, [1.0, 0.0]);
    Ok(())
}

#[test]
fn no_expert_crosses_the_bus_for_a_decoded_token() -> Result<()> {
    for device in [open(&DeviceOptions::new()), dry_run(AdapterClass::Nvidia)] {
        let layer = GroupedLinear::new(EXPERTS, 256, 64, &device)?;
        layer.weight.pack(Format::Q4_K)?;
        let x = Tensor::randn([1, 256], &device)?;
        let grouping = Grouping::new(&Tensor::new([[3, 1]], &device)?, EXPERTS)?;
        let right = no_grad(|| layer.forward(&x, &grouping))?;
        right.eval()?;
        layer.weight.keep_on_host()?;
        let before = device.counters().uploaded_bytes;
        let y = KvCache::new(1).extend(1, |_| layer.forward(&x, &grouping))?;
        assert!(device.counters().uploaded_bytes - before < Format::Q4_K.bytes(64 * 256) as u64 / 4);
        if !device.is_dry_run() {
            assert_within(&y, &right, 1e-5, "on the host");
        }
    }
    Ok(())
}

#[test]
fn bad_shapes_and_indices_are_errors_and_no_rows_are_not() -> Result<()> {
    let device = Device::cpu();
    let weights = Tensor::ones([3, 2, 4], &device)?.with_grad()?;
    let grouping =
        |indices: &[i32], groups| Grouping::new(&Tensor::from_slice(indices, [indices.len()], &device)?, groups);
    assert_fails(grouping(&[3], 3), "index 3 is out of range");
    assert_fails(Tensor::ones([2, 5], &device)?.grouped_matmul(&weights, &grouping(&[0, 1], 3)?), "and then 4");
    assert_fails(
        Tensor::ones([2, 4], &device)?.grouped_matmul(&weights, &grouping(&[0, 1], 2)?),
        "3 matrices for 2 groups",
    );
    let none = Tensor::ones([0, 4], &device)?.grouped_matmul(&weights, &grouping(&[], 3)?)?;
    assert_eq!(none.shape(), [0, 2]);
    assert_eq!(none.sum(..)?.backward()?.wrt(&weights).unwrap().to_vec::<f32>()?, [0.0; 24]);
    Ok(())
}
