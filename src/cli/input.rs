//! The messages that are typed into a chat, or piped into it.

use std::io::{self, BufRead, IsTerminal, Write};

use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::io::plain_text;

/// At a terminal, lines can be edited and recalled. The history is never written to a file.
pub struct Input {
    editor: Option<DefaultEditor>,
}

/// On these, `rustyline` cannot edit, and would write its prompts among the answers.
fn is_plain_terminal() -> bool {
    std::env::var("TERM").is_ok_and(|name| ["dumb", "cons25", "emacs"].contains(&&*name.to_lowercase()))
}

impl Input {
    pub fn new() -> Result<Self> {
        // The answers may be going to a file, which must not get the prompts.
        let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
        let can_edit = io::stdin().is_terminal() && !is_plain_terminal();
        Ok(Self { editor: can_edit.then(|| DefaultEditor::with_config(config)).transpose()? })
    }

    /// Whether someone is typing.
    pub fn is_interactive(&self) -> bool {
        io::stdin().is_terminal()
    }

    /// `None` at the end of the input. A line that ends in a backslash continues in the next.
    pub fn message(&mut self) -> Result<Option<String>> {
        let mut message = String::new();
        loop {
            let Some(line) = self.line(if message.is_empty() { "> " } else { "… " })? else {
                return Ok(Some(message).filter(|message| !message.is_empty()));
            };
            match line.strip_suffix('\\') {
                Some(start) => message += &format!("{start}\n"),
                None => return Ok(Some(plain_text(&(message + &line)))),
            }
        }
    }

    fn line(&mut self, prompt: &str) -> Result<Option<String>> {
        let Some(editor) = &mut self.editor else {
            if io::stdin().is_terminal() {
                write!(io::stderr(), "{prompt}")?;
            }
            return piped_line();
        };
        loop {
            return match editor.readline(prompt) {
                Ok(line) => Ok(Some(line)),
                Err(ReadlineError::Eof) => Ok(None),
                Err(ReadlineError::Interrupted) => Err(crate::Error::Interrupted.into()),
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    note!("the line is not UTF-8; type it again");
                    continue;
                }
                Err(error) => Err(error.into()),
            };
        }
    }
}

fn piped_line() -> Result<Option<String>> {
    let Some(bytes) = io::stdin().lock().split(b'\n').next().transpose()? else { return Ok(None) };
    if str::from_utf8(&bytes).is_err() {
        note!("the line is not UTF-8, so its other bytes are read as \u{fffd}");
    }
    Ok(Some(String::from_utf8_lossy(bytes.strip_suffix(b"\r").unwrap_or(&bytes)).into_owned()))
}
