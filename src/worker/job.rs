//! What a handler is given, and what it can answer.

use std::error::Error;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::sync::Mutex;
use crate::{BoxError, Drain, Phase, Wait};

/// What a handler is called with: the job itself, through `Deref`, and the notice to stop.
///
/// ```
/// use tower_drain::{BoxError, worker::{Job, Progress}};
///
/// #[derive(Clone)]
/// struct Export { next_page: u32, pages: u32 }
/// # async fn write_page(_: u32) -> Result<(), BoxError> { Ok(()) }
///
/// async fn export(mut job: Job<Export>) -> Result<Progress, BoxError> {
///     while job.next_page < job.pages {
///         if job.is_cancelling() {
///             return Ok(job.checkpoint());
///         }
///         write_page(job.next_page).await?;
///         job.next_page += 1;
///     }
///     Ok(Progress::done())
/// }
/// ```
///
/// A clone that is made before the job is first read starts from the last [`save`](Self::save). So
/// a try by Tower's `Retry` goes on from where the one before it got to.
#[derive(Clone)]
pub struct Job<T> {
    /// The handler's own copy, which is taken from the saved one when it is first read.
    value: OnceLock<T>,
    shared: Arc<Shared<T>>,
    drain: Drain,
}

/// What the worker and every clone of a job have in common.
pub(super) struct Shared<T> {
    saved: Mutex<T>,
    /// `T::clone`, for the methods that have no `Clone` bound.
    clone: fn(&T) -> T,
    is_lost: AtomicBool,
}

impl<T> Shared<T> {
    pub(super) fn saved(&self) -> T {
        (self.clone)(&self.saved.lock())
    }

    pub(super) fn mark_lost(&self) {
        self.is_lost.store(true, Relaxed);
    }
}

/// How far a handler got. A handler that cannot checkpoint may return `()` for done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "return this from the handler"]
pub struct Progress {
    done: bool,
}

impl Progress {
    /// The job is finished, and will be acknowledged.
    pub const fn done() -> Self {
        Self { done: true }
    }

    /// Whether the job is finished, rather than [checkpointed](Job::checkpoint).
    pub const fn is_done(self) -> bool {
        self.done
    }
}

impl From<()> for Progress {
    fn from((): ()) -> Self {
        Self::done()
    }
}

impl<T: Clone> Job<T> {
    /// A job that watches `drain`. A worker makes these; call it to test a handler alone.
    pub fn new(drain: &Drain, value: T) -> Self {
        let shared = Shared { saved: Mutex::new(value), clone: T::clone, is_lost: false.into() };
        Self { value: OnceLock::new(), shared: Arc::new(shared), drain: drain.clone() }
    }

    /// Records the job's progress, so that it is kept if the handler later fails or is cut. The
    /// record is a copy in memory. The queue sees it at each renewal, and when the job is settled.
    pub fn save(&self) {
        if let Some(value) = self.value.get() {
            *self.shared.saved.lock() = value.clone();
        }
    }

    /// Saves the job, and asks for it to be handed back. That is no failure, and the exit stays clean.
    pub fn checkpoint(self) -> Progress {
        if let Some(value) = self.value.into_inner() {
            *self.shared.saved.lock() = value;
        }
        Progress { done: false }
    }

    pub(super) fn shared(&self) -> Arc<Shared<T>> {
        self.shared.clone()
    }
}

impl<T> Job<T> {
    /// Whether it is time to checkpoint, because the notice has come or the job's lease is lost.
    /// It is cheap enough to ask on every turn of a loop.
    pub fn is_cancelling(&self) -> bool {
        self.drain.state().status().reached(Phase::Cancelling) || self.shared.is_lost.load(Relaxed)
    }

    /// Resolves at the notice. It does not resolve for a lost lease, since the handler's future is
    /// then dropped.
    pub fn cancelling(&self) -> Wait {
        self.drain.reached(Phase::Cancelling)
    }

    /// The time until the job is cut. See [`Drain::time_left`].
    pub fn time_left(&self) -> Option<Duration> {
        self.drain.time_left()
    }

    /// Unwraps the job.
    pub fn into_inner(self) -> T {
        self.value.into_inner().unwrap_or_else(|| self.shared.saved())
    }
}

impl<T> Deref for Job<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.get_or_init(|| self.shared.saved())
    }
}

impl<T> DerefMut for Job<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.get_or_init(|| self.shared.saved());
        self.value.get_mut().expect("the line above has set the value")
    }
}

impl<T: fmt::Debug> fmt::Debug for Job<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Logging a job must not count as reading it.
        match self.value.get() {
            Some(value) => f.debug_tuple("Job").field(value).finish(),
            None => f.debug_tuple("Job").field(&self.shared.saved()).finish(),
        }
    }
}

/// The error by which a handler says that its job will never work. The queue buries the job at once.
///
/// ```
/// use tower_drain::{BoxError, worker::{Bury, Job}};
///
/// async fn charge(job: Job<String>) -> Result<(), BoxError> {
///     let cents: u64 = job.parse().map_err(Bury::new)?;
///     println!("charging {cents}");
///     Ok(())
/// }
/// ```
#[derive(Debug)]
pub struct Bury(BoxError);

impl Bury {
    /// Makes the error from its cause, which is stored with the job.
    pub fn new(cause: impl Into<BoxError>) -> Self {
        Self(cause.into())
    }
}

impl fmt::Display for Bury {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the job cannot succeed")
    }
}

impl Error for Bury {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.0)
    }
}

/// The error by which a handler says "not now". The job goes back with its saved progress, runs
/// again after a pause, and uses no attempt.
///
/// ```
/// use std::time::Duration;
/// use tower_drain::{BoxError, worker::{Job, Postpone}};
///
/// async fn call_a_partner_that_limits_us(_: Job<String>) -> Result<(), BoxError> {
///     Err(Postpone::new(Duration::from_secs(60)).into())
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Postpone {
    pub(super) pause: Duration,
}

impl Postpone {
    /// Asks for the job to run again no sooner than after `pause`.
    pub const fn new(pause: Duration) -> Self {
        Self { pause }
    }
}

impl fmt::Display for Postpone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "postponed for {:?}", self.pause)
    }
}

impl Error for Postpone {}
