//! The `tilegrad` program.

fn main() -> std::process::ExitCode {
    tilegrad::cli::main(std::env::args_os()).into()
}
