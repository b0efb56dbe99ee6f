//! Sequences that are decoded together get the tokens that each would get alone.

use serde_json::json;
use tilegrad::models::{LanguageModel, Sampling};
use tilegrad::nn::Module;
use tilegrad::{AdapterClass, DType, Device, Format, Result};

use super::families::every_family;
use super::{config, model};
use crate::devices::{dry_run, gpu, growth, with_policy};
use crate::outcomes::assert_fails;

/// Of one token, sharing a prefix, repeated, and about to fill the context.
fn prompts() -> Vec<Vec<i32>> {
    let of_length = |len: i32| Vec::from_iter((0..len).map(|at| 1 + (at * at + len) % 17));
    let forked = |last: i32| vec![3, 1, 4, 1, 5, 9, 2, last];
    vec![vec![7], forked(6), forked(8), of_length(93), of_length(13), forked(6), vec![2], of_length(12), of_length(4)]
}

fn check(model: &LanguageModel, sampling: Sampling, rows: &[usize]) -> Result<()> {
    let prompts = prompts();
    let alone = |(place, prompt): (usize, &Vec<i32>)| {
        model.device().set_seed(5 + prompts[..place].iter().filter(|&earlier| earlier == prompt).count() as u64);
        model.generate(prompt, 10, sampling)?.collect()
    };
    let expected: Vec<Vec<i32>> = prompts.iter().enumerate().map(alone).collect::<Result<_>>()?;
    for &rows in rows {
        let together = model.generate_batch(&prompts, 10, sampling, 5)?.at_once(rows).collect::<Result<Vec<_>>>()?;
        assert_eq!(together, expected, "{model}, {rows} rows, {sampling:?}");
    }
    Ok(())
}

#[test]
fn in_every_family_as_rows_end_and_are_replaced() -> Result<()> {
    for mut changes in every_family() {
        changes["eos_token_id"] = json!(11);
        let model = model(changes, &Device::cpu())?;
        check(&model, Sampling::temperature(3.0).top_k(9).top_p(0.95).repetition_penalty(1.3), &[1, 3, 32])?;
        check(&model, Sampling::greedy(), &[4])?;
    }
    Ok(())
}

#[test]
fn on_a_gpu() -> Result<()> {
    let changes =
        json!({ "model_type": "mistral", "sliding_window": 6, "max_position_embeddings": 104, "eos_token_id": 11 });
    check(&model(changes.clone(), &gpu())?, Sampling::temperature(3.0), &[4])?;
    check(&model(changes, &with_policy(AdapterClass::Nvidia))?, Sampling::greedy(), &[4])
}

#[test]
fn a_bad_prompt_fails_at_once_and_no_tokens_are_none() -> Result<()> {
    let model = model(json!({}), &Device::cpu())?;
    assert_fails(model.generate_batch(&[vec![1], vec![]], 3, Sampling::greedy(), 0), "the prompt is empty");
    let none = model.generate_batch(&[[1], [2]], 0, Sampling::greedy(), 0)?.collect::<Result<Vec<_>>>()?;
    assert_eq!(none, [[], []] as [[i32; 0]; 2]);
    Ok(())
}

#[test]
fn a_step_of_many_reads_the_weights_once_and_a_shared_prompt_is_read_once() -> Result<()> {
    let device = dry_run(AdapterClass::Nvidia);
    let sizes = json!({
        "vocab_size": 32768, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "head_dim": 128,
        "max_position_embeddings": 256,
    });
    let model = LanguageModel::new(&config(sizes).to_string(), DType::F32, &device)?;
    for param in model.parameters().iter().filter(|param| param.shape().len() == 2) {
        param.pack(Format::Q4_K)?;
    }
    let cost = |counter, rows: usize, prompt_len: usize, tokens: usize| {
        let prompts = vec![vec![1; prompt_len]; rows];
        let generation = model.generate_batch(&prompts, tokens, Sampling::greedy(), 0).unwrap().at_once(rows);
        growth(&device, counter, || drop(generation.collect::<Result<Vec<_>>>().unwrap())) as f64
    };
    let step_bytes =
        |rows| cost(|counters| counters.moved_bytes, rows, 2, 3) - cost(|counters| counters.moved_bytes, rows, 2, 2);
    step_bytes(1);
    for rows in [2, 7, 16, 32] {
        assert!(step_bytes(rows) < 1.3 * step_bytes(1), "{rows} rows: {} and {}", step_bytes(rows), step_bytes(1));
    }
    let flops = |rows| cost(|counters| counters.flops, rows, 200, 1);
    assert!(flops(8) < 1.1 * flops(1));
    Ok(())
}
