//! What a stop tells its operator. Everything here is made from plain data.

pub(crate) mod advice;
pub(crate) mod cause;
pub(crate) mod entries;
#[cfg(feature = "metrics")]
pub(crate) mod metrics;
#[cfg(feature = "serde")]
mod seconds;
pub(crate) mod snapshot;
#[cfg(feature = "serde")]
pub(crate) mod status;
pub(crate) mod summary;
pub(crate) mod verdict;
mod words;
