//! Work behind the response, in a process that has the defaults of its platform.

use std::convert::Infallible;

use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::sleep;
use tower_drain::{Budget, Phase, Report, Shutdown};

use crate::common::Log;
use crate::support::{Events, endless, finish, forever, on_platform, seconds, work_for};

/// Its delay is 5 s, and Render's is half a second. Both have a grace of 30 s.
const KUBERNETES: (&str, &str) = ("KUBERNETES_SERVICE_HOST", "cluster");
const RENDER: (&str, &str) = ("RENDER", "true");
/// It has Docker's times, and needs no file.
const TEN_SECONDS: (&str, &str) = ("VCAP_APPLICATION", "{}");

/// It takes a second for each row, and half a second for its last flush.
fn writer(events: &Events) -> (UnboundedSender<()>, impl Future<Output = ()> + use<>) {
    let (sender, mut rows) = unbounded_channel();
    let write = async move {
        while let Some(()) = rows.recv().await {
            sleep(seconds(1.0)).await;
        }
        sleep(seconds(0.5)).await;
    };
    (sender, events.after("flushed", write))
}

fn send(sender: &UnboundedSender<()>, rows: usize) {
    (0..rows).for_each(|_| sender.send(()).unwrap());
}

/// Serves an app that has this state, does `last_request`, and stops. It has one hook.
async fn stop_after<S: Send + 'static>(
    shutdown: &Shutdown,
    events: &Events,
    state: S,
    last_request: impl FnOnce(),
) -> Report {
    let drained = shutdown.drain().drained();
    shutdown.server("http", async move {
        drained.await;
        drop(state);
    });
    shutdown.close("pool", events.hook("closed", 0.0));
    let signal = async {
        sleep(seconds(0.001)).await;
        last_request();
        shutdown.stop("test");
    };
    tokio::join!(finish(shutdown), signal).0
}

fn expect_clean(report: &Report) {
    assert!(report.to_string().starts_with("stopped cleanly"), "{report}");
}

fn expect_untracked(report: &Report, count: usize) {
    assert_eq!((report.exit_code(), report.untracked()), (0, count), "{report}");
    assert!(report.to_string().starts_with("stopped in "), "{report}");
}

#[test]
fn a_background_writer_works_off_its_backlog_and_flushes() {
    on_platform(KUBERNETES, async |shutdown| {
        let events = Events::new();
        let (sender, write) = writer(&events);
        send(&sender, 16);
        expect_clean(
            &stop_after(shutdown.background("writer", write), &events, sender, || ()).await,
        );
        assert_eq!(events.all().await, ["flushed at 16.5", "closed at 16.5"]);
    });
}

#[test]
fn a_plain_writer_from_start_up_works_off_its_backlog_and_flushes() {
    on_platform(RENDER, async |shutdown| {
        let events = Events::new();
        let (sender, write) = writer(&events);
        tokio::spawn(write);
        send(&sender, 4);
        expect_clean(&stop_after(&shutdown, &events, sender, || ()).await);
        assert_eq!(events.all().await, ["flushed at 4.5", "closed at 4.5"]);
    });
}

#[test]
fn a_writers_time_begins_when_the_server_has_dropped_its_sender() {
    on_platform(RENDER, async |shutdown| {
        let events = Events::new();
        let (sender, write) = writer(&events);
        tokio::spawn(write);
        shutdown.server("a slow download", async move {
            sleep(seconds(8.0)).await;
            drop(sender);
        });
        expect_clean(&stop_after(&shutdown, &events, (), || ()).await);
        assert_eq!(events.all().await, ["flushed at 8.5", "closed at 8.5"]);
    });
}

#[test]
fn tasks_from_start_up_that_end_in_the_stop_hide_no_job() {
    on_platform(RENDER, async |shutdown| {
        let events = Events::new();
        let (client, connection) = tokio::sync::oneshot::channel::<()>();
        tokio::spawn(connection);
        tokio::spawn(shutdown.drain().reached(Phase::LameDuck));
        let webhook = || drop(tokio::spawn(events.hook("sent", 14.0)));
        expect_clean(&stop_after(&shutdown, &events, client, webhook).await);
        assert_eq!(events.all().await, ["sent at 14", "closed at 14"]);
    });
}

#[test]
fn a_job_that_the_last_request_spawns_as_it_ends_gets_the_long_time() {
    on_platform(RENDER, async |shutdown| {
        let events = Events::new();
        let (client, connection) = tokio::sync::oneshot::channel::<()>();
        tokio::spawn(connection);
        let webhook = events.hook("sent", 9.0);
        let request = async {
            sleep(seconds(2.0)).await;
            tokio::spawn(webhook);
        };
        let request = || drop(shutdown.drain().spawn("request", request));
        // The server takes a moment to close its last connection.
        let drained = shutdown.drain().drained();
        shutdown.server("api", async move {
            drained.await;
            sleep(seconds(0.001)).await;
            drop(client);
        });
        expect_clean(&stop_after(&shutdown, &events, (), request).await);
        assert_eq!(events.all().await, ["sent at 11", "closed at 11"]);
    });
}

