//! Small helpers for text that people type and read.

use std::error::Error;

use anstream::adapter::strip_str;

const MOST_COLUMNS: usize = 300;

pub const ASSIGNMENT: &str =
    "put a variable before drain-check, or write -- env NAME=value COMMAND";

/// Whether a word sets a variable, which only a shell understands.
pub fn is_assignment(word: &str) -> bool {
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    word.split_once('=').is_some_and(|(name, _)| is_name(name))
}

/// Removes the space and quotes that settings files leave around a value.
pub fn trim(text: &str) -> &str {
    let text = text.trim();
    let unquoted = |quote: char| text.strip_prefix(quote)?.strip_suffix(quote);
    unquoted('"').or_else(|| unquoted('\'')).unwrap_or(text).trim()
}

/// Makes one bounded line that cannot move the cursor, recolour a terminal or reorder what follows.
pub fn plain(text: &str) -> String {
    let reorders = |c: char| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut characters = strip_str(text).flat_map(str::chars);
    let shown = characters.by_ref().take(MOST_COLUMNS);
    let mut line: String =
        shown.map(|c| if c.is_control() || reorders(c) { ' ' } else { c }).collect();
    if characters.next().is_some() {
        line.push_str("...");
    }
    line
}

/// The innermost error says the most, such as "connection reset by peer".
pub fn cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    let text = error.to_string();
    plain(text.split(" (os error").next().unwrap_or(&text))
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        assert_eq!(plain("\x1b[31mréd\x1b[0m\x1b]0;title\x07\tand\n\u{202e}on"), "réd and  on");
        assert_eq!(plain(&"é".repeat(1000)), "é".repeat(MOST_COLUMNS) + "...");
    }
}
