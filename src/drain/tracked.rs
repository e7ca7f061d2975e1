use std::borrow::Cow;
use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;

use super::guard::{Cut, Draining, Guard, Link};
use super::handle::Drain;
use super::ledger::WorkKind;
use super::links::LinkKind;
use super::state::State;
use crate::sync::Arc;

pin_project! {
    /// A future that counts as work until it ends or is dropped. Returned by [`Drain::track`].
    ///
    /// At the cut it drops the inner future and resolves to [`Cut`].
    #[must_use = "futures do nothing unless awaited, and this one stops counting when dropped"]
    pub struct Tracked<F> {
        // Fields drop in order: the work is gone before it stops counting.
        #[pin]
        future: Option<F>,
        guard: Option<Guard>,
    }
}

impl Drain {
    /// Counts `future` as work from this call on. `name` stands for it in logs and reports.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_drain::BoxError> {
    /// let drain = tower_drain::Drain::new();
    /// let export = drain.track("export", async { 42 })?;
    /// drain.start();
    /// assert_eq!(export.await?, 42);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`guard`](Self::guard): only once drained.
    pub fn track<F: IntoFuture>(
        &self,
        name: impl Into<Cow<'static, str>>,
        future: F,
    ) -> Result<Tracked<F::IntoFuture>, Draining> {
        let guard = self.guard()?.named((WorkKind::Task, name.into()));
        Ok(Tracked::new(future.into_future(), guard))
    }
}

impl<F: Future> Tracked<F> {
    pub(crate) fn new(future: F, guard: Guard) -> Self {
        Self { future: Some(future), guard: Some(guard) }
    }
}

impl<F: Future> Future for Tracked<F> {
    type Output = Result<F::Output, Cut>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let (Some(future), Some(guard)) = (this.future.as_mut().as_pin_mut(), this.guard.as_mut())
        else {
            panic!("`Tracked` polled after its end");
        };
        let outcome = if guard.is_cut() {
            Err(Cut)
        } else if let Poll::Ready(output) = future.poll(cx) {
            Ok(output)
        } else {
            guard.listen(cx);
            return Poll::Pending;
        };
        this.future.set(None);
        *this.guard = None;
        Poll::Ready(outcome)
    }
}

opaque_debug!(Tracked<F>);

#[cfg(feature = "rt")]
impl Drain {
    /// Spawns `future` as [tracked](Self::track) work: the way for a handler to keep its request
    /// counted in work that outlives the response.
    ///
    /// ```
    /// # async fn send_receipt() {}
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_drain::Draining> {
    /// # let drain = tower_drain::Drain::new();
    /// drain.spawn("send receipt", send_receipt())?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`guard`](Self::guard): only once drained.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, as `tokio::spawn` does.
    pub fn spawn<F>(
        &self,
        name: impl Into<Cow<'static, str>>,
        future: F,
    ) -> Result<tokio::task::JoinHandle<Result<F::Output, Cut>>, Draining>
    where
        F: Future + Send + 'static,
        F::Output: Send + 'static,
    {
        Ok(spawn(self.state(), self.track(name, future)?))
    }

    /// Runs `work` on tokio's blocking pool, counted until the closure returns, whatever becomes
    /// of the handle. A thread cannot be cut: past the deadline it is reported and left to run.
    ///
    /// # Errors
    ///
    /// As for [`guard`](Self::guard): only once drained.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, as `tokio::task::spawn_blocking` does.
    pub fn spawn_blocking<F, T>(
        &self,
        name: impl Into<Cow<'static, str>>,
        work: F,
    ) -> Result<tokio::task::JoinHandle<T>, Draining>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        let guard = self.guard()?.named((WorkKind::Task, name.into()));
        Ok(tokio::task::spawn_blocking(move || {
            let _guard = guard;
            work()
        }))
    }
}

pin_project! {
    /// The future of one of the crate's own tasks, which a stop tells from a plain `tokio::spawn`.
    pub(crate) struct Own<F> {
        // An `async` block would need room for the future twice.
        #[pin]
        future: F,
        link: Link,
    }
}

impl<F> Own<F> {
    pub(crate) fn new(state: &Arc<State>, future: F) -> Self {
        Self { future, link: Link::new(state, LinkKind::Task) }
    }
}

impl<F: Future> Future for Own<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.project().future.poll(cx)
    }
}

/// Spawns a task of the crate's [own](Own).
#[cfg(feature = "rt")]
pub(crate) fn spawn<F>(state: &Arc<State>, future: F) -> tokio::task::JoinHandle<F::Output>
where
    F: Future<Output: Send + 'static> + Send + 'static,
{
    tokio::spawn(Own::new(state, future))
}
