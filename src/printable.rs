//! Text that a terminal shows, and does not obey.

/// `text` with its control characters spelt out, as in `\u001b`, but for line ends and tabs. That is how JSON spells
/// them too, so a line of JSON keeps its meaning.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for (place, letter) in text.char_indices() {
        let is_layout = matches!(letter, '\n' | '\t') || text[place..].starts_with("\r\n");
        if letter.is_control() && !is_layout {
            shown += &format!("\\u{:04x}", u32::from(letter));
        } else {
            shown.push(letter);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_layout_is_left_to_the_terminal_and_json_keeps_its_meaning() {
        let text = "é\u{1b}]0;a\u{7}\t\u{9b}2J\u{7f}\rb\r\n";
        assert_eq!(printable(text), "é\\u001b]0;a\\u0007\t\\u009b2J\\u007f\\u000db\r\n");
        assert_eq!(serde_json::from_str::<Value>(&printable(&json!([text]).to_string())).unwrap(), json!([text]));
    }
}
