//! Follows the frames of an HTTP/2 connection, to know what its client has cancelled.
//!
//! hyper does not show that. The output of a cancelled stream stays in its buffers and the kernel's,
//! and would look owed to a client that has no reason to read on.

use std::collections::VecDeque;
use std::io::IoSlice;

use super::io::Wire;
use crate::socket::farewell::Farewell;
use crate::socket::frames::{END_STREAM, Frame, HEADERS, Parser, RST_STREAM};

/// A stream can still be cancelled until this many others have ended after it.
const REMEMBERED: usize = 8;
/// A client can go on opening streams that the server ignores, so the list needs an end.
const MAX_OPEN: usize = 1 << 16;

/// It tells the wire where the cancelled output begins.
pub(super) struct Cancels {
    input: Parser,
    output: Parser,
    streams: Streams,
    farewell: Farewell,
}

impl Cancels {
    pub(super) fn new() -> Box<Self> {
        let (input, output) = (Parser::before_preface(), Parser::default());
        Box::new(Self { input, output, streams: Streams::default(), farewell: Farewell::NotBegun })
    }

    pub(super) fn read(&mut self, input: &mut [u8], wire: &Wire) {
        self.farewell.screen(input, &self.input, self.streams.last_opened);
        self.input.feed(input, |frame, _| self.streams.received(frame));
        self.tell(wire);
    }

    pub(super) fn write(&mut self, bufs: &[IoSlice<'_>], count: usize) {
        self.output.feed_written(bufs, count, |frame, field| {
            self.farewell.sent(frame, field);
            self.streams.sent(frame);
        });
    }

    /// Only now is the end of a stream sure to be past TLS, and on the wire.
    #[inline]
    pub(super) fn flush(&mut self, wire: &Wire) {
        if self.streams.flushed < self.streams.ends {
            self.streams.flush(wire.written());
            self.tell(wire);
        }
    }

    #[inline]
    fn tell(&self, wire: &Wire) {
        if self.streams.has_reset {
            wire.set_cancelled_from(self.streams.wanted());
        }
    }
}

#[derive(Default)]
struct Streams {
    /// Those whose responses have not ended, in order.
    open: VecDeque<u32>,
    last_opened: u32,
    /// The last to have ended, and the offsets on the wire by which they had. A cancelled one has none.
    ended: [(u32, u64); REMEMBERED],
    /// How many have ended, and how many of those have their offsets.
    ends: usize,
    flushed: usize,
    /// The greatest offset of those that have been forgotten.
    earlier: u64,
    has_reset: bool,
}

impl Streams {
    #[inline]
    fn received(&mut self, Frame { kind, stream, .. }: Frame) {
        if kind == HEADERS && stream > self.last_opened {
            self.last_opened = stream;
            // No frame ends this one, so from here on nothing counts as cancelled.
            if self.open.len() == MAX_OPEN {
                self.open = VecDeque::from([u32::MAX]);
                self.last_opened = u32::MAX;
            } else {
                self.open.push_back(stream);
            }
        } else if kind == RST_STREAM {
            self.cancel(stream);
        }
    }

    #[cold]
    fn cancel(&mut self, stream: u32) {
        self.has_reset = true;
        self.close(stream);
        for end in self.ended.iter_mut().filter(|end| end.0 == stream) {
            end.1 = 0;
        }
    }

    #[inline]
    fn sent(&mut self, Frame { kind, flags, stream, .. }: Frame) {
        self.has_reset |= kind == RST_STREAM;
        let is_end = (kind <= HEADERS && flags & END_STREAM != 0) || kind == RST_STREAM;
        if is_end && self.close(stream) {
            let place = &mut self.ended[self.ends % REMEMBERED];
            self.earlier = self.earlier.max(place.1);
            *place = (stream, 0);
            self.ends += 1;
        }
    }

    /// Returns whether it was open.
    #[inline]
    fn close(&mut self, stream: u32) -> bool {
        if self.open.front() == Some(&stream) {
            return self.open.pop_front().is_some();
        }
        self.open.binary_search(&stream).is_ok_and(|index| self.open.remove(index).is_some())
    }

    #[inline]
    fn flush(&mut self, offset: u64) {
        if self.ends - self.flushed > REMEMBERED {
            (self.earlier, self.flushed) = (offset, self.ends - REMEMBERED);
        }
        while self.flushed < self.ends {
            self.ended[self.flushed % REMEMBERED].1 = offset;
            self.flushed += 1;
        }
    }

    /// The offset at which the last response that was not cancelled ends, if all such have ended.
    fn wanted(&self) -> Option<u64> {
        let offsets = self.ended.iter().map(|end| end.1);
        (self.open.is_empty() && self.flushed == self.ends)
            .then(|| offsets.fold(self.earlier, u64::max))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::socket::frames::DATA;

    fn frame(kind: u8, flags: u8, stream: u32) -> Frame {
        Frame { length: 0, kind, flags, stream }
    }

    #[test]
    fn a_response_is_wanted_until_it_is_cancelled_however_many_end_after_it() {
        for (count, flushes_each) in (1..20).flat_map(|count| [(count, false), (count, true)]) {
            let mut streams = Streams::default();
            (1..=count).for_each(|stream| streams.received(frame(HEADERS, END_STREAM, stream)));
            // The last to be opened ends first, at offset 100.
            for stream in (1..=count).rev() {
                assert_eq!(streams.wanted(), None);
                streams.sent(frame(DATA, END_STREAM, stream));
                assert_eq!(streams.wanted(), None);
                if flushes_each || stream == 1 {
                    streams.flush(100);
                }
            }
            (1..count).for_each(|stream| streams.received(frame(RST_STREAM, 0, stream)));
            assert_eq!(streams.wanted(), Some(100));
            streams.received(frame(RST_STREAM, 0, count));
            assert_eq!(streams.wanted() == Some(0), count as usize <= REMEMBERED);
        }
    }

    #[test]
    fn streams_that_are_never_answered_take_bounded_memory() {
        let mut streams = Streams::default();
        let all = 1..=2 * MAX_OPEN as u32;
        all.clone().for_each(|stream| streams.received(frame(HEADERS, 0, stream)));
        assert!(streams.open.len() <= MAX_OPEN);
        all.for_each(|stream| streams.received(frame(RST_STREAM, 0, stream)));
        assert_eq!(streams.wanted(), None);
    }
}
