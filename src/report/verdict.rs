//! The last line of a stop.

use std::error::Error;
use std::fmt;

use super::entries::{HookOutcome, HookReport, Work};
use super::summary::Report;
use super::words::WorkList;
use crate::budget::duration::rounded;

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
            too_late = self.too_late(),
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
        let how = if self.is_clean() { "cleanly" } else { "uncleanly" };
        write!(f, "stopped {how} in {} ({}): ", rounded(self.elapsed()), self.cause())?;
        write!(f, "{} finished, {} refused", self.finished(), self.refused())?;
        let rarer = [
            (self.dismissed(), "dismissed"),
            (self.handed_back(), "handed back"),
            (self.failed(), "failed"),
            (self.buried(), "buried"),
            (self.too_late(), "too late"),
        ];
        for (count, what) in rarer.into_iter().filter(|&(count, _)| count > 0) {
            write!(f, ", {count} {what}")?;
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
