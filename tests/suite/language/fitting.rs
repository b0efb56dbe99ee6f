//! Little of a step is padding, and a step that runs out of memory is taken again with less.

use std::cell::RefCell;
use std::fs;

use serde_json::json;
use tilegrad::data::{Corpus, Validation};
use tilegrad::models::Tokenizer;
use tilegrad::train::{Event, Finetune, Trainer};
use tilegrad::{Device, DeviceOptions, Result, Tensor, eval};

use super::model;
use crate::devices::open;

#[test]
fn under_a_tenth_of_the_tokens_of_ragged_batches_are_padding() -> Result<()> {
    let file = tempfile::Builder::new().suffix(".jsonl").tempfile().unwrap();
    let lengths = Vec::from_iter((0..200).map(|at| 30 + at * at * 7919 % 971));
    let line = |length: &usize| format!("{}\n", json!({ "prompt": "Say", "completion": "x".repeat(length - 3) }));
    fs::write(&file, lengths.iter().map(line).collect::<String>()).unwrap();
    let examples = Corpus::read(&file)?.dataset(&Tokenizer::bytes()?, 1024, Some(Validation::Drawn(0)), 0)?.train;
    for batch in [1, 4, 32] {
        let mut computed = 0;
        for group in Vec::from_iter(0..200).chunks(batch).flat_map(|step| examples.grouped(step, batch, usize::MAX)) {
            computed += examples.batch(&group, &Device::cpu())?.0.len();
        }
        let share = lengths.iter().sum::<usize>() as f64 / computed as f64;
        assert!((0.9..=1.01).contains(&share), "batches of {batch}: {share}");
    }
    Ok(())
}

#[test]
fn a_run_whose_memory_is_taken_after_its_plan_steps_down_and_gives_the_same_loss() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let sizes =
        json!({ "vocab_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "max_position_embeddings": 64 });
    model(sizes, &Device::cpu())?.save(&folder).and_then(|()| Tokenizer::bytes()?.save(&folder))?;
    let text = folder.path().join("text.txt");
    fs::write(&text, "Radeons read their fragments along the terms. ".repeat(20)).unwrap();
    let job =
        Finetune { model: folder.path().to_string_lossy().into(), data: text, lora: Some(2), ..Finetune::default() };
    let run = |taken: usize| {
        let device = open(&DeviceOptions::new().memory_budget(32 << 20));
        let held = RefCell::new(None);
        let mut refits = 0;
        let trainer = Trainer::new(&device).settings(|settings| (settings.epochs, settings.steps) = (None, Some(2)));
        let trainer = trainer.on_event(|event| {
            match event {
                Event::Began { .. } => eval([&*held.borrow_mut().insert(Tensor::rand([taken / 4], &device)?)])?,
                Event::Replanned(_) => refits += 1,
                _ => {}
            }
            Ok(())
        });
        let loss = trainer.run(&job)?.metrics.unwrap().loss;
        Ok::<_, tilegrad::Error>((loss, refits))
    };
    let roomy = run(4)?;
    let cramped = run(29 << 20)?;
    assert!(roomy.1 == 0 && cramped.1 > 0 && (roomy.0 - cramped.0).abs() < 1e-4, "{roomy:?}, {cramped:?}");
    Ok(())
}
