//! Checks a budget, and fills in the times that it leaves out.

use std::fmt;
use std::time::Duration;

use super::parse::{Delay, REVERSED, Span, TOO_LONG};
use super::platform::Platform;
use super::settings::{Budget, DELAY_VARIABLE, GRACE_VARIABLE, Origin};
use super::{DEFAULT_GRACE, LONG_WAIT, LONGEST, MIN_GRACE, MIN_SHARE, PROPER_GRACE, SetupError};
use crate::drain::Schedule;

/// A budget with every time known and checked.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// This is `None` if the grace is unbounded.
    pub(crate) grace: Option<Duration>,
    pub(crate) delay: Delay,
    pub(super) closing: Duration,
    pub(super) checkpoint: Duration,
    pub(crate) cleanup: Duration,
    pub(super) margin: Duration,
    pub(crate) patience: Patience,
    pub(crate) platform: Option<Platform>,
    grace_origin: Option<Origin>,
    /// This is `None` if nobody set the delay.
    pub(crate) delay_origin: Option<Origin>,
    /// Whether the longest delay is all that the grace has room for.
    pub(crate) delay_is_capped: bool,
    /// Says why the grace is too short for a proper stop, if it is.
    pub(crate) shortfall: Option<String>,
}

/// How long a stop waits for tasks that it cannot name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Patience {
    /// For those from start-up, and for threads. Each task that ends renews it.
    pub(crate) short: Duration,
    /// For those that were spawned since.
    pub(crate) long: Duration,
}

/// A file watcher that waits for longer is felt at each save.
const DEVELOPERS_PATIENCE: Duration = Duration::from_millis(500);

impl Plan {
    /// A budget that contradicts itself is refused. A grace that is imposed from outside is not,
    /// however short it is: a service that stops badly is better than one that does not start.
    pub(crate) fn new(budget: &Budget) -> Result<Self, SetupError> {
        let (grace, is_imposed) = match (budget.grace, budget.platform) {
            (Some((Span::Unbounded, _)), _) => (None, false),
            (Some((Span::Bounded(grace), origin)), _) => (Some(grace), origin == Origin::Variable),
            (None, Some(platform)) => (Some(platform.grace), true),
            (None, None) => (Some(DEFAULT_GRACE), false),
        };
        check_each(budget, grace)?;
        let Some(grace) = grace.filter(|_| is_imposed) else { return Self::divide(budget, grace) };

        let planned = Some(grace.max(MIN_GRACE));
        let both_are_variables =
            budget.grace.is_some() && matches!(budget.delay, Some((_, Origin::Variable)));
        let Budget { grace: setting, platform, untracked, .. } = *budget;
        let defaults = Budget { grace: setting, platform, untracked, ..Budget::new() };
        let (plan, problem) = match Self::divide(budget, planned) {
            Ok(plan) if grace >= PROPER_GRACE => return Ok(plan),
            Ok(plan) => (plan, "a proper stop"),
            Err(error) if both_are_variables => return Err(error),
            Err(_) => {
                (Self::divide(&defaults, planned)?, "the times that were set, so they are ignored")
            }
        };
        let shortfall = format!("a grace of {grace:?} is too short for {problem}");
        Ok(Self { shortfall: Some(shortfall), ..plan })
    }

