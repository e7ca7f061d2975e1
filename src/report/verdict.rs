//! The words of a stop: the progress line, the verdict and its advice.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt;

use super::{HookOutcome, HookReport, Report, Snapshot, Work};
use crate::budget::parse::rounded;
use crate::budget::plan::Plan;
use crate::budget::settings::{DELAY_VARIABLE, GRACE_VARIABLE, Origin};
use crate::drain::WorkKind;

const FAILURES_SHOWN: usize = 3;

impl Report {
    /// Turns an unclean stop into an error, for a `main` that does not return the report itself.
    ///
    /// ```no_run
    /// #[tokio::main]
    /// async fn main() -> anyhow::Result<()> {
    ///     let shutdown = tower_drain::Shutdown::from_env()?;
    ///     Ok(shutdown.run().await.into_result()?)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails unless the stop was [clean](Self::is_clean).
    pub fn into_result(self) -> Result<(), UncleanStop> {
        if self.is_clean() { Ok(()) } else { Err(UncleanStop(self.to_string())) }
    }

    /// Logs the figures as fields for programs to read, and then the verdict for people.
    pub(crate) fn log(&self, child: Option<&str>) {
        if !self.unmarked.is_empty() {
            crate::log::warn(&format!(
                "shutdown: a deploy waits until its deadline for {}; if such a stream has no end of \
                 its own and no calls run over it, put `Endless::new()` in its response's \
                 extensions, or use `endless_if`",
                WorkList(&self.unmarked)
            ));
        }
        log!(
            info,
            target: "tower_drain",
            child,
            exit_code = self.exit_code(),
            cause = %self.cause(),
            seconds = self.elapsed().as_secs_f64(),
            finished = self.finished(),
            refused = self.refused(),
            dismissed = self.dismissed(),
            handed_back = self.handed_back(),
            failed = self.failed(),
            buried = self.buried(),
            too_late = self.too_late(),
            untracked = self.untracked(),
            still_arriving = self.still_arriving(),
            cut = self.cut().iter().map(Work::count).sum::<usize>(),
            failures = self.failures().len() + self.failed_hooks().count(),
            "shutdown: totals"
        );
        let subject = child.map(|name| format!("{name} ")).unwrap_or_default();
        if self.is_clean() {
            log!(info, target: "tower_drain", "{subject}{self}");
        } else {
            crate::log::error(&format!("{subject}{self}"));
        }
    }

    fn failed_hooks(&self) -> impl Iterator<Item = &HookReport> {
        self.hooks().iter().filter(|hook| *hook.outcome() != HookOutcome::Succeeded)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = match self.is_clean() {
            false => " uncleanly",
            true if self.untracked() > 0 || self.still_arriving() => "",
            true => " cleanly",
        };
        write!(f, "stopped{how} in {} ({}): ", rounded(self.elapsed()), self.cause())?;
        write!(f, "{} finished, {} refused", self.finished(), self.refused())?;
        let rarer = [
            (self.dismissed(), "dismissed"),
            (self.handed_back(), "handed back"),
            (self.failed(), "failed"),
            (self.buried(), "buried"),
            (self.too_late(), "too late"),
            (self.untracked(), "untracked"),
        ];
        for (count, what) in rarer.into_iter().filter(|&(count, _)| count > 0) {
            write!(f, ", {count} {what}")?;
        }
        if self.still_arriving() {
            f.write_str("; requests were still arriving when the delay ended")?;
        }
        if !self.cut().is_empty() {
            write!(f, "; cut {}", WorkList(self.cut()))?;
            if let Some(advice) = &self.advice {
                write!(f, "; {advice}")?;
            }
        }
        let failures = self
            .failures()
            .iter()
            .map(|failure| format!("{} failed: {}", failure.name(), failure.error()));
        let mut problems: Vec<String> =
            failures.chain(self.failed_hooks().map(HookReport::to_string)).collect();
        problems.dedup();
        for problem in problems.iter().take(FAILURES_SHOWN) {
            write!(f, "; {problem}")?;
        }
        match problems.len().saturating_sub(FAILURES_SHOWN) {
            0 => Ok(()),
            more => write!(f, "; and {more} more failures"),
        }
    }
}

/// A stop lost work, or a part of it failed. [`Report::into_result`] returns this error, and its
/// message is the verdict.
#[derive(Clone, PartialEq, Eq)]
pub struct UncleanStop(String);

