//! Judges the record of a run.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use crate::findings::{self, Finding};
use crate::options::Options;
use crate::record::{Ran, Record};
use crate::request::Request;
use crate::timeline::{self, Event};
use crate::{notes, start};

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub run: u32,
    pub passed: bool,
    pub sent: usize,
    pub lost: usize,
    pub urls: Vec<Tally>,
    pub losses: Vec<Loss>,
    pub findings: Vec<Finding>,
    pub notes: Vec<String>,
    pub timeline: Vec<Event>,
    pub output: Vec<String>,
}

/// What became of the requests to one URL.
#[derive(Clone, Debug, Serialize)]
pub struct Tally {
    pub method: String,
    pub url: String,
    pub sent: usize,
    pub lost: usize,
}

#[derive(Debug, Serialize)]
pub struct Loss {
    /// The time since the signal, or since the start of the deploy.
    pub seconds: f64,
    pub time: String,
    pub url: String,
    pub what: String,
}

impl Verdict {
    /// Fails if the run shows nothing about the stop, either way.
    pub fn new(run: u32, record: &Record, then: Option<&Ran>, options: &Options) -> Result<Self> {
        let losses = record.log.losses();
        if let Some((first, failure)) =
            losses.first().filter(|(first, _)| first.ended < record.began)
        {
            bail!(start::failed_before(options, &first.path(), failure));
        }
        let findings = findings::all(record, then, options);
        // An answer that we left unread may have lain in our own buffers since before the signal.
        let was_tested = (record.log.exchanges.iter())
            .any(|exchange| exchange.ended > record.began && !exchange.was_paused());
        ensure!(
            was_tested || !findings.is_empty() || options.requests.is_empty(),
            "no request spanned or followed the {}, so this run proves nothing. \
             Add a slower URL, or raise --lag",
            if record.stop().is_some() { "signal" } else { "start of the command" }
        );
        // Each URL is due a request in the lag, so only a pause of this process leaves none.
        let has_sent = record.log.exchanges.iter().any(|exchange| exchange.began > record.began);
        ensure!(
            has_sent
                || options.lag.is_zero()
                || !findings.is_empty()
                || options.requests.is_empty(),
            "the machine was too busy for any request to be sent within --lag, so this run proves \
             nothing. Run it again, or raise --lag"
        );

        let losses = losses.into_iter().map(|(exchange, failure)| Loss {
            seconds: record.seconds(exchange.ended),
            time: humantime::format_rfc3339_millis(record.clock + (exchange.ended - record.began))
                .to_string(),
            url: exchange.request.target.to_string(),
            what: failure.to_string(),
        });
        Ok(Self {
            run,
            passed: findings.is_empty(),
            sent: record.log.exchanges.len(),
            lost: losses.len(),
            urls: options.requests.iter().map(|request| Tally::new(request, record)).collect(),
            losses: losses.collect(),
            notes: notes::all(record, &findings, options),
            findings,
            timeline: timeline::of(record, options),
            output: record.output.clone(),
        })
    }
}

impl Tally {
    fn new(request: &Arc<Request>, record: &Record) -> Self {
        let exchanges = record.log.exchanges.iter();
        let own = exchanges.filter(|exchange| Arc::ptr_eq(&exchange.request, request));
        Self {
            method: request.method.to_string(),
            url: request.target.to_string(),
            sent: own.clone().count(),
            lost: own.filter(|exchange| exchange.outcome.is_err()).count(),
        }
    }

    /// Adds up the runs, which all have the same URLs.
    pub fn of_all(verdicts: &[Verdict]) -> Vec<Self> {
        let runs = verdicts.iter().map(|verdict| verdict.urls.clone());
        let sums = runs.reduce(|mut sums, run| {
            for (sum, tally) in sums.iter_mut().zip(run) {
                sum.sent += tally.sent;
                sum.lost += tally.lost;
            }
            sums
        });
        sums.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use std::process::ExitStatus;
    use std::time::{Duration, SystemTime};

    use tokio::time::Instant;

    use super::*;
    use crate::answer::Answer;
    use crate::dial::End;
    use crate::record::{Change, Exchange, Exit, Idle, Log, Stop};

    /// Judges a clean stop that has its signal at 10,000 ms and its last request at 15,000 ms.
    /// Each pair is when one good request, or one connection's idleness, began and ended. The answer
    /// to a request that began at 0 was left unread.
    fn judge(requests: &[(u64, u64)], idle: &[(u64, u64)]) -> Result<Vec<&'static str>> {
        let (options, _) =
            Options::read(["drain-check", "localhost:1", "--", "web"].map(Into::into));
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let exchanges = requests.iter().map(|&(began, ended)| Exchange {
            request: options.requests[0].clone(),
            began: at(began),
            ended: at(ended),
            outcome: Ok(Answer { has_marked_end: true, was_paused: began == 0 }),
        });
        let idle = idle.iter().map(|&(since, end)| Idle {
            since: at(since),
            end: Some(End { at: at(end), was_announced: false }),
        });
        let exit = Exit { at: at(16_000), status: Some(ExitStatus::default()), left_behind: 0 };
        let record = Record {
            began: at(10_000),
            clock: SystemTime::now(),
            last_send: at(15_000),
            change: Change::Stop(Stop { port: None, exit }),
            log: Log { exchanges: exchanges.collect(), idle: idle.collect(), streams: Vec::new() },
            output: Vec::new(),
        };
        let verdict = Verdict::new(1, &record, None, &options)?;
        Ok(verdict.findings.iter().map(|finding| finding.kind).collect())
    }

    #[test]
    fn a_run_needs_a_request_within_the_lag() {
        let error = judge(&[(1000, 4000), (5000, 9999)], &[]).unwrap_err();
        assert!(error.to_string().contains("proves nothing"), "{error}");
        assert!(judge(&[(0, 11_000)], &[]).unwrap_err().to_string().contains("spanned"));
        let error = judge(&[(9000, 11_000)], &[]).unwrap_err();
        assert!(error.to_string().contains("too busy"), "{error}");
        assert!(judge(&[(11_000, 11_001)], &[]).unwrap().is_empty());
    }

    #[test]
    fn a_close_by_the_stop_is_told_from_one_by_a_timeout() {
        for (why, idle, is_found) in [
            ("at the signal", [(8700, 10_010), (9990, 10_010)], true),
            ("late in the lag", [(8700, 14_900), (9990, 14_900)], true),
            ("after a timeout took the older", [(8700, 9700), (9990, 10_010)], true),
            ("after the lag", [(8700, 15_100), (9990, 15_100)], false),
            ("a timeout of 2 s", [(8700, 10_700), (9990, 11_990)], false),
            ("the same, checked each second", [(8700, 11_600), (9990, 12_000)], false),
            ("no connection is ever kept", [(8700, 8800), (10_100, 10_101)], false),
        ] {
            assert_eq!(judge(&[(11_000, 11_001)], &idle).unwrap() == ["closed"], is_found, "{why}");
        }
    }
}
