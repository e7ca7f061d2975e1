//! Users of Redis, NATS and RabbitMQ who have exactly the rights that the manual lists, or one fewer,
//! and passwords that change.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_nats::{Auth, ConnectOptions, jetstream};
use rustix::process::Signal;
use tempfile::NamedTempFile;
use tower_drain::BoxError;
use tower_drain::worker::{Bury, History, QueueGone, Source};
use tower_drain_queues::{ConnectError, Message, Queue, Settings};

use crate::next;
use crate::redis::run;
use crate::support::fixture::{Fixture, connect};
use crate::support::relay::{Network, Relay};
use crate::support::server::{Kind, PASSWORD, Server};
use crate::support::{soon, until};

/// The words of the manual's block that starts with this text, for the fixture's queues.
fn from_manual(start: &str, fixture: &Fixture) -> Vec<String> {
    let (_, rest) = include_str!("../../README.md").split_once(start).unwrap();
    let block = rest.split_once("```").unwrap().0;
    let block = block.replace("jobs", &fixture.queue).replace("dead", &fixture.dead);
    block.split_whitespace().filter(|word| *word != "\\").map(str::to_owned).collect()
}

/// The user `app`, whose password can be changed as a secret store would change it.
#[derive(Clone)]
struct User {
    kind: Kind,
    port: u16,
    password: Arc<Mutex<&'static str>>,
}

impl User {
    fn of(fixture: &Fixture) -> Self {
        let password = Arc::new(Mutex::new("secret"));
        Self { kind: fixture.server.kind, port: fixture.server.port, password }
    }

    async fn connect(&self, settings: Settings) -> Result<Queue, ConnectError> {
        let Self { kind, port, password } = self.clone();
        let password = move || *password.lock().unwrap();
        match kind {
            Kind::Redis => {
                let client = move || {
                    let url = format!("redis://app:{}@127.0.0.1:{port}", password());
                    async move { Ok(redis::Client::open(url)?) }
                };
                Queue::redis_with(client, settings).await
            }
            Kind::RabbitMq => {
                let connection = move || {
                    let url = format!("amqp://app:{}@127.0.0.1:{port}/%2f", password());
                    async move { Ok(lapin::DefaultConnectionBuilder::new()?.with_uri_str(url)) }
                };
                Queue::rabbitmq_with(connection, settings).await
            }
            _ => {
                let options = ConnectOptions::with_auth_callback(move |_| {
                    let mut auth = Auth::new();
                    (auth.username, auth.password) = (Some("app".into()), Some(password().into()));
                    async move { Ok(auth) }
                });
                let client = options.connect(kind.url(port, "")).await.unwrap();
                Queue::nats(jetstream::new(client), settings).await
            }
        }
    }

    async fn refusal(&self, settings: Settings) -> String {
        self.connect(settings).await.unwrap_err().to_string()
    }
}

/// Takes a job through everything that can happen to one.
async fn lives_a_whole_life(fixture: &Fixture, user: &User) {
    let settings = fixture.settings().lease(Duration::from_secs(2)).trim_finished();
    let settings = settings.retry_pause(Duration::from_millis(1));
    fixture.push(["job"]).await;
    for _ in 0..3 {
        let relay = Relay::to(user.port).await;
        let queue =
            User { port: relay.port, ..user.clone() }.connect(settings.clone()).await.unwrap();
        let job = next(&queue).await;
        if queue.history(&job) == History::Suspect {
            queue.isolate(&job).await.unwrap();
        }
        drop(relay);
    }
    let queue = user.connect(settings).await.unwrap();
    let job = next(&queue).await;
    assert!(matches!(queue.history(&job), History::Hopeless(_)));
    queue.fail(&job, &Bury::new("crashes").into()).await.unwrap();
    assert_eq!(queue.retry_buried().await.unwrap(), 1);
    let mut job = next(&queue).await;
    job.set_payload("progress");
    queue.renew(&job).await.unwrap();
    queue.hand_back(&job).await.unwrap();
    queue.fail(&next(&queue).await, &"once".into()).await.unwrap();
    queue.ack(&next(&queue).await).await.unwrap();
    queue.close().await.unwrap();
}

