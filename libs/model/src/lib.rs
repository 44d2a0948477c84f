//! What Gatefold knows about functions, cards and pods, as plain types and functions without I/O.

pub mod card;
pub mod id;

/// The start of `text`, short enough to quote in a message however long the input was.
pub fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 128;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
