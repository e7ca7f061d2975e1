//! Passes listening sockets between processes, by systemd's protocol.
//!
//! `LISTEN_FDS` counts the descriptors from 3 on, `LISTEN_FDNAMES` names them, and `LISTEN_PID` says
//! which process they are for. A predecessor adds `DRAIN_HELD_FDS`, which has a `1` for each socket
//! that systemd holds and a `0` for each other, and passes its channel after the last socket.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use filedescriptor::FileDescriptor;
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use socket2::{SockRef, Socket, Type};

use crate::drain::printable;
use crate::os::environment::{Environment, Process};

const FIRST: RawFd = 3;
const HELD_VARIABLE: &str = "DRAIN_HELD_FDS";

/// A listening socket on its way from one process to another.
pub(crate) struct Passed {
    pub(crate) name: String,
    pub(crate) socket: Socket,
    /// systemd keeps the socket open when no process of the service does.
    pub(crate) is_held: bool,
}

/// Takes the listening sockets that were passed in, and the channel to a predecessor. Only the
/// first call gets any.
///
/// The variables stay set, because changing the environment is unsound once there are threads.
/// `LISTEN_PID` tells child processes that they are not meant.
pub(crate) fn receive() -> Result<(Vec<Passed>, Option<UnixStream>), String> {
    static RECEIVED: AtomicBool = AtomicBool::new(false);
    let text = Process.text("LISTEN_FDS");
    if text.is_empty() || !Process.is_named_in("LISTEN_PID") || RECEIVED.swap(true, Relaxed) {
        return Ok((Vec::new(), None));
    }
    let refuse = |problem: &str| format!("LISTEN_FDS=\"{}\": {problem}", printable(&text, 40));
    let count: u16 = text.parse().map_err(|_| refuse("not a number of descriptors"))?;
    let is_successor = Process.is_successor();

    // All are checked before any is duplicated, because a duplicate could fill a gap.
    let mut originals = Vec::new();
    for number in (FIRST..).take(usize::from(count) + usize::from(is_successor)) {
        let original = ManuallyDrop::new(FileDescriptor::new(number));
        let flags = fcntl_getfd(&*original)
            .and_then(|flags| fcntl_setfd(&*original, FdFlags::CLOEXEC).map(|()| flags))
            .map_err(|_| refuse(&format!("descriptor {number} is not open")))?;
        // Nothing with this flag survives an exec, so the descriptor is someone else's to close.
        if is_successor && flags.contains(FdFlags::CLOEXEC) {
            return Err(refuse(&format!("descriptor {number} was not passed in")));
        }
        originals.push(original);
    }
    let take = |original: ManuallyDrop<FileDescriptor>| {
        let duplicate = original.as_fd().try_clone_to_owned();
        // A predecessor's socket has to close with its server. One from systemd never closes, and
        // the program may have its own use for the descriptor.
        if is_successor {
            drop(ManuallyDrop::into_inner(original));
        }
        duplicate.map_err(|error| refuse(&error.to_string()))
    };

    let channel = originals.pop_if(|_| is_successor).map(take).transpose()?;
    let (names, held) = (Process.text("LISTEN_FDNAMES"), Process.text(HELD_VARIABLE));
    let (mut names, mut held) = (names.split(':'), held.chars());
    let mut sockets = Vec::new();
    for original in originals {
        let name = names.next().unwrap_or_default().to_owned();
        let is_held = held.next() == Some('1') || !is_successor;
        if is_listening(&SockRef::from(&*original)) {
            sockets.push(Passed { name, socket: take(original)?.into(), is_held });
        }
    }
    Ok((sockets, channel.map(Into::into)))
}

/// Not every Unix can be asked for `SO_ACCEPTCONN`.
fn is_listening(socket: &Socket) -> bool {
    socket.r#type().is_ok_and(|kind| kind == Type::STREAM) && socket.peer_addr().is_err()
}

/// Has `command` pass `sockets` and `channel` to the process that it starts, and to no other.
#[cfg(feature = "restart")]
pub(super) fn send(
    command: &mut std::process::Command,
    sockets: Vec<Passed>,
    channel: UnixStream,
) -> std::io::Result<()> {
    use command_fds::{CommandFdExt, FdMapping};

    use crate::os::environment::PREDECESSOR_VARIABLE;

    let names: Vec<&str> = sockets.iter().map(|passed| passed.name.as_str()).collect();
    let held: String =
        sockets.iter().map(|passed| if passed.is_held { '1' } else { '0' }).collect();
    command.envs([
        (PREDECESSOR_VARIABLE, Process.id().to_string()),
        ("LISTEN_PID", Process.id().to_string()),
        ("LISTEN_FDS", sockets.len().to_string()),
        ("LISTEN_FDNAMES", names.join(":")),
        (HELD_VARIABLE, held),
    ]);
    let descriptors =
        sockets.into_iter().map(|passed| passed.socket.into()).chain([channel.into()]);
    let mappings =
        descriptors.zip(FIRST..).map(|(parent_fd, child_fd)| FdMapping { parent_fd, child_fd });
    command.fd_mappings(mappings.collect()).map(drop).map_err(std::io::Error::other)
}
