//! `check_fixture FLAW`: a service on PORT that stops correctly, but for one flaw.
//!
//! Its slow work ends on a step of the stop, not on a timer, so it is in flight at the close on any machine.

use std::env;
use std::error::Error;
use std::fs::{self, OpenOptions};
use std::future::pending;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::pin::pin;
use std::process::exit;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::extract::ws::{CloseFrame, Message, WebSocketUpgrade};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{MethodRouter, any, get};
use axum::{Extension, Router};
use futures_util::stream::{self, StreamExt};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio::sync::watch::Sender;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_util::either::Either;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Step {
    Serving,
    Signalled,
    Closed,
    Finishing,
}

static STEP: LazyLock<Sender<Step>> = LazyLock::new(|| Sender::new(Step::Serving));

/// Far longer than the lag that the tests use.
const DELAY: Duration = Duration::from_secs(3);

fn flaw_is(flaw: &str) -> bool {
    env::args().nth(1).as_deref() == Some(flaw)
}

fn is_stopping() -> bool {
    *STEP.borrow() != Step::Serving
}

async fn reached(step: Step) {
    STEP.subscribe().wait_for(|now| *now >= step).await.unwrap();
}

/// Gives the first request a good answer at once, so that the run can begin.
fn after_the_first<F>(answer: fn() -> F) -> MethodRouter
where
    F: Future<Output: IntoResponse> + Send + 'static,
{
    let asked = Arc::new(AtomicBool::new(false));
    get(async move || {
        if asked.swap(true, Ordering::Relaxed) {
            answer().await.into_response()
        } else {
            "ok".into_response()
        }
    })
}

async fn quick() -> StatusCode {
    let fails = is_stopping() && flaw_is("sheds");
    if fails { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
}

async fn ready() -> StatusCode {
    let fails = is_stopping() && !flaw_is("always-ready");
    if fails { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
}

async fn slow() -> StatusCode {
    reached(Step::Finishing).await;
    if flaw_is("gives-up") { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK }
}

async fn graphql() -> &'static str {
    if is_stopping() && flaw_is("hollow") { r#"{"errors":[]}"# } else { r#"{"data":1}"# }
}

/// More than the sockets of loopback hold.
async fn big() -> &'static [u8] {
    static ZEROS: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; 20_000_000]);
    &ZEROS
}

/// Stands for four sync workers, whose queue is lost when the port closes.
async fn four_at_a_time(request: Request, next: Next) -> Response {
    static WORKERS: Semaphore = Semaphore::const_new(4);
    if !flaw_is("four-workers") {
        return next.run(request).await;
    }
    tokio::select! {
        biased;
        _worker = WORKERS.acquire() => next.run(request).await,
        () = reached(Step::Closed) => StatusCode::BAD_GATEWAY.into_response(),
    }
}

async fn download() -> Body {
    let rest = stream::once(reached(Step::Finishing)).map(|()| "the rest");
    Body::from_stream(stream::iter(["the start"]).chain(rest).map(io::Result::Ok))
}

async fn events(headers: HeaderMap) -> Result<Body, StatusCode> {
    match headers.get("accept") {
        Some(accept) if accept.as_bytes().starts_with(b"text/event-stream") => Ok(download().await),
        _ => Err(StatusCode::NOT_ACCEPTABLE),
    }
}

async fn websocket(upgrade: WebSocketUpgrade) -> Response {
    upgrade.on_upgrade(async |mut socket| {
        reached(if flaw_is("impatient") { Step::Finishing } else { Step::Signalled }).await;
        let frame = CloseFrame { code: 1001, reason: "\x1b[2Jbye".into() };
        socket.send(Message::Close(Some(frame))).await.unwrap();
    })
}

/// Writes a line about each request to the file `orders`.
async fn order(request: Request) {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    let peer: &SocketAddr = head.extensions.get().unwrap();
    let (method, version, key) = (head.method, head.version, head.headers.get("key"));
    let query = head.uri.query().map(|query| format!(" ?{query}")).unwrap_or_default();
    let line = format!("{} {method} {version:?} {key:?} {body:?}{query}\n", peer.port());
    if !(is_stopping() && flaw_is("forgets")) {
        let mut orders = OpenOptions::new().create(true).append(true).open("orders").unwrap();
        orders.write_all(line.as_bytes()).unwrap();
    }
}

