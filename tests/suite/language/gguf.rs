//! GGUF files: each family there and back, and files that are damaged.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tilegrad::io::{Gguf, GgufTensor};
use tilegrad::models::{LanguageModel, LoadOptions, Storage, Tokenizer, save_gguf, save_gguf_adapters};
use tilegrad::nn::{Layer, Lora, LoraOptions, MemoryPlan, Module};
use tilegrad::{DType, Device, Format, Result, Tensor};

use super::families::newer_families;
use super::{config, model, scramble, tokens};
use crate::devices::gpu;
use crate::outcomes::{assert_fails, assert_within};

fn written(path: &Path, changes: Value, format: Format, device: &Device) -> Result<LanguageModel> {
    let mut all = config(json!({ "vocab_size": 256, "hidden_size": 32, "intermediate_size": 64 }));
    all.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let model = model(all, device)?;
    save_gguf(path, &model, &Tokenizer::bytes()?, format).map(|()| model)
}

#[test]
fn each_family_comes_back_with_its_logits_and_its_tokenizer() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::cpu();
    let path = folder.path().join("model.gguf");
    let llama3 = json!({
        "rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32,
    });
    let mut unusual = llama3.clone();
    unusual["low_freq_factor"] = json!(0.3);
    for changes in [
        json!({ "rope_scaling": llama3, "attention_bias": true, "mlp_bias": true }),
        json!({ "rope_scaling": unusual, "tie_word_embeddings": true }),
        json!({ "model_type": "mistral", "sliding_window": 9 }),
        json!({ "model_type": "qwen2", "rope_scaling": { "type": "linear", "factor": 2.0 } }),
        json!({ "model_type": "qwen3" }),
        json!({ "model_type": "gpt2", "embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0 }),
    ] {
        let expected = written(&path, changes.clone(), Format::F32, &device)?.forward(&tokens(&device)?)?;
        let logits = |storage| {
            let memory_plan = MemoryPlan { stream_layers: 1, ..MemoryPlan::default() };
            let options = LoadOptions { storage, memory_plan, ..LoadOptions::default() };
            LanguageModel::load_with(&path, options, &device)?.forward(&tokens(&device)?)
        };
        assert_within(&logits(Storage::Quantized)?, &expected, 1e-4, &changes.to_string());
        written(&path, changes.clone(), Format::Q8_0, &device)?;
        let expanded = LanguageModel::load_with(
            &path,
            LoadOptions { storage: Storage::Tensors, ..LoadOptions::default() },
            &device,
        )?;
        assert!(expanded.parameters().iter().all(|param| param.is_trainable()));
        assert_within(&logits(Storage::Quantized)?, &expanded.forward(&tokens(&device)?)?, 1e-4, &changes.to_string());
        assert_within(&logits(Storage::Quantized)?, &expected, 0.2, &changes.to_string());
    }
    assert_eq!(Tokenizer::load(&path)?.encode("né x")?, Vec::from_iter("né x".bytes().map(i32::from)));
    Ok(())
}

#[test]
fn each_newer_family_comes_back_as_it_was_or_as_rounding_its_matrices_makes_it() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::cpu();
    let path = folder.path().join("model.gguf");
    let tokens = tokens(&device)?;
    for (changes, format) in
        [Format::F32, Format::Q8_0].into_iter().flat_map(|format| newer_families().map(|x| (x, format)))
    {
        let original = written(&path, changes.clone(), format, &device)?;
        let loaded = LanguageModel::load(&path, DType::F32, &device)?;
        for param in original.parameters().iter().filter(|param| param.shape().len() == 2 && format != Format::F32) {
            param.pack(format)?;
        }
        assert_within(&loaded.forward(&tokens)?, &original.forward(&tokens)?, 1e-4, &changes.to_string());
    }
    Ok(())
}

#[test]
fn an_adapter_that_llama_cpp_would_ignore_is_not_made_unasked_or_written() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::cpu();
    let save = |options: LoraOptions| {
        let model = model(newer_families()[3].clone(), &device)?;
        save_gguf_adapters(folder.path().join("a.gguf"), &model, &Lora::attach(&model, options)?)
    };
    assert_fails(save(LoraOptions::new(2).targets(["per_layer_model_projection"])), "llama.cpp would ignore");
    save(LoraOptions::new(2))
}

