//! Layers, losses and optimisers against what tests/pytorch/parity.py recorded from PyTorch.

use std::path::PathBuf;

use tilegrad::io::{load_safetensors, save_safetensors};
use tilegrad::nn::*;
use tilegrad::optim::{Adam, AdamW, Optimizer, ParamGroup, Schedule, Sgd};
use tilegrad::{AttentionOptions, ConvOptions, CrossEntropyOptions, DType, Device, Param, Result, Tensor};

use crate::devices::both;
use crate::outcomes::assert_within;

const TOLERANCE: f32 = 1e-4;
const STEPS: usize = 20;

/// The checked-in recording, or a fresh one from `.ci/pytorch`.
fn recording(device: &Device) -> Result<StateDict> {
    let checked_in = || concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pytorch/recorded.safetensors").into();
    load_safetensors(std::env::var_os("PYTORCH_RECORDING").map_or_else(checked_in, PathBuf::from), device)
}

fn under(prefix: &str, tensors: &StateDict) -> StateDict {
    let prefix = format!("{prefix}/");
    tensors.iter().filter_map(|(name, value)| Some((name.strip_prefix(&prefix)?.to_owned(), value.clone()))).collect()
}

/// A module, and the way to call it.
struct Called<M>(M, fn(&M, &Tensor) -> Result<Tensor>);

impl<M: Module> Module for Called<M> {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

impl<M: Module> Layer for Called<M> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.1(&self.0, x)
    }
}

fn packed_lstm(lstm: &Lstm, x: &Tensor) -> Result<Tensor> {
    let hidden = Tensor::linspace(-1.0, 1.0, 36, x.device())?.reshape([4, 3, 3])?;
    let start = LstmState { cell: hidden.neg()?, hidden };
    let (outputs, last) = lstm.run(x, Some(&Tensor::new([2, 4, 1], x.device())?), Some(&start))?;
    Tensor::concat(&[outputs.flatten(0)?, last.hidden.flatten(0)?, last.cell.flatten(0)?], 0)
}

fn padded_attention(attention: &MultiHeadAttention, x: &Tensor) -> Result<Tensor> {
    let visible = Tensor::arange(0, 4, 1, x.device())?.lt(Tensor::new([[[[4]]], [[[2]]]], x.device()))?;
    attention.attend(x, x, x, AttentionOptions::new().visible(&visible))
}

fn layers(device: &Device) -> Result<Vec<(&'static str, Box<dyn Layer>)>> {
    let padded = ConvOptions::new().padding(1);
    let heads = || MultiHeadAttention::new(6, 2, device);
    let cnn = Sequential::new()
        .with(Conv2d::new(1, 2, 3, ConvOptions::new(), device)?)
        .with(BatchNorm::new(2, device)?)
        .with(Tensor::relu)
        .with(|x: &Tensor| x.max_pool2d(2))
        .with(|x: &Tensor| x.flatten(1))
        .with(Linear::new(8, 3, device)?);
    let look_up = |table: &Embedding, x: &Tensor| table.forward(&x.abs()?.mul(3)?.clamp(0, 4)?.cast(DType::I32)?);
    let scatter =
        |x: &Tensor| x.scatter(1, &Tensor::new([[3, 0], [1, 2]], x.device())?, &x.slice(0, 1..)?.slice(1, ..2)?.exp()?);
    let deep = LstmOptions::new().layers(2).bidirectional(true);
    let enlarging = padded.stride(2).output_padding(1).groups(2);
    Ok(vec![
        ("linear", Box::new(Linear::new(4, 3, device)?)),
        ("linear_vector", Box::new(Linear::new(4, 3, device)?.without_bias())),
        ("conv1d", Box::new(Conv1d::new(4, 2, 3, padded.stride(2).groups(2), device)?)),
        ("conv2d", Box::new(Conv2d::new(2, 3, [3, 2], padded.dilation(2), device)?)),
        ("conv_transpose2d", Box::new(ConvTranspose2d::new(4, 2, 3, enlarging, device)?)),
        ("embedding", Box::new(Called(Embedding::new(5, 3, device)?, look_up))),
        ("layer_norm", Box::new(LayerNorm::new(5, device)?)),
        ("rms_norm", Box::new(RmsNorm::new(5, device)?)),
        ("batch_norm1d", Box::new(BatchNorm::new(3, device)?.epsilon(1e-2).momentum(0.3))),
        ("batch_norm2d", Box::new(BatchNorm::new(3, device)?)),
        ("group_norm", Box::new(GroupNorm::new(2, 4, device)?)),
        ("lstm", Box::new(Lstm::new(2, 3, device)?)),
        ("lstm_packed", Box::new(Called(Lstm::with_options(2, 3, deep, device)?, packed_lstm))),
        ("attention", Box::new(heads()?)),
        ("attention_causal", Box::new(heads()?.causal(true))),
        ("attention_padded", Box::new(Called(heads()?.causal(true), padded_attention))),
        ("cnn", Box::new(cnn)),
        ("conv_transpose1d", Box::new(ConvTranspose1d::new(4, 2, 3, enlarging, device)?)),
        ("enlarged", Box::new(Sequential::new().with(|x: &Tensor| x.resize_bilinear([7, 2], false)))),
        ("enlarged_by_corners", Box::new(Sequential::new().with(|x: &Tensor| x.resize_bilinear([7, 2], true)))),
        ("normalize", Box::new(Sequential::new().with(|x: &Tensor| x.normalize(1)))),
        ("scatter", Box::new(Sequential::new().with(scatter))),
    ])
}

