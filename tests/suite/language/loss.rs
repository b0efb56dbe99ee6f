//! The loss and the log-probabilities in chunks, against whole logits.

use serde_json::json;
use tilegrad::models::{Example, Score};
use tilegrad::nn::{Layer, Lora, LoraOptions, MemoryPlan, Module, without_adapters};
use tilegrad::{Device, Result, Tensor};

use super::{model, scramble};
use crate::devices::gpu;
use crate::outcomes::{assert_fails, assert_within};

#[test]
fn chunks_of_scored_positions_give_the_loss_and_the_gradients_of_whole_logits() -> Result<()> {
    for (tied, adapts, scored, device) in
        [(true, false, 3, Device::cpu()), (false, true, 1, Device::cpu()), (false, false, 2, gpu())]
    {
        let mut model = model(json!({ "tie_word_embeddings": tied }), &device)?;
        if adapts {
            scramble(&Lora::attach(&model, LoraOptions::new(2).targets(["lm_head", "up_proj"]))?, &device)?;
        }
        let tokens = Tensor::from_slice(&Vec::from_iter((0..40).map(|at| at * 7 % 19)), [2, 20], &device)?;
        let labels = Vec::from_iter((0..40).map(|at| if at % scored == 0 { at * 5 % 19 } else { -100 }));
        let logits = model.forward(&tokens)?;
        let targets = Tensor::from_slice(&labels, [2, 20], &device)?;
        let expected = logits.cross_entropy(&targets)?;
        let right = logits.argmax(-1)?.eq(&targets)?.sum(..)?.item::<i32>()?;
        let wanted = expected.mul(3)?.backward()?;
        for logit_bytes in [1 << 20, 5 * 19 * 4] {
            let plan =
                MemoryPlan { logit_bytes, offload: adapts, recompute: tied, staged: true, ..MemoryPlan::default() };
            model.set_memory_plan(&plan)?;
            let loss = model.loss(&tokens, &labels)?;
            let Score { loss: score, correct: count, .. } = model.score(&tokens, &labels)?;
            [&loss, &score].into_iter().for_each(|loss| assert_within(loss, &expected, 1e-5, "the loss"));
            assert_eq!(count.item::<i32>()?, right);
            let gradients = loss.mul(3)?.backward()?;
            for (name, param) in model.named_parameters().into_iter().filter(|(_, param)| param.is_trainable()) {
                assert_within(gradients.get(&param).unwrap(), wanted.get(&param).unwrap(), 1e-4, &name);
            }
        }
        assert_fails(model.loss(&tokens, &[1]), "there are 1 labels");
        assert_fails(model.loss(&tokens, &[19; 40]), "out of range");
    }
    Ok(())
}

#[test]
fn log_probabilities_and_any_loss_of_them_are_those_of_whole_logits() -> Result<()> {
    for (tied, adapts, scored, device) in
        [(true, false, 3, Device::cpu()), (true, true, 1, Device::cpu()), (false, true, 2, gpu())]
    {
        let mut model = model(json!({ "tie_word_embeddings": tied }), &device)?;
        if adapts {
            scramble(&Lora::attach(&model, LoraOptions::new(2).targets(["lm_head", "up_proj"]))?, &device)?;
        }
        let tokens = Tensor::from_slice(&Vec::from_iter((0..40).map(|at| at * 7 % 19)), [2, 20], &device)?;
        let labels = Vec::from_iter((0..40).map(|at| if at % scored == 0 { at * 5 % 19 } else { -100 }));
        let labels = Tensor::from_slice(&labels, [2, 20], &device)?;
        let all = model.logits(&model.hidden_states(&tokens)?)?.log_softmax(-1)?;
        let picked = all.take_along_axis(-1, &labels.maximum(0)?.unsqueeze(-1)?)?.squeeze(-1)?;
        let expected = labels.ge(0)?.where_cond(picked, 0)?;
        // Each position has a gradient of its own, the unscored ones too.
        let weights = Tensor::arange(1, 41, 1, &device)?.reshape([2, 20])?.div(40)?;
        let loss_of = |log_probabilities: &Tensor| log_probabilities.sub(1)?.square()?.mul(&weights)?.mean(..);
        let wanted = loss_of(&expected)?.backward()?;
        for logit_bytes in [1 << 20, 5 * 19 * 4] {
            model.set_memory_plan(&MemoryPlan { logit_bytes, recompute: tied, ..MemoryPlan::default() })?;
            let found = model.log_probabilities(&tokens, &labels)?;
            assert_within(&found, &expected, 1e-5, "the log-probabilities");
            let gradients = loss_of(&found)?.backward()?;
            for (name, param) in model.named_parameters().into_iter().filter(|(_, param)| param.is_trainable()) {
                assert_within(gradients.get(&param).unwrap(), wanted.get(&param).unwrap(), 1e-4, &name);
            }
        }
        assert_fails(model.log_probabilities(&tokens, &[1, 2]), "log_probabilities: there are 2 labels");
    }
    Ok(())
}

