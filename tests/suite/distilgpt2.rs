//! The published distilgpt2 against PyTorch's answers. `.ci/gpt2` runs these, since they need a download.

use serde_json::Value;
use tilegrad::models::{LanguageModel, Repo, Sampling, Tokenizer};
use tilegrad::nn::{Layer, Module};
use tilegrad::optim::{AdamW, Optimizer};
use tilegrad::{AdapterClass, DType, Device, DeviceOptions, Result, Tensor};

use crate::devices::{open, open_both};
use crate::outcomes::assert_within;

fn reference() -> Value {
    let path = std::env::var("GPT2_REFERENCE").expect("GPT2_REFERENCE names the JSON file of PyTorch's answers");
    serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

fn list<T: serde::de::DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap()
}

fn load(device: &Device) -> Result<(LanguageModel, Tokenizer)> {
    let folder = Repo::open("distilbert/distilgpt2")?.language_model()?;
    Ok((LanguageModel::load(&folder, DType::F32, device)?, Tokenizer::load(&folder)?))
}

fn row<T: tilegrad::Element>(values: &[T], device: &Device) -> Result<Tensor> {
    Tensor::from_slice(values, [1, values.len()], device)
}

fn next_token_loss(model: &LanguageModel, tokens: &Tensor) -> Result<Tensor> {
    model.forward(&tokens.slice(1, ..-1)?)?.cross_entropy(&tokens.slice(1, 1..)?)
}

fn relative_error(ours: &Tensor, theirs: &Value) -> Result<f64> {
    Ok((f64::from(ours.item::<f32>()?) / theirs.as_f64().unwrap() - 1.0).abs())
}

#[test]
#[ignore = "downloads 350 MB"]
fn forward_matches() -> Result<()> {
    let reference = reference();
    for device in open_both(&DeviceOptions::new()) {
        let (model, tokenizer) = load(&device)?;
        let text = reference["text"].as_str().unwrap();
        let ids = tokenizer.encode(text)?;
        assert_eq!(ids, list::<i32>(&reference["ids"]));
        // Long enough to be encoded in pieces.
        assert_eq!(tokenizer.encode(&format!("{text}\n").repeat(2000))?, [&ids[..], &[198]].concat().repeat(2000));

        let tokens = row(&ids, &device)?;
        let top = &reference["last_position_top_logits"];
        let logits = model.forward(&tokens)?.detach();
        let of_next = logits.slice(1, ..-1)?.take_along_axis(-1, &tokens.slice(1, 1..)?.unsqueeze(-1)?)?.squeeze(-1)?;
        let (top_logits, top_ids) = logits.select(1, -1)?.topk(-1, 8)?;
        assert_eq!(top_ids.to_vec::<i32>()?, list::<i32>(&top["ids"]));
        for (ours, theirs) in [(of_next, &reference["logit_of_next_token"]), (top_logits, &top["logits"])] {
            let theirs = row(&list::<f32>(theirs), &device)?;
            println!("{device}: logits differ by {:.1e}", ours.sub(&theirs)?.abs()?.max(..)?.item::<f32>()?);
            assert_within(&ours, &theirs, 2e-3, "the logits");
        }
        assert!(relative_error(&next_token_loss(&model, &tokens)?, &reference["loss"])? < 1e-4);

        let prompt = reference["greedy"]["prompt"].as_str().unwrap();
        let new_ids = list::<i32>(&reference["greedy"]["new_ids"]);
        let generated = model.generate(&tokenizer.encode(prompt)?, new_ids.len(), Sampling::greedy())?;
        assert_eq!(generated.collect::<Result<Vec<_>>>()?, new_ids);
    }
    Ok(())
}

#[test]
#[ignore = "downloads 350 MB"]
fn mixed_precision_matches() -> Result<()> {
    let reference = reference();
    let on_tensor_cores = open(&DeviceOptions::new().policy(AdapterClass::Nvidia));
    for device in open_both(&DeviceOptions::new()).into_iter().chain([on_tensor_cores]) {
        let model = load(&device)?.0.with_activations(DType::F16)?;
        let tokens = row(&list::<i32>(&reference["ids"]), &device)?;
        let error = relative_error(&next_token_loss(&model, &tokens)?.cast(DType::F32)?, &reference["loss"])?;
        println!("{device}: the loss in mixed precision is off by a share of {error:.1e}");
        assert!(error < 0.005);
    }
    Ok(())
}

#[test]
#[ignore = "downloads 350 MB"]
fn training_matches() -> Result<()> {
    let reference = reference();
    for device in open_both(&DeviceOptions::new()) {
        let (model, _) = load(&device)?;
        let tokens = row(&list::<i32>(&reference["ids"]), &device)?;
        let mut optimizer = AdamW::new(model.parameters(), 1e-4);
        let mut worst_norm = 0.0_f64;
        let mut worst_loss = 0.0_f64;
        for (step, expected) in reference["adamw_losses"].as_array().unwrap().iter().enumerate() {
            let loss = next_token_loss(&model, &tokens)?;
            let gradients = loss.backward()?;
            for (name, param) in model.named_parameters().iter().filter(|_| step == 0) {
                let norm = gradients.get(param).unwrap().square()?.sum(..)?.sqrt()?;
                let error = relative_error(&norm, &reference["gradient_norms"][name])?;
                assert!(error < 0.005, "{name} on {device} is off by {error}");
                worst_norm = worst_norm.max(error);
            }
            optimizer.step(&gradients)?;
            let error = relative_error(&loss, expected)?;
            assert!(error < 0.01, "loss {step} on {device} is off by {error}");
            worst_loss = worst_loss.max(error);
        }
        println!("{device}: gradient norms are off by a share of {worst_norm:.1e}, and losses by {worst_loss:.1e}");
    }
    Ok(())
}
