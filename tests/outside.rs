//! What a user's crate can do. It compiles all of `models` as its own, so that can use nothing but the public API.

#[allow(dead_code, unused_imports, reason = "it is here to be compiled")]
#[path = "../src/models/mod.rs"]
mod models;

use std::sync::Arc;

use tilegrad::io::Config;
use tilegrad::models::{Blocks, Decoder, LanguageModel, LoadOptions, Outline, Sampling, Start, Tokenizer};
use tilegrad::nn::{Embedding, Layer, Linear, Lora, module};
use tilegrad::train::{Finetune, MemoryOptions, Trainer};
use tilegrad::*;

/// One block of attention, with one head and no positions.
#[derive(Debug)]
struct Plain {
    table: Embedding,
    mix: Arc<Linear>,
    lm_head: Linear,
}
module!(Plain { table, mix, lm_head });

fn plain(config: &Config, start: Start) -> Result<Box<dyn Decoder>> {
    let width = config.size("width")?;
    let table = Embedding::from_weight(&start.matrix([256, width], 1.0)?)?;
    let lm_head = Linear::new(width, 256, start.device)?;
    Ok(Box::new(Plain { table, mix: start.linear(width, width, false)?.into(), lm_head }))
}

impl Decoder for Plain {
    fn outline(&self) -> Outline<'_> {
        let embedding = &self.table;
        let head = Some(&self.lm_head);
        Outline { name: "Plain", class: "Plain", layers: 1, heads: 1, context: 16, usual_end: None, embedding, head }
    }

    fn features(&self, tokens: &Tensor, mut blocks: Blocks) -> Result<Tensor> {
        let x = self.table.forward(tokens)?.cast(blocks.dtype)?;
        let mix = self.mix.clone();
        blocks.run(&x, move |x, cache| {
            let head = x.unsqueeze(1)?;
            let options = AttentionOptions::new().causal(true);
            let seen = match cache {
                Some(cache) => cache.attend(0, &head, &head, &head, options)?,
                None => head.attention(&head, &head, options)?,
            };
            mix.forward(&seen.squeeze(1)?)
        })
    }
}

#[test]
fn a_decoder_of_ones_own_gets_the_trainer_adapters_and_generation() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let device = Device::cpu();
    let [base, text, out] = ["base", "text.txt", "out"].map(|name| folder.path().join(name));
    LanguageModel::new_as(plain, r#"{"width": 16}"#, DType::F32, &device)?.save(&base)?;
    Tokenizer::bytes()?.save(&base)?;
    std::fs::write(&text, "abc".repeat(40))?;
    let model = base.display().to_string();
    let job = Finetune { model, architecture: Some(plain), data: text, lora: Some(4), ..Finetune::default() };
    let memory = MemoryOptions { recompute: Some(true), ..MemoryOptions::default() };
    Trainer::new(&device).out(&out).memory(memory).settings(|run| (run.epochs, run.lr) = (Some(40), 0.03)).run(&job)?;

    let model =
        LanguageModel::load_with(&base, LoadOptions { architecture: plain, ..LoadOptions::default() }, &device)?;
    Lora::load(&model, &out)?;
    assert_eq!(model.generate(&[97], 5, Sampling::greedy())?.collect::<Result<Vec<_>>>()?, b"bcabc".map(i32::from));
    Ok(())
}
