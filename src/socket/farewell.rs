//! Keeps a stream that misses the last GOAWAY from ending its whole HTTP/2 connection.
//!
//! hyper sends a GOAWAY and a ping, and ignores the streams that are opened after the ping's answer.
//! The client repeats those elsewhere. But hyper takes a window update for one of them as a protocol
//! error, and drops every call in flight. gRPC's C core sends such updates, so they are hidden.

use super::frames::{ACK, Frame, GOAWAY, HEADERS, PING, Parser, WINDOW_UPDATE};

/// A receiver has to ignore a kind of frame that it does not know.
const UNKNOWN: u8 = 0xff;

#[derive(Clone, Copy, Default)]
pub(crate) enum Farewell {
    #[default]
    NotBegun,
    Begun,
    /// The ping with this payload has yet to be answered.
    Pinged(u64),
    /// The streams after this one are ignored.
    Final(u32),
}

impl Farewell {
    #[inline]
    pub(crate) fn sent(&mut self, frame: Frame, field: Option<u64>) {
        let Some(field) = field else { return };
        match (*self, frame.kind) {
            (Self::NotBegun, GOAWAY) => *self = Self::Begun,
            (Self::Begun, PING) if frame.flags & ACK == 0 => *self = Self::Pinged(field),
            _ => {}
        }
    }

    /// Edits `input` before the server sees it. `parser` and `last_opened` are as of its start.
    #[inline]
    pub(crate) fn screen(&mut self, input: &mut [u8], parser: &Parser, last_opened: u32) {
        if let Self::Pinged(_) | Self::Final(_) = self {
            self.hide_late_updates(input, parser.clone(), last_opened);
        }
    }

    /// A header that is split between two reads cannot be edited, and passes as it is.
    #[cold]
    fn hide_late_updates(&mut self, mut input: &mut [u8], mut parser: Parser, mut opened: u32) {
        while !input.is_empty() {
            if let (Self::Final(last), Some(frame)) = (*self, parser.frame_at_start_of(input))
                && frame.kind == WINDOW_UPDATE
                && frame.stream > last
            {
                input[Frame::KIND_AT] = UNKNOWN;
            }
            let (part, rest) = input.split_at_mut(parser.left_of_part().min(input.len()));
            parser.feed(part, |frame, field| match (*self, frame.kind) {
                (_, HEADERS) => opened = opened.max(frame.stream),
                (Self::Pinged(ping), PING) if frame.flags & ACK != 0 && field == Some(ping) => {
                    *self = Self::Final(opened);
                }
                _ => {}
            });
            input = rest;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::socket::frames::DATA;

    fn frame(kind: u8, flags: u8, stream: u8, payload: &[u8]) -> Vec<u8> {
        [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
    }

    #[test]
    fn only_the_updates_of_streams_that_follow_the_answer_to_the_goaways_ping_are_hidden() {
        let ping = |flags, byte| frame(PING, flags, 0, &[byte; 8]);
        let update = |kind, stream| frame(kind, 0, stream, &[0, 0, 0, 1]);
        let call = |kind, stream| [frame(HEADERS, 0, stream, &[]), update(kind, stream)].concat();
        let output = [ping(0, 1), frame(GOAWAY, 0, 0, &[0; 8]), ping(ACK, 1), ping(0, 2)].concat();
        let early = [ping(ACK, 1), ping(0, 2), call(WINDOW_UPDATE, 3), ping(ACK, 2)].concat();
        let others = [0, 1, 3].map(|stream| update(WINDOW_UPDATE, stream)).concat();
        let lookalike = frame(DATA, 0, 1, &update(WINDOW_UPDATE, 5));
        let before = [early, others, lookalike].concat();
        for split in 0..=before.len() {
            let (mut farewell, mut parser, mut opened) =
                (Farewell::default(), Parser::default(), 1);
            Parser::default().feed(&output, |frame, field| farewell.sent(frame, field));
            let mut input = [before.clone(), call(WINDOW_UPDATE, 5)].concat();
            let (first, second) = input.split_at_mut(split);
            for read in [first, second] {
                farewell.screen(read, &parser, opened);
                parser.feed(read, |frame, _| opened = opened.max(frame.stream));
            }
            assert_eq!(input, [before.clone(), call(UNKNOWN, 5)].concat(), "split at {split}");
        }
    }
}
