//! What a response needs to know of its request, and the request's guard.

use std::task::Context;

use http::header::ACCEPT;
use http::{HeaderMap, Method, Request, Version};

use super::grpc::{Grpc, starts_with};
use crate::Guard;
use crate::drain::{Event, Name, WorkKind, printable};

pub(super) const EVENT_STREAM: &str = "text/event-stream";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Kind {
    #[default]
    Plain,
    Head,
    Connect,
    /// It is a GET that accepts an event stream.
    Subscribe,
}

#[derive(Default)]
pub(super) struct RequestInfo {
    pub(super) is_http1: bool,
    pub(super) kind: Kind,
    pub(super) grpc: Option<Grpc>,
    /// The request came through Envoy after the signal.
    pub(super) tells_envoy: bool,
}

impl RequestInfo {
    /// It writes field by field, because a whole new value would be packed and unpacked.
    #[inline]
    pub(super) fn set<B>(&mut self, request: &Request<B>) {
        self.is_http1 = request.version() <= Version::HTTP_11;
        self.kind = Kind::Plain;
        self.grpc = None;
        self.tells_envoy = false;
        match *request.method() {
            Method::GET if accepts_events(request.headers()) => self.kind = Kind::Subscribe,
            Method::POST => self.grpc = Grpc::of(request.headers()),
            Method::HEAD => self.kind = Kind::Head,
            Method::CONNECT => self.kind = Kind::Connect,
            _ => {}
        }
    }
}

#[inline]
pub(super) fn accepts_events(headers: &HeaderMap) -> bool {
    accepts(headers, EVENT_STREAM)
}

#[inline]
pub(super) fn accepts(headers: &HeaderMap, media_type: &str) -> bool {
    // Most values are too short, and are not worth a call.
    let lists = |value: &[u8]| value.len() >= media_type.len() && lists(value, media_type);
    headers.iter().any(|(name, value)| name == ACCEPT && lists(value.as_bytes()))
}

#[inline(never)]
fn lists(value: &[u8], media_type: &str) -> bool {
    value.split(|&byte| byte == b',').any(|item| starts_with(item.trim_ascii_start(), media_type))
}

/// A request's guard, if it has one, and what it needs to name itself during a stop.
#[derive(Default)]
pub(super) struct RequestGuard {
    guard: Option<Guard>,
    label: Label,
}

impl RequestGuard {
    #[inline]
    pub(super) fn begin(&mut self, guard: Guard, method: &Method, path: &str) {
        self.guard.get_or_insert(guard);
        self.label.set(method, path);
    }

    #[inline]
    pub(super) fn guard(&self) -> Option<&Guard> {
        self.guard.as_ref()
    }

    #[inline]
    pub(super) fn is_stopping(&self) -> bool {
        self.guard().is_some_and(|guard| guard.status().is_stopping())
    }

    #[inline]
    pub(super) fn is_cut(&self) -> bool {
        self.guard().is_some_and(Guard::is_cut)
    }

    /// Call this when the request is pending.
    #[inline]
    pub(super) fn wait(&mut self, cx: &Context<'_>) {
        if self.is_stopping() {
            self.enter_name();
        }
        if let Some(guard) = &mut self.guard {
            guard.listen_as_request(cx);
        }
    }

    /// Trades the guard for one of the same name, for the connection that carries on after an upgrade.
    pub(super) fn take_for_upgrade(&mut self) -> Option<Guard> {
        let mut guard = self.guard.take()?;
        guard.mark_withdrawn();
        Some(guard.clone().named(self.label.name()))
    }

    pub(super) fn name(&self) -> Name {
        self.label.name()
    }

    pub(super) fn mark(&mut self, outcome: Event) {
        if let Some(guard) = &mut self.guard {
            guard.mark(outcome);
        }
    }

    /// Tells the report that a mark would have spared the stop its wait for this request.
    pub(super) fn record_unmarked(&self) {
        if let Some(guard) = &self.guard {
            guard.state().record_unmarked(&self.name());
        }
    }

    #[inline(always)]
    pub(super) fn release(&mut self) {
        if self.is_cut() {
            self.enter_name();
        }
        self.guard = None;
    }

    #[cold]
    fn enter_name(&mut self) {
        if let Some(guard) = &mut self.guard {
            guard.name_with(|| self.label.name());
        }
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        self.release();
    }
}

/// With its two other bytes, a label fills one cache line.
const CAPACITY: usize = 62;
const METHODS: [&str; 6] = ["", "GET ", "POST ", "PUT ", "DELETE ", "PATCH "];

/// A request's method and path. They are copied, so the label needs no allocation, does not pin
/// hyper's read buffer, and cannot carry a query or a long path into a log.
pub(super) struct Label {
    text: [u8; CAPACITY],
    /// One more than the capacity if the text was shortened.
    length: u8,
    /// An index into `METHODS`. Any other method is part of the text.
    method: u8,
}

impl Default for Label {
    fn default() -> Self {
        Self { text: [0; CAPACITY], length: 0, method: 0 }
    }
}

impl Label {
    #[inline]
    pub(super) fn set(&mut self, method: &Method, path: &str) {
        self.method = match *method {
            Method::GET => 1,
            Method::POST => 2,
            Method::PUT => 3,
            Method::DELETE => 4,
            Method::PATCH => 5,
            _ => return self.set_with_rare_method(method, path),
        };
        let kept = path.len().min(CAPACITY);
        self.length = path.len().min(CAPACITY + 1) as u8;
        self.text[..kept].copy_from_slice(&path.as_bytes()[..kept]);
    }

    #[cold]
    fn set_with_rare_method(&mut self, method: &Method, path: &str) {
        let bytes = method.as_str().bytes().take(16).chain([b' ']).chain(path.bytes());
        (self.method, self.length) = (0, bytes.clone().take(CAPACITY + 1).count() as u8);
        self.text.iter_mut().zip(bytes).for_each(|(place, byte)| *place = byte);
    }

    pub(super) fn name(&self) -> Name {
        let whole = self.text.get(..self.length.into());
        let text = printable(&String::from_utf8_lossy(whole.unwrap_or(&self.text)), 2 * CAPACITY);
        let ellipsis = if whole.is_none() { "..." } else { "" };
        (WorkKind::Request, format!("{}{text}{ellipsis}", METHODS[usize::from(self.method)]).into())
    }
}
