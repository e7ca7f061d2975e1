//! A service to test a stop against from outside. Its one argument says how it is served.
//!
//! | variable | does |
//! |---|---|
//! | `DRILL_STARTUP_MS` | slows the start-up |
//! | `DRILL_RETRIES`, `DRILL_BACKOFF_MS` | `1` first gives up on two start-ups, in different ways, and then pauses |
//! | `DRILL_DATABASE` | `hang`, `fail` or `panic` breaks the first hook, and `slow:MS` slows it |
//! | `DRILL_WRITER`, `DRILL_LOOP` | `plain` or `background` starts a writer or a loop in that way |
//! | `DRILL_MIDDLEWARE` | `before:MS`, `after:MS` or `spawn` puts a middleware around all routes |
//! | `DRILL_MAX_AGE_MS` | limits the age of connections |
//! | `DRILL_MAINTENANCE_AT_MS`, `DRILL_MAINTENANCE_MS` | are the start and the length of some maintenance |
//! | `DRILL_CHECKPOINT_MS` | is the time from the notice to the cut |
//! | `DRILL_TIMEOUT_MS` | limits the time for a handshake and for a head |
//! | `DRILL_ADDRESS` | is listened on, in place of `PORT` |
//! | `DRILL_CHAIN`, `DRILL_KEY` | are PEM files to serve TLS from |
//! | `DRILL_HTTP2_WEBSOCKETS` | `1` offers WebSockets over HTTP/2 |
//! | `DRILL_PROBES` | gives the app `failing` probes, a `guarded` fallback, a `broken` or `picky` middleware, or a `wild` route |
//! | `DRILL_RESTART_MS` | limits the wait for the new process in a restart in place |
//! | `DRILL_READY_FILE` | fails readiness while there is no such file |
//! | `DRILL_ADMIN` | `serve` or `plain` adds an admin server on `ADMIN_PORT`, run in that way |

mod behind;
mod routes;
#[path = "../support/mod.rs"]
mod support;
mod traced;

use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use axum::routing::get;
use http::StatusCode;
use support::pacer::Pacer;
use support::setting;
use tokio::time::sleep;
use tokio_rustls::rustls::ServerConfig;
use tonic::server::NamedService;
use tonic::service::Routes;
use tower::Layer;
use tower::layer::layer_fn;
use tower_drain::http::{DrainLayer, grpc_health};
use tower_drain::net::Listener;
use tower_drain::shutdown::Check;
use tower_drain::{BoxError, Budget, Drain, Report, Server, Shutdown};
use traced::Traced;

#[tokio::main]
async fn main() -> Result<Report, BoxError> {
    tracing_subscriber::fmt().with_env_filter(setting("RUST_LOG", "info".to_owned())).init();
    if setting("DRILL_RETRIES", 0) == 1 {
        drop(Shutdown::from_env()?);
        let failed = Shutdown::new(Budget::new().grace(Duration::from_millis(1500)))?;
        let failed = failed.with_watchdog()?.with_signals()?;
        let _ = failed.run_with(async { Err::<(), _>("no database yet") }).await;
        println!("backing off");
        sleep(Duration::from_millis(setting("DRILL_BACKOFF_MS", 0))).await;
    }
    let shutdown = Shutdown::from_env_or(match setting("DRILL_CHECKPOINT_MS", 0) {
        0 => Budget::new(),
        ms => Budget::new().checkpoint(Duration::from_millis(ms)),
    })?;
    #[cfg(unix)]
    let shutdown = match setting("DRILL_RESTART_MS", 0) {
        0 => shutdown.with_restart()?,
        ms => shutdown.with_restart_timeout(Duration::from_millis(ms))?,
    };
    println!("starting");
    sleep(Duration::from_millis(setting("DRILL_STARTUP_MS", 0))).await;

    match std::env::args().nth(1).unwrap_or_default().as_str() {
        kind @ ("serve" | "serve-tls" | "serve-grpc") => serve(&shutdown, kind).await?,
        kind @ ("axum" | "hyper" | "tonic") => serve_by_hand(&shutdown, kind).await?,
        _ => return Err("usage: drill_server serve|serve-tls|serve-grpc|axum|hyper|tonic".into()),
    }
    add_admin(&shutdown).await?;
    if let Some(file) = std::env::var_os("DRILL_READY_FILE") {
        let check = Check::new(move || std::future::ready(std::fs::metadata(&file).map(drop)));
        shutdown.check("file", check.period(Duration::from_millis(20)));
    }
    if let length @ 1.. = setting("DRILL_MAINTENANCE_MS", 0) {
        shutdown.background("maintenance", maintain(shutdown.drain(), length));
    }
    shutdown.close("database", close_database());
    shutdown.close("telemetry", async { println!("telemetry flushed") });
    Ok(shutdown.run().await)
}

