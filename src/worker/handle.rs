//! The worker as a user builds it.

use std::future::{Ready, ready};
use std::sync::Arc;
use std::time::Duration;

use futures_util::Stream;
use futures_util::future::BoxFuture;
use tower_service::Service;

use super::feed::Feed;
use super::job::{Job, Progress};
use super::memory::{Channel, InMemory};
use super::source::Source;
use crate::sync::Mutex;
use crate::{BoxError, Drain, Phase};

/// Fetches jobs from a [`Source`], runs them through a handler, and settles them. Await it to run it.
///
/// - At the signal it stops fetching, and hands back the jobs that it has not started.
/// - Running jobs finish, or [checkpoint](Job::checkpoint) at the notice, half-way to the cut.
/// - At the cut the rest are dropped and handed back, all at once.
///
/// It fetches no more jobs than it has room for, and one at a time while the handler's `poll_ready`
/// makes it wait. While new jobs keep failing, it also pauses between them.
///
/// It ends when every job is settled, and the drain is not drained before that. It fails if the
/// handler's `poll_ready` does, or if its [queue is gone](super::QueueGone). Dropping it drops its
/// jobs unsettled, so do not race it against the stop or give it to [`Drain::spawn`].
///
/// ```
/// use tower::{BoxError, service_fn};
/// use tower_drain::{Budget, Shutdown, worker::{Job, Worker}};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), BoxError> {
/// let shutdown = Shutdown::new(Budget::new())?;
/// let (mail, outbox) = tokio::sync::mpsc::channel(100);
/// let send = service_fn(|_: Job<String>| async { Ok::<_, BoxError>(()) });
/// shutdown.worker("mail", Worker::from_channel(&shutdown.drain(), outbox, send).concurrency(8));
///
/// mail.send("welcome".to_owned()).await?;
/// shutdown.stop("the example is over");
/// assert_eq!(shutdown.run().await.finished(), 1);
/// # Ok(()) }
/// ```
#[must_use = "a worker does nothing until it is awaited, and holds the drain up until it is dropped"]
pub struct Worker {
    start: Box<dyn FnOnce(Settings) -> BoxFuture<'static, Result<(), BoxError>> + Send>,
    settings: Settings,
    contact: Contact,
}

impl Worker {
    /// A worker that runs one job at a time.
    pub fn new<Q, H>(drain: &Drain, source: Q, handler: H) -> Self
    where
        Q: Source,
        H: Service<
                Job<Q::Job>,
                Response: Into<Progress>,
                Error: Into<BoxError>,
                Future: Send + 'static,
            > + Send
            + 'static,
    {
        // The hold is taken now, so that a stop before the first poll waits for a channel's backlog.
        let (drain, hold) = (drain.clone(), drain.state().hold());
        let contact = Contact::default();
        let for_feed = contact.clone();
        let start = move |settings| -> BoxFuture<'static, _> {
            Box::pin(async move {
                let _hold = hold;
                Feed::new(drain, source, settings, for_feed).run(handler).await
            })
        };
        Self { start: Box::new(start), settings: Settings::default(), contact }
    }

    /// A worker for the items of a stream. It stops polling the stream at the signal, and ends if
    /// the stream does.
    ///
    /// What the stream has buffered is dropped with it. That makes the exit unclean if its
    /// `size_hint` shows it, so use [`from_channel`](Self::from_channel) for a channel. A stream
    /// cannot take a job back, so a job that fails during a stop, checkpoints or is cut makes the
    /// exit unclean too. If the items can be acknowledged, implement [`Source`].
    pub fn from_stream<T, H>(
        drain: &Drain,
        stream: impl Stream<Item = T> + Send + 'static,
        handler: H,
    ) -> Self
    where
        T: Clone + Send + Sync + 'static,
        H: Service<Job<T>, Response: Into<Progress>, Error: Into<BoxError>, Future: Send + 'static>
            + Send
            + 'static,
    {
        Self::new(drain, InMemory::stream(stream), handler).with_origin(Origin::Stream)
    }

    /// A worker for a channel. What is in a channel dies with the process, so this worker does not
    /// stop at the signal: it closes the channel when draining starts, and runs what is left.
    ///
    /// Put it in a later [stage](crate::Shutdown::stage) than the senders, so that they never find
    /// it closed. Jobs that there is no time for make the exit unclean.
    pub fn from_channel<T, H>(drain: &Drain, channel: impl Channel<T>, handler: H) -> Self
    where
        T: Clone + Send + Sync + 'static,
        H: Service<Job<T>, Response: Into<Progress>, Error: Into<BoxError>, Future: Send + 'static>
            + Send
            + 'static,
    {
        Self::new(drain, InMemory::channel(drain, channel), handler).with_origin(Origin::Channel)
    }

    fn with_origin(mut self, origin: Origin) -> Self {
        self.settings.origin = origin;
        self
    }

    /// How many jobs may run at once. Zero is taken as one.
    pub fn concurrency(mut self, jobs: usize) -> Self {
        self.settings.concurrency = jobs.clamp(1, MAX_CONCURRENCY);
        self
    }

    /// The least time from the start of an empty fetch to the next. The default is 250 ms.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.settings.poll_interval = interval;
        self
    }

    /// A readiness check that fails while the worker's fetches or renewals do.
    ///
    /// ```
    /// # fn add(shutdown: tower_drain::Shutdown, worker: tower_drain::worker::Worker) {
    /// shutdown.check("queue", worker.health()).worker("jobs", worker);
    /// # }
    /// ```
    pub fn health(&self) -> impl Fn() -> Ready<Result<(), BoxError>> + Send + use<> {
        let Contact(trouble) = self.contact.clone();
        move || ready(trouble.lock().clone().map_or(Ok(()), |error| Err(error.into())))
    }
}

impl IntoFuture for Worker {
    type Output = Result<(), BoxError>;
    type IntoFuture = std::pin::Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        (self.start)(self.settings)
    }
}

opaque_debug!(Worker, settings);

/// Why the worker's last call to its queue failed, if it did.
#[derive(Clone, Default)]
pub(super) struct Contact(Arc<Mutex<Option<String>>>);

impl Contact {
    pub(super) fn made(&self) {
        *self.0.lock() = None;
    }

    pub(super) fn lost(&self, error: String) {
        *self.0.lock() = Some(error);
    }
}

/// A semaphore can give this many permits at once, on any platform.
const MAX_CONCURRENCY: usize = 1 << 28;
/// An idle worker asks its queue four times a second, which is cheap and still feels prompt.
const DEFAULT_POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) concurrency: usize,
    pub(super) poll_interval: Duration,
    pub(super) origin: Origin,
}

/// Where a worker's jobs come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Queue,
    Stream,
    /// A channel's jobs die with the process, so the worker runs them for as long as it can.
    Channel,
}

impl Settings {
    /// The phase in which the worker stops fetching.
    pub(super) fn stops_at(self) -> Phase {
        if self.origin == Origin::Channel { Phase::Cancelling } else { Phase::LameDuck }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self { concurrency: 1, poll_interval: DEFAULT_POLL_INTERVAL, origin: Origin::Queue }
    }
}
