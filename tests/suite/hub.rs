//! The hub's client against a mock. It runs in the program, since it is steered by the environment.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tempfile::TempDir;
use tilegrad::models::{LanguageModel, Tokenizer, save_gguf};
use tilegrad::{DType, Device, Format};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What the mock does with a request for the weights.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Status(u16),
    /// It sends a thousand bytes and closes, or says no more.
    Cut,
    Stall,
    NoRanges,
    /// The right number of bytes, some of them zeroed.
    Spoilt,
    Login,
    /// A thousand bytes, with no length and no hash.
    Unmeasured,
}

#[derive(Default)]
struct State {
    /// Used up from the front.
    faults: Vec<Fault>,
    /// Each with its headers, in lower case.
    requests: Vec<String>,
    /// Where `main` is, if it has moved.
    pushed: Option<&'static str>,
    /// The address that the weights are redirected to.
    store: Option<String>,
    /// The status and the headers of the next response.
    refusal: Option<(u16, &'static str)>,
}

/// A hub that has `owner/model`, once known as `old`.
struct Hub {
    folder: TempDir,
    address: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    fn new(faults: &[Fault]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let files = folder.path().join("served");
        crate::gpt2::build(&crate::gpt2::config([1, 8, 4, 8]), &Device::cpu()).unwrap().save(&files).unwrap();
        Tokenizer::bytes().unwrap().save(&files).unwrap();
        let state = Arc::new(Mutex::new(State { faults: faults.to_vec(), ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let shared = state.clone();
        let address = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| answer(stream, &files, &shared)));
        Self { folder, address, state }
    }

    fn generate(&self, model: &str) -> Command {
        self.program(&format!("generate --prompt a --tokens 3 --model {model}"))
    }

    /// The program, with no settings of the user's and a home of its own.
    fn program(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tilegrad"));
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("HF_") || name.starts_with("HUGGING")) {
            command.env_remove(name);
        }
        command.current_dir(&self.folder).env("XDG_CACHE_HOME", self.folder.path().join("cache"));
        command.env("HF_ENDPOINT", &self.address).env("NO_PROXY", "127.0.0.1").env("HF_HUB_DOWNLOAD_TIMEOUT", "2");
        command.args(arguments.split(' ')).args(["--device", "cpu"]);
        command
    }

    fn clear_cache(&self) {
        fs::remove_dir_all(self.folder.path().join("cache")).unwrap();
    }