async fn serve(shutdown: &Shutdown, kind: &str) -> Result<(), BoxError> {
    let (drain, address) = (shutdown.drain(), ("127.0.0.1", setting("PORT", 8080)));
    if kind == "serve-grpc" {
        let routes = Routes::new(grpc_health(&drain, &[Pacer::NAME])).add_service(Traced(Pacer));
        with_max_age(shutdown.serve("grpc", address, routes)).await?;
        return Ok(());
    }
    let app = routes(&drain).route("/late/slow", slow()).merge(behind::start(shutdown));
    let app = with_middleware(with_probes(app));
    let address = setting("DRILL_ADDRESS", format!("{}:{}", address.0, address.1));
    let mut server =
        shutdown.serve("http", address, app).connect_info().layer(|layer| layer.exempt(is_exempt));
    server = with_max_age(server);
    if let ms @ 1.. = setting("DRILL_TIMEOUT_MS", 0) {
        let timeout = Duration::from_millis(ms);
        server = server.head_timeout(timeout).handshake_timeout(timeout);
    }
    if setting("DRILL_HTTP2_WEBSOCKETS", 0) == 1 {
        server = server.http2_websockets();
    }
    if let (Some(chain), Some(key)) =
        (std::env::var_os("DRILL_CHAIN"), std::env::var_os("DRILL_KEY"))
    {
        server = server.tls(chain, key);
    }
    if kind == "serve-tls" { server.tls_config(self_signed()?) } else { server }.await?;
    Ok(())
}

fn with_max_age<S, R, E>(server: Server<S, R, E>) -> Server<S, R, E> {
    match setting("DRILL_MAX_AGE_MS", 0) {
        0 => server,
        ms => server.max_connection_age(Duration::from_millis(ms)),
    }
}

async fn serve_by_hand(shutdown: &Shutdown, kind: &str) -> Result<(), BoxError> {
    let drain = shutdown.drain();
    let layer = DrainLayer::new(&drain);
    let listener = Listener::new(&drain, support::bind("PORT", 8080).await?);
    let closed = listener.closed();
    if kind == "axum" {
        let app = with_middleware(
            routes(&drain).layer(layer.exempt(is_exempt)).route("/late/slow", slow()),
        );
        shutdown.server("axum", axum::serve(listener, app).with_graceful_shutdown(closed));
    } else if kind == "hyper" {
        let app = layer.exempt(is_exempt).layer(routes(&drain).route("/late/slow", slow()));
        let app = with_middleware(Router::new().fallback_service(app));
        shutdown.server("hyper", support::accept_loop::serve(listener, app));
    } else {
        let mut server = tonic::transport::Server::builder().layer(layer);
        let router =
            server.add_service(grpc_health(&drain, &[Pacer::NAME])).add_service(Traced(Pacer));
        shutdown.server("tonic", router.serve_with_incoming_shutdown(listener, closed));
    }
    Ok(())
}

