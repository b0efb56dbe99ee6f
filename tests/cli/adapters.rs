//! What LoRA adapters carry with them, and which base models they go on.

use std::fs;

use serde_json::{Value, json};
use tilegrad::io::{Gguf, load_safetensors, save_safetensors};
use tilegrad::nn::Weights;
use tilegrad::{Device, Format, Tensor};

use crate::language::{LORA, chat_line, chat_workspace};
use crate::program::{Scratch, number};

/// With `run`, whose adapters answer 1 with x.
fn trained() -> Scratch {
    let folder = chat_workspace();
    folder.write("chat.jsonl", chat_line("1", "x").repeat(4));
    folder.run(&format!("{LORA} --lora 8 --lr 0.01 --steps 30 --out run"));
    folder
}

fn read(folder: &Scratch, file: &str) -> Value {
    serde_json::from_slice(&folder.bytes(file)).unwrap()
}

fn set_key(folder: &Scratch, file: &str, key: &str, value: Value) {
    let mut config = read(folder, file);
    config[key] = value;
    folder.write(file, config.to_string());
}

/// Changes each tensor of a file whose name has `part` in it.
pub fn change_weights(folder: &Scratch, file: &str, part: &str, change: impl Fn(&Tensor) -> Tensor) {
    let mut weights = load_safetensors(folder.path(file), &Device::cpu()).unwrap();
    for (_, weight) in weights.iter_mut().filter(|(name, _)| name.contains(part)) {
        *weight = change(weight);
    }
    save_safetensors(folder.path(file), &weights).unwrap();
}

fn answer(folder: &Scratch, model: &str) -> Value {
    folder.json(&format!("generate {model} --chat --prompt 1 --temperature 0 --tokens 9 --device cpu")).remove(0)
}

fn loss(folder: &Scratch, model: &str) -> f64 {
    number(&folder.json(&format!("evaluate {model} --data chat.jsonl --device cpu"))[0], "loss")
}

