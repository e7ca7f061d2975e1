use std::collections::BTreeMap;
use std::task::Poll;
use std::time::Duration;

use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use proptest::prelude::*;
use tokio::time::Instant;
use tower::{Layer, ServiceExt};
use tower_drain::http::{DrainLayer, Endless, ResponseBody};
use tower_drain::{Budget, Drain, Phase, Shutdown};

use crate::model::seeded;
use crate::support::{Fed, Feed, Task, get, now, send, soon, streaming};

const WEB_TRAILERS: &[u8] = b"\x80\0\0\0\x2cgrpc-status:14\r\ngrpc-message:shutting down\r\n";

struct Stream {
    drain: Drain,
    feed: Feed,
    body: ResponseBody<Fed>,
    task: Task,
    received: Vec<u8>,
    trailers: Option<HeaderMap>,
}

impl Stream {
    fn endless(content_type: &str) -> Self {
        Self::open(
            get("/"),
            Response::builder().header("content-type", content_type).extension(Endless::new()),
        )
    }

    fn open(request: Request<()>, head: http::response::Builder) -> Self {
        let (drain, (feed, app)) = (Drain::new(), streaming(head));
        let body = now(DrainLayer::new(&drain).layer(app).oneshot(request)).unwrap().into_body();
        Self { drain, feed, body, task: Task::default(), received: Vec::new(), trailers: None }
    }

    /// Feeds a chunk, reads what there is, and says whether the stream has ended.
    fn pass(&mut self, chunk: &[u8]) -> bool {
        if !chunk.is_empty() {
            send(&self.feed, chunk);
        }
        for _ in 0..1000 {
            match self.task.poll(&mut self.body.frame()) {
                Poll::Pending => return false,
                Poll::Ready(None) => return true,
                Poll::Ready(Some(frame)) => match frame.unwrap().into_data() {
                    Ok(data) => self.received.extend(data),
                    Err(frame) => {
                        assert!(self.trailers.replace(frame.into_trailers().unwrap()).is_none())
                    }
                },
            }
        }
        panic!("the stream keeps sending");
    }

    fn dismiss(&self) {
        self.drain.advance(Phase::Closing);
    }
}

fn message(length: usize) -> Vec<u8> {
    [&[0][..], &(length as u32).to_be_bytes(), &vec![b'\n'; length]].concat()
}

#[test]
fn an_idle_endless_stream_ends_at_closing_and_not_before() {
    let mut stream = Stream::endless("text/event-stream");
    stream.drain.advance(Phase::LameDuck);
    assert!(!stream.pass(b""));
    stream.dismiss();
    assert!(stream.task.was_woken() && stream.pass(b""));
    assert_eq!(stream.drain.in_flight(), 0);
}

#[test]
fn a_stream_without_the_mark_runs_on() {
    let mut stream = Stream::open(
        get("/"),
        Response::builder().header("content-type", "text/event-stream").extension("another"),
    );
    stream.drain.start();
    assert!(!stream.pass(b"data: 1\n\n"));
}

#[test]
fn events_and_lines_end_on_a_boundary_whatever_the_line_ending() {
    for (content_type, first, rest, kept) in [
        ("text/event-stream", "data: a\n", "data: b\n\ndata: c", "data: a\ndata: b\n\n"),
        ("text/event-stream; charset=utf-8", "data: a\r\n", "\r\ndata: c\r\n", "data: a\r\n\r\n"),
        ("text/event-stream", "data: a\r", "\rdata", "data: a\r\r"),
        ("application/x-ndjson", "{\"a\"", ":1}\n{\"b\":2}\n{", "{\"a\":1}\n{\"b\":2}\n"),
        ("text/event-stream", ": pi", "ng\r\ndata: a\n", ": ping\r\n"),
        ("text/event-stream", "data: a\n: ping\n", "\n: ping\n:", "data: a\n: ping\n\n: ping\n"),
        ("application/jsonl", "1", "2\n3", "12\n"),
    ] {
        let mut stream = Stream::endless(content_type);
        assert!(!stream.pass(first.as_bytes()));
        stream.dismiss();
        assert!(!stream.pass(b""), "ended inside a message");
        assert!(stream.pass(rest.as_bytes()));
        assert_eq!(String::from_utf8_lossy(&stream.received), kept);
    }
}

