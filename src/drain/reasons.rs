use std::error::Error;
use std::fmt;

use slab::Slab;

use super::waiters::{self, Key};
use crate::sync::Mutex;

/// A `NotReady` lists at most this many reasons from each drain.
const REASONS_SHOWN: usize = 8;

/// Why a drain is not ready. Its `Display` gives the reasons.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NotReady {
    kind: Unready,
    reason: String,
}

/// The kinds of reason. Where there are several, the first is the one that is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Unready {
    Stopping,
    Starting,
    Maintenance,
    Check,
    Held,
}

impl NotReady {
    pub(super) fn stopping() -> Self {
        Self { kind: Unready::Stopping, reason: "shutting down".to_owned() }
    }

    /// Returns `None` if there is no reason.
    pub(super) fn from_reasons(reasons: Vec<Reason>) -> Option<Self> {
        let kind = reasons.iter().map(|reason| reason.kind).min()?;
        let texts: Vec<String> = reasons.into_iter().map(|reason| reason.text).collect();
        Some(Self { kind, reason: texts.join("; ") })
    }

    /// The kind of cause, which unlike the reasons is fit for a public port.
    pub(crate) fn kind(&self) -> &'static str {
        match self.kind {
            Unready::Stopping => "shutting down",
            Unready::Starting => "starting",
            Unready::Maintenance => "in maintenance",
            Unready::Check => "a check is failing",
            Unready::Held => "not ready",
        }
    }
}

impl fmt::Display for NotReady {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl Error for NotReady {}

#[derive(Clone)]
pub(super) struct Reason {
    pub(super) kind: Unready,
    pub(super) text: String,
}

/// The reasons for which one drain fails readiness.
#[derive(Default)]
pub(super) struct Reasons(Mutex<Slab<Reason>>);

impl Reasons {
    pub(super) fn add(&self, reason: Reason) -> Key {
        Key::at(self.0.lock().insert(reason))
    }

    pub(super) fn remove(&self, key: &mut Key) {
        if let Some(index) = key.take() {
            waiters::remove(&mut self.0.lock(), index);
        }
    }

    pub(super) fn list(&self) -> Vec<Reason> {
        self.0.lock().iter().take(REASONS_SHOWN).map(|(_, reason)| reason.clone()).collect()
    }

    /// Calls `apply` with whether a reason is maintenance. No reason changes until it returns.
    pub(super) fn with_maintenance<T>(&self, apply: impl FnOnce(bool) -> T) -> T {
        let reasons = self.0.lock();
        apply(reasons.iter().any(|(_, reason)| reason.kind == Unready::Maintenance))
    }
}
