//! The lease holder's side of supervision: it sends deadlines to the keeper, and does the
//! keeper's work if the keeper dies.

use std::{ffi::OsString, io, pin::pin, process::Child, thread, time::Duration};

use futures_util::FutureExt;
use leasehold::{Lock, LockView, Moment, Stop};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    net::{UnixStream, unix::OwnedReadHalf},
    signal::unix,
    sync::mpsc,
};

use super::{
    channel::{self, Brief, Ending, Launch, Order, Report},
    keeper::{STUCK_ROUND, kill_pauses},
    platform::{Alarm, Tree},
    schedule::kill_time,
    signals::Signals,
    standby::{IdleKeeper, Standby},
    terminal::Terminal,
};
use crate::{
    contend::nesting,
    exit::{self, Failure, Outcome},
    text::say,
};

struct Wrapper {
    keeper: Child,
    orders: mpsc::UnboundedSender<Order>,
    reports: Lines<BufReader<OwnedReadHalf>>,
    child_changes: unix::Signal,
    /// Resumes this process before the deadline if it is stopped, as the keeper may have died.
    alarm: Alarm,
    tree: Tree,
    terminal: Option<Terminal>,
}

/// Runs `command` for as long as the grant holds. When this returns, nothing of it is left.
pub(super) async fn supervise(
    lock: &Lock,
    guard: &LockView,
    command: &[OsString],
    standby: &mut Standby,
    signals: &mut Signals,
) -> Outcome {
    let cannot_start =
        |why| Failure::new(exit::CANNOT_START, format_args!("cannot supervise the command: {why}"));
    let (lease, deadline) = (lock.handle(), guard.deadline().unwrap_or_default());
    let brief = Brief {
        command: launch(guard, command),
        ttl: lease.ttl(),
        grace: lease.grace(),
        deadline: deadline.as_nanos(),
    };
    let wrapper = standby.take().and_then(|it| Wrapper::start(it, &brief));
    let mut wrapper = wrapper.map_err(|error| cannot_start(error.to_string()))?;
    let ending = wrapper.follow(guard, lease.ttl(), deadline, signals).await;
    let ending = wrapper.clear_up(ending).await;
    standby.reap_later(wrapper.keeper);

    if let Some(terminal) = wrapper.terminal {
        terminal.restore(!matches!(ending, Some(Ending::Finished { status: ..=128, .. })));
    }
    let why = match ending {
        Some(Ending::Finished { status, strays }) => {
            if strays {
                say("the command left processes running, which were stopped");
            }
            return Ok(status);
        }
        Some(Ending::Failed(why)) => return Err(cannot_start(why)),
        None if guard.check_alive() => "the keeper process died".into(),
        _ => why_stopped(lock, guard),
    };
    Err(Failure::new(exit::LOST, format_args!("{why}; the command was stopped")))
}

fn launch(guard: &LockView, command: &[OsString]) -> Launch {
    let tokens: Vec<_> = guard.tokens().map(|(_, token)| token.to_string()).collect();
    let env = [
        ("LEASE_NAME", Some(guard.name().to_string())),
        ("LEASE_TOKEN", Some(guard.token().to_string())),
        ("LEASE_TOKENS", Some(tokens.join(" "))),
        ("LEASE_SLOT", guard.slot().map(|slot| slot.to_string())),
        (nesting::HELD, Some(nesting::held_with(guard))),
    ];
    let (program, args) = command.split_first().expect("the command is a required argument");
    let env = env.map(|(name, value)| (name.into(), value)).into();
    Launch { program: program.clone(), args: args.to_vec(), env }
}

fn why_stopped(lock: &Lock, guard: &LockView) -> String {
    if let Some(loss) = guard.lost().now_or_never() {
        return loss.to_string();
    }
    let what = format!("lease {:?} with token {}", guard.name(), guard.token());
    match (guard.stopping().now_or_never(), lock.stats().last_error) {
        (Some(Stop::Revoked), _) => format!("{what} was revoked"),
        (_, Some(error)) => format!("{what} was not renewed in time ({error})"),
        (_, None) => format!("{what} was not renewed in time"),
    }
}

