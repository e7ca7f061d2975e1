//! Lets an axum handler take the drain, or a guard, as an argument.

use axum::extract::FromRequestParts;
use http::StatusCode;
use http::request::Parts;

use super::request::Label;
use crate::{Drain, Guard};

const NOT_SHARED: &str = "the drain is not in the request; turn on DrainLayer::share_drain\n";

/// This needs [`DrainLayer::share_drain`](crate::http::DrainLayer::share_drain).
impl<S: Sync> FromRequestParts<S> for Drain {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        parts.extensions.get().cloned().ok_or((StatusCode::INTERNAL_SERVER_ERROR, NOT_SHARED))
    }
}

/// This needs [`DrainLayer::share_drain`](crate::http::DrainLayer::share_drain). The guard is named
/// after its request. Only an exempt request can be too late for one.
impl<S: Sync> FromRequestParts<S> for Guard {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Self::Rejection> {
        let guard = Drain::from_request_parts(parts, state).await?.guard();
        let guard = guard.map_err(|_| (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n"))?;
        let mut label = Label::default();
        label.set(&parts.method, parts.uri.path());
        Ok(guard.named(label.name()))
    }
}
