//! The `tilegrad` program, for its binary and for the Python module: flags, the terminal and signals.
//! Each subcommand is a module, with its `Args` and its `run`.

/// `println!` that returns an error from the enclosing function, rather than panic, when the output is closed.
macro_rules! say {
    ($($message:tt)*) => {
        std::io::Write::write_fmt(&mut std::io::stdout().lock(), format_args!("{}\n", format_args!($($message)*)))?
    };
}

/// `eprintln!` that never panics: a note that cannot be written is no reason to lose the work.
macro_rules! note {
    ($($message:tt)*) => {{
        let _ = std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("{}\n", format_args!($($message)*)));
    }};
}

mod bench;
mod chat;
mod check;
mod device_args;
mod devices;
mod downloads;
mod embed;
mod evaluate;
mod export;
mod finetune;
mod generate;
mod host;
mod language_args;
mod listener;
mod predict;
mod report;
mod signals;
mod train;
mod training;
mod tune;
mod values;

use std::ffi::OsString;
use std::io;

use clap::{Parser, Subcommand};

pub use host::{Talker, call, embed};
pub use listener::Listener;

/// The exit status after a signal has stopped a run: what shells report for Ctrl-C.
const INTERRUPTED_STATUS: u8 = 130;

/// Train neural networks on any GPU, through WebGPU.
#[derive(Parser)]
#[command(name = "tilegrad", bin_name = "tilegrad", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Train(Box<train::Args>),
    Predict(predict::Args),
    Finetune(Box<finetune::Args>),
    Evaluate(evaluate::Args),
    Generate(generate::Args),
    Chat(chat::Args),
    Export(export::Args),
    Embed(embed::Args),
    Devices(devices::Args),
    Bench(bench::Args),
    Check(check::Args),
    Tune(tune::Args),
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Train(args) => train::run(*args),
        Command::Predict(args) => predict::run(&args),
        Command::Finetune(args) => finetune::run(&args),
        Command::Generate(args) => generate::run(&args),
        Command::Evaluate(args) => evaluate::run(&args),
        Command::Chat(args) => chat::run(&args),
        Command::Export(args) => export::run(args),
        Command::Embed(args) => embed::run(&args),
        Command::Devices(args) => devices::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Tune(args) => tune::run(&args),
    }
}

/// Runs the program on `arguments`, of which the first is its name, and gives its exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    show_warnings();
    let Err(error) = run(Cli::parse_from(arguments).command) else { return 0 };
    if error.is::<training::Interrupted>() {
        return INTERRUPTED_STATUS;
    }
    let in_a_run = matches!(error.downcast_ref(), Some(crate::Error::Io { kind: io::ErrorKind::BrokenPipe, .. }));
    if !in_a_run && error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        note!("error: {error:#}");
    }
    1
}

fn show_warnings() {
    // A host may have a logger already.
    let _ = env_logger::try_init_from_env(env_logger::Env::new().default_filter_or("tilegrad=warn"));
}
