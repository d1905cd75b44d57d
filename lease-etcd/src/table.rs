//! Which key each claim has, and which etcd lease each key is on. It does no I/O.
//!
//! A grant, a put or a revoke can reach etcd long after it was given up on. So an etcd lease's id is
//! granted once and never relied on after a revoke of it may have been sent, and each attempt to join
//! a queue has a key of its own.

use std::time::Duration;

use lease_core::{
    Error, ErrorKind, Moment, Name, Options,
    store::{Claim, GrantId, Withdrawn},
};

use crate::{
    key::{Key, KeyMap, Put},
    leases::{Leases, Place},
};

/// A grant that is released sooner than this after its claim is unlikely to have a waiter.
const BRIEF: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct Table {
    keys: KeyMap,
    pub(crate) leases: Leases,
    pub(crate) withdrawn: Withdrawn,
}

/// A key that is being taken off one etcd lease.
pub(crate) struct Leaving {
    pub(crate) id: GrantId,
    pub(crate) name: Name,
    pub(crate) first: Place,
    pub(crate) place: Place,
    pub(crate) put: Put,
    /// Whether it has held its name for long enough that someone may be waiting.
    pub(crate) may_have_waiters: bool,
}

impl Table {
    /// Whether the claim may have left anything in etcd.
    pub(crate) fn contains(&self, id: GrantId) -> bool {
        self.keys.expires(id).is_some()
    }

    /// The claim's key, if it may exist and can still be relied on.
    pub(crate) fn key(&mut self, id: GrantId) -> Option<&mut Key> {
        self.keys.get_mut(id).filter(|key| !key.is_leaving && key.put != Put::None)
    }

    /// The same at any stage, unless the claim has since joined again with another key.
    pub(crate) fn same_key(&mut self, id: GrantId, first: Place) -> Result<&mut Key, Error> {
        let key = self.keys.get_mut(id).filter(|key| !key.is_leaving && key.first == first);
        key.ok_or_else(overtaken)
    }

    /// Records the key that `claim` is about to put on `lease`.
    pub(crate) fn add(&mut self, claim: &Claim, lease: i64, now: Moment) -> Result<Place, Error> {
        if self.withdrawn.contains(claim.id) {
            return Err(Error::withdrawn());
        }
        if self.contains(claim.id) {
            return Err(overtaken());
        }
        self.forget_abandoned(now);
        let expires = now + claim.ttl;
        let place = self.leases.occupy(lease, claim.id, expires);
        self.keys.insert(claim.id, Key::new(claim.name.clone(), place, expires));
        Ok(place)
    }

    /// Drops the keys that the engine has given up releasing.
    fn forget_abandoned(&mut self, now: Moment) {
        for key in self.keys.make_room(now - Options::MAX_TTL * 2) {
            key.moves.into_iter().chain([key.place]).for_each(|place| self.leases.vacate(place));
        }
    }

    /// Records that the claim's key is about to be moved to `lease`.
    pub(crate) fn add_move(&mut self, id: GrantId, lease: i64) -> Result<Place, Error> {
        let key = self.keys.get_mut(id).filter(|key| !key.is_leaving).ok_or_else(overtaken)?;
        let place = self.leases.occupy(lease, id, key.expires);
        key.moves.push(place);
        Ok(place)
    }

    /// Records a move that applied at `revision`, and returns the places that the key has left.
    ///
    /// Earlier moves were conditional on earlier revisions, so they can no longer apply. Later ones can.
    pub(crate) fn moved(
        &mut self,
        id: GrantId,
        to: Place,
        revision: i64,
    ) -> Result<Vec<Place>, Error> {
        let key = self.key(id).ok_or_else(overtaken)?;
        let earlier = key.moves.iter().position(|&place| place == to).ok_or_else(overtaken)?;
        let mut left: Vec<_> = key.moves.drain(..=earlier).collect();
        left[earlier] = key.place;
        (key.place, key.modified) = (to, revision);
        left.iter().for_each(|&place| self.leases.vacate(place));
        Ok(left)
    }

    /// Puts off the deletion of a key that is about to be renewed, and returns it.
    pub(crate) fn extend(&mut self, claim: &Claim, now: Moment) -> Option<Key> {
        let key = self.key(claim.id)?;
        key.expires = key.expires.max(now + claim.ttl);
        let key = key.clone();
        self.keys.pack(claim.id);
        Some(key)
    }

    /// Stores the key of a grant in less space, if nothing about it is unusual.
    pub(crate) fn settle(&mut self, id: GrantId) {
        self.keys.pack(id);
    }

