//! The servers, workers and tasks that have not ended yet.

use std::collections::BTreeMap;
use std::collections::btree_map::Range;
use std::convert::Infallible;
use std::error::Error;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::AbortHandle;

use super::inner::Inner;
use crate::BoxError;
use crate::drain::{Drain, Link, LinkKind, Own, Tracked, WorkKind, describe_error, describe_panic};
use crate::report::{Cause, HookOutcome};
use crate::sync::Mutex;

/// A task for a `Shutdown` to run. A plain future converts into one, so this type is needed only
/// for its options.
///
/// ```
/// # use tower_drain::{Budget, Shutdown, shutdown::Task};
/// # let shutdown = Shutdown::new(Budget::new())?;
/// # async fn refresh_cache() -> ! { loop { std::future::pending::<()>().await } }
/// shutdown.background("cache refresh", Task::new(refresh_cache()).optional());
/// # Ok::<(), tower_drain::BoxError>(())
/// ```
#[must_use = "a task does nothing until it is given to a `Shutdown`"]
pub struct Task {
    pub(crate) future: BoxFuture<'static, HookOutcome>,
    pub(crate) vital: bool,
    /// Its type has a value for success.
    pub(crate) can_end: bool,
    pub(crate) stage: Option<Drain>,
}

impl Task {
    /// Creates a task. If it fails or panics, the stop begins.
    pub fn new(future: impl Future<Output: Outcome> + Send + 'static) -> Self {
        let can_end = can_end(&future);
        Self { future: Box::pin(catch_outcome(future)), vital: true, can_end, stage: None }
    }

    /// Creates a task from a future whose error is a `Box<dyn Error>`, which [`new`](Self::new)
    /// cannot take because it is not `Send`. In an `async` block, `?` then needs no annotation.
    ///
    /// ```
    /// # use tower_drain::{Budget, Shutdown, shutdown::Task};
    /// # let shutdown = Shutdown::new(Budget::new())?;
    /// shutdown.task("import", Task::fallible(async {
    ///     let rows: u32 = tokio::fs::read_to_string("rows").await?.parse()?;
    ///     println!("{rows} rows");
    ///     Ok(())
    /// }));
    /// # Ok::<(), tower_drain::BoxError>(())
    /// ```
    pub fn fallible(
        future: impl Future<Output = Result<(), Box<dyn Error>>> + Send + 'static,
    ) -> Self {
        Self::new(async { future.await.map_err(|error| describe_error(&*error)) })
    }

    /// Lets the process serve on if the task fails or panics. The failure is logged at once, and
    /// still makes the eventual exit unclean.
    pub fn optional(self) -> Self {
        Self { vital: false, ..self }
    }

    /// Has a later [stage](crate::Shutdown::stage) wait for this task, in place of the first. Only
    /// [awaited tasks](crate::Shutdown::task) are waited for.
    pub fn stage(self, stage: &Drain) -> Self {
        Self { stage: Some(stage.clone()), ..self }
    }
}

impl<F: Future<Output: Outcome> + Send + 'static> From<F> for Task {
    fn from(future: F) -> Self {
        Self::new(future)
    }
}

opaque_debug!(Task, vital);

/// What a hook, a server or a task may return: `()`, or a `Result` of an `Outcome`. It may also
/// loop for ever.
///
/// The error can be anything that converts into a [`BoxError`]: an error type, `anyhow::Error` or
/// a string. For a `Box<dyn Error>` that is not `Send`, use
/// [`Task::fallible`](crate::shutdown::Task::fallible).
///
/// Results nest, so the `JoinHandle` of a server on another runtime is a server too. This trait is
/// sealed.
#[diagnostic::on_unimplemented(
    note = "return `()`, or `Result<(), E>` where `E: Into<BoxError>`",
    note = "for `Box<dyn Error>`, wrap the future in `Task::fallible`"
)]
pub trait Outcome: Sealed {}

/// Users cannot name this trait, because its module is private.
pub trait Sealed {
    const CAN_SUCCEED: bool;

    fn into_result(self) -> Result<(), BoxError>;
}

impl Outcome for () {}
impl Sealed for () {
    const CAN_SUCCEED: bool = true;

