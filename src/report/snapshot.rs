//! The state of a stop at one moment.

use std::fmt;
use std::time::Duration;

#[cfg(feature = "serde")]
use super::Cause;
use super::Work;
use super::verdict::{WorkList, counted};
use crate::budget::parse::rounded;
use crate::drain::Phase;

/// Where a stop stands. The progress line, the metrics and the status service all show this.
#[derive(Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub(crate) struct Snapshot {
    pub(crate) phase: Phase,
    /// The first stage that has not drained.
    #[cfg(feature = "serde")]
    pub(crate) stage: String,
    #[cfg(feature = "serde")]
    pub(crate) ready: bool,
    #[cfg(feature = "serde")]
    pub(crate) not_ready_because: Option<String>,
    #[cfg(feature = "serde")]
    pub(crate) cause: Option<Cause>,
    #[cfg_attr(
        feature = "serde",
        serde(rename = "seconds_left", serialize_with = "super::serialize_option")
    )]
    pub(crate) time_left: Option<Duration>,
    #[cfg(any(feature = "metrics", feature = "serde"))]
    pub(crate) in_flight: usize,
    pub(crate) connections: usize,
    #[cfg(feature = "serde")]
    pub(crate) finished: usize,
    #[cfg(any(feature = "metrics", feature = "serde"))]
    pub(crate) refused: usize,
    #[cfg(any(feature = "metrics", feature = "serde"))]
    pub(crate) cut: usize,
    /// The commonest comes first.
    pub(crate) work: Vec<Work>,
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let connections = counted(self.connections, "connection");
        write!(f, "{} in flight, {connections} open, {}", WorkList(&self.work), self.phase)?;
        match self.time_left {
            Some(left) => write!(f, ", {} to the cut", rounded(left)),
            None => Ok(()),
        }
    }
}
