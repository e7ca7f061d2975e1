//! A connection's waits during a stop: for its input to be read, and for its client to leave.

use std::any::Any;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::time::{Instant, Sleep, sleep};

use super::http2::Http2;
use super::traffic::{Claim, Traffic, Wire};
use crate::Phase;
use crate::drain::{Hold, LinkKind, Move, Name, State, WorkKind};
use crate::socket::kernel;
use crate::socket::timeouts::{Alarm, EXEMPT_WAIT, LAST_WRITE, peer_wait};

/// How far a connection has come with the requests that had arrived. HTTP/1 skips from `Read` to
/// `Admitted`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Intake {
    #[default]
    Unread,
    /// It has read them, so the server can be told to shut down.
    Read,
    /// An HTTP/2 client was told to go at this time, or may have been.
    Told(Instant),
    /// The client has had the time to hear that, and this was its last stream by then.
    Heard(u32),
    Admitted,
}

#[derive(Default)]
pub(super) struct Waits {
    /// The output before the stop.
    pub(super) written_before: u64,
    pub(super) alarm: Alarm,
    intake: Intake,
    cut_at: Option<Instant>,
    /// When `Closing` was first seen, and the last HTTP/2 stream by then.
    closing: Option<(Instant, u32)>,
    /// The input that had arrived when a wait for it ran out.
    arrived: Option<u64>,
    /// The claim that is running out, a mark of its progress, and since when both have held.
    leaving: Option<(Claim, u64, Instant)>,
    /// The output and the input when the server first waited to read after its latest write.
    answered: (u64, u64),
}

impl Waits {
    pub(super) fn new(written_before: u64) -> Self {
        Self { written_before, ..Self::default() }
    }

    pub(super) fn note_read(&mut self, traffic: &Traffic) {
        if traffic.wants_input && self.answered.0 != traffic.written {
            self.answered = (traffic.written, traffic.read);
        }
    }

    /// Whether the server has read on after an HTTP/1 response that it wrote in the stop. That
    /// response said `Connection: close`, so the input is the rest of an upload.
    pub(super) fn is_in_an_upload(&self, traffic: &Traffic) -> bool {
        let (written, read) = self.answered;
        matches!(traffic.wire, Wire::Http1)
            && written > self.written_before
            && written == traffic.written
            && read < traffic.read
    }

    /// Ready once responses that tell of the cut have had their time.
    pub(super) fn wait_for_last_write(&mut self) -> Poll<()> {
        self.alarm.wait_until(*self.cut_at.get_or_insert_with(Instant::now) + LAST_WRITE)
    }

    pub(super) fn advance_intake(
        &mut self,
        traffic: &mut Traffic,
        state: &State,
        io: &dyn Any,
    ) -> Intake {
        while let Poll::Ready(next) = self.next_intake(traffic, state, io) {
            self.intake = next;
            self.arrived = None;
        }
        // Until `Draining` the layer would admit such a stream, and to end the connection would cut it.
        if let (Intake::Admitted, Wire::Http2(http2)) = (self.intake, &mut traffic.wire)
            && http2.has_sent_goaway()
            && state.status().reached(Phase::Draining)
        {
            http2.excuse_new_streams();
        }
        self.intake
    }

    fn next_intake(&mut self, traffic: &Traffic, state: &State, io: &dyn Any) -> Poll<Intake> {
        let schedule = state.schedule();
        let http2 = traffic.http2();
        let last_opened = http2.map_or(0, Http2::last_opened);
        let (closing_at, last_before) = *self.closing.get_or_insert((Instant::now(), last_opened));
        Poll::Ready(match self.intake {
            // hyper would give the upload up if it were told to shut down now.
            Intake::Unread if self.is_in_an_upload(traffic) => return Poll::Pending,
            Intake::Unread => {
                ready!(self.alarm.wait_until(closing_at + schedule.idle_wait()));
                ready!(self.catch_up(traffic, io));
                Intake::Read
            }
            Intake::Read if !matches!(traffic.wire, Wire::Http2(_) | Wire::Opaque) => {
                Intake::Admitted
            }
            Intake::Read if traffic.is_never_told || http2.is_none_or(Http2::has_sent_goaway) => {
                Intake::Told(Instant::now())
            }
            Intake::Told(at) => {
                ready!(self.alarm.wait_until(at + peer_wait(&schedule)));
                ready!(self.catch_up(traffic, io));
                Intake::Heard(last_opened)
            }
            // Each stream reaches the layer in a task of its own, so only an answer shows that it has.
            Intake::Heard(last) if http2.is_none_or(|it| it.unanswered(last_before, last) == 0) => {
                Intake::Admitted
            }
            Intake::Read | Intake::Heard(_) | Intake::Admitted => return Poll::Pending,
        })
    }

