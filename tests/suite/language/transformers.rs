//! Models and adapters that `tests/pytorch/language.py` has recorded. `.ci/language` runs this between its two parts.

use std::fs;
use std::path::{Path, PathBuf};

use tilegrad::io::{load_safetensors, save_safetensors};
use tilegrad::models::{LanguageModel, Sampling};
use tilegrad::nn::{Layer, Module, StateDict};
use tilegrad::optim::{AdamW, LossScaler, Optimizer};
use tilegrad::{AdapterClass, DType, Device, DeviceOptions, Result};

use super::loss;
use crate::devices::{both, open};
use crate::outcomes::assert_within;

#[test]
#[ignore = "needs transformers and peft"]
fn logits_tokens_and_lora_steps_match() -> Result<()> {
    let cases = std::env::var("LANGUAGE_CASES").expect("LANGUAGE_CASES names the folder that language.py recorded");
    let cases: Vec<_> = fs::read_dir(cases).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!cases.is_empty());
    cases.iter().try_for_each(|case| both().iter().try_for_each(|device| check(case, device)))
}

#[test]
#[ignore = "needs transformers and peft"]
fn mixed_lora_steps_match_where_f16_overflows() -> Result<()> {
    let cases = PathBuf::from(std::env::var("LANGUAGE_CASES").expect("LANGUAGE_CASES names the recorded folder"));
    for name in ["loud_gemma3", "loud_gemma4", "loud_qwen35", "loud_gpt_oss"] {
        both().iter().try_for_each(|device| check_mixed(&cases.join(name), device))?;
    }
    Ok(())
}

#[test]
#[ignore = "needs transformers and peft"]
fn tensor_cores_give_the_same_mixed_lora_steps() -> Result<()> {
    let cases = std::env::var("MIXED_CASES").expect("MIXED_CASES lists cases that language.py recorded");
    for class in [AdapterClass::Amd, AdapterClass::Nvidia] {
        let device = open(&DeviceOptions::new().policy(class));
        std::env::split_paths(&cases).try_for_each(|case| check_mixed(&case, &device))?;
        assert!(device.counters().tensor_core_flops > 0);
    }
    Ok(())
}

fn check_mixed(case: &Path, device: &Device) -> Result<()> {
    let expected = load_safetensors(case.join("expected.safetensors"), device)?;
    let mut model = LanguageModel::load(case.join("base"), DType::F16, device)?;
    let mut optimizer = AdamW::new(model.load_adapters(case.join("first"))?.parameters(), 1e-3);
    let scaler = LossScaler::new(device)?;
    let mut worst = 0.0_f32;
    for theirs in expected["losses"].to_vec::<f32>()? {
        // As in the trainer, a step whose gradients overflow is redone at a lower scale.
        let ours = loop {
            let scale = scaler.scale().item::<f32>()?;
            let loss = loss(&model, &expected["tokens"])?;
            scaler.step(&mut optimizer, scaler.backward(&loss)?)?;
            if scaler.scale().item::<f32>()? >= scale {
                break loss.item::<f32>()?;
            }
        };
        assert!((ours / theirs - 1.0).abs() < 0.01, "{case:?} on {device}: a loss is {ours}, not {theirs}");
        worst = worst.max((ours / theirs - 1.0).abs());
    }
    println!("{case:?} on {device}: in mixed precision the losses differ by a share of {worst:.1e}");
    Ok(())
}

fn check(case: &Path, device: &Device) -> Result<()> {
    let expected = load_safetensors(case.join("expected.safetensors"), device)?;
    let tokens = &expected["tokens"];
    let name = case.file_name().unwrap().to_string_lossy();
    let load = || LanguageModel::load(case.join("base"), DType::F32, device);
    let mut model = load()?;
    let logits = model.forward(tokens)?.detach();
    assert_within(&logits, &expected["logits"], 1e-3, &name);
    let worst_logit = logits.sub(&expected["logits"])?.abs()?.max(..)?.item::<f32>()?;
    let new = model.generate(&tokens.select(0, 0)?.to_vec()?, expected["new"].len(), Sampling::greedy())?;
    assert_eq!(new.collect::<Result<Vec<_>>>()?, expected["new"].to_vec::<i32>()?, "{name}");
    model.load_adapters(case.join("trained"))?;
    assert_within(&model.forward(tokens)?, &expected["trained_logits"], 1e-3, &name);
    drop(model);

    let mut model = load()?;
    let lora = model.load_adapters(case.join("first"))?;
    let mut optimizer = AdamW::new(lora.parameters(), 1e-3);
    let mut worst_loss = 0.0_f32;
    for theirs in expected["losses"].to_vec::<f32>()? {
        let loss = loss(&model, tokens)?;
        optimizer.step(&loss.backward()?)?;
        let error = (loss.item::<f32>()? / theirs - 1.0).abs();
        assert!(error < 1e-3, "{name} on {device}: a loss is off by a share of {error}");
        worst_loss = worst_loss.max(error);
    }
    println!("{name} on {device}: logits differ by {worst_logit:.1e}, and losses by a share of {worst_loss:.1e}");
    save_safetensors(case.join("ours.safetensors"), &StateDict::from([("logits".into(), model.forward(tokens)?)]))?;
    model.save_adapters(&lora, case.join("adapters"), &name)?;
    lora.merge().map_or(Ok(()), |()| model.save(case.join("merged")))
}
