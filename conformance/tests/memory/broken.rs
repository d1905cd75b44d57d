//! Memory with one mistake each, of the kinds that lock libraries have shipped.

use std::{
    collections::HashMap,
    fmt,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::join_all};
use lease_conformance::{Target, Verdict, run_matching};
use lease_core::{
    Client, Error, FencingToken, Handle, Holder, Lease, LostHandler, Name, Note, Options, Status,
    Store, Subscription, async_trait,
    store::{
        Answer, Claim, Claimed, Feed, GrantId, Granted, NoteWrite, Operation, Page, Renewal, Scope,
        Terms, Wake,
    },
};
use leasehold::memory::MemoryStore;
use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mistake {
    CachedCheckAlive,
    DeadlineFromReply,
    OutageAsContention,
    TokensRestart,
    UnconditionalRelease,
    OwnershipByOwner,
    EarlyExpiry,
    ClaimNotAtomic,
    RetryDoesNotRestartExpiry,
    LateClaimApplies,
    NoteIgnoresVersion,
    ReleaseLeaksATask,
    WaitersSpin,
    RenewalRevives,
    ExpiredHolderWritesNote,
    ClaimRestartsRevoked,
    ClaimKeepsRevokedAlive,
    ListHasOnePage,
    DeletionIgnored,
    RevokeIgnoresToken,
    BatchRunsBackwards,
    WatchKeepsOnlyTheLatest,
}

use Mistake::*;

#[tokio::test(flavor = "multi_thread")]
async fn each_mistake_fails_the_case_that_is_about_it() {
    let expected = [
        (CachedCheckAlive, "a_blocked_runtime_is_not_alive", "first check"),
        (DeadlineFromReply, "a_grant_that_arrives_late_is_never_alive", "alive beside B"),
        (OutageAsContention, "an_outage_is_not_contention", "a cut gave Ok(false)"),
        (TokensRestart, "tokens_rise_across_release_expiry_and_restart", "do not rise"),
        (
            UnconditionalRelease,
            "a_late_release_spares_the_successor",
            "acquired a name that is held",
        ),
        (OwnershipByOwner, "the_owner_is_only_a_label", "acquired a name that is held"),
        (EarlyExpiry, "a_dead_holder_is_replaced_soon_after_its_ttl", "replaced after"),
        (ClaimNotAtomic, "one_of_many_racers_wins", "racers won"),
        (RetryDoesNotRestartExpiry, "a_retried_claim_restarts_the_expiry", "after the retry"),
        (LateClaimApplies, "a_claim_that_arrives_after_its_withdrawal", "refused a free name"),
        (NoteIgnoresVersion, "a_late_note_does_not_undo_a_newer_one", "older"),
        (ReleaseLeaksATask, "many_acquires_leave_no_task", "went from"),
        (WaitersSpin, "a_herd_of_waiters", "a storm"),
        (RenewalRevives, "a_renewal_does_not_revive_an_expired_grant", "gave Renewed"),
        (ExpiredHolderWritesNote, "an_expired_grant_cannot_write_the_note", "gave Written"),
        (ClaimRestartsRevoked, "does_not_restart_a_revoked_grant", "answered with Granted"),
        (ClaimKeepsRevokedAlive, "does_not_restart_a_revoked_grant", "from expiring"),
        (ListHasOnePage, "a_list_has_every_page", "1000 of 1100"),
        (DeletionIgnored, "a_holder_whose_record_vanishes", "B"),
        (RevokeIgnoresToken, "random_operations", "answered true, and the rules false"),
        (BatchRunsBackwards, "a_batch_answers_each_item", "in order"),
        (WatchKeepsOnlyTheLatest, "a_watch_misses_no_change", "came next"),
    ];
    let runs = expected.map(|(mistake, case, symptom)| async move {
        let broken = Broken { mistake, store: MemoryStore::new(), last: Arc::default() };
        let report = run_matching(Arc::new(broken), case).await;
        println!("{mistake:?}: {:?}", report.outcomes[0].verdict);
        let verdict = &report.outcomes[0].verdict;
        assert!(matches!(verdict, Verdict::Failed(why) if why.contains(symptom)), "{mistake:?}");
    });
    join_all(runs).await;
}

