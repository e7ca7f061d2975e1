//! The time that a stop has: what the user set, what the platform gives, and the deadlines.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use crate::drain::{Schedule, printable};

pub(crate) mod parse;
pub(crate) mod plan;
pub(crate) mod platform;
pub(crate) mod settings;
pub(crate) mod timeline;
pub(crate) mod traffic;

/// Longer times are mistakes, and would come near overflowing an `Instant`.
pub(crate) const LONGEST: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// This is the commonest grace among platforms. The other defaults are shares of it.
pub(crate) const DEFAULT_GRACE: Duration = Duration::from_secs(30);
/// The checkpoint, the clean-up and the margin each get this much, because a busy machine can
/// leave a process waiting for most of it.
pub(crate) const MIN_SHARE: Duration = Duration::from_millis(250);
/// Nothing can be done in less, so a shorter grace is planned as if it were this long.
pub(crate) const MIN_GRACE: Duration = MIN_SHARE.saturating_mul(2);
/// A shorter grace has no room for both the closing window and the end of the stop.
pub(crate) const PROPER_GRACE: Duration =
    Schedule::DEFAULT_CLOSING.saturating_add(MIN_SHARE.saturating_mul(4));

/// Tasks that may be work get this long at most, unless some of them end. Idle connections look
/// the same, so without a bound they would use all of a long grace.
pub(crate) const LONG_WAIT: Duration = Duration::from_secs(25);

/// A task that was aborted is dropped within this time, unless its thread is blocked.
pub(crate) const ABORT_WAIT: Duration = fraction(MIN_SHARE, 4);
/// Hooks end this long before the watchdog fires, to leave time for the verdict.
pub(crate) const VERDICT_TIME: Duration = fraction(MIN_SHARE, 5);
/// After a second Ctrl-C the hooks get at least this long, because no SIGKILL is coming.
pub(crate) const HURRIED_CLEANUP: Duration = Duration::from_secs(1);

/// A progress line at this rate shows that a stop is alive, and does not flood the log.
pub(crate) const PROGRESS_PERIOD: Duration = Duration::from_secs(3);
/// Metrics are rarely scraped more often than this.
pub(crate) const METRICS_PERIOD: Duration = Duration::from_secs(1);
/// A test's paused clock stands still for up to this long while a blocking hook runs.
pub(crate) const PAUSED_CLOCK_WAIT: Duration = Duration::from_secs(1);
/// A condition that raises no event is tested at most this often, so that the loop cannot spin.
pub(crate) const MIN_POLL: Duration = Duration::from_millis(10);
/// A readiness check's default period and timeout. Together they are less than the time that
/// load balancers take to act on a failing probe.
pub(crate) const CHECK_TIME: Duration = Duration::from_secs(2);

const fn fraction(whole: Duration, parts: u32) -> Duration {
    whole.checked_div(parts).unwrap()
}

/// A [`Shutdown`](crate::Shutdown) or a server could not be set up. The message names the setting,
/// address or file, and the cause.
#[derive(Clone, PartialEq, Eq)]
pub struct SetupError(String);

impl SetupError {
    pub(crate) fn setting(name: &str, value: &str, problem: impl fmt::Display) -> Self {
        Self(format!("{}=\"{}\": {problem}", printable(name, 40), printable(value, 80)))
    }

    pub(crate) fn system(action: impl fmt::Display, cause: impl fmt::Display) -> Self {
        let action = printable(&action.to_string(), 300);
        Self(format!("cannot {action}: {}", printable(&cause.to_string(), 400)))
    }
}

impl fmt::Display for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The same as `Display`, because this is what `main` prints when it returns the error.
impl fmt::Debug for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for SetupError {}
