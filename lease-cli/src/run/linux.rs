//! What supervision asks of Linux. `portable.rs` has the same items.

use std::{collections::HashMap, fs, io, path::PathBuf, time::Duration};

use leasehold::Moment;
use nix::{
    libc::SI_KERNEL,
    sys::{
        prctl,
        signal::{SigEvent, SigSet, SigevNotify, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
        timer::{Expiration, Timer, TimerSetTimeFlags},
        wait::{Id, WaitPidFlag, waitid, waitpid},
    },
    time::ClockId,
    unistd::{Pid, getpid},
};

use super::signals::Caught;

/// In the shell's job the command shares the terminal with the rest of its pipeline or script.
pub(super) const COMMAND_LEAVES_JOB: bool = false;

/// This very binary, even if an upgrade has replaced the file during a long wait.
pub(super) fn own_binary() -> io::Result<PathBuf> {
    Ok("/proc/self/exe".into())
}

/// The name has no "lease" in it, so that killing `lease` by name spares the keeper.
pub(super) fn become_keeper() -> io::Result<()> {
    Ok(prctl::set_name(c"keeper")?)
}

/// If both supervisors are killed at once, the kernel kills at least the command itself.
pub(super) fn become_command(_job: Pid) -> io::Result<()> {
    Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
}

pub(super) fn ignored_signals() -> io::Result<SigSet> {
    let status = fs::read("/proc/self/status")?;
    let status = String::from_utf8_lossy(&status);
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = u128::from_str_radix(mask.unwrap_or("0").trim(), 16).map_err(io::Error::other)?;
    Ok(Signal::iterator().filter(|&signal| mask >> (signal as i32 - 1) & 1 == 1).collect())
}

/// A function that waits for the next of the blocked signals in `set`.
pub(super) fn signal_reader(set: SigSet) -> io::Result<impl FnMut() -> Option<Caught>> {
    let signals = SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC)?;
    Ok(move || {
        let info = signals.read_signal().ok()??;
        let signal = Signal::try_from(info.ssi_signo.cast_signed()).ok()?;
        // A hang-up comes from the kernel too, but to the session's leader alone.
        let has_key = matches!(signal, Signal::SIGINT | Signal::SIGQUIT);
        Some(Caught { signal, typed: has_key && info.ssi_code == SI_KERNEL })
    })
}

/// A kernel timer on the clock that counts suspend. It fires SIGCONT, which also starts this
/// process again if it has been stopped.
pub(super) struct Alarm(Timer);

impl Alarm {
    pub(super) const LONGEST_SLEEP: Duration = Duration::MAX;

    pub(super) fn new() -> io::Result<Self> {
        let ring = SigevNotify::SigevSignal { signal: Signal::SIGCONT, si_value: 0 };
        Ok(Self(Timer::new(ClockId::CLOCK_BOOTTIME, SigEvent::new(ring))?))
    }

    /// It repeats until it is set again, in case the process is stopped just after it first fires.
    pub(super) fn set(&mut self, moment: Moment) {
        let (first, again) = (moment - Moment::default(), Duration::from_millis(10));
        let rings = Expiration::IntervalDelayed(first.into(), again.into());
        // Only a time out of range is refused.
        let _ = self.0.set(rings, TimerSetTimeFlags::TFD_TIMER_ABSTIME);
    }
}

/// This process's descendants. It adopts their orphans, so none can leave, whatever group or
/// session it moves to.
pub(super) struct Tree {
    /// Children that it had before, from a shell that `exec`ed it. They are not the command's.
    strangers: Vec<Pid>,
}

impl Tree {
    /// Call it before starting any of them.
    pub(super) fn new() -> io::Result<Self> {
        if fs::read_link("/proc/self")? != getpid().to_string() {
            return Err(io::Error::other("/proc is of another PID namespace"));
        }
        let strangers = has_children().then(|| families().remove(&getpid())).flatten();
        Ok(Self { strangers: strangers.unwrap_or_default() })
    }

    /// Call it before the command starts.
    pub(super) fn adopt_orphans(&self) -> io::Result<()> {
        Ok(prctl::set_child_subreaper(true)?)
    }

    pub(super) fn set_command(&mut self, _: Pid) {}

    /// Signals parents before their children, so that none starts a child anew.
    pub(super) fn signal(&self, signals: &[Signal]) {
        let mut families = families();
        let mut pids = self.children(&mut families);
        while let Some(pid) = pids.pop() {
            for &signal in signals {
                let _ = kill(pid, signal);
            }
            pids.extend(families.remove(&pid).unwrap_or_default());
        }
    }

    /// Reaps, and says whether no descendant is left. A list of processes can miss one that is
    /// forking, but not the child that it descends from, which stays until it is reaped.
    pub(super) fn is_gone(&self) -> bool {
        if !has_children() {
            return true;
        }
        let children = self.children(&mut families());
        for &child in &children {
            let _ = waitpid(child, Some(WaitPidFlag::WNOHANG));
        }
        if self.strangers.is_empty() { !has_children() } else { children.is_empty() }
    }

    fn children(&self, families: &mut HashMap<Pid, Vec<Pid>>) -> Vec<Pid> {
        let mut children = families.remove(&getpid()).unwrap_or_default();
        children.retain(|child| !self.strangers.contains(child));
        children
    }
}

fn has_children() -> bool {
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    waitid(Id::All, peek) != Err(nix::Error::ECHILD)
}

/// The children of every process. Not every kernel has `/proc/PID/task/TID/children`.
fn families() -> HashMap<Pid, Vec<Pid>> {
    let mut families = HashMap::<_, Vec<_>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Some(parent) = fs::read(entry.path().join("stat")).ok().and_then(parent_in)
        {
            families.entry(parent).or_default().push(Pid::from_raw(pid));
        }
    }
    families
}

/// Reads `PID (NAME) STATE PARENT ...`, where a process can give itself any name.
fn parent_in(stat: Vec<u8>) -> Option<Pid> {
    let stat = String::from_utf8_lossy(&stat);
    stat.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok().map(Pid::from_raw)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_hides_a_process() {
        let stat = b"7 (\xff) S 1 (\n) R 42 7 7 0 -1".to_vec();
        assert_eq!(parent_in(stat), Some(Pid::from_raw(42)));
    }
}
