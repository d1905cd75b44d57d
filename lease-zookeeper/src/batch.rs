//! Runs requests in rounds. A round reads all the names at once, plans, and sends all the writes at once.

use std::collections::{HashMap, HashSet};

use futures_util::future::try_join;
use lease_core::{Error, ErrorKind};

use crate::{
    context::Context,
    plan::Planner,
    queue::{Lookup, Queue},
    request::{Outcome, Plan, Request},
};

pub(crate) const BATCH_SIZE: usize = 128;

struct Item<'a> {
    request: Request<'a>,
    outcome: Option<Result<Outcome, Error>>,
    /// Whether a write has been sent, so that what the store remembers may be wrong.
    was_tried: bool,
    has_written: bool,
    /// The item whose write in this round does for this one too.
    follows: Option<usize>,
}

/// Whether reads show all that was acknowledged before the requests were made.
#[derive(Clone, Copy, PartialEq)]
enum Reads {
    MayBeStale,
    /// They will, because the server is made to catch up first.
    AfterCatchUp,
    Current,
}

impl Context {
    /// Answers each request. Those for one name apply in order, except that the withdrawal of a claim
    /// with no node can share the write of an earlier one.
    pub(crate) async fn run(&self, requests: &[Request<'_>]) -> Vec<Result<Outcome, Error>> {
        let item = |&request| Item {
            request,
            outcome: None,
            was_tried: false,
            has_written: false,
            follows: None,
        };
        let mut items: Vec<_> = requests.iter().map(item).collect();
        let failure = self.run_rounds(&mut items).await.err();
        let finish = |item: Item<'_>| {
            let outcome = item.outcome.or_else(|| failure.clone().map(Err));
            let outcome = outcome.expect("the rounds end with every outcome or with an error");
            // A bad record cannot be cleaned up, however often that is tried.
            if !outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::BadRecord) {
                match item.request {
                    Request::Release { claim, .. } => self.places.remove(claim.id),
                    Request::Expire(claim) => self.places.remove_lapsed(claim.id),
                    _ => {}
                }
            }
            outcome.map_err(|error| if item.has_written { error.after_write() } else { error })
        };
        items.into_iter().map(finish).collect()
    }

    async fn run_rounds(&self, items: &mut [Item<'_>]) -> Result<(), Error> {
        let mut shortest_ttl = None;
        for item in &*items {
            match item.request {
                Request::Claim(claim, _) | Request::Renew(claim) => {
                    shortest_ttl = Some(claim.ttl.min(shortest_ttl.unwrap_or(claim.ttl)));
                }
                Request::Release { claim, unsettled: true } => self.places.withdraw(claim.id),
                _ => {}
            }
        }
        let connection = match shortest_ttl {
            Some(ttl) => self.session.connection_for(ttl).await?,
            None => self.session.connection().await?,
        };
        let only_reads = items.iter().all(|item| matches!(item.request, Request::Read(_)));
        let mut reads = if only_reads { Reads::AfterCatchUp } else { Reads::MayBeStale };
        while items.iter().any(|item| item.outcome.is_none()) {
            let planner = self.planner(&connection);
            let plans = self.plan(&planner, items, reads).await?;
            reads = match reads {
                Reads::MayBeStale if plans.is_empty() => Reads::AfterCatchUp,
                Reads::MayBeStale => Reads::MayBeStale,
                Reads::AfterCatchUp | Reads::Current => Reads::Current,
            };
            let writes: Vec<_> = plans.iter().map(|(_, plan)| &*plan.writes).collect();
            let results = connection.commit(self.root(), &writes).await;
            for ((index, plan), committed) in plans.into_iter().zip(results) {
                let item = &mut items[index];
                // A transaction passes through the quorum even if its condition is false.
                if committed.is_ok() {
                    reads = Reads::Current;
                }
                item.was_tried = true;
                item.outcome = match committed {
                    Ok(Some(results)) => {
                        item.has_written = true;
                        planner.finish(item.request, plan.then, &results).transpose()
                    }
                    Ok(None) => None,
                    Err(error) => Some(Err(error)),
                };
            }
            for index in 0..items.len() {
                let Some(leader) = items[index].follows.take() else { continue };
                let outcome = items[leader].outcome.as_ref();
                items[index].outcome =
                    outcome.map(|it| it.as_ref().map(|_| Outcome::Done).map_err(Error::clone));
            }
        }
        Ok(())
    }

    /// Answers the items that need no write, and returns the plans that can be sent together.
    async fn plan(
        &self,
        planner: &Planner<'_>,
        items: &mut [Item<'_>],
        reads: Reads,
    ) -> Result<Vec<(usize, Plan)>, Error> {
        let (mut plans, mut busy) = (Vec::new(), HashSet::new());
        let (mut lookups, mut lookup_of, mut readers) = (Vec::new(), HashMap::new(), Vec::new());
        for (index, item) in items.iter().enumerate().filter(|(_, item)| item.outcome.is_none()) {
            let (name, claim) = item.request.subject();
            if busy.contains(name) {
                continue;
            }
            let may_skip_read = !item.was_tried && !lookup_of.contains_key(name);
            if let Some(plan) = may_skip_read.then(|| planner.plan_unread(item.request)).flatten() {
                busy.insert(name);
                plans.push((index, plan));
                continue;
            }
            let at = *lookup_of.entry(name).or_insert_with(|| {
                let expected = claim.is_none().then(|| self.holders.get(name)).flatten();
                lookups.push(Lookup { name, ids: Vec::new(), expected });
                lookups.len() - 1
            });
            lookups[at].ids.extend(claim.map(|claim| claim.id));
            readers.push((index, at));
        }
        let must_catch_up = reads == Reads::AfterCatchUp;
        if lookups.is_empty() && !must_catch_up {
            return Ok(plans);
        }

        let read = planner.connection.read(self.root(), &lookups);
        let queues = match must_catch_up {
            // A server runs a session's requests in order, so the two can travel together.
            true => try_join(planner.connection.catch_up(self.root()), read).await?.1,
            false => read.await?,
        };
        for (lookup, queue) in lookups.iter().zip(&queues).filter(|(it, _)| it.ids.is_empty()) {
            let first = queue.as_ref().ok().and_then(Queue::first_child);
            if let Some(first) = first.filter(|&first| lookup.expected.as_deref() != Some(first)) {
                self.holders.insert(lookup.name.clone(), first.into());
            }
        }
        // One new version of a record bars every claim that is on its way. A write for each would take
        // a round each, and after an overload there can be thousands for one name.
        let mut barring = HashMap::new();
        for (index, at) in readers {
            let (item, name) = (&mut items[index], lookups[at].name);
            let queue = queues[at].as_ref().map_err(Error::clone);
            let only_bars = queue.as_ref().is_ok_and(|queue| item.request.only_bars(queue));
            if busy.contains(name) {
                item.follows = barring.get(name).copied().filter(|_| only_bars);
                continue;
            }
            match queue.and_then(|queue| planner.plan(item.request, queue)) {
                Ok(plan) if !plan.writes.is_empty() => {
                    let is_independent = plan.is_behind_the_holder();
                    plans.push((index, plan));
                    if is_independent {
                        continue;
                    }
                    barring.extend(only_bars.then_some((name, index)));
                }
                _ if reads == Reads::MayBeStale => {}
                planned => {
                    let outcome = planned.and_then(|it| planner.finish(item.request, it.then, &[]));
                    item.outcome = outcome.transpose();
                    continue;
                }
            }
            busy.insert(name);
        }
        Ok(plans)
    }
}
