use std::time::Duration;
#[cfg(not(feature = "rt"))]
pub(super) use std::time::Instant;

#[cfg(feature = "rt")]
pub(super) use tokio::time::Instant;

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
