//! What each operation does to a lease's record, as pure functions.
//!
//! A store loads a [`Record`], calls one method with the time, and saves the record if it changed.
//! Those three must be one atomic step. [`CasStore`](crate::cas::CasStore) does that for a store
//! that has compare-and-swap. Use this module directly to keep a stored format of your own.

use std::time::{Duration, SystemTime};

use crate::{
    Error, Expiry, FencingToken, Holder, Name, Note, Status,
    store::{Answer, Claim, Claimed, Granted, NoteWrite, Operation, Renewal, Terms},
};

#[cfg(test)]
mod tests;

/// How many withdrawn claims a record remembers.
pub const MAX_BARRED: usize = 64;

/// The time of a claim or a renewal, in whatever form the store keeps it.
pub trait Stamp: Clone {
    /// How `grant` ends if it is not renewed, or `None` if it has expired by `now`.
    fn expiry(grant: &Grant<Self>, now: &Self) -> Option<Expiry>;

    /// The stamp for a renewal, at this time, of a grant that was last renewed at `earlier`.
    ///
    /// It must never move the expiry earlier, because a request that stalled after reading the
    /// clock can commit on top of its own retry. It must change an [`Expiry::WhenUnchanged`].
    #[must_use]
    fn after(&self, earlier: &Self) -> Self;

    /// The wall clock's reading, which is only shown.
    fn wall(&self) -> Option<SystemTime>;
}

/// When an operation runs. Read the clock before the record or with it, never after: a grant that
/// was renewed in between would seem to have expired.
#[derive(Clone, Debug)]
pub struct Now<S> {
    /// The time.
    pub stamp: S,
    /// The least token for a new grant, such as the time in microseconds. It keeps tokens rising
    /// when the record is deleted. It is cut to [`FencingToken::MAX_ADVANCE`], so that a wrong
    /// clock cannot use up the tokens.
    pub least_token: u64,
}

/// Everything that is kept for one name. The default stands for a name with no record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record<S> {
    /// The highest token issued or advanced past.
    pub floor: Option<FencingToken>,
    /// The latest grant, until it is released. It may have expired.
    pub grant: Option<Grant<S>>,
    /// The note, which outlives grants.
    pub note: Note,
    /// The ids of the claims that were released while unsettled, latest first.
    pub barred: Vec<String>,
}

/// One holder's part of a [`Record`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant<S> {
    /// The [`GrantId`](crate::store::GrantId) of its claim, as that displays.
    pub id: String,
    /// The holder's label.
    pub owner: String,
    /// Its token.
    pub token: FencingToken,
    /// How long each claim or renewal keeps it.
    pub ttl: Duration,
    /// When it was granted, by the wall clock.
    pub since: Option<SystemTime>,
    /// When it was last claimed or renewed.
    pub renewed: S,
    /// Whether its renewals are refused.
    pub revoked: bool,
}

impl<S> Default for Record<S> {
    fn default() -> Self {
        Self { floor: None, grant: None, note: Note::default(), barred: Vec::new() }
    }
}

impl<S: Stamp> Record<S> {
    /// Runs one item of a [`Store::batch`](crate::Store::batch).
    pub fn apply(&mut self, operation: &Operation, now: &Now<S>) -> Result<Answer, Error> {
        match operation {
            Operation::Claim(claim, terms) => self.claim(claim, terms, now).map(Answer::Claim),
            Operation::Renew(claim) => Ok(Answer::Renew(self.renew(claim, now))),
            Operation::Release { claim, unsettled } => {
                self.release(claim, *unsettled);
                Ok(Answer::Release)
            }
        }
    }

