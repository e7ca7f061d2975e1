//! Starts a broker in a temporary folder.

mod clusters;
mod postgres;

use std::fs::File;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

/// RabbitMQ's own default, which the other brokers are given too.
pub const PASSWORD: &str = "guest";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Redis,
    Nats,
    RabbitMq,
    Postgres,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Redis, Self::Nats, Self::RabbitMq, Self::Postgres];

    pub fn name(self) -> &'static str {
        ["redis", "nats", "rabbitmq", "postgres"][self as usize]
    }

    pub fn url(self, port: u16, password: &str) -> String {
        match self {
            Self::Redis => format!("redis://:{password}@127.0.0.1:{port}"),
            // The NATS client takes no password from a URL.
            Self::Nats => format!("nats://127.0.0.1:{port}"),
            Self::RabbitMq => format!("amqp://guest:{password}@127.0.0.1:{port}/%2f"),
            Self::Postgres => format!("postgres://test:{password}@127.0.0.1:{port}/postgres"),
        }
    }
}

pub struct Server {
    pub kind: Kind,
    pub port: u16,
    /// The port of Erlang's name server.
    names: u16,
    /// The name of the Erlang node, if it shares that server with others.
    node: Option<String>,
    processes: Vec<Child>,
    folder: TempDir,
}

const ERLANG: &str =
    "-setcookie test -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}";

/// Debian keeps the server's programs off the path.
fn postgres_program(name: &str) -> PathBuf {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let programs = versions.map(|version| version.path().join("bin").join(name));
    programs.filter(|path| path.exists()).max().unwrap_or_else(|| name.into())
}

/// Postgres and PgBouncer refuse to run as root.
fn unprivileged(program: PathBuf, folder: &Path) -> Command {
    const NOBODY: u32 = 65534;
    let mut command = Command::new(program);
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(folder, Some(NOBODY), None).unwrap();
        command.uid(NOBODY);
    }
    command.current_dir(folder);
    command
}

fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn free_port() -> u16 {
    // These are below the range from which the kernel gives ports to outgoing connections.
    let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
    std::iter::repeat_with(|| fastrand::u16(21_000..32_000)).find(is_free).unwrap()
}

impl Server {
    /// Tests that run at the same time share a broker, and the last of them ends it.
    pub fn shared(kind: Kind) -> Arc<Self> {
        static RUNNING: [Mutex<Weak<Server>>; 4] = [const { Mutex::new(Weak::new()) }; 4];
        let mut running = RUNNING[kind as usize].lock().unwrap_or_else(PoisonError::into_inner);
        let server = running.upgrade().unwrap_or_else(|| Arc::new(Self::start(kind, &[])));
        *running = Arc::downgrade(&server);
        server
    }

