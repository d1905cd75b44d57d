//! A keeper that has no command yet. It and its launcher load while the lease is being acquired.

use std::{io, os::unix::net::UnixStream, pin::pin, process::Child, time::Duration};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    signal::unix::{self, SignalKind},
    time::timeout,
};

use super::{channel, keeper, platform::Tree};

/// A longer wait for the lease is spent as one process, which nobody takes for a running command.
const LIMIT: Duration = Duration::from_millis(250);

pub(super) struct Standby {
    pub(super) keeper: Child,
    pub(super) socket: UnixStream,
    pub(super) child_changes: unix::Signal,
    pub(super) tree: Tree,
}

impl Standby {
    pub(super) fn start() -> io::Result<Self> {
        // Handling it also keeps the keeper from inheriting it ignored, and so losing the status.
        let (child_changes, tree) = (unix::signal(SignalKind::child())?, Tree::new()?);
        let (mut keeper, socket) = channel::child(keeper::PART)?;
        channel::send_stdin(&socket, io::stdin())?;
        Ok(Self { keeper: keeper.spawn()?, socket, child_changes, tree })
    }

    /// The standby if it is still there, or else a new one.
    pub(super) fn or_new(standby: Option<Self>) -> io::Result<Self> {
        let live =
            standby.and_then(|mut it| matches!(it.keeper.try_wait(), Ok(None)).then_some(it));
        live.map_or_else(Self::start, Ok)
    }

    /// Runs `acquire`, and dismisses the standby if that takes long.
    pub(super) async fn beside<T>(
        standby: &mut Option<Self>,
        acquire: impl Future<Output = T>,
    ) -> T {
        let mut acquire = pin!(acquire);
        if let Ok(output) = timeout(LIMIT, &mut acquire).await {
            return output;
        }
        Self::dismiss(standby);
        acquire.await
    }

    /// Ends a keeper that was not used, and its launcher.
    pub(super) fn dismiss(standby: &mut Option<Self>) {
        let Some(Self { mut keeper, socket, .. }) = standby.take() else { return };
        drop(socket);
        let _ = kill(Pid::from_raw(keeper.id().cast_signed()), Signal::SIGCONT);
        let _ = keeper.wait();
    }
}
