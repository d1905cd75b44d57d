use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::stream::BoxStream;

use crate::{
    Busy, Client, Error, Expiry, FencingToken, Guard, Holder, Lease, LostHandler, Moment, Name,
    Stats, Status, Subscription,
    driver::{Driver, Settings},
    engine::WaitPolicy,
    request::Op,
    store::Scope,
    watch,
};

/// One contender for one name, on any store. [`Client::lease`] makes it.
///
/// Two handles are two contenders, even in one process; share one through an `Arc`. A handle has
/// one grant at a time, and that grant has at most one [`Guard`]. Dropping the handle releases a
/// grant that has no guard.
///
/// Its async methods need a tokio runtime with timers. Renewal runs on the runtime that acquired.
pub struct Handle {
    pub(crate) driver: Arc<Driver>,
}

/// The answer to an attempt that does not wait for ever.
#[derive(Debug)]
#[must_use = "dropping an Attempt releases the lease"]
pub enum Attempt {
    /// The lease is held.
    Acquired(Guard),
    /// Someone else has it: another handle, or another guard of this one.
    Busy(Busy),
}

impl Attempt {
    /// The guard, if the lease was acquired.
    pub fn guard(self) -> Option<Guard> {
        match self {
            Self::Acquired(guard) => Some(guard),
            Self::Busy(_) => None,
        }
    }
}

impl Handle {
    pub(crate) fn new(settings: Arc<Settings>, name: Name) -> Self {
        Self { driver: Driver::new(settings, name) }
    }

    /// The lease.
    pub fn name(&self) -> &Name {
        &self.driver.name
    }

    /// The label that others see while this handle holds.
    pub fn owner(&self) -> &str {
        &self.driver.settings.owner
    }

    /// The [TTL](crate::Options::ttl), or the store's [`horizon`](crate::Store::horizon) if that is shorter.
    pub fn ttl(&self) -> Duration {
        self.driver.timing().ttl
    }

    /// The [request timeout](crate::Options::request_timeout), or more if the store has lately been slow.
    pub fn request_timeout(&self) -> Duration {
        self.client().stretch(self.driver.timing().request_timeout)
    }

    /// The [grace period](crate::Options::grace).
    pub fn grace(&self) -> Duration {
        self.driver.timing().grace
    }

    /// The client that made this handle.
    pub fn client(&self) -> &Client {
        self.driver.client()
    }

    /// Waits for the lease, through outages too. It fails only on an error that is not
    /// [transient](Error::is_transient).
    ///
    /// Cancel safe: a claim that was already sent is withdrawn in the background.
    pub async fn wait(&self) -> Result<Guard, Error> {
        loop {
            if let Attempt::Acquired(guard) = self.attempt(WaitPolicy::Until(Moment::NEVER)).await?
            {
                return Ok(guard);
            }
        }
    }

    /// [`wait`](Self::wait), for `timeout` plus the requests then in flight and one last claim. If
    /// time runs out while the store is not answering, that is an error and not [`Attempt::Busy`].
    /// Cancel safe.
    pub async fn wait_timeout(&self, timeout: Duration) -> Result<Attempt, Error> {
        self.attempt(WaitPolicy::Until(self.driver.clock().now() + timeout)).await
    }

    /// Takes the lease if it is free now. It never waits for another holder or watches one, so on
    /// a store that expires nothing it takes two tries, [`Busy::retry_after`] apart, to replace a
    /// dead holder. Cancel safe.
    pub async fn try_acquire(&self) -> Result<Attempt, Error> {
        self.attempt(WaitPolicy::Try).await
    }

    /// [`Lease::acquire`] with a guard: it gives up on a live holder, but on a store that expires
    /// nothing it may watch for one TTL to replace a dead one. It suits a process that tries once
    /// and exits. Cancel safe.
    pub async fn acquire_guard(&self) -> Result<Attempt, Error> {
        self.attempt(WaitPolicy::Watch).await
    }

    async fn attempt(&self, policy: WaitPolicy) -> Result<Attempt, Error> {
        let driver = &self.driver;
        while let Some(grant) = driver.current() {
            if driver.adopt(&grant) {
                return Ok(Attempt::Acquired(Guard::new(driver, grant)));
            }
            let ended = match policy {
                WaitPolicy::Until(until) => {
                    let ended = driver.until(|| driver.end_of(&grant));
                    Box::pin(driver.clock().timeout_at(until, ended)).await
                }
                _ => driver.end_of(&grant),
            };
            if ended.is_none() {
                return Ok(Attempt::Busy(self.busy_with_own(grant.token)));
            }
        }
        Ok(match driver.contend(policy, true).await? {
            Ok(grant) => Attempt::Acquired(Guard::new(driver, grant)),
            Err(busy) => Attempt::Busy(busy),
        })
    }

