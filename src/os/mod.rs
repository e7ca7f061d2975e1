//! The process's side of a stop. These modules take callbacks, and know nothing of a `Shutdown`.

pub(crate) mod environment;
pub(crate) mod signals;
pub(crate) mod systemd;
pub(crate) mod threads;
pub(crate) mod watchdog;
