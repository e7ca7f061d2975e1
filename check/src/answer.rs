//! Reads an answer, and decides whether it is a good one.

use std::fmt;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue, LOCATION, TRANSFER_ENCODING};
use hyper::{Response, StatusCode, Version};
use memchr::memmem;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::request::Request;
use crate::text::{cause, plain};

/// A slow reader takes this much before it pauses. A shorter body fits in the socket, and would test nothing.
const BEFORE_PAUSE: usize = 64 * 1024;

/// Why a request got no good answer.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    NoConnection(String),
    BadCertificate(String),
    Status(StatusCode),
    Redirect(StatusCode, String),
    GrpcStatus(String),
    NoGrpcStatus,
    Unexpected(String),
    NoAnswer(String),
    ShortBody(String),
}

impl Failure {
    /// Whether the service answered, but with an error.
    pub fn is_answer(&self) -> bool {
        match self {
            Self::Status(_) | Self::Redirect(..) | Self::Unexpected(_) => true,
            Self::GrpcStatus(_) | Self::NoGrpcStatus => true,
            Self::NoConnection(_) | Self::BadCertificate(_) => false,
            Self::NoAnswer(_) | Self::ShortBody(_) => false,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoConnection(cause) => write!(formatter, "no connection ({cause})"),
            Self::BadCertificate(cause) => write!(formatter, "a bad certificate ({cause})"),
            Self::Status(status) => write!(formatter, "status {}", status.as_u16()),
            Self::Redirect(status, to) => {
                write!(formatter, "a redirect ({}) to {to}", status.as_u16())
            }
            Self::GrpcStatus(status) => write!(formatter, "gRPC status {status}"),
            Self::NoGrpcStatus => write!(formatter, "an answer with no grpc-status"),
            Self::Unexpected(text) => write!(formatter, "a body without {text:?}"),
            Self::NoAnswer(cause) => write!(formatter, "no answer ({cause})"),
            Self::ShortBody(cause) => write!(formatter, "a body that stops short ({cause})"),
        }
    }
}

/// A good answer.
#[derive(Clone, Copy, Debug)]
pub struct Answer {
    /// If only the close of the connection ends the body, a part looks like the whole.
    pub has_marked_end: bool,
    /// If so, its time says nothing of the service.
    pub was_paused: bool,
}

pub type Outcome = Result<Answer, Failure>;

/// Leaves one large body at a time unread. Loopback is so fast that no download would otherwise be under way.
pub struct SlowReader {
    turn: Semaphore,
    longest_pause: Duration,
    resume: CancellationToken,
}

impl SlowReader {
    pub fn new(longest_pause: Duration, resume: CancellationToken) -> Self {
        Self { turn: Semaphore::new(1), longest_pause, resume }
    }

    pub fn is_paused(&self) -> bool {
        self.turn.available_permits() == 0
    }

    /// Returns whether it was this body's turn.
    async fn pause(&self) -> bool {
        let Ok(_turn) = self.turn.try_acquire() else { return false };
        let _ = timeout(self.longest_pause, self.resume.cancelled()).await;
        true
    }
}

pub fn check_head(request: &Request, response: &Response<Incoming>) -> Result<(), Failure> {
    let (status, headers) = (response.status(), response.headers());
    if status.is_success() || request.statuses.contains(&status) {
        return check_grpc(headers).map(drop);
    }
    Err(match headers.get(LOCATION) {
        Some(to) if status.is_redirection() => Failure::Redirect(status, shown(to)),
        _ => Failure::Status(status),
    })
}

/// Keeps none of the body, which may be large or endless.
pub async fn read_to_end(
    request: &Request,
    response: Response<Incoming>,
    mut reader: Option<&SlowReader>,
) -> Outcome {
    let (head, mut body) = response.into_parts();
    let has_marked_end = head.version == Version::HTTP_2
        || head.headers.contains_key(TRANSFER_ENCODING)
        || body.size_hint().exact().is_some();
    let mut has_grpc_status = check_grpc(&head.headers)?;
    let mut search = request.expected.as_deref().map(Search::new);
    let (mut length, mut was_paused) = (0_usize, false);

    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Failure::ShortBody(cause(&error)))?;
        has_grpc_status |= frame.trailers_ref().map_or(Ok(false), check_grpc)?;
        let Some(data) = frame.data_ref() else { continue };
        search.take_if(|search| search.finds_in(data));
        length = length.saturating_add(data.len());
        if let Some(reader) = reader.take_if(|_| length > BEFORE_PAUSE) {
            was_paused = reader.pause().await;
        }
    }
    if !has_grpc_status && (is_grpc(&request.headers) || is_grpc(&head.headers)) {
        return Err(Failure::NoGrpcStatus);
    }
    match search {
        Some(search) => Err(Failure::Unexpected(plain(search.text))),
        None => Ok(Answer { has_marked_end, was_paused }),
    }
}

/// A gRPC call that fails still has the status 200. Returns whether there was a `grpc-status`.
fn check_grpc(headers: &HeaderMap) -> Result<bool, Failure> {
    match headers.get("grpc-status") {
        Some(status) if status != "0" => Err(Failure::GrpcStatus(shown(status))),
        status => Ok(status.is_some()),
    }
}

/// gRPC-Web does not count, since its status is in the body.
fn is_grpc(headers: &HeaderMap) -> bool {
    let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    let kind = kind.and_then(|kind| kind.split(['+', ';']).next());
    kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case("application/grpc"))
}

fn shown(value: &HeaderValue) -> String {
    plain(&String::from_utf8_lossy(value.as_bytes()))
}

/// Looks for a text in a body that comes in pieces.
struct Search<'a> {
    text: &'a str,
    /// The end of what came before, where the text may have begun.
    tail: Vec<u8>,
}

impl<'a> Search<'a> {
    fn new(text: &'a str) -> Self {
        Self { text, tail: Vec::new() }
    }

    fn finds_in(&mut self, piece: &[u8]) -> bool {
        self.tail.extend_from_slice(piece);
        let is_found = memmem::find(&self.tail, self.text.as_bytes()).is_some();
        self.tail.drain(..self.tail.len().saturating_sub(self.text.len()));
        is_found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_found_however_the_body_is_split() {
        for size in 1..12 {
            for (text, is_there) in [("\"data\"", true), ("\"date\"", false)] {
                let mut search = Search::new(text);
                let is_found = b"{ \"data\": 1}".chunks(size).any(|piece| search.finds_in(piece));
                assert_eq!(is_found, is_there, "{text} in pieces of {size}");
            }
        }
    }
}
