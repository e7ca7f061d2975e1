//! One worker's place in a consumer group, and the scripts that it runs.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, ErrorKind, FromRedisValue, RedisError, Script, ScriptInvocation,
};
use tower_drain::BoxError;
use tower_drain::worker::QueueGone;

use crate::batch::Batcher;
use crate::broker::millis;
use crate::reconnect::{Reconnecting, Supplier};
use crate::settings::Settings;

macro_rules! script {
    ($($file:literal),*) => {
        LazyLock::new(|| Script::new(concat!($(include_str!($file)),*)))
    };
}

static ACK: LazyLock<Script> = script!("ack.lua");
pub(super) static CHECK: LazyLock<Script> = script!("check.lua");
pub(super) static LEAVE: LazyLock<Script> = script!("shared.lua", "leave.lua");
pub(super) static RECLAIM: LazyLock<Script> = script!("shared.lua", "reclaim.lua");
pub(super) static RETRY: LazyLock<Script> = script!("shared.lua", "retry.lua");
pub(super) static SETTLE: LazyLock<Script> = script!("shared.lua", "settle.lua");
pub(super) static TRIM: LazyLock<Script> = script!("shared.lua", "trim.lua");

pub(super) type Connection = Reconnecting<MultiplexedConnection>;

impl Connection {
    pub(super) fn to(client: Supplier<Client>, timeout: Duration) -> Self {
        Self::new(timeout, move || {
            let client = client.get();
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(None);
            Box::pin(async move {
                Ok(client.await?.get_multiplexed_async_connection_with_config(&config).await?)
            })
        })
    }

    pub(super) async fn run<T: FromRedisValue>(
        &self,
        script: ScriptInvocation<'_>,
    ) -> Result<T, BoxError> {
        let reply =
            self.call(|redis| async move { script.invoke_async(&mut (*redis).clone()).await });
        reply.await.map_err(gone_if_refused)
    }
}

/// Marks the errors that no retry mends. A group is not made again, because nothing says which
/// entries it had finished.
pub(super) fn gone_if_refused(error: BoxError) -> BoxError {
    // A script's error has the code only in its text, or has none, depending on the version.
    const REFUSALS: [&str; 7] = [
        "NOGROUP",
        "NOAUTH",
        "WRONGPASS",
        "NOPERM",
        "read only replica",
        "ACL failure",
        "user executing the script",
    ];
    let is_refusal = |error: &RedisError| {
        let text = error.to_string();
        error.kind() == ErrorKind::AuthenticationFailed
            || REFUSALS.iter().any(|sign| text.contains(sign) || error.code() == Some(sign))
    };
    if error.downcast_ref().is_some_and(is_refusal) { QueueGone::new(error).into() } else { error }
}

pub(super) struct Consumer {
    pub(super) settings: Settings,
    pub(super) place: Arc<Place>,
    pub(super) connection: Arc<Connection>,
    /// Takes an entry's id and count of deliveries, and answers whether the entry was still ours.
    pub(super) acks: Batcher<(String, u32), bool>,
}

/// The keys and the first arguments of every script.
pub(super) struct Place {
    keys: [String; 4],
    group: String,
    pub(super) name: String,
    lease: u64,
}

impl Place {
    pub(super) fn script(&self, script: &'static Script) -> ScriptInvocation<'static> {
        let mut script = script.key(&self.keys);
        script.arg(&self.group).arg(&self.name).arg(self.lease);
        script
    }
}

impl Consumer {
    pub(super) fn new(connection: Arc<Connection>, settings: Settings) -> Self {
        let Settings { queue, dead, group, .. } = settings.clone();
        let lease = millis(settings.lease);
        // Peers read the lease from the name, so a deploy can change it.
        let name =
            format!("tower-drain-{}-{:016x}-{lease}ms", std::process::id(), fastrand::u64(..));
        let progress = format!("{queue}:tower-drain-v1:{group}");
        let schedule = format!("{queue}:tower-drain-v1-schedule:{group}");
        let place = Arc::new(Place { keys: [queue, progress, schedule, dead], group, name, lease });

        let for_acks = (place.clone(), connection.clone());
        let acks = Batcher::spawn(move |entries: Vec<(String, u32)>| {
            let (place, connection) = for_acks.clone();
            let mut script = place.script(&ACK);
            script.arg(entries);
            async move { connection.run(script).await }
        });
        Self { settings, place, connection, acks }
    }
}
