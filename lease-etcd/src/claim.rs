//! Claims: the order in which they are tried, and what they are told.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use futures_util::future::join_all;
use lease_core::{
    Error,
    ErrorKind::Unavailable,
    Holder, Name,
    store::{Claim, Claimed, GrantId, Granted, Terms},
};

use crate::{
    context::{Call, Context, Outcomes, in_order},
    join::Joined,
    leases::Place,
    mirror::Mirror,
    record::{Entry, State, now_us, place},
    table::overtaken,
};

/// This many claims at once that will wait for one name are the start of a crowd.
const CROWD: usize = 4;

pub(crate) type Request<'a> = (&'a Claim, &'a Terms);

/// The claims that one call is working on. Of two calls at once for one claim, one could delete the
/// key that the other reports as granted.
struct Running<'a>(&'a Context, Vec<GrantId>);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut claiming = self.0.claiming.lock();
        for id in &self.1 {
            claiming.remove(id);
        }
    }
}

/// A claim that will wait, which is counted for as long as its request runs.
struct Queueing<'a>(&'a Context, &'a Name);

impl Drop for Queueing<'_> {
    fn drop(&mut self) {
        let mut queueing = self.0.queueing.lock();
        match queueing.get_mut(self.1) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(queueing.remove(self.1)),
        }
    }
}

