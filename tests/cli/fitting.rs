//! `finetune` fits a device's memory by itself, and its dry run tells how.

use serde_json::{Map, Value, json};
use tilegrad::models::{LanguageModel, Tokenizer};
use tilegrad::{DType, Device};

use crate::program::{PROGRAM, Scratch};

const GIB: u64 = 1 << 30;

/// Vocabulary, width, inner width, layers, heads and key heads.
fn config(kind: &str, [vocabulary, width, inner, layers, heads, key_heads]: [usize; 6], tied: bool) -> String {
    let config = json!({
        "model_type": kind, "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": key_heads, "tie_word_embeddings": tied,
        "max_position_embeddings": 32768, "torch_dtype": "bfloat16",
    });
    config.to_string()
}

fn newer_families() -> Map<String, Value> {
    serde_json::from_str(include_str!("published.json")).unwrap()
}

/// Folders of published sizes, with no weights.
pub fn published() -> Scratch {
    let folder = Scratch::new();
    let others = newer_families();
    for (name, config) in [
        ("8b", config("llama", [128_256, 4096, 14_336, 32, 32, 8], false)),
        ("32b", config("qwen2", [152_064, 5120, 27_648, 64, 40, 8], false)),
        ("0.5b", config("qwen2", [151_936, 896, 4864, 24, 14, 2], true)),
    ]
    .into_iter()
    .chain(others.iter().map(|(name, config)| (&**name, config.to_string())))
    {
        folder.write(&format!("{name}/config.json"), config);
        Tokenizer::bytes().unwrap().save(folder.path(name)).unwrap();
    }
    folder
}

#[track_caller]
fn plan(folder: &Scratch, flags: &str, gibibytes: u64) -> Value {
    let plan = folder.json(&format!("finetune {flags} --memory-budget {gibibytes}GiB")).remove(0);
    let count = |name: &str| plan[name].as_u64().unwrap();
    assert!(count("peak_bytes") <= gibibytes * GIB, "{flags}: {plan}");
    assert!(count("tensor_core_flops") as f64 >= 0.99 * count("flops") as f64, "{flags}: {plan}");
    plan
}

#[test]
fn eight_billion_weights_fit_small_cards() {
    let folder = published();
    for class in ["nvidia", "amd", "apple"] {
        let job = format!("--model 8b --quantize q4_k --lora 16 --batch 1 --dry-run {class}");
        let resident = plan(&folder, &format!("{job} --context 2048"), 7);
        assert_eq!(resident["streamed_layers"], 0);
        // Two passes and a recomputation over seven billion weights.
        assert!(resident["flops"].as_f64().unwrap() > 2048.0 * 5.0 * 7e9, "{resident}");
        plan(&folder, &format!("{job} --context 8192"), 7);
        let streamed = plan(&folder, &format!("{job} --context 512"), 3);
        assert!(
            streamed["uploaded_bytes"].as_u64() > streamed["host_bytes"].as_u64()
                && streamed["host_bytes"].as_u64() > Some(2 * GIB)
        );
    }
}

#[test]
fn qwen_fits_and_what_cannot_is_told_what_would() {
    let folder = published();
    plan(&folder, "--model 32b --quantize q4_k --lora 16 --batch 1 --context 2048 --dry-run nvidia", 7);
    plan(&folder, "--model 0.5b --lora 8 --dry-run amd", 2);
    folder.fails(
        "finetune --model 0.5b --dry-run amd --memory-budget 2GiB",
        &["does not fit", "there is 2.00 GiB", "--lora 16"],
    );
    folder.fails(
        "finetune --model 0.5b --lora 8 --dry-run amd --memory-budget 2GiB --no-recompute --micro-batch 4",
        &["leaving out"],
    );
    folder.fails("finetune --model 0.5b --quantize q4_k --dry-run amd", &["--quantize is for --lora"]);
}

