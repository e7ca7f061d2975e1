//! Prints verdicts, for people or as JSON.

use std::io::{ErrorKind, Write};

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Error, Result};
use serde_json::json;

use crate::options::Options;
use crate::progress::FAINT;
use crate::shell;
use crate::text::{count, plain};
use crate::verdict::{Tally, Verdict};

const GOOD: Style = AnsiColor::Green.on_default().bold();
const BAD: Style = AnsiColor::Red.on_default().bold();
const NOTE: Style = AnsiColor::Yellow.on_default();

const SERVICE: &str = "the service's last output";
const COMMAND: &str = "the command's last output";

pub struct Reporter {
    json: bool,
    runs: u32,
    output_title: &'static str,
}

impl Reporter {
    pub fn new(options: &Options) -> Self {
        let output_title = if options.during.is_some() { COMMAND } else { SERVICE };
        Self { json: options.json, runs: options.runs, output_title }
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
            let advice = finding.advice.split_inclusive([':', '.']);
            lines.extend(advice.map(|clause| format!("{:>8}  {}", "", clause.trim())));
            lines.extend(quote("its output", &finding.output));
        }
        for note in &verdict.notes {
            lines.push(format!("{NOTE}{:>8}{NOTE:#}  {note}", "note"));
        }
        if !verdict.passed {
            lines.extend(quote(self.output_title, &verdict.output));
        }
        let run = format!(" in run {} of {}", verdict.run, self.runs);
        let run = if self.runs > 1 { run.as_str() } else { "" };
        lines.push(summary(verdict.passed, verdict.lost, verdict.sent) + run);
        to_stdout(&lines)
    }

    pub fn all_runs(&self, verdicts: &[Verdict]) -> Result<()> {
        let sent: usize = verdicts.iter().map(|verdict| verdict.sent).sum();
        let lost: usize = verdicts.iter().map(|verdict| verdict.lost).sum();
        let passed = verdicts.iter().filter(|verdict| verdict.passed).count();
        if self.json {
            let findings: Vec<_> = verdicts.iter().flat_map(|verdict| &verdict.findings).collect();
            let all = json!({
                "passed": passed == verdicts.len(),
                "sent": sent,
                "lost": lost,
                "urls": Tally::of_all(verdicts),
                "findings": findings,
                "runs": verdicts,
            });
            to_stdout(&[all.to_string()])
        } else if self.runs > 1 {
            let summary = summary(passed == verdicts.len(), lost, sent);
            to_stdout(&[format!("{summary} in all, and {passed} of {} runs passed", self.runs)])
        } else {
            Ok(())
        }
    }

    pub fn no_verdict(&self, error: &Error, output: &[String]) {
        let (title, output) = match error.downcast_ref::<shell::Failed>() {
            Some(failed) => (COMMAND, &failed.ran.output[..]),
            None => (SERVICE, output),
        };
        // Each sentence is bounded alone, so that a long URL does not push the remedy out.
        let sentences: Vec<_> =
            format!("{error:#}").split_inclusive(". ").take(8).map(plain).collect();
        let error = sentences.concat();
        let mut lines = vec![format!("{BAD}no verdict{BAD:#}: {error}")];
        lines.extend(quote(title, output));
        // There is nowhere left to report a failure.
        let _ = writeln!(anstream::stderr(), "{}", lines.join("\n"));
        if self.json {
            let all = json!({ "passed": false, "error": error, "output": output });
            let _ = to_stdout(&[all.to_string()]);
        }
    }
}

fn summary(passed: bool, lost: usize, sent: usize) -> String {
    let (style, word) = if passed { (GOOD, "passed") } else { (BAD, "failed") };
    // A worker gets no requests.
    let link = if passed || lost > 0 { ":" } else { " for the findings above, though it" };
    let losses = (sent > 0).then(|| format!("{link} lost {lost} of {}", count(sent, "request")));
    format!("{style}{word}{style:#}{}", losses.unwrap_or_default())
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
