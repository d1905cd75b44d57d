//! The process that becomes CMD. It does what would need unsafe code between `fork` and `exec`.

use std::{
    ffi::OsString,
    io::{self, BufReader, ErrorKind},
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::Command,
};

use nix::{
    sys::signal::SigSet,
    unistd::{Pid, getppid},
};

use super::{
    channel::{self, Launch},
    platform,
};
use crate::exit::{self, Failure, Outcome};

pub(super) const PART: &str = "__launch";

/// `args` are the keeper's pid and the job's process group. Returns only if the command cannot start.
pub(super) fn main(mut args: impl Iterator<Item = OsString>) -> Outcome {
    let mut pid = || Some(Pid::from_raw(args.next()?.to_str()?.parse().ok()?));
    let (Some(keeper), Some(job)) = (pid(), pid()) else {
        return Err(Failure::new(exit::USAGE, "only `lease run` starts this"));
    };
    // The wrapper says why the keeper has gone, if that needs saying.
    let Some((stdin, Launch { program, args, env })) = wait_for_start() else {
        return Ok(exit::CANNOT_START);
    };
    let mut command = Command::new(&program);
    for (name, value) in env {
        command.env_remove(&name).envs(value.map(|value| (name, value)));
    }
    let error = match get_ready(keeper, job) {
        Ok(()) => command.args(args).stdin(stdin).exec(),
        Err(error) => io::Error::other(error),
    };
    let missing = error.kind() == ErrorKind::NotFound;
    let status = if missing { exit::NOT_FOUND } else { exit::CANNOT_START };
    Err(Failure::new(status, format_args!("cannot run {program:?}: {error}")))
}

fn wait_for_start() -> Option<(OwnedFd, Launch)> {
    let mut socket = BufReader::new(channel::parent().ok()?);
    let stdin = channel::receive_stdin(socket.get_ref()).ok()?;
    let launch = channel::read(&mut socket)?;
    channel::read(&mut socket).map(|()| (stdin, launch))
}

fn get_ready(keeper: Pid, job: Pid) -> io::Result<()> {
    platform::become_command(job)?;
    // From here on this process is killed if the keeper dies, but it may have died already.
    if getppid() != keeper {
        return Err(io::Error::other("its supervisor has gone"));
    }
    Ok(SigSet::empty().thread_set_mask()?)
}
