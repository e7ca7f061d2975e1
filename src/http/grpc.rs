//! Just enough gRPC to refuse, dismiss or cut a call.

use bytes::{BufMut, Bytes};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, Request, Response};
use http_body::Frame;

pub(super) const HEALTH_SERVICE: &str = "/grpc.health.v1.Health/";

const UNAVAILABLE: &str = "14";
const INTERNAL: &str = "13";
const WEB_TRAILERS: &[u8] = b"grpc-status:14\r\ngrpc-message:shutting down\r\n";
/// The gRPC-Web frame of `WEB_TRAILERS`, in base64.
const WEB_TEXT_TRAILERS: &[u8] =
    b"gAAAACxncnBjLXN0YXR1czoxNA0KZ3JwYy1tZXNzYWdlOnNodXR0aW5nIGRvd24NCg==";
/// In a frame's first byte: this gRPC-Web frame holds the trailers.
pub(super) const WEB_TRAILERS_FLAG: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Grpc {
    Native,
    Web,
    WebText,
}

/// Whether a header's value starts with `prefix`, in either case.
#[inline]
pub(super) fn starts_with(value: &[u8], prefix: &str) -> bool {
    let prefix = prefix.as_bytes();
    value
        .get(..prefix.len())
        .is_some_and(|start| start == prefix || start.eq_ignore_ascii_case(prefix))
}

pub(super) fn is_health_call<B>(request: &Request<B>) -> bool {
    matches!(request.uri().path().strip_prefix(HEALTH_SERVICE), Some("Check" | "List" | "Watch"))
        && request.method() == Method::POST
        && Grpc::of(request.headers()).is_some()
}

impl Grpc {
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        let content_type = headers.get(CONTENT_TYPE)?.as_bytes();
        let is = |kind: &Self| starts_with(content_type, kind.content_type());
        [Self::WebText, Self::Web, Self::Native].into_iter().find(is)
    }

    fn content_type(self) -> &'static str {
        match self {
            Self::Native => "application/grpc",
            Self::Web => "application/grpc-web",
            Self::WebText => "application/grpc-web-text",
        }
    }

    /// A trailers-only response, which is the one kind that a client may retry.
    pub(super) fn unavailable(self) -> Response<Bytes> {
        self.respond(unavailable())
    }

    /// The answer to a call that had begun.
    pub(super) fn cut(self) -> Response<Bytes> {
        self.respond(cut())
    }

    pub(super) fn cut_trailers() -> Frame<Bytes> {
        Frame::trailers(cut())
    }

    fn respond(self, status: HeaderMap) -> Response<Bytes> {
        let mut response = Response::new(Bytes::new());
        *response.headers_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(self.content_type()));
        response
    }

    /// The frame that ends a stream with UNAVAILABLE.
    pub(super) fn last_frame(self) -> Frame<Bytes> {
        match self {
            Self::Native => Frame::trailers(unavailable()),
            Self::WebText => Frame::data(Bytes::from_static(WEB_TEXT_TRAILERS)),
            Self::Web => {
                let mut frame = vec![WEB_TRAILERS_FLAG];
                frame.put_u32(WEB_TRAILERS.len() as u32);
                frame.put_slice(WEB_TRAILERS);
                Frame::data(frame.into())
            }
        }
    }
}

fn unavailable() -> HeaderMap {
    status(UNAVAILABLE, "shutting down")
}

/// Meshes repeat UNAVAILABLE and CANCELLED by default, and ignore the pushback that forbids a retry.
fn cut() -> HeaderMap {
    let mut headers = status(INTERNAL, "cut short by a shutdown");
    headers.insert("grpc-retry-pushback-ms", HeaderValue::from_static("-1"));
    headers
}

fn status(code: &'static str, message: &'static str) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert("grpc-status", HeaderValue::from_static(code));
    headers.insert("grpc-message", HeaderValue::from_static(message));
    headers
}
