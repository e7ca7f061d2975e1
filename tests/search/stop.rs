//! Runs one stop, and keeps what could be seen of it from outside.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Signal, kill_process};
use tokio::sync::watch;
use tokio::task::{block_in_place, unconstrained};
use tokio::time::{Instant, sleep, sleep_until};

use crate::common::process::{Process, command, example};
use crate::link::Link;
use crate::plan::{AMPLE_CHECKPOINT, AMPLE_GRACE, Ask, Client, Plan, Role, SIGNAL_AT};
use crate::{http1, http2};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Whole,
    /// The client was told that the request was never started.
    Refused,
    /// The client saw the close before it had sent the request.
    NotSent,
    /// The client stopped reading, or is gone.
    Left,
    /// The response ended properly, but a part of it was missing.
    Shortened,
    Lost,
}

impl Outcome {
    /// The outcome of a response that has ended properly.
    pub fn of(ask: Ask, body: &[u8]) -> Self {
        if ask.is_answered_by(body) { Self::Whole } else { Self::Shortened }
    }
}

#[derive(Debug)]
pub struct Exchange {
    pub id: usize,
    pub role: Role,
    pub ask: Ask,
    pub outcome: Outcome,
    /// When the last of the request was due at the server, and when the exchange ended.
    pub arrived_at: u64,
    pub ended_at: u64,
    /// The pause in which it was sent.
    pub pause: Option<usize>,
    /// Its HTTP/1 response said `Connection: close`.
    pub was_last: bool,
    /// By when the server had read the last message that was sent over its WebSocket.
    pub spoke_at: u64,
}

pub struct Stop {
    pub plan: Plan,
    pub exchanges: Vec<Exchange>,
    pub log: String,
    pub exit: Option<i32>,
    pub exited_at: u64,
    /// The longest time for which a busy machine kept the clients from running.
    pub lag: u64,
}

/// What the clients of one stop share.
pub struct Scene {
    pub is_grpc: bool,
    /// The pause that the server is in.
    pub pause: watch::Sender<Option<usize>>,
    is_tls: bool,
    address: SocketAddr,
    start: Instant,
    has_exited: watch::Sender<bool>,
    ids: AtomicUsize,
    exchanges: Mutex<Vec<Exchange>>,
}

impl Scene {
    pub fn now(&self) -> u64 {
        self.start.elapsed().as_millis() as u64
    }

    pub async fn at(&self, ms: u64) {
        sleep_until(self.start + Duration::from_millis(ms)).await;
    }

    pub async fn exit(&self) {
        let _ = self.has_exited.subscribe().wait_for(|&has_exited| has_exited).await;
    }

    async fn measure_lag(&self) -> u64 {
        let mut lag = 0;
        while !*self.has_exited.borrow() {
            let due = self.now() + 20;
            self.at(due).await;
            lag = lag.max(self.now() - due);
        }
        lag
    }

    pub async fn connect(&self, client: &Client) -> Option<Link> {
        self.at(client.connects_at).await;
        Link::connect(self.address, client, self.is_tls).await.ok()
    }

    pub fn begin(&self, client: &Client, ask: Ask) -> Exchange {
        Exchange {
            id: self.ids.fetch_add(1, Relaxed),
            role: client.role,
            ask,
            outcome: Outcome::Lost,
            arrived_at: self.now() + client.distance,
            ended_at: 0,
            pause: None,
            was_last: false,
            spoke_at: 0,
        }
    }

    pub fn end(&self, exchange: Exchange, outcome: Outcome) {
        self.exchanges.lock().unwrap().push(Exchange { outcome, ended_at: self.now(), ..exchange });
    }
}

fn start(plan: &Plan) -> Process {
    // The port lies below the ephemeral range, and a late client must not find another server on it.
    let ports = (0..).map(|nth| 21_000 + (plan.seed + nth * 3001) % 9000);
    let port = ports
        .map(|port| port as u16)
        .find(|&port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap();
    let checkpoint = if plan.grace == AMPLE_GRACE { AMPLE_CHECKPOINT } else { 0 };
    let settings = [
        ("DRILL_CHECKPOINT_MS", checkpoint.to_string()),
        ("DRILL_MAINTENANCE_AT_MS", plan.maintenance.0.to_string()),
        ("DRILL_MAINTENANCE_MS", plan.maintenance.1.to_string()),
        ("DRILL_MAX_AGE_MS", plan.max_age.to_string()),
        ("PORT", port.to_string()),
        ("TOKIO_WORKER_THREADS", plan.threads.to_string()),
        ("DRILL_MIDDLEWARE", plan.middleware.to_owned()),
        ("DRAIN_DELAY", format!("{}ms", plan.delay)),
        ("DRAIN_GRACE", format!("{}ms", plan.grace)),
    ];
    let limit = plan.descriptors.map(|limit| format!("ulimit -n {limit} && ")).unwrap_or_default();
    let script = format!("{limit}exec \"$0\" {}", plan.kind);
    Process::spawn(command("sh").args(["-c", &script]).arg(example("drill_server")).envs(settings))
}

pub async fn run(plan: Plan) -> Stop {
    // On a busy machine a spawn blocks for long enough to make the clients of other stops late.
    let mut server = block_in_place(|| start(&plan));
    let address = server.address().await;
    // A signal that comes before `run` would find a service that was never ready.
    server.printed("shutdown budget").await;
    let scene = Scene {
        is_grpc: plan.is_grpc(),
        pause: watch::Sender::new(None),
        is_tls: plan.kind == "serve-tls",
        address,
        start: Instant::now(),
        has_exited: watch::Sender::new(false),
        ids: AtomicUsize::new(0),
        exchanges: Mutex::default(),
    };
    let clients = join_all(plan.clients.iter().map(async |client| match client.role {
        Role::Http2 { .. } | Role::StalledHttp2Subscriber => http2::play(&scene, client).await,
        Role::CancellingHttp2 => http2::cancel(&scene, client).await,
        _ => http1::play(&scene, client).await,
    }));
    let pool =
        join_all((0..plan.pool).map(|nth| http1::wait_for_pause(&scene, nth % plan.pauses.len())));
    let deploy = async {
        let (process, mut pauses) = (server.id(), plan.pauses.iter().enumerate());
        let signal = async {
            scene.at(SIGNAL_AT).await;
            kill_process(process, Signal::TERM).unwrap();
        };
        // The process is not reaped before these end, so its id cannot pass to another.
        let pause = async {
            for (nth, &(at, length)) in &mut pauses {
                scene.at(at).await;
                kill_process(process, Signal::STOP).unwrap();
                sleep(Duration::from_millis(10)).await;
                scene.pause.send_replace(Some(nth));
                scene.at(at + length).await;
                scene.pause.send_replace(None);
                kill_process(process, Signal::CONT).unwrap();
            }
        };
        tokio::join!(signal, pause);
        let exit = server.exit().await;
        scene.has_exited.send_replace(true);
        (exit, scene.now())
    };
    // The clients share a task, and its budget would let the first of them starve the last.
    let all = unconstrained(async { tokio::join!(deploy, scene.measure_lag(), clients, pool) });
    let ((exit, exited_at), lag, ..) = all.await;
    // The clients take no notice of readiness. If that is all that the verdict holds against the
    // stop, it is judged as strictly as a clean one.
    let log = server.output();
    let is_only_traffic = exit == Some(1) && log.contains("still_arriving=true cut=0 failures=0");
    let exit = if is_only_traffic { Some(0) } else { exit };
    Stop { exchanges: scene.exchanges.into_inner().unwrap(), log, exit, exited_at, lag, plan }
}
