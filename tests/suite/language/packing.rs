//! A packed row gives the loss and the gradients of its examples apart, under every memory plan.

use serde_json::{Value, json};
use tilegrad::models::{Example, LanguageModel};
use tilegrad::nn::{Layer, Lora, LoraOptions, MemoryPlan, Module};
use tilegrad::{AdapterClass, DType, Device, Result, Tensor};

use super::families::every_family;
use super::{config, model, scramble};
use crate::devices::{dry_run, gpu, growth, with_policy};
use crate::outcomes::assert_within;

/// Forked, repeated and nested, with one that shares nothing and is longer than a recurrent layer's chunk.
fn examples() -> Vec<Example> {
    let after_prompt = |answer: &[i32]| [&[3, 1, 4, 1, 5, 9][..], answer].concat();
    vec![
        Example::new(after_prompt(&[2, 6, 5, 3]), 6),
        Example::new(Vec::from_iter((0..70).map(|at| 1 + at * at % 17)), 40),
        Example::new(after_prompt(&[7, 7, 1, 8, 2, 8, 1, 8, 2]), 6),
        Example::new(after_prompt(&[2, 6, 5, 3]), 6),
        Example::new(after_prompt(&[2, 6]), 2),
        Example::new(vec![3, 1, 8], 1),
    ]
}

fn loss_apart(model: &LanguageModel, examples: &[Example]) -> Result<Tensor> {
    let count: usize = examples.iter().map(Example::labels).sum();
    let mut sum = Tensor::zeros([], model.device())?;
    for example @ Example { tokens, is_answer, .. } in examples {
        let logits = model.forward(&Tensor::new([&tokens[..tokens.len() - 1]], model.device())?)?;
        let labels = Vec::from_iter((1..tokens.len()).map(|at| if is_answer[at] { tokens[at] } else { -100 }));
        let loss = logits.cross_entropy(&Tensor::new([labels], model.device())?)?;
        sum = sum.add(loss.mul(example.labels() as f64 / count as f64))?;
    }
    Ok(sum)
}

/// The loss, and then the gradients of what is trained.
fn results(model: &LanguageModel, loss: Tensor) -> Result<Vec<Tensor>> {
    let gradients = loss.backward()?;
    let found = model.parameters().into_iter().filter_map(|param| gradients.get(&param).cloned());
    [loss].into_iter().chain(found).map(|x| x.to_device(&Device::cpu())).collect()
}

fn check(changes: &Value, plans: &[MemoryPlan], device: &Device) -> Result<()> {
    let examples = examples();
    let reference = model(changes.clone(), &Device::cpu())?;
    let expected = results(&reference, loss_apart(&reference, &examples)?)?;
    let mut model = model(changes.clone(), device)?;
    let packer = model.packer().unwrap();
    for (plan, row_examples) in plans.iter().zip([6, 4].into_iter().cycle()) {
        model.set_memory_plan(plan)?;
        let rows = Vec::from_iter(examples.chunks(row_examples).map(Vec::from_iter));
        let ours = results(&model, model.packed_loss(&packer.pack_rows(&rows, usize::MAX, device)?)?)?;
        assert_eq!(ours.len(), expected.len());
        for (ours, expected) in ours.iter().zip(&expected) {
            let size = expected.abs()?.max(..)?.item::<f32>()?;
            assert_within(ours, expected, 1e-3 * size + 1e-6, &format!("{changes} with {plan:?}"));
        }
    }
    Ok(())
}

#[test]
fn every_family_learns_from_a_row_as_from_its_examples() -> Result<()> {
    let staged = MemoryPlan { staged: true, ..MemoryPlan::default() };
    let recomputed = MemoryPlan { recompute: true, logit_bytes: 1024, ..staged };
    let selective = MemoryPlan { selective_blocks: 9, kept_blocks: 1, ..recomputed };
    let plans = [MemoryPlan::default(), staged, selective, recomputed, MemoryPlan { offload: true, ..recomputed }];
    every_family().try_for_each(|changes| check(&changes, &plans, &Device::cpu()))
}

