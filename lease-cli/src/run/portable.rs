//! Supervision with POSIX alone, for systems other than Linux; `linux.rs` explains each item.
//!
//! Nothing can adopt orphans here, so the command gets a process group, and that is what is killed.

use std::{io, path::PathBuf, time::Duration};

use leasehold::Moment;
use nix::{
    sys::signal::{SigSet, Signal, killpg},
    unistd::{Pid, getpid},
};

use super::{signals::Caught, terminal::Terminal};

pub(super) const COMMAND_LEAVES_JOB: bool = true;

pub(super) fn own_binary() -> io::Result<PathBuf> {
    std::env::current_exe()
}

pub(super) fn become_keeper() -> io::Result<()> {
    Ok(())
}

pub(super) fn become_command(job: Pid) -> io::Result<()> {
    if let Some(terminal) = Terminal::open().filter(|terminal| terminal.is_with(job)) {
        terminal.give_to(getpid());
    }
    Ok(())
}

/// There is no safe way to ask. The BSDs and macOS discard an ignored signal even if it is blocked.
pub(super) fn ignored_signals() -> io::Result<SigSet> {
    Ok(SigSet::empty())
}

pub(super) fn signal_reader(set: SigSet) -> io::Result<impl FnMut() -> Option<Caught>> {
    Ok(move || Some(Caught { signal: set.wait().ok()?, typed: false }))
}

/// No timer counts suspend, so the keeper sleeps in short stretches and reads the clock.
pub(super) struct Alarm;

impl Alarm {
    pub(super) const LONGEST_SLEEP: Duration = Duration::from_millis(20);

    pub(super) fn new() -> io::Result<Self> {
        Ok(Self)
    }

    pub(super) fn set(&mut self, _: Moment) {}
}

/// The command's process group.
pub(super) struct Tree(Option<Pid>);

impl Tree {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(None))
    }

    pub(super) fn adopt_orphans(&self) -> io::Result<()> {
        Ok(())
    }

    pub(super) fn set_command(&mut self, command: Pid) {
        self.0 = Some(command);
    }

    pub(super) fn signal(&self, signals: &[Signal]) {
        let Some(group) = self.0 else { return };
        for &signal in signals {
            let _ = killpg(group, signal);
        }
    }

    pub(super) fn is_gone(&self) -> bool {
        self.0.is_none_or(|group| killpg(group, None) == Err(nix::Error::ESRCH))
    }
}
