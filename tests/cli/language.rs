//! `finetune` and `generate`, on a model small enough to make in the test.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tilegrad::models::{LanguageModel, Tokenizer};
use tilegrad::nn::Module;
use tilegrad::{DType, Device};

use crate::program::{PROGRAM, Scratch, assert_failed, json_lines, succeeded};

const LINE: &str = "ab é世🙂\n";
const FINETUNE: &str = "finetune --model small --data text.txt --device cpu --json";

/// A folder that holds `text.txt`, and in `small` a model with dropout and a context of 16 bytes.
fn workspace() -> Scratch {
    let folder = Scratch::new();
    let config = r#"{"model_type": "gpt2", "vocab_size": 256, "n_positions": 16, "n_embd": 32, "n_layer": 1,
        "n_head": 2, "embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0.1, "eos_token_id": null}"#;
    LanguageModel::new(config, DType::F32, &Device::cpu()).unwrap().save(folder.path("small")).unwrap();
    Tokenizer::bytes().unwrap().save(folder.path("small")).unwrap();
    fs::write(folder.path("text.txt"), LINE.repeat(60)).unwrap();
    folder
}

/// The program, with a cache of its own and no way to the hub.
fn program(folder: &Scratch, arguments: &str) -> Command {
    let mut command = folder.command(PROGRAM, arguments);
    command.env("HF_HOME", folder.path("cache")).env("HF_HUB_OFFLINE", "1");
    command.env_remove("HF_HUB_CACHE").env_remove("HF_TOKEN");
    command
}

#[track_caller]
fn output(command: &mut Command) -> String {
    succeeded(command.output().unwrap())
}

#[track_caller]
fn last_line(command: &mut Command) -> Value {
    json_lines(&output(command)).pop().unwrap()
}

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    assert_failed(&command.output().unwrap(), &[cause]);
}

#[test]
fn a_tuned_model_recites_its_text_and_streams_whole_characters() {
    let folder = workspace();
    let run = |arguments: &str| program(&folder, arguments);
    let report = last_line(&mut run("finetune --model small --data text.txt --json --out tuned --steps 100 --lr 0.01"));
    assert!(report["validation_loss"].as_f64().unwrap() < 0.2, "{report}");

    let generate = "generate --model tuned --prompt ab --tokens 24 --temperature 0";
    assert_eq!(output(&mut run(generate)), LINE.repeat(2) + "\n");
    let line = last_line(run(generate).arg("--json"));
    assert_eq!(line["prompt_ids"], json!([97, 98]));
    assert_eq!(line["new_ids"], json!(LINE.repeat(2).as_bytes()[2..]));
    assert_eq!(line["text"], LINE.repeat(2));
    assert!(line["tokens_per_second"].as_f64().unwrap() > 0.0);
}

#[test]
fn a_resumed_run_ends_with_the_same_bytes_in_either_precision() {
    for precision in ["f32", "mixed"] {
        let folder = workspace();
        let run = |arguments: &str| output(&mut program(&folder, &format!("{FINETUNE} {arguments}")));
        let settings = format!("--schedule constant --accumulate 2 --context 8 --validation 3 --precision {precision}");
        run(&format!("--out whole --steps 6 {settings}"));
        run(&format!("--out parts --steps 3 {settings}"));
        run("--out parts --steps 6 --resume");
        let weights = |run: &str| fs::read(folder.path(run).join("model.safetensors")).unwrap();
        assert!(weights("whole") == weights("parts") && weights("whole") != weights("small"));
    }
}

#[test]
fn text_trains_the_same_however_it_was_saved() {
    let folder = workspace();
    let text = LINE.repeat(10);
    let trained_on = |bytes: &[u8]| {
        fs::write(folder.path("text.txt"), bytes).unwrap();
        output(&mut program(&folder, &format!("{FINETUNE} --steps 1 --out run --overwrite")));
        // It holds the tokens' checksum.
        fs::read(folder.path("run/checkpoint.safetensors")).unwrap()
    };
    let notepad = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| notepad.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
    let clean = trained_on(text.as_bytes());
    for saved in [notepad.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert!(trained_on(&saved) == clean);
    }
    assert!(trained_on(text.replace('é', "è").as_bytes()) != clean);
}

#[test]
fn a_model_tuned_in_its_own_folder_outlasts_a_run_that_fails() {
    let folder = workspace();
    let weights = folder.bytes("small/model.safetensors");
    let diverging = format!("{FINETUNE} --out ./small --overwrite --save-every 1 --steps 50 --lr 1e30 --warmup 0");
    assert_refused(&mut program(&folder, &diverging), "--resume goes on");
    assert!(folder.bytes("small/model.safetensors") == weights);
    output(&mut program(&folder, &format!("{FINETUNE} --out small --resume --steps 1")));
}

