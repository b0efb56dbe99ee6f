//! Loading: shards, dtypes, tied names, and what a config may say.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tilegrad::io::{safetensors_from_bytes, safetensors_to_bytes, save_safetensors};
use tilegrad::models::{LanguageModel, Sampling, Weights};
use tilegrad::nn::{Layer, Linear, Module, StateDict};
use tilegrad::{DType, Device, DeviceOptions, Param, Result, Tensor};

use super::{TOKENS, config, model, tokens};
use crate::devices::open;
use crate::outcomes::{assert_fails, assert_within};

fn write(folder: &Path, name: &str, json: &Value) {
    fs::write(folder.join(name), format!("\u{feff}{json}")).unwrap();
}

#[test]
fn shards_load_as_the_whole_file_does() -> Result<()> {
    let device = Device::cpu();
    let folder = tempfile::tempdir().unwrap();
    let model = model(json!({}), &device)?;
    let folder = folder.path();
    let load = || LanguageModel::load(folder, DType::F32, &device);
    let (first, second): (StateDict, StateDict) = model.state_dict().into_iter().partition(|x| x.0.contains("mlp"));
    write(folder, "config.json", &config(json!({})));
    write(folder, "model.safetensors.index.json", &json!({ "weight_map": { "a": "one", "b": "two", "c": "one" } }));
    save_safetensors(folder.join("one"), &first)?;
    assert_fails(load(), "two: No such file");
    save_safetensors(folder.join("two"), &model.state_dict())?;
    assert_fails(load(), "two tensors are both model.layers.");
    save_safetensors(folder.join("two"), &second)?;
    assert_within(&load()?.forward(&tokens(&device)?)?, &model.forward(&tokens(&device)?)?, 0.0, "the logits");

    let first_token = model.generate(&TOKENS, 1, Sampling::greedy())?.next().unwrap()?;
    write(folder, "generation_config.json", &json!({ "eos_token_id": [99, first_token] }));
    load()?.save(folder.join("copy"))?;
    let copy = LanguageModel::load(folder.join("copy"), DType::F32, &device)?;
    assert_eq!(copy.generate(&TOKENS, 5, Sampling::greedy())?.count(), 1);

    write(folder, "model.safetensors.index.json", &json!({ "weight_map": { "a": "../one" } }));
    assert_fails(load(), "\"../one\" is not the name of a file within it");
    Ok(())
}

#[test]
fn bf16_goes_into_either_float_a_piece_at_a_time() -> Result<()> {
    const LEN: usize = (5 << 20) + 1;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let value = |at: usize| (at % 251) as f32 - 100.0;
    let save = |last: f32| {
        let header = json!({ "": { "dtype": "BF16", "shape": [LEN], "data_offsets": [0, 2 * LEN] } }).to_string();
        let mut bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        (0..LEN - 1).map(value).chain([last]).for_each(|x| bytes.extend_from_slice(&x.to_le_bytes()[2..]));
        fs::write(&path, bytes).unwrap();
    };
    let load = |dtype, device: &Device| {
        let param = Param::new(&Tensor::zeros([], device)?.cast(dtype)?.broadcast_to([LEN])?);
        Weights::open(&path)?.load_into(&param).map(|()| param.value())
    };
    save(value(LEN - 1));
    for device in [open(&DeviceOptions::new()), Device::cpu()] {
        for (dtype, size) in [(DType::F16, 2), (DType::F32, 4)] {
            device.reset_peak_bytes();
            let loaded = load(dtype, &device)?;
            assert!(device.counters().peak_bytes as f64 <= 1.2 * (size * LEN) as f64, "{:?}", device.counters());
            let some = loaded.slice_step(0, .., 4096)?.to_vec::<f32>()?;
            assert_eq!(some, (0..LEN).step_by(4096).map(value).collect::<Vec<_>>());
        }
    }
    save(65536.0);
    assert_fails(load(DType::F16, &Device::cpu()), "element 5242880 is 65536, past f16's range");
    Ok(())
}

#[test]
fn a_tied_weight_may_be_given_once_and_never_in_two_versions() -> Result<()> {
    let device = Device::cpu();
    let mut layers = [Linear::new(2, 2, &device)?.without_bias(), Linear::new(2, 2, &device)?.without_bias()];
    layers[1].weight = layers[0].weight.clone();
    let load = |given: &[(&str, f32)]| {
        let entry = |&(name, x): &(&str, f32)| (name.to_owned(), Tensor::full([2, 2], x, &device).unwrap());
        layers.load_state_dict(&given.iter().map(entry).collect())?;
        Ok(layers[0].weight.value().to_vec::<f32>()?[0])
    };
    assert!(load(&[("0.weight", f32::NAN), ("1.weight", f32::NAN)])?.is_nan());
    assert_eq!([load(&[("0.weight", 1.0)])?, load(&[("1.weight", 2.0)])?], [1.0, 2.0]);
    assert_fails(load(&[("0.weight", 3.0), ("1.weight", 4.0)]), "0.weight and 1.weight are one tied weight");
    assert_fails(load(&[]), "missing: 0.weight, 1.weight");
    assert_eq!(layers[1].weight.value().to_vec::<f32>()?, [2.0; 4]);
    Ok(())
}