#[test]
fn so_does_a_gpu() -> Result<()> {
    let plan = MemoryPlan { staged: true, recompute: true, selective_blocks: 1, ..MemoryPlan::default() };
    let windowed = json!({ "model_type": "mistral", "sliding_window": 5, "max_position_embeddings": 96 });
    check(&windowed, &[plan], &gpu())?;
    check(&windowed, &[plan], &with_policy(AdapterClass::Nvidia))
}

#[test]
#[ignore = "builds many shaders; `.ci/language` and `.ci/simcard` run it"]
fn so_does_every_family_on_a_gpu() -> Result<()> {
    let plan = MemoryPlan { staged: true, recompute: true, selective_blocks: 1, ..MemoryPlan::default() };
    every_family().try_for_each(|changes| check(&changes, &[plan], &gpu()))
}

#[test]
fn a_shared_prefix_is_in_the_row_once_unless_that_would_change_the_result() -> Result<()> {
    let row_len =
        |changes| Ok::<_, tilegrad::Error>(model(changes, &Device::cpu())?.packer().unwrap().row_len(&examples()));
    assert_eq!(row_len(json!({}))?, 6 + 3 + 8 + 69);
    assert_eq!(row_len(json!({ "attention_dropout": 0.1 }))?, 9 + 69 + 14 + 9 + 7 + 2);
    Ok(())
}

/// A frozen model whose matrices can be streamed, with adapters.
fn adapted(device: &Device) -> Result<LanguageModel> {
    let sizes = json!({ "hidden_size": 64, "intermediate_size": 256, "max_position_embeddings": 96 });
    let model = LanguageModel::new(&config(sizes).to_string(), DType::F32, device)?;
    Lora::attach(&model, LoraOptions::new(2))?;
    scramble(&model, device).map(|()| model)
}

#[test]
fn a_streamed_layer_is_uploaded_once_for_all_the_rows() -> Result<()> {
    let device = Device::cpu();
    let examples = examples();
    let mut model = adapted(&device)?;
    let expected = results(&model, loss_apart(&model, &examples)?)?;
    model.set_memory_plan(&MemoryPlan { recompute: true, stream_layers: 2, ..MemoryPlan::default() })?;
    let packer = model.packer().unwrap();
    let uploaded = |row_examples: usize| {
        let rows = Vec::from_iter(examples.chunks(row_examples).map(Vec::from_iter));
        let batch = packer.pack_rows(&rows, usize::MAX, &device).unwrap();
        growth(
            &device,
            |counters| counters.uploaded_bytes,
            || {
                let ours = results(&model, model.packed_loss(&batch).unwrap()).unwrap();
                for (ours, expected) in ours.iter().zip(&expected) {
                    assert_within(
                        ours,
                        expected,
                        2e-3 * expected.abs().unwrap().max(..).unwrap().item::<f32>().unwrap(),
                        "",
                    );
                }
            },
        )
    };
    let [one_row, six_rows] = [6, 1].map(uploaded);
    assert!(one_row > 4 * 3 * 64 * 256 * 3 && six_rows <= one_row + one_row / 20, "{one_row} and {six_rows}");
    Ok(())
}

#[test]
fn each_turn_of_the_dial_recomputes_less() -> Result<()> {
    let device = dry_run(AdapterClass::Nvidia);
    let mut model = adapted(&device)?;
    let batch = model.packer().unwrap().pack(&examples(), usize::MAX, &device)?;
    let flops = [[0, 0], [1, 0], [2, 0], [2, 1], [2, 2]].map(|[selective_blocks, kept_blocks]| {
        let plan = MemoryPlan { staged: true, recompute: true, selective_blocks, kept_blocks, ..MemoryPlan::default() };
        model.set_memory_plan(&plan).unwrap();
        growth(
            &device,
            |counters| counters.flops,
            || drop(results(&model, model.packed_loss(&batch).unwrap()).unwrap()),
        )
    });
    assert!(flops.is_sorted_by(|more, less| more > less), "{flops:?}");
    Ok(())
}
