use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::time::{Instant, Sleep, sleep_until};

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
