//! GGUF files: each family there and back, and files that are damaged.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tilegrad::io::{Gguf, GgufTensor};
use tilegrad::models::{LanguageModel, LoadOptions, Storage, Tokenizer, save_gguf, save_gguf_adapters};
use tilegrad::nn::{Layer, Lora, LoraOptions, MemoryPlan, Module, StateDict};
use tilegrad::{DType, Device, Format, Param, Result, Tensor};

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
    let mut families = newer_families();
    let [_, phi3, ..] = &mut families;
    // So short a window is refused.
    phi3["sliding_window"] = Value::Null;
    for (changes, format) in
        [Format::F32, Format::Q8_0].into_iter().flat_map(|format| families.clone().map(|x| (x, format)))
    {
        let original = written(&path, changes.clone(), format, &device)?;
        let loaded = LanguageModel::load(&path, DType::F32, &device)?;
        for (name, param) in original.named_parameters().iter().filter(|_| format != Format::F32) {
            let is_exact = ["router", ".gate.", "expert_gate", "bias", "conv1d"].iter().any(|part| name.contains(part));
            match param.shape().len() {
                _ if is_exact => {}
                // The file has these transposed, and so rounds them along the other axis.
                3 if changes["model_type"] == "gpt_oss" => {
                    let transposed = Param::new(&param.value().transpose(1, 2)?);
                    transposed.pack(format)?;
                    param.set(&transposed.value().transpose(1, 2)?)?;
                }
                rank @ (2 | 3) if format.suits(param.shape()[rank - 1]) => param.pack(format)?,
                2 | 3 => param.set(&param.value().cast(DType::F16)?.cast(DType::F32)?)?,
                _ => {}
            }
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
    rewrite_with(path, changes, Format::F32, |_| Ok(()))
}

/// One device for the tensors of all the files that are compared.
static CPU: LazyLock<Device> = LazyLock::new(Device::cpu);

fn tensors_of(path: &Path) -> Result<StateDict> {
    let file = Gguf::open(path)?;
    let tensor =
        |(name, shape): (&str, &[usize])| Ok((name.to_owned(), Tensor::new(file.values(name)?, &CPU)?.reshape(shape)?));
    tilegrad::nn::Weights::open(path)?.shapes().map(tensor).collect()
}

/// [`rewrite`], with its tensors edited, and its matrices in `format` where that suits them.
fn rewrite_with(
    path: &Path,
    changes: Value,
    format: Format,
    edit: impl Fn(&mut StateDict) -> Result<()>,
) -> Result<()> {
    let mut tensors = tensors_of(path)?;
    edit(&mut tensors)?;
    let tensor = |(name, value): (String, Tensor)| {
        let format = if value.rank() == 2 && format.suits(value.shape()[1]) { format } else { Format::F32 };
        GgufTensor { name, shape: value.shape().into(), format, pieces: Box::new([Ok(value)].into_iter()) }
    };
    let mut metadata = Gguf::open(path)?.metadata.entries;
    metadata.extend(changes.as_object().unwrap().clone());
    metadata.retain(|_, value| !value.is_null());
    Gguf::write(path, &metadata, tensors.into_iter().map(tensor).collect())
}

fn logits_of(path: &Path) -> Result<Tensor> {
    LanguageModel::load(path, DType::F32, &CPU)?.forward(&tokens(&CPU)?)
}

/// Joins the tensors that llama.cpp's converter does: Qwen3.5's always, and attention's with `--fuse-qkv`.
fn fuse(tensors: &mut StateDict) -> Result<()> {
    let kinds: [(&str, &[&str]); 3] = [
        ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
        ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
        ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ];
    for (kind, parts) in kinds {
        for name in Vec::from_iter(tensors.keys().filter(|name| name.contains(&format!(".{}.", parts[0]))).cloned()) {
            let names = Vec::from_iter(parts.iter().map(|part| name.replace(parts[0], part)));
            if names.iter().all(|name| tensors.contains_key(name)) {
                let rows = Vec::from_iter(names.iter().filter_map(|name| tensors.remove(name)));
                tensors.insert(name.replace(parts[0], kind), Tensor::concat(&rows, 0)?);
            }
        }
    }
    Ok(())
}

#[test]
fn fused_tensors_load_and_the_file_of_adapters_applies_to_them() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::cpu();
    let [path, adapters, merged] = ["model.gguf", "adapters.gguf", "merged.gguf"].map(|name| folder.path().join(name));
    let [_, _, _, gemma4, .., qwen35] = newer_families();
    let some = LoraOptions::new(2).targets(["q_proj", "v_proj"]);
    for (changes, options) in
        [(qwen35, LoraOptions::new(3)), (gemma4, LoraOptions::new(2)), (json!({ "attention_bias": true }), some)]
    {
        let what = changes.to_string();
        written(&path, changes, Format::Q8_0, &device)?;
        let expected = logits_of(&path)?;
        rewrite_with(&path, json!({}), Format::Q8_0, fuse)?;
        assert!(tensors_of(&path)?.keys().any(|name| name.contains("attn_qkv")));
        assert_within(&logits_of(&path)?, &expected, 1e-4, &what);

        let model = LanguageModel::load(&path, DType::F32, &device)?;
        let lora = Lora::attach(&model, options)?;
        scramble(&lora, &device)?;
        save_gguf_adapters(&adapters, &model, &lora)?;
        // What llama.cpp does with them.
        let alpha: f64 = Gguf::open(&adapters)?.metadata.need("adapter.lora.alpha")?;
        let factors = tensors_of(&adapters)?;
        fs::copy(&path, &merged).unwrap();
        rewrite_with(&merged, json!({}), Format::F32, |tensors| {
            for name in factors.keys().filter_map(|name| name.strip_suffix(".lora_a")) {
                let [a, b] = ["a", "b"].map(|factor| &factors[&format!("{name}.lora_{factor}")]);
                let change = b.matmul(a)?.mul(alpha / a.shape()[0] as f64)?;
                tensors.insert(name.into(), tensors[name].add(change)?);
            }
            Ok(())
        })?;
        assert_within(&logits_of(&merged)?, &model.forward(&tokens(&device)?)?, 1e-3, &what);
    }
    rewrite(&path, json!({ "llama.attention.head_count_kv": 1 }))?;
    assert_fails(logits_of(&path), "blk.0.attn_qkv.weight has 64 rows, and the model needs 48");
    Ok(())
}

