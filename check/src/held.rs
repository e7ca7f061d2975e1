//! Subscriptions and WebSockets that stay open across the stop.

use anyhow::{Result, anyhow};
use futures_util::future::BoxFuture;
use futures_util::{SinkExt, StreamExt};
use hyper::header::HeaderMap;
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::{WebSocketStream, client_async};

use crate::client::{Client, Framing, cause, read_to_end};
use crate::options::Options;
use crate::output::plain;
use crate::target::Target;

/// Reads a stream to its end, and then says how it ended.
pub type Ending = BoxFuture<'static, String>;

pub async fn open(target: &Target, options: &Options) -> Result<Ending> {
    if target.is_websocket() {
        let mut request = target.uri.clone().into_client_request()?;
        request.headers_mut().extend(options.headers.iter().cloned().collect::<HeaderMap>());
        let (socket, _) = client_async(request, target.connect().await?).await?;
        return Ok(Box::pin(read_websocket(socket)));
    }
    let sent = Client::subscription(target, options)?.send(None).await;
    let (response, connection) = sent.map_err(|failure| anyhow!("it got {failure}"))?;
    Ok(Box::pin(async move {
        let outcome = read_to_end(response).await;
        drop(connection);
        match outcome {
            Ok(Framing::Marked) => "ended properly".to_owned(),
            Ok(Framing::ByClose) => "ended with its connection".to_owned(),
            Err(failure) => format!("broke off, with {failure}"),
        }
    }))
}

async fn read_websocket(mut socket: WebSocketStream<TcpStream>) -> String {
    loop {
        match socket.next().await {
            Some(Ok(Message::Close(frame))) => {
                // This sends our own Close, which the service may wait for.
                let _ = socket.flush().await;
                let code = frame.map(|frame| format!("{} {}", frame.code, plain(&frame.reason)));
                return format!("ended with Close {}", code.unwrap_or_default()).trim().to_owned();
            }
            Some(Ok(_)) => {}
            Some(Err(error)) => return format!("broke off with no Close ({})", cause(&error)),
            None => return "broke off with no Close".to_owned(),
        }
    }
}
