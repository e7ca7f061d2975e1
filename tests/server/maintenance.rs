//! Leaving rotation and coming back, as clients see it.

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::common::client::{PREFACE, frames, read_head, read_response, read_rest, send, upgrade};
use crate::common::soon;
use crate::rig::{Rig, brisk, everywhere, ms, on_both_runtimes};
use crate::streams::with_floods;

#[test]
fn maintenance_moves_clients_off_waits_for_work_and_comes_back() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, brisk()).await;
        let (mut kept_alive, mut held) = (rig.kept_alive().await, rig.open("/held").await);
        let (mut http2, mut socket) = (rig.connect().await, rig.connect().await);
        http2.write_all(&[PREFACE, &frames::get(1, "/")].concat()).await.unwrap();
        frames::next(&mut http2, frames::DATA).await.unwrap();
        upgrade(&mut socket, "/ws").await;
        let mut events = rig.open("/events").await;
        read_head(&mut events).await.unwrap();
        rig.in_flight(3).await;

        let maintenance = rig.drain.maintenance("compacting");
        let (status, text) = rig.get("/readyz").await;
        assert!(status == 503 && text.contains("in maintenance"), "{text}");
        send(&mut kept_alive, "/").await;
        let head = read_head(&mut kept_alive).await.unwrap();
        assert!(head.starts_with("http/1.1 200") && head.contains("connection: close"), "{head}");
        frames::next(&mut http2, frames::GOAWAY).await.unwrap();
        assert_eq!(soon(socket.read_u8()).await.unwrap(), 0x88, "no close frame");
        let mut stream = Vec::new();
        while !stream.ends_with(b"\r\n0\r\n\r\n") {
            stream.push(soon(events.read_u8()).await.unwrap());
        }
        assert!(maintenance.idle().now_or_never().is_none());
        rig.release();
        assert_eq!(read_response(&mut held).await.unwrap().0, 200);
        soon(maintenance.idle()).await;
        assert_eq!(read_rest(&mut held).await.unwrap(), b"");

        drop((maintenance, kept_alive, http2, socket, events, held));
        let head = read_head(&mut rig.open("/readyz").await).await.unwrap();
        assert!(head.starts_with("http/1.1 200") && !head.contains("connection: close"), "{head}");
        rig.expect_clean().await;
    });
}

#[test]
fn a_subscriber_that_has_stalled_does_not_keep_maintenance_from_becoming_idle() {
    on_both_runtimes(async |setup| {
        let rig = Rig::new(setup, brisk());
        let app = with_floods(&rig);
        let rig = rig.serve(app, |server| server).await;
        let (_http1, mut http2) = (rig.open("/flood").await, rig.connect().await);
        http2.write_all(&[PREFACE, &frames::get(1, "/flood")].concat()).await.unwrap();
        rig.in_flight(2).await;
        let maintenance = rig.drain.maintenance("compacting");
        let idle = tokio::time::timeout(ms(15_000), maintenance.idle()).await;
        assert!(idle.is_ok(), "{} streams are still counted", rig.drain.in_flight());
    });
}
