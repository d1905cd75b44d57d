//! Reads, conditional writes and listings.

use std::{collections::BTreeSet, fmt, sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use lease_core::{
    Error, Name, async_trait,
    cas::{CompareAndSwap, Loaded},
    store::Secrets,
};
use object_store::{
    Attribute, Attributes, ObjectStore, ObjectStoreExt, PutMode, PutOptions, PutPayload, PutResult,
    UpdateVersion,
    list::{PaginatedListOptions, PaginatedListStore},
    path::Path,
};
use tokio::sync::Mutex;

use crate::{
    BucketConfig,
    error::{self, Action, Reply},
    keys::Keys,
    pool::Pools,
    resend::resend,
};

/// How many names a page of a listing has. Each is then read.
const PAGE: usize = 100;
/// Ten times the largest record. Anything larger is not downloaded.
const MAX_OBJECT: u64 = 1 << 20;
/// Google Cloud Storage and R2 take one write to an object in this time.
const WRITE_INTERVAL: Duration = Duration::from_secs(1);

/// A bucket that keeps leases. Each constructor returns it inside the
/// [`CasStore`](lease_core::cas::CasStore) that [`Client::new`](lease_core::Client::new) takes.
pub struct BucketStore {
    pub(crate) objects: Arc<dyn ObjectStore>,
    pub(crate) keys: Keys,
    pub(crate) config: BucketConfig,
    /// `None` for the application's own client.
    pub(crate) opened: Option<Opened>,
    /// Whether the service has been seen to enforce conditional writes.
    pub(crate) is_proven: Mutex<bool>,
}

/// What is known of a client that was made from a URL.
pub(crate) struct Opened {
    pub(crate) pages: Arc<dyn PaginatedListStore>,
    pub(crate) pools: Pools,
    pub(crate) secrets: Secrets,
    pub(crate) label: String,
    pub(crate) requirements: String,
}

impl BucketStore {
    pub(crate) async fn put(
        &self,
        key: &Path,
        value: Vec<u8>,
        mode: PutMode,
        action: Action,
    ) -> object_store::Result<PutResult> {
        // Google Cloud Storage would otherwise serve a public object from a cache for an hour.
        let attributes = Attributes::from_iter([(Attribute::CacheControl, "no-store")]);
        let options = PutOptions { mode, attributes, ..PutOptions::default() };
        let body = PutPayload::from(value);
        let result =
            resend(action, || self.objects.put_opts(key, body.clone(), options.clone())).await;
        // The engine would use up its tries within the second, and fail a release after a short job.
        if result.as_ref().is_err_and(is_throttled) {
            tokio::time::sleep(WRITE_INTERVAL).await;
        }
        result
    }

    pub(crate) fn classify(&self, error: &object_store::Error, action: Action) -> Error {
        if let Some(opened) = &self.opened {
            return error::classify(error, action, &opened.secrets);
        }
        let error = error::classify(error, action, &Secrets::default());
        // The application's client may have made an earlier try, which applied.
        if action == Action::Write { error.after_write() } else { error }
    }

    /// A page from a client that can list only a whole directory, in any order.
    async fn scan(&self, prefix: &str, cursor: Option<&str>) -> object_store::Result<NamePage> {
        let mut objects = self.objects.list(Some(&self.keys.directory));
        let mut first = BTreeSet::new();
        while let Some(object) = objects.try_next().await? {
            let is_due = |name: &Name| name.starts_with(prefix) && Some(name.as_str()) > cursor;
            first.extend(self.keys.name(&object.location).filter(is_due));
            if first.len() > PAGE {
                first.pop_last();
            }
        }
        let next = first.last().filter(|_| first.len() == PAGE).map(Name::to_string);
        Ok((first.into_iter().collect(), next))
    }
}

/// Some names, and the cursor of the next ones.
type NamePage = (Vec<Name>, Option<String>);

pub(crate) fn is_throttled(error: &object_store::Error) -> bool {
    Reply::of(error).is_some_and(|reply| reply.status == 429)
}

#[async_trait]
impl CompareAndSwap for BucketStore {
    /// An ETag may be a hash of the body. That will do, because every change to a record gives it a
    /// body that it has never had.
    type Version = UpdateVersion;

    async fn load(&self, name: &Name) -> Result<Loaded<UpdateVersion>, Error> {
        let (key, failed) = (self.keys.of(name), |error| self.classify(&error, Action::Read));
        let value = match resend(Action::Read, || self.objects.get(&key)).await {
            Ok(object) if object.meta.size > MAX_OBJECT => {
                let why = format!("it has {} bytes", object.meta.size);
                return Err(Error::bad_record(format!("the object {:?}", key.as_ref()), why));
            }
            Ok(object) => {
                let (e_tag, version) = (object.meta.e_tag.clone(), object.meta.version.clone());
                Some((
                    object.bytes().await.map_err(failed)?.into(),
                    UpdateVersion { e_tag, version },
                ))
            }
            // A gateway's own 404 says nothing about the object.
            Err(error @ object_store::Error::NotFound { .. })
                if Reply::of(&error).is_none_or(|reply| reply.is_missing_object()) =>
            {
                None
            }
            Err(error) => return Err(failed(error)),
        };
        // The reply's `Date` is rounded to a second, and comes from any of many servers.
        Ok(Loaded { value, server_time: None })
    }

    async fn swap(
        &self,
        name: &Name,
        expected: Option<&UpdateVersion>,
        value: Vec<u8>,
    ) -> Result<Option<UpdateVersion>, Error> {
        use object_store::Error::{AlreadyExists, NotFound, Precondition};

        self.probe_once().await?;
        let mode = expected.cloned().map_or(PutMode::Create, PutMode::Update);
        match self.put(&self.keys.of(name), value, mode, Action::Write).await {
            Ok(stored) => Ok(Some(stored.into())),
            // S3 answers a race with 409 as well as 412.
            Err(Precondition { .. } | AlreadyExists { .. }) => Ok(None),
            Err(NotFound { .. }) if expected.is_some() => Ok(None),
            Err(error) => Err(self.classify(&error, Action::Write)),
        }
    }

    async fn names(&self, prefix: &str, cursor: Option<&str>) -> Result<NamePage, Error> {
        let failed = |error| self.classify(&error, Action::List);
        let Some(Opened { pages, .. }) = &self.opened else {
            return resend(Action::List, || self.scan(prefix, cursor)).await.map_err(failed);
        };
        let (max_keys, page_token) = (Some(PAGE), cursor.map(str::to_owned));
        let options = PaginatedListOptions { max_keys, page_token, ..Default::default() };
        let start = self.keys.start(prefix);
        let page =
            resend(Action::List, || pages.list_paginated(Some(&start), options.clone())).await;
        let page = page.map_err(failed)?;
        let names = page.result.objects.iter().filter_map(|it| self.keys.name(&it.location));
        Ok((names.collect(), page.page_token))
    }

    async fn preflight(&self) -> Result<(), Error> {
        self.probe_again().await
    }

    async fn init(&self) -> Result<(), Error> {
        self.probe_again().await
    }

    fn requirements(&self) -> Option<String> {
        self.opened.as_ref().map(|opened| opened.requirements.clone())
    }

    fn poll_interval(&self) -> Duration {
        self.config.poll
    }

    fn least_ttl(&self) -> Duration {
        self.config.least_ttl
    }

    fn reconnect(&self, waited: Duration) {
        if let Some(opened) = &self.opened {
            opened.pools.retire(waited);
        }
    }
}

impl fmt::Display for BucketStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.opened {
            Some(opened) => f.write_str(&opened.label),
            None => write!(f, "{} under {}", self.objects, self.keys.directory),
        }
    }
}

impl fmt::Debug for BucketStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BucketStore").field(&format_args!("{self}")).finish()
    }
}