#[test]
fn layers_give_pytorchs_outputs_gradients_and_statistics_from_its_weights() -> Result<()> {
    for device in both() {
        let recording = recording(&device)?;
        for (name, layer) in layers(&device)? {
            let case = under(name, &recording);
            let check = |key: &str, ours: &Tensor| assert_within(ours, &case[key], TOLERANCE, &format!("{name}/{key}"));
            layer.load_state_dict(&under("weights", &case))?;
            let x = case["x"].with_grad()?;
            let y = layer.forward(&x)?;
            let gradients = y.mul(&case["dy"])?.sum(..)?.backward()?;
            check("y", &y);
            if case.contains_key("gradients/input") {
                check("gradients/input", gradients.wrt(&x).unwrap());
            }
            for (name, param) in layer.named_parameters() {
                check(&format!("gradients/{name}"), gradients.get(&param).unwrap());
            }
            for name in under("buffers", &case).keys() {
                check(&format!("buffers/{name}"), &layer.state_dict()[name]);
            }
            layer.set_training(false);
            check("evaluated", &layer.forward(&x)?);
        }
    }
    Ok(())
}

#[test]
fn layers_given_f16_answer_in_f16_and_keep_f32_gradients() -> Result<()> {
    let device = Device::cpu();
    let recording = recording(&device)?;
    // The one takes integers, and the other is given an f32 state.
    for (name, layer) in layers(&device)?.into_iter().filter(|(name, _)| !["embedding", "lstm_packed"].contains(name)) {
        let case = under(name, &recording);
        layer.load_state_dict(&under("weights", &case))?;
        let y = layer.forward(&case["x"].with_grad()?.cast(DType::F16)?)?;
        assert_eq!(y.dtype(), DType::F16, "{name}");
        assert_within(&y, &case["y"], 2e-2, name);
        let gradients = y.sum(..)?.backward()?;
        assert!(layer.parameters().iter().all(|param| gradients.get(param).unwrap().dtype() == DType::F32), "{name}");
    }
    Ok(())
}

