//! [`Store::watch`](lease_core::Store::watch): a list, and then every change after its version.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{ResourceExt, api::WatchEvent};
use lease_core::{
    Error, ErrorKind, Name, Status,
    store::{Feed, Scope},
};
use tokio::time::{Instant, timeout, timeout_at};

use crate::{
    connection::{Connection, Events},
    record::{self, Record},
};

/// A dead connection looks like a quiet one, so the server is asked to end each request after this
/// long. The next one resumes where it stopped.
const REQUEST_SECONDS: u32 = 30;
/// When a request that the server has not ended counts as dead.
const OVERDUE: Duration = Duration::from_secs(REQUEST_SECONDS as u64 + 5);
/// A request that ends sooner is not resumed here, where nothing backs off.
const SHORTEST: Duration = Duration::from_secs(1);

struct Changes {
    connection: Arc<Connection>,
    scope: Scope,
    /// Every change up to this version has been passed on.
    version: String,
    events: Events,
    opened: Instant,
}

pub(crate) async fn open(connection: Arc<Connection>, scope: Scope) -> Result<Feed, Error> {
    let (mut current, mut cursor) = (Vec::new(), None);
    let version = loop {
        let page = connection.page(only_name(&scope), cursor.as_deref()).await?;
        for lease in page.items {
            current.extend(status_in(&scope, lease)?);
        }
        cursor = page.metadata.continue_;
        if cursor.is_none() {
            break page.metadata.resource_version.unwrap_or_default();
        }
    };
    let events = connection.changes(only_name(&scope), &version, REQUEST_SECONDS).await?;
    let changes = Changes { connection, scope, version, events, opened: Instant::now() };
    let changes = stream::try_unfold(changes, |mut changes| async move {
        Ok(Some((changes.next().await?, changes)))
    });
    Ok(Feed { current, changes: changes.boxed(), is_complete: true })
}

impl Changes {
    async fn next(&mut self) -> Result<Status, Error> {
        loop {
            let Ok(Some(event)) = timeout_at(self.opened + OVERDUE, self.events.next()).await
            else {
                self.resume().await?;
                continue;
            };
            let failed = |error| self.connection.watch_failed(error);
            let (version, status) = match event.map_err(failed)? {
                WatchEvent::Added(lease) | WatchEvent::Modified(lease) => {
                    (lease.resource_version(), status_in(&self.scope, lease)?)
                }
                WatchEvent::Deleted(lease) => {
                    (lease.resource_version(), name_in(&self.scope, &lease).map(Status::vacant))
                }
                WatchEvent::Bookmark(mark) => (Some(mark.metadata.resource_version), None),
                WatchEvent::Error(status) => return Err(failed(kube::Error::Api(status))),
            };
            self.version = version.ok_or_else(|| ended("a change came without its version"))?;
            if let Some(status) = status {
                return Ok(status);
            }
        }
    }

    async fn resume(&mut self) -> Result<(), Error> {
        if self.opened.elapsed() < SHORTEST {
            return Err(ended("the API server closed it at once"));
        }
        let name = only_name(&self.scope);
        let request = self.connection.changes(name, &self.version, REQUEST_SECONDS);
        let answer = timeout(OVERDUE, request).await;
        self.events = answer.map_err(|_| ended("the API server did not answer"))??;
        self.opened = Instant::now();
        Ok(())
    }
}

fn ended(why: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format!("the watch ended: {why}"))
}

/// The API cannot select by prefix, so a prefix is given the whole namespace.
fn only_name(scope: &Scope) -> Option<&Name> {
    match scope {
        Scope::Name(name) => Some(name),
        Scope::Prefix(_) => None,
    }
}

fn name_in(scope: &Scope, lease: &Lease) -> Option<Name> {
    only_name(scope).cloned().or_else(|| record::name_of(lease).filter(|name| scope.contains(name)))
}

fn status_in(scope: &Scope, lease: Lease) -> Result<Option<Status>, Error> {
    let Some(name) = name_in(scope, &lease) else { return Ok(None) };
    match Record::parse(&name, lease) {
        Ok(record) => Ok(Some(record.status())),
        // One bad record must not end the watch of all the others.
        Err(error) if error.kind() == ErrorKind::BadRecord && only_name(scope).is_none() => {
            tracing::warn!(%error, "the watch leaves out a lease");
            Ok(None)
        }
        Err(error) => Err(error),
    }
}
