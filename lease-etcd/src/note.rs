//! Writes notes. A holder remembers the record that it was granted with, and so needs no read.

use std::iter::once;

use etcd_client::{Compare, CompareOp};
use lease_core::{
    Error, Name, Note,
    store::{Claim, NoteWrite},
};
use quick_cache::sync::Cache;

use crate::{
    context::Call,
    record::{Record, State},
};

/// How many records a store remembers.
const REMEMBERED: usize = 4096;

/// Records without their notes' text, and the revisions that wrote them. A write is conditional on that
/// revision, so one that is out of date only costs a request.
pub(crate) struct Records(Cache<Name, (Record, i64)>);

impl Default for Records {
    fn default() -> Self {
        Self(Cache::new(REMEMBERED))
    }
}

impl Records {
    /// `modified` is 0 for a name with no record, which is what is assumed of any other name.
    pub(crate) fn remember(&self, name: &Name, record: &Record, modified: i64) {
        if modified != 0 {
            self.0.insert(name.clone(), (record.without_text(), modified));
        }
    }
}

impl Call<'_> {
    pub(crate) async fn write_note(&self, claim: &Claim, note: &Note) -> Result<NoteWrite, Error> {
        let Some((first, created, has_held, waited)) = self
            .table()
            .key(claim.id)
            .map(|key| (key.first, key.created, key.has_held, key.waited))
        else {
            return Ok(NoteWrite::Gone);
        };
        let (keys, records) = (self.keys(&claim.name), &self.context.records);
        let mut known = (has_held && created != 0).then(|| {
            let (record, modified) = records.0.get(&claim.name).unwrap_or_default();
            (created, record.with_note(note), modified)
        });
        loop {
            if let Some((created, Some(record), modified)) = known {
                let exists = Compare::create_revision(keys.entry(first), CompareOp::Equal, created);
                // A restore can bring back the keys that it waited behind.
                let holds = once(exists).chain(waited.then(|| keys.none_is_older_than(created)));
                let reply = self.etcd.write(record.write(&keys, holds, modified)).await?;
                if reply.succeeded {
                    records.remember(&claim.name, &record, reply.revision);
                    return Ok(NoteWrite::Written);
                }
            }
            let state = State::take(keys.clone(), &mut self.etcd.read(State::reads(&keys)).await?)?;
            let Some(own) = state.held_by(first) else { return Ok(NoteWrite::Gone) };
            let Some(record) = state.record.with_note(note) else {
                return Ok(NoteWrite::Conflict(state.note()));
            };
            known = Some((own.created, Some(record), state.record_modified));
        }
    }
}