#[test]
fn the_keys_of_ollama_and_of_the_recent_converter_give_the_model_that_they_stand_for() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::cpu();
    let path = folder.path().join("model.gguf");
    let [smollm3, _, gemma3, _, yarn, .., qwen35] = newer_families();
    let with = |base: &Value, changes: Value| {
        let mut all = base.clone();
        all.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        all
    };
    let gemma3 = with(&gemma3, json!({ "rope_theta": 1e6, "query_pre_attn_scalar": 8 }));
    let scaled = json!({ "rope_scaling": { "rope_type": "linear", "factor": 8.0 } });
    let no_rope = json!({ "gemma3.rope.freq_base": null, "gemma3.rope.freq_base_swa": null, "gemma3.rope.dimension_count": null });
    let thetas = with(&no_rope, json!({ "gemma3.rope.global.freq_base": 50.0, "gemma3.rope.local.freq_base": 7.0 }));
    let with_thetas = json!({ "rope_theta": 50.0, "rope_local_base_freq": 7.0 });
    let of_1b = with(&gemma3, json!({ "num_hidden_layers": 26 }));
    let other_yarn =
        json!({ "rope_scaling": with(&yarn["rope_scaling"], json!({ "attention_factor": 2.0, "truncate": false })) });
    let ollamas_qwen = json!({
        "qwen35.attention.head_count_kv": [0, 2], "qwen35.ssm.v_head_reordered": true, "qwen35.image_token_id": 7,
        "qwen35.rope.mrope_interleaved": true, "qwen35.mrope_sections": [1, 0, 0],
    });
    // The model that is written, the changes to its keys, and the changes to its config that mean the same.
    for (base, keys, meaning) in [
        (&gemma3, no_rope.clone(), scaled.clone()),
        (&gemma3, with(&no_rope, json!({ "gemma3.context_length": 32_768 })), json!({})),
        (&gemma3, with(&thetas, json!({ "gemma3.context_length": 131_072 })), with(&with_thetas, scaled)),
        (&of_1b, with(&thetas, json!({ "gemma3.final_logit_softcapping": 30.0 })), with_thetas),
        (&gemma3, json!({ "gemma3.context_length": 131_072 }), json!({})),
        (&gemma3, json!({ "gemma3.attention.sliding_window": null }), json!({ "sliding_window_pattern": 1 })),
        (
            &gemma3,
            json!({ "gemma3.attention.sliding_window_pattern": [false, true] }),
            json!({ "layer_types": ["full_attention", "sliding_attention"] }),
        ),
        (
            &smollm3,
            json!({ "smollm3.attention.rope_pattern": [true, false, true, true] }),
            json!({ "no_rope_layers": [1, 0, 1, 1] }),
        ),
        (
            &yarn,
            json!({ "qwen3.rope.scaling.yarn_attn_factor": 2.0, "qwen3.rope.scaling.yarn_truncate": false }),
            other_yarn,
        ),
        (&qwen35, ollamas_qwen, json!({})),
    ] {
        written(&path, base.clone(), Format::F32, &device)?;
        rewrite_with(&path, keys.clone(), Format::F32, |tensors| {
            if let Some(bias) = tensors.remove("blk.0.ssm_dt.bias") {
                tensors.extend([("blk.0.ssm_dt".into(), bias.clone()), ("mtp.norm.weight".into(), bias)]);
            }
            Ok(())
        })?;
        let sizes = json!({ "vocab_size": 256, "hidden_size": 32, "intermediate_size": 64 });
        let expected = model(with(&with(&sizes, base.clone()), meaning), &device)?.forward(&tokens(&device)?)?;
        assert_within(&logits_of(&path)?, &expected, 1e-3, &keys.to_string());
    }
    Ok(())
}