#[test]
fn a_template_and_an_end_token_beside_adapters_are_used_and_passed_on() {
    let template =
        "{% for m in messages %}[{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[{% endif %}";
    let as_one_file =
        vec![("tokenizer_config.json", json!({ "chat_template": template, "eos_token": "x" }).to_string())];
    let as_two =
        vec![("chat_template.jinja", template.into()), ("special_tokens_map.json", r#"{"eos_token": "x"}"#.into())];
    for files in [as_one_file, as_two] {
        let folder = trained();
        let before = loss(&folder, "--adapter run");
        for (name, text) in files {
            folder.write(&format!("run/{name}"), text);
        }
        folder.run("export --adapter run --out merged");
        folder.run("export --adapter run --out merged.gguf --dtype f32");
        folder.run("finetune --adapter run --data chat.jsonl --device cpu --steps 1 --lr 1e-9 --out next");
        let expected = loss(&folder, "--adapter run");
        assert!(expected > before + 1.0);
        for model in ["--adapter run", "--model merged", "--model merged.gguf", "--adapter next"] {
            assert_eq!(answer(&folder, model)["prompt_ids"], json!(b"[1x["), "{model}");
            assert!((loss(&folder, model) - expected).abs() < 1e-3, "{model}");
        }
        for out in ["merged", "next"] {
            assert_eq!(read(&folder, &format!("{out}/generation_config.json"))["eos_token_id"], json!([36, b'x']));
        }
    }
}

#[test]
fn adapters_that_resized_the_embedding_bring_their_tokens() {
    let folder = trained();
    let device = Device::cpu();
    let mut base = load_safetensors(folder.path("llama/model.safetensors"), &device).unwrap();
    let mut adapters = load_safetensors(folder.path("run/adapter_model.safetensors"), &device).unwrap();
    for module in ["lm_head", "model.embed_tokens"] {
        let table = base.get_mut(&format!("{module}.weight")).unwrap();
        *table = Tensor::concat(&[table.clone(), table.slice(0, 1..3).unwrap().mul(2).unwrap()], 0).unwrap();
        // As `peft` saves them.
        adapters.insert(format!("base_model.model.{module}.weight"), table.clone());
        adapters.insert(format!("base_model.model.{module}.modules_to_save.weight"), table.clone());
        adapters.insert(format!("base_model.model.{module}.original_module.weight"), table.zeros_like());
    }
    folder.write("run/tokenizer_config.json", r#"{"added_tokens_decoder": {"256": {"content": "<new>"}}}"#);
    folder.write("chat.jsonl", chat_line("1", "<new>x").repeat(2));
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        folder.write(&format!("resized/{file}"), folder.bytes(&format!("llama/{file}")));
    }
    set_key(&folder, "resized/config.json", "vocab_size", json!(258));
    save_safetensors(folder.path("resized/model.safetensors"), &base).unwrap();
    let expected = loss(&folder, "--model resized --adapter run");

    save_safetensors(folder.path("run/adapter_model.safetensors"), &adapters).unwrap();
    set_key(&folder, "run/adapter_config.json", "modules_to_save", json!(["lm_head", "embed_tokens"]));
    folder.run("export --adapter run --out merged");
    folder.run("export --adapter run --out merged.gguf --dtype f32");
    let tune = "finetune --adapter run --data chat.jsonl --device cpu --lr 1e-9 --out next";
    folder.run(&format!("{tune} --steps 1"));
    folder.run(&format!("{tune} --steps 2 --resume"));
    for model in ["--adapter run", "--model merged", "--model merged.gguf", "--adapter next"] {
        assert!((loss(&folder, model) - expected).abs() < 1e-3, "{model}");
    }
    adapters.retain(|name, _| !name.contains("embed_tokens"));
    save_safetensors(folder.path("run/adapter_model.safetensors"), &adapters).unwrap();
    folder.fails("export --adapter run --out other", &["for 258 tokens", "save_embedding_layers"]);
}

#[test]
fn a_result_stops_where_its_examples_ended() {
    let folder = chat_workspace();
    set_key(&folder, "llama/config.json", "eos_token_id", json!(0));
    folder.write("chat.jsonl", "{\"prompt\": \"1\", \"completion\": \"x\"}\n".repeat(4));
    folder.run(&format!("{LORA} --lora 8 --lr 0.01 --steps 30 --out a"));
    folder.write("text.txt", "1x$".repeat(20));
    folder.run("finetune --adapter a --data text.txt --context 8 --device cpu --steps 1 --lr 1e-9 --out b");
    for adapter in ["a", "b"] {
        let line =
            folder.json(&format!("generate --adapter {adapter} --prompt 1 --temperature 0 --device cpu")).remove(0);
        assert_eq!(line["new_ids"], json!(b"x$"));
    }
}

#[test]
fn adapters_know_their_base_in_any_quantisation_and_refuse_another() {
    let folder = trained();
    folder.run("export --model llama --out q.gguf --quantize q4_k");
    for model in ["q.gguf", "llama --quantize q8_0", "llama --dtype f16"] {
        let notes = folder.notes(&format!("evaluate --model {model} --adapter run --data chat.jsonl --device cpu"));
        assert!(!notes.contains("another base"), "{notes}");
    }
    folder.run("finetune --model q.gguf --data chat.jsonl --device cpu --lora 2 --steps 1 --out of_q");
    loss(&folder, "--model llama --adapter of_q");

    // As a full fine-tune would leave it.
    folder.run("export --model llama --out v2/llama");
    let nudged = |x: &Tensor| x.add(x.mul(Tensor::randn(x.shape(), x.device()).unwrap()).unwrap() * 0.05).unwrap();
    change_weights(&folder, "v2/llama/model.safetensors", "", nudged);
    folder.run("export --model v2/llama --out v2.gguf --quantize q4_k");
    for command in [
        "generate --model v2/llama --prompt a --device cpu",
        "generate --model v2.gguf --prompt a --device cpu",
        "export --model v2/llama --out out.gguf",
        "finetune --model v2/llama --data chat.jsonl --device cpu --steps 1 --out next",
    ] {
        folder.fails(&format!("{command} --adapter run"), &["another base model, llama", "--allow-other-base"]);
        folder.run(&format!("{command} --adapter run --allow-other-base"));
    }
    // Saved again, as peft would, they have no fingerprint.
    change_weights(&folder, "run/adapter_model.safetensors", "", Tensor::clone);
    loss(&folder, "--model v2/llama --adapter run");
}

#[test]
fn a_resumed_run_knows_its_base_exactly() {
    let folder = trained();
    let resume = format!("{LORA} --out run --resume --steps 31");
    let config = folder.bytes("llama/config.json");
    set_key(&folder, "llama/config.json", "rope_theta", json!(500));
    folder.fails(&resume, &["rope_theta was absent, and is now 500", "--allow-other-base"]);
    folder.write("llama/config.json", config);
    set_key(&folder, "llama/config.json", "transformers_version", json!("9.0"));
    folder.run(&resume);
    let with_new_last_row = |x: &Tensor| x.slice_update(0, 255, &x.slice(0, 0..1).unwrap()).unwrap();
    change_weights(&folder, "llama/model.safetensors", "embed_tokens", with_new_last_row);
    folder.fails(&resume, &["frozen weights", "--allow-other-base"]);
    folder.run(&format!("{resume} --allow-other-base"));
}

#[test]
fn adapters_name_their_base_from_any_folder() {
    let folder = trained();
    fs::create_dir(folder.path("moved")).unwrap();
    for name in ["llama", "run"] {
        fs::rename(folder.path(name), folder.path(format!("moved/{name}"))).unwrap();
    }
    assert_eq!(answer(&folder, "--adapter moved/run")["new_ids"], json!(b"x$"));
    for (name, cause) in [(json!("../gone/llama.gguf"), "cannot be found"), (json!(null), "names no base")] {
        set_key(&folder, "moved/run/adapter_config.json", "base_model_name_or_path", name);
        folder.fails("chat --adapter moved/run --device cpu", &[cause, "--model"]);
    }
}

#[test]
fn a_quantised_export_keeps_the_fine_tune() {
    let folder = Scratch::new();
    let config = json!({
        "model_type": "llama", "vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1,
        "num_attention_heads": 4,
    });
    let model =
        tilegrad::models::LanguageModel::new(&config.to_string(), tilegrad::DType::F32, &Device::cpu()).unwrap();
    model.save(folder.path("base")).unwrap();
    tilegrad::models::Tokenizer::bytes().unwrap().save(folder.path("base")).unwrap();
    folder.write("chat.jsonl", "{\"text\": \"Herons wade in shallow water.\"}\n");
    folder.run("export --model base --out base.gguf --quantize q4_k");
    let tune =
        "finetune --model base.gguf --data chat.jsonl --validation 0 --lora 8 --steps 10 --warmup 0 --device cpu";
    folder.run(&format!("{tune} --out run"));
    folder.run(&format!("{tune} --out merged --merge"));
    let before = loss(&folder, "--model base.gguf");
    let gain = before - loss(&folder, "--adapter run");
    assert!(gain > 0.3, "{gain}");
    for flags in [
        "--adapter run --quantize same",
        "--adapter run --quantize q4_k",
        "--adapter run --quantize q8_0",
        "--model merged --quantize q4_k",
    ] {
        folder.run(&format!("export {flags} --out out.gguf --overwrite"));
        let kept = (before - loss(&folder, "--model out.gguf")) / gain;
        assert!(kept > 0.9, "{flags}: {kept}");
    }

    folder.run("export --model base.gguf --quantize same --out copy.gguf");
    folder.run("export --adapter run --quantize same --out same.gguf");
    let [base, copy, same] =
        ["base", "copy", "same"].map(|name| Weights::open(folder.path(format!("{name}.gguf"))).unwrap());
    assert_eq!(base.checksum().unwrap(), copy.checksum().unwrap());
    assert!(base.shapes().all(|(name, _)| same.format(name) == base.format(name)));
    assert_eq!(same.format("blk.0.attn_q.weight"), Some(Format::Q4_K));
    assert_eq!(Gguf::open(folder.path("same.gguf")).unwrap().metadata.entries["general.file_type"], 14);

    // Quantising the base as it loads is training on that file.
    folder.run(&format!("{} --quantize q4_k --out on_load", tune.replace("base.gguf", "base")));
    let gain = before - loss(&folder, "--adapter on_load --quantize q4_k");
    for quantize in ["same", "q4_k"] {
        folder.run(&format!("export --adapter on_load --quantize {quantize} --out out.gguf --overwrite"));
        assert!((before - loss(&folder, "--model out.gguf")) / gain > 0.9, "{quantize}");
        assert_eq!(Weights::open(folder.path("out.gguf")).unwrap().format("blk.0.attn_q.weight"), Some(Format::Q4_K));
    }
}
