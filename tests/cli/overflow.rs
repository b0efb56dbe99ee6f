//! Mixed precision on models and examples that overflow f16.

use serde_json::Value;
use tilegrad::Tensor;

use crate::adapters::change_weights;
use crate::language::{LORA, chat_line, chat_workspace};
use crate::program::{Scratch, number};

const WEIGHTS: &str = "llama/model.safetensors";

/// The last epoch's line.
fn run(folder: &Scratch, flags: &str) -> Value {
    folder
        .json(&format!("{LORA} --lora 4 --lr 0.003 --schedule constant {flags}").replace(" --json", ""))
        .pop()
        .unwrap()
}

fn with_first_column(matrix: &Tensor, column: Tensor) -> Tensor {
    matrix.slice_update(1, 0, &column).unwrap()
}

#[test]
fn a_large_column_in_the_lm_head_costs_no_step() {
    let folder = chat_workspace();
    folder.write("chat.jsonl", chat_line("1", "x") + &chat_line("2", "y"));
    let enlarged = |head: &Tensor| with_first_column(head, head.slice(1, 0..1).unwrap().mul(2e4).unwrap());
    change_weights(&folder, WEIGHTS, "lm_head", enlarged);
    change_weights(&folder, WEIGHTS, "model.norm", |norm| {
        norm.slice_update(0, 0, &norm.slice(0, 0..1).unwrap().mul(5e-5).unwrap()).unwrap()
    });
    let exact = run(&folder, "--epochs 12 --validation 0 --precision f32 --out exact");
    let mixed = run(&folder, "--epochs 12 --validation 0 --precision mixed --out mixed");
    assert!((number(&mixed, "loss") / number(&exact, "loss") - 1.0).abs() < 0.02, "{mixed} {exact}");
    assert!(number(&mixed, "redone_steps") > 0.0 && exact.get("redone_steps").is_none(), "{mixed}");
}

#[test]
fn an_example_that_overflows_is_redone_in_f32_however_the_run_is_split() {
    let folder = chat_workspace();
    folder.write("chat.jsonl", chat_line("1", "x").repeat(7) + &chat_line("2", "!y"));
    // Only the token `!` has the first feature, which the MLP then squares and more.
    let only_for_one_token = |table: &Tensor| {
        let tokens = Tensor::arange(0, 256, 1, table.device()).unwrap().reshape([256, 1]).unwrap();
        with_first_column(table, tokens.eq(i32::from(b'!')).unwrap().cast(table.dtype()).unwrap())
    };
    change_weights(&folder, WEIGHTS, "embed_tokens", only_for_one_token);
    change_weights(&folder, WEIGHTS, "o_proj", |weight| weight.mul(1e-3).unwrap());
    for layer in ["gate_proj", "up_proj"] {
        change_weights(&folder, WEIGHTS, layer, |weight| {
            with_first_column(weight, weight.slice(1, 0..1).unwrap().full_like(100.0))
        });
    }
    let job = "--batch 1 --validation chat.jsonl --lora-targets down_proj";
    let exact = run(&folder, &format!("{job} --epochs 2 --precision f32 --out exact"));
    let mixed = run(&folder, &format!("{job} --epochs 2 --precision mixed --out whole"));
    assert!((2.0..5.0).contains(&number(&mixed, "redone_in_f32")), "{mixed}");
    for key in ["loss", "validation_loss"] {
        assert!((number(&mixed, key) / number(&exact, key) - 1.0).abs() < 0.01, "{mixed} {exact}");
    }
    // Saving makes it look for an overflow after every step.
    run(&folder, &format!("{job} --steps 5 --precision mixed --out parts --save-every 1"));
    let notes = folder.notes(&format!("{LORA} --out parts --resume --epochs 2 --save-every 1"));
    assert!(notes.contains(&format!("{} in f32", mixed["redone_in_f32"])), "{notes}");
    assert!(folder.bytes("parts/checkpoint.safetensors") == folder.bytes("whole/checkpoint.safetensors"));

    for (out, precision) in [("whole", "f32"), ("exact", "mixed")] {
        let line = run(&folder, &format!("--out {out} --resume --epochs 3 --precision {precision}"));
        assert!(number(&line, "loss") < number(&exact, "loss"));
    }
}
