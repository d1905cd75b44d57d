//! How the three processes talk: in lines of JSON over sockets, after the wrapper has sent the
//! real stdin to the keeper. All three are one binary, so the format has no version.

use std::{
    ffi::OsString,
    io::{self, BufRead, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

use rustix::{
    io::{FdFlags, fcntl_setfd},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The wrapper's first line. Deadlines are nanoseconds of the system's [`leasehold::Clock`].
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Brief {
    pub(super) command: Launch,
    pub(super) ttl: Duration,
    pub(super) grace: Duration,
    pub(super) deadline: u64,
}

/// The keeper's first line to the launcher. Its second is the signal to start.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Launch {
    pub(super) program: OsString,
    pub(super) args: Vec<OsString>,
    /// The variables to set, or with `None` to remove.
    pub(super) env: Vec<(String, Option<String>)>,
}

/// From the wrapper to the keeper.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Order {
    Renewed {
        deadline: u64,
    },
    /// With `to_job`, every process in the shell's job has already had it.
    Signal {
        number: i32,
        to_job: bool,
    },
    Stop,
}

/// From the keeper to the wrapper.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Report {
    Started {
        pid: i32,
    },
    /// The command was suspended while it was in this process group.
    Suspended {
        group: i32,
    },
    /// A process is still there after KILL.
    Stuck,
    /// The command and all its descendants have ended.
    Ended(Ending),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Ending {
    /// The command ended by itself. `strays` says that it left processes, which had to be ended.
    Finished { status: u8, strays: bool },
    /// The keeper ended it.
    Stopped,
    /// The keeper could not start it.
    Failed(String),
}

pub(super) fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("a message has no map in it");
    line.push(b'\n');
    line
}

/// The next message, or `None` once the other side has gone.
pub(super) fn read<T: DeserializeOwned>(socket: &mut impl BufRead) -> Option<T> {
    serde_json::from_str(&socket.lines().next()?.ok()?).ok()
}

pub(super) fn send_stdin(socket: &UnixStream, stdin: impl AsFd) -> io::Result<()> {
    let fds = [stdin.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(())
}

pub(super) fn receive_stdin(socket: impl AsFd) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
    let stdin = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    let stdin = stdin.ok_or_else(|| io::Error::other("its supervisor has gone"))?;
    fcntl_setfd(&stdin, FdFlags::CLOEXEC)?;
    Ok(stdin)
}
