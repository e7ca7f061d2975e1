use std::fmt;

/// What started a stop.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case", tag = "kind", content = "detail"))]
#[non_exhaustive]
pub enum Cause {
    /// The process got the signal or console event of this name, such as `SIGTERM`.
    Signal(&'static str),
    /// [`Shutdown::stop`](crate::Shutdown::stop) was called with this reason, or the drain was
    /// advanced directly.
    Requested(String),
    /// Start-up, or the server, worker or task of this name, failed or ended by itself.
    Failed(String),
    /// The parent of a [child](crate::Shutdown::child) is stopping.
    Parent,
    /// A restart in place has put a new process in this one's place, so the service goes on.
    Replaced,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Signal(name) => f.write_str(name),
            Self::Requested(reason) => f.write_str(reason),
            Self::Failed(name) => write!(f, "{name} failed"),
            Self::Parent => f.write_str("the parent is stopping"),
            Self::Replaced => f.write_str("replaced by a new process"),
        }
    }
}
