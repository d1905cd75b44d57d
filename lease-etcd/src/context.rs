//! What a store's calls and background tasks share.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    sync::{Arc, atomic::AtomicBool},
};

use lease_core::{
    Clock, Error, Moment, Name,
    store::{Claim, GrantId, Link, Secrets},
};
use parking_lot::{Mutex, MutexGuard};

use crate::{
    EtcdConfig,
    connection::{Connection, Member, Source},
    keys::Keys,
    mirror::Mirrors,
    note::Records,
    rivals::Rivals,
    table::Table,
};

pub(crate) struct Context {
    pub(crate) source: Source,
    pub(crate) config: EtcdConfig,
    pub(crate) link: Link<Member>,
    secrets: Secrets,
    pub(crate) table: Mutex<Table>,
    /// The claims for which a claim request is running.
    pub(crate) claiming: Mutex<HashSet<GrantId>>,
    /// How many of those will wait, for each name.
    pub(crate) queueing: Mutex<HashMap<Name, usize>>,
    pub(crate) rivals: Rivals,
    pub(crate) mirrors: Mirrors,
    pub(crate) records: Records,
    pub(crate) is_sweeping: AtomicBool,
}

impl Context {
    pub(crate) fn new(source: Source, config: EtcdConfig) -> Arc<Self> {
        let (link, secrets, table, claiming, queueing) = Default::default();
        let (rivals, mirrors, records, is_sweeping) = Default::default();
        Arc::new(Self {
            source,
            config,
            link,
            secrets,
            table,
            claiming,
            queueing,
            rivals,
            mirrors,
            records,
            is_sweeping,
        })
    }

    /// Stops relying on a claim that is being released. It says whether etcd may have anything of it.
    pub(crate) fn withdraw(&self, claim: &Claim, unsettled: bool) -> bool {
        let mut table = self.table.lock();
        if unsettled {
            table.withdrawn.insert(claim.id, now());
        }
        table.give_up(claim.id).is_some()
    }

    /// Begins a call on the current connection, or on a new one.
    pub(crate) async fn call(self: &Arc<Self>) -> Result<Call<'_>, Error> {
        let member = self.link.get(|| self.source.open(&self.config.prefix, &self.secrets)).await?;
        Ok(self.call_on(member))
    }

    pub(crate) fn call_on(self: &Arc<Self>, member: Arc<Member>) -> Call<'_> {
        Call {
            context: self,
            etcd: Connection { link: &self.link, member, secrets: &self.secrets },
        }
    }
}

/// One call to the store. Its requests all go over one connection.
pub(crate) struct Call<'a> {
    pub(crate) context: &'a Arc<Context>,
    pub(crate) etcd: Connection<'a>,
}

impl Call<'_> {
    pub(crate) fn table(&self) -> MutexGuard<'_, Table> {
        self.context.table.lock()
    }

    pub(crate) fn prefix(&self) -> &str {
        &self.context.config.prefix
    }

    pub(crate) fn keys(&self, name: &Name) -> Keys {
        Keys::new(self.prefix(), name)
    }
}

/// The time by a clock that runs on through a suspend, as etcd's does meanwhile.
pub(crate) fn now() -> Moment {
    Clock::system().now()
}

/// Sorts `items` into groups of at most `most` that have the same key.
pub(crate) fn group<K: Eq + Hash, T>(
    items: impl IntoIterator<Item = T>,
    most: usize,
    key: impl Fn(&T) -> K,
) -> Vec<Vec<T>> {
    let (mut groups, mut latest) = (Vec::<Vec<T>>::new(), HashMap::new());
    for item in items {
        let at = latest.entry(key(&item)).or_insert(usize::MAX);
        if groups.get(*at).is_none_or(|group| group.len() == most) {
            *at = groups.len();
            groups.push(Vec::new());
        }
        groups[*at].push(item);
    }
    groups
}

/// The results for a list of requests, which have been worked on in groups, by position.
pub(crate) type Outcomes<T> = Vec<(usize, Result<T, Error>)>;

/// Puts the outcomes back in the order of their requests.
pub(crate) fn in_order<T>(mut outcomes: Outcomes<T>) -> Vec<Result<T, Error>> {
    outcomes.sort_by_key(|&(at, _)| at);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

/// The same error for each of these requests.
pub(crate) fn all_fail<T>(
    positions: impl IntoIterator<Item = usize>,
    error: &Error,
) -> Outcomes<T> {
    positions.into_iter().map(|at| (at, Err(error.clone()))).collect()
}
