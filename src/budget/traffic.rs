//! The delay, which follows the traffic from before the signal and after it.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::MIN_POLL;
use super::parse::Delay;

/// After this long without a request, the load balancer is taken to have stopped sending.
const QUIET: Duration = Duration::from_secs(2);
/// Sparse traffic needs a longer quiet. One random gap in 22,000 is this many times their mean.
const QUIET_GAPS: u32 = 10;
/// One random gap in twenty is this many times their mean, so a shorter quiet is no sign of an end.
const ORDINARY_GAPS: u32 = 3;
/// A delay that follows traffic watches for this long before it concludes that there is none.
const FIRST_LOOK: Duration = Duration::from_millis(500);
/// Requests are counted this often during the delay, so that each look has several samples.
const TICK: Duration = Duration::from_millis(100);
/// This many requests in the last `QUIET` of a delay are more than a poller sends.
const LATE_REQUESTS: usize = 3;

/// Samples are at least this far apart.
const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
const SAMPLES: usize = 8;
/// After this many requests in one period, the rest of them go unseen.
const DENSE: usize = 3;
/// The shortest delay is what a balancer is expected to take. Earlier traffic alone can stretch it
/// by this factor, so it costs nothing where traffic stops before the signal.
const MAX_STRETCH: u32 = 3;

/// How things stood when the delay ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Traffic {
    #[default]
    Stopped,
    /// The last request was recent, but it may have been a poller's, or the balancer's last.
    Sparse,
    StillArriving,
}

/// When some of the last requests before the signal came.
#[derive(Clone, Default)]
pub(crate) struct Samples {
    times: VecDeque<Instant>,
    /// The requests since the last sample.
    passed_over: usize,
}

impl Samples {
    /// Returns whether traffic is so dense that the sampler should [`rest`].
    pub(crate) fn add(&mut self, at: Instant) -> bool {
        if self.times.front().is_some_and(|&last| at - last < SAMPLE_PERIOD) {
            self.passed_over += 1;
        } else {
            self.times.truncate(SAMPLES - 1);
            self.times.push_front(at);
            self.passed_over = 0;
        }
        self.passed_over >= DENSE
    }

    /// The usual wait for a request, once one was asked for. It is zero if there is no telling.
    /// It is the median, so that one pause in dense traffic does not count.
    fn gap(&self) -> Duration {
        let pairs = self.times.iter().zip(self.times.iter().skip(1));
        let mut gaps: Vec<Duration> = pairs.map(|(&later, &earlier)| later - earlier).collect();
        gaps.sort_unstable();
        let median = gaps.get(gaps.len().saturating_sub(1) / 2).copied().unwrap_or_default();
        median.saturating_sub(SAMPLE_PERIOD)
    }

    fn silence(&self, now: Instant) -> Duration {
        self.times.front().map_or(Duration::ZERO, |&last| now.saturating_duration_since(last))
    }
}

/// Waits for one period. It uses a thread, because a pending timer has tokio read the clock at each
/// turn of its loop, which costs a small request 2%.
pub(crate) async fn rest() {
    let (rested, resting) = tokio::sync::oneshot::channel::<()>();
    let _ = std::thread::Builder::new().name("drain-sampler".to_owned()).spawn(move || {
        std::thread::sleep(SAMPLE_PERIOD);
        drop(rested);
    });
    let _ = resting.await;
}

/// The requests since the signal.
#[derive(Clone, Copy, Default)]
pub(crate) struct Arrived {
    pub(crate) all: usize,
    /// Those on the ports that close first. The others may come from the process's own work.
    pub(crate) first: usize,
}

/// Waits out a `delay` that began at `start`.
pub(crate) async fn wait_out(
    start: Instant,
    delay: Delay,
    earlier: Samples,
    arrived: impl Fn() -> Arrived,
) -> Traffic {
    let (earliest, latest) = (start + delay.min, start + delay.max);
    let stretched = start + delay.min * MAX_STRETCH;
    let earlier_quiet = earlier.gap().saturating_mul(QUIET_GAPS);
    let stretch = |quiet: Duration, now| quiet.min(stretched.saturating_duration_since(now));
    // Even a short delay has to tell its beginning from its end.
    let tick = (delay.max / 8).clamp(MIN_POLL, TICK);
    let (mut seen, mut last_arrival) = (Arrived::default(), None);
    // The times of the last few requests on the first ports, the newest first.
    let mut late = VecDeque::new();
    let mut mean_gap = Duration::ZERO;
    let mut now = Instant::now();
    let mut quiet_needed =
        FIRST_LOOK.max(stretch(earlier_quiet.saturating_sub(earlier.silence(now)), now));
    while now < latest {
        if now >= earliest && quiet_needed.is_zero() {
            return Traffic::Stopped;
        }
        let due = (now + tick).min(if now < earliest { earliest } else { latest });
        sleep_until(due).await;
        // Only the planned length of a tick counts as quiet, however long it really took.
        quiet_needed = quiet_needed.saturating_sub(due - now);
        now = Instant::now();
        if now > due + TICK {
            // The process was not running, so requests may be waiting in its sockets.
            quiet_needed = quiet_needed.max(FIRST_LOOK);
        }
        let count = arrived();
        (seen.first..count.first).take(LATE_REQUESTS).for_each(|_| late.push_front(now));
        late.truncate(LATE_REQUESTS);
        if count.all > std::mem::replace(&mut seen, count).all {
            last_arrival = Some(now);
            mean_gap = (now - start) / u32::try_from(count.all).unwrap_or(u32::MAX);
            quiet_needed = QUIET.max(mean_gap * QUIET_GAPS).max(stretch(earlier_quiet, now));
        }
    }
    let Some(last) = last_arrival else { return Traffic::Stopped };
    // A request early in a short delay says nothing about its end, and one alone has no gaps.
    let gap = match seen.all {
        1 if last < earliest => Duration::ZERO,
        1 => earlier.gap(),
        _ => mean_gap,
    };
    let is_recent = |at| now - at < QUIET.min(delay.max / 4).max(gap.saturating_mul(ORDINARY_GAPS));
    let is_late = |at| now - at + TICK < QUIET;
    if !is_recent(last) {
        Traffic::Stopped
    } else if late.len() == LATE_REQUESTS && is_recent(late[0]) && late.into_iter().all(is_late) {
        Traffic::StillArriving
    } else {
        Traffic::Sparse
    }
}
