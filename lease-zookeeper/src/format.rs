//! What the nodes hold.

use std::time::{Duration, SystemTime};

use lease_core::{Error, Expiry, FencingToken, Holder, Name, Note, Options};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use zookeeper_client::Stat;

const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    leasehold: u64,
    #[serde(flatten)]
    fields: T,
}

pub(crate) fn encode(fields: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { leasehold: FORMAT, fields }).expect("the fields are plain")
}

fn format_of(data: &[u8]) -> serde_json::Result<u64> {
    serde_json::from_slice(data).map(|it: Versioned<()>| it.leasehold)
}

pub(crate) fn decode<T: DeserializeOwned>(path: &str, data: &[u8]) -> Result<T, Error> {
    match serde_json::from_slice(data) {
        Ok(Versioned { leasehold: FORMAT, fields }) => Ok(fields),
        parsed => Err(match (format_of(data), parsed.err()) {
            (Ok(found), _) if found > FORMAT => Error::newer_format(path, found, FORMAT),
            (_, Some(why)) => Error::bad_record(path, why),
            (_, None) => Error::bad_record(path, "it has format 0"),
        }),
    }
}

/// What outlives a name's grants.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    /// With the node's own `mtime`, this is at or above every token of the name.
    pub(crate) floor: u64,
    /// Waiters with tokens up to this were overtaken by an advance, and must queue again.
    pub(crate) advanced: u64,
    /// The token that held at that advance, and so stays good.
    pub(crate) exempt: Option<FencingToken>,
    pub(crate) note_version: u64,
    pub(crate) note: String,
}

impl Record {
    pub(crate) fn note(&self) -> Note {
        Note { version: self.note_version, text: self.note.clone() }
    }

    /// The record with `note`, if that is its next one.
    pub(crate) fn with_note(&self, note: &Note) -> Option<Self> {
        note.follows(self.note_version).then(|| Self {
            note_version: note.version,
            note: note.text.clone(),
            ..*self
        })
    }

    /// The same, with its floor raised to its node's `mtime`.
    pub(crate) fn written_at(self, mtime: i64) -> Self {
        Self { floor: self.floor.max(time_floor(mtime).get()), ..self }
    }
}

/// Which contenders left the front of the queue in good order. One that is gone and is not here was
/// deleted by someone else, and may still be running.
///
/// It has a node of its own, so that a holder can release without reading what waiters have written.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Ended {
    /// The latest grant that its holder released. It speaks for all lower tokens.
    pub(crate) through: u64,
    /// Later ones, which may never have been granted, and so say nothing about those before them.
    pub(crate) also: Vec<FencingToken>,
}

/// What a contender of ours keeps in its node.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Bid {
    pub(crate) owner: String,
    pub(crate) ttl_micros: u64,
    pub(crate) least_token: FencingToken,
    pub(crate) revoked: bool,
}

impl Bid {
    pub(crate) fn ttl(&self) -> Duration {
        Duration::from_micros(self.ttl_micros)
    }

    /// The token of a node that was made at this time on the leader's clock.
    pub(crate) fn token(&self, ctime: i64) -> FencingToken {
        self.least_token.max(time_floor(ctime))
    }
}

/// A server's time in microseconds, cut so that a wrong clock cannot use up the tokens.
pub(crate) fn time_floor(millis: i64) -> FencingToken {
    let token = FencingToken::try_from(millis.max(0).saturating_mul(1000));
    token.unwrap_or(FencingToken::MAX).min(FencingToken::MAX_ADVANCE)
}

/// A contender's node.
pub(crate) struct Node {
    pub(crate) path: String,
    pub(crate) stat: Stat,
    /// It is `None` for another program's node.
    pub(crate) bid: Option<Bid>,
    owner: String,
}

impl Node {
    pub(crate) fn decode(path: String, data: &[u8], stat: Stat) -> Result<Self, Error> {
        let bid: Option<Bid> = format_of(data).is_ok().then(|| decode(&path, data)).transpose()?;
        let owner = match (&bid, std::str::from_utf8(data)) {
            (Some(bid), _) if bid.ttl() > Options::MAX_TTL * 2 => {
                return Err(Error::bad_record(path, "its ttl_micros is over 48 h"));
            }
            (Some(bid), _) => bid.owner.clone(),
            // Curator stores its address.
            (None, Ok(text)) if Name::new(text).is_ok() => text.into(),
            (None, _) => format!("ZooKeeper session {:#x}", stat.ephemeral_owner),
        };
        Ok(Self { path, stat, bid, owner })
    }

    pub(crate) fn token(&self) -> Option<FencingToken> {
        self.bid.as_ref().map(|bid| bid.token(self.stat.ctime))
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.bid.as_ref().is_some_and(|bid| bid.revoked)
    }

    /// A session can outlast one of its grants, so contenders time each of our nodes themselves.
    pub(crate) fn holder(&self) -> Holder {
        let time = |millis: i64| {
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis.try_into().ok()?))
        };
        let ttl = self.bid.as_ref().map(Bid::ttl);
        let version = format!("{:x}-{:x}", self.stat.mzxid, self.stat.mtime);
        Holder {
            owner: self.owner.clone(),
            token: self.token(),
            since: time(self.stat.ctime),
            renewed: ttl.and(time(self.stat.mtime)),
            ttl,
            revoked: self.is_revoked(),
            expiry: ttl.map_or(Expiry::Unknown, |ttl| Expiry::WhenUnchanged { version, ttl }),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_node_has_a_holder_or_is_a_bad_record(
            numbers in prop::array::uniform3(r"1|-?[0-9]{1,21}|\PC{0,3}"),
            (ctime, mtime) in any::<(i64, i64)>(),
        ) {
            let [format, ttl, token] = numbers;
            let data = format!(
                r#"{{"leasehold":{format},"owner":"a","ttl_micros":{ttl},"least_token":{token},"revoked":false}}"#
            );
            let stat = Stat {
                ctime, mtime, czxid: 1, mzxid: 1, pzxid: 1, version: 0, cversion: 0, aversion: 0,
                ephemeral_owner: 1, data_length: 0, num_children: 0,
            };
            match Node::decode("/a".into(), data.as_bytes(), stat) {
                Ok(node) => prop_assert!(node.holder().ttl <= Some(Options::MAX_TTL * 2)),
                Err(error) => prop_assert!(!error.is_transient()),
            }
        }
    }
}
