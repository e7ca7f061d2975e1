use futures_util::future::join_all;
use tokio::time::{advance, sleep};
use tower::{Layer, ServiceExt};
use tower_drain::http::DrainLayer;
use tower_drain::shutdown::Hook;
use tower_drain::{Budget, Drain, Phase, Report, Shutdown};

use crate::common::Log;
use crate::support::{finish, on_platform, seconds, serving, stop};

/// Admits four requests a second, from now until `time` has passed.
fn send_for(drain: Drain, time: f64) {
    tokio::spawn(async move {
        for _ in 0..(time * 4.0) as u32 {
            sleep(seconds(0.25)).await;
            drop(drain.admit());
        }
    });
}

async fn delay_of(shutdown: &Shutdown) -> f64 {
    (stop(shutdown).await.time_in(Phase::LameDuck).as_secs_f64() * 2.0).round() / 2.0
}

#[tokio::test(start_paused = true)]
async fn the_delay_follows_traffic_between_its_ends_and_says_when_that_was_not_enough() {
    for (budget, traffic, delay, advice) in [
        ("", 0.0, 5.0, None),
        ("", 2.0, 5.0, None),
        ("", 9.0, 11.5, None),
        ("", 99.0, 15.0, Some("raise the budget's grace (now 30s)")),
        ("100s", 99.0, 50.0, Some("raise the budget's grace (now 100s)")),
        ("unbounded", 99.0, 15.0, Some("raise the budget's delay (now 5s to 15s)")),
        ("delay=3", 2.0, 3.0, None),
        ("delay=3", 9.0, 3.0, Some("raise the budget's delay (now 3s)")),
        ("delay=1..22", 99.0, 22.0, Some("raise the budget's delay (now 1s to 22s)")),
        ("delay=0..9", 0.0, 0.5, None),
        ("delay=0..9", 4.0, 6.5, None),
        ("delay=20..25", 99.0, 22.0, Some("raise the budget's grace (now 30s)")),
    ] {
        let (log, shutdown) = (Log::capture(), serving(budget.parse().unwrap()));
        send_for(shutdown.drain(), traffic);
        assert_eq!(delay_of(&shutdown).await, delay, "{budget} with traffic for {traffic}");
        let warnings = log.lines("still arriving");
        assert_eq!(warnings.first().and_then(|line| line.rsplit("; ").next()), advice, "{budget}");
    }
}

#[tokio::test(start_paused = true)]
async fn work_that_follows_from_other_work_is_not_traffic() {
    let shutdown = serving(Budget::new());
    let (drain, later) = (shutdown.drain(), shutdown.stage("jobs"));
    send_for(later, 99.0);
    shutdown.background("follow-ups", async move {
        while drain.guard().is_ok() {
            sleep(seconds(0.25)).await;
        }
    });
    assert_eq!(delay_of(&shutdown).await, 5.0);
}

#[tokio::test(start_paused = true)]
async fn time_in_which_the_process_did_not_run_is_not_quiet() {
    let shutdown = serving(Budget::new());
    shutdown.stop("test");
    let running = tokio::spawn(shutdown.run());
    sleep(seconds(3.0)).await;
    advance(seconds(4.0)).await;
    // These were sent meanwhile, and are read only now.
    send_for(shutdown.drain(), 1.0);
    let delay = running.await.unwrap().time_in(Phase::LameDuck);
    assert!(delay >= seconds(10.0), "{delay:?}");
}

#[tokio::test(start_paused = true)]
async fn endless_traffic_leaves_time_for_work_beside_a_large_reserve() {
    let shutdown = serving(Budget::new());
    send_for(shutdown.drain(), 99.0);
    shutdown.close("traces", Hook::new(async {}).reserve(seconds(9.0))).stop("test");
    let (closing, drain) = (shutdown.drain().reached(Phase::Closing), shutdown.drain());
    shutdown.task("last request", async move {
        closing.await;
        assert_eq!(drain.time_left(), Some(seconds(5.0)));
    });
    let report = finish(&shutdown).await;
    assert!(report.failures().is_empty() && report.finished() > 0, "{report}");
}

