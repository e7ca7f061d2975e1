use std::fmt;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::Duration;

use crate::sync::AtomicU32;

/// How far a stop has come. Phases only move forward, and any may be skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Phase {
    /// No stop is under way.
    Serving,
    /// Readiness fails and workers stop fetching. Requests are still admitted, because the load
    /// balancer has yet to notice.
    LameDuck,
    /// Ports close and endless streams leave. Requests that have arrived are still admitted.
    Closing,
    /// New requests are rejected or routed. Work in flight runs on.
    Draining,
    /// The deadline is near: work that can save its progress should do so now.
    Cancelling,
    /// Draining has started and no work is left. This is final.
    Drained,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Serving => "serving",
            Self::LameDuck => "lame duck",
            Self::Closing => "closing",
            Self::Draining => "draining",
            Self::Cancelling => "cancelling",
            Self::Drained => "drained",
        })
    }
}

/// The phase and the flags of a drain, in one word, so that one load tells a request all it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status(u32);

/// A change of the status. Only [`Pause`](Self::Pause) and [`Sample`](Self::Sample) are ever undone.
///
/// Each has the bits that it sets. Those of a phase include the bits of the phases before it.
#[derive(Clone, Copy)]
pub(crate) enum Move {
    /// The process is stopping, though a later stage may still be in `Serving`.
    Stop = 1,
    LameDuck = 0b11,
    Close = 0b111,
    Drain = 0b1111,
    Cancel = 0b1_1111,
    /// Work still in flight is to be dropped.
    Cut = 0b11_1111,
    /// Exempt work that is still waiting is to be dropped.
    Evict = 1 << 6,
    /// A successor serves in this process's place, so the stop does not fail readiness.
    Replace = 1 << 7,
    /// Streams with no mark are to be ended now, because the cut is about to come.
    LastCall = 1 << 8,

    // The moves above pass to a drain's descendants and wake its waiters. Those below do not.
    /// No guard exists, and none can be taken.
    Empty = 1 << 9,
    /// A `Shutdown` or a parent may cut this drain, so waiting work has to register its waker.
    Supervise = 1 << 10,
    /// A gate counts the requests of its connections, here or in a descendant.
    Gate = 1 << 11,
    /// The log has been told of work that no gate counts.
    Warn = 1 << 12,
    /// Something outside the crate has asked for this drain's readiness, as a load balancer does.
    Probe = 1 << 13,
    /// This drain or an ancestor is in maintenance.
    Pause = 1 << 14,
    /// The next request is to tell of itself, so that a stop knows how sparse the traffic was.
    Sample = 1 << 15,
}

impl Status {
    pub(super) const fn after(step: Move) -> Self {
        Self(step as u32)
    }

    #[inline]
    pub(super) const fn of(phase: Phase) -> Self {
        match phase {
            Phase::Serving => Self(0),
            Phase::LameDuck => Self::after(Move::LameDuck),
            Phase::Closing => Self::after(Move::Close),
            Phase::Draining => Self::after(Move::Drain),
            Phase::Cancelling => Self::after(Move::Cancel),
            Phase::Drained => Self(Move::Drain as u32 | Move::Empty as u32),
        }
    }

    #[inline]
    fn has(self, bits: Self) -> bool {
        self.0 & bits.0 == bits.0
    }

    #[inline]
    pub(crate) fn has_made(self, step: Move) -> bool {
        self.has(Self::after(step))
    }

    #[inline]
    pub(crate) fn reached(self, phase: Phase) -> bool {
        self.has(Self::of(phase))
            || (phase == Phase::Cancelling && self.has(Self::of(Phase::Drained)))
    }

    #[inline]
    pub(crate) fn is_stopping(self) -> bool {
        self.has_made(Move::Stop)
    }

    #[inline]
    pub(crate) fn is_paused(self) -> bool {
        self.has_made(Move::Pause)
    }

    /// Whether the drain is neither stopping nor in maintenance.
    #[inline]
    pub(crate) fn is_in_service(self) -> bool {
        self.0 & (Move::Stop as u32 | Move::Pause as u32) == 0
    }

    /// Whether a request that arrives now has to be recorded. It takes the slow path to do that.
    #[inline]
    pub(crate) fn follows_traffic(self) -> bool {
        self.0 & (Move::Stop as u32 | Move::Sample as u32) != 0
    }

