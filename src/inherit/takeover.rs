//! What two processes say to each other in a restart in place. They may be different versions, so
//! these lines never change.
//!
//! ```text
//! successor:   ready      or why it cannot take over
//! predecessor: go         from here on, it no longer gives up on the successor
//! successor:   serving    the predecessor stops, and its end closes when it exits
//! ```
//!
//! A predecessor that calls the restart off says `stop`, at any point. A successor whose stop lost
//! nothing ends with `clean`, since its exit code may go to systemd.
//!
//! The successor's side needs no `restart` feature, so any version of a program can be the new one.

use std::future::pending;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;

use crate::drain::printable;
use crate::sync::Mutex;

pub(crate) const READY: &str = "ready";
pub(crate) const GO: &str = "go";
pub(crate) const SERVING: &str = "serving";
pub(crate) const STOP: &str = "stop";
pub(crate) const CLEAN: &str = "clean";

const LONGEST_LINE: usize = 400;

pub(crate) struct Channel(pub(super) tokio::net::UnixStream);

impl Channel {
    pub(crate) fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(stream).map(Self)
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

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Turn {
    /// This process has taken over, or never had a predecessor.
    #[default]
    Ours,
    Waiting,
    /// This process began to stop before it took over.
    Never,
}

/// The process that this one was started to replace, if there is one.
#[derive(Default)]
pub(crate) struct Predecessor {
    turn: watch::Sender<Turn>,
    /// A channel needs a runtime, and there may be none before `run`.
    stream: Mutex<Option<UnixStream>>,
}

impl Predecessor {
    pub(crate) fn expect(&self, stream: UnixStream) {
        *self.stream.lock() = Some(stream);
        self.turn.send_replace(Turn::Waiting);
    }

    /// Whether the sockets are still the predecessor's to accept on.
    pub(crate) fn is_serving(&self) -> bool {
        *self.turn.borrow() != Turn::Ours
    }

    /// Resolves to whether this process is to accept connections.
    pub(crate) fn gave_way(&self) -> impl Future<Output = bool> + Send + use<> {
        let mut turn = self.turn.subscribe();
        async move {
            turn.wait_for(|&turn| turn != Turn::Waiting).await.is_ok_and(|turn| *turn == Turn::Ours)
        }
    }

    /// Returns whether there was a takeover to give up.
    pub(crate) fn stand_down(&self) -> bool {
        let was_waiting = self.settle(Turn::Never);
        if was_waiting {
            *self.stream.lock() = None;
        }
        was_waiting
    }

    /// Says that this process is ready, or why it cannot serve. Resolves once it has taken over.
    pub(crate) async fn take_over(&self, fitness: Result<(), String>) {
        let Some(mut channel) = self.channel() else { return };
        channel.say(fitness.as_ref().err().map_or(READY, String::as_str)).await;
        // If the predecessor has died, there is nobody else to serve.
        if channel.hear().await.is_some_and(|line| line != GO) || !self.settle(Turn::Ours) {
            return pending().await;
        }
        channel.say(SERVING).await;
    }

    /// Resolves once the process that this one replaced has exited, or has called the restart off.
    pub(crate) async fn exited(&self) {
        if let Some(mut channel) = self.channel() {
            channel.hear().await;
        }
    }

    /// Gives the verdict to a predecessor that is waiting for it.
    pub(crate) fn report(&self, is_clean: bool) {
        if let Some(mut stream) = self.stream.lock().as_ref().filter(|_| is_clean) {
            let _ = stream.write_all(format!("{CLEAN}\n").as_bytes());
        }
    }

    fn channel(&self) -> Option<Channel> {
        let stream = self.stream.lock().as_ref()?.try_clone();
        let channel = stream.and_then(Channel::new);
        channel.inspect_err(|error| log!(error, %error, "cannot reach the old process")).ok()
    }

    /// A takeover and a stop can race, and the first one wins.
    fn settle(&self, outcome: Turn) -> bool {
        self.turn.send_if_modified(|turn| {
            let is_open = *turn == Turn::Waiting;
            if is_open {
                *turn = outcome;
            }
            is_open
        })
    }
}
