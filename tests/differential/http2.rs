//! An HTTP/2 or gRPC client, whose requests run side by side.

use bytes::Bytes;
use futures_util::future::join_all;
use h2::SendStream;
use h2::client::{ResponseFuture, SendRequest};
use http::{HeaderMap, Request};
use tokio::time::Instant;

use crate::outcome::{Answer, Outcome, Record};
use crate::script::{Ask, Upload, filler, rest};
use crate::servers::Io;

/// A freeze begins this many milliseconds after the handshake.
const FREEZE_AT: u64 = 300;

pub struct Client<'a> {
    pub asks: &'a [Ask],
    pub is_grpc: bool,
    pub record: &'a Record,
}

impl Client<'_> {
    pub async fn play(
        &self,
        io: Io,
        began_at: Instant,
        window: u32,
        freeze: u64,
    ) -> Option<SendRequest<Bytes>> {
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(window).initial_connection_window_size(window.max(65_535));
        let handshake = builder.handshake(io).await;
        self.record.end_head(0, began_at);
        let (sender, mut connection) = handshake.ok()?;
        tokio::spawn(async move {
            tokio::select! {
                _ = &mut connection => return,
                () = rest(FREEZE_AT) => rest(freeze).await,
            }
            let _ = connection.await;
        });
        join_all((0..self.asks.len()).map(async |nth| {
            let outcome = match self.request(sender.clone(), nth).await {
                Ok(outcome) => outcome,
                Err(error) => Outcome::Broken(error.to_string()),
            };
            self.record.set(nth, outcome);
        }))
        .await;
        Some(sender)
    }

    async fn request(&self, sender: SendRequest<Bytes>, nth: usize) -> Result<Outcome, h2::Error> {
        let ask = &self.asks[nth];
        rest(ask.idle).await;
        let has_upload = ask.upload.length > 0;
        let ready = sender.ready().await;
        let sent = ready.and_then(|mut ready| ready.send_request(self.head(nth), !has_upload));
        let Ok((response, stream)) = sent else { return Ok(Outcome::SentAway) };
        let uploaded = async {
            if has_upload {
                // A server that does not want the upload resets the stream, and may still answer.
                let _ = upload(stream, ask.upload).await;
            }
        };
        tokio::join!(uploaded, read(response, ask)).1
    }

    fn head(&self, nth: usize) -> Request<()> {
        let ask = &self.asks[nth];
        let upload = ask.upload;
        let headers = [
            ("content-type", self.is_grpc.then(|| "application/grpc".to_owned())),
            ("grpc-timeout", ask.deadline.map(str::to_owned)),
            ("accept", ask.reply.is_events.then(|| "text/event-stream".to_owned())),
            ("cookie", (ask.padding > 0).then(|| "c".repeat(ask.padding))),
            ("expect", upload.expects_continue.then(|| "100-continue".to_owned())),
            ("content-length", (!upload.is_chunked).then(|| upload.length.to_string())),
        ];
        let method = if self.is_grpc { "POST" } else { ask.method() };
        let mut head = Request::builder().method(method).uri(format!("http://test/{nth}"));
        for (name, value) in headers {
            if let Some(value) = value {
                head = head.header(name, value);
            }
        }
        head.body(()).unwrap()
    }
}

async fn upload(mut stream: SendStream<Bytes>, upload: Upload) -> Result<(), h2::Error> {
    let mut first = Bytes::from(filler(upload.length));
    let second = first.split_off(upload.first);
    stream.send_data(first, false)?;
    rest(upload.pause).await;
    stream.send_data(second, !upload.has_trailers)?;
    if upload.has_trailers {
        stream.send_trailers(HeaderMap::from_iter([("x-sum".parse().unwrap(), 1.into())]))?;
    }
    Ok(())
}

async fn read(response: ResponseFuture, ask: &Ask) -> Result<Outcome, h2::Error> {
    let (head, mut stream) = match response.await {
        Ok(response) => response.into_parts(),
        // The stream was past the last one that the GOAWAY promised to serve.
        Err(error) if error.is_go_away() && error.is_remote() => return Ok(Outcome::SentAway),
        Err(error) => return Err(error),
    };
    let mut answer = Answer { status: head.status.as_u16(), ..Answer::default() };
    rest(ask.read_pause).await;
    while let Some(chunk) = stream.data().await.transpose()? {
        answer.body.extend_from_slice(&chunk);
        let _ = stream.flow_control().release_capacity(chunk.len());
    }
    let trailers = stream.trailers().await?.unwrap_or_default();
    for (name, value) in head.headers.iter().chain(&trailers) {
        answer.add_field(format!("{name}: {}", value.to_str().unwrap()));
    }
    Ok(Outcome::Whole(answer))
}