#[test]
fn a_sliding_window_that_llama_cpp_ignores_becomes_the_context_length() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let context_with = |window: usize| {
        let phi3 = json!({ "model_type": "phi3", "sliding_window": window, "max_position_embeddings": 512, "pad_token_id": 0 });
        written(&path, phi3, Format::F32, &Device::cpu())?;
        Gguf::open(&path)?.metadata.size("phi3.context_length")
    };
    assert_eq!(context_with(300)?, 300);
    assert_eq!(context_with(1000)?, 512);
    assert_fails(context_with(9), "a sliding window");
    Ok(())
}

#[test]
fn the_settings_of_other_converters_are_honoured() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::cpu();
    let path = folder.path().join("model.gguf");
    let [_, _, _, gemma4, .., qwen35] = newer_families();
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
        (json!({ "llama.expert_count": 8 }), "llama.expert_count is 8"),
        (json!({ "general.architecture": "mamba" }), "\"mamba\", which is not one of: gpt2, llama"),
        (json!({ "llama.attention.clamp_kqv": 8.0 }), "llama.attention.clamp_kqv is 8"),
        (json!({ "llama.rope.dimension_count": 4 }), "partial_rotary_factor is 0.5"),
        (json!({ "llama.attention.causal": false }), "attention.causal is false"),
        (json!({ "llama.rope.scaling.yarn_log_multiplier": 0.1 }), "yarn_log_multiplier is 0.1"),
        (json!({ "llama.attention.head_count_kv": [2, 4] }), "differs from layer to layer"),
        (json!({ "prism.hadamard.version": 1 }), "prism.hadamard"),
        (json!({ "llama.block_count": 3 }), "missing: model.layers.2"),
    ] {
        assert_fails(load(&copy("changed.gguf", changes, 1, 0)?), cause);
    }
    assert_fails(Tokenizer::load(copy("changed.gguf", json!({ "tokenizer.ggml.pre": "new" }), 1, 0)?), "\"new\"");
    let mut bytes = fs::read(&whole).unwrap();
    let name = bytes.windows(17).position(|window| window == b"token_embd.weight").unwrap();
    bytes[name + 17 + 4 + 16] = 43;
    fs::write(&whole, bytes).unwrap();
    assert_fails(load(&whole), "token_embd.weight: the format F8_E4M3 is not supported");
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
