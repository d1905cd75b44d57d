//! Says what a wait is for: in a line that is kept up to date on a terminal, and otherwise at growing
//! intervals.

use std::{
    convert::Infallible,
    env,
    io::{self, Write},
    time::Duration,
};

use leasehold::{Lock, Obstacle};
use nix::unistd::{getpgrp, tcgetpgrp};
use tokio::time::{Instant, sleep};

use crate::{
    args::Contend,
    text::{escape, held_by, say, span},
};

/// Nothing is printed about a shorter wait.
const QUIET: Duration = Duration::from_millis(200);
/// A store that has not answered is given longer, because a distant one takes a few round trips.
const QUIET_FOR_AN_ANSWER: Duration = Duration::from_secs(2);
const FIRST_REMINDER: Duration = Duration::from_secs(10);
const ERASE_LINE: &str = "\r\x1b[K";

pub(super) struct Progress {
    began: Instant,
    spoke: bool,
    is_on_screen: bool,
}

impl Progress {
    pub(super) fn new(began: Instant) -> Self {
        Self { began, spoke: false, is_on_screen: false }
    }

    pub(super) async fn report(&mut self, lock: &Lock, args: &Contend) -> Infallible {
        loop {
            let is_due_soon = !self.spoke || self.is_on_screen;
            sleep(if is_due_soon { QUIET } else { self.began.elapsed().max(FIRST_REMINDER) }).await;
            let Some(line) = self.line(lock, args) else { continue };
            (self.spoke, self.is_on_screen) = (true, has_the_terminal());
            if self.is_on_screen {
                // Wrapping is off meanwhile, because a line that wraps cannot be erased.
                write(&format!("{ERASE_LINE}\x1b[?7llease: {}\x1b[?7h", escape(&line)));
            } else {
                say(line);
            }
        }
    }

    fn line(&self, lock: &Lock, args: &Contend) -> Option<String> {
        let (stats, waited) = (lock.stats(), self.began.elapsed());
        let obstacle = match stats.waiting_for {
            Some(Obstacle::Holder(holder)) => {
                format!("{} is {}", args.described("or"), held_by(&holder))
            }
            Some(Obstacle::Error(error)) if stats.last_contact.is_some() => error.to_string(),
            _ if waited < QUIET_FOR_AN_ANSWER => return None,
            Some(Obstacle::Error(error)) => error.to_string(),
            None => format!("{} has not answered yet", lock.handle().client()),
        };
        let limit = match args.wait {
            _ if args.no_wait => "briefly".into(),
            Some(limit) => format!("for up to {}", span(limit.saturating_sub(waited))),
            // Without `--wait`, a store that never answers ends the wait.
            None if stats.last_contact.is_none() => "for its first answer".into(),
            None => "with no time limit".into(),
        };
        let so_far = if self.spoke { format!(" ({} so far)", span(waited)) } else { String::new() };
        Some(format!("{obstacle}; waiting {limit}{so_far}"))
    }

    /// Whether it has said anything.
    pub(super) fn finish(self) -> bool {
        self.spoke
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_on_screen && has_the_terminal() {
            write(ERASE_LINE);
        }
    }
}

/// A job in the background must not write over the user's prompt.
fn has_the_terminal() -> bool {
    tcgetpgrp(io::stderr()) == Ok(getpgrp())
        && env::var_os("TERM").is_some_and(|term| term != "dumb")
}

fn write(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
