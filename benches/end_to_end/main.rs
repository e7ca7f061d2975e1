//! What a hello-world costs under this crate, beside the stock servers.
//!
//! It needs `valgrind`, `strace` and `h2load`. Give `instructions`, `connections`, `cpu` or
//! `footprint` to run one part.

mod footprint;
mod servers;
#[path = "../support/mod.rs"]
mod support;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use servers::{AXUM, AXUM_TLS, SERVE, SERVE_GRPC, SERVE_TLS, STOCK, TONIC};
use support::{output_of, start_server, start_server_with, word_after};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

const ROUNDS: usize = 40;
const IDLE_CONNECTIONS: usize = 18_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Client {
    Http1,
    Http2,
    Http2TenStreams,
    Grpc,
    /// Each HTTP/1 request has a connection of its own.
    NewConnections,
    NewTlsConnections,
}

impl Client {
    fn send(self, port: u16, requests: u32, folder: &Path) {
        let (mut command, url) = (Command::new("h2load"), format!("http://127.0.0.1:{port}/"));
        match self {
            Self::Http1 => command.args(["--h1", &url]),
            Self::Http2 => command.arg(url),
            Self::Http2TenStreams => command.args(["-m10", &url]),
            Self::Grpc => {
                std::fs::write(folder.join("message"), [0; 5]).unwrap();
                command.args(["-H", "content-type: application/grpc", "-H", "te: trailers", "-d"]);
                command.arg(folder.join("message")).arg(url + "bench.Greeter/Echo")
            }
            Self::NewConnections => return (0..requests).for_each(|_| drop(ask(port))),
            Self::NewTlsConnections => return (0..requests).for_each(|_| ask_with_tls(port)),
        };
        let output = output_of(command.args(["-c1", &format!("-n{requests}")]));
        assert!(output.contains(" 0 failed, 0 errored"), "{output}");
    }
}

/// A connection that has had its answer.
fn ask(port: u16) -> TcpStream {
    exchange(TcpStream::connect(("127.0.0.1", port)).unwrap())
}

/// A whole handshake, since each call has a configuration of its own with no session to resume.
fn ask_with_tls(port: u16) {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(servers::identity_file("pem")).unwrap()).unwrap();
    #[allow(deprecated, reason = "ring builds quickly")]
    let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let session = ClientConnection::new(config.into(), "localhost".try_into().unwrap()).unwrap();
    let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.set_nodelay(true).unwrap();
    exchange(StreamOwned::new(session, socket));
}

fn exchange<T: Read + Write>(mut stream: T) -> T {
    stream.write_all(b"GET / HTTP/1.1\r\nHost: bench\r\n\r\n").unwrap();
    assert!(stream.read(&mut [0; 512]).unwrap() > 0);
    stream
}

/// The difference between a long and a short run, so that the start cancels out.
fn per_request(way: &str, client: Client, folder: &Path, tool: &[&str], total_after: &str) -> f64 {
    let total = |requests: u32| {
        let (mut server, port) = start_server(tool, &[way, "1"]);
        client.send(port, requests, folder);
        // strace runs the server as its child, and valgrind in its own process.
        let id = server.0.id();
        let child =
            std::fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap_or_default();
        let id = Pid::from_raw(child.trim().parse().unwrap_or(id as i32)).unwrap();
        // This signal has no handler. A stop would not cancel out, since it reads the host's list of sockets.
        kill_process(id, Signal::USR1).unwrap();
        server.0.wait().unwrap();
        word_after(&std::fs::read_to_string(folder.join("counts")).unwrap(), total_after)
            .parse::<f64>()
            .unwrap()
    };
    let few = if client == Client::NewTlsConnections { 50 } else { 1000 };
    (total(6 * few) - total(few)) / f64::from(5 * few)
}

fn instructions(folder: &Path) {
    let counts = folder.join("counts").to_string_lossy().into_owned();
    let callgrind =
        ["valgrind", "-q", "--tool=callgrind", &format!("--callgrind-out-file={counts}")];
    let strace = ["strace", "-fc", "-U", "name,calls", "-o", &counts];
    let mut ratios = Vec::new();
    println!("| client | server | instructions | system calls |\n|---|---|--:|--:|");
    for (client, ways) in [
        (Client::Http1, &[("", AXUM), ("serve/h1", SERVE), ("stock/h1", STOCK)][..]),
        (Client::Http2, &[("", AXUM), ("serve/h2", SERVE)]),
        (Client::Http2TenStreams, &[("", AXUM), ("serve/h2x10", SERVE)]),
        (Client::NewTlsConnections, &[("", AXUM_TLS), ("serve/tls-connection", SERVE_TLS)]),
        (Client::Grpc, &[("", TONIC), ("serve/grpc", SERVE_GRPC)]),
        (
            Client::NewConnections,
            &[("", AXUM), ("serve/connection", SERVE), ("stock/connection", STOCK)],
        ),
    ] {
        let mut peer = None;
        for &(name, way) in ways {
            let count = per_request(way, client, folder, &callgrind, "summary:");
            let calls = per_request(way, client, folder, &strace, "total");
            println!("| {client:?} | {way} | {count:.0} | {calls:.2} |");
            ratios.push((name, count / *peer.get_or_insert(count)));
        }
    }
    for (name, ratio) in ratios.into_iter().filter(|(name, _)| !name.is_empty()) {
        println!("ratio {name} {ratio:.3}");
    }
}

