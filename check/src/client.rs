//! Sends one request, and never sends it again.

use std::error::Error;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::TrySendError;
use hyper::header::{CONNECTION, HOST, HeaderMap, USER_AGENT};
use hyper::{Response, Uri, Version};

use crate::answer::{Failure, Outcome, SlowReader, check_head, read_to_end};
use crate::dial::{Connection, Dialer, Sender};
use crate::request::Request;
use crate::text::cause;

const NAME: &str = concat!("drain-check/", env!("CARGO_PKG_VERSION"));

type Message = hyper::Request<Full<Bytes>>;

/// One request of the user's, as often as it is wanted.
#[derive(Clone)]
pub struct Client {
    pub request: Arc<Request>,
    dialer: Dialer,
}

impl Client {
    pub fn new(request: &Arc<Request>, dialer: &Dialer) -> Result<Self> {
        let client = Self { request: request.clone(), dialer: dialer.clone() };
        // A `Host` that is no host is then the user's error, and no lost request.
        client.message(Request::clone(request))?;
        Ok(client)
    }

    /// Sends the request, and reads the whole answer. The connection comes back if it can take another.
    pub async fn exchange(
        &self,
        kept: Option<Connection>,
        reader: Option<&SlowReader>,
    ) -> (Outcome, Option<Connection>) {
        let (response, connection) = match self.send(kept).await {
            Ok(sent) => sent,
            Err(failure) => return (Err(failure), None),
        };
        let is_kept = self.is_kept_alive(&response);
        let outcome = read_to_end(&self.request, response, reader).await;
        let is_kept = is_kept && outcome.as_ref().is_ok_and(|answer| answer.has_marked_end);
        (outcome, is_kept.then_some(connection))
    }

    /// Sends the request, and waits for a good head.
    pub async fn send(
        &self,
        kept: Option<Connection>,
    ) -> Result<(Response<Incoming>, Connection), Failure> {
        let message = self.request.numbered().and_then(|request| self.message(request));
        let message = message.map_err(|error| Failure::NoAnswer(cause(&*error)))?;
        let checked = |response: Result<_, Failure>| {
            response.and_then(|response| check_head(&self.request, &response).map(|()| response))
        };
        if let Some(mut connection) = kept
            && let Some(response) = send_on(&mut connection, message.clone()).await
        {
            return Ok((checked(response)?, connection));
        }
        let mut connection = self.dialer.connect(&self.request.target).await?;
        let closed = || Failure::NoAnswer("the new connection was closed at once".to_owned());
        let response = send_on(&mut connection, message).await.ok_or_else(closed)?;
        Ok((checked(response)?, connection))
    }

    fn message(&self, request: Request) -> Result<Message> {
        let Request { target, method, mut headers, body, .. } = request;
        headers.entry(USER_AGENT).or_insert(NAME.parse()?);
        let host = headers.remove(HOST).unwrap_or(target.authority().parse()?);
        let uri = Uri::builder().path_and_query(target.path());
        let (uri, version) = if self.dialer.http2 {
            let scheme = if target.has_tls() { "https" } else { "http" };
            (uri.scheme(scheme).authority(host.as_bytes()), Version::HTTP_2)
        } else {
            headers.insert(HOST, host);
            (uri, Version::HTTP_11)
        };
        let message = hyper::Request::builder().method(method).uri(uri.build()?).version(version);
        let mut message = message.body(Full::new(body))?;
        *message.headers_mut() = headers;
        Ok(message)
    }

    fn is_kept_alive(&self, response: &Response<Incoming>) -> bool {
        let is_closed = says(&self.request.headers, "close") || says(response.headers(), "close");
        let is_old = response.version() == Version::HTTP_10;
        !is_closed && (!is_old || says(response.headers(), "keep-alive"))
    }
}

fn says(headers: &HeaderMap, option: &str) -> bool {
    let values = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).any(|said| said.trim().eq_ignore_ascii_case(option))
}

/// Returns `None` if the connection had ended before the request, which is then still unsent.
async fn send_on(
    connection: &mut Connection,
    message: Message,
) -> Option<Result<Response<Incoming>, Failure>> {
    let result = match &mut connection.sender {
        Sender::Http1(sender) => {
            sender.ready().await.ok()?;
            sender.try_send_request(message).await
        }
        Sender::Http2(sender) => sender.try_send_request(message).await,
    };
    match result {
        Ok(response) => Some(Ok(response)),
        Err(error) if is_unsent(&error) => None,
        Err(error) => Some(Err(Failure::NoAnswer(cause(error.error())))),
    }
}

/// HTTP/2 says that a stream beyond a GOAWAY was never begun, so it counts as unsent too.
fn is_unsent<T>(error: &TrySendError<T>) -> bool {
    let h2 = error.error().source().and_then(|source| source.downcast_ref::<h2::Error>());
    let is_goodbye = |h2: &h2::Error| h2.is_go_away() && h2.reason() == Some(h2::Reason::NO_ERROR);
    error.message().is_some() || h2.is_some_and(is_goodbye)
}