    /// A broker of the test's own. `options` are added to its command line, or to Erlang's.
    pub fn start(kind: Kind, options: &[&str]) -> Self {
        Self::new(kind).launch(options)
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Signals the broker and what it has started.
    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(self.processes.last().unwrap()), signal).unwrap();
    }

    /// Erlang would start one that outlives the broker.
    fn run_name_server(&mut self) {
        let port = self.names.to_string();
        self.run(Command::new("epmd").args(["-address", "127.0.0.1", "-port", &port]));
    }

    fn launch(self, options: &[&str]) -> Self {
        let (kind, mut server) = (self.kind, self);
        let (port, path) = (server.port.to_string(), server.folder.path().to_owned());
        let ready = match kind {
            Kind::Redis => {
                let mut redis = Command::new("redis-server");
                redis.args(["--bind", "127.0.0.1", "--port", &port, "--requirepass", PASSWORD]);
                server.run(redis.args(["--save", ""]).args(options));
                "Ready to accept"
            }
            Kind::Nats => {
                let mut nats = Command::new("nats-server");
                nats.args(["--jetstream", "--addr", "127.0.0.1", "--port", &port, "--store_dir"]);
                server.run(nats.arg(&path).args(options));
                "Server is ready"
            }
            Kind::RabbitMq => {
                if server.node.is_none() {
                    server.run_name_server();
                }
                std::fs::write(path.join("plugins"), "[].").unwrap();
                let erlang = format!(
                    "{ERLANG} +sbwt none +sbwtdcpu none +sbwtdio none {}",
                    options.join(" ")
                );
                server.run(
                    server
                        .rabbitmq("rabbitmq-server")
                        .env("RABBITMQ_NODE_IP_ADDRESS", "127.0.0.1")
                        .env("RABBITMQ_NODE_PORT", port)
                        .env("RABBITMQ_DIST_PORT", free_port().to_string())
                        .env("RABBITMQ_MNESIA_BASE", path.join("data"))
                        .env("RABBITMQ_LOG_BASE", path.join("logs"))
                        .env("RABBITMQ_ENABLED_PLUGINS_FILE", path.join("plugins"))
                        .env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", erlang),
                );
                "completed with"
            }
            Kind::Postgres => {
                std::fs::write(path.join("password"), PASSWORD).unwrap();
                let mut init = unprivileged(postgres_program("initdb"), &path);
                init.args(["-N", "-U", "test", "-A", "password", "--pwfile", "password", "data"]);
                succeed(&mut init);
                let mut postgres = unprivileged(postgres_program("postgres"), &path);
                postgres.args(["-D", "data", "-F", "-h", "127.0.0.1", "-p", &port, "-k", ""]);
                server.run(postgres.args(options));
                "ready to accept connections"
            }
        };
        server.when(ready)
    }

    /// PgBouncer in transaction mode, with fewer connections to this server than a worker opens.
    pub fn pooler(&self) -> Self {
        let mut pooler = Self::new(Kind::Postgres);
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=test password={PASSWORD}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\n\
             auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n\
             server_round_robin = 1\n",
            self.port, pooler.port
        );
        std::fs::write(pooler.folder.path().join("settings"), settings).unwrap();
        pooler.run(unprivileged("pgbouncer".into(), pooler.folder.path()).arg("settings"));
        pooler.when("process up")
    }

    /// Runs `rabbitmqctl`, and returns what it printed.
    pub fn control(&self, words: &[&str]) -> String {
        let port = free_port().to_string();
        let mut control = self.rabbitmq("rabbitmqctl");
        control.envs(["MIN", "MAX"].map(|end| (format!("RABBITMQ_CTL_DIST_PORT_{end}"), &port)));
        succeed(control.env("RABBITMQ_CTL_ERL_ARGS", ERLANG).args(words))
    }

    fn new(kind: Kind) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            kind,
            port: free_port(),
            names: free_port(),
            node: None,
            processes: Vec::new(),
            folder,
        }
    }

    /// Debian's programs on the path switch to another user, so these come from `RABBITMQ_BIN`.
    fn rabbitmq(&self, program: &str) -> Command {
        let folder = std::env::var_os("RABBITMQ_BIN").unwrap_or("/usr/lib/rabbitmq/bin".into());
        let mut command = Command::new(Path::new(&folder).join(program));
        command.env("HOME", self.folder.path()).env("ERL_EPMD_PORT", self.names.to_string());
        command.env("ERL_EPMD_ADDRESS", "127.0.0.1");
        command.env("RABBITMQ_NODENAME", self.node.as_deref().unwrap_or("test@localhost"));
        command
    }

    /// Waits until the output has this text.
    fn when(mut self, ready: &str) -> Self {
        let (began, path) = (Instant::now(), self.folder.path().join("output"));
        let output = || std::fs::read_to_string(&path).unwrap();
        while !output().contains(ready) {
            let is_running =
                self.processes.iter_mut().all(|child| child.try_wait().unwrap().is_none());
            assert!(is_running && began.elapsed().as_secs() < 180, "no broker:\n{}", output());
            std::thread::sleep(Duration::from_millis(20));
        }
        self
    }

    fn run(&mut self, command: &mut Command) {
        let output =
            File::options().create(true).append(true).open(self.folder.path().join("output"));
        let output = output.unwrap();
        command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output);
        let child = command.current_dir(&self.folder).process_group(0).spawn();
        self.processes
            .push(child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Postgres has to end its own backends, and free its shared memory. Its pooler may ignore QUIT.
        let is_postgres = self.folder.path().join("data/PG_VERSION").exists();
        let signal = if is_postgres { Signal::QUIT } else { Signal::KILL };
        for child in &mut self.processes {
            let _ = kill_process_group(Pid::from_child(child), signal);
            let _ = child.wait();
        }
    }
}