    fn into_result(self) -> Result<(), BoxError> {
        Ok(())
    }
}

impl Outcome for Infallible {}
impl Sealed for Infallible {
    const CAN_SUCCEED: bool = false;

    fn into_result(self) -> Result<(), BoxError> {
        match self {}
    }
}

/// Names `!`, which stable Rust allows only as a return type. An `async` block that loops for ever
/// has it as its output.
type Never = <fn() -> ! as Returns>::Output;

/// Users cannot name this trait either.
pub trait Returns {
    type Output;
}

impl<T> Returns for fn() -> T {
    type Output = T;
}

impl Outcome for Never {}
impl Sealed for Never {
    const CAN_SUCCEED: bool = false;

    fn into_result(self) -> Result<(), BoxError> {
        self
    }
}

impl<T: Outcome, E: Into<BoxError>> Outcome for Result<T, E> {}
impl<T: Outcome, E: Into<BoxError>> Sealed for Result<T, E> {
    const CAN_SUCCEED: bool = T::CAN_SUCCEED;

    fn into_result(self) -> Result<(), BoxError> {
        self.map_err(Into::into)?.into_result()
    }
}

fn can_end<F: Future<Output: Outcome>>(_: &F) -> bool {
    F::Output::CAN_SUCCEED
}

pub(super) fn to_outcome<T: Outcome>(ended: std::thread::Result<T>) -> HookOutcome {
    match ended.map(Sealed::into_result) {
        Ok(Ok(())) => HookOutcome::Succeeded,
        Ok(Err(error)) => HookOutcome::Failed(describe_error(&*error)),
        Err(panic) => HookOutcome::Panicked(describe_panic(&*panic)),
    }
}

/// Runs `future`, and survives its panic.
pub(crate) fn catch_outcome<F: Future<Output: Outcome>>(
    future: F,
) -> impl Future<Output = HookOutcome> {
    AssertUnwindSafe(future).catch_unwind().map(to_outcome)
}

/// What a stop does with a part. Each role but `Loop` has a method of the same name on `Shutdown`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Server,
    Worker,
    Task,
    Background,
    /// A background task that the stop does not wait for.
    Loop,
    Actor,
    Admin,
}

impl Role {
    pub(crate) fn may_end_early(self) -> bool {
        matches!(self, Self::Task | Self::Background | Self::Loop | Self::Actor)
    }
}

/// Parts sort by role, and then in the order in which they were added.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Id(Role, u64);

#[derive(Clone)]
struct Entry {
    name: String,
    /// This is `None` until the part has been spawned.
    abort: Option<AbortHandle>,
}

type Entries = BTreeMap<Id, Entry>;

fn with_role(entries: &Entries, role: Role) -> Range<'_, Id, Entry> {
    entries.range(Id(role, 0)..=Id(role, u64::MAX))
}

/// Parts wait until `run` gives them a runtime.
enum Spawner {
    Waiting(Vec<(Id, BoxFuture<'static, ()>)>),
    Started(Handle),
}

pub(crate) struct Registry {
    drain: Drain,
    entries: watch::Sender<Entries>,
    next_id: AtomicU64,
    spawner: Mutex<Spawner>,
}

/// Its part counts as running until this is dropped.
pub(crate) struct Registration {
    pub(crate) id: Id,
    entries: watch::Sender<Entries>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.entries.send_if_modified(|entries| {
            entries.remove(&self.id);
            with_role(entries, self.id.0).next().is_none()
        });
    }
}

impl Registry {
    pub(crate) fn new(drain: Drain) -> Self {
        Self {
            drain,
            entries: watch::Sender::new(Entries::new()),
            next_id: AtomicU64::new(0),
            spawner: Mutex::new(Spawner::Waiting(Vec::new())),
        }
    }

    pub(crate) fn register(&self, name: String, role: Role) -> Registration {
        let id = Id(role, self.next_id.fetch_add(1, Relaxed));
        self.entries.send_modify(|entries| _ = entries.insert(id, Entry { name, abort: None }));
        Registration { id, entries: self.entries.clone() }
    }

