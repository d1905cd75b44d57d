use std::{fmt, sync::Arc, time::Duration};

use lease_core::{
    Error, ErrorKind, Expiry, FencingToken, Holder, Name, Note, Status, Store, async_trait,
    store::{
        Claim, Claimed, Feed, GrantId, NoteWrite, Page, Renewal, Scope, Secrets, Terms, Wake,
        cache_of_latest,
    },
};
use quick_cache::{UnitWeighter, Weighter, sync::Cache};

use self::Verdict::{Keep, Write};
use crate::{
    K8sConfig,
    config::{self, Endpoint, Login},
    connection::Connection,
    crowd, feed,
    record::{self, Record},
    watch::Watches,
};

/// The bytes of records to remember: about 5,000 leases. Beyond it a write needs a read first.
const REMEMBERED: u64 = 4 << 20;
/// About how many bytes a record with no note takes.
const RECORD_BYTES: u64 = 800;
/// How many claims' takeovers and offers to remember.
const CLAIMS: u64 = 4096;
/// How far apart the API servers' clocks may be. A pruned Lease's next token rests on them.
const CLOCK_SKEW: Duration = Duration::from_secs(5);
/// How many times one operation may lose a compare-and-swap.
const RACES: usize = 16;

/// Weighs a packed record by its bytes.
#[derive(Clone)]
struct PackedSize;

impl Weighter<Name, Arc<[u8]>> for PackedSize {
    fn weight(&self, name: &Name, packed: &Arc<[u8]>) -> u64 {
        (name.len() + packed.len()) as u64
    }
}

/// Leases in one Kubernetes namespace.
pub struct K8sStore {
    connection: Arc<Connection>,
    /// The last version seen of each record. It is only ever a guess for a compare-and-swap.
    seen: Cache<Name, Arc<[u8]>, PackedSize>,
    /// The holder that each claim last tried to replace, in case it has to be withdrawn.
    takeovers: Cache<GrantId, Expiry>,
    /// How often each claim was woken for a free Lease. All but the last were lost races.
    offers: Cache<GrantId, u8>,
    watches: Watches,
}

/// What an operation makes of a record, with its answer.
enum Verdict<T> {
    Keep(T),
    /// The answer stands once the changed record is stored.
    Write(T),
}

impl<T> Verdict<T> {
    fn of((answer, changed): (T, bool)) -> Self {
        if changed { Write(answer) } else { Keep(answer) }
    }
}

impl K8sStore {
    /// A store for `k8s://[NAMESPACE][?kubeconfig=FILE&context=NAME]`. It finds the cluster as
    /// `kubectl` does, and loads the credentials, but does not connect. Cancel safe.
    pub async fn from_url(url: &str) -> Result<Self, Error> {
        let (choice, config) = config::parse(url)?;
        let (endpoint, secrets) =
            (config::blocking(|| Endpoint::find(choice)).await?, Arc::default());
        let login = endpoint.login(None, &secrets).await?;
        if let Some(user) = &login.user {
            user.credentials.get().await?;
        }
        Self::new(endpoint, login, config, secrets)
    }

    /// A store that sends its requests through the application's client. Rotated credentials then
    /// take effect only when that client reloads them, and its own retries, which
    /// [`default_retry`](kube::Config::default_retry) turns off, count against each timeout.
    pub fn from_client(client: &kube::Client, config: K8sConfig) -> Result<Self, Error> {
        let login = Login::of_application(client);
        Self::new(Endpoint::Application(client.clone()), login, config, Arc::default())
    }

    fn new(
        endpoint: Endpoint,
        login: Login,
        config: K8sConfig,
        secrets: Arc<Secrets>,
    ) -> Result<Self, Error> {
        Ok(Self {
            connection: Arc::new(Connection::new(endpoint, login, config.namespace, secrets)?),
            seen: cache_of_latest(REMEMBERED, REMEMBERED, RECORD_BYTES, PackedSize),
            takeovers: cache_of_latest(CLAIMS, CLAIMS, 1, UnitWeighter),
            offers: cache_of_latest(CLAIMS, CLAIMS, 1, UnitWeighter),
            watches: Watches::new(),
        })
    }

