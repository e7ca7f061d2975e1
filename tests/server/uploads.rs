//! Request bodies that are read after their response, or never.

use axum::body::Body;
use axum::routing::post;
use bytes::Bytes;
use http::Request;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tower_drain::{Budget, Phase};

use crate::common::client::{read_head, read_response, send};
use crate::common::{soon, until};
use crate::rig::{Io, Rig, Setup, brisk, cut_names, everywhere, hasty, ms, on_both_runtimes};

/// `/late` answers at once, and reads on in a plain task. The head's timeout is short.
async fn start(setup: Setup, budget: Budget) -> (Rig, mpsc::UnboundedReceiver<Option<usize>>) {
    let (rig, (tell, lengths)) = (Rig::new(setup, budget), mpsc::unbounded_channel());
    let late = async move |body: Body| {
        tokio::spawn(async move {
            tell.send(axum::body::to_bytes(body, usize::MAX).await.ok().map(|it| it.len()))
        });
    };
    let app = rig.app().route("/late", post(late));
    (rig.serve(app, |server| server.head_timeout(ms(1000))).await, lengths)
}

async fn begin_post(client: &mut Io, path: &str, length: usize, sent: usize) {
    let head = format!("POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n");
    client.write_all(&[head.as_bytes(), &vec![b'x'; sent]].concat()).await.unwrap();
    client.flush().await.unwrap();
}

async fn begin_on_both(rig: &Rig) -> (Io, h2::SendStream<Bytes>) {
    let mut first = rig.connect().await;
    begin_post(&mut first, "/late", 3, 1).await;
    assert_eq!(read_response(&mut first).await.unwrap().0, 200);
    let request = Request::post("http://test/late").body(()).unwrap();
    let (response, mut second) = rig.http2().await.send_request(request, false).unwrap();
    second.send_data("x".into(), false).unwrap();
    assert_eq!(soon(response).await.unwrap().status(), 200);
    (first, second)
}

#[test]
fn an_upload_that_outlives_its_response_is_read_whole_before_the_hooks() {
    everywhere(async |setup| {
        let (rig, mut lengths) = start(setup, brisk()).await;
        let (mut first, mut second) = begin_on_both(&rig).await;
        first.write_all(b"x").await.unwrap();
        // Each pause is longer than a head may take, and than an idle client is kept in a stop.
        sleep(ms(1500)).await;
        rig.stop_until(Phase::Draining).await;
        sleep(ms(1500)).await;
        assert_eq!(rig.drain.phase(), Phase::Draining);
        first.write_all(b"x").await.unwrap();
        second.send_data("xx".into(), true).unwrap();
        assert_eq!([soon(lengths.recv()).await, soon(lengths.recv()).await], [Some(Some(3)); 2]);
        rig.expect_clean().await;
    });
}

#[test]
fn one_that_outlasts_the_deadline_is_reported() {
    everywhere(async |setup| {
        let (rig, _lengths) = start(setup, hasty()).await;
        let _stalled = begin_on_both(&rig).await;
        let report = rig.report().await;
        assert_eq!((cut_names(&report), report.cut()[0].count()), (vec!["request not read"], 2));
    });
}

#[test]
fn an_ignored_body_or_a_stray_line_end_does_not_get_an_idle_connection_closed() {
    everywhere(async |setup| {
        let ((rig, mut lengths), mut clients) = (start(setup, brisk()).await, Vec::new());
        for (path, size) in [("/deny", 100), ("/deny", 6000), ("/late", 20_000), ("/echo", 5)] {
            let mut client = rig.connect().await;
            begin_post(&mut client, path, size, size).await;
            read_response(&mut client).await.unwrap();
            clients.push(client);
        }
        assert_eq!(soon(lengths.recv()).await, Some(Some(20_000)));
        clients[3].write_all(b"\r\n").await.unwrap();
        // This one's timeout shows that the others have had theirs.
        let mut silent = rig.connect().await;
        let _ = crate::common::client::read_rest(&mut silent).await;
        sleep(ms(300)).await;
        for (nth, client) in clients.iter_mut().enumerate() {
            send(client, "/").await;
            assert_eq!(read_response(client).await.ok().map(|it| it.0), Some(200), "client {nth}");
        }
    });
}

#[test]
fn a_client_that_reads_only_after_its_upload_gets_an_early_answer_while_serving() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, brisk()).await;
        let mut client = rig.connect().await;
        soon(begin_post(&mut client, "/deny", 16 << 20, 16 << 20)).await;
        assert_eq!(read_response(&mut client).await.unwrap().0, 403);
    });
}

