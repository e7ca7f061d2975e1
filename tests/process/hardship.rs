//! The process has to be gone in time, whatever state it is in.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::common::client::{self, read_head, read_response, read_rest, send};
use crate::common::process::{Process, command, example};
use crate::common::soon;
use crate::signals::{running_request, server};

#[tokio::test]
async fn the_watchdog_ends_a_process_whose_runtime_is_blocked() {
    let mut server = server(&[("DRAIN_GRACE", "2"), ("TOKIO_WORKER_THREADS", "1")]);
    let _blocker = client::open(server.address().await, "/block?ms=9999999").await;
    server.printed("blocking").await;
    server.signal(Signal::TERM);
    server.expect_exit(2).await;
    server.printed("the watchdog ended the process").await;
}

#[tokio::test]
async fn the_watchdog_stays_armed_while_the_runtime_waits_for_a_blocked_thread() {
    let mut server = server(&[("DRAIN_GRACE", "4"), ("TOKIO_WORKER_THREADS", "4")]);
    let _blocker = client::open(server.address().await, "/block?ms=9999999&apart=1").await;
    server.printed("blocking").await;
    server.signal(Signal::TERM);
    server.expect_exit(2).await;
    server.assert_order(&[
        "database closed",
        "cut 1 task (blocking)",
        "the stop was over, but the process did not exit",
    ]);
}

#[tokio::test]
async fn the_watchdogs_reason_reaches_stderr_even_if_the_log_goes_nowhere() {
    let mut command = command(example("drill_server"));
    command.arg("serve").envs([("DRAIN_GRACE", "2"), ("DRILL_STARTUP_MS", "999999")]);
    let (log, theirs) = UnixStream::pair().unwrap();
    let mut server = Process::spawn(command.stdout(OwnedFd::from(theirs)));
    let _log = read_until(log, "starting").await;
    server.signal(Signal::TERM);
    server.expect_exit(2).await;
    assert!(server.printed("the watchdog ended the process").await.contains("start-up"));
}

async fn read_until(output: UnixStream, text: &str) -> UnixStream {
    output.set_nonblocking(true).unwrap();
    let mut lines = BufReader::new(tokio::net::UnixStream::from_std(output).unwrap()).lines();
    while !soon(lines.next_line()).await.unwrap().unwrap().contains(text) {}
    lines.into_inner().into_inner().into_std().unwrap()
}

/// Stops a service whose stdout and stderr are one socket, after `spoil` has had both its ends.
async fn exit_with_output(
    spoil: impl FnOnce(UnixStream, UnixStream) -> Option<UnixStream>,
) -> Option<i32> {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let copy = || OwnedFd::from(theirs.try_clone().unwrap());
    let mut server = Process::spawn(
        command(example("tonic_service")).env("DRAIN_GRACE", "2").stdout(copy()).stderr(copy()),
    );
    let _kept = spoil(read_until(ours, "shutdown budget").await, theirs);
    server.signal(Signal::TERM);
    server.exit().await
}

#[tokio::test]
async fn it_stops_in_time_with_its_output_full() {
    let fill = |ours, mut theirs: UnixStream| {
        // The flag is shared with the service, which has nothing to write until the signal.
        theirs.set_nonblocking(true).unwrap();
        while theirs.write(&[b'x'; 64]).is_ok() {}
        theirs.set_nonblocking(false).unwrap();
        Some(ours)
    };
    assert_eq!(exit_with_output(fill).await, Some(2));
}

#[tokio::test]
async fn it_stops_cleanly_with_its_output_closed() {
    assert_eq!(exit_with_output(|_, _| None).await, Some(0));
}

#[tokio::test]
async fn out_of_descriptors_it_recovers_and_it_still_stops() {
    // A stock server frees no descriptor until it has dropped its listener, so it can only report.
    for (flavour, code) in [("serve", 0), ("hyper", 1), ("axum", 1)] {
        let mut limited = command("sh");
        limited
            .args(["-c", "ulimit -n 32 && exec \"$0\" \"$1\""])
            .arg(example("drill_server"))
            .arg(flavour);
        let mut server = Process::spawn(&mut limited);
        let address = server.address().await;
        let crowd = async || {
            futures_util::future::join_all((0..40).map(|_| tokio::net::TcpStream::connect(address)))
                .await
        };

        let mut first = crowd().await;
        // The crate's own server stops accepting before it runs out.
        if flavour != "serve" {
            server.printed("cannot accept connections").await;
        }
        let mut last = first.pop().unwrap().unwrap();
        drop(first);
        send(&mut last, "/").await;
        assert_eq!(read_response(&mut last).await.unwrap().0, 200);

        send(&mut last, "/download?chunks=1&ms=1000").await;
        read_head(&mut last).await.unwrap();
        let _second = crowd().await;
        server.signal(Signal::TERM);
        server.expect_exit(code).await;
        server
            .printed(if code == 0 { "stopped cleanly" } else { "left in the accept queue" })
            .await;
        assert!(read_rest(&mut last).await.unwrap().ends_with(b"\r\n0\r\n\r\n"));
    }
}

#[tokio::test]
#[ignore = "needs `unshare`, and leave to make a PID namespace"]
async fn as_pid_1_it_stops_cleanly_and_the_watchdog_works() {
    for (blocked, code) in [(false, 0), (true, 2)] {
        let mut isolated = command("unshare");
        isolated
            .args(["--map-root-user", "--pid", "--kill-child"])
            .arg(example("drill_server"))
            .arg("axum");
        let mut server =
            Process::spawn(isolated.envs([("DRAIN_GRACE", "4"), ("TOKIO_WORKER_THREADS", "1")]));
        let _request = running_request(&server, 300).await;
        let _blocker = client::open(
            server.address().await,
            if blocked { "/block?ms=9999999" } else { "/block" },
        )
        .await;
        server.printed("blocking").await;
        let outer = server.id().as_raw_nonzero();
        let inner =
            std::fs::read_to_string(format!("/proc/{outer}/task/{outer}/children")).unwrap();
        let status = std::fs::read_to_string(format!("/proc/{}/status", inner.trim())).unwrap();
        assert!(status.lines().any(|line| line.starts_with("NSpid") && line.ends_with("\t1")));
        kill_process(Pid::from_raw(inner.trim().parse().unwrap()).unwrap(), Signal::TERM).unwrap();
        server.expect_exit(code).await;
    }
}
