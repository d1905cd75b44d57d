//! What a case is given: a name of its own, and contenders for it whose networks it controls.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use lease_core::{
    Client, Clock, FencingToken, Guard, Handle, Holder, Lease, Loss, Name, Options, Store,
    store::{Claim, GrantId},
};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::{
    Route, Target,
    wire::{Proxy, Tap, Wire},
};

/// A sweep puts its fault on each of the first so many messages of an operation, in turn.
const SWEEP: usize = 8;
/// HTTP/2 frames share reads differently each time, so every round of a sweep can miss: one stalls
/// the message before the one that matters, and in the next there is a message fewer.
const PASSES: usize = 5;

#[derive(Clone)]
pub(crate) struct Cx {
    pub(crate) target: Arc<dyn Target>,
    pub(crate) name: Name,
    pub(crate) ttl: Duration,
    pub(crate) options: Options,
    pub(crate) clock: Option<Clock>,
}

/// A process, as the store sees it. `lease` and `handle` are two contenders; a case uses one.
pub(crate) struct Node {
    pub(crate) lease: Arc<dyn Lease>,
    pub(crate) handle: Handle,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) wire: Wire,
    losses: Arc<Mutex<Vec<(Instant, Loss)>>>,
    _proxy: Option<Proxy>,
}

impl Cx {
    pub(crate) fn new(target: Arc<dyn Target>, name: Name) -> Self {
        Self { ttl: target.ttl(), target, name, options: Options::new(), clock: None }
    }

    /// With a TTL so long that only a release can explain a free name.
    pub(crate) fn without_expiry(self) -> Self {
        Self { ttl: self.target.ttl() * 10, ..self }
    }

    pub(crate) fn renamed(&self, suffix: impl std::fmt::Display) -> Result<Self> {
        Ok(Self { name: Name::new(&format!("{}-{suffix}", self.name))?, ..self.clone() })
    }

    /// A bound on what should happen at once, with room for a retry on a busy machine.
    pub(crate) fn soon(&self) -> Duration {
        self.target.ttl() * 4
    }

    /// A bound on replacing a holder that has just died.
    pub(crate) fn takeover(&self) -> Duration {
        self.ttl + self.target.granularity() + self.target.ttl() / 2
    }

    pub(crate) fn options(&self, owner: &str) -> Options {
        self.options.clone().ttl(self.ttl).owner(owner)
    }

    pub(crate) fn claim(&self, owner: &str) -> Claim {
        Claim { name: self.name.clone(), id: GrantId::random(), owner: owner.into(), ttl: self.ttl }
    }

    /// A node that is already connected, so that the next message is the case's own.
    pub(crate) async fn node(&self, owner: &str) -> Result<Node> {
        let wire = Wire::default();
        let (store, proxy): (Arc<dyn Store>, _) = match self.target.route() {
            Route::Tcp(address) => {
                let proxy = Proxy::start(address, wire.clone()).await?;
                (self.target.connect(Some(proxy.address())).await?, Some(proxy))
            }
            Route::InProcess | Route::Opaque => {
                (Arc::new(Tap::new(self.target.connect(None).await?, wire.clone())), None)
            }
        };
        let clock = self.clock.clone().unwrap_or_else(|| store.clock());
        let client = Client::with_clock(store.clone(), clock);
        let options = self.options(owner);
        let handle = client.lease_with(&self.name, &options)?;
        handle.status().await?;

        let lease = self.target.lease(store.clone(), &client, &self.name, &options)?;
        let losses = Arc::<Mutex<Vec<_>>>::default();
        let log = losses.clone();
        lease
            .on_lost(Box::new(move |loss| log.lock().push((Instant::now(), loss.clone()))))
            .detach();
        Ok(Node { lease, handle, store, wire, losses, _proxy: proxy })
    }

    pub(crate) async fn nodes<const N: usize>(&self, owners: [&str; N]) -> Result<[Node; N]> {
        let nodes = try_join_all(owners.map(|owner| self.node(owner))).await?;
        Ok(nodes.try_into().ok().expect("one node for each owner"))
    }

    /// Runs `round` for each message number, each on a name of its own. A round says whether its
    /// fault hit what the case is about; one of them must, in one of a few passes.
    pub(crate) async fn sweep<F: Future<Output = Result<bool>>>(
        &self,
        round: impl Fn(Self, usize) -> F,
    ) -> Result<()> {
        let round = &round;
        for pass in 0..PASSES {
            let rounds = (0..SWEEP).map(move |n| async move {
                round(self.renamed(pass * SWEEP + n)?, n)
                    .await
                    .with_context(|| format!("with the fault on message {n}"))
            });
            if try_join_all(rounds).await?.contains(&true) {
                return Ok(());
            }
        }
        bail!("the fault never happened")
    }
}

impl Node {
    /// Acquires a name that must be free.
    pub(crate) async fn take(&self) -> Result<FencingToken> {
        let token = self.lease.acquire_with_token().await?;
        let token = token.with_context(|| format!("{} was refused a free name", self.owner()))?;
        ensure!(self.lease.check_alive(), "{} acquired, but is not alive", self.owner());
        Ok(token)
    }

    pub(crate) async fn is_refused(&self) -> Result<()> {
        ensure!(!self.lease.acquire().await?, "{} acquired a name that is held", self.owner());
        ensure!(!self.lease.check_alive(), "{} was refused, but is alive", self.owner());
        Ok(())
    }

    pub(crate) async fn wait(&self, limit: Duration) -> Result<Guard> {
        let guard = self.handle.wait_timeout(limit).await?.guard();
        guard.with_context(|| format!("{} had not got the lease after {limit:?}", self.owner()))
    }

    pub(crate) async fn holder(&self) -> Result<Option<Holder>> {
        Ok(self.handle.status().await?.holder)
    }

    pub(crate) fn losses(&self) -> Vec<(Instant, Loss)> {
        self.losses.lock().clone()
    }

    /// For a failure's message. It tells an overlap from a holder that starved and gave up in time.
    pub(crate) fn state(&self) -> String {
        let state = if self.lease.check_alive() { "is still alive" } else { "is no longer alive" };
        format!("{} {state}, and its losses are {:?}", self.owner(), self.losses())
    }

    /// Checks that the grant with `token` lasts for `duration` more.
    pub(crate) async fn keeps(&self, token: FencingToken, duration: Duration) -> Result<()> {
        sleep(duration).await;
        let why = self.losses().into_iter().find(|(_, loss)| loss.token == token);
        ensure!(
            why.is_none() && self.lease.check_alive(),
            "{} lost the lease: {why:?}",
            self.owner()
        );
        ensure!(self.lease.acquire_with_token().await? == Some(token), "the token changed");
        Ok(())
    }

    fn owner(&self) -> &str {
        self.handle.owner()
    }
}

/// Waits for something that nothing announces.
pub(crate) async fn eventually(
    limit: Duration,
    what: &str,
    holds: impl Fn() -> bool,
) -> Result<()> {
    let polling = async {
        while !holds() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(limit, polling).await.ok().with_context(|| format!("after {limit:?}, not true: {what}"))
}
