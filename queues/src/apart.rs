//! A runtime for the tasks of a broker's client. They can outlive the queue: lapin's heartbeat sleeps
//! on for up to half a minute, and a NATS client never stops looking for a server that is down. On the
//! user's runtime, a stop could not tell them from work.

use std::future::pending;
use std::io;
use std::sync::LazyLock;

use tokio::runtime::{Builder, Handle};
use tokio::task::JoinSet;
use tower_drain::BoxError;

/// A stop knows by this prefix that a thread is not the user's.
const NAME: &str = "drain-queues";

static RUNTIME: LazyLock<io::Result<Handle>> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().thread_name(NAME).enable_all().build()?;
    let handle = runtime.handle().clone();
    let thread = std::thread::Builder::new().name(NAME.to_owned());
    thread.spawn(move || runtime.block_on(pending::<()>()))?;
    Ok(handle)
});

/// A client belongs to the runtime on which it is made, so `make` runs on ours.
pub(crate) async fn apart<T: Send + 'static>(
    make: impl Future<Output = Result<T, BoxError>> + Send + 'static,
) -> Result<T, BoxError> {
    let runtime = RUNTIME.as_ref().map_err(|error| format!("cannot start a thread: {error}"))?;
    let mut task = JoinSet::new();
    task.spawn_on(make, runtime);
    task.join_next().await.ok_or("the client was not made")??
}
