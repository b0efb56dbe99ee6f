//! The Llama family at a small size: its arithmetic, its cache and its sampling.

mod batches;
mod chats;
mod costs;
mod families;
mod files;
mod fitting;
mod gguf;
mod lora;
mod loss;
mod packing;
mod reference;
mod session;
mod templates;
mod tokenizer;
mod transformers;
mod vocabularies;

use serde_json::{Value, json};
use tilegrad::models::{LanguageModel, Sampling};
use tilegrad::nn::{KvCache, Layer, Module};
use tilegrad::{DType, Device, Result, Tensor, eval};

use crate::devices::{both, gpu};
use crate::outcomes::{assert_fails, assert_within};

/// A small Llama's config, with `changes`.
fn config(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 19, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 24,
        "rms_norm_eps": 0.01, "rope_theta": 50.0, "eos_token_id": null,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

/// Large enough for every weight to sway the logits.
fn scramble(module: &dyn Module, device: &Device) -> Result<()> {
    let host = Device::cpu();
    host.set_seed(3);
    for param in module.parameters() {
        let value = Tensor::randn(param.shape(), &host)?.mul(0.4)?.cast(param.value().dtype())?;
        param.set(&value.to_device(device)?)?;
    }
    eval(module.state_dict().values())
}

fn model(changes: Value, device: &Device) -> Result<LanguageModel> {
    let model = LanguageModel::new(&config(changes).to_string(), DType::F32, device)?;
    scramble(&model, device).map(|()| model)
}

const TOKENS: [i32; 9] = [3, 1, 4, 1, 5, 9, 2, 6, 18];

fn tokens(device: &Device) -> Result<Tensor> {
    Tensor::new([TOKENS], device)
}

fn loss(model: &LanguageModel, tokens: &Tensor) -> Result<Tensor> {
    model.forward(&tokens.slice(1, ..-1)?)?.cross_entropy(&tokens.slice(1, 1..)?)
}

#[test]
fn each_family_gives_the_logits_of_plain_loops_with_and_without_a_cache() -> Result<()> {
    let llama3 = json!({
        "rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    });
    let cases = [
        (json!({ "rope_scaling": llama3, "attention_bias": true, "mlp_bias": true }), [99, 99], Device::cpu()),
        (json!({ "tie_word_embeddings": true, "num_key_value_heads": 4 }), [99, 99], Device::cpu()),
        (json!({ "model_type": "mistral", "sliding_window": 3 }), [3, 3], Device::cpu()),
        (json!({ "model_type": "qwen2", "sliding_window": 3, "max_window_layers": 0 }), [99, 99], Device::cpu()),
        (
            json!({ "model_type": "qwen3", "use_sliding_window": true, "sliding_window": 4, "max_window_layers": 1 }),
            [99, 4],
            gpu(),
        ),
    ];
    for (changes, windows, device) in cases {
        let model = model(changes.clone(), &device)?;
        let tokens = tokens(&device)?;
        let what = changes.to_string();
        let expected = reference::logits(&model.state_dict(), &TOKENS, windows, changes.get("rope_scaling").is_some());
        let expected = Tensor::new([expected], &device)?;
        assert_within(&model.forward(&tokens)?, &expected, 1e-4, &what);
        let mut cache = KvCache::new(12);
        for part in [0..4, 4..5, 5..9] {
            let logits = model.next_logits(&tokens.slice(1, part.clone())?, &mut cache)?;
            assert_within(&logits, &expected.select(1, part.end - 1)?, 1e-4, &what);
        }
        assert_fails(model.next_logits(&tokens, &mut cache), "18 tokens are past the cache's capacity, 12");
        assert_fails(model.next_logits(&Tensor::new([[1], [2]], &device)?, &mut cache), "not made for this model");
        assert_eq!(cache.len(), 9);
    }
    Ok(())
}

#[test]
fn generation_follows_the_logits_and_ends_at_any_stop_token() -> Result<()> {
    let device = Device::cpu();
    let generate = |model: &LanguageModel| model.generate(&TOKENS, 8, Sampling::greedy())?.collect::<Result<Vec<_>>>();
    let endless = model(json!({}), &device)?;
    let new = generate(&endless)?;
    let best = endless.forward(&Tensor::new([[&TOKENS[..], &new].concat()], &device)?)?.argmax(-1)?;
    assert_eq!(best.to_vec::<i32>()?[8..16], new);
    let end = new.iter().position(|&token| token == new[2]).unwrap();
    assert_eq!(generate(&model(json!({ "eos_token_id": [99, new[2]] }), &device)?)?, new[..=end]);
    Ok(())
}

#[test]
fn top_p_keeps_the_fewest_tokens_that_hold_the_share() -> Result<()> {
    for device in both() {
        let logits = Tensor::new([0.1, 0.4, 0.05, 0.3, 0.15], &device)?.log()?.broadcast_to([4000, 5])?;
        for (sampling, expected) in [
            (Sampling::temperature(1.0), [0.1, 0.4, 0.05, 0.3, 0.15]),
            (Sampling::temperature(1.0).top_p(0.75), [0.0, 0.47, 0.0, 0.353, 0.176]),
            // Of the three that are left, two hold 0.82.
            (Sampling::temperature(1.0).top_k(3).top_p(0.75), [0.0, 0.571, 0.0, 0.429, 0.0]),
            (Sampling::temperature(1.0).top_p(1e-9), [0.0, 1.0, 0.0, 0.0, 0.0]),
            (Sampling::temperature(1e-300), [0.0, 1.0, 0.0, 0.0, 0.0]),
        ] {
            let drawn = sampling.choose(&logits)?.to_vec::<i32>()?;
            for (token, expected) in (0..).zip(expected) {
                let seen = drawn.iter().filter(|&&other| other == token).count() as f64 / 4000.0;
                assert!((seen - expected).abs() < 0.03 && (seen == 0.0) == (expected == 0.0), "{sampling:?}: {seen}");
            }
        }
        let broken = Tensor::new([[0.0, f32::NAN], [f32::INFINITY, 0.0], [f32::NEG_INFINITY, 1.0]], &device)?;
        assert_eq!(Sampling::greedy().choose(&broken)?.to_vec::<i32>()?, [-1, -1, 1]);
        assert_fails(Sampling::temperature(1.0).top_p(0.0).choose(&broken), "`top_p` must be above 0");
    }
    Ok(())
}

#[test]
fn the_cpus_matrix_vector_products_agree_with_a_loop_at_any_length_and_place() -> Result<()> {
    let device = Device::cpu();
    let value = |at: usize| (at * at % 7) as f32 - 3.0;
    for (terms, dtype) in [(128, DType::F32), (213, DType::F32), (1001, DType::F32), (131, DType::F16)] {
        let numbers: Vec<f32> = (0..2 * 40 * (terms + 1)).map(value).collect();
        let all = Tensor::from_slice(&numbers, [2, 40, terms + 1], &device)?.cast(dtype)?.slice(2, 1..)?;
        let sums = all.flip(1)?.matmul(&all.slice(1, 3..4)?.t()?)?.add(1)?;
        let row = |batch: usize, row: usize| &numbers[(batch * 40 + row) * (terms + 1) + 1..][..terms];
        let dot = |at: usize| row(at / 40, 39 - at % 40).iter().zip(row(at / 40, 3)).map(|(a, b)| a * b).sum::<f32>();
        assert_eq!(sums.to_vec::<f32>()?, (0..80).map(|at| dot(at) + 1.0).collect::<Vec<_>>());
    }
    Ok(())
}
