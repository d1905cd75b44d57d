//! The claims that a store's client must no longer send.

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use crate::{Moment, store::GrantId};

/// A batch that was slower than this could apply a withdrawn claim, which would then last one TTL.
const KEPT_FOR: Duration = Duration::from_mins(1);

/// Every claim that was withdrawn in the last minute.
///
/// A store that runs a batch in several requests needs it: another batch can withdraw a claim before
/// this one has come to it.
#[derive(Debug, Default)]
pub struct Withdrawn {
    ids: HashSet<GrantId>,
    /// When each was withdrawn, oldest first.
    by_age: VecDeque<(Moment, GrantId)>,
}

impl Withdrawn {
    /// Call it before anything is sent for an unsettled release.
    pub fn insert(&mut self, id: GrantId, now: Moment) {
        while let Some((_, old)) = self.by_age.pop_front_if(|&mut (at, _)| at + KEPT_FOR < now) {
            self.ids.remove(&old);
        }
        if self.ids.insert(id) {
            self.by_age.push_back((now, id));
        }
    }

    /// Whether the claim must fail with [`Error::withdrawn`](crate::Error::withdrawn).
    pub fn contains(&self, id: GrantId) -> bool {
        self.ids.contains(&id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_age_makes_it_forget() {
        let (mut withdrawn, start) = (Withdrawn::default(), Moment::default());
        let ids: Vec<_> = (0..20_000).map(|_| GrantId::random()).collect();
        ids.iter().for_each(|&id| withdrawn.insert(id, start));
        let later = GrantId::random();
        withdrawn.insert(later, start + KEPT_FOR);
        assert!(ids.iter().all(|&id| withdrawn.contains(id)));

        withdrawn.insert(GrantId::random(), start + KEPT_FOR * 2);
        assert!(withdrawn.contains(later) && !ids.iter().any(|&id| withdrawn.contains(id)));
    }
}
