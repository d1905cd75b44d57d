//! Semaphores, shared and exclusive locks, and several names at once.
//!
//! The lease with the lock's own name is its *gate*. It orders all contenders and supplies their tokens.
//! A permit or a reader holds the gate only while it takes a *slot*, which is a lease with a derived name.
//! An exclusive holder keeps the gate, so that nobody else enters, and waits for the slots to empty.

mod enter;
mod exclusive;
mod slots;

use std::{sync::Arc, time::Duration};

use lease_core::{
    Attempt, Busy, Client, Error, ErrorKind, FencingToken, Handle, Holder, Moment, Obstacle,
    Options, Stats,
};
use parking_lot::Mutex;

use self::slots::Slots;
use crate::{
    LockGuard, LockView,
    mark::{Kind, MOST_SLOTS, Mark},
    names,
};

/// One contender for a semaphore, a shared or an exclusive lock, or several names at once.
///
/// Contenders are served in the order in which the store serves the waiters for a lease. A semaphore or a
/// shared lock can be held by several tasks at once: share it through an `Arc`. Making one does no I/O.
#[derive(Debug)]
pub struct Lock {
    /// One for each name, in the order in which they were given.
    gates: Vec<Gate>,
    /// What a permit or a reader wants the name to be marked as. An exclusive lock has none.
    wanted: Option<Mark>,
    /// The handle that was last used, and the holder that is in the way if that handle does not know.
    latest: Mutex<(Arc<Handle>, Option<Holder>)>,
}

#[derive(Debug)]
struct Gate {
    handle: Arc<Handle>,
    slots: Arc<Slots>,
}

/// The answer to an attempt that does not wait for ever.
#[derive(Debug)]
#[must_use = "dropping a LockAttempt releases the lock"]
pub enum LockAttempt {
    /// The lock is held.
    Acquired(LockGuard),
    /// This holder, or one of several, is in the way.
    Busy(Busy),
}

impl LockAttempt {
    /// The guard, if the lock was acquired.
    pub fn guard(self) -> Option<LockGuard> {
        match self {
            Self::Acquired(guard) => Some(guard),
            Self::Busy(_) => None,
        }
    }
}

/// What to do about a holder. Each is one of the ways to acquire a [`Handle`].
#[derive(Clone, Copy, PartialEq)]
enum Policy {
    Try,
    Watch,
    Until(Moment),
}

impl Policy {
    fn waits_at(self, now: Moment) -> bool {
        matches!(self, Self::Until(end) if now < end)
    }

    async fn apply(self, handle: &Handle) -> Result<Attempt, Error> {
        match self {
            Self::Try => handle.try_acquire().await,
            Self::Watch => handle.acquire_guard().await,
            Self::Until(Moment::NEVER) => handle.wait().await.map(Attempt::Acquired),
            Self::Until(end) => handle.wait_timeout(end - handle.client().clock().now()).await,
        }
    }
}

impl Lock {
    /// Up to `slots` holders at a time, from 1 to 65,536. Every contender must give the same number, and
    /// one that does not gets an error.
    pub fn semaphore(client: &Client, name: &str, slots: u32) -> Result<Self, Error> {
        if !(1..=MOST_SLOTS).contains(&slots) {
            return Err(Error::invalid(format!(
                "a semaphore has 1 to {MOST_SLOTS} slots, not {slots}"
            )));
        }
        Self::new(client, [name], Some(Mark::new(Kind::Semaphore, slots)))
    }

    /// A reader, which holds beside other readers and never beside an [`exclusive`](Self::exclusive)
    /// holder. Readers that come after a writer has begun to wait come behind it.
    pub fn shared(client: &Client, name: &str) -> Result<Self, Error> {
        Self::new(client, [name], Some(Mark::new(Kind::Shared, 1)))
    }

    /// A writer: a lease that also waits for the name's readers and permits to end.
    pub fn exclusive(client: &Client, name: &str) -> Result<Self, Error> {
        Self::new(client, [name], None)
    }

