//! `--during`, on a service that the checker does not start.

use std::net::TcpStream;
use std::process::Output;

use rustix::process::{Pid, Signal, kill_process};

use crate::rig::{Report, Rig, assert_no_verdict};

fn during(rig: &Rig, script: &str, arguments: &[&str]) -> Output {
    rig.checker(&[&["--json", "--during", script], arguments].concat()).output().unwrap()
}

#[test]
fn a_deploy_that_loses_nothing_passes_and_nothing_is_signalled() {
    let rig = Rig::new();
    let _service = rig.running("sheds");
    let then = "test $(wc -l <orders) -eq $ANSWERED";
    let arguments = ["@/order", "--open", "@/events", "--then", then];
    Report::from(during(&rig, "sleep 3", &arguments)).finds(&[]).says("/events is still open");
    // After a signal, this service would answer 503.
    Report::from(during(&rig, "true", &["@", "@/big"])).finds(&[]).says("ended at once");
}

#[test]
fn a_loss_is_reported_with_its_time() {
    let rig = Rig::new();
    let service = rig.running("none");
    let script = format!("sleep 2; kill -KILL {}; sleep 1", service.0.id());
    let report = Report::from(during(&rig, &script, &["@"]));
    assert!(report.says("to / got no connection").kinds().contains(&"refused"), "{:#}", report.0);
    let losses = report.0["runs"][0]["losses"].as_array().unwrap();
    assert_eq!(report.0["lost"], losses.len());
    assert!(losses.iter().all(|loss| loss["seconds"].as_f64().unwrap() >= 2.0), "{losses:?}");
}

#[test]
fn requests_go_on_for_the_lag_after_the_command() {
    let rig = Rig::new();
    let service = rig.running("none");
    let report = Report::from(during(&rig, &format!("kill -KILL {}", service.0.id()), &["@"]));
    assert!(report.kinds().contains(&"refused"), "{:#}", report.0);
}

#[test]
fn a_command_that_fails_is_no_verdict() {
    let rig = Rig::new();
    let _service = rig.running("none");
    let output = during(&rig, "seq 100000; echo no such image >&2; exit 4", &["@"]);
    assert_no_verdict(&output, "--during command ended with exit status: 4");
    assert_no_verdict(&output, "  | 100000\n  | no such image");
}

#[test]
fn a_service_that_fails_already_is_not_deployed() {
    let rig = Rig::new();
    let _service = rig.running("none");
    assert_no_verdict(&during(&rig, "echo ran >log", &["@/flaky"]), "before the command");
    assert_eq!(rig.read("log"), "");
}

#[test]
fn a_server_that_the_command_starts_is_left_running() {
    let (rig, other) = (Rig::new(), Rig::new());
    let _service = rig.running("none");
    let script = format!("PORT={} \"$FIXTURE\" none & echo $! >pid", other.port);
    let output = during(&rig, &script, &["@", "--lag=3", "--then", "true"]);
    let connected = TcpStream::connect(("127.0.0.1", other.port));
    let pid = Pid::from_raw(rig.read("pid").trim().parse().unwrap()).unwrap();
    kill_process(pid, Signal::KILL).unwrap();
    connected.unwrap();
    Report::from(output).finds(&[]);
}

#[test]
fn https_needs_a_trusted_root_or_insecure() {
    let (rig, stranger) = (Rig::new(), Rig::new());
    let _services = (rig.running("tls"), stranger.running("tls"));
    let trusting = |root: &Rig, arguments: &[&str]| {
        let mut checker = rig.checker(&[&["--json", "--during", "true"], arguments].concat());
        checker.env("SSL_CERT_FILE", root.folder.path().join("root.pem"));
        checker.env_remove("SSL_CERT_DIR").output().unwrap()
    };
    assert_no_verdict(&trusting(&stranger, &["https://@/order"]), "pass --insecure");
    assert_eq!(rig.read("orders"), "");

    Report::from(trusting(&stranger, &["https://@/order", "--insecure"])).finds(&[]);
    let arguments = ["https://@/order", "--http2", "--open", "wss://@/ws"];
    Report::from(trusting(&rig, &arguments)).finds(&[]).says("/ws is still open");
    assert!(["GET HTTP/1.1", "GET HTTP/2.0"].iter().all(|line| rig.read("orders").contains(line)));
}