/// The memory of idle connections, and how the stop goes with all of them open.
fn connections() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    println!(
        "\n| server | bytes for each of {IDLE_CONNECTIONS} idle connections | the stop |\n|---|--:|---|"
    );
    let [peer, serve, stock] = [AXUM, SERVE, STOCK].map(|way| {
        let (mut server, port) = start_server_with(&[], &[way, "2"], Stdio::piped());
        let resident = || {
            let status =
                std::fs::read_to_string(format!("/proc/{}/status", server.0.id())).unwrap();
            word_after(&status, "VmRSS:").parse::<usize>().unwrap() * 1024
        };
        let (_first, before) = (ask(port), resident());
        let _idle: Vec<TcpStream> = (0..IDLE_CONNECTIONS).map(|_| ask(port)).collect();
        let each = (resident() - before) / IDLE_CONNECTIONS;
        server.terminate();
        let verdict = std::io::read_to_string(server.0.stderr.take().unwrap()).unwrap();
        println!("| {way} | {each} | {} |", verdict.lines().last().unwrap());
        each as f64
    });
    println!("ratio serve/memory {:.3}\nratio stock/memory {:.3}", serve / peer, stock / peer);
}

/// The nanoseconds for which the server runs for one request, in the kernel too.
fn cpu_time(way: &str, folder: &Path) -> f64 {
    const REQUESTS: u32 = 10_000;
    let (server, port) = start_server(&[], &[way, "1"]);
    let so_far = || {
        let times = std::fs::read_to_string(format!("/proc/{}/schedstat", server.0.id())).unwrap();
        word_after(&times, "").parse::<f64>().unwrap()
    };
    Client::Http1.send(port, REQUESTS / 10, folder);
    let before = so_far();
    Client::Http1.send(port, REQUESTS, folder);
    (so_far() - before) / f64::from(REQUESTS)
}

/// Each round runs the servers in a new order, so that a slow moment favours none.
fn cpu(folder: &Path) {
    let mut dice = fastrand::Rng::with_seed(1);
    let rounds = [(); ROUNDS].map(|()| {
        let mut ways = [AXUM, SERVE, STOCK];
        dice.shuffle(&mut ways);
        std::collections::BTreeMap::from(ways.map(|way| (way, cpu_time(way, folder))))
    });
    println!(
        "\n{AXUM} runs for {:.0} ns a request",
        support::median(&rounds.each_ref().map(|it| it[AXUM]))
    );
    for (name, way) in [("serve/cpu", SERVE), ("stock/cpu", STOCK)] {
        let logs = rounds.each_ref().map(|round| (round[way] / round[AXUM]).ln());
        let mean = logs.iter().sum::<f64>() / ROUNDS as f64;
        let variance =
            logs.iter().map(|log| (log - mean).powi(2)).sum::<f64>() / (ROUNDS - 1) as f64;
        let error = 2.0 * (variance / ROUNDS as f64).sqrt();
        let [ratio, low, high] = [mean, mean - error, mean + error].map(f64::exp);
        println!("ratio {name} {ratio:.3} (95%: {low:.3} to {high:.3})");
    }
}

fn main() {
    if let Some([way, threads]) = support::serve_arguments().as_deref() {
        // glibc takes shortcuts until a process has had a second thread, as any real service has.
        std::thread::spawn(|| ()).join().unwrap();
        let mut runtime = match threads.parse().unwrap() {
            1 => tokio::runtime::Builder::new_current_thread(),
            _ => tokio::runtime::Builder::new_multi_thread(),
        };
        return runtime.enable_all().build().unwrap().block_on(servers::serve(way));
    }
    let folder = tempfile::tempdir().unwrap();
    servers::make_identity();
    support::run_parts(&[
        ("instructions", &|| instructions(folder.path())),
        ("connections", &connections),
        ("cpu", &|| cpu(folder.path())),
        ("footprint", &|| footprint::compare(folder.path())),
    ]);
}
