//! What a backend implements, and helpers for writing one.

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::join_all;
use uuid::Uuid;

use crate::{Clock, Error, ErrorKind, FencingToken, Health, Holder, Name, Note, Options, Status};
pub use crate::{
    batch::{Answer, Operation},
    cache::cache_of_latest,
    feed::{Feed, Scope},
    http::{is_transient_http_status, transient_http_status},
    json::decode_json,
    link::Link,
    login::Login,
    refreshing::Refreshing,
    secrets::Secrets,
    tls::{Pem, TlsFiles, Verify},
    url::{StoreUrl, parse_duration},
    withdrawn::Withdrawn,
};

/// Atomic operations on lease records. `Display` says where the store is, without secrets.
///
/// A store has no renewal loop, retry or deadline. The engine owns those, so turn off the client
/// library's own. `lease_conformance::run` checks everything that is asked here.
///
/// # Rules for every operation
///
/// - **It is linearizable**, reads included, and what it acknowledges is kept. A store that is lost
///   in a crash must still issue higher tokens, and have a [`horizon`](Self::horizon).
/// - **It does not block the thread.** Give blocking calls to `spawn_blocking`.
/// - **It can be dropped** at any await point, **repeated**, and **arrive late**, even after the
///   release of its own grant. Make each write conditional on the [`GrantId`], never on the owner.
/// - **Its error says whether it may have applied**: [`Indeterminate`] for a write that was sent
///   and not answered, [`Unavailable`] only when it is certain that nothing changed.
/// - **Different names never share a record.** Names, owners and notes are arbitrary text.
/// - **A record that it cannot read** is a [`bad_record`](Error::bad_record) or a
///   [`newer_format`](Error::newer_format), and is left as it is. So give the format a version.
/// - **A grant may last longer than its TTL, never less**, counted from when the request arrived.
///
/// [`Indeterminate`]: crate::ErrorKind::Indeterminate
/// [`Unavailable`]: crate::ErrorKind::Unavailable
#[async_trait]
pub trait Store: fmt::Display + Send + Sync + 'static {
    /// Grants the name to `claim` if it is free or its grant has expired, with a token above every
    /// earlier one, even if the record was deleted in between.
    ///
    /// If `claim` already holds, this is a retry: **restart the expiry** and return the same token,
    /// because the engine counts its deadline from this request. If that grant has been revoked,
    /// answer [`Claimed::Held`]. If it has expired, this is a new grant with a new token.
    ///
    /// A claim that an unsettled [`release`](Self::release) has barred fails with
    /// [`NotHeld`](crate::ErrorKind::NotHeld).
    async fn claim(&self, claim: &Claim, terms: &Terms) -> Result<Claimed, Error>;

    /// Restarts the expiry if `claim` still holds and is not revoked. It never creates a grant. On
    /// a store that expires nothing it must change the version.
    async fn renew(&self, claim: &Claim) -> Result<Renewal, Error>;

    /// Frees the name if `claim` holds it, and gives up its place in a queue. Otherwise it changes
    /// nobody's grant, and succeeds. The note and the last token stay.
    ///
    /// The engine calls this for every claim that may have left something behind, also after a
    /// loss. If `unsettled`, a [`claim`](Self::claim) request for this id may still be on its way,
    /// and the store must see to it that it does not apply when it arrives.
    async fn release(&self, claim: &Claim, unsettled: bool) -> Result<(), Error>;

    /// The most operations that one [`batch`](Self::batch) may have. With the default of 1, the
    /// engine never calls it.
    fn batch_size(&self) -> usize {
        1
    }

    /// Runs claims, renewals and releases that were waiting at the same time, in as few requests as
    /// it can, and answers each in order. The outer error is for all of them.
    ///
    /// Each operation is atomic by itself, and one that fails does not fail its neighbours. Several
    /// can be for one name, and those apply in order. The engine sends renewals apart from the rest,
    /// and has a few batches in flight at once. A batch is not dropped when one of its callers is, so
    /// the release of a claim can begin while that claim's batch is still running.
    async fn batch(&self, operations: &[Operation]) -> Result<Vec<Result<Answer, Error>>, Error> {
        Ok(join_all(operations.iter().map(|operation| operation.run_on(self))).await)
    }

    /// The holder and the note. A name with no record is [`Status::vacant`].
    async fn read(&self, name: &Name) -> Result<Status, Error>;

    /// The holder alone, which is what waiters poll for. Override it if the note costs more to read.
    async fn holder(&self, name: &Name) -> Result<Option<Holder>, Error> {
        Ok(self.read(name).await?.holder)
    }

    /// Stores `note` if `claim` holds, revoked or not, and the stored note's version is
    /// `note.version - 1`.
    async fn write_note(&self, claim: &Claim, note: &Note) -> Result<NoteWrite, Error>;

    /// Marks the current grant as revoked if it has this token, and says whether it has. The grant
    /// stays until it is released or expires.
    async fn revoke(&self, name: &Name, token: FencingToken) -> Result<bool, Error>;

    /// Makes the token of every later grant greater than `past`. It never lowers tokens, and does
    /// not disturb the current grant or its token.
    async fn advance(&self, name: &Name, past: FencingToken) -> Result<(), Error>;

    /// One page of the names that start with `prefix` and are held or have a note. Other free names
    /// may be included. Pages may be empty, overlap, and come in any order.
    ///
    /// A bad record fails the call if its name is known to start with `prefix`, and only then. Make the
    /// page with [`Page::of`], so that the other records are still listed.
    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page, Error>;

    /// Proves that these credentials can use `name` now, writes included, without disturbing a
    /// holder. It may rewrite the record unchanged, or create a free one. The error names what is
    /// missing.
    async fn preflight(&self, name: &Name) -> Result<(), Error>;

    /// Whether grants are being held off, and whether a restart would lose data. It changes no
    /// lease. The default is for a store that keeps what it acknowledged.
    async fn health(&self) -> Result<Health, Error> {
        Ok(Health::default())
    }

    /// For a store that can forget a grant: how long it grants nothing once it may have. Every TTL
    /// is cut to this, so that a forgotten holder is dead by the end of that time.
    ///
    /// It must be the same for every client, and never change. A store that wraps another must
    /// pass it on.
    fn horizon(&self) -> Option<Duration> {
        None
    }

    /// Creates what the store needs before its first lease, such as a table. It succeeds if that is
    /// there already. Only [`Client::init`](crate::Client::init) calls it.
    async fn init(&self) -> Result<(), Error> {
        Ok(())
    }

    /// What an administrator must set up, as text to paste: an ACL, a role, a table and its policy.
    /// It does no I/O, and is `None` if there is nothing.
    fn requirements(&self) -> Option<String> {
        None
    }

    /// Waits until `holder`, who kept `claim` out, may have gone.
    ///
    /// Subscribe first and then look, or a release just before this call is missed. There is no
    /// need to time anything: the engine drops this future when the grant is due to expire, and at
    /// least every third of a TTL. The default asks the engine to poll.
    async fn wait(&self, claim: &Claim, holder: &Holder) -> Result<Wake, Error> {
        let _ = (claim, holder);
        Ok(Wake::Poll(Wake::POLL_INTERVAL))
    }

    /// The state of the names in `scope`, and then every change to them. The default is `None`, for a
    /// store that cannot notify: the engine then polls.
    async fn watch(&self, scope: &Scope) -> Result<Option<Feed>, Error> {
        let _ = scope;
        Ok(None)
    }

    /// A request got no answer in `waited`, so its connection may be dead. Later requests should
    /// use a new one; [`Link::retire`] does that.
    fn reconnect(&self, waited: Duration) {
        let _ = waited;
    }

    /// The clock that handles on this store use. Only a store for tests changes it.
    fn clock(&self) -> Clock {
        Clock::system()
    }
}

