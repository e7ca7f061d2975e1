//! Restarts in place, with no supervisor.

use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::net::TcpStream;
use tower_drain::{Budget, Shutdown};

use crate::common::{client, soon, until};
use crate::{
    AS_SYSTEMD, Service, assert_none_would_leak, bind, descriptors, finish, pid, serving,
    unfinished_request,
};

#[tokio::test]
async fn a_restart_finishes_old_requests_while_the_new_process_serves() {
    let mut service = Service::start(&[("DRAIN_DELAY", "40s")]);
    let address = service.first.address().await;
    let request = unfinished_request(address).await;
    service.deploy("export DRAIN_DELAY=0; echo the second version").await;

    let new = service.restart(service.first.id(), address).await;
    service.first.printed("the second version").await;
    service.first.printed("replaced by a new process; readiness holds, delay 0s").await;
    assert_eq!(client::get(address, "/readyz").await.unwrap().0, 200);
    finish(request).await;
    service.stop(new).await;
}

#[tokio::test]
async fn the_new_process_stops_as_any_other_does_but_outlasts_the_old_one() {
    let mut service = Service::start(&[]);
    let address = service.first.address().await;
    let old_request = unfinished_request(address).await;
    let new = service.restart(service.first.id(), address).await;
    let new_request = unfinished_request(address).await;

    kill_process(new, Signal::TERM).unwrap();
    service.first.printed("SIGTERM; readiness fails, delay 100ms").await;
    until(async || TcpStream::connect(address).await.is_err()).await;
    finish(new_request).await;
    service.first.printed("telemetry flushed").await;
    finish(old_request).await;
    service.first.expect_exit(0).await;
    service.first.assert_order(&["(replaced by a new process)", "(SIGTERM)"]);
}

#[tokio::test]
async fn the_new_process_accepts_nothing_until_its_checks_pass() {
    let mut service = Service::start(&[]);
    let address = service.first.address().await;
    let new = service.start_slow_restart("").await;
    for _ in 0..50 {
        assert_eq!(serving(address).await, service.first.id());
    }
    service.finish_slow_restart();
    until(async || serving(address).await == new).await;
    service.stop(new).await;
}

#[tokio::test]
async fn a_signal_during_a_restart_puts_the_newest_version_in_service() {
    for first_try_fails in [false, true] {
        let mut service = Service::start(&[]);
        let address = service.first.address().await;
        let slow = service.start_slow_restart("").await;
        service.deploy("unset DRILL_READY_FILE; echo the newest version is $$").await;
        service.first.signal(Signal::USR2);
        service.first.printed("another one will follow").await;
        if first_try_fails {
            kill_process(slow, Signal::KILL).unwrap();
        } else {
            service.finish_slow_restart();
        }
        let newest = pid(&service.first.printed("the newest version is ").await);
        until(async || serving(address).await == newest).await;
        service.stop(newest).await;
    }
}

#[tokio::test]
async fn a_signal_to_a_process_that_has_been_replaced_reaches_the_new_one() {
    let mut service = Service::start(&[]);
    let address = service.first.address().await;
    let request = unfinished_request(address).await;
    let second = service.restart(service.first.id(), address).await;
    let third = service.restart(service.first.id(), address).await;
    assert_ne!(second, third);
    finish(request).await;
    service.stop(third).await;
}

#[tokio::test]
async fn a_new_process_that_fails_is_ended_and_reported_and_the_old_one_serves_on() {
    let other_port = format!("export PORT={}", bind().1.port());
    for (script, limit, report) in [
        ("exit 3", "0", "stopped before it took over (exit status: 3)"),
        ("export DRAIN_GRACE=soon", "0", "stopped before it took over (exit status: 1)"),
        ("export DRILL_READY_FILE=/nowhere", "300", "was not ready in 300ms"),
        ("trap '' TERM; exec sleep 999", "300", "was not ready in 300ms (signal: 9"),
        (&other_port, "0", "has no server for \"http\" on 127.0.0.1:"),
    ] {
        let mut service = Service::start(&[("DRILL_RESTART_MS", limit), ("DRAIN_GRACE", "4")]);
        let address = service.first.address().await;
        service.deploy(script).await;
        service.first.signal(Signal::USR2);
        let line = service.first.printed("restart failed: ").await;
        assert!(line.contains(report), "{line}");
        assert_eq!(soon(serving(address)).await, service.first.id());
        service.first.stop_cleanly().await;
    }
}