    #[inline]
    pub(crate) fn is_cut(self) -> bool {
        // The highest bit of `Cut` is never set without the others.
        self.0 & Move::Cut as u32 & !(Move::Cancel as u32) != 0
    }

    /// Whether the deadline is near. Unlike `Cancelling`, the end of the work does not bring this.
    pub(crate) fn has_notice_of_cut(self) -> bool {
        self.has_made(Move::Cancel)
    }

    pub(crate) fn has_last_call(self) -> bool {
        self.has_made(Move::LastCall) || self.is_cut()
    }

    pub(crate) fn is_gated(self) -> bool {
        self.has_made(Move::Gate)
    }

    /// Whether a cut may come without anything else waking the work first.
    #[inline]
    pub(super) fn may_be_cut(self) -> bool {
        self.0 & (Move::Stop as u32 | Move::Supervise as u32) != 0
    }

    /// The bits that a parent passes on to its children.
    pub(super) fn inherited(self) -> Self {
        Self(self.0 & (Move::Empty as u32 - 1))
    }

    pub(crate) fn phase(self) -> Phase {
        use Phase::{Cancelling, Closing, Drained, Draining, LameDuck};
        [Drained, Cancelling, Draining, Closing, LameDuck]
            .into_iter()
            .find(|&phase| self.reached(phase))
            .unwrap_or(Phase::Serving)
    }
}

/// Every request reads this, so it has cache lines of its own. While serving, only the sample of
/// the traffic writes to it, a few times a second.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct AtomicStatus(AtomicU32);

impl AtomicStatus {
    #[inline]
    pub(super) fn load(&self) -> Status {
        // Acquire: whoever sees `Drained` also sees everything that the work wrote.
        Status(self.0.load(Acquire))
    }

    /// Sets bits, and returns whether one of them was new.
    pub(super) fn set(&self, bits: Status) -> bool {
        // The load keeps a flag that is set again and again from bouncing the cache line.
        // AcqRel pairs with `load`, and orders the two updates that together make `Drained`.
        !self.load().has(bits) && !Status(self.0.fetch_or(bits.0, AcqRel)).has(bits)
    }

    /// Returns whether the move had been made.
    pub(super) fn undo(&self, step: Move) -> bool {
        Status(self.0.fetch_and(!(step as u32), AcqRel)).has_made(step)
    }
}

#[cfg(not(feature = "rt"))]
pub(crate) use std::time::Instant;

#[cfg(feature = "rt")]
pub(crate) use tokio::time::Instant;

/// The times of a stop, as far as whoever drives it has announced them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Schedule {
    /// The earliest end of the delay.
    pub(crate) closes_at: Option<Instant>,
    /// Between these two, clients that have connected during the delay are sent away.
    pub(crate) second_round: Option<(Instant, Instant)>,
    /// How long `Closing` waits for requests that are on their way.
    pub(crate) closing: Option<Duration>,
    pub(crate) cut_at: Option<Instant>,
}

impl Schedule {
    /// A round trip between any two places on earth takes less than this.
    pub(crate) const DEFAULT_CLOSING: Duration = Duration::from_secs(1);

    pub(crate) fn closing_window(&self) -> Duration {
        self.closing.unwrap_or(Self::DEFAULT_CLOSING)
    }

    /// How long an idle connection is kept, in case a request is on its way.
    pub(crate) fn idle_wait(&self) -> Duration {
        self.closing_window() / 2
    }

    /// Shortens a wait that begins at `start` to half of the time that is left by then.
    pub(crate) fn fit(&self, wait: Duration, start: Instant) -> Duration {
        self.cut_at.map_or(wait, |cut| wait.min(cut.saturating_duration_since(start) / 2))
    }

    pub(super) fn tightest(self, other: Self) -> Self {
        fn least<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
            a.into_iter().chain(b).min()
        }
        Self {
            closes_at: least(self.closes_at, other.closes_at),
            second_round: least(self.second_round, other.second_round),
            closing: least(self.closing, other.closing),
            cut_at: least(self.cut_at, other.cut_at),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stop_or_a_call_for_a_sample_takes_requests_off_the_fast_path() {
        let follows = |step| Status::after(step).follows_traffic();
        assert!([Move::Stop, Move::Cut, Move::Sample].into_iter().all(follows));
        assert!(![Move::Supervise, Move::Gate, Move::Probe, Move::Pause].into_iter().any(follows));
    }
}