#[test]
fn a_range_is_read_as_people_type_it() {
    let range = |min, max| Ok(Budget::new().delay_between(seconds(min), seconds(max)));
    let read = |text: &str| format!("delay={text}").parse::<Budget>();
    let plain = ["5s..20s", "5..20", "5..20S", "5.0..20.0", " 5000ms .. 20 seconds "];
    for text in [&plain[..], &["\"5s..20s\"", "'5s'..'20s'\r"]].concat() {
        assert_eq!(read(text), range(5.0, 20.0), "{text}");
    }
    assert_eq!([read("1m..2m"), read("0..1m30s")], [range(60.0, 120.0), range(0.0, 90.0)]);
    for (text, cause) in [
        ("20..5", "the shorter time comes first"),
        ("5..", "both of its ends"),
        ("..5", "both of its ends"),
        ("-5..9", "negative"),
        ("5..unbounded", "only the grace"),
        ("1..2m", "give each end its unit"),
        ("5-20", "5s..20s"),
        ("5...20", "not a duration"),
        ("1..2..3", "not a duration"),
    ] {
        let message = read(text).unwrap_err().to_string();
        assert!(message.starts_with("delay=") && message.contains(cause), "{message}");
    }
    let refusal = |min, max| range(min, max).and_then(Shutdown::new).unwrap_err().to_string();
    assert!(refusal(9.0, 1.0).starts_with("delay=\"9s..1s\": the shorter"));
    assert!(refusal(24.0, 25.0).starts_with("delay=\"24s..25s\": leaves no time"));
}

/// Stops under requests at these moments, and returns how many were admitted before the ports closed.
async fn stop_under(moments: &[f64]) -> (usize, Report) {
    stop_after(Budget::new(), &[], moments).await
}

/// The same, after requests that each came before one of these `gaps`.
async fn stop_after(budget: Budget, gaps: &[f64], moments: &[f64]) -> (usize, Report) {
    let shutdown = serving(budget);
    tokio::spawn(shutdown.run());
    sleep(seconds(0.001)).await;
    for &gap in gaps {
        drop(shutdown.drain().admit());
        sleep(seconds(gap)).await;
    }
    let send = |&moment| {
        let drain = shutdown.drain();
        tokio::spawn(async move {
            sleep(seconds(moment)).await;
            drain.admit().is_ok()
        })
    };
    let requests = join_all(moments.iter().map(send));
    let report = stop(&shutdown).await;
    (requests.await.into_iter().flatten().filter(|&admitted| admitted).count(), report)
}

#[tokio::test(start_paused = true)]
async fn the_quiet_that_ends_the_delay_grows_with_the_gaps_in_the_traffic() {
    let sparse = [1.0, 1.5, 3.0, 4.0, 6.5, 7.0, 10.5, 14.0];
    assert_eq!(stop_under(&sparse).await.0, sparse.len());

    let dense: Vec<f64> = (1..=400).map(|count| f64::from(count) / 100.0).collect();
    let (_, report) = stop_under(&dense).await;
    assert!(report.elapsed() < seconds(6.5) && !report.still_arriving(), "{report}");
}

