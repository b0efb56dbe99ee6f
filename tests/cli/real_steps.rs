//! What the steps of an 8B fine-tune cost on chats of real lengths, as dry runs count it.

use serde_json::{Value, json};
use tilegrad::{Device, Tensor};

use crate::fitting::published;
use crate::program::{Scratch, number};

const JOB: &str = "finetune --model 8b --quantize q4_k --lora 16";
const CLASSES: [&str; 3] = ["nvidia", "amd", "apple"];

/// Examples whose prompts and answers have log-normal lengths, after a shared opening. A byte is a token.
pub fn write_chats(folder: &Scratch, opening: usize, medians: [f32; 2], spread: f32) {
    let device = Device::cpu();
    let draws = Tensor::randn([400, 2], &device).unwrap().to_vec::<f32>().unwrap();
    let line = |(place, draws): (usize, &[f32])| {
        let [prompt, answer] =
            [0, 1].map(|part| ((medians[part] * (spread * draws[part]).exp()) as usize).clamp(3, 480));
        let prompt = format!("{}{:x<prompt$}", "s".repeat(opening), place * 7919 % 1000);
        format!("{}\n", json!({ "prompt": prompt, "completion": "y".repeat(answer) }))
    };
    folder.write("chats.jsonl", draws.chunks(2).enumerate().map(line).collect::<String>());
}

/// Holds the mean of steps 41 to 100 to some `limits`.
#[track_caller]
fn check_steps(folder: &Scratch, flags: &str, limits: &[(&str, f64)]) -> Vec<Value> {
    let plan = folder.json(&format!("{JOB} --data chats.jsonl --batch 4 --steps 100 {flags}")).remove(0);
    let steps = plan["steps"].as_array().unwrap()[40..].to_vec();
    assert_eq!(steps.len(), 60);
    for &(name, limit) in limits {
        assert!(mean(&steps, name) <= limit, "{flags}: {name} is {}", mean(&steps, name));
    }
    steps
}

pub fn mean(steps: &[Value], name: &str) -> f64 {
    steps.iter().map(|step| number(step, name)).sum::<f64>() / steps.len() as f64
}

#[test]
fn short_chats_take_one_pass_that_replays() {
    let folder = published();
    write_chats(&folder, 25, [55.0, 75.0], 0.8);
    let limits = [
        ("moved_bytes", 80e9),
        ("dispatches", 3000.0),
        ("flops", 29e12),
        ("plans_built", 1.0),
        ("allocations", 10.0),
        ("bind_groups_built", 300.0),
        ("readbacks", 0.0),
    ];
    for class in CLASSES {
        let steps = check_steps(&folder, &format!("--dry-run {class} --memory-budget 7GiB"), &limits);
        let unpadded = mean(&steps, "tokens") - 3.0 * 25.0;
        assert!(unpadded > 650.0 && mean(&steps, "computed_tokens") < 1.06 * unpadded);
    }
    for flags in ["--dry-run nvidia", "--dry-run amd --micro-batch 1"] {
        check_steps(&folder, &format!("{flags} --memory-budget 3GiB"), &[("uploaded_bytes", 7e9)]);
    }
}

#[test]
fn a_long_system_message_is_computed_once() {
    let folder = published();
    write_chats(&folder, 410, [35.0, 17.0], 0.4);
    for class in CLASSES {
        check_steps(&folder, &format!("--dry-run {class} --memory-budget 7GiB"), &[("flops", 24e12)]);
    }
}

#[test]
fn spare_memory_buys_arithmetic() {
    let folder = published();
    for class in CLASSES {
        for (gibibytes, most) in [(7, 89e12), (11, 80e12), (15, 73e12)] {
            let flags = format!("--context 2048 --batch 1 --dry-run {class} --memory-budget {gibibytes}GiB");
            let plan = folder.json(&format!("{JOB} {flags}")).remove(0);
            assert!(
                number(&plan, "flops") <= most && number(&plan, "peak_bytes") <= number(&plan, "limit_bytes"),
                "{plan}"
            );
        }
    }
}

#[test]
fn a_chat_that_is_split_by_answer_costs_its_length() {
    let folder = published();
    // As a thinking model's does, it shows only the last answer's reasoning.
    let template = "{% for m in messages %}{{ m.role[0] }}:{% if loop.last %}{{ m.reasoning_content }}{% endif %}\
        {{ m.content }}.{% endfor %}{% if add_generation_prompt %}a:{% endif %}";
    folder.write("0.5b/chat_template.jinja", template);
    let turn = |number: usize| {
        [
            json!({ "role": "user", "content": format!("{number:q<60}") }),
            json!({ "role": "assistant", "content": "yes", "reasoning_content": "hm" }),
        ]
    };
    let chat =
        |first: usize| format!("{}\n", json!({ "messages": Vec::from_iter((first..first + 10).flat_map(turn)) }));
    folder.write("chats.jsonl", [0, 10, 20].map(chat).concat());
    let flags = "--model 0.5b --lora 4 --data chats.jsonl --validation 0 --batch 1 --steps 3 --dry-run nvidia";
    for step in folder.json(&format!("finetune {flags}")).remove(0)["steps"].as_array().unwrap() {
        assert!(number(step, "tokens") > 3500.0 && number(step, "computed_tokens") < 850.0, "{step}");
    }
}
