//! A run that cannot be judged exits 2, and says why.

use std::net::TcpListener;

use crate::rig::{Rig, assert_no_verdict};

#[test]
fn a_service_that_never_starts_has_its_last_words_shown_as_text() {
    let script = r"printf '\033[31mno such\033[0m table\a\n' >&2; exit 1";
    let output = Rig::new().command(&["@", "--json"], script).output().unwrap();
    assert_no_verdict(&output, "  | no such table\n");
    let json: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(json["output"][0], "no such table");
}

#[test]
fn a_url_that_never_works_is_named() {
    assert_no_verdict(&Rig::new().run(&["@", "@/missing"], "none"), "/missing never worked");
}

#[test]
fn a_failed_grpc_call_is_no_good_answer() {
    assert_no_verdict(&Rig::new().run(&["@/grpc", "--timeout=5"], "none"), "gRPC status 14");
}

#[test]
fn a_grpc_answer_needs_a_status() {
    assert_no_verdict(&Rig::new().run(&["@/grpc-mute"], "none"), "no grpc-status");
    let arguments = ["@", "-H", "Content-Type: application/grpc"];
    assert_no_verdict(&Rig::new().run(&arguments, "none"), "no grpc-status");
}

#[test]
fn a_redirect_is_named_with_its_location() {
    assert_no_verdict(&Rig::new().run(&["@/private"], "none"), "a redirect (303) to /login");
}

#[test]
fn a_then_that_cannot_be_run_is_no_finding() {
    let output = Rig::new().run(&["@", "--then", "./no-such-script"], "none");
    assert_no_verdict(&output, "--then command cannot be run");
    assert_no_verdict(&output, "no-such-script");
}

#[test]
fn a_fill_that_fails_starts_nothing() {
    let rig = Rig::new();
    let arguments = ["--fill", "echo no queue; false", "--for=1", "--then", "true"];
    let output = rig.command(&arguments, "echo started >log").output().unwrap();
    assert_no_verdict(&output, "  | no queue");
    assert_eq!(rig.read("log"), "");
}

#[test]
fn a_command_that_is_written_for_a_shell_gets_a_hint() {
    for (arguments, hint) in [
        (&["@", "--", "PORT=1", "./web"][..], "env NAME=value"),
        (&["@", "--", "./web --port 1"], "no quotes"),
    ] {
        assert_no_verdict(&Rig::new().checker(arguments).output().unwrap(), hint);
    }
}

#[test]
fn failures_before_the_signal_are_not_blamed_on_the_stop() {
    assert_no_verdict(&Rig::new().run(&["@/flaky"], "none"), "status 429 before the signal");
}

#[test]
fn a_port_that_is_taken_starts_nothing() {
    let rig = Rig::new();
    let _taken = TcpListener::bind(("127.0.0.1", rig.port)).unwrap();
    let output = rig.command(&["@", "--timeout=1"], "echo started >log").output().unwrap();
    assert_no_verdict(&output, "something listens");
    assert_eq!(rig.read("log"), "");
}

#[test]
fn options_that_cannot_work_together_are_refused() {
    for (arguments, cause) in [
        (&["@", "--lag=30"][..], "shorter than --grace"),
        (&["@/readyz"], "is the readiness probe"),
        (&["@", "@/healthz"], "is a health check"),
        (&["@", "--next", "-d", "x"], "each side of --next needs a URL"),
        (&["@", "-d", "x", "@/order", "-d", "y"], "--body is given twice"),
        (&["@", "--during", "true"], "cannot be used with"),
        (&["@", "--then", " "], "the command is empty"),
        (&["--for=1"], "needs --for and --then"),
        (&["@", "--until-unready", "--ready=/missing"], "needs a probe"),
    ] {
        assert_no_verdict(&Rig::new().run(arguments, "none"), cause);
    }
}
