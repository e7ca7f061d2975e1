//! A connection's waits during a stop: for its input to be read, and for its client to leave.

use std::any::Any;

use tokio::time::Instant;

use super::traffic::Wire;
use super::traffic::{Claim, Traffic};
use crate::Phase;
use crate::drain::{LinkKind, State};
use crate::socket::alarm::Alarm;
use crate::socket::kernel;
use crate::socket::timeouts::{LAST_WRITE, peer_wait};

/// How far a connection has come with the requests that had arrived.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Intake {
    #[default]
    Unread,
    /// It has read them, so the server can be told to shut down.
    Read,
    /// An HTTP/2 client was told to go at this time, or may have been.
    Told(Instant),
    Admitted,
}

#[derive(Default)]
pub(super) struct Waits {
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
}

impl Waits {
    pub(super) fn new(written_before: u64) -> Self {
        Self { written_before, ..Self::default() }
    }

    /// Whether responses that tell of the cut have had their time.
    pub(super) fn is_past_last_write(&mut self) -> bool {
        self.alarm.has_passed(*self.cut_at.get_or_insert_with(Instant::now) + LAST_WRITE)
    }

    pub(super) fn intake(&mut self, traffic: &Traffic, state: &State, io: &dyn Any) -> Intake {
        let (schedule, now) = (state.schedule(), Instant::now());
        let http2 = if let Wire::Http2(http2) = &traffic.wire { Some(&**http2) } else { None };
        let (closing_at, last_stream) =
            *self.closing.get_or_insert((now, http2.map_or(0, |http2| http2.last_opened())));
        loop {
            let intake = self.intake;
            self.intake = match intake {
                Intake::Unread
                    if self.alarm.has_passed(closing_at + schedule.idle_wait())
                        && self.has_caught_up(traffic, io) =>
                {
                    Intake::Read
                }
                Intake::Read if !matches!(traffic.wire, Wire::Http2(_) | Wire::Opaque) => {
                    Intake::Admitted
                }
                Intake::Read
                    if traffic.is_never_told
                        || http2.is_none_or(|http2| http2.has_sent_goaway()) =>
                {
                    Intake::Told(now)
                }
                // Each stream reaches the layer in a task of its own, so only an answer shows that it has.
                Intake::Told(at)
                    if self.alarm.has_passed(at + peer_wait(&schedule))
                        && self.has_caught_up(traffic, io)
                        && !http2.is_some_and(|http2| http2.has_unanswered_after(last_stream)) =>
                {
                    Intake::Admitted
                }
                unchanged => return unchanged,
            };
            self.arrived = None;
        }
    }

    /// Whether the client has had its time to leave.
    pub(super) fn has_run_out(&mut self, traffic: &Traffic, state: &State, io: &dyn Any) -> bool {
        let (status, schedule, claim) = (state.status(), state.schedule(), traffic.claim());
        let is_drained = status.reached(Phase::Drained);
        // Only the end of all counted work shows that nothing runs on a connection that cannot be read.
        let is_vouched_for = is_drained && status.is_gated() && state.linked(LinkKind::Routed) == 0;
        let (wait, progress) = match (claim, &traffic.wire) {
            (Claim::Endless, _) if status.has_notice_of_cut() => return true,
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
                return false;
            }
        };
        self.leaving.take_if(|&mut (before, mark, _)| (before, mark) != (claim, progress));
        let mut since = self.leaving.get_or_insert((claim, progress, Instant::now())).2;
        if claim == Claim::Endless {
            since = since.max(state.last_departure().unwrap_or(since));
        }
        self.alarm.has_passed(since + wait)
            && (claim != Claim::Nothing
                || traffic.is_blocked
                || (traffic.wants_input && self.has_caught_up(traffic, io)))
    }

    /// Whether the server has read all that had arrived when this was first asked, or is too busy
    /// with a request to read. Later input does not count, or a flood would never be caught up with.
    fn has_caught_up(&mut self, traffic: &Traffic, io: &dyn Any) -> bool {
        let arrived = *self.arrived.get_or_insert_with(|| traffic.read + kernel::unread(io));
        traffic.read >= arrived || !traffic.wants_input || traffic.is_blocked
    }
}
