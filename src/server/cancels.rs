//! Follows the frames of an HTTP/2 connection, to know what its client has cancelled.
//!
//! hyper does not show that. The output of a cancelled stream stays in its buffers and the kernel's,
//! and would look owed to a client that has no reason to read on.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::io::Wire;
use crate::socket::HTTP2_PREFACE;

const HEADER: usize = 9;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const END_STREAM: u8 = 1;
/// A stream can still be cancelled until this many others have ended after it.
const REMEMBERED: usize = 8;
/// A client can go on opening streams that the server ignores, so the list needs an end.
const MAX_OPEN: usize = 1 << 16;

/// The IO that hyper gets for HTTP/2. It tells the wire where the cancelled output begins.
pub(super) struct Followed<IO> {
    io: IO,
    wire: Arc<Wire>,
    input: Splitter,
    output: Splitter,
    streams: Streams,
}

impl<IO> Followed<IO> {
    pub(super) fn new(io: IO, wire: &Arc<Wire>) -> Self {
        let input = Splitter { skip: HTTP2_PREFACE.len(), ..Splitter::default() };
        Self {
            io,
            wire: wire.clone(),
            input,
            output: Splitter::default(),
            streams: Streams::default(),
        }
    }

    #[inline]
    fn tell(&self) {
        if self.streams.has_cancelled {
            self.wire.set_cancelled_from(self.streams.wanted());
        }
    }
}

impl<IO: AsyncRead + Unpin> AsyncRead for Followed<IO> {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (this, before) = (self.get_mut(), buf.filled().len());
        ready!(Pin::new(&mut this.io).poll_read(cx, buf))?;
        this.input.feed(&buf.filled()[before..], |frame| this.streams.received(frame));
        this.tell();
        Poll::Ready(Ok(()))
    }
}

impl<IO: AsyncWrite + Unpin> AsyncWrite for Followed<IO> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let count = ready!(Pin::new(&mut this.io).poll_write_vectored(cx, bufs))?;
        let mut left = count;
        for buf in bufs {
            let written = &buf[..buf.len().min(left)];
            left -= written.len();
            this.output.feed(written, |frame| this.streams.sent(frame));
        }
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    /// Only now is the end of a stream sure to be past TLS, and on the wire.
    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(Pin::new(&mut this.io).poll_flush(cx))?;
        if this.streams.flushed < this.streams.ends {
            this.streams.flush(this.wire.written());
            this.tell();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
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
    has_cancelled: bool,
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
        self.has_cancelled = true;
        self.close(stream);
        for end in self.ended.iter_mut().filter(|end| end.0 == stream) {
            end.1 = 0;
        }
    }

    #[inline]
    fn sent(&mut self, Frame { kind, flags, stream }: Frame) {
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

#[derive(Clone, Copy)]
struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
}

/// Finds the headers of one direction's frames, wherever its reads or writes happen to end.
#[derive(Default)]
struct Splitter {
    /// What is left of a payload.
    skip: usize,
    /// A header that came in parts, and how much of it has.
    parts: [u8; HEADER],
    filled: usize,
}

impl Splitter {
    #[inline]
    fn feed(&mut self, mut bytes: &[u8], mut on: impl FnMut(Frame)) {
        while self.skip < bytes.len() {
            bytes = &bytes[self.skip..];
            let header = match bytes.split_first_chunk() {
                Some((header, rest)) if self.filled == 0 => {
                    bytes = rest;
                    header
                }
                _ if self.gather(&mut bytes) => &self.parts,
                _ => return,
            };
            let [a, b, c, kind, flags, stream @ ..] = *header;
            self.skip = u32::from_be_bytes([0, a, b, c]) as usize;
            on(Frame { kind, flags, stream: u32::from_be_bytes(stream) & (u32::MAX >> 1) });
        }
        self.skip -= bytes.len();
    }

    /// Takes a part of a header, and returns whether that is now whole.
    #[cold]
    fn gather(&mut self, bytes: &mut &[u8]) -> bool {
        let (part, rest) = bytes.split_at(bytes.len().min(HEADER - self.filled));
        self.parts[self.filled..][..part.len()].copy_from_slice(part);
        (*bytes, self.skip, self.filled) = (rest, 0, (self.filled + part.len()) % HEADER);
        self.filled == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DATA: u8 = 0;

    fn frame(kind: u8, flags: u8, stream: u32) -> Frame {
        Frame { kind, flags, stream }
    }

    #[test]
    fn headers_are_found_wherever_the_bytes_are_split() {
        let frames = [0_u8, 4, 30, 0, 9].map(|length| {
            [&[0, 0, length, DATA, 0, 0x80, 0, 0, length][..], &vec![7; length.into()]].concat()
        });
        for size in 1..100 {
            let (mut splitter, mut found) = (Splitter::default(), Vec::new());
            for part in frames.concat().chunks(size) {
                splitter.feed(part, |frame| found.push(frame.stream));
            }
            assert_eq!(found, [0, 4, 30, 0, 9], "in parts of {size}");
        }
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
