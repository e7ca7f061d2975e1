//! WebSockets whose handlers know nothing of the drain, which the server closes itself.

use axum::Extension;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::routing::get;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tower_drain::http::Endless;
use tower_drain::{Budget, Drain, Phase};

use crate::common::client::upgrade;
use crate::common::{Log, soon};
use crate::rig::{
    Io, Rig, Setup, brief, brisk, cut_names, everywhere, hasty, ms, on_both_runtimes,
};
use crate::streams::HI;

const GOING_AWAY: (u8, &[u8]) = (0x88, b"\x03\xe9");
const CLOSE: &[u8] = b"\x88\x82\0\0\0\0\x03\xe9";
const PONG: &[u8] = b"\x8a\x80\0\0\0\0";

async fn open(rig: &Rig, path: &str) -> Io {
    let mut client = rig.connect().await;
    assert!(upgrade(&mut client, path).await.starts_with("http/1.1 101"));
    client
}

/// The first byte of the next frame, and its payload.
async fn frame(client: &mut Io) -> (u8, Vec<u8>) {
    let first = soon(client.read_u8()).await.unwrap();
    let length = match client.read_u8().await.unwrap() {
        126 => client.read_u16().await.unwrap().into(),
        127 => client.read_u64().await.unwrap(),
        length => length.into(),
    };
    let mut payload = vec![0; length as usize];
    soon(client.read_exact(&mut payload)).await.unwrap();
    (first, payload)
}

async fn expect_going_away(client: &mut Io) {
    let (first, payload) = frame(client).await;
    assert_eq!((first, &*payload), GOING_AWAY);
}

async fn leave(mut client: Io) {
    expect_going_away(&mut client).await;
    client.write_all(CLOSE).await.unwrap();
    client.flush().await.unwrap();
}

/// Serves `handler` at `/plain`, and with the mark at `/marked`.
async fn start_with<F>(
    setup: Setup,
    budget: Budget,
    handler: impl Fn(WebSocket, Drain) -> F + Clone + Send + Sync + 'static,
) -> Rig
where
    F: Future<Output = ()> + Send + 'static,
{
    let rig = Rig::new(setup, budget);
    let drain = rig.drain.clone();
    let plain =
        async move |upgrade: WebSocketUpgrade| upgrade.on_upgrade(move |it| handler(it, drain));
    let marked = axum::middleware::map_response(async |it: axum::response::Response| {
        (Extension(Endless::new()), it)
    });
    let app =
        rig.app().route("/plain", get(plain.clone())).route("/marked", get(plain).layer(marked));
    rig.serve(app, |server| server).await
}

#[test]
fn a_plain_websocket_is_closed_just_before_the_cut_and_cleanly_if_its_client_waits_for_nothing() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, brief()).await;
        let (silent, mut answered) = (open(&rig, "/plain/ws").await, open(&rig, "/plain/ws").await);
        answered.write_all(HI).await.unwrap();
        assert_eq!(frame(&mut answered).await.1, b"hi");
        rig.stop_until(Phase::Cancelling).await;
        assert_eq!(rig.drain.in_flight(), 2, "one was closed before the notice");
        answered.write_all(PONG).await.unwrap();
        assert_eq!(frame(&mut answered).await.0, PONG[0], "the handler echoes it");
        tokio::join!(leave(silent), leave(answered));
        let report = rig.report().await;
        assert!(report.is_clean() && (report.dismissed(), report.finished()) == (2, 0), "{report}");
    });
}

#[tokio::test]
async fn a_client_that_has_spoken_since_the_signal_makes_the_exit_unclean() {
    let (log, rig) =
        (Log::capture(), Rig::start(Setup { is_threaded: false, is_tls: false }, brief()).await);
    let mut client = open(&rig, "/plain/ws").await;
    rig.stop_until(Phase::Closing).await;
    client.write_all(HI).await.unwrap();
    assert_eq!(frame(&mut client).await.1, b"hi");
    leave(client).await;
    let report = rig.report().await;
    assert_eq!(cut_names(&report), ["GET /plain/ws"]);
    assert!(
        log.lines("Endless").iter().any(|line| line.contains("GET /plain/ws")),
        "{:?}",
        log.lines("")
    );
    assert!(!report.to_string().contains("raise"), "{report}");
}

