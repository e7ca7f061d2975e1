//! Follows the frames of a plain HTTP/2 connection, to know which of its streams are open.

use std::collections::BTreeMap;
use std::io::IoSlice;

use crate::http::FITS_A_WINDOW;
use crate::socket::farewell::Farewell;
use crate::socket::frames::{
    DATA, END_STREAM, Frame, GOAWAY, HEADERS, LOW_BITS, Parser, RST_STREAM, SETTINGS, WINDOW_UPDATE,
};

const INITIAL_WINDOW_SIZE: u64 = 4;
const DEFAULT_WINDOW: i64 = 65_535;

#[derive(Default)]
pub(super) struct Http2 {
    input: Parser,
    output: Parser,
    streams: Streams,
    farewell: Farewell,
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
    pub(super) fn screen(&mut self, input: &mut [u8]) {
        self.farewell.screen(input, &self.input, self.streams.last_opened);
    }

    pub(super) fn read(&mut self, input: &[u8]) {
        self.input.feed(input, |frame, field| self.streams.received(frame, field));
    }

    /// Follows the first `count` bytes of `bufs`, and returns whether they completed a frame of a
    /// response that is owed.
    pub(super) fn write(&mut self, bufs: &[IoSlice<'_>], count: usize) -> bool {
        let mut is_response = false;
        self.output.feed_written(bufs, count, |frame, field| {
            is_response |= frame.kind <= HEADERS && frame.stream <= self.streams.last_owed();
            self.farewell.sent(frame, field);
            self.streams.sent(frame, field);
        });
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
