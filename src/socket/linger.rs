//! Closes a connection so that its client gets all that it is owed.
//!
//! Input that arrives at a closed socket is answered with a reset, which discards unsent output
//! and can keep the client from reading the rest. HTTP/2 readers and uploaders send input all along.

use std::borrow::Cow;
use std::future::pending;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep_until};

use super::kernel::{self, Backlog, Io};
use super::starts_a_request;
use super::timeouts::{KERNEL_CHECK, LingerTimeouts, STALLED_CHECK, peer_wait};
use crate::Wait;
use crate::drain::{Event, Name, State, Status, Until, WorkKind};
use crate::sync::Arc;

pub(crate) const UNDELIVERED: Name =
    (WorkKind::Connection, Cow::Borrowed("response not delivered"));
/// This much output is spread over buffers that a slow reader takes a while to empty.
pub(crate) const BULK: u64 = 64 * 1024;
/// TCP sends this much without waiting to hear from the client, so less is never left unsent.
pub(crate) const INITIAL_WINDOW: u64 = 14 * 1024;

type IsRequest = fn(&[u8]) -> bool;

/// What a connection was doing last, which tells what its client may still send.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum After {
    /// The rest of an upload, or another request.
    Response,
    /// The rest of an upload.
    Refusal,
    /// A request, whatever it looks like.
    Idling,
    /// Frames or records that are no request.
    Frames,
    /// The same, but in a stop the client closes first, as it should after a WebSocket's Close.
    Upgrade,
}

pub(crate) struct Linger {
    pub(crate) written: u64,
    /// The output up to here has to be sent. The rest is waited for only while it is being read.
    pub(crate) owed: u64,
    pub(crate) after: After,
    /// Without this, input is discarded only while output is waited for.
    pub(crate) expects_input: bool,
    /// The last response is incomplete, so the close is a reset.
    pub(crate) is_broken: bool,
}

impl Linger {
    /// While serving, a connection lingers only for output that a signal could still catch unsent.
    pub(crate) fn is_needed(&self, status: Status) -> bool {
        status.is_stopping() || self.is_broken || self.expects_input || self.owed > INITIAL_WINDOW
    }

    /// Ends when the socket can be closed. If the cut comes first, it records the loss.
    pub(crate) async fn run(self, io: &mut dyn Io, state: &Arc<State>) {
        let mut cut = Wait::new(state, Until::CUT);
        let (timeouts, is_request): (_, Option<IsRequest>) = match self.after {
            After::Response => (LingerTimeouts::AFTER_RESPONSE, Some(starts_a_request)),
            After::Refusal => (LingerTimeouts::AFTER_RESPONSE, None),
            After::Idling => (LingerTimeouts::AFTER_IDLING, Some(|_| true)),
            After::Frames if self.owed >= BULK => (LingerTimeouts::AFTER_BULK, None),
            After::Frames | After::Upgrade => (LingerTimeouts::AFTER_IDLING, None),
        };
        let timeouts = if self.expects_input { timeouts } else { LingerTimeouts::NONE };
        let (mut input, mut output) = (Input::new(is_request), Output::new());
        let sends_fin = self.sends_fin(state.status(), || Backlog::ask(io));
        if sends_fin {
            // This fails only if the client has gone, and the first read shows that.
            let _ = io.shutdown().await;
        }
        let mut delivered_at = None;
        loop {
            let now = Instant::now();
            let status = state.status();
            output.look(io, sends_fin);
            let wake_at = if self.is_owing(output.backlog, &input) {
                if status.is_cut() {
                    state.record_cut(Some(UNDELIVERED));
                    break;
                }
                output.next_look()
            } else {
                let quiet_ends = input.quiet_ends(*delivered_at.get_or_insert(now), timeouts);
                if status.is_cut() || self.is_broken {
                    break;
                } else if output.is_moving(state) && !status.has_notice_of_cut() {
                    output.next_look()
                } else if now < quiet_ends {
                    quiet_ends
                } else if input.is_request.is_some() && kernel::unread(io) > 0 {
                    // The process may not have run while the time passed.
                    now + KERNEL_CHECK
                } else {
                    break;
                }
            };
            tokio::select! {
                biased;
                () = &mut cut => {}
                () = sleep_until(wake_at) => {}
                () = input.discard(io, state) => {}
            }
        }
        if self.is_broken {
            kernel::reset_on_close(io);
        }
    }

    fn sends_fin(&self, status: Status, backlog: impl FnOnce() -> Option<Backlog>) -> bool {
        let is_passive = self.after == After::Upgrade && status.is_stopping();
        // If only the client's close can tell what has arrived, the client needs a reason to close.
        !self.is_broken && (!is_passive || (self.owed > INITIAL_WINDOW && backlog().is_none()))
    }

    fn is_owing(&self, backlog: Option<Backlog>, input: &Input) -> bool {
        match backlog {
            Some(backlog) => self.written.saturating_sub(backlog.unsent) < self.owed,
            None => self.owed > INITIAL_WINDOW && !input.has_ended,
        }
    }
}

