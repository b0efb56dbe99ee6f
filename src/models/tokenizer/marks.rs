//! Finding where a template has put each message.
//!
//! A conversation is rendered twice: as it is, and with a numbered mark inside each of its texts. Taking the marks out
//! of the second gives the first, and the place of every text in it. A mark that is missing is a text that was dropped.

use std::collections::HashMap;
use std::ops::Range;

use super::template::{GENERATION_END, GENERATION_START};

/// A non-character, which no text holds.
const MARK: char = '\u{fdd0}';

/// `text` with mark `number` after its last word. It goes before any trailing spaces and tags, since
/// templates trim the one and look at the other.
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
pub struct Rendered {
    pub text: String,
    /// Where each mark first was, by its number.
    pub marks: HashMap<usize, usize>,
    /// The `{% generation %}` blocks.
    pub generated: Vec<Range<usize>>,
}

impl Rendered {
    pub fn read(output: &str) -> Self {
        let mut rendered = Self::default();
        let mut start = 0;
        for (place, piece) in output.split(MARK).enumerate() {
            if place % 2 == 1 {
                if let Ok(number) = piece.parse() {
                    rendered.marks.entry(number).or_insert(rendered.text.len());
                }
                continue;
            }
            for letter in piece.chars() {
                match letter {
                    GENERATION_START => start = rendered.text.len(),
                    GENERATION_END => rendered.generated.push(start..rendered.text.len()),
                    _ => rendered.text.push(letter),
                }
            }
        }
        rendered
    }

    /// Where this first differs from `other`, comparing from the last of `marks` that both have.
    pub fn divergence_from(&self, other: &Self, marks: Range<usize>) -> Option<usize> {
        let (&here, &there) = marks.rev().find_map(|mark| self.marks.get(&mark).zip(other.marks.get(&mark)))?;
        Some(here + common_prefix_bytes(&self.text[here..], &other.text[there..]))
    }
}

pub fn common_prefix_bytes(first: &str, second: &str) -> usize {
    first.chars().zip(second.chars()).take_while(|(a, b)| a == b).map(|(letter, _)| letter.len_utf8()).sum()
}
