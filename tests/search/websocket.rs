//! What a client does once its WebSocket is open.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::link::Link;
use crate::plan::{Ask, Client};
use crate::stop::{Exchange, Outcome, Scene};

/// The first bytes of a text frame, a Close and a ping.
const TEXT: u8 = 0x81;
const CLOSE: u8 = 0x88;
const PING: u8 = 0x89;
const GOING_AWAY: [u8; 2] = 1001_u16.to_be_bytes();
const BETWEEN_CALLS: Duration = Duration::from_millis(50);

/// Each call has to be echoed, and an idle socket has to be told that the server is going away.
pub async fn play(
    scene: &Scene,
    client: &Client,
    link: &mut Link,
    exchange: &mut Exchange,
) -> io::Result<Outcome> {
    match exchange.ask {
        Ask::SocketJob => {
            return Ok(if call(link).await? { Outcome::Whole } else { Outcome::Lost });
        }
        Ask::Export => return read_export(link, client.stall).await,
        Ask::Push | Ask::MarkedTunnel => return Ok(Outcome::Left),
        _ => {}
    }
    let talks_until = if let Ask::Chat(until) = exchange.ask { until } else { 0 };
    let kind = loop {
        if scene.now() >= talks_until {
            break link.io.read_u8().await?;
        }
        let is_answered = call(link).await;
        exchange.spoke_at = scene.now();
        if !is_answered? {
            return Ok(Outcome::Lost);
        }
        if let Ok(kind) = timeout(BETWEEN_CALLS, link.io.read_u8()).await {
            break kind?;
        }
    };
    let is_sent_away = kind == CLOSE && read_payload(link).await?.starts_with(&GOING_AWAY);
    // Some clients answer a Close, and some never do.
    if exchange.id.is_multiple_of(2) {
        let _ = send(link, CLOSE, &GOING_AWAY).await;
    }
    Ok(if is_sent_away { Outcome::Whole } else { Outcome::Lost })
}

/// A closed socket would answer the ping with a reset, and lose what it had not sent.
async fn read_export(link: &mut Link, stall: u64) -> io::Result<Outcome> {
    sleep(Duration::from_millis(stall)).await;
    let _ = send(link, PING, b"").await;
    link.io.read_exact(&mut vec![0; 100 * (4 + 10_000)]).await?;
    Ok(Outcome::Whole)
}

/// Returns whether it was answered.
async fn call(link: &mut Link) -> io::Result<bool> {
    send(link, TEXT, b"x").await?;
    Ok(link.io.read_u8().await? == TEXT && read_payload(link).await? == b"x")
}

/// The mask is all zeros.
async fn send(link: &mut Link, kind: u8, payload: &[u8]) -> io::Result<()> {
    link.io.write_all(&[&[kind, 0x80 | payload.len() as u8, 0, 0, 0, 0], payload].concat()).await?;
    link.io.flush().await
}

async fn read_payload(link: &mut Link) -> io::Result<Vec<u8>> {
    let mut payload = vec![0; link.io.read_u8().await?.into()];
    link.io.read_exact(&mut payload).await.map(|_| payload)
}
