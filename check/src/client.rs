//! Sends one request, and never sends it again.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::header::{ACCEPT, HOST, HeaderMap, TRANSFER_ENCODING, USER_AGENT};
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};

use crate::options::Options;
use crate::output::plain;
use crate::target::Target;

const NAME: &str = concat!("drain-check/", env!("CARGO_PKG_VERSION"));

/// Why a request got no good answer.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    NoConnection(String),
    Status(StatusCode),
    GrpcStatus(String),
    NoAnswer(String),
    ShortBody(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoConnection(cause) => write!(formatter, "no connection ({cause})"),
            Self::Status(status) => write!(formatter, "status {}", status.as_u16()),
            Self::GrpcStatus(status) => write!(formatter, "gRPC status {status}"),
            Self::NoAnswer(cause) => write!(formatter, "no answer ({cause})"),
            Self::ShortBody(cause) => write!(formatter, "a body that stops short ({cause})"),
        }
    }
}

/// How the end of a good answer was known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    Marked,
    /// Only the close of the connection ends the body, so a part looks like the whole.
    ByClose,
}

pub type Outcome = Result<Framing, Failure>;

pub enum Connection {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

/// The same request to the same URL, as often as it is wanted.
#[derive(Clone)]
pub struct Client {
    pub target: Target,
    request: Arc<Request<Full<Bytes>>>,
}

impl Client {
    /// Sends the method and the body that the user gave.
    pub fn new(target: &Target, options: &Options) -> Result<Self> {
        Self::build(target, options, options.method(), options.body.clone().unwrap_or_default())
    }

    pub fn get(target: &Target, options: &Options) -> Result<Self> {
        Self::build(target, options, Method::GET, Bytes::new())
    }

    /// Asks for events as a browser does, since a service may know a subscription by that.
    pub fn subscription(target: &Target, options: &Options) -> Result<Self> {
        let mut client = Self::get(target, options)?;
        let accept = Arc::make_mut(&mut client.request).headers_mut().entry(ACCEPT);
        accept.or_insert("text/event-stream, */*;q=0.1".parse()?);
        Ok(client)
    }

    fn build(target: &Target, options: &Options, method: Method, body: Bytes) -> Result<Self> {
        let mut headers: HeaderMap = options.headers.iter().cloned().collect();
        headers.entry(USER_AGENT).or_insert(NAME.parse()?);
        let host = headers.remove(HOST).unwrap_or(target.authority().parse()?);
        let uri = Uri::builder().path_and_query(target.path());
        let (uri, version) = if options.http2 {
            (uri.scheme("http").authority(host.as_bytes()), Version::HTTP_2)
        } else {
            headers.insert(HOST, host);
            (uri, Version::HTTP_11)
        };
        let request = Request::builder().method(method).uri(uri.build()?).version(version);
        let mut request = request.body(Full::new(body))?;
        *request.headers_mut() = headers;
        Ok(Self { target: target.clone(), request: Arc::new(request) })
    }

    /// Sends the request, and reads the whole answer. The connection comes back if the answer was good.
    pub async fn exchange(&self, kept: Option<Connection>) -> (Outcome, Option<Connection>) {
        let (response, connection) = match self.send(kept).await {
            Ok(sent) => sent,
            Err(failure) => return (Err(failure), None),
        };
        let outcome = read_to_end(response).await;
        let connection = outcome.is_ok().then_some(connection);
        (outcome, connection)
    }

    /// Sends the request, and waits for a good head.
    pub async fn send(
        &self,
        kept: Option<Connection>,
    ) -> Result<(Response<Incoming>, Connection), Failure> {
        if let Some(mut connection) = kept
            && let Some(response) = self.send_on(&mut connection).await
        {
            return Ok((response?, connection));
        }
        let connected = self.connect().await;
        let mut connection = connected.map_err(|error| Failure::NoConnection(cause(&*error)))?;
        let closed = || Failure::NoAnswer("the new connection was closed at once".to_owned());
        let response = self.send_on(&mut connection).await.ok_or_else(closed)?;
        Ok((response?, connection))
    }

    async fn connect(&self) -> Result<Connection> {
        let io = TokioIo::new(self.target.connect().await?);
        if self.request.version() == Version::HTTP_2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
            tokio::spawn(connection);
            Ok(Connection::Http2(sender))
        } else {
            let (sender, connection) = http1::handshake(io).await?;
            tokio::spawn(connection);
            Ok(Connection::Http1(sender))
        }
    }

    /// Returns `None` if the connection had ended before the request, which is then still unsent.
    async fn send_on(
        &self,
        connection: &mut Connection,
    ) -> Option<Result<Response<Incoming>, Failure>> {
        let request = Request::clone(&self.request);
        let result = match connection {
            Connection::Http1(sender) => {
                sender.ready().await.ok()?;
                sender.try_send_request(request).await
            }
            Connection::Http2(sender) => sender.try_send_request(request).await,
        };
        match result {
            Ok(response) => Some(check_head(response)),
            Err(error) if is_unsent(&error) => None,
            Err(error) => Some(Err(Failure::NoAnswer(cause(error.error())))),
        }
    }
}

/// HTTP/2 says that a stream beyond a GOAWAY was never begun, so it counts as unsent too.
fn is_unsent<T>(error: &TrySendError<T>) -> bool {
    let h2 = error.error().source().and_then(|source| source.downcast_ref::<h2::Error>());
    let is_goodbye = |h2: &h2::Error| h2.is_go_away() && h2.reason() == Some(h2::Reason::NO_ERROR);
    error.message().is_some() || h2.is_some_and(is_goodbye)
}

fn check_head(response: Response<Incoming>) -> Result<Response<Incoming>, Failure> {
    let status = response.status();
    if !status.is_success() && !status.is_redirection() {
        return Err(Failure::Status(status));
    }
    check_grpc(response.headers())?;
    Ok(response)
}

/// A gRPC call that fails still has the status 200.
fn check_grpc(headers: &HeaderMap) -> Result<(), Failure> {
    match headers.get("grpc-status") {
        Some(status) if status != "0" => {
            Err(Failure::GrpcStatus(plain(&String::from_utf8_lossy(status.as_bytes()))))
        }
        _ => Ok(()),
    }
}

/// Keeps none of the body, which may be large or endless.
pub async fn read_to_end(response: Response<Incoming>) -> Outcome {
    let (head, mut body) = response.into_parts();
    let is_marked = head.version == Version::HTTP_2
        || head.headers.contains_key(TRANSFER_ENCODING)
        || body.size_hint().exact().is_some();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Failure::ShortBody(cause(&error)))?;
        frame.trailers_ref().map_or(Ok(()), check_grpc)?;
    }
    Ok(if is_marked { Framing::Marked } else { Framing::ByClose })
}

/// The innermost error says the most, such as "connection reset by peer".
pub fn cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    let text = error.to_string();
    plain(text.split(" (os error").next().unwrap_or(&text))
}
