//! A keeper that has no command yet. It loads while the lease is being acquired.

use std::{
    io,
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    pin::pin,
    process::{Child, Command},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    signal::unix::{self, SignalKind},
    time::timeout,
};

use super::{
    channel, keeper,
    platform::{Tree, own_binary},
};

/// A longer wait for the lease is spent as one process, which nobody takes for a running command.
const LIMIT: Duration = Duration::from_millis(250);

/// Holds a keeper before and after its command. Dropping it leaves no keeper behind.
pub(super) struct Standby {
    idle: Option<IdleKeeper>,
    exiting: Option<Child>,
}

pub(super) struct IdleKeeper {
    pub(super) keeper: Child,
    pub(super) socket: UnixStream,
    pub(super) child_changes: unix::Signal,
    pub(super) tree: Tree,
}

impl IdleKeeper {
    fn start() -> io::Result<Self> {
        // Handling it also keeps the keeper from inheriting it ignored, and so losing the status.
        let (child_changes, tree) = (unix::signal(SignalKind::child())?, Tree::new()?);
        let (socket, theirs) = UnixStream::pair()?;
        channel::send_stdin(&socket, io::stdin())?;
        let mut keeper = Command::new(own_binary()?);
        keeper.arg0("keeper").arg(keeper::ARGUMENT).stdin(OwnedFd::from(theirs));
        Ok(Self { keeper: keeper.spawn()?, socket, child_changes, tree })
    }
}

impl Standby {
    /// If the keeper cannot start now, [`take`](Self::take) tries again and reports why.
    pub(super) fn start() -> Self {
        Self { idle: IdleKeeper::start().ok(), exiting: None }
    }

    /// The keeper if it is still there, or else a new one.
    pub(super) fn take(&mut self) -> io::Result<IdleKeeper> {
        self.reap();
        let live = self
            .idle
            .take()
            .and_then(|mut it| matches!(it.keeper.try_wait(), Ok(None)).then_some(it));
        live.map_or_else(IdleKeeper::start, Ok)
    }

    /// Takes back a keeper that has been killed, so that the release need not wait for its exit.
    pub(super) fn reap_later(&mut self, keeper: Child) {
        self.exiting = Some(keeper);
    }

    fn reap(&mut self) {
        if let Some(mut keeper) = self.exiting.take() {
            let _ = keeper.wait();
        }
    }

    /// Runs `acquire`, and dismisses the keeper if that takes long.
    pub(super) async fn beside<T>(&mut self, acquire: impl Future<Output = T>) -> T {
        let mut acquire = pin!(acquire);
        if let Ok(output) = timeout(LIMIT, &mut acquire).await {
            return output;
        }
        self.dismiss();
        acquire.await
    }

    /// Ends the keeper and its launcher.
    fn dismiss(&mut self) {
        let Some(IdleKeeper { mut keeper, socket, .. }) = self.idle.take() else { return };
        drop(socket);
        let _ = kill(Pid::from_raw(keeper.id().cast_signed()), Signal::SIGCONT);
        let _ = keeper.wait();
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        self.dismiss();
        self.reap();
    }
}