#[test]
fn each_newer_family_fits_a_small_card_at_a_published_size() {
    let folder = published();
    for name in newer_families().keys() {
        let job =
            format!("finetune --model {name} --quantize q4_k --lora 16 --batch 1 --dry-run amd --memory-budget 7GiB");
        let plan = folder.json(&job).remove(0);
        let share = plan["tensor_core_flops"].as_f64().unwrap() / plan["flops"].as_f64().unwrap();
        assert!(plan["streamed_layers"] == 0 && share > 0.95, "{name}: {plan}");
    }
}

#[test]
fn a_table_that_is_only_looked_up_stays_on_the_host_and_is_not_uploaded() {
    let folder = published();
    let mut e4b = newer_families()["gemma4-e2b"].clone();
    let sizes = json!({
        "hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 42, "num_key_value_heads": 2,
        "num_kv_shared_layers": 18, "use_double_wide_mlp": false,
    });
    e4b.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    folder.write("gemma4-e2b/config.json", e4b.to_string());
    let plan =
        folder.json("finetune --model gemma4-e2b --lora 16 --batch 1 --dry-run nvidia --memory-budget 7GiB").remove(0);
    let count = |name: &str| plan[name].as_u64().unwrap();
    let table = 262_144 * 42 * 256 * 2;
    // Each streamed layer is uploaded twice.
    assert!(
        count("host_bytes") > table && count("uploaded_bytes") < 2 * (count("host_bytes") - table) + GIB / 8,
        "{plan}"
    );
}

#[test]
fn a_plan_counts_the_modules_that_bitsandbytes_skipped_at_their_own_size() {
    let folder = published();
    let weights = |skipped: Value| {
        let mut config: Value = serde_json::from_str(&config("llama", [1024, 256, 512, 12, 4, 4], false)).unwrap();
        config["quantization_config"] = json!({ "quant_method": "bitsandbytes", "load_in_4bit": true, "bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": skipped });
        folder.write("8b/config.json", config.to_string());
        let plan = folder.json("finetune --model 8b --lora 1 --dry-run nvidia").remove(0);
        plan["parts"]["frozen weights"].as_f64().unwrap()
    };
    let usual = weights(Value::Null);
    let mlp = 3.0 * 256.0 * 512.0;
    for (skipped, more) in [
        (json!(["lm_head", "model.layers.1.mlp", "vision_tower"]), mlp),
        (json!(["lm_head", "model.language_model.layers.3.mlp.up_proj"]), mlp / 3.0),
        (json!(["lm_head", "down_proj"]), 4.0 * mlp),
        (json!(["lm_head", r"model\.layers\..*\.mlp"]), 12.0 * mlp),
        (json!(["lm_head", r"model.layers.(0|1\d).mlp"]), 3.0 * mlp),
        (json!([]), -1024.0 * 256.0),
    ] {
        // A weight takes 2 bytes in bf16, and 36 for each 64 in NF4.
        let share = (weights(skipped.clone()) - usual) / (more * (2.0 - 36.0 / 64.0));
        assert!((0.95..1.05).contains(&share), "{skipped}: {share}");
    }
}

/// A model whose weights outweigh its activations, and a text for it.
fn small(sizes: [usize; 6]) -> Scratch {
    let folder = Scratch::new();
    LanguageModel::new(&config("llama", sizes, false), DType::F32, &Device::cpu())
        .unwrap()
        .save(folder.path("small"))
        .unwrap();
    Tokenizer::bytes().unwrap().save(folder.path("small")).unwrap();
    folder.write("text.txt", "Radeons read their fragments along the terms. ".repeat(20));
    folder
}

const JOB: &str =
    "finetune --model small --data text.txt --lora 2 --batch 2 --steps 2 --warmup 0 --lr 0.01 --validation 2";

#[track_caller]
pub fn assert_same_losses(run: &Value, first: &Value) {
    for name in ["loss", "validation_loss"] {
        assert!((run[name].as_f64().unwrap() - first[name].as_f64().unwrap()).abs() < 1e-4, "{run}, {first}");
    }
}