#[test]
fn a_files_head_is_used_or_checked_and_never_dropped() -> Result<()> {
    let device = Device::cpu();
    let folder = tempfile::tempdir().unwrap();
    let gpt2 = json!({ "model_type": "gpt2", "vocab_size": 19, "n_embd": 8, "n_layer": 1, "n_head": 2 });
    for (mut config, table) in [(gpt2, "transformer.wte.weight"), (config(json!({})), "model.embed_tokens.weight")] {
        config["tie_word_embeddings"] = json!(true);
        let model = LanguageModel::new(&config.to_string(), DType::F32, &device)?;
        model.set_training(false);
        let expected = model.forward(&tokens(&device)?)?;
        let mut weights = model.state_dict();
        let logits = |config: &Value, weights: &StateDict| {
            write(folder.path(), "config.json", config);
            save_safetensors(folder.path().join("model.safetensors"), weights)?;
            LanguageModel::load(&folder, DType::F32, &device)?.forward(&tokens(&device)?)
        };
        let embedding = weights.remove(table).unwrap();
        weights.insert("lm_head.weight".into(), embedding.clone());
        assert_within(&logits(&config, &weights)?, &expected, 0.0, "the head alone");
        weights.extend([(table.into(), embedding.clone()), ("lm_head.weight".into(), embedding.mul(2)?)]);
        assert_fails(logits(&config, &weights), "are one tied weight in the model, but their values differ");
        config["tie_word_embeddings"] = json!(false);
        assert_within(&logits(&config, &weights)?, &expected.mul(2)?, 1e-6, "an untied head");
    }
    Ok(())
}

#[test]
fn gpt2_takes_second_names_and_a_list_of_ends() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let mut given = json!({
        "model_type": "gpt2", "vocab_size": 5, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1,
        "max_position_embeddings": 6, "eos_token_id": [4, 3, 2, 1, 0],
    });
    crate::gpt2::build(&given, &Device::cpu())?.save(&folder)?;
    let saved = LanguageModel::load(&folder, DType::F32, &Device::cpu())?;
    assert_eq!((&*saved.to_string(), saved.context_length()), ("GPT-2 of 1 layers, width 8, 2 heads and 5 tokens", 6));
    assert_eq!(saved.generate(&[1], 4, Sampling::greedy())?.count(), 1);
    given["n_head"] = json!(4);
    assert_fails(crate::gpt2::build(&given, &Device::cpu()), "n_head is 4 and num_attention_heads is 2");
    Ok(())
}

#[test]
fn a_key_that_is_not_honoured_is_refused_by_name() {
    for (changes, cause) in [
        (json!({ "model_type": "gemma" }), "the architecture is \"gemma\""),
        (json!({ "architectures": ["LlamaForSequenceClassification"] }), "LlamaForSequenceClassification"),
        (json!({ "quantization_config": { "bits": 4 } }), "quantization_config is set"),
        (json!({ "hidden_act": "gelu" }), "hidden_act is \"gelu\""),
        (json!({ "rope_scaling": { "type": "dynamic", "factor": 4.0 } }), "rope_type is \"dynamic\""),
        (json!({ "rope_parameters": { "rope_type": "llama3" } }), "factor must be above 0"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor is 0.5"),
        (json!({ "rope_interleaved": true }), "rope_interleaved is true"),
        (json!({ "layer_types": ["full_attention", "linear_attention"] }), "layer_types has linear_attention"),
        (json!({ "layer_types": ["full_attention"] }), "layer_types does not list 2 layers"),
        (json!({ "num_key_value_heads": 3 }), "num_key_value_heads 3"),
        (json!({ "head_dim": 7 }), "head_dim is 7"),
        (json!({ "hidden_size": "16" }), "hidden_size is \"16\""),
        (json!({ "num_attention_heads": 0 }), "num_attention_heads must be 1 or more"),
    ] {
        assert_fails(model(changes, &Device::cpu()), cause);
    }
}

#[test]
fn safetensors_as_bytes_are_the_files_bytes() -> Result<()> {
    let device = Device::cpu();
    let folder = tempfile::tempdir().unwrap();
    let state = StateDict::from([("x".into(), Tensor::new([1.5, -2.0], &device)?), ("n".into(), tokens(&device)?)]);
    save_safetensors(folder.path().join("file"), &state)?;
    let bytes = safetensors_to_bytes(&state)?;
    assert_eq!(bytes, fs::read(folder.path().join("file")).unwrap());
    assert_eq!(safetensors_from_bytes(&bytes, &device)?["x"].to_vec::<f32>()?, [1.5, -2.0]);
    Ok(())
}
