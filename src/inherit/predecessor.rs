//! The successor's side of a restart in place. It needs no `restart` feature, so any version of a
//! program can be the new one.

use std::future::pending;
use std::os::unix::net::UnixStream;

use tokio::sync::watch;

use crate::inherit::channel::{Channel, GO, READY, SERVING};
use crate::sync::Mutex;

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
