use std::{
    collections::HashSet,
    fmt,
    future::ready,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use crate::{
    Clock, Error, ErrorKind, Handle, Health, Name, Options, Status, Store,
    driver::{Scheduler, Schedulers, Settings},
    meter,
    name::check_prefix,
    request::{Op, Requests},
    store::Scope,
    watch::{self, Watches},
};

const INIT_LIMIT: Duration = Duration::from_mins(2);

/// A store, shared by any number of leases. Clones share its connections.
#[derive(Clone)]
pub struct Client(Arc<Inner>, Option<Arc<Options>>);

struct Inner {
    store: Arc<dyn Store>,
    clock: Clock,
    requests: Requests,
    schedulers: Schedulers,
    watches: Watches,
    cleanups: TaskTracker,
    /// The settings of the latest handle, which the next one is likely to share.
    settings: Mutex<Weak<Settings>>,
}

impl Client {
    /// A client of `store`. It does no I/O.
    pub fn new(store: impl Store) -> Self {
        Self::from(Arc::new(store) as Arc<dyn Store>)
    }

    /// A client whose handles keep time on `clock` instead of the store's, for tests.
    pub fn with_clock(store: Arc<dyn Store>, clock: Clock) -> Self {
        meter::register();
        let cleanups = TaskTracker::new();
        // A closed tracker still takes tasks; it only lets `wait` return when there are none.
        cleanups.close();
        let (requests, schedulers, watches, settings) = Default::default();
        Self(
            Arc::new(Inner { store, clock, requests, schedulers, watches, cleanups, settings }),
            None,
        )
    }

    /// This client, with other defaults for its handles. It shares the connections. What `options`
    /// leaves unset stays as it was.
    #[must_use]
    pub fn with_options(&self, options: Options) -> Self {
        Self(self.0.clone(), Some(Arc::new(self.filled_in(&options))))
    }

    fn filled_in(&self, options: &Options) -> Options {
        self.1.as_ref().map_or_else(|| options.clone(), |defaults| options.or(defaults))
    }

    /// A new contender for `name`, with this client's default [`Options`]. It does no I/O.
    pub fn lease(&self, name: &str) -> Result<Handle, Error> {
        self.lease_with(name, &Options::new())
    }

    /// A new contender for `name`. What `options` leaves unset is this client's default. It does no I/O.
    pub fn lease_with(&self, name: &str, options: &Options) -> Result<Handle, Error> {
        let options = self.filled_in(options);
        let (name, timing) = (Name::new(name)?, options.checked_timing(self.store().horizon())?);
        let (owner, is_recipe) = (options.checked_owner()?, options.is_recipe);
        let defaults = |client: &Self| client.1.as_ref().map(Arc::as_ptr);
        let mut latest = self.0.settings.lock();
        let same = latest.upgrade().filter(|same| {
            (same.timing, same.is_recipe, defaults(&same.client))
                == (timing, is_recipe, defaults(self))
                && same.owner == owner
        });
        let settings = same.unwrap_or_else(|| {
            let new = Arc::new(Settings { client: self.clone(), owner, timing, is_recipe });
            *latest = Arc::downgrade(&new);
            new
        });
        drop(latest);
        Ok(Handle::new(settings, name))
    }

    /// The leases whose names start with `prefix` and that are held or have a note, in order of
    /// name. It is read a page at a time, so it is not a snapshot. Cancel safe.
    ///
    /// A record that cannot be read is left out, and named in a warning. To get those as errors, use
    /// [`list_stream`](Self::list_stream).
    pub async fn list(&self, prefix: &str) -> Result<Vec<Status>, Error> {
        let mut found = self.list_readable(prefix, |bad| tracing::warn!("{bad}")).await?;
        found.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(found)
    }

    pub(crate) async fn list_readable(
        &self,
        prefix: &str,
        on_bad: fn(Error),
    ) -> Result<Vec<Status>, Error> {
        let readable = |record: Result<_, _>| ready(Ok(record.map_err(on_bad).ok()));
        self.records(prefix).try_filter_map(readable).try_collect().await
    }

    /// [`list`](Self::list) as a stream, in no particular order. It reads the next page only when that
    /// is needed, and keeps only the names of what it has yielded.
    ///
    /// A record that cannot be read yields a [`BadRecord`](ErrorKind::BadRecord), and the others follow.
    /// It ends after any other error.
    pub fn list_stream(&self, prefix: &str) -> BoxStream<'static, Result<Status, Error>> {
        self.records(prefix).map(Result::flatten).boxed()
    }

    /// The outer error is for the list, and the inner one for a record.
    fn records(&self, prefix: &str) -> BoxStream<'static, Result<Result<Status, Error>, Error>> {
        let (client, prefix) = (self.clone(), Arc::<str>::from(prefix));
        let pages = stream::try_unfold(Some(None), move |cursor: Option<Option<String>>| {
            let (client, prefix) = (client.clone(), prefix.clone());
            async move {
                let Some(cursor) = cursor else { return Ok::<_, Error>(None) };
                check_prefix(&prefix)?;
                let request = || async {
                    let page = client.store().list(&prefix, cursor.as_deref()).await;
                    page.map(|page| (page, Vec::new())).or_else(Error::into_rest_of_page)
                };
                let (page, bad) = client.call(Op::List, &prefix, request).await?;
                let records = page.entries.into_iter().map(Ok).chain(bad.into_iter().map(Err));
                Ok(Some((stream::iter(records).map(Ok), page.next.map(Some))))
            }
        });
        // Pages may overlap.
        let mut seen = HashSet::new();
        let is_new = move |record: &Result<Status, Error>| {
            ready(record.as_ref().map_or(true, |it| it.is_in_use() && seen.insert(it.name.clone())))
        };
        pages.try_flatten().try_filter(is_new).boxed()
    }

    /// The status of each lease that [`list`](Self::list) would give, and then that of any name under
    /// `prefix` whenever its holder, its revocation or its note has changed. See [`Handle::watch`].
    ///
    /// A store that cannot notify is listed once a second. Records that cannot be read are left out.
    pub fn watch_prefix(&self, prefix: &str) -> BoxStream<'static, Result<Status, Error>> {
        match check_prefix(prefix) {
            Ok(()) => watch::watch(self, Scope::Prefix(prefix.into()), None),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    /// Whether the store is holding off grants, and whether a restart of it would lose notes. Neither
    /// makes [`preflight`](Handle::preflight) fail. Cancel safe.
    pub async fn health(&self) -> Result<Health, Error> {
        self.call(Op::Health, "", || self.store().health()).await
    }

    /// Creates what the store needs before its first lease, such as a table. Nothing else does. It
    /// waits up to two minutes, and is safe to repeat. Cancel safe.
    pub async fn init(&self) -> Result<(), Error> {
        let done = self.clock().timeout_at(self.clock().now() + INIT_LIMIT, self.store().init());
        let silent = || Error::new(ErrorKind::Indeterminate, format!("not done in {INIT_LIMIT:?}"));
        let result = done.await.unwrap_or_else(|| Err(silent()));
        result.map_err(|error| error.in_context(|| format!("cannot set up {self}")))
    }

    /// What an administrator must set up for this store, if anything, as text to paste.
    pub fn requirements(&self) -> Option<String> {
        self.store().requirements()
    }

    /// Waits for the releases that are running in the background, such as a dropped guard's. Call
    /// it before the process exits, under a timeout: they keep trying for a minute or two TTLs,
    /// whichever is longer. Cancel safe.
    pub async fn flush(&self) {
        self.0.cleanups.wait().await;
    }

    /// The clock that this client's handles keep time on.
    #[inline]
    pub fn clock(&self) -> &Clock {
        &self.0.clock
    }

    pub(crate) fn store(&self) -> &dyn Store {
        &*self.0.store
    }

    pub(crate) fn cleanups(&self) -> &TaskTracker {
        &self.0.cleanups
    }

    pub(crate) fn requests(&self) -> &Requests {
        &self.0.requests
    }

    pub(crate) fn watches(&self) -> &Watches {
        &self.0.watches
    }

    /// The scheduler for the current runtime.
    pub(crate) fn scheduler(&self) -> Arc<Scheduler> {
        self.0.schedulers.current(self)
    }
}

impl From<Arc<dyn Store>> for Client {
    fn from(store: Arc<dyn Store>) -> Self {
        let clock = store.clock();
        Self::with_clock(store, clock)
    }
}

/// Where the store is, without secrets.
impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store().fmt(f)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({self})")
    }
}
