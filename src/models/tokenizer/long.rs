//! Encoding a long text in overlapping windows, since an encoding is over a hundred times its text's size.
//!
//! No place is a safe cut for every tokenizer and language. But a cut only changes the tokens near it, so two windows
//! are joined in the middle of their overlap, if they agree there.

use std::ops::Range;

use tokenizers::{Result, Tokenizer};

/// In bytes.
const WINDOW: usize = 1 << 16;
const OVERLAP: usize = 1 << 11;

/// A token, and where it starts and ends in the whole text.
#[derive(PartialEq)]
struct Span(i32, usize, usize);

pub fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<i32>> {
    let boundary = |place: usize| (0..=place.min(text.len())).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0);
    let spans = |window: &Range<usize>| -> Result<Vec<Span>> {
        let encoding = tokenizer.encode(&text[window.clone()], false)?;
        let span =
            |(&id, &(from, to)): (&u32, &(usize, usize))| Span(id as i32, window.start + from, window.start + to);
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(span).collect())
    };
    let mut window = 0..boundary(WINDOW);
    // The first `taken` of `current` overlap with the tokens that are settled.
    let mut tokens = Vec::new();
    let mut current = spans(&window)?;
    let mut taken = 0;
    while window.end < text.len() {
        // Starting with a token keeps runs, such as digits in threes, in step.
        let start = current.iter().map(|span| span.1).rfind(|from| from + OVERLAP <= window.end);
        let next_window = boundary(start.unwrap_or(window.start))..boundary(window.end + WINDOW);
        let next = spans(&next_window)?;
        let middle = |spans: &[Span]| {
            let first_from = |back: usize| spans.partition_point(|span| span.1 + back < window.end);
            first_from(OVERLAP * 3 / 4)..first_from(OVERLAP / 4)
        };
        let ours = middle(&current);
        let theirs = middle(&next);
        if !ours.is_empty() && current[ours.clone()] == next[theirs.clone()] {
            tokens.extend(current[taken..ours.start].iter().map(|span| span.0));
            window = next_window;
            current = next;
            taken = theirs.start;
        } else {
            window.end = boundary(window.end + window.len());
            current = spans(&window)?;
        }
    }
    tokens.extend(current[taken..].iter().map(|span| span.0));
    Ok(tokens)
}