/// The proof of a grant: random, and new for every acquire. It displays as 32 hex digits; store
/// that, or the number, and compare. Nothing needs to parse it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct GrantId(Uuid);

impl GrantId {
    /// An id from the operating system's randomness.
    pub fn random() -> Self {
        Self(Uuid::new_v4())
    }

    /// Ids from the operating system's randomness, which one system call fetches.
    pub(crate) fn several() -> Vec<Self> {
        let mut bytes = [[0; 16]; 64];
        getrandom::fill(bytes.as_flattened_mut()).expect("the operating system has randomness");
        bytes.map(|bytes| Self(uuid::Builder::from_random_bytes(bytes).into_uuid())).into()
    }

    /// The id as a number. 122 of its bits are random.
    pub const fn as_u128(self) -> u128 {
        self.0.as_u128()
    }
}

impl fmt::Display for GrantId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.simple().fmt(f)
    }
}

impl fmt::Debug for GrantId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One bid for a name, and the grant that it may become. It is the same in every request, from the
/// first claim to the release.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    /// The lease.
    pub name: Name,
    /// The proof of ownership.
    pub id: GrantId,
    /// A label for people. It follows the rule for a [`Name`].
    pub owner: Arc<str>,
    /// How long each claim or renewal must keep the grant. Round it up.
    pub ttl: Duration,
}

