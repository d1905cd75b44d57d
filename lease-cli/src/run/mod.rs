//! `lease run`, which is three processes:
//!
//! ```text
//! lease run      in the shell's job        holds the lease, and passes on each new deadline
//! └─ keeper      in a session of its own   ends CMD and its descendants by the latest deadline
//!    └─ CMD      in the shell's job
//! ```
//!
//! Whatever kills or stops the job misses the keeper, which needs neither the store nor the wrapper
//! to act. If the keeper dies instead, the wrapper adopts its orphans and kills them.

mod channel;
mod keeper;
mod launcher;
#[cfg(target_os = "linux")]
mod linux;
// Linux compiles it with the tests, so that it keeps up.
#[cfg(any(test, not(target_os = "linux")))]
#[cfg_attr(target_os = "linux", expect(dead_code))]
mod portable;
mod schedule;
mod signals;
mod standby;
mod terminal;
mod wrapper;

use std::pin::pin;

use leasehold::{
    Client, LockGuard,
    once::{Done, check_store},
};

#[cfg(target_os = "linux")]
use self::linux as platform;
#[cfg(not(target_os = "linux"))]
use self::portable as platform;
use self::{signals::Signals, standby::Standby};
use crate::{
    args::Run,
    block_on,
    contend::Contender,
    exit::{self, Failure, Outcome},
    note::NoteFile,
};

/// Runs the keeper, if that is what this process was started as.
pub(crate) fn run_as_keeper() -> Option<Outcome> {
    (std::env::args_os().nth(1)? == keeper::ARGUMENT).then(keeper::main)
}

pub(crate) fn run(
    connect: impl Future<Output = Result<Client, Failure>> + Send + 'static,
    args: Run,
) -> Outcome {
    if args.contend.names.len() > 1 && (args.once.is_some() || args.note_file.is_some()) {
        return Err(Failure::new(exit::USAGE, "--once and --note-file take only one name"));
    }
    let mut signals = Signals::catch().map_err(Failure::system("catch signals"))?;
    let outcome = block_on(contend(connect, &args, &mut signals));
    outcome.inspect(|&status| signals.die_if_interrupted(status))
}

/// Gets the lease and runs the command, and with `--restart` does so again after each loss.
async fn contend(
    connect: impl Future<Output = Result<Client, Failure>> + Send + 'static,
    args: &Run,
    signals: &mut Signals,
) -> Outcome {
    let mut standby = Standby::start();
    // On a task, because loading credentials can block.
    let connected = standby.beside(signals.interrupting(tokio::spawn(connect))).await?;
    let client = connected.map_err(Failure::system("connect"))??;
    let contender = Contender::new(&client, &args.contend)?;
    loop {
        let acquired = signals.interrupting(acquire(&contender, args));
        let mut was_stopped = false;
        let (outcome, guard) = match standby.beside(acquired).await.flatten() {
            Ok(guard) => {
                let work = work(&contender, &guard, args, &mut standby, signals, &mut was_stopped);
                (work.await, Some(guard))
            }
            Err(failure) => (Err(failure), None),
        };
        // Report why it ended first, because a silent store makes the release slow.
        let status = outcome.unwrap_or_else(Failure::report);
        contender.release(guard).await;
        if !(was_stopped && args.restart) || signals.have_asked_to_end() {
            return Ok(status);
        }
        contender.inform("contending again, to restart the command");
    }
}

/// Gets the lease. A store that is unfit for `--once` is refused before the wait if it answers then,
/// and otherwise after it.
async fn acquire(contender: &Contender<'_>, args: &Run) -> Result<LockGuard, Failure> {
    let mut acquired = pin!(contender.acquire());
    if args.once.is_none() || args.allow_repeat {
        return acquired.await;
    }
    let check = || check_store(contender.client(), "or add --allow-repeat");
    let guard = tokio::select! {
        biased;
        fit = check() => return fit.map(|()| acquired)?.await,
        guard = &mut acquired => guard?,
    };
    guard.run(check()).await??;
    Ok(guard)
}

/// It sets `was_stopped` if the command was ended because the lease was lost.
async fn work(
    contender: &Contender<'_>,
    guard: &LockGuard,
    args: &Run,
    standby: &mut Standby,
    signals: &mut Signals,
    was_stopped: &mut bool,
) -> Outcome {
    let mut once = None;
    if let Some(key) = &args.once {
        let done = Done::read(guard.exclusive()?)?;
        if done.has(key) {
            contender
                .inform(format_args!("{key:?} is already done under {:?}; skipping", guard.name()));
            return Ok(0);
        }
        once = Some((key, done));
    }
    let note = args.note_file.as_ref().map(|path| NoteFile::write(path, guard)).transpose()?;
    let status = wrapper::supervise(&contender.lock, guard, &args.command, standby, signals).await;
    let status = status.inspect_err(|failure| *was_stopped = failure.status == exit::LOST)?;
    // A command that failed may have left half a note.
    if let Some(note) = note.filter(|_| status == 0) {
        note.store(guard).await?;
    }
    if let Some((key, done)) = once.filter(|_| status == 0) {
        done.record(key, contender.client(), guard.exclusive()?).await?;
    }
    Ok(status)
}
