//! An HTTP/1 client by hand, whose two directions go on independently.

use std::io;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::outcome::{Answer, Outcome, Record};
use crate::script::{Ask, Ending, Reading, filler, rest};
use crate::servers::Io;

const UPGRADE: &str = "GET /ws HTTP/1.1\r\nHost: test\r\nConnection: Upgrade\r\n\
    Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
    Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";

type Reader = BufReader<ReadHalf<Io>>;
type Writer = WriteHalf<Io>;

pub struct Client<'a> {
    asks: &'a [Ask],
    is_pipelined: bool,
    ending: Ending,
    record: &'a Record,
    progress: watch::Sender<Progress>,
}

/// How far the reading side has come.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// How many requests have had a head, which may be that of a 100.
    heard: usize,
    answered: usize,
    /// No more requests may be sent.
    is_over: bool,
    /// The request whose response said `Connection: close`.
    closed_by: Option<usize>,
}

impl<'a> Client<'a> {
    pub fn new(asks: &'a [Ask], is_pipelined: bool, ending: Ending, record: &'a Record) -> Self {
        Self { asks, is_pipelined, ending, record, progress: watch::Sender::default() }
    }

    pub async fn play(&self, io: Io, began_at: Instant) -> Writer {
        let (reader, mut writer) = tokio::io::split(io);
        // A response can still be read after a write has failed.
        let _ = tokio::join!(self.send_all(&mut writer, began_at), self.read_all(reader));
        writer
    }

    fn ending_of(&self, nth: usize) -> Ending {
        if nth + 1 == self.asks.len() { self.ending } else { Ending::KeepAlive }
    }

    async fn wait_for(&self, is_there: impl Fn(&Progress) -> bool) {
        let _ = self.progress.subscribe().wait_for(|now| now.is_over || is_there(now)).await;
    }
}

/// Sending.
impl Client<'_> {
    async fn send_all(&self, io: &mut Writer, connected_at: Instant) -> io::Result<()> {
        for (nth, ask) in self.asks.iter().enumerate() {
            self.wait_for(|now| self.is_pipelined || now.answered == nth).await;
            rest(ask.idle).await;
            let began_at = if nth == 0 { connected_at } else { Instant::now() };
            if self.progress.borrow().is_over {
                self.record.end_head(nth, began_at);
                return Ok(());
            }
            self.send(io, nth, began_at).await?;
        }
        if let Ending::HalfClose(ms) = self.ending {
            rest(ms).await;
            io.shutdown().await?;
        }
        Ok(())
    }

    async fn send(&self, io: &mut Writer, nth: usize, began_at: Instant) -> io::Result<()> {
        let (ask, ending) = (&self.asks[nth], self.ending_of(nth));
        let is_websocket = ending == Ending::WebSocket;
        let head = if is_websocket { UPGRADE.to_owned() } else { head(ask, nth, ending) };
        let body = if is_websocket { message(ask) } else { body(ask) };
        let awaits_server = is_websocket || ask.upload.expects_continue;
        let first = if awaits_server { 0 } else { ask.upload.first.min(body.len()) };
        let first = if ask.upload.pause == 0 && !awaits_server { body.len() } else { first };
        let bytes = [head.as_bytes(), &body].concat();

        // What has no pause in it goes in one write, unless that might have to wait for room.
        let early = if ask.head_pause == 0 { 0 } else { head.len() / 2 };
        let with_head = head.len() + if ask.upload.delay == 0 { first.min(16 * 1024) } else { 0 };
        let sent = async {
            write(io, &bytes[..early]).await?;
            rest(ask.head_pause).await;
            write(io, &bytes[early..with_head]).await
        };
        let sent = sent.await;
        self.record.end_head(nth, began_at);
        sent?;
        rest(ask.upload.delay).await;
        write(io, &bytes[with_head..head.len() + first]).await?;
        if awaits_server {
            self.wait_for(|now| now.heard > nth).await;
        }
        rest(ask.upload.pause).await;
        // curl and Node give up on an upload at a close that they did not ask for.
        let is_wanted =
            matches!(ask.reading, Reading::Afterwards(_)) && ending == Ending::KeepAlive;
        if is_wanted && self.progress.borrow().closed_by == Some(nth) {
            return io.shutdown().await;
        }
        write(io, &body[first..]).await?;
        if let Some(pause) = ask.stray_line_end {
            rest(pause).await;
            write(io, b"\r\n").await?;
        }
        Ok(())
    }
}

async fn write(io: &mut Writer, bytes: &[u8]) -> io::Result<()> {
    io.write_all(bytes).await?;
    io.flush().await
}

