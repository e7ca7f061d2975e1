//! The report of a stop that has ended.

use std::process::{ExitCode, Termination};
use std::time::Duration;

use super::cause::Cause;
use super::entries::{Failure, HookOutcome, HookReport, Work};
use crate::drain::{Phase, Tally};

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
    finished: usize,
    refused: usize,
    too_late: usize,
    dismissed: usize,
    handed_back: usize,
    failed: usize,
    buried: usize,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(super) unmarked: Vec<Work>,
    cut: Vec<Work>,
    failures: Vec<Failure>,
    hooks: Vec<HookReport>,
    /// Why work was cut, or what would have given it more time.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(super) advice: Option<String>,
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub(crate) struct PhaseTime {
    pub(crate) phase: Phase,
    #[cfg_attr(
        feature = "serde",
        serde(rename = "seconds", serialize_with = "super::seconds::serialize")
    )]
    pub(crate) elapsed: Duration,
}

impl Report {
    pub(crate) fn new(
        cause: Cause,
        phases: Vec<PhaseTime>,
        mut tally: Tally,
        hooks: Vec<HookReport>,
        advice: Option<String>,
    ) -> Self {
        // What is still running could not even be dropped.
        for (name, count) in tally.running {
            *tally.cut.entry(name).or_default() += count;
        }
        // More time would not have ended a stream that has no end.
        let is_unmarked = |(name, count)| tally.unmarked.get(name) >= Some(count);
        let advice = advice.filter(|_| !tally.cut.iter().all(is_unmarked));
        let failures: Vec<Failure> =
            tally.failures.into_iter().map(|(name, error)| Failure { name, error }).collect();
        let hooks_succeeded = hooks.iter().all(|hook| hook.outcome == HookOutcome::Succeeded);
        let clean = tally.cut.is_empty() && failures.is_empty() && hooks_succeeded;
        Self {
            cause,
            exit_code: u8::from(!clean),
            phases,
            finished: tally.finished,
            refused: tally.refused,
            too_late: tally.too_late,
            dismissed: tally.dismissed,
            handed_back: tally.handed_back,
            failed: tally.failed,
            buried: tally.buried,
            unmarked: Work::list(tally.unmarked),
            cut: Work::list(tally.cut),
            failures,
            hooks,
            advice,
        }
    }

    /// Whether nothing was cut, nothing failed and every hook succeeded.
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
        self.finished
    }

    /// How much work was rejected or routed.
    pub fn refused(&self) -> usize {
        self.refused
    }

    /// How many requests came on a connection just after the server had closed it. They never ran.
    /// No server can prevent that, so they do not make the stop unclean.
    pub fn too_late(&self) -> usize {
        self.too_late
    }

    /// How many event streams and WebSockets were ended, so that their clients reconnect elsewhere.
    pub fn dismissed(&self) -> usize {
        self.dismissed
    }

    /// How many jobs went back to their queues with no attempt used.
    pub fn handed_back(&self) -> usize {
        self.handed_back
    }

    /// How many jobs failed during the stop.
    pub fn failed(&self) -> usize {
        self.failed
    }

    /// How many jobs were given up on during the stop.
    pub fn buried(&self) -> usize {
        self.buried
    }

    /// The work that was cut, left stuck or left unsettled. The commonest comes first.
    pub fn cut(&self) -> &[Work] {
        &self.cut
    }

    /// The servers and tasks that failed, and the first hundred jobs that could not be settled.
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
