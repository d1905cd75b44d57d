//! The store's operations, their plans and their outcomes, as data.

use lease_core::{
    FencingToken, Holder, Name, Note, Status,
    store::{Claim, Claimed, NoteWrite, Renewal, Terms},
};

use crate::{
    format::{Bid, Record},
    places::Place,
    queue::Queue,
    transaction::Write,
};

#[derive(Clone, Copy)]
pub(crate) enum Request<'a> {
    Claim(&'a Claim, &'a Terms),
    Renew(&'a Claim),
    Release {
        claim: &'a Claim,
        unsettled: bool,
    },
    /// Deletes the claim's node if nothing has kept it for its TTL.
    Expire(&'a Claim),
    WriteNote(&'a Claim, &'a Note),
    Read(&'a Name),
    Revoke(&'a Name, FencingToken),
    Advance(&'a Name, FencingToken),
    Preflight(&'a Name),
}

#[derive(Debug)]
pub(crate) enum Outcome {
    Claimed(Claimed),
    Renewal(Renewal),
    NoteWrite(NoteWrite),
    Status(Status),
    Revoked(bool),
    Done,
}

/// With no writes, the answer counts only if the read was up to date.
pub(crate) struct Plan {
    pub(crate) writes: Vec<Write>,
    pub(crate) then: Then,
}

/// What follows once the writes have applied.
pub(crate) enum Then {
    Answer(Outcome),
    PlanAgain,
    /// The first write set the claim's own node.
    Kept(Place, Outcome),
    /// The first write stored this record, which has a new note.
    Noted(Record),
    /// The first write stored the record. The last two made the claim's node, and counted the queue.
    Joined {
        bid: Bid,
        session: i64,
        record: Record,
        behind: Option<Box<Holder>>,
    },
}

impl Plan {
    /// Whether it only keeps or deletes a waiter's node, which changes nobody else's answer.
    pub(crate) fn is_behind_the_holder(&self) -> bool {
        matches!(
            (&self.then, &self.writes[..]),
            (Then::Kept(Place { is_granted: false, .. }, _), _)
                | (_, [Write::Check(..), Write::Delete(..)])
        )
    }
}

impl<'a> Request<'a> {
    /// Whether it withdraws a claim that has no node, and so only has to change the record's version.
    pub(crate) fn only_bars(self, queue: &Queue) -> bool {
        matches!(self, Self::Release { claim, unsettled: true } if queue.own(claim.id).is_none())
    }

    pub(crate) fn subject(self) -> (&'a Name, Option<&'a Claim>) {
        match self {
            Self::Claim(claim, _)
            | Self::Renew(claim)
            | Self::Release { claim, .. }
            | Self::Expire(claim)
            | Self::WriteNote(claim, _) => (&claim.name, Some(claim)),
            Self::Read(name)
            | Self::Revoke(name, _)
            | Self::Advance(name, _)
            | Self::Preflight(name) => (name, None),
        }
    }
}