#[test]
fn a_task_that_ends_at_the_signal_hides_no_job_that_begins_in_the_delay() {
    on_platform(KUBERNETES, async |shutdown| {
        let events = Events::new();
        tokio::spawn(shutdown.drain().reached(Phase::LameDuck));
        let webhook = events.hook("sent", 12.0);
        let request = async {
            sleep(seconds(1.0)).await;
            tokio::spawn(webhook);
        };
        let request = || drop(shutdown.drain().spawn("request", request));
        expect_clean(&stop_after(&shutdown, &events, (), request).await);
    });
}

#[test]
fn what_an_actor_hands_on_as_it_ends_is_awaited() {
    on_platform(RENDER, async |shutdown| {
        let events = Events::new();
        let ((sender, write), upload) = (writer(&events), events.hook("uploaded", 3.0));
        shutdown.actor("writer", async {
            write.await;
            tokio::spawn(upload);
        });
        expect_clean(&stop_after(&shutdown, &events, sender, || ()).await);
        assert_eq!(events.all().await, ["flushed at 1", "uploaded at 4", "closed at 4"]);
    });
}

#[test]
fn loops_that_are_dropped_with_their_connections_leave_the_hooks_their_time() {
    on_platform(KUBERNETES, async |shutdown| {
        let events = Events::new();
        for _ in 0..2 {
            let (client, connection) = tokio::sync::oneshot::channel::<()>();
            tokio::spawn(connection);
            shutdown.background("refresh", async move {
                forever().await;
                drop(client);
            });
        }
        tokio::spawn(forever());
        expect_untracked(&stop_after(&shutdown, &events, (), || ()).await, 3);
        assert_eq!(events.all().await, ["closed at 19.3"]);
    });
}

#[tokio::test(start_paused = true)]
async fn a_child_runs_its_hooks_as_soon_as_its_parent_is_cut() {
    let (parent, events) = (tower_drain::Drain::new(), Events::new());
    let child = Shutdown::child(&parent, "tenant", Budget::new()).unwrap();
    child.background("writer", forever()).close("pool", events.hook("closed", 0.0));
    let running = tokio::spawn(child.run());
    parent.start();
    sleep(seconds(2.0)).await;
    parent.cut();
    assert_eq!(running.await.unwrap().untracked(), 1);
    assert_eq!(events.all().await, ["closed at 2"]);
}

#[test]
fn in_a_grace_of_ten_seconds_a_plain_task_of_five_ends() {
    on_platform(TEN_SECONDS, async |shutdown| {
        let events = Events::new();
        let job = || drop(tokio::spawn(events.hook("sent", 5.0)));
        expect_clean(&stop_after(&shutdown, &events, (), job).await);
        assert_eq!(events.all().await, ["sent at 5", "closed at 5"]);
    });
}

#[test]
fn a_task_from_start_up_costs_the_short_time_and_is_counted_with_the_way_to_skip_it() {
    on_platform(KUBERNETES, async |shutdown| {
        let (log, events) = (Log::capture(), Events::new());
        tokio::spawn(forever());
        expect_untracked(&stop_after(&shutdown, &events, (), || ()).await, 1);
        assert_eq!(events.all().await, ["closed at 10.3"]);
        assert_eq!(log.lines("Budget::new().untracked(Duration::ZERO)").len(), 1);

        let quick = Shutdown::from_env_or(Budget::new().untracked(seconds(0.0))).unwrap();
        let report = stop_after(&quick, &events, (), || ()).await;
        assert_eq!(report.elapsed(), seconds(5.0));
    });
}

#[test]
fn a_task_that_ends_only_because_its_pool_is_closed_is_counted() {
    on_platform(RENDER, async |shutdown| {
        let (pool, closed) = tokio::sync::oneshot::channel::<()>();
        tokio::spawn(closed);
        shutdown.close("database", async { drop(pool) });
        expect_untracked(&stop_after(&shutdown, &Events::new(), (), || ()).await, 1);
    });
}

#[test]
fn a_task_that_a_hook_leaves_is_counted() {
    on_platform(RENDER, async |shutdown| {
        shutdown.close("telemetry", async { drop(tokio::spawn(forever())) });
        expect_untracked(&stop_after(&shutdown, &Events::new(), (), || ()).await, 1);
    });
}

#[test]
fn the_task_that_runs_the_stop_is_not_counted() {
    on_platform(RENDER, async |shutdown| {
        let running = tokio::spawn(shutdown.run());
        shutdown.stop("test");
        expect_clean(&running.await.unwrap());
    });
}

#[test]
fn a_start_up_that_the_signal_ends_still_waits_for_its_tasks() {
    on_platform(RENDER, async |shutdown| {
        let events = Events::new();
        let report = shutdown.run_with(async {
            tokio::spawn(events.hook("migrated", 2.0));
            shutdown.close("pool", events.hook("closed", 0.0)).stop("test");
            forever().await;
        });
        expect_clean(&report.await);
        assert_eq!(events.all().await, ["migrated at 2", "closed at 2"]);
    });
}

