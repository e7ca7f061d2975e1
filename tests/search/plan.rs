//! What one stop consists of. Times are in milliseconds from the moment that the server listens.

use fastrand::Rng;

pub const SIGNAL_AT: u64 = 1200;
/// A grace with room for everything that a plan can ask for.
pub const AMPLE_GRACE: u64 = 26_000;
/// It goes with that grace, and gives a busy machine time to end streams after the last call.
pub const AMPLE_CHECKPOINT: u64 = 6000;

#[derive(Debug)]
pub struct Plan {
    pub seed: u64,
    pub kind: &'static str,
    pub threads: usize,
    pub middleware: &'static str,
    pub delay: u64,
    pub grace: u64,
    /// When each pause of the whole process begins, and how long it lasts.
    pub pauses: Vec<(u64, u64)>,
    /// Kept-alive clients, each of which sends its next request in the middle of a pause.
    pub pool: usize,
    /// When maintenance begins, and how long it lasts.
    pub maintenance: (u64, u64),
    /// Zero is no limit.
    pub max_age: u64,
    /// A limit that leaves room for about ten connections.
    pub descriptors: Option<u64>,
    /// Whether its clients also open streams and WebSockets that have no mark. The stop then takes
    /// nearly all of its grace, which would hide a slow one.
    pub has_unmarked: bool,
    pub clients: Vec<Client>,
}

#[derive(Clone, Debug)]
pub struct Client {
    pub role: Role,
    pub connects_at: u64,
    /// It holds back the last packet of its TCP handshake until it has something to send.
    pub holds_handshake: bool,
    /// Half of its round trip.
    pub distance: u64,
    /// When each request is sent, and what it asks for.
    pub requests: Vec<(u64, Ask)>,
    /// How long it stops in the middle of sending or reading.
    pub stall: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Http1,
    Uploader,
    /// It gives up on its upload at a response that says `Connection: close`, as curl does.
    PoliteUploader,
    /// Its upload is chunked, and ends with trailers.
    TrailingUploader,
    HalfHead,
    SlowReader,
    VanishingReader,
    Subscriber,
    StalledSubscriber,
    VanishedSubscriber,
    WebSocket,
    Http2 {
        window: u32,
    },
    StalledHttp2Subscriber,
    /// It cancels a large response, and reads nothing more.
    CancellingHttp2,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ask {
    Work(u64),
    /// Work on a route that was added after `Router::layer`.
    Uncovered(u64),
    /// Work that blocks a thread of the runtime.
    Block(u64),
    Echo(usize),
    Big,
    Download(u64),
    /// The same, for a client that says that it accepts an event stream.
    FiniteEvents(u64),
    Events,
    UnmarkedEvents,
    Feed,
    /// A WebSocket that its handler closes.
    Socket,
    SocketJob,
    MarkedSocket,
    /// A marked upgrade that is no WebSocket.
    MarkedTunnel,
    /// A WebSocket whose handler sends much, closes it and returns.
    Export,
    /// A WebSocket with no mark that only pushes, to a client that has stalled.
    Push,
    /// A WebSocket with no mark, whose client makes calls until this time.
    Chat(u64),
    /// The handler answers at once, and gives this much work to a plain `tokio::spawn`.
    Spawn(u64),
    /// The handler answers at once, and a plain task reads the upload and then stores it.
    Ingest(usize),
}

fn pick<T: Copy>(dice: &mut Rng, choices: &[T]) -> T {
    choices[dice.usize(..choices.len())]
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let dice = &mut Rng::with_seed(seed);
        let mut plan = Self {
            seed,
            kind: pick(
                dice,
                &[
                    "serve",
                    "serve",
                    "serve-tls",
                    "serve-tls",
                    "serve-grpc",
                    "axum",
                    "axum",
                    "hyper",
                    "tonic",
                ],
            ),
            threads: pick(dice, &[1, 1, 2, 4]),
            middleware: pick(dice, &["", "", "before:150", "after:5", "spawn"]),
            delay: pick(dice, &[0, 200, 600]),
            grace: pick(dice, &[3000, 5000, AMPLE_GRACE, AMPLE_GRACE]),
            pauses: Vec::new(),
            pool: 0,
            maintenance: (dice.u64(..SIGNAL_AT), pick(dice, &[0, 0, 0, 0, 100, 800, 60_000])),
            max_age: pick(dice, &[0, 0, 0, 0, 300, 1000]),
            descriptors: None,
            has_unmarked: dice.u8(..3) == 0,
            clients: Vec::new(),
        };
        let closes_at = SIGNAL_AT + plan.delay;
        match dice.u8(..4) {
            0 => {
                plan.pauses =
                    vec![(closes_at.saturating_sub(300) + dice.u64(..1200), dice.u64(50..1700))]
            }
            // A spent CPU quota, just as idle connections are being closed.
            1 => {
                let first = closes_at + dice.u64(350..500);
                plan.pauses = (0..8).map(|nth| (first + nth * 45, 42)).collect();
                plan.pool = if plan.is_grpc() { 0 } else { 64 };
            }
            _ => {}
        }
        let mut clients = dice.usize(1..12);
        if plan.pool == 0 && dice.u8(..5) == 0 {
            // The one call leaves 24 descriptors to the rest of the process, which uses a dozen.
            plan.descriptors = Some(if plan.is_stock() { 22 } else { 34 });
            clients += 14;
        }
        plan.clients = (0..clients).map(|_| plan.client(dice)).collect();
        plan
    }

