//! What any server has to do with a socket so that closing it loses nothing.

pub(crate) mod accept;
pub(crate) mod alarm;
pub(crate) mod kernel;
pub(crate) mod linger;
pub(crate) mod queue;
pub(crate) mod side;
pub(crate) mod timeouts;
