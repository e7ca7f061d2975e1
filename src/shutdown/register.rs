//! What can be added to a `Shutdown`.

use std::collections::VecDeque;
use std::fmt::Display;

use super::check::Check;
use super::handle::Shutdown;
use super::hook::{Hook, Hooks};
use super::inner::label;
use super::parts;
use super::parts::{Outcome, Role, Task};
use crate::drain::Drain;
use crate::sync::Mutex;

/// Parts start when [`run`](Self::run) is first polled, or at once if it has been.
///
/// | method | a stop | if it ends before the stop |
/// |---|---|---|
/// | [`server`](Self::server) | delays for it, and waits for it beside the hooks | the stop begins, unclean |
/// | [`worker`](Self::worker) | waits for it before the hooks | the stop begins, unclean |
/// | [`task`](Self::task) | waits for it before the hooks | the same, but only if it failed |
/// | [`background`](Self::background) | waits for it if it can end, and else drops it, before the hooks | the same, but only if it failed |
/// | [`actor`](Self::actor) | waits for it after the servers, and before the hooks | the same, but only if it failed |
/// | [`admin`](Self::admin) | drops it last of all | the stop begins, unclean |
impl Shutdown {
    /// Runs a server. It should end once its listener has closed and its connections have ended.
    pub fn server<S>(&self, name: impl Display, server: S) -> &Self
    where
        S: IntoFuture<Output: Outcome, IntoFuture: Send + 'static>,
    {
        self.add(name, Role::Server, Task::new(server.into_future()))
    }

    /// Runs a server that ends when `drain` stops.
    #[cfg(feature = "hyper")]
    pub(crate) fn server_of(
        &self,
        drain: &Drain,
        name: &str,
        server: impl Future<Output = ()> + Send + 'static,
    ) {
        self.add(name, Role::Server, Task::new(server).stage(drain));
    }

    /// Runs a queue worker or a repeated step. There is no delay for it, and after the cut it gets
    /// time to hand its jobs back.
    pub fn worker<W>(&self, name: impl Display, worker: W) -> &Self
    where
        W: IntoFuture<Output: Outcome, IntoFuture: Send + 'static>,
    {
        self.add(name, Role::Worker, Task::new(worker.into_future()))
    }

    /// Runs a task that counts as work. It should watch the drain and end by itself, or it is cut
    /// at the deadline.
    pub fn task(&self, name: impl Display, task: impl Into<Task>) -> &Self {
        self.add(name, Role::Task, task.into())
    }

    /// Runs a task that work depends on or hands on to, such as a cache refresh or a writer. It
    /// runs through the whole drain, and its type says what happens then.
    ///
    /// - A loop of type `!` or `Infallible`, alone or in a `Result`, is dropped with no wait. An
    ///   `async fn` has that type only if it is declared so.
    /// - Any other task is awaited once the servers have dropped their senders: for half of the
    ///   time that is left, and at most 25 s. If it has to be dropped, it counts as
    ///   [untracked](crate::Report::untracked).
    ///
    /// ```
    /// # let shutdown = tower_drain::Shutdown::new(tower_drain::Budget::new())?;
    /// async fn refresh_cache() -> ! {
    ///     loop {
    ///         tokio::time::sleep(std::time::Duration::from_secs(60)).await;
    ///     }
    /// }
    /// shutdown.background("cache refresh", refresh_cache());
    /// # Ok::<(), tower_drain::BoxError>(())
    /// ```
    pub fn background(&self, name: impl Display, task: impl Into<Task>) -> &Self {
        let task = task.into();
        self.add(name, if task.can_end { Role::Background } else { Role::Loop }, task)
    }

    /// Runs a task that ends when its last sender is dropped, such as a database writer.
    ///
    /// It runs through the whole drain. The stop then ends the servers, workers and background
    /// tasks, and with them their senders. It waits for the actor until the cut, before it runs the
    /// hooks, and is unclean if the actor has not ended.
    ///
    /// Keep no sender in `main`, in a hook or in an admin server. The actor would never end, and the
    /// stop would wait until the deadline and be unclean.
    ///
    /// ```
    /// # use tower_drain::{Budget, Shutdown};
    /// # let shutdown = Shutdown::new(Budget::new())?;
    /// # async fn write(_: String) {}
    /// let (sender, mut rows) = tokio::sync::mpsc::channel(64);
    /// shutdown.actor("writer", async move {
    ///     while let Some(row) = rows.recv().await {
    ///         write(row).await;
    ///     }
    /// });
    /// // Move `sender` into the router's state.
    /// # Ok::<(), tower_drain::BoxError>(())
    /// ```
    pub fn actor(&self, name: impl Display, actor: impl Into<Task>) -> &Self {
        self.add(name, Role::Actor, actor.into())
    }

    /// Has the stop wait for the tasks in `tracker` before it runs the hooks. That includes tasks
    /// that a request spawns during the stop. The stop closes the tracker itself.
    ///
    /// A tracker cannot drop its tasks. Those that outlast the deadline are reported as cut, and
    /// run on beside the hooks. Give them a [token](Drain::cancellation_token) to end in time.
    ///
    /// ```
    /// # let shutdown = tower_drain::Shutdown::new(tower_drain::Budget::new())?;
    /// let emails = tokio_util::task::TaskTracker::new();
    /// shutdown.tracker("emails", &emails);
    /// # Ok::<(), tower_drain::BoxError>(())
    /// ```
    #[cfg(feature = "tokio-util")]
    pub fn tracker(&self, name: impl Display, tracker: &tokio_util::task::TaskTracker) -> &Self {
        let hold = self.inner.trackers.add(label(&name), tracker.clone(), self.drain());
        self.add(name, Role::Loop, Task::new(hold))
    }

