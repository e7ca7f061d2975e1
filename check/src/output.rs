//! Keeps the end of what a process prints, and makes it safe to show.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anstream::adapter::strip_str;
use tokio::io::{AsyncRead, AsyncReadExt};

const MOST_BYTES: usize = 16 * 1024;
const MOST_LINES: usize = 15;
const MOST_COLUMNS: usize = 300;

#[derive(Clone, Default)]
pub struct Output(Arc<Mutex<VecDeque<u8>>>);

impl Output {
    /// Forgets what it had, and reads the pipe to its end.
    pub async fn fill_from(self, mut pipe: impl AsyncRead + Unpin) {
        self.bytes().clear();
        let mut buffer = vec![0; MOST_BYTES];
        while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
            let mut bytes = self.bytes();
            bytes.extend(&buffer[..length]);
            let excess = bytes.len().saturating_sub(MOST_BYTES);
            bytes.drain(..excess);
        }
    }

    pub fn last_lines(&self) -> Vec<String> {
        let mut bytes = self.bytes();
        let text = String::from_utf8_lossy(bytes.make_contiguous());
        let lines = text.split(['\n', '\r']).map(plain).filter(|line| !line.trim().is_empty());
        let mut last: Vec<String> = lines.rev().take(MOST_LINES).collect();
        last.reverse();
        last
    }

    fn bytes(&self) -> MutexGuard<'_, VecDeque<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        assert_eq!(plain("\x1b[31mréd\x1b[0m\x1b]0;title\x07\tand\n\u{202e}on"), "réd and  on");
        assert_eq!(plain(&"é".repeat(1000)), "é".repeat(MOST_COLUMNS) + "...");
    }

    #[tokio::test]
    async fn only_the_end_of_a_flood_is_kept() {
        let mut flood = "line\r\n".repeat(100_000).into_bytes();
        flood.extend(b"last \xff");
        let output = Output::default();
        output.clone().fill_from(&flood[..]).await;
        let lines = output.last_lines();
        assert_eq!((lines.len(), &*lines[0]), (MOST_LINES, "line"));
        assert_eq!(lines.last().unwrap(), "last \u{fffd}");
        assert_eq!(output.bytes().len(), MOST_BYTES);
    }
}
