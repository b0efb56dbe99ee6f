//! What is typed at the program, what it shows, and what it leaves when it is stopped.

use std::fs::File;

use serde_json::json;
use tilegrad::{Device, io};

use crate::language::{LORA, chat_line, chat_workspace};
use crate::program::{PROGRAM, json_lines, succeeded};

#[test]
fn a_line_that_is_not_utf8_does_not_end_a_chat() {
    let folder = chat_workspace();
    folder.write("typed", b"caf\xe9\r\n/clear\nab\n");
    let mut chat = folder.command(PROGRAM, "chat --model llama --device cpu --tokens 1 --json");
    let output = chat.stdin(File::open(folder.path("typed")).unwrap()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("not UTF-8"));
    let lengths = Vec::from_iter(json_lines(&succeeded(output)).iter().map(|answer| answer["prompt_tokens"].clone()));
    assert_eq!(lengths, ["u:caf\u{fffd}$a:".len(), "u:ab$a:".len()]);
}

#[test]
fn escape_sequences_from_files_are_spelt_out_in_errors_and_warnings() {
    let folder = chat_workspace();
    folder.write("chat.jsonl", json!({ "messages": [{ "role": "\u{1b}[2j\u{9b}", "content": "a" }] }).to_string());
    folder.fails(&format!("{LORA} --out run"), &[r"the role `\u001b[2j\u009b`"]);

    folder.write("chat.jsonl", chat_line("a", "b").repeat(2));
    folder.run(&format!("{LORA} --lora 1 --steps 1 --out run"));
    // Saved again with no fingerprint, as `peft`'s are.
    let weights = folder.path("run/adapter_model.safetensors");
    io::save_safetensors(&weights, &io::load_safetensors(&weights, &Device::cpu()).unwrap()).unwrap();
    let config = String::from_utf8(folder.bytes("run/adapter_config.json")).unwrap();
    folder.write("run/adapter_config.json", config.replace("\"llama\"", r#""\u001b]0;title\u0007""#));
    let generate = "generate --model llama --adapter run --prompt a --tokens 1 --device cpu";
    let notes = String::from_utf8(folder.command(PROGRAM, generate).output().unwrap().stderr).unwrap();
    assert!(notes.contains(r"\u001b]0;title\u0007") && !notes.contains('\u{1b}'), "{notes:?}");
}

#[test]
#[cfg(target_os = "linux")]
fn an_answers_escape_sequences_reach_a_pipe_and_not_a_terminal() {
    const ANSWER: &str = "\u{1b}[2J\u{9b}x";
    let folder = chat_workspace();
    folder.write("chat.jsonl", chat_line("1", ANSWER).repeat(4));
    folder.run(&format!("{LORA} --lr 0.01 --steps 40 --out run"));
    let generate = "generate --model run --chat --prompt 1 --temperature 0 --device cpu";
    assert_eq!(folder.run(generate), format!("{ANSWER}$\n"));
    assert_eq!(folder.json(generate)[0]["text"], format!("{ANSWER}$"));
    for flag in ["", "--json"] {
        // `script` gives the program a terminal.
        let mut at_terminal = folder.command("script", "--quiet --return /dev/null --command");
        let shown = succeeded(at_terminal.arg(format!("'{PROGRAM}' {generate} {flag}")).output().unwrap());
        assert!(shown.contains(r"\u001b[2J\u009bx$") && !shown.contains(['\u{1b}', '\u{9b}']), "{shown:?}");
    }
}

#[test]
#[cfg(unix)]
fn a_stopped_export_leaves_no_partial_file_and_a_killed_ones_goes_at_the_next() {
    use tilegrad::DType;
    use tilegrad::models::LanguageModel;

    let folder = chat_workspace();
    let config = r#"{"model_type": "llama", "vocab_size": 256, "hidden_size": 256, "intermediate_size": 2048,
        "num_hidden_layers": 2, "num_attention_heads": 2}"#;
    LanguageModel::new(config, DType::F32, &Device::cpu()).unwrap().save(folder.path("llama")).unwrap();
    folder.write("out/m.gguf.mine.partial", "");
    let export = "export --model llama --out out/m.gguf --quantize q4_k --overwrite";
    let send = |signal: &str, id: u32| {
        assert!(folder.command("sh", "-c").arg(format!("kill -{signal} {id}")).status().unwrap().success());
    };
    let partial_files = || {
        let names = folder.path("out").read_dir().unwrap().map(|entry| entry.unwrap().path());
        Vec::from_iter(names.filter(|name| name.to_string_lossy().ends_with("0.partial")))
    };
    // An export that is paused halfway. One may finish first, so this tries again.
    let paused = || loop {
        let mut child = folder.command(PROGRAM, export).spawn().unwrap();
        let has_begun = || partial_files().iter().any(|file| file.metadata().is_ok_and(|file| file.len() > 0));
        while !has_begun() && child.try_wait().unwrap().is_none() {}
        if child.try_wait().unwrap().is_none() {
            send("STOP", child.id());
            if has_begun() {
                break child;
            }
            send("CONT", child.id());
        }
        assert!(child.wait().unwrap().success());
    };
    for signal in ["INT", "TERM"] {
        let is_stopped = || {
            let mut child = paused();
            send(signal, child.id());
            send("CONT", child.id());
            child.wait().unwrap().code() == Some(130)
        };
        assert!((0..20).any(|_| is_stopped()));
        assert!(partial_files().is_empty());
    }

    let mut child = paused();
    folder.run(export);
    let while_alive = partial_files().len();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!([while_alive, partial_files().len()], [1, 1]);
    folder.run(export);
    assert!(partial_files().is_empty() && folder.path("out/m.gguf.mine.partial").exists());
}
