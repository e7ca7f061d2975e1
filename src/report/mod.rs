//! What a stop tells its operator. Everything here is made from plain data.

use std::collections::BTreeMap;
use std::fmt;
use std::process::{ExitCode, Termination};
use std::time::Duration;

use crate::budget::parse::rounded;
use crate::budget::traffic::Traffic;
use crate::drain::{Counts, MAX_NAME, Name, NotReady, Phase, Tally, WorkKind, printable};

#[cfg(feature = "serde")]
pub(crate) mod json;
#[cfg(feature = "metrics")]
pub(crate) mod metrics;
pub(crate) mod verdict;

/// How a stop went. Return it from `main` for the exit code.
///
/// In a `main` that returns `anyhow::Result<()>`, use [`into_result`](Self::into_result).
///
/// Its `Display` is the verdict: one bounded line that says what was lost and what to change.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[must_use = "return the report from `main`, or the exit code is 0 whatever was lost"]
pub struct Report {
    cause: Cause,
    exit_code: u8,
    phases: Vec<PhaseTime>,
    #[cfg_attr(feature = "serde", serde(flatten))]
    counts: Counts,
    untracked: usize,
    still_arriving: bool,
    cut: Vec<Work>,
    failures: Vec<Failure>,
    hooks: Vec<HookReport>,
    #[cfg_attr(feature = "serde", serde(skip))]
    unmarked: Vec<Work>,
    #[cfg_attr(feature = "serde", serde(skip))]
    advice: Option<String>,
}

/// What the driver of a stop saw, beside what the drains counted.
#[derive(Debug, Default)]
pub(crate) struct Observed {
    pub(crate) phases: Vec<PhaseTime>,
    pub(crate) hooks: Vec<HookReport>,
    pub(crate) untracked: usize,
    pub(crate) traffic: Traffic,
    pub(crate) was_hurried: bool,
    /// Why work had too little time, or what would have given it more.
    pub(crate) more_time: Option<String>,
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub(crate) struct PhaseTime {
    pub(crate) phase: Phase,
    #[cfg_attr(feature = "serde", serde(rename = "seconds", serialize_with = "json::seconds"))]
    pub(crate) elapsed: Duration,
}

impl Report {
    pub(crate) fn new(cause: Cause, mut tally: Tally, observed: Observed) -> Self {
        let Observed { phases, hooks, untracked, traffic, was_hurried, more_time } = observed;
        // What is still running could not even be dropped.
        for (name, count) in std::mem::take(&mut tally.running) {
            *tally.cut.entry(name).or_default() += count;
        }
        // A stream that did not get its time may have had a result due.
        for (name, &count) in tally.unmarked.iter().filter(|_| was_hurried) {
            let cut = tally.cut.entry(name.clone()).or_default();
            *cut = count.max(*cut);
        }
        // More time would not have ended a stream that has no end.
        let is_unmarked = |(name, count)| tally.unmarked.get(name) >= Some(count);
        let advice = more_time.filter(|_| was_hurried || !tally.cut.iter().all(is_unmarked));
        let failures: Vec<Failure> =
            tally.failures.into_iter().map(|(name, error)| Failure { name, error }).collect();
        let hooks_succeeded = hooks.iter().all(|hook| hook.outcome == HookOutcome::Succeeded);
        let clean = tally.cut.is_empty()
            && failures.is_empty()
            && hooks_succeeded
            && traffic != Traffic::StillArriving;
        Self {
            cause,
            exit_code: u8::from(!clean),
            phases,
            counts: tally.in_stop,
            untracked,
            still_arriving: traffic != Traffic::Stopped,
            cut: Work::list(tally.cut),
            failures,
            hooks,
            unmarked: Work::list(tally.unmarked),
            advice,
        }
    }