#[tokio::test]
async fn a_new_process_that_is_stopped_early_leaves_the_port_to_the_old_one() {
    let mut service = Service::start(&[]);
    let address = service.first.address().await;
    kill_process(service.start_slow_restart("").await, Signal::TERM).unwrap();
    service.first.printed("stopped before it took over (exit status: 0)").await;
    assert_eq!(soon(serving(address)).await, service.first.id());

    service.deploy("").await;
    let new = service.restart(service.first.id(), address).await;
    service.stop(new).await;
}

#[tokio::test]
async fn sigterm_in_the_middle_stops_both_and_the_exit_code_covers_both() {
    for (database, code) in [("", 0), ("fail", 1)] {
        let mut service = Service::start(&[]);
        service.first.address().await;
        let script = format!("export DRILL_READY_FILE=/nowhere DRILL_DATABASE={database}");
        service.deploy(&script).await;
        service.first.signal(Signal::USR2);
        service.first.printed("check \"file\" failed").await;
        service.first.signal(Signal::TERM);
        service.first.expect_exit(code).await;
        assert_eq!(service.first.output().matches("telemetry flushed").count(), 2);
    }
}

#[tokio::test]
async fn descriptors_neither_pile_up_nor_reach_other_children() {
    let mut service = Service::start(&[("DRILL_ADMIN", "serve")]);
    let address = service.first.address().await;
    let mut process = service.restart(service.first.id(), address).await;
    let at_first = descriptors(process).len();
    for _ in 0..100 {
        process = service.restart(process, address).await;
    }
    until(async || descriptors(process).len() <= at_first).await;
    assert_none_would_leak(process);
    service.stop(process).await;
}

#[tokio::test]
async fn a_restart_that_cannot_work_is_refused_with_the_reason() {
    for (wrapper, kind, reason) in [
        (&["env", "SUPERVISOR_ENABLED=1"][..], "serve", "supervisord cannot follow"),
        (&["sh", "-c", AS_SYSTEMD, "-"], "serve", "set Type=notify"),
        (&["env", "DRILL_ADMIN=plain"], "serve", "the port of an admin server"),
        (&["env"], "axum", "give Shutdown::serve its address"),
        (&["env"], "serve", "cannot start"),
    ] {
        let mut service = Service::start_with(wrapper, kind, |_| ());
        let address = service.first.address().await;
        std::fs::remove_file(service.file("web")).unwrap();
        service.first.signal(Signal::USR2);
        let line = service.first.printed("restart refused: ").await;
        assert!(line.contains(reason), "{line}");
        assert_eq!(serving(address).await, service.first.id());
        service.first.stop_cleanly().await;
    }
}

#[test]
fn a_timeout_that_makes_no_sense_is_refused() {
    for timeout in [Duration::ZERO, Duration::MAX] {
        let error =
            Shutdown::new(Budget::new()).unwrap().with_restart_timeout(timeout).unwrap_err();
        assert!(error.to_string().starts_with("restart timeout="), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs `unshare`, and leave to make a PID namespace"]
async fn process_1_refuses_to_restart() {
    let wrapper = ["unshare", "--map-root-user", "--pid", "--kill-child"];
    let service = Service::start_with(&wrapper, "serve", |_| ());
    let (address, outer) = (service.first.address().await, service.first.id());
    let inner = std::fs::read_to_string(format!("/proc/{outer}/task/{outer}/children")).unwrap();
    kill_process(pid(inner.trim()), Signal::USR2).unwrap();
    service.first.printed("restart refused: this is process 1").await;
    assert_eq!(serving(address).await, Pid::INIT);
}
