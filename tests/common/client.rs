//! Clients that never retry, and show what was on the wire.

use std::io;
use std::net::SocketAddr;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
pub const PING: &[u8] = b"\0\0\x08\x06\0\0\0\0\0pingpong";

pub async fn send(io: &mut (impl AsyncWrite + Unpin), path: &str) {
    io.write_all(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes()).await.unwrap();
}

pub async fn open(address: SocketAddr, path: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    send(&mut stream, path).await;
    stream
}

/// The status line and the headers, in lower case.
pub async fn read_head(io: &mut (impl AsyncRead + Unpin)) -> io::Result<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(super::soon(io.read_u8()).await?);
    }
    Ok(String::from_utf8_lossy(&head).to_lowercase())
}

/// The status and the body of a response that has a Content-Length, or no body.
pub async fn read_response(io: &mut (impl AsyncRead + Unpin)) -> io::Result<(u16, String)> {
    let head = read_head(io).await?;
    let length =
        head.split_once("content-length: ").map_or("0", |(_, rest)| rest.lines().next().unwrap());
    let mut body = vec![0; length.parse().unwrap()];
    super::soon(io.read_exact(&mut body)).await?;
    Ok((head[9..12].parse().unwrap(), String::from_utf8_lossy(&body).into_owned()))
}

pub async fn read_rest(io: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut rest = Vec::new();
    super::soon(io.read_to_end(&mut rest)).await.map(|_| rest)
}

/// One request on a connection of its own.
pub async fn request(
    address: SocketAddr,
    method: &str,
    path: &str,
    body: &str,
) -> io::Result<(u16, String)> {
    let mut stream = TcpStream::connect(address).await?;
    let head =
        format!("{method} {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {}\r\n\r\n", body.len());
    stream.write_all((head + body).as_bytes()).await?;
    read_response(&mut stream).await
}

pub async fn get(address: SocketAddr, path: &str) -> io::Result<(u16, String)> {
    request(address, "GET", path, "").await
}

pub async fn upgrade(io: &mut (impl AsyncRead + AsyncWrite + Unpin), path: &str) -> String {
    let headers = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13";
    let key = "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";
    io.write_all(
        format!("GET {path} HTTP/1.1\r\nHost: test\r\n{headers}\r\n{key}\r\n\r\n").as_bytes(),
    )
    .await
    .unwrap();
    read_head(io).await.unwrap()
}

/// An HTTP/2 client, and the task that ends with its connection.
pub async fn http2<IO>(
    io: IO,
) -> (h2::client::SendRequest<Bytes>, tokio::task::JoinHandle<Result<(), h2::Error>>)
where
    IO: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    let (client, connection) = h2::client::handshake(io).await.unwrap();
    (client, tokio::spawn(connection))
}

pub async fn http2_get(
    client: &h2::client::SendRequest<Bytes>,
    path: &str,
) -> Result<http::Response<h2::RecvStream>, h2::Error> {
    let request = http::Request::get(format!("http://test{path}")).body(()).unwrap();
    super::soon(client.clone().ready().await?.send_request(request, true)?.0).await
}

/// Reads a body to its end, opening the window as it goes, and gives its length.
pub async fn http2_read(mut body: h2::RecvStream) -> Result<usize, h2::Error> {
    let mut length = 0;
    while let Some(chunk) = super::soon(body.data()).await {
        let size = chunk?.len();
        length += size;
        let _ = body.flow_control().release_capacity(size);
    }
    Ok(length)
}

/// HTTP/2 by hand, for what a well-behaved client would not do.
pub mod frames {
    use super::{AsyncRead, AsyncReadExt, io};

    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const RST_STREAM: u8 = 3;
    pub const SETTINGS: u8 = 4;
    pub const PING: u8 = 6;
    pub const GOAWAY: u8 = 7;
    pub const WINDOW_UPDATE: u8 = 8;
    /// `:status: 200` in HPACK's static table.
    pub const OK: u8 = 0x88;

    pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload]
            .concat()
    }

    pub fn get(stream: u32, path: &str) -> Vec<u8> {
        frame(
            HEADERS,
            0b101,
            stream,
            &[&[0x82, 0x86, 0x01, 1, b't', 0x04, path.len() as u8], path.as_bytes()].concat(),
        )
    }

    /// Skips to the next frame of this kind, and gives its payload.
    pub async fn next(io: &mut (impl AsyncRead + Unpin), kind: u8) -> io::Result<Vec<u8>> {
        loop {
            let mut header = [0; 9];
            super::super::soon(io.read_exact(&mut header)).await?;
            let mut payload =
                vec![0; u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize];
            io.read_exact(&mut payload).await?;
            if header[3] == kind {
                return Ok(payload);
            }
        }
    }
}
