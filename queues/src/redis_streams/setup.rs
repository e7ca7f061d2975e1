//! Finds at start-up what would otherwise fail at the first job, deploy or burial.

use redis::cmd;
use tower_drain::BoxError;

use super::consumer::{CHECK, Consumer, SETTLE};
use crate::settings::Settings;

/// One of this many of the newest entries must have the payload's field.
const SAMPLE: usize = 100;

pub(super) async fn check(consumer: &Consumer) -> Result<(), BoxError> {
    let Consumer { settings, place, connection, .. } = consumer;
    let Settings { queue, dead, group, field, trims, .. } = settings;
    let mut redis = (*connection.get().await?).clone();
    // A user who may not ask this is taken to be on a single server.
    let info: Option<String> = cmd("INFO").arg("cluster").query_async(&mut redis).await.ok();
    if info.is_some_and(|info| info.contains("cluster_enabled:1")) {
        return Err("Redis Cluster is not supported: a job's keys may be on several nodes".into());
    }

    let mut pending = cmd("XPENDING");
    pending.arg(queue).arg(group).arg(&["IDLE", "0", "-", "+", "1"]);
    match pending.exec_async(&mut redis).await {
        Err(error) if error.code() == Some("NOGROUP") => Err(format!(
            "the stream or its group '{group}' does not exist; create both with \
             XGROUP CREATE {queue} {group} 0 MKSTREAM"
        ))?,
        other => other?,
    }
    // This reads what the new consumer has pending, which is nothing. A replica refuses it.
    let mut read = cmd("XREADGROUP");
    read.arg("GROUP").arg(group).arg(&place.name).arg("STREAMS").arg(queue).arg(0);
    read.exec_async(&mut redis).await?;
    SETTLE.load_async(&mut redis).await?;

    let mut script = place.script(&CHECK);
    script.arg(field).arg(SAMPLE).arg(trims);
    let (kind, has_field): (String, bool) = match script.invoke_async(&mut redis).await {
        Err(error) if error.code() == Some("NOPERM") && error.to_string().contains("key") => {
            Err(format!("{error}; the keys are {queue}, {queue}:tower-drain-v1* and {dead}"))?
        }
        other => other?,
    };
    if kind != "none" && kind != "stream" {
        return Err(format!("the dead queue '{dead}' is a {kind}, and must be a stream").into());
    }
    if !has_field {
        return Err(format!("its entries have no field '{field}'; set Settings::field").into());
    }
    Ok(())
}
