//! Watches the readiness probe and the port during the stop.

use std::io::ErrorKind;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::client::{Client, Failure, Outcome};
use crate::target::Target;

const INTERVAL: Duration = Duration::from_millis(25);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub enum Readiness {
    /// It did not pass before the signal, so it was not watched.
    Absent(Failure),
    /// It passed for as long as the service could be reached.
    NeverFailed,
    Failed(Instant, Failure),
}

pub async fn ask(probe: &Client) -> Outcome {
    match timeout(PROBE_TIMEOUT, probe.exchange(None)).await {
        Ok((outcome, _)) => outcome,
        Err(_) => Err(Failure::NoAnswer(format!("not within {PROBE_TIMEOUT:?}"))),
    }
}

/// Returns when a balancer would see the probe fail, for whatever reason.
pub async fn until_failure(probe: &Client) -> Readiness {
    loop {
        match ask(probe).await {
            Ok(_) => sleep(INTERVAL).await,
            Err(failure @ (Failure::Status(_) | Failure::GrpcStatus(_))) => {
                return Readiness::Failed(Instant::now(), failure);
            }
            Err(_) => return Readiness::NeverFailed,
        }
    }
}

/// Returns when the port refuses a connection. It sends no request, which the service could take for traffic.
pub async fn until_closed(target: &Target, last_open: &mut Instant) {
    loop {
        let asked = Instant::now();
        match timeout(CONNECT_TIMEOUT, target.connect()).await {
            Ok(Ok(_)) => *last_open = asked,
            Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => return,
            Ok(Err(_)) | Err(_) => {}
        }
        sleep(INTERVAL).await;
    }
}
