//! What systemd is told. `.ci/systemd` shows what a real one makes of it.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::common::process::{Process, command};
use crate::common::{client, soon, until};
use crate::{AS_SYSTEMD, Service, bind, finish, serving, unfinished_request};

/// The socket on which systemd hears from a service.
struct Systemd {
    socket: tokio::net::UnixDatagram,
    name: String,
    _folder: TempDir,
}

impl Systemd {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let name = format!("{}/notify", folder.path().display());
        Self { socket: tokio::net::UnixDatagram::bind(&name).unwrap(), name, _folder: folder }
    }

    fn start(&self, settings: &[(&str, &str)]) -> Service {
        Service::start_with(&["sh", "-c", AS_SYSTEMD, "-"], "serve", |command| {
            command.env("NOTIFY_SOCKET", &self.name).envs(settings.iter().copied());
        })
    }

    async fn next(&self) -> String {
        let mut message = Vec::with_capacity(4096);
        soon(self.socket.recv_buf(&mut message)).await.unwrap();
        String::from_utf8(message).unwrap()
    }

    /// Skips to the next message that starts with `start`.
    async fn hear(&self, start: &str) {
        soon(async { while !self.next().await.starts_with(start) {} }).await;
    }
}

fn parent_of(process: Pid) -> String {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap().trim().to_owned()
}

#[tokio::test]
async fn systemd_hears_ready_stopping_and_the_status() {
    let systemd = Systemd::new();
    let service = systemd.start(&[]);
    assert_eq!(systemd.next().await, "READY=1\nSTATUS=serving\n");
    let _request = unfinished_request(service.first.address().await).await;
    service.first.signal(Signal::TERM);
    assert!(systemd.next().await.starts_with("STOPPING=1\n"));
    assert!(systemd.next().await.starts_with("STATUS=stopping: 1 request (POST /echo) in flight"));
}

#[tokio::test]
async fn systemd_hears_ready_on_an_abstract_socket() {
    let name = format!("tower-drain-test-{}", std::process::id());
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    socket.set_nonblocking(true).unwrap();
    let socket = socket.try_into().unwrap();
    let systemd = Systemd { socket, name: format!("@{name}"), ..Systemd::new() };
    let _service = systemd.start(&[]);
    systemd.hear("READY=1\n").await;
}

#[tokio::test]
async fn a_stop_extends_systemds_timeout_to_the_grace() {
    for (grace, seconds) in [("7", 7_u64), ("5m", 300), ("unbounded", 365 * 24 * 60 * 60)] {
        let systemd = Systemd::new();
        let mut service = systemd.start(&[("DRAIN_GRACE", grace)]);
        systemd.hear("READY=1").await;
        service.first.stop_cleanly().await;
        let message = systemd.next().await;
        assert!(message.contains(&format!("\nEXTEND_TIMEOUT_USEC={seconds}000000\n")), "{message}");
    }
}

#[tokio::test]
async fn systemds_watchdog_is_fed_through_a_reload_and_a_stop() {
    let systemd = Systemd::new();
    let mut service = systemd.start(&[("WATCHDOG_USEC", "400000")]);
    let address = service.first.address().await;
    systemd.hear("WATCHDOG=1").await;
    let new = service.start_slow_restart("").await;
    systemd.hear("STATUS=restarting").await;
    systemd.hear("WATCHDOG=1").await;
    service.finish_slow_restart();
    systemd.hear("BARRIER=1").await;
    service.first.printed("(replaced by a new process)").await;

    let request = unfinished_request(address).await;
    kill_process(new, Signal::TERM).unwrap();
    systemd.hear("STOPPING=1").await;
    systemd.hear("WATCHDOG=1").await;
    systemd.hear("WATCHDOG=1").await;
    finish(request).await;
    service.first.expect_exit(0).await;
}

#[tokio::test]
async fn a_watchdog_that_is_anothers_or_makes_no_sense_is_not_fed() {
    for (limit, owner) in [("1000", "1"), ("0", ""), ("soon", "")] {
        let systemd = Systemd::new();
        let mut service = systemd.start(&[("WATCHDOG_USEC", limit), ("WATCHDOG_PID", owner)]);
        systemd.hear("READY=1").await;
        service.first.stop_cleanly().await;
        assert!(systemd.next().await.starts_with("STOPPING=1"));
        assert!(systemd.socket.try_recv(&mut [0; 100]).is_err());
    }
}

