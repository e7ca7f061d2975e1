//! Splits one direction of HTTP/2 into frames, wherever its reads or writes happen to end.

use std::io::IoSlice;

pub(crate) const DATA: u8 = 0;
pub(crate) const HEADERS: u8 = 1;
pub(crate) const RST_STREAM: u8 = 3;
pub(crate) const SETTINGS: u8 = 4;
pub(crate) const PING: u8 = 6;
pub(crate) const GOAWAY: u8 = 7;
pub(crate) const WINDOW_UPDATE: u8 = 8;
pub(crate) const END_STREAM: u8 = 1;
pub(crate) const ACK: u8 = 1;
/// Stream ids and window increments have 31 bits.
pub(crate) const LOW_BITS: u32 = u32::MAX >> 1;
const HEADER: u32 = 9;

#[derive(Clone, Copy, Default)]
pub(crate) struct Frame {
    pub(crate) length: u32,
    pub(crate) kind: u8,
    pub(crate) flags: u8,
    pub(crate) stream: u32,
}

impl Frame {
    /// Where a header has its kind.
    pub(crate) const KIND_AT: usize = 3;

    #[inline]
    fn new([a, b, c, kind, flags, stream @ ..]: [u8; HEADER as usize]) -> Self {
        let (length, stream) = (u32::from_be_bytes([0, a, b, c]), u32::from_be_bytes(stream));
        Self { length, kind, flags, stream: stream & LOW_BITS }
    }

    #[inline]
    fn has_fields(self) -> bool {
        matches!(self.kind, SETTINGS | PING | GOAWAY | WINDOW_UPDATE)
    }
}

#[derive(Clone, Default)]
pub(crate) struct Parser {
    /// The last bytes, which hold the header or the field that is being read.
    recent: u128,
    /// The offset in the frame, its header included.
    offset: u32,
    frame: Frame,
}

impl Parser {
    /// For input that starts with the preface, which passes for data of no stream.
    pub(crate) fn before_preface() -> Self {
        let frame = Frame { length: super::HTTP2_PREFACE.len() as u32, ..Frame::default() };
        Self { recent: 0, offset: HEADER, frame }
    }

    /// Calls `on` for each field that matters, and then with `None` at the end of each frame.
    #[inline]
    pub(crate) fn feed(&mut self, mut bytes: &[u8], mut on: impl FnMut(Frame, Option<u64>)) {
        while !bytes.is_empty() {
            if let (0, Some((header, rest))) = (self.offset, bytes.split_first_chunk()) {
                (self.frame, self.offset, bytes) = (Frame::new(*header), HEADER, rest);
            } else if self.offset < HEADER || self.frame.has_fields() {
                self.take(bytes[0]).inspect(|&field| on(self.frame, Some(field)));
                bytes = &bytes[1..];
            }
            if self.offset >= HEADER && !self.frame.has_fields() {
                let count = bytes.len().min((HEADER + self.frame.length - self.offset) as usize);
                (self.offset, bytes) = (self.offset + count as u32, &bytes[count..]);
            }
            if self.offset == HEADER + self.frame.length {
                on(self.frame, None);
                self.offset = 0;
            }
        }
    }

    /// The frame that begins here, if `bytes` has all of its header.
    pub(crate) fn frame_at_start_of(&self, bytes: &[u8]) -> Option<Frame> {
        bytes.first_chunk().filter(|_| self.offset == 0).copied().map(Frame::new)
    }

    /// The bytes to the end of the header or the payload that is being read. It is never zero.
    pub(crate) fn left_of_part(&self) -> usize {
        let end = if self.offset < HEADER { HEADER } else { HEADER + self.frame.length };
        (end - self.offset) as usize
    }

    /// Feeds the first `count` bytes of `bufs`.
    #[inline]
    pub(crate) fn feed_written(
        &mut self,
        bufs: &[IoSlice<'_>],
        mut count: usize,
        mut on: impl FnMut(Frame, Option<u64>),
    ) {
        for buf in bufs {
            let written = &buf[..buf.len().min(count)];
            count -= written.len();
            self.feed(written, &mut on);
        }
    }

    /// Takes a byte of a header or of a frame with fields, and returns the field that it completes.
    fn take(&mut self, byte: u8) -> Option<u64> {
        self.recent = self.recent << 8 | u128::from(byte);
        self.offset += 1;
        match (self.frame.kind, self.offset.checked_sub(HEADER)?) {
            (_, 0) => self.frame = Frame::new(*self.recent.to_be_bytes().last_chunk()?),
            (SETTINGS, done) if done % 6 == 0 => {
                return Some(self.recent as u64 & (u64::MAX >> 16));
            }
            (WINDOW_UPDATE | GOAWAY, 4) => return Some((self.recent as u32).into()),
            (PING, 8) => return Some(self.recent as u64),
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_and_fields_are_found_wherever_the_bytes_are_split() {
        let frames =
            [(DATA, 0), (SETTINGS, 12), (HEADERS, 30), (GOAWAY, 9), (PING, 8), (SETTINGS, 0)];
        let bytes = frames.map(|(kind, length)| {
            [&[0, 0, length, kind, 0, 0x80, 0, 0, length][..], &vec![1; length.into()]].concat()
        });
        let bytes = [super::super::HTTP2_PREFACE, &bytes.concat()].concat();
        let (setting, last) = (Some(0x0101_0101_0101), Some(0x0101_0101));
        let fields = [(12, setting), (12, setting), (12, None), (30, None), (9, last), (9, None)];
        let ping = [(8, Some(0x0101_0101_0101_0101)), (8, None)];
        let expected = [&[(0, None); 2][..], &fields, &ping, &[(0, None)]].concat();
        for size in 1..=bytes.len() {
            let (mut parser, mut found) = (Parser::before_preface(), Vec::new());
            for part in bytes.chunks(size) {
                parser.feed(part, |frame, field| found.push((frame.stream, field)));
            }
            assert_eq!(found, expected, "in parts of {size}");
        }
    }
}
