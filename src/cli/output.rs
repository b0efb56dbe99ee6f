//! Standard output and the log. Files, the hub and models may all hold escape sequences, which a terminal would obey.

use std::io::{self, IsTerminal, Write};

use crate::printable::printable;

/// Prints a line of words or of JSON.
pub fn print_line(line: &str) -> io::Result<()> {
    writeln!(io::stdout().lock(), "{}", printable(line))
}

/// Prints a model's text or a CSV file, at once. A pipe or a file gets it unchanged.
pub fn print_data(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if out.is_terminal() {
        out.write_all(printable(text).as_bytes())?;
    } else {
        out.write_all(text.as_bytes())?;
    }
    out.flush()
}

/// Shows the log as notes, unless a host has a logger already.
pub fn install_logger() {
    let mut logger = env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("tilegrad=warn"));
    let _ = logger.target(env_logger::Target::Pipe(Box::new(Log))).try_init();
}

struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        note!("{}", String::from_utf8_lossy(line).trim_end());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