    fn divide(budget: &Budget, grace: Option<Duration>) -> Result<Self, SetupError> {
        // The defaults are shares of the grace that stop growing at the default grace.
        let scale = grace.map_or(DEFAULT_GRACE, |grace| grace.min(DEFAULT_GRACE));
        let least = match budget.grace {
            Some((_, Origin::Program)) => MIN_SHARE,
            _ => MIN_SHARE.min(scale / 4),
        };
        let margin = budget.margin.unwrap_or((scale / 30).max(least));
        let checkpoint = budget.checkpoint.unwrap_or((scale / 30).max(least));
        let cleanup = budget.cleanup.unwrap_or((scale * 4 / 30).max(least));
        let ending = checkpoint + cleanup + margin;
        // Whole milliseconds make the limit in an error the very limit that is enforced.
        let room = grace.map_or(Duration::MAX, |grace| whole_millis(grace.saturating_sub(ending)));

        let shown = grace.unwrap_or_default();
        if room.is_zero() {
            let problem = format!(
                "leaves no time for work: the checkpoint, cleanup and margin take {ending:?}"
            );
            return Err(SetupError::setting(budget.grace_name(), &format!("{shown:?}"), problem));
        }
        let too_long = |name, value: String, limit: Duration| {
            let problem = format!(
                "leaves no time for work in a grace of {shown:?}; keep it under {limit:?}, or raise {GRACE_VARIABLE}"
            );
            SetupError::setting(name, &value, problem)
        };

        let mut delay = match (budget.delay, budget.platform) {
            (Some((delay, _)), _) => delay,
            (None, Some(platform)) if platform.removes_traffic_first => Delay::NONE,
            (None, _) => Delay::exact((scale / 6).min(room / 2)),
        };
        if delay.min >= room {
            return Err(too_long(budget.delay_name(), delay.as_written(), room));
        }
        // The long end of a range is only a limit, so it gives way to the closing and some work.
        let spare = (room - delay.min).saturating_sub(budget.closing.unwrap_or_default());
        let longest = delay.min + (spare - (spare / 2).min(Schedule::DEFAULT_CLOSING * 2));
        let delay_is_capped = delay.max > longest || (budget.delay.is_none() && grace.is_some());
        delay.max = delay.max.min(longest);
        let left = room - delay.max;
        let closing = budget.closing.unwrap_or(Schedule::DEFAULT_CLOSING.min(left / 2));
        if closing >= left {
            return Err(too_long("closing", format!("{closing:?}"), left));
        }
        if budget.delay.is_none() {
            // Traffic that never ends must leave some time for work, even with no deadline.
            let half = grace.unwrap_or(DEFAULT_GRACE) / 2;
            delay.max += (half - delay.min).min((left - closing) / 3 * 2);
        }
        Ok(Self {
            grace,
            delay,
            closing,
            checkpoint,
            cleanup,
            margin,
            patience: Patience {
                short: budget.untracked.unwrap_or(scale / 6),
                long: budget.untracked.unwrap_or(LONG_WAIT),
            },
            platform: budget.platform,
            grace_origin: budget.grace.map(|(_, origin)| origin),
            delay_origin: budget.delay.map(|(_, origin)| origin),
            delay_is_capped,
            shortfall: None,
        })
    }

    /// The plan for a build that its developer is about to replace.
    pub(crate) fn for_developer(&self) -> Self {
        let Patience { short, .. } = self.patience;
        let patience = Patience { short: short.min(DEVELOPERS_PATIENCE), long: short };
        Self { patience, ..self.without_delay() }
    }

    /// Whether the platform is known to put a load balancer in front of the process.
    pub(crate) fn is_orchestrated(&self) -> bool {
        self.platform.is_some_and(|platform| platform.is_orchestrator)
    }

    pub(crate) fn without_delay(&self) -> Self {
        Self { delay: Delay::NONE, ..self.clone() }
    }

    /// This plan if it fits in `limit`, and otherwise the default plan for that grace.
    #[cfg(windows)]
    pub(crate) fn within(&self, limit: Duration) -> Self {
        match Self::new(&Budget::new().grace(limit)) {
            Ok(shorter) if self.grace.is_none_or(|grace| grace > limit) => shorter,
            _ => self.clone(),
        }
    }

    fn source(&self, origin: Option<Origin>, variable: &str) -> String {
        match (origin, self.platform) {
            (Some(Origin::Variable), _) => format!("from {variable}"),
            (Some(Origin::Program), _) => "set by the program".to_owned(),
            (None, Some(platform)) => format!("the default for {}", platform.name),
            (None, None) => "the default".to_owned(),
        }
    }

    /// The variable in which the platform stated the grace, if that is the grace in use.
    pub(crate) fn stated_in(&self) -> Option<&'static str> {
        self.platform?.stated_in.filter(|_| self.grace_origin.is_none())
    }
}

/// Refuses a time that is wrong in any grace.
fn check_each(budget: &Budget, grace: Option<Duration>) -> Result<(), SetupError> {
    let delay = budget.delay.map(|(delay, _)| delay);
    if let Some(delay) = delay.filter(|delay| delay.min > delay.max) {
        return Err(SetupError::setting(budget.delay_name(), &delay.as_written(), REVERSED));
    }
    let times = [
        (budget.grace_name(), grace),
        (budget.delay_name(), delay.map(|delay| delay.max)),
        ("closing", budget.closing),
        ("checkpoint", budget.checkpoint),
        ("cleanup", budget.cleanup),
        ("margin", budget.margin),
        ("untracked", budget.untracked),
    ];
    match times.into_iter().find(|&(_, time)| time > Some(LONGEST)) {
        Some((name, Some(time))) => Err(SetupError::setting(name, &format!("{time:?}"), TOO_LONG)),
        _ => Ok(()),
    }
}

