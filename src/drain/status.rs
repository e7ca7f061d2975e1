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

impl Status {
    /// The process is stopping, though a later stage may still be in `Serving`.
    pub(crate) const STOPPING: Self = Self(1);
    const LAME_DUCK: Self = Self(0b11);
    const CLOSING: Self = Self(0b111);
    const DRAINING: Self = Self(0b1111);
    const CANCELLING: Self = Self(0b1_1111);
    /// Work still in flight is to be dropped.
    pub(crate) const CUT: Self = Self(0b11_1111);
    /// Exempt work that is still waiting is to be dropped.
    pub(crate) const EVICTING: Self = Self(1 << 6);
    /// A successor serves in this process's place, so the stop does not fail readiness.
    pub(crate) const REPLACED: Self = Self(1 << 7);
    /// No guard exists, and none can be taken.
    pub(super) const EMPTY: Self = Self(1 << 8);
    /// A `Shutdown` or a parent may cut this drain, so waiting work has to register its waker.
    pub(crate) const SUPERVISED: Self = Self(1 << 9);
    /// A gate counts the requests of its connections, here or in a descendant.
    pub(super) const GATED: Self = Self(1 << 10);
    /// The log has been told of work that no gate counts.
    pub(crate) const WARNED: Self = Self(1 << 12);
    /// Streams with no mark are to be ended now, because the cut is about to come or a person waits.
    pub(crate) const LAST_CALL: Self = Self(1 << 13);
    /// Something outside the crate has asked for this drain's readiness, as a load balancer does.
    pub(crate) const PROBED: Self = Self(1 << 14);
    /// This drain or an ancestor is in maintenance. Only this bit and the next are ever cleared.
    pub(super) const PAUSED: Self = Self(1 << 11);
    /// The next request is to tell of itself, so that a stop knows how sparse the traffic was.
    pub(super) const SAMPLING: Self = Self(1 << 15);

    #[inline]
    pub(super) const fn of(phase: Phase) -> Self {
        match phase {
            Phase::Serving => Self(0),
            Phase::LameDuck => Self::LAME_DUCK,
            Phase::Closing => Self::CLOSING,
            Phase::Draining => Self::DRAINING,
            Phase::Cancelling => Self::CANCELLING,
            Phase::Drained => Self(Self::DRAINING.0 | Self::EMPTY.0),
        }
    }

    #[inline]
    pub(crate) fn has(self, bits: Self) -> bool {
        self.0 & bits.0 == bits.0
    }

    #[inline]
    pub(crate) fn reached(self, phase: Phase) -> bool {
        self.has(Self::of(phase))
            || (phase == Phase::Cancelling && self.has(Self::of(Phase::Drained)))
    }

    #[inline]
    pub(crate) fn is_stopping(self) -> bool {
        self.has(Self::STOPPING)
    }

    #[inline]
    pub(crate) fn is_paused(self) -> bool {
        self.has(Self::PAUSED)
    }

    /// Whether the drain is neither stopping nor in maintenance.
    #[inline]
    pub(crate) fn is_in_service(self) -> bool {
        self.0 & (Self::STOPPING.0 | Self::PAUSED.0) == 0
    }

    /// Whether a request that arrives now has to be recorded. It takes the slow path to do that.
    #[inline]
    pub(crate) fn follows_traffic(self) -> bool {
        self.0 & (Self::STOPPING.0 | Self::SAMPLING.0) != 0
    }

    #[inline]
    pub(crate) fn is_cut(self) -> bool {
        // The highest bit of `CUT` is never set without the others.
        self.0 & Self::CUT.0 & !Self::CANCELLING.0 != 0
    }

    /// Whether the deadline is near. Unlike `Cancelling`, the end of the work does not bring this.
    pub(crate) fn has_notice_of_cut(self) -> bool {
        self.has(Self::CANCELLING)
    }

    pub(crate) fn has_last_call(self) -> bool {
        self.has(Self::LAST_CALL) || self.is_cut()
    }

    pub(crate) fn is_gated(self) -> bool {
        self.has(Self::GATED)
    }

    /// Whether a cut may come without anything else waking the work first.
    #[inline]
    pub(super) fn may_be_cut(self) -> bool {
        self.0 & (Self::STOPPING.0 | Self::SUPERVISED.0) != 0
    }

    /// The bits that a parent passes on to its children.
    pub(super) fn inherited(self) -> Self {
        Self(self.0 & (Self::CUT.0 | Self::EVICTING.0 | Self::REPLACED.0 | Self::LAST_CALL.0))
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
/// the traffic writes to it, twice a second at most.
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

    /// Clears bits, and returns whether they were set.
    pub(super) fn clear(&self, bits: Status) -> bool {
        Status(self.0.fetch_and(!bits.0, AcqRel)).has(bits)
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

    pub(super) fn time_left(&self) -> Option<Duration> {
        Some(self.cut_at?.saturating_duration_since(Instant::now()))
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
            closing: least(self.closing, other.closing),
            cut_at: least(self.cut_at, other.cut_at),
        }
    }
}