impl fmt::Display for UncleanStop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// This is the same as `Display`, because `main` prints it when it returns the error.
impl fmt::Debug for UncleanStop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for UncleanStop {}

pub(crate) const NAMES_SHOWN: usize = 5;

pub(crate) fn counted(count: usize, noun: impl fmt::Display) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Writes work as "3 requests, 1 job (GET /export x3, resize 17)".
struct WorkList<'a>(&'a [Work]);

impl fmt::Display for WorkList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("nothing");
        }
        let mut kinds = BTreeMap::<WorkKind, usize>::new();
        for work in self.0 {
            *kinds.entry(work.kind()).or_default() += work.count();
        }
        let plural = |(kind, count)| counted(count, kind);
        let (shown, rest) = self.0.split_at(self.0.len().min(NAMES_SHOWN));
        let mut names: Vec<String> = shown
            .iter()
            .map(|work| {
                if work.count() == 1 {
                    work.name().to_owned()
                } else {
                    format!("{} x{}", work.name(), work.count())
                }
            })
            .collect();
        if !rest.is_empty() {
            names.push(format!("and {} more", rest.iter().map(Work::count).sum::<usize>()));
        }
        write!(
            f,
            "{} ({})",
            kinds.into_iter().map(plural).collect::<Vec<_>>().join(", "),
            names.join(", ")
        )
    }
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

/// Whose stop it is. Only that of a process is bound by a platform and set by variables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Process,
    Embedded,
}

/// Says how to get a longer grace.
pub(crate) fn longer_grace(plan: &Plan, scope: Scope) -> String {
    let now = plan.grace.map(|grace| format!(" (now {grace:?})")).unwrap_or_default();
    if let Some(variable) = plan.stated_in() {
        return format!("raise {variable}{now}");
    }
    let raise = format!("raise {GRACE_VARIABLE}{now} together with");
    match plan.platform.map(|platform| (platform, platform.setting)) {
        _ if scope == Scope::Embedded => format!("raise the budget's grace{now}"),
        Some((platform, Some(setting))) => format!("{raise} {}'s {setting}", platform.name),
        Some((platform, None)) => format!(
            "{} allows no more than {:?}, so shorten or checkpoint the work",
            platform.name, platform.grace
        ),
        None => format!("{raise} the platform's grace period"),
    }
}

/// Says how to get a longer delay.
pub(crate) fn longer_delay(plan: &Plan, scope: Scope) -> String {
    let grace_is_fixed = plan.platform.is_some_and(|platform| platform.setting.is_none());
    match plan.delay_origin {
        _ if plan.delay_is_capped && !grace_is_fixed => longer_grace(plan, scope),
        Some(Origin::Program) | None if scope == Scope::Embedded => {
            format!("raise the budget's delay (now {})", plan.delay)
        }
        _ => format!("raise {DELAY_VARIABLE} (now {})", plan.delay),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::drain::{Name, Tally};
    use crate::report::{Cause, Observed};

    const STREAM: Name = (WorkKind::Request, std::borrow::Cow::Borrowed("GET /chat"));

    fn verdict(tally: Tally) -> String {
        let observed = Observed { more_time: Some("raise it".to_owned()), ..Observed::default() };
        Report::new(Cause::Parent, tally, observed).to_string()
    }

    #[test]
    fn a_longer_grace_is_advised_unless_all_that_was_cut_is_unmarked_streams() {
        for (cut, is_advised) in [(1, false), (2, false), (3, true)] {
            let unmarked = [(STREAM, 2)].into();
            let line = verdict(Tally { cut: [(STREAM, cut)].into(), unmarked, ..Tally::default() });
            assert_eq!(line.ends_with("raise it"), is_advised, "{line}");
        }
    }

    #[test]
    fn what_did_not_finish_is_counted_apart_and_leaves_the_stop_clean() {
        let mut tally = Tally::default();
        let counts = &mut tally.in_stop;
        (counts.dismissed, counts.handed_back, counts.failed, counts.buried) = (1, 2, 4, 3);
        let line = verdict(tally);
        let counts = "0 finished, 0 refused, 1 dismissed, 2 handed back, 4 failed, 3 buried";
        assert!(line.starts_with("stopped cleanly") && line.ends_with(counts), "{line}");
    }
}