#[tokio::test(start_paused = true)]
async fn the_verdict_says_if_the_delay_ended_within_an_ordinary_gap() {
    let (_, report) = stop_under(&[4.0, 8.0, 12.0]).await;
    assert!(report.is_clean() && report.still_arriving(), "{report}");
    let verdict = report.to_string();
    assert!(verdict.starts_with("stopped in") && verdict.contains("still arriving"), "{verdict}");
    for moments in [&[1.0, 2.0, 3.0][..], &[4.5]] {
        assert!(!stop_under(moments).await.1.still_arriving(), "{moments:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn traffic_that_outlasts_the_delay_makes_the_exit_unclean_and_a_poller_does_not() {
    for (gap, exit_code) in [(0.25, 1), (0.6, 1), (1.0, 0), (5.0, 0)] {
        for offset in [0.0, 0.33, 0.66, 0.99] {
            let moments: Vec<f64> = (0..99).map(|nth| offset + f64::from(nth) * gap).collect();
            assert_eq!(stop_under(&moments).await.1.exit_code(), exit_code, "{gap} from {offset}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn sparse_traffic_before_the_signal_is_not_taken_for_silence_after_it() {
    for moments in [&[7.0, 14.0][..], &[0.1, 7.0]] {
        let (admitted, report) = stop_after(Budget::new(), &[7.0, 7.0, 0.1], moments).await;
        assert_eq!(admitted, 2, "{report}");
    }
    let (_, report) = stop_after(Budget::new(), &[9.0, 9.0, 0.1], &[9.0]).await;
    assert!(report.still_arriving() && report.is_clean(), "{report}");
}

#[tokio::test(start_paused = true)]
async fn earlier_traffic_costs_no_time_if_it_was_dense_or_has_ended_or_no_delay_is_needed() {
    for (budget, gaps, delay) in [
        ("", &[0.1; 99][..], 5.0),
        ("", &[0.1], 5.0),
        ("", &[6.0, 0.6, 0.45, 0.1], 5.0),
        ("", &[3.0, 3.0, 60.0], 5.0),
        ("delay=0..15", &[7.0, 7.0, 0.1], 0.5),
        ("delay=1..15", &[7.0, 7.0, 0.1], 3.0),
    ] {
        let (_, report) = stop_after(budget.parse().unwrap(), gaps, &[]).await;
        assert_eq!(report.time_in(Phase::LameDuck), seconds(delay), "{budget} after {gaps:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_scraper_is_served_and_is_no_traffic() {
    for (path, header, delay) in [
        ("/metrics", "accept", 5.0),
        ("/stats", "x-prometheus-scrape-timeout-seconds", 5.0),
        ("/shops/4/metrics", "accept", 15.0),
    ] {
        let shutdown = serving(Budget::new());
        let app = DrainLayer::new(&shutdown.drain()).layer(axum::Router::new().fallback("up"));
        let scraper = tokio::spawn(async move {
            for _ in 0..80 {
                sleep(seconds(0.25)).await;
                let request = http::Request::get(path).header(header, "10").body(String::new());
                app.clone().oneshot(request.unwrap()).await.unwrap();
            }
        });
        let report = stop(&shutdown).await;
        scraper.abort();
        assert_eq!(report.time_in(Phase::LameDuck), seconds(delay), "{path}");
        assert!(report.finished() > 15, "{report}");
    }
}

fn expect_advice(platform: (&str, &str), is_probed: bool, advised: &str, withheld: &str) {
    on_platform(platform, async |shutdown| {
        let log = Log::capture();
        shutdown.server("http", shutdown.drain().reached(Phase::Closing));
        send_for(shutdown.drain(), 20.0);
        if is_probed {
            shutdown.drain().readiness().unwrap();
        }
        assert_eq!(stop(&shutdown).await.exit_code(), 1);
        let warning = &log.lines("still arriving")[0];
        assert!(warning.contains(advised) && !warning.contains(withheld), "{warning}");
    });
}

#[test]
fn a_balancer_that_checks_is_advised_to_check_more_often() {
    expect_advice(("DRAIN_GRACE", "12"), true, "shorten the interval", "DRAIN_DELAY=0");
}

#[test]
fn no_delay_is_advised_on_a_host_that_shows_no_sign_of_a_balancer() {
    expect_advice(("DRAIN_GRACE", "12"), false, "DRAIN_DELAY=0", "interval");
}

#[test]
fn a_platform_that_has_a_balancer_is_never_advised_to_drop_the_delay() {
    expect_advice(("RENDER", "true"), false, "maxShutdownDelaySeconds", "DRAIN_DELAY=0");
}

/// Gives `drain` a port until it closes.
async fn listen(drain: &Drain) {
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let listener = tower_drain::net::Listener::new(drain, socket);
    let closing = drain.reached(Phase::Closing);
    tokio::spawn(async move {
        closing.await;
        drop(listener);
    });
}

#[tokio::test(start_paused = true)]
async fn a_later_stages_port_has_a_delay_and_spoils_the_exit_only_if_it_is_the_first_port() {
    for (has_earlier_port, exit_code) in [(false, 1), (true, 0)] {
        let (log, shutdown) = (Log::capture(), Shutdown::new(Budget::new()).unwrap());
        let later = shutdown.stage("later");
        listen(&later).await;
        if has_earlier_port {
            listen(&shutdown.drain()).await;
        }
        send_for(later, 99.0);
        let report = stop(&shutdown).await;
        assert_eq!(
            (report.time_in(Phase::LameDuck), report.exit_code()),
            (seconds(15.0), exit_code)
        );
        assert_eq!(log.lines("readiness fails").len(), 1);
    }
}