#[test]
fn bad_text_and_bad_models_name_the_cause() {
    let folder = workspace();
    let run = |arguments: &str| program(&folder, arguments);
    assert_refused(&mut run(FINETUNE), "--out");
    assert_refused(run(FINETUNE).args(["--out", "run", "--context", "17"]), "past the model's context length, 16");
    assert_refused(run(FINETUNE).args(["--out", "small"]), "already holds");
    let texts: [(&[u8], &str); 7] = [
        (b"", "text.txt: the file is empty"),
        (b"\xef\xbb\xbf\r\n", "text.txt: the file is empty"),
        (b"too few words", "text.txt is too short: it has 13 tokens"),
        (b"one\ncaf\xe9 noir", "line 2 is not UTF-8: it may be Windows-1252"),
        (b"a\0b\0", "UTF-16 with no byte-order mark"),
        (b"\xff\xfea\0b", "damaged UTF-16"),
        (b"\xff\xfe\0\0a\0\0\0", "UTF-32"),
    ];
    for (bytes, cause) in texts {
        fs::write(folder.path("text.txt"), bytes).unwrap();
        assert_refused(run(FINETUNE).args(["--out", "run"]), cause);
    }
    assert!(!folder.path("run").exists());

    let generate = |model: &str, prompt: &str| run(&format!("generate --device cpu --model {model} --prompt={prompt}"));
    assert_refused(&mut generate("small", ""), "the prompt is empty");
    assert_refused(&mut generate("small", &"a".repeat(17)), "17 tokens are past the context length, 16");
    assert_refused(&mut generate("./absent", "a"), "./absent: there is no such folder");
    assert_refused(&mut generate("small/config.json", "a"), "this is a file");
    assert_refused(&mut generate("tiny", "a"), "no weights until it is trained");
    assert_refused(&mut generate("owner/model", "a"), "HF_HUB_OFFLINE is set");
    fs::write(folder.path("small/tokenizer.json"), "{\"version\":").unwrap();
    assert_refused(&mut generate("small", "a"), "tokenizer.json: this is damaged or cut short");
    fs::remove_file(folder.path("small/model.safetensors")).unwrap();
    assert_refused(&mut generate("small", "a"), "model.safetensors");
}

/// A workspace with a small Llama that has a chat template, in `llama`.
pub fn chat_workspace() -> Scratch {
    let folder = workspace();
    let config = r#"{"model_type": "llama", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 32,
        "num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": 36}"#;
    let model = LanguageModel::new(config, DType::F32, &Device::cpu()).unwrap();
    // Adapters leave the output layer alone, so it has to be able to prefer a token.
    let head = model.parameters().pop().unwrap();
    head.set(&head.value().mul(20).unwrap()).unwrap();
    model.save(folder.path("llama")).unwrap();
    Tokenizer::bytes().unwrap().save(folder.path("llama")).unwrap();
    let template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}${% endfor %}\
        {% if add_generation_prompt %}a:{% endif %}";
    let config = json!({ "chat_template": template, "eos_token": "$" });
    fs::write(folder.path("llama/tokenizer_config.json"), config.to_string()).unwrap();
    folder
}

pub const LORA: &str = "finetune --model llama --data chat.jsonl --device cpu --json";

pub fn chat_line(question: &str, answer: &str) -> String {
    let messages = json!([{ "role": "user", "content": question }, { "role": "assistant", "content": answer }]);
    format!("{}\n", json!({ "messages": messages }))
}

#[test]
fn adapters_learn_to_answer_and_apply_alone_or_merged() {
    let folder = chat_workspace();
    let run = |arguments: &str| program(&folder, arguments);
    fs::write(folder.path("chat.jsonl"), (chat_line("1", "yes") + &chat_line("22", "no")).repeat(5)).unwrap();
    let report = last_line(&mut run(&format!("{LORA} --lora 8 --out adapters --steps 60 --lr 0.01 --recompute")));
    // The questions cannot be foretold, and are not counted.
    assert!(report["validation_loss"].as_f64().unwrap() < 0.05 && report["validation_accuracy"] == 1.0, "{report}");
    assert!(!folder.path("adapters/model.safetensors").exists());
    assert!(folder.bytes("adapters/checkpoint.safetensors").len() < folder.bytes("llama/model.safetensors").len());
    output(&mut run(&format!("{LORA} --adapter adapters --out merged --merge --steps 1 --lr 1e-9")));

    for model in ["llama --adapter adapters", "llama --adapter adapters --dtype f16", "merged --top-p 0.5"] {
        let ask = |question| run(&format!("generate --device cpu --chat --prompt {question} --model {model}"));
        assert_eq!([output(&mut ask("1")), output(&mut ask("22"))], ["yes$\n", "no$\n"]);
    }
    let line = last_line(&mut run("generate --device cpu --model merged --chat --system be --prompt 1 --json"));
    assert_eq!(line["prompt_ids"], json!(b"s:be$u:1$a:"));
    assert_refused(&mut run("generate --device cpu --model adapters --prompt 1"), "give it as --adapter");
    assert_refused(&mut run("generate --device cpu --model small --prompt 1 --chat"), "no chat template");
}

