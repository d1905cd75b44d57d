//! The parent of CMD. It touches neither the store nor stderr, so nothing can block it.

use std::{
    io::{self, BufReader, Write},
    iter,
    os::unix::net::UnixStream,
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use leasehold::{Clock, Moment};
use nix::{
    libc::SIGTSTP,
    sys::{
        signal::{SigSet, Signal, kill},
        wait::waitpid,
    },
    unistd::{Pid, getpgid, getpgrp, getppid, setsid},
};
use rustix::{
    net::{SendFlags, send},
    process::{WaitOptions, wait},
};

use super::{
    channel::{self, Brief, Ending, Order, Report},
    launcher,
    platform::{self, Alarm, Tree},
    schedule::{Schedule, Step},
};
use crate::exit::{self, Outcome};

/// The argument that makes this program the keeper.
pub(super) const ARGUMENT: &str = "__keep";

/// The pauses between rounds of KILL. A round can miss a process that is forked during it.
pub(super) fn kill_pauses() -> impl Iterator<Item = Duration> {
    (0..).map(|round: u32| Duration::from_millis(1 << (round / 8).min(10)))
}

/// The round of KILL at which something is taken to be stuck, about two seconds in.
pub(super) const STUCK_ROUND: usize = 64;

struct Keeper {
    /// `None` only wakes the keeper: a child has changed state, or the timer has fired.
    events: Receiver<Option<Order>>,
    schedule: Schedule,
    alarm: Alarm,
    tree: Tree,
    /// The process group of the shell's job.
    job: Pid,
    wrapper: Pid,
    /// Whether this process has suspended the wrapper.
    suspended: bool,
    command: Pid,
    /// The socket to the launcher, until that has been told to start.
    launcher: Option<UnixStream>,
    /// Set when the command is reaped, after which its pid may be another's.
    status: Option<u8>,
}

pub(super) fn main() -> Outcome {
    let ending = match Keeper::start() {
        Ok(keeper) => keeper.keep(),
        Err(error) => Ending::Failed(error.to_string()),
    };
    send_report(&Report::Ended(ending), SendFlags::empty());
    Ok(0)
}

impl Keeper {
    /// If this fails, the command has not started and never will.
    fn start() -> io::Result<Self> {
        // A service manager signals every process. The wrapper decides what to do about it.
        SigSet::all().thread_block()?;
        platform::become_keeper()?;
        let wrapper = getppid();
        let stdin = channel::receive_stdin(io::stdin())?;
        let (mut tree, alarm) = (Tree::new()?, Alarm::new()?);
        tree.adopt_orphans()?;

        // The launcher stays in the session, and so has the terminal. This process leaves the session
        // and not only the group: as a parent in the same session it would be taken for the job's
        // shell, and on its exit the kernel would hang up a job that has a stopped process.
        let job = getpgrp();
        let (command, mut launcher) = launcher::start(stdin, job)?;
        tree.set_command(command);
        setsid()?;

        let mut orders = BufReader::new(io::stdin());
        let Some(Brief { command: launch, ttl, grace, deadline }) = channel::read(&mut orders)
        else {
            kill(command, Signal::SIGKILL).and_then(|()| waitpid(command, None))?;
            return Err(io::Error::other("the wrapper has no command to run"));
        };
        let schedule = Schedule::new(ttl, grace, Moment::from_nanos(deadline));
        // If this fails the launcher has died, and that is the command's status.
        let _ = launcher.write_all(&channel::line(&launch));

        let (sender, events) = mpsc::channel();
        let wake = sender.clone();
        thread::Builder::new().spawn(move || {
            while (Signal::SIGCHLD | Signal::SIGCONT).wait().is_ok() && wake.send(None).is_ok() {}
        })?;
        thread::Builder::new().spawn(move || {
            let orders = iter::from_fn(|| channel::read(&mut orders));
            // The socket closes when the wrapper dies.
            orders.chain([Order::Stop]).try_for_each(|order| sender.send(Some(order)))
        })?;

        Ok(Self {
            events,
            schedule,
            alarm,
            tree,
            job,
            wrapper,
            suspended: false,
            command,
            launcher: Some(launcher),
            status: None,
        })
    }

    fn keep(mut self) -> Ending {
        report(&Report::Started { pid: self.command.as_raw() });
        let (mut stop, mut stopped, mut strays) = (false, false, false);
        let mut kills = kill_pauses().enumerate();
        loop {
            let now = Clock::system().now();
            let step = self.schedule.step(now, stop);
            // Before reaping: a command that is found dead only now may have run until now.
            stopped |= self.status.is_none() && !matches!(step, Step::Wait { .. });
            let until = match step {
                Step::Wait { until } => until,
                Step::Term => {
                    self.tree.signal(&[Signal::SIGTERM, Signal::SIGCONT]);
                    continue;
                }
                Step::Kill => {
                    self.tree.signal(&[Signal::SIGKILL]);
                    let (round, pause) = kills.next().expect("the pauses never end");
                    if round == STUCK_ROUND {
                        report(&Report::Stuck);
                    }
                    now + pause
                }
            };
            self.alarm.set(until);
            if let Some(mut launcher) = self.launcher.take_if(|_| !stopped) {
                let _ = launcher.write_all(&channel::line(&()));
            }

            self.reap();
            if let Some(status) = self.status {
                if self.tree.is_gone() {
                    return if stopped {
                        Ending::Stopped
                    } else {
                        Ending::Finished { status, strays }
                    };
                }
                if !strays {
                    (stop, strays) = (true, true);
                    continue;
                }
            }

            let sleep = (until - Clock::system().now()).min(Alarm::LONGEST_SLEEP);
            let first = self.events.recv_timeout(sleep).ok();
            for order in first.into_iter().chain(self.events.try_iter()).flatten() {
                match order {
                    Order::Renewed { deadline } => {
                        self.schedule.renew(Moment::from_nanos(deadline))
                    }
                    Order::Signal { number, to_job } => self.pass_on(number, to_job),
                    Order::Stop => stop = true,
                }
            }
        }
    }

    fn pass_on(&self, number: i32, to_job: bool) {
        let has_it = to_job && getpgid(Some(self.command)) == Ok(self.job);
        if self.status.is_none() && !has_it {
            let _ = kill(self.command, Signal::try_from(number).ok());
        }
    }

    /// This process also adopts and reaps orphans.
    fn reap(&mut self) {
        let changes = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        while let Ok(Some((pid, change))) = wait(changes) {
            if pid.as_raw_pid() != self.command.as_raw() || self.status.is_some() {
                continue;
            }
            let exited = change.exit_status().map(|status| status as u8);
            self.status = exited.or(change.terminating_signal().map(exit::signalled));
            self.mirror_suspension(change.stopping_signal());
        }
    }

    /// A program that reads Ctrl-Z itself may suspend only itself. The shell watches the wrapper,
    /// and gives no prompt until that is suspended too.
    fn mirror_suspension(&mut self, stopped_by: Option<i32>) {
        let signal = match (stopped_by, getpgid(Some(self.command))) {
            (Some(_), Ok(group)) if group != self.job => {
                return report(&Report::Suspended { group: group.as_raw() });
            }
            (Some(SIGTSTP), _) => Signal::SIGTSTP,
            (None, _) if self.suspended => Signal::SIGCONT,
            _ => return,
        };
        self.suspended = signal == Signal::SIGTSTP;
        if getppid() == self.wrapper {
            let _ = kill(self.wrapper, signal);
        }
    }
}

/// The socket to the wrapper is this process's stdin.
fn send_report(report: &Report, flags: SendFlags) {
    let _ = send(io::stdin(), &channel::line(report), flags);
}

fn report(report: &Report) {
    // A wrapper that is stopped reads nothing, and must not hold this process up.
    send_report(report, SendFlags::DONTWAIT);
}
