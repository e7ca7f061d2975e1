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
        (&["@", "--until-unready", "--ready=/missing"], "needs a probe"),
    ] {
        assert_no_verdict(&Rig::new().run(arguments, "none"), cause);
    }
}
