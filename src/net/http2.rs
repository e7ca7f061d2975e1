//! Follows the frames of a plain HTTP/2 connection, to know which of its streams are open.

use std::collections::BTreeMap;
use std::io::IoSlice;

use crate::http::FITS_A_WINDOW;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const INITIAL_WINDOW_SIZE: u64 = 4;
const DEFAULT_WINDOW: i64 = 65_535;
/// Stream ids and window increments have 31 bits.
const LOW_BITS: u32 = u32::MAX >> 1;

#[derive(Default)]
pub(super) struct Http2 {
    input: Parser,
    output: Parser,
    streams: Streams,
}

/// Windows are kept as their difference from the protocol's default.
#[derive(Default)]
struct Streams {
    open: BTreeMap<u32, Stream>,
    last_opened: u32,
    /// The server ignores streams past the id in its GOAWAY.
    goaway: Option<u32>,
    /// Later streams come from a client that has ignored its GOAWAY, and are owed nothing.
    last_owed: Option<u32>,
    window: i64,
    initial_window: i64,
}

#[derive(Default)]
struct Stream {
    response: Response,
    is_uploading: bool,
    sent: i64,
    granted: i64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Response {
    #[default]
    Awaited,
    Begun,
    /// The upload goes on. If nothing were reading it, the server would have reset the stream.
    Ended,
}

impl Http2 {
    pub(super) fn read(&mut self, input: &[u8]) {
        self.input.feed(input, |frame, field| self.streams.received(frame, field));
    }

    /// Follows the first `count` bytes of `bufs`, and returns whether they completed a frame of a
    /// response that is owed.
    pub(super) fn write(&mut self, bufs: &[IoSlice<'_>], mut count: usize) -> bool {
        let mut is_response = false;
        for buf in bufs {
            let written = &buf[..buf.len().min(count)];
            count -= written.len();
            self.output.feed(written, |frame, field| {
                is_response |= frame.kind <= HEADERS && frame.stream <= self.streams.last_owed();
                self.streams.sent(frame, field);
            });
        }
        is_response
    }

    pub(super) fn has_streams(&self) -> bool {
        self.streams.owed().next().is_some()
    }

    /// Whether a handler or a body may still be running. A short response that waits for its
    /// client's window is taken to be finished, as the layer takes it to be.
    pub(super) fn is_running(&self) -> bool {
        let streams = &self.streams;
        streams.owed().any(|stream| {
            let window = streams.window.min(streams.initial_window + stream.granted - stream.sent);
            stream.response != Response::Begun
                || stream.sent >= FITS_A_WINDOW.into()
                || DEFAULT_WINDOW + window > 0
        })
    }

    pub(super) fn last_opened(&self) -> u32 {
        self.streams.last_opened
    }

    /// How many streams after `id`, up to and including `last`, have had no answer.
    pub(super) fn unanswered(&self, id: u32, last: u32) -> usize {
        let streams = self.streams.open.range(id + 1..).take_while(|&(&id, _)| id <= last);
        streams.filter(|(_, stream)| stream.response == Response::Awaited).count()
    }

    pub(super) fn excuse_new_streams(&mut self) {
        self.streams.last_owed.get_or_insert(self.streams.last_opened);
    }

    pub(super) fn unanswered_excused(&self) -> usize {
        self.streams.last_owed.map_or(0, |id| self.unanswered(id, LOW_BITS))
    }

    pub(super) fn has_sent_goaway(&self) -> bool {
        self.streams.goaway.is_some()
    }
}

impl Streams {
    fn last_owed(&self) -> u32 {
        self.last_owed.unwrap_or(LOW_BITS)
    }

    fn owed(&self) -> impl Iterator<Item = &Stream> {
        self.open.range(..=self.last_owed()).map(|(_, stream)| stream)
    }

