//! Running the program, and reading what it leaves.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;
use tilegrad::{Device, io};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_tilegrad");

/// An empty folder to run in.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// `program` with arguments that are split at spaces.
    pub fn command(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).args(arguments.split_whitespace());
        command
    }

    /// The standard output of a run that succeeds.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        succeeded(self.command(PROGRAM, arguments).output().unwrap())
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Vec<Value> {
        json_lines(&self.run(&format!("{arguments} --json")))
    }

    #[track_caller]
    pub fn fails(&self, arguments: &str, words: &[&str]) {
        assert_failed(&self.command(PROGRAM, arguments).output().unwrap(), words);
    }

    /// The standard error of a run that succeeds.
    #[track_caller]
    pub fn notes(&self, arguments: &str) -> String {
        let output = self.command(PROGRAM, arguments).output().unwrap();
        let notes = String::from_utf8_lossy(&output.stderr).into_owned();
        succeeded(output);
        notes
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// The largest difference between the weights that two runs exported.
    pub fn weights_differ_by(&self, first: &str, second: &str) -> f32 {
        let weights = |run: &str| -> BTreeMap<_, _> {
            io::load_safetensors(self.path(run).join("model.safetensors"), &Device::cpu()).unwrap()
        };
        let values = |run| weights(run).into_values().flat_map(|tensor| tensor.to_vec::<f32>().unwrap());
        assert_eq!(values(first).count(), values(second).count());
        values(first).zip(values(second)).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
    }
}

#[track_caller]
pub fn succeeded(output: Output) -> String {
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{}\n{printed}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    printed
}

#[track_caller]
pub fn assert_failed(output: &Output, words: &[&str]) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && !message.contains("panicked"), "{}: {message}", output.status);
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in: {message}");
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

pub fn number(line: &Value, key: &str) -> f64 {
    line[key].as_f64().unwrap_or_else(|| panic!("there is no number {key} in {line}"))
}
