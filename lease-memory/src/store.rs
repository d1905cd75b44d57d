use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use lease_core::{
    Clock, Error, ErrorKind, FencingToken, Health, Holder, Name, Note, Status, Store, async_trait,
    rules::Now,
    store::{
        Claim, Claimed, Feed, GrantId, NoteWrite, Page, Renewal, Scope, StoreUrl, Terms, Wake,
    },
};
use parking_lot::Mutex;

use crate::{
    record::{Entry, Time},
    watchers::Watchers,
};

/// Leases in this process's memory. Clones share them.
#[derive(Clone, Default)]
pub struct MemoryStore {
    shared: Arc<Shared>,
    is_cut: Arc<AtomicBool>,
}

#[derive(Default)]
struct Shared {
    clock: Clock,
    table: Mutex<Table>,
    withdrawn: Mutex<Withdrawn>,
    /// The tokens of the grants that were deleted. A released grant leaves no record either.
    deleted: Mutex<HashSet<FencingToken>>,
}

#[derive(Default)]
struct Table {
    entries: BTreeMap<Name, Entry>,
    /// One floor for all names, so that a blank record can be dropped.
    floor: Option<FencingToken>,
    watchers: Watchers,
}

impl Table {
    fn statuses(&self, prefix: &str, now: &Now<Time>) -> Vec<Status> {
        let matching = self.entries.iter().filter(|(name, _)| name.starts_with(prefix));
        matching.map(|(name, entry)| entry.record.status(name, now)).collect()
    }
}

/// The latest claims that were released while unsettled. They are kept for all names together, so
/// that a blank record can be dropped. Only a wrapper that delays requests can make one arrive late.
#[derive(Default)]
struct Withdrawn {
    ids: HashSet<GrantId>,
    oldest_first: VecDeque<GrantId>,
}

impl Withdrawn {
    const CAPACITY: usize = 4096;

    fn insert(&mut self, id: GrantId) {
        if self.ids.insert(id) {
            self.oldest_first.push_back(id);
        }
        if self.ids.len() > Self::CAPACITY {
            self.oldest_first.pop_front().map(|oldest| self.ids.remove(&oldest));
        }
    }
}

impl MemoryStore {
    /// An empty store on the system clock.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty store on `clock`, which its handles then use too.
    pub fn with_clock(clock: Clock) -> Self {
        Self { shared: Arc::new(Shared { clock, ..Shared::default() }), is_cut: Arc::default() }
    }

    /// The process's store for `memory:` or `memory:NAME`. The same URL gives the same leases, as
    /// it does on every other backend.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        static STORES: Mutex<BTreeMap<String, MemoryStore>> = Mutex::new(BTreeMap::new());

