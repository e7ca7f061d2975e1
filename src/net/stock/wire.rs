//! Works out from a connection's first bytes what it speaks.

use super::http2::Http2;
use crate::socket::side::HTTP2_PREFACE as PREFACE;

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
