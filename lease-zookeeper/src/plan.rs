//! What each operation writes, given what was read. Nothing here does I/O.

use lease_core::{
    Error, FencingToken, Holder, Note,
    store::{Claim, Claimed, Granted, NoteWrite, Renewal, Terms},
};
use zookeeper_client::{CreateMode, MultiWriteResult};

use crate::{
    connection::Connection,
    format::{self, Bid, Ended, Node, Record},
    paths::{self, Root},
    places::{Place, Places, SeenRecord},
    queue::Queue,
    request::{Outcome, Plan, Request, Then},
    transaction::Write,
};

fn answer(outcome: Outcome) -> Plan {
    commit(Vec::new(), outcome)
}

fn commit(writes: Vec<Write>, outcome: Outcome) -> Plan {
    Plan { writes, then: Then::Answer(outcome) }
}

fn first_write(writes: Vec<Write>) -> Plan {
    Plan { writes, then: Then::PlanAgain }
}

fn bid(claim: &Claim, least_token: FencingToken) -> Bid {
    let (owner, ttl_micros) = (claim.owner.to_string(), claim.ttl_micros());
    Bid { owner, ttl_micros, least_token, revoked: false }
}

pub(crate) struct Planner<'a> {
    pub(crate) root: &'a Root,
    pub(crate) places: &'a Places,
    pub(crate) connection: &'a Connection,
}

