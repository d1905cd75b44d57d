//! The values that are stored, and what they say of a name.

use std::time::{Duration, SystemTime};

use etcd_client::{Compare, CompareOp, KeyValue, PutOptions, Txn, TxnOp};
use lease_core::{
    Error, Expiry, FencingToken, Holder, Name, Note, Status,
    store::{Claim, Granted},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    connection::{Read, Reply},
    keys::Keys,
    leases::Place,
};

/// The field that marks a value as ours, and holds its format.
const MARK: &str = "leasehold";
const FORMAT: u64 = 1;

pub(crate) fn encode(fields: &impl Serialize) -> Vec<u8> {
    #[derive(Serialize)]
    struct Marked<T> {
        leasehold: u64,
        #[serde(flatten)]
        fields: T,
    }
    serde_json::to_vec(&Marked { leasehold: FORMAT, fields }).expect("the fields are plain data")
}

/// `None` if another program wrote the value.
fn decode<T: DeserializeOwned>(key: &[u8], value: &[u8]) -> Result<Option<T>, Error> {
    // What this release writes is read in one pass, which a long list depends on.
    if value.starts_with(br#"{"leasehold":1,"#)
        && let Ok(fields) = serde_json::from_slice(value)
    {
        return Ok(Some(fields));
    }
    let value: Value = serde_json::from_slice(value).unwrap_or_default();
    match value.get(MARK).map(Value::as_u64) {
        None => Ok(None),
        Some(Some(FORMAT)) => T::deserialize(value).map(Some).map_err(|why| bad(key, why)),
        Some(Some(newer)) if newer > FORMAT => Err(Error::newer_format(place(key), newer, FORMAT)),
        Some(_) => Err(bad(key, "its format makes no sense")),
    }
}

/// For a key that no other program has any business with.
pub(crate) fn decode_own<T: DeserializeOwned>(stored: &KeyValue) -> Result<T, Error> {
    let key = stored.key();
    decode(key, stored.value())?.ok_or_else(|| bad(key, "another program wrote it"))
}

pub(crate) fn place(key: &[u8]) -> String {
    format!("the key {:?}", String::from_utf8_lossy(key))
}

fn bad(key: &[u8], why: impl std::fmt::Display) -> Error {
    Error::bad_record(place(key), why)
}

/// The value of one of our keys in a queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Contender {
    owner: String,
    ttl_us: u64,
    pub(crate) since_us: Option<u64>,
    pub(crate) revoked: bool,
    /// Its slot, if its etcd lease is shared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) slot: Option<u16>,
}

impl Contender {
    pub(crate) fn new(claim: &Claim, Place { slot, .. }: Place, since_us: Option<u64>) -> Self {
        let ttl_us = claim.ttl_micros();
        Self { owner: claim.owner.to_string(), ttl_us, since_us, revoked: false, slot }
    }
}

/// The wall clock, which is only for people to read.
pub(crate) fn now_us() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

/// A key in a queue.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) key: Vec<u8>,
    pub(crate) lease: i64,
    pub(crate) created: i64,
    pub(crate) modified: i64,
    /// `None` for another program's, such as `etcdctl lock`.
    pub(crate) contender: Option<Contender>,
}

impl Entry {
    pub(crate) fn new(stored: &KeyValue) -> Result<Self, Error> {
        if stored.lease() == 0 {
            return Err(bad(stored.key(), "it has no etcd lease, so it would hold for ever"));
        }
        Ok(Self {
            key: stored.key().into(),
            lease: stored.lease(),
            created: stored.create_revision(),
            modified: stored.mod_revision(),
            contender: decode(stored.key(), stored.value())?,
        })
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.contender.as_ref().is_some_and(|contender| contender.revoked)
    }

    /// Replaces the value unless it has changed. The key keeps its etcd lease and its turn.
    pub(crate) fn rewrite(&self, contender: &Contender) -> Txn {
        self.put(encode(contender), PutOptions::new().with_ignore_lease())
    }

    /// Moves the key to another etcd lease, unless it has changed. It keeps its turn.
    pub(crate) fn move_to(&self, Place { lease, slot }: Place) -> Txn {
        let options = PutOptions::new().with_lease(lease);
        match self.contender.clone() {
            Some(contender) => self.put(encode(&Contender { slot, ..contender }), options),
            None => self.put(Vec::new(), options.with_ignore_value()),
        }
    }