impl Claim {
    /// The TTL in microseconds, rounded up.
    pub fn ttl_micros(&self) -> u64 {
        self.ttl.as_nanos().div_ceil(1000).try_into().unwrap_or(u64::MAX)
    }
}

/// What one [`Store::claim`] request may do. A store ignores what does not apply to it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// The contender will wait if the name is held, so a store with a queue may give it a place.
    pub queue: bool,
    /// The contender has seen this version of
    /// [`Expiry::WhenUnchanged`](crate::Expiry::WhenUnchanged) stand for its TTL. Replace the
    /// holder if, atomically, the record still has that version.
    pub take_over: Option<String>,
    /// The holder that last kept this contender out. See [`check_free`](Self::check_free).
    pub last_holder: Option<Holder>,
}

impl Terms {
    /// Fails if the [`last_holder`](Self::last_holder) was not released, but has vanished. Call it
    /// in the step that grants a free name, with the highest token that the record has issued, or
    /// `None` if there is no record.
    pub fn check_free(&self, last_token: Option<u64>) -> Result<(), Error> {
        match &self.last_holder {
            Some(holder) if last_token < Some(holder.token.map_or(0, u64::from)) => {
                Err(Error::holder_vanished(holder.ttl.unwrap_or(Options::DEFAULT_TTL)))
            }
            _ => Ok(()),
        }
    }
}

/// The answer to [`Store::claim`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Claimed {
    /// The claim holds, and this request restarted its expiry.
    Granted(Granted),
    /// Another grant holds, and the claim left nothing behind.
    Held(Holder),
    /// Another grant holds, and the claim has a place in the queue for one TTL from this request.
    /// The engine repeats the claim to keep that place, and releases it on giving up.
    Queued(Holder),
}

/// What a new holder receives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Granted {
    /// The grant's token.
    pub token: FencingToken,
    /// The note, as of the grant.
    pub note: Note,
}

/// The answer to [`Store::renew`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Renewal {
    /// This request restarted the expiry.
    Renewed,
    /// The claim still holds, but is revoked and will not be renewed.
    Revoked,
    /// The claim does not hold.
    Gone,
}

/// The answer to [`Store::write_note`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NoteWrite {
    /// The note was stored.
    Written,
    /// The claim holds, but the stored note is this one.
    Conflict(Note),
    /// The claim does not hold.
    Gone,
}

/// The answer to [`Store::wait`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wake {
    /// The name may be free. The engine claims again at once.
    MayBeFree,
    /// The record changed and is still held. A store that expires nothing reports each renewal so.
    Held(Holder),
    /// A [`Claimed::Queued`] claim has reached the front, and the store has shown that it holds,
    /// with this note. The engine counts the deadline from the last claim request.
    Granted(Granted),
    /// The store cannot notify. The engine reads the record after about this long.
    Poll(Duration),
}

impl Wake {
    /// The usual interval for [`Wake::Poll`].
    pub const POLL_INTERVAL: Duration = Duration::from_millis(250);
}

/// The answer to [`Store::list`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Page {
    /// The leases on this page.
    pub entries: Vec<Status>,
    /// The cursor of the next page, if there is one.
    pub next: Option<String>,
}

impl Page {
    /// The page with these records. If some are [bad](ErrorKind::BadRecord), the error carries the rest
    /// of the page, and the engine goes on from there. Any other error fails the list.
    pub fn of(
        records: impl IntoIterator<Item = Result<Status, Error>>,
        next: Option<String>,
    ) -> Result<Self, Error> {
        let (mut page, mut bad) = (Self { entries: Vec::new(), next }, Vec::new());
        for record in records {
            match record {
                Ok(status) => page.entries.push(status),
                Err(error) if error.kind() == ErrorKind::BadRecord => bad.push(error),
                Err(error) => return Err(error),
            }
        }
        match bad.first().cloned() {
            Some(first) => Err(first.with_rest_of_page(page, bad)),
            None => Ok(page),
        }
    }
}
