//! What a store remembers of its own nodes, so that a renewal, a note or a release needs no read.

use std::{collections::HashMap, time::Instant};

use lease_core::{
    Clock, FencingToken, Moment,
    store::{Claim, GrantId, Withdrawn},
};
use parking_lot::Mutex;

use crate::{format::Record, paths};

#[derive(Default)]
pub(crate) struct Places {
    entries: Mutex<HashMap<GrantId, Entry>>,
    withdrawn: Mutex<Withdrawn>,
}

struct Entry {
    claim: Claim,
    /// When a write that keeps the node was last about to be sent.
    written: Instant,
    place: Option<Place>,
    record: Option<SeenRecord>,
}

/// A name's record without its note's text, as a claim last saw it.
#[derive(Clone)]
pub(crate) struct SeenRecord {
    pub(crate) record: Record,
    pub(crate) version: i32,
    /// The connection that showed it. Another may lead to a restored server, which reuses versions.
    pub(crate) connection: Moment,
}

/// A claim's node, as of the last write that was answered.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) sequence: u64,
    pub(crate) version: i32,
    /// The session that owns it, or 0 if it is persistent.
    pub(crate) session: i64,
    pub(crate) least_token: FencingToken,
    pub(crate) token: FencingToken,
    pub(crate) is_granted: bool,
}

impl Place {
    pub(crate) fn child(&self, claim: &Claim) -> String {
        format!("{}{:010}", paths::child_prefix(claim.id), self.sequence)
    }
}

impl Entry {
    /// The holder's deadline has passed, with time to spare for its own release.
    fn has_lapsed(&self) -> bool {
        self.written.elapsed() > self.claim.ttl * 5 / 4
    }
}

impl Places {
    pub(crate) fn get(&self, id: GrantId) -> Option<Place> {
        self.entries.lock().get(&id)?.place
    }

    /// Call this before each write that makes or keeps the claim's node.
    pub(crate) fn writing(&self, claim: &Claim) {
        let (mut entries, written) = (self.entries.lock(), Instant::now());
        let new = || Entry { claim: claim.clone(), written, place: None, record: None };
        entries.entry(claim.id).or_insert_with(new).written = written;
    }

    pub(crate) fn set(&self, id: GrantId, place: Option<Place>) {
        if let Some(entry) = self.entries.lock().get_mut(&id) {
            entry.place = place;
        }
    }

    pub(crate) fn record(&self, id: GrantId) -> Option<SeenRecord> {
        self.entries.lock().get(&id)?.record.clone()
    }

    pub(crate) fn set_record(&self, id: GrantId, record: Option<SeenRecord>) {
        if let Some(entry) = self.entries.lock().get_mut(&id) {
            entry.record = record;
        }
    }

    pub(crate) fn remove(&self, id: GrantId) {
        self.entries.lock().remove(&id);
    }

    pub(crate) fn has_lapsed(&self, id: GrantId) -> bool {
        self.entries.lock().get(&id).is_some_and(Entry::has_lapsed)
    }

    /// Forgets a claim that has no node, unless a write has begun since it lapsed.
    pub(crate) fn remove_lapsed(&self, id: GrantId) {
        let mut entries = self.entries.lock();
        if entries.get(&id).is_some_and(Entry::has_lapsed) {
            entries.remove(&id);
        }
    }

    pub(crate) fn lapsed(&self) -> Vec<Claim> {
        let entries = self.entries.lock();
        entries.values().filter(|entry| entry.has_lapsed()).map(|it| it.claim.clone()).collect()
    }

    /// Stops a claim that is still running from sending another write.
    pub(crate) fn withdraw(&self, id: GrantId) {
        self.withdrawn.lock().insert(id, Clock::system().now());
    }

    pub(crate) fn is_withdrawn(&self, id: GrantId) -> bool {
        self.withdrawn.lock().contains(id)
    }
}
