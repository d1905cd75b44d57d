//! Puts new keys in their queues, in one transaction for each etcd lease.

use etcd_client::{PutOptions, Txn, TxnOp};
use futures_util::future::join_all;
use lease_core::{
    Error,
    ErrorKind::{Denied, Unavailable},
};

use crate::{
    claim::Request,
    connection::{MOST_NESTED, Read, Reply, Written},
    context::{Call, Outcomes, all_fail, group, now},
    key::Put,
    keys::{self, Keys},
    leases::Place,
    record::{Contender, Entry, State, encode, now_us},
    released::Released,
    table::Table,
};

pub(crate) enum Joined {
    /// The state of the name, and where the claim's key is if it was put.
    Seen(Box<State>, Option<Place>),
    /// Its etcd lease could not take the key. Another may.
    Unplaced(Error),
}

/// A claim whose key is about to be put.
struct Joiner<'a> {
    at: usize,
    request: Request<'a>,
    place: Place,
    keys: Keys,
    /// The holder, if this store follows the queue. etcd would have to sort it to find out.
    behind: Option<Entry>,
}

impl Call<'_> {
    /// Tries to join with each claim in `round`, all of which have different names.
    pub(crate) async fn join(
        &self,
        requests: &[Request<'_>],
        round: Vec<usize>,
    ) -> Outcomes<Joined> {
        let claims: Vec<_> = round.iter().map(|&at| requests[at].0).collect();
        if self.etcd.term() == 0 {
            // Any answer has the term, but the role may lack some of the names.
            let reads = claims.iter().map(|claim| self.keys(&claim.name).get_record()).collect();
            let failed = self.etcd.read_each(reads).await.into_iter().map(Result::err);
            if let Some(errors) = failed.collect::<Option<Vec<_>>>() {
                return round.into_iter().zip(errors.into_iter().map(Err)).collect();
            }
        }
        let places = self.place(&claims, self.etcd.term(), Table::add).await;

        let (mut outcomes, mut joiners) = (Vec::new(), Vec::new());
        for (at, place) in round.into_iter().zip(places) {
            let request @ (claim, terms) = requests[at];
            let begun = place.and_then(|place| {
                self.table().same_key(claim.id, place)?.put = Put::Unanswered;
                Ok(place)
            });
            match begun {
                Ok(place) => {
                    let mirror = terms.queue.then(|| self.running_mirror(&claim.name)).flatten();
                    let behind = mirror.and_then(|mirror| mirror.front());
                    joiners.push(Joiner {
                        at,
                        request,
                        place,
                        keys: self.keys(&claim.name),
                        behind,
                    });
                }
                Err(error) => outcomes.push((at, Err(error))),
            }
        }
        let groups = group(joiners, MOST_NESTED, |joiner| joiner.place.lease);
        let sent = join_all(groups.into_iter().map(|joiners| self.put(joiners))).await;
        outcomes.extend(sent.into_iter().flatten());
        outcomes
    }

    async fn put(&self, joiners: Vec<Joiner<'_>>) -> Outcomes<Joined> {
        let (Place { lease, slot }, since_us) = (joiners[0].place, now_us());
        let txn = match slot {
            None => joiners[0].txn(since_us),
            Some(_) => Released::unless_closed(
                &keys::released(self.prefix(), lease),
                joiners.iter().map(|joiner| TxnOp::txn(joiner.txn(since_us))).collect(),
            ),
        };
        let replies = match self.etcd.write_leased(txn).await {
            Ok(Written::Done(reply)) if slot.is_none() => vec![reply],
            Ok(Written::Done(reply)) if !reply.succeeded => reply.nested,
            Ok(Written::Done(_) | Written::NoLease) => {
                let why = "the etcd lease ended before the key was put on it";
                return self.unplaced(joiners, &Error::new(Unavailable, why).answered());
            }
            // The role may lack one of the names, or the key that records releases.
            Err(error) if slot.is_some() && error.kind() == Denied => {
                self.table().leases.sharing_was_denied(now());
                return self.unplaced(joiners, &error);
            }
            Ok(Written::Full(error)) => return self.failed(joiners, Put::Answered, &error),
            Err(error) => {
                let put = if error.may_have_applied() { Put::Unanswered } else { Put::None };
                return self.failed(joiners, put, &error);
            }
        };
        let mut replies = replies.into_iter();
        let short = || Error::new(Unavailable, "etcd's answer is incomplete").after_write();
        let joined = |joiner: Joiner<'_>| {
            let (at, reply) = (joiner.at, replies.next().ok_or_else(short));
            (at, reply.and_then(|reply| self.joined(joiner, reply, since_us)))
        };
        joiners.into_iter().map(joined).collect()
    }

    fn joined(&self, joiner: Joiner<'_>, mut reply: Reply, since_us: u64) -> Result<Joined, Error> {
        let Joiner { request: (claim, terms), place, keys, behind, .. } = joiner;
        let is_first = reply.succeeded && behind.is_none();
        let (was_put, revision) = (is_first || terms.queue, reply.revision);
        {
            let mut table = self.table();
            let key = table.same_key(claim.id, place).map_err(Error::after_write)?;
            key.put = if was_put { Put::Answered } else { Put::None };
            (key.created, key.modified, key.waited) = (revision, revision, !is_first);
        }
        let own = is_first.then(|| Entry {
            key: keys.entry(place).into(),
            lease: place.lease,
            created: revision,
            modified: revision,
            contender: Some(Contender::new(claim, place, Some(since_us))),
        });
        let state = match own.or(behind) {
            Some(front) => State::new(keys, reply.revision, Some(front), reply.one().as_ref())?,
            None => State::take(keys, &mut reply)?,
        };
        Ok(Joined::Seen(Box::new(state), was_put.then_some(place)))
    }

    fn unplaced(&self, joiners: Vec<Joiner<'_>>, error: &Error) -> Outcomes<Joined> {
        if let Some(lease) = self.table().leases.get(joiners[0].place.lease) {
            lease.close();
        }
        let failed = self.failed(joiners, Put::None, error).into_iter();
        failed.map(|(at, _)| (at, Ok(Joined::Unplaced(error.clone())))).collect()
    }

    fn failed(&self, joiners: Vec<Joiner<'_>>, put: Put, error: &Error) -> Outcomes<Joined> {
        let mut table = self.table();
        for joiner in &joiners {
            if let Ok(key) = table.same_key(joiner.request.0.id, joiner.place) {
                key.put = put;
            }
        }
        all_fail(joiners.iter().map(|joiner| joiner.at), error)
    }
}

impl Joiner<'_> {
    fn txn(&self, since_us: u64) -> Txn {
        let Self { request: (claim, terms), place, keys, .. } = self;
        let put = |since_us| {
            let value = encode(&Contender::new(claim, *place, since_us));
            TxnOp::put(keys.entry(*place), value, Some(PutOptions::new().with_lease(place.lease)))
        };
        if self.behind.is_some() {
            return Txn::new().and_then([put(None), keys.get_record().into()]);
        }
        let mut otherwise = Read::in_txn(State::reads(keys));
        if terms.queue {
            otherwise.insert(0, put(None));
        }
        Txn::new()
            .when([keys.queue_is_empty()])
            .and_then([put(Some(since_us)), keys.get_record().into()])
            .or_else(otherwise)
    }
}