/// Fetches until the queue says that it is refused, and returns why.
async fn lasting_refusal(queue: &Queue) -> String {
    let error: BoxError = soon(async {
        loop {
            match queue.fetch(1).await {
                Err(error) if error.is::<QueueGone>() => break error,
                _ => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    })
    .await;
    error.source().unwrap().to_string()
}

/// Fetches until a job comes, whatever fails meanwhile.
pub async fn next_in_spite_of_errors(queue: &Queue) -> Message {
    let mut job = None;
    until(async || {
        job = queue.fetch(1).await.unwrap_or_default().pop();
        job.is_some()
    })
    .await;
    job.unwrap()
}

/// `change` gives the user the password `other`.
async fn outlives_its_password(fixture: &Fixture, cause: &str, change: impl AsyncFnOnce()) {
    let relay = Relay::to(fixture.server.port).await;
    let user = User { port: relay.port, ..User::of(fixture) };
    let queue = user.connect(fixture.settings().lease(Duration::from_secs(2))).await.unwrap();
    change().await;
    relay.break_connections();
    let refusal = lasting_refusal(&queue).await;
    assert!(refusal.contains(cause), "{refusal}");
    *user.password.lock().unwrap() = "other";
    fixture.push(["job"]).await;
    assert_eq!(next_in_spite_of_errors(&queue).await.payload(), "job");
}

async fn grant_on_redis(fixture: &Fixture, rights: &[String]) {
    let rights = rights.iter().map(|word| word.trim_matches('\''));
    let words: Vec<_> = ["ACL", "SETUSER", "app", "reset"].into_iter().chain(rights).collect();
    run::<()>(fixture, &words).await;
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn redis_needs_the_manuals_rights_and_no_others() {
    let fixture = Fixture::on(Arc::new(Server::start(Kind::Redis, &[]))).await;
    let (user, all) = (User::of(&fixture), from_manual("ACL SETUSER app", &fixture));
    // Only `retry_buried` needs XDEL.
    for lacking in all.iter().filter(|word| word.contains(['+', '~']) && *word != "+xdel") {
        let rest: Vec<_> = all.iter().filter(|word| *word != lacking).cloned().collect();
        grant_on_redis(&fixture, &rest).await;
        let error = user.refusal(fixture.settings().trim_finished()).await.to_lowercase();
        let name = lacking.strip_prefix('+').map_or("key", |name| name.split('|').next().unwrap());
        assert!(error.contains(name), "without {lacking}: {error}");
    }
    grant_on_redis(&fixture, &all).await;
    lives_a_whole_life(&fixture, &user).await;

    let queue = user.connect(fixture.settings()).await.unwrap();
    run::<()>(&fixture, &["ACL", "SETUSER", "app", "-time"]).await;
    assert!(lasting_refusal(&queue).await.contains("script"));
    grant_on_redis(&fixture, &all).await;
    let change = async || run(&fixture, &["ACL", "SETUSER", "app", "resetpass", ">other"]).await;
    outlives_its_password(&fixture, "assword", change).await;
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_redis_replica_is_refused_at_start_up_and_later() {
    let fixture = Fixture::on(Arc::new(Server::start(Kind::Redis, &[]))).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    // This primary never answers, so the replica keeps its data.
    let primary = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = primary.local_addr().unwrap().port().to_string();
    run::<()>(&fixture, &["REPLICAOF", "127.0.0.1", &port]).await;
    for error in [crate::refusal(&fixture, fixture.settings()).await, lasting_refusal(&queue).await]
    {
        assert!(error.contains("read only replica"), "{error}");
    }
}

/// A server on which a client with no password may do anything.
struct Nats {
    fixture: Fixture,
    settings: NamedTempFile,
}

impl Nats {
    async fn start() -> Self {
        let settings = NamedTempFile::new().unwrap();
        Self::write(&settings, "", "");
        let server = Server::start(Kind::Nats, &["--config", settings.path().to_str().unwrap()]);
        Self { fixture: Fixture::on(Arc::new(server)).await, settings }
    }

    fn write(settings: &NamedTempFile, user: &str, more: &str) {
        let users = format!("[{{user: admin, password: {PASSWORD}}}, {user}]");
        let text = format!("no_auth_user: admin\nauthorization {{ users: {users} }}\n{more}");
        std::fs::write(settings, text).unwrap();
    }

    fn manual(&self) -> Vec<String> {
        from_manual("user: app, password: secret, permissions: {", &self.fixture)
    }

    /// Each call needs another password, which shows when the server has read its settings.
    async fn grant(&self, password: &'static str, rights: &[String]) -> User {
        let user =
            format!("{{user: app, password: {password}, permissions: {{ {}", rights.join(" "));
        // A reload forgets the command line, and would turn JetStream off.
        let store = format!("jetstream {{ store_dir: {:?} }}", self.fixture.server.folder());
        Self::write(&self.settings, &user, &store);
        self.fixture.server.signal_group(Signal::HUP);
        let options = || ConnectOptions::with_user_and_password("app".into(), password.into());
        until(async || options().connect(self.fixture.url()).await.is_ok()).await;
        User { password: Arc::new(password.into()), ..User::of(&self.fixture) }
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn nats_needs_no_other_rights_than_the_manuals() {
    let nats = Nats::start().await;
    let user = nats.grant("secret", &nats.manual()).await;
    lives_a_whole_life(&nats.fixture, &user).await;
    let change = async || _ = nats.grant("other", &nats.manual()).await;
    outlives_its_password(&nats.fixture, "password", change).await;
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn nats_refuses_a_user_who_lacks_a_right() {
    let rights = [
        "$JS.ACK.jobs",
        "MSG.NEXT.jobs",
        "MSG.GET.jobs",
        "\"jobs\"",
        "\"dead\"",
        "tower-drain-v1.jobs",
        "STREAM.NAMES",
    ];
    let refuses = async |right: &str| {
        let nats = Nats::start().await;
        let right = right.replace("jobs", &nats.fixture.queue).replace("dead", &nats.fixture.dead);
        let mut rest = nats.manual();
        rest.remove(rest.iter().position(|word| word.contains(&right)).unwrap());
        let error = nats.grant("secret", &rest).await.refusal(nats.fixture.settings()).await;
        let subject = if right == "STREAM.NAMES" { "$JS.API" } else { right.trim_matches('"') };
        let (_, needs) = error.split_once(" on NATS").unwrap();
        assert!(
            needs.contains("permission") && needs.contains(subject),
            "without {right}: {error}"
        );
    };
    futures_util::future::join_all(rights.map(|right| Box::pin(refuses(right)))).await;
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn nats_tells_a_right_that_is_taken_away_from_an_outage() {
    let is_missed = async |right: &str| {
        let nats = Nats::start().await;
        let right = right.replace("jobs", &nats.fixture.queue).replace("dead", &nats.fixture.dead);
        let user = nats.grant("secret", &nats.manual()).await;
        let settings = nats.fixture.settings().lease(Duration::from_secs(4));
        let queue = user.connect(settings).await.unwrap();
        nats.fixture.push(["job"]).await;
        let job = next(&queue).await;
        let mut rest = nats.manual();
        rest.remove(rest.iter().position(|word| word.contains(&right)).unwrap());
        *user.password.lock().unwrap() = "other";
        nats.grant("other", &rest).await;
        let settling = async {
            let error =
                if right.contains(&nats.fixture.dead) { Bury::new("").into() } else { "".into() };
            loop {
                let _ = queue.fail(&job, &error).await;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        let refusal = tokio::select! {
            refusal = lasting_refusal(&queue) => refusal,
            never = settling => never,
        };
        assert!(refusal.contains(right.trim_matches('"')), "without {right}: {refusal}");
    };
    let rights = ["$JS.ACK.jobs", "MSG.NEXT.jobs", "MSG.GET.jobs", "\"jobs\"", "\"dead\""];
    futures_util::future::join_all(rights.map(|right| Box::pin(is_missed(right)))).await;
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn nats_takes_no_silent_dead_stream_and_no_outage_for_a_right_that_is_lost_or_kept() {
    let fixture = Fixture::new(Kind::Nats).await;
    let relay = Relay::to(fixture.server.port).await;
    let settings = fixture.settings().lease(Duration::from_secs(4));
    let queue = connect(Kind::Nats, &Kind::Nats.url(relay.port, ""), settings).await.unwrap();
    // With a subscriber, the server does not say that no stream is there.
    let client = async_nats::connect(fixture.url()).await.unwrap();
    let _subscriber = client.subscribe(fixture.dead.clone()).await.unwrap();
    client.flush().await.unwrap();
    fixture.delete(&fixture.dead).await;
    fixture.push(["first", "second"]).await;
    queue.fail(&next(&queue).await, &Bury::new("bad").into()).await.unwrap_err();
    let second = next(&queue).await;

    relay.set(Network::Down);
    relay.break_connections();
    queue.ack(&second).await.unwrap_err();
    assert!(!queue.fetch(1).await.unwrap_err().is::<QueueGone>());
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn rabbitmq_needs_the_manuals_rights_and_no_others() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    let (user, server) = (User::of(&fixture), &fixture.server);
    let manual = from_manual("rabbitmqctl set_permissions app", &fixture);
    let all: Vec<_> = manual.iter().map(|word| word.trim_matches('\'')).collect();
    let grant = |rights: &[&str]| server.control(&[&["set_permissions", "app"], rights].concat());
    server.control(&["add_user", "app", "secret"]);
    for (rights, cause) in [
        (["^$", all[1], all[2]], ".tower-drain-v1.".to_owned()),
        ([all[0], all[0], all[2]], "'amq.default'".to_owned()),
        ([all[0], all[1], all[0]], format!("queue '{}'", fixture.queue)),
    ] {
        grant(&rights);
        let error = user.refusal(fixture.settings()).await;
        assert!(error.contains("refused") && error.contains(&cause), "{error}");
    }
    grant(&all);
    lives_a_whole_life(&fixture, &user).await;
    let change = async || _ = server.control(&["change_password", "app", "other"]);
    outlives_its_password(&fixture, "Login was refused", change).await;
}