    fn put(&self, value: Vec<u8>, options: PutOptions) -> Txn {
        let is_unchanged = Compare::mod_revision(&*self.key, CompareOp::Equal, self.modified);
        Txn::new().when([is_unchanged]).and_then([TxnOp::put(&*self.key, value, Some(options))])
    }
}

/// What outlives grants. A name has none until it is given a note or advanced.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// What is added to a create revision to make a token.
    offset: u64,
    /// The create revision and the token of whoever held at the last advance.
    pinned: Option<(i64, FencingToken)>,
    note_version: u64,
    note: String,
}

impl Record {
    /// The record with `note`, if that is its next one.
    pub(crate) fn with_note(&self, note: &Note) -> Option<Self> {
        note.follows(self.note_version).then(|| Self {
            note_version: note.version,
            note: note.text.clone(),
            ..*self
        })
    }

    pub(crate) fn without_text(&self) -> Self {
        Self { note: String::new(), ..*self }
    }

    /// Stores it if `conditions` are true, and the stored record was last `modified` at that revision.
    pub(crate) fn write(
        &self,
        keys: &Keys,
        conditions: impl IntoIterator<Item = Compare>,
        modified: i64,
    ) -> Txn {
        let is_unchanged = Compare::mod_revision(&*keys.record, CompareOp::Equal, modified);
        let put = TxnOp::put(&*keys.record, encode(self), None);
        Txn::new()
            .when(Vec::from_iter(conditions.into_iter().chain([is_unchanged])))
            .and_then([put])
    }

    fn token(&self, created: i64) -> Option<FencingToken> {
        match self.pinned {
            Some((pinned, token)) if pinned == created => Some(token),
            _ => FencingToken::new(self.offset.checked_add_signed(created)?).ok(),
        }
    }

    /// A record by which every key created after `floor` has a token above `past`, and the one
    /// created at `floor` keeps its own. `None` if this is one already.
    fn advanced(&self, floor: i64, past: FencingToken) -> Option<Self> {
        let offset = past.get().saturating_sub(floor.cast_unsigned());
        let pinned = self.token(floor).map(|token| (floor, token));
        (offset > self.offset).then(|| Self { offset, pinned, ..self.clone() })
    }
}

/// A name, at one revision.
#[derive(Clone)]
pub(crate) struct State {
    keys: Keys,
    revision: i64,
    pub(crate) front: Option<Entry>,
    pub(crate) record: Record,
    pub(crate) record_modified: i64,
}

/// The status of a name with this key at the front of its queue, and this record.
pub(crate) fn status(
    prefix: &str,
    name: Name,
    front: Option<&KeyValue>,
    record: Option<&KeyValue>,
) -> Result<Status, Error> {
    let front = front.map(Entry::new).transpose()?;
    let state = State::new(Keys::new(prefix, &name), 0, front, record)?;
    Ok(Status { name, holder: state.holder()?, note: state.note() })
}

impl State {
    pub(crate) fn new(
        keys: Keys,
        revision: i64,
        front: Option<Entry>,
        record: Option<&KeyValue>,
    ) -> Result<Self, Error> {
        Ok(Self {
            keys,
            revision,
            front,
            record: record.map(decode_own).transpose()?.unwrap_or_default(),
            record_modified: record.map_or(0, KeyValue::mod_revision),
        })
    }

    pub(crate) fn reads(keys: &Keys) -> Vec<Read> {
        vec![keys.get_front(), keys.get_record()]
    }

    /// Takes what [`reads`](Self::reads) found.
    pub(crate) fn take(keys: Keys, reply: &mut Reply) -> Result<Self, Error> {
        let (front, record) = (reply.one(), reply.one());
        Self::new(
            keys,
            reply.revision,
            front.as_ref().map(Entry::new).transpose()?,
            record.as_ref(),
        )
    }

    /// The front of the queue, if it joined at this place.
    pub(crate) fn held_by(&self, first: Place) -> Option<&Entry> {
        self.front.as_ref().filter(|front| front.key == self.keys.entry(first).as_bytes())
    }

