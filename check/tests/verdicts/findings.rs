//! Each flaw gets its own finding, and no other.

use std::collections::HashSet;

use crate::rig::Rig;

#[test]
fn a_correct_service_passes_and_its_streams_are_followed() {
    let arguments = ["@", "@/slow", "@/download", "--open", "@/events", "--open", "ws://@/ws"];
    let report = Rig::new().judge(&arguments, "none");
    report.finds(&[]).says("readiness fails, with status 503").says(r#""notes":[]"#);
    report.says("/events ended properly").says("/ws ended with Close 1001 bye");
}

#[test]
fn a_service_with_no_handler_loses_everything() {
    let report = Rig::new().judge(&["@", "@/slow", "--lag=3"], "abrupt");
    report.finds(&["dropped", "refused", "unclean"]).says("has no handler");
}

#[test]
fn the_signal_can_be_chosen() {
    Rig::new().judge(&["@", "--signal=usr1"], "abrupt").finds(&[]).says("SIGUSR1");
}

#[test]
fn a_port_that_closes_within_the_lag_refuses() {
    let report = Rig::new().judge(&["@", "--lag=3"], "hasty");
    assert!(report.kinds().contains(&"refused"), "{:#}", report.0);
}

#[test]
fn a_5xx_within_the_lag_is_a_refusal() {
    let report = Rig::new().judge(&["@", "--lag=1.5"], "sheds");
    assert!(report.says("status 503").kinds().contains(&"refused"), "{:#}", report.0);
}

#[test]
fn a_5xx_for_accepted_work_is_a_drop() {
    Rig::new().judge(&["@/slow"], "gives-up").finds(&["dropped"]).says("gives up");
}

#[test]
fn a_body_that_stops_short_is_a_drop_on_either_protocol() {
    for arguments in [&["@/download"][..], &["@/download", "--http2"]] {
        Rig::new().judge(arguments, "impatient").finds(&["dropped"]).says("stops short");
    }
}

#[test]
fn a_stream_that_breaks_off_is_reported_and_is_no_finding() {
    let report = Rig::new().judge(&["@", "--open", "@/events", "--open", "ws://@/ws"], "impatient");
    report.finds(&[]).says("/events broke off").says("/ws broke off with no Close");
}

#[test]
fn a_service_that_outlasts_the_grace_is_killed() {
    let report = Rig::new().judge(&["@", "--lag=0.2", "--grace=3"], "deaf");
    report.finds(&["killed"]).says("/readyz never failed");
}

#[test]
fn an_error_at_the_exit_is_unclean_in_every_run() {
    let report = Rig::new().judge(&["@", "--runs=2"], "sour");
    report.finds(&["unclean", "unclean"]).says("goodbye");
}

#[test]
fn answered_counts_every_request_that_the_service_saw() {
    let then = "echo checked; test $(wc -l <orders) -eq $ANSWERED";
    let rig = Rig::new();
    let report = rig.judge(&["@/order", "-H", "Key: k", "-d", "one", "--then", then], "none");
    report.finds(&[]);

    let orders = rig.read("orders");
    let (ports, requests): (HashSet<_>, HashSet<_>) =
        orders.lines().filter_map(|line| line.split_once(' ')).unzip();
    assert_eq!(requests, HashSet::from([r#"POST HTTP/1.1 Some("k") b"one""#]));
    assert_eq!(report.0["sent"], orders.lines().count());
    assert!(ports.len() > 1, "no new connections: {orders}");
    assert!(ports.len() + 1 < orders.lines().count(), "no connection is kept for long: {orders}");

    Rig::new().judge(&["@/order", "--then", then], "forgets").finds(&["effects"]).says("checked");
}

#[test]
fn http2_passes_a_correct_service() {
    let rig = Rig::new();
    rig.judge(&["@/order", "--http2", "-X", "put"], "none").finds(&[]);
    assert!(rig.read("orders").contains("PUT HTTP/2.0"));
}

#[test]
fn a_health_checking_balancer_needs_a_probe_that_fails() {
    Rig::new().judge(&["@", "--until-unready"], "none").finds(&[]);
    Rig::new().judge(&["@"], "always-ready").finds(&[]).says("never failed");
    let report = Rig::new().judge(&["@", "--until-unready", "--lag=2"], "always-ready");
    assert!(report.kinds().contains(&"refused"), "{:#}", report.0);
}

#[test]
fn a_weak_run_and_a_missing_probe_are_only_noted() {
    let report = Rig::new().judge(&["@", "--ready=/missing", "--lag=0"], "none");
    report.finds(&[]).says("/missing gave status 404");
    report.says("No slow request was in flight").says("No request was sent after");
}
