//! An accept loop on hyper-util, for a service that has its `DrainLayer`.

use futures_util::FutureExt;
use http::{Request, Response};
use hyper::body::{Body, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tower::{BoxError, Service};
use tower_drain::net::{Accept, Listener};

pub fn serve<S, B>(mut listener: Listener<impl Accept>, app: S) -> impl Future<Output = ()> + Send
where
    S: Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let mut closed = listener.closed();
    let builder = Builder::new(TokioExecutor::new());
    let graceful = GracefulShutdown::new();
    async move {
        loop {
            let (stream, _) = tokio::select! {
                accepted = listener.accept() => accepted,
                () = &mut closed => break,
            };
            let service = TowerToHyperService::new(app.clone());
            let connection = builder.serve_connection_with_upgrades(TokioIo::new(stream), service);
            tokio::spawn(graceful.watch(connection.into_owned()).map(drop));
        }
        graceful.shutdown().await;
    }
}
