//! What a server can serve. This is a trait so that a mistake gets a message of its own.

/// The body of the requests that an [`App`] gets. It is the same type as `axum::body::Body`.
pub use axum_core::body::Body;
use bytes::Bytes;
use http::{Request, Response};
use tower_service::Service;

use crate::BoxError;

/// An axum `Router`, tonic's `Routes`, or any Tower service that takes a `Request<`[`Body`]`>`, which
/// is axum's own type of request. It is implemented for all of those.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an app that can be served",
    label = "this has to be a Tower service over `axum::extract::Request`",
    note = "if it comes from `into_make_service`, pass the router itself, and call `.connect_info()` on the server for `ConnectInfo`",
    note = "if it is a `Router<State>`, call `.with_state(state)` on it first",
    note = "if it takes `Request<hyper::body::Incoming>`, have it take `Request<tower_drain::server::Body>`",
    note = "it also has to be `Clone + Send + 'static`, with a future that is `Send` and a body of `Bytes`"
)]
pub trait App:
    Service<Request<Body>, Response = Response<Self::Body>, Error: Into<BoxError>, Future: Send>
    + Clone
    + Send
    + 'static
{
    /// The body of its responses.
    type Body: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static;
}

#[diagnostic::do_not_recommend]
impl<S, B> App for S
where
    S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Body = B;
}