#[test]
fn so_does_a_call_with_no_reply_one_that_was_never_read_and_one_that_crosses_the_close() {
    on_both_runtimes(async |setup| {
        let (heard, mut has_heard) = mpsc::unbounded_channel();
        let rig = start_with(setup, brief(), move |mut socket, _| {
            let heard = heard.clone();
            async move {
                heard.send(socket.recv().await.unwrap().is_ok()).unwrap();
                socket.send("done".into()).await.unwrap();
                heard.send(socket.recv().await.is_some()).unwrap();
                std::future::pending().await
            }
        })
        .await;
        let mut unanswered = open(&rig, "/plain").await;
        unanswered.write_all(HI).await.unwrap();
        assert_eq!(frame(&mut unanswered).await.1, b"done");
        unanswered.write_all(HI).await.unwrap();
        for _ in 0..2 {
            assert_eq!(soon(has_heard.recv()).await, Some(true));
        }
        let mut unread = open(&rig, "/plain").await;
        unread.write_all(&[HI, PONG].concat()).await.unwrap();
        assert_eq!(frame(&mut unread).await.1, b"done");
        unread.write_all(HI).await.unwrap();
        let mut crossing = open(&rig, "/plain/ws").await;

        rig.shutdown.stop("test");
        expect_going_away(&mut crossing).await;
        crossing.write_all(&[HI, CLOSE].concat()).await.unwrap();
        let report = rig.report().await;
        let cut: Vec<_> = report.cut().iter().map(|work| (work.name(), work.count())).collect();
        assert_eq!(cut, [("GET /plain", 2), ("GET /plain/ws", 1)]);
    });
}

#[test]
fn what_a_handler_sends_at_the_notice_arrives_and_what_it_sends_after_the_close_fails() {
    everywhere(async |setup| {
        let (tell, mut told) = mpsc::unbounded_channel();
        let (go_on, may_go_on) = tokio::sync::watch::channel(false);
        let rig = start_with(setup, brief(), move |mut socket, drain| {
            let (tell, mut may_go_on) = (tell.clone(), may_go_on.clone());
            async move {
                drain.reached(Phase::Cancelling).await;
                socket.send("resume at 7".into()).await.unwrap();
                may_go_on.changed().await.unwrap();
                tell.send(socket.send("too late".into()).await.is_err()).unwrap();
            }
        })
        .await;
        let mut client = open(&rig, "/plain").await;
        rig.shutdown.stop("test");
        assert_eq!(frame(&mut client).await.1, b"resume at 7");
        expect_going_away(&mut client).await;
        go_on.send_replace(true);
        assert_eq!(soon(told.recv()).await, Some(true));
        assert!(rig.report().await.is_clean());
    });
}

/// Its handler never ends. That is a plain task, which the stop would wait for.
async fn start_stuck(setup: Setup) -> Rig {
    let budget = brisk().untracked(ms(0));
    start_with(setup, budget, async |_socket, _| std::future::pending().await).await
}

#[test]
fn a_marked_websocket_is_closed_at_once_even_if_its_handler_never_looks() {
    everywhere(async |setup| {
        let rig = start_stuck(setup).await;
        let (mut talking, ignored) = (open(&rig, "/marked/ws").await, open(&rig, "/marked").await);
        talking.write_all(HI).await.unwrap();
        assert_eq!(frame(&mut talking).await.1, b"hi");
        tokio::join!(rig.expect_clean(), leave(talking), leave(ignored));
        assert_eq!(rig.report().await.dismissed(), 2);
    });
}

#[test]
fn the_close_comes_between_two_messages() {
    everywhere(async |setup| {
        let sizes = [0, 125, 126, 65_535, 65_536, 300_000];
        let rig = start_with(setup, brisk().closing(ms(2000)), move |mut socket, _| async move {
            for size in sizes.into_iter().cycle() {
                if socket.send(Message::Binary(vec![0x88; size].into())).await.is_err() {
                    return;
                }
            }
        })
        .await;
        let mut client = open(&rig, "/marked").await;
        for (nth, size) in sizes.into_iter().cycle().enumerate() {
            if nth == 8 {
                rig.shutdown.stop("test");
            }
            let (first, payload) = frame(&mut client).await;
            if first == GOING_AWAY.0 {
                assert_eq!(payload, GOING_AWAY.1);
                break;
            }
            assert_eq!((first, payload.len()), (0x82, size));
        }
        drop(client);
        rig.expect_clean().await;
    });
}

#[test]
fn a_predicate_can_mark_a_websocket() {
    on_both_runtimes(async |setup| {
        let rig = Rig::start_with(setup, brisk(), |server| {
            server.layer(|layer| {
                layer.endless_if(|_, path, head| path == "/plain/ws" && head.status == 101)
            })
        })
        .await;
        let client = open(&rig, "/plain/ws").await;
        tokio::join!(rig.expect_clean(), leave(client));
    });
}