    /// Adds a readiness check, such as a database ping. Every stage is not ready from this call
    /// until the check first passes, and again whenever it fails, panics or runs out of time.
    ///
    /// The check runs in the background every 2 s, so a probe never waits for it. The reason names
    /// only the check, and the error goes to the log. Requests are served either way, and a
    /// failing check does not make the exit unclean.
    ///
    /// ```
    /// # let shutdown = tower_drain::Shutdown::new(tower_drain::Budget::new())?;
    /// # #[derive(Clone)] struct Pool;
    /// # impl Pool { async fn ping(&self) -> std::io::Result<()> { Ok(()) } }
    /// # let pool = Pool;
    /// shutdown.check("database", move || {
    ///     let pool = pool.clone();
    ///     async move { pool.ping().await }
    /// });
    /// # Ok::<(), tower_drain::BoxError>(())
    /// ```
    pub fn check(&self, name: impl Display, check: impl Into<Check>) -> &Self {
        let check = check.into().run(label(&name), self.inner.stages.clone(), self.drain());
        self.add(name, Role::Loop, Task::new(check))
    }

    /// Runs a server for probes and metrics until the very end, through the hooks. Give it a plain
    /// listener and no layer: it is not drained.
    pub fn admin<S>(&self, name: impl Display, server: S) -> &Self
    where
        S: IntoFuture<Output: Outcome, IntoFuture: Send + 'static>,
    {
        self.add(name, Role::Admin, Task::new(server.into_future()))
    }

    /// Adds a hook that runs at the signal, while requests are still admitted: to leave a cluster,
    /// or to deregister from discovery.
    ///
    /// These hooks run in the order in which they were added, at the same time as the delay. The
    /// listeners stay open until both have ended. Together the hooks may take the delay and half of
    /// the time for work, which is 14 s in a grace of 30 s. Give a slower one a
    /// [reserve](Hook::reserve).
    pub fn before_close(&self, name: impl Display, hook: impl Into<Hook>) -> &Self {
        self.add_hook(&self.inner.before_close, VecDeque::push_back, name, hook.into())
    }

    /// Adds a clean-up hook at the end of the list.
    ///
    /// Hooks run one at a time, from the top of the list, after the work has ended or been cut.
    /// Each may use the time left, less 2 s or more for each later hook. One that fails, panics or
    /// runs out of time is reported, and the next runs. Adding one after the last has run is a failure.
    ///
    /// ```
    /// # use tower_drain::{BoxError, Budget, Shutdown};
    /// # async fn flush() -> std::io::Result<()> { Ok(()) }
    /// # let shutdown = Shutdown::new(Budget::new())?;
    /// shutdown.close("buffers", async {
    ///     flush().await?;
    ///     Ok::<_, BoxError>(())
    /// });
    /// # Ok::<(), BoxError>(())
    /// ```
    pub fn close(&self, name: impl Display, hook: impl Into<Hook>) -> &Self {
        self.add_hook(&self.inner.hooks, VecDeque::push_back, name, hook.into())
    }

    /// Adds a clean-up hook at the top of the list. Call it where each resource is made, and they
    /// close in the reverse order of their making.
    pub fn close_first(&self, name: impl Display, hook: impl Into<Hook>) -> &Self {
        self.add_hook(&self.inner.hooks, VecDeque::push_front, name, hook.into())
    }

    /// Adds a stage, which is a drain that stops after [`drain`](Self::drain) and all earlier
    /// stages have drained.
    ///
    /// Its readiness fails at the signal, so one delay serves all stages. Otherwise it stays in
    /// `Serving`, and its workers keep fetching, until its turn. Each stage is cut a little before
    /// the next, so that a stuck stage leaves time for those after it.
    ///
    /// ```
    /// # let shutdown = tower_drain::Shutdown::new(tower_drain::Budget::new())?;
    /// let public = shutdown.drain();
    /// let workers = shutdown.stage("workers");
    /// let internal = shutdown.stage("internal API");
    /// # Ok::<(), tower_drain::BoxError>(())
    /// ```
    pub fn stage(&self, name: impl Display) -> Drain {
        let (stages, parent) = (&self.inner.stages, self.inner.parent.as_ref());
        let drain = stages.add(label(name), parent.map(|parent| &parent.drain));
        if let Some(stop) = self.inner.stop() {
            stages.announce(&stop.timeline);
            stages.mark_stopping();
        }
        drain
    }

    fn add_hook(
        &self,
        hooks: &Mutex<Hooks>,
        push: impl FnOnce(&mut VecDeque<(String, Hook)>, (String, Hook)),
        name: impl Display,
        hook: Hook,
    ) -> &Self {
        let name = label(name);
        let mut hooks = hooks.lock();
        if hooks.is_over {
            drop(hooks);
            self.inner.fail(&name, "never ran: its turn had passed when it was added");
        } else {
            push(&mut hooks.list, (name, hook));
        }
        self
    }

    fn add(&self, name: impl Display, role: Role, task: Task) -> &Self {
        parts::spawn(&self.inner, label(name), role, task);
        self
    }
}
