//! Keeps the end of what a process prints, and makes it safe to show.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::text::plain;

pub const MOST_BYTES: usize = 16 * 1024;
const MOST_LINES: usize = 15;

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

    pub fn read_from(&self, file: impl Read) -> io::Result<()> {
        io::copy(&mut file.take(MOST_BYTES as u64), &mut *self.bytes()).map(drop)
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

#[cfg(test)]
mod tests {
    use super::*;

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
