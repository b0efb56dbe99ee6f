//! Encoding a long text in overlapping windows, since an encoding is over a hundred times its text's size.
//!
//! No place to split is safe for every tokenizer and language. But a split only changes the tokens near it, so
//! two windows are joined in the middle of their overlap, if they agree there.

use std::ops::Range;

use tokenizers::{Result, Tokenizer};

/// In bytes.
const WINDOW: usize = 1 << 16;
const OVERLAP: usize = 1 << 11;

/// A token, and where it starts and ends in the whole text.
#[derive(PartialEq)]
struct Span {
    id: i32,
    start: usize,
    end: usize,
}

pub fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<i32>> {
    let boundary = |place: usize| (0..=place.min(text.len())).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0);
    let spans = |window: &Range<usize>| -> Result<Vec<Span>> {
        let encoding = tokenizer.encode(&text[window.clone()], false)?;
        let span = |(&id, &(from, to)): (&u32, &(usize, usize))| Span {
            id: id as i32,
            start: window.start + from,
            end: window.start + to,
        };
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(span).collect())
    };
    let mut window = 0..boundary(WINDOW);
    let mut tokens = Vec::new();
    let mut current = spans(&window)?;
    // The first `taken` of `current` are covered by `tokens` already.
    let mut taken = 0;
    while window.end < text.len() {
        // Starting at a token boundary keeps runs, such as digits in threes, aligned.
        let start = current.iter().map(|span| span.start).rfind(|from| from + OVERLAP <= window.end);
        let next_window = boundary(start.unwrap_or(window.start))..boundary(window.end + WINDOW);
        let next = spans(&next_window)?;
        let middle = |spans: &[Span]| {
            let first_from = |back: usize| spans.partition_point(|span| span.start + back < window.end);
            first_from(OVERLAP * 3 / 4)..first_from(OVERLAP / 4)
        };
        let in_current = middle(&current);
        let in_next = middle(&next);
        if !in_current.is_empty() && current[in_current.clone()] == next[in_next.clone()] {
            tokens.extend(current[taken..in_current.start].iter().map(|span| span.id));
            window = next_window;
            current = next;
            taken = in_next.start;
        } else {
            window.end = boundary(window.end + window.len());
            current = spans(&window)?;
        }
    }
    tokens.extend(current[taken..].iter().map(|span| span.id));
    Ok(tokens)
}
