//! Each flaw gets its own finding, and no other.

use std::collections::HashSet;

use crate::rig::{Report, Rig};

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
    assert!(report.says("--lag 0").kinds().contains(&"refused"), "{:#}", report.0);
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
    report.finds(&["killed"]).says("/readyz never failed").says("likely ignored");
}

#[test]
fn a_kill_is_blamed_on_the_idle_connections_that_held_the_service() {
    let report = Rig::new().judge(&["@", "--grace=6"], "clingy");
    report.finds(&["killed"]).says("waits for idle");
    assert!(!report.0.to_string().contains("left processes"), "{:#}", report.0);
}

#[test]
fn a_kill_is_blamed_on_a_stream_that_is_open() {
    let report = Rig::new().judge(&["@", "--grace=6", "--open", "@/events"], "clingy");
    report.finds(&["killed"]).says("waits for a stream");
}

#[test]
fn an_exit_by_our_signal_is_a_note_if_nothing_was_lost() {
    Rig::new().judge(&["@", "@/slow"], "java").finds(&[]).says("exit status: 143");
}

#[test]
fn a_download_that_only_a_slow_reader_would_lose_is_a_drop() {
    for arguments in [&["@/big"][..], &["@/big", "--http2"]] {
        Rig::new().judge(arguments, "impatient").finds(&["dropped"]).says("stops short");
    }
}

#[test]
fn a_service_that_waits_for_a_slow_reader_passes() {
    Rig::new().judge(&["@/big"], "none").finds(&[]);
}

#[test]
fn the_slow_reader_can_be_turned_off() {
    Rig::new().judge(&["@/big", "--read-at-once"], "impatient").finds(&[]);
}

#[test]
fn an_idle_connection_that_is_closed_within_the_lag_is_found() {
    for (arguments, flaw) in [(&["@"][..], "curt"), (&["@", "--http2"], "severs")] {
        let report = Rig::new().judge(arguments, flaw);
        assert!(report.kinds().contains(&"closed"), "{:#}", report.0);
    }
}

#[test]
fn a_goaway_or_a_timeout_for_idle_connections_is_no_finding() {
    Rig::new().judge(&["@", "--http2"], "curt").finds(&[]);
    Rig::new().judge(&["@"], "thrifty").finds(&[]);
}

#[test]
fn four_workers_are_not_swamped() {
    Rig::new().judge(&["@", "@/nap"], "four-workers").finds(&[]);
}

#[test]
fn a_loss_that_our_own_load_may_have_caused_has_a_note() {
    let report = Rig::new().judge(&["@", "@/nap", "--concurrency=32"], "four-workers");
    report.finds(&["dropped"]).says("If the service was full");
}

#[test]
fn a_worker_is_judged_by_what_it_leaves() {
    let arguments = ["--json", "--fill", "touch queued", "--for=2", "--then", "test -e done"];
    let work = "mv queued held; while sleep 0.1; do :; done";
    for (handler, kinds) in [("mv held done; exit", &[][..]), ("exit", &["effects"])] {
        let script = format!("trap '{handler}' TERM; {work}");
        Report::from(Rig::new().command(&arguments, &script).output().unwrap()).finds(kinds);
    }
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
    let report = Rig::new().judge(&["@", "--ready=/missing"], "none");
    report.finds(&[]).says("/missing gave status 404").says("No slow request was in flight");
}

#[test]
fn with_no_lag_a_service_may_close_at_the_signal() {
    Rig::new().judge(&["@/slow", "--lag=0"], "hasty").finds(&[]).says("No request was sent after");
}
