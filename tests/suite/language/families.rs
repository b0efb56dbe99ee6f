//! The families that depart from Llama. `.ci/language` holds their arithmetic to that of `transformers`.

use serde_json::{Value, json};
use tilegrad::models::{LanguageModel, Sampling};
use tilegrad::nn::{KvCache, Layer, MemoryPlan};
use tilegrad::{DType, Device, Result, Tensor, no_grad};

use super::{config, model};
use crate::outcomes::{assert_fails, assert_within};

pub fn newer_families() -> [Value; 8] {
    [
        json!({ "model_type": "smollm3", "num_hidden_layers": 4, "pad_token_id": 0 }),
        json!({ "model_type": "phi3", "partial_rotary_factor": 0.5, "sliding_window": 9, "pad_token_id": 0 }),
        json!({ "model_type": "gemma3_text", "sliding_window": 5, "sliding_window_pattern": 2 }),
        json!({
            "model_type": "gemma4_text", "num_hidden_layers": 4, "global_head_dim": 16, "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
            "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 256,
        }),
        json!({ "model_type": "qwen3", "rope_scaling": { "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8 } }),
        json!({ "model_type": "gpt_oss", "num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 5 }),
        json!({
            "model_type": "qwen4_moe_text", "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
            "linear_key_head_dim": 16, "linear_value_head_dim": 8, "output_gate_type": "sigmoid", "num_experts": 5,
            "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "hc_lowrank": 32,
            "indexer_n_heads": 16, "indexer_head_dim": 16, "indexer_budget": 4, "indexer_compress_ratio": 2,
            "ple_layer_ids": [1], "ple_eos_token_id": 5, "ngram_vocab_size_base": 50, "heads_per_ngram": 2,
        }),
        json!({
            "model_type": "qwen3_5_text", "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
            "linear_key_head_dim": 16, "linear_value_head_dim": 8,
        }),
    ]
}

/// One of each kind of decoder, with a context of 96 tokens.
pub fn every_family() -> impl Iterator<Item = Value> {
    let longrope = json!({ "type": "longrope", "short_factor": [1, 1, 2, 2], "long_factor": [1, 3, 5, 9] });
    let others = [
        json!({ "model_type": "llama" }),
        json!({ "model_type": "mistral", "sliding_window": 3 }),
        json!({ "model_type": "phi3", "rope_scaling": longrope, "original_max_position_embeddings": 12, "pad_token_id": 0 }),
        json!({
            "model_type": "gpt2", "embd_pdrop": 0, "resid_pdrop": 0,
            "attn_pdrop": 0,
        }),
    ];
    others.into_iter().chain(newer_families()).map(|mut changes| {
        changes["max_position_embeddings"] = json!(96);
        changes
    })
}

#[test]
fn a_text_in_parts_gives_the_logits_of_the_whole() -> Result<()> {
    let device = Device::cpu();
    let tokens = Tensor::new([Vec::from_iter((0..150).map(|at| at * at % 19))], &device)?;
    for mut changes in newer_families() {
        changes["max_position_embeddings"] = json!(150);
        let model = model(changes.clone(), &device)?;
        let mut cache = KvCache::new(150);
        let expected = model.forward(&tokens)?;
        for part in [0..3, 3..4, 4..5, 5..149, 149..150] {
            let logits = model.next_logits(&tokens.slice(1, part.clone())?, &mut cache)?;
            assert_within(&logits, &expected.select(1, part.end - 1)?, 1e-3, &changes.to_string());
        }
    }
    Ok(())
}

#[test]
fn a_key_of_another_family_changes_nothing() -> Result<()> {
    const GEMMAS: &[&str] = &["gemma3_text", "gemma4_text"];
    // Each key, and the families whose class in `transformers` reads it.
    let keys: [(&str, Value, &[&str]); 12] = [
        ("final_logit_softcapping", json!(0.5), GEMMAS),
        ("hidden_activation", json!("gelu_pytorch_tanh"), GEMMAS),
        ("query_pre_attn_scalar", json!(1000), &["gemma3_text"]),
        ("rope_local_base_freq", json!(3.0), &["gemma3_text"]),
        ("attn_logit_softcapping", json!(0.5), &["gemma3_text"]),
        ("global_head_dim", json!(4), &["gemma4_text"]),
        ("attention_k_eq_v", json!(true), &["gemma4_text"]),
        ("num_kv_shared_layers", json!(1), &["gemma4_text"]),
        ("hidden_size_per_layer_input", json!(4), &["gemma4_text"]),
        ("no_rope_layer_interval", json!(1), &["smollm3"]),
        ("mlp_bias", json!(true), &["llama", "smollm3"]),
        ("resid_pdrop", json!(1.0), &["phi3"]),
    ];
    let logits = |changes: Value| {
        let device = Device::cpu();
        let model = model(changes, &device)?;
        tilegrad::nn::Module::set_training(&model, true);
        model.forward(&Tensor::new([[3, 1, 4, 1, 5, 9, 2]], &device)?)?.to_vec::<f32>()
    };
    let older = ["llama", "mistral", "qwen2"].map(|name| json!({ "model_type": name }));
    for family in older.into_iter().chain(newer_families()) {
        let expected = logits(family.clone())?;
        let name = family["model_type"].as_str().unwrap();
        for (key, value, _) in keys.iter().filter(|(_, _, readers)| !readers.contains(&name)) {
            let mut changed = family.clone();
            changed[key] = value.clone();
            assert_eq!(logits(changed)?, expected, "{key} in {name}");
        }
    }
    Ok(())
}

#[test]
fn streamed_layers_write_the_same_tokens() -> Result<()> {
    for mut changes in newer_families() {
        changes["hidden_size"] = json!(32);
        changes["intermediate_size"] = json!(64);
        let mut model = model(changes.clone(), &Device::cpu())?;
        let written = |model: &LanguageModel| -> Result<Vec<i32>> {
            model.generate(&[3, 1, 4, 1, 5, 9], 8, Sampling::greedy())?.collect()
        };
        let expected = written(&model)?;
        model.set_memory_plan(&MemoryPlan { stream_layers: usize::MAX, ..MemoryPlan::default() })?;
        assert!(model.outline().embedding.weight.is_on_host());
        assert_eq!(written(&model)?, expected, "{changes}");
    }
    Ok(())
}

#[test]
fn the_delta_rule_takes_memory_in_proportion_to_the_text_and_decodes_in_a_constant_state() -> Result<()> {
    let [.., mut changes] = newer_families();
    changes["layer_types"] = json!(["linear_attention", "linear_attention"]);
    changes["max_position_embeddings"] = json!(4096);
    let bytes = |time: usize| {
        let device = Device::cpu();
        let model = model(changes.clone(), &device)?;
        let mut cache = KvCache::new(4096);
        no_grad(|| model.next_logits(&Tensor::new([vec![1; time]], &device)?, &mut cache))?.to_vec::<f32>()?;
        Ok::<_, tilegrad::Error>([device.counters().peak_bytes, device.counters().live_bytes])
    };
    let [short_peak, short_kept] = bytes(512)?;
    let [long_peak, long_kept] = bytes(4096)?;
    assert!(long_peak < 9 * short_peak && long_kept == short_kept, "{short_peak} {long_peak} {short_kept} {long_kept}");
    Ok(())
}

#[test]
fn what_does_not_run_is_refused_with_what_does() {
    for (changes, cause) in [
        (json!({ "model_type": "qwen3_moe", "num_experts": 2 }), "it sends each token to 8 experts, and has only 2"),
        (json!({ "model_type": "mixtral", "num_local_experts": 8 }), "\"mixtral\", which is not supported"),
        (json!({ "model_type": "gemma4_text", "enable_moe_block": true }), "num_experts"),
        (json!({ "model_type": "qwen3_5_text", "hidden_act": "gelu_pytorch_tanh" }), "hidden_act"),
        (
            json!({ "model_type": "gemma4_text", "rope_parameters": { "partial_rotary_factor": 0.5 } }),
            "partial_rotary_factor",
        ),
        (json!({ "model_type": "mamba" }), "those that run are the language models gpt2, llama"),
    ] {
        assert_fails(LanguageModel::new(&config(changes).to_string(), DType::F32, &Device::cpu()), cause);
    }
}

#[test]
fn a_recurrent_model_keeps_its_cache_though_the_opening_of_its_answer_is_not_history() -> Result<()> {
    use tilegrad::models::{Message, ReplyOptions, Session};

    let [.., mut changes] = newer_families();
    changes["vocab_size"] = json!(256);
    changes["max_position_embeddings"] = json!(200);
    let template =
        "{% for m in messages %}{{ m.content }}${% endfor %}{% if add_generation_prompt %}<think>{% endif %}";
    let (tokenizer, _) = super::tokenizer::bytes_with(json!({ "chat_template": template }))?;
    let turns = [("user", "x".repeat(40)), ("assistant", "y".into()), ("user", "z".repeat(20))]
        .map(|(role, text)| Message::new(role, text));
    let options = ReplyOptions { tokens: 5, temperature: Some(0.0), ..ReplyOptions::default() };
    let answer = |session: &Session, count: usize| {
        let reply = session.chat(&turns[..count].into(), &options)?;
        Ok::<_, tilegrad::Error>((reply.cached_tokens, reply.collect::<Result<String>>()?))
    };
    let new_session = || model(changes.clone(), &Device::cpu()).map(|model| Session::new(model, tokenizer.clone()));
    let going_on = new_session()?;
    answer(&going_on, 1)?;
    let (_, afresh) = answer(&new_session()?, 3)?;
    assert_eq!(answer(&going_on, 3)?, (32, afresh));
    Ok(())
}

#[test]
fn a_model_that_outgrows_f16_is_never_saved_as_one_to_run_in_it() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    for (kind, dtype) in [("llama", "float16"), ("gemma3_text", "float32")] {
        LanguageModel::new(&config(json!({ "model_type": kind })).to_string(), DType::F16, &Device::cpu())?
            .save(&folder)?;
        assert_eq!(tilegrad::io::Config::load(folder.path().join("config.json"))?.need::<String>("dtype")?, dtype);
    }
    Ok(())
}

#[test]
fn yarn_lengthens_a_context_that_the_config_leaves_as_it_was() -> Result<()> {
    let yarn = json!({ "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32 });
    let changes = json!({ "model_type": "qwen2", "max_position_embeddings": 32, "rope_scaling": yarn });
    assert_eq!(model(changes, &Device::cpu())?.context_length(), 128);
    Ok(())
}

#[test]
fn a_gguf_file_holds_the_same_model_or_is_refused() -> Result<()> {
    use tilegrad::models::{Tokenizer, save_gguf};

    let folder = tempfile::tempdir().unwrap();
    let device = Device::cpu();
    let path = folder.path().join("model.gguf");
    let save = |mut changes: Value| {
        changes["vocab_size"] = json!(256);
        changes["max_position_embeddings"] = json!(64);
        save_gguf(&path, &model(changes, &device)?, &Tokenizer::bytes()?, tilegrad::Format::F32)
    };
    assert_fails(save(json!({ "hidden_act": "gelu_pytorch_tanh" })), "another activation");
    assert_fails(save(json!({ "model_type": "gemma3_text", "attention_bias": true })), "attention_bias");
    assert_fails(
        save(json!({ "rope_scaling": { "type": "yarn", "factor": 2.0, "truncate": false } })),
        "rotary positions",
    );
    let [_, mut phi3, ..] = newer_families();
    phi3["sliding_window"] = json!(64);
    save(phi3)?;
    assert_eq!(LanguageModel::load(&path, DType::F32, &device)?.context_length(), 64);
    Ok(())
}
