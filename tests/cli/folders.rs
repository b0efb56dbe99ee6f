//! A run's folder holds one model, and whatever else is in it stays.

use crate::language::{LORA, chat_line, chat_workspace};
use crate::program::Scratch;

fn workspace() -> Scratch {
    let folder = chat_workspace();
    folder.write("chat.jsonl", chat_line("1", "x").repeat(4));
    folder
}

#[test]
fn adapters_and_their_merged_model_replace_each_other() {
    let folder = workspace();
    let holds = || {
        ["adapter_config.json", "model.safetensors", "config.json"].map(|file| folder.path("run").join(file).exists())
    };
    for (flags, is_merged) in [
        ("--lora 2 --steps 1", false),
        ("--resume --merge", true),
        ("--resume", true),
        ("--resume --no-merge", false),
        ("--resume --steps 2 --merge", true),
        ("--resume --steps 3", true),
        ("--resume --steps 4 --no-merge", false),
    ] {
        folder.run(&format!("{LORA} --out run {flags}"));
        assert_eq!(holds(), [!is_merged, is_merged, is_merged], "{flags}");
    }
}

#[test]
fn overwriting_removes_only_what_a_run_wrote() {
    let folder = workspace();
    let own = ["run/config.json", "run/tokenizer.json"];
    own.iter().for_each(|name| folder.write(name, "mine"));
    folder.run("train --device cpu --steps 1 --out run");
    folder.run(&format!("{LORA} --lora 2 --steps 1 --out run --overwrite"));
    assert!(!folder.path("run/model.safetensors").exists());
    folder.fails(&format!("{LORA} --steps 1 --out run --overwrite"), &["already holds config.json"]);
    folder.fails(&format!("{LORA} --out run --resume --merge"), &["already holds config.json"]);
    assert!(own.iter().all(|name| folder.bytes(name) == b"mine"));

    folder.write("table/metrics.csv", "mine");
    folder.fails("train --device cpu --steps 1 --out table --overwrite", &["already holds metrics.csv"]);
    folder.fails("train --device cpu --steps 1 --out llama --overwrite", &["already holds model.safetensors"]);
}

#[test]
#[cfg(unix)]
fn links_into_the_base_model_are_replaced_and_not_written_through() {
    let folder = workspace();
    let files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
    let base = || files.map(|file| folder.bytes(&format!("llama/{file}")));
    let before = base();
    std::fs::create_dir(folder.path("links")).unwrap();
    for file in files {
        std::os::unix::fs::symlink(folder.path("llama").join(file), folder.path("links").join(file)).unwrap();
    }
    folder.run(&format!("{LORA} --steps 2 --lr 0.1 --out links --overwrite"));
    assert!(base() == before && folder.bytes("links/model.safetensors") != before[1]);
}
