//! Plays a script against both servers, and finds where ours did worse.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::app::App;
use crate::outcome::{Outcome, Record};
use crate::script::{Protocol, Script};
use crate::{http1, http2, servers};

/// Turns a hang into an outcome. The longest script takes under half of this.
const PATIENCE: Duration = Duration::from_secs(45);
/// In a script with a race, a difference counts only if it shows this many times running. If both
/// servers have the same odds, it does so by chance less than once in a million.
const ROUNDS: usize = 10;

pub struct Verdict {
    pub alike: usize,
    pub races: usize,
    pub faults: Vec<String>,
}

enum Finding {
    Alike,
    /// The stock server did not answer whole, or ours had a stated reason not to.
    NotOwed,
    Worse(String),
}

pub async fn compare(script: &Arc<Script>) -> Verdict {
    let findings = round(script).await;
    let alike = findings.iter().filter(|finding| matches!(finding, Finding::Alike)).count();
    let mut faults: Vec<(usize, String)> = (findings.into_iter().enumerate())
        .filter_map(|(nth, it)| if let Finding::Worse(how) = it { Some((nth, how)) } else { None })
        .collect();
    let suspected = faults.len();
    for _ in 1..if script.has_race() { ROUNDS } else { 1 } {
        if faults.is_empty() {
            break;
        }
        let again = round(script).await;
        faults.retain(|&(nth, _)| matches!(again[nth], Finding::Worse(_)));
    }
    let races = suspected - faults.len();
    Verdict { alike, races, faults: faults.into_iter().map(|(_, how)| how).collect() }
}

async fn round(script: &Arc<Script>) -> Vec<Finding> {
    let (stock_app, our_app) = (App::new(script), App::new(script));
    let stock = servers::stock(script, stock_app.router()).await;
    let ours = servers::ours(script, our_app.router()).await;
    let (stock, ours) = tokio::join!(play(script, &stock_app, stock), play(script, &our_app, ours));
    let judge = |nth| match (stock.outcome(nth), ours.outcome(nth)) {
        (Outcome::Whole(stock), Outcome::Whole(ours)) if stock == ours => Finding::Alike,
        (Outcome::Broken(_) | Outcome::SentAway, _) => Finding::NotOwed,
        (_, Outcome::SentAway) if script.max_age.is_some() => Finding::NotOwed,
        (_, Outcome::Broken(_) | Outcome::SentAway) if ours.was_too_slow_for(nth) => {
            Finding::NotOwed
        }
        (_, Outcome::Broken(how)) => Finding::Worse(format!("request {nth} failed: {how}")),
        (stock, ours) => Finding::Worse(format!("request {nth}: stock {stock:?}, ours {ours:?}")),
    };
    (0..script.asks.len()).map(judge).collect()
}

async fn play(script: &Script, app: &App, address: SocketAddr) -> Record {
    let record = Record::new(script.asks.len());
    let client = async {
        let began_at = Instant::now();
        let Ok(io) = servers::connect(script, address).await else {
            return record.end_head(0, began_at);
        };
        // The connection stays open while the app reads on.
        let _open: Box<dyn Send> = match script.protocol {
            Protocol::Http1 { is_pipelined, ending } => {
                let client = http1::Client::new(&script.asks, is_pipelined, ending, &record);
                Box::new(client.play(io, began_at).await)
            }
            Protocol::Http2 { is_grpc, window, freeze } => {
                let client = http2::Client { asks: &script.asks, is_grpc, record: &record };
                Box::new(client.play(io, began_at, window, freeze).await)
            }
        };
        while let Some((nth, length)) = app.next_upload().await {
            match &mut record.outcomes.lock().unwrap()[nth] {
                Outcome::Whole(answer) if length == script.asks[nth].upload.length => {
                    answer.uploaded = Some(length);
                }
                outcome => *outcome = Outcome::Broken(format!("the app got only {length} bytes")),
            }
        }
    };
    let _ = timeout(PATIENCE, client).await;
    record
}
