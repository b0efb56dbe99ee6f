//! The forms that examples come in, and what becomes of each part of them.

use serde_json::{Value, json};

use crate::language::{LORA, chat_line, chat_workspace};
use crate::program::{Scratch, number};

/// The checkpoint, which holds the tokens' checksum.
fn trained_on(folder: &Scratch, name: &str, text: &str) -> Vec<u8> {
    folder.write(name, text);
    folder.run(&format!(
        "finetune --model llama --data {name} --device cpu --lora 1 --steps 1 --validation 0 --out run --overwrite"
    ));
    folder.bytes("run/checkpoint.safetensors")
}

#[test]
fn each_form_of_a_chat_gives_the_same_tokens() {
    let folder = chat_workspace();
    let turn = |role: &str, content: &str| json!({ "role": role, "content": content });
    let system = turn("system", "be");
    let question = turn("user", "add\n\n1, 2");
    let answer = turn("assistant", "3");
    let right = trained_on(&folder, "chat.jsonl", &json!({ "messages": [system, question, answer] }).to_string());
    let parts = json!({ "role": "user", "content": [{ "type": "text", "text": "add\n\n" }, { "type": "text", "text": "1, 2" }] });
    for same in [
        json!({ "system": "be", "messages": [parts, answer], "id": 7, "prompt": "be" }),
        json!({ "system": "be", "prompt": "add\n\n1, 2", "completion": "3" }),
        json!({ "prompt": [system, question], "completion": "3" }),
        json!([{ "system": "be", "instruction": "add", "input": "1, 2", "output": 3, "text": "be: add 1, 2 = 3" }]),
        json!({ "conversations": [{ "from": "system", "value": "be" }, { "from": "human", "value": "add\n\n1, 2" }, { "from": "gpt", "value": "3" }] }),
    ] {
        assert!(trained_on(&folder, "chat.txt", &format!("{same:#}")) == right, "{same}");
    }
    assert!(trained_on(&folder, "chat.csv", "System;Instruction;Input;Output\r\nbe;add;1, 2;3\r\n") == right);

    let pair = trained_on(&folder, "chat.jsonl", r#"{"prompt": "u:1$a:x$u:2$a:", "completion": " a,\nb"}"#);
    let unweighted = json!([turn("user", "1"), { "role": "assistant", "content": "x", "weight": 0 }, turn("user", "2"), turn("assistant", " a,\nb")]);
    assert!(trained_on(&folder, "chat.jsonl", &json!({ "messages": unweighted }).to_string()) == pair);
    for (name, separator) in [("pairs.csv", ","), ("pairs.tsv", "\t"), ("pairs.txt", ";")] {
        assert!(
            trained_on(
                &folder,
                name,
                &format!("Pairs\n\nprompt{separator}completion\nu:1$a:x$u:2$a:{separator}\" a,\nb\"\n")
            ) == pair
        );
    }
}

#[test]
fn what_would_be_lost_is_an_error_that_names_it() {
    let folder = chat_workspace();
    let chat = |first: Value| json!({ "messages": [first, { "role": "assistant", "content": "b" }] });
    for (example, cause) in [
        (json!({ "prompt": "a", "input": "c", "completion": "b" }), "its `input` would not be used"),
        (json!({ "text": "a", "completion": "b" }), "its `completion` would not be used"),
        (json!({ "prompt": "a", "completion": "b", "text": "c" }), "its `text` would not be used"),
        (json!({ "prompt": "a", "completion": "b", "tools": "[{\"name\": \"clock\"}]" }), "leaves out `tools`"),
        (chat(json!({ "role": "critic", "content": "a" })), "the role `critic`"),
        (chat(json!({ "role": "user", "content": [{ "type": "image" }] })), "of type \"image\""),
        (
            chat(json!({ "role": "assistant", "tool_calls": [{ "function": { "name": "clock" } }] })),
            "leaves out the tool_calls",
        ),
    ] {
        folder.write("chat.jsonl", format!("{}{example}", chat_line("a", "b")));
        folder.fails(&format!("{LORA} --out run"), &["chat.jsonl: line 2", cause]);
    }
    for (name, text) in [("other.txt", "{\"title\": \"a\"}\n{\"title\": \"b\"}"), ("other.csv", "title,body\na,b\n")] {
        folder.write(name, text);
        folder.fails(
            &format!("finetune --model llama --data {name} --device cpu --out run"),
            &["an example needs", "title"],
        );
    }
}

#[test]
fn validation_examples_are_drawn_from_the_whole_file_or_are_another_or_none() {
    let folder = chat_workspace();
    let topics = chat_line("1", "x").repeat(36)
        + &chat_line("2", "y").repeat(4)
        + &chat_line(&"?".repeat(30), "z")
        + &chat_line("3", &"!".repeat(30));
    folder.write("chat.jsonl", topics.replacen('{', "{\"id\": 1, ", 1));
    folder.write("other.jsonl", chat_line("2", "y"));
    let run = format!("{LORA} --lora 8 --lr 0.01 --epochs 6 --context 16 --out run --overwrite");
    let notes = folder.notes(&run);
    assert!(
        notes.contains("42 read, 37 used, 4 for validation, 1 truncated, 1 skipped; 1 with no answer")
            && notes.contains("not used: \"id\""),
        "{notes}"
    );
    assert_eq!(
        folder.run("generate --model llama --adapter run --chat --prompt 2 --temperature 0 --device cpu"),
        "y$\n"
    );
    assert!(
        number(&folder.json(&format!("{run} --validation other.jsonl").replace(" --json", ""))[5], "validation_loss")
            < 0.5
    );
    assert!(folder.json(&format!("{run} --validation 0").replace(" --json", ""))[5]["validation_loss"].is_null());
}

#[test]
fn a_base_model_stops_at_its_templates_end_of_turn_and_another_base_is_noticed() {
    let folder = chat_workspace();
    let config = String::from_utf8(folder.bytes("llama/config.json")).unwrap();
    folder.write("llama/config.json", config.replace("36", "0"));
    folder.write("chat.jsonl", chat_line("1", "x").repeat(4));
    for flags in ["--out run", "--out merged --merge"] {
        folder.run(&format!("{LORA} --lora 8 --lr 0.01 --steps 30 {flags}"));
    }
    for run in ["run", "merged"] {
        let settings: Value = serde_json::from_slice(&folder.bytes(&format!("{run}/generation_config.json"))).unwrap();
        assert_eq!(settings["eos_token_id"], json!([0, 36]));
    }
    let ask =
        |model: &str| format!("generate --model {model} --adapter run --chat --prompt 1 --temperature 0 --device cpu");
    assert_eq!(folder.run(&ask("llama")), "x$\n");
    assert!(!folder.notes(&ask("./llama/")).contains("another base"));
    folder.fails(&ask("merged"), &["another base model, llama"]);
    assert!(
        folder
            .notes("generate --model small --prompt a --tokens 20 --device cpu")
            .contains("the context window filled")
    );
}
