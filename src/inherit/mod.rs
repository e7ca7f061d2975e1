//! Sockets that pass between processes, and the takeover of a restart in place.

pub(crate) mod channel;
pub(crate) mod passed;
pub(crate) mod predecessor;
pub(crate) mod sockets;
#[cfg(feature = "restart")]
pub(crate) mod successor;
