//! Asks Linux's `sock_diag` how much of a TCP connection's output is still queued. It is the one
//! way to learn that without `unsafe`. The layouts are those of `linux/inet_diag.h`.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Protocol, Socket, Type};

const AF_NETLINK: i32 = 16;
const NETLINK_SOCK_DIAG: i32 = 4;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const INET_DIAG_INFO: u8 = 2;
const REQUEST_LENGTH: u32 = 72;

/// Offsets in the reply, which starts with a netlink header.
const STATE: usize = 17;
const WRITE_QUEUE: usize = 76;
const ATTRIBUTES: usize = 88;
/// The offset of `tcpi_notsent_bytes` in its attribute.
const NOT_SENT: usize = 4 + 144;

/// FIN_WAIT1, LAST_ACK and CLOSING, in which the counts include our FIN.
const FIN_QUEUED: [u8; 3] = [4, 9, 11];
const LISTEN: u8 = 10;

/// The bytes not yet sent, and those not yet acknowledged. It is `None` if the kernel will not say.
pub(crate) fn queued(local: SocketAddr, peer: SocketAddr) -> Option<(u64, u64)> {
    let protocol = Protocol::from(NETLINK_SOCK_DIAG);
    let mut netlink =
        Socket::new(Domain::from(AF_NETLINK), Type::DGRAM.nonblocking(), Some(protocol)).ok()?;
    netlink.send(&request(local, peer)).ok()?;
    // The kernel has answered by the time that `send` returns.
    let mut reply = [0; 1024];
    let length = netlink.read(&mut reply).ok()?;
    parse(reply.get(..length)?)
}

fn request(local: SocketAddr, peer: SocketAddr) -> Vec<u8> {
    let address = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let (family, interface) = match peer {
        SocketAddr::V4(_) => (Domain::IPV4, 0),
        SocketAddr::V6(peer) => (Domain::IPV6, peer.scope_id()),
    };
    let (any_state, any_cookie) = ([0xff; 4], [0xff; 8]);
    [
        &REQUEST_LENGTH.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 8],
        &[i32::from(family) as u8, i32::from(Protocol::TCP) as u8, 1 << (INET_DIAG_INFO - 1), 0],
        &any_state,
        &local.port().to_be_bytes(),
        &peer.port().to_be_bytes(),
        &address(local),
        &address(peer),
        &interface.to_ne_bytes(),
        &any_cookie,
    ]
    .concat()
}

fn parse(reply: &[u8]) -> Option<(u64, u64)> {
    let u16_at = |at: usize| reply.get(at..)?.first_chunk().copied().map(u16::from_ne_bytes);
    let u32_at = |at: usize| reply.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes);
    // With no such connection, the kernel answers for the listener on its port.
    let state = *reply.get(STATE).filter(|&&state| state != LISTEN)?;
    let count =
        |at| Some(u64::from(u32_at(at)?.saturating_sub(FIN_QUEUED.contains(&state).into())));
    let unacknowledged = count(WRITE_QUEUE).filter(|_| u16_at(4) == Some(SOCK_DIAG_BY_FAMILY))?;
    let mut at = ATTRIBUTES;
    while u16_at(at + 2)? != u16::from(INET_DIAG_INFO) {
        at += usize::from(u16_at(at)?).max(1).next_multiple_of(4);
    }
    Some((count(at + NOT_SENT).filter(|_| u16_at(at) > Some(NOT_SENT as u16))?, unacknowledged))
}