impl Call<'_> {
    pub(crate) async fn claim(&self, requests: &[Request<'_>]) -> Vec<Result<Claimed, Error>> {
        let (mut running, mut outcomes) = (Running(self.context, Vec::new()), Vec::new());
        let (mut new, mut repeated) = (Vec::new(), Vec::new());
        for (at, (claim, _)) in requests.iter().enumerate() {
            if !self.context.claiming.lock().insert(claim.id) {
                outcomes.push((at, Err(overtaken())));
                continue;
            }
            running.1.push(claim.id);
            if self.table().contains(claim.id) { &mut repeated } else { &mut new }.push(at);
        }

        let (_queueing, mirrors) = self.mirror_crowds(requests);
        for mirror in &mirrors {
            mirror.load().await;
        }

        let mut keyless = Vec::new();
        for (at, stayed) in self.stay(requests, repeated).await {
            match stayed.transpose() {
                Some(outcome) => outcomes.push((at, outcome)),
                None => keyless.push(at),
            }
        }
        // An earlier attempt's put may still be on its way, and must be barred first.
        let ids: Vec<_> = keyless.iter().map(|&at| requests[at].0.id).collect();
        for (at, left) in keyless.into_iter().zip(self.leave(&ids).await) {
            match left {
                Ok(()) => new.push(at),
                Err(error) => outcomes.push((at, Err(error))),
            }
        }
        new.sort_unstable();
        outcomes.extend(self.join_in_turn(requests, new).await);
        in_order(outcomes)
    }

    /// Starts a mirror of each queue that may be long. Without one, every claim would have etcd sort
    /// the queue, time out, and come back to do so again.
    fn mirror_crowds<'a>(
        &'a self,
        requests: &[Request<'a>],
    ) -> (Vec<Queueing<'a>>, Vec<Arc<Mirror>>) {
        let (mut counted, mut mirrors) = (Vec::new(), Vec::new());
        for (Claim { name, .. }, _) in requests.iter().filter(|(_, terms)| terms.queue) {
            let count = *self
                .context
                .queueing
                .lock()
                .entry(name.clone())
                .and_modify(|n| *n += 1)
                .or_insert(1);
            counted.push(Queueing(self.context, name));
            if count >= CROWD || self.context.mirrors.is_wanted(name) {
                mirrors.push(self.mirror(name));
            }
        }
        (counted, mirrors)
    }

    /// Joins in rounds that have one claim for each name. Keys that are put together have the same
    /// create revision, so two in one queue would both be first.
    async fn join_in_turn(&self, requests: &[Request<'_>], new: Vec<usize>) -> Outcomes<Claimed> {
        let mut by_name = HashMap::<_, VecDeque<_>>::with_capacity(new.len());
        for at in new {
            by_name.entry(&requests[at].0.name).or_default().push_back(at);
        }
        let (mut outcomes, mut retried) = (Vec::new(), Vec::new());
        while !by_name.is_empty() {
            let round: Vec<_> = by_name.values_mut().filter_map(VecDeque::pop_front).collect();
            let (mut answers, mut failed, mut again) = (Vec::new(), Vec::new(), Vec::new());
            for (at, joined) in self.join(requests, round).await {
                let later = by_name.entry(&requests[at].0.name).or_default();
                match joined {
                    Ok(Joined::Seen(state, own)) => {
                        // The tries that come next would find the same holder.
                        while let Some(next) = later.pop_front_if(|next| !requests[*next].1.queue) {
                            answers.push((next, state.clone(), None));
                        }
                        answers.push((at, state, own));
                    }
                    Ok(Joined::Unplaced(_)) if !retried.contains(&at) => {
                        later.push_front(at);
                        retried.push(at);
                        again.push(requests[at].0.id);
                    }
                    Ok(Joined::Unplaced(error)) | Err(error) => failed.push((at, Err(error))),
                }
            }
            // If this fails, so does the second attempt, and the claim then leaves again.
            self.leave(&again).await;
            failed.extend(self.answer_all(requests, &answers).await);
            outcomes.extend(self.leave_unless_placed(requests, failed).await);
            by_name.retain(|_, later| !later.is_empty());
        }
        outcomes
    }

    /// A claim that is refused, or certain to have failed, must leave nothing behind.
    async fn leave_unless_placed(
        &self,
        requests: &[Request<'_>],
        outcomes: Outcomes<Claimed>,
    ) -> Outcomes<Claimed> {
        let (mut kept, refused): (Vec<_>, Vec<_>) =
            outcomes.into_iter().partition(|(_, outcome)| match outcome {
                Ok(claimed) => !matches!(claimed, Claimed::Held(_)),
                Err(error) => error.may_have_applied(),
            });
        let ids: Vec<_> = refused.iter().map(|&(at, _)| requests[at].0.id).collect();
        let left = self.leave(&ids).await;
        kept.extend(refused.into_iter().zip(left).map(|((at, told), left)| (at, left.and(told))));
        kept
    }

    /// Answers each claim from the state of its name, and the first place of its key if it has one.
    pub(crate) async fn answer_all(
        &self,
        requests: &[Request<'_>],
        seen: &[(usize, Box<State>, Option<Place>)],
    ) -> Outcomes<Claimed> {
        let answers = seen.iter().map(|(at, state, own)| self.answer(requests[*at], state, *own));
        let answers = join_all(answers).await;
        seen.iter().map(|(at, ..)| *at).zip(answers).collect()
    }

    async fn answer(
        &self,
        (claim, terms): Request<'_>,
        state: &State,
        own: Option<Place>,
    ) -> Result<Claimed, Error> {
        // Whoever is at the front now, the holder that was last seen there must have left.
        if let Some(last) = &terms.last_holder
            && last.token != state.holder()?.and_then(|holder| holder.token)
            && let Some(rival) = self.context.rivals.find(&claim.name, last)?
        {
            Box::pin(self.have_left(&[rival])).await?;
        }
        let Some(first) = own else { return self.rival(claim, state).await.map(Claimed::Held) };
        match state.held_by(first) {
            Some(own) if own.is_revoked() => self.rival(claim, state).await.map(Claimed::Held),
            Some(own) => self.granted(claim, first, state, own).map(Claimed::Granted),
            None => {
                let holder = self.rival(claim, state).await?;
                let mirror = self.mirror(&claim.name);
                self.table().same_key(claim.id, first)?.mirror = Some(mirror);
                Ok(Claimed::Queued(holder))
            }
        }
    }

    /// The holder that keeps this claim out.
    async fn rival(&self, claim: &Claim, state: &State) -> Result<Holder, Error> {
        let holder = self
            .context
            .rivals
            .holder(&claim.name, state, self.etcd.term())?
            .zip(state.front.as_ref());
        let empty = || Error::new(Unavailable, "etcd's answer shows nobody in the queue");
        let (mut holder, front) = holder.ok_or_else(empty)?;
        if front.contender.is_none() {
            let lifetime = Box::pin(self.etcd.lifetime(front.lease, false)).await?;
            holder.ttl = lifetime.map(|lease| lease.granted);
        }
        holder.check_ttl(place(&front.key), "the TTL of its etcd lease").map(|()| holder)
    }

    pub(crate) fn granted(
        &self,
        claim: &Claim,
        first: Place,
        state: &State,
        own: &Entry,
    ) -> Result<Granted, Error> {
        self.context.records.remember(&claim.name, &state.record, state.record_modified);
        let mut table = self.table();
        let key = table.same_key(claim.id, first)?;
        (key.mirror, key.has_held) = (None, true);
        if own.contender.as_ref().is_some_and(|own| own.since_us.is_none()) {
            key.since_us = Some(now_us());
        }
        table.settle(claim.id);
        state.granted(own)
    }
}
