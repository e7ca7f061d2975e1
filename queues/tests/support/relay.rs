//! A TCP proxy between a worker and its broker, whose network can be made to fail.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    Healthy,
    /// Nothing gets through, and no connection closes.
    Silent,
    /// The broker hears the worker, but its answers are held back.
    OneWay,
    /// Each connection carries about 4 MB a second.
    Slow,
    /// Each new connection is closed at once.
    Down,
}

pub struct Relay {
    pub port: u16,
    network: watch::Sender<Network>,
    breaks: watch::Sender<()>,
    _task: JoinSet<()>,
}

impl Relay {
    pub async fn to(broker: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let ((network, state), (breaks, mut broken)) =
            (watch::channel(Network::Healthy), watch::channel(()));
        let mut _task = JoinSet::new();
        _task.spawn(async move {
            let mut links = JoinSet::new();
            loop {
                tokio::select! {
                    biased;
                    Ok(()) = broken.changed() => links.shutdown().await,
                    Ok((worker, _)) = listener.accept() => if *state.borrow() != Network::Down {
                        links.spawn(link(worker, broker, state.clone()));
                    },
                }
            }
        });
        Self { port, network, breaks, _task }
    }

    pub fn set(&self, network: Network) {
        self.network.send_replace(network);
    }

    /// Closes every connection, and loses what was held back on it.
    pub fn break_connections(&self) {
        self.breaks.send_replace(());
    }
}

async fn link(mut worker: TcpStream, broker: u16, network: watch::Receiver<Network>) {
    let Ok(mut broker) = TcpStream::connect(("127.0.0.1", broker)).await else { return };
    let _ = (worker.set_nodelay(true), broker.set_nodelay(true));
    let ((requests, to_worker), (replies, to_broker)) = (worker.split(), broker.split());
    tokio::select! {
        () = copy(requests, to_broker, network.clone(), &[Network::Healthy, Network::Slow, Network::OneWay]) => {}
        () = copy(replies, to_worker, network, &[Network::Healthy, Network::Slow]) => {}
    }
}

async fn copy(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut network: watch::Receiver<Network>,
    passes: &[Network],
) {
    let mut buffer = vec![0; 16 * 1024];
    while let Ok(count @ 1..) = from.read(&mut buffer).await {
        let is_gone = network.wait_for(|state| passes.contains(state)).await.is_err();
        if is_gone || to.write_all(&buffer[..count]).await.is_err() {
            return;
        }
        if *network.borrow() == Network::Slow {
            tokio::time::sleep(std::time::Duration::from_micros(count as u64 / 5)).await;
        }
    }
}
