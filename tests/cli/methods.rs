//! DPO, KTO and GRPO. Their losses and adapters are compared with `trl`'s in `tests/pytorch/methods.py`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};
use tilegrad::train::{Finetune, Reward, Trainer};
use tilegrad::{Device, io};

use crate::fitting::published;
use crate::language::chat_workspace;
use crate::program::{PROGRAM, Scratch, assert_failed, json_lines, number};

const JOB: &str = "finetune --model llama --device cpu --validation 0";

pub fn lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

/// A folder with `dpo.jsonl`, `kto.jsonl` and `grpo.jsonl`.
pub fn workspace() -> Scratch {
    let folder = chat_workspace();
    let prompts = || (0..12).map(|number| format!("q{number}:"));
    folder.write(
        "dpo.jsonl",
        lines(prompts().map(|prompt| json!({ "prompt": prompt, "chosen": "yes", "rejected": "no" }))),
    );
    let labelled = |(place, prompt)| {
        let is_good = place % 3 != 0;
        json!({ "prompt": prompt, "completion": if is_good { "yes" } else { "no" }, "label": is_good })
    };
    folder.write("kto.jsonl", lines(prompts().enumerate().map(labelled)));
    folder.write("grpo.jsonl", lines(prompts().map(|prompt| json!({ "prompt": prompt, "answer": 7 }))));
    folder
}

pub const METHODS: [&str; 3] = [
    "--data dpo.jsonl",
    "--data kto.jsonl",
    "--data grpo.jsonl --reward number --samples 6 --tokens 12 --temperature 1.5",
];

