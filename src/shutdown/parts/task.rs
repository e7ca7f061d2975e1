use std::error::Error;
use std::fmt;

use futures_util::future::BoxFuture;

use super::outcome::{Outcome, catch_outcome};
use crate::drain::{Drain, describe_error};
use crate::report::entries::HookOutcome;

/// A task for a `Shutdown` to run. A plain future converts into one, so this type is needed only
/// for its options.
///
/// ```
/// # use tower_drain::{Budget, Shutdown, shutdown::Task};
/// # let shutdown = Shutdown::new(Budget::new())?;
/// # async fn refresh_cache() {}
/// shutdown.background("cache refresh", Task::new(refresh_cache()).optional());
/// # Ok::<(), tower_drain::BoxError>(())
/// ```
#[must_use = "a task does nothing until it is given to a `Shutdown`"]
pub struct Task {
    pub(crate) future: BoxFuture<'static, HookOutcome>,
    pub(crate) vital: bool,
    pub(crate) stage: Option<Drain>,
}

impl Task {
    /// Creates a task. If it fails or panics, the stop begins.
    pub fn new(future: impl Future<Output: Outcome> + Send + 'static) -> Self {
        Self { future: Box::pin(catch_outcome(future)), vital: true, stage: None }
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

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").field("vital", &self.vital).finish_non_exhaustive()
    }
}