#[test]
fn a_loop_that_cannot_end_outlives_the_newer_tasks_and_costs_no_time() {
    on_platform(RENDER, async |shutdown| {
        let events = Events::new();
        let (sender, write) = writer(&events);
        let (client, connection) = tokio::sync::oneshot::channel::<()>();
        tokio::spawn(connection);
        shutdown.background("writer", write);
        shutdown.background("refresh", endless(events.until_dropped("dropped")));
        shutdown.background(
            "flusher",
            endless(async move {
                forever().await;
                drop(sender)
            }),
        );
        shutdown.background("fallible", std::future::pending::<Result<Infallible, String>>());
        let job = || drop(tokio::spawn(events.hook("sent", 3.0)));
        expect_clean(&stop_after(&shutdown, &events, client, job).await);
        let expected = ["sent at 3", "dropped at 3", "flushed at 3.5", "closed at 3.5"];
        assert_eq!(events.all().await, expected);
    });
}

#[test]
fn an_undeclared_loop_is_named_and_the_writer_whose_sender_it_held_still_flushes() {
    on_platform(KUBERNETES, async |shutdown| {
        let (log, events) = (Log::capture(), Events::new());
        let (sender, write) = writer(&events);
        shutdown.background("writer", write).background("ticker", async move {
            forever().await;
            drop(sender);
        });
        expect_untracked(&stop_after(&shutdown, &events, (), || ()).await, 1);
        assert_eq!(events.all().await, ["flushed at 17.5", "closed at 17.5"]);
        assert!(!log.lines("still running: writer, ticker").is_empty());
        let [advice] = &log.lines("`-> !`")[..] else { panic!("{:?}", log.lines("")) };
        assert!(advice.contains("\"ticker\""), "{advice}");
    });
}

#[test]
fn a_writer_flushes_even_if_the_work_ran_until_the_cut() {
    on_platform(RENDER, async |shutdown| {
        let events = Events::new();
        let (sender, write) = writer(&events);
        shutdown.background("writer", write);
        let stuck = || work_for(&shutdown.drain(), 99.0);
        assert_eq!(stop_after(&shutdown, &events, sender, stuck).await.untracked(), 0);
        assert_eq!(events.all().await, ["flushed at 25.5", "closed at 25.5"]);
    });
}

#[test]
fn a_background_task_that_a_child_drops_is_in_its_parents_verdict() {
    on_platform(RENDER, async |shutdown| {
        let child = Shutdown::child(&shutdown.drain(), "tenant", Budget::new()).unwrap();
        tokio::spawn(child.background("writer", forever()).run());
        expect_untracked(&stop_after(&shutdown, &Events::new(), (), || ()).await, 1);
    });
}

/// A paused clock waits for the blocking pool, so these run in real time.
#[cfg(target_os = "linux")]
mod threads {
    use std::sync::mpsc::channel;

    use super::*;
    use crate::common::until;

    /// The job blocks as an idle thread does, on a thread that start-up has used.
    fn expect_the_hooks_to_wait(spawn: fn(Box<dyn FnOnce() + Send>)) {
        on_platform(RENDER, async |shutdown| {
            tokio::time::resume();
            tokio::task::spawn_blocking(|| ()).await.unwrap();
            let (log, events, (go, wait)) = (Log::capture(), Events::new(), channel::<()>());
            let own = events.clone();
            let job = || spawn(Box::new(move || _ = (wait.recv(), own.note("done"))));
            let release = async {
                until(async || !log.lines("shutdown: waiting").is_empty()).await;
                drop(go);
            };
            expect_clean(&tokio::join!(stop_after(&shutdown, &events, (), job), release).0);
            let events = events.all().await;
            assert!(events[0].starts_with("done") && events.len() == 2, "{events:?}");
        });
    }

    #[test]
    fn the_hooks_wait_for_spawn_blocking() {
        expect_the_hooks_to_wait(|job| drop(tokio::task::spawn_blocking(job)));
    }

    #[test]
    fn the_hooks_wait_for_a_thread() {
        expect_the_hooks_to_wait(|job| drop(std::thread::spawn(job)));
    }

    #[test]
    fn a_busy_thread_is_counted_and_the_idle_ones_of_the_pool_are_not() {
        on_platform(("DRAIN_GRACE", "6"), async |shutdown| {
            tokio::time::resume();
            let (_go, wait) = channel::<()>();
            let jobs = || {
                let all_started = std::sync::Arc::new(std::sync::Barrier::new(8));
                for all_started in std::iter::repeat_n(all_started, 8) {
                    tokio::task::spawn_blocking(move || all_started.wait());
                }
                tokio::task::spawn_blocking(move || wait.recv());
            };
            expect_untracked(&stop_after(&shutdown, &Events::new(), (), jobs).await, 1);
        });
    }
}