    /// Spawns the future of a registered part, now or when there is a runtime.
    pub(crate) fn spawn(&self, id: Id, future: BoxFuture<'static, ()>) {
        let runtime = match &mut *self.spawner.lock() {
            Spawner::Waiting(waiting) => {
                waiting.push((id, future));
                return;
            }
            Spawner::Started(runtime) => runtime.clone(),
        };
        // No lock is held: a runtime that has shut down drops the future here, which runs user code.
        let abort = runtime.spawn(Own::new(self.drain.state(), future)).abort_handle();
        self.entries.send_modify(|entries| {
            entries.entry(id).and_modify(|entry| entry.abort = Some(abort));
        });
    }

    pub(crate) fn start(&self, runtime: Handle) {
        let before = std::mem::replace(&mut *self.spawner.lock(), Spawner::Started(runtime));
        if let Spawner::Waiting(waiting) = before {
            waiting.into_iter().for_each(|(id, future)| self.spawn(id, future));
        }
    }

    pub(crate) fn has(&self, role: Role) -> bool {
        with_role(&self.entries.borrow(), role).next().is_some()
    }

    pub(crate) async fn ended(&self, role: Role) {
        let mut entries = self.entries.subscribe();
        let _ = entries.wait_for(|entries| with_role(entries, role).next().is_none()).await;
    }

    /// The parts of this role that are still running, in the order in which they were added.
    pub(crate) fn ids(&self, role: Role) -> Vec<Id> {
        with_role(&self.entries.borrow(), role).map(|(&id, _)| id).collect()
    }

    pub(crate) fn names(&self, role: Role) -> Vec<String> {
        with_role(&self.entries.borrow(), role).map(|(_, entry)| entry.name.clone()).collect()
    }

    /// Aborts the parts of this role that are still running, and returns their names.
    pub(crate) fn abort(&self, role: Role) -> Vec<String> {
        self.ids(role).into_iter().filter_map(|id| self.abort_one(id)).collect()
    }

    pub(crate) fn abort_one(&self, id: Id) -> Option<String> {
        // The entries are let go first, because the part removes its own.
        let Entry { name, abort } = self.entries.borrow().get(&id)?.clone();
        abort.inspect(AbortHandle::abort);
        Some(name)
    }
}

/// Fields drop in order, so a part counts as ended only once its future is gone.
struct Running {
    future: BoxFuture<'static, HookOutcome>,
    _registration: Registration,
}

pub(super) fn spawn(inner: &Arc<Inner>, name: String, role: Role, task: Task) {
    let Task { future, vital, stage, .. } = task;
    let drain = stage.unwrap_or_else(|| inner.drain.clone());
    let guard = match (role == Role::Task).then(|| drain.guard()) {
        None => None,
        Some(Ok(guard)) => Some(guard.named((WorkKind::Task, name.clone().into()))),
        Some(Err(_)) => {
            inner.fail(&name, "never ran: the drain was over when it was added");
            return;
        }
    };
    // Maintenance does not wait for a resident. `Tracked` drops the link before the guard.
    let resident = guard.as_ref().map(|guard| Link::new(guard.state(), LinkKind::Resident));
    let registration = inner.parts.register(name.clone(), role);
    let id = registration.id;
    let owner = Arc::downgrade(inner);
    let running = Running { future, _registration: registration };

    let is_stopping = |drain: &Drain| drain.state().status().is_stopping();
    let supervised = async move {
        let (_resident, mut running) = (resident, running);
        let outcome = running.future.as_mut().await;
        let Some(owner) = owner.upgrade() else { return };
        let error = match outcome.error() {
            Some(error) => error,
            // A server that stops with a child leaves the rest of the process serving.
            None if role.may_end_early() || is_stopping(&drain) || is_stopping(&owner.drain) => {
                return;
            }
            None => "ended by itself".to_owned(),
        };
        owner.fail(&name, &error);
        // This comes first, so that a stop with no other server knows that it needs no delay.
        drop(running);
        if vital {
            owner.begin(Cause::Failed(name));
        }
    };
    match guard {
        Some(guard) => {
            let tracked = Tracked::new(supervised, guard);
            inner.parts.spawn(id, Box::pin(async { _ = tracked.await }));
        }
        None => inner.parts.spawn(id, Box::pin(supervised)),
    }
}