/// What the kernel last said of the output, and when the client last took some.
struct Output {
    backlog: Option<Backlog>,
    moved_at: Instant,
}

impl Output {
    fn new() -> Self {
        Self { backlog: None, moved_at: Instant::now() }
    }

    fn look(&mut self, io: &dyn Io, has_fin: bool) {
        if self.backlog == Some(Backlog::default()) {
            return;
        }
        let backlog = Backlog::ask(io).map(|backlog| Backlog {
            unsent: backlog.unsent.saturating_sub(has_fin.into()),
            unacknowledged: backlog.unacknowledged.saturating_sub(has_fin.into()),
        });
        if backlog != self.backlog {
            self.backlog = backlog;
            self.moved_at = Instant::now();
        }
    }

    /// Whether some is still on its way to a client that has been reading.
    fn is_moving(&self, state: &State) -> bool {
        self.backlog.is_some_and(|backlog| backlog.unacknowledged > 0)
            && self.moved_at.elapsed() < peer_wait(&state.schedule())
    }

    /// The longer a reader has stalled, the less often it is looked at. Its close wakes the task.
    fn next_look(&self) -> Instant {
        Instant::now() + (self.moved_at.elapsed() / 2).clamp(KERNEL_CHECK, STALLED_CHECK)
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{Drain, Phase};

    fn owing(owed: u64, after: After) -> Linger {
        Linger { written: owed, owed, after, expects_input: false, is_broken: false }
    }

    #[test]
    fn any_one_reason_makes_a_connection_linger() {
        let (drain, small) = (Drain::new(), || owing(INITIAL_WINDOW, After::Response));
        let is_needed = |linger: Linger| linger.is_needed(drain.state().status());
        assert!(!is_needed(small()));
        assert!(is_needed(Linger { is_broken: true, ..small() }));
        assert!(is_needed(Linger { expects_input: true, ..small() }));
        assert!(is_needed(owing(INITIAL_WINDOW + 1, After::Response)));
        drain.advance(Phase::LameDuck);
        assert!(is_needed(small()));
    }

    #[test]
    fn a_kernel_that_cannot_say_is_taken_to_have_sent_the_first_window() {
        let is_owing = |owed| owing(owed, After::Response).is_owing(None, &Input::new(None));
        assert_eq!([INITIAL_WINDOW, INITIAL_WINDOW + 1].map(is_owing), [false, true]);
    }

    #[test]
    fn in_a_stop_an_upgrade_gets_a_fin_only_if_nothing_else_can_show_that_its_output_arrived() {
        let drain = Drain::new();
        let sends_fin = |owed, backlog| {
            owing(owed, After::Upgrade).sends_fin(drain.state().status(), || backlog)
        };
        assert!(sends_fin(0, None));
        drain.advance(Phase::LameDuck);
        assert!(sends_fin(INITIAL_WINDOW + 1, None));
        assert!(!sends_fin(INITIAL_WINDOW, None));
        assert!(!sends_fin(INITIAL_WINDOW + 1, Some(Backlog::default())));
    }

    #[tokio::test(start_paused = true)]
    async fn the_kernel_is_not_asked_without_a_pause() {
        assert_eq!(Output::new().next_look(), Instant::now() + KERNEL_CHECK);
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_has_stalled_is_looked_at_less_often_and_then_counts_as_stopped() {
        let (drain, backlog) = (Drain::new(), Some(Backlog { unsent: 0, unacknowledged: 1 }));
        let output = Output { backlog, ..Output::new() };
        tokio::time::advance(Duration::from_millis(400)).await;
        assert_eq!(output.next_look(), Instant::now() + Duration::from_millis(200));
        assert!(output.is_moving(drain.state()));
        tokio::time::advance(Duration::from_secs(2)).await;
        assert!(!output.is_moving(drain.state()));
    }

    #[tokio::test(start_paused = true)]
    async fn an_upload_that_goes_on_after_its_response_is_discarded_for_four_seconds() {
        let (drain, start) = (Drain::new(), Instant::now());
        let (mut server, mut client) = tokio::io::duplex(64);
        tokio::spawn(async move {
            while client.write_all(b".").await.is_ok() {
                tokio::time::sleep(Duration::from_millis(300)).await;
            }
        });
        let linger = Linger { expects_input: true, ..owing(0, After::Response) };
        linger.run(&mut server, drain.state()).await;
        assert_eq!(start.elapsed(), Duration::from_secs(4));
    }

    #[tokio::test(start_paused = true)]
    async fn the_client_gets_a_fin_and_more_time_after_a_bulk_of_frames() {
        for (owed, seconds) in [(BULK - 1, 1), (BULK, 2)] {
            let (drain, start) = (Drain::new(), Instant::now());
            let (mut server, mut client) = tokio::io::duplex(64);
            let linger = Linger { expects_input: true, ..owing(owed, After::Frames) };
            linger.run(&mut server, drain.state()).await;
            assert_eq!(start.elapsed(), Duration::from_secs(seconds));
            let end = tokio::time::timeout(Duration::ZERO, client.read(&mut [0])).await;
            assert!(matches!(end, Ok(Ok(0))), "there was no FIN");
        }
    }
}