    /// Ready once the client has had its time to leave.
    pub(super) fn wait_for_client(
        &mut self,
        traffic: &Traffic,
        state: &State,
        io: &dyn Any,
    ) -> Poll<()> {
        let status = state.status();
        let schedule = state.schedule();
        let claim = traffic.claim();
        let is_drained = status.reached(Phase::Drained);
        // Only the end of all counted work shows that nothing runs on a connection that cannot be read.
        let is_vouched_for = is_drained && status.is_gated() && state.linked(LinkKind::Routed) == 0;
        let (wait, progress) = match (claim, &traffic.wire) {
            (Claim::Endless, _) if status.has_notice_of_cut() => return Poll::Ready(()),
            // It is not dismissed until the server has been told to shut down.
            (Claim::Endless, _) if state.linked(LinkKind::Untold) > 0 => {
                self.alarm.ring_by(Instant::now() + schedule.idle_wait());
                return Poll::Pending;
            }
            (Claim::Endless, _) => (peer_wait(&schedule), traffic.written),
            (Claim::Exempt, _) if is_drained => (peer_wait(&schedule), 0),
            (Claim::Nothing, Wire::Http2(_)) if self.intake == Intake::Admitted => {
                (schedule.idle_wait(), traffic.owed)
            }
            (Claim::Nothing, Wire::Preface(_) | Wire::Head { .. }) if is_drained => {
                (schedule.idle_wait(), 0)
            }
            (Claim::Nothing, Wire::Http1 | Wire::Opaque) if is_vouched_for => {
                (schedule.closing_window(), 0)
            }
            _ => {
                self.leaving = None;
                return Poll::Pending;
            }
        };
        self.leaving.take_if(|&mut (before, mark, _)| (before, mark) != (claim, progress));
        let mut since = self.leaving.get_or_insert((claim, progress, Instant::now())).2;
        if claim == Claim::Endless {
            since = state.all_dismissed_at(since);
        }
        ready!(self.alarm.wait_until(since + wait));
        if claim != Claim::Nothing || traffic.is_blocked {
            Poll::Ready(())
        } else if traffic.wants_input {
            self.catch_up(traffic, io)
        } else {
            Poll::Pending
        }
    }

    /// Ready once the server has read all that had arrived at the first call, or is too busy with a
    /// request to read. Later input does not count, or a flood would never be caught up with.
    fn catch_up(&mut self, traffic: &Traffic, io: &dyn Any) -> Poll<()> {
        let arrived = *self.arrived.get_or_insert_with(|| traffic.read + kernel::unread(io));
        if traffic.read >= arrived || !traffic.wants_input || traffic.is_blocked {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }
}

pub(super) const UNCOUNTED: Name =
    (WorkKind::Request, std::borrow::Cow::Borrowed("not counted by a DrainLayer"));

/// Keeps the hooks from running under a connection's request, whether or not a layer counts it.
///
/// The connection cannot tell such a request from an exempt one. So when no counted work is left it
/// has the layers drop their exempt requests, and whatever still runs after that was never seen.
#[derive(Default)]
pub(super) struct Uncounted {
    hold: Option<Hold>,
    check: Option<Pin<Box<Sleep>>>,
}

impl Uncounted {
    #[inline]
    pub(super) fn hold(&mut self, state: &State) {
        if self.hold.is_none() {
            self.hold = state.hold();
        }
    }

    pub(super) fn release(&mut self) {
        *self = Self::default();
    }

    /// Call this during a stop, while a request is running.
    pub(super) fn watch(&mut self, state: &State, cx: &mut Context<'_>) {
        if !state.status().reached(Phase::Draining) {
            return;
        }
        let check = self.check.get_or_insert_with(|| Box::pin(sleep(EXEMPT_WAIT)));
        while check.as_mut().poll(cx).is_ready() {
            check.as_mut().reset(Instant::now() + EXEMPT_WAIT);
            if !state.is_idle() {
                continue;
            }
            if state.linked(LinkKind::Exempt) > 0 {
                state.make(Move::Evict);
            } else if self.hold.is_some()
                && state.linked(LinkKind::Routed) == 0
                && state.make(Move::Warn)
            {
                crate::log::warn(
                    "the stop is waiting for an upload that outlives its response, or for a request \
                     that no DrainLayer counts; put the layer around the whole router, after \
                     every route and merge, or use Shutdown::serve",
                );
            }
        }
    }
}