    /// The requests since the last call.
    fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    #[track_caller]
    fn assert_whole(&self) {
        let cached = format!("cache/huggingface/hub/models--owner--model/snapshots/{COMMIT}/model.safetensors");
        let read = |path: &str| fs::read(self.folder.path().join(path)).unwrap();
        assert!(read(&cached) == read("served/model.safetensors"));
    }
}

fn answer(mut stream: TcpStream, files: &Path, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let request = lines.collect::<Vec<_>>().join("\n").to_lowercase();
    let path = request.split(' ').nth(1).unwrap_or_default();
    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let mut send = |status: u16, headers: &str, len: usize, body: &[u8]| {
        let head = format!("HTTP/1.1 {status} X\r\n{headers}content-length: {len}\r\nconnection: close\r\n\r\n");
        let _ = stream.write_all(&[head.as_bytes(), if request.starts_with("head") { &[] } else { body }].concat());
    };
    if let Some((status, headers)) = state.refusal.take() {
        return send(status, headers, 0, &[]);
    }
    if let Some(rest) = path.strip_prefix("/old/") {
        return send(307, &format!("location: /owner/model/{rest}\r\n"), 0, &[]);
    }
    if path.starts_with("/api/models/owner/model/revision/") {
        let names = ["", "additional_chat_templates/"].into_iter().flat_map(|folder| {
            let entries = fs::read_dir(files.join(folder)).into_iter().flatten().flatten();
            entries.map(move |file| json!({ "rfilename": format!("{folder}{}", file.file_name().display()) }))
        });
        let listing = json!({ "sha": COMMIT, "siblings": Vec::from_iter(names) }).to_string();
        return send(200, "", listing.len(), listing.as_bytes());
    }
    let Some((_, file)) = path.strip_prefix("/owner/model/resolve/").and_then(|rest| rest.split_once('/')) else {
        return send(401, "", 0, &[]);
    };
    let commit = format!("x-repo-commit: {}\r\n", state.pushed.unwrap_or(COMMIT));
    let Ok(mut bytes) = fs::read(files.join(file)) else {
        return send(404, &(commit + "x-error-code: EntryNotFound\r\n"), 0, &[]);
    };
    let hash: String =
        ring::digest::digest(&ring::digest::SHA256, &bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let commit = format!("{commit}x-linked-etag: \"{hash}\"\r\n");
    if let Some(store) = state.store.as_ref().filter(|_| file == "model.safetensors") {
        return send(302, &format!("{commit}location: {store}{path}\r\n"), 0, &[]);
    }
    let fault = (file == "model.safetensors" && !state.faults.is_empty()).then(|| state.faults.remove(0));
    if fault == Some(Fault::Spoilt) {
        bytes[5000..6000].fill(0);
    }
    let from = request.lines().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
    let from = from.filter(|_| fault != Some(Fault::NoRanges)).unwrap_or(0);
    let range = format!("content-range: bytes {from}-{}/{}\r\n", bytes.len() - 1, bytes.len());
    let (status, headers) = if from > 0 { (206, commit + &range) } else { (200, commit) };
    let body = &bytes[from..];
    match fault {
        Some(Fault::Status(status)) => send(status, "retry-after: 0\r\n", 0, &[]),
        Some(Fault::Cut | Fault::Stall) => send(status, &headers, body.len(), &body[..1000]),
        Some(Fault::Login) => send(200, "content-type: text/html\r\n", 7, b"Sign in"),
        Some(Fault::Unmeasured) => {
            drop(stream.write_all(&[b"HTTP/1.1 200 X\r\nconnection: close\r\n\r\n", &body[..1000]].concat()))
        }
        _ => send(status, &headers, body.len(), body),
    }
    if fault == Some(Fault::Stall) {
        // Until the client gives up.
        let _ = stream.read(&mut [0]);
    }
}

/// The standard output and the standard error.
#[track_caller]
fn succeeds(command: &mut Command) -> (Vec<u8>, String) {
    let output = command.output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{notes}");
    (output.stdout, notes)
}

#[track_caller]
fn fails(command: &mut Command, cause: &str) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && message.contains(cause), "{message}");
    message
}

#[test]
fn a_download_is_retried_and_resumed_at_one_commit_and_then_is_not_fetched_again() {
    let hub = Hub::new(&[Fault::Status(429), Fault::Cut, Fault::Status(503), Fault::Stall]);
    let (text, notes) = succeeds(&mut hub.generate("owner/model"));
    assert!(notes.contains("downloading model.safetensors of owner/model ("), "{notes}");
    hub.assert_whole();
    let requests = hub.requests();
    assert!(requests[0].starts_with("head /owner/model/resolve/main/"));
    assert!(requests[1..].iter().all(|request| request.starts_with(&format!("get /owner/model/resolve/{COMMIT}/"))));
    assert!(requests.last().unwrap().contains("range: bytes=2000-"));

    for model in ["served", "owner/model", &format!("owner/model@{COMMIT}")] {
        assert_eq!(succeeds(&mut hub.generate(model)).0, text);
    }
    assert!(matches!(&hub.requests()[..], [only] if only.starts_with("head /owner/model/resolve/main/")));
    assert_eq!(succeeds(hub.generate("owner/model").env("HF_ENDPOINT", format!("{}/gone", hub.address))).0, text);
    hub.requests();
    succeeds(&mut hub.generate("owner/model@refs/pr/1"));
    assert!(hub.requests()[0].starts_with("head /owner/model/resolve/refs%2fpr%2f1/"));
}

