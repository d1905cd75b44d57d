use std::{
    fmt,
    time::{Duration, SystemTime},
};

use crate::{Error, ErrorKind, FencingToken, Name, Options};

/// What the store says of a name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    /// The lease's name.
    pub name: Name,
    /// The holder on record. A store that expires nothing shows a dead holder until a contender
    /// replaces it.
    pub holder: Option<Holder>,
    /// The note, which outlives grants.
    pub note: Note,
}

impl Status {
    /// Whether a list would show it.
    pub(crate) fn is_in_use(&self) -> bool {
        self.holder.is_some() || !self.note.text.is_empty()
    }

    /// The status of a name that has no record.
    pub fn vacant(name: Name) -> Self {
        Self { name, holder: None, note: Note::default() }
    }
}

/// The holder of a lease, as the store has it. A field is `None` where the store does not keep it,
/// or where the holder is another program, such as `etcdctl lock`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    /// The holder's label. Another program may have written it: escape it before printing.
    pub owner: String,
    /// The token of its grant.
    pub token: Option<FencingToken>,
    /// When it was granted, by someone's wall clock.
    pub since: Option<SystemTime>,
    /// When it was last renewed, by someone's wall clock.
    pub renewed: Option<SystemTime>,
    /// The TTL that it asked for.
    pub ttl: Option<Duration>,
    /// Whether its renewals are being refused.
    pub revoked: bool,
    /// How its grant ends if it has died.
    pub expiry: Expiry,
}

impl Holder {
    /// Fails if the grant claims to last longer than any TTL can, so that nobody waits for years.
    /// `record` says where it is stored, and `field` what holds the time.
    pub fn check_ttl(&self, record: impl fmt::Display, field: &str) -> Result<(), Error> {
        let left = match self.expiry {
            Expiry::In(left) | Expiry::WhenUnchanged { ttl: left, .. } => left,
            Expiry::Unknown => Duration::ZERO,
        };
        let lasts = left.max(self.ttl.unwrap_or_default());
        // Stores round a TTL up, and a server's clock can step back.
        if lasts <= Options::MAX_TTL * 2 {
            return Ok(());
        }
        let why = format!(
            "{record} is held for {} s by {field}, and no lease lasts over 24 h; correct that, or \
             stop its holder {:?} and delete it",
            lasts.as_secs(),
            self.owner,
        );
        Err(Error::new(ErrorKind::BadRecord, why))
    }
}

/// How a grant ends if it is not renewed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expiry {
    /// The store frees the name after this long.
    In(Duration),
    /// The store frees the name, but did not say when.
    Unknown,
    /// The store expires nothing. A contender may take over once it has itself seen this `version`
    /// stand for `ttl`. The engine keeps that time; see [`Terms`](crate::store::Terms).
    WhenUnchanged {
        /// Differs after every renewal, and never repeats for this name, even after a deletion.
        version: String,
        /// The TTL in the record, not the contender's.
        ttl: Duration,
    },
}

/// Text that only the current holder can write, and that the next holder receives.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Note {
    /// How many times it has been written.
    pub version: u64,
    /// Empty until the first write.
    pub text: String,
}

impl Note {
    /// The longest note, in bytes.
    pub const MAX_LEN: usize = 16 * 1024;

    /// Whether this note may replace the stored one, which has that `version`.
    pub fn follows(&self, version: u64) -> bool {
        version.checked_add(1) == Some(self.version)
    }
}

/// The answer "someone else has it".
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Busy {
    /// Who has it.
    pub holder: Holder,
    /// When a try on the same handle can succeed if the holder has died. A release frees the name
    /// sooner.
    pub retry_after: Duration,
}

/// What a store that answers can still get in the way of. [`Client::health`](crate::Client::health)
/// reads it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Health {
    /// The [`NotYet`](ErrorKind::NotYet) that a claim of a free name would get now.
    pub hold_off: Option<Error>,
    /// Why a restart of the store would lose notes and advances, and how to prevent that.
    pub restart_loses_data: Option<String>,
    /// What safety depends on and the store would not show, so that it is taken on trust.
    pub unverified: Option<String>,
}