    /// Deletes the Leases under `prefix` that this library wrote and that are free, have no note
    /// and were not advanced, and counts them. Later tokens still rise, and a Lease that is
    /// acquired meanwhile stays. It needs the verbs `list` and `delete`.
    ///
    /// It takes at least five seconds if there is anything to delete, and has no timeout or retry of
    /// its own. Cancel safe, and safe to repeat.
    pub async fn prune(&self, prefix: &str) -> Result<usize, Error> {
        let (mut cursor, mut disposable) = (None, Vec::new());
        loop {
            let (leases, next) = self.connection.list(cursor.as_deref()).await?;
            disposable.extend(leases.into_iter().filter(record::is_ours).filter(|lease| {
                let name = record::name_of(lease).filter(|name| name.starts_with(prefix));
                let record = name.and_then(|name| Record::parse(&name, lease.clone()).ok());
                record.is_some_and(|record| record.is_disposable(self.connection.time.seconds()))
            }));
            let Some(next) = next else { break };
            cursor = Some(next);
        }
        if !disposable.is_empty() {
            tokio::time::sleep(CLOCK_SKEW).await;
        }
        // Only now, because a cursor expires after a few minutes.
        let mut deleted = 0;
        for lease in disposable {
            deleted += usize::from(self.connection.delete(&lease).await?);
        }
        Ok(deleted)
    }

    async fn fetch(&self, name: &Name) -> Result<Option<Record>, Error> {
        let lease = self.connection.get(name).await?;
        let record = lease.map(|lease| Record::parse(name, lease)).transpose();
        match &record {
            Ok(Some(record)) => self.remember(name, record),
            _ => drop(self.seen.remove(name)),
        }
        record
    }

    /// Stores `record`, unless the version that it was made from has been replaced.
    async fn swap(&self, name: &Name, record: Record) -> Result<Option<Record>, Error> {
        let stored = self.connection.put(&record.into_lease(), false).await?;
        let stored = stored.map(|lease| Record::parse(name, lease)).transpose()?;
        Ok(stored.inspect(|record| self.remember(name, record)))
    }

    fn remember(&self, name: &Name, record: &Record) {
        if let Some(packed) = record.pack() {
            self.seen.insert(name.clone(), packed);
        }
    }

    fn recall(&self, name: &Name) -> Option<Record> {
        Record::unpack(name, &self.seen.get(name)?)
    }

    async fn update<T>(
        &self,
        name: &Name,
        guess: Option<Record>,
        decide: impl FnMut(&mut Record) -> Result<Verdict<T>, Error>,
    ) -> Result<T, Error> {
        self.connection.throttle.pass().await?;
        self.update_now(name, guess, decide).await
    }

    /// Applies `decide` atomically, starting from a `guess` of the record. A guess can only lead to
    /// a write, which the server checks; every other answer comes from a read.
    async fn update_now<T>(
        &self,
        name: &Name,
        mut guess: Option<Record>,
        mut decide: impl FnMut(&mut Record) -> Result<Verdict<T>, Error>,
    ) -> Result<T, Error> {
        let mut has_written = false;
        for _ in 0..RACES {
            let is_read = guess.is_none();
            let doubt =
                |error| if has_written { self.connection.after_write(error) } else { error };
            let current =
                if is_read { self.fetch(name).await.map_err(doubt)? } else { guess.take() };
            let mut record = current.unwrap_or_else(|| Record::new(name));
            let verdict = match decide(&mut record) {
                Err(_) if !is_read => continue,
                verdict => verdict?,
            };
            match verdict {
                Keep(answer) if is_read => return Ok(answer),
                Keep(_) => {}
                // Created free, so that a token has a version to come from, and so that a creation
                // that arrives late grants nothing.
                Write(_) if !record.exists() => guess = self.swap(name, Record::new(name)).await?,
                Write(answer) => {
                    if self.swap(name, record).await?.is_some() {
                        return Ok(answer);
                    }
                    has_written = true;
                }
            }
        }
        Err(Error::new(ErrorKind::Unavailable, "other writers keep changing the Lease").answered())
    }
}

#[async_trait]
impl Store for K8sStore {
    async fn claim(&self, claim: &Claim, terms: &Terms) -> Result<Claimed, Error> {
        let time = &self.connection.time;
        let decide = |record: &mut Record| {
            let before = record.holder();
            let claimed = record.claim(claim, terms, time.seconds())?;
            let Claimed::Granted(granted) = &claimed else { return Ok(Keep(claimed)) };
            let is_retry = before.as_ref().is_some_and(|own| own.token == Some(granted.token));
            if !is_retry {
                if let Some(replaced) = before {
                    self.takeovers.insert(claim.id, replaced.expiry);
                }
                record.set_races(self.offers.get(&claim.id).map_or(0, |offers| offers - 1));
            }
            Ok(Write(claimed))
        };
        // A read also brings the time, which the token needs.
        self.update(&claim.name, self.recall(&claim.name).filter(|_| time.is_recent()), decide)
            .await
    }

