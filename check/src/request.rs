//! A request as the user described it, and what makes its answer a good one.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use bytes::Bytes;
use hyper::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::http::uri::PathAndQuery;
use hyper::{Method, StatusCode};

use crate::target::Target;

/// Stands for the request's number.
const NUMBER: &str = "{n}";

/// One count serves all URLs and runs, so no number comes twice.
static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);

#[derive(Clone, Debug)]
pub struct Request {
    pub target: Target,
    pub method: Method,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The statuses that are good, beside 2xx.
    pub statuses: Vec<StatusCode>,
    /// Text that a good answer's body has.
    pub expected: Option<String>,
}

impl Request {
    fn get(target: Target, mut headers: HeaderMap) -> Self {
        // It describes the body of the other requests.
        headers.remove(CONTENT_TYPE);
        let (method, body) = (Method::GET, Bytes::new());
        Self { target, method, headers, body, statuses: Vec::new(), expected: None }
    }

    /// A redirect passes, as it does with Kubernetes and HAProxy.
    pub fn probe(target: Target, headers: HeaderMap) -> Self {
        let statuses = (300..400).filter_map(|code| StatusCode::from_u16(code).ok()).collect();
        Self { statuses, ..Self::get(target, headers) }
    }

    /// A subscription asks for events as a browser does, since a service may know it by that.
    pub fn stream(target: Target, mut headers: HeaderMap) -> Self {
        if !target.is_websocket() {
            let events = HeaderValue::from_static("text/event-stream, */*;q=0.1");
            headers.entry(ACCEPT).or_insert(events);
        }
        Self::get(target, headers)
    }

    /// Returns a copy with the next number for each `{n}`.
    pub fn numbered(&self) -> Result<Self> {
        let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed).to_string();
        let mut request = self.clone();
        let path: PathAndQuery = self.target.path().replace(NUMBER, &number).parse()?;
        request.target = self.target.with_path(&path)?;
        for value in request.headers.values_mut() {
            if let Some(text) = fill(value.as_bytes(), &number) {
                *value = HeaderValue::from_bytes(text.as_bytes())?;
            }
        }
        if let Some(text) = fill(&self.body, &number) {
            request.body = text.into();
        }
        Ok(request)
    }
}

/// Leaves alone what is not text, where those three bytes can come by chance.
fn fill(bytes: &[u8], number: &str) -> Option<String> {
    let text = str::from_utf8(bytes).ok()?;
    text.contains(NUMBER).then(|| text.replace(NUMBER, number))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_text_is_numbered() {
        assert_eq!(fill(r#"{"id":{n},"é":"{n}"}"#.as_bytes(), "7").unwrap(), r#"{"id":7,"é":"7"}"#);
        assert_eq!(fill(b"\xff{n}", "7"), None);
    }
}
