//! What two processes say to each other in a restart in place. They may be different versions, so
//! these lines never change.
//!
//! ```text
//! successor:   ready      or why it cannot take over
//! predecessor: go         from here on, it no longer gives up on the successor
//! successor:   serving    the predecessor stops, and its end closes when it exits
//! ```
//!
//! A predecessor that calls the restart off says `stop`, at any point.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::drain::printable;

pub(crate) const READY: &str = "ready";
pub(crate) const GO: &str = "go";
pub(crate) const SERVING: &str = "serving";
#[cfg(feature = "restart")]
pub(crate) const STOP: &str = "stop";

const LONGEST_LINE: usize = 400;

pub(crate) struct Channel(pub(super) UnixStream);

impl Channel {
    pub(crate) fn new(stream: std::os::unix::net::UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        UnixStream::from_std(stream).map(Self)
    }

    /// If the other process has gone, the next [`hear`](Self::hear) tells.
    pub(crate) async fn say(&mut self, line: &str) {
        let _ = self.0.write_all(format!("{line}\n").as_bytes()).await;
    }

    /// Returns `None` once the other end has closed.
    pub(crate) async fn hear(&mut self) -> Option<String> {
        let mut line = Vec::new();
        while line.len() <= LONGEST_LINE {
            match self.0.read_u8().await.ok()? {
                b'\n' => break,
                byte => line.push(byte),
            }
        }
        Some(printable(&String::from_utf8_lossy(&line), LONGEST_LINE))
    }
}
