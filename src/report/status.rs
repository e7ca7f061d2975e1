//! The state of a stop in JSON.

use std::convert::Infallible;
use std::fmt;
use std::future::{Ready, ready};
use std::sync::Arc;
use std::task::{Context, Poll};

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response};
use tower_service::Service;

use super::snapshot::Snapshot;
use crate::http::{TextBody, answer_reads};

/// The counts cover all work, and the list only the commonest names.
const NAMES_LISTED: usize = 100;

/// Answers with the state of a stop in JSON. It is returned by
/// [`Shutdown::status_service`](crate::Shutdown::status_service).
#[derive(Clone)]
pub struct StatusService(pub(crate) Arc<dyn Fn() -> Snapshot + Send + Sync>);

impl fmt::Debug for StatusService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StatusService").finish_non_exhaustive()
    }
}

impl<B> Service<Request<B>> for StatusService {
    type Response = Response<TextBody>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let mut snapshot = (self.0)();
        snapshot.work.truncate(NAMES_LISTED);
        // This cannot fail, because the data is plain and its keys are text.
        let mut response = Response::new(serde_json::to_vec(&snapshot).unwrap_or_default().into());
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        ready(Ok(answer_reads(request.method(), response)))
    }
}
