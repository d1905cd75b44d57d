//! Tells a holder whose key was deleted by hand from one that has left.
//!
//! An expiry ends the holder's etcd lease. A release ends it too, or is recorded on it if it is shared.
//! A deletion does neither.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use lease_core::{
    Error, ErrorKind::Denied, FencingToken, Holder, Name, Options, store::cache_of_latest,
};
use quick_cache::{UnitWeighter, sync::Cache};

use crate::{
    connection::Read,
    context::Call,
    keys,
    leases::Place,
    record::{Entry, State},
    released::Released,
};

/// How many holders a store remembers, across all of its names.
const REMEMBERED: u64 = 131_072;

/// The key of a holder.
#[derive(Clone)]
pub(crate) struct Rival {
    key: Arc<[u8]>,
    pub(crate) created: i64,
    place: Place,
    /// The raft term in which it was seen, and its TTL, unless it was followed until it went.
    last_seen: Option<(u64, Duration)>,
    /// A watch has shown its key deleted together with the mark of a release.
    pub(crate) was_released: bool,
}

impl Rival {
    /// `None` for another program's holder, which may unlock by deleting its key.
    pub(crate) fn new(entry: &Entry) -> Option<Self> {
        let place = Place { lease: entry.lease, slot: entry.contender.as_ref()?.slot };
        Some(Self {
            key: entry.key.as_slice().into(),
            created: entry.created,
            place,
            last_seen: None,
            was_released: false,
        })
    }

    pub(crate) fn released_if(self, was_released: bool) -> Self {
        Self { was_released, ..self }
    }
}

/// Each holder that has been reported to a contender.
pub(crate) struct Rivals(Cache<(Name, FencingToken), Rival>);

impl Default for Rivals {
    fn default() -> Self {
        Self(cache_of_latest(REMEMBERED, 0, 1, UnitWeighter))
    }
}

impl Rivals {
    /// The holder in `state`, which was read in `term`. It is remembered.
    pub(crate) fn holder(
        &self,
        name: &Name,
        state: &State,
        term: u64,
    ) -> Result<Option<Holder>, Error> {
        let holder = state.holder()?;
        let rival = state.front.as_ref().and_then(Rival::new);
        if let Some((token, rival)) = holder.as_ref().and_then(|holder| holder.token).zip(rival) {
            let last_seen = holder.as_ref().map(|holder| (term, ttl_of(holder)));
            self.0.insert((name.clone(), token), Rival { last_seen, ..rival });
        }
        Ok(holder)
    }

    /// It is `None` for another program's holder. One that has been forgotten cannot be checked, so it
    /// counts as vanished.
    pub(crate) fn find(&self, name: &Name, holder: &Holder) -> Result<Option<Rival>, Error> {
        let find = |token| self.0.get(&(name.clone(), token));
        holder
            .token
            .map(|token| find(token).ok_or_else(|| Error::holder_vanished(ttl_of(holder))))
            .transpose()
    }
}

fn ttl_of(holder: &Holder) -> Duration {
    holder.ttl.unwrap_or(Options::DEFAULT_TTL)
}

impl Call<'_> {
    /// Fails if the key of one of these holders has been deleted by hand.
    pub(crate) async fn have_left(&self, rivals: &[Rival]) -> Result<(), Error> {
        let doubted = rivals.iter().filter(|rival| !rival.was_released);
        let waits = try_join_all(doubted.map(|rival| self.may_run_for(rival))).await?;
        waits.into_iter().flatten().max().map_or(Ok(()), |ttl| Err(Error::holder_vanished(ttl)))
    }

    /// How long the holder may go on without its key, if that was deleted by hand.
    async fn may_run_for(&self, rival: &Rival) -> Result<Option<Duration>, Error> {
        let Place { lease, slot } = rival.place;
        if let Some(slot) = slot {
            let reads = [Read::key(&*rival.key), Read::key(keys::released(self.prefix(), lease))];
            match self.etcd.read(reads).await {
                Ok(mut reply) => {
                    let (key, released) = (reply.one(), reply.one());
                    let released = released.as_ref().and_then(Released::read);
                    if key.is_some() || released.is_some_and(|released| released.contains(slot)) {
                        return Ok(None);
                    }
                }
                // A role that cannot read the record of releases has to assume the worst.
                Err(error) if error.kind() == Denied => {}
                Err(error) => return Err(error),
            }
        }
        Ok(match self.etcd.lifetime(lease, slot.is_none()).await? {
            Some(lifetime) => lifetime.keys.is_empty().then_some(lifetime.granted),
            // After an election a live holder leaves its etcd lease too, for a new one.
            None => {
                rival.last_seen.filter(|&(term, _)| term != self.etcd.term()).map(|(_, ttl)| ttl)
            }
        })
    }
}