    /// All of these names, each as [`exclusive`](Self::exclusive), or none. They are taken in sorted
    /// order, so two such locks cannot deadlock.
    pub fn all(client: &Client, names: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, Error> {
        Self::new(client, names, None)
    }

    pub(crate) fn new(
        client: &Client,
        names: impl IntoIterator<Item: AsRef<str>>,
        wanted: Option<Mark>,
    ) -> Result<Self, Error> {
        let mut gates = Vec::<Gate>::new();
        for name in names {
            let name = names::checked(name.as_ref())?;
            if gates.iter().any(|gate| *gate.handle.name() == name) {
                continue;
            }
            let mut handle = client.lease_with(&name, &Options::new().for_recipe())?;
            let slots = Arc::new(Slots::new(&handle));
            if wanted.is_some() {
                let options = Options::new().for_recipe().owner(names::entering(handle.owner()));
                handle = client.lease_with(&name, &options)?;
            }
            gates.push(Gate { handle: Arc::new(handle), slots });
        }
        let first =
            gates.first().ok_or_else(|| Error::invalid("a lock needs at least one name"))?;
        Ok(Self { latest: Mutex::new((first.handle.clone(), None)), gates, wanted })
    }

    /// The handle of the lock's first name, for its settings and its status. Do not acquire through it.
    pub fn handle(&self) -> &Handle {
        &self.gates[0].handle
    }

    /// The account of the lease that this lock holds or is waiting for, with no I/O.
    pub fn stats(&self) -> Stats {
        let (handle, holder) = self.latest.lock().clone();
        let mut stats = handle.stats();
        stats.waiting_for = holder.map(Obstacle::Holder).or(stats.waiting_for);
        stats.last_contact = stats.last_contact.or(self.handle().stats().last_contact);
        stats
    }

    /// As [`Handle::wait`]. Cancel safe.
    pub async fn wait(&self) -> Result<LockGuard, Error> {
        loop {
            if let LockAttempt::Acquired(guard) = self.attempt(Policy::Until(Moment::NEVER)).await?
            {
                return Ok(guard);
            }
        }
    }

    /// As [`Handle::wait_timeout`]. Cancel safe.
    pub async fn wait_timeout(&self, timeout: Duration) -> Result<LockAttempt, Error> {
        self.attempt(Policy::Until(self.handle().client().clock().now() + timeout)).await
    }

    /// As [`Handle::try_acquire`]. It does wait its turn behind others that are just entering, for up to
    /// one request timeout. Cancel safe.
    pub async fn try_acquire(&self) -> Result<LockAttempt, Error> {
        self.attempt(Policy::Try).await
    }

    /// As [`Handle::acquire_guard`]. Cancel safe.
    pub async fn acquire_guard(&self) -> Result<LockAttempt, Error> {
        self.attempt(Policy::Watch).await
    }

    /// As [`Handle::run`].
    pub async fn run<F: Future>(
        &self,
        work: impl FnOnce(LockView) -> F,
    ) -> Result<F::Output, Error> {
        let guard = self.wait().await?;
        let output = guard.run(work(guard.view())).await;
        // A failure has been logged, and is retried in the background.
        let _ = guard.release().await;
        output
    }

    async fn attempt(&self, policy: Policy) -> Result<LockAttempt, Error> {
        let clock = self.handle().client().clock();
        loop {
            let attempt = match &self.wanted {
                Some(wanted) => self.enter(wanted, policy).await,
                None => self.exclude(policy).await,
            };
            match attempt {
                // A gate was lost on the way, or the store failed. The next round waits for that to pass.
                Err(error) if policy.waits_at(clock.now()) && passes(&error) => {
                    let ttl = self.handle().ttl();
                    clock.sleep(error.retry_after().unwrap_or(ttl / 100).min(ttl)).await;
                }
                Err(error) if error.kind() == ErrorKind::NotHeld => {
                    return Err(Error::new(ErrorKind::Unavailable, error.to_string()));
                }
                attempt => return attempt,
            }
        }
    }

    async fn take(&self, handle: &Arc<Handle>, policy: Policy) -> Result<Attempt, Error> {
        *self.latest.lock() = (handle.clone(), None);
        policy.apply(handle).await
    }
}

fn passes(error: &Error) -> bool {
    error.is_transient() || error.kind() == ErrorKind::NotHeld
}

/// Whether the store has `token` as that of a holder of `name` that is not revoked: a lease, a writer, a
/// reader or a permit. The answer can be stale by the time it is used, so this is no fence. Cancel safe.
pub async fn is_current(client: &Client, name: &str, token: FencingToken) -> Result<bool, Error> {
    let gate = client.lease(name)?;
    let status = gate.status().await?;
    if status.holder.is_some_and(|it| it.token == Some(token) && !it.revoked) {
        return Ok(true);
    }
    let (count, slots) =
        (Mark::read(gate.name(), &status.note.text)?.map_or(0, |it| it.slots), Slots::new(&gate));
    let has_token =
        |it: &Holder| !it.revoked && names::read_label(it).is_some_and(|label| label.1 == token);
    Ok(slots.holders(count).await?.iter().flatten().any(has_token))
}
