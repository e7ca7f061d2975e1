//! Recognises the platform, because few of them tell a process its grace.

use std::time::Duration;

use super::{SetupError, parse};
use crate::drain::unquote;
use crate::os::environment::Environment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Platform {
    pub(crate) name: &'static str,
    pub(crate) grace: Duration,
    /// Traffic has usually stopped before the signal comes.
    pub(super) removes_traffic_first: bool,
    /// It routes traffic to the process. The others only run it, on a laptop as on a server.
    pub(super) is_orchestrator: bool,
    /// Where its grace is set, if a user can set it.
    pub(crate) setting: Option<&'static str>,
    /// If the setting reaches the process as a variable, this is the unit of its value.
    unit: Option<&'static str>,
    /// The variable that `grace` was read from.
    pub(super) stated_in: Option<&'static str>,
}

impl Platform {
    const fn new(name: &'static str, grace: u64, setting: Option<&'static str>) -> Self {
        Self {
            name,
            grace: Duration::from_secs(grace),
            removes_traffic_first: false,
            is_orchestrator: true,
            setting,
            unit: None,
            stated_in: None,
        }
    }

    const fn removing_traffic_first(self) -> Self {
        Self { removes_traffic_first: true, ..self }
    }

    const fn on_one_host(self) -> Self {
        Self { is_orchestrator: false, ..self }
    }

    fn with_stated_grace(self, env: &impl Environment) -> Result<Self, SetupError> {
        let (Some(variable), Some(unit)) = (self.setting, self.unit) else { return Ok(self) };
        let text = env.text(variable);
        let value = unquote(&text);
        let unit = if value.ends_with(parse::is_number) { unit } else { "" };
        match parse::parse_bounded(&format!("{value}{unit}")) {
            Ok(Some(grace)) => Ok(Self { grace, stated_in: Some(variable), ..self }),
            Ok(None) => Ok(self),
            Err(problem) => Err(SetupError::setting(variable, &text, problem)),
        }
    }
}

const RENDER: Platform =
    Platform::new("Render", 30, Some("maxShutdownDelaySeconds")).removing_traffic_first();
const RAILWAY: Platform = Platform {
    unit: Some("s"),
    ..Platform::new("Railway", 0, Some("RAILWAY_DEPLOYMENT_DRAINING_SECONDS"))
        .removing_traffic_first()
};
const DOKKU: Platform = Platform::new("Dokku", 30, Some("stop-timeout-seconds"));
const HEROKU: Platform = Platform::new("Heroku", 30, None);
const FLY: Platform = Platform::new("Fly", 5, Some("kill_timeout"));
const NOMAD: Platform =
    Platform::new("Nomad", 5, Some("kill_timeout, which its max_kill_timeout caps"));
const ECS: Platform = Platform::new("ECS", 30, Some("stopTimeout")).removing_traffic_first();
/// Its own `preStop` hook takes at least 30 s of the 300, before the signal is sent.
const KNATIVE: Platform =
    Platform::new("Knative", 270, Some("timeoutSeconds, which must be 30s longer"))
        .removing_traffic_first();
const KUBERNETES: Platform = Platform::new("Kubernetes", 30, Some("terminationGracePeriodSeconds"));
const CLOUD_RUN: Platform = Platform::new("Cloud Run", 10, None).removing_traffic_first();
const CLOUD_FOUNDRY: Platform =
    Platform::new("Cloud Foundry", 10, Some("graceful_shutdown_interval_in_seconds"));
const DOCKER: Platform = Platform::new("Docker", 10, Some("--stop-timeout")).on_one_host();
const PODMAN: Platform = Platform::new("Podman", 10, Some("--stop-timeout")).on_one_host();
const SYSTEMD: Platform = Platform::new("systemd", 90, Some("TimeoutStopSec")).on_one_host();
const SUPERVISORD: Platform = Platform::new("supervisord", 10, Some("stopwaitsecs")).on_one_host();
const PM2: Platform = Platform {
    grace: Duration::from_millis(1600),
    unit: Some("ms"),
    ..Platform::new("pm2", 0, Some("kill_timeout")).on_one_host()
};

/// A platform is known by these variables and files, all of which must be there.
type Markers = &'static [&'static str];

/// Markers overlap, so a host comes before what it is built on or imitates.
const HOSTS: [(Markers, Platform); 16] = [
    (&["RENDER"], RENDER),
    (&["RAILWAY_DEPLOYMENT_ID"], RAILWAY),
    (&["DYNO", "/.dockerenv"], DOKKU),
    (&["DYNO"], HEROKU),
    (&["FLY_APP_NAME"], FLY),
    (&["NOMAD_ALLOC_ID"], NOMAD),
    (&["ECS_CONTAINER_METADATA_URI_V4"], ECS),
    (&["KUBERNETES_SERVICE_HOST", "K_SERVICE"], KNATIVE),
    (&["KUBERNETES_SERVICE_HOST"], KUBERNETES),
    (&["K_SERVICE"], CLOUD_RUN),
    (&["CLOUD_RUN_JOB"], CLOUD_RUN),
    (&["CLOUD_RUN_WORKER_POOL"], CLOUD_RUN),
    (&["CF_INSTANCE_GUID"], CLOUD_FOUNDRY),
    (&["VCAP_APPLICATION"], CLOUD_FOUNDRY),
    (&["/run/.containerenv"], PODMAN),
    (&["/.dockerenv"], DOCKER),
];
/// A process manager can run on any host.
const MANAGERS: [(Markers, Platform); 2] =
    [(&["pm_id"], PM2), (&["SUPERVISOR_ENABLED"], SUPERVISORD)];

/// Finds the platform that would kill the process first.
///
/// A stated grace is read only if `needs_grace`, so that a bad one can be overridden.
pub(super) fn detect(
    env: &impl Environment,
    needs_grace: bool,
) -> Result<Option<Platform>, SetupError> {
    let host = first_of(&HOSTS, env).or_else(|| is_systemd_service(env).then_some(SYSTEMD));
    let found = manager(env).into_iter().chain(host);
    let found: Result<Vec<Platform>, SetupError> = found
        .map(|platform| if needs_grace { platform.with_stated_grace(env) } else { Ok(platform) })
        .collect();
    Ok(found?.into_iter().min_by_key(|platform| platform.grace))
}

fn first_of(table: &[(Markers, Platform)], env: &impl Environment) -> Option<Platform> {
    let has = |marker: &&str| {
        if marker.starts_with('/') { env.has_file(marker) } else { !env.text(marker).is_empty() }
    };
    table.iter().find(|(markers, _)| markers.iter().all(has)).map(|&(_, platform)| platform)
}

/// The process manager, other than systemd, that runs this process.
pub(crate) fn manager(env: &impl Environment) -> Option<Platform> {
    // A terminal inherits the markers of whatever started it.
    first_of(&MANAGERS, env).filter(|_| !env.is_terminal())
}

/// Every descendant of a unit inherits its variables, so they have to be meant for this process.
pub(crate) fn is_systemd_service(env: &impl Environment) -> bool {
    let is_main_process = match env.text("SYSTEMD_EXEC_PID").as_str() {
        // Versions before 248 do not set that variable.
        "" => !env.text("INVOCATION_ID").is_empty() && env.parent_id() == Some(1),
        _ => env.is_named_in("SYSTEMD_EXEC_PID"),
    };
    is_main_process && !env.is_terminal()
}