#[test]
fn other_streams_end_after_a_chunk_and_compressed_ones_fail() {
    let encoded = |encoding| {
        let head = Response::builder()
            .header("content-type", "text/event-stream")
            .header("content-encoding", encoding);
        Stream::open(get("/"), head.extension(Endless::new()))
    };
    for (mut stream, ends) in [(Stream::endless("audio/ogg"), true), (encoded("identity"), false)] {
        assert!(!stream.pass(b"ab"));
        stream.dismiss();
        assert_eq!((stream.pass(b"cd"), &stream.received[..]), (ends, &b"abcd"[..]));
    }
    let mut compressed = encoded("gzip");
    assert!(!compressed.pass(b"ab"));
    compressed.dismiss();
    assert!(now(compressed.body.collect()).unwrap_err().is::<tower_drain::Cut>());
}

#[test]
fn grpc_web_gets_its_status_in_the_body() {
    let mut binary = Stream::endless("application/grpc-web+proto");
    binary.dismiss();
    assert!(binary.pass(&message(3)) && binary.trailers.is_none());
    assert_eq!(binary.received, [&message(3), WEB_TRAILERS].concat());

    let mut text = Stream::endless("application/grpc-web-text");
    text.dismiss();
    assert!(text.pass(b""));
    let alphabet = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let sextets =
        text.received.iter().filter_map(|byte| alphabet.iter().position(|letter| letter == byte));
    let bits: String = sextets.map(|sextet| format!("{sextet:06b}")).collect();
    let decoded: Vec<u8> = (0..bits.len() / 8)
        .map(|at| u8::from_str_radix(&bits[at * 8..][..8], 2).unwrap())
        .collect();
    assert_eq!(decoded, WEB_TRAILERS);
}

#[test]
fn a_stream_that_has_given_its_own_status_gets_no_second() {
    let mut native = Stream::endless("application/grpc");
    native.dismiss();
    native.feed.send(Ok(Frame::trailers(HeaderMap::new()))).unwrap();
    assert!(native.pass(b"") && native.trailers.unwrap().is_empty());

    let (mut web, own) = (Stream::endless("application/grpc-web"), b"\x80\0\0\0\x02ok");
    web.dismiss();
    assert!(web.pass(own));
    assert_eq!(web.received, own);
}

#[test]
fn any_health_watch_is_endless_and_delivers_what_it_has_first() {
    let mut watch = Stream::open(
        Request::post("/grpc.health.v1.Health/Watch")
            .header("content-type", "application/grpc")
            .body(())
            .unwrap(),
        Response::builder().header("content-type", "application/grpc"),
    );
    watch.dismiss();
    assert!(watch.pass(&message(2)));
    assert_eq!(
        (watch.received, &watch.trailers.unwrap()["grpc-status"]),
        (message(2), &"14".parse().unwrap())
    );
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn grpc_ends_between_messages_however_it_is_chunked(
        lengths in prop::collection::vec(0..600usize, 1..8),
        chunk in 1..300usize,
        dismissed_at in any::<prop::sample::Index>(),
    ) {
        let bytes = lengths.iter().flat_map(|&length| message(length)).collect::<Vec<_>>();
        let boundaries: Vec<usize> = (0..=lengths.len()).map(|n| lengths[..n].iter().map(|length| length + 5).sum()).collect();
        let (mut stream, dismissed_at) = (Stream::endless("application/grpc"), dismissed_at.index(bytes.len().div_ceil(chunk)));
        let ended_at = bytes.chunks(chunk).enumerate().position(|(index, chunk)| {
            if index == dismissed_at {
                stream.dismiss();
            }
            stream.pass(chunk)
        });
        let first_chance = boundaries.iter().find(|&&boundary| boundary >= dismissed_at * chunk).unwrap();
        prop_assert_eq!(ended_at, Some(dismissed_at.max(first_chance.saturating_sub(1) / chunk)));
        prop_assert!(boundaries.contains(&stream.received.len()) && bytes.starts_with(&stream.received));
        prop_assert_eq!(&stream.trailers.unwrap()["grpc-status"], "14");
    }
}