/// Memory takes no batches, so this is where that case is seen to pass without a server.
#[tokio::test(flavor = "multi_thread")]
async fn a_batch_that_runs_in_order_passes() {
    let store = Broken { mistake: ListHasOnePage, store: MemoryStore::new(), last: Arc::default() };
    let report = run_matching(Arc::new(store), "a_batch_answers_each_item").await;
    assert!(report.passed(), "{report}");
}

#[derive(Clone)]
struct Broken {
    mistake: Mistake,
    store: MemoryStore,
    /// The latest grant of each name.
    last: Arc<Mutex<HashMap<Name, (Claim, Granted)>>>,
}

impl Broken {
    fn last(&self, name: &Name) -> Option<(Claim, Granted)> {
        self.last.lock().get(name).cloned()
    }

    /// Grants the name to `claim` again, if its grant has expired and nobody has come since.
    async fn revive(&self, claim: &Claim) -> Result<(), Error> {
        if self.last(&claim.name).is_some_and(|(last, _)| last == *claim) {
            self.store.claim(claim, &Terms::default()).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Target for Broken {
    async fn connect(&self, _: Option<SocketAddr>) -> anyhow::Result<Arc<dyn Store>> {
        Ok(Arc::new(self.clone()))
    }

    fn takes_load(&self) -> bool {
        true
    }

    fn notices_deletion(&self) -> bool {
        true
    }

    async fn delete(&self, name: &Name) -> anyhow::Result<()> {
        self.store.delete(name);
        Ok(())
    }

    fn lease(
        &self,
        store: Arc<dyn Store>,
        client: &Client,
        name: &Name,
        options: &Options,
    ) -> anyhow::Result<Arc<dyn Lease>> {
        let handle = client.lease_with(name, options)?;
        let held = Arc::new(AtomicBool::new(false));
        let flag = held.clone();
        handle.on_lost(Box::new(move |_| flag.store(false, SeqCst))).detach();
        let deadline = Mutex::new(None);
        Ok(Arc::new(BrokenLease { mistake: self.mistake, handle, store, held, deadline }))
    }
}

#[async_trait]
impl Store for Broken {
    async fn claim(&self, claim: &Claim, terms: &Terms) -> Result<Claimed, Error> {
        let (mut claim, mut terms) = (claim.clone(), terms.clone());
        match (self.mistake, self.last(&claim.name)) {
            (EarlyExpiry, _) => claim.ttl = claim.ttl * 95 / 100,
            (OwnershipByOwner, Some((last, _))) if last.owner == claim.owner => claim = last,
            (RetryDoesNotRestartExpiry, Some((last, granted))) if last == claim => {
                return Ok(Claimed::Granted(granted));
            }
            (ClaimRestartsRevoked, Some((last, granted))) if last == claim => {
                return Ok(Claimed::Granted(granted));
            }
            (ClaimKeepsRevokedAlive, Some((last, _))) if last == claim => {
                self.store.release(&claim, false).await?;
                if let Claimed::Granted(new) = self.store.claim(&claim, &terms).await? {
                    self.store.revoke(&claim.name, new.token).await?;
                }
            }
            (DeletionIgnored, _) => terms.last_holder = None,
            (ClaimNotAtomic, _) if self.store.read(&claim.name).await?.holder.is_none() => {
                tokio::time::sleep(Duration::from_millis(5)).await;
                self.store.delete(&claim.name);
            }
            _ => {}
        }
        let mut claimed = self.store.claim(&claim, &terms).await?;
        if let Claimed::Granted(granted) = &mut claimed {
            let mut last = self.last.lock();
            if self.mistake == TokensRestart {
                // Counted for as long as one client keeps coming back.
                let count = last.get(&claim.name).map_or(0, |(_, granted)| granted.token.get());
                granted.token = FencingToken::new(count % 2 + 1)?;
            }
            last.insert(claim.name.clone(), (claim, granted.clone()));
        }
        Ok(claimed)
    }

    async fn release(&self, claim: &Claim, unsettled: bool) -> Result<(), Error> {
        if self.mistake == ReleaseLeaksATask {
            tokio::spawn(std::future::pending::<()>());
        }
        match (self.mistake, self.last(&claim.name)) {
            (UnconditionalRelease, Some((last, _))) => self.store.release(&last, false).await,
            _ => self.store.release(claim, unsettled && self.mistake != LateClaimApplies).await,
        }
    }

    async fn write_note(&self, claim: &Claim, note: &Note) -> Result<NoteWrite, Error> {
        let mut note = note.clone();
        if self.mistake == NoteIgnoresVersion {
            note.version = self.store.read(&claim.name).await?.note.version + 1;
        }
        if self.mistake == ExpiredHolderWritesNote {
            self.revive(claim).await?;
        }
        self.store.write_note(claim, &note).await
    }

    async fn wait(&self, _: &Claim, _: &Holder) -> Result<Wake, Error> {
        let spins = self.mistake == WaitersSpin;
        Ok(Wake::Poll(if spins { Duration::from_millis(2) } else { Wake::POLL_INTERVAL }))
    }

    async fn renew(&self, claim: &Claim) -> Result<Renewal, Error> {
        if self.mistake == RenewalRevives {
            self.revive(claim).await?;
        }
        self.store.renew(claim).await
    }

    async fn read(&self, name: &Name) -> Result<Status, Error> {
        self.store.read(name).await
    }

    async fn revoke(&self, name: &Name, token: FencingToken) -> Result<bool, Error> {
        let latest = self.last(name).filter(|_| self.mistake == RevokeIgnoresToken);
        self.store.revoke(name, latest.map_or(token, |(_, granted)| granted.token)).await
    }

    fn batch_size(&self) -> usize {
        if matches!(self.mistake, BatchRunsBackwards | ListHasOnePage) { 16 } else { 1 }
    }

    async fn batch(&self, operations: &[Operation]) -> Result<Vec<Result<Answer, Error>>, Error> {
        let mut answers = Vec::new();
        if self.mistake == BatchRunsBackwards {
            for operation in operations.iter().rev() {
                answers.insert(0, operation.run_on(self).await);
            }
        } else {
            for operation in operations {
                answers.push(operation.run_on(self).await);
            }
        }
        Ok(answers)
    }

    async fn watch(&self, scope: &Scope) -> Result<Option<Feed>, Error> {
        let feed = self.store.watch(scope).await?;
        if self.mistake != WatchKeepsOnlyTheLatest {
            return Ok(feed);
        }
        Ok(feed.map(|Feed { current, changes, is_complete }| {
            let latest = changes.ready_chunks(100).map(|mut waiting| waiting.pop().unwrap());
            Feed { current, changes: latest.boxed(), is_complete }
        }))
    }

    async fn advance(&self, name: &Name, past: FencingToken) -> Result<(), Error> {
        self.store.advance(name, past).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page, Error> {
        let mut page = self.store.list(prefix, cursor).await?;
        if self.mistake == ListHasOnePage {
            page.entries.truncate(1000);
        }
        Ok(page)
    }

    async fn preflight(&self, name: &Name) -> Result<(), Error> {
        Store::preflight(&self.store, name).await
    }
}

impl fmt::Display for Broken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "memory with {:?}", self.mistake)
    }
}

struct BrokenLease {
    mistake: Mistake,
    handle: Handle,
    store: Arc<dyn Store>,
    held: Arc<AtomicBool>,
    deadline: Mutex<Option<Instant>>,
}

#[async_trait]
impl Lease for BrokenLease {
    async fn acquire_with_token(&self) -> Result<Option<FencingToken>, Error> {
        let token = match self.mistake {
            OutageAsContention => self.handle.acquire_with_token().await.unwrap_or(None),
            DeadlineFromReply => {
                let (name, ttl) = (self.handle.name().clone(), self.handle.ttl());
                let claim = Claim { name, id: GrantId::random(), owner: "a".into(), ttl };
                let Claimed::Granted(granted) = self.store.claim(&claim, &Terms::default()).await?
                else {
                    return Ok(None);
                };
                *self.deadline.lock() = Some(Instant::now() + ttl * 9 / 10);
                Some(granted.token)
            }
            _ => self.handle.acquire_with_token().await?,
        };
        self.held.store(token.is_some(), SeqCst);
        Ok(token)
    }

    fn check_alive(&self) -> bool {
        match self.mistake {
            CachedCheckAlive => self.held.load(SeqCst),
            DeadlineFromReply => Some(Instant::now()) < *self.deadline.lock(),
            _ => self.handle.check_alive(),
        }
    }

    async fn release(&self) -> Result<(), Error> {
        self.held.store(false, SeqCst);
        self.handle.release().await
    }

    fn on_lost(&self, handler: LostHandler) -> Subscription {
        self.handle.on_lost(handler)
    }
}