#[test]
fn losses_and_their_gradients_match() -> Result<()> {
    for device in both() {
        let case = under("losses", &recording(&device)?);
        let x = case["x"].with_grad()?;
        let targets = &case["targets"];
        let labels = Tensor::new([2, -100, 0, 2], &device)?;
        let weighted = CrossEntropyOptions::new().class_weights(&targets.select(0, 0)?);
        for (name, loss) in [
            ("mse", x.mse_loss(targets)?),
            ("huber", x.huber_loss(targets, 0.7)?),
            ("binary", x.sigmoid()?.binary_cross_entropy(targets)?),
            ("binary_with_logits", x.mul(30)?.binary_cross_entropy_with_logits(targets)?),
            ("soft", x.soft_cross_entropy(targets)?),
            ("kl", x.kl_div(&targets.sub(0.3)?.relu()?)?),
            ("weighted", x.cross_entropy_with(&labels, weighted.clone())?),
            ("weighted_smooth", x.cross_entropy_with(&labels, weighted.label_smoothing(0.2))?),
        ] {
            assert_within(&loss, &case[name], TOLERANCE, name);
            assert_within(&loss.grad(&[&x])?[0], &case[&format!("{name}/gradient")], TOLERANCE, name);
        }
    }
    Ok(())
}

#[test]
fn twenty_steps_of_each_optimiser_match() -> Result<()> {
    for device in both() {
        let case = under("optimisers", &recording(&device)?);
        let model =
            Sequential::new().with(Linear::new(4, 6, &device)?).with(Tensor::tanh).with(Linear::new(6, 3, &device)?);
        let params = || model.parameters();
        let biases = params().into_iter().filter(|param: &Param| param.shape().len() == 1);
        let biases = ParamGroup::new(biases).learning_rate_scale(0.5).weight_decay(0.0);
        let optimisers: [(&str, Box<dyn Optimizer>); 7] = [
            ("sgd", Box::new(Sgd::new(params(), 0.1))),
            ("momentum", Box::new(Sgd::new(params(), 0.1).momentum(0.9).weight_decay(0.01))),
            ("nesterov", Box::new(Sgd::new(params(), 0.1).momentum(0.9).nesterov(true))),
            ("adam", Box::new(Adam::new(params(), 0.02))),
            ("adam_tuned", Box::new(Adam::new(params(), 0.02).betas(0.8, 0.9).epsilon(1e-3).weight_decay(0.1))),
            ("adamw", Box::new(AdamW::new(params(), 0.02))),
            ("grouped_clipped_cosine", Box::new(AdamW::new(params(), 0.02).weight_decay(0.3).group(biases))),
        ];
        for (name, mut optimiser) in optimisers {
            model.load_state_dict(&under("start", &case))?;
            for step in 0..STEPS {
                let mut gradients = model.forward(&case["x"])?.cross_entropy(&case["labels"])?.backward()?;
                if name == "grouped_clipped_cosine" {
                    gradients.clip_norm(0.2)?;
                    optimiser.set_learning_rate(Schedule::cosine(0.02, 0.0, STEPS).rate(step));
                }
                optimiser.step(&gradients)?;
            }
            for (key, ours) in model.state_dict() {
                let key = format!("{name}/{key}");
                assert_within(&ours, &case[&key], TOLERANCE, &key);
            }
        }
    }
    Ok(())
}

#[test]
#[ignore = "writes the file that .ci/pytorch then has PyTorch verify"]
fn save_trained_layers_for_pytorch() -> Result<()> {
    let device = Device::gpu()?;
    let recording = recording(&device)?;
    let mut saved = StateDict::new();
    for (name, layer) in layers(&device)? {
        let x = recording[&format!("{name}/x")].clone();
        let dy = &recording[&format!("{name}/dy")];
        if !layer.parameters().is_empty() {
            Adam::new(layer.parameters(), 0.1).step(&layer.forward(&x)?.mse_loss(dy)?.backward()?)?;
        }
        layer.set_training(false);
        saved.extend(layer.state_dict().into_iter().map(|(key, value)| (format!("{name}/weights/{key}"), value)));
        saved.extend([(format!("{name}/evaluated"), layer.forward(&x)?), (format!("{name}/x"), x)]);
    }
    save_safetensors(std::env::var_os("PYTORCH_EXPORT").expect("PYTORCH_EXPORT names the file to write"), &saved)
}
