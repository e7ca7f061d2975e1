//! Some HTTP/2 clients fail their calls in flight at a GOAWAY, so it waits for a moment with none.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower_drain::{Budget, Phase};

use crate::common::client::{PREFACE, frames};
use crate::rig::{Io, Kind, PLAIN, Rig, ms, on_both};

fn with_long_delay() -> Budget {
    Budget::new().grace(ms(4_000_000)).delay(ms(1_000_000))
}

/// Lets time pass at once, and then gives the connections their turn.
async fn skip(rig: &Rig, time: Duration) {
    rig.get("/").await;
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
    rig.get("/").await;
}

/// A client whose one call is held, and which has read all that came before.
async fn calling(rig: &Rig) -> Io {
    let mut client = rig.connect().await;
    let calls = [PREFACE, &frames::get(1, "/held"), &frames::get(3, "/")];
    client.write_all(&calls.concat()).await.unwrap();
    frames::next(&mut client, frames::DATA).await.unwrap();
    client
}

async fn expect_answer_and_then_goaway(rig: &Rig, mut client: Io) {
    assert!(client.read_u8().now_or_never().is_none(), "it came during the call");
    rig.release();
    frames::next(&mut client, frames::HEADERS).await.unwrap();
    frames::next(&mut client, frames::GOAWAY).await.unwrap();
}

#[tokio::test]
async fn in_the_delay_it_comes_once_no_stream_is_open() {
    let rig = Rig::start(PLAIN, with_long_delay()).await;
    let client = calling(&rig).await;
    rig.stop_until(Phase::LameDuck).await;
    skip(&rig, ms(400_000)).await;
    expect_answer_and_then_goaway(&rig, client).await;
}

#[tokio::test]
async fn so_it_does_at_an_age_limit() {
    let aged = |server: tower_drain::Server<_>| server.max_connection_age(ms(1_000_000));
    let rig = Rig::start_with(PLAIN, with_long_delay(), aged).await;
    // A server's first connection has the shortest life.
    let client = calling(&rig).await;
    skip(&rig, ms(920_000)).await;
    expect_answer_and_then_goaway(&rig, client).await;
}

#[tokio::test]
async fn a_client_that_is_never_quiet_is_still_sent_away_before_the_port_closes() {
    let rig = Rig::start(PLAIN, with_long_delay()).await;
    let mut client = calling(&rig).await;
    rig.stop_until(Phase::LameDuck).await;
    skip(&rig, ms(700_000)).await;
    frames::next(&mut client, frames::GOAWAY).await.unwrap();
    assert_eq!(rig.drain.phase(), Phase::LameDuck);
}

/// A balancer of connections cannot move it, so its calls would pass for traffic that still arrives.
#[tokio::test]
async fn a_client_that_was_sent_back_in_the_delay_is_sent_away_again_before_its_last_quarter() {
    let rig = Rig::start(PLAIN, with_long_delay()).await;
    rig.stop_until(Phase::LameDuck).await;
    skip(&rig, ms(500_000)).await;
    let client = calling(&rig).await;
    skip(&rig, ms(150_000)).await;
    expect_answer_and_then_goaway(&rig, client).await;
    assert_eq!(rig.drain.phase(), Phase::LameDuck);
}

/// gRPC's C core answers the ping ahead of a call that it has begun, and gives each call a window.
#[tokio::test]
async fn a_call_that_misses_the_last_goaway_takes_no_other_with_it() {
    on_both([Kind::Own, Kind::Axum], 40, async |rig| {
        let mut client = calling(&rig).await;
        rig.stop_until(Phase::Closing).await;
        frames::next(&mut client, frames::GOAWAY).await.unwrap();
        let ping = frames::next(&mut client, frames::PING).await.unwrap();
        let window = frames::frame(frames::WINDOW_UPDATE, 0, 5, &[0, 0, 0, 5]);
        let late = [frames::frame(frames::PING, 1, 0, &ping), frames::get(5, "/"), window];
        client.write_all(&late.concat()).await.unwrap();
        let last = frames::next(&mut client, frames::GOAWAY).await.unwrap();
        assert_eq!(last, [0, 0, 0, 3, 0, 0, 0, 0]);
        rig.release();
        assert_eq!(frames::next(&mut client, frames::HEADERS).await.unwrap()[0], frames::OK);
        drop(client);
        rig.expect_clean().await;
    })
    .await;
}
