//! A full server makes room for a new client by closing the connection that has been idle longest.

use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use crate::common::client::{PREFACE, frames, read_head, read_response, read_rest, send, upgrade};
use crate::rig::{Io, Rig, brisk, everywhere, ms, on_both_runtimes};

async fn expect_served(client: &mut Io) {
    send(client, "/").await;
    assert_eq!(read_response(client).await.unwrap().0, 200);
}

#[test]
fn the_longest_idle_goes_and_only_when_a_client_waits() {
    everywhere(async |setup| {
        let rig = Rig::start_with(setup, brisk(), |server| server.max_connections(3)).await;
        let (mut first, mut second) = (rig.kept_alive().await, rig.kept_alive().await);
        let mut third = rig.kept_alive().await;
        // This is longer than an idle close takes.
        sleep(ms(800)).await;
        for client in [&mut second, &mut third, &mut first] {
            expect_served(client).await;
            sleep(ms(100)).await;
        }
        let mut fourth = rig.kept_alive().await;
        assert_eq!(read_rest(&mut second).await.unwrap(), b"");
        for client in [&mut first, &mut third, &mut fourth] {
            expect_served(client).await;
        }
    });
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs the large send buffers of Linux")]
fn a_connection_that_is_in_use_is_passed_over() {
    on_both_runtimes(async |setup| {
        let rig = Rig::start_with(setup, brisk(), |server| server.max_connections(5)).await;
        let (mut held, mut socket) = (rig.open("/held").await, rig.connect().await);
        upgrade(&mut socket, "/plain/ws").await;
        let (mut events, mut reader) = (rig.open("/events").await, rig.open("/big?mb=1").await);
        read_head(&mut events).await.unwrap();
        read_head(&mut reader).await.unwrap();
        let mut idle = rig.kept_alive().await;
        assert_eq!(rig.get("/livez").await.0, 200);
        assert_eq!(read_rest(&mut idle).await.unwrap(), b"");
        assert_eq!(rig.drain.in_flight(), 3);
        rig.release();
        assert_eq!(read_response(&mut held).await.unwrap().0, 200);
    });
}

#[test]
fn an_idle_http2_client_is_sent_a_goaway_and_what_crosses_that_is_served() {
    on_both_runtimes(async |setup| {
        let rig = Rig::start_with(setup, brisk(), |server| server.max_connections(1)).await;
        let mut idle = rig.connect().await;
        idle.write_all(&[PREFACE, &frames::get(1, "/")].concat()).await.unwrap();
        frames::next(&mut idle, frames::DATA).await.unwrap();
        let mut waiting = rig.open("/livez").await;
        frames::next(&mut idle, frames::GOAWAY).await.unwrap();
        idle.write_all(&frames::get(3, "/")).await.unwrap();
        assert_eq!(frames::next(&mut idle, frames::HEADERS).await.unwrap()[0], frames::OK);
        assert_eq!(read_response(&mut waiting).await.unwrap().0, 200);
    });
}

#[test]
fn an_http2_client_that_had_a_large_response_and_never_closes_makes_room_too() {
    on_both_runtimes(async |setup| {
        let rig = Rig::start_with(setup, brisk(), |server| server.max_connections(1)).await;
        let mut idle = rig.connect().await;
        let window = frames::frame(frames::WINDOW_UPDATE, 0, 0, &(1_u32 << 20).to_be_bytes());
        idle.write_all(&[PREFACE, &window].concat()).await.unwrap();
        for stream in (1..20).step_by(2) {
            idle.write_all(&frames::get(stream, "/kb?n=8")).await.unwrap();
            frames::next(&mut idle, frames::DATA).await.unwrap();
        }
        assert_eq!(rig.get("/livez").await.0, 200);
    });
}
