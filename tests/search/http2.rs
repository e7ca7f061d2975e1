//! HTTP/2 and gRPC clients, with several requests on one connection.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use h2::client::SendRequest;
use prost::Message;
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use crate::common::client::{PREFACE, frames};
use crate::common::examples::pacer::{DOWNLOAD, EVENTS, Pace, SLOW};
use crate::plan::{Ask, Client, Role};
use crate::stop::{Outcome, Scene};

pub async fn play(scene: &Scene, client: &Client) {
    let Some(link) = scene.connect(client).await else { return };
    let window = if let Role::Http2 { window } = client.role { window } else { 1 };
    let mut builder = h2::client::Builder::new();
    builder.initial_window_size(window).initial_connection_window_size(window.max(65_535));
    let Ok((sender, connection)) = builder.handshake(link.io).await else { return };
    tokio::spawn(connection);
    join_all(client.requests.iter().map(async |&(at, ask)| {
        scene.at(at).await;
        let exchange = scene.begin(client, ask);
        let outcome = match request(scene, client, sender.clone(), ask, exchange.id).await {
            Ok(outcome) => outcome,
            // The stream was past the last one that the GOAWAY promised to serve.
            Err(error) if error.is_go_away() && error.is_remote() => Outcome::Refused,
            Err(_) => Outcome::Lost,
        };
        scene.end(exchange, outcome);
    }))
    .await;
    scene.exit().await;
}

/// By hand, because h2's client would read on.
pub async fn cancel(scene: &Scene, client: &Client) {
    let Some(mut link) = scene.connect(client).await else { return };
    let (exchange, wide) = (scene.begin(client, Ask::Big), (1_u32 << 30).to_be_bytes());
    let window = |stream| frames::frame(frames::WINDOW_UPDATE, 0, stream, &wide);
    // One fits the kernel's buffers, and the other does not.
    let get =
        frames::get(1, if client.stall.is_multiple_of(2) { "/big?mb=1" } else { "/big?mb=8" });
    let cancelled = async {
        link.io.write_all(&[PREFACE, &get, &window(0), &window(1)].concat()).await?;
        frames::next(&mut link.io, frames::DATA).await?;
        sleep(Duration::from_millis(100)).await;
        link.io.write_all(&frames::frame(frames::RST_STREAM, 0, 1, &[0, 0, 0, 8])).await
    };
    let outcome = cancelled.await.map_or(Outcome::Lost, |()| Outcome::Left);
    scene.end(exchange, outcome);
    scene.exit().await;
}

fn grpc_call(ask: Ask) -> (&'static str, Vec<u8>) {
    let (path, ms, count) = match ask {
        Ask::Work(ms) => (SLOW, ms, 0),
        Ask::Download(chunks) => (DOWNLOAD, 100, chunks),
        _ => (EVENTS, 100, 0),
    };
    let message = Pace { ms: ms as u32, count: count as u32 }.encode_to_vec();
    (path, [&[0, 0, 0, 0, message.len() as u8][..], &message].concat())
}

async fn request(
    scene: &Scene,
    client: &Client,
    sender: SendRequest<Bytes>,
    ask: Ask,
    id: usize,
) -> Result<Outcome, h2::Error> {
    let (mut head, body) = if scene.is_grpc {
        let (path, body) = grpc_call(ask);
        (
            http::Request::post(format!("http://test{path}"))
                .header("content-type", "application/grpc"),
            body,
        )
    } else {
        (http::Request::get(format!("http://test{}", ask.path())), ask.body())
    };
    head = head.header("x-id", id).header("accept", ask.accept());
    head = head.method(if body.is_empty() { "GET" } else { "POST" });
    let sent = sender
        .ready()
        .await
        .and_then(|mut sender| sender.send_request(head.body(()).unwrap(), body.is_empty()));
    let Ok((response, mut upload)) = sent else { return Ok(Outcome::NotSent) };
    let mut body = Bytes::from(body);
    // Half of that upload follows its response.
    let rest = matches!(ask, Ask::Ingest(_)).then(|| body.split_off(body.len() / 2));
    if !body.is_empty() {
        let _ = upload.send_data(body, rest.is_none());
    }
    let (head, mut stream) = response.await?.into_parts();
    if head.headers.contains_key("drain-refused") {
        return Ok(Outcome::Refused);
    }
    if client.role == Role::StalledHttp2Subscriber {
        scene.exit().await;
        return Ok(Outcome::Left);
    }
    sleep(Duration::from_millis(client.stall)).await;
    if let Some(rest) = rest {
        let _ = upload.send_data(rest, true);
    }
    let mut body = Vec::new();
    while let Some(chunk) = stream.data().await.transpose()? {
        body.extend(&chunk);
        let _ = stream.flow_control().release_capacity(chunk.len());
    }
    Ok(match stream.trailers().await? {
        Some(trailers) if trailers["grpc-status"] == "0" => Outcome::Whole,
        None if !scene.is_grpc && head.status.is_success() => Outcome::of(ask, &body),
        _ => Outcome::Lost,
    })
}
