//! What happened in one run, as plain data.

use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::answer::{Failure, Outcome};
use crate::dial::End;
use crate::request::Request;

/// Two events this close together count as one, since each is seen from outside.
pub const MOMENT: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct Record {
    /// When the signal was sent, or the deploy's command was started.
    pub began: Instant,
    /// The same moment, by the clock that logs use.
    pub clock: SystemTime,
    pub last_send: Instant,
    pub change: Change,
    pub log: Log,
    /// The last lines of the service, or of the deploy's command.
    pub output: Vec<String>,
}

/// What was done to the service.
#[derive(Debug)]
pub enum Change {
    Stop(Stop),
    Deploy { ended: Instant },
}

#[derive(Debug)]
pub struct Stop {
    /// A worker has none.
    pub port: Option<Port>,
    pub exit: Exit,
}

/// What was seen of the first URL's port, and of the probe.
#[derive(Debug)]
pub struct Port {
    pub readiness: Readiness,
    /// The last moment at which it was seen to be open.
    pub last_open: Instant,
    /// It was open when the process had ended, or was about to be killed.
    pub was_left_open: bool,
}

#[derive(Debug)]
pub enum Readiness {
    /// It did not pass before the signal, so it was not watched.
    Absent(Failure),
    /// It passed for as long as the service could be reached.
    NeverFailed,
    Failed(Instant, Failure),
}

#[derive(Debug)]
pub struct Exit {
    pub at: Instant,
    /// This is `None` if the process outlasted its time, and was killed.
    pub status: Option<ExitStatus>,
    pub left_behind: usize,
}

/// How a shell command ended, and what it printed.
#[derive(Debug)]
pub struct Ran {
    pub status: Option<ExitStatus>,
    pub output: Vec<String>,
}

/// All that the clients saw.
#[derive(Debug, Default)]
pub struct Log {
    pub exchanges: Vec<Exchange>,
    pub idle: Vec<Idle>,
    /// When each stream of `--open` ended, and how.
    pub streams: Vec<(Instant, String)>,
}

#[derive(Debug)]
pub struct Exchange {
    pub request: Arc<Request>,
    pub began: Instant,
    pub ended: Instant,
    pub outcome: Outcome,
}

/// A kept-alive connection, from its last answer on.
#[derive(Debug)]
pub struct Idle {
    pub since: Instant,
    /// This is `None` if it outlasted the run.
    pub end: Option<End>,
}

impl Record {
    pub fn stop(&self) -> Option<&Stop> {
        match &self.change {
            Change::Stop(stop) => Some(stop),
            Change::Deploy { .. } => None,
        }
    }

    /// The time from the signal, or from the start of the deploy, to the millisecond.
    pub fn seconds(&self, at: Instant) -> f64 {
        let millis = |from: Instant, to: Instant| (to - from).as_millis() as f64;
        (millis(self.began, at) - millis(at, self.began)) / 1000.0
    }
}

impl Log {
    pub fn answered(&self) -> usize {
        self.exchanges.iter().filter(|exchange| exchange.outcome.is_ok()).count()
    }

    pub fn in_flight(&self, at: Instant) -> usize {
        let spans = |exchange: &&Exchange| exchange.began < at && at < exchange.ended;
        self.exchanges.iter().filter(spans).count()
    }

    /// The requests that got no good answer, the earliest first.
    pub fn losses(&self) -> Vec<(&Exchange, &Failure)> {
        let exchanges = self.exchanges.iter();
        let mut losses: Vec<_> = exchanges
            .filter_map(|exchange| Some((exchange, exchange.outcome.as_ref().err()?)))
            .collect();
        losses.sort_by_key(|(exchange, _)| exchange.ended);
        losses
    }
}

impl Exchange {
    pub fn path(&self) -> String {
        self.request.target.path()
    }

    pub fn was_paused(&self) -> bool {
        self.outcome.as_ref().is_ok_and(|answer| answer.was_paused)
    }
}
