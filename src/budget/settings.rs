//! Reads budgets from configuration files.

use std::str::FromStr;
use std::time::Duration;

use super::SetupError;
use super::parse::{self, Delay, Span};
use super::platform::{self, Platform};
use crate::drain::unquote;
use crate::os::environment::{Environment, Process};

pub(crate) const GRACE_VARIABLE: &str = "DRAIN_GRACE";
pub(crate) const DELAY_VARIABLE: &str = "DRAIN_DELAY";

const UNKNOWN_KEY: &str =
    "no such time; there are grace, delay, closing, checkpoint, cleanup, margin and untracked";

/// Who set a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Program,
    Variable,
}

/// How long a stop may take, and how that time is divided.
///
/// ```text
/// signal       5 s      6 s                24 s         25 s       29 s      30 s
///   |-- delay --|-closing-|------ work ------|-checkpoint-|-cleanup-|-margin-|
///                                                        cut     watchdog   kill
/// ```
///
/// Setting the grace is usually enough. The delay goes on while requests keep arriving. The other
/// times shrink with a short grace, and a long grace goes to the work. The budget is checked when a
/// [`Shutdown`](crate::Shutdown) is made from it.
///
/// It parses from a grace alone or from a list. With the `serde` feature it deserializes from
/// either text, from a number of seconds, or from a map with the same keys.
///
/// ```
/// # use std::time::Duration;
/// # use tower_drain::Budget;
/// let budget = Budget::new().grace(Duration::from_secs(90)).delay(Duration::from_millis(2500));
/// assert_eq!(budget, "grace=1m30s, delay=2.5".parse()?);
/// # Ok::<(), tower_drain::shutdown::SetupError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Budget {
    pub(super) grace: Option<(Span, Origin)>,
    pub(super) delay: Option<(Delay, Origin)>,
    pub(super) closing: Option<Duration>,
    pub(super) checkpoint: Option<Duration>,
    pub(super) cleanup: Option<Duration>,
    pub(super) margin: Option<Duration>,
    pub(super) untracked: Option<Duration>,
    pub(super) platform: Option<Platform>,
}