#[test]
fn log_probabilities_never_hold_more_than_a_few_chunks_of_logits() -> Result<()> {
    let device = Device::cpu();
    let mut model = model(json!({ "vocab_size": 8192, "max_position_embeddings": 256 }), &device)?;
    let whole_logits = 4 * 256 * 8192 * 4;
    model.set_memory_plan(&MemoryPlan { logit_bytes: whole_logits / 32, recompute: true, ..MemoryPlan::default() })?;
    let tokens = Tensor::from_slice(&[1; 1024], [4, 256], &device)?;
    device.reset_peak_bytes();
    let gradients = model.log_probabilities(&tokens, &tokens)?.sum(..)?.backward()?;
    tilegrad::eval(model.parameters().iter().filter_map(|param| gradients.get(param)))?;
    let peak = device.counters().peak_bytes;
    assert!(peak < whole_logits as u64 / 3, "{peak} of {whole_logits}");
    Ok(())
}

#[test]
fn without_adapters_a_model_is_its_base_even_where_a_block_is_recomputed_later() -> Result<()> {
    let device = Device::cpu();
    let tokens = super::tokens(&device)?;
    let base = model(json!({}), &device)?;
    let expected = base.loss(&tokens, &tokens)?;
    let wanted = expected.backward()?;

    let mut adapted = model(json!({}), &device)?;
    let lora = Lora::attach(&adapted, LoraOptions::new(2).targets(["lm_head", "up_proj"]))?;
    scramble(&lora, &device)?;
    adapted.unfreeze();
    adapted.set_memory_plan(&MemoryPlan { recompute: true, ..MemoryPlan::default() })?;
    let found = without_adapters(|| adapted.loss(&tokens, &tokens))?;
    assert_within(&found, &expected, 1e-6, "the loss");
    let gradients = found.backward()?;
    assert!(lora.parameters().iter().all(|param| gradients.get(param).is_none()));
    let [own, theirs] = [&adapted, &base].map(|model| model.outline().embedding.weight.clone());
    assert_within(gradients.get(&own).unwrap(), wanted.get(&theirs).unwrap(), 1e-5, "the embedding's gradient");
    assert!(adapted.loss(&tokens, &tokens)?.sub(expected)?.abs()?.item::<f32>()? > 1e-2, "they are on again");
    Ok(())
}

#[test]
fn under_longrope_each_example_of_a_padded_batch_has_the_loss_that_it_has_alone() -> Result<()> {
    let longrope = json!({ "type": "longrope", "short_factor": [1, 1, 1, 1], "long_factor": [9, 7, 5, 3] });
    let changes = json!({
        "model_type": "phi3", "pad_token_id": null, "rope_scaling": longrope, "original_max_position_embeddings": 10,
    });
    let device = Device::cpu();
    let mut model = model(changes, &device)?;
    model.set_memory_plan(&MemoryPlan { recompute: true, staged: true, ..MemoryPlan::default() })?;
    for lengths in [&[15, 4, 11, 10][..], &[9, 10]] {
        let example = |length: usize| Vec::from_iter((0..=length).map(|at| ((at * 7 + length) % 19) as i32));
        let mut sum = Tensor::zeros([], &device)?;
        for &length in lengths {
            sum = sum.add(super::loss(&model, &Tensor::new([example(length)], &device)?)?.mul(length)?)?;
        }
        let expected = sum.div(lengths.iter().sum::<usize>())?;
        let examples = Vec::from_iter(lengths.iter().map(|&length| Example::new(example(length), 0)));
        let (tokens, labels) = Example::batch(&examples, 24, &device)?;
        let loss = model.loss(&tokens, &labels)?;
        assert_within(&loss, &expected, 1e-5, "the loss");
        let wanted = expected.backward()?;
        let gradients = loss.backward()?;
        for (name, param) in model.named_parameters() {
            assert_within(gradients.get(&param).unwrap(), wanted.get(&param).unwrap(), 1e-4, &name);
        }
    }
    Ok(())
}
