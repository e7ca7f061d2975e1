use std::fmt;
use std::time::Duration;

use super::handle::Drain;
use super::reasons::{NotReady, Reason, Unready};
use super::state::State;
use super::status::Move;
use super::text::printable;
use super::waiters::Key;
use crate::sync::Arc;

const MAX_REASON: usize = 200;

/// Keeps readiness failing until it is dropped. Returned by [`Drain::hold_readiness`].
#[must_use = "readiness is held back only until this is dropped"]
pub struct ReadinessHold {
    state: Arc<State>,
    key: Key,
}

impl Drain {
    /// Fails readiness, here and in every descendant, until the hold is dropped. Use it for a
    /// warm-up or a lost dependency. Requests are still admitted.
    ///
    /// ```
    /// let drain = tower_drain::Drain::new();
    /// let hold = drain.hold_readiness("warming the cache");
    /// assert_eq!(drain.readiness().unwrap_err().to_string(), "warming the cache");
    /// drop(hold);
    /// assert!(drain.readiness().is_ok());
    /// ```
    pub fn hold_readiness(&self, reason: impl fmt::Display) -> ReadinessHold {
        ReadinessHold::new(self.state(), &reason, Unready::Held)
    }

    /// Whether this instance should be sent traffic.
    ///
    /// # Errors
    ///
    /// While readiness is [held back](Self::hold_readiness), and for good once a stop has begun.
    pub fn readiness(&self) -> Result<(), NotReady> {
        self.state().make(Move::Probe);
        self.state().readiness()
    }
}

impl ReadinessHold {
    pub(crate) fn new(state: &Arc<State>, reason: &dyn fmt::Display, kind: Unready) -> Self {
        let text = printable(&reason.to_string(), MAX_REASON);
        Self { key: state.add_reason(Reason { kind, text }), state: state.clone() }
    }
}

impl Drop for ReadinessHold {
    fn drop(&mut self) {
        self.state.remove_reason(&mut self.key);
    }
}

opaque_debug!(ReadinessHold);

/// A count that falls to zero while serving raises no event, because that would cost every request.
const IDLE_CHECK: Duration = Duration::from_millis(10);

/// Keeps a drain out of rotation until it is dropped. Returned by [`Drain::maintenance`].
#[cfg(feature = "rt")]
#[must_use = "maintenance ends when this is dropped"]
pub struct Maintenance {
    drain: Drain,
    _hold: ReadinessHold,
}

#[cfg(feature = "rt")]
impl Drain {
    /// Takes this drain and its descendants out of rotation, without stopping them.
    ///
    /// Readiness fails, kept-alive clients are told to reconnect, endless streams are
    /// [dismissed](Self::dismissed), and workers stop fetching. Requests that still come are served.
    ///
    /// A stop does not wait for maintenance to end. [Spawn](Self::spawn) what must not be
    /// interrupted, so that it counts as work.
    ///
    /// ```
    /// # async fn compact_the_database() {}
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_drain::BoxError> {
    /// # let drain = tower_drain::Drain::new();
    /// let maintenance = drain.maintenance("compacting");
    /// maintenance.idle().await;
    /// drain.spawn("compaction", async move {
    ///     compact_the_database().await;
    ///     drop(maintenance);
    /// })?;
    /// # Ok(()) }
    /// ```
    pub fn maintenance(&self, reason: impl fmt::Display) -> Maintenance {
        let hold = ReadinessHold::new(self.state(), &reason, Unready::Maintenance);
        Maintenance { drain: self.clone(), _hold: hold }
    }
}

#[cfg(feature = "rt")]
impl Maintenance {
    /// Resolves when no work is in flight, apart from the tasks that a `Shutdown` runs.
    ///
    /// A request that the drain counts would wait here for itself, so call this from an admin port.
    /// The load balancer may send more requests until it has noticed.
    pub fn idle(&self) -> impl Future<Output = ()> + Send + use<> {
        let drain = self.drain.clone();
        async move {
            while !drain.state().is_idle() {
                tokio::time::sleep(IDLE_CHECK).await;
            }
        }
    }
}

#[cfg(feature = "rt")]
opaque_debug!(Maintenance);