fn app() -> Router {
    Router::new()
        .route("/", get(quick))
        .route("/readyz", get(ready))
        .route("/slow", after_the_first(slow))
        .route("/nap", get(async || sleep(Duration::from_secs(5)).await))
        .route("/download", after_the_first(download))
        .route("/big", get(big))
        .route("/flaky", after_the_first(|| async { StatusCode::TOO_MANY_REQUESTS }))
        .route("/private", get(Redirect::to("/login")))
        .route("/graphql", get(graphql))
        .route("/grpc", get([("grpc-status", "14")]))
        .route("/grpc-mute", get([("content-type", "application/grpc+proto")]))
        .route("/grpc-fine", get([("content-type", "application/grpc"), ("grpc-status", "0")]))
        .route("/events", get(events))
        .route("/ws", get(websocket))
        .route("/order", any(order))
        .layer(from_fn(four_at_a_time))
}

/// Writes its certificate to the file `root.pem`.
#[allow(deprecated, reason = "ring builds quickly")]
fn tls() -> Result<TlsAcceptor, Box<dyn Error>> {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    fs::write("root.pem", made.cert.pem())?;
    let provider = tokio_rustls::rustls::crypto::ring::default_provider();
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.into()], made.signing_key.into())?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

/// Sends an HTTP/2 client away before it has begun any stream.
async fn turn_away(mut stream: TcpStream) -> io::Result<()> {
    let (settings, goaway) = ([0, 0, 0, 4, 0, 0, 0, 0, 0], [0, 0, 8, 7, 0, 0, 0, 0, 0]);
    stream.write_all(&[&settings[..], &goaway, &[0; 8]].concat()).await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
}

async fn serve(stream: TcpStream, app: Router, tls: Option<TlsAcceptor>) -> io::Result<()> {
    static HAS_TURNED_AWAY: AtomicBool = AtomicBool::new(false);
    if flaw_is("curt") && is_stopping() && !HAS_TURNED_AWAY.swap(true, Ordering::Relaxed) {
        return turn_away(stream).await;
    }
    let is_early = !is_stopping() && (flaw_is("curt") || flaw_is("severs"));
    if is_early {
        // hyper closes a connection that has said nothing yet with no GOAWAY, which loses its request.
        let mut first = [0];
        tokio::select! {
            _ = stream.peek(&mut first) => {}
            () = reached(Step::Closed) => {}
        }
    }
    let stream = match tls {
        Some(tls) => Either::Left(tls.accept(stream).await?),
        None => Either::Right(stream),
    };
    let mut builder = Builder::new(TokioExecutor::new());
    if flaw_is("thrifty") {
        builder.http1().timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(2));
    }
    let service = TowerToHyperService::new(app);
    let mut connection =
        pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        _ = &mut connection => return Ok(()),
        () = reached(if is_early { Step::Signalled } else { Step::Closed }) => {}
    }
    if flaw_is("clingy") {
        pending::<()>().await;
    }
    if flaw_is("severs") {
        return Ok(());
    }
    connection.as_mut().graceful_shutdown();
    connection.await.map_err(io::Error::other)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    // With the flaw `abrupt`, SIGTERM has no handler.
    let kind =
        if flaw_is("abrupt") { SignalKind::user_defined1() } else { SignalKind::terminate() };
    let mut stop = signal(kind)?;
    tokio::spawn(async move {
        stop.recv().await;
        if flaw_is("deaf") {
            return;
        }
        STEP.send_replace(Step::Signalled);
        sleep(if flaw_is("hasty") { Duration::ZERO } else { DELAY }).await;
        STEP.send_replace(Step::Closed);
        sleep(Duration::from_millis(100)).await;
        if flaw_is("impatient") {
            exit(0);
        }
        STEP.send_replace(Step::Finishing);
    });

    let (app, tls) = (app(), flaw_is("tls").then(tls).transpose()?);
    let listener = TcpListener::bind(format!("127.0.0.1:{}", env::var("PORT")?)).await?;
    let mut connections = JoinSet::new();
    loop {
        let (stream, peer) = tokio::select! {
            accepted = listener.accept() => accepted?,
            () = reached(Step::Closed) => break,
        };
        stream.set_nodelay(true).ok();
        connections.spawn(serve(stream, app.clone().layer(Extension(peer)), tls.clone()));
    }
    drop(listener);
    connections.join_all().await;
    println!("goodbye");
    if flaw_is("java") {
        exit(143);
    }
    exit(if flaw_is("sour") { 3 } else { 0 })
}
