//! The time that a stop has: what the user set, what the platform gives, and the deadlines.

pub(crate) mod delay;
pub(crate) mod duration;
pub(crate) mod error;
pub(crate) mod plan;
pub(crate) mod platform;
#[cfg(feature = "serde")]
mod serde;
pub(crate) mod settings;
pub(crate) mod timeline;
pub(crate) mod times;
pub(crate) mod traffic;
