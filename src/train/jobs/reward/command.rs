//! A reward that another program computes. Samples reach it only through its standard input, as JSON.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender, channel, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::Value;

use super::{Sample, receive, took_too_long};
use crate::setting::REWARD_COMMAND;
use crate::{Error, Result};

/// No number is longer.
const MAX_LINE_BYTES: u64 = 400;
/// How long it has to end by itself, once its input has.
const GRACE: Duration = Duration::from_secs(1);

/// The process ids of the commands that are running.
static RUNNING: Mutex<Vec<u32>> = Mutex::new(Vec::new());

/// For a process that is about to exit without dropping them.
#[cfg(feature = "cli")]
pub fn kill_reward_commands() {
    RUNNING.lock().iter().copied().for_each(kill_group);
}

#[cfg(unix)]
fn kill_group(leader: u32) {
    use rustix::process::{Pid, Signal, kill_process_group};
    let _ = Pid::from_raw(leader as i32).map(|leader| kill_process_group(leader, Signal::KILL));
}

/// Windows sends Ctrl-C to every process of the console.
#[cfg(not(unix))]
fn kill_group(_: u32) {}

/// A thread serves each pipe, since a command that hangs would block either.
pub struct RewardCommand {
    child: Child,
    /// `None` closes its input.
    input: Option<Sender<String>>,
    output: Receiver<String>,
}

impl RewardCommand {
    pub fn start(line: &str) -> Result<Self> {
        let words = shlex::split(line).ok_or_else(|| failure("has a quote that is not closed"))?;
        let (program, arguments) = words.split_first().ok_or_else(|| failure("is empty"))?;
        let mut command = Command::new(program);
        command.args(arguments).env("PYTHONUNBUFFERED", "1").stdin(Stdio::piped()).stdout(Stdio::piped());
        // In a group of its own it outlives Ctrl-C, which lets a step finish.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut child = command.spawn().map_err(|error| failure(format_args!("cannot start {program:?}: {error}")))?;
        RUNNING.lock().push(child.id());
        let (input, to_write) = channel();
        let (have_read, output) = sync_channel(1);
        if let Some((stdin, stdout)) = child.stdin.take().zip(child.stdout.take()) {
            std::thread::spawn(move || write_lines(stdin, to_write));
            std::thread::spawn(move || read_lines(stdout, have_read));
        }
        Ok(Self { child, input: Some(input), output })
    }

    pub fn score(&mut self, samples: &[Sample], timeout: Duration) -> Result<Vec<f64>> {
        self.check_is_silent()?;
        for sample in samples {
            let mut fields = sample.question.fields.clone();
            fields.insert("completion".into(), sample.completion.clone().into());
            // A command that has ended is found out below.
            let _ = self.input.as_ref().map(|input| input.send(format!("{}\n", Value::Object(fields))));
        }
        let scores = samples.iter().map(|sample| self.next_score(sample, timeout)).collect::<Result<_>>()?;
        self.check_is_silent().map(|()| scores)
    }

    /// Another line would be taken for the next sample's.
    fn check_is_silent(&self) -> Result<()> {
        let Ok(line) = self.output.try_recv() else { return Ok(()) };
        Err(failure(format_args!(
            "wrote more lines than it was given, such as {:?}; send the rest to standard error",
            line.trim()
        )))
    }

    fn next_score(&mut self, sample: &Sample, timeout: Duration) -> Result<f64> {
        let place = &sample.question.location;
        match receive(&self.output, timeout)? {
            Ok(line) => line.trim().parse().map_err(|_| {
                failure(format_args!(
                    "wrote {:?} for a sample of {place}, and must write a number on each line",
                    line.trim()
                ))
            }),
            Err(RecvTimeoutError::Timeout) => {
                Err(failure(format_args!("{}. It must flush each line", took_too_long(timeout))))
            }
            Err(RecvTimeoutError::Disconnected) => {
                let how = self.ending().map_or("closed its output".into(), |status| format!("ended ({status})"));
                Err(failure(format_args!(
                    "{how} before it had scored a sample of {place}; it must read lines until its input ends"
                )))
            }
        }
    }

    /// How it has ended, if it does so soon.
    fn ending(&mut self) -> Option<std::process::ExitStatus> {
        let start = Instant::now();
        while start.elapsed() < GRACE {
            if let Some(status) = self.child.try_wait().ok()? {
                return Some(status);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        None
    }
}

impl Drop for RewardCommand {
    fn drop(&mut self) {
        self.input = None;
        if self.ending().is_none() {
            kill_group(self.child.id());
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
        RUNNING.lock().retain(|&id| id != self.child.id());
    }
}

fn write_lines(mut stdin: ChildStdin, lines: Receiver<String>) {
    let _ = lines.iter().try_for_each(|line| stdin.write_all(line.as_bytes()));
}

fn read_lines(stdout: ChildStdout, lines: SyncSender<String>) {
    let mut stdout = BufReader::new(stdout);
    loop {
        let mut line = Vec::new();
        let has_line = stdout.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|bytes| bytes > 0);
        if !has_line || lines.send(String::from_utf8_lossy(&line).into_owned()).is_err() {
            return;
        }
    }
}

fn failure(what: impl std::fmt::Display) -> Error {
    Error::job(format_args!("{REWARD_COMMAND} {what}"))
}
