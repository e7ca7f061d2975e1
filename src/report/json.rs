//! The state of a stop in JSON.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response};
use serde::{Serialize, Serializer};
use tower_service::Service;

use super::Snapshot;
use crate::http::{TextBody, answer_reads};

/// The counts cover all work, and the list only the commonest names.
const NAMES_LISTED: usize = 100;

/// Answers with the state of a stop in JSON. It is returned by
/// [`Shutdown::status_service`](crate::Shutdown::status_service).
#[derive(Clone)]
pub struct StatusService(pub(crate) Arc<dyn Fn() -> Snapshot + Send + Sync>);

opaque_debug!(StatusService);

impl<B> Service<Request<B>> for StatusService {
    type Response = Response<TextBody>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let mut response = Response::new(status((self.0)()).to_string().into_bytes().into());
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        ready(Ok(answer_reads(request.method(), response)))
    }
}

fn status(mut snapshot: Snapshot) -> serde_json::Value {
    snapshot.work.truncate(NAMES_LISTED);
    let Snapshot { in_stop, readiness, .. } = snapshot;
    serde_json::json!({
        "phase": snapshot.phase,
        "stage": snapshot.stage,
        "ready": readiness.is_ok(),
        "not_ready_because": readiness.err().map(|reason| reason.to_string()),
        "cause": snapshot.cause,
        "seconds_left": snapshot.time_left.map(|left| left.as_secs_f64()),
        "in_flight": snapshot.in_flight,
        "connections": snapshot.connections,
        "finished": in_stop.finished,
        "refused": in_stop.refused,
        "dismissed": in_stop.dismissed,
        "handed_back": in_stop.handed_back,
        "failed": in_stop.failed,
        "buried": in_stop.buried,
        "cut": snapshot.cut,
        "work": snapshot.work,
    })
}

pub(super) fn seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    time.as_secs_f64().serialize(serializer)
}
