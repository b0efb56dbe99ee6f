//! Checkpoints: the same bytes however a run is stopped, and no run lost.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use tilegrad::{Device, io};

use crate::program::{PROGRAM, Scratch, number};

#[track_caller]
fn assert_same_runs(scratch: &Scratch, first: &str, second: &str) {
    for file in ["checkpoint.safetensors", "model.safetensors", "metrics.csv"] {
        assert!(scratch.bytes(&format!("{first}/{file}")) == scratch.bytes(&format!("{second}/{file}")), "{file}");
    }
}

/// A run with no end in sight, once it has finished an epoch.
fn running(scratch: &Scratch, flags: &str) -> Child {
    let mut command = scratch.command(PROGRAM, &format!("train --json --epochs 1000000 {flags}"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    assert_ne!(BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap(), 0);
    child
}

pub fn saved_step(scratch: &Scratch, run: &str) -> usize {
    let (_, metadata) = io::load_checkpoint(scratch.path(run).join("checkpoint.safetensors"), &Device::cpu()).unwrap();
    number(&serde_json::from_str(&metadata["run"]).unwrap(), "step") as usize
}

#[test]
fn one_seed_gives_the_same_bytes_whether_or_not_the_run_is_stopped() {
    let scratch = Scratch::new();
    for (index, flags) in [
        "--seed 5",
        "--device cpu --optimizer adamw --clip 1 --accumulate 2 --warmup 9",
        "--device cpu --optimizer sgd --momentum 0.9 --lr 0.05",
    ]
    .into_iter()
    .enumerate()
    {
        let device = if flags.contains("cpu") { "cpu" } else { "gpu" };
        scratch.run(&format!("train {flags} --epochs 3 --out whole{index}"));
        scratch.run(&format!("train {flags} --steps 1 --out parts{index}"));
        scratch.run(&format!("train --device {device} --resume --epochs 1 --out parts{index}"));
        scratch.run(&format!("train {flags} --resume --steps 15 --save-every 2 --out parts{index}"));
        let lines = scratch.json(&format!("train --device {device} --resume --epochs 3 --out parts{index}"));
        assert_eq!(number(lines.last().unwrap(), "epoch"), 3.0);
        assert_same_runs(&scratch, &format!("whole{index}"), &format!("parts{index}"));
    }
    scratch.run("train --seed 6 --epochs 3 --out other");
    assert!(scratch.weights_differ_by("whole0", "other") > 0.01);
}

#[test]
#[cfg(unix)]
fn ctrl_c_or_a_scheduler_stops_a_run_that_resumes_to_the_same_bytes() {
    for signal in ["INT", "TERM"] {
        let scratch = Scratch::new();
        let child = running(&scratch, "--device cpu --batch 64 --out stopped");
        assert!(scratch.command("sh", "-c").arg(format!("kill -{signal} {}", child.id())).status().unwrap().success());
        let output = child.wait_with_output().unwrap();
        let step = saved_step(&scratch, "stopped");
        crate::program::assert_failed(&output, &[&format!("stopped at step {step} and saved")]);
        assert_eq!(output.status.code(), Some(130));
        scratch.run(&format!("train --device cpu --resume --steps {} --out stopped", step + 5));
        scratch.run(&format!("train --device cpu --batch 64 --steps {} --out whole", step + 5));
        assert_same_runs(&scratch, "whole", "stopped");
    }
}

#[test]
#[cfg(unix)]
fn a_run_under_nohup_outlives_its_terminal() {
    let scratch = Scratch::new();
    let mut command = scratch.command("nohup", "");
    command.arg(PROGRAM).args("train --device cpu --json --epochs 6 --out run".split(' '));
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    assert_ne!(BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap(), 0);
    assert!(scratch.command("sh", "-c").arg(format!("kill -HUP {}", child.id())).status().unwrap().success());
    crate::program::succeeded(child.wait_with_output().unwrap());
}

#[test]
fn a_kill_during_a_save_leaves_the_last_good_checkpoint() {
    let scratch = Scratch::new();
    let half_written = || {
        let mut names = fs::read_dir(scratch.path("killed")).unwrap().map(|entry| entry.unwrap().file_name());
        names.any(|name| name.to_string_lossy().starts_with("checkpoint.safetensors."))
    };
    // A kill can land just after the save that it was aimed at, so this tries until one leaves its traces.
    let hit = (0..100).any(|_| {
        let mut child = running(&scratch, "--device cpu --save-every 1 --overwrite --out killed");
        let _ = (0..100_000).any(|_| half_written());
        child.kill().unwrap();
        child.wait().unwrap();
        half_written()
    });
    assert!(hit);
    let steps = saved_step(&scratch, "killed") + 3;
    scratch.run(&format!("train --device cpu --resume --steps {steps} --out killed"));
    scratch.run(&format!("train --device cpu --steps {steps} --out whole"));
    assert_same_runs(&scratch, "whole", "killed");
    assert!(!half_written());
}

#[test]
fn another_run_is_never_overwritten_unasked() {
    let scratch = Scratch::new();
    scratch.run("train --device cpu --epochs 2 --out run");
    let saved = scratch.bytes("run/checkpoint.safetensors");
    scratch.fails("train --device cpu --out run", &["already holds", "--resume", "--overwrite"]);
    scratch.fails("train --device cpu --out run/metrics.csv", &["is a file"]);
    for (flags, words) in [
        ("--seed 1", ["--seed 0", "to 1"]),
        ("--batch 64", ["128", "to 64"]),
        ("--optimizer sgd", ["--optimizer adam", "to sgd"]),
        ("--model cnn", ["model: mlp", "now cnn"]),
        ("--lr 1e38", ["diverged", "at step 24; --resume"]),
        ("--lr 1e300 --save-every 1", ["diverged", "at step 24; --resume"]),
    ] {
        scratch.fails(&format!("train --device cpu --resume --epochs 3 --out run {flags}"), &words);
    }
    assert!(scratch.json("train --device cpu --resume --epochs 1 --out run").is_empty());
    assert!(scratch.bytes("run/checkpoint.safetensors") == saved);

    fs::write(scratch.path("run/checkpoint.safetensors"), &saved[..saved.len() / 2]).unwrap();
    scratch.fails("train --device cpu --resume --out run", &["checkpoint.safetensors", "cut short"]);
    scratch.run("train --device cpu --epochs 2 --overwrite --out run");
    assert!(scratch.bytes("run/checkpoint.safetensors") == saved);
}

#[test]
fn an_overwriting_run_leaves_no_model_of_the_old_one_beside_its_checkpoint() {
    let scratch = Scratch::new();
    scratch.run("train --device cpu --steps 1 --out run");
    scratch.fails("train --device cpu --data nowhere --overwrite --out run", &["nowhere"]);
    assert!(scratch.path("run/model.safetensors").exists());
    let mut child = running(&scratch, "--device cpu --seed 1 --overwrite --out run");
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(saved_step(&scratch, "run") > 1 && !scratch.path("run/model.safetensors").exists());
}

#[test]
fn a_table_that_cannot_be_replaced_does_not_end_the_run() {
    let scratch = Scratch::new();
    let mut child = running(&scratch, "--device cpu --out run");
    // As a spreadsheet's hold on the file does on Windows, a folder in its place makes the rename fail.
    while std::fs::create_dir(scratch.path("run/metrics.csv")).is_err() {
        let _ = std::fs::remove_file(scratch.path("run/metrics.csv"));
    }
    let notes = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let warnings = notes.filter(|line| line.contains("metrics.csv: cannot be written")).take(2).count();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(warnings, 2);
}

#[test]
fn two_runs_cannot_share_a_folder() {
    let scratch = Scratch::new();
    let mut child = running(&scratch, "--device cpu --out run");
    let second = scratch.command(PROGRAM, "train --device cpu --resume --steps 1 --out run").output().unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    crate::program::assert_failed(&second, &["another run is writing"]);
}

#[test]
fn a_checkpoint_that_does_not_fit_lists_the_names() -> tilegrad::Result<()> {
    let scratch = Scratch::new();
    scratch.run("train --device cpu --steps 1 --out run");
    let path = scratch.path("run/checkpoint.safetensors");
    let (mut tensors, metadata) = io::load_checkpoint(&path, &Device::cpu())?;
    let bias = tensors.remove("model.1.bias").unwrap();
    tensors.extend([("model.9.bias".to_owned(), bias.clone()), ("model.3.bias".to_owned(), bias)]);
    io::save_checkpoint(&path, &tensors, &metadata)?;
    for command in ["predict --checkpoint run", "train --resume --steps 2 --out run"] {
        scratch.fails(&format!("{command} --device cpu"), &["checkpoint.safetensors", "1.bias", "9.bias", "3.bias"]);
    }
    Ok(())
}
