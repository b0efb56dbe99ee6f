//! Finding where a template has put each message.
//!
//! A conversation is written twice: as it is, and with a numbered mark inside each of its texts. Taking the marks out
//! of the second gives the first, and the place of every text in it. A mark that is missing is a text that was dropped.

use std::collections::HashMap;
use std::ops::Range;

use super::template::GENERATION_MARKS;

/// A non-character, which no text holds.
const MARK: char = '\u{fdd0}';
pub const END_OF_THOUGHT: &str = "</think>";

/// `text` with mark `number` after its last word. Templates trim a text, and look at the tags that it ends with.
pub fn marked(text: &str, number: usize) -> Option<String> {
    let mut words = text.trim_end();
    while let Some(before) = without_last_tag(words) {
        words = before.trim_end();
    }
    (!words.is_empty()).then(|| format!("{words}{MARK}{number}{MARK}{}", &text[words.len()..]))
}

fn without_last_tag(text: &str) -> Option<&str> {
    if let Some(before) = ["/think", "/no_think"].iter().find_map(|switch| text.strip_suffix(switch)) {
        return Some(before);
    }
    let (before, name) = text.strip_suffix('>')?.rsplit_once('<')?;
    (!name.contains(char::is_whitespace)).then_some(before)
}

/// A template's output, with its marks taken out.
#[derive(Default)]
pub struct Written {
    pub text: String,
    /// Where each mark first was, by its number.
    pub marks: HashMap<usize, usize>,
    /// The `{% generation %}` blocks.
    pub generated: Vec<Range<usize>>,
}

impl Written {
    pub fn read(output: &str) -> Self {
        let mut written = Self::default();
        let mut start = 0;
        for (place, piece) in output.split(MARK).enumerate() {
            if place % 2 == 1 {
                piece
                    .parse()
                    .into_iter()
                    .for_each(|number| _ = written.marks.entry(number).or_insert(written.text.len()));
                continue;
            }
            for letter in piece.chars() {
                match GENERATION_MARKS.iter().position(|&mark| mark == letter) {
                    Some(0) => start = written.text.len(),
                    Some(_) => written.generated.push(start..written.text.len()),
                    None => written.text.push(letter),
                }
            }
        }
        written
    }

    /// Where this stops being the same as `other`, from the last of `marks` that both have.
    pub fn parting_from(&self, other: &Self, marks: Range<usize>) -> Option<usize> {
        let (&here, &there) = marks.rev().find_map(|mark| self.marks.get(&mark).zip(other.marks.get(&mark)))?;
        Some(here + common_bytes(&self.text[here..], &other.text[there..]))
    }
}

pub fn common_bytes(first: &str, second: &str) -> usize {
    first.chars().zip(second.chars()).take_while(|(a, b)| a == b).map(|(letter, _)| letter.len_utf8()).sum()
}