#[test]
fn a_broken_download_is_not_used_and_a_later_run_goes_on_from_it() {
    for last in [&[][..], &[Fault::NoRanges], &[Fault::Status(416)]] {
        let hub = Hub::new(&[&[Fault::Cut], &[Fault::Status(500); 4][..], last].concat());
        fails(&mut hub.generate("owner/model"), "the hub answers HTTP 500");
        fails(hub.generate("owner/model").env("HF_HUB_OFFLINE", "1"), "the cache has no whole copy");
        hub.requests();
        succeeds(&mut hub.generate("owner/model"));
        hub.assert_whole();
        assert_eq!(hub.requests().iter().filter(|request| request.contains("range: bytes=1000-")).count(), 1);
    }
}

#[test]
fn programs_that_start_together_share_one_download() {
    let hub = Hub::new(&[Fault::Cut]);
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| succeeds(&mut hub.generate("owner/model")));
        }
    });
    hub.assert_whole();
    assert_eq!(hub.requests().iter().filter(|request| request.contains("model.safetensors")).count(), 2);
}

#[test]
fn the_token_is_found_and_what_cannot_be_used_is_refused_early() {
    let hub = Hub::new(&[]);
    let sent = |command: &mut Command| {
        fails(command, "the hub has no config.json under that name");
        hub.requests()[0].lines().find_map(|line| line.strip_prefix("authorization: bearer ")).map(str::to_owned)
    };
    assert_eq!(sent(&mut hub.generate("owner/other")), None);
    fs::create_dir_all(hub.folder.path().join("cache/huggingface")).unwrap();
    fs::write(hub.folder.path().join("cache/huggingface/token"), "usual\r\n").unwrap();
    fs::write(hub.folder.path().join("elsewhere"), "moved").unwrap();
    assert_eq!(sent(&mut hub.generate("owner/other")).unwrap(), "usual");
    assert_eq!(sent(hub.generate("owner/other").env("HF_TOKEN_PATH", "elsewhere")).unwrap(), "moved");
    assert_eq!(sent(hub.generate("owner/other").env("HF_TOKEN", "given")).unwrap(), "given");

    fs::write(hub.folder.path().join("served/config.json"), r#"{"model_type": "t5"}"#).unwrap();
    fails(&mut hub.generate("old"), "the architecture is \"t5\"");
    assert!(hub.requests().iter().all(|request| !request.contains("safetensors")));
}

#[test]
fn what_is_not_the_file_is_never_cached() {
    for (fault, cause) in [
        (Fault::Spoilt, "its checksum is not the one"),
        (Fault::Login, "it is a web page"),
        (Fault::Unmeasured, "it is cut short"),
        (Fault::Status(404), "the hub has no model.safetensors"),
    ] {
        let hub = Hub::new(&[fault; 2][..if fault == Fault::Status(404) { 1 } else { 2 }]);
        fails(&mut hub.generate("owner/model"), cause);
        succeeds(&mut hub.generate("owner/model"));
        hub.assert_whole();
    }
}

#[test]
fn a_branch_that_has_moved_is_followed_and_only_what_changed_is_fetched() {
    let hub = Hub::new(&[]);
    succeeds(&mut hub.generate("owner/model"));
    hub.state.lock().unwrap().pushed = Some("89abcdef0123456789abcdef0123456789abcdef");
    let config = hub.folder.path().join("served/config.json");
    fs::write(&config, fs::read_to_string(&config).unwrap() + " ").unwrap();
    let (_, notes) = succeeds(&mut hub.generate("owner/model"));
    assert!(notes.contains("downloading config.json") && !notes.contains("model.safetensors"), "{notes}");
}

#[test]
fn the_token_does_not_follow_a_redirect_to_another_port() {
    let hub = Hub::new(&[]);
    let store = Hub::new(&[]);
    hub.state.lock().unwrap().store = Some(store.address.clone());
    succeeds(hub.generate("owner/model").env("HF_TOKEN", "secret"));
    assert!(hub.requests().iter().all(|request| request.contains("bearer secret")));
    assert!(matches!(&store.requests()[..], [only] if !only.contains("secret")));
}

#[test]
fn a_tag_fetches_its_gguf_file_alone_and_then_needs_no_hub() {
    let hub = Hub::new(&[]);
    let served = hub.folder.path().join("served");
    let model = LanguageModel::load(&served, DType::F32, &Device::cpu()).unwrap();
    for (name, format) in [("m-f16.gguf", Format::F16), ("m-q8_0.gguf", Format::Q8_0)] {
        save_gguf(served.join(name), &model, &Tokenizer::bytes().unwrap(), format).unwrap();
    }
    let expected = succeeds(&mut hub.generate("served/m-q8_0.gguf")).0;
    assert_eq!(succeeds(&mut hub.generate("owner/model:Q8_0")).0, expected);
    assert!(hub.requests().iter().all(|request| request.contains("/api/") || request.contains("m-q8_0.gguf")));
    assert_eq!(succeeds(hub.generate("owner/model:Q8_0").env("HF_HUB_OFFLINE", "1")).0, expected);
    fails(&mut hub.generate("owner/model:Q4_K_M"), "m-f16.gguf");
}

#[test]
fn an_unsupported_gguf_file_is_refused_by_its_header_and_not_downloaded() {
    let hub = Hub::new(&[]);
    let served = hub.folder.path().join("served");
    let model = LanguageModel::load(&served, DType::F32, &Device::cpu()).unwrap();
    let path = served.join("m-f16.gguf");
    save_gguf(&path, &model, &Tokenizer::bytes().unwrap(), Format::F16).unwrap();
    let good = fs::read(&path).unwrap();
    // A name in the header, how far after its end a byte is changed, and to what.
    for (name, offset, byte, cause) in [
        ("token_embd.weight", 4 + 16, 43, "token_embd.weight: the format F8_E4M3 is not supported"),
        ("general.architecture", 4 + 8, b'x', "the architecture is \"xpt2\""),
        ("gpt2.context_", 0, b'x', "gpt2.context_xength is"),
        ("blk.0.attn_", 0, b'x', "blk.0.attn_x"),
        ("tokenizer.ggml.model", 4 + 8, b'x', "xpt2"),
    ] {
        let mut bytes = good.clone();
        let at = bytes.windows(name.len()).position(|window| window == name.as_bytes()).unwrap();
        bytes[at + name.len() + offset] = byte;
        fs::write(&path, bytes).unwrap();
        fails(&mut hub.generate("owner/model:F16"), cause);
        assert!(!hub.folder.path().join("cache/huggingface/hub/models--owner--model/blobs").exists(), "{cause}");
    }
}

#[test]
fn a_missing_windows_path_is_not_sent_to_the_hub() {
    let hub = Hub::new(&[]);
    for path in [r"C:\nope\model", "C:/nope/model", "d:model", r"\\?\C:\nope", r"models\nope"] {
        fails(&mut hub.generate(path), "there is no such folder, and it is not a hub name");
    }
    fails(&mut hub.generate(r"C:\nope\model.gguf"), "there is no such file");
    assert_eq!(hub.requests(), Vec::<String>::new());
}

#[test]
fn a_repository_of_gguf_files_needs_no_tag_whatever_else_it_holds() {
    let hub = Hub::new(&[]);
    let served = hub.folder.path().join("served");
    let model = LanguageModel::load(&served, DType::F32, &Device::cpu()).unwrap();
    save_gguf(served.join("m-q4_k_m.gguf"), &model, &Tokenizer::bytes().unwrap(), Format::F16).unwrap();
    for decoy in ["m-q8_0.gguf", "mtp-m-q4_k_m.gguf", "imatrix.gguf"] {
        fs::write(served.join(decoy), "not a model").unwrap();
    }
    fs::write(hub.folder.path().join("text.txt"), "some text ".repeat(9)).unwrap();
    let expected = succeeds(&mut hub.generate("served/m-q4_k_m.gguf")).0;
    for removed in ["model.safetensors", "tokenizer.json", "config.json"] {
        fs::remove_file(served.join(removed)).unwrap();
        assert_eq!(succeeds(&mut hub.generate("owner/model")).0, expected);
        assert_eq!(succeeds(hub.generate("owner/model").env("HF_HUB_OFFLINE", "1")).0, expected);
        succeeds(&mut hub.program("finetune --model owner/model --data text.txt --steps 1 --out run --overwrite"));
        hub.clear_cache();
    }
    // Offline, another quantisation is no stand-in.
    fs::copy(served.join("m-q4_k_m.gguf"), served.join("m-f16.gguf")).unwrap();
    succeeds(&mut hub.generate("owner/model:F16"));
    fails(hub.generate("owner/model").env("HF_HUB_OFFLINE", "1"), "m-q4_k_m.gguf");
}

#[test]
fn a_refusal_names_its_own_cause() {
    let hub = Hub::new(&[]);
    let gated = "x-error-code: GatedRepo\r\nx-error-message: You are not in the authorized list.\r\n";
    let licence = format!("accept its licence at {}/owner/model", hub.address);
    for (status, headers, token, cause, blames_token) in [
        (403, gated, "mine", &*licence, false),
        (403, gated, "mine", "You are not in the authorized list.", false),
        (401, gated, "", &licence, true),
        (401, "x-error-message: Invalid credentials in Authorization header\r\n", "old", "does not accept", true),
        (401, "", "", "private", true),
        (404, "x-error-code: RevisionNotFound\r\n", "", "no branch, tag or commit named main", false),
        (429, "ratelimit: \"resolvers\";r=0;t=280\r\n", "", "rate limit is reached; try again in 281 seconds", false),
    ] {
        hub.state.lock().unwrap().refusal = Some((status, headers));
        let message = fails(hub.generate("owner/model").env("HF_TOKEN", token), cause);
        assert_eq!(message.contains("HF_TOKEN"), blames_token, "{message}");
        assert_eq!(hub.requests().len(), 1);
    }

    let served = hub.folder.path().join("served");
    fs::rename(served.join("model.safetensors"), served.join("pytorch_model.bin")).unwrap();
    assert!(!fails(&mut hub.generate("owner/model"), "its weights are in pytorch_model.bin").contains("HF_TOKEN"));
    fs::rename(served.join("config.json"), served.join("adapter_config.json")).unwrap();
    hub.clear_cache();
    fails(&mut hub.generate("owner/model"), "give it as --adapter");
}

#[test]
fn a_rate_limit_is_waited_out() {
    let hub = Hub::new(&[]);
    hub.state.lock().unwrap().refusal = Some((429, "ratelimit: \"api\";r=7;t=200, \"resolvers\";r=0;t=1\r\n"));
    let start = std::time::Instant::now();
    let (_, notes) = succeeds(&mut hub.generate("owner/model"));
    assert!(start.elapsed().as_secs() >= 2 && notes.contains("a wait of 2 seconds"), "{notes}");
}

#[test]
fn named_templates_and_all_that_was_saved_with_adapters_are_fetched() {
    let hub = Hub::new(&[]);
    let served = hub.folder.path().join("served");
    fs::write(hub.folder.path().join("text.txt"), "some text ".repeat(9)).unwrap();
    succeeds(&mut hub.program("finetune --model served --data text.txt --steps 1 --lora 1 --out run"));
    let templates = ["chat_template.jinja", "additional_chat_templates/rag.jinja"];
    fs::create_dir(served.join("additional_chat_templates")).unwrap();
    for name in templates {
        fs::write(served.join(name), "{{ messages[0].content }}").unwrap();
    }
    let snapshot = hub.folder.path().join(format!("cache/huggingface/hub/models--owner--model/snapshots/{COMMIT}"));
    succeeds(&mut hub.generate("owner/model"));
    assert!(templates.iter().all(|name| snapshot.join(name).exists()));
    hub.requests();
    succeeds(&mut hub.generate("owner/model"));
    assert_eq!(hub.requests().len(), 1);

    hub.clear_cache();
    for name in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::copy(hub.folder.path().join("run").join(name), served.join(name)).unwrap();
    }
    fs::write(served.join("generation_config.json"), "{}").unwrap();
    succeeds(hub.generate("served").args(["--adapter", "owner/model"]));
    let others = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"];
    assert!(templates.iter().chain(&others).all(|name| snapshot.join(name).exists()));
    assert!(!snapshot.join("model.safetensors").exists());
}