    fn received(&mut self, frame: Frame, field: Option<u64>) {
        match (frame.kind, field) {
            (HEADERS, None) if frame.stream > self.last_opened => {
                self.last_opened = frame.stream;
                if self.goaway.is_none_or(|last| frame.stream <= last) {
                    let is_uploading = frame.flags & END_STREAM == 0;
                    self.open.insert(frame.stream, Stream { is_uploading, ..Stream::default() });
                }
            }
            (DATA | HEADERS, None) if frame.flags & END_STREAM != 0 => {
                if let Some(stream) = self.open.get_mut(&frame.stream) {
                    stream.is_uploading = false;
                    if stream.response == Response::Ended {
                        self.open.remove(&frame.stream);
                    }
                }
            }
            (RST_STREAM, None) => drop(self.open.remove(&frame.stream)),
            (SETTINGS, Some(setting)) if setting >> 32 == INITIAL_WINDOW_SIZE => {
                self.initial_window = i64::from(setting as u32) - DEFAULT_WINDOW;
            }
            (WINDOW_UPDATE, Some(increment)) => {
                let window = match self.open.get_mut(&frame.stream) {
                    Some(stream) => &mut stream.granted,
                    None if frame.stream == 0 => &mut self.window,
                    None => return,
                };
                *window = window.saturating_add((increment as u32 & LOW_BITS).into());
            }
            _ => {}
        }
    }

    fn sent(&mut self, frame: Frame, field: Option<u64>) {
        let length = if frame.kind == DATA { i64::from(frame.length) } else { 0 };
        self.window -= length;
        match (frame.kind, field) {
            (DATA | HEADERS, None) => {
                let Some(stream) = self.open.get_mut(&frame.stream) else { return };
                // Trailers end a gRPC call, whether or not its client goes on sending.
                let are_trailers = frame.kind == HEADERS && stream.response == Response::Begun;
                if frame.flags & END_STREAM == 0 {
                    stream.response = Response::Begun;
                    stream.sent += length;
                } else if stream.is_uploading && !are_trailers {
                    stream.response = Response::Ended;
                } else {
                    self.open.remove(&frame.stream);
                }
            }
            (RST_STREAM, None) => drop(self.open.remove(&frame.stream)),
            (GOAWAY, Some(last)) => {
                let last = last as u32 & LOW_BITS;
                self.goaway = Some(last);
                self.open.retain(|&id, _| id <= last);
            }
            _ => {}
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Frame {
    length: u32,
    kind: u8,
    flags: u8,
    stream: u32,
}

/// Splits one direction into frames, wherever its reads or writes happen to end.
#[derive(Default)]
struct Parser {
    /// The last bytes, which hold the header or the field that is being read.
    recent: u128,
    /// The offset in the frame, its header included.
    offset: u32,
    frame: Frame,
}

impl Parser {
    const HEADER: u32 = 9;

    /// Calls `on` for each field that matters, and then with `None` at the end of each frame.
    fn feed(&mut self, mut bytes: &[u8], mut on: impl FnMut(Frame, Option<u64>)) {
        while let [byte, ..] = bytes {
            let payload = self.offset.checked_sub(Self::HEADER);
            let width = match (self.frame.kind, payload) {
                (_, None) => Self::HEADER,
                (SETTINGS, _) => 6,
                (WINDOW_UPDATE | GOAWAY, Some(..4)) => 4,
                _ => 0,
            };
            let count = match (width, payload) {
                (0, Some(done)) => bytes.len().min((self.frame.length - done) as usize),
                _ => 1,
            };
            bytes = &bytes[count..];
            self.offset += count as u32;
            self.recent = self.recent << 8 | u128::from(*byte);
            match payload {
                None if self.offset == Self::HEADER => self.frame = Frame::from_header(self.recent),
                None => continue,
                Some(done) if width > 0 && (done + 1) % width == 0 => {
                    on(self.frame, Some(self.recent as u64 & (u64::MAX >> (64 - 8 * width))));
                }
                Some(_) => {}
            }
            if self.offset == Self::HEADER + self.frame.length {
                on(self.frame, None);
                self.offset = 0;
            }
        }
    }
}

impl Frame {
    fn from_header(bits: u128) -> Self {
        Self {
            length: (bits >> 48) as u32 & 0xff_ffff,
            kind: (bits >> 40) as u8,
            flags: (bits >> 32) as u8,
            stream: bits as u32 & LOW_BITS,
        }
    }
}
