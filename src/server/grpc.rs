//! What tonic's own server does for a call, beyond serving HTTP.

use std::any::TypeId;
use std::convert::Infallible;
use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, Response};
use tokio::time::timeout;
use tonic::Status;
use tonic::transport::server::{Connected, TcpConnectInfo};

use super::accept::Stream;
use super::handshake::Peer;
use super::io::{Accepted, Wire};
use crate::BoxError;
use crate::drain::describe_error;
use crate::http::{BoxBody, Grpc};

pub(super) struct Call {
    timeout: Option<Duration>,
}

impl Call {
    /// If this POST is a gRPC call, gives it what tonic's handlers know of their peer.
    pub(super) fn begin<B>(request: &mut Request<B>, wire: &Wire, peer: &mut Peer) -> Option<Self> {
        Grpc::of(request.headers())?;
        // This takes a system call, so it waits for the first call.
        if peer.for_grpc.get::<TcpConnectInfo>().is_none() {
            describe_socket(wire, &mut peer.for_grpc);
        }
        request.extensions_mut().extend(peer.for_grpc.clone());
        Some(Self { timeout: request.headers().get("grpc-timeout").and_then(parse_timeout) })
    }

    /// Whether the call has a deadline, or its app can fail. tonic's own `Routes` cannot.
    pub(super) fn needs_watching<Error: 'static>(&self) -> bool {
        self.timeout.is_some() || TypeId::of::<Error>() != TypeId::of::<Infallible>()
    }

    /// Gives the call a status if its deadline passes, or if a layer fails it with an error.
    pub(super) fn watch<B, E>(
        self,
        call: impl Future<Output = Result<Response<B>, E>> + Send + 'static,
    ) -> Pin<Box<dyn Future<Output = Response<BoxBody>> + Send>>
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
        E: Into<BoxError>,
    {
        Box::pin(async move {
            let status = match timeout(self.timeout.unwrap_or(Duration::MAX), call).await {
                Ok(Ok(response)) => return response.map(BoxBody::new),
                Ok(Err(error)) => Status::try_from_error(error.into()).unwrap_or_else(|error| {
                    log!(debug, "a call failed: {}", describe_error(&*error));
                    Status::internal("the service failed")
                }),
                Err(_) => Status::cancelled("Timeout expired"),
            };
            status.into_http::<Bytes>().map(BoxBody::text)
        })
    }
}

#[cold]
fn describe_socket(wire: &Wire, extensions: &mut http::Extensions) {
    extensions.insert(tcp_info(wire));
    #[cfg(unix)]
    wire.with_stream(|stream| {
        if let Stream::Unix(stream) = stream {
            extensions.insert(stream.connect_info());
        }
    });
}

fn tcp_info(wire: &Wire) -> TcpConnectInfo {
    let local = wire.with_stream(|stream| match stream {
        Stream::Tcp(stream) => stream.local_addr().ok(),
        #[cfg(unix)]
        Stream::Unix(_) => None,
    });
    let local_addr = local.flatten().map(|local| (local.ip().to_canonical(), local.port()).into());
    TcpConnectInfo { local_addr, remote_addr: *wire.peer.lock() }
}

impl Connected for Accepted {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        tcp_info(&self.wire)
    }
}

/// The value is up to eight digits and a unit. Anything else is ignored, as tonic ignores it.
fn parse_timeout(value: &HeaderValue) -> Option<Duration> {
    let (unit, digits) = value.as_bytes().split_last().filter(|(_, digits)| digits.len() <= 8)?;
    let count: u32 = str::from_utf8(digits).ok()?.parse().ok()?;
    let unit = match unit {
        b'H' => Duration::from_secs(60 * 60),
        b'M' => Duration::from_secs(60),
        b'S' => Duration::from_secs(1),
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count)
}
