//! Tells a person from a platform, when both have a terminal. The programs are debug builds.

use std::fs::File;
use std::io::Write;

use rustix::process::Signal;
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::common::client::read_head;
use crate::common::process::{Process, command, example};
use crate::common::until;

const POD: (&str, &str) = ("KUBERNETES_SERVICE_HOST", "cluster");
const CTRL_C: &[u8] = b"\x03";
const CTRL_BACKSLASH: &[u8] = b"\x1c";

/// Starts the server on a terminal of its own, with the default delay, and returns the keyboard.
fn start(settings: &[(&str, &str)]) -> (Process, File) {
    let keyboard = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    grantpt(&keyboard).and_then(|()| unlockpt(&keyboard)).unwrap();
    let terminal = ptsname(&keyboard, Vec::new()).unwrap().into_string().unwrap();
    // The first terminal that a session's leader opens becomes its own.
    let script = format!("ulimit -c 0; exec \"$0\" serve <{terminal}");
    let mut command = command("setsid");
    command.args(["sh", "-c", &script]).arg(example("drill_server")).env_remove("DRAIN_DELAY");
    (Process::spawn(command.envs(settings.iter().copied())), keyboard.into())
}

async fn running(settings: &[(&str, &str)]) -> (Process, File) {
    let started = start(settings);
    started.0.printed("shutdown budget").await;
    started
}

async fn subscribe(server: &Process, path: &str) -> TcpStream {
    let mut stream = TcpStream::connect(server.address().await).await.unwrap();
    let head = format!("GET {path} HTTP/1.1\r\nhost: a\r\naccept: text/event-stream\r\n\r\n");
    stream.write_all(head.as_bytes()).await.unwrap();
    read_head(&mut stream).await.unwrap();
    stream
}

#[tokio::test]
async fn ctrl_c_skips_the_delay_on_any_platform() {
    let (mut server, mut keyboard) = running(&[POD, ("DRAIN_DELAY", "30s")]).await;
    keyboard.write_all(CTRL_C).unwrap();
    server.expect_exit(0).await;
    let line = server.printed("readiness fails, delay 0s").await;
    assert!(line.contains("press Ctrl-C again to hurry"), "{line}");
}

#[tokio::test]
async fn a_platforms_signal_keeps_the_delay_though_there_is_a_terminal() {
    let trial = ("DRAIN_DELAY", "5s");
    for (setting, signal) in [(POD, Signal::INT), (POD, Signal::QUIT), (trial, Signal::TERM)] {
        let (server, _keyboard) = running(&[setting]).await;
        server.signal(signal);
        let line = server.printed("readiness fails, ").await;
        assert!(line.starts_with("delay 5s") && !line.contains("Ctrl-C"), "{line}");
    }
}

#[tokio::test]
async fn a_file_watcher_waits_for_neither_the_delay_nor_a_loop() {
    let (mut server, _keyboard) = running(&[("DRILL_LOOP", "plain")]).await;
    server.signal(Signal::TERM);
    server.expect_exit(0).await;
    server.assert_order(&["delay 0s", "1 untracked"]);
    // A wait of the usual length would have brought a progress line.
    assert!(!server.output().contains("shutdown: waiting"), "{}", server.output());
}

#[tokio::test]
async fn ctrl_c_before_run_ends_the_process_and_so_does_ctrl_backslash_at_any_time() {
    let (mut server, mut keyboard) = start(&[("DRILL_STARTUP_MS", "999999")]);
    server.printed("starting").await;
    keyboard.write_all(CTRL_C).unwrap();
    assert_eq!(server.exit().await, None);

    let (mut server, mut keyboard) = running(&[]).await;
    keyboard.write_all(CTRL_BACKSLASH).unwrap();
    assert_eq!(server.exit().await, None);
}

#[tokio::test]
async fn ctrl_c_waits_for_a_stream_whose_result_is_due() {
    let (mut server, mut keyboard) = running(&[]).await;
    let (mut stream, mut rest) =
        (subscribe(&server, "/download?chunks=1&ms=1500").await, String::new());
    keyboard.write_all(CTRL_C).unwrap();
    stream.read_to_string(&mut rest).await.unwrap();
    assert!(rest.contains("data: 0"), "{rest}");
    server.expect_exit(0).await;
}

#[tokio::test]
async fn a_stream_that_a_second_ctrl_c_ends_makes_the_exit_unclean() {
    let (mut server, mut keyboard) = running(&[]).await;
    let _stream = subscribe(&server, "/download?chunks=1&ms=999999").await;
    until(async || keyboard.write_all(CTRL_C).is_err() || server.output().contains("cancelling"))
        .await;
    server.expect_exit(1).await;
    server.printed("cut 1 request (GET /download); the stop was hurried").await;
}
