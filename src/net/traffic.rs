//! What has been seen of a connection, from its bytes and from the layer, and what that adds up to.

use std::io::{self, IoSlice};
use std::task::Poll;

use super::http2::Http2;
use crate::Guard;
use crate::drain::Watcher;
use crate::http::Notice;
use crate::socket::{HTTP2_PREFACE as PREFACE, SENDS_AWAY};
use crate::sync::Arc;

#[derive(Default)]
pub(super) struct Traffic {
    pub(super) wire: Wire,
    pub(super) response: Response,
    pub(super) read: u64,
    pub(super) written: u64,
    /// The output up to here belongs to responses that have to arrive.
    pub(super) owed: u64,
    /// The last read was pending.
    pub(super) wants_input: bool,
    /// The last write was pending.
    pub(super) is_blocked: bool,
    pub(super) has_read_since_writing: bool,
    pub(super) was_refused: bool,
    /// The server has closed the connection in good order.
    pub(super) is_shut_down: bool,
    /// The server will never be told to shut down, so hyper will not close an idle connection.
    pub(super) is_never_told: bool,
}

/// What the layer has said of the current HTTP/1 response.
#[derive(Default)]
pub(super) enum Response {
    #[default]
    Unknown,
    /// The layer answers for it. `Unknown` follows once it has ended and has been flushed.
    Known {
        claim: Claim,
        has_ended: bool,
    },
    Upgraded(Box<Upgrade>),
    ExemptUpgrade,
    Broken,
}

pub(super) struct Upgrade {
    _guard: Arc<Guard>,
    /// The guard may belong to a child drain, which is cut alone.
    pub(super) watchers: [Watcher; 2],
    /// The handler's last write was a WebSocket's Close that sends the client elsewhere.
    has_sent_away: bool,
}

impl Upgrade {
    #[cold]
    fn note_write(&mut self, bufs: &[IoSlice<'_>]) {
        self.has_sent_away = matches!(
            bufs.first().map(|buf| &**buf),
            Some(&[0x88, _, high, low, ..]) if SENDS_AWAY.contains(&u16::from_be_bytes([high, low]))
        );
    }
}

/// What a connection's client can still expect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claim {
    /// A request may be running that no layer counts.
    Running,
    Output,
    Endless,
    Exempt,
    Nothing,
}

impl Traffic {
    pub(super) fn note(&mut self, notice: Notice) {
        self.was_refused |= matches!(notice, Notice::Refused);
        let known = |claim, has_ended| Response::Known { claim, has_ended };
        self.response = match (notice, &self.response) {
            (_, Response::Upgraded(_) | Response::ExemptUpgrade | Response::Broken) => return,
            (Notice::Exempt, _) => known(Claim::Exempt, false),
            (Notice::Endless, _) => known(Claim::Endless, false),
            (Notice::Refused, _) => known(Claim::Output, false),
            (Notice::Ended, &Response::Known { claim, .. }) => known(claim, true),
            (Notice::Ended, Response::Unknown) => known(Claim::Output, true),
            (Notice::Cut, _) => Response::Broken,
            (Notice::Upgraded(None), _) => Response::ExemptUpgrade,
            (Notice::Upgraded(Some(guard)), _) => {
                let watchers = [Watcher::new(guard.state()), Watcher::new(guard.state())];
                Response::Upgraded(Box::new(Upgrade {
                    _guard: guard,
                    watchers,
                    has_sent_away: false,
                }))
            }
        };
    }

    #[inline]
    pub(super) fn note_write(&mut self, bufs: &[IoSlice<'_>], result: &Poll<io::Result<usize>>) {
        self.is_blocked = result.is_pending();
        let Poll::Ready(Ok(count)) = *result else { return };
        self.written += count as u64;
        self.has_read_since_writing = false;
        let is_owed = match (&mut self.wire, &mut self.response) {
            (Wire::Http2(http2), _) => http2.write(bufs, count),
            (_, Response::Upgraded(upgrade)) => {
                upgrade.note_write(bufs);
                false
            }
            (_, response) => {
                matches!(response, Response::Unknown | Response::Known { claim: Claim::Output, .. })
            }
        };
        if is_owed {
            self.owed = self.written;
        }
    }

    /// How far the output has to arrive, once the connection has been dropped. The handler of an
    /// upgrade owes all that it wrote, unless it gave up on a write or sent its client away.
    pub(super) fn owed_at_close(&self) -> u64 {
        match &self.response {
            Response::Upgraded(it) if !it.has_sent_away && !self.is_blocked => self.written,
            _ => self.owed,
        }
    }

    pub(super) fn http2(&self) -> Option<&Http2> {
        if let Wire::Http2(http2) = &self.wire { Some(http2) } else { None }
    }

    pub(super) fn is_upgraded(&self) -> bool {
        matches!(self.response, Response::Upgraded(_) | Response::ExemptUpgrade)
    }

    pub(super) fn claim(&self) -> Claim {
        match (&self.wire, &self.response) {
            (Wire::Http2(http2), _) if http2.is_running() => Claim::Running,
            (Wire::Http2(http2), _) if http2.has_streams() => Claim::Output,
            (Wire::Http2(_), _) | (_, Response::Broken) => Claim::Nothing,
            (_, Response::Known { claim, .. }) => *claim,
            (_, Response::Upgraded(_)) => Claim::Output,
            (_, Response::ExemptUpgrade) => Claim::Exempt,
            // hyper closes an idle connection when it is told to, so one that stays open is busy.
            (Wire::Http1, _) if !self.is_never_told || self.has_read_since_writing => {
                Claim::Running
            }
            _ if self.is_blocked => Claim::Output,
            _ => Claim::Nothing,
        }
    }
}

/// What a connection speaks, as far as its first bytes show.
pub(super) enum Wire {
    /// The input so far is this much of HTTP/2's preface. It starts at none.
    Preface(usize),
    /// The first HTTP/1 head is not whole yet.
    Head {
        at_line_start: bool,
    },
    Http1,
    Http2(Box<Http2>),
    /// It is TLS, or something else that cannot be read from here.
    Opaque,
}

impl Default for Wire {
    fn default() -> Self {
        Self::Preface(0)
    }
}

impl Wire {
    pub(super) fn read(&mut self, mut input: &[u8]) {
        while let [byte, rest @ ..] = input {
            *self = match *self {
                Self::Http1 | Self::Opaque => return,
                Self::Http2(ref mut http2) => return http2.read(input),
                Self::Preface(matched) if PREFACE[matched] != *byte => match byte {
                    _ if matched > 0 || byte.is_ascii_alphabetic() => {
                        Self::Head { at_line_start: false }
                    }
                    _ => Self::Opaque,
                },
                Self::Preface(matched) if matched + 1 < PREFACE.len() => Self::Preface(matched + 1),
                Self::Preface(_) => Self::Http2(Box::default()),
                Self::Head { at_line_start: true } if *byte == b'\n' => Self::Http1,
                Self::Head { at_line_start } => Self::Head {
                    at_line_start: *byte == b'\n' || (at_line_start && *byte == b'\r'),
                },
            };
            input = rest;
        }
    }
}
