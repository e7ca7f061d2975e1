//! What one client does on one connection, and what the app does with it. Times are in milliseconds.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

/// Our server's limit for a handshake and for a head.
pub const TIMEOUT: Duration = Duration::from_millis(400);
/// A pause that outlasts that limit.
const LONG: u64 = 650;
/// A pause that outlasts a linger too.
const LONGER: u64 = 3000;

#[derive(Debug)]
pub struct Script {
    pub seed: u64,
    pub protocol: Protocol,
    pub is_tls: bool,
    pub is_threaded: bool,
    /// Only our server has this setting.
    pub max_age: Option<u64>,
    /// Idle clients hold all of our server's connections when this one comes.
    pub is_full: bool,
    pub asks: Vec<Ask>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http1 {
        is_pipelined: bool,
        ending: Ending,
    },
    Http2 {
        /// The stock server is then tonic's.
        is_grpc: bool,
        window: u32,
        /// How long the client leaves its socket alone, soon after it has connected.
        freeze: u64,
    },
}

/// What is special about the last request on an HTTP/1 connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    KeepAlive,
    Close,
    Http10,
    /// The client sends its FIN this long after the request.
    HalfClose(u64),
    /// It opens a WebSocket, and has its upload echoed over that.
    WebSocket,
}

#[derive(Clone, Debug, Default)]
pub struct Ask {
    /// How long the client waits before it sends this.
    pub idle: u64,
    pub is_head: bool,
    /// The length of one more header.
    pub padding: usize,
    /// A pause in the middle of an HTTP/1 head.
    pub head_pause: u64,
    /// A line end follows the HTTP/1 request, after this long.
    pub stray_line_end: Option<u64>,
    pub deadline: Option<&'static str>,
    pub upload: Upload,
    pub reading: Reading,
    pub wait: Wait,
    pub reply: Reply,
    /// How long the client waits between the head of the response and its body.
    pub read_pause: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Upload {
    pub length: usize,
    pub is_chunked: bool,
    pub has_trailers: bool,
    pub expects_continue: bool,
    /// A pause between an HTTP/1 head and the first of the upload.
    pub delay: u64,
    /// The client pauses after this many bytes.
    pub first: usize,
    pub pause: u64,
}

/// What the app does with an upload.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Reading {
    #[default]
    First,
    Late(u64),
    /// The upload is the body of the response.
    Echo,
    /// A task begins to read it this long after the response.
    Afterwards(u64),
    OneFrame,
    Dropped,
    /// It is dropped only once the handler has waited.
    Kept,
}

/// What the handler waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Wait {
    #[default]
    Nothing,
    Time(u64),
    /// Every request of the script has to be running at once.
    Everyone,
    Deadline,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Reply {
    pub length: usize,
    /// It is a stream of two halves, with this pause between them.
    pub pause: Option<u64>,
    /// The client asks for an event stream, and gets one.
    pub is_events: bool,
}

fn pick<T: Copy>(dice: &mut Rng, choices: &[T]) -> T {
    choices[dice.usize(..choices.len())]
}

fn pause(dice: &mut Rng) -> u64 {
    pick(dice, &[0, 0, 0, 0, 40, 40, LONG])
}

impl Script {
    pub fn new(seed: u64) -> Self {
        let dice = &mut Rng::with_seed(seed);
        let max_age = (dice.u8(..6) == 0).then(|| pick(dice, &[200, 900]));
        let (protocol, asks) = if dice.u8(..3) == 0 { http2(dice) } else { http1(dice) };
        let (is_tls, is_threaded) = (dice.u8(..3) == 0, dice.bool());
        let mut script =
            Self { seed, protocol, is_tls, is_threaded, max_age, is_full: false, asks };
        // The wait for room would count against a handshake, and would decide a race.
        script.is_full = !is_tls && !script.has_race() && dice.u8(..4) == 0;
        script
    }

    pub fn is_grpc(&self) -> bool {
        matches!(self.protocol, Protocol::Http2 { is_grpc: true, .. })
    }

    /// Whether the outcome can depend on which of two things a server meets first. hyper gives up on
    /// a connection when it sees a FIN, and on an unwanted upload unless all of it has arrived.
    pub fn has_race(&self) -> bool {
        let is_unwanted = |ask: &Ask| {
            let is_unread =
                matches!(ask.reading, Reading::OneFrame | Reading::Dropped | Reading::Kept);
            ask.upload.length > 0 && is_unread
        };
        self.asks.iter().any(is_unwanted)
            || match self.protocol {
                Protocol::Http1 { ending, .. } => matches!(ending, Ending::HalfClose(_)),
                // A client has only the time of a head to acknowledge its GOAWAY.
                Protocol::Http2 { .. } => self.max_age.is_some(),
            }
    }
}

fn http1(dice: &mut Rng) -> (Protocol, Vec<Ask>) {
    let half_close = Ending::HalfClose(pick(dice, &[0, 100, LONG]));
    let special = [Ending::Close, Ending::Http10, half_close, half_close, Ending::WebSocket];
    let ending = if dice.bool() { Ending::KeepAlive } else { pick(dice, &special) };
    let mut asks: Vec<Ask> = (0..dice.u8(1..6)).map(|_| Ask::new(dice, 3 << 20)).collect();
    // A new connection that stays silent is closed by design.
    asks[0].idle = asks[0].idle.min(40);
    let last = asks.last_mut().unwrap();
    match ending {
        // Only a later request shows whether the connection was left fit for use.
        Ending::KeepAlive => asks.push(Ask { idle: LONG, ..Ask::default() }),
        Ending::HalfClose(_) => {}
        // Input that the server never reads makes its close a reset.
        Ending::Close => last.stray_line_end = None,
        Ending::Http10 => {
            last.stray_line_end = None;
            last.upload.is_chunked = false;
            last.upload.expects_continue = false;
        }
        Ending::WebSocket => {
            let upload = Upload { length: dice.usize(1..100_000), ..last.upload };
            *last = Ask { idle: last.idle, read_pause: last.read_pause, upload, ..Ask::default() };
        }
    }
    (Protocol::Http1 { is_pipelined: dice.u8(..3) == 0, ending }, asks)
}

