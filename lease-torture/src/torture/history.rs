//! What a run records. Times are nanoseconds of the machine's boot clock, which every process
//! shares and no fault touches.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Kind;

pub(super) type Nanos = u64;

pub(super) fn now() -> Nanos {
    lease_core::Clock::system().now().as_nanos()
}

/// One process. A worker that is killed is started again with the next `life` number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Process {
    pub(super) worker: usize,
    pub(super) life: u32,
}

/// One grant, even if a restored store issues its token to another process too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Grant {
    pub(super) by: Process,
    pub(super) lease: usize,
    pub(super) token: u64,
    #[serde(default)]
    pub(super) role: Role,
}

/// Beside whom a grant may hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Role {
    /// Nobody: it is a lease, a writer or a shard.
    #[default]
    Exclusive,
    /// Other readers.
    Reader,
    /// Permits for slots other than this one.
    Permit(u32),
}

impl Grant {
    /// Each lease protects a counter, and so does each of its slots. A reader has none.
    pub(super) fn counter(self) -> (usize, Role) {
        (self.lease, self.role)
    }
}

/// An event with two times happened at some instant from `asked` to `at`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Event {
    Granted { grant: Grant, asked: Nanos, at: Nanos },
    Checked { grant: Grant, asked: Nanos, at: Nanos, alive: bool },
    Ended { grant: Grant, at: Nanos, lost: bool },
    Told { grant: Grant, at: Nanos, why: String },
    Failed { by: Process, lease: usize, asked: Nanos, at: Nanos, transient: bool, why: String },
    Advanced { lease: usize, at: Nanos, past: u64 },
    // A note is the token of the grant that wrote it, and an empty one is 0.
    NoteRead { grant: Grant, asked: Nanos, at: Nanos, note: Option<u64> },
    NoteWritten { grant: Grant, asked: Nanos, at: Nanos },
    Revoked { lease: usize, token: u64, asked: Nanos, at: Nanos },
    HoldsExtraLeases { by: Process, at: Nanos },
    Wrote { grant: Grant, at: Nanos, value: u64 },
    Refused { grant: Grant, at: Nanos },
    Killed { process: Process, at: Nanos },
    Crashed { process: Process, at: Nanos },
    Fault(Fault),
    Healed { at: Nanos },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Fault {
    pub(super) kind: Kind,
    /// The worker, or else the store.
    pub(super) victim: Option<usize>,
    pub(super) from: Nanos,
    pub(super) to: Nanos,
    /// What was seen that shows it took effect.
    pub(super) proof: Option<String>,
    pub(super) excuses: Excuses,
}

/// What a restore or a wipe of a durable store may cause. Nothing excuses a lost update.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Excuses {
    pub(super) overlap: bool,
    pub(super) old_tokens: bool,
    /// Errors that are not transient.
    pub(super) errors: bool,
    /// A note or a revoke is undone. This also follows the loss of a store's unreplicated writes.
    pub(super) lost_writes: bool,
}

impl Excuses {
    pub(crate) const LOST_DATA: Self =
        Self { overlap: true, old_tokens: true, errors: true, lost_writes: true };
    /// The same, on a store whose tokens follow a clock.
    pub(crate) const LOST_GRANTS: Self = Self { old_tokens: false, ..Self::LOST_DATA };
    /// What is left of that on a store that waits out the grants that it has forgotten.
    pub(crate) const LOST_WRITES: Self =
        Self { overlap: false, old_tokens: false, errors: false, lost_writes: true };
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "worker {}'s token {} for lease {}", self.by.worker, self.token, self.lease)
    }
}