/// Writes the file again, with `changes` to its settings. A null takes one out.
fn rewrite(path: &Path, changes: Value) -> Result<()> {
    let file = Gguf::open(path)?;
    let weights = tilegrad::nn::Weights::open(path)?;
    let tensor = |(name, shape): (&str, &[usize])| {
        let pieces = Box::new([Tensor::new(file.values(name).unwrap(), &Device::cpu())].into_iter());
        GgufTensor { name: name.into(), shape: shape.into(), format: Format::F32, pieces }
    };
    let mut metadata = file.metadata.entries.clone();
    metadata.extend(changes.as_object().unwrap().clone());
    metadata.retain(|_, value| !value.is_null());
    Gguf::write(path, &metadata, weights.shapes().map(tensor).collect())
}

#[test]
fn the_settings_of_other_converters_are_honoured() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::cpu();
    let path = folder.path().join("model.gguf");
    let [.., gemma4, _, qwen35] = newer_families();
    let expected = written(&path, qwen35, Format::F32, &device)?.forward(&tokens(&device)?)?;
    let listed =
        json!({ "qwen35.full_attention_interval": null, "qwen35.attention.recurrent_layers": [true, false, false] });
    rewrite(&path, listed).and_then(|()| rewrite(&path, json!({ "qwen35.vision.block_count": 27 })))?;
    assert_within(
        &LanguageModel::load(&path, DType::F32, &device)?.forward(&tokens(&device)?)?,
        &expected,
        1e-4,
        "a list",
    );

    let adapts_a_whole = || {
        let model = LanguageModel::load(&path, DType::F32, &device)?;
        model.save_adapters(&Lora::attach(&model, LoraOptions::new(1))?, &folder, "base")?;
        Ok::<_, tilegrad::Error>(
            fs::read_to_string(folder.path().join("adapter_config.json"))?.contains("language_model"),
        )
    };
    written(&path, gemma4, Format::F32, &device)?;
    assert!(!adapts_a_whole()?);
    rewrite(&path, json!({ "tilegrad.nested": null }))?;
    assert!(adapts_a_whole()?);
    Ok(())
}

#[test]
fn quantising_as_it_loads_equals_packing_afterwards() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::cpu();
    let model = LanguageModel::new(
        &config(json!({ "hidden_size": 256, "intermediate_size": 96 })).to_string(),
        DType::F32,
        &device,
    )?;
    scramble(&model, &device).and_then(|()| model.save(&folder))?;
    let options = LoadOptions { storage: Storage::QuantizedTo(Format::Q4_K), ..LoadOptions::default() };
    let rounded = LanguageModel::load_with(&folder, options, &device)?;
    for ((name, ours), plain) in rounded.named_parameters().into_iter().zip(model.parameters()) {
        let expected = match &*name {
            "lm_head.weight" => Some(Format::Q8_0),
            _ if name.contains("norm") => None,
            _ => Some(if ours.shape()[1] == 256 { Format::Q4_K } else { Format::Q5_0 }),
        };
        assert_eq!(ours.format(), expected, "{name}");
        expected.into_iter().try_for_each(|format| plain.pack(format))?;
        assert_within(&ours.value(), &plain.value(), 0.0, &name);
    }
    Ok(())
}

