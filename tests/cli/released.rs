//! Checkpoints that the commits in `tests/files/runs` wrote. The figures are those that they gave for the same commands.

use std::fs;
use std::path::Path;

use serde_json::json;
use tilegrad::{Device, Tensor, io};

use crate::program::{Scratch, number};

fn copy(from: &Path, to: &Path) {
    if from.is_file() {
        fs::copy(from, to).unwrap();
        return;
    }
    fs::create_dir_all(to).unwrap();
    fs::read_dir(from).unwrap().flatten().for_each(|entry| copy(&entry.path(), &to.join(entry.file_name())));
}

fn released() -> Scratch {
    let scratch = Scratch::new();
    for commit in ["5a962ed", "78f8938", "593d936"] {
        copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files/runs").join(commit), &scratch.path(""));
    }
    scratch
}

#[track_caller]
fn assert_figures(line: &serde_json::Value, figures: &[(&str, f64)]) {
    assert!(figures.iter().all(|&(key, figure)| (number(line, key) - figure).abs() < 1e-4), "{line}");
}

#[test]
fn a_run_of_train_predicts_and_resumes_as_it_did() -> tilegrad::Result<()> {
    let scratch = released();
    let predict =
        |data: &str| scratch.json(&format!("predict --checkpoint train --data {data} --device cpu")).remove(0);
    assert_eq!(predict("rows.npz")["predictions"], json!([1, 1, 2, 1, 2, 2, 0, 0, 1, 1, 2, 2]));

    // With no record of how it was trained, a file's own values decide its scale.
    let mut arrays = io::load_npz(scratch.path("rows.npz"), &Device::cpu())?;
    let mut pixels = arrays["x_test"].to_vec::<i32>()?;
    pixels[0] = 256;
    arrays.insert("x_test".into(), Tensor::from_slice(&pixels, [12, 4, 4], &Device::cpu())?);
    io::save_npz(scratch.path("256.npz"), &arrays)?;
    assert_eq!(predict("256.npz")["predictions"], json!([1, 1, 2, 1, 2, 2, 0, 0, 1, 1, 1, 2]));

    let lines = scratch.json("train --data rows.npz --resume --steps 12 --device cpu --out train");
    assert_figures(&lines[0], &[("step", 9.0), ("loss", 0.980524), ("test_loss", 0.946935)]);
    assert_figures(&lines[1], &[("step", 12.0), ("loss", 0.930076), ("test_loss", 0.882493)]);
    Ok(())
}

#[test]
fn a_run_of_finetune_resumes_as_it_did() {
    let scratch = released();
    let lines = scratch.json("finetune --model small --data text.txt --resume --steps 8 --device cpu --out finetune");
    assert_figures(&lines[0], &[("step", 5.0), ("loss", 5.477527), ("validation_loss", 4.932426)]);
    assert_figures(&lines[1], &[("loss", 4.832962), ("validation_loss", 4.452771), ("validation_accuracy", 0.125)]);
    let generated = scratch.json("generate --model finetune --prompt The --tokens 4 --temperature 0 --device cpu");
    assert_eq!(generated[0]["text"], "Theeeee");
}

#[test]
fn runs_of_each_kind_predict_and_resume_with_their_own_split_and_preparation() {
    let scratch = released();
    for (run, data, score, [before, loss, test_loss, after]) in [
        ("arrays", "rows.npz", "accuracy", [0.916667, 0.569380, 0.500319, 1.0]),
        ("prices", "sales.csv", "rmse", [128.438506, 0.028077, 0.003753, 39.494645]),
        ("regions", "sales.csv", "accuracy", [0.875, 0.442618, 0.470014, 1.0]),
        ("pictures", "arrows", "accuracy", [0.5, 0.734665, 0.852971, 0.0]),
    ] {
        let predict = || scratch.json(&format!("predict --checkpoint {run} {data} --device cpu")).remove(0);
        assert_figures(&predict(), &[(score, before)]);
        let lines = scratch.json(&format!("train --data {data} --resume --steps 12 --device cpu --out {run}"));
        assert_figures(lines.last().unwrap(), &[("loss", loss), ("test_loss", test_loss)]);
        assert_figures(&predict(), &[(score, after)]);
    }
    scratch.run("generate --model small --adapter adapters --prompt 1+1= --device cpu");
    let lines =
        scratch.json("finetune --model small --data pairs.jsonl --resume --steps 12 --device cpu --out adapters");
    assert_figures(lines.last().unwrap(), &[("loss", 5.648592), ("validation_loss", 5.849766)]);
}

#[test]
fn runs_of_format_2_predict_and_resume_as_they_did() {
    let scratch = released();
    // The encoder's run names the folder that its model had then.
    for (run, data, model, score, [before, loss, test_loss, after]) in [
        ("best_epoch", "sales.csv", "", "accuracy", [0.305556, 2.481604, 1.541644, 0.361111]),
        ("encoder", "reviews.csv", "--model ./bert", "rmse", [1.507184, 1.001948, 0.999543, 1.507073]),
    ] {
        let predict = || scratch.json(&format!("predict --checkpoint {run} {data} --device cpu")).remove(0);
        assert_figures(&predict(), &[(score, before)]);
        let lines = scratch.json(&format!("train --data {data} {model} --resume --steps 12 --device cpu --out {run}"));
        assert_figures(lines.last().unwrap(), &[("loss", loss), ("test_loss", test_loss)]);
        assert_figures(&predict(), &[(score, after)]);
    }
    for (run, data, result, [loss, validation_loss, after]) in [
        ("lora", "pairs.jsonl", "--model small --adapter lora", [5.576659, 6.099387, 5.736143]),
        ("whole", "text.txt", "--model whole", [5.454329, 5.216173, 5.463827]),
    ] {
        let rows_before = scratch.bytes(&format!("{run}/metrics.csv"));
        let lines =
            scratch.json(&format!("finetune --model small --data {data} --resume --steps 12 --device cpu --out {run}"));
        assert_figures(lines.last().unwrap(), &[("loss", loss), ("validation_loss", validation_loss)]);
        assert_figures(&scratch.json(&format!("evaluate {result} --data {data} --device cpu"))[0], &[("loss", after)]);
        // The first run had ended an epoch, whose row stays.
        assert!(run != "lora" || scratch.bytes("lora/metrics.csv").starts_with(&rows_before));
    }
}

#[test]
fn a_run_resumes_with_the_tokens_that_it_began_with() {
    let scratch = released();
    crate::examples::add_bos(&scratch, "small");
    // The examples have a long text, the number 1.50 and a false label.
    for (run, data, [loss, validation_loss]) in
        [("no_bos", "text.txt", [5.566718, 5.204359]), ("truncated", "mixed.jsonl", [5.326698, 5.546187])]
    {
        let resume = format!("finetune --model small --data {data} --resume --device cpu --out {run}");
        // The second time, it is from a checkpoint of this release.
        scratch.run(&format!("{resume} --steps 5"));
        let lines = scratch.json(&format!("{resume} --steps 12"));
        assert_figures(lines.last().unwrap(), &[("loss", loss), ("validation_loss", validation_loss)]);
    }
}

#[test]
fn a_run_on_a_gguf_file_resumes_with_the_prompts_that_it_began_with() {
    let scratch = released();
    // Since that release, these tokens would differ by a BOS token, NFC, `tool_use`, an empty thought, and the template
    // of the adapters that the run continues.
    let resume = "finetune --model chat.gguf --data chats.jsonl --resume --device cpu --out chatty --steps 5";
    assert_figures(scratch.json(resume).last().unwrap(), &[("loss", 4.186097)]);
}
