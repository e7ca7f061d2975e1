//! Finds where messages end in a stream, wherever its chunks happen to.

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::grpc::{Grpc, WEB_TRAILERS_FLAG, starts_with};

#[derive(Debug)]
pub(super) enum Framing {
    /// Each chunk is taken to be a message.
    Chunks,
    /// The stream is compressed, so nothing but its compressor can end it.
    Encoded,
    Lines {
        is_in_line: bool,
    },
    Events(Events),
    Prefixed(Prefixed),
}

/// Server-sent events, which end with a blank line. Lines end with LF, CR or CR LF.
#[derive(Debug, Default)]
pub(super) struct Events {
    is_in_line: bool,
    /// A field has come since the last blank line. A comment is no field, and needs no blank line.
    is_in_event: bool,
    after_cr: bool,
}

/// Messages that start with a flag byte and a four-byte length.
#[derive(Debug, Default)]
pub(super) struct Prefixed {
    prefix_seen: u8,
    remaining: u32,
    trailers: bool,
    trailers_done: bool,
}

impl Framing {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        let content_type = headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
        let is = |prefix| starts_with(content_type, prefix);
        match Grpc::of(headers) {
            _ if headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") => {
                Self::Encoded
            }
            Some(Grpc::Native | Grpc::Web) => Self::Prefixed(Prefixed::default()),
            None if is("text/event-stream") => Self::Events(Events::default()),
            None if is("application/x-ndjson") || is("application/jsonl") => {
                Self::Lines { is_in_line: false }
            }
            _ => Self::Chunks,
        }
    }

    pub(super) fn is_at_boundary(&self) -> bool {
        match self {
            Self::Chunks | Self::Encoded => true,
            Self::Lines { is_in_line } => !is_in_line,
            Self::Events(events) => !events.is_in_line && !events.is_in_event,
            Self::Prefixed(prefixed) => prefixed.prefix_seen == 0,
        }
    }

    pub(super) fn has_seen_trailers(&self) -> bool {
        matches!(self, Self::Prefixed(prefixed) if prefixed.trailers_done)
    }

    /// Reads the next chunk, and gives the offset of the last boundary in it, its start included.
    pub(super) fn last_boundary_in(&mut self, chunk: &[u8]) -> Option<usize> {
        let mut boundary = self.is_at_boundary().then_some(0);
        let mut offset = 0;
        while let rest @ [byte, ..] = &chunk[offset..] {
            offset += match self {
                Self::Chunks | Self::Encoded => rest.len(),
                Self::Lines { is_in_line } => {
                    *is_in_line = !matches!(byte, b'\n' | b'\r');
                    1
                }
                Self::Events(events) => events.read(*byte),
                Self::Prefixed(prefixed) => prefixed.read(*byte, rest.len()),
            };
            if self.is_at_boundary() {
                boundary = Some(offset);
            }
        }
        boundary
    }
}

impl Events {
    /// Returns how many bytes it has read.
    fn read(&mut self, byte: u8) -> usize {
        match byte {
            b'\n' if self.after_cr => {}
            b'\n' | b'\r' => self.is_in_event &= std::mem::take(&mut self.is_in_line),
            _ if self.is_in_line => {}
            _ => (self.is_in_line, self.is_in_event) = (true, self.is_in_event || byte != b':'),
        }
        self.after_cr = byte == b'\r';
        1
    }
}

impl Prefixed {
    const PREFIX: u8 = 5;

    /// Returns how many of the `available` bytes, starting with `byte`, it has read.
    fn read(&mut self, byte: u8, available: usize) -> usize {
        let mut count = 1;
        match self.prefix_seen {
            0 => self.trailers = byte & WEB_TRAILERS_FLAG != 0,
            1..Self::PREFIX => self.remaining = self.remaining << 8 | u32::from(byte),
            _ => {
                count = available.min(self.remaining as usize);
                self.remaining -= count as u32;
            }
        }
        self.prefix_seen = (self.prefix_seen + 1).min(Self::PREFIX);
        if self.prefix_seen == Self::PREFIX && self.remaining == 0 {
            self.prefix_seen = 0;
            self.trailers_done |= self.trailers;
        }
        count
    }
}
