//! Logging that cannot break a stop, and that is seen even with no `tracing` subscriber.

use std::io::Write;

/// A `tracing` event. A subscriber may panic, as the usual one does when stdout and stderr are both
/// closed, and that must not take the stop down with it.
macro_rules! log {
    ($level:ident, $($event:tt)*) => {
        drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| tracing::$level!($($event)*))))
    };
}

/// Goes to stderr if no subscriber takes it.
pub(crate) fn warn(message: &str) {
    log!(warn, target: "tower_drain", "{message}");
    if !tracing::event_enabled!(target: "tower_drain", tracing::Level::WARN) {
        to_stderr(message);
    }
}

/// Goes to stderr if no subscriber takes it.
pub(crate) fn error(message: &str) {
    log!(error, target: "tower_drain", "{message}");
    if !tracing::event_enabled!(target: "tower_drain", tracing::Level::ERROR) {
        to_stderr(message);
    }
}

/// Unlike `eprintln!`, this does not panic when stderr is closed.
pub(crate) fn to_stderr(message: &str) {
    let _ = std::io::stderr().write_all(format!("tower-drain: {message}\n").as_bytes());
}
