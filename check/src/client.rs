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
use crate::dial::{Connection, Dialer, End, Sender};
use crate::request::Request;
use crate::text::cause;

const NAME: &str = concat!("drain-check/", env!("CARGO_PKG_VERSION"));

/// How many new connections may each send one request away.
const NEW_CONNECTIONS: usize = 3;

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
            && let Ok(response) = send_on(&mut connection, message.clone()).await
        {
            return Ok((checked(response)?, connection));
        }
        // A GOAWAY can meet a connection at any age, and asks for the request to go to another.
        for _ in 0..NEW_CONNECTIONS {
            let mut connection = self.dialer.connect(&self.request.target).await?;
            match send_on(&mut connection, message.clone()).await {
                Ok(response) => return Ok((checked(response)?, connection)),
                Err(Unsent::SentAway) => {}
                Err(Unsent::Closed) => break,
            }
        }
        Err(Failure::NoAnswer("the new connection was closed at once".to_owned()))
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

/// How a connection had ended before the request.
enum Unsent {
    Closed,
    SentAway,
}

async fn send_on(
    connection: &mut Connection,
    message: Message,
) -> Result<Result<Response<Incoming>, Failure>, Unsent> {
    let result = match &mut connection.sender {
        Sender::Http1(sender) => {
            sender.ready().await.map_err(|_| Unsent::Closed)?;
            sender.try_send_request(message).await
        }
        Sender::Http2(sender) => sender.try_send_request(message).await,
    };
    match result {
        Ok(response) => Ok(Ok(response)),
        Err(error) if is_beyond_goaway(&error) => Err(Unsent::SentAway),
        Err(error) if error.message().is_some() => Err(match connection.end() {
            Some(End { was_announced: true, .. }) => Unsent::SentAway,
            _ => Unsent::Closed,
        }),
        Err(error) => Ok(Err(Failure::NoAnswer(cause(error.error())))),
    }
}

/// HTTP/2 says that such a stream was never begun.
fn is_beyond_goaway<T>(error: &TrySendError<T>) -> bool {
    let h2 = error.error().source().and_then(|source| source.downcast_ref::<h2::Error>());
    h2.is_some_and(|h2| h2.is_go_away() && h2.reason() == Some(h2::Reason::NO_ERROR))
}
