//! What a `Shutdown` runs: servers and tasks, hooks, readiness checks and stages.

pub(super) mod check;
pub(super) mod hook;
pub(super) mod outcome;
pub(super) mod registry;
pub(super) mod stages;
pub(super) mod task;
#[cfg(feature = "tokio-util")]
mod token;
#[cfg(feature = "tokio-util")]
pub(super) mod trackers;