impl Wrapper {
    fn start(idle: IdleKeeper, brief: &Brief) -> io::Result<Self> {
        let IdleKeeper { keeper, socket, child_changes, tree } = idle;
        tree.adopt_orphans()?;
        let (terminal, mut alarm) = (Terminal::open(), Alarm::new()?);
        alarm.set(kill_time(brief.ttl, Moment::from_nanos(brief.deadline)));
        socket.set_nonblocking(true)?;
        let (reports, mut socket) = UnixStream::from_std(socket)?.into_split();

        // Nothing fails from here on: the command may be running, and must be supervised.
        let (orders, mut queue) = mpsc::unbounded_channel();
        let brief = channel::line(brief);
        tokio::spawn(async move {
            socket.write_all(&brief).await?;
            while let Some(order) = queue.recv().await {
                socket.write_all(&channel::line(&order)).await?;
            }
            io::Result::Ok(())
        });
        let reports = BufReader::new(reports).lines();
        Ok(Self { keeper, orders, reports, child_changes, alarm, tree, terminal })
    }

    /// Follows the keeper to its last report. `None` if it dies first, or the grant is lost.
    async fn follow(
        &mut self,
        guard: &LockView,
        ttl: Duration,
        mut deadline: Moment,
        signals: &mut Signals,
    ) -> Option<Ending> {
        let mut stopping = pin!(guard.stopping().fuse());
        let mut started = false;
        loop {
            let order = tokio::select! {
                biased;
                _ = guard.ended() => return None,
                Some(later) = guard.renewed(deadline) => {
                    deadline = later;
                    self.alarm.set(kill_time(ttl, later));
                    Order::Renewed { deadline: later.as_nanos() }
                }
                _ = &mut stopping => Order::Stop,
                caught = signals.next() => {
                    Order::Signal { number: caught.signal as i32, to_job: caught.typed && started }
                }
                report = next_report(&mut self.reports) => {
                    started = true;
                    match report? {
                        Report::Started { pid } => self.tree.set_command(Pid::from_raw(pid)),
                        Report::Suspended { group } => {
                            self.terminal.iter().for_each(|t| t.suspend_with(Pid::from_raw(group)));
                        }
                        Report::Stuck => warn_of_survivors(),
                        Report::Ended(ending) => return Some(ending),
                    }
                    continue;
                }
                _ = self.child_changes.recv() => {
                    // In case the change is that someone has stopped it.
                    let _ = kill(Pid::from_raw(self.keeper.id().cast_signed()), Signal::SIGCONT);
                    continue;
                }
            };
            let _ = self.orders.send(order);
        }
    }

    /// Kills whatever the keeper has not, with no grace: a successor may be running already.
    async fn clear_up(&mut self, mut ending: Option<Ending>) -> Option<Ending> {
        // First, so that it does not report the command's death as a normal exit.
        let _ = self.keeper.kill();
        match ending {
            Some(Ending::Finished { .. }) => return ending,
            None => self.tree.signal(&[Signal::SIGKILL]),
            Some(_) => {}
        }
        let _ = self.keeper.wait();
        // If this process was stopped, the command may have finished in time long ago.
        while let Some(report) = next_report(&mut self.reports).await {
            match report {
                Report::Started { pid } => self.tree.set_command(Pid::from_raw(pid)),
                Report::Ended(reported) => ending = Some(reported),
                _ => {}
            }
        }
        // A report that was read only now can also say that nothing is left to kill.
        let is_gone = matches!(ending, Some(Ending::Finished { .. } | Ending::Stopped));
        for (round, pause) in kill_pauses().enumerate() {
            if is_gone || self.tree.is_gone() {
                break;
            }
            self.tree.signal(&[Signal::SIGKILL]);
            if round == STUCK_ROUND {
                warn_of_survivors();
            }
            tokio::time::sleep(pause).await;
        }
        ending
    }
}

/// Cancel safe.
async fn next_report(reports: &mut Lines<BufReader<OwnedReadHalf>>) -> Option<Report> {
    serde_json::from_str(&reports.next_line().await.ok()??).ok()
}

/// On a thread, since stderr can block.
fn warn_of_survivors() {
    let why = "a process has outlived KILL (it is another user's, or stuck in the kernel); waiting";
    let _ = thread::Builder::new().spawn(move || say(why));
}
