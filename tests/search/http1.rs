//! HTTP/1 clients, by hand, so that nothing retries.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use crate::common::client::read_head;
use crate::link::Link;
use crate::plan::{Ask, Client, Role};
use crate::stop::{Exchange, Outcome, Scene};
use crate::websocket;

const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
    Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";

const TRAILERS: &[u8] = b"\r\n0\r\nx-sum: 1\r\n\r\n";

pub async fn play(scene: &Scene, client: &Client) {
    let Some(mut link) = scene.connect(client).await else { return };
    for &(at, ask) in &client.requests {
        scene.at(at).await;
        if !request(scene, client, &mut link, ask, None).await {
            break;
        }
    }
    // A client that keeps its socket open is the harder one to leave.
    scene.exit().await;
}

/// A kept-alive client whose next request arrives while the server is not running.
pub async fn wait_for_pause(scene: &Scene, pause: usize) {
    let client = Client {
        role: Role::Http1,
        connects_at: 0,
        holds_handshake: false,
        distance: 0,
        requests: Vec::new(),
        stall: 0,
    };
    let Some(mut link) = scene.connect(&client).await else { return };
    let is_open = request(scene, &client, &mut link, Ask::Work(0), None).await;
    let mut pauses = scene.pause.subscribe();
    let paused = async { pauses.wait_for(|&now| now == Some(pause)).await.is_ok() };
    if is_open && tokio::select! { is_paused = paused => is_paused, () = scene.exit() => false } {
        request(scene, &client, &mut link, Ask::Work(0), Some(pause)).await;
    }
}

/// Returns whether the connection can be used again.
async fn request(
    scene: &Scene,
    client: &Client,
    link: &mut Link,
    ask: Ask,
    pause: Option<usize>,
) -> bool {
    let mut exchange = Exchange { pause, ..scene.begin(client, ask) };
    let outcome = match send(scene, client, link, &mut exchange).await {
        Ok(true) => receive(scene, client, link, &mut exchange).await.unwrap_or(Outcome::Lost),
        Ok(false) => Outcome::NotSent,
        Err(_) => Outcome::Lost,
    };
    let is_reusable = outcome == Outcome::Whole && !exchange.was_last;
    scene.end(exchange, outcome);
    is_reusable
}

/// Returns whether the request was sent.
async fn send(
    scene: &Scene,
    client: &Client,
    link: &mut Link,
    exchange: &mut Exchange,
) -> io::Result<bool> {
    let (body, id) = (exchange.ask.body(), exchange.id);
    let (method, extra) = (
        if body.is_empty() { "GET" } else { "POST" },
        if client.role == Role::WebSocket { UPGRADE } else { "" },
    );
    let (framing, chunk) = match client.role {
        Role::TrailingUploader => {
            ("Transfer-Encoding: chunked".to_owned(), format!("{:x}\r\n", body.len()))
        }
        _ => (format!("Content-Length: {}", body.len()), String::new()),
    };
    let head = format!(
        "{method} {} HTTP/1.1\r\nHost: test\r\nx-id: {id}\r\nAccept: {}\r\n{extra}{framing}\r\n\r\n{chunk}",
        exchange.ask.path(),
        exchange.ask.accept(),
    );
    let bytes = [head.as_bytes(), &body].concat();
    let (first, rest) = bytes.split_at(match client.role {
        Role::HalfHead => 20,
        Role::Uploader | Role::PoliteUploader | Role::TrailingUploader => {
            bytes.len() - body.len() / 2
        }
        _ => bytes.len(),
    });
    if link.has_closed() {
        return Ok(false);
    }
    link.io.write_all(first).await?;
    // The rest of that upload follows its response.
    if !rest.is_empty() && !matches!(exchange.ask, Ask::Ingest(_)) {
        link.io.flush().await?;
        sleep(Duration::from_millis(client.stall / 2)).await;
        // Half a head is no request yet.
        if client.role == Role::HalfHead {
            if link.has_closed() {
                return Ok(false);
            }
            exchange.arrived_at = scene.now() + client.distance;
        }
        // An early refusal can still be read after this has failed.
        let _ = link.io.write_all(rest).await;
    }
    let _ = link.io.flush().await;
    Ok(true)
}

async fn receive(
    scene: &Scene,
    client: &Client,
    link: &mut Link,
    exchange: &mut Exchange,
) -> io::Result<Outcome> {
    let head = read_head(&mut link.io).await?;
    if head.contains("drain-refused") {
        return Ok(Outcome::Refused);
    }
    exchange.was_last = head.contains("connection: close");
    if client.role == Role::PoliteUploader && exchange.was_last {
        let _ = link.io.shutdown().await;
    } else if let Ask::Ingest(length) = exchange.ask {
        sleep(Duration::from_millis(client.stall)).await;
        let end = if client.role == Role::TrailingUploader { TRAILERS } else { b"" };
        // Only the server's log can tell whether this was read.
        let _ = link.io.write_all(&[&exchange.ask.body()[..length / 2], end].concat()).await;
        let _ = link.io.flush().await;
    }
    match client.role {
        _ if head.starts_with("http/1.1 101") => {
            return websocket::play(scene, client, link, exchange).await;
        }
        _ if !head.starts_with("http/1.1 20") => return Ok(Outcome::Lost),
        Role::StalledSubscriber => return Ok(Outcome::Left),
        Role::VanishedSubscriber | Role::VanishingReader => {
            link.vanish();
            return Ok(Outcome::Left);
        }
        Role::SlowReader => sleep(Duration::from_millis(client.stall)).await,
        _ => {}
    }
    Ok(Outcome::of(exchange.ask, &read_body(link, &head).await?))
}

async fn read_body(link: &mut Link, head: &str) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    if let Some((_, rest)) = head.split_once("content-length: ") {
        body.resize(rest.lines().next().unwrap().parse().unwrap(), 0);
        return link.io.read_exact(&mut body).await.map(|_| body);
    }
    loop {
        let mut line = Vec::new();
        while !line.ends_with(b"\r\n") {
            line.push(link.io.read_u8().await?);
        }
        let length = usize::from_str_radix(str::from_utf8(&line).unwrap().trim(), 16).unwrap();
        let mut chunk = vec![0; length + 2];
        link.io.read_exact(&mut chunk).await?;
        body.extend(&chunk[..length]);
        if length == 0 {
            return Ok(body);
        }
    }
}
