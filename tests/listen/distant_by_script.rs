//! Clients that are far away. `.ci/network` runs these in a network namespace of their own, where
//! `FAR` leads back to this host through a slow link.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tower_drain::{Drain, Server};

use crate::common::client::{read_response, send};
use crate::common::examples::routes::routes;
use crate::common::{soon, until};
use crate::rig::{Kind, Rig, usual};
use crate::support::start;

/// The far end of the link that `.ci/network-link.py` makes.
fn far(port: u16) -> SocketAddr {
    let host = std::env::var("FAR").expect("run this through .ci/network");
    (host.parse::<Ipv4Addr>().unwrap(), port).into()
}

#[tokio::test]
#[ignore = "needs .ci/network"]
async fn a_handshake_that_finishes_as_the_port_closes_is_served() {
    for (kind, address) in [(Kind::Own, "0.0.0.0:0"), (Kind::Own, ":0"), (Kind::Axum, "0.0.0.0:0")]
    {
        let rig = Rig::listening(kind, usual(60), address).await;
        let address = far(rig.address.port());
        // The client is connected, but the server will not know until the last packet has crossed.
        let mut client = soon(TcpStream::connect(address)).await.unwrap();
        rig.shutdown.stop("test");
        send(&mut client, "/").await;
        let answer = read_response(&mut client).await.map(|(status, _)| status);
        assert_eq!(answer.map_err(|error| error.kind()), Ok(200), "{kind:?}");
        drop(client);
        rig.expect_clean().await;
        assert!(soon(TcpStream::connect(address)).await.is_err());
    }
}

#[tokio::test]
#[ignore = "needs .ci/network"]
async fn a_client_that_vanishes_in_an_upload_is_let_go() {
    let drain = Drain::new();
    let server = Server::new(&drain, "0.0.0.0:0", routes(&drain));
    let address = far(start(server.tcp_keepalive(Some(Duration::from_secs(1)))).await.port());
    let mut client = soon(TcpStream::connect(address)).await.unwrap();
    let head = b"POST /echo HTTP/1.1\r\nHost: test\r\nContent-Length: 99\r\n\r\n";
    client.write_all(head).await.unwrap();
    until(async || drain.in_flight() == 1).await;
    // From this word on, the link drops all of the connection's packets.
    client.write_all(b"vanish").await.unwrap();
    until(async || drain.in_flight() == 0).await;
}