async fn add_admin(shutdown: &Shutdown) -> Result<(), BoxError> {
    let app = Router::new().fallback(async || format!("admin {}", std::process::id()));
    let address = ("127.0.0.1", setting("ADMIN_PORT", 9090));
    match setting("DRILL_ADMIN", String::new()).as_str() {
        "serve" => {
            _ = shutdown.serve("admin", address, app).stage(&shutdown.stage("admin")).await?
        }
        "plain" => {
            let listener = support::bind("ADMIN_PORT", address.1).await?;
            shutdown.admin("admin", axum::serve(listener, app));
        }
        _ => {}
    }
    Ok(())
}

async fn maintain(drain: Drain, length: u64) -> ! {
    sleep(Duration::from_millis(setting("DRILL_MAINTENANCE_AT_MS", 0))).await;
    let maintenance = drain.maintenance("a drill");
    sleep(Duration::from_millis(length)).await;
    drop(maintenance);
    loop {
        std::future::pending::<()>().await;
    }
}

fn routes(drain: &Drain) -> Router {
    routes::routes(drain).layer(layer_fn(Traced))
}

fn slow() -> axum::routing::MethodRouter {
    routes::slow().layer(layer_fn(Traced))
}

fn is_exempt<B>(request: &http::Request<B>) -> bool {
    request.uri().path().starts_with("/exempt/")
}

fn with_probes(app: Router) -> Router {
    match setting("DRILL_PROBES", String::new()).as_str() {
        "failing" => app
            .route("/readyz", get(StatusCode::SERVICE_UNAVAILABLE))
            .route("/livez", get(StatusCode::INTERNAL_SERVER_ERROR)),
        "guarded" => app.fallback(StatusCode::UNAUTHORIZED),
        "broken" => app
            .route("/readyz", get("ready\n"))
            .layer(from_fn(async |_: Request, _: Next| StatusCode::INTERNAL_SERVER_ERROR)),
        "picky" => app.route("/readyz", get(StatusCode::SERVICE_UNAVAILABLE)).layer(from_fn(
            async |request: Request, next: Next| match request.headers().get("host") {
                Some(host) if host == "drill" => Ok(next.run(request).await),
                _ => Err(StatusCode::MISDIRECTED_REQUEST),
            },
        )),
        "wild" => app.route("/{name}", get(StatusCode::INTERNAL_SERVER_ERROR)),
        _ => app,
    }
}

fn with_middleware(app: Router) -> Router {
    let chosen = setting("DRILL_MIDDLEWARE", String::new());
    let (kind, ms) = chosen.split_once(':').unwrap_or((&chosen, "0"));
    let pause = Duration::from_millis(ms.parse().unwrap_or(0));
    match kind {
        "before" => app.layer(from_fn(move |request: Request, next: Next| async move {
            sleep(pause).await;
            next.run(request).await
        })),
        "after" => app.layer(from_fn(move |request: Request, next: Next| async move {
            let response: Response = next.run(request).await;
            sleep(pause).await;
            response
        })),
        "spawn" => app.layer(from_fn(async |request: Request, next: Next| {
            tokio::spawn(next.run(request)).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
        })),
        _ => app,
    }
}

#[allow(deprecated, reason = "ring builds quickly")]
fn self_signed() -> Result<ServerConfig, BoxError> {
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    let builder = ServerConfig::builder().with_no_client_auth();
    Ok(builder.with_single_cert(vec![identity.cert.into()], identity.signing_key.into())?)
}

async fn close_database() -> Result<(), &'static str> {
    match setting("DRILL_DATABASE", String::new()).as_str() {
        "hang" => std::future::pending().await,
        "fail" => return Err("disk on fire"),
        "panic" => panic!("disk on fire"),
        other => {
            let ms = other.strip_prefix("slow:").and_then(|ms| ms.parse().ok());
            if let Some(ms) = ms {
                sleep(Duration::from_millis(ms)).await;
            }
        }
    }
    println!("database closed");
    Ok(())
}
