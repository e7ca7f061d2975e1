//! Follows the frames of a WebSocket, so that the server can close it between two messages, and
//! knows whether its client may be waiting for something.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::AsyncWrite;

use super::io::Accepted;
use crate::socket::SENDS_AWAY;

/// A Close frame with the code 1001.
const GOING_AWAY: &[u8] = b"\x88\x02\x03\xe9";
const CLOSE: u8 = 8;
const LAST_FRAGMENT: u8 = 0x80;
const MASKED: u8 = 0x80;

#[derive(Default)]
pub(super) struct WebSocket {
    input: Frames,
    output: Frames,
    closing: Closing,
    /// The handler's last write found no room. Some TLS libraries need that same write next.
    is_blocked: bool,
    /// The client's last message has not been followed by one of ours.
    is_unanswered: bool,
    has_spoken: bool,
    has_spoken_in_stop: bool,
    /// The message that is going out is the first since the client's last.
    is_answering: bool,
    /// The offset on the wire at which the last such message ends.
    pub(super) answered_through: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Closing {
    #[default]
    No,
    /// Our Close goes out at the next end of a message. This many of its bytes have gone.
    Due(usize),
    Sent,
}

impl WebSocket {
    pub(super) fn note_input(&mut self, mut bytes: &[u8], is_stopping: bool) {
        while !bytes.is_empty() {
            bytes = &bytes[self.input.follow(bytes)..];
            if self.input.is_data() {
                self.is_unanswered = true;
                self.has_spoken = true;
                self.has_spoken_in_stop |= is_stopping;
            }
        }
    }

    pub(super) fn has_client_closed(&self) -> bool {
        self.input.has_closed
    }

    /// Whether the client can have been waiting for nothing. One that has spoken has to have been
    /// closed properly too, or the answer may have had more to it.
    pub(super) fn has_lost_nothing(&self) -> bool {
        let is_closed = self.closing == Closing::Sent || self.output.has_closed;
        !self.has_spoken || (is_closed && !self.is_unanswered && !self.has_spoken_in_stop)
    }

    /// Whether the handler's own Close has told the client to go elsewhere.
    pub(super) fn has_sent_away(&self) -> bool {
        SENDS_AWAY.contains(&self.output.close_code)
    }

    /// Whether the handler has sent a Close of any other kind.
    pub(super) fn has_finished(&self) -> bool {
        self.output.has_closed && !self.has_sent_away()
    }

    pub(super) fn go_away(&mut self) {
        if self.closing == Closing::No && !self.output.has_closed {
            self.closing = Closing::Due(0);
        }
    }

    /// Writes our Close, if it is due and no message is half-way out.
    pub(super) fn poll_close(
        &mut self,
        io: &mut Accepted,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while let Closing::Due(written) = self.closing
            && self.output.is_between_messages()
            && !self.is_blocked
        {
            if written < GOING_AWAY.len() {
                match ready!(Pin::new(&mut *io).poll_write(cx, &GOING_AWAY[written..]))? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    count => self.closing = Closing::Due(written + count),
                }
            } else {
                ready!(Pin::new(&mut *io).poll_flush(cx))?;
                self.closing = Closing::Sent;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Writes the handler's output.
    pub(super) fn poll_write(
        &mut self,
        io: &mut Accepted,
        cx: &mut Context<'_>,
        mut bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_close(io, cx))?;
        match self.closing {
            Closing::Sent => return Poll::Ready(self.swallow(bytes)),
            Closing::Due(_) => bytes = &bytes[..self.output.clone().follow_frame(bytes)],
            Closing::No => {}
        }
        let written = Pin::new(&mut *io).poll_write(cx, bytes);
        self.is_blocked = written.is_pending();
        let count = ready!(written)?;
        let mut rest = &bytes[..count];
        while !rest.is_empty() {
            rest = &rest[self.output.follow(rest)..];
            if self.output.is_data() {
                self.is_answering |= std::mem::take(&mut self.is_unanswered);
            }
            if self.is_answering && self.output.is_between_messages() {
                self.is_answering = false;
                self.answered_through = io.wire.written();
            }
        }
        // The handler may write nothing more. If this has to wait, its flush goes on with it.
        let _ = self.poll_close(io, cx);
        Poll::Ready(Ok(count))
    }

    /// After our Close, the handler has to learn that a message was not sent. Its answer to the
    /// client's Close, and its pings, are dropped in silence.
    fn swallow(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut frames = self.output.clone();
        let count = frames.follow_frame(bytes);
        if count > 0 && frames.is_data() {
            let why = "the server has closed the WebSocket, because it is going away";
            return Err(io::Error::new(io::ErrorKind::BrokenPipe, why));
        }
        self.output = frames;
        Ok(count)
    }
}

/// One direction of a WebSocket, wherever its reads or writes happen to end.
#[derive(Clone, Default)]
struct Frames {
    part: Part,
    /// The first byte of the latest frame, which has its opcode.
    first: u8,
    mask_length: u64,
    is_in_message: bool,
    has_closed: bool,
    /// The first two bytes of the Close's payload, and how many of them have passed.
    close_code: u16,
    code_length: u8,
}

/// What the next byte is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Part {
    #[default]
    Opcode,
    Length,
    LongLength {
        bytes_left: u8,
        length: u64,
    },
    /// This many bytes of the mask and the payload are left.
    Rest(u64),
}

impl Frames {
    /// Whether the latest frame is a part of a message, and not a Close, a ping or a pong.
    fn is_data(&self) -> bool {
        self.first & 0x0f < CLOSE
    }

    fn is_between_messages(&self) -> bool {
        self.part == Part::Opcode && !self.is_in_message
    }

    /// Follows `bytes` to the end of a frame at most, and returns how many that were.
    fn follow_frame(&mut self, bytes: &[u8]) -> usize {
        let mut count = 0;
        while count < bytes.len() && (count == 0 || self.part != Part::Opcode) {
            count += self.follow(&bytes[count..]);
        }
        count
    }

    /// Follows at least one of `bytes`, all in one frame, and returns how many.
    fn follow(&mut self, bytes: &[u8]) -> usize {
        let (byte, mut count) = (bytes[0], 1);
        let next = match self.part {
            Part::Opcode => {
                self.first = byte;
                self.has_closed |= byte & 0x0f == CLOSE;
                if self.is_data() {
                    self.is_in_message = byte & LAST_FRAGMENT == 0;
                }
                Part::Length
            }
            Part::Length => {
                self.mask_length = if byte & MASKED == 0 { 0 } else { 4 };
                match byte & !MASKED {
                    126 => Part::LongLength { bytes_left: 2, length: 0 },
                    127 => Part::LongLength { bytes_left: 8, length: 0 },
                    length => Part::Rest(self.mask_length + u64::from(length)),
                }
            }
            Part::LongLength { bytes_left, length } => {
                let length = length << 8 | u64::from(byte);
                match bytes_left - 1 {
                    0 => Part::Rest(length.saturating_add(self.mask_length)),
                    bytes_left => Part::LongLength { bytes_left, length },
                }
            }
            Part::Rest(left) if self.has_closed && self.code_length < 2 => {
                self.close_code = self.close_code << 8 | u16::from(byte);
                self.code_length += 1;
                Part::Rest(left - 1)
            }
            Part::Rest(left) => {
                count = bytes.len().min(usize::try_from(left).unwrap_or(usize::MAX));
                Part::Rest(left - count as u64)
            }
        };
        self.part = if next == Part::Rest(0) { Part::Opcode } else { next };
        count
    }
}
