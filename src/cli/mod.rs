//! The `tilegrad` program: the terminal, signals, and what each subcommand prints.

/// `println!` that spells out control characters, and that returns an error from the enclosing function, rather than
/// panic, when the output is closed.
macro_rules! say {
    ($($message:tt)*) => {
        $crate::cli::output::print_line(&format!($($message)*))?
    };
}

/// A note that cannot be written is no reason to lose the work.
macro_rules! note {
    ($($message:tt)*) => {
        $crate::error::note!($($message)*)
    };
}

mod bench;
mod chat;
mod check;
mod devices;
mod embed;
mod evaluate;
mod generate;
mod input;
mod listing;
mod output;
mod predict;
mod signals;
mod terminal;
mod training;
mod tune;

use std::ffi::OsString;
use std::io;

use clap::{Parser, Subcommand};

use crate::commands::{EvaluateArgs, ExportArgs, FinetuneArgs, TrainArgs};
use terminal::Terminal;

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
    Train(Box<TrainArgs>),
    Predict(predict::Args),
    Finetune(Box<FinetuneArgs>),
    Evaluate(EvaluateArgs),
    Generate(generate::Args),
    Chat(chat::Args),
    Export(ExportArgs),
    Embed(embed::Args),
    Devices(devices::Args),
    Bench(bench::Args),
    Check(check::Args),
    Tune(tune::Args),
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Train(args) => training::train(&args),
        Command::Predict(args) => predict::run(args),
        Command::Finetune(args) => training::finetune(&args),
        Command::Generate(args) => generate::run(&args),
        Command::Evaluate(args) => evaluate::run(&args),
        Command::Chat(args) => chat::run(&args),
        Command::Export(args) => {
            signals::exit_cleanly();
            Ok(args.run(&Terminal::default())?)
        }
        Command::Embed(args) => embed::run(&args),
        Command::Devices(args) => devices::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Tune(args) => tune::run(&args),
    }
}

/// Runs the program on `arguments`, of which the first is its name, and gives its exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    crate::setting::spell_with(terminal::as_flag);
    output::install_logger();
    let Err(error) = run(Cli::parse_from(arguments).command) else { return 0 };
    let io_kind = match error.downcast_ref() {
        Some(crate::Error::Interrupted) => return INTERRUPTED_STATUS,
        Some(crate::Error::Io { kind, .. }) => Some(*kind),
        _ => error.downcast_ref().map(io::Error::kind),
    };
    // A reader such as `head` has had all that it wants.
    if io_kind != Some(io::ErrorKind::BrokenPipe) {
        note!("error: {error:#}");
    }
    1
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_setting_that_a_message_may_name_is_a_flag() {
        let program = Cli::command();
        let flags = program.get_subcommands().flat_map(clap::Command::get_arguments).filter_map(clap::Arg::get_long);
        let flags = Vec::from_iter(flags.map(|flag| format!("--{flag}")));
        for setting in crate::setting::ALL {
            assert!(flags.contains(&terminal::as_flag(setting.name(), None)), "{}", setting.name());
        }
    }

    #[test]
    fn a_users_text_in_a_flag_stays_one_word() {
        assert_eq!(terminal::as_flag("image_size", Some("64")), "--image-size 64");
        assert_eq!(terminal::as_flag("text", Some("it's $(so)")), r"--text 'it'\''s $(so)'");
    }
}