impl Planner<'_> {
    /// The plan for a holder's renewal, note or release, which needs no read.
    pub(crate) fn plan_unread(&self, request: Request<'_>) -> Option<Plan> {
        let (Request::Renew(claim)
        | Request::WriteNote(claim, _)
        | Request::Release { claim, unsettled: false }) = request
        else {
            return None;
        };
        let place = self.places.get(claim.id).filter(|place| place.is_granted)?;
        let paths = self.root.of(&claim.name);
        let path = paths.child(&place.child(claim));
        if !matches!(request, Request::Release { .. }) && !self.lasts(claim, place.session) {
            return None;
        }
        if let Request::Renew(_) = request {
            return Some(self.keep(claim, path, place, Outcome::Renewal(Renewal::Renewed)));
        }
        if let Request::WriteNote(_, note) = request {
            let seen = self.places.record(claim.id)?;
            let record = seen
                .record
                .with_note(note)
                .filter(|_| seen.connection == self.connection.opened)?;
            let set = Write::Set(paths.record, format::encode(&record), Some(seen.version));
            let writes = vec![set, Write::Check(path, Some(place.version))];
            return Some(Plan { writes, then: Then::Noted(record) });
        }
        let ended = format::encode(&Ended { through: place.token.get(), also: Vec::new() });
        let writes = vec![Write::Delete(path, None), Write::Set(paths.ended, ended, None)];
        Some(commit(writes, Outcome::Done))
    }

    pub(crate) fn plan(&self, request: Request<'_>, queue: &Queue) -> Result<Plan, Error> {
        if let Request::Claim(claim, _) | Request::Renew(claim) | Request::WriteNote(claim, _) =
            request
        {
            self.remember(claim, &queue.record, queue.record_version);
        }
        Ok(match request {
            Request::Claim(claim, terms) => self.claim(claim, terms, queue)?,
            Request::Renew(claim) => match self.holding(claim, queue) {
                None => answer(Outcome::Renewal(Renewal::Gone)),
                Some((node, _)) if node.is_revoked() => answer(Outcome::Renewal(Renewal::Revoked)),
                Some((node, place)) => {
                    self.keep(claim, node.path.clone(), place, Outcome::Renewal(Renewal::Renewed))
                }
            },
            Request::Release { claim, unsettled } => match queue.own(claim.id) {
                Some((at, node)) if unsettled => first_write(queue.remove(at, node)),
                Some((at, node)) => commit(queue.remove(at, node), Outcome::Done),
                // A claim that is still on its way names the record's present version.
                None if request.only_bars(queue) => {
                    commit(queue.put_record(&queue.record), Outcome::Done)
                }
                None => answer(Outcome::Done),
            },
            Request::Expire(claim) => {
                let own = queue.own(claim.id).filter(|_| self.places.has_lapsed(claim.id));
                commit(own.map_or(Vec::new(), |(at, node)| queue.remove(at, node)), Outcome::Done)
            }
            Request::WriteNote(claim, note) => self.write_note(claim, note, queue),
            Request::Read(name) => answer(Outcome::Status(queue.status(name))),
            Request::Revoke(_, token) => revoke(token, queue),
            Request::Advance(_, past) => advance(past, queue),
            Request::Preflight(_) => preflight(queue),
        })
    }

    /// Keeps the record for the claim's next note. Without a `version`, there is no record.
    pub(crate) fn remember(&self, claim: &Claim, record: &Record, version: Option<i32>) {
        let (record, connection) =
            (Record { note: String::new(), ..*record }, self.connection.opened);
        self.places.set_record(
            claim.id,
            version.map(|version| SeenRecord { record, version, connection }),
        );
    }

    /// The place of a claim's node, if the claim may be granted with it.
    pub(crate) fn place(&self, claim: &Claim, queue: &Queue) -> Option<Place> {
        let (position, node) = queue.own(claim.id)?;
        let place = Place {
            sequence: paths::sequence(&node.path)?,
            version: node.stat.version,
            session: node.stat.ephemeral_owner,
            least_token: node.bid.as_ref()?.least_token,
            token: node.token()?,
            is_granted: position == 0,
        };
        (self.lasts(claim, place.session) && !queue.is_overtaken(node)).then_some(place)
    }

    fn holding<'a>(&self, claim: &Claim, queue: &'a Queue) -> Option<(&'a Node, Place)> {
        queue.first().zip(self.place(claim, queue).filter(|place| place.is_granted))
    }

    /// Whether a node that `session` owns will stay for the TTL after a write on this connection.
    fn lasts(&self, claim: &Claim, session: i64) -> bool {
        session == 0 || session == self.connection.session() && self.connection.outlasts(claim.ttl)
    }

    /// Rewrites the claim's node, which shows contenders that it is alive.
    fn keep(&self, claim: &Claim, path: String, place: Place, outcome: Outcome) -> Plan {
        self.places.writing(claim);
        let data = format::encode(&bid(claim, place.least_token));
        let writes = vec![Write::Set(path, data, Some(place.version))];
        Plan { writes, then: Then::Kept(place, outcome) }
    }

    fn claim(&self, claim: &Claim, terms: &Terms, queue: &Queue) -> Result<Plan, Error> {
        if self.places.is_withdrawn(claim.id) {
            return Err(Error::withdrawn());
        }
        let (own, place) = (queue.own(claim.id), self.place(claim, queue));
        if terms.queue || own.is_some() || queue.first().is_none() {
            queue.check_vanished(terms.last_holder.as_ref())?;
        }
        let Some(first) = queue.first() else { return self.join(claim, queue, None) };
        if let Some(place) = place.filter(|place| place.is_granted && !first.is_revoked()) {
            let granted = Granted { token: place.token, note: queue.record.note() };
            let granted = Outcome::Claimed(Claimed::Granted(granted));
            return Ok(self.keep(claim, first.path.clone(), place, granted));
        }
        let holder = first.holder();
        if terms.replaces(&holder) {
            return Ok(first_write(queue.remove(0, first)));
        }
        Ok(match (own, place) {
            (None, _) if terms.queue => self.join(claim, queue, Some(holder.into()))?,
            (Some((at @ 1.., node)), Some(place)) if terms.queue => {
                match queue.node(at - 1).filter(|before| at > 1 && is_abandoned(before, node)) {
                    Some(before) => first_write(queue.remove(at - 1, before)),
                    None => {
                        let queued = Outcome::Claimed(Claimed::Queued(holder));
                        self.keep(claim, node.path.clone(), place, queued)
                    }
                }
            }
            (Some((at, node)), _) if !node.is_revoked() => first_write(queue.remove(at, node)),
            _ => {
                self.places.set(claim.id, None);
                answer(Outcome::Claimed(Claimed::Held(holder)))
            }
        })
    }

    /// Makes the claim's node. The record gets the same time as that node, so its floor is at or above
    /// the new token before anyone knows what that is.
    fn join(
        &self,
        claim: &Claim,
        queue: &Queue,
        behind: Option<Box<Holder>>,
    ) -> Result<Plan, Error> {
        let floor = queue.record.floor.saturating_add(1);
        let bid = bid(claim, FencingToken::new(floor).map_err(|_| Error::tokens_exhausted())?);
        // A session that could end before the TTL must not take the node with it.
        let (mode, session) = match self.connection.outlasts(claim.ttl) {
            true => (CreateMode::EphemeralSequential, self.connection.session()),
            false => (CreateMode::PersistentSequential, 0),
        };
        let record = Record { floor, ..queue.record.clone() };
        let mut writes = queue.put_record(&record);
        writes.extend(enter(queue, &paths::child_prefix(claim.id), format::encode(&bid), mode));
        self.places.writing(claim);
        Ok(Plan { writes, then: Then::Joined { bid, session, record, behind } })
    }

    /// The outcome of writes that have applied, or `None` if the request must be planned again.
    pub(crate) fn finish(
        &self,
        request: Request<'_>,
        then: Then,
        results: &[MultiWriteResult],
    ) -> Result<Option<Outcome>, Error> {
        use MultiWriteResult::{Create, SetData};

        let claim = request.subject().1;
        let remember = |record: Record, write: &MultiWriteResult, mtime| {
            let version = if let SetData { stat } = write { stat.version } else { 0 };
            let record = record.written_at(mtime);
            if let Some(claim) = claim {
                self.remember(claim, &record, Some(version));
            }
            record
        };
        let (place, outcome) = match (then, results) {
            (Then::Answer(outcome), _) => return Ok(Some(outcome)),
            (Then::Noted(record), _) => {
                if let [write @ SetData { stat }, ..] = results {
                    remember(record, write, stat.mtime);
                }
                return Ok(Some(Outcome::NoteWrite(NoteWrite::Written)));
            }
            (Then::Kept(place, outcome), [SetData { stat }]) => {
                (Place { version: stat.version, ..place }, Some(outcome))
            }
            (
                Then::Joined { bid, session, record, behind },
                [write, .., Create { path, .. }, SetData { stat }],
            ) => {
                let sequence = paths::sequence(path).filter(|&n| n < i32::MAX as u64);
                let why = "its sequence numbers are used up; delete the queue while it is empty";
                let sequence = sequence.ok_or_else(|| Error::bad_record(path, why))?;
                // Curator does not write the record, so only the count shows that it has not come first.
                let (token, is_granted) = (bid.token(stat.mtime), stat.num_children == 1);
                let note = remember(record, write, stat.mtime).note();
                let claimed = match is_granted {
                    true => Some(Claimed::Granted(Granted { token, note })),
                    false => behind.map(|holder| Claimed::Queued(*holder)),
                };
                let least_token = bid.least_token;
                let place = Place { sequence, version: 0, session, least_token, token, is_granted };
                (place, claimed.map(Outcome::Claimed))
            }
            _ => return Ok(None),
        };
        if let Some(claim) = claim {
            self.places.set(claim.id, Some(place));
        }
        Ok(outcome)
    }

    fn write_note(&self, claim: &Claim, note: &Note, queue: &Queue) -> Plan {
        let Some((node, _)) = self.holding(claim, queue) else {
            return answer(Outcome::NoteWrite(NoteWrite::Gone));
        };
        let Some(record) = queue.record.with_note(note) else {
            return answer(Outcome::NoteWrite(NoteWrite::Conflict(queue.record.note())));
        };
        let mut writes = queue.put_record(&record);
        writes.push(Write::Check(node.path.clone(), None));
        Plan { writes, then: Then::Noted(record) }
    }
}

