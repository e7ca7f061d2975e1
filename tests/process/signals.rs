use std::os::unix::ffi::OsStrExt;

use rustix::process::{Signal, getpid, kill_process};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::SignalKind;
use tower_drain::shutdown::Cause;
use tower_drain::{Budget, Shutdown};

use crate::common::client::{self, read_head, read_response};
use crate::common::process::{Process, command, example};
use crate::common::until;

pub fn server(settings: &[(&str, &str)]) -> Process {
    Process::example("drill_server", &["axum"], settings)
}

/// A request that is known to be running, and that takes `ms` more.
pub async fn running_request(server: &Process, ms: u32) -> tokio::net::TcpStream {
    let mut stream =
        client::open(server.address().await, &format!("/download?chunks=1&ms={ms}&token=secret"))
            .await;
    read_head(&mut stream).await.unwrap();
    stream
}

#[tokio::test]
async fn each_stop_signal_lets_work_finish_before_resources_close() {
    for (signal, name) in
        [(Signal::TERM, "SIGTERM"), (Signal::INT, "SIGINT"), (Signal::QUIT, "SIGQUIT")]
    {
        let mut server = server(&[]);
        assert_eq!(client::get(server.address().await, "/spawn?ms=700").await.unwrap().0, 202);
        let mut slow = client::open(server.address().await, "/slow?ms=500").await;
        server.signal(signal);
        server.printed("lame duck").await;
        // A repeated SIGTERM changes nothing.
        server.signal(Signal::TERM);
        assert_eq!(read_response(&mut slow).await.unwrap().0, 200);
        drop(slow);
        server.expect_exit(0).await;
        server.assert_order(&[
            "background done",
            "database closed",
            "telemetry flushed",
            "stopped cleanly",
            name,
        ]);
    }
}

#[tokio::test]
async fn a_second_sigint_jumps_to_the_cut_and_hooks_still_run_even_with_no_deadline() {
    let mut server =
        server(&[("DRAIN_GRACE", "unbounded"), ("DRAIN_DELAY", "1h"), ("DRILL_DATABASE", "hang")]);
    let _request = running_request(&server, 9_999_999).await;
    server.signal(Signal::INT);
    server.printed("lame duck").await;
    until(async || {
        server.signal(Signal::INT);
        server.output().contains("time is up")
    })
    .await;
    server.expect_exit(1).await;
    server.assert_order(&[
        "telemetry flushed",
        "cut 1 request (GET /download); the stop was hurried",
    ]);
}

#[tokio::test]
async fn a_signal_that_was_added_starts_the_stop_and_an_impossible_one_is_refused() {
    let with = |signal| Shutdown::new(Budget::new()).unwrap().with_stop_signal(signal);
    for number in [Signal::KILL.as_raw(), 0, -1, 100, 9999] {
        let error = with(SignalKind::from_raw(number)).unwrap_err().to_string();
        assert!(error.starts_with("cannot catch the stop signal: "), "{error}");
    }
    let shutdown = with(SignalKind::hangup()).unwrap();
    kill_process(getpid(), Signal::HUP).unwrap();
    assert_eq!(crate::common::soon(shutdown.run()).await.cause(), &Cause::Signal("SIGHUP"));
}

#[tokio::test]
async fn a_start_up_that_hangs_is_named_as_the_cause() {
    let mut server = server(&[("DRILL_STARTUP_MS", "999999"), ("DRAIN_GRACE", "2")]);
    server.printed("starting").await;
    server.signal(Signal::TERM);
    server.expect_exit(2).await;
    let reason = server.printed("the watchdog ended the process").await;
    assert!(reason.contains("start-up") && !reason.contains("blocked"), "{reason}");
}

#[tokio::test]
async fn a_platform_that_gives_no_grace_gets_a_warning_and_a_running_service() {
    let server =
        server(&[("DRAIN_GRACE", ""), ("DRAIN_DELAY", ""), ("RAILWAY_DEPLOYMENT_ID", "1")]);
    assert_eq!(client::get(server.address().await, "/").await.unwrap().0, 200);
    assert!(server.printed("too short").await.contains("RAILWAY_DEPLOYMENT_DRAINING_SECONDS"));
}

#[tokio::test]
async fn an_overrun_is_named_without_its_query_and_the_verdict_says_what_to_raise() {
    let mut server = server(&[("DRAIN_GRACE", "3"), ("KUBERNETES_SERVICE_HOST", "here")]);
    let _request = running_request(&server, 999_999).await;
    server.signal(Signal::TERM);
    server.expect_exit(1).await;
    let advice = "(GET /download); raise DRAIN_GRACE (now 3s) together with Kubernetes's terminationGracePeriodSeconds";
    server.assert_order(&["grace 3s (from DRAIN_GRACE)", "database closed", advice]);
    assert!(!server.output().contains("secret"));
}

#[tokio::test]
async fn a_signal_before_run_is_not_lost() {
    let mut server = server(&[("DRILL_STARTUP_MS", "500")]);
    server.printed("starting").await;
    server.stop_cleanly().await;
    server.printed("database closed").await;
}

#[tokio::test]
async fn a_bad_setting_is_refused_at_start_up_by_name() {
    for (name, value) in [
        ("DRAIN_GRACE", &b"soon"[..]),
        ("DRAIN_GRACE", b"\xff"),
        ("DRAIN_DELAY", b"-1"),
        ("DRAIN_DELAY", b"59s"),
    ] {
        let mut server = Process::spawn(
            command(example("axum_service")).env(name, std::ffi::OsStr::from_bytes(value)),
        );
        server.expect_exit(1).await;
        let expected = format!("Error: {name}=\"{}\": ", String::from_utf8_lossy(value));
        assert!(server.output().starts_with(&expected), "{}", server.output());
    }
}

#[tokio::test]
async fn with_logging_off_an_unclean_stop_still_says_why_on_stderr() {
    let mut server = server(&[("RUST_LOG", "off"), ("DRILL_DATABASE", "fail")]);
    server.address().await;
    server.signal(Signal::TERM);
    server.expect_exit(1).await;
    assert!(
        server
            .printed("tower-drain: stopped uncleanly")
            .await
            .ends_with("hook \"database\" failed: disk on fire")
    );
}

#[tokio::test]
async fn a_start_up_that_is_tried_again_leaves_neither_its_signals_nor_its_watchdog_behind() {
    let mut server = server(&[("DRILL_RETRIES", "1")]);
    let mut request = running_request(&server, 2000).await;
    let mut rest = Vec::new();
    server.signal(Signal::TERM);
    request.read_to_end(&mut rest).await.unwrap();
    assert!(rest.ends_with(b"0\r\n\r\n"), "{rest:?}");
    server.expect_exit(0).await;
}

#[tokio::test]
async fn a_signal_between_two_start_ups_ends_the_process() {
    let mut server = server(&[("DRILL_RETRIES", "1"), ("DRILL_BACKOFF_MS", "999999")]);
    server.printed("backing off").await;
    server.signal(Signal::TERM);
    assert_eq!(server.exit().await, None);
}

#[tokio::test]
async fn sigusr2_does_not_kill_a_program_that_cannot_restart() {
    let mut server = Process::example("axum_service", &[], &[]);
    let address = server.address().await;
    server.signal(Signal::USR2);
    server.printed("with_restart was not called").await;
    assert_eq!(client::get(address, "/").await.unwrap().0, 200);
    server.stop_cleanly().await;
}