    /// Whether no request, job or counted task was lost, nothing failed and every hook succeeded.
    ///
    /// The verdict says "stopped cleanly" only if, beside this, no task was
    /// [untracked](Self::untracked) and no request was [still arriving](Self::still_arriving).
    pub fn is_clean(&self) -> bool {
        self.exit_code == 0
    }

    /// Returns 0 if the stop was [clean](Self::is_clean), and otherwise 1.
    pub fn exit_code(&self) -> u8 {
        self.exit_code
    }

    /// What started the stop.
    pub fn cause(&self) -> &Cause {
        &self.cause
    }

    /// How long the stop took.
    pub fn elapsed(&self) -> Duration {
        self.phases.iter().map(|time| time.elapsed).sum()
    }

    /// The part of the stop spent in `phase`, over all stages. `Drained` is the hooks and the flush.
    pub fn time_in(&self, phase: Phase) -> Duration {
        self.phases.iter().filter(|time| time.phase == phase).map(|time| time.elapsed).sum()
    }

    /// How much work ended between the signal and the cut.
    pub fn finished(&self) -> usize {
        self.counts.finished
    }

    /// How much work was rejected or routed.
    pub fn refused(&self) -> usize {
        self.counts.refused
    }

    /// How many requests came on a connection just after the server had closed it. They never ran.
    /// No server can prevent that, so they do not make the stop unclean.
    pub fn too_late(&self) -> usize {
        self.counts.too_late
    }

    /// How many event streams and WebSockets were ended, so that their clients reconnect elsewhere.
    pub fn dismissed(&self) -> usize {
        self.counts.dismissed
    }

    /// How many jobs went back to their queues with no attempt used.
    pub fn handed_back(&self) -> usize {
        self.counts.handed_back
    }

    /// How many jobs failed during the stop.
    pub fn failed(&self) -> usize {
        self.counts.failed
    }

    /// How many jobs were given up on during the stop.
    pub fn buried(&self) -> usize {
        self.counts.buried
    }

    /// How many plain tasks, background tasks and threads the stop gave up waiting for. They may be work or only an
    /// idle pool, so the exit code stays 0. See [`Budget::untracked`](crate::Budget::untracked).
    pub fn untracked(&self) -> usize {
        self.untracked
    }

    /// Whether requests were still arriving when the delay had to end. That makes the stop unclean,
    /// unless they were as few as a poller sends: under three in the last 2 s.
    pub fn still_arriving(&self) -> bool {
        self.still_arriving
    }

    /// The work that was cut, left stuck or left unsettled. The commonest comes first.
    pub fn cut(&self) -> &[Work] {
        &self.cut
    }

    /// The parts that failed, the work that panicked in the stop, and the jobs that could not be
    /// settled. Each stage keeps its first hundred.
    pub fn failures(&self) -> &[Failure] {
        &self.failures
    }

    /// Each hook, in the order in which they ran.
    pub fn hooks(&self) -> &[HookReport] {
        &self.hooks
    }
}

impl Termination for Report {
    fn report(self) -> ExitCode {
        self.exit_code.into()
    }
}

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
            name: printable(&name, MAX_NAME),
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
    #[cfg_attr(feature = "serde", serde(rename = "seconds", serialize_with = "json::seconds"))]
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
                    "hook \"{name}\" ran out of time after {elapsed}; if it is only slow, give it more with `Hook::reserve`"
                )
            }
        }
    }
}

/// Where a stop stands. The progress line, the metrics and the status service all show this.
#[derive(Debug)]
pub(crate) struct Snapshot {
    pub(crate) phase: Phase,
    /// The first stage that has not drained.
    pub(crate) stage: String,
    pub(crate) readiness: Result<(), NotReady>,
    pub(crate) cause: Option<Cause>,
    pub(crate) time_left: Option<Duration>,
    pub(crate) in_flight: usize,
    pub(crate) connections: usize,
    pub(crate) in_stop: Counts,
    pub(crate) ever: Counts,
    pub(crate) cut: usize,
    /// The commonest comes first.
    pub(crate) work: Vec<Work>,
}