    fn busy_with_own(&self, token: FencingToken) -> Busy {
        let holder = Holder {
            owner: self.owner().to_owned(),
            token: Some(token),
            since: None,
            renewed: None,
            ttl: Some(self.ttl()),
            revoked: false,
            expiry: Expiry::Unknown,
        };
        Busy { holder, retry_after: self.ttl() }
    }

    /// The holder and the note, by a linearizable read. Cancel safe.
    pub async fn status(&self) -> Result<Status, Error> {
        self.driver.call(Op::Read, || self.driver.store().read(self.name())).await
    }

    /// The status now, and again whenever the holder, its revocation or the note has changed.
    ///
    /// Where the store can notify, changes are pushed and no grant is missed, except that ZooKeeper
    /// merges changes that come during a read or a reconnect. Elsewhere it reads ten times a TTL and at
    /// least twice a second, so it can miss a shorter grant. A client's watches of one name share their
    /// requests.
    ///
    /// An outage yields one error, and the status again when it is over. So does falling 65,536
    /// changes behind. The stream never ends.
    pub fn watch(&self) -> BoxStream<'static, Result<Status, Error>> {
        watch::watch(self.client(), Scope::Name(self.name().clone()), Some(*self.driver.timing()))
    }

    /// This handle's state and counts, with no I/O.
    pub fn stats(&self) -> Stats {
        self.driver.stats()
    }

    /// Makes the store refuse the renewals of the grant with this token, and says whether that is
    /// the current grant. This is how a wedged holder is moved.
    ///
    /// The grant runs out as usual, so there is no overlap. At its next renewal the holder's
    /// [`stopping`](crate::View::stopping) fires; after the grant it sits out one TTL.
    ///
    /// If cancelled it may still apply. It is safe to repeat.
    pub async fn revoke(&self, token: FencingToken) -> Result<bool, Error> {
        self.driver.call(Op::Revoke, || self.driver.store().revoke(self.name(), token)).await
    }

    /// Makes every later token of this name greater than `past`, after a restore from backup or a
    /// move to another store. The current grant keeps its token.
    ///
    /// If cancelled it may still apply. It is safe to repeat.
    pub async fn advance(&self, past: FencingToken) -> Result<(), Error> {
        let most = FencingToken::MAX_ADVANCE;
        if past > most {
            let error =
                Error::invalid(format!("{past} leaves too few tokens; the limit is {most}"));
            return Err(self.client().explain(Op::Advance, self.name(), error));
        }
        self.driver.call(Op::Advance, || self.driver.store().advance(self.name(), past)).await
    }

    /// Proves that the store is reachable and that this name is writable now, whoever holds it.
    /// Call it at start, so that a bad set-up shows before the lease is needed. Cancel safe.
    pub async fn preflight(&self) -> Result<(), Error> {
        self.driver.call(Op::Preflight, || self.driver.store().preflight(self.name())).await
    }
}

#[async_trait]
impl Lease for Handle {
    async fn acquire_with_token(&self) -> Result<Option<FencingToken>, Error> {
        let _turn = self.driver.take_turn().await;
        let grant = match self.driver.current() {
            Some(grant) => Some(grant),
            None => self.driver.contend(WaitPolicy::Watch, false).await?.ok(),
        };
        // A `wait` on this handle may have won meanwhile.
        Ok(grant.or_else(|| self.driver.current()).map(|grant| grant.token))
    }

    #[inline]
    fn check_alive(&self) -> bool {
        self.driver.deadline().is_some()
    }

    async fn release(&self) -> Result<(), Error> {
        if let Some(release) = self.driver.current().and_then(|grant| self.driver.release(&grant)) {
            release.send().await?;
        }
        self.driver.finish_releases(Op::Release).await
    }

    fn on_lost(&self, handler: LostHandler) -> Subscription {
        self.driver.subscribe(handler)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Some(grant) = self.driver.current().filter(|grant| self.driver.adopt(grant)) {
            self.driver.release(&grant);
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("name", self.name())
            .field("owner", &self.owner())
            .field("client", self.client())
            .finish_non_exhaustive()
    }
}
