//! A runtime for lapin's own tasks. A connection's heartbeat sleeps on for up to half a minute after
//! it has closed, and on the user's runtime a stop could not tell that from work.

use std::future::pending;
use std::io;
use std::sync::{Arc, LazyLock, Once};

use lapin::DefaultConnectionBuilder;
use tokio::runtime::{Builder, Handle};
use tokio::task::JoinSet;
use tower_drain::BoxError;

use crate::reconnect::Supplier;

/// A stop knows by this prefix that a thread is not the user's.
const NAME: &str = "drain-rabbitmq";

static RUNTIME: LazyLock<io::Result<Handle>> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().thread_name(NAME).enable_all().build()?;
    let handle = runtime.handle().clone();
    let thread = std::thread::Builder::new().name(NAME.to_owned());
    thread.spawn(move || runtime.block_on(pending::<()>()))?;
    Ok(handle)
});

/// A builder belongs to the runtime on which it is made, so `make` is called on ours.
pub(crate) fn apart<F>(
    make: impl Fn() -> F + Send + Sync + 'static,
) -> Supplier<DefaultConnectionBuilder>
where
    F: Future<Output = Result<DefaultConnectionBuilder, BoxError>> + Send + 'static,
{
    let make = Arc::new(make);
    Supplier::new(move || {
        let make = make.clone();
        async move {
            let runtime =
                RUNTIME.as_ref().map_err(|error| format!("cannot start a thread: {error}"))?;
            let mut task = JoinSet::new();
            task.spawn_on(async move { make().await }, runtime);
            task.join_next().await.ok_or("the connection's settings were not made")??
        }
    })
}

/// lapin drops its socket outside any runtime, for which a library of its own starts a thread that
/// never ends. A stop would take that for new work, unless it has been there since start-up.
pub(super) fn start_lapins_last_thread() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let outside = std::thread::Builder::new().spawn(|| drop(async_compat::Compat::new(())));
        drop(outside.map(std::thread::JoinHandle::join));
    });
}