        let mut url: StoreUrl = url.parse()?;
        url.expect_scheme(&["memory"])?;
        let name = url.take_path();
        url.finish()?;
        Ok(STORES.lock().entry(name).or_default().route())
    }

    /// The same leases by a route that can be [`cut`](Self::cut) on its own.
    pub fn route(&self) -> Self {
        Self { shared: self.shared.clone(), is_cut: Arc::default() }
    }

    /// Makes every request on this route fail as [`ErrorKind::Unavailable`], and ends its watches.
    pub fn cut(&self) {
        self.is_cut.store(true, SeqCst);
        self.shared.table.lock().watchers.retain_open();
    }

    /// Undoes [`cut`](Self::cut).
    pub fn heal(&self) {
        self.is_cut.store(false, SeqCst);
    }

    /// Deletes a record, note and all, as a careless operator might.
    pub fn delete(&self, name: &Name) {
        let mut table = self.shared.table.lock();
        if let Some(Entry { record, freed }) = table.entries.remove(name) {
            self.shared.deleted.lock().extend(record.grant.map(|grant| grant.token));
            freed.notify_waiters();
            table.watchers.send(&Status::vacant(name.clone()));
        }
    }

    fn reach(&self) -> Result<(), Error> {
        match self.is_cut.load(SeqCst) {
            true => Err(Error::new(ErrorKind::Unavailable, "the route to the store is cut")),
            false => Ok(()),
        }
    }

    /// Runs one atomic operation, and tells the waiters and the watches what it changed.
    fn edit<T>(
        &self,
        name: &Name,
        edit: impl FnOnce(&mut Entry, &Now<Time>) -> T,
    ) -> Result<T, Error> {
        self.reach()?;
        let Table { entries, floor, watchers } = &mut *self.shared.table.lock();
        let now = Time::now(&self.shared.clock);
        let entry = entries.entry(name.clone()).or_default();
        let before = entry.summary();
        entry.record.floor = *floor;
        entry.drop_expired(&now);
        let answer = edit(entry, &now);
        *floor = entry.record.floor;

        let after = entry.summary();
        if after.token != before.token {
            entry.freed.notify_waiters();
        }
        if after != before && watchers.include(name) {
            watchers.send(&entry.record.status(name, &now));
        }
        if entry.is_blank() {
            entries.remove(name);
        }
        Ok(answer)
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn claim(&self, claim: &Claim, terms: &Terms) -> Result<Claimed, Error> {
        self.edit(&claim.name, |entry, now| {
            if self.shared.withdrawn.lock().ids.contains(&claim.id) {
                return Err(Error::withdrawn());
            }
            // The shared floor outlives a deletion, so the rules cannot see one.
            let last_token = terms.last_holder.as_ref().and_then(|holder| holder.token);
            if last_token.is_some_and(|token| self.shared.deleted.lock().contains(&token)) {
                terms.check_free(None)?;
            }
            entry.record.claim(claim, terms, now)
        })?
    }

    async fn renew(&self, claim: &Claim) -> Result<Renewal, Error> {
        self.edit(&claim.name, |entry, now| entry.record.renew(claim, now))
    }

    async fn release(&self, claim: &Claim, unsettled: bool) -> Result<(), Error> {
        self.edit(&claim.name, |entry, _| {
            if unsettled {
                self.shared.withdrawn.lock().insert(claim.id);
            }
            entry.record.release(claim, false);
        })
    }

    async fn read(&self, name: &Name) -> Result<Status, Error> {
        self.edit(name, |entry, now| entry.record.status(name, now))
    }

    async fn write_note(&self, claim: &Claim, note: &Note) -> Result<NoteWrite, Error> {
        self.edit(&claim.name, |entry, now| entry.record.write_note(claim, note, now))
    }

    async fn revoke(&self, name: &Name, token: FencingToken) -> Result<bool, Error> {
        self.edit(name, |entry, now| entry.record.revoke(token, now))
    }

    async fn advance(&self, name: &Name, past: FencingToken) -> Result<(), Error> {
        self.edit(name, |entry, _| entry.record.advance(past))
    }

    async fn list(&self, prefix: &str, _: Option<&str>) -> Result<Page, Error> {
        self.reach()?;
        let table = self.shared.table.lock();
        Ok(Page { entries: table.statuses(prefix, &Time::now(&self.shared.clock)), next: None })
    }

    async fn preflight(&self, _: &Name) -> Result<(), Error> {
        self.reach()
    }

    async fn health(&self) -> Result<Health, Error> {
        self.reach().map(|()| Health::default())
    }

    async fn wait(&self, claim: &Claim, _: &Holder) -> Result<Wake, Error> {
        let freed = self.edit(&claim.name, |entry, _| {
            entry.record.grant.is_some().then(|| entry.freed.clone().notified_owned())
        })?;
        if let Some(freed) = freed {
            freed.await;
        }
        Ok(Wake::MayBeFree)
    }

    async fn watch(&self, scope: &Scope) -> Result<Option<Feed>, Error> {
        let mut table = self.shared.table.lock();
        // Under the lock, so that a cut either fails this call or finds the watch.
        self.reach()?;
        let now = Time::now(&self.shared.clock);
        let current = match scope {
            Scope::Name(name) => {
                Vec::from_iter(table.entries.get(name).map(|entry| entry.record.status(name, &now)))
            }
            Scope::Prefix(prefix) => table.statuses(prefix, &now),
        };
        let changes = table.watchers.add(scope, self.is_cut.clone());
        Ok(Some(Feed { current, changes, is_complete: true }))
    }

    fn clock(&self) -> Clock {
        self.shared.clock.clone()
    }
}

impl fmt::Display for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("memory")
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("is_cut", &self.is_cut).finish_non_exhaustive()
    }
}