    pub fn is_grpc(&self) -> bool {
        matches!(self.kind, "serve-grpc" | "tonic")
    }

    pub fn is_stock(&self) -> bool {
        matches!(self.kind, "axum" | "hyper" | "tonic")
    }

    /// Whether nothing sends a GOAWAY before the stop, or keeps a client from being accepted.
    fn is_calm(&self) -> bool {
        self.max_age == 0 && self.maintenance.1 == 0 && self.descriptors.is_none()
    }

    fn client(&self, dice: &mut Rng) -> Client {
        let http2 = Role::Http2 { window: pick(dice, &[3, 2000, 65_535, 1 << 22]) };
        let role = match dice.u8(..if self.is_grpc() { 7 } else { 33 }) {
            0..6 => http2,
            6 => Role::StalledHttp2Subscriber,
            7..13 => Role::Http1,
            13 | 14 | 22 | 23 => Role::Uploader,
            15 | 16 => Role::HalfHead,
            17 | 18 => Role::SlowReader,
            19 => pick(dice, &[Role::VanishingReader, Role::StalledSubscriber]),
            20 => Role::Subscriber,
            21 => Role::VanishedSubscriber,
            24 | 25 => Role::PoliteUploader,
            26 if !self.is_stock() => Role::TrailingUploader,
            27 if !self.is_stock() && self.is_calm() => Role::CancellingHttp2,
            _ => Role::WebSocket,
        };
        let needs_the_socket = matches!(
            role,
            Role::VanishingReader
                | Role::VanishedSubscriber
                | Role::StalledSubscriber
                | Role::CancellingHttp2
        );
        let distance = if needs_the_socket { 0 } else { pick(dice, &[0, 0, 0, 10, 100, 300]) };
        let closes_at = SIGNAL_AT + self.delay;
        let near_the_close =
            |dice: &mut Rng| (closes_at + dice.u64(..1100)).saturating_sub(dice.u64(..500));
        let connects_at = match role {
            // hyper reads no cancel while it has no room to write a GOAWAY.
            Role::CancellingHttp2 => dice.u64(..200),
            _ if dice.bool() => dice.u64(..SIGNAL_AT),
            _ => closes_at + 30 - dice.u64(..300),
        };
        let mut times: Vec<u64> = match role {
            Role::Http1 | Role::Http2 { .. } => {
                (0..dice.u8(1..6)).map(|_| near_the_close(dice)).collect()
            }
            _ => vec![connects_at],
        };
        times[0] = if dice.u8(..4) == 0 { times[0] } else { connects_at };
        times.sort_unstable();
        let requests = times.into_iter().map(|at| (at, self.ask(role, distance, dice))).collect();
        let stalls = !matches!(role, Role::Http1 | Role::Http2 { .. }) || dice.bool();
        Client {
            role,
            connects_at,
            holds_handshake: dice.bool(),
            distance,
            requests,
            stall: if stalls { dice.u64(..5000) } else { 0 },
        }
    }