    pub(crate) fn token(&self, entry: &Entry) -> Result<FencingToken, Error> {
        let token = self.record.token(entry.created);
        token.ok_or_else(|| bad(self.keys.record.as_bytes(), "its offset leaves no tokens"))
    }

    pub(crate) fn note(&self) -> Note {
        Note { version: self.record.note_version, text: self.record.note.clone() }
    }

    pub(crate) fn granted(&self, entry: &Entry) -> Result<Granted, Error> {
        Ok(Granted { token: self.token(entry)?, note: self.note() })
    }

    pub(crate) fn holder(&self) -> Result<Option<Holder>, Error> {
        let Some(front) = &self.front else { return Ok(None) };
        let ours = front.contender.as_ref();
        let foreign = || format!("etcd lease {:x}", front.lease);
        let time = |micros| SystemTime::UNIX_EPOCH.checked_add(Duration::from_micros(micros));
        Ok(Some(Holder {
            owner: ours.map_or_else(foreign, |ours| ours.owner.clone()),
            token: ours.map(|_| self.token(front)).transpose()?,
            since: ours.and_then(|ours| time(ours.since_us?)),
            renewed: None,
            ttl: ours.map(|ours| Duration::from_micros(ours.ttl_us)),
            revoked: front.is_revoked(),
            expiry: Expiry::Unknown,
        }))
    }

    pub(crate) fn status(&self, name: &Name) -> Result<Status, Error> {
        Ok(Status { name: name.clone(), holder: self.holder()?, note: self.note() })
    }

    /// The record after an advance, if it needs changing. Those who wait have their keys already,
    /// so the floor is the holder's revision and not the store's.
    pub(crate) fn advanced(&self, past: FencingToken) -> Option<Record> {
        let floor = self.front.as_ref().map_or(self.revision, |f| f.created);
        self.record.advanced(floor, past)
    }

    /// Replaces the record, unless it or the holder has changed.
    pub(crate) fn rewrite(&self, record: &Record) -> Txn {
        let same_holder = match &self.front {
            Some(front) => Compare::create_revision(&*front.key, CompareOp::Equal, front.created),
            None => self.keys.queue_is_empty(),
        };
        record.write(&self.keys, [same_holder], self.record_modified)
    }
}

#[cfg(test)]
mod tests {
    use lease_core::ErrorKind;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const FIELDS: &str = concat!(
        r#"\{"leasehold":(1|1|1|0|2|"1")"#,
        r#"(,"(offset|pinned|note_version|note|owner|ttl_us|since_us|revoked)":"#,
        r#"(-?[0-9]{1,20}|"é"|null|true|\[[0-9]{1,3},[0-9]{1,18}\])){0,6}\}"#,
    );

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

        #[test]
        fn any_value_is_read_or_is_a_bad_record(
            value in prop_oneof![any::<Vec<u8>>(), FIELDS.prop_map(String::into_bytes)],
        ) {
            let errors = [decode::<Contender>(&value, &value).err(), decode::<Record>(b"", &value).err()];
            for error in errors.into_iter().flatten() {
                prop_assert_eq!(error.kind(), ErrorKind::BadRecord);
            }
        }

        #[test]
        fn any_record_survives_storage_and_gives_no_wrapped_token(
            offset: u64,
            note: String,
            created in 1..i64::MAX,
        ) {
            let record = Record { offset, note, ..Record::default() };
            prop_assert_eq!(decode(b"", &encode(&record))?, Some(record.clone()));
            prop_assert!(record.token(created).is_none_or(|token| token.get() > offset));
        }

        #[test]
        fn an_advance_keeps_the_holders_token_and_raises_all_later_ones(
            steps in prop::collection::vec((0..3_i64, 0..40_u64), 1..8),
        ) {
            let (mut record, mut holder) = (Record::default(), 1);
            for (handovers, past) in steps {
                holder += handovers;
                let (held, next) = (record.token(holder), record.token(holder + 1));
                let past = FencingToken::new(past)?;
                record = record.advanced(holder, past).unwrap_or(record);
                prop_assert_eq!(record.token(holder), held);
                prop_assert!(record.token(holder + 1) > held.max(Some(past)));
                prop_assert!(record.token(holder + 1) >= next);
            }
        }
    }
}