    /// [`Store::claim`](crate::Store::claim). An error leaves the record as it was.
    pub fn claim(&mut self, claim: &Claim, terms: &Terms, now: &Now<S>) -> Result<Claimed, Error> {
        let id = claim.id.to_string();
        if self.barred.contains(&id) {
            return Err(Error::withdrawn());
        }
        if let Some(own) = self.live(now).filter(|grant| grant.id == id && !grant.revoked) {
            own.renewed = now.stamp.after(&own.renewed);
            return Ok(Claimed::Granted(Granted { token: own.token, note: self.note.clone() }));
        }
        if let Some(holder) = self.holder(now).filter(|holder| !terms.replaces(holder)) {
            return Ok(Claimed::Held(holder));
        }
        let floor = self.floor.map(FencingToken::get);
        terms.check_free(floor)?;
        let least = now.least_token.min(FencingToken::MAX_ADVANCE.get());
        let token = FencingToken::new(least.max(floor.unwrap_or(0) + 1))
            .map_err(|_| Error::tokens_exhausted())?;
        self.floor = Some(token);
        self.grant = Some(Grant {
            id,
            owner: claim.owner.to_string(),
            token,
            ttl: claim.ttl,
            since: now.stamp.wall(),
            renewed: now.stamp.clone(),
            revoked: false,
        });
        Ok(Claimed::Granted(Granted { token, note: self.note.clone() }))
    }

    /// [`Store::renew`](crate::Store::renew).
    pub fn renew(&mut self, claim: &Claim, now: &Now<S>) -> Renewal {
        match self.held_by(claim, now) {
            None => Renewal::Gone,
            Some(grant) if grant.revoked => Renewal::Revoked,
            Some(grant) => {
                grant.renewed = now.stamp.after(&grant.renewed);
                Renewal::Renewed
            }
        }
    }

    /// [`Store::release`](crate::Store::release).
    pub fn release(&mut self, claim: &Claim, unsettled: bool) {
        let id = claim.id.to_string();
        // An expired grant goes too, so that a stalled renewal of it cannot commit afterwards.
        self.grant.take_if(|grant| grant.id == id);
        if unsettled && !self.barred.contains(&id) {
            self.barred.insert(0, id);
            self.barred.truncate(MAX_BARRED);
        }
    }

    /// [`Store::write_note`](crate::Store::write_note).
    pub fn write_note(&mut self, claim: &Claim, note: &Note, now: &Now<S>) -> NoteWrite {
        if self.held_by(claim, now).is_none() {
            return NoteWrite::Gone;
        }
        if !note.follows(self.note.version) {
            return NoteWrite::Conflict(self.note.clone());
        }
        self.note = note.clone();
        NoteWrite::Written
    }

    /// [`Store::revoke`](crate::Store::revoke).
    pub fn revoke(&mut self, token: FencingToken, now: &Now<S>) -> bool {
        let Some(grant) = self.live(now).filter(|grant| grant.token == token) else { return false };
        grant.revoked = true;
        true
    }

    /// [`Store::advance`](crate::Store::advance).
    pub fn advance(&mut self, past: FencingToken) {
        self.floor = self.floor.max(Some(past));
    }

    /// [`Store::read`](crate::Store::read).
    pub fn status(&self, name: &Name, now: &Now<S>) -> Status {
        Status { name: name.clone(), holder: self.holder(now), note: self.note.clone() }
    }

    /// [`Store::holder`](crate::Store::holder).
    pub fn holder(&self, now: &Now<S>) -> Option<Holder> {
        let grant = self.grant.as_ref()?;
        Some(Holder {
            expiry: S::expiry(grant, &now.stamp)?,
            owner: grant.owner.clone(),
            token: Some(grant.token),
            since: grant.since,
            renewed: grant.renewed.wall(),
            ttl: Some(grant.ttl),
            revoked: grant.revoked,
        })
    }

    fn live(&mut self, now: &Now<S>) -> Option<&mut Grant<S>> {
        self.grant.as_mut().filter(|grant| S::expiry(grant, &now.stamp).is_some())
    }

    fn held_by(&mut self, claim: &Claim, now: &Now<S>) -> Option<&mut Grant<S>> {
        self.live(now).filter(|grant| grant.id == claim.id.to_string())
    }
}

impl Terms {
    /// Whether [`take_over`](Self::take_over) is the version that `holder` has.
    pub fn replaces(&self, holder: &Holder) -> bool {
        matches!(&holder.expiry, Expiry::WhenUnchanged { version, .. }
            if self.take_over.as_ref() == Some(version))
    }
}