fn head(ask: &Ask, nth: usize, ending: Ending) -> String {
    let version = if ending == Ending::Http10 { "1.0" } else { "1.1" };
    let upload = ask.upload;
    let lines = [
        (true, format!("{} /{nth} HTTP/{version}\r\nHost: test", ask.method())),
        (ending == Ending::Close, "Connection: close".to_owned()),
        (ask.reply.is_events, "Accept: text/event-stream".to_owned()),
        (ask.padding > 0, format!("Cookie: {}", "c".repeat(ask.padding))),
        (upload.expects_continue, "Expect: 100-continue".to_owned()),
        (upload.is_chunked, "Transfer-Encoding: chunked".to_owned()),
        (!upload.is_chunked && upload.length > 0, format!("Content-Length: {}", upload.length)),
        (true, String::new()),
    ];
    lines.into_iter().filter(|(is_sent, _)| *is_sent).map(|(_, line)| line + "\r\n").collect()
}

fn body(ask: &Ask) -> Vec<u8> {
    let bytes = filler(ask.upload.length);
    if !ask.upload.is_chunked {
        return bytes;
    }
    let mut body = Vec::new();
    for chunk in bytes.chunks(bytes.len().div_ceil(2)) {
        body.extend_from_slice(
            &[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat(),
        );
    }
    let end = if ask.upload.has_trailers { "0\r\nx-sum: 1\r\n\r\n" } else { "0\r\n\r\n" };
    body.extend_from_slice(end.as_bytes());
    body
}

/// The header of a binary WebSocket frame, with no mask.
fn frame_header(length: usize) -> Vec<u8> {
    match u16::try_from(length) {
        Ok(short @ ..126) => vec![0x82, short as u8],
        Ok(length) => [&[0x82, 126][..], &length.to_be_bytes()].concat(),
        Err(_) => [&[0x82, 127][..], &(length as u64).to_be_bytes()].concat(),
    }
}

/// The upload as a WebSocket message, with a mask of zeros.
fn message(ask: &Ask) -> Vec<u8> {
    let mut header = frame_header(ask.upload.length);
    header[1] |= 0x80;
    [header, vec![0; 4], filler(ask.upload.length)].concat()
}

/// Reading.
impl Client<'_> {
    async fn read_all(&self, reader: ReadHalf<Io>) {
        let mut reader = BufReader::new(reader);
        for nth in 0..self.asks.len() {
            if self.progress.borrow().is_over {
                self.record.set(nth, Outcome::SentAway);
                continue;
            }
            match self.read(&mut reader, nth).await {
                Ok(answer) => self.record.set(nth, Outcome::Whole(answer)),
                Err(error) => {
                    self.record.set(nth, Outcome::Broken(error.to_string()));
                    break;
                }
            }
            self.progress.send_modify(|now| now.answered += 1);
        }
        self.progress.send_modify(|now| now.is_over = true);
    }

    async fn read(&self, io: &mut Reader, nth: usize) -> io::Result<Answer> {
        let (ask, mut answer) = (&self.asks[nth], Answer { status: 100, ..Answer::default() });
        let mut fields = Vec::new();
        while answer.status == 100 {
            answer.status = read_line(io).await?[9..12].parse().unwrap();
            fields = read_fields(io).await?;
            self.progress.send_modify(|now| now.heard = nth + 1);
        }
        let value = |name| fields.iter().find_map(|field| field.strip_prefix(name));
        if value("connection: ") == Some("close") {
            self.progress.send_modify(|now| (now.is_over, now.closed_by) = (true, Some(nth)));
        }
        rest(ask.read_pause).await;
        if answer.status == 101 {
            let length = frame_header(ask.upload.length).len() + ask.upload.length;
            read_more(io, length, &mut answer.body).await?;
        } else if ask.is_head {
            // Its head describes a body that is not sent.
        } else if let Some(length) = value("content-length: ") {
            read_more(io, length.parse().unwrap(), &mut answer.body).await?;
        } else if value("transfer-encoding: ").is_some() {
            while let length @ 1.. = usize::from_str_radix(&read_line(io).await?, 16).unwrap() {
                read_more(io, length, &mut answer.body).await?;
                read_line(io).await?;
            }
            fields.extend(read_fields(io).await?);
        } else {
            io.read_to_end(&mut answer.body).await?;
        }
        fields.into_iter().for_each(|field| answer.add_field(field));
        Ok(answer)
    }
}

async fn read_line(io: &mut Reader) -> io::Result<String> {
    let mut line = String::new();
    io.read_line(&mut line).await?;
    line.strip_suffix("\r\n").map(str::to_lowercase).ok_or(io::ErrorKind::UnexpectedEof.into())
}

async fn read_fields(io: &mut Reader) -> io::Result<Vec<String>> {
    let mut fields = Vec::new();
    loop {
        match read_line(io).await? {
            line if line.is_empty() => return Ok(fields),
            field => fields.push(field),
        }
    }
}

async fn read_more(io: &mut Reader, length: usize, body: &mut Vec<u8>) -> io::Result<()> {
    let mut more = vec![0; length];
    io.read_exact(&mut more).await?;
    body.append(&mut more);
    Ok(())
}
