//! Low-rank adapters.

use std::fs;

use serde_json::{Value, json};
use tilegrad::models::LanguageModel;
use tilegrad::nn::{Layer, Linear, Lora, LoraOptions, MemoryPlan, Module};
use tilegrad::optim::{AdamW, Optimizer};
use tilegrad::{DType, Device, Result, Tensor};

use super::{config, loss, model, scramble, tokens};
use crate::outcomes::{assert_fails, assert_within};

#[test]
fn an_adapter_adds_its_scaled_product() -> Result<()> {
    let device = Device::cpu();
    let layers = [Linear::from_weights(&Tensor::new([[1.0, 2.0]], &device)?, Some(&Tensor::new([10.0], &device)?))?];
    let lora = Lora::attach(&layers, LoraOptions::new(2).alpha(6.0))?;
    let x = Tensor::new([[3.0, 5.0]], &device)?;
    assert_eq!(layers[0].forward(&x)?.item::<f32>()?, 23.0);
    lora.parameters()[0].set(&Tensor::new([[1.0, 0.0], [1.0, -1.0]], &device)?)?;
    lora.parameters()[1].set(&Tensor::new([[2.0, 1.0]], &device)?)?;
    assert_eq!(layers[0].forward(&x)?.item::<f32>()?, 23.0 + 3.0 * (2.0 * 3.0 + (3.0 - 5.0)));
    lora.merge().and_then(|()| lora.merge())?;
    assert_eq!(layers[0].weight.value().to_vec::<f32>()?, [10.0, -1.0]);
    assert_eq!((layers[0].forward(&x)?.item::<f32>()?, layers.parameters().len()), (35.0, 2));
    Ok(())
}

#[test]
fn only_adapters_learn_and_they_survive_saving_and_merging() -> Result<()> {
    let device = Device::cpu();
    let folder = tempfile::tempdir().unwrap();
    let gpt2 = json!({ "model_type": "gpt2", "vocab_size": 19, "n_embd": 8, "n_layer": 1, "n_head": 2 });
    for (config, adapters) in [(config(json!({})), 2 * 7 * 2), (gpt2, 4 * 2)] {
        let new = || {
            let model = LanguageModel::new(&config.to_string(), DType::F32, &device)?;
            model.set_training(false);
            scramble(&model, &device).map(|()| model)
        };
        let model = new()?;
        let tokens = tokens(&device)?;
        let frozen = model.parameters();
        let before = loss(&model, &tokens)?.item::<f32>()?;
        let lora = Lora::attach(&model, LoraOptions::new(2))?;
        assert_eq!(lora.parameters().len(), adapters);
        let mut optimizer = AdamW::new(lora.parameters(), 0.02);
        for _ in 0..5 {
            let gradients = loss(&model, &tokens)?.backward()?;
            assert!(frozen.iter().all(|param| gradients.get(param).is_none()));
            optimizer.step(&gradients)?;
        }
        assert!(loss(&model, &tokens)?.item::<f32>()? < before - 0.1);
        assert_fails(model.save(&folder), "the model has adapters");
        lora.save(&folder, Some("base"))?;

        let expected = model.forward(&tokens)?;
        let copy = new()?;
        let loaded = Lora::load(&copy, &folder)?;
        assert_within(&copy.forward(&tokens)?, &expected, 0.0, "loaded");
        loaded.merge()?;
        assert_within(&copy.forward(&tokens)?, &expected, 1e-4, "merged");
    }
    Ok(())
}

#[test]
fn recomputing_gives_the_same_gradients() -> Result<()> {
    let device = Device::cpu();
    let gradients = |recompute| -> Result<Vec<Tensor>> {
        let mut model = model(json!({ "attention_dropout": 0.3 }), &device)?;
        model.set_memory_plan(&MemoryPlan { recompute, ..MemoryPlan::default() })?;
        let lora = Lora::attach(&model, LoraOptions::new(2).dropout(0.3))?;
        scramble(&lora, &device)?;
        device.set_seed(1);
        let gradients = loss(&model, &tokens(&device)?)?.backward()?;
        Ok(lora.parameters().iter().map(|param| gradients.get(param).unwrap().clone()).collect())
    };
    for (again, stored) in gradients(true)?.iter().zip(gradients(false)?) {
        assert_within(again, &stored, 1e-5, "a gradient");
    }
    Ok(())
}

#[test]
fn adapters_that_do_not_fit_leave_the_model_as_it_was() -> Result<()> {
    let device = Device::cpu();
    let folder = tempfile::tempdir().unwrap();
    let adapted = model(json!({}), &device)?;
    let other = model(json!({ "hidden_size": 8 }), &device)?;
    let options = LoraOptions::new(2);
    assert_fails(Lora::attach(&adapted, options.clone().targets(["proj"])), "named proj; the model has down_proj");
    Lora::attach(&adapted, options.clone().targets(["q_proj"]))?.save(&folder, None)?;
    assert_fails(Lora::attach(&adapted, options), "has adapters already");
    assert_fails(Lora::load(&other, &folder), "q_proj.lora_A.weight is [2, 16] instead of [2, 8]");
    let path = folder.path().join("adapter_config.json");
    let saved: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    for (key, value, cause) in [
        ("use_dora", json!(true), "use_dora is true"),
        ("lora_bias", json!(true), "lora_bias is true"),
        ("init_lora_weights", json!("pissa"), "init_lora_weights is \"pissa\""),
        ("peft_type", json!("IA3"), "peft_type is \"IA3\""),
        ("r", json!(1_000_000), "not adapters of rank 1000000"),
    ] {
        let mut changed = saved.clone();
        changed[key] = value;
        fs::write(&path, changed.to_string()).unwrap();
        assert_fails(Lora::load(&other, &folder), cause);
    }
    assert!(other.named_parameters().iter().all(|(name, param)| !name.contains("lora") && param.is_trainable()));
    Ok(())
}
