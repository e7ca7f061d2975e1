//! Sends to a running service while the user's command deploys it. It judges nothing.

use std::ffi::OsStr;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::time::{Instant, sleep};

use crate::dial::Dialer;
use crate::options::Options;
use crate::progress::Progress;
use crate::record::{Change, Record};
use crate::shell;
use crate::traffic::Traffic;

/// No port is seen to close, so large bodies take turns to be left unread for this long.
const PAUSE: Duration = Duration::from_secs(2);

pub async fn run(
    script: &OsStr,
    options: &Options,
    dialer: &Dialer,
    progress: &Progress,
) -> Result<Record> {
    let traffic = Traffic::start(options, dialer, progress, PAUSE);
    let traffic = progress.during("waiting for every URL to answer", traffic).await?;
    sleep(options.run_for.unwrap_or_default()).await;

    let (began, clock) = (Instant::now(), SystemTime::now());
    let ran = progress.during("sending until the command ends", shell::deploy(script)).await?;
    let ended = Instant::now();
    let last_send = traffic.send_until(ended + options.lag);
    let log = async {
        sleep(options.lag).await;
        // The service lives on, so a stream has no reason to end.
        traffic.finish(options.timeout, Duration::ZERO).await
    };
    let log = progress.during(&format!("sending for {:?} more", options.lag), log).await;
    Ok(Record {
        began,
        clock,
        last_send,
        change: Change::Deploy { ended },
        log,
        output: ran.output,
    })
}
