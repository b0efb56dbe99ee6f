//! Mixtures of experts: the plans at published sizes, and small ones for real.

use serde_json::{Map, Value, json};
use tilegrad::models::{LanguageModel, Tokenizer};
use tilegrad::{DType, Device};

use crate::fitting::assert_same_losses;
use crate::program::{PROGRAM, Scratch, number};
use crate::real_steps::{mean, write_chats};

const GIB: f64 = (1 << 30) as f64;

/// The plan of a model of published sizes, and its steps 41 to 100.
fn planned_steps(name: &str, class: &str) -> (Value, Vec<Value>) {
    let configs: Map<String, Value> = serde_json::from_str(include_str!("published_mixtures.json")).unwrap();
    let folder = Scratch::new();
    folder.write("model/config.json", configs[name].to_string());
    Tokenizer::bytes().unwrap().save(folder.path("model")).unwrap();
    write_chats(&folder, 25, [55.0, 75.0], 0.8);
    let job = "finetune --model model --quantize q4_k --lora 16 --data chats.jsonl --batch 16";
    let mut plan = folder.json(&format!("{job} --steps 100 --dry-run {class} --memory-budget 7GiB")).remove(0);
    let steps = plan["steps"].take().as_array().unwrap()[40..].to_vec();
    assert!(number(&plan, "peak_bytes") <= 7.0 * GIB && number(&plan, "host_bytes") <= 24.0 * GIB, "{plan}");
    assert!(mean(&steps, "allocations") <= 10.0 && mean(&steps, "readbacks") == 0.0, "{steps:?}");
    (plan, steps)
}

#[track_caller]
fn assert_replayed(steps: &[Value]) {
    assert!(mean(steps, "plans_built") <= 1.0 && mean(steps, "bind_groups_built") <= 300.0, "{steps:?}");
}

/// A layer's experts go up twice, at the 4.625 bits that Q4_K takes on a device, and the inputs of its block once.
fn assert_uploads(plan: &Value, steps: &[Value], [layers, expert_weights, stream_width]: [f64; 3]) {
    let streamed = number(plan, "streamed_layers") * expert_weights * 4.625 / 8.0;
    for step in steps {
        let offloaded = (layers + 2.0) * number(step, "computed_tokens") * stream_width * 4.0;
        assert!(number(step, "uploaded_bytes") <= 2.0 * streamed + offloaded, "{step}, {plan}");
    }
}

#[test]
fn thirty_billion_weights_train_on_a_small_card() {
    for class in ["nvidia", "amd", "apple"] {
        let (plan, steps) = planned_steps("qwen3-30b-a3b", class);
        assert_replayed(&steps);
        assert_uploads(&plan, &steps, [48.0, 128.0 * 3.0 * 2048.0 * 768.0, 2048.0]);
        assert!(mean(&steps, "flops") <= 80e12 && mean(&steps, "dispatches") <= 9000.0, "{steps:?}");
        assert!(number(&plan, "tensor_core_flops") >= 0.98 * number(&plan, "flops"), "{plan}");
    }
}

#[test]
fn so_do_thirty_five_billion_with_linear_attention() {
    let (plan, steps) = planned_steps("qwen3.5-35b-a3b", "amd");
    assert_uploads(&plan, &steps, [40.0, 256.0 * 3.0 * 2048.0 * 512.0, 2048.0]);
    assert_replayed(&steps);
}

#[test]
fn and_with_four_residual_streams() {
    let (plan, steps) = planned_steps("qwen4-35b-a3b", "nvidia");
    assert_uploads(&plan, &steps, [40.0, 256.0 * 3.0 * 2048.0 * 512.0, 8192.0]);
    assert_replayed(&steps);
}

/// A mixture whose experts are most of it, and some chats.
fn small(width: usize, layers: usize, experts: usize) -> Scratch {
    let folder = Scratch::new();
    let config = json!({
        "model_type": "qwen3_moe", "vocab_size": 256, "hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 2,
        "num_key_value_heads": 1, "head_dim": 32, "num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": width,
    });
    LanguageModel::new(&config.to_string(), DType::F32, &Device::cpu()).unwrap().save(folder.path("small")).unwrap();
    Tokenizer::bytes().unwrap().save(folder.path("small")).unwrap();
    let line =
        |x: usize| format!("{}\n", json!({ "prompt": format!("{x} and {x}: "), "completion": (2 * x).to_string() }));
    folder.write("sums.jsonl", (1..20).map(line).collect::<String>());
    folder
}

const JOB: &str = "finetune --model small --data sums.jsonl --lora 2 --batch 4 --steps 3 --warmup 0 --lr 0.01 \
    --validation 2 --out out --overwrite";

/// Runs a `job` that must stream experts, and compares it with its plan and with the CPU.
fn check_streamed(folder: &Scratch, job: &str, place: &str) {
    let planned = folder.json(&format!("{job} {place} --dry-run gpu")).remove(0);
    let run = folder.json(&format!("{job} {place}")).remove(0);
    assert!(number(&planned, "streamed_layers") > 0.0, "{planned}");
    assert!((0.95..1.05).contains(&(number(&run, "peak_bytes") / number(&planned, "peak_bytes"))), "{run}, {planned}");
    assert_same_losses(&run, &folder.json(&format!("{job} --device cpu"))[0]);
}

#[test]
fn streamed_experts_take_the_planned_memory_and_give_the_same_losses() {
    let folder = small(64, 4, 24);
    check_streamed(&folder, JOB, "--memory-budget 4MiB");
    check_streamed(&folder, &format!("{JOB} --expert-lora 1"), "--memory-budget 5MiB");
}

#[test]
#[ignore = "it needs a card with little memory"]
fn a_small_card_streams_the_experts_that_it_cannot_hold() {
    check_streamed(&small(512, 8, 56), JOB, "");
}

#[test]
fn experts_that_do_not_fit_decode_on_the_cpu_and_say_so() {
    let folder = small(64, 4, 24);
    folder.run(&format!("{JOB} --expert-lora 1 --device cpu"));
    let job = "generate --adapter out --prompt 3 --tokens 8 --temperature 0 --json";
    let output = folder.command(PROGRAM, &format!("{job} --memory-budget 4MiB")).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("on the CPU"), "{output:?}");
    let split: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(split["new_ids"], folder.json(&job.replace("--json", "--device cpu"))[0]["new_ids"]);
}

#[test]
fn every_method_trains_a_mixture_as_well_with_its_experts_streamed() {
    let folder = small(32, 2, 4);
    let lines = |line: fn(usize) -> Value| (0..12).map(|x| format!("{}\n", line(x))).collect::<String>();
    folder.write("dpo.jsonl", lines(|x| json!({ "prompt": format!("{x}?"), "chosen": "yes", "rejected": "no" })));
    folder.write("kto.jsonl", lines(|x| json!({ "prompt": format!("{x}?"), "completion": "so", "label": x % 2 == 0 })));
    folder.write("grpo.jsonl", lines(|x| json!({ "prompt": format!("{x}?"), "answer": "1" })));
    for data in ["dpo.jsonl", "kto.jsonl", "grpo.jsonl --reward number --tokens 3 --samples 2"] {
        let job = JOB.replace("sums.jsonl", data);
        let [whole, streamed] =
            ["--device cpu", "--stream-layers 2"].map(|place| folder.json(&format!("{job} {place}")).remove(0));
        assert!((number(&whole, "loss") - number(&streamed, "loss")).abs() < 1e-4, "{whole}, {streamed}");
    }
}