/// Creates a child of the queue. The last write changes no data, and is there for the `Stat` that it
/// returns, with the server's time and the number of children.
fn enter(queue: &Queue, child: &str, data: Vec<u8>, mode: CreateMode) -> Vec<Write> {
    let parent = &queue.paths.queue;
    let create = || Write::Create(parent.clone(), Vec::new(), CreateMode::Container);
    let (kept, version) = queue.parent.clone().unwrap_or_default();
    let enter = [
        Write::Create(queue.paths.child(child), data, mode),
        Write::Set(parent.clone(), kept, Some(version)),
    ];
    queue.parent.is_none().then(create).into_iter().chain(enter).collect()
}

/// Whether a waiter had gone its TTL without a claim when `witness` was last written. The times are
/// the leader's wall clock, which is good enough for a node that is not first, and so holds nothing.
fn is_abandoned(waiter: &Node, witness: &Node) -> bool {
    let idle = witness.stat.mtime.saturating_sub(waiter.stat.mtime);
    waiter.bid.as_ref().is_some_and(|bid| i128::from(idle) * 1000 > bid.ttl_micros.into())
}

fn revoke(token: FencingToken, queue: &Queue) -> Plan {
    match queue.first().filter(|first| first.token() == Some(token)) {
        Some(Node { path, stat, bid: Some(bid), .. }) if !bid.revoked => {
            let data = format::encode(&Bid { revoked: true, ..bid.clone() });
            commit(vec![Write::Set(path.clone(), data, Some(stat.version))], Outcome::Revoked(true))
        }
        first => answer(Outcome::Revoked(first.is_some())),
    }
}

fn advance(past: FencingToken, queue: &Queue) -> Plan {
    let (old, first) = (&queue.record, queue.first());
    let mut writes = queue.put_record(&Record {
        floor: old.floor.max(past.get()),
        advanced: old.advanced.max(past.get()),
        exempt: first.filter(|first| !queue.is_overtaken(first)).and_then(Node::token),
        ..old.clone()
    });
    writes.extend(first.map(|first| Write::Check(first.path.clone(), None)));
    commit(writes, Outcome::Done)
}

/// Uses every permission in one transaction, in which nobody can see the node come and go.
fn preflight(queue: &Queue) -> Plan {
    const CHILD: &str = "preflight";
    let mut writes = queue.put_record(&queue.record);
    writes.extend(enter(queue, CHILD, Vec::new(), CreateMode::Persistent));
    writes.push(Write::Delete(queue.paths.child(CHILD), None));
    commit(writes, Outcome::Done)
}