#[test]
fn a_reply_that_is_still_in_the_kernel_is_owed_whoever_closes() {
    let stall = async |setup, stays| {
        let (tell, mut told) = mpsc::unbounded_channel();
        let rig = start_with(setup, brief(), move |mut socket, _| {
            let tell = tell.clone();
            async move {
                socket.recv().await;
                // This is more than the client's buffer takes, and less than the server's does.
                socket.send(vec![0; 600 << 10].into()).await.unwrap();
                tell.send(()).unwrap();
                if stays {
                    socket.recv().await;
                }
            }
        })
        .await;
        let mut stalled = open(&rig, "/plain").await;
        stalled.write_all(HI).await.unwrap();
        soon(told.recv()).await;
        assert_eq!(cut_names(&rig.report().await), ["response not delivered"]);
    };
    on_both_runtimes(async |setup| _ = tokio::join!(stall(setup, true), stall(setup, false)));
}

#[test]
fn a_client_that_floods_and_ignores_the_close_does_not_hold_the_stop() {
    on_both_runtimes(async |setup| {
        let rig = start_stuck(setup).await;
        let (mut client, flood) = (open(&rig, "/marked").await, HI.repeat(8000));
        tokio::spawn(async move { while client.write_all(&flood).await.is_ok() {} });
        rig.expect_clean().await;
    });
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs the large send buffers of Linux")]
fn what_a_handler_wrote_before_it_ended_is_owed() {
    let late = async |setup| {
        let rig = Rig::start(setup, brisk()).await;
        let mut client = open(&rig, "/plain/export").await;
        rig.in_flight(0).await;
        rig.shutdown.stop("test");
        let ended = tokio::time::timeout(ms(2000), rig.shutdown.run()).await;
        assert!(ended.is_err(), "the process would have exited");
        client.write_all(PONG).await.unwrap();
        for _ in 0..100 {
            assert_eq!(frame(&mut client).await.1.len(), 10_000);
        }
        assert_eq!(frame(&mut client).await.0, CLOSE[0]);
        drop(client);
        rig.expect_clean().await;
    };
    let never = async |setup| {
        let rig = Rig::start(setup, hasty()).await;
        let _stalled = open(&rig, "/plain/export").await;
        rig.in_flight(0).await;
        assert_eq!(cut_names(&rig.report().await), ["response not delivered"]);
    };
    everywhere(async |setup| _ = tokio::join!(late(setup), never(setup)));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs the large send buffers of Linux")]
fn what_a_handler_wrote_before_its_close_is_owed_while_it_waits_for_the_reply() {
    on_both_runtimes(async |setup| {
        let rig = start_with(setup, hasty(), async |mut socket, _| {
            socket.send(vec![0; 600 << 10].into()).await.unwrap();
            socket.send(Message::Close(None)).await.unwrap();
            while let Some(Ok(_)) = socket.recv().await {}
        });
        let rig = rig.await;
        let _stalled = open(&rig, "/plain").await;
        assert_eq!(cut_names(&rig.report().await), ["response not delivered"]);
    });
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs the large send buffers of Linux")]
fn a_handler_that_says_that_it_is_going_away_owes_a_stalled_client_nothing() {
    on_both_runtimes(async |setup| {
        let rig = start_with(setup, brisk(), async |mut socket, drain| {
            socket.send(vec![0; 600 << 10].into()).await.unwrap();
            drain.dismissed().await;
            let goodbye = CloseFrame { code: close_code::AWAY, reason: "restarting".into() };
            socket.send(Message::Close(Some(goodbye))).await.unwrap();
        })
        .await;
        let _stalled = open(&rig, "/plain").await;
        rig.expect_clean().await;
    });
}

#[test]
fn a_stalled_client_of_a_plain_websocket_has_lost_nothing_unless_it_has_spoken() {
    everywhere(async |setup| {
        let rig = start_with(setup, brief(), async |mut socket, _| {
            socket.recv().await;
            while socket.send(vec![0; 64 << 10].into()).await.is_ok() {}
        })
        .await;
        let (_silent, mut asking) = (open(&rig, "/plain/push").await, open(&rig, "/plain").await);
        asking.write_all(HI).await.unwrap();
        frame(&mut asking).await;
        let report = rig.report().await;
        assert_eq!((cut_names(&report), report.dismissed()), (vec!["GET /plain"], 1));
    });
}