    async fn renew(&self, claim: &Claim) -> Result<Renewal, Error> {
        let decide =
            |record: &mut Record| Ok(Verdict::of(record.apply(|r, now| r.renew(claim, now))));
        // A lease is not given up to spare the server one request.
        self.connection.throttle.wait_at_most(claim.ttl / 10).await;
        self.update_now(&claim.name, self.recall(&claim.name), decide).await
    }

    /// A claim that is still on its way names the version that is read here, or an earlier one. So
    /// any write bars it, whoever makes it. A holder that it did not try to replace is left alone.
    async fn release(&self, claim: &Claim, unsettled: bool) -> Result<(), Error> {
        let (replacing, mut first) = (self.takeovers.get(&claim.id), None);
        let decide = |record: &mut Record| {
            if let ((), true) = record.apply(|record, _| record.release(claim, false)) {
                return Ok(Write(()));
            }
            let unchanged = *first.get_or_insert(record.version) == record.version;
            let exposed = record.holder().is_none_or(|holder| Some(holder.expiry) == replacing);
            Ok(if unsettled && unchanged && exposed && record.exists() {
                Write(())
            } else {
                Keep(())
            })
        };
        self.update(&claim.name, self.recall(&claim.name).filter(|_| !unsettled), decide).await
    }

    async fn read(&self, name: &Name) -> Result<Status, Error> {
        self.connection.throttle.pass().await?;
        let record = self.fetch(name).await?;
        Ok(record.map_or_else(|| Status::vacant(name.clone()), |record| record.status()))
    }

    async fn write_note(&self, claim: &Claim, note: &Note) -> Result<NoteWrite, Error> {
        let decide = |record: &mut Record| {
            Ok(Verdict::of(record.apply(|record, now| record.write_note(claim, note, now))))
        };
        self.update(&claim.name, self.recall(&claim.name), decide).await
    }

    async fn revoke(&self, name: &Name, token: FencingToken) -> Result<bool, Error> {
        let decide =
            |record: &mut Record| Ok(Verdict::of(record.apply(|r, now| r.revoke(token, now))));
        self.update(name, None, decide).await
    }

    async fn advance(&self, name: &Name, past: FencingToken) -> Result<(), Error> {
        let decide = |record: &mut Record| Ok(Verdict::of(record.apply(|r, _| r.advance(past))));
        self.update(name, None, decide).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page, Error> {
        self.connection.throttle.pass().await?;
        let (leases, next) = self.connection.list(cursor).await?;
        let entries = leases.into_iter().filter_map(|lease| {
            let name = record::name_of(&lease).filter(|name| name.starts_with(prefix))?;
            Some(Record::parse(&name, lease).map(|record| record.status()))
        });
        Page::of(entries, next)
    }

    async fn preflight(&self, name: &Name) -> Result<(), Error> {
        self.connection.throttle.pass().await?;
        let record = self.fetch(name).await?.unwrap_or_else(|| Record::new(name));
        // A conflict is proof too: permission is checked first.
        self.connection.put(&record.into_lease(), true).await?;
        self.connection.watch(name).await.map(drop)
    }

    fn requirements(&self) -> Option<String> {
        Some(include_str!("role.yaml").replace("NAMESPACE", &self.connection.namespace))
    }

    async fn wait(&self, claim: &Claim, holder: &Holder) -> Result<Wake, Error> {
        // The winner passes this on, so the crowd need not be found again.
        let on_crowd = || self.offers.insert(claim.id, crowd::MANY_RACES);
        let (wake, free) = self.watches.wait(&self.connection, claim, holder, on_crowd).await;
        if let Some(record) = &free {
            self.remember(&claim.name, record);
            let offers = self.offers.get(&claim.id).unwrap_or(0);
            self.offers.insert(claim.id, offers.saturating_add(1));
        }
        Ok(wake)
    }

    async fn watch(&self, scope: &Scope) -> Result<Option<Feed>, Error> {
        self.connection.throttle.pass().await?;
        match feed::open(self.connection.clone(), scope.clone()).await {
            // A Role without `list` or `watch` can still poll a name.
            Err(error) if error.kind() == ErrorKind::Denied => Ok(None),
            opened => opened.map(Some),
        }
    }

    fn reconnect(&self, waited: Duration) {
        self.connection.retire(waited);
        self.watches.retire();
    }
}

impl fmt::Display for K8sStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kubernetes namespace {}", self.connection.namespace)?;
        self.connection.server.iter().try_for_each(|server| write!(f, " at {server}"))
    }
}

impl fmt::Debug for K8sStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("K8sStore")
            .field("namespace", &self.connection.namespace)
            .field("server", &self.connection.server)
            .finish_non_exhaustive()
    }
}