fn http2(dice: &mut Rng) -> (Protocol, Vec<Ask>) {
    let is_grpc = dice.bool();
    let window = pick(dice, &[1000, 65_535, 65_535, 1 << 23]);
    let mut asks: Vec<Ask> = match dice.u8(..12) {
        // tonic has no limit on streams, and axum's is 200.
        0 => {
            let count = if is_grpc { dice.usize(201..400) } else { dice.usize(101..=200) };
            vec![Ask { wait: Wait::Everyone, ..Ask::default() }; count]
        }
        1 => (0..dice.usize(20..150)).map(|_| Ask::new(dice, 2000)).collect(),
        _ => (0..dice.u8(1..8))
            .map(|_| Ask::new(dice, (30 * window as usize).min(3 << 20)))
            .collect(),
    };
    let freeze = pick(dice, &[0, 0, 0, LONG, LONGER]);
    for ask in &mut asks {
        ask.padding = ask.padding.min(12_000);
        ask.is_head &= !is_grpc;
        if freeze > 0 {
            ask.idle = 0;
        }
        if is_grpc && ask.wait != Wait::Everyone {
            ask.deadline =
                pick(dice, &[None, None, None, Some("1H"), Some("nonsense"), Some("50m")]);
        }
        if ask.deadline == Some("50m") {
            *ask = Ask { deadline: ask.deadline, wait: Wait::Deadline, ..Ask::default() };
        }
    }
    (Protocol::Http2 { is_grpc, window, freeze }, asks)
}

impl Ask {
    fn new(dice: &mut Rng, largest: usize) -> Self {
        let length = |dice: &mut Rng| {
            let most = pick(dice, &[10, 10, 10, 1000, 1000, 20_000, 20_000, 200_000, largest]);
            dice.usize(2..=most.min(largest))
        };
        let mut ask = Self {
            idle: pick(dice, &[0, 0, 40, LONG, LONG]),
            padding: pick(dice, &[0, 0, 0, 0, 0, 9000, 60_000]).min(largest),
            head_pause: pick(dice, &[0, 0, 0, 60]),
            stray_line_end: (dice.u8(..5) == 0).then(|| pick(dice, &[0, 100, 100])),
            wait: if dice.bool() { Wait::Nothing } else { Wait::Time(pause(dice)) },
            reply: Reply {
                length: if dice.u8(..8) == 0 { 0 } else { length(dice) },
                pause: (dice.u8(..3) == 0).then(|| pause(dice)),
                is_events: dice.u8(..6) == 0,
            },
            read_pause: pause(dice),
            ..Self::default()
        };
        if dice.u8(..3) == 0 {
            ask.is_head = dice.u8(..6) == 0;
            return ask;
        }
        let length = length(dice);
        ask.upload = Upload {
            length,
            is_chunked: dice.u8(..3) == 0,
            has_trailers: dice.u8(..4) == 0,
            expects_continue: dice.u8(..5) == 0,
            delay: pick(dice, &[0, 40]),
            first: pick(dice, &[0, length / 2, length / 2, length]),
            pause: pick(dice, &[0, 0, 40, LONG, LONG]),
        };
        ask.reading = match dice.u8(..12) {
            0..3 => Reading::First,
            3 => Reading::Late(pick(dice, &[40, LONG])),
            4 | 5 => Reading::Echo,
            6..9 => Reading::Afterwards(pause(dice)),
            9 => pick(dice, &[Reading::OneFrame, Reading::Kept]),
            _ => Reading::Dropped,
        };
        ask
    }

    pub fn method(&self) -> &'static str {
        match self.upload.length {
            0 if self.is_head => "HEAD",
            0 => "GET",
            _ => "POST",
        }
    }
}

/// Bytes in which a part that is missing, repeated or out of order shows.
pub fn filler(length: usize) -> Vec<u8> {
    let line = b"data: abcdefghijklmnopqrstuvwxyz0123456789ABCDEFGHIJKLMNOPQ\n\n";
    let mut bytes = line.repeat(length.div_ceil(line.len()));
    bytes.truncate(length);
    bytes
}

/// A pause of zero does not even yield, so that what follows it can share a packet or a poll.
pub async fn rest(ms: u64) {
    if ms > 0 {
        tokio::time::sleep(Duration::from_millis(ms)).await;
    }
}

impl fmt::Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { protocol, is_tls, is_threaded, max_age, is_full, asks, .. } = self;
        write!(f, "{protocol:?}, TLS {is_tls}, threaded {is_threaded}, age {max_age:?}")?;
        write!(f, ", full {is_full}")?;
        if asks.len() > 8 {
            return write!(f, ", {} requests such as {:?}", asks.len(), asks[0]);
        }
        asks.iter().enumerate().try_for_each(|(nth, ask)| write!(f, "\n  {nth}: {ask:?}"))
    }
}