#[test]
fn a_run_takes_the_planned_memory_and_gives_the_same_losses_however_it_plans_memory() {
    let folder = small([256, 64, 256, 6, 2, 1]);
    let job = format!("{JOB} --context 32");
    let first = folder.json(&format!("{job} --out out --device cpu")).remove(0);
    assert!(first["validation_loss"].as_f64() < first["first_validation_loss"].as_f64());
    let mut seen = Vec::new();
    for budget in ["1GiB", "2500KiB", "1200KiB"] {
        let planned = folder.json(&format!("{job} --dry-run gpu --memory-budget {budget}")).remove(0);
        let run = folder.json(&format!("{job} --out out --overwrite --memory-budget {budget}")).remove(0);
        let share = run["peak_bytes"].as_f64().unwrap() / planned["peak_bytes"].as_f64().unwrap();
        assert!((0.95..1.05).contains(&share), "{run}, {planned}");
        assert_same_losses(&run, &first);
        seen.push((planned["recompute"] == true, planned["streamed_layers"] != 0));
    }
    assert_eq!(seen, [(false, false), (true, false), (true, true)]);
    let refused = folder.command(PROGRAM, &format!("{job} --out other --memory-budget 100KiB")).output().unwrap();
    assert!(!refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("--memory-budget 1MiB"));
}

#[test]
#[ignore = "it needs a card with little memory"]
fn a_small_card_streams_what_it_cannot_hold() {
    let folder = small([256, 1024, 4096, 24, 8, 8]);
    let job = format!("{JOB} --context 16 --out out --overwrite");
    let output = folder.command(PROGRAM, &format!("{job} --json")).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("layers streamed from the host"), "{output:?}");
    let run: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_same_losses(&run, &folder.json(&format!("{job} --device cpu"))[0]);
}

#[test]
fn a_model_that_the_device_cannot_hold_is_evaluated_and_generates_the_same() {
    let folder = small([256, 128, 512, 12, 2, 1]);
    folder.run(&format!("{JOB} --context 32 --out out --device cpu"));
    folder.write("short.txt", "Radeons read their fragments along the terms.");
    let run = |job: &str, place: &str| {
        let flags = format!("{job} --model small --adapter out {place} --json");
        let output = folder.command(PROGRAM, &flags).output().unwrap();
        let streams = String::from_utf8_lossy(&output.stderr).contains("streamed from the host");
        assert!(output.status.success() && streams == place.contains("budget"), "{output:?}");
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };
    let both = |job: &str| ["--device cpu", "--memory-budget 9MiB"].map(|place| run(job, place));
    let [whole, streamed] = both("evaluate --data short.txt");
    assert_eq!(whole["tokens"], 44, "every token but the first is scored");
    assert!((whole["loss"].as_f64().unwrap() - streamed["loss"].as_f64().unwrap()).abs() < 1e-4);
    let [whole, streamed] = both("generate --prompt Radeons --tokens 8 --temperature 0");
    assert_eq!(whole["new_ids"], streamed["new_ids"]);
}

#[test]
fn streaming_more_takes_less_and_a_refusal_names_a_budget_that_is_enough() {
    let folder = published();
    let job = "--model 8b --quantize q4_k --lora 16 --batch 1 --context 512 --dry-run nvidia";
    let working = |layers: usize| {
        let plan = plan(&folder, &format!("{job} --offload --stream-layers {layers}"), 3);
        plan["parts"]["activations, gradients and scratch"].as_u64().unwrap()
    };
    assert!(working(33) < GIB.min(2 * working(32)));
    let peak = |context: &str| plan(&folder, &job.replace("512", context), 7)["parts"].clone();
    let [short, long] = ["64", "128"].map(|context| peak(context)["activations, gradients and scratch"].as_u64());
    assert!(short < long, "{short:?}, {long:?}");
    let refused = folder.command(PROGRAM, &format!("finetune {job} --memory-budget 1GiB")).output().unwrap();
    let message = String::from_utf8_lossy(&refused.stderr);
    let needed = message.split_once("--memory-budget ").unwrap().1.split_once("MiB").unwrap().0;
    assert!(needed.parse::<u64>().unwrap() < 2048, "{message}");
    folder.run(&format!("finetune {job} --memory-budget {needed}MiB"));
    folder.fails(&format!("finetune {job} --resume --out run"), &["--dry-run", "--resume"]);
}