    /// Stops relying on the claim's key. Call this before deleting it.
    pub(crate) fn give_up(&mut self, id: GrantId) -> Option<Place> {
        let key = self.keys.get_mut(id)?;
        (key.is_leaving, key.mirror) = (true, None);
        Some(key.first)
    }

    /// The oldest place that a key which was given up may be in. That one must be cleared first,
    /// because a move that is on its way can only take the key to a later one.
    pub(crate) fn leaving(&mut self, id: GrantId, first: Place, now: Moment) -> Option<Leaving> {
        let key = self.keys.get_mut(id).filter(|key| key.first == first)?;
        let is_brief =
            self.leases.get(key.place.lease).is_none_or(|it| it.is_new(key.expires, now - BRIEF));
        let may_have_waiters = !is_brief && key.put == Put::Answered && key.has_held;
        Some(Leaving {
            id,
            name: key.name.clone(),
            first,
            place: key.place,
            put: key.put,
            may_have_waiters,
        })
    }

    /// The key is not at `place`, and never will be.
    pub(crate) fn vacate(&mut self, id: GrantId, place: Place) {
        if let Some(key) = self.keys.get_mut(id) {
            key.moves.retain(|&other| other != place);
            if key.place == place && key.moves.is_empty() {
                self.keys.remove(id);
            } else if key.place == place {
                (key.place, key.modified) = (key.moves.remove(0), 0);
            }
        }
        self.leases.vacate(place);
    }

    /// Gives up the keys on shared etcd leases that have gone unrenewed for their TTL.
    pub(crate) fn expire(&mut self, now: Moment) -> Vec<(GrantId, Place)> {
        let expired = self.leases.expired(now, |id| self.keys.expires(id));
        expired.into_iter().filter_map(|id| Some((id, self.give_up(id)?))).collect()
    }
}

pub(crate) fn overtaken() -> Error {
    Error::new(ErrorKind::Unavailable, "another request for the same claim overtook this one")
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Moment = Moment::from_nanos(1);

    fn claim() -> Claim {
        let (name, ttl) = (Name::new("x").unwrap(), Duration::from_secs(3));
        Claim { name, id: GrantId::random(), owner: "test".into(), ttl }
    }

    fn stored(table: &mut Table, claim: &Claim, is_shared: bool) -> Place {
        let lease = table.leases.create(3, 2, is_shared, NOW);
        let place = table.add(claim, lease, NOW).unwrap();
        assert!(table.key(claim.id).is_none());
        table.same_key(claim.id, place).unwrap().put = Put::Answered;
        place
    }

    #[test]
    fn a_key_is_relied_on_only_between_its_put_and_its_first_deletion() {
        let (mut table, claim) = (Table::default(), claim());
        let first = stored(&mut table, &claim, false);
        assert!(table.key(claim.id).is_some());
        table.give_up(claim.id).unwrap();
        assert!(table.key(claim.id).is_none() && table.same_key(claim.id, first).is_err());

        table.vacate(claim.id, first);
        let second = stored(&mut table, &claim, false);
        table.vacate(claim.id, first);
        assert!(second != first && table.leaving(claim.id, first, NOW).is_none());
        assert!(table.key(claim.id).is_some());
    }

    #[test]
    fn a_move_rules_out_earlier_moves_and_not_later_ones() {
        let (mut table, claim) = (Table::default(), claim());
        let first = stored(&mut table, &claim, false);
        let [a, b, c] = [(); 3].map(|()| {
            let lease = table.leases.create(3, 3, false, NOW);
            table.add_move(claim.id, lease).unwrap()
        });
        assert_eq!(table.moved(claim.id, b, 7).unwrap(), [a, first]);
        assert!(table.moved(claim.id, a, 6).is_err());
        assert_eq!(table.moved(claim.id, c, 8).unwrap(), [b]);
    }

    #[test]
    fn only_a_key_that_was_not_renewed_expires() {
        let (mut table, idle, renewed) = (Table::default(), claim(), claim());
        let first = stored(&mut table, &idle, true);
        stored(&mut table, &renewed, true);
        table.extend(&renewed, NOW + idle.ttl / 2).unwrap();
        assert_eq!(table.expire(NOW + idle.ttl / 2), []);
        assert_eq!(table.expire(NOW + idle.ttl), [(idle.id, first)]);
        assert!(table.extend(&idle, NOW + idle.ttl).is_none());
    }
}
