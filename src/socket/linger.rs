//! Closes a connection so that its client gets all that it is owed.
//!
//! Input that arrives at a closed socket is answered with a reset, which discards unsent output
//! and can keep the client from reading the rest. HTTP/2 readers and uploaders send input all along.

use std::borrow::Cow;
use std::future::pending;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep_until};

use super::kernel::{self, Backlog, Io};
use super::timeouts::{KERNEL_CHECK, LingerTimeouts, STALLED_READER, peer_wait};
use crate::Wait;
use crate::drain::{Event, Name, State, Until, WorkKind};
use crate::sync::Arc;

pub(crate) const UNDELIVERED: Name =
    (WorkKind::Connection, Cow::Borrowed("response not delivered"));
/// This much output is spread over buffers that a slow reader takes a while to empty.
pub(crate) const BULK: u64 = 64 * 1024;
/// TCP sends this much without waiting to hear from the client, so less is never left unsent.
pub(crate) const INITIAL_WINDOW: u64 = 14 * 1024;

pub(crate) type IsRequest = fn(&[u8]) -> bool;

pub(crate) struct Linger {
    pub(crate) written: u64,
    /// The output up to here has to be sent. The rest is waited for only while it is being read.
    pub(crate) owed: u64,
    pub(crate) close: Close,
    pub(crate) timeouts: LingerTimeouts,
    /// Picks out input that is a request which came too late.
    pub(crate) is_request: Option<IsRequest>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Close {
    /// The FIN goes first.
    Fin,
    /// The client closes first, as it should after a WebSocket's close frame.
    Passive,
    /// The last response is incomplete, and must not look whole.
    Reset,
}

impl Close {
    pub(crate) fn new(is_broken: bool, ends_an_upgrade: bool) -> Self {
        match (is_broken, ends_an_upgrade) {
            (true, _) => Self::Reset,
            (false, true) => Self::Passive,
            (false, false) => Self::Fin,
        }
    }
}

impl Linger {
    pub(crate) async fn run(mut self, io: &mut dyn Io, state: &Arc<State>) {
        let (mut cut, mut input) = (Wait::new(state, Until::CUT), Input::new(self.is_request));
        let (mut backlog, mut progress_at) = (Backlog::of(io), Instant::now());
        let mut delivered_at = None;
        loop {
            let (now, status) = (Instant::now(), state.status());
            if self.close == Close::Fin && backlog != Backlog::UNKNOWN {
                let _ = io.shutdown().await;
                self.close = Close::Passive;
            }
            let is_owing = self.written.saturating_sub(backlog.unsent) < self.owed;
            let is_being_read = backlog.unacknowledged > 0
                && self.close != Close::Reset
                && !status.has_notice_of_cut()
                && now < progress_at + peer_wait(&state.schedule());
            let quiet_ends = input.quiet_ends(*delivered_at.get_or_insert(now), self.timeouts);
            let wake_at = match is_owing {
                true if status.is_cut() => break state.record_cut(Some(UNDELIVERED)),
                true if !status.is_stopping() && now >= progress_at + STALLED_READER => break,
                true => {
                    delivered_at = None;
                    now + KERNEL_CHECK
                }
                false if status.is_cut() || self.close == Close::Reset => break,
                false if is_being_read => now + KERNEL_CHECK,
                false if now < quiet_ends => quiet_ends,
                // The process may not have run while the time passed.
                false if input.is_request.is_some() && kernel::unread(io) > 0 => now + KERNEL_CHECK,
                false => break,
            };
            tokio::select! {
                biased;
                () = &mut cut => {}
                () = sleep_until(wake_at) => {}
                () = input.discard(io, state) => {}
            }
            if backlog.unacknowledged > 0 {
                let before = std::mem::replace(&mut backlog, Backlog::of(io));
                if backlog.unacknowledged < before.unacknowledged {
                    progress_at = Instant::now();
                }
            }
        }
        if self.close == Close::Reset {
            kernel::reset_on_close(io);
        }
    }
}

/// What the client sends after the server is done with the connection.
struct Input {
    last_at: Option<Instant>,
    has_ended: bool,
    is_request: Option<IsRequest>,
    buffer: Vec<u8>,
}

impl Input {
    fn new(is_request: Option<IsRequest>) -> Self {
        // The buffer is small at first, because most clients say nothing and there may be thousands.
        Self { last_at: None, has_ended: false, is_request, buffer: vec![0; 256] }
    }

    fn quiet_ends(&self, since: Instant, timeouts: LingerTimeouts) -> Instant {
        if self.has_ended {
            return since;
        }
        (self.last_at.map_or(since, |last| last.max(since)) + timeouts.quiet)
            .min(since + timeouts.limit)
    }

    /// Resolves once, when the input ends.
    async fn discard(&mut self, io: &mut dyn Io, state: &State) {
        if self.has_ended {
            return pending().await;
        }
        while let Ok(count @ 1..) = io.read(&mut self.buffer).await {
            self.last_at = Some(Instant::now());
            if self.is_request.take().is_some_and(|is_request| is_request(&self.buffer[..count])) {
                state.record(Event::TooLate);
            }
            if count == self.buffer.len() {
                self.buffer.resize(BULK as usize, 0);
            }
        }
        (self.has_ended, self.is_request) = (true, None);
    }
}
