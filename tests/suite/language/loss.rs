//! The loss in chunks, against the cross-entropy of whole logits.

use serde_json::json;
use tilegrad::models::{Sampling, Thrift};
use tilegrad::nn::{Layer, Lora, LoraOptions, Module};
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
            model.set_thrift(Thrift { logit_bytes, offload: adapts, recompute: tied, staged: true });
            let loss = model.loss(&tokens, &labels)?;
            let [score, count] = model.score(&tokens, &labels)?;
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
fn a_repetition_penalty_and_a_restart_choose_as_whole_passes_do() -> Result<()> {
    let device = Device::cpu();
    let penalty = 1.8;
    let model = model(json!({}), &device)?;
    let mut generation = model.generate(&[3], usize::MAX, Sampling::greedy().repetition_penalty(penalty.into()))?;
    for (prompt, cached) in [(vec![3, 1, 4], 0), (vec![3, 1, 4, 1, 5], 3), (vec![3, 1], 1)] {
        generation.restart(&prompt, 8)?;
        assert!((cached..prompt.len()).contains(&generation.cached()));
        let mut text = prompt;
        for token in generation.by_ref() {
            let logits = model.forward(&Tensor::new([&text], &device)?)?.select(1, -1)?.to_vec::<f32>()?;
            let worth = |token: i32| match logits[token as usize] {
                logit if text.contains(&token) => (logit / penalty).min(logit * penalty),
                logit => logit,
            };
            let best = (0..19).max_by(|&a, &b| worth(a).total_cmp(&worth(b))).unwrap();
            assert_eq!(token?, best);
            text.push(best);
        }
    }
    Ok(())
}