#[tokio::test]
async fn systemd_follows_the_new_process_and_hears_of_no_stop_but_the_last() {
    let (systemd, (socket, address)) = (Systemd::new(), bind());
    let settings = [("NOTIFY_SOCKET", systemd.name.as_str()), ("DRAIN_DELAY", "")];
    let mut service = Service::activate(&[&socket], &settings);
    systemd.hear("READY=1\n").await;

    service.deploy("exit 3").await;
    service.first.signal(Signal::USR2);
    assert_eq!(systemd.next().await, "STATUS=restarting\n");
    let failure = systemd.next().await;
    assert!(failure.starts_with("STATUS=serving; restart failed") && failure.contains("status: 3"));

    service.deploy(r#"[ "$SYSTEMD_EXEC_PID" = "$PPID" ] || exit"#).await;
    let new = service.restart(service.first.id(), address).await;
    assert_eq!(systemd.next().await, "STATUS=restarting\n");
    assert!(systemd.next().await.starts_with(&format!("MAINPID={new}\nREADY=1\n")));
    assert_eq!(systemd.next().await, "BARRIER=1");
    service.first.printed("(replaced by a new process)").await;
    service.stop(new).await;
    assert!(systemd.next().await.starts_with("STOPPING=1\n"));
    // The new process knows that systemd still holds the socket.
    service.first.printed("SIGTERM; readiness fails, delay 0s").await;
}

#[tokio::test]
async fn the_new_process_is_left_for_systemd_to_adopt_so_that_it_sees_a_crash() {
    let systemd = Systemd::new();
    let mut service = systemd.start(&[]);
    let address = service.first.address().await;
    let request = unfinished_request(address).await;
    let new = service.start_slow_restart("").await;
    let foster_parent = parent_of(new);
    service.finish_slow_restart();
    systemd.hear("MAINPID=").await;
    let parent = parent_of(new);
    assert!(parent != foster_parent && parent != service.first.id().to_string());

    // This also shows that the old process leaves nothing behind for a restart to trip on.
    service.first.printed("shutdown: draining").await;
    kill_process(new, Signal::KILL).unwrap();
    until(async || std::net::TcpListener::bind(address).is_ok()).await;
    finish(request).await;
    service.first.expect_exit(0).await;
}

#[tokio::test]
async fn a_stop_that_crosses_the_takeover_stops_both_and_the_exit_code_covers_both() {
    for (database, code) in [("", 0), ("fail", 1)] {
        let systemd = Systemd::new();
        let mut service = systemd.start(&[]);
        let address = service.first.address().await;
        service.deploy(&format!("export DRILL_DATABASE={database}")).await;
        let new = service.restart(service.first.id(), address).await;
        let request = unfinished_request(address).await;

        // systemd has read no message yet, so it signals the process that it started.
        service.first.signal(Signal::TERM);
        service.first.printed(&format!("process {new} is stopped too")).await;
        service.first.printed("SIGTERM; readiness fails").await;
        finish(request).await;
        service.first.expect_exit(code).await;
        service.first.assert_order(&["(SIGTERM)", "(replaced by a new process)"]);
    }
}

#[tokio::test]
async fn a_new_process_that_fails_under_systemd_is_ended() {
    let systemd = Systemd::new();
    let mut service = systemd.start(&[("DRILL_RESTART_MS", "300"), ("DRAIN_GRACE", "4")]);
    let address = service.first.address().await;
    service.deploy("trap '' TERM; exec sleep 999").await;
    service.first.signal(Signal::USR2);
    service.first.printed("was not ready in 300ms").await;
    service.first.printed("restart failed").await;
    assert_eq!(serving(address).await, service.first.id());
    service.first.stop_cleanly().await;
}

#[tokio::test]
async fn traffic_that_outlasts_the_delay_gets_a_socket_advised_unless_a_balancer_probes() {
    for (path, advice) in [("/", "let systemd hold the socket"), ("/readyz", "raise DRAIN_")] {
        let systemd = Systemd::new();
        let service = systemd.start(&[("DRAIN_DELAY", "4s")]);
        let address = service.first.address().await;
        let new = service.restart(service.first.id(), address).await;
        client::get(address, path).await.unwrap();
        kill_process(new, Signal::TERM).unwrap();
        until(async || client::get(address, "/").await.is_err()).await;
        let warning = service.first.printed("so some may be lost").await;
        assert!(warning.contains(advice), "{warning}");
    }
}

#[tokio::test]
#[ignore = "needs `systemd-analyze`"]
async fn the_units_pass_systemd_analyze() {
    let (folder, units) = (TempDir::new().unwrap(), ["web.service", "web.socket"]);
    for unit in units {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy").join(unit);
        // The program has to exist.
        let text =
            std::fs::read_to_string(source).unwrap().replace("/usr/local/bin/web", "/bin/sh");
        std::fs::write(folder.path().join(unit), text).unwrap();
    }
    let paths = units.map(|unit| folder.path().join(unit));
    let mut verify = Process::spawn(command("systemd-analyze").arg("verify").args(paths));
    verify.expect_exit(0).await;
    assert!(!verify.output().contains("web."), "{}", verify.output());
}
