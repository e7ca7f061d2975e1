use futures_util::future::join_all;
use tokio::time::{advance, sleep};
use tower_drain::shutdown::Hook;
use tower_drain::{Budget, Drain, Phase, Report, Shutdown};

use crate::common::Log;
use crate::support::{finish, seconds, serving, stop};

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
    assert!(report.is_clean(), "{report}");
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
    let shutdown = serving(Budget::new());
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
    assert!(report.to_string().contains("still arriving"), "{report}");
    for moments in [&[1.0, 2.0, 3.0][..], &[4.5]] {
        assert!(!stop_under(moments).await.1.still_arriving(), "{moments:?}");
    }
}
