//! Subscriptions and WebSockets that stay open across the stop.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use futures_util::future::BoxFuture;
use futures_util::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::{WebSocketStream, client_async};

use crate::answer::read_to_end;
use crate::client::Client;
use crate::dial::{Dialer, Stream};
use crate::request::Request;
use crate::text::{cause, plain};

/// Reads a stream to its end, and then says how it ended.
pub type Ending = BoxFuture<'static, String>;

pub async fn open(request: &Arc<Request>, dialer: &Dialer) -> Result<Ending> {
    if request.target.is_websocket() {
        let Request { target, headers, .. } = request.numbered()?;
        let mut upgrade = target.uri.clone().into_client_request()?;
        upgrade.headers_mut().extend(headers);
        let (socket, _) = client_async(upgrade, dialer.stream(&target).await?).await?;
        return Ok(Box::pin(read_websocket(socket)));
    }
    let client = Client::new(request, dialer)?;
    let sent = client.send(None).await;
    let (response, connection) = sent.map_err(|failure| anyhow!("it got {failure}"))?;
    Ok(Box::pin(async move {
        let outcome = read_to_end(&client.request, response, None).await;
        drop(connection);
        match outcome {
            Ok(answer) if answer.has_marked_end => "ended properly".to_owned(),
            Ok(_) => "ended with its connection".to_owned(),
            Err(failure) => format!("broke off, with {failure}"),
        }
    }))
}

async fn read_websocket(mut socket: WebSocketStream<Stream>) -> String {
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
