//! Other chat templates, new tokens, and trained embeddings. `tests/pytorch/methods.py` loads such adapters in `peft`.

use serde_json::json;
use tilegrad::io::Gguf;
use tilegrad::models::Tokenizer;

use crate::language::{LORA, chat_line, chat_workspace};
use crate::program::number;

#[test]
fn a_base_model_learns_a_template_and_its_tokens() {
    let folder = chat_workspace();
    folder.write("chat.jsonl", (chat_line("1", "yes") + &chat_line("22", "no")).repeat(5));
    folder.write(
        "mine.jinja",
        "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<end>{% endfor %}{{ '<a>' if add_generation_prompt }}",
    );
    let flags = "--chat-template mine.jinja --new-tokens <u>,<a>,<end> --lr 0.02 --schedule constant";
    folder.run(&format!("{LORA} {flags} --lora 4 --quantize q8_0 --steps 50 --out run"));
    folder.run(&format!("{LORA} {flags} --lora 4 --quantize q8_0 --steps 3 --out parts"));
    folder.run(&format!("{LORA} {flags} --steps 50 --out whole"));
    std::fs::remove_file(folder.path("mine.jinja")).unwrap();
    folder.run(&format!("{LORA} --steps 50 --resume --out parts"));
    assert!(folder.bytes("run/adapter_model.safetensors") == folder.bytes("parts/adapter_model.safetensors"));

    folder.run("export --adapter run --out merged --dtype bf16");
    for model in ["--adapter run", "--model merged", "--model whole"] {
        let line = folder.json(&format!("generate --device cpu --chat --prompt 22 --temperature 0 {model}")).remove(0);
        assert!(line["prompt_ids"] == json!([256, 50, 50, 258, 257]) && line["text"] == "no", "{model}: {line}");
    }
    assert!(String::from_utf8_lossy(&folder.bytes("merged/model.safetensors")).contains("\"BF16\""));
}

#[test]
fn chatml_shows_what_the_models_own_template_cannot() {
    let folder = chat_workspace();
    let call = json!({ "role": "assistant", "reasoning_content": "hm", "tool_calls": [{ "function": { "name": "f", "arguments": { "x": 1 } } }] });
    let chat = json!({ "messages": [{ "role": "user", "content": "a" }, call], "tools": [{ "name": "f" }] });
    folder.write("chat.jsonl", format!("{chat}\n").repeat(2));
    folder.fails(&format!("{LORA} --out run"), &["leaves out", "--chat-template chatml"]);
    folder.fails("chat --model small --device cpu", &["no chat template", "--chat-template chatml"]);
    folder.fails(&format!("{LORA} --out run --chat-template nope"), &["none of the templates chatml, default"]);

    let tiny = "finetune --model tiny --data chat.jsonl --device cpu --steps 1 --chat-template chatml";
    folder.run(&format!("{tiny} --new-tokens <|im_start|>,<|im_end|> --out run"));
    let tokenizer = Tokenizer::load(folder.path("run")).unwrap();
    let example = tokenizer.chat_examples(&tilegrad::data::chat_to_answer(&chat).unwrap(), 1024).unwrap().remove(0);
    let learnt =
        example.tokens.iter().zip(example.is_answer).filter(|(_, is_answer)| *is_answer).map(|(&token, _)| token);
    let right =
        "<think>\nhm\n</think>\n\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n</tool_call><|im_end|>\n";
    assert_eq!(tokenizer.decode(&Vec::from_iter(learnt)).unwrap(), right);

    let prompt =
        |flags: &str| folder.json(&format!("generate --device cpu --chat --prompt 1 --tokens 1 {flags}")).remove(0);
    assert_eq!(prompt("--model small --chat-template llama")["prompt_ids"], json!(b"u:1$a:"));
}

#[test]
fn an_export_in_bf16_has_a_name_and_keeps_a_change_below_its_steps() {
    let folder = chat_workspace();
    folder.write("chat.jsonl", chat_line("1", "yes").repeat(5));
    folder.run("export --model llama --out base --dtype bf16");
    folder.run(&format!("{} --lora 8 --lr 1e-5 --warmup 0 --steps 4 --out run", LORA.replace("llama", "base")));
    folder.run("export --adapter run --out tuned.gguf --dtype bf16");
    folder.run("export --adapter run --out floats");
    folder.run("export --model floats --out tuned --dtype bf16");
    let loss = |model: &str| {
        number(&folder.json(&format!("evaluate --device cpu --data chat.jsonl --model {model}"))[0], "loss")
    };
    let gain = loss("base") - loss("floats");
    for model in ["tuned.gguf", "tuned"] {
        assert!((loss("base") - loss(model)) / gain > 0.7, "{model} keeps {} of {gain}", loss("base") - loss(model));
    }
    let name = |file: &str| Gguf::open(folder.path(file)).unwrap().metadata.entries["general.name"].clone();
    folder.run("export --model llama --out named.gguf --name Heron");
    assert_eq!([name("tuned.gguf"), name("named.gguf")], ["base fine-tuned", "Heron"]);
}