#[test]
fn the_task_that_read_a_long_upload_gets_time_to_store_it() {
    on_both_runtimes(async |setup| {
        let rig = Rig::new(setup, brisk().untracked(ms(1000)));
        let (stored, mut events) = mpsc::unbounded_channel();
        let closed = stored.clone();
        rig.shutdown.close("database", async move { closed.send("closed").unwrap() });
        let late = async move |body: Body| {
            tokio::spawn(async move {
                axum::body::to_bytes(body, 10).await.unwrap();
                sleep(ms(200)).await;
                stored.send("stored")
            });
        };
        let app = rig.app().route("/late", post(late));
        let rig = rig.serve(app, |server| server).await;
        let mut client = rig.connect().await;
        begin_post(&mut client, "/late", 2, 1).await;
        read_response(&mut client).await.unwrap();
        rig.stop_until(Phase::Draining).await;
        sleep(ms(1500)).await;
        client.write_all(b"x").await.unwrap();
        assert_eq!(soon(events.recv()).await, Some("stored"));
    });
}

/// curl and Node stop sending at a response that says `Connection: close`.
#[test]
fn a_response_does_not_close_the_connection_while_its_upload_is_being_read() {
    let check = async |rig: &Rig, mut client: Io| {
        begin_post(&mut client, "/ingest", 2, 1).await;
        let head = read_head(&mut client).await.unwrap();
        assert!(head.starts_with("http/1.1 202") && !head.contains("connection:"), "{head}");
        client.write_all(b"x").await.unwrap();
        rig.in_flight(0).await;
        // Nothing reads this one.
        begin_post(&mut client, "/deny", 2, 1).await;
        assert!(read_head(&mut client).await.unwrap().contains("connection: close"));
    };
    on_both_runtimes(async |setup| {
        let rig = Rig::start(setup, brisk().delay(ms(30_000)).grace(ms(80_000))).await;
        let maintenance = rig.drain.maintenance("compacting");
        check(&rig, rig.connect().await).await;
        drop(maintenance);
        rig.stop_until(Phase::LameDuck).await;
        check(&rig, rig.connect().await).await;

        let rig = Rig::start_with(setup, brisk(), |server| server.max_connection_age(ms(1))).await;
        let client = rig.connect().await;
        // The server has met the age of this client by the time that it has met that of another.
        let mut other = rig.connect().await;
        until(async || {
            send(&mut other, "/slow?ms=20").await;
            read_head(&mut other).await.unwrap().contains("connection: close")
        })
        .await;
        check(&rig, client).await;
    });
}

async fn begin_chunked(rig: &Rig) -> Io {
    let mut client = rig.connect().await;
    let start =
        b"POST /late HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n";
    client.write_all(start).await.unwrap();
    assert_eq!(read_response(&mut client).await.unwrap().0, 200);
    client
}

#[test]
fn an_upload_whose_trailers_follow_its_response_ends_whole() {
    const REST: &[u8] = b"2\r\nxx\r\n0\r\nx-sum: 1\r\n\r\n";
    everywhere(async |setup| {
        let (rig, mut lengths) = start(setup, brisk()).await;
        let mut leaving = begin_chunked(&rig).await;
        leaving.write_all(REST).await.unwrap();
        leaving.shutdown().await.unwrap();
        assert_eq!(soon(lengths.recv()).await, Some(Some(3)));

        let (mut early, mut late) = (begin_chunked(&rig).await, begin_chunked(&rig).await);
        early.write_all(REST).await.unwrap();
        rig.shutdown.stop("test");
        assert_eq!(soon(lengths.recv()).await, Some(Some(3)));
        // This one has been silent for as long, and is not taken for whole.
        sleep(ms(300)).await;
        late.write_all(REST).await.unwrap();
        assert_eq!(soon(lengths.recv()).await, Some(Some(3)));
        rig.expect_clean().await;
    });
}

#[test]
fn a_chunked_upload_that_breaks_off_or_stalls_does_not_look_whole() {
    on_both_runtimes(async |setup| {
        let (rig, mut lengths) = start(setup, hasty()).await;
        let (mut leaving, _stalled) = (begin_chunked(&rig).await, begin_chunked(&rig).await);
        leaving.write_all(b"0\r\nx-sum: 1\r\n").await.unwrap();
        drop(leaving);
        assert_eq!(soon(lengths.recv()).await, Some(None));
        assert_eq!(cut_names(&rig.report().await), ["request not read"]);
        assert_eq!(soon(lengths.recv()).await, Some(None));
    });
}