#[test]
fn a_resumed_run_of_adapters_ends_with_the_same_bytes() {
    let folder = chat_workspace();
    let run = |arguments: &str| program(&folder, &format!("{LORA} {arguments}"));
    let lines = (1..12).map(|count| chat_line(&"?".repeat(3 * count), &"!".repeat(count)));
    fs::write(folder.path("chat.jsonl"), lines.collect::<String>()).unwrap();
    let settings = "--lora 2 --lora-alpha 3 --lora-targets q_proj,v_proj --schedule constant --precision mixed";
    output(&mut run(&format!("--out whole --steps 4 {settings}")));
    output(&mut run(&format!("--out parts --steps 2 {settings}")));
    let halfway = folder.bytes("parts/adapter_model.safetensors");
    assert_refused(&mut run("--out parts --steps 4 --resume --lora 4"), "--lora: 2, and now 4");
    output(&mut run("--out parts --steps 4 --resume"));
    let adapters = folder.bytes("parts/adapter_model.safetensors");
    assert!(adapters == folder.bytes("whole/adapter_model.safetensors") && adapters != halfway);
    assert_refused(&mut run("--out other --lora 2 --lora-targets query"), "no linear layer is named query");
    assert_refused(&mut run("--out llama --overwrite --lora 2 --merge"), "--out cannot be the folder of --model");
}

#[test]
fn examples_train_the_same_however_they_were_written() {
    let folder = chat_workspace();
    let run = |text: &str| {
        fs::write(folder.path("chat.jsonl"), text).unwrap();
        program(&folder, &format!("{LORA} --lora 1 --steps 1 --out run --overwrite"))
    };
    let trained_on = |text: &str| {
        output(&mut run(text));
        folder.bytes("run/checkpoint.safetensors")
    };
    let clean = trained_on(&(chat_line("a", "b") + &chat_line("c", "7")));
    let typed = "\u{feff}\r\n{\"Prompt\": \"u:a$a:\", \"COMPLETION\": \"b\", \"text\": null}\r\n\r\n{\"messages\": \
        [{\"role\": \"User\", \"content\": \"c\"},\n {\"role\": \"assistant\", \"content\": 7}]}";
    assert!(trained_on(typed) == clean);
    assert!(trained_on(&format!("[{}, {}]", chat_line("a", "b"), chat_line("c", "7"))) == clean);
    assert!(trained_on(r#"{"text": "u:a$a:b"} {"text": "u:c$a:7"}"#) != clean);
    for (text, cause) in [
        ("{\"text\": \"a\"}\n\n{\"text\": \"b", "the example at line 3 is not JSON"),
        ("{\"text\": \"a\"}\n{\"question\": \"b\"}", "line 2: an example needs `text`"),
        (r#"{"messages": [{"role": "user", "content": "a"}]}"#, "no message has the role `assistant`"),
        (r#"{"text": "only one"}"#, "is too short: it has 1 examples"),
    ] {
        assert_refused(&mut run(text), cause);
    }
}

#[test]
fn generate_answers_a_file_in_order_as_it_answers_each_prompt() {
    let folder = Scratch::new();
    folder.write("text.txt", "the quick brown fox jumps over the lazy dog. ".repeat(40));
    folder.run("finetune --model tiny --data text.txt --steps 2 --context 64 --device cpu --out tiny");
    folder.write("alpaca.jsonl", r#"{"instruction": "a", "output": "b"}"#);
    let answer = folder.json("generate --model ./tiny --device cpu --tokens 1 --data alpaca.jsonl").remove(0);
    assert_eq!(answer["prompt_ids"], serde_json::json!(b"### Instruction:\na\n\n### Response:\n"[..]));
    folder.write("lost.jsonl", r#"{"prompt": "Sum it up.", "input": "A passage"}"#);
    folder.fails("generate --model ./tiny --data lost.jsonl", &["line 1", "`input` would not be used"]);
    folder.write("tiny/chat_template.jinja", "{% for m in messages %}{{ m.role[0] }}{{ m.content }}.{% endfor %}");
    let lines = [
        r#"{"prompt": "fox", "completion": "ignored"}"#,
        "",
        r#"{"Messages": [{"role": "user", "content": "dog"}, {"role": "assistant", "content": "ignored"}]}"#,
        r#"{"prompt": "a"}"#,
    ];
    folder.write("asked.jsonl", lines.join("\r\n"));
    folder.write("asked.csv", "id;Prompt\n1;fox\n");
    let generate = |flags: &str| {
        let mut answers = folder.json(&format!("generate --model ./tiny --device cpu --tokens 6 --seed 3 {flags}"));
        for answer in &mut answers {
            assert!(answer["tokens_per_second"].take().as_f64() > Some(0.0));
        }
        answers
    };
    let alone = ["--prompt fox", "--prompt dog --chat", "--prompt a"].map(generate).concat();
    assert_eq!(generate("--data asked.jsonl"), alone);
    assert_eq!(generate("--data asked.jsonl --batch 2"), alone);
    assert_eq!(generate("--data asked.csv --system Hi"), generate("--prompt fox --chat --system Hi"));

    folder.write("bad.jsonl", "{\"prompt\": \"a\"}\n{\"question\": \"b\"}");
    folder.fails("generate --model ./tiny --data bad.jsonl", &["bad.jsonl", "line 2", "question"]);
    folder.fails("generate --model ./tiny --data text.txt", &["text.txt", "no examples"]);
}
