//! The wait for the load balancer to stop sending requests.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::delay::Delay;
use super::times::{FIRST_LOOK, QUIET, TRAFFIC_TICK};

/// How things stood when the delay ended.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Traffic {
    Stopped,
    StillArriving,
}

/// Waits out a `delay` that began at `start`. `arrived` counts the requests since then.
pub(crate) async fn wait_out(start: Instant, delay: Delay, arrived: impl Fn() -> usize) -> Traffic {
    let (earliest, latest) = (start + delay.min, start + delay.max);
    let (mut seen, mut last_arrival, mut quiet_needed) = (0, None, FIRST_LOOK);
    let mut now = Instant::now();
    while now < latest {
        if now >= earliest && quiet_needed.is_zero() {
            return Traffic::Stopped;
        }
        let due = (now + TRAFFIC_TICK).min(if now < earliest { earliest } else { latest });
        sleep_until(due).await;
        // Only the planned length of a tick counts as quiet, however long it really took.
        quiet_needed = quiet_needed.saturating_sub(due - now);
        now = Instant::now();
        if now > due + TRAFFIC_TICK {
            // The process was not running, so requests may be waiting in its sockets.
            quiet_needed = quiet_needed.max(FIRST_LOOK);
        }
        let count = arrived();
        if count != seen {
            (seen, last_arrival, quiet_needed) = (count, Some(now), QUIET);
        }
    }
    // A request early in a short delay says nothing about its end.
    let recent: Duration = QUIET.min(delay.max / 4);
    match last_arrival {
        Some(at) if now - at < recent => Traffic::StillArriving,
        _ => Traffic::Stopped,
    }
}
