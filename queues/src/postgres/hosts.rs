//! Finds the host that takes writes, among those of a URL.

use std::error::Error as _;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_postgres::config::{Host, LoadBalanceHosts, TargetSessionAttrs};
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres::{Client, Config, Error, Socket};
use tower_drain::BoxError;
use tower_drain::worker::QueueGone;

use super::refusal::classify;
use crate::broker::{Reply, describe, lasting_refusal, within};
use crate::reconnect::Supplier;
use crate::settings::REPLY_TIMEOUT;

/// A name can have several addresses, and a silent one must leave time for the next.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Session {
    pub(super) client: Client,
    /// Dropping this closes the socket. The client alone would wait for a silent server.
    _socket: JoinSet<Result<(), Error>>,
}

pub(super) struct Hosts {
    config: Supplier<Config>,
    connect: Box<dyn Fn(Config) -> Reply<'static, Session> + Send + Sync>,
    /// The host to try first.
    first: AtomicUsize,
}

impl Hosts {
    pub(super) fn new<T>(config: Supplier<Config>, tls: T) -> Self
    where
        T: MakeTlsConnect<Socket, Stream: Send, TlsConnect: Send> + Clone + Send + Sync + 'static,
        <T::TlsConnect as TlsConnect<Socket>>::Future: Send,
    {
        let connect = move |config: Config| -> Reply<'static, _> {
            let tls = tls.clone();
            Box::pin(async move {
                let (client, socket) = config.connect(tls).await.map_err(explain)?;
                let mut _socket = JoinSet::new();
                _socket.spawn(socket);
                Ok(Session { client, _socket })
            })
        };
        Self { config, connect: Box::new(connect), first: 0.into() }
    }

    /// The client would wait for ever for a host that accepts a connection and then says nothing,
    /// so it gets one host at a time.
    pub(super) async fn connect(&self) -> Result<Session, BoxError> {
        let mut config = Config::clone(&*self.config.get().await?);
        if config.get_target_session_attrs() == TargetSessionAttrs::Any {
            config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        }
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(ADDRESS_TIMEOUT);
        }
        let hosts = split(config);
        let first = self.first.load(Relaxed) % hosts.len();
        let mut errors = Vec::new();
        for index in (first..hosts.len()).chain(0..first) {
            // A caller that gives up on this host must not leave the next to begin with it too.
            self.first.store(index + 1, Relaxed);
            match within(REPLY_TIMEOUT, (self.connect)(hosts[index].clone())).await {
                Ok(session) => {
                    self.first.store(index, Relaxed);
                    return Ok(session);
                }
                Err(error) => errors.push((index, error)),
            }
        }
        Err(combine(errors))
    }
}

fn explain(error: Error) -> BoxError {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
    // This is how the client says that a server does not meet `target_session_attrs`.
    if cause.is_some_and(|cause| cause.to_string() == "database does not allow writes") {
        return QueueGone::new("the server is read-only").into();
    }
    classify(error)
}

/// While one host is silent and another is read-only, a failover may be under way. So only the
/// refusal of every host is one that lasts.
fn combine(mut errors: Vec<(usize, BoxError)>) -> BoxError {
    if errors.len() == 1 {
        return errors.remove(0).1;
    }
    errors.sort_by_key(|(index, _)| *index);
    let causes = errors.iter().map(|(index, error)| {
        format!("host {}: {}", index + 1, describe(lasting_refusal(&**error).unwrap_or(&**error)))
    });
    let causes = causes.collect::<Vec<_>>().join("; ");
    if errors.iter().all(|(_, error)| error.is::<QueueGone>()) {
        return QueueGone::new(causes).into();
    }
    causes.into()
}

/// One configuration for each host. One whose lists do not match is left for the client to refuse.
fn split(config: Config) -> Vec<Config> {
    let (hosts, addresses, ports) =
        (config.get_hosts(), config.get_hostaddrs(), config.get_ports());
    let count = hosts.len().max(addresses.len());
    let fits = |length| length == 0 || length == count;
    if count < 2
        || !fits(hosts.len())
        || !fits(addresses.len())
        || !(ports.len() == 1 || fits(ports.len()))
    {
        return vec![config];
    }
    let one_host = |index: usize| {
        let mut one = without_hosts(&config);
        match hosts.get(index) {
            Some(Host::Tcp(name)) => _ = one.host(name),
            #[cfg(unix)]
            Some(Host::Unix(folder)) => _ = one.host_path(folder),
            None => {}
        }
        addresses.get(index).map(|&address| one.hostaddr(address));
        ports.get(index).or(ports.first()).map(|&port| one.port(port));
        one
    };
    let mut each: Vec<Config> = (0..count).map(one_host).collect();
    if config.get_load_balance_hosts() == LoadBalanceHosts::Random {
        fastrand::shuffle(&mut each);
    }
    each
}

/// A `Config` has no way to forget a host.
fn without_hosts(config: &Config) -> Config {
    let mut copy = Config::new();
    config.get_user().map(|it| copy.user(it));
    config.get_password().map(|it| copy.password(it));
    config.get_dbname().map(|it| copy.dbname(it));
    config.get_options().map(|it| copy.options(it));
    config.get_application_name().map(|it| copy.application_name(it));
    config.get_connect_timeout().map(|&it| copy.connect_timeout(it));
    config.get_tcp_user_timeout().map(|&it| copy.tcp_user_timeout(it));
    config.get_keepalives_interval().map(|it| copy.keepalives_interval(it));
    config.get_keepalives_retries().map(|it| copy.keepalives_retries(it));
    copy.keepalives(config.get_keepalives())
        .keepalives_idle(config.get_keepalives_idle())
        .ssl_mode(config.get_ssl_mode())
        .ssl_negotiation(config.get_ssl_negotiation())
        .channel_binding(config.get_channel_binding())
        .target_session_attrs(config.get_target_session_attrs())
        .load_balance_hosts(config.get_load_balance_hosts());
    copy
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_keeps_every_other_setting() {
        let rest = "user=u password=p dbname=d options=o application_name=a sslmode=require \
            sslnegotiation=direct channel_binding=require connect_timeout=1 tcp_user_timeout=2 \
            keepalives=0 keepalives_idle=3 keepalives_interval=4 keepalives_retries=5 \
            target_session_attrs=read-write";
        let parse = |hosts| format!("{hosts} {rest}").parse::<Config>().unwrap();
        for (all, each) in [
            ("host=a,b port=1,2", ["host=a port=1", "host=b port=2"]),
            ("host=a,/run port=1", ["host=a port=1", "host=/run port=1"]),
            ("host=a,b hostaddr=::1,::2", ["host=a hostaddr=::1", "host=b hostaddr=::2"]),
        ] {
            assert_eq!(split(parse(all)), each.map(parse));
        }
        assert_eq!(split(parse("host=a,b port=1,2,3")), [parse("host=a,b port=1,2,3")]);
    }
}
