//! The process that becomes CMD. It is a fork of the keeper, since loading this program once more
//! would take a fifth of a short run.

use std::{
    io::{self, BufReader, ErrorKind},
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{self, Command},
};

use fork::{Fork, fork};
use nix::{
    sys::signal::SigSet,
    unistd::{Pid, getpid, getppid, setpgid},
};
use rustix::stdio::dup2_stdin;

use super::{
    channel::{self, Launch},
    platform,
};
use crate::exit::{self, Failure, Outcome};

/// Starts the launcher, and returns its pid and the socket to it. `job` is the process group of the
/// shell's job.
///
/// The caller must have only one thread: a lock that another held would stay locked in the fork.
pub(super) fn start(stdin: OwnedFd, job: Pid) -> io::Result<(Pid, UnixStream)> {
    let (keeper, (ours, theirs)) = (getpid(), UnixStream::pair()?);
    let Fork::Parent(launcher) = fork()? else {
        // Each side learns of the other's death when the last copy of its end is closed.
        drop(ours);
        process::exit(launch(theirs, stdin, keeper, job).unwrap_or_else(Failure::report).into());
    };
    let launcher = Pid::from_raw(launcher);
    if platform::COMMAND_LEAVES_JOB {
        setpgid(launcher, launcher)?;
    }
    Ok((launcher, ours))
}

/// Returns only if the command cannot start.
fn launch(socket: UnixStream, stdin: OwnedFd, keeper: Pid, job: Pid) -> Outcome {
    // This also closes the keeper's socket to the wrapper, which was the stdin until now.
    dup2_stdin(stdin).map_err(Failure::system("pass on its stdin"))?;
    // The wrapper says why the keeper has gone, if that needs saying.
    let Some(Launch { program, args, env }) = wait_for_start(socket) else {
        return Ok(exit::CANNOT_START);
    };
    let mut command = Command::new(&program);
    for (name, value) in env {
        command.env_remove(&name).envs(value.map(|value| (name, value)));
    }
    let error = match get_ready(keeper, job) {
        Ok(()) => command.args(args).exec(),
        Err(error) => io::Error::other(error),
    };
    let missing = error.kind() == ErrorKind::NotFound;
    let status = if missing { exit::NOT_FOUND } else { exit::CANNOT_START };
    Err(Failure::new(status, format_args!("cannot run {program:?}: {error}")))
}

fn wait_for_start(socket: UnixStream) -> Option<Launch> {
    let mut socket = BufReader::new(socket);
    let launch = channel::read(&mut socket)?;
    channel::read(&mut socket).map(|()| launch)
}

fn get_ready(keeper: Pid, job: Pid) -> io::Result<()> {
    platform::become_command(job)?;
    // From here on this process is killed if the keeper dies, but it may have died already.
    if getppid() != keeper {
        return Err(io::Error::other("its supervisor has gone"));
    }
    Ok(SigSet::empty().thread_set_mask()?)
}
