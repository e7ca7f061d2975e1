//! All the requests and streams of one run.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::answer::SlowReader;
use crate::balancer::{Kept, Lane, Orders, Stage};
use crate::client::Client;
use crate::dial::Dialer;
use crate::options::Options;
use crate::progress::Progress;
use crate::record::{Exchange, Idle, Log};
use crate::start;

pub struct Traffic {
    orders: Orders,
    /// Ends the pauses of the slow readers.
    resume: CancellationToken,
    stages: Vec<watch::Receiver<Stage>>,
    lanes: JoinSet<(Vec<Exchange>, Vec<Kept>)>,
    streams: JoinSet<(Instant, String)>,
}

impl Traffic {
    /// Returns once every stream is open, and requests flow to every URL.
    pub async fn start(
        options: &Options,
        dialer: &Dialer,
        progress: &Progress,
        longest_pause: Duration,
    ) -> Result<Self> {
        let deadline = Instant::now() + options.timeout;
        let firsts = try_join_all(options.requests.iter().map(async |request| {
            let client = Client::new(request, dialer)?;
            let first = start::first_answer(&client, options, deadline, progress).await?;
            anyhow::Ok((client, first))
        }))
        .await?;

        let (orders, resume) = (Orders::default(), CancellationToken::new());
        let mut streams = JoinSet::new();
        for request in &options.streams {
            let ending = start::open_stream(request, dialer, deadline).await?;
            let (path, give_up) = (request.target.path(), orders.give_up.clone());
            streams.spawn(async move {
                let how = give_up.run_until_cancelled(ending).await;
                (Instant::now(), format!("{path} {}", how.as_deref().unwrap_or("is still open")))
            });
        }

        let (mut stages, mut lanes) = (Vec::new(), JoinSet::new());
        for (client, first) in firsts {
            let reader = SlowReader::new(longest_pause, resume.clone());
            let reader = (!options.read_at_once).then_some(reader);
            let lane = Lane::new(client, options.concurrency, reader, first);
            stages.push(lane.stage());
            lanes.spawn(lane.run(orders.clone()));
        }
        for stage in &mut stages {
            let stage = stage.wait_for(|stage| *stage != Stage::Warming).await?;
            if let Stage::Failed(path, failure) = &*stage {
                bail!(start::failed_before(options, path, failure));
            }
        }
        Ok(Self { orders, resume, stages, lanes, streams })
    }

    /// Says when to stop sending, and returns that time. The first call decides, and later ones only read.
    pub fn send_until(&self, end: Instant) -> Instant {
        *self.orders.last_send.get_or_init(|| end)
    }

    /// Returns when all is sent and answered, but for the bodies that are left unread.
    pub async fn answered(&self) {
        for mut stage in self.stages.iter().cloned() {
            // It fails only if the lane has ended.
            let _ = stage.wait_for(|stage| *stage == Stage::Answered).await;
        }
    }

    pub fn read_on(&self) {
        self.resume.cancel();
    }

    /// Sends until the end, and then waits this long for the last answers, and for the streams.
    pub async fn finish(self, for_answers: Duration, for_streams: Duration) -> Log {
        self.read_on();
        sleep_until(self.send_until(Instant::now())).await;
        let mut lanes = Box::pin(self.lanes.join_all());
        let mut streams = Box::pin(self.streams.join_all());
        let ended =
            tokio::join!(timeout(for_answers, &mut lanes), timeout(for_streams, &mut streams));
        self.orders.give_up.cancel();

        let mut log = Log::default();
        for (exchanges, kept) in if let Ok(lanes) = ended.0 { lanes } else { lanes.await } {
            log.exchanges.extend(exchanges);
            log.idle.extend(kept.into_iter().map(Idle::from));
        }
        log.streams = if let Ok(streams) = ended.1 { streams } else { streams.await };
        log
    }
}
