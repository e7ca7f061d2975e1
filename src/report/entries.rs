//! The entries of a report's lists.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::budget::duration::rounded;
use crate::drain::{Name, WorkKind, printable};

/// Pieces of work of one kind and name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Work {
    kind: WorkKind,
    name: String,
    count: usize,
}

impl Work {
    pub(crate) fn list(counts: BTreeMap<Name, usize>) -> Vec<Self> {
        let to_work = |((kind, name), count): (Name, usize)| Self {
            kind,
            name: printable(&name, 160),
            count,
        };
        let mut list: Vec<Self> = counts.into_iter().map(to_work).collect();
        list.sort_by_key(|work| std::cmp::Reverse(work.count));
        list
    }

    /// What sort of work it is.
    pub fn kind(&self) -> WorkKind {
        self.kind
    }

    /// The name, escaped and bounded. For a request it is the method and path, never the query.
    /// Work that could not name itself is `unnamed`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.count
    }
}

/// Something other than a hook that failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Failure {
    pub(crate) name: String,
    pub(crate) error: String,
}

impl Failure {
    /// What failed.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The error and its causes, escaped and bounded.
    pub fn error(&self) -> &str {
        &self.error
    }
}

/// How one hook went.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct HookReport {
    pub(crate) name: String,
    #[cfg_attr(feature = "serde", serde(flatten))]
    pub(crate) outcome: HookOutcome,
    #[cfg_attr(
        feature = "serde",
        serde(rename = "seconds", serialize_with = "super::seconds::serialize")
    )]
    pub(crate) elapsed: Duration,
}

impl HookReport {
    /// The hook's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How it ended.
    pub fn outcome(&self) -> &HookOutcome {
        &self.outcome
    }

    /// How long it ran.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }
}

/// How a hook ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case", tag = "outcome", content = "error"))]
#[non_exhaustive]
pub enum HookOutcome {
    /// It returned `()` or `Ok`.
    Succeeded,
    /// It returned this error.
    Failed(String),
    /// It panicked with this message.
    Panicked(String),
    /// It ran out of time.
    TimedOut,
}

impl HookOutcome {
    pub(crate) fn error(&self) -> Option<String> {
        match self {
            Self::Succeeded => None,
            Self::Failed(error) => Some(error.clone()),
            Self::Panicked(message) => Some(format!("panicked: {message}")),
            Self::TimedOut => Some("ran out of time".to_owned()),
        }
    }
}

impl fmt::Display for HookReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, elapsed) = (self.name(), rounded(self.elapsed()));
        match self.outcome() {
            HookOutcome::Succeeded => write!(f, "hook \"{name}\" ran in {elapsed}"),
            HookOutcome::Failed(error) => write!(f, "hook \"{name}\" failed: {error}"),
            HookOutcome::Panicked(message) => write!(f, "hook \"{name}\" panicked: {message}"),
            HookOutcome::TimedOut => {
                write!(
                    f,
                    "hook \"{name}\" ran out of time after {elapsed}; if it is only slow, give it a reserve"
                )
            }
        }
    }
}
