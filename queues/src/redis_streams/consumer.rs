//! One worker's place in a consumer group, and the scripts that it runs.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, FromRedisValue, Script, ScriptInvocation};
use tower_drain::BoxError;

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
pub(super) static LEAVE: LazyLock<Script> = script!("shared.lua", "leave.lua");
pub(super) static RECLAIM: LazyLock<Script> = script!("shared.lua", "reclaim.lua");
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
        self.call(|redis| async move { script.invoke_async(&mut (*redis).clone()).await }).await
    }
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
    pub(super) fn new(client: Supplier<Client>, settings: Settings) -> Self {
        let Settings { queue, dead, group, .. } = settings.clone();
        let lease = millis(settings.lease);
        // Peers read the lease from the name, so a deploy can change it.
        let name =
            format!("tower-drain-{}-{:016x}-{lease}ms", std::process::id(), fastrand::u64(..));
        let progress = format!("{queue}:tower-drain-v1:{group}");
        let schedule = format!("{queue}:tower-drain-v1-schedule:{group}");
        let place = Arc::new(Place { keys: [queue, progress, schedule, dead], group, name, lease });
        let connection = Arc::new(Connection::to(client, settings.call_timeout()));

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