/// When each of `streams` leaves, counted from the signal.
async fn departures(streams: usize, grace: u64, drain_of: fn(&Drain) -> Drain) -> Vec<Duration> {
    let shutdown = Shutdown::new(Budget::new().grace(Duration::from_secs(grace))).unwrap();
    let start = Instant::now();
    let leave = |drain: Drain| {
        let dismissed = drain.dismissed();
        drain.spawn("stream", async move {
            dismissed.await;
            start.elapsed()
        })
    };
    let streams: Vec<_> =
        (0..streams).map(|_| leave(drain_of(&shutdown.drain())).unwrap()).collect();
    shutdown.stop("test");
    assert!(soon(shutdown.run()).await.is_clean());
    let mut times: Vec<_> =
        futures_util::future::try_join_all(streams).await.unwrap().into_iter().flatten().collect();
    times.sort();
    times
}

#[tokio::test(start_paused = true)]
async fn a_few_hundred_streams_leave_evenly_over_about_a_second() {
    for drain_of in [Drain::clone, Drain::child] {
        let mut per_tenth = BTreeMap::<u128, usize>::new();
        for time in departures(300, 30, drain_of).await {
            *per_tenth.entry(time.as_millis().min(899) / 100).or_default() += 1;
        }
        assert!(
            per_tenth.len() == 9 && per_tenth.values().all(|count| (30..=37).contains(count)),
            "{per_tenth:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn more_streams_take_longer_but_only_half_of_the_time_left() {
    assert_eq!(departures(1000, 30, Drain::clone).await[999].as_secs_f64().round(), 3.0);
    let hurried = departures(2000, 6, Drain::clone).await[1999];
    assert!(Duration::from_secs(2) < hurried && hurried < Duration::from_secs(3), "{hurried:?}");
}

#[tokio::test(start_paused = true)]
async fn a_loop_that_keeps_asking_anew_still_gets_its_turn() {
    let shutdown = Shutdown::new(Budget::new()).unwrap();
    for drain in vec![shutdown.drain(); 100] {
        let chatty = async move {
            while tokio::time::timeout(Duration::from_millis(1), drain.dismissed()).await.is_err() {
            }
        };
        shutdown.drain().spawn("chatty", chatty).unwrap();
    }
    tokio::task::yield_now().await;
    shutdown.stop("test");
    assert!(soon(shutdown.run()).await.elapsed() <= Duration::from_millis(310));
}

#[tokio::test]
async fn behind_a_listener_streams_wait_until_the_server_is_told_unless_time_is_up() {
    for is_time_up in [false, true] {
        let drain = Drain::new();
        let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let listener = tower_drain::net::Listener::new(&drain, socket);
        let (closed, _guard, mut dismissed) = (listener.closed(), drain.admit(), drain.dismissed());
        drain.advance(Phase::Closing);
        assert!(Task::default().poll(&mut dismissed).is_pending());
        if is_time_up {
            drain.advance(Phase::Cancelling);
        } else {
            drop(listener);
            soon(closed).await;
        }
        now(dismissed);
    }
}

#[test]
fn with_no_runtime_or_no_timers_streams_leave_at_once() {
    let drain = Drain::new();
    let maintenance = drain.maintenance("compacting");
    now(drain.dismissed());
    drop(maintenance);

    let streams: Vec<_> = (0..1000).map(|_| drain.dismissed()).collect();
    drain.advance(Phase::Closing);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async { streams.into_iter().for_each(now) });
}
