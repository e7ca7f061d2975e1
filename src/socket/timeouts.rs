//! Every bound on a wait for a peer, and the timer for them. None stands in for evidence that could
//! be had.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::drain::Schedule;

/// The wait for a client that has to act: to finish a handshake or a head, to hear a GOAWAY, or to
/// read on. It is a round trip, which the closing window allows for, and half as much again.
pub(crate) fn peer_wait(schedule: &Schedule) -> Duration {
    schedule.closing_window() + schedule.idle_wait()
}

/// After the cut, responses that say so get this long to reach the socket.
pub(crate) const LAST_WRITE: Duration = Duration::from_millis(25);

/// The kernel has no event for the end of unsent output, or for a free descriptor, so it is asked
/// this often.
pub(crate) const KERNEL_CHECK: Duration = Duration::from_millis(50);

/// Once counted work has ended, exempt requests get at least this long to end by themselves.
pub(crate) const EXEMPT_WAIT: Duration = Schedule::DEFAULT_CLOSING;

/// The kernel is asked this often about output that has not moved for a while.
pub(crate) const STALLED_CHECK: Duration = Duration::from_secs(1);

/// Input is discarded until it pauses for `quiet`, or for `limit` in all. No one pair suits both a
/// slow reader and a client that is only idle.
#[derive(Clone, Copy)]
pub(crate) struct LingerTimeouts {
    pub(crate) quiet: Duration,
    pub(crate) limit: Duration,
}

impl LingerTimeouts {
    pub(crate) const NONE: Self = Self { quiet: Duration::ZERO, limit: Duration::ZERO };
    /// A request that crossed the FIN arrives within a round trip.
    pub(crate) const AFTER_IDLING: Self =
        Self { quiet: Schedule::DEFAULT_CLOSING, limit: Schedule::DEFAULT_CLOSING };
    /// The client may be uploading, and not read the response until it is done.
    pub(crate) const AFTER_RESPONSE: Self =
        Self { limit: Duration::from_secs(4), ..Self::AFTER_IDLING };
    /// An HTTP/2 client sends window updates while it works through megabytes in its own buffers.
    pub(crate) const AFTER_BULK: Self =
        Self { quiet: Duration::from_secs(2), limit: Duration::from_secs(30) };
}

/// A silent client gets its first keep-alive probe after this long.
pub(crate) const KEEPALIVE: Duration = Duration::from_secs(60);

/// In maintenance, HTTP/2 clients are moved off over this long, as they are over a stop's delay.
pub(crate) const MAINTENANCE_DELAY: Duration = Duration::from_secs(2);

/// The default time for a head, which is hyper's own.
pub(crate) const HEAD_TIMEOUT: Duration = Duration::from_secs(30);

/// The default time for a handshake. It allows for a few lost packets.
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// One timer for all of a connection's deadlines. It is allocated when it is first needed.
#[derive(Default)]
pub(crate) struct Alarm {
    next: Option<Instant>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Alarm {
    /// Has the next [`arm`](Self::arm) wake the task no later than `deadline`.
    pub(crate) fn ring_by(&mut self, deadline: Instant) {
        self.next = Some(self.next.map_or(deadline, |next| next.min(deadline)));
    }

    /// Ready once `deadline` has come. Until then it is a deadline to [`ring_by`](Self::ring_by).
    pub(crate) fn wait_until(&mut self, deadline: Instant) -> Poll<()> {
        if Instant::now() >= deadline {
            return Poll::Ready(());
        }
        self.ring_by(deadline);
        Poll::Pending
    }

    /// Sets the timer to the earliest deadline since the last call, or frees it if there was none.
    pub(crate) fn arm(&mut self, cx: &mut Context<'_>) {
        let Some(deadline) = self.next.take() else {
            self.timer = None;
            return;
        };
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if timer.deadline() != deadline {
            timer.as_mut().reset(deadline);
        }
        if timer.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }
}