    fn ask(&self, role: Role, distance: u64, dice: &mut Rng) -> Ask {
        let work = pick(dice, &[0, 0, 20, 400, 2500]);
        let is_unmarked = self.has_unmarked && !self.is_grpc() && dice.u8(..3) > 0;
        match role {
            Role::Uploader if dice.bool() => Ask::Ingest(dice.usize(2..100_000)),
            Role::Uploader => Ask::Echo(dice.usize(2..100_000)),
            Role::PoliteUploader | Role::TrailingUploader => Ask::Ingest(dice.usize(2..100_000)),
            Role::CancellingHttp2 => Ask::Big,
            Role::HalfHead => Ask::Work(work),
            Role::SlowReader | Role::VanishingReader => Ask::Big,
            Role::Subscriber | Role::VanishedSubscriber | Role::StalledHttp2Subscriber => {
                if is_unmarked {
                    Ask::UnmarkedEvents
                } else {
                    Ask::Events
                }
            }
            Role::StalledSubscriber if is_unmarked => Ask::UnmarkedEvents,
            Role::StalledSubscriber => Ask::Feed,
            Role::WebSocket if is_unmarked && distance == 0 && dice.bool() => Ask::Push,
            Role::WebSocket if is_unmarked => {
                Ask::Chat(pick(dice, &[0, 0, SIGNAL_AT - 300, SIGNAL_AT + 500, u64::MAX]))
            }
            Role::WebSocket if distance == 0 && dice.u8(..3) == 0 => Ask::Export,
            Role::WebSocket => {
                pick(dice, &[Ask::Socket, Ask::SocketJob, Ask::MarkedSocket, Ask::MarkedTunnel])
            }
            // Each window is a round trip, so what is asked for has to fit in a few.
            Role::Http2 { window } => match dice.u8(..12) {
                _ if window < 100 && self.is_grpc() => Ask::Work(work),
                _ if window < 100 => Ask::Echo(dice.usize(1..10)),
                0 => Ask::Download(dice.u64(1..20)),
                _ if self.is_grpc() => Ask::Work(work),
                1 if window > 1 << 20 && distance < 100 => Ask::Big,
                1..4 => Ask::Echo(dice.usize(1..3 * window as usize).min(60_000)),
                4 if distance == 0 => Ask::Uncovered(work),
                5 => Ask::Spawn(work),
                6 => Ask::Ingest(dice.usize(2..60_000)),
                7 => Ask::FiniteEvents(dice.u64(1..20)),
                8 if is_unmarked => Ask::UnmarkedEvents,
                _ => Ask::Work(work),
            },
            Role::Http1 => match dice.u8(..10) {
                0 => Ask::Download(dice.u64(1..20)),
                1 => Ask::Block(dice.u64(..700)),
                2 if distance == 0 => Ask::Uncovered(work),
                3 | 4 => Ask::Spawn(work),
                5 => Ask::FiniteEvents(dice.u64(1..20)),
                _ => Ask::Work(work),
            },
        }
    }
}

impl Ask {
    pub fn path(self) -> String {
        match self {
            Self::Work(ms) => format!("/slow?ms={ms}"),
            Self::Uncovered(ms) => format!("/late/slow?ms={ms}"),
            Self::Block(ms) => format!("/block?ms={ms}"),
            Self::Echo(_) => "/echo".to_owned(),
            Self::Big => "/big?mb=1".to_owned(),
            Self::Download(chunks) | Self::FiniteEvents(chunks) => {
                format!("/download?chunks={chunks}&ms=100")
            }
            Self::UnmarkedEvents => "/plain/events?ms=100".to_owned(),
            Self::MarkedSocket => "/marked/ws".to_owned(),
            Self::MarkedTunnel => "/marked/tunnel".to_owned(),
            Self::Export => "/plain/export".to_owned(),
            Self::Push => "/plain/push".to_owned(),
            Self::Chat(_) => "/plain/ws".to_owned(),
            Self::Spawn(ms) => format!("/plain/spawn?ms={ms}"),
            Self::Ingest(_) => "/plain/ingest?ms=200".to_owned(),
            Self::Events => "/events".to_owned(),
            Self::Feed => "/feed".to_owned(),
            Self::Socket => "/ws".to_owned(),
            Self::SocketJob => "/ws-job".to_owned(),
        }
    }

    pub fn accept(self) -> &'static str {
        match self {
            Self::FiniteEvents(_) | Self::UnmarkedEvents => "text/event-stream",
            _ => "*/*",
        }
    }

    /// Whether it goes on until the server ends it, and the server has not been told that it may.
    pub fn is_unmarked(self) -> bool {
        matches!(self, Self::UnmarkedEvents | Self::Chat(_))
    }

    pub fn body(self) -> Vec<u8> {
        vec![b'e'; if let Self::Echo(length) | Self::Ingest(length) = self { length } else { 0 }]
    }

    pub fn is_answered_by(self, body: &[u8]) -> bool {
        match self {
            Self::Echo(length) => body.len() == length,
            Self::Big => body.len() == 1 << 20,
            Self::Download(chunks) | Self::FiniteEvents(chunks) => {
                body.windows(2).filter(|pair| pair == b"\n\n").count() as u64 == chunks
            }
            Self::Events | Self::UnmarkedEvents => body.is_empty() || body.ends_with(b"\n\n"),
            _ => true,
        }
    }
}
