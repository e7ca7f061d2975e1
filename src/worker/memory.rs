//! Sources whose jobs live only in this process.

use std::error::Error;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::{FutureExt, Stream, StreamExt};
use tokio::sync::{Mutex, mpsc};

use super::source::Source;
use crate::{BoxError, Drain, Phase};

/// An error that the worker must not retry.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Permanent {
    Exhausted,
    CannotHandBack,
    /// A stream says that it holds at least this many jobs.
    Unread(usize),
}

impl fmt::Display for Permanent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exhausted => f.write_str("the source has ended"),
            Self::CannotHandBack => f.write_str("a stream or channel cannot take a job back"),
            Self::Unread(jobs) => write!(f, "the stream was dropped with {jobs} jobs in it"),
        }
    }
}

impl Error for Permanent {}

/// The receiver of a tokio `mpsc` channel, bounded or unbounded. This trait is sealed.
pub trait Channel<T>: Sealed<T> + Send + 'static {}

/// No other crate can implement this, because its module is private.
pub trait Sealed<T> {
    fn poll_job(&mut self, cx: &mut Context<'_>, closing: bool) -> Poll<Option<T>>;
}

macro_rules! channel {
    ($receiver:ident) => {
        impl<T: Send + 'static> Channel<T> for mpsc::$receiver<T> {}

        impl<T> Sealed<T> for mpsc::$receiver<T> {
            fn poll_job(&mut self, cx: &mut Context<'_>, closing: bool) -> Poll<Option<T>> {
                if closing {
                    self.close();
                }
                self.poll_recv(cx)
            }
        }
    };
}

channel!(Receiver);
channel!(UnboundedReceiver);

pub(super) struct InMemory<T> {
    jobs: Mutex<Pin<Box<dyn Stream<Item = T> + Send>>>,
    /// A channel's backlog is finite, so it can be read to its end. A stream may have none.
    has_backlog: bool,
}

impl<T: Send + 'static> InMemory<T> {
    pub(super) fn stream(stream: impl Stream<Item = T> + Send + 'static) -> Self {
        Self { jobs: Mutex::new(Box::pin(stream.fuse())), has_backlog: false }
    }

    /// The channel closes when draining starts, and ends once it is empty.
    pub(super) fn channel(drain: &Drain, mut channel: impl Channel<T>) -> Self {
        let mut draining = drain.reached(Phase::Draining);
        let jobs = futures_util::stream::poll_fn(move |cx| {
            let closing = Pin::new(&mut draining).poll(cx).is_ready();
            channel.poll_job(cx, closing)
        });
        Self { has_backlog: true, ..Self::stream(jobs) }
    }
}

impl<T: Clone + Send + Sync + 'static> Source for InMemory<T> {
    type Job = T;
    type Error = Permanent;

    async fn fetch(&self, _: usize) -> Result<Vec<T>, Permanent> {
        self.jobs.lock().await.next().await.map(|job| vec![job]).ok_or(Permanent::Exhausted)
    }

    async fn ack(&self, _: &T) -> Result<(), Permanent> {
        Ok(())
    }

    async fn fail(&self, _: &T, _: &BoxError) -> Result<(), Permanent> {
        Ok(())
    }

    async fn hand_back(&self, _: &T) -> Result<(), Permanent> {
        Err(Permanent::CannotHandBack)
    }

    fn name(&self, _: &T) -> String {
        format!("in-memory {}", std::any::type_name::<T>())
    }

    fn is_fetch_cancel_safe(&self) -> bool {
        true
    }

    /// Returns what a channel still holds, and counts what a stream does, so that none of it is
    /// dropped unreported.
    async fn stop_fetching(&self) -> Result<Vec<T>, Permanent> {
        let mut jobs = self.jobs.lock().await;
        if !self.has_backlog {
            return match jobs.size_hint() {
                // The greatest hint is that of a stream that makes up its items without end.
                (0 | usize::MAX, _) => Ok(Vec::new()),
                (unread, _) => Err(Permanent::Unread(unread)),
            };
        }
        let next = || tokio::task::unconstrained(jobs.next()).now_or_never().flatten();
        Ok(std::iter::from_fn(next).collect())
    }
}