fn whole_millis(time: Duration) -> Duration {
    Duration::from_secs(time.as_secs()) + Duration::from_millis(time.subsec_millis().into())
}

/// The line that says which budget holds, and where it came from.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let grace = self.grace.map_or("unbounded".to_owned(), |grace| format!("{grace:?}"));
        let grace_source = match self.stated_in() {
            Some(variable) => format!("from {variable}"),
            None => self.source(self.grace_origin, GRACE_VARIABLE),
        };
        let delay_source = self.source(self.delay_origin, DELAY_VARIABLE);
        write!(f, "grace {grace} ({grace_source}), delay {} ({delay_source})", self.delay)
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;

    use super::*;
    use crate::os::environment::Environment;

    /// Words such as `NAME`, `NAME=value`, `/file`, `terminal` and `parent=1`. The process is 77.
    struct Fake(&'static str);

    impl Environment for Fake {
        fn var(&self, name: &str) -> Option<OsString> {
            let mut pairs =
                self.0.split(' ').map(|word| word.split_once('=').unwrap_or((word, "1")));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        }

        fn has_file(&self, path: &str) -> bool {
            self.var(path).is_some()
        }

        fn is_terminal(&self) -> bool {
            self.has_file("terminal")
        }

        fn id(&self) -> u32 {
            77
        }

        fn parent_id(&self) -> Option<u32> {
            self.text("parent").parse().ok()
        }
    }

    fn plan(budget: Budget, environment: &'static str) -> Result<Plan, SetupError> {
        Plan::new(&budget.read(&Fake(environment))?)
    }

    fn line(budget: Budget, environment: &'static str) -> String {
        plan(budget, environment).map_or_else(|error| error.to_string(), |plan| plan.to_string())
    }

    #[test]
    fn each_platform_gives_its_grace_and_delay_even_where_markers_overlap() {
        for (environment, name, grace, delay) in [
            ("KUBERNETES_SERVICE_HOST /.dockerenv", "Kubernetes", "30s", "5s to 15s"),
            ("KUBERNETES_SERVICE_HOST K_SERVICE", "Knative", "270s", "0s to 135s"),
            ("KUBERNETES_SERVICE_HOST RENDER", "Render", "30s", "0s to 15s"),
            ("DYNO", "Heroku", "30s", "5s to 15s"),
            ("DYNO /.dockerenv", "Dokku", "30s", "5s to 15s"),
            ("K_SERVICE", "Cloud Run", "10s", "0s to 4.7s"),
            ("CLOUD_RUN_JOB", "Cloud Run", "10s", "0s to 4.7s"),
            ("CLOUD_RUN_WORKER_POOL", "Cloud Run", "10s", "0s to 4.7s"),
            ("CF_INSTANCE_GUID", "Cloud Foundry", "10s", "1.7s to 5s"),
            ("ECS_CONTAINER_METADATA_URI_V4 /.dockerenv", "ECS", "30s", "0s to 15s"),
            ("FLY_APP_NAME", "Fly", "5s", "833ms to 2.2s"),
            ("FLY_APP_NAME SUPERVISOR_ENABLED", "Fly", "5s", "833ms to 2.2s"),
            ("NOMAD_ALLOC_ID INVOCATION_ID", "Nomad", "5s", "833ms to 2.2s"),
            ("SYSTEMD_EXEC_PID=77 RENDER=", "systemd", "90s", "5s to 45s"),
            ("SYSTEMD_EXEC_PID=76 DRAIN_PREDECESSOR=76 parent=76", "systemd", "90s", "5s to 45s"),
            ("INVOCATION_ID parent=1", "systemd", "90s", "5s to 45s"),
            ("INVOCATION_ID SUPERVISOR_ENABLED", "supervisord", "10s", "1.7s to 5s"),
            ("KUBERNETES_SERVICE_HOST pm_id=0", "pm2", "1.6s", "267ms to 461ms"),
            ("/.dockerenv INVOCATION_ID", "Docker", "10s", "1.7s to 5s"),
            ("/run/.containerenv", "Podman", "10s", "1.7s to 5s"),
        ] {
            let expected = format!(
                "grace {grace} (the default for {name}), delay {delay} (the default for {name})"
            );
            assert_eq!(line(Budget::new(), environment), expected);
        }
    }

    #[test]
    fn a_marker_that_was_only_inherited_is_ignored() {
        for environment in [
            "INVOCATION_ID parent=76",
            "INVOCATION_ID SYSTEMD_EXEC_PID=76 parent=1",
            "INVOCATION_ID parent=1 terminal",
            "SYSTEMD_EXEC_PID=75 DRAIN_PREDECESSOR=75 parent=76",
            "pm_id=0 terminal",
        ] {
            let expected = "grace 30s (the default), delay 5s to 15s (the default)";
            assert_eq!(line(Budget::new(), environment), expected, "{environment}");
        }
    }

    #[test]
    fn a_platform_that_states_its_grace_is_believed() {
        for (environment, start) in [
            ("RAILWAY_DEPLOYMENT_ID RAILWAY_DEPLOYMENT_DRAINING_SECONDS=45", "grace 45s (from RAI"),
            ("pm_id=0 kill_timeout=8000", "grace 8s (from kill_timeout)"),
            ("pm_id=0 kill_timeout=soon", "kill_timeout=\"soon\": not a duration"),
            ("pm_id=0 kill_timeout=soon DRAIN_GRACE=9", "grace 9s (from DRAIN_GRACE)"),
        ] {
            let line = line(Budget::new(), environment);
            assert!(line.starts_with(start), "{line}");
        }
    }

    #[test]
    fn variables_win_over_code_and_code_over_the_platform() {
        let coded = Budget::new().grace(Duration::from_secs(40)).delay(Duration::from_secs(2));
        let expected = "grace 60s (from DRAIN_GRACE), delay 2s (set by the program)";
        assert_eq!(line(coded.clone(), "K_SERVICE DRAIN_GRACE=1m DRAIN_DELAY="), expected);
        let expected = "grace 40s (set by the program), delay 1s to 9s (from DRAIN_DELAY)";
        assert_eq!(line(coded, "K_SERVICE DRAIN_DELAY=1..9"), expected);
    }

    #[test]
    fn the_limit_that_an_error_gives_is_the_one_that_holds() {
        for environment in ["DRAIN_GRACE=10 DRAIN_DELAY=9", "DRAIN_GRACE=10 DRAIN_DELAY=8"] {
            let line = line(Budget::new(), environment);
            assert!(line.starts_with("DRAIN_DELAY=") && line.contains("under 8s"), "{line}");
        }
        assert!(plan(Budget::new(), "DRAIN_GRACE=10 DRAIN_DELAY=7.999").is_ok());
    }

    #[test]
    fn plain_tasks_are_awaited_for_a_share_of_the_grace() {
        for (environment, seconds) in [("DRAIN_GRACE=12", 2), ("", 5), ("DRAIN_GRACE=unbounded", 5)]
        {
            let patience = plan(Budget::new(), environment).unwrap().patience.short;
            assert_eq!(patience, Duration::from_secs(seconds), "{environment}");
        }
    }

    #[test]
    fn a_range_that_ends_too_late_for_the_grace_keeps_its_start() {
        for environment in [
            "DRAIN_DELAY=20s..25s",
            "DRAIN_DELAY=20s..25s DRAIN_GRACE=30",
            "DRAIN_DELAY=20s..25s KUBERNETES_SERVICE_HOST",
        ] {
            let line = line(Budget::new(), environment);
            assert!(line.ends_with("delay 20s to 22s (from DRAIN_DELAY)"), "{line}");
        }
    }

    #[test]
    fn a_grace_from_outside_that_is_too_short_gets_a_warning_and_no_refusal() {
        let long_cleanup = || Budget::new().cleanup(Duration::from_secs(9));
        for (budget, environment, warning) in [
            (Budget::new(), "RAILWAY_DEPLOYMENT_ID", "0ns is too short for a proper stop"),
            (Budget::new(), "DRAIN_GRACE=600ms", "600ms is too short for a proper stop"),
            (Budget::new(), "pm_id=0 DRAIN_DELAY=5", "ignored"),
            (long_cleanup(), "DRAIN_GRACE=5", "ignored"),
        ] {
            let shortfall = plan(budget, environment).unwrap().shortfall.unwrap();
            assert!(shortfall.contains(warning), "{shortfall}");
        }
        assert_eq!(plan(long_cleanup(), "DYNO").unwrap().shortfall, None);
    }
}
