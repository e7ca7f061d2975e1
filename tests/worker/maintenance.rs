use tokio::time::sleep;
use tower::{ServiceBuilder, service_fn};
use tower_drain::BoxError;
use tower_drain::worker::{Worker, repeat};

use crate::queue::{Queue, SECOND, shutdown, work};

#[tokio::test(start_paused = true)]
async fn maintenance_waits_for_running_jobs_and_starts_no_others_until_it_ends() {
    let (shutdown, queue) = (shutdown(), Queue::of([5, 1]));
    let (drain, log) = (shutdown.drain(), queue.clone());
    queue.state().fetch_takes = SECOND;
    let step = move || {
        log.note("step");
        async { Ok::<_, BoxError>(()) }
    };
    shutdown
        .worker("jobs", Worker::new(&drain, queue.clone(), service_fn(|job| work(job, true))))
        .worker("sweep", repeat(&drain, "sweep", SECOND * 4, step))
        .task("resident", drain.reached(tower_drain::Phase::LameDuck));
    tokio::spawn(shutdown.run());

    sleep(SECOND * 2).await;
    let maintenance = drain.maintenance("test");
    maintenance.idle().await;
    queue.note("idle");
    sleep(SECOND * 4).await;
    drop(maintenance);
    // This one begins during a fetch, which has no guard for it to wait for.
    sleep(SECOND / 2).await;
    let _again = drain.maintenance("test");
    sleep(SECOND * 9).await;

    assert_eq!(
        [queue.calls("idle"), queue.calls("step")],
        [&["idle at 6"][..], &["step at 0", "step at 10"]]
    );
    assert_eq!(queue.calls("fetch"), ["fetch 1 at 0", "fetch 1 at 10"]);
    assert_eq!(queue.calls("settled"), ["settled: ack 0 at 6", "settled: back (1, 1) at 11"]);
}

#[tokio::test(start_paused = true)]
async fn jobs_that_wait_for_the_handler_go_back_when_maintenance_begins() {
    let (drain, queue) = (tower_drain::Drain::new(), Queue::of([0; 4]));
    let handler = ServiceBuilder::new().rate_limit(1, SECOND * 9).service_fn(|job| work(job, true));
    tokio::spawn(Worker::new(&drain, queue.clone(), handler).concurrency(4).into_future());
    sleep(SECOND).await;
    let maintenance = drain.maintenance("test");
    crate::common::soon(maintenance.idle()).await;
    let expected = [1, 2, 3].map(|id| format!("settled: back ({id}, 0) at 1"));
    assert_eq!(queue.calls("settled: back"), expected);
}

#[tokio::test(start_paused = true)]
async fn a_streams_item_that_comes_during_maintenance_waits_for_its_end() {
    let (drain, log) = (tower_drain::Drain::new(), Queue::of([]));
    let noted = log.clone();
    let handler = service_fn(move |_| {
        noted.note("start");
        async { Ok::<_, BoxError>(()) }
    });
    let stream = futures_util::stream::once(sleep(SECOND * 2));
    let worker = tokio::spawn(Worker::from_stream(&drain, stream, handler).into_future());
    sleep(SECOND).await;
    let maintenance = drain.maintenance("test");
    sleep(SECOND * 2).await;
    crate::common::soon(maintenance.idle()).await;
    drop(maintenance);
    worker.await.unwrap().unwrap();
    assert_eq!(log.calls("start"), ["start at 3"]);
}