pub fn adapters_differ_by(folder: &Scratch, runs: [&str; 2]) -> f32 {
    let [first, second] = runs.map(|run| {
        let tensors = io::load_safetensors(folder.path(run).join("adapter_model.safetensors"), &Device::cpu()).unwrap();
        Vec::from_iter(tensors.into_values().flat_map(|tensor| tensor.to_vec::<f32>().unwrap()))
    });
    first.iter().zip(second).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

#[test]
fn preferences_are_learnt_by_the_method_that_the_fields_imply() {
    let folder = workspace();
    for (data, first_loss) in [("dpo.jsonl", 2_f64.ln()), ("kto.jsonl", 0.5)] {
        let flags = format!("--data {data} --validation {data} --lora 4 --lr 0.01 --epochs 4 --out run --overwrite");
        let last = folder.json(&format!("finetune --model llama --device cpu {flags}")).pop().unwrap();
        assert!((number(&last, "first_validation_loss") - first_loss).abs() < 1e-6, "{last}");
        assert!(
            number(&last, "validation_loss") < first_loss - 0.02 && number(&last, "validation_margin") > 0.1,
            "{last}"
        );
        assert_eq!(last["validation_accuracy"], 1.0);
    }
    // To a random model, the shorter answer is the likelier.
    let pair = |[chosen, rejected]: [&str; 2]| json!({ "prompt": "q", "chosen": chosen, "rejected": rejected });
    folder.write("pairs.jsonl", lines([["a", "bbbb"], ["a", "cccc"], ["dddd", "a"], ["b", "eeee"]].map(pair)));
    let scores = folder.json("evaluate --model llama --device cpu --data pairs.jsonl").remove(0);
    assert!(scores["pair_accuracy"] == 0.75 && scores["tokens"] == 7 + 4, "{scores}");
}

#[test]
fn the_reference_is_the_model_as_the_run_began() {
    let folder = workspace();
    folder.run(&format!(
        "{JOB} --data dpo.jsonl --method sft --lora 4 --lora-dropout 0.3 --lr 0.02 --epochs 3 --out sft"
    ));
    folder.run("export --adapter sft --out merged");
    let margins = |flags: &str| {
        let job = "finetune --device cpu --data dpo.jsonl --validation dpo.jsonl --optimizer sgd --lr 0.1 --out run --overwrite";
        let last = folder.json(&format!("{job} {flags}")).pop().unwrap();
        ["first_validation_margin", "validation_margin"].map(|key| number(&last, key))
    };
    for flags in [
        "--adapter sft",
        "--model merged",
        "--model merged --lora 2 --train-embeddings",
        "--adapter sft --precision mixed",
    ] {
        let [before, after] = margins(flags);
        assert!(before.abs() < 1e-6 && after > 1e-4, "{flags}: {before} and {after}");
    }
}

#[test]
fn each_form_of_a_pair_gives_the_same_tokens() {
    let folder = workspace();
    let trained_on = |name: &str, text: String| {
        folder.write(name, text);
        folder.run(&format!("{JOB} --data {name} --lora 1 --steps 1 --out run --overwrite"));
        folder.bytes("run/checkpoint.safetensors")
    };
    let turn = |role: &str, content: &str| json!({ "role": role, "content": content });
    let [question, yes, no] = [turn("user", "is it"), turn("assistant", "yes"), turn("assistant", "no")];
    let right = trained_on("a.jsonl", json!({ "prompt": [question], "chosen": [yes], "rejected": [no] }).to_string());
    for same in [
        json!({ "chosen": [question, yes], "rejected": [question, no] }),
        json!({ "prompt": "is it", "chosen": [question, yes], "rejected": [question, no], "messages": [question, yes] }),
        json!({ "conversations": [{ "from": "human", "value": "is it" }], "chosen": yes, "rejected": no }),
        json!({ "instruction": "is it", "chosen": "yes", "rejected": "no" }),
    ] {
        assert!(trained_on("a.jsonl", same.to_string()) == right, "{same}");
    }
    let right = trained_on("a.jsonl", json!({ "prompt": "is it", "chosen": " yes", "rejected": " no" }).to_string());
    assert!(trained_on("a.csv", "Chosen;Rejected\nis it yes;is it no\n".into()) == right);
}

#[test]
fn a_step_is_the_same_however_it_is_fitted() {
    let folder = workspace();
    for method in METHODS {
        let job = format!("{JOB} {method} --lora 2 --optimizer sgd --lr 0.05 --warmup 0 --steps 3 --overwrite");
        folder.run(&format!("{job} --batch 6 --out whole"));
        folder.run(&format!("{job} --batch 6 --out still --lr 1e-12").replacen("--lr 0.05", "", 1));
        assert!(adapters_differ_by(&folder, ["whole", "still"]) > 1e-4, "{method}");
        let streamed =
            format!("{job} --batch 6 --micro-batch 2 --stream-layers 1").replace("--device cpu", "--device gpu");
        for fitted in [format!("{job} --batch 3 --accumulate 2 --micro-batch 1 --recompute"), streamed] {
            folder.run(&format!("{fitted} --out parts"));
            assert!(adapters_differ_by(&folder, ["whole", "parts"]) < 2e-6, "{fitted}");
        }
    }
}

#[test]
fn a_run_of_each_method_resumes_to_the_same_bytes() {
    let folder = workspace();
    folder.run(&format!("{JOB} --data dpo.jsonl --method sft --lora 2 --steps 2 --out sft"));
    for (method, start) in
        METHODS.into_iter().zip(["--adapter sft", "--lora 2 --precision mixed", "--lora 2 --quantize q8_0"])
    {
        let job = format!("finetune --model llama --device cpu --validation 2 --lr 0.01 --schedule constant {start}");
        folder.run(&format!("{job} {method} --steps 5 --out whole --overwrite"));
        folder.run(&format!("{job} {method} --steps 2 --out parts --overwrite"));
        let data = &method[..method.find(".jsonl").unwrap()];
        folder.run(&format!("finetune --model llama --device cpu {data}.jsonl --steps 5 --out parts --resume"));
        for file in ["checkpoint.safetensors", "adapter_model.safetensors", "metrics.csv", "README.md"] {
            assert!(
                folder.bytes(&format!("whole/{file}")) == folder.bytes(&format!("parts/{file}")),
                "{method}: {file}"
            );
        }
    }
    assert!(folder.bytes("whole/samples.jsonl") == folder.bytes("parts/samples.jsonl"));
}

fn grpo(folder: &Scratch, reward: Reward) -> Finetune {
    Finetune {
        model: folder.path("llama").display().to_string(),
        data: folder.path("grpo.jsonl"),
        rewards: vec![reward],
        tokens: Some(4),
        lora: Some(8),
        validation: Some("0".into()),
        ..Finetune::default()
    }
}

#[test]
fn a_closure_is_a_reward_that_rises() {
    let folder = workspace();
    let is_low = Reward::each(|sample| sample.tokens.iter().filter(|&&token| token < 64).count() as f64 / 4.0);
    let trainer = Trainer::new(&Device::cpu()).out(folder.path("run")).settings(|settings| {
        settings.epochs = Some(12);
        settings.lr = 0.02;
    });
    let history = trainer.run(&grpo(&folder, is_low)).unwrap().record.history;
    let rewards = Vec::from_iter(history.iter().map(|epoch| epoch.named["reward"]));
    assert!(rewards[11] > rewards[0] + 0.1, "{rewards:?}");

    let samples = json_lines(&String::from_utf8(folder.bytes("run/samples.jsonl")).unwrap());
    assert_eq!(samples.len(), 12 * 12 * 8);
    let first_epoch = samples.iter().filter(|sample| number(sample, "step") <= 3.0);
    assert!((first_epoch.map(|sample| number(sample, "reward")).sum::<f64>() / 96.0 - rewards[0]).abs() < 1e-6);
}

#[test]
fn tied_groups_cost_no_backward_pass() {
    let folder = workspace();
    let flops = |reward| {
        let device = Device::cpu();
        Trainer::new(&device).settings(|settings| settings.steps = Some(1)).run(&grpo(&folder, reward)).unwrap();
        device.counters().flops
    };
    let count = AtomicUsize::new(0);
    let varied = flops(Reward::each(move |_| (count.fetch_add(1, SeqCst) % 2) as f64));
    assert!(2 * flops(Reward::each(|_| 1.0)) < varied);
}

#[test]
fn a_reward_that_fails_leaves_a_run_that_resumes_to_the_same_bytes() {
    let folder = workspace();
    let run = |out: &str, resume: bool, failing_call: usize| {
        let calls = AtomicUsize::new(0);
        let reward = Reward::Function(Arc::new(move |samples| {
            let fails = calls.fetch_add(1, SeqCst) == failing_call;
            Ok(samples.iter().map(|sample| if fails { f64::NAN } else { f64::from(sample.tokens[0]) }).collect())
        }));
        let trainer = Trainer::new(&Device::cpu()).out(folder.path(out)).resume(resume).overwrite(!resume);
        let job = Finetune { validation: Some("4".into()), ..grpo(&folder, reward) };
        trainer.settings(|settings| settings.epochs = Some(2)).run(&job)
    };
    run("whole", false, usize::MAX).unwrap();
    // The calls are for the validation set, two steps, the validation set, and so on.
    for failing_call in [0, 1, 2, 3, 6] {
        let _ = std::fs::remove_dir_all(folder.path("parts"));
        let message = run("parts", false, failing_call).unwrap_err().to_string();
        assert!(
            message.contains("the reward is NaN for a sample of") && message.contains("holds the run"),
            "{message}"
        );
        run("parts", true, usize::MAX).unwrap();
        for file in ["checkpoint.safetensors", "metrics.csv", "steps.csv", "samples.jsonl"] {
            assert!(
                folder.bytes(&format!("whole/{file}")) == folder.bytes(&format!("parts/{file}")),
                "{failing_call}: {file}"
            );
        }
    }
    run("parts", false, 1).unwrap_err();
    assert!(folder.bytes("whole/checkpoint.safetensors") == folder.bytes("parts/checkpoint.safetensors"));
}

#[test]
#[cfg(unix)]
fn a_reward_command_is_started_once_and_reads_json() {
    let folder = workspace();
    folder.write("grpo.jsonl", lines((0..4).map(|id| json!({ "prompt": "$(touch hit)", "id": id }))));
    let run = |command: &str| {
        let flags = "--data grpo.jsonl --lora 1 --batch 2 --samples 2 --tokens 3 --reward-timeout 2 --out run --overwrite --json";
        folder.command(PROGRAM, &format!("{JOB} {flags}")).args(["--reward-command", command]).output().unwrap()
    };
    let output =
        run(r#"sh -c 'echo >> starts; while read -r line; do printf "%s\n" "$line" >> seen; echo " 0.25"; done'"#);
    assert_eq!(json_lines(&crate::program::succeeded(output))[0]["reward"], 0.25);
    let seen = json_lines(&String::from_utf8(folder.bytes("seen")).unwrap());
    assert!(seen.len() == 8 && seen.iter().all(|line| line["completion"].is_string() && line["id"].is_number()));
    assert!(folder.bytes("starts") == b"\n" && !folder.path("hit").exists());

    for (command, cause) in [
        ("sh -c 'for n in 1 2 3 4; do read -r line; echo $n; done; exit 3'", "ended (exit status: 3)"),
        ("sh -c 'sleep 1000; true'", "no answer in 2 seconds"),
        ("sh -c 'while read -r line; do echo inf; done'", "must be a finite number"),
        ("cat", "must write a number on each line"),
    ] {
        std::fs::remove_dir_all(folder.path("run")).unwrap();
        assert_failed(&run(command), &[cause, "--resume"]);
        assert!(folder.path("run/checkpoint.safetensors").exists());
    }
    assert_failed(&run("no-such-program 1"), &["cannot start \"no-such-program\""]);
    folder.fails(&format!("{JOB} --data grpo.jsonl --out run --resume"), &["reward was a command"]);
    folder.write("grpo.jsonl", lines((0..4).map(|id| json!({ "prompt": "q", "answer": id }))));
    let job = format!("{JOB} --data grpo.jsonl --lora 1 --tokens 2 --out run");
    assert!(
        folder.notes(&format!("{job} --reward json --reward exact --steps 5 --overwrite")).contains("equal rewards")
    );
    folder.fails(&format!("{job} --reward number --steps 6 --resume"), &["--reward: exact + json, and now number"]);
}

#[test]
fn settings_that_do_not_suit_the_method_are_refused() {
    let folder = workspace();
    for (flags, cause) in [
        ("--data grpo.jsonl", "--columns completion=answer, or give a --reward"),
        ("--data grpo.jsonl --method grpo", "needs a --reward"),
        ("--data grpo.jsonl --reward exact --samples 1", "--samples must be from 2"),
        ("--data grpo.jsonl --reward exact --beta 0.1", "--beta is for DPO and KTO"),
        ("--data kto.jsonl --reward number", "kto.jsonl: line 1: it has no `answer`"),
        ("--data kto.jsonl --method dpo", "line 1: --method dpo needs `chosen` and `rejected`"),
        ("--data dpo.jsonl --samples 4", "are for GRPO"),
        ("--data dpo.jsonl --lora-dropout 0.1", "--lora-dropout is for supervised"),
    ] {
        folder.fails(&format!("{JOB} --lora 1 --out run {flags}"), &[cause]);
    }
    folder.run(&format!("{JOB} --lora 1 --out run --data dpo.jsonl --steps 1"));
    folder.fails(&format!("{JOB} --out run --data dpo.jsonl --resume --beta 0.5"), &["--beta: 0.1, and now 0.5"]);
}

#[test]
fn pairs_and_samples_of_an_8b_model_fit_7_gib() {
    let folder = published();
    for flags in ["--method dpo --context 1024", "--method grpo --context 256 --batch 1"] {
        let job = "finetune --model 8b --quantize q4_k --lora 16 --dry-run nvidia --memory-budget 7GiB";
        let plan = folder.json(&format!("{job} {flags}")).remove(0);
        assert!(number(&plan, "peak_bytes") <= 7.0 * f64::from(1 << 30) && plan["streamed_layers"] == 0, "{plan}");
    }
}
