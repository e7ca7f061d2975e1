//! hyper's settings for HTTP/1 and HTTP/2, and the executor of HTTP/2's streams.

use std::future::pending;
use std::sync::Arc;

use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioIo, TokioTimer};

use crate::drain::{Event, Until};
use crate::http::debts::{Debt, take_offer};
use crate::{BoxError, Phase, Wait};

/// hyper's builders, which [`Server::hyper`](super::Server::hyper) lends out.
#[derive(Debug)]
pub struct Protocols {
    pub(super) http1: http1::Builder,
    pub(super) http2: http2::Builder<Executor>,
    pub(super) serves_http2: bool,
}

impl Protocols {
    /// The defaults for an app whose responses have bodies of type `B`.
    pub(super) fn new<B>() -> Self {
        let mut http1 = http1::Builder::new();
        // hyper's timeout for a head also closes idle connections, which races with requests.
        http1.timer(TokioTimer::new()).header_read_timeout(None);
        let mut http2 = http2::Builder::new(Executor);
        http2.timer(TokioTimer::new());
        // A gRPC client puts all its calls on one connection, so tonic has no limit. axum has 200.
        // The type's name shows tonic's body even inside a middleware's, and whatever our features.
        if std::any::type_name::<B>().contains("tonic::body::") {
            http2.max_concurrent_streams(None);
        }
        Self { http1, http2, serves_http2: true }
    }

    /// The settings for HTTP/1.
    pub fn http1(&mut self) -> &mut http1::Builder {
        &mut self.http1
    }

    /// The settings for HTTP/2.
    pub fn http2(&mut self) -> &mut http2::Builder<Executor> {
        &mut self.http2
    }

    pub(super) fn names(&self) -> &'static [&'static str] {
        if self.serves_http2 { &["h2", "http/1.1"] } else { &["http/1.1"] }
    }

    /// hyper panics on some bad values only when it makes a connection.
    pub(super) fn try_connection(&self) {
        let service =
            hyper::service::service_fn(|_| pending::<Result<http::Response<String>, BoxError>>());
        drop(self.http2.serve_connection(TokioIo::new(tokio::io::empty()), service));
    }
}

/// The executor of [`Protocols::http2`]. It spawns on tokio, and keeps a WebSocket over HTTP/2
/// counted for as long as it is open.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Executor;

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    #[inline]
    fn execute(&self, task: F) {
        // A stream's future is large, and spawning would copy it several times.
        let task: std::pin::Pin<Box<dyn Future<Output = ()> + Send>> = Box::pin(task);
        let Some((token, guard)) = take_offer() else { return drop(tokio::spawn(task)) };
        tokio::spawn(async move {
            // It may be the work of a child drain, which is cut alone.
            let state = guard.as_ref().map_or(token.debts.state(), |guard| guard.state());
            tokio::select! {
                () = task => {}
                () = Wait::new(state, Until::CUT) => {}
            }
            if token.debt == Debt::Endless
                && state.status().reached(Phase::Closing)
                && let Some(mut guard) = guard.and_then(Arc::into_inner)
            {
                guard.mark(Event::Dismissed);
            }
        });
    }
}