#[test]
fn a_split_file_loads_from_any_part_and_what_is_unsupported_is_named() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::cpu();
    let whole = folder.path().join("whole.gguf");
    let expected = written(&whole, json!({}), Format::F32, &device)?.forward(&tokens(&device)?)?;
    let file = Gguf::open(&whole)?;
    let weights = tilegrad::nn::Weights::open(&whole)?;
    let copy = |name: &str, changes: Value, parts: usize, part: usize| {
        let tensor = |(name, shape): (&str, &[usize])| {
            let pieces = Box::new([Tensor::new(file.values(name).unwrap(), &device)].into_iter());
            GgufTensor { name: name.into(), shape: shape.into(), format: Format::F32, pieces }
        };
        let mut metadata = file.metadata.entries.clone();
        metadata.extend(changes.as_object().unwrap().clone());
        let path = folder.path().join(name);
        Gguf::write(&path, &metadata, weights.shapes().skip(part).step_by(parts).map(tensor).collect()).map(|()| path)
    };
    let load = |path: &Path| LanguageModel::load(path, DType::F32, &device);
    let second = copy("m-00002-of-00002.gguf", json!({ "split.count": 2 }), 2, 1)?;
    assert_fails(load(&second), "m-00001-of-00002.gguf");
    copy("m-00001-of-00002.gguf", json!({ "split.count": 2 }), 2, 0)?;
    assert_within(&load(&second)?.forward(&tokens(&device)?)?, &expected, 1e-5, "the parts");

    for (changes, cause) in [
        (json!({ "llama.expert_count": 8 }), "mixture of experts"),
        (json!({ "general.architecture": "mamba" }), "\"mamba\", which is not one of: gpt2, llama"),
        (json!({ "llama.attention.clamp_kqv": 8.0 }), "llama.attention.clamp_kqv is 8"),
        (json!({ "llama.rope.dimension_count": 4 }), "partial_rotary_factor is 0.5"),
        (json!({ "llama.block_count": 3 }), "missing: model.layers.2"),
    ] {
        assert_fails(load(&copy("changed.gguf", changes, 1, 0)?), cause);
    }
    assert_fails(Tokenizer::load(copy("changed.gguf", json!({ "tokenizer.ggml.pre": "new" }), 1, 0)?), "\"new\"");
    let mut bytes = fs::read(&whole).unwrap();
    let name = bytes.windows(17).position(|window| window == b"token_embd.weight").unwrap();
    bytes[name + 17 + 4 + 16] = 16;
    fs::write(&whole, bytes).unwrap();
    assert_fails(load(&whole), "token_embd.weight: the format IQ2_XXS is not supported");
    Ok(())
}

#[test]
fn a_damaged_header_is_an_error_that_names_the_file_and_never_a_panic() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::cpu();
    let path = folder.path().join("model.gguf");
    written(&path, json!({ "num_hidden_layers": 1 }), Format::Q8_0, &device)?;
    let good = fs::read(&path).unwrap();
    let mut seed = 1_u64;
    let mut refused = 0;
    let find = |text: &[u8]| good.windows(text.len()).rposition(|window| window == text).unwrap();
    // The settings before the vocabulary, and all that follows it.
    let places = Vec::from_iter(
        (0..find(b"tokenizer.ggml.tokens") + 64).chain(find(b"ggml.add_bos") - 32..find(b"output_norm") + 64),
    );
    let mut next = |bound: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) as usize % bound
    };
    for _ in 0..1500 {
        let mut bytes = good.clone();
        let at = places[next(places.len())];
        match next(8) {
            0 => bytes.truncate(next(good.len())),
            1 => bytes[at..at + 8].fill(0xff),
            2 => bytes[at..at + 4].fill(0),
            3 => bytes[at..at + 4].copy_from_slice(&[0xff, 0xff, 0xff, 0x7f]),
            _ => bytes[at] ^= 1 << next(8),
        }
        fs::write(&path, bytes).unwrap();
        let run = || LanguageModel::load(&path, DType::F32, &device).and_then(|_| Tokenizer::load(&path));
        if let Err(error) = run() {
            assert!(error.to_string().contains("model.gguf") && error.to_string().len() < 4000, "{error:.300}");
            refused += 1;
        }
    }
    assert!(refused > 1000 && device.counters().peak_bytes < 1 << 20, "{refused}, {:?}", device.counters());
    Ok(())
}

#[test]
#[ignore = ".ci/quantized records the cases"]
fn files_from_llama_quantize_give_the_logits_of_transformers() -> Result<()> {
    let folder = std::env::var("GGUF_CASES").unwrap();
    for (name, device) in [("Q4_K_M", Device::cpu()), ("Q4_K_M", gpu()), ("Q8_0", Device::cpu()), ("Q8_0", gpu())] {
        let expected = tilegrad::io::load_safetensors(format!("{folder}/{name}.gguf.expected"), &device)?;
        let model = LanguageModel::load(format!("{folder}/{name}.gguf"), DType::F32, &device)?;
        assert_within(&model.forward(&expected["tokens"])?, &expected["logits"], 1e-3, name);
        // So few tokens read the blocks where they lie.
        assert_within(
            &model.forward(&expected["tokens"].slice(1, ..3)?)?,
            &expected["logits"].slice(1, ..3)?,
            1e-3,
            name,
        );
    }
    Ok(())
}
