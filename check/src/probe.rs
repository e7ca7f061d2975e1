//! Watches the readiness probe and the port during the stop.

use std::io::ErrorKind;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::answer::{Failure, Outcome};
use crate::client::Client;
use crate::record::Readiness;
use crate::target::Target;

const INTERVAL: Duration = Duration::from_millis(25);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(250);

pub async fn ask(probe: &Client) -> Outcome {
    match timeout(PROBE_TIMEOUT, probe.exchange(None, None)).await {
        Ok((outcome, _)) => outcome,
        Err(_) => Err(Failure::NoAnswer(format!("not within {PROBE_TIMEOUT:?}"))),
    }
}

/// Returns when a balancer would see the probe fail, for whatever reason.
pub async fn until_failure(probe: &Client) -> Readiness {
    loop {
        match ask(probe).await {
            Ok(_) => sleep(INTERVAL).await,
            Err(failure) if failure.is_answer() => {
                return Readiness::Failed(Instant::now(), failure);
            }
            Err(_) => return Readiness::NeverFailed,
        }
    }
}

/// Returns when the port refuses a connection.
pub async fn until_closed(target: &Target, last_open: &mut Instant) {
    loop {
        let asked = Instant::now();
        match is_open(target).await {
            Some(true) => *last_open = asked,
            Some(false) => return,
            None => {}
        }
        sleep(INTERVAL).await;
    }
}

/// Returns `None` if it cannot tell. It sends no request, which the service could take for traffic.
pub async fn is_open(target: &Target) -> Option<bool> {
    match timeout(CONNECT_TIMEOUT, target.connect()).await.ok()? {
        Ok(_) => Some(true),
        Err(error) => (error.kind() == ErrorKind::ConnectionRefused).then_some(false),
    }
}
