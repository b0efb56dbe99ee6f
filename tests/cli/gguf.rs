//! The whole job on a GGUF file: `finetune`, `evaluate`, `chat` and `export`.

use std::io::Write;
use std::process::Stdio;

use serde_json::json;
use tilegrad::io::Gguf;
use tilegrad::models::{LanguageModel, Tokenizer};
use tilegrad::{DType, Device};

use crate::program::{PROGRAM, Scratch, json_lines, succeeded};

const TEMPLATE: &str = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}\
    {% if add_generation_prompt %}a:{% endif %}";

fn workspace() -> Scratch {
    let folder = Scratch::new();
    let config = json!({
        "model_type": "llama", "vocab_size": 257, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 2, "max_position_embeddings": 48, "eos_token_id": 256,
    });
    LanguageModel::new(&config.to_string(), DType::F32, &Device::cpu()).unwrap().save(folder.path("base")).unwrap();
    Tokenizer::bytes().unwrap().save(folder.path("base")).unwrap();
    folder.write("base/tokenizer_config.json", json!({ "eos_token": "<end>", "chat_template": TEMPLATE }).to_string());
    let turn = |role, content| json!({ "role": role, "content": content });
    let chat = json!({ "messages": [turn("user", "hi"), turn("assistant", "yo"), turn("user", "bye"), turn("assistant", "ciao")] });
    folder.write("chats.jsonl", format!("{chat}\n").repeat(4));
    folder.run("export --model base --out base.gguf --quantize q8_0");
    folder
}

#[test]
fn a_gguf_file_is_tuned_measured_talked_to_and_exported() {
    let folder = workspace();
    let tune = "finetune --model base.gguf --data chats.jsonl --device cpu --lora 8 --lora-targets q_proj,v_proj,up_proj,down_proj,lm_head";
    let run = folder
        .json(&format!("{tune} --out adapters --steps 80 --lr 0.01 --validation chats.jsonl --keep last"))
        .pop()
        .unwrap();
    let measure =
        |model: &str| folder.json(&format!("evaluate --device cpu --data chats.jsonl --model {model}")).remove(0);
    let loss = |model: &str| measure(model)["loss"].as_f64().unwrap();
    let before = measure("base.gguf");
    let after = loss("base.gguf --adapter adapters");
    assert_eq!(before["tokens"], 4 * (3 + 5));
    assert!(
        (before["perplexity"].as_f64().unwrap().ln() - run["first_validation_loss"].as_f64().unwrap()).abs() < 1e-5
    );
    assert!((after - run["validation_loss"].as_f64().unwrap()).abs() < 1e-5 && after < 0.1, "{run}");

    let mut chat =
        folder.command(PROGRAM, "chat --model base.gguf --adapter adapters --device cpu --temperature 0 --json");
    let mut chat = chat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    chat.stdin.take().unwrap().write_all(b"hi\r\n\nbye\n/clear\nhi").unwrap();
    let answers = json_lines(&succeeded(chat.wait_with_output().unwrap()));
    let seen = Vec::from_iter(
        answers.iter().map(|answer| (answer["text"].as_str().unwrap(), answer["cached_tokens"].as_u64().unwrap())),
    );
    assert_eq!(seen, [("yo", 0), ("ciao", 9), ("yo", 6)]);

    for out in ["merged", "merged.gguf"] {
        folder.run(&format!("export --model base.gguf --adapter adapters --out {out}"));
        assert!((loss(out) - after).abs() < 1e-3);
        folder.fails(&format!("export --model base.gguf --out {out}"), &["--overwrite"]);
    }
    folder.run("export --model base.gguf --adapter adapters --adapter-only --out adapters.gguf");
    let adapters = Gguf::open(folder.path("adapters.gguf")).unwrap();
    assert_eq!(adapters.shape("blk.1.ffn_down.weight.lora_a"), Some(&[8, 96][..]));
    assert_eq!(adapters.metadata.entries["adapter.lora.alpha"], 16.0);
    folder.fails("export --model base.gguf --out base.gguf --overwrite", &["cannot be --model"]);
    folder.fails("export --model base.gguf --out adapters --overwrite", &["holds adapters"]);
    folder.fails("generate --model adapters.gguf --prompt a --device cpu", &["not a whole model"]);
}

#[test]
fn sampling_follows_the_models_file_unless_flags_say_otherwise() {
    let folder = workspace();
    let tokens = |flags: &str| {
        folder.json(&format!("generate --model base --prompt abc --tokens 30 --device cpu {flags}"))[0]["new_ids"]
            .clone()
    };
    let greedy = tokens("--temperature 0");
    let penalised = tokens("--temperature 0 --repetition-penalty 3");
    let drawn = tokens("--temperature 0.3 --top-k 50 --top-p 0.5");
    assert!(greedy != penalised && greedy != drawn);
    folder.write("base/generation_config.json", r#"{"do_sample": false, "repetition_penalty": 3}"#);
    assert_eq!(
        [tokens(""), tokens("--temperature 0"), tokens("--repetition-penalty 1")],
        [penalised, greedy.clone(), greedy.clone()]
    );
    folder.write("base/generation_config.json", r#"{"do_sample": true, "temperature": 0.3, "top_p": 0.5}"#);
    assert_eq!(tokens(""), drawn);
    folder.write("base/generation_config.json", r#"{"do_sample": true, "min_p": 1}"#);
    assert_eq!(tokens(""), greedy);
}

#[test]
fn an_export_keeps_the_models_settings_and_the_users_files() {
    let folder = workspace();
    folder.write("mine/generation_config.json", "{}");
    folder.fails("export --model base --out mine", &["generation_config.json", "--overwrite"]);
    let settings = json!({ "do_sample": false, "eos_token_id": [256, 1, 2, 3, 4] });
    folder.write("base/generation_config.json", settings.to_string());
    folder.run("export --model base --out greedy.gguf");
    folder.run("export --model greedy.gguf --out back");
    let saved = std::fs::read(folder.path("back/generation_config.json")).unwrap();
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&saved).unwrap(), settings);
    folder.fails("generate --model . --prompt a --device cpu", &["holds GGUF files", "base.gguf"]);
    folder.fails("generate --model base --adapter base.gguf --prompt a --device cpu", &["from a folder"]);
}

#[test]
fn weights_that_a_file_cannot_hold_are_named() {
    let folder = workspace();
    let model = LanguageModel::load(folder.path("base"), DType::F32, &Device::cpu()).unwrap();
    for (value, cause) in [(1e6, "too large for F16"), (f64::NAN, "damaged")] {
        let table = &model.outline().embedding.weight;
        table.set(&table.value().full_like(value)).unwrap();
        model.save(folder.path("base")).unwrap();
        folder.fails("export --model base --out bad.gguf", &["embed_tokens", cause]);
        assert!(!folder.path("bad.gguf").exists());
    }
    folder.fails("finetune --model base --data chats.jsonl --lora 2 --out run --device cpu", &["before any update"]);
}