impl Budget {
    /// Creates a budget with nothing set. The grace is 30 s, unless the environment says otherwise.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the time from the signal to the platform's SIGKILL.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace: Some((Span::Bounded(grace), Origin::Program)), ..self }
    }

    /// Removes the deadline. Work and hooks run to their end, unless a second Ctrl-C cuts them.
    pub fn unbounded(self) -> Self {
        Self { grace: Some((Span::Unbounded, Origin::Program)), ..self }
    }

    /// Sets exactly how long to go on serving while readiness fails, so that the load balancer
    /// can notice.
    ///
    /// By default the delay is a [range](Self::delay_between). It starts at a sixth of the grace,
    /// or 5 s if that is less, and ends at about half of the grace.
    pub fn delay(self, delay: Duration) -> Self {
        self.delay_between(delay, delay)
    }

    /// Sets a delay that follows traffic. It lasts for `min`, and then goes on until no request
    /// has arrived for ten of their mean gaps, and at least 2 s. It ends by `max`, or sooner if the
    /// grace has no room for that. Probes, scrapes and exempt requests are not traffic.
    ///
    /// In text and in `DRAIN_DELAY`, write it as `5s..20s`.
    pub fn delay_between(self, min: Duration, max: Duration) -> Self {
        Self { delay: Some((Delay { min, max }, Origin::Program)), ..self }
    }

    /// Sets how long to wait, after the delay, for requests that are already on their way. The
    /// default is at most 1 s.
    pub fn closing(self, closing: Duration) -> Self {
        Self { closing: Some(closing), ..self }
    }

    /// Sets how long before the cut work is told to save its progress. The default is between
    /// 250 ms and 1 s.
    pub fn checkpoint(self, checkpoint: Duration) -> Self {
        Self { checkpoint: Some(checkpoint), ..self }
    }

    /// Sets the time that is kept after the cut. Up to half of it goes to handing jobs back, and
    /// the rest to hooks. The default is between 250 ms and 4 s.
    pub fn cleanup(self, cleanup: Duration) -> Self {
        Self { cleanup: Some(cleanup), ..self }
    }

    /// Sets how long before the end of the grace the watchdog ends the process. The default is
    /// between 250 ms and 1 s.
    pub fn margin(self, margin: Duration) -> Self {
        Self { margin: Some(margin), ..self }
    }

    /// Sets how long to wait, once the work has ended, for threads and for the tasks of a plain
    /// `tokio::spawn`. Each task that ends renews the time. Zero turns off both the wait and the
    /// [count](crate::Report::untracked), which is safe if all work is counted by a drain.
    ///
    /// By default, tasks from start-up get a sixth of the grace and at most 5 s. Newer ones get half
    /// of what is left and at most 25 s. A [child](crate::Shutdown::child) leaves this to its parent.
    pub fn untracked(self, untracked: Duration) -> Self {
        Self { untracked: Some(untracked), ..self }
    }

    /// Lets `DRAIN_GRACE` and `DRAIN_DELAY` override this budget, and the platform fill in what
    /// neither sets.
    ///
    /// # Errors
    ///
    /// Fails if a variable is set to something that is not a duration.
    pub fn with_env(self) -> Result<Self, SetupError> {
        self.read(&Process)
    }

    pub(super) fn read(mut self, env: &impl Environment) -> Result<Self, SetupError> {
        for (key, variable) in [("grace", GRACE_VARIABLE), ("delay", DELAY_VARIABLE)] {
            let text = env.text(variable);
            self.set(key, &text, Origin::Variable)
                .map_err(|problem| SetupError::setting(variable, &text, problem))?;
        }
        Ok(Self { platform: platform::detect(env, self.grace.is_none())?, ..self })
    }

    /// What an error calls the grace.
    pub(super) fn grace_name(&self) -> &'static str {
        if matches!(self.grace, Some((_, Origin::Variable))) { GRACE_VARIABLE } else { "grace" }
    }

    /// What an error calls the delay.
    pub(super) fn delay_name(&self) -> &'static str {
        if matches!(self.delay, Some((_, Origin::Variable))) { DELAY_VARIABLE } else { "delay" }
    }

    /// Sets the time called `key`. An empty `text` leaves it as it is.
    fn set(&mut self, key: &str, text: &str, origin: Origin) -> Result<(), &'static str> {
        let time = || parse::parse_bounded(text);
        match key {
            "grace" => self.grace = parse::parse(text)?.zip(Some(origin)).or(self.grace),
            "delay" => self.delay = Delay::parse(text)?.zip(Some(origin)).or(self.delay),
            "closing" => self.closing = time()?.or(self.closing),
            "checkpoint" => self.checkpoint = time()?.or(self.checkpoint),
            "cleanup" => self.cleanup = time()?.or(self.cleanup),
            "margin" => self.margin = time()?.or(self.margin),
            "untracked" => self.untracked = time()?.or(self.untracked),
            _ => return Err(UNKNOWN_KEY),
        }
        Ok(())
    }

    fn from_entries(
        entries: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<Self, SetupError> {
        let mut budget = Self::new();
        let mut seen = Vec::new();
        for (key, value) in entries {
            let key = unquote(key.as_ref()).to_lowercase();
            let value = value.as_ref();
            if seen.contains(&key) {
                return Err(SetupError::setting(&key, value, "this time is set twice"));
            }
            budget
                .set(&key, value, Origin::Program)
                .map_err(|problem| SetupError::setting(&key, value, problem))?;
            seen.push(key);
        }
        Ok(budget)
    }
}

impl FromStr for Budget {
    type Err = SetupError;

    fn from_str(text: &str) -> Result<Self, SetupError> {
        if !text.contains('=') {
            return Self::from_entries([("grace", text)]);
        }
        let items = text.split([',', ';', '\n', '\r']).filter(|item| !unquote(item).is_empty());
        let entries: Option<Vec<(&str, &str)>> = items.map(|item| item.split_once('=')).collect();
        Self::from_entries(entries.ok_or_else(|| {
            SetupError::setting("budget", text, "write it as grace=30s, delay=1.5s")
        })?)
    }
}

#[cfg(feature = "serde")]
mod deserialize {
    use std::collections::BTreeMap;

    use serde::Deserialize;
    use serde::de::{Deserializer, Error};

    use super::Budget;

    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a grace such as 30 or \"30s\", or a map of such times")]
    enum Written {
        Time(Option<Time>),
        Map(BTreeMap<String, Option<Time>>),
    }

    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Time {
        Text(String),
        Seconds(f64),
    }

    /// Numbers become text, so that one parser judges everything.
    fn text(time: Option<Time>) -> String {
        match time {
            Some(Time::Text(text)) => text,
            Some(Time::Seconds(seconds)) => ((seconds * 1e6).round() / 1e6).to_string(),
            None => String::new(),
        }
    }

    impl<'de> Deserialize<'de> for Budget {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            let budget = match Written::deserialize(deserializer)? {
                Written::Time(time) => text(time).parse(),
                Written::Map(map) => {
                    Self::from_entries(map.into_iter().map(|(key, time)| (key, text(time))))
                }
            };
            budget.map_err(D::Error::custom)
        }
    }
}
