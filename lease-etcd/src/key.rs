//! What a store knows of each claim's key. A process can have a great many, so the usual kind is packed.

use std::sync::Arc;

use foldhash::HashMap;
use lease_core::{Moment, Name, store::GrantId};

use crate::{leases::Place, mirror::Mirror};

/// How far the put of a key has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Put {
    /// It was not sent, or did not apply.
    None,
    /// It may yet apply.
    Unanswered,
    Answered,
}

/// A claim's key.
#[derive(Clone)]
pub(crate) struct Key {
    pub(crate) name: Name,
    /// Where it was put. The key is named after this place.
    pub(crate) first: Place,
    /// Where it is known to be.
    pub(crate) place: Place,
    /// Where moves that have not been answered may take it, oldest first.
    pub(crate) moves: Vec<Place>,
    pub(crate) put: Put,
    /// Its create revision, or 0 until that is known.
    pub(crate) created: i64,
    /// A revision at which it was last changed, was at `place` and was not revoked, or 0.
    pub(crate) modified: i64,
    /// When it has gone unrenewed for its TTL.
    pub(crate) expires: Moment,
    /// It may have joined behind another key.
    pub(crate) waited: bool,
    /// Its claim has been told that it holds.
    pub(crate) has_held: bool,
    /// A request that deletes it may have been sent.
    pub(crate) is_leaving: bool,
    /// When it reached the front after waiting, until that has been written down.
    pub(crate) since_us: Option<u64>,
    /// Keeps the copy of its queue running while it waits.
    pub(crate) mirror: Option<Arc<Mirror>>,
}

impl Key {
    pub(crate) fn new(name: Name, place: Place, expires: Moment) -> Self {
        Self {
            name,
            first: place,
            place,
            moves: Vec::new(),
            put: Put::None,
            created: 0,
            modified: 0,
            expires,
            waited: true,
            has_held: false,
            is_leaving: false,
            since_us: None,
            mirror: None,
        }
    }
}

/// The key of a grant that did not wait, and that has not changed since it was put.
struct Packed {
    name: Name,
    lease: i64,
    slot: Option<u16>,
    created: i64,
    expires: Moment,
}

impl Packed {
    fn of(key: &Key) -> Option<Self> {
        let is_usual = key.has_held
            && key.put == Put::Answered
            && (key.place, key.modified) == (key.first, key.created)
            && !(key.waited || key.is_leaving)
            && key.moves.is_empty()
            && key.since_us.is_none()
            && key.mirror.is_none();
        let Key { first: Place { lease, slot }, created, expires, .. } = *key;
        is_usual.then(|| Self { name: key.name.clone(), lease, slot, created, expires })
    }

    fn unpack(self) -> Key {
        let Self { name, lease, slot, created, expires } = self;
        let new = Key::new(name, Place { lease, slot }, expires);
        Key { put: Put::Answered, created, modified: created, waited: false, has_held: true, ..new }
    }
}

/// Each claim's key is in one of the two maps.
#[derive(Default)]
pub(crate) struct KeyMap {
    whole: HashMap<GrantId, Key>,
    packed: HashMap<GrantId, Packed>,
}

impl KeyMap {
    pub(crate) fn insert(&mut self, id: GrantId, key: Key) {
        self.whole.insert(id, key);
    }

    pub(crate) fn remove(&mut self, id: GrantId) {
        self.whole.remove(&id);
        self.packed.remove(&id);
    }

    pub(crate) fn expires(&self, id: GrantId) -> Option<Moment> {
        let whole = || self.whole.get(&id).map(|key| key.expires);
        self.packed.get(&id).map(|key| key.expires).or_else(whole)
    }

    /// The key stays unpacked until [`pack`](Self::pack) is called.
    pub(crate) fn get_mut(&mut self, id: GrantId) -> Option<&mut Key> {
        if let Some(packed) = self.packed.remove(&id) {
            self.whole.insert(id, packed.unpack());
        }
        self.whole.get_mut(&id)
    }

    pub(crate) fn pack(&mut self, id: GrantId) {
        if let Some(packed) = self.whole.get(&id).and_then(Packed::of) {
            self.whole.remove(&id);
            self.packed.insert(id, packed);
        }
    }

    /// If the map of whole keys is about to grow, this takes out those that expired before `oldest`. A
    /// key whose release was given up is always whole.
    pub(crate) fn make_room(&mut self, oldest: Moment) -> Vec<Key> {
        if self.whole.len() < self.whole.capacity() {
            return Vec::new();
        }
        self.whole.extract_if(|_, key| key.expires < oldest).map(|(_, key)| key).collect()
    }
}
