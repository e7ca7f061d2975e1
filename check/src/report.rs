//! Prints progress and verdicts, for people or as JSON.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::pin::pin;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Error, Result};
use serde_json::json;
use tokio::time::{Instant, timeout};

use crate::options::Options;
use crate::output::plain;
use crate::verdict::{Verdict, count};

const GOOD: Style = AnsiColor::Green.on_default().bold();
const BAD: Style = AnsiColor::Red.on_default().bold();
const NOTE: Style = AnsiColor::Yellow.on_default();
const FAINT: Style = Style::new().dimmed();

const REMINDER: Duration = Duration::from_secs(10);

pub struct Reporter {
    json: bool,
    runs: u32,
}

impl Reporter {
    pub fn new(options: &Options) -> Self {
        Self { json: options.json, runs: options.runs }
    }

    pub fn progress(&self, text: impl Display) {
        if !self.json {
            to_stderr(&[format!("{FAINT}{text}{FAINT:#}")]);
        }
    }

    /// Says what is being waited for, and says so again from time to time.
    pub async fn during<T>(&self, what: &str, work: impl Future<Output = T>) -> T {
        self.progress(what);
        let began = Instant::now();
        let mut work = pin!(work);
        loop {
            match timeout(REMINDER, &mut work).await {
                Ok(result) => return result,
                Err(_) => {
                    self.progress(format!("still waiting, after {}s", began.elapsed().as_secs()))
                }
            }
        }
    }

    pub fn run(&self, verdict: &Verdict) -> Result<()> {
        if self.json {
            return Ok(());
        }
        let mut lines = Vec::new();
        for event in &verdict.timeline {
            lines.push(format!("{:>7.2}s  {}", event.seconds, event.what));
        }
        for finding in &verdict.findings {
            lines.push(format!("{BAD}{:>8}{BAD:#}  {}.", finding.kind, finding.what));
            let advice = finding.advice.split_inclusive(':');
            lines.extend(advice.map(|clause| format!("{:>8}  {}", "", clause.trim())));
            lines.extend(quote("its output", &finding.output));
        }
        for note in &verdict.notes {
            lines.push(format!("{NOTE}{:>8}{NOTE:#}  {note}", "note"));
        }
        if !verdict.passed() {
            lines.extend(quote("the service's last output", &verdict.output));
        }
        let run = format!(" in run {} of {}", verdict.run, self.runs);
        let run = if self.runs > 1 { run.as_str() } else { "" };
        lines.push(summary(verdict.passed(), verdict.lost, verdict.sent) + run);
        to_stdout(&lines)
    }

    pub fn all_runs(&self, verdicts: &[Verdict]) -> Result<()> {
        let sent: usize = verdicts.iter().map(|verdict| verdict.sent).sum();
        let lost: usize = verdicts.iter().map(|verdict| verdict.lost).sum();
        let passed = verdicts.iter().filter(|verdict| verdict.passed()).count();
        if self.json {
            let findings: Vec<_> = verdicts.iter().flat_map(|verdict| &verdict.findings).collect();
            let all = json!({ "sent": sent, "lost": lost, "findings": findings, "runs": verdicts });
            to_stdout(&[all.to_string()])
        } else if self.runs > 1 {
            let summary = summary(passed == verdicts.len(), lost, sent);
            to_stdout(&[format!("{summary} in all, and {passed} of {} runs passed", self.runs)])
        } else {
            Ok(())
        }
    }

    pub fn no_verdict(&self, error: &Error, output: &[String]) {
        let error = plain(&format!("{error:#}"));
        let mut lines = vec![format!("{BAD}no verdict{BAD:#}: {error}")];
        lines.extend(quote("the service's last output", output));
        to_stderr(&lines);
        if self.json {
            let _ = to_stdout(&[json!({ "error": error, "output": output }).to_string()]);
        }
    }
}

fn summary(passed: bool, lost: usize, sent: usize) -> String {
    let (style, word) = if passed { (GOOD, "passed") } else { (BAD, "failed") };
    format!("{style}{word}{style:#}: lost {lost} of {}", count(sent, "request"))
}

/// The bar keeps the service's lines from passing for ours.
fn quote(title: &str, lines: &[String]) -> Vec<String> {
    let title = (!lines.is_empty()).then(|| format!("{FAINT}{title}:{FAINT:#}"));
    title.into_iter().chain(lines.iter().map(|line| format!("  | {line}"))).collect()
}

fn to_stdout(lines: &[String]) -> Result<()> {
    match writeln!(anstream::stdout(), "{}", lines.join("\n")) {
        // A reader that has left, as `head` does, changes no verdict.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the report"),
    }
}

fn to_stderr(lines: &[String]) {
    // There is nowhere left to report a failure.
    let _ = writeln!(anstream::stderr(), "{}", lines.join("\n"));
}
