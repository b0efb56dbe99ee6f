//! `finetune` and `generate`, on a model small enough to make in the test.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::Value;
use tilegrad::Device;
use tilegrad::models::{Gpt2, Gpt2Config, Tokenizer};

use crate::program::{PROGRAM, Scratch, assert_failed, json_lines, succeeded};

const LINE: &str = "ab é世🙂\n";
const FINETUNE: &str = "finetune --model small --data text.txt --device cpu --json";

/// A folder that holds `text.txt`, and in `small` a model with dropout and a context of 16 bytes.
fn workspace() -> Scratch {
    let (folder, mut config) = (Scratch::new(), Gpt2Config::tiny());
    (config.n_positions, config.n_embd, config.n_layer, config.n_head, config.resid_pdrop) = (16, 32, 1, 2, 0.1);
    Gpt2::new(&config, &Device::cpu()).unwrap().save(folder.path("small")).unwrap();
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
    assert_eq!(line["prompt_ids"], serde_json::json!([97, 98]));
    assert_eq!(line["new_ids"], serde_json::json!(LINE.repeat(2).as_bytes()[2..]));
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
    let (folder, text) = (workspace(), LINE.repeat(10));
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

/// Serves the files of `folder` as the hub's `owner/model`, and gives its address. While `flaky`, the weights stop
/// half way.
fn serve(folder: &Path, flaky: Arc<AtomicBool>) -> String {
    let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), folder.to_owned());
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request: Vec<String> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let file = request[0].split(' ').nth(1).and_then(|path| path.strip_prefix("/owner/model/resolve/main/"));
            let body = file.map_or(Vec::new(), |file| fs::read(folder.join(file)).unwrap());
            let (status, len) = (if file.is_some() { "200 OK" } else { "404 Not Found" }, body.len());
            let sent = if file == Some("model.safetensors") && flaky.load(Relaxed) { len / 2 } else { len };
            let sent = if request[0].starts_with("HEAD") { 0 } else { sent };
            let head = format!(
                "HTTP/1.1 {status}\r\ncontent-length: {len}\r\nx-repo-commit: abc123\r\nconnection: close\r\n\r\n"
            );
            let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
        }
    });
    address
}

#[test]
fn a_broken_download_is_not_kept_and_a_whole_one_is() {
    let (folder, flaky) = (workspace(), Arc::new(AtomicBool::new(true)));
    let hub = serve(&folder.path("small"), flaky.clone());
    let offline = |model: &str| program(&folder, &format!("generate --device cpu --prompt a --model {model}"));
    let online = |model: &str| {
        let mut command = offline(model);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &hub).env("NO_PROXY", "127.0.0.1");
        command
    };
    assert_refused(&mut online("owner/other"), "the hub has no config.json under that name");
    assert_refused(&mut online("owner/model"), "the download stopped");
    assert_refused(&mut offline("owner/model"), "the cache has no whole copy");
    flaky.store(false, Relaxed);
    let expected = output(&mut offline("small"));
    assert_eq!(output(&mut online("owner/model")), expected);
    assert_eq!(output(&mut offline("owner/model")), expected);
}
